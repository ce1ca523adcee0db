"""Reverse-mode gradients of a function by the tensors that are bound to it."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from pantile.ir.core import UNIT, Op, Value
from pantile.ir.dtypes import float32, int32, int64
from pantile.ir.errors import CompileError
from pantile.ir.program import TensorParam
from pantile.language import derivatives, maths, tiles
from pantile.language.context import current, tile_level
from pantile.language.functions import Function
from pantile.language.tiles import Operand, Tile, as_tile, select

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
    walk = _Reverse(targets, set())
    walk.run(ops[first:], [(y._value, as_tile(grad, float32))])


def is_fixed_point(tensor: TensorParam) -> bool:
    """Whether it holds peaks, or sums in their units. Both vary with the tiles, though the gradient does not."""
    return tensor.dtype.is_integer and tensor.name.endswith((_SUM, _PEAK))


def unit_of(peak: Tile) -> Tile:
    """The power of two at or below the float32 with these bits: at least the least normal one, and perhaps infinite."""
    return maths.maximum(peak & 0x7F800000, 0x00800000).bitcast(float32)


def _summed_to(grad: Tile, value: Value) -> Tile:
    """The gradient of a value that was repeated and cut to `grad`'s axes."""
    axes, extra = value.type.axes, max(grad.ndim - len(value.type.axes), 0)
    grad = tiles.with_rank(grad, len(axes) + extra)
    padded = (UNIT,) * extra + axes
    for axis in range(grad.ndim):
        if padded[axis] == UNIT:
            grad = tiles.reduced("add", grad, axis)
        elif grad._value.type.axes[axis] != padded[axis]:
            grad = grad.pad(0.0, axis)
    return tiles.reshaped(tiles.spread(grad, padded), axes)


class _Reverse:
    """One backward walk over a list of ops. `targets` has the names of a learning tensor's sum and peak."""

    def __init__(self, targets: Mapping[str, tuple[str | None, str | None]], varying: set[Value]) -> None:
        self.targets, self.varying = targets, varying
        self.grads: dict[Value, Tile] = {}

    def run(self, ops: Sequence[Op], seeds: Sequence[tuple[Value, Tile]]) -> None:
        for op in ops:
            inner = [op, *(each for block in op.blocks for each in block.walk())]
            if any(map(self._learns, inner)) or not self.varying.isdisjoint(derivatives.reads_of(op)):
                self.varying.update(result for result in op.results if result.dtype.is_float)
        for value, grad in seeds:
            self._add(value, grad)
        for op in reversed(ops):
            if any(result in self.grads for result in op.results):
                self._step(op)

    def _learns(self, op: Op) -> bool:
        return op.name == "load" and op.attrs["tensor"] in self.targets

    def _add(self, value: Value, grad: Tile) -> None:
        if value in self.varying:
            grad = _summed_to(grad, value)
            self.grads[value] = self.grads[value] + grad if value in self.grads else grad

    def _step(self, op: Op) -> None:
        if op.name == "if":
            self._branch(op)
        elif op.blocks:
            raise CompileError(
                "a bound tensor's gradient cannot be followed through a run-time loop; use pt.unroll", op.location
            )
        elif op.name == "load":
            self._scatter(op, self.grads[op.result])
        elif (operand := current().sigmoids.get(op.result)) is not None:
            self._scale(operand, self.grads[op.result], Tile(op.result) * (1 - Tile(op.result)))
        elif op.name not in derivatives.FLAT:
            for position, operand in enumerate(op.operands):
                if operand in self.varying:
                    self._operand(op, position, self.grads[op.result])

    def _scale(self, value: Value, grad: Tile, slope: Operand) -> None:
        self._add(value, grad * slope if isinstance(slope, float) else select(grad == 0, 0.0, grad * slope))

    def _operand(self, op: Op, position: int, grad: Tile) -> None:
        value, operands = op.operands[position], [Tile(each) for each in op.operands]
        if (rules := derivatives.slopes_of(op.name)) is not None:
            self._scale(value, grad, rules[position](*operands, Tile(op.result)))
        elif op.name in derivatives.CHOICES:
            sides = (0.0, grad) if position == len(operands) - 1 else (grad, 0.0)
            self._add(value, select(derivatives.takes_first(op), *sides))
        elif op.name in ("cast", "broadcast") or (op.name == "reduce" and op.attrs["kind"] == "add"):
            self._add(value, grad)
        elif op.name == "pad" and position == 0:
            self._add(value, tiles.spread(grad, tiles.meet(grad._value.type.axes, value.type.axes)))
        elif op.name == "reshape":
            self._add(value, tiles.reshaped(grad, value.type.axes))
        elif op.name == "transpose":
            self._add(value, grad.transpose(*map(op.attrs["order"].index, range(grad.ndim))))
        elif op.name == "dot":
            a, b = (each.astype(float32) for each in operands[:2])
            self._add(value, grad if position == 2 else a.T @ grad if position else grad @ b.T)
        else:
            raise CompileError(f"a bound tensor's gradient cannot be followed through {op.name}", op.location)

    def _branch(self, op: Op) -> None:
        """Takes the branch again, and walks back through a copy of the side that ran."""
        outer = [value for value in derivatives.reads_of(op) if value in self.varying]

        def side(index: int) -> list[Value]:
            ops, yields = derivatives.repeat(op.blocks[index])
            walk = _Reverse(self.targets, set(outer))
            walk.run(ops, [(x, self.grads[y]) for x, y in zip(yields, op.results, strict=True) if y in self.grads])
            return [tiles.spread(as_tile(walk.grads.get(x, 0.0)), x.type.axes)._value for x in outer]

        grads = current().builder.branch(op.operands[0], functools.partial(side, 0), functools.partial(side, 1))
        for value, grad in zip(outer, grads, strict=True):
            self._add(value, Tile(grad))

    def _scatter(self, load: Op, grad: Tile) -> None:
        """The transpose of a load. Sums and peaks have the tensor's dimensions, so what is known of its index holds."""
        builder, (total, peak) = current().builder, self.targets[load.attrs["tensor"]]
        attrs = {"index": load.attrs["index"], "cache": None}
        if total is None:
            grad = maths.abs(grad).bitcast(int32)
        elif peak is not None:
            found = builder.value("load", load.operands, replace(load.result.type, dtype=int32), tensor=peak, **attrs)
            grad = maths.round_even(grad / unit_of(Tile(found)) * FIXED_ONE).astype(int64)
        attrs |= {"tensor": total or peak, "kind": "add" if total else "max", "order": "relaxed", "scope": "device"}
        builder.op("atomic", [*load.operands, grad._value], [grad._value.type], (), **attrs)
