"""A linear layer with FP8 weights, as quantised checkpoints describe one."""

from __future__ import annotations

from typing import Any

import pantile as pt
from pantile.ops import _checks
from pantile.ops._rows import allocate
from pantile.ops.gemm import linear, matmul
from pantile.ops.quantization import kernels, quantized, quantized_specs
from pantile.ops.reductions import sum_into
from pantile.ops.scaled_gemm import scaled_matmul
from pantile.ops.scaled_gemm.scaling import BLOCK
from pantile.runtime import host
from pantile.runtime.host import Array, TensorSpec

_DYNAMIC = {"tensor": None, "row": (1, -1), "group": (1, BLOCK)}
_INPUTS = ("unquantized", "static", "power of two", *_DYNAMIC)


@pt.kernel("n k, j q -> n k")
def fp8_unpack(weight: pt.Tensor, scale: pt.Tensor, matrix: pt.Tensor, *, rows: int, stepped: bool) -> None:
    """So many `rows` share a scale, which is for a block of columns if `stepped`, and otherwise for all."""
    n, k = pt.tile("n"), pt.tile("k", multiple_of=BLOCK)
    blocks = k.start // BLOCK + pt.arange(k.size // BLOCK) if stepped else pt.arange(1)
    factors = scale[(n.index // rows)[:, None], blocks[None, :]].pad(0)[..., None]
    matrix[n, k] = (weight[n, k].pad(0).reshape(n.size, -1, BLOCK).astype(pt.float32) * factors).reshape(n.size, k.size)


def _check_weight(owner: str, weight: TensorSpec, scale: TensorSpec) -> None:
    _checks.dtypes(owner, [dtype for dtype in kernels.LARGEST if dtype.is_float], weight=weight)
    _checks.floating(owner, scale=scale)
    if weight.ndim != 2:
        raise ValueError(f"{owner}: weight must have two dimensions, got {list(weight.shape)}")
    (n, k), (j, q) = weight.shape, (pt.cdiv(size, BLOCK) for size in weight.shape)
    if scale.ndim != 2 or not (scale.shape[0] == n or scale.shape[0] == j) or scale.shape[1] not in (1, q):
        raise ValueError(
            f"{owner}: scale must be [{n} or {j}, 1 or {q}] for a weight {[n, k]}, got {list(scale.shape)}"
        )


def _unpack_shapes(weight: TensorSpec, scale: TensorSpec, *, dtype: pt.DType) -> Any:
    _check_weight("fp8_dequantize", weight, scale)
    _checks.floating("fp8_dequantize", dtype=dtype)
    return [TensorSpec(weight.shape, dtype)], []


def _unpack(weight: Array, scale: Array, *, save: bool, dtype: pt.DType) -> Any:
    matrix, rows = host.empty(weight.shape, dtype), 1 if scale.shape[0] == weight.shape[0] else BLOCK
    fp8_unpack(weight, scale, out=matrix, rows=rows, stepped=bool(scale.shape[1] != 1))
    return [matrix], []


DEQUANTIZE = host.Operator("fp8_dequantize", "weight scale", {"dtype": pt.DType}, _unpack_shapes, _unpack)


def _shapes(x: TensorSpec, bias: TensorSpec | None, *rest: Any, inputs: str, limit: float | None) -> Any:
    weight, scale, input_scale = rest
    _checks.floating("fp8_linear", x=x, bias=bias, input_scale=input_scale)
    _checks.not_scalar("fp8_linear", x=x)
    _check_weight("fp8_linear", weight, scale)
    _checks.shaped("fp8_linear", (*x.shape[:-1], weight.shape[1]), "weight", x=x)
    _checks.shaped("fp8_linear", weight.shape[:1], "the rows of weight", bias=bias)
    _checks.shaped("fp8_linear", (1,), "one scale for all of x", input_scale=input_scale)
    if inputs not in _INPUTS:
        raise ValueError(f"fp8_linear: inputs must be one of {_INPUTS}, got {inputs!r}")
    if (inputs == "static") != (input_scale is not None):
        raise ValueError(f"fp8_linear: input_scale goes with static inputs and no others, and they are {inputs!r}")
    return [TensorSpec((*x.shape[:-1], weight.shape[0]), x.dtype)], [weight, scale]


def _quantized(x: Array, dtype: pt.DType, inputs: str, scale: Array | None) -> list[Any]:
    if scale is not None:
        return [kernels.quantize_by_scale(x, scale, out=host.empty(x.shape, dtype)), scale]
    if inputs in _DYNAMIC:
        return quantized(x, dtype, _DYNAMIC[inputs])
    results = allocate(quantized_specs("fp8_linear", x, dtype, _DYNAMIC["group"]))
    kernels.quantize_by_powers(x, out=results, block=_DYNAMIC["group"])
    return results


def _forward(x: Array, bias: Array | None, *rest: Any, save: bool, inputs: str, limit: float | None) -> Any:
    (weight, scale, input_scale), tokens = rest, x.flatten(0, -2)
    if limit is not None:
        tokens = kernels.clip(tokens, limit)
    if inputs == "unquantized":
        y = linear(tokens, DEQUANTIZE(weight, scale, x.dtype), bias)
    else:
        q, factors = _quantized(tokens, weight.dtype, inputs, input_scale)
        y = scaled_matmul(q, weight.mT, factors, scale.mT, bias=bias, out_dtype=x.dtype)
    return [y.reshape(*x.shape[:-1], weight.shape[0])], [weight, scale]


def _backward(grads: list[Any], residuals: list[Any], wanted: list[Any], **options: Any) -> Any:
    """The gradient goes straight through the rounding and clipping of x."""
    dy, (dbias,) = grads[0].flatten(0, -2), allocate(wanted[1:2])
    dx = wanted[0] and matmul(dy, DEQUANTIZE(*residuals, dy.dtype)).reshape(wanted[0].shape)
    return [dx, dbias and sum_into(dy, 0, dbias), None, None, None]


LINEAR = host.Operator(
    "fp8_linear",
    "x bias? weight scale input_scale?",
    {"inputs": str, "limit": float | None},
    _shapes,
    _forward,
    _backward,
    autocast="x bias",
    constant="weight scale input_scale",
)
"""`x @ (weight * scale).T + bias`. x is first clipped to `limit`, and then quantised as `inputs` says.

That is with `input_scale` ("static"), with a scale of its own for the "tensor", each "row" or each "group" of 128, with
a "power of two" for each group, or not at all ("unquantized").
"""
