"""Every operator through the harness, on each kind of machine."""

import inspect

import numpy as np
import pytest

from pantile.ops._registry import entries
from pantile.testing import accuracy, data
from pantile.tools.verify import harness

NAMES = [entry.name for entry in entries()]
HEAVIEST = ("gla", "simple_gla", "gated_delta_rule", "ssd", "causal_conv1d", "attention", "conv2d", "sample")
HEAVIEST += ("sparse_attention", "index_top_k")
HEAVY = (*HEAVIEST, "paged_attention", "mla_decode", "rope_and_cache", "moe", "grouped_matmul", "int4_linear")
HEAVY += ("linear_cross_entropy", "cross_entropy", "top_k", "layer_norm", "rms_norm", "add_rms_norm", "gated_rms_norm")


def assert_verified(name, **how):
    results = list(harness.verify([name], **how))
    assert [f"{r.kind}, {r.case}: {r.message}" for r in results if r.status == "failed"] == []
    allowed = set() if how["mode"] == "gpu" else {"needs a GPU"}
    assert {r.message for r in results if r.status == "skipped"} <= allowed
    assert any(r.comparisons for r in results)


@pytest.mark.parametrize("name", NAMES)
def test_interpreter(name):
    assert_verified(name, mode="interpreter", level="quick" if name in HEAVIEST else "full")


@pytest.mark.slow
@pytest.mark.parametrize("name", HEAVIEST)
def test_interpreter_in_full(name):
    assert_verified(name, mode="interpreter", level="full")


@pytest.mark.parametrize("name", NAMES)
def test_simulator(name):
    assert_verified(name, mode="simulator", level="quick" if name in HEAVY else "full")


@pytest.mark.slow
@pytest.mark.parametrize("name", HEAVY)
def test_simulator_in_full(name):
    assert_verified(name, mode="simulator", level="full")


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
def test_gpu(name):
    assert_verified(name, mode="gpu", level="full")


def test_every_public_operator_is_registered():
    from pantile import ops

    public = {name: getattr(ops, name) for name in ops.__all__ if not inspect.isclass(getattr(ops, name))}
    assert {entry.name: inspect.unwrap(entry.function) for entry in entries()} == public


@pytest.mark.parametrize("entry", entries(), ids=NAMES)
def test_the_numpy_and_pytorch_formulas_agree(entry):
    for case in entry.cases:
        tensors = {n: x.double() if data.is_float(x) else x for n, x in data.make_inputs(case, "cpu").items()}
        by_torch = accuracy.evaluate(entry.baseline, tensors, case.options)
        with np.errstate(all="ignore"):
            by_numpy = accuracy.evaluate(entry.reference, {n: x.numpy() for n, x in tensors.items()}, case.options)
        for name, value in by_torch.items():
            np.testing.assert_allclose(by_numpy[name], value.numpy(), rtol=1e-9, atol=1e-9, err_msg=case.name)
