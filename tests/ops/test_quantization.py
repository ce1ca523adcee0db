"""`quantize`, its fusions and `scaled_matmul`, at the ends of their ranges and bit for bit."""

import contextlib
import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch

import pantile as pt
from pantile import ops
from pantile.ops.quantization.cases import reference, spread
from pantile.ops.quantization.kernels import LARGEST
from pantile.ops.scaled_gemm import cases
from pantile.runtime.inspection import compile_call

BF16, E4M3 = ml_dtypes.bfloat16, pt.float8_e4m3fn
FP8 = [dtype for dtype in LARGEST if dtype.is_float]
ONE = np.ones((), np.float32)


def place(where):
    return pt.simulate(where) if where else contextlib.nullcontext()


def normal(*shape, dtype=BF16, seed=0):
    """Rows and columns differ in size, so a scale from the wrong block shows."""
    random = np.random.default_rng(seed)
    sizes = np.exp(random.normal(size=(*shape[:-1], 1))) * np.exp(random.normal(size=shape[-1]))
    return (random.normal(size=shape) * sizes).astype(dtype)


def assert_same(got, expected):
    for x, y in zip(got, expected, strict=True):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        np.testing.assert_array_equal(x.astype(np.float32), y.astype(np.float32))


@pytest.mark.parametrize("where", [None, "sm_90a"])
@pytest.mark.parametrize(
    "block", [None, (1, -1), (1, 128), (128, 128), (-1, 1), (128, 1), (-1, -1), (16, -1), (-1, 32)]
)
def test_each_kind_of_block(block, where):
    x = normal(2, 131, 136)
    with place(where):
        assert_same(ops.quantize(x, E4M3, block=block), reference(x.astype(np.float32), E4M3, block))


@pytest.mark.parametrize("block", [None, (1, -1), (1, 128), (128, 128)])
@pytest.mark.parametrize("shape", [(0, 5), (5, 0), (0,), (2, 0, 3), (33000,)])
def test_empty_and_long_rows(shape, block):
    x = normal(*shape)
    assert_same(ops.quantize(x, pt.int8, block=block), reference(x.astype(np.float32), pt.int8, block))


@pytest.mark.parametrize("where", [None, "sm_90a", "gfx942"])
@pytest.mark.parametrize("dtype", LARGEST)
def test_zeros_tiny_huge_and_special_values(dtype, where):
    top, least, most = LARGEST[dtype], 2.0**-126, np.finfo(np.float32).max
    x = [
        [0, 0, 0, 0],
        [1e-45, 4 * least, 0, 0],
        [most, -most, 1, 0],
        [np.inf, -np.inf, 2 * top, 6],
        [np.nan, top, 3, 0],
    ]
    with place(where):
        q, scale = ops.quantize(np.float32([*x, [np.nan] * 4]), dtype, block=(1, -1))
    nan = np.nan if dtype.is_float else 0
    expected = [[0, 0, 0, 0], [0, 4, 0, 0], [top, -top, 0, 0], [top, -top, top, 3], [nan, top, 3, 0], [nan] * 4]
    np.testing.assert_array_equal(q.astype(np.float32), expected)
    np.testing.assert_array_equal(scale[:, 0], np.float32([least, least, most / np.float32(top), 2, 1, least]))


def test_halves_round_to_even():
    q, _ = ops.quantize(np.float32([127, 0.5, 1.5, 2.5, -0.5, -1.5, -126.5]), pt.int8)
    assert q.tolist() == [127, 0, 2, 2, 0, -2, -126]


@pytest.mark.parametrize("where", [None, "sm_90a"])
@pytest.mark.parametrize("dtype", FP8)
def test_every_code_comes_back(dtype, where):
    values = np.arange(256, dtype=np.uint8).view(dtype.numpy).astype(np.float32)
    saturated = np.clip(values, -LARGEST[dtype], LARGEST[dtype])
    with place(where):
        q, scale = ops.quantize(values, dtype)
        through = ops.scaled_matmul(q[:, None], np.ones((1, 1), dtype.numpy), scale, ONE, out_dtype=pt.float32)
    assert scale == 1
    np.testing.assert_array_equal(q.astype(np.float32), saturated)
    np.testing.assert_array_equal(through[:, 0], saturated)


@pytest.mark.parametrize("block", [None, (1, -1), (1, 128), (128, 128)])
@pytest.mark.parametrize(
    ("shape", "where"), [((3, 200), "sm_90a"), ((2, 2, 48), None), ((1, 33000), None), ((2, 0), None)]
)
def test_a_fusion_is_the_operator_and_then_quantize(shape, where, block):
    x, y, weight = normal(*shape), normal(*shape, seed=1), normal(shape[-1], seed=2)
    with place(where):
        normed, total = ops.add_rms_norm(x, y, weight)
        fused = ops.add_rms_norm(x, y, weight, quantize=E4M3, block=block)
        assert_same(fused, (*ops.quantize(normed, E4M3, block=block), total))
        fused = ops.silu_mul(x, y, quantize=pt.int8, block=block)
        assert_same(fused, ops.quantize(ops.silu_mul(x, y), pt.int8, block=block))


@pytest.mark.parametrize("block", [(1, -1), (1, 128)])
@pytest.mark.parametrize("operator", [ops.add_rms_norm, ops.silu_mul])
def test_a_fusion_is_one_kernel(operator, block):
    x = pt.TensorSpec((64, 7168), pt.bfloat16)
    assert len(compile_call(operator, x, x, quantize=E4M3, block=block, target="sm_90a")) == 1


@pytest.mark.parametrize("left", [None, (1, -1), (1, 128), (128, 128)])
@pytest.mark.parametrize("right", [None, (1, -1), (1, 128), (128, 128), (128, -1)])
def test_any_two_kinds_of_scale_multiply(left, right):
    a, a_scale = ops.quantize(normal(130, 260), E4M3, block=left)
    b, b_scale = ops.quantize(normal(140, 260, seed=1), pt.float8_e5m2, block=right)
    x = a.astype(np.float64) * spread(a_scale, a.shape, left)
    y = b.astype(np.float64) * spread(b_scale, b.shape, right)
    got = ops.scaled_matmul(a, b.T, a_scale, b_scale.T, out_dtype=pt.float32)
    assert (abs(got - x @ y.T) <= 1e-6 * (abs(x) @ abs(y.T))).all()


@pytest.mark.parametrize("where", [None, "sm_90a", "sm_80", "gfx942"])
def test_an_int8_gemm_stays_exact(where):
    a, b = np.int8([[-128, 127, -40]]), np.int8([[127], [100], [1]])
    with place(where):
        assert ops.scaled_matmul(a, b, ONE, ONE, out_dtype=pt.float32).tolist() == [[-3596]]


def test_a_long_int8_gemm_does_not_wrap():
    a = np.full((1, 2**17), -128, np.int8)
    assert ops.scaled_matmul(a, a.T, ONE, ONE, out_dtype=pt.float32).tolist() == [[2.0**31]]


@pytest.mark.parametrize("target", ["sm_86", "sm_120", "gfx90a", "gfx1201"])
def test_block_scales_on_other_chips(target):
    a, a_scale = ops.quantize(normal(40, 144), E4M3, block=(1, 128))
    b, b_scale = ops.quantize(normal(144, 136, seed=1), E4M3, block=(128, 128))
    expected = cases.reference(a.astype(np.float64), b.astype(np.float64), a_scale, b_scale)
    with pt.simulate(target):
        got = ops.scaled_matmul(a, b, a_scale, b_scale, out_dtype=pt.float32)
    np.testing.assert_allclose(got, expected, atol=1e-6 * abs(expected).max())


def test_a_quantised_layer_under_torch_compile():
    def layer(x, residual, weight, weight_scale):
        q, scale, total = ops.add_rms_norm(x, residual, quantize=torch.float8_e4m3fn, block=(1, 128))
        gate, up = ops.scaled_matmul(q, weight.T, scale, weight_scale.T).chunk(2, -1)
        return *ops.silu_mul(gate, up, quantize=torch.int8, block=(1, -1)), total, *ops.quantize(x, torch.int8)

    weight = ops.quantize(torch.randn(144, 200), torch.float8_e4m3fn, block=(128, 128))
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in (3, 5):
        x, residual = torch.randn(2, rows, 200).bfloat16()
        for got, expected in zip(compiled(x, residual, *weight), layer(x, residual, *weight), strict=True):
            assert torch.equal(got, expected)


def test_the_manual_runs():
    text = (Path(__file__).parents[2] / "docs" / "quantization.md").read_text()
    text = text.partition("## Quantised checkpoints")[0]  # whose examples need one
    eight_bits, four_bits = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    exec(eight_bits + four_bits, {})
