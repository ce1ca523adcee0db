"""Shares out what follows the last split loop, so that each of several blocks combines and finishes one slice.

A write is cut into windows, and all that it is computed from is made again for one window, back to the partials.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from pantile.compiler.analysis.splitting import Split, commute
from pantile.compiler.analysis.views import axis_after_reshape
from pantile.compiler.layout.blocked import contiguous_axis
from pantile.compiler.split.windows import Cut, Window, Windows, counts, pieces, whole
from pantile.ir.core import Block, Op, Type, Value
from pantile.ir.dead_code import lasts
from pantile.ir.dtypes import int32
from pantile.ir.flow import Flow
from pantile.ir.ops import OPS
from pantile.ir.rewrite import Rewriter, blocks, users

Piece = tuple[Value, Window]

_SHORTEST_ROW = 32  # elements, where a write is cut along its tensor's rows
_DOT_SIDE = 16
_ALONG_ONE_AXIS = ("reduce", "scan", "slice", "concatenate")


class Group(NamedTuple):
    """Writes that the blocks numbered below `blocks` make, each in its window, and the partials that those need."""

    blocks: int
    writes: dict[Op, Window]
    partials: list[Piece]


class _Unsliceable(Exception):
    pass


class Tail:
    """The ops that follow the last loop."""

    def __init__(self, split: Split) -> None:
        self.split, last = split, len(split.reductions)
        self.partials = {value for nest in split.reductions for value in nest.partials}
        self.writes: dict[str, list[Op]] = defaultdict(list)
        for op, stage in split.stages.items():
            if stage == last and lasts(op.name) and "tensor" in op.attrs:
                self.writes[op.attrs["tensor"]].append(op)
        self.order = {op: position for position, op in enumerate(split.stages)}
        loads = [op for op in split.stages if op.name == "load" and op.attrs["tensor"] in self.writes]
        self.used = users(split.program.body)
        self.rivals: dict[Op, list[Op]] = {}  # for a write, the other accesses that it must keep its order with
        for tensor, writes in self.writes.items():
            accesses = [*writes, *(op for op in loads if op.attrs["tensor"] == tensor)]
            if len(accesses) > 1 and not commute(accesses, self.used):
                self.rivals |= {op: [other for other in accesses if other is not op] for op in writes}
        self.effects = {op: around for op, around in Block(ops=split.tail).nested() if lasts(op.name)}
        is_read_outside = split.home is not split.program.body and not {*split.tail}.issuperset(loads)
        is_written_outside = any(op not in self.effects for op in self.rivals)
        self.has_hazard = is_read_outside or is_written_outside or bool(loads and any(self.effects.values()))
        # No block may use what others are writing, so what is computed from that is never taken as it stands.
        outer = [block for block in blocks(split.program.body) if split.home in blocks(block)]
        earlier = {op for block in outer for op in block.ops} - {*split.tail}
        self.usable = {x for op in earlier for x in op.results} - Flow(split.program.body).after(loads)

    def groups(self, sharers: Callable[[int], int]) -> list[Group]:
        """Empty if one block must do it all. `sharers` says how many may share so many elements."""
        for op, around in self.effects.items():
            if any(outer.name != "if" for outer in around) or any(self.used[x] for x in op.results):
                return []
        if self.has_hazard:
            return []
        found: dict[int, dict[Op, Window]] = defaultdict(dict)
        try:
            for op in self.effects:
                window = self._window(op, sharers)
                found[pieces(window)][op] = window
            groups = [Group(count, writes, self._needs(writes)) for count, writes in found.items()]
        except _Unsliceable:
            return []
        return groups if max(found, default=1) > 1 else []

    def finish(self, group: Group, b: Rewriter, windows: Windows, combined: Mapping[Piece, Value]) -> None:
        _Slicer(self, b, windows, dict(combined)).write(group.writes)

    def _window(self, op: Op, sharers: Callable[[int], int]) -> Window:
        """The tensor's rows are cut last, and only if its other axes give too few pieces."""
        tile = _written(op)
        window, stride = list(whole(tile)), 1
        if "index" not in op.attrs:
            return tuple(window)
        elements = max([tile.type.count, *(x.type.count for x, _ in self._needs({op: whole(tile)}, checked=False))])
        wanted, inner = sharers(elements), contiguous_axis(op, self.split.program.tensors[op.attrs["tensor"]])
        for axis in sorted(range(len(window)), key=lambda axis: axis == inner):
            size, shortest = tile.shape[axis], _SHORTEST_ROW if axis == inner and elements == tile.type.count else 1
            for count in counts(size, min(wanted // stride, size // shortest)) if self._may_cut(op, axis) else ():
                window[axis] = Cut(size // count, stride, count)
                try:
                    self._needs({op: tuple(window)}, checked=False)
                except _Unsliceable:
                    window[axis] = None
                else:
                    stride *= count
                    break
        return tuple(window)

    def _may_cut(self, write: Op, axis: int) -> bool:
        """Whether the tensor's other accesses cover the same range there, so that they can be cut alike."""
        own = _ranges(write).get(axis)
        return all(own in _ranges(other).values() for other in self.rivals.get(write, ()))

    def _needs(self, writes: Mapping[Op, Window], checked: bool = True) -> list[Piece]:
        """Found by a trial. All accesses to an element that is written must be one block's, with the loads first."""
        b = Rewriter(replace(self.split.program, body=Block()))
        slicer = _Slicer(self, b, Windows(b, Value(Type(int32))), {})
        slicer.write(writes)
        loads = [(x.op, window) for x, window in slicer.asked if x.op is not None and x.op.name == "load"]
        for op, window in (*loads, *writes.items()) if checked else ():
            for write in (write for write, rivals in self.rivals.items() if op in rivals):
                if write not in writes or _share(write, writes[write]) != _share(op, window):
                    raise _Unsliceable
                if op.name == "load" and self.order[write] < self.order[op]:
                    raise _Unsliceable
        return [piece for piece in slicer.asked if piece[0] in self.partials]


def _written(op: Op) -> Value:
    return op.results[0] if op.results else op.operands[len(op.attrs.get("index", ()))]


def _ranges(op: Op) -> dict[int, object]:
    """For each axis of an access that is a span: its dimension in the tensor, and the positions that it has there."""
    entries = enumerate(zip(op.attrs["index"], op.operands))
    shape = _written(op).shape
    return {x.axis: (dim, start, x.step, shape[x.axis]) for dim, (x, start) in entries if x.kind == "span"}


def _share(op: Op, window: Window) -> set[object]:
    """Equal for two accesses only if each element that they have in common falls to the same block."""
    return {(_ranges(op).get(axis, op), cut) for axis, cut in enumerate(window) if cut}


class _Slicer:
    """`made` starts with the partials' pieces. In a trial it gains a stand-in for each that is missing."""

    def __init__(self, tail: Tail, b: Rewriter, windows: Windows, made: dict[Piece, Value]) -> None:
        self.tail, self.b, self.windows, self.made = tail, b, windows, made
        self.asked: dict[Piece, None] = {}

    def write(self, writes: Mapping[Op, Window]) -> None:
        """Outside branches, every load comes before any of the writes."""
        for op, window in writes.items():
            if not self.tail.effects[op]:
                self.operands(op, window)
        for op, window in writes.items():
            self.write_inside(op, window, self.tail.effects[op])

    def write_inside(self, op: Op, window: Window, branches: Sequence[Op]) -> None:
        if not branches:
            operands, types = self.operands(op, window), self.types(op.results, window)
            self.b.location = op.location
            self.b.op(op.name, operands, types, **op.attrs)
            return

        def side(block: Block) -> list[Value]:
            if op in block.walk():
                self.write_inside(op, window, branches[1:])
            return []

        self.branch(branches[0], side)

    def branch(self, op: Op, side: Callable[[Block], list[Value]]) -> list[Value]:
        """An `if` again. What is made on one side is forgotten after it."""

        def build(block: Block) -> list[Value]:
            outer, self.made = self.made, dict(self.made)
            results, self.made = side(block), outer
            return results

        return self.b.branch(self.piece(op.operands[0], ()), *(partial(build, block) for block in op.blocks))

    def piece(self, value: Value, window: Window) -> Value:
        """An axis that broadcasts is not cut."""
        window = tuple(cut if size > 1 else None for size, cut in zip(value.shape, window))
        self.asked[value, window] = None
        if (value, window) in self.made:
            return self.made[value, window]
        if value in self.tail.partials:
            made = Value(Type(value.dtype, self.windows.axes(value, window)))
        elif not any(window) and value in self.tail.usable:
            return value
        elif (op := value.op) is not None and op.name == "if":
            self.types([value], window)  # so that both sides have the same extents
            place = op.results.index(value)
            (made,) = self.branch(op, lambda block: [self.piece(block.yields[place], window)])
            made.facts = made.facts or value.facts
        elif op is None or op.blocks or len(op.results) > 1 or lasts(op.name):
            raise _Unsliceable
        else:
            operands, (type_,) = self.operands(op, window), self.types([value], window)
            self.b.location = op.location
            made = self.b.op(op.name, operands, [type_], **op.attrs).result
            made.facts, made.name = value.facts, value.name
            made = self.b.apply("add", made, self.windows.offset(window[0])) if op.name == "iota" else made
        self.made[value, window] = made
        return made

    def types(self, values: Collection[Value], window: Window) -> list[Type]:
        def cut(value: Value) -> Type:
            axes = (replace(x, extent=self.piece(x.extent, ())) if x.extent else x for x in value.type.axes)
            return Type(value.dtype, tuple(map(self.windows.axis, axes, window)))

        return [*map(cut, values)]

    def operands(self, op: Op, window: Window) -> list[Value]:
        windows = _operand_windows(op, window) if any(window) else map(whole, op.operands)
        operands = [*map(self.piece, op.operands, windows)]
        for i, entry in enumerate(op.attrs.get("index", ())):
            if entry.kind == "span" and window[entry.axis]:
                offset = self.b.cast(self.windows.offset(window[entry.axis]), operands[i].dtype)
                operands[i] = self.b.apply("add", operands[i], self.b.apply("mul", offset, entry.step))
        return operands


def _operand_windows(op: Op, window: Window) -> Sequence[Window]:
    alike = OPS[op.name].elementwise or op.name in ("broadcast", "pad", "iota", "load", "store", "atomic")
    if alike or (op.name in _ALONG_ONE_AXIS and not window[op.attrs["axis"]]):
        return [window] * len(op.operands)
    if op.name == "transpose":
        return [tuple(window[op.attrs["order"].index(axis)] for axis in range(len(window)))]
    if op.name == "dot" and all(cut.size % _DOT_SIDE == 0 for cut in window if cut):
        return [(window[0], None), (None, window[1]), window]
    if op.name == "reshape":
        (x,) = op.operands
        cuts = {axis_after_reshape(op.result.shape, x.shape, axis): cut for axis, cut in enumerate(window) if cut}
        if None not in cuts:
            return [tuple(map(cuts.get, range(len(x.shape))))]
    raise _Unsliceable
