"""The listed operators on a TPU: in Pallas's interpret mode, and exported."""

import json

import numpy as np
import pytest
from tests.backends.pallas.calls import LISTED, realistic, with_gradients
from typer.testing import CliRunner

import pantile as pt
from pantile import ops
from pantile.ops._registry import entries
from pantile.tools import cli
from pantile.tools.verify import faults, harness
from pantile.tpu import OutsideSubset

jax = pytest.importorskip("jax")

IN_CI = {"rms_norm": (20, 136), "linear": (20, 136), "attention": (20, 16), "simple_gla": (1, 20)}


def checked(entry, case):
    check = faults.Check("accuracy", case.name, lambda *where: faults.accurate(case, *where))
    return harness.run(entry, check, harness.find_machine("simulator", "tpu_v5e"))


@pytest.mark.parametrize("name", IN_CI)
def test_an_operator_and_its_gradients_are_accurate(name):
    (entry,) = entries([name])
    result = checked(entry, entry.shaped(*IN_CI[name]))
    assert result.status == "passed" and len(result.comparisons) > 1, result.message


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("framework", ["torch", "jax"])
@pytest.mark.parametrize("name", LISTED)
def test_verify_passes(name, framework):
    results = list(harness.verify([name], mode="simulator", target="tpu_v6e", framework=framework))
    assert [result for result in results if result.status == "failed"] == []
    assert any(result.status == "passed" for result in results)


def test_a_case_outside_the_subset_is_skipped_with_the_reason():
    (entry,) = entries(["add"])
    result = checked(entry, next(case for case in entry.cases if case.dtype is pt.float16))
    assert (result.status, result.message) == ("skipped", "a TPU has no float16: use bfloat16 or float32")


def test_jax_arrays_are_simulated_under_jit_and_grad():
    x = np.random.default_rng(0).standard_normal((3, 20, 4)).astype(np.float32)
    with pt.simulate("tpu_v5e"):
        slope = jax.jit(jax.grad(lambda x: (ops.sum(x, 1) ** 2).sum()))
        found = slope(x)
        assert "callback" in slope.lower(x).as_text()
    np.testing.assert_allclose(found, np.broadcast_to(2 * x.sum(1, keepdims=True), x.shape), atol=1e-5)


@pytest.mark.parametrize("name", LISTED)
def test_an_operator_and_its_gradients_export(name):
    (entry,) = entries([name])
    function, specs = with_gradients(entry, realistic(entry)[0])
    module = jax.export.export(function, platforms=["tpu"])(specs).mlir_module()
    assert "tpu_custom_call" in module and "dot_general" not in module


def test_float16_is_refused_under_jax():
    with pytest.raises(OutsideSubset, match="a TPU has no float16"):
        jax.export.export(jax.jit(ops.softmax), platforms=["tpu"])(jax.ShapeDtypeStruct((8, 128), np.float16))


def test_the_command_shows_and_writes_the_pallas(tmp_path):
    command = ["compile", "softmax", "64x1000", "--target", "tpu_v5e"]
    assert "def kernel(x, y, " in CliRunner().invoke(cli.app, command).stdout
    written = json.loads(CliRunner().invoke(cli.app, [*command, "--backward", "-o", str(tmp_path), "--json"]).stdout)
    assert [kernel["name"] for kernel in written["kernels"]] == ["softmax", "softmax_backward"]
    assert "pltpu.make_async_copy" in (tmp_path / "2_softmax_backward.py").read_text()
