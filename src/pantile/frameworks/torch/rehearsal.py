"""Runs a model's code on meta tensors, so that workers compile all its kernels side by side before the real call."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import torch

from pantile.frameworks.torch.modes import is_watched
from pantile.ir.program import ALIGNMENT
from pantile.language.context import setting
from pantile.runtime.array import Array, Memory, empty
from pantile.runtime.frameworks import Description, Place
from pantile.runtime.plans import record_at
from pantile.runtime.spec import TensorSpec, as_dtype
from pantile.runtime.tables import bound_tensors, rebind

if TYPE_CHECKING:
    from pantile.runtime.operator import Arrays, Operator

_CACHED = 6  # different calls, after which the disk cache is taken to have the rest too
_REPEATS = 80  # calls in a row, after which the remaining layers are taken to be like those before

active: ContextVar[Rehearsal | None] = ContextVar("pantile_rehearsal", default=None)


class NothingNew(Exception):
    """Ends the code of a rehearsal that `is_impatient`."""


class Rehearsal:
    """Takes each operator's call that has a meta tensor. It launches nothing, and gives meta tensors.

    Attributes:
        is_cold: Whether any kernel so far was missing from the disk cache.
        is_impatient: Whether a call raises `NothingNew` once more are unlikely to find such a kernel.
    """

    def __init__(self, place: Place) -> None:
        self._place, self._repeats = place, 0
        self.is_cold = self.is_impatient = False
        self._outputs: dict[Hashable, Sequence[Any]] = {}

    def call(self, operator: Operator, tensors: Sequence[Any], options: dict[str, Any]) -> list[Any]:
        given, count = [*tensors, *bound_tensors(options.items()).values()], len(tensors)
        learns = operator.backward is not None and torch.is_grad_enabled()
        wanted = [TensorSpec(x.shape, x.dtype) if learns and x is not None and x.requires_grad else None for x in given]
        described = [None if x is None else _describe(x) for x in given]

        def code(arrays: list[Array | None]) -> Arrays:
            bound = rebind(options, iter(arrays[count:]))
            outputs, residuals = operator._record_forward(arrays[:count], bound, any(wanted))
            if any(wanted):
                results = [*outputs, *(arrays[position] for position in operator.changing)]
                grads = [empty(y.shape, y.dtype) if y and y.dtype.is_float else None for y in results]
                operator._record_backward(grads, residuals, wanted, bound)
            return outputs

        if (key := (operator, *described, *wanted, *operator._key(options))) not in self._outputs:
            from pantile.runtime import ahead

            arrays = [_array(x, position) if x else None for position, x in enumerate(described)]
            plan, kernels = ahead.guess(lambda: record_at(self._place, code, arrays))
            ahead.hand_over(missing := [*filter(ahead.is_missing, kernels)])
            self._outputs[key], self.is_cold = plan.results, self.is_cold or bool(missing)
            self._repeats = 0
        self._repeats += 1
        if self.is_impatient and (self._repeats > _REPEATS or (len(self._outputs) >= _CACHED and not self.is_cold)):
            raise NothingNew
        return [y and _meta(y, any(wanted)) for y in self._outputs[key]]


def _describe(x: torch.Tensor) -> Description:
    address = int(x.storage_offset()) * x.element_size() if x.is_meta else x.data_ptr()
    return Description(tuple(x.shape), x.stride(), x.dtype, None, address % ALIGNMENT)


def _array(x: Description, position: int) -> Array:
    return Memory(as_dtype(x.dtype), tuple(x.shape), x.strides, position, "a tensor", x.phase).whole()


def _meta(y: Array, learns: bool) -> torch.Tensor:
    dtype = getattr(torch, y.dtype.name)
    return torch.empty(y.shape, dtype=dtype, device="meta", requires_grad=learns and y.dtype.is_float)


def rehearse(place: Place, code: Callable[[Rehearsal], object]) -> None:
    """An error ends the code and no more: it may need data, and else the real call will raise it."""
    from pantile.runtime import ahead, workers

    is_plain = active.get() is None and not (is_watched() or torch._C._is_any_autocast_enabled())
    if place.device is not None and is_plain and workers.count() > 0:
        with (
            contextlib.suppress(Exception),
            ahead.compiling(place.device.target),
            setting(active, rehearsal := Rehearsal(place)),
        ):
            code(rehearsal)
