"""Tiles that are held as one partial for each thread along a reduction, and the rewriting of ops to make them.

The partials of a tile are one more axis, the last, which lies along the threads that the reduction would cross.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from pantile.compiler.analysis.softmax import made_by, number
from pantile.compiler.tile.masks import extents
from pantile.ir.core import Axis, Block, Op, Type, Value
from pantile.ir.dtypes import DType, bool_, int32
from pantile.ir.layout import Layout
from pantile.ir.ops.tile import identity
from pantile.ir.rewrite import Rewriter, like


@dataclass(frozen=True)
class Reduction:
    """`op` ends reductions of x along `axes`, one after the other. `steps` are those, and the masks between them."""

    op: Op
    x: Value
    axes: tuple[int, ...]
    steps: tuple[Op, ...]

    @staticmethod
    def ending_in(op: Op) -> Reduction:
        kind, (x,), axes, steps = op.attrs["kind"], op.operands, [op.attrs["axis"]], [op]
        while True:
            mask = made_by(x, "mask")
            mask = mask if mask and number(mask.operands[1]) == identity(kind, x.dtype) else None
            inner = made_by(mask.operands[0] if mask else x, "reduce")
            if inner is None or inner.attrs["kind"] != kind:
                return Reduction(op, x, tuple(sorted(axes)), tuple(steps))
            (x,) = inner.operands
            axes.append(inner.attrs["axis"])
            steps += [mask, inner] if mask else [inner]

    @property
    def layout(self) -> Layout:
        """Of the result's partials."""
        return self.x.type.layout.partials(self.axes)


class Partials:
    """Builds partials with `b`. `layout` is that of one tile's, and the others differ only in axes of one element."""

    def __init__(self, b: Rewriter, layout: Layout) -> None:
        self.b, self.layout, self.threads = b, layout, layout.shape[-1]

    def new(self, dtype: DType, layout: Layout, name: str | None = None) -> Value:
        return Value(Type(dtype, tuple(map(Axis, layout.shape)), layout), name=name)

    def layout_of(self, shape: Sequence[int]) -> Layout:
        layout = self.layout.reshape((*shape, self.threads))
        assert layout is not None
        return layout

    def widen(self, value: Value, layout: Layout | None = None) -> None:
        """Makes a value stand for its partials."""
        axes = (*value.type.axes, Axis(self.threads))
        value.type, value.facts = Type(value.dtype, axes, layout or self.layout_of(value.shape)), None

    def shared(self, x: Value, layout: Layout) -> Value:
        """An operand that is the same for every partial, to broadcast onto that layout."""
        if not x.shape:
            return x
        return self.b.define("reshape", [x], self.new(x.dtype, layout.collapse((*x.shape, 1)), x.name)).result

    def ranked(self, partials: Value, onto: Value) -> Value:
        """The partials of a scalar need the rank of those that they broadcast onto."""
        if len(partials.shape) == len(onto.shape):
            return partials
        layout = Layout.of(*[()] * (len(onto.shape) - 1), partials.type.layout.axes[-1])
        return self.b.define("reshape", [partials], self.new(partials.dtype, layout)).result

    def seeded(self, x: Value, kind: str, layout: Layout) -> Value:
        """Partials that combine to x. One thread gets a term of a sum, and the others -0.0, which changes nothing."""
        b, result = self.b, self.new(x.dtype, layout, x.name)
        if (constant := number(x)) is not None and (kind != "add" or constant == 0):
            return b.define("broadcast", [b.constant(constant, x.dtype)], result).result
        if kind != "add":
            return b.define("broadcast", [self.shared(x, layout)], result).result
        along = layout.collapse((*[1] * (len(layout.shape) - 1), self.threads))
        places = b.define("iota", [], self.new(int32, Layout.of(layout.axes[-1]))).result
        places = b.define("reshape", [places], self.new(int32, along)).result
        is_first = b.define("eq", [places, b.constant(0)], self.new(bool_, along)).result
        return b.define("where", [is_first, self.shared(x, layout), b.constant(-0.0, x.dtype)], result).result

    def reduce_in_threads(self, reduction: Reduction) -> None:
        """Defines the result of a reduction, which has been widened."""
        b, x = self.b, reduction.x
        for mask in (op for op in reduction.steps if op.name == "mask"):
            cut = extents(mask)
            x = b.define("mask", [x, mask.operands[1], *cut.values()], like(x), cut=tuple(cut)).result
        b.define("thread_reduce", [x], reduction.op.result, kind=reduction.op.attrs["kind"], axes=reduction.axes)

    def combined(self, partials: Value, kind: str) -> Value:
        """The reduction across threads, which keeps its axis."""
        layout, axis = partials.type.layout, len(partials.shape) - 1
        result = self.new(partials.dtype, layout.with_axis(axis, []), partials.name)
        return self.b.define("reduce", [partials], result, kind=kind, axis=axis).result

    def rewrite(self, block: Block, held: set[Value], kinds: dict[Value, str], ends: dict[Op, Reduction]) -> None:
        """Gives the ops that make `held` values operands to match. `kinds` says how the partials of each combine."""
        b = self.b

        def term(x: Value, place: Value) -> Value:
            return x if x in held else self.seeded(x, kinds[place], place.type.layout)

        def operand(op: Op, position: int, x: Value) -> Value:
            if x in held:
                return x if op.name == "reshape" else self.ranked(x, op.result)
            is_term = op.result in kinds and position in term_places(op)
            return term(x, op.result) if is_term else self.shared(x, op.result.type.layout)

        def feed(values: list[Value], places: list[Value]) -> None:
            for i, place in enumerate(places, len(values) - len(places)):
                values[i] = term(values[i], place) if place in held else values[i]

        def visit(inner: Block, places: list[Value]) -> None:
            with b.rewriting(inner) as ops:
                for op in ops:
                    b.location = op.location
                    if op in ends:
                        self.reduce_in_threads(ends[op])
                        continue
                    if op.blocks:
                        feed(op.operands, [] if op.name == "if" else op.results)
                        for each in op.blocks:
                            visit(each, op.results)
                    elif op.results and op.results[0] in held:
                        op.operands = [operand(op, i, x) for i, x in enumerate(op.operands)]
                    b.keep(op)
                feed(inner.yields, places)

        visit(block, [])


def term_places(op: Op) -> tuple[int, ...]:
    """Which operands of an op are combined or chosen between, as opposed to scaling or choosing."""
    return {"where": (1, 2), "mul": (), "div": (), "neg": (0,), "reshape": (0,)}.get(op.name, (0, 1))
