"""Stores the partials of a split loop, and combines them in the order of their parts.

They go through tensors that the program gains. In a cluster those stand for its blocks' shared memory, and the parts
are a constant number. Otherwise they are a workspace in global memory, and that number is the size of PARTS.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial, reduce

from pantile.compiler.analysis.accumulators import Rule
from pantile.compiler.analysis.forms import Rate
from pantile.compiler.analysis.splitting import Nest
from pantile.compiler.split import IN_CLUSTER, IN_WORKSPACE, PARTS, PROGRAMS
from pantile.compiler.split.windows import Window, Windows
from pantile.ir import integers
from pantile.ir.core import UNIT, Axis, Type, Value
from pantile.ir.dtypes import bool_, int32
from pantile.ir.ops.tile import Index
from pantile.ir.program import ALIGNMENT, Stride, TensorParam
from pantile.ir.rewrite import Rewriter

Item = tuple[int, Window]
"""A window of the partial at some place among a nest's."""

Reader = Callable[[Item], Value]

_FEW, _MANY = 4096, 8192  # elements that a block loads at once, from few parts and from many
_MOST_UNROLLED, _LEAST_STACKED, _MOST_STACKED = 8, 16, 1024


class Partials:
    """Those of the nest that ends `stage`. `parts` is None unless they are a cluster.

    With `many`, the threads of a block share out the parts as well as the elements. If they are `folded`, a launch of
    its own has combined them into a single part, which has tensors of its own.
    """

    def __init__(
        self, b: Rewriter, nest: Nest, stage: int, parts: int | None, many: bool, folded: bool = False
    ) -> None:
        self.b, self.nest, self.parts, self.many, self.folded = b, nest, parts, many, folded
        prefix = IN_CLUSTER if parts else IN_WORKSPACE + "Folded" * folded
        self.names = [f"{prefix}{stage}_{place}" for place in range(len(nest.rules))]
        for name, value in zip(self.names, nest.partials, strict=True):
            dims = (*([str(parts)] if parts else [PROGRAMS, "1" if folded else PARTS]), *map(str, value.shape))
            strides, listed = _strides(value)[-len(dims) :], b.program.has_lists
            b.program.tensors[name] = TensorParam(name, value.dtype, dims, strides, True, True, listed)
            b.program.dims.update({dim: int(dim) if dim.isdigit() else 1 for dim in dims})

    def store(self, values: Mapping[Item, Value], part: Value, windows: Windows) -> None:
        b = self.b
        b.location = self.nest.op.location
        for (place, window), value in values.items():
            name, starts = self.names[place], [*self._program(), part, *map(windows.offset, window)]
            index = (*[Index("point", inside=True)] * (len(starts) - len(value.shape)), *_spans(0, len(value.shape)))
            b.op("store", [*starts, value], tensor=name, index=index)

    def combine(self, wanted: Collection[Item], windows: Windows, count: Value | None = None) -> dict[Item, Value]:
        """Of all the parts, or of the first `count`, which is at least 1."""
        b = self.b
        b.location = self.nest.op.location
        leaders = [self._leader(item) for item in wanted if self.nest.rules[item[0]].leader is not None]
        items = [*dict.fromkeys([*leaders, *wanted])]
        if self.folded:
            return {item: self._load(windows, b.constant(0), item) for item in wanted}
        if not self.parts:
            return self._merge_all(items, windows, count or self._count())
        ranks = [b.constant(rank) for rank in range(self.parts - (count is not None))]
        if count is not None:
            return self._merge(items, [partial(self._load_if, windows, rank, count) for rank in ranks])
        if self.parts > 2 and all(any(window) and self.nest.rules[place].kind != "pick" for place, window in wanted):
            # Each block has a slice to itself, and starts at another peer, so that they do not all read one at once.
            ranks = [b.apply("mod", b.apply("add", windows.number, rank), self.parts) for rank in ranks]
        return self._merge(items, [partial(self._load, windows, rank) for rank in ranks])

    def _program(self) -> list[Value]:
        """This program's number in the kernel's own grid, whose axes come before any that a split adds."""
        if self.parts:
            return []
        b = self.b
        number = b.constant(0, b.program.index_dtype)
        for position, axis in enumerate(b.program.grid):
            count = b.apply("floordiv", b.apply("add", b.size(axis.dim), axis.tile - 1), axis.tile)
            count = b.apply("add", count, b.size(axis.extra)) if axis.extra else count
            index = b.value("program_index", (), Type(b.program.index_dtype), axis=position)
            number = b.apply("add", b.apply("mul", number, count), index)
        return [integers.assume(number, 0)]

    def _leader(self, item: Item) -> Item:
        window, rule = item[1], self.nest.rules[item[0]]
        assert rule.leader is not None
        if rule.kind == "pick":
            return rule.leader, window
        cuts = (window[axis] for axis in rule.axes)
        return rule.leader, tuple(next(cuts) if size > 1 else None for size in self.nest.partials[rule.leader].shape)

    def _load(self, windows: Windows, part: Value, item: Item, stack: Axis | None = None, inside: bool = True) -> Value:
        """One part's, or a `stack` of those from that part on."""
        (place, window), b = item, self.b
        value = self.nest.partials[place]
        axes = windows.axes(value, window)
        own = Index("span", 0, inside=True) if stack else Index("point", inside=inside)
        index = (*[Index("point", inside=True)] * (not self.parts), own, *_spans(bool(stack), len(axes)))
        starts = [*self._program(), part, *map(windows.offset, window)]
        if self.parts:  # shared memory holds the padding too, so it is read without masks
            type_ = Type(value.dtype, tuple(Axis(axis.size) for axis in axes))
            return self._cut(b.value("load", starts, type_, tensor=self.names[place], index=index), axes)
        type_ = Type(value.dtype, (stack, *axes) if stack else axes)
        return b.value("load", starts, type_, tensor=self.names[place], index=index)

    def _load_if(self, windows: Windows, part: Value, count: Value, item: Item) -> Value:
        """From `count` on, it changes nothing that it joins: it is 0 for a sum, and otherwise the last part again."""
        b, is_sum = self.b, self.nest.rules[item[0]].kind == "add"
        if is_sum and not self.parts:
            return self._load(windows, b.apply("where", b.apply("lt", part, count), part, -1), item, inside=False)
        loaded = self._load(windows, b.apply("minimum", part, b.apply("sub", count, 1)), item)
        return b.apply("where", b.apply("lt", part, count), loaded, 0) if is_sum else loaded

    def _count(self) -> Value:
        return integers.assume(self.b.cast(self.b.size(PARTS), int32), 1)

    def _cut(self, x: Value, axes: tuple[Axis, ...]) -> Value:
        return x if x.type.axes == axes else self.b.value("broadcast", [x], Type(x.dtype, axes))

    def _merge(self, items: Sequence[Item], parts: Sequence[Reader]) -> dict[Item, Value]:
        """Leaders come first among the items."""
        b, found, read = self.b, dict[Item, Value](), dict[Item, list[Value]]()

        def terms(item: Item, rule: Rule) -> Iterator[Value]:
            """Each is loaded only when it is added, so that few need be in registers at once."""
            for i, part in enumerate(parts):
                leader = self._leader(item) if rule.rate else None
                yield self._weighted(part(item), read[leader][i], found[leader], rule, 0) if leader else part(item)

        for item in items:
            rule = self.nest.rules[item[0]]
            if rule.kind == "pick":
                assert rule.leader is not None
                kind, (best, *others) = self.nest.rules[rule.leader].kind, read[self._leader(item)]
                found[item] = parts[0](item)
                for other, part in zip(others, parts[1:], strict=True):
                    better = b.apply("gt" if kind == "maximum" else "lt", other, best)
                    found[item], best = b.apply("where", better, part(item), found[item]), b.apply(kind, best, other)
            elif any(other.leader == item[0] for other in self.nest.rules):
                read[item] = [*terms(item, rule)]
                found[item] = reduce(partial(b.apply, rule.kind), read[item])
            else:
                found[item] = reduce(partial(b.apply, rule.kind), terms(item, rule))
        return found

    def _merge_all(self, items: Sequence[Item], windows: Windows, count: Value) -> dict[Item, Value]:
        """A loop over the workspace that takes several parts in a step, since the time goes on latency."""
        b = self.b
        first = [self._load(windows, b.constant(0), item) for item in items]
        elements = sum(value.type.count for value in first)
        depth = min(1 << max((_MANY // elements).bit_length() - 1, 0), _MOST_STACKED)
        stacked = self.many and depth >= _LEAST_STACKED and all(map(self._reduces, items))
        depth = depth if stacked else min(max(_FEW // elements, 1), _MOST_UNROLLED)

        def step(i: Value, *state: Value) -> list[Value]:
            start = integers.assume(b.apply("add", b.apply("mul", i, depth), 1), 1)
            parts: list[Reader] = [dict(zip(items, state, strict=True)).__getitem__]
            if stacked:
                live = integers.assume(b.apply("minimum", b.apply("sub", count, start), depth), 1, depth)
                stacks = {item: self._load(windows, start, item, Axis(depth, live)) for item in items}
                parts.append(self._reduce(stacks).__getitem__)
            else:
                parts += [partial(self._load_if, windows, b.apply("add", start, j), count) for j in range(depth)]
            merged = self._merge(items, parts)
            return [merged[item] for item in items]

        steps = b.apply("floordiv", b.apply("add", count, depth - 2), depth)
        return dict(zip(items, b.loop(steps, first, step), strict=True))

    def _reduces(self, item: Item) -> bool:
        """Whether `reduce` can combine it."""
        kind, dtype = self.nest.rules[item[0]].kind, self.nest.partials[item[0]].dtype
        return dtype is bool_ if kind in ("and", "or") else dtype is not bool_ and not dtype.is_narrow

    def _reduce(self, stacks: Mapping[Item, Value]) -> dict[Item, Value]:
        """Combines parts that lie along the first axis."""
        b, found = self.b, dict[Item, Value]()

        def along(kind: str, x: Value) -> Value:
            return b.value("reduce", [x], Type(x.dtype, (UNIT, *x.type.axes[1:])), kind=kind, axis=0)

        for item, stack in stacks.items():
            rule = self.nest.rules[item[0]]
            if rule.kind in ("and", "or"):
                found[item] = b.cast(along("minimum" if rule.kind == "and" else "maximum", b.cast(stack, int32)), bool_)
            elif rule.leader is None:
                found[item] = along(rule.kind, stack)
            elif rule.rate:
                leader = self._leader(item)
                found[item] = along("add", self._weighted(stack, stacks[leader], found[leader], rule, 1))
            else:
                own, best, axis = stacks[self._leader(item)], found[self._leader(item)], stack.type.axes[0]
                column = Type(int32, (axis, *[UNIT] * (len(stack.shape) - 1)))
                parts = b.value("reshape", [b.value("iota", (), Type(int32, (axis,)))], column)
                hits = b.apply("or", b.apply("eq", own, best), b.apply("ne", own, own))
                first = along("minimum", b.apply("where", hits, parts, axis.size))
                found[item] = along("add", b.apply("where", b.apply("eq", parts, first), stack, 0))
        return {item: b.value("reshape", [x], Type(x.dtype, x.type.axes[1:])) for item, x in found.items()}

    def _weighted(self, x: Value, own: Value, best: Value, rule: Rule, stacked: int) -> Value:
        """A sum under the extreme `best`, from one under its `own`. They are equal where both are infinite."""
        b = self.b
        assert rule.rate is not None
        rescale = b.apply("exp2", b.apply("mul", b.apply("sub", own, best), self._rate(rule.rate)))
        weight = b.apply("where", b.apply("eq", own, best), 1.0, rescale)
        if weight.shape:
            whole_axes = (*weight.type.axes[:stacked], *(Axis(size) for size in weight.shape[stacked:]))
            weight = b.value("pad", [weight, b.constant(1.0)], Type(weight.dtype, whole_axes))
            axes = [Axis(size) if i - stacked in rule.axes else UNIT for i, size in enumerate(x.shape)]
            weight = b.value("reshape", [weight], Type(weight.dtype, (*whole_axes[:stacked], *axes[stacked:])))
        return b.apply("mul", x, weight)

    def _rate(self, rate: Rate) -> Value:
        """To base 2. Its scalars may have been computed inside the loop, so they are computed again."""
        b, order = self.b, {op: position for position, op in enumerate(self.nest.op.blocks[0].walk())}

        def again(value: Value) -> Value:
            if (op := value.op) is None or op not in order:
                return value
            return b.value(op.name, [*map(again, op.operands)], value.type, **op.attrs)

        product = b.constant(rate.number / math.log(2))
        for value, power in rate.factors:
            product = b.apply("mul" if power > 0 else "div", product, again(value))
        return product


def _spans(first: int, count: int) -> list[Index]:
    return [Index("span", first + axis, inside=True) for axis in range(count)]


def _strides(value: Value) -> tuple[Stride, ...]:
    """Of a row-major tensor with two more dimensions in front of a tile's. The second is known to be longer than 1."""
    strides, step = list[Stride](), 1
    for size in (*reversed(value.shape), 2, 2):
        if size > 1 and Stride.UNIT not in strides:
            strides.append(Stride.UNIT)
        else:
            aligned = size == 1 or step * value.dtype.bytes % ALIGNMENT == 0
            strides.append(Stride.ALIGNED if aligned else Stride.ANY)
        step *= size if len(strides) <= len(value.shape) else 1
    return tuple(reversed(strides))
