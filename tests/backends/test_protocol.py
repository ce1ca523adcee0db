"""Every back end is reached through one protocol. The GPUs' `load` has the tests of their drivers."""

import numpy as np
import pytest

import pantile as pt
from pantile import backends, targets
from pantile.backends.codegen.artifacts import MachineCode
from pantile.runtime.inspection import record_call


@pt.kernel("m n -> m n")
def affine(x, y, gain: float, bias: float):
    m, n = pt.tile("m n")
    y[m, n] = x[m, n] * gain + bias


def step_for(target):
    (step,) = record_call(affine, [pt.TensorSpec((3, 8), pt.float32), 0.0, 0.0], {}, target, False).steps
    return step


@pytest.mark.parametrize(
    ("name", "kind"),
    [(None, "Interpreter"), ("sm_90a", "Simulator"), ("gfx942", "Simulator"), ("tpu_v5e", "PallasBackend")],
)
def test_compile_load_and_launch_on_the_cpu(name, kind):
    if kind == "PallasBackend":
        pytest.importorskip("jax")
    target = name and targets.find(name)
    step, backend = step_for(target), backends.find(target, on_cpu=True)
    assert type(backend).__name__ == kind
    function = backend.load(backend.compile(step.kernel), None)
    launch = function.prepare(step.tensors, step.sizes, {"bias": 1.0}, ["gain"])
    x, y = np.arange(24, dtype=np.float32).reshape(3, 8), np.zeros((3, 8), np.float32)
    for gain in (2.0, -3.0):
        launch(0, x, y, gain)
        np.testing.assert_array_equal(y, x * gain + 1)


@pytest.mark.parametrize("name", ["sm_90a", "gfx942"])
def test_a_gpus_back_end_makes_machine_code(name):
    target = targets.find(name)
    backend, kernel = backends.find(target), step_for(target).kernel
    if not backend.can_compile(target):
        pytest.skip("needs the vendor's compiler")
    code = backend.compile(kernel)
    assert isinstance(code, MachineCode) and code.binary.image.startswith(b"\x7fELF")
    assert (code.target, code.source.text) == (name, backend.source(kernel))


@pytest.mark.parametrize("form", ["assembly", "resources"])
def test_a_tpus_kernel_has_no_machine_code(form):
    with pytest.raises(ValueError, match="affine has no machine code for tpu_v5e until XLA"):
        getattr(step_for(targets.find("tpu_v5e")).kernel, form)
