"""The operators that FP8 checkpoints run on."""

import contextlib

import pytest
import torch

import pantile as pt
from pantile import host
from pantile.ops.quantization import kernels
from pantile.ops.scaled_gemm.linear import DEQUANTIZE, LINEAR
from pantile.testing import check

FP8 = torch.float8_e4m3fn
MACHINES = pytest.mark.parametrize(
    "machine",
    ["cpu", "sm_90a", pytest.param("gfx942", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)],
)


@contextlib.contextmanager
def on(machine):
    with contextlib.nullcontext() if machine in ("cpu", "cuda") else pt.simulate(machine):
        yield "cuda" if machine == "cuda" else "cpu"


def spread(scale, shape):
    for axis, size in enumerate(shape):
        scale = scale if scale.shape[axis] in (1, size) else scale.repeat_interleave(128, axis).narrow(axis, 0, size)
    return scale


@MACHINES
@pytest.mark.parametrize("table", [(130, 1), (2, 2), (130, 2)])
def test_weights_are_dequantised(machine, table):
    weight, scale = torch.randn(130, 144).to(FP8), torch.rand(table)
    with on(machine) as device:
        found = DEQUANTIZE(weight.to(device), scale.to(device), torch.bfloat16).cpu()
    assert torch.equal(found, (weight.float() * spread(scale, weight.shape)).bfloat16())


@MACHINES
def test_scales_are_rounded_up_to_powers_of_two(machine):
    x = torch.randn(5, 144).bfloat16()
    x[0], x[1, 0], x[2, 0] = 0, 448, 450
    with on(machine) as device:
        q, scale = torch.empty(5, 144, dtype=FP8, device=device), torch.empty(5, 2, device=device)
        kernels.quantize_by_powers(x.to(device), out=(q, scale), block=(1, 128))
    peaks = torch.stack([part.abs().amax(1) for part in x.double().split(128, 1)], 1)
    expected = (peaks / 448).clamp(min=2.0**-126).log2().ceil().exp2().float()
    assert torch.equal(scale.cpu(), expected) and expected[1:3, 0].tolist() == [1, 2]
    assert torch.equal(q.cpu().float(), (x / spread(expected, x.shape)).to(FP8).float())


@MACHINES
@pytest.mark.parametrize(("inputs", "limit"), [("static", None), ("static", 1.0), ("unquantized", None)])
def test_a_layer_and_its_gradients(machine, inputs, limit):
    """Small integers times the static scale are exact in FP8, so only what saturates or is clipped changes."""
    step, weight, scale = 2.0**-7, torch.randint(-3, 4, (24, 144)).to(FP8), torch.rand(1, 2) + 0.5
    x, bound = torch.randint(-8, 9, (2, 3, 144)) / 2, limit or (448 * step if inputs == "static" else 9)
    with on(machine) as device:
        weight, scale, x = weight.to(device), scale.to(device), x.to(device, torch.bfloat16)
        exact = weight.float() * spread(scale, weight.shape)
        input_scale = torch.tensor([step], device=device) if inputs == "static" else None
        check(
            lambda x, bias: LINEAR(x, bias, weight, scale, input_scale, inputs, limit),
            lambda x, bias: (x + (x.clamp(-bound, bound) - x).detach()) @ exact.to(x.dtype).T + bias,
            x,
            torch.randn(24).to(x),
        )


@pytest.mark.parametrize("inputs", ["unquantized", "static", "power of two", "tensor", "row", "group"])
def test_no_tokens(inputs):
    x, input_scale = torch.empty(2, 0, 32, requires_grad=True), torch.ones(1) if inputs == "static" else None
    y = LINEAR(x, None, torch.ones(8, 32).to(FP8), torch.ones(8, 1), input_scale, inputs, 3.0)
    assert y.shape == (2, 0, 8) and torch.autograd.grad(y.sum(), x)[0].shape == x.shape


def test_bad_arguments_are_named():
    x, weight, scale = torch.ones(2, 32), torch.ones(8, 32).to(FP8), torch.ones(8, 1)
    for word, arguments in {
        "x must": (x[:, 1:], None, weight, scale, None, "row", None),
        "scale must": (x, None, weight, scale[1:], None, "row", None),
        "inputs must": (x, None, weight, scale, None, "token", None),
        "input_scale goes": (x, None, weight, scale, None, "static", None),
    }.items():
        with pytest.raises(ValueError, match=word):
            LINEAR(*arguments)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_90a", "sm_80", "gfx942"])
@pytest.mark.parametrize("inputs", ["static", "power of two"])
def test_real_sizes_compile(target, inputs):
    x, weight = pt.TensorSpec((4096, 7168), pt.bfloat16), pt.TensorSpec((2112, 7168), pt.float8_e4m3fn)
    scale, step = pt.TensorSpec((17, 56), pt.float32), pt.TensorSpec((1,), pt.float32) if inputs == "static" else None
    compiled = host.compile_call(LINEAR, x, None, weight, scale, step, inputs, 1200.0, target=target)
    compiled += host.compile_call(DEQUANTIZE, weight, scale, pt.bfloat16, target=target)
    assert len(compiled) >= 4
