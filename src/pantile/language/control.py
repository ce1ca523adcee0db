"""Turns Python's branches and loops over run-time values into ops, and the state they change into results."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from pantile.ir import integers
from pantile.ir.core import Axis, Block, Facts, Type, Value
from pantile.ir.dtypes import bool_, int32
from pantile.ir.ops import OPS, Effect
from pantile.language import origins, tiles
from pantile.language.context import current, error
from pantile.language.grid import Loop
from pantile.language.origins import Blame, Origin
from pantile.language.promotion import common
from pantile.language.reads import MISSING
from pantile.language.state import Frame, Slot, Snapshot, flatten, is_numeric, rebuild, same
from pantile.language.tiles import Tile, Undefined, as_tile, kind_of

_MOST_PASSES = 32


@contextmanager
def _region(block: Block) -> Iterator[None]:
    context = current()
    location = context.builder.location
    context.depth += 1
    try:
        with context.builder.inside(block):
            yield
    finally:
        context.depth -= 1
        context.spans = [origin for origin in context.spans if origin.depth <= context.depth]
    context.builder.location = location


def _defined_in(*blocks: Block) -> set[Value]:
    values = {param for block in blocks for param in block.params}
    return values | {result for block in blocks for op in block.ops for result in op.results}


def _axes(leaf: Any) -> tuple[Axis, ...]:
    return leaf._axes if isinstance(leaf, Tile) else ()


def _conflict(a: Any, b: Any) -> bool:
    """Whether two different leaves cannot share a type. A scalar is spread to fit a tile."""
    if not is_numeric(a) or not is_numeric(b):
        return True
    return bool(_axes(a) and _axes(b)) and (a.shape != b.shape or origins.clash(a._axes, b._axes) is not None)


def _why(a: Any, b: Any) -> str:
    """The end of a message about two leaves that conflict."""
    problem = origins.clash(_axes(a), _axes(b))
    return f"; {problem}" if problem else ""


def _joined(tile: Tile, leaves: Sequence[Any]) -> Tile:
    """What a loop or a branch gives for `leaves`, with those of their origins that outlast it."""
    depth, axes = current().depth, []
    for axis, *own in zip(tile._axes, *(_axes(leaf) for leaf in leaves if _axes(leaf))):
        found = (origin for origin in map(origins.origin_of, own) if origin and origin.depth <= depth)
        axes.append(origins.named(axis, next(found, None)))
    return Tile(tile._value, axes=axes)


def _mismatch(a: Any, b: Any) -> tuple[Any, Any] | None:
    """What keeps two values from being merged, if anything does."""
    (left, xs), (right, ys) = flatten(a), flatten(b)
    if left != right:
        return a, b
    return next(((x, y) for x, y in zip(xs, ys, strict=True) if not same(x, y) and _conflict(x, y)), None)


def branch(frame: Frame, condition: Tile, then: Callable[[], object], otherwise: Callable[[], object]) -> None:
    """Traces both ways, and leaves each slot that either changed holding the one that was taken."""
    builder, snapshot = current().builder, Snapshot(frame)
    blocks, changes = (Block(), Block()), []
    for block, run in zip(blocks, (then, otherwise), strict=True):
        with _region(block):
            run()
        changes.append(snapshot.undo())
    merged, pairs = [], []
    for slot in {**changes[0], **changes[1]}:
        a, b = (each.get(slot, slot.get()) for each in changes)
        if a is MISSING or b is MISSING:
            slot.set(Undefined(f"{slot} is set on only one side of the run-time branch at {builder.location}"))
        elif isinstance(a, Undefined) or isinstance(b, Undefined):
            slot.set(a if isinstance(a, Undefined) else b)
        elif clash := _mismatch(a, b):
            where = f"on one side of the run-time branch at {builder.location}"
            slot.set(Undefined(f"{slot} is {clash[0]!r} {where} and {clash[1]!r} on the other{_why(*clash)}"))
        else:
            leaves = list(zip(flatten(a)[1], flatten(b)[1], strict=True))
            merged.append((slot, a, leaves))
            pairs += [pair for pair in leaves if not same(*pair)]
    results = iter(_choose(condition, blocks, pairs))
    for slot, like, leaves in merged:
        slot.set(rebuild(like, iter([x if same(x, y) else next(results) for x, y in leaves])))


def _choose(condition: Tile, blocks: tuple[Block, Block], pairs: Sequence[tuple[Any, Any]]) -> list[Tile]:
    builder = current().builder
    ops = blocks[0].ops + blocks[1].ops
    cheap = all(OPS[op.name].effects == Effect.NONE and not op.results[0].shape for op in ops)
    if cheap and not any(_axes(leaf) for pair in pairs for leaf in pair):
        builder.block.ops += ops
        return [_select(condition, a, b) for a, b in pairs]
    local, plans = _defined_in(*blocks), []
    for pair in pairs:
        dtype = common([kind_of(leaf) for leaf in pair])
        left, right = _axes(pair[0]) or _axes(pair[1]), _axes(pair[1]) or _axes(pair[0])
        # An extent that differs between the sides, or was made in one, is handed out beside the padded tile.
        loose = [i for i, axis in enumerate(left) if axis != right[i] or axis.extent in local]
        axes = tuple(Axis(axis.size, name=axis.name) if i in loose else axis for i, axis in enumerate(left))
        for block, leaf in zip(blocks, pair, strict=True):
            with builder.inside(block):
                tile, own = as_tile(leaf, dtype), _axes(leaf) or axes
                block.yields.append(_conform(tile, axes, as_tile(False, dtype))._value)
                block.yields += [own[i].extent or builder.constant(own[i].size, int32) for i in loose]
        plans.append(loose)
    results = builder.op("if", [condition._value], [value.type for value in blocks[0].yields], blocks).results
    for result, a, b in zip(results, blocks[0].yields, blocks[1].yields, strict=True):
        if result.dtype.is_integer:
            result.facts = integers.derive("concatenate", [a, b], result.dtype)
    remaining, chosen = iter(results), []
    for loose, pair in zip(plans, pairs, strict=True):
        tile = Tile(next(remaining))
        cut = [tiles.make_axis(x.size, Tile(next(remaining))) if i in loose else x for i, x in enumerate(_axes(tile))]
        chosen.append(_joined(tiles.spread(tile, cut), pair))
    return chosen


def _select(condition: Tile, a: Any, b: Any) -> Tile:
    if common([kind_of(a), kind_of(b)]) is bool_:
        if b is False or same(b, condition):
            return tiles.binary("and", condition, a)
        if a is True or same(a, condition):
            return tiles.binary("or", condition, b)
    return tiles.select(condition, a, b)


def _conform(tile: Tile, axes: tuple[Axis, ...], filler: Tile) -> Tile:
    """A tile with exactly these axes. Where it is not live but they are, it is filled."""
    if any(own.extent not in (None, wanted.extent) for own, wanted in zip(_axes(tile), axes, strict=False)):
        return tiles.derived("pad", [tile, filler], axes)
    return tiles.spread(tile, axes)


@dataclass
class _Carried:
    """A slot that a loop changes. A leaf's type is None while the loop is taken to leave that leaf alone."""

    initial: Any
    leaves: list[Any]
    types: list[Type | None]
    guessed: bool = False  # only because the body has an assignment to it
    updates: Sequence[Any] = ()  # the leaves after a step


class _LoopTracer:
    """Traces a loop's body until the set of carried values and their types stop changing; usually once."""

    def __init__(self, frame: Frame, names: Sequence[str]) -> None:
        self.builder = current().builder
        self.frame = frame
        self.place = f"the run-time loop at {self.builder.location}"
        self.carried: dict[Slot, _Carried] = {}
        self.lost: dict[Slot, Undefined] = {}
        for slot in (Slot(frame.variables, name) for name in names):
            leaves = flatten(slot.get())[1]
            types = [leaf._value.type if isinstance(leaf, Tile) else None for leaf in leaves]
            if any(types):
                self.carried[slot] = _Carried(slot.get(), leaves, types, guessed=True)

    def install(self, values: Sequence[Value]) -> None:
        remaining = iter(values)
        for slot, each in self.carried.items():
            leaves = [
                leaf if type_ is None else _joined(Tile(next(remaining)), [leaf, *each.updates[i : i + 1]])
                for i, (leaf, type_) in enumerate(zip(each.leaves, each.types, strict=True))
            ]
            slot.set(rebuild(each.initial, iter(leaves)))
        for slot, undefined in self.lost.items():
            slot.set(undefined)

    def types(self) -> list[Type]:
        return [type_ for each in self.carried.values() for type_ in each.types if type_ is not None]

    def trace(self, body: Callable[..., list[Value]], *indices: Value) -> Block:
        """The loop's block. `body` gets a new copy of `indices` in each pass, and gives the first yields."""
        for _ in range(_MOST_PASSES):
            if block := self._attempt([replace(index) for index in indices], body):
                return block
        raise error("the types of this loop's variables keep changing")

    def finish(self, name: str, leading: list[Value], types: list[Type], block: Block, **attrs: Any) -> None:
        """Appends the op, whose own operands and result types come before the carried ones."""
        pairs = [pair for each in self.carried.values() for pair in zip(each.leaves, each.types, strict=True)]
        initial = [tiles.spread(as_tile(leaf, type_.dtype), type_.axes)._value for leaf, type_ in pairs if type_]
        op = self.builder.op(name, [*leading, *initial], [*types, *self.types()], [block], **attrs)
        self.install(op.results[len(types) :])

    def _attempt(self, leading: list[Value], body: Callable[..., list[Value]]) -> Block | None:
        """One pass. Gives the block, or None after learning something that calls for another."""
        snapshot = Snapshot(self.frame)
        params = [Value(type_) for type_ in self.types()]
        block = Block([*leading, *params])
        with _region(block):
            self.install(params)
            before = {slot: flatten(slot.get())[1] for slot in self.carried}
            location = self.builder.location
            block.yields = body(*leading)
            self.builder.location = location
            changes = snapshot.undo()
            after = {slot: changes.get(slot, slot.get()) for slot in (*self.carried, *changes)}
            settled = [self._settled(slot, value, before.get(slot), block) for slot, value in after.items()]
            if not all(settled):
                return None
            for slot, each in self.carried.items():
                each.updates = flatten(after[slot])[1]
                for type_, old, new in zip(each.types, before[slot], each.updates, strict=True):
                    if type_ is not None:
                        old._value.name = slot.key if isinstance(slot.key, str) and slot.key.isidentifier() else None
                        block.yields.append(_conform(as_tile(new, type_.dtype), type_.axes, old)._value)
        return block

    def _settled(self, slot: Slot, value: Any, before: list[Any] | None, block: Block) -> bool:
        """Whether the pass was right about a slot. If not, the plan is corrected."""
        if slot in self.lost:
            return True
        initial = slot.get()
        if initial is MISSING or isinstance(initial, Undefined):
            self.lost[slot] = Undefined(f"{slot} is set inside {self.place}, which may not run; give it a value before")
            return True
        clash = _mismatch(initial, value)
        leaves = flatten(initial)[1]
        each = self.carried.get(slot) or _Carried(initial, leaves, [None] * len(leaves))
        news = [] if clash else list(zip(before or leaves, flatten(value)[1], strict=True))
        clash = clash or next((pair for pair in news if not same(*pair) and _conflict(*pair)), None)
        if clash or value is MISSING:
            self.carried.pop(slot, None)
            reason = f"{slot} is {clash[0]!r} before {self.place} and {clash[1]!r} after a step of it" if clash else ""
            self.lost[slot] = value if isinstance(value, Undefined) else Undefined(reason + _why(*clash or (0, 0)))
            return False
        types = [
            (None if each.guessed else type_) if same(old, new) else _widened(old, new, block)
            for type_, (old, new) in zip(each.types, news, strict=True)
        ]
        settled, each.types, each.guessed = types == each.types, types, False
        if any(types):
            self.carried[slot] = each
        else:
            self.carried.pop(slot, None)
        return settled


def _widened(old: Any, new: Any, block: Block) -> Type:
    """A carried tile keeps its own axes. A scalar takes those of its update, less extents that vary by step."""
    axes = _axes(old)
    if not axes and _axes(new):
        local = _defined_in(block)
        axes = tuple(Axis(axis.size, name=axis.name) if axis.extent in local else axis for axis in _axes(new))
    return Type(common([kind_of(old), kind_of(new)]), origins.plain(axes))


def for_loop(frame: Frame, names: Sequence[str], loop: Loop[Any], body: Callable[[Any], Tile | bool]) -> None:
    """`body(item)` gives whether it reached a `break`. A loop that can becomes a `while` op."""
    tracer, count = _LoopTracer(frame, names), loop.count._value
    last, breaks = max(integers.facts(count).high - 1, 0), False

    def step(index: Value) -> list[Value]:
        nonlocal breaks
        broke = body(loop.item(Tile(index)))
        breaks = breaks or broke is not False
        if not breaks:
            return []
        following = Tile(index) + 1
        return [((following < loop.count) & ~as_tile(broke))._value, following._value]

    block = tracer.trace(step, Value(count.type, facts=Facts(0, last)))
    if block.yields and (name := loop.attrs.get("dim")):
        current().note(Origin(name, "step", name), Blame.CARRIED, "this loop takes one step for each tile of {}")
    if block.yields[len(tracer.types()) :]:
        tracer.finish("while", [(loop.count > 0)._value, as_tile(0, count.dtype)._value], [count.type], block)
    else:
        tracer.finish("for", [count], [], block, **loop.attrs)
        if loop.sweep is not None:
            current().tiling.sweeps[tracer.builder.block.ops[-1]] = loop.sweep


def while_loop(frame: Frame, names: Sequence[str], first: Tile | bool, body: Callable[[], Tile | bool]) -> None:
    """`body()` runs one step and gives whether there is another."""
    tracer = _LoopTracer(frame, names)
    block = tracer.trace(lambda: [as_tile(body())._value])
    tracer.finish("while", [as_tile(first)._value], [], block)
