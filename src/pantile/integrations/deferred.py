"""Logits as a formula, which takes in a model's reshapes, scales and softcap. Dynamo traces this module."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

_RESHAPES = ("view", "reshape", "flatten", "squeeze", "unsqueeze")
_PRODUCTS = ("mul", "__mul__", "__rmul__")
_QUOTIENTS = ("div", "truediv", "true_divide", "__truediv__")


class Deferred(NamedTuple):
    """`scale * x @ weight.T`, or with a `cap`, `cap * tanh` of that. Its classes and x's features are `axis`."""

    x: torch.Tensor
    weight: torch.Tensor
    dtype: torch.dtype
    axis: int = -1
    scale: float = 1.0
    cap: float | None = None


def shape_of(logits: Deferred) -> list[int]:
    shape = list(logits.x.shape)
    shape[logits.axis] = logits.weight.shape[0]
    return shape


def operands(logits: Deferred) -> tuple[torch.Tensor, torch.Tensor, float | None]:
    """The x, the weight and the softcap of `linear_cross_entropy`."""
    x, factor = logits.x.movedim(logits.axis, -1), logits.scale * (1.0 if logits.cap is None else logits.cap)
    return x if abs(factor - 1.0) < 1e-12 else x * factor, logits.weight, logits.cap


def after(logits: Deferred, name: str, args: tuple[Any, ...]) -> Deferred | None:
    """The result of PyTorch's function of that name, with these further arguments, if it still has such a formula."""
    x, weight, dtype, axis, scale, cap = logits
    if name == "contiguous" and not args:
        return logits
    if (name == "float" and not args) or (name == "to" and len(args) == 1 and args[0] is torch.float32):
        return Deferred(x, weight, torch.float32, axis, scale, cap)
    if name == "tanh" and cap is None:
        return Deferred(x, weight, dtype, axis, scale, 1.0)
    if name in _PRODUCTS + _QUOTIENTS and len(args) == 1:
        return _scaled(logits, args[0], name in _QUOTIENTS)
    if axis != -1:
        return None
    if name in ("transpose", "permute"):
        return _permuted(logits, name, _numbers(args))
    if name in ("__getitem__", "getitem"):
        return _indexed(logits, args[0] if isinstance(args[0], tuple) else (args[0],))
    return _reshaped(logits, name, _numbers(args)) if name in _RESHAPES else None


def _numbers(args: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(args[0]) if len(args) == 1 and isinstance(args[0], (tuple, list)) else args


def _scaled(logits: Deferred, factor: Any, divides: bool) -> Deferred | None:
    x, weight, dtype, axis, scale, cap = logits
    if type(factor) in (torch.Tensor, torch.nn.Parameter) and factor.ndim == 0 and cap is None:
        return Deferred(x / factor if divides else x * factor, weight, dtype, axis, scale, cap)
    if not isinstance(factor, (int, float)) or not factor > 0:
        return None
    factor = 1.0 / factor if divides else factor
    return Deferred(x, weight, dtype, axis, *((scale * factor, None) if cap is None else (scale, cap * factor)))


def _permuted(logits: Deferred, name: str, axes: tuple[Any, ...]) -> Deferred:
    x, weight, dtype, _, scale, cap = logits
    moved, places = getattr(x, name)(*axes), [axis % x.ndim for axis in axes]
    if name == "permute":
        axis = places.index(x.ndim - 1)
    else:
        axis = min(places) if x.ndim - 1 in places else x.ndim - 1
    return Deferred(moved, weight, dtype, axis - x.ndim, scale, cap)


def _indexed(logits: Deferred, index: tuple[Any, ...]) -> Deferred | None:
    """By slices and numbers, or by a tensor that picks rows."""
    x, weight, dtype, axis, scale, cap = logits
    if len(index) == 1 and type(index[0]) is torch.Tensor and index[0].ndim < x.ndim:
        return Deferred(x[index[0]], weight, dtype, axis, scale, cap)
    if not all([each is ... or type(each) in (int, slice) for each in index]):  # noqa: C419
        return None
    if index and index[-1] is not ... and (len(index) >= x.ndim or ... in index):
        if not isinstance(index[-1], slice):
            return None
        index, weight = (*index[:-1], slice(None)), weight if index[-1] == slice(None) else weight[index[-1]]
    elif len(index) > x.ndim:
        return None
    return Deferred(x[index], weight, dtype, axis, scale, cap)


def _reshaped(logits: Deferred, name: str, args: tuple[Any, ...]) -> Deferred | None:
    """Only where the classes stay the last axis."""
    x, weight, dtype, axis, scale, cap = logits
    if not args or not all([isinstance(each, (int, torch.SymInt)) for each in args]):  # noqa: C419
        return None
    if name in ("view", "reshape"):
        rows = 1
        for size in args[:-1]:
            rows = rows * size
        if args[-1] != weight.shape[0] and not (args[-1] == -1 and rows * x.shape[-1] == x.numel()):
            return None
        return Deferred(x.reshape(*args[:-1], x.shape[-1]), weight, dtype, axis, scale, cap)
    last = x.ndim if name == "unsqueeze" else x.ndim - 1
    if (name == "flatten" and len(args) != 2) or -1 in args or last in args:
        return None
    return Deferred(getattr(x, name)(*args), weight, dtype, axis, scale, cap)
