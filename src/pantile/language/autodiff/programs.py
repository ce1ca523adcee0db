"""Builds the programs of a backward pass, for the tiles of one trace of the kernel."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from pantile.ir import integers
from pantile.ir.core import Block, Op, Value
from pantile.ir.errors import CompileError
from pantile.ir.flow import closure
from pantile.ir.ops.tile import Index
from pantile.ir.program import GridAxis, TensorParam
from pantile.ir.rewrite import blocks, substitute
from pantile.language import maths, tiles
from pantile.language.autodiff.activity import THROUGH, WRITES, Paths, needs, written
from pantile.language.autodiff.flattening import Flat, access, flatten, free_axes
from pantile.language.autodiff.preparing import Prepared, labelled, prepare
from pantile.language.autodiff.recipe import PARTS, Flattened, Pass, Recipe, Target, incoming, peaks_of, tags_of
from pantile.language.autodiff.replay import Forward, Replay, prune
from pantile.language.autodiff.reverse import Ends, Reverse
from pantile.language.autodiff.rules import Gradient
from pantile.language.context import Context, Tiling, current
from pantile.language.definition import Traced
from pantile.language.gradients import scatter
from pantile.language.tiles import Tile, select

Tensors = Mapping[str, TensorParam]
_OWN_ATTRIBUTES = ("site", "sweep", "axes")


def _strip(body: Block) -> None:
    """Removes what only the derivation needed: each `through`, and the kernel's own writes, which have sites."""
    same: dict[Value, Value] = {}
    for op in (op for op in body.walk() if op.name == THROUGH):
        same[op.result] = same.get(op.operands[0], op.operands[0])
    substitute(body, same)
    for block in blocks(body):
        block.ops = [op for op in block.ops if op.name not in WRITES or "site" not in op.attrs]
    prune(body)


def _unmark(body: Block) -> None:
    for op in body.walk():
        op.attrs = {key: value for key, value in op.attrs.items() if key not in _OWN_ATTRIBUTES}


def _finished(forward: Forward, context: Context, free: Mapping[int, str], recipe: Recipe) -> Traced:
    """`free` has the name of each free tile of the new grid."""
    program, source = context.program, forward.traced
    _strip(program.body)
    _unmark(program.body)
    named = {axis.name for op in program.body.walk() for value in op.results for axis in value.type.axes}
    named |= {*free.values(), *(op.attrs.get("dim") for op in program.body.walk() if op.name == "for")}
    names = [name for name in source.tiles if name in named and name not in recipe.fixed]
    program.tiles.update((name, source.tiles[name]) for name in names)
    dims = {name: source.tiling.dims[name] for name in names if name in source.tiling.dims}
    # A tile of one element broadcasts, so partials along it would need no reduction, and the program would differ.
    is_folded = any("folded" in each.saved.label.role for each in recipe.flattened)
    even = {op.attrs.get("dim") for op in source.program.body.walk() if op.name == "for" and is_folded}
    multiples = {name: math.lcm(source.tiling.multiples[name], 1 + (name in even)) for name in names}
    tiling = Tiling(multiples, dims, dict(free))
    return Traced(context.finish(), program.tiles, context.wholes, {}, tiling, source.still_valid)


def _slice(ops: Sequence[Op], roots: Collection[Op]) -> list[Op]:
    """The roots and the ops that they are computed from, in order."""
    found = closure(roots, lambda op: (value.op for value in needs(op) if value.op is not None))
    return [op for op in ops if op in found]


def _programs_along(axis: GridAxis) -> Tile:
    context = current()
    count = maths.cdiv(Tile(context.size(axis.dim)), axis.tile)
    return count + Tile(context.size(axis.extra)) if axis.extra else count


class _Regridded(Replay):
    """Copies a program onto a grid of some of its axes. `positions` has those that are bound so far."""

    def __init__(self, grid: Sequence[GridAxis], kept: Sequence[int]) -> None:
        super().__init__()
        self.positions = {number: self.context.grid_axis(grid[number]) for number in kept}

    def op(self, op: Op) -> Sequence[Value]:
        return [self.positions[op.attrs["axis"]]] if op.name == "program_index" else super().op(op)


class _Nest(_Regridded):
    """Puts each op of the flat program in the outermost loop that gives it all its axes."""

    def __init__(self, flat: Flat, plan: Pass) -> None:
        self.part = None if plan.split is None else Tile(current().grid_axis(GridAxis(PARTS, 1)))
        super().__init__(flat.program.grid, plan.grid)
        self._flat, self._plan = flat, plan
        self.exists = tiles.as_tile(True)  # whether this program is no repeat of the last
        for number in (number for number in plan.grid if number >= flat.stepped):
            self._keep_inside(number)

    def _keep_inside(self, number: int) -> None:
        """A cluster may run programs past the last tile, and a step that is known to exist may have no extent."""
        axis, context = self._flat.program.grid[number], self.context
        size = integers.facts(context.size(axis.dim))
        if size.high < context.limit or size.divisor % axis.tile == 0:
            last = maths.maximum(_programs_along(axis) - 1, 0)
            self.exists &= Tile(self.positions[number]) <= last
            self.positions[number] = maths.minimum(Tile(self.positions[number]), last)._value

    def build(self, ops: Sequence[Op], writers: Sequence[Op], bound: frozenset[int]) -> None:
        axes = self._flat.axes
        self.run(op for op in ops if axes[op] <= bound)
        rest = [op for op in ops if not axes[op] <= bound]
        for number in (number for number in self._plan.loops if number not in bound):
            inside = [op for op in writers if number in axes[op]]
            writers = [op for op in writers if number not in axes[op]]
            if inside:
                self._loop(number, _slice(rest, inside), inside, bound | {number})

    def _loop(self, number: int, ops: Sequence[Op], writers: Sequence[Op], bound: frozenset[int]) -> None:
        """Parts take the tiles in turn, so that neighbouring programs are at neighbouring rows."""
        count = _programs_along(self._flat.program.grid[number])
        last, part = max(integers.facts(count._value).high - 1, 0), self.part if number == self._plan.split else None
        if part is not None:
            parts = maths.maximum(Tile(self.context.size(PARTS)), 1)
            count = maths.maximum(count - part + parts - 1, 0) // parts

        def step(index: Value) -> None:
            tile = index if part is None else integers.assume((part + Tile(index) * parts)._value, 0, last)
            self.positions[number] = tile
            self.build(ops, writers, bound)
            self.builder.location = location

        location, name = self.builder.location, self._flat.free.get(number)
        innermost = all(self._flat.axes[op] <= bound for op in writers)
        self.builder.loop(count._value, [], step, dim=name, pipelined=innermost or name is not None)


def _loads(body: Block, targets: Collection[Target]) -> list[Op]:
    wanted = {target.site for target in targets}
    return [op for op in body.walk() if op.name == "load" and op.attrs.get("site") in wanted]


def _writers(flat: Flat, loads: Collection[Op]) -> list[Op]:
    """The outermost ops that write what changes with these loads."""
    varying = Paths(flat.program.body.ops).varying(load.result for load in loads)
    found = (around[0] if around else op for op, around in flat.program.body.nested() if _writes(op, varying))
    return list(dict.fromkeys(found))


def _writes(op: Op, varying: Collection[Value]) -> bool:
    return op.name in WRITES and written(op) in varying


def _require_planned(flat: Flat, recipe: Recipe, plan: Pass) -> None:
    """Some tile sizes can change which loads a trace has."""
    planned = dict(recipe.merged or ())
    strangers = [site for site in flat.merged if site.tensor in recipe.wanted and site not in planned]
    if strangers or len(_loads(flat.program.body, plan.targets)) != len(plan.targets):
        raise CompileError(
            "the gradient cannot be derived for these tiles, which change the loads", flat.program.location
        )


def gradient_pass(forward: Forward, recipe: Recipe, plan: Pass, tensors: Tensors) -> Traced:
    """The kernel that computes the gradients of some loads."""
    flat = flatten(prepare(forward, recipe), recipe)
    _require_planned(flat, recipe, plan)
    first = int(plan.split is not None)
    free = {first + i: flat.free[number] for i, number in enumerate(plan.grid) if number in flat.free}
    return _finished(forward, _differentiated(forward, recipe, plan, tensors, flat), free, recipe)


def loaded_by(forward: Forward, recipe: Recipe, plan: Pass, tensors: Tensors, flat: Flat) -> frozenset[str]:
    """The tensors that such a kernel loads. Of `tensors`, only the dtypes of gradients and tags count."""
    sized = replace(forward, sizes={**forward.sizes, PARTS: 1})
    body = _differentiated(sized, recipe, plan, tensors, flat).program.body
    _strip(body)
    return frozenset(op.attrs["tensor"] for op in body.walk() if op.name == "load")


def _differentiated(forward: Forward, recipe: Recipe, plan: Pass, tensors: Tensors, flat: Flat) -> Context:
    body = flat.program.body
    writers = _writers(flat, _loads(body, plan.targets))
    with forward.building(tensors) as context:
        nest = _Nest(flat, plan)
        nest.build(_slice(body.ops, writers), writers, frozenset(plan.grid))
        ops = list(context.program.body.ops)
        sources = [load.result for load in _loads(context.program.body, plan.targets)]
        results = [written(op) for op in context.program.body.walk() if op.name in WRITES]
        ends = _PassEnds(nest, recipe, plan)
        Reverse(Ends(ends.deposit, ends.seed), Paths(ops).active(sources, results)).run(ops)
    return context


class _PassEnds:
    def __init__(self, nest: _Nest, recipe: Recipe, plan: Pass) -> None:
        self._nest, self._targets = nest, {target.site: target for target in plan.targets}
        self._partly_used = {each.name for each in recipe.flattened if each.factors is None}

    def seed(self, write: Op) -> Gradient:
        builder, name, index = current().builder, write.attrs["tensor"], write.attrs["index"]
        operands, (value, *tag) = write.operands[: len(index)], write.operands[len(index) :]

        def read(tensor: str) -> Tile:
            type_ = replace(value.type, dtype=builder.program.tensors[tensor].dtype)
            return Tile(builder.value("load", operands, type_, tensor=tensor, index=index, cache=None))

        gradient = read(incoming(name))
        if tag:
            return Gradient(
                select(read(tags_of(name)) == Tile(tag[0]), gradient, tiles.as_tile(0, gradient.dtype)), True
            )
        return Gradient(gradient, name in self._partly_used or not all(entry.inside for entry in index))

    def deposit(self, load: Op, gradient: Tile) -> None:
        target = self._targets[load.attrs["site"]]
        with contextlib.nullcontext() if target.method == "store" else current().builder.when(self._nest.exists._value):
            self._write(load, gradient, target)

    def _write(self, load: Op, gradient: Tile, target: Target) -> None:
        builder, operands, index = current().builder, load.operands, load.attrs["index"]
        if target.method == "update":
            type_ = replace(load.result.type, dtype=builder.program.tensors[target.tensor].dtype)
            gradient += Tile(builder.value("load", operands, type_, tensor=target.tensor, index=index, cache=None))
        elif target.method != "store":
            total = None if target.method == "peak" else target.tensor
            scatter(operands, index, gradient, total, None if target.method == "add" else peaks_of(target.tensor))
            return
        if target.parted:
            assert self._nest.part is not None
            leading = [self._nest.part._value, *(self._nest.positions[number] for number in target.extra)]
            operands, index = [*leading, *operands], (*[Index("point")] * len(leading), *index)
        value = gradient.astype(builder.program.tensors[target.tensor].dtype)._value
        builder.op("store", [*operands, value], tensor=target.tensor, index=index, cache=None)


class _Saving(_Regridded):
    """Also stores the results of loops."""

    def __init__(self, source: Prepared, results: Collection[Flattened], kept: Sequence[int]) -> None:
        super().__init__(source.program.grid, kept)
        self._labels, self._results = source.labels, {each.saved.label: each for each in results}
        if not self._results.keys() <= {self._labels.get(x) for op in source.program.body.walk() for x in op.results}:
            message = "the gradient cannot be derived for these tiles, which change the loops"
            raise CompileError(message, source.program.location)

    def op(self, op: Op) -> Sequence[Value]:
        if op.name == "program_index" and op.attrs["axis"] not in self.positions:
            return [self.builder.constant(0, op.result.dtype)]
        values = super().op(op)
        for result, value in zip(op.results, values, strict=True):
            if (found := self._results.get(self._labels.get(result))) is not None:  # type: ignore[arg-type]
                operands, index = access(found.saved, value.type, self.positions)
                kept = self.builder.cast(value, found.saved.dtype)
                self.builder.op("store", [*operands, kept], tensor=found.name, index=index, cache=None)
        return values


def recomputing(forward: Forward, recipe: Recipe, results: Collection[Flattened], tensors: Tensors) -> Traced:
    """The kernel that only stores these results of loops."""
    source, kept = prepare(forward, recipe), sorted(frozenset().union(*(each.saved.axes for each in results)))
    with forward.building(tensors) as context:
        _Saving(source, results, kept).run(source.program.body.ops)
    named = free_axes(source, recipe)
    return _finished(forward, context, {i: named[number] for i, number in enumerate(kept) if number in named}, recipe)


def saving(forward: Forward, results: Collection[Flattened], tensors: Tensors) -> Traced:
    """The kernel itself, which also stores these results of its loops."""
    source, traced = labelled(forward), forward.traced
    with forward.building(tensors) as context:
        _Saving(source, results, range(len(source.program.grid))).run(source.program.body.ops)
    _unmark(context.program.body)
    context.program.tiles.update(traced.tiles)
    return replace(traced, program=context.finish(), tiling=replace(traced.tiling, uses=[], sweeps={}))


def tagging(forward: Forward, recipe: Recipe, tensors: Tensors) -> Traced:
    """The kernel that makes the tagged stores again, of their tags."""
    source = prepare(forward, recipe)
    with forward.building(tensors) as context:
        _Tagging(source.program.grid, range(len(source.program.grid))).run(source.program.body.ops)
    return _finished(forward, context, free_axes(source, recipe), recipe)


class _Tagging(_Regridded):
    def op(self, op: Op) -> Sequence[Value]:
        if op.name != "store" or op.operands[-1] is written(op):
            return super().op(op)
        *operands, value, tag = self.mapped(op.operands)
        tile = tiles.spread(Tile(tag), value.type.axes)._value
        self.builder.op(
            "store", [*operands, tile], tensor=tags_of(op.attrs["tensor"]), index=op.attrs["index"], cache=None
        )
        return []
