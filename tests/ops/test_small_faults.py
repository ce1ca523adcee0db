"""Small inputs of the kinds in docs/trust.md that no other test has in this very form."""

import contextlib
import dataclasses
import math

import pytest
import torch

import pantile as pt
from pantile import ops
from pantile.ops._registry import entries
from pantile.ops.attention import cases as attention
from pantile.ops.gemm import cases as gemm
from pantile.runtime.inspection import compile_call
from pantile.testing import data
from pantile.tools.verify import faults, harness

ON_A_GPU = pytest.param("gpu", marks=pytest.mark.gpu)


@pytest.fixture(params=["interpreter", "simulator", ON_A_GPU])
def device(request):
    with pt.simulate("sm_90a") if request.param == "simulator" else contextlib.nullcontext():
        yield "cuda" if request.param == "gpu" else "cpu"


def test_rows_that_start_one_element_into_their_buffer(device):
    x = torch.arange(257, device=device).remainder(2).bfloat16()[1:].view(2, 128)
    assert ops.sum(x).tolist() == [64, 64]
    assert torch.equal(ops.add(x, x), 2 * x)


@pytest.mark.parametrize("elsewhere", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_lengths_left_on_the_cpu_are_named(elsewhere):
    (entry,) = entries(["paged_attention"])
    tensors = data.make_inputs(entry.shaped(2, 8), "cpu")
    moved = {name: x if name == "seq_lens" else x.to(elsewhere) for name, x in tensors.items()}
    with pytest.raises(ValueError, match="seq_lens is on cpu"):
        ops.paged_attention(**moved)


def test_two_empty_results_merge_with_finite_gradients(device):
    out = torch.full((1, 2, 1, 8), math.nan, device=device, requires_grad=True)
    lse = torch.full((1, 1, 2), -math.inf, device=device, requires_grad=True)
    merged = ops.merge_attention(out, lse, out, lse)
    assert not any(each.any() for each in torch.autograd.grad(merged, (out, lse), [*map(torch.ones_like, merged)]))


def test_the_traced_shape_follows_a_value_size_that_is_not_the_keys():
    (entry,) = entries(["attention"])
    faults.traced(attention._case(1, 5, 2, (16, 8), return_lse=True), entry, harness.find_machine("interpreter"))


SPLIT = gemm._matmul(16, 256, 16384)


def test_the_gemm_below_is_split():
    specs = [pt.TensorSpec(x.shape, SPLIT.dtype) for x in SPLIT.specs.values()]
    assert len(compile_call(ops.matmul, *specs, target="sm_90a")) == 2, "its partials pass through a workspace"


@pytest.mark.gpu
def test_two_split_k_gemms_on_two_streams():
    (entry,) = entries(["matmul"])
    split = dataclasses.replace(entry, shaped=lambda *_: SPLIT)
    (check,) = (each for each in faults.checks(split, "gpu", full=False) if each.name == "two streams")
    result = harness.run(split, check, harness.find_machine("gpu"))
    assert (result.status, result.message) == ("passed", "")


@pt.kernel("n -> n, ()", schedule=pt.Schedule(warps=2))
def running_and_total(x, running, total):
    running[:], total[()] = pt.cumsum(x[:]), pt.sum(x[:])


def test_48_of_64_threads_add_up(device):
    running, total = running_and_total(torch.arange(1, 49, dtype=torch.int32, device=device))
    assert (running.tolist(), total.item()) == ([n * (n + 1) // 2 for n in range(1, 49)], 1176)


@pt.kernel("2 -> 3")
def divide_and_branch(x, y):
    chosen = x[0]
    if x[1] < 0:
        chosen = 7
    y[0], y[1], y[2] = x[0] // 2, pt.cdiv(x[1], 5), chosen


def test_division_rounds_as_python_does_and_a_literal_joins_a_branch(device):
    for given, expected in (([-1, -36], [-1, -7, 7]), ([3, 36], [1, 8, 3])):
        assert divide_and_branch(torch.tensor(given, dtype=torch.int32, device=device)).tolist() == expected
