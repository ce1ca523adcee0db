"""Cuts a traced program down to what its gradient depends on, and rewrites it into forms that have rules."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from pantile.ir import integers
from pantile.ir.core import Block, Op, Value
from pantile.ir.dtypes import int64
from pantile.ir.ops import OPS, Effect
from pantile.ir.ops.tile import Index
from pantile.ir.program import Program
from pantile.ir.rewrite import blocks, clone_block, substitute, users
from pantile.language.autodiff import averages, extrema, folding
from pantile.language.autodiff.activity import THROUGH, WRITES, NotDerivable, Paths, defined_in, needs, written
from pantile.language.autodiff.recipe import Label, Recipe, sites
from pantile.language.autodiff.repeats import Repeats
from pantile.language.autodiff.replay import Forward, Replay, position, prune
from pantile.language.autodiff.shifts import only_stabilises
from pantile.language.autodiff.sweeps import is_sweep, step_at
from pantile.language.tiles import Tile, as_tile, select

_TAG_FACTOR = 0x2545F4914F6CDD1D  # odd, so that the tags of two executions differ


@dataclass
class Prepared:
    """A program in which loads, writes and loops have a `site`, and a loop over a dimension has its `sweep`.

    A store that is tagged has its tag as a last operand.
    """

    forward: Forward
    program: Program
    labels: dict[Value, Label]


def labelled(forward: Forward) -> Prepared:
    """A copy of the trace as it is."""
    traced, copies = forward.traced, dict[Value, Value]()
    body = clone_block(traced.program.body, copies)
    labels: dict[Value, Label] = {}
    for op, copy in zip(traced.program.body.walk(), body.walk(), strict=True):
        if (sweep := traced.tiling.sweeps.get(op)) is not None:
            copy.attrs["sweep"] = sweep
    for op, site in sites(op for op in body.walk() if op.name in ("for", "load", *WRITES)).items():
        op.attrs["site"] = site
        labels.update((result, Label(site, i)) for i, result in enumerate(op.results if op.blocks else ()))
    return Prepared(forward, replace(traced.program, body=body), labels)


def active_values(body: Block, tensors: frozenset[str]) -> set[Value]:
    """Those that lie between a load of one of the tensors and a write."""
    loads = [op.result for op in body.walk() if op.name == "load" and op.attrs["tensor"] in tensors]
    return Paths(body.ops).active(loads, [written(op) for op in body.walk() if op.name in WRITES])


def seeded_part(forward: Forward, seeded: frozenset[str]) -> Prepared:
    """The trace without the writes that have no gradient, and all that only they need."""
    source = labelled(forward)
    body = source.program.body
    others = [op for op in body.walk() if op.name in WRITES and op.attrs["tensor"] not in seeded]
    for op in others:
        op.name = f"unseeded {op.name}"
    prune(body)
    used = users(body)
    for op in body.walk():
        if op.name.endswith("atomic") and op.result in used:
            raise NotDerivable("the old values that an atomic gives cannot be had again", op.location)
        if op.name == "load" and source.program.tensors[op.attrs["tensor"]].writable:
            raise NotDerivable(f"this reads {op.attrs['tensor']}, which the kernel also writes", op.location)
    return source


def _folded(source: Prepared) -> Prepared:
    if not (reductions := folding.foldable(source.program.body)):
        return source
    with source.forward.building(source.program.tensors, source.program.grid) as context:
        folder = folding.Folder(reductions, source.labels)
        folder.run(source.program.body.ops)
    return Prepared(source.forward, replace(context.program, tiles=source.program.tiles), folder.labels)


def _averaged(source: Prepared, recipe: Recipe) -> Prepared:
    body = source.program.body
    if not (found := averages.Averages(body, active_values(body, recipe.wanted))).quotients:
        return source
    with source.forward.building(source.program.tensors, source.program.grid) as context:
        averager = averages.Averager(found, source.labels)
        averager.run(body.ops)
    return Prepared(source.forward, replace(context.program, tiles=source.program.tiles), averager.labels)


def prepare(forward: Forward, recipe: Recipe) -> Prepared:
    source = _folded(seeded_part(forward, recipe.seeded))
    with forward.building(source.program.tensors, source.program.grid) as context:
        rewriter = _Preparer(source, recipe)
        rewriter.run(source.program.body.ops)
    body = context.program.body
    hoist(body)
    if recipe.unstepped:  # what a left-out loop computed, another may compute again
        substitute(body, Repeats().find(body))
    prune(body)
    _freeze_stabilisers(body)
    for op, site in sites(op for op in body.walk() if op.name == "load").items():
        op.attrs["site"] = site
    context.program.tiles.update(source.program.tiles)
    return _averaged(Prepared(forward, context.program, rewriter.labels), recipe)


class _Preparer(Replay):
    def __init__(self, source: Prepared, recipe: Recipe) -> None:
        super().__init__()
        self._source, self._recipe, self._tiles = source, recipe, source.forward.traced.tiling.axes
        self._active = active_values(source.program.body, recipe.wanted)
        self._around = dict(source.program.body.nested())
        self._tagged = {site: (number, variables) for number, (site, variables) in enumerate(recipe.tagged, 1)}
        self._taken = as_tile(True)  # whether the loops that were left out around the present op take their step
        self.labels: dict[Value, Label] = {}

    def op(self, op: Op) -> Sequence[Value]:
        with self.builder.when((self._taken if op.name in WRITES else as_tile(True))._value):
            return self._rewritten(op)

    def _rewritten(self, op: Op) -> Sequence[Value]:
        if op.name == "for":
            return self._loop(op)
        if op.name == "load":
            return self._load(op)
        if op.name == "program_index" and self._tiles.get(op.attrs["axis"]) in self._recipe.unstepped:
            return [self.builder.constant(0, op.result.dtype)]
        if op.attrs.get("site") in self._tagged:
            return self.copy(op, [*self.mapped(op.operands), self._tag(op)], **op.attrs)
        return super().op(op)

    def _loop(self, op: Op) -> Sequence[Value]:
        count, *initial = self.mapped(op.operands)
        sweep = op.attrs["sweep"] if is_sweep(op) and op.attrs["sweep"].dim in self._recipe.unstepped else None
        if sweep and sweep.width >= integers.facts(self.context.size(sweep.dim)).high:
            return self._only_step(op)
        attrs = {**op.attrs, "dim": None} if op.attrs.get("dim") in self._recipe.fixed else op.attrs
        labels = [self._source.labels[result] for result in op.results]
        if (rewritten := extrema.rewrite(self, op, attrs, self._active)) is not None:
            self.labels.update(
                (value, labels[i]._replace(role=labels[i].role + role)) for value, (i, role) in rewritten.roles.items()
            )
            return rewritten.results
        results = self.copy(op, [count, *initial], **attrs)
        self.labels.update(zip(results, labels, strict=True))
        return results

    def _only_step(self, loop: Op) -> Sequence[Value]:
        """One that may be skipped is still no branch: what it shares with the rest is then differentiated once."""
        (body,), (count, *initial) = loop.blocks, self.mapped(loop.operands)
        index, taken = step_at(self, loop, self.builder.constant(0, count.dtype))
        outer, self._taken = self._taken, self._taken & taken
        yields = self.inline(body, [index, *initial])
        self._taken = outer
        return [select(taken, Tile(new), Tile(old))._value for new, old in zip(yields, initial, strict=True)]

    def _load(self, op: Op) -> Sequence[Value]:
        operands = self.mapped(op.operands)
        for axis in (axis for tensor, axis in self._recipe.broadcast if tensor == op.attrs["tensor"]):
            operands[axis] = self.builder.constant(0, operands[axis].dtype)
        return self.copy(op, operands, **{**op.attrs, "cache": None})

    def _tag(self, store: Op) -> Value:
        number, variables = self._tagged[store.attrs["site"]]
        indices = [self.values[outer.blocks[0].params[0]] for outer in self._around[store] if outer.name == "for"]
        tag = as_tile(number, int64)._value
        for variable in variables:
            own = self.builder.cast(position(variable) if variable >= 0 else indices[-1 - variable], int64)
            tag = self.builder.apply("add", self.builder.apply("mul", tag, _TAG_FACTOR), own)
        return tag


def _freeze_stabilisers(body: Block) -> None:
    """Takes the gradient from each maximum that only keeps exponentials in range, since it sums to 0."""
    for op in list(body.ops):
        if op.name == "reduce" and op.attrs["kind"] != "add" and op.result.dtype.is_float:
            if only_stabilises(body, op.result):
                frozen = Op(THROUGH, [op.result], {}, location=op.location)
                frozen.results = [Value(op.result.type, frozen)]
                substitute(body, {op.result: frozen.result})
                body.ops.insert(body.ops.index(op) + 1, frozen)
        elif op.name == THROUGH and "extremum" in op.attrs and only_stabilises(body, op.result):
            del op.operands[1:]
    prune(body)


def hoist(body: Block) -> None:
    """Moves loads, and what they are indexed by, out of the branches and loops that they do not depend on."""
    for block in reversed(list(blocks(body))):
        block.ops = [each for op in block.ops for each in (*(x for b in op.blocks for x in _invariants(b)), op)]


def _invariants(block: Block) -> list[Op]:
    """Takes them out of the block. Arithmetic on floats stays, where a branch keeps it from making NaN."""
    own, kept, moved = defined_in(block), [], []
    for op in block.ops:
        is_integral = not op.blocks and op.name != THROUGH and not any(x.dtype.is_float for x in op.results)
        movable = op.name in ("load", "constant") or (is_integral and OPS[op.name].effects == Effect.NONE)
        if movable and own.isdisjoint(needs(op)):
            own.difference_update(op.results)
            if op.name == "load":  # a loop's only step may be all that says that a position exists
                pairs = zip(op.attrs["index"], op.operands, strict=True)
                op.attrs["index"] = tuple(_unpromised(entry, value) for entry, value in pairs)
            moved.append(op)
        else:
            kept.append(op)
    block.ops = kept
    return moved


def _unpromised(entry: Index, operand: Value) -> Index:
    return replace(entry, inside=False) if entry.kind == "point" and operand.constant is not None else entry
