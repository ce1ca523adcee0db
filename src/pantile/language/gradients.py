"""Reverse-mode gradients of a function by the tensors that are bound to it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from pantile.ir.core import Block, Op, Value
from pantile.ir.dtypes import float32, int32, int64
from pantile.ir.program import TensorParam
from pantile.language import maths, tiles
from pantile.language.context import current, tile_level
from pantile.language.functions import Function
from pantile.language.tiles import Operand, Tile, as_tile

FIXED_ONE = 2.0**30
"""A fixed-point sum counts in parts of this size of its largest term, which leaves room for 2^32 terms."""

_SUM, _PEAK = "__sum", "__peak"


class Learning(Function):
    """A function in a backward pass, with the tensors that gather the gradients of those bound to it.

    With `sums` alone, terms are added in float32, in any order. To be deterministic a pass runs twice: with `peaks`
    alone it finds the bits of each element's largest term, and with both it adds in fixed point, in int64.
    """

    def __init__(self, function: Function, sums: Mapping[str, Any], peaks: Mapping[str, Any]) -> None:
        vars(self).update(vars(function))
        self.function, self.sums, self.peaks = function, sums, peaks
        gathering = {key + ending: x for ending, each in ((_SUM, sums), (_PEAK, peaks)) for key, x in each.items()}
        self._tensors = {**function.tensors, **gathering}

    def bind(self, **tensors: Any) -> Function:
        sums = {key: tensors.pop(key + _SUM, x) for key, x in self.sums.items()}
        peaks = {key: tensors.pop(key + _PEAK, x) for key, x in self.peaks.items()}
        return Learning(self.function.bind(**tensors), sums, peaks)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def accumulate_gradients(function: Any, grad: Operand, *args: Any) -> None:
    """Adds to the gradients of the tensors bound to `function`, given `grad`, the gradient of `function(*args)`.

    Call it once for each tile of results, in an operator's backward pass. Where no bound tensor needs a gradient it
    does nothing. An element of `grad` that is 0 adds nothing, even where the function has no derivative.
    """
    if not isinstance(function, Learning):
        return
    tile_level("accumulate_gradients")
    context, targets = current(), {}
    for key in {**function.sums, **function.peaks}:
        total, peak = (each[key]._param.name if key in each else None for each in (function.sums, function.peaks))
        bound, params = function.function.tensors[key]._param, context.program.tensors
        targets[bound.name] = total, peak
        for name in filter(None, (total, peak)):
            params[name] = replace(params[name], dims=bound.dims, writable=name == (total or peak))
    ops = context.builder.block.ops
    first = len(ops)
    y = as_tile(context.call(function.function, *args))
    gradient, y = tiles.aligned([as_tile(grad, float32), y])
    _walk_back(ops[first:], y, tiles.spread(gradient, tiles.meet(gradient._axes, y._axes)), targets)


def _walk_back(ops: list[Op], y: Tile, grad: Tile, targets: Mapping[str, tuple[str | None, str | None]]) -> None:
    """Sums and peaks have their tensor's dimensions, so what is known of a load's index holds for them."""
    from pantile.language.autodiff.activity import Paths
    from pantile.language.autodiff.reverse import Ends, Reverse
    from pantile.language.autodiff.rules import Gradient

    def deposit(load: Op, gradient: Tile) -> None:
        scatter(load.operands, load.attrs["index"], gradient, *targets[load.attrs["tensor"]])

    loads = [op.result for op in Block(ops=ops).walk() if op.name == "load" and op.attrs["tensor"] in targets]
    walk = Reverse(Ends(deposit, halves_ties=False), Paths(ops).active(loads, [y._value]))
    walk.add(y._value, Gradient(grad, masked=True))
    walk.run(ops)


def is_fixed_point(tensor: TensorParam) -> bool:
    """Whether it holds peaks, or sums in their units. Both vary with the tiles, though the gradient does not."""
    return tensor.dtype.is_integer and tensor.name.endswith((_SUM, _PEAK))


def unit_of(peak: Tile) -> Tile:
    """The power of two at or below the float32 with these bits: at least the least normal one, and perhaps infinite."""
    return maths.maximum(peak & 0x7F800000, 0x00800000).bitcast(float32)


def scatter(operands: Sequence[Value], index: Any, gradient: Tile, total: str | None, peak: str | None) -> None:
    """The transpose of a load, as atomics on the tensors with these names, which mean what they do in `Learning`."""
    builder, attrs, gradient = current().builder, {"index": index, "cache": None}, gradient.astype(float32)
    if total is None:
        gradient = maths.abs(gradient).bitcast(int32)
    elif peak is not None:
        found = builder.value("load", operands, replace(gradient._value.type, dtype=int32), tensor=peak, **attrs)
        gradient = maths.round_even(gradient / unit_of(Tile(found)) * FIXED_ONE).astype(int64)
    attrs |= {"tensor": total or peak, "kind": "add" if total else "max", "order": "relaxed", "scope": "device"}
    builder.op("atomic", [*operands, gradient._value], [gradient._value.type], (), **attrs)
