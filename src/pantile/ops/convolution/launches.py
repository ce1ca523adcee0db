"""Which kernels a convolution and its gradients run, and on which views.

Images are `[batch, rows, columns, channels]` here, and weights `[outputs, rows, columns, inputs]`, with any strides.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import pantile as pt
from pantile.ops._rows import cdiv, with_padded_rows
from pantile.ops.convolution import boxes, kernels, patches, schedules
from pantile.ops.reductions import sum_into
from pantile.runtime import host
from pantile.runtime.array import padded
from pantile.runtime.host import Array

FEW_CHANNELS = 16
"""Below this many input channels, a row of taps is folded into them."""


class Axis(NamedTuple):
    """Along rows or columns, output p and tap r meet at the input's position `p * stride + start + r * dilation`."""

    stride: int
    start: int
    dilation: int

    def reach(self, taps: int) -> int:
        return self.dilation * (taps - 1) + 1


POINTWISE = Axis(1, 0, 1)
Axes = tuple[Axis, Axis]


def _offsets(axes: Axes) -> kernels.Offsets:
    return kernels.Offsets(axes[0].start, axes[1].start, axes[0].dilation, axes[1].dilation)


def _strides(axes: Axes) -> tuple[int, int]:
    return axes[0].stride, axes[1].stride


def _is_depthwise(weight: Array, groups: int) -> bool:
    return groups > 1 and weight.shape[-1] == 1


def _split(x: Array, axis: int, groups: int, depthwise: bool) -> Array:
    """A view with an axis for the groups, if there are several: the last if `depthwise`, and otherwise the first."""
    if groups == 1:
        return x
    axis %= x.ndim
    parts = x.reshape(*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :])
    return parts.movedim(axis, -1 if depthwise else 0)


def _filters(weight: Array, groups: int) -> Any:
    if not _is_depthwise(weight, groups):
        return with_padded_rows(_split(weight, 0, groups, False))
    weight = _split(weight, 0, groups, True)
    return kernels.collect(weight, out=padded(weight.shape, weight.dtype))


def _merge_positions(x: Array, y: Array, taps: int, axes: Axes) -> tuple[Array, Array]:
    """Where each position stands alone, views of both as one long row, which boxes cover with no waste."""
    if taps == 1 and x.shape[:-1] == y.shape[:-1] and all(axis[:2] == (1, 0) for axis in axes):
        first, second = (each.view(*each.shape[:-4], 1, 1, -1, each.shape[-1]) for each in (x, y))
        if first is not None and second is not None:
            return first, second
    return x, y


def _apply(x: Array, weight: Array, bias: Array | None, y: Array, axes: Axes, depthwise: bool) -> None:
    """One launch, on views that `_split` made."""
    if depthwise:
        box = None if host.target() else boxes.interpreted_box(y.shape[:3])
        top, left, down, across = _offsets(axes)
        patch = patches.patch(host.target(), y.shape[1:3], weight.shape[1:4], _strides(axes), (down, across))
        kernels.convolve_depthwise(x, weight, bias, top, left, out=y, patch=patch, box=box)
    else:
        x, y = _merge_positions(x, y, math.prod(weight.shape[-3:-1]), axes)
        fixed = {} if host.target() else {"box": boxes.interpreted_box(y.shape[-4:-1]), "depth": x.shape[-1]}
        kernels.convolve(x, weight, bias, _offsets(axes), out=y, stride=_strides(axes), **fixed)


def _folds(weight: Array, axes: Axes, groups: int) -> bool:
    return groups == 1 and weight.shape[3] < FEW_CHANNELS and weight.shape[2] > 1 and axes[1].dilation == 1


def _folded(x: Array, axis: Axis, columns: int, taps: int) -> Array:
    """For each of `columns` outputs, the channels of its `taps` inputs side by side. These windows overlap in memory.

    Zeros follow each position's channels, as many as make every window start on a multiple of 16 bytes.
    """
    (b, h, _, c), vector = x.shape, 16 // x.dtype.bytes
    unit = vector // math.gcd(vector, axis.stride)
    channels, length = cdiv(c, unit) * unit, (columns - 1) * axis.stride + taps
    wider = host.empty((b, h, cdiv(length, vector) * vector, channels), x.dtype)
    kernels.surround(x, -axis.start, out=wider)
    return Array(wider.memory, 0, (b, h, columns, taps * channels), (*wider.strides[:2], axis.stride * channels, 1))


def forward(x: Array, weight: Array, bias: Array | None, y: Array, axes: Axes, groups: int) -> None:
    if not (x.size and weight.size and y.size):
        host.copy(bias or host.zeros((), y.dtype), y)
        return
    if _folds(weight, axes, groups):
        x = _folded(x, axes[1], y.shape[2], weight.shape[2])
        weight = _folded(weight, axes[1]._replace(start=0), 1, weight.shape[2])
        axes = axes[0], POINTWISE
    depthwise = _is_depthwise(weight, groups)
    x, weight = with_padded_rows(_split(x, -1, groups, depthwise)), _filters(weight, groups)
    _apply(x, weight, bias and _split(bias, 0, groups, depthwise), _split(y, -1, groups, depthwise), axes, depthwise)


def _phases(axis: Axis, size: int, taps: int) -> list[tuple[slice, slice, Axis] | None]:
    """Inputs a stride apart meet the same taps, so their gradient is a convolution with a stride of 1.

    For each phase: its inputs, its taps, and where they meet in the output. None if no tap meets it.
    """
    period = axis.stride // math.gcd(axis.stride, axis.dilation)
    phases: list[tuple[slice, slice, Axis] | None] = [None] * min(axis.stride, size)
    for tap in range(min(period, taps)):
        shift, phase = divmod(axis.start + tap * axis.dilation, axis.stride)
        if phase < size:
            backwards = Axis(1, -shift, -period * axis.dilation // axis.stride)
            phases[phase] = slice(phase, None, axis.stride), slice(tap, None, period), backwards
    return phases


def gradient_view(dy: Array, weight: Array, groups: int) -> Array:
    """The output's gradient, as the two functions below take it."""
    return with_padded_rows(_split(dy, -1, groups, _is_depthwise(weight, groups)))


def input_gradient(dy: Array, weight: Array, shape: Sequence[int], axes: Axes, groups: int) -> Array:
    if not (dy.size and weight.size and math.prod(shape)):
        return host.zeros(shape, dy.dtype)
    rows, columns = (_phases(axis, shape[i], weight.shape[i]) for i, axis in enumerate(axes, 1))
    dx = (host.empty if all(rows + columns) else host.zeros)(shape, dy.dtype)
    depthwise = _is_depthwise(weight, groups)
    weight, into = _filters(weight, groups), _split(dx, -1, groups, depthwise)
    lead = (slice(None),) * (1 if depthwise else weight.ndim - 3)
    weight = weight.transpose(len(lead) - 1, len(lead) + 2)
    for (h, r, down), (w, s, across) in itertools.product(filter(None, rows), filter(None, columns)):
        _apply(dy, weight[*lead, r, s], None, into[*lead, h, w], (down, across), depthwise)
    return dx


def _met(taps: int, outputs: int, axis: Axis) -> slice:
    """The inputs up to the last that an output meets. A box that overhangs dy would multiply the rest by zero."""
    return slice(max((outputs - 1) * axis.stride + axis.start + axis.reach(taps), 0))


def weight_gradient(x: Array, dy: Array, weight: Array, axes: Axes, groups: int) -> Array:
    depthwise = _is_depthwise(weight, groups)
    positions = dy.shape[1:3] if depthwise else dy.shape[-3:-1]
    x = x[:, *map(_met, weight.shape[1:3], positions, axes)]
    if not (x.size and dy.size and weight.size):
        return host.zeros(weight.shape, weight.dtype)
    outputs, height, width, inputs = weight.shape
    if _folds(weight, axes, groups):
        x = _folded(x, axes[1], dy.shape[2], width)
        wide = _correlate(x, dy, (outputs, height, 1, x.shape[3]), (axes[0], POINTWISE), 1, False)
        return wide.reshape(outputs, height, width, -1)[..., :inputs]
    return _correlate(with_padded_rows(_split(x, -1, groups, depthwise)), dy, weight.shape, axes, groups, depthwise)


def _correlate(x: Array, dy: Array, shape: Sequence[int], axes: Axes, groups: int, depthwise: bool) -> Array:
    outputs, height, width, inputs = shape
    dweight, counts = host.empty(shape, x.dtype), (groups, outputs // groups, height * width, inputs)
    total, stride = _split(dweight.flatten(1, 2), 0, groups, depthwise), _strides(axes)
    if not depthwise:
        x, dy = _merge_positions(x, dy, height * width, axes)
    plan = schedules.walk(host.target(), x.dtype, dy.shape[:3] if depthwise else dy.shape[-4:-1], stride, counts)
    kernel = kernels.correlate_depthwise if depthwise else kernels.correlate
    kernel.using(plan.schedule)(x, dy, _offsets(axes), width, out=total, stride=stride, box=plan.box, taps=plan.taps)
    sides = zip((height, width), dy.shape[-3:-1], plan.box[1:], strict=True)
    if not depthwise and any(taps > 1 and size % side for taps, size, side in sides):
        kernels.correlate_nans(x, dy, total, _offsets(axes), width, stride=stride)
    return dweight


def bias_gradient(dy: Array, weight: Array, dtype: pt.DType, groups: int) -> Array:
    dbias, depthwise = host.empty(weight.shape[:1], dtype), _is_depthwise(weight, groups)
    first = 0 if depthwise else dy.ndim - 4
    sum_into(dy.flatten(first, first + 2), first, _split(dbias, 0, groups, depthwise))
    return dbias
