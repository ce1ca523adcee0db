"""`cross_entropy` and `linear_cross_entropy`."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import pantile as pt
from pantile.ops import _checks
from pantile.ops._rows import LONGEST, allocate, as_rows
from pantile.ops.losses import chunks, kernels, rows, sizes
from pantile.ops.losses.rows import Options
from pantile.runtime import host
from pantile.runtime.host import Array, Specs, TensorSpec

_OPTIONS = {"ignore_index": int, "reduction": str, "label_smoothing": float, "softcap": float | None}
_LINEAR = "linear_cross_entropy"
_VARYING = "label_smoothing softcap"


def _check(operator: str, name: str, x: TensorSpec, target: TensorSpec, options: Options) -> list[TensorSpec]:
    """Checks what both operators take, and describes the loss, the labels and their count."""
    _checks.floating(operator, **{name: x})
    _checks.not_scalar(operator, **{name: x})
    _checks.indices(operator, target=target)
    _checks.shaped(operator, x.shape[:-1], f"all but the last dimension of {name}", target=target)
    _checks.countable(operator, "elements", target=math.prod(target.shape))
    if not -(2**63) <= options.ignore_index < 2**63:
        raise ValueError(f"{operator}: ignore_index must fit in int64, got {options.ignore_index}")
    if options.reduction not in ("mean", "sum", "none"):
        raise ValueError(f"{operator}: reduction must be 'mean', 'sum' or 'none', got {options.reduction!r}")
    if not 0 <= options.label_smoothing <= 1:
        raise ValueError(f"{operator}: label_smoothing must be from 0 to 1, got {options.label_smoothing}")
    if options.softcap is not None and not 0 < options.softcap < math.inf:
        raise ValueError(f"{operator}: softcap must be positive and finite, or None, got {options.softcap}")
    loss = TensorSpec(target.shape if options.reduction == "none" else (), pt.float32)
    return [loss, TensorSpec((math.prod(target.shape),), pt.int32), TensorSpec((), pt.float32)]


def _beside(logits: Array, *others: Array | None) -> list[Any]:
    """`... m n` views of the logits, and of arrays whose first axis counts their rows. Vectors become `... m`."""
    shape = logits.shape[:-1]
    spread = [x and x.reshape(*shape, x.shape[1] if x.ndim == 2 else 1) for x in others]
    matrix, *views = as_rows(logits, *spread)
    return [matrix, *(view[..., 0] if x and x.ndim == 1 else view for x, view in zip(others, views, strict=True))]


def _shapes(logits: TensorSpec, target: TensorSpec, **given: Any) -> Any:
    loss, labels, count = _check("cross_entropy", "logits", logits, target, Options(**given))
    _checks.countable("cross_entropy", "classes", logits=logits.shape[-1])
    return [loss], [logits, labels, count, *(TensorSpec(labels.shape, pt.float32) for _ in range(2))]


def _forward(logits: Array, target: Array, *, save: bool, eager: bool = False, **given: Any) -> Any:
    """An `eager` call may write the gradient too, which is then saved in place of the logits."""
    options, classes = Options(**given), logits.shape[-1]
    early = eager and _is_early(logits.dtype, options)
    if not ((early or classes > LONGEST) and sizes.is_held(as_rows(logits)[0], options.softcap is not None)):
        return _forward_in_parts(logits, target, save, options)
    target, labels, count = target.flatten(), None, None
    if options.reduction == "mean" or (save and not early):
        labels, count = kernels.label_targets(target, options.ignore_index, classes, operator="cross_entropy")
    losses, dlogits = host.empty(target.shape, pt.float32), host.empty(logits.shape, logits.dtype) if early else None
    softmax = allocate([losses.spec() if save and not early else None] * 2)
    matrix, row_targets, *out = _beside(logits, target, losses, dlogits and dlogits.flatten(0, -2), *softmax)
    divisor = options.divisor(count) if early else None
    kernels.whole_losses(
        matrix, row_targets, divisor, options.ignore_index, out=kernels.Results(*out), **options.of_gradient
    )
    residuals = [dlogits, None, None, None, None] if early else [logits, labels, count, *softmax]
    return [rows.reduce(losses, count, logits.shape[:-1], options)], residuals


def _forward_in_parts(logits: Array, target: Array, save: bool, options: Options) -> Any:
    classes = logits.shape[-1]
    labels, count = kernels.label_targets(target.flatten(), options.ignore_index, classes, operator="cross_entropy")
    width = sizes.logit_width(as_rows(logits)[0])
    found, losses = rows.statistics(target.size, classes, width, options), host.empty(labels.shape, pt.float32)
    matrix, row_labels, *out = _beside(logits, labels, *found)
    kernels.logit_statistics(matrix, row_labels, out=kernels.Statistics(*out), width=width, **options.of_cap)
    softmax = [host.empty(labels.shape, pt.float32) if save else None for _ in range(2)]
    kernels.row_losses(labels, found, classes, options.label_smoothing, out=(losses, *softmax), width=width)
    return [rows.reduce(losses, count, target.shape, options)], [logits, labels, count, *softmax]


def _backward(grads: list[Any], residuals: list[Any], wanted: Specs, *, last: bool = False, **given: Any) -> Any:
    options, (logits, labels, count, *softmax) = Options(**given), residuals
    if labels is None:
        return [_scaled(residuals[0], grads[0], in_place=last), None]
    dlogits, dlosses = host.empty(logits.shape, logits.dtype), grads[0].expand(logits.shape[:-1]).flatten()
    matrix, *of_rows, out = _beside(logits, labels, *softmax, dlosses, dlogits.flatten(0, -2))
    of_rows.append(options.divisor(count))
    kernels.logit_gradient(matrix, kernels.Rows(*of_rows), out=out, **options.of_gradient)
    return [dlogits, None]


def _is_early(dtype: pt.DType, options: Options) -> bool:
    """Whether the forward pass works out the gradients, which spares the backward pass the logits.

    That takes one loss, whose gradient can be applied later. In float16 they would underflow without the loss scale.
    """
    return options.reduction != "none" and dtype is not pt.float16


def _linear_shapes(x: TensorSpec, weight: TensorSpec, target: TensorSpec, **given: Any) -> Any:
    name, options = _LINEAR, Options(**given)
    loss, labels, count = _check(name, "x", x, target, options)
    _checks.same_dtype(name, x=x, weight=weight)
    if weight.ndim != 2 or weight.shape[1] != x.shape[-1]:
        shapes = _checks.describe(x=x, weight=weight)
        raise ValueError(f"{name}: weight must have shape [V, {x.shape[-1]}] to match x ({shapes})")
    _checks.countable(name, "classes", weight=weight.shape[0])
    if not _is_early(x.dtype, options):
        return [loss], [x, weight, labels, count]
    pairs = (x, options.x_learns), (weight, options.weight_learns)
    return [loss], [TensorSpec(each.shape, each.dtype) if learns else None for each, learns in pairs]


def _linear_forward(x: Array, weight: Array, target: Array, *, save: bool, **given: Any) -> Any:
    options = Options(**given)
    early = save and _is_early(x.dtype, options)
    dx = host.empty(x.shape, x.dtype) if early and options.x_learns else None
    dweight = host.empty(weight.shape, weight.dtype) if early and options.weight_learns else None
    labels, count = kernels.label_targets(target.flatten(), options.ignore_index, weight.shape[0], operator=_LINEAR)
    losses = chunks.run([x, weight, labels, count], options, None, dx, dweight)
    return [rows.reduce(losses, count, target.shape, options)], [dx, dweight] if early else [x, weight, labels, count]


def _scaled(gradient: Array, dloss: Array, *, in_place: bool) -> Any:
    if not (in_place and gradient.is_contiguous):
        return kernels.scale_gradient(gradient.flatten(), dloss).reshape(gradient.shape)
    kernels.scale_in_place(gradient.flatten(), dloss)
    return gradient


def _linear_backward(grads: list[Any], residuals: list[Any], wanted: Any, *, last: bool = False, **given: Any) -> Any:
    options, (dloss,) = Options(**given), grads
    if not _is_early((wanted[0] or wanted[1]).dtype, options):
        dx, dweight, _ = allocate(wanted)
        chunks.run(residuals, options, dloss.expand(residuals[0].shape[:-1]).flatten(), dx, dweight)
        return [dx, dweight, None]
    gradients = []
    for name, early, spec in zip(("x", "weight"), residuals, wanted, strict=False):
        if spec and early is None:
            raise RuntimeError(f"linear_cross_entropy: {name} did not require a gradient when the call was traced")
        gradients.append(spec and _scaled(early, dloss, in_place=last))
    return [*gradients, None]


_CROSS_ENTROPY = host.Operator(
    "cross_entropy",
    "logits target",
    _OPTIONS,
    _shapes,
    _forward,
    _backward,
    eager_forward=partial(_forward, eager=True),
    last_backward=partial(_backward, last=True),
    varying=_VARYING,
)
_LINEAR_CROSS_ENTROPY = host.Operator(
    _LINEAR,
    "x weight target",
    {**_OPTIONS, "x_learns": bool, "weight_learns": bool},
    _linear_shapes,
    _linear_forward,
    _linear_backward,
    autocast="x weight",
    last_backward=partial(_linear_backward, last=True),
    varying=_VARYING,
)


def cross_entropy(
    logits: Any,
    target: Any,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
) -> Any:
    """`-log(softmax(logits)[target])`, in float32.

    Args:
        logits: `[..., V]`. The classes are last, where PyTorch has them second.
        target: `[...]`, int32 or int64. One outside `0..V-1` that is not ignored is an error on a CPU, and gives its
            row NaN on a GPU.
        ignore_index: A row with this target has a loss and a gradient of 0, and a mean does not count it.
        reduction: "mean", "sum", or "none" for a loss of shape `[...]`. The mean of no rows is 0.
        label_smoothing: The share of the target that is spread evenly over all classes.
        softcap: Replaces the logits by `softcap * tanh(logits / softcap)`, as Gemma 2 does.
    """
    return _CROSS_ENTROPY(logits, target, ignore_index, reduction, label_smoothing, softcap)


def linear_cross_entropy(
    x: Any,
    weight: Any,
    target: Any,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
) -> Any:
    """`cross_entropy(x @ weight.T, target, ...)`, holding at most 512 MiB of the logits at a time.

    Most of the gradients' work is done in this call, so use `torch.no_grad()` if only the loss is wanted.

    Args:
        x: `[..., H]`.
        weight: `[V, H]`, of the same dtype.
        target: `[...]`, int32 or int64.
        ignore_index, reduction, label_smoothing, softcap: As for `cross_entropy`.
    """
    learns = getattr(x, "requires_grad", True), getattr(weight, "requires_grad", True)
    return _LINEAR_CROSS_ENTROPY(x, weight, target, ignore_index, reduction, label_smoothing, softcap, *learns)
