"""Operators that work element by element."""

from __future__ import annotations

from typing import Any

import pantile as pt
from pantile.ops import _activations, _checks, _tpu
from pantile.ops._rows import allocate, allocate_outputs, as_rows
from pantile.ops.elementwise import kernels
from pantile.ops.quantization import FUSED_OPTIONS, is_fusable, quantized, quantized_specs
from pantile.ops.quantization.kernels import Block
from pantile.ops.reductions import sum_to
from pantile.runtime import host
from pantile.runtime.host import Array, Specs, TensorSpec

_ACTIVATIONS = {None: "silu", "none": "gelu", "tanh": "gelu_tanh"}  # by `approximate`


def _flat(*arrays: Array | None) -> list[Any]:
    """`... m n` views, with rows as long as every array's strides allow. None stays None."""
    given = [array for array in arrays if array is not None]
    merged = host.collapse(*given)
    if _tpu.on_tpu() and merged[0].ndim == 1 and given[0].ndim > 1:  # its vectors hold several rows, so keep them
        merged = [view.reshape(given[0].shape).flatten(0, -2) for view in merged]
    views = iter(merged)
    flat = [None if array is None else next(views) for array in arrays]
    return [view[None] if view is not None and view.ndim == 1 else view for view in flat]


def _add_shapes(a: TensorSpec, b: TensorSpec) -> Any:
    _checks.floating("add", a=a, b=b)
    if a.dtype is b.dtype or bool(a.ndim) != bool(b.ndim):
        dtype = a.dtype if a.ndim else b.dtype  # as in PyTorch, a scalar does not widen a tensor
    else:
        dtype = pt.float32
    return [TensorSpec(_checks.broadcast("add", a.shape, b.shape, a=a, b=b), dtype)], []


def _add_forward(a: Array, b: Array, *, save: bool) -> Any:
    (c,) = allocate_outputs(_add_shapes, a, b)
    *inputs, out = _flat(a.expand(c.shape), b.expand(c.shape), c)
    kernels.add(*inputs, out=out)
    return [c], []


def _add_backward(grads: list[Any], residuals: list[Any], wanted: Specs) -> Any:
    return [spec and sum_to(grads[0], spec) for spec in wanted]


def _gated_shapes(gate: TensorSpec, up: TensorSpec, *, approximate: str | None = None) -> Any:
    """Only `gelu_mul` has the option."""
    operator = "silu_mul" if approximate is None else "gelu_mul"
    if approximate not in _ACTIVATIONS:
        raise ValueError(f"gelu_mul: approximate must be 'none' or 'tanh', got {approximate!r}")
    _checks.floating(operator, gate=gate, up=up)
    _checks.same_dtype(operator, gate=gate, up=up)
    _checks.shaped(operator, gate.shape, "gate", up=up)
    return [TensorSpec(gate.shape, gate.dtype)], [gate, up]


def _gated_forward(gate: Array, up: Array, *, save: bool, approximate: str | None = None) -> Any:
    y = host.empty(gate.shape, gate.dtype)
    *inputs, out = _flat(gate, up, y)
    kernels.gated(*inputs, out=out, activation=_activations.find(_ACTIVATIONS[approximate], gate.dtype))
    return [y], [gate, up]


def gated_gradients(gate: Array, up: Array | None, dy: Array, wanted: Specs, activation: pt.Function | None) -> Any:
    """Those of gate and up, given that of `activation(gate) * up`, or without `up` of the activation alone."""
    results = allocate(wanted)
    *inputs, dgate, dup = _flat(gate, up, dy, *results)
    kernels.gated_backward(*inputs, out=(dgate, dup), activation=activation)
    return results


def _gated_backward(grads: list[Any], residuals: list[Any], wanted: Specs, *, approximate: str | None = None) -> Any:
    gate, up = residuals
    return gated_gradients(gate, up, grads[0], wanted, _activations.find(_ACTIVATIONS[approximate], gate.dtype))


def _quantized_shapes(gate: TensorSpec, up: TensorSpec, *, quantize: Any, block: Block | None) -> Any:
    (y,), _ = _gated_shapes(gate, up)
    return quantized_specs("silu_mul", y, quantize, block), []


def _quantized_forward(gate: Array, up: Array, *, save: bool, quantize: Any, block: Block | None) -> Any:
    if not is_fusable(gate, block):
        (y,), _ = _gated_forward(gate, up, save=False)
        return quantized(y, quantize, block), []
    results = allocate(quantized_specs("silu_mul", gate, quantize, block))
    gate, up, q, scale = as_rows(gate, up, *results)
    kernels.gated_quantized(gate, up, out=(q, scale), activation=_activations.find("silu", gate.dtype), block=block)
    return results, []


_ADD = host.Operator("add", "a b", {}, _add_shapes, _add_forward, _add_backward)
_SILU_MUL = host.Operator("silu_mul", "gate up", {}, _gated_shapes, _gated_forward, _gated_backward, batched="gate up")
_SILU_MUL_QUANTIZED = host.Operator(
    "silu_mul", "gate up", FUSED_OPTIONS, _quantized_shapes, _quantized_forward, key="silu_mul_7"
)
_GELU_MUL = host.Operator(
    "gelu_mul", "gate up", {"approximate": str}, _gated_shapes, _gated_forward, _gated_backward, batched="gate up"
)


def add(a: Any, b: Any) -> Any:
    """`a + b`. Shapes broadcast and dtypes promote as in PyTorch."""
    return _ADD(a, b)


def silu_mul(gate: Any, up: Any, *, quantize: Any = None, block: tuple[int, int] | None = None) -> Any:
    """`silu(gate) * up`, for tensors of one shape and dtype. They may be the halves of one tensor.

    `quantize` and `block` are the `dtype` and `block` of `ops.quantize`, which is then applied to the result. That
    gives `(q, scale)`, with no gradient.
    """
    if quantize is None and block is None:
        return _SILU_MUL(gate, up)
    return _SILU_MUL_QUANTIZED(gate, up, quantize, block)


def gelu_mul(gate: Any, up: Any, *, approximate: str = "none") -> Any:
    """`gelu(gate) * up`, for tensors of one shape and dtype. `approximate` is "none" or "tanh", as in PyTorch."""
    return _GELU_MUL(gate, up, approximate)
