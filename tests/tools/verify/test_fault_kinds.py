"""The kinds of fault for every operator: each is checked, prevented once below the operators, or cannot apply."""

import dataclasses
import math
import re
from pathlib import Path

import pytest
import torch

from pantile.ops._registry import entries
from pantile.tools.verify import faults, gradients, harness, probes

ROOT = Path(__file__).parents[3]
NAMES = [entry.name for entry in entries()]
CHECKED = (
    "size limits",
    "arguments",
    "empty and ragged",
    "dead data",
    "softmax over nothing",
    "numeric range",
    "indices made from data",
    "hidden writes",
    "stale caches",
    "device, stream, graph",
    "synchronisation",
    "lost gradients",
)
PREVENTED_ONCE = (
    "shared cache",
    "the result depends on the schedule",
    "names in generated code",
    "the compiler changes the meaning",
)
ARITHMETIC = "add sum silu_mul gelu_mul rms_norm add_rms_norm layer_norm matmul linear conv2d quantize scaled_matmul"
ARITHMETIC += " gated_rms_norm"
CANNOT_APPLY = {
    "softmax over nothing": (
        "it has no softmax",
        f"{ARITHMETIC} int4_linear grouped_matmul moe rope causal_conv1d gla simple_gla gated_delta_rule "
        "ssd write_kv_cache rope_and_cache top_k index_top_k",
    ),
    "indices made from data": ("it takes and gives no index", f"{ARITHMETIC} softmax merge_attention"),
}


def kinds(entry, mode):
    checks = *faults.checks(entry, mode, True), *probes.checks(entry, mode), *gradients.checks(entry)
    return {check.kind for check in checks} - {"accuracy"}


@pytest.mark.parametrize("mode", ["gpu", "simulator"])
def test_an_operator_has_every_kind_or_a_reason(mode):
    for entry in entries():
        excused = {kind for kind, (_, operators) in CANNOT_APPLY.items() if entry.name in operators.split()}
        assert kinds(entry, mode) == set(CHECKED) - excused, entry.name


def test_every_tensor_of_every_case_is_probed():
    for entry in entries():
        checks = [check.name for check in probes.checks(entry, "simulator") if check.kind == "size limits"]
        probed = {name for check in checks for name in check.partition(" in ")[2].split(", ")}
        assert probed == {name for case in entry.cases for name in case.inputs} | probed, entry.name


def test_the_manual_has_every_kind_and_names_tests_that_exist():
    page = (ROOT / "docs" / "trust.md").read_text()
    table = page.partition("| Kind | For each operator |")[2].partition("\n\n")[0].splitlines()[2:]
    cells = {kind: rest for _, kind, *rest in (re.split(r" ?\| ?", line) for line in table)}
    assert set(cells) == {"accuracy", *CHECKED, *PREVENTED_ONCE}
    for kind, (_, once, _) in cells.items():
        named = re.findall(r"`([\w/]+\.py)`", once)
        assert named or kind not in PREVENTED_ONCE
        assert all((ROOT / "tests" / name).exists() for name in named), kind


def failures(entry, mode, pattern=""):
    machine = harness.find_machine(mode)
    results = [
        harness.run(entry, each, machine) for each in probes.checks(entry, mode) if re.search(pattern, each.name)
    ]
    assert results
    return [f"{result.kind}, {result.case}: {result.message}" for result in results if result.status != "passed"]


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["interpreter", "simulator", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("entry", entries(), ids=NAMES)
def test_the_thorough_checks(entry, mode):
    assert failures(entry, mode) == []


def test_verify_adds_them_when_thorough():
    results = list(harness.verify(["sum"], mode="interpreter", thorough=True))
    assert len(results) == len(harness.plan(["sum"], mode="interpreter", thorough=True))
    assert {"numeric range", "stale caches"} <= {result.kind for result in results if result.status == "passed"}


def squares_in_its_dtype(right):
    return lambda x, weight: right(x, weight) * (x * x).isfinite()


def subtracts_no_maximum(right):
    return lambda x, dim: x.exp() / x.exp().sum(dim, keepdim=True)


def gives_nan(right):
    return lambda x: x.softmax(-1)


def cuts_ids_to_32_bits(right):
    return lambda a, b, offsets: right(a, b, offsets.int())


def clamps_positions(right):
    return lambda positions, **rest: right(positions=positions.clamp(-1, len(rest["cos"]) - 1), **rest)


def spoils_every_row(right):
    def rope(**given):
        return tuple(y * (math.nan if y.isnan().any() else 1) for y in right(**given))

    return rope


def skips_one_past_the_end(right):
    def write(slots, **rest):
        return right(slots=torch.where(slots == math.prod(rest["k_cache"].shape[:2]), -1, slots), **rest)

    return write


def loses_nan_rows(right):
    def top_k(x, k):
        values, indices = right(x, k)
        return values, torch.where(values.isnan(), -1, indices)

    return top_k


def prefers_the_last(right):
    def top_k(x, k):
        values, indices = right(x.flip(-1), k)
        return values, x.shape[-1] - 1 - indices

    return top_k


def remembers_by_address(right):
    seen = {}
    return lambda x, dim: right(x + (seen.setdefault(x.data_ptr(), x.detach().clone()) - x.detach()), dim)


def takes_a_scale_for_dense(right):
    def write(k_scale, v_scale, **rest):
        return right(k_scale=k_scale, v_scale=v_scale.as_strided((2,), (1,)), **rest)

    return write


def wraps_offsets(right):
    return lambda x, dim: right(x, dim) * (1 if x.stride(0) * (len(x) - 1) < 2**31 else math.nan)


@pytest.mark.parametrize(
    ("operator", "plant", "check", "mode"),
    [
        ("rms_norm", squares_in_its_dtype, r"float16 times 2\^10", "interpreter"),
        ("softmax", subtracts_no_maximum, r"times 2\^40", "interpreter"),
        ("softmax", gives_nan, "3 x 8", "interpreter"),
        ("grouped_matmul", cuts_ids_to_32_bits, "offsets out of range", "interpreter"),
        ("rope", clamps_positions, "positions out of range", "interpreter"),
        ("rope", clamps_positions, "positions out of range", "simulator"),
        ("rope", spoils_every_row, "positions out of range", "simulator"),
        ("write_kv_cache", skips_one_past_the_end, "slots out of range", "simulator"),
        ("top_k", loses_nan_rows, "ties", "interpreter"),
        ("top_k", prefers_the_last, "ties", "interpreter"),
        ("sum", remembers_by_address, "new values", "interpreter"),
        ("write_kv_cache", takes_a_scale_for_dense, "every other element of", "interpreter"),
        ("sum", wraps_offsets, "offsets past", "simulator"),
    ],
)
def test_a_planted_fault_is_found(operator, plant, check, mode):
    (entry,) = entries([operator])
    assert failures(entry, mode, check) == []
    (found,) = failures(dataclasses.replace(entry, function=plant(entry.function)), mode, check)
    assert "Error" not in found  # a wrong result, and not an exception
