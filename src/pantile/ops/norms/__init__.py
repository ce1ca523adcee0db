"""`rms_norm`, `add_rms_norm` and `layer_norm`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import pantile as pt
from pantile.ops import _checks
from pantile.ops._rows import allocate, as_rows, fits_whole
from pantile.ops.norms import kernels, schedules
from pantile.ops.quantization import FUSED_OPTIONS, is_fusable, quantized, quantized_specs
from pantile.ops.quantization.kernels import Block
from pantile.runtime import host
from pantile.runtime.host import Array, TensorSpec

Wanted = Sequence[TensorSpec | None]


def _check(operator: str, x: TensorSpec, eps: float, **parameters: TensorSpec | None) -> tuple[TensorSpec, TensorSpec]:
    """Checks the arguments, and describes the output and a statistic of each row."""
    _checks.floating(operator, x=x, **parameters)
    _checks.not_scalar(operator, x=x)
    _checks.shaped(operator, x.shape[-1:], "the rows of x", **parameters)
    if not eps >= 0:
        raise ValueError(f"{operator}: eps must be 0 or more, got {eps}")
    return TensorSpec(x.shape, x.dtype), TensorSpec((*x.shape[:-1], 1), pt.float32)


def _columns(*statistics: Array | None) -> list[Array | None]:
    return [None if statistic is None else statistic[..., 0] for statistic in statistics]


def _offset(offset: float) -> dict[str, Any]:
    """Kernels take its value at run time, and are compiled for whether there is one."""
    return {"offset": offset, "offsets": offset != 0}


def _normalise(
    x: Array,
    residual: Array | None,
    weight: Array | None,
    bias: Array | None,
    eps: float,
    *,
    save: bool,
    centre: bool = False,
    offset: float = 0.0,
) -> list[Array | None]:
    """Gives the output, the sum with the residual, and each row's mean and inverse deviation."""
    statistic = (*x.shape[:-1], 1)
    results = [
        host.empty(x.shape, x.dtype),
        None if residual is None else host.empty(x.shape, x.dtype),
        host.empty(statistic, pt.float32) if save and centre else None,
        host.empty(statistic, pt.float32) if save else None,
    ]
    rows, residual, y, total, mean, rstd = as_rows(x, residual, *results)
    kernel = kernels.norm if fits_whole(rows, schedules.LONGEST) else kernels.norm_stepped
    kernel(rows, residual, weight, bias, eps, out=(y, total, *_columns(mean, rstd)), centre=centre, **_offset(offset))
    return results


def _gradients(
    x: Array,
    dy: Array,
    dtotal: Array | None,
    weight: Array | None,
    mean: Array | None,
    rstd: Array,
    wanted: Wanted,
    offset: float = 0.0,
) -> list[Array | None]:
    """Gives the gradients of x, the weight and the bias, or None for each that is not wanted."""
    results = allocate(wanted)
    x, dy, dtotal, dx, *statistics = as_rows(x, dy, dtotal, results[0], mean, rstd)
    statistics = _columns(*statistics)
    *batch, m, n = x.shape
    slope = level = None
    if dx is not None and not fits_whole(x, schedules.LONGEST_BACKWARD):
        slope, level = (None if given is None else host.empty((*batch, m), pt.float32) for given in (rstd, mean))
        kernels.norm_projections(x, dy, weight, *statistics, out=(slope, level), **_offset(offset))
    count = schedules.backward_splits(x.shape)
    partials = allocate([spec and TensorSpec((*batch, count, n), pt.float32) for spec in wanted[1:]])
    kernels.norm_backward(x, dy, dtotal, weight, *statistics, slope, level, out=(dx, *partials), **_offset(offset))
    if any(partials):
        flat = [partial and partial.reshape(math.prod(batch) * count, n) for partial in partials]
        kernels.norm_parameters(*flat, out=tuple(results[1:]))
    return results


def _rms_shapes(x: TensorSpec, weight: TensorSpec | None, *, eps: float, weight_offset: float) -> Any:
    y, rstd = _check("rms_norm", x, eps, weight=weight)
    return [y], [x, weight, rstd]


def _rms_forward(x: Array, weight: Array | None, *, save: bool, eps: float, weight_offset: float) -> Any:
    y, _, _, rstd = _normalise(x, None, weight, None, eps, save=save, offset=weight_offset)
    return [y], [x, weight, rstd]


def _rms_backward(
    grads: Sequence[Any], residuals: Sequence[Any], wanted: Wanted, *, eps: float, weight_offset: float
) -> Any:
    x, weight, rstd = residuals
    return _gradients(x, grads[0], None, weight, None, rstd, [*wanted, None], weight_offset)[:2]


def _add_shapes(x: TensorSpec, residual: TensorSpec, weight: TensorSpec | None, *, eps: float) -> Any:
    y, rstd = _check("add_rms_norm", x, eps, weight=weight)
    _checks.same_dtype("add_rms_norm", x=x, residual=residual)
    _checks.shaped("add_rms_norm", x.shape, "x", residual=residual)
    total = TensorSpec(x.shape, x.dtype)
    return [y, total], [total, weight, rstd]


def _add_forward(x: Array, residual: Array, weight: Array | None, *, save: bool, eps: float) -> Any:
    y, total, _, rstd = _normalise(x, residual, weight, None, eps, save=save)
    return [y, total], [total, weight, rstd]


def _add_backward(grads: Sequence[Any], residuals: Sequence[Any], wanted: Wanted, *, eps: float) -> Any:
    (dy, dtotal), (total, weight, rstd) = grads, residuals
    if dy is None:
        dx, dweight = dtotal, None
    else:
        dx, dweight, _ = _gradients(total, dy, dtotal, weight, None, rstd, [wanted[0] or wanted[1], wanted[2], None])
    return [wanted[0] and dx, wanted[1] and dx, dweight]


def _quantized_shapes(
    x: TensorSpec, residual: TensorSpec, weight: TensorSpec | None, *, eps: float, quantize: Any, block: Block | None
) -> Any:
    (y, total), _ = _add_shapes(x, residual, weight, eps=eps)
    return [*quantized_specs("add_rms_norm", y, quantize, block), total], []


def _quantized_forward(
    x: Array, residual: Array, weight: Array | None, *, save: bool, eps: float, quantize: Any, block: Block | None
) -> Any:
    if not is_fusable(x, block, schedules.LONGEST):
        (y, total), _ = _add_forward(x, residual, weight, save=False, eps=eps)
        return [*quantized(y, quantize, block), total], []
    results = allocate([*quantized_specs("add_rms_norm", x, quantize, block), x.spec()])
    rows, residual, *outputs = as_rows(x, residual, *results)
    kernels.norm_quantized(rows, residual, weight, eps, out=tuple(outputs), block=block)
    return results, []


def _quantized_backward(grads: Sequence[Any], residuals: Sequence[Any], wanted: Wanted, **options: Any) -> Any:
    dq, dscale, dtotal = grads
    if dq is not None or dscale is not None:
        raise TypeError("add_rms_norm: with quantize, q and scale have no gradient: detach them. Only the sum has one")
    return [wanted[0] and dtotal, wanted[1] and dtotal, None]


def _layer_shapes(x: TensorSpec, weight: TensorSpec | None, bias: TensorSpec | None, *, eps: float) -> Any:
    y, rstd = _check("layer_norm", x, eps, weight=weight, bias=bias)
    return [y], [x, weight, TensorSpec(rstd.shape, rstd.dtype), rstd]


def _layer_forward(x: Array, weight: Array | None, bias: Array | None, *, save: bool, eps: float) -> Any:
    y, _, mean, rstd = _normalise(x, None, weight, bias, eps, save=save, centre=True)
    return [y], [x, weight, mean, rstd]


def _layer_backward(grads: Sequence[Any], residuals: Sequence[Any], wanted: Wanted, *, eps: float) -> Any:
    x, weight, mean, rstd = residuals
    return _gradients(x, grads[0], None, weight, mean, rstd, wanted)


_RMS_NORM = host.Operator(
    "rms_norm",
    "x weight?",
    {"eps": float, "weight_offset": float},
    _rms_shapes,
    _rms_forward,
    _rms_backward,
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
    "layer_norm", "x weight? bias?", {"eps": float}, _layer_shapes, _layer_forward, _layer_backward, batched="x"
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
