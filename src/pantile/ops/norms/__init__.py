"""`rms_norm`, `add_rms_norm` and `layer_norm`."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import pantile as pt
from pantile.ops import _checks
from pantile.ops._rows import LONGEST, allocate, as_rows, fits_cluster, fits_whole, has_aligned_rows, largest_cluster
from pantile.ops.norms import kernels
from pantile.ops.quantization import FUSED_OPTIONS, is_fusable, quantized, quantized_specs
from pantile.ops.quantization.kernels import Block
from pantile.ops.reductions import sum_into
from pantile.runtime import host
from pantile.runtime.host import Array, Specs, TensorSpec

_LONGEST_BACKWARD = LONGEST // 2
"""The longest rows that a block holds in a backward pass. An element takes twice as many registers there."""


def _shapes(operator: str, x: TensorSpec, weight: Any, bias: Any = None, *, eps: float, **options: Any) -> Any:
    """Each row's inverse deviation is saved, and before it the mean, if rows are centred."""
    _checks.floating(operator, x=x, weight=weight, bias=bias)
    _checks.not_scalar(operator, x=x)
    _checks.shaped(operator, x.shape[-1:], "the rows of x", weight=weight, bias=bias)
    if not eps >= 0:
        raise ValueError(f"{operator}: eps must be 0 or more, got {eps}")
    statistics = [TensorSpec((*x.shape[:-1], 1), pt.float32) for _ in range(2 if operator == "layer_norm" else 1)]
    return [TensorSpec(x.shape, x.dtype)], [x, weight, *statistics]


def _columns(*statistics: Array | None) -> list[Array | None]:
    return [None if statistic is None else statistic[..., 0] for statistic in statistics]


def _offset(options: dict[str, Any]) -> dict[str, Any]:
    """Kernels take its value at run time, and are compiled for whether there is one."""
    offset = options.get("weight_offset", 0.0)
    return {"offset": offset, "offsets": offset != 0}


def _is_shardable(x: Array | None) -> bool:
    return x is None or (fits_cluster(x) and has_aligned_rows(x))


def _forward(
    x: Array, weight: Any, bias: Any = None, residual: Any = None, *, save: bool, centre: bool = False, **options: Any
) -> Any:
    y, total = allocate([x.spec(), residual and x.spec()])
    mean, rstd = (host.empty((*x.shape[:-1], 1), pt.float32) if kept else None for kept in (save and centre, save))
    rows, residual, *views = as_rows(x, residual, y, total, mean, rstd)
    outputs = kernels.Outputs(views[0], views[1], *_columns(*views[2:]))
    is_held = fits_whole(rows, LONGEST) or all(map(_is_shardable, (rows, residual)))
    kernel = kernels.norm if is_held else kernels.norm_stepped
    kernel(kernels.Inputs(rows, residual, weight, bias), options["eps"], out=outputs, centre=centre, **_offset(options))
    statistics = [mean, rstd] if centre else [rstd]
    return [y, total] if total else [y], [total or x, weight, *statistics]


def _backward(grads: list[Any], residuals: list[Any], wanted: Specs, dtotal: Any = None, **options: Any) -> Any:
    """`dtotal` is added to the gradient of x."""
    x, weight, *means, rstd = residuals
    mean, results = means[0] if means else None, allocate(wanted)
    x, dy, dtotal, dx, *statistics = as_rows(x, grads[0], dtotal, results[0], mean, rstd)
    given = kernels.Backward(x, dy, dtotal, weight, *_columns(*statistics))
    *batch, m, n = x.shape
    slope = level = None
    in_cluster = not batch and n <= _LONGEST_BACKWARD * largest_cluster() and all(map(_is_shardable, (x, dy, dtotal)))
    if dx is not None and not (fits_whole(x, _LONGEST_BACKWARD) or in_cluster):
        slope, level = (each and host.empty((*batch, m), pt.float32) for each in (rstd, mean))
        kernels.norm_projections(given._replace(dtotal=None), out=(slope, level), **_offset(options))
    parameters = (*results, None)[1:3]  # RMS norms have no bias
    sums = [each and host.empty((*batch, n), pt.float32) for each in parameters] if batch else parameters
    kernels.norm_backward(given, slope, level, out=(dx, *sums), **_offset(options))
    for each, total in zip(sums, parameters, strict=True) if batch else ():
        if each is not None and total is not None:
            sum_into(each.reshape(math.prod(batch), n), 0, total)
    return results


def _add_shapes(x: TensorSpec, residual: TensorSpec, weight: TensorSpec | None, *, eps: float) -> Any:
    (y,), (_, _, rstd) = _shapes("add_rms_norm", x, weight, eps=eps)
    _checks.same_dtype("add_rms_norm", x=x, residual=residual)
    _checks.shaped("add_rms_norm", x.shape, "x", residual=residual)
    total = TensorSpec(x.shape, x.dtype)
    return [y, total], [total, weight, rstd]


def _add_forward(x: Array, residual: Array, weight: Array | None, **options: Any) -> Any:
    return _forward(x, weight, None, residual, **options)


def _add_backward(grads: list[Any], residuals: list[Any], wanted: Specs, *, eps: float) -> Any:
    dy, dtotal = grads
    dx, dweight = _backward([dy], residuals, [wanted[0] or wanted[1], wanted[2]], dtotal) if dy else (dtotal, None)
    return [wanted[0] and dx, wanted[1] and dx, dweight]


def _quantized_shapes(*inputs: Any, eps: float, quantize: Any, block: Block | None) -> Any:
    (y, total), _ = _add_shapes(*inputs, eps=eps)
    return [*quantized_specs("add_rms_norm", y, quantize, block), total], []


def _quantized_forward(
    x: Array, residual: Array, weight: Array | None, *, save: bool, eps: float, quantize: Any, block: Block | None
) -> Any:
    if not is_fusable(x, block, LONGEST):
        (y, total), _ = _add_forward(x, residual, weight, save=False, eps=eps)
        return [*quantized(y, quantize, block), total], []
    results = allocate([*quantized_specs("add_rms_norm", x, quantize, block), x.spec()])
    rows, residual, *outputs = as_rows(x, residual, *results)
    kernels.norm_quantized(kernels.Inputs(rows, residual, weight, None), eps, out=tuple(outputs), block=block)
    return results, []


def _quantized_backward(grads: list[Any], residuals: list[Any], wanted: Specs, **options: Any) -> Any:
    dq, dscale, dtotal = grads
    if dq is not None or dscale is not None:
        raise TypeError("add_rms_norm: with quantize, q and scale have no gradient: detach them. Only the sum has one")
    return [wanted[0] and dtotal, wanted[1] and dtotal, None]


_RMS_NORM = host.Operator(
    "rms_norm",
    "x weight?",
    {"eps": float, "weight_offset": float},
    partial(_shapes, "rms_norm"),
    _forward,
    _backward,
    batched="x",
)
_ADD_RMS_NORM = host.Operator(
    "add_rms_norm", "x residual weight?", {"eps": float}, _add_shapes, _add_forward, _add_backward, batched="x residual"
)
_ADD_RMS_NORM_QUANTIZED = host.Operator(
    "add_rms_norm",
    "x residual weight?",
    {"eps": float, **FUSED_OPTIONS},
    _quantized_shapes,
    _quantized_forward,
    _quantized_backward,
    key="add_rms_norm_22",  # as saved programs name it
)
_LAYER_NORM = host.Operator(
    "layer_norm",
    "x weight? bias?",
    {"eps": float},
    partial(_shapes, "layer_norm"),
    partial(_forward, centre=True),
    _backward,
    batched="x",
)


def rms_norm(x: Any, weight: Any = None, eps: float = 1e-6, *, weight_offset: float = 0.0) -> Any:
    """`x / sqrt(mean(x^2) + eps) * (weight + weight_offset)`, along the last dimension.

    Args:
        x: `[..., N]`. The result has its shape and dtype.
        weight: `[N]`, of any floating dtype. Without it nothing is scaled.
        weight_offset: 1 gives Gemma's form.
    """
    return _RMS_NORM(x, weight, eps, weight_offset)


def add_rms_norm(
    x: Any,
    residual: Any,
    weight: Any = None,
    eps: float = 1e-6,
    *,
    quantize: Any = None,
    block: tuple[int, int] | None = None,
) -> Any:
    """`(rms_norm(x + residual, weight, eps), x + residual)`, in one pass.

    Args:
        x, residual: `[..., N]`, of one dtype, which both results have.
        weight: `[N]`, of any floating dtype.
        quantize, block: The `dtype` and `block` of `ops.quantize`, which is then applied to the normalised rows.
            The result is `(q, scale, x + residual)`, of which only the last has a gradient.
    """
    if quantize is None and block is None:
        return _ADD_RMS_NORM(x, residual, weight, eps)
    return _ADD_RMS_NORM_QUANTIZED(x, residual, weight, eps, quantize, block)


def layer_norm(x: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Any:
    """`(x - mean(x)) / sqrt(var(x) + eps) * weight + bias`, along the last dimension.

    It stays accurate where the mean dwarfs the spread.

    Args:
        x: `[..., N]`. The result has its shape and dtype.
        weight, bias: `[N]`, of any floating dtype.
    """
    return _LAYER_NORM(x, weight, bias, eps)
