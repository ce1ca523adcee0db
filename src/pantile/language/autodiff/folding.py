"""Moves into a loop the reduction that follows it, where it carries one partial for each position of its tile.

What such a loop carries depends on the tile size, so it could not be saved for kernels that have other tiles.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from pantile.ir.core import Block, Op, Value
from pantile.ir.ops.tile import identity
from pantile.ir.rewrite import users
from pantile.language import tiles
from pantile.language.autodiff.activity import RunningSum, defined_in
from pantile.language.autodiff.extrema import is_plain_extremum
from pantile.language.autodiff.recipe import Label
from pantile.language.autodiff.replay import Replay
from pantile.language.tiles import Tile, as_tile


def foldable(body: Block) -> dict[Value, Op]:
    """Each such result of an outermost loop, with its reduction."""
    used, found = users(body), {}
    for loop in (op for op in body.ops if op.name == "for" and op.attrs.get("dim")):
        for position, result in enumerate(loop.results):
            reduction = used[result][0] if len(used[result]) == 1 else None
            if not isinstance(reduction, Op) or reduction.name != "reduce":
                continue
            if result.type.axes[reduction.attrs["axis"]].name == loop.attrs["dim"] and _keeps(
                loop, position, reduction
            ):
                found[result] = reduction
    return found


def _keeps(loop: Op, position: int, reduction: Op) -> bool:
    """Whether the loop only joins to a carried value what the reduction goes on to join."""
    if reduction.attrs["kind"] != "add":
        return is_plain_extremum(loop, position, reduction.attrs["kind"])
    return RunningSum(loop, position, defined_in(loop.blocks[0])).fault is None


class Folder(Replay):
    """`labels` has those of the new loops' results."""

    def __init__(self, reductions: Mapping[Value, Op], labels: Mapping[Value, Label]) -> None:
        super().__init__()
        self._reductions, self._old_labels = reductions, labels
        self.labels: dict[Value, Label] = {}

    def op(self, op: Op) -> Sequence[Value]:
        if op.name == "reduce" and op.operands[0] in self._reductions:
            return self.mapped(op.operands)
        results = self._loop(op) if any(result in self._reductions for result in op.results) else super().op(op)
        for old, new in zip(op.results, results, strict=True):
            if (label := self._old_labels.get(old)) is not None:
                self.labels[new] = label._replace(role="folded") if old in self._reductions else label
        return results

    def _loop(self, loop: Op) -> Sequence[Value]:
        count, *initial = self.mapped(loop.operands)
        folded = {i: self._reductions[x].attrs for i, x in enumerate(loop.results) if x in self._reductions}

        def reduced(position: int, value: Value) -> Tile:
            return tiles.reduced(folded[position]["kind"], Tile(value), folded[position]["axis"])

        def step(index: Value, *params: Value) -> list[Value]:
            starts = list(params)
            for i, attrs in folded.items():
                nothing = as_tile(identity(attrs["kind"], initial[i].dtype), initial[i].dtype)
                starts[i] = tiles.spread(nothing, initial[i].type.axes)._value
            yields = self.inline(loop.blocks[0], [index, *starts])
            for i, attrs in folded.items():
                yields[i] = tiles.binary(attrs["kind"], Tile(params[i]), reduced(i, yields[i]))._value
            return yields

        firsts = [reduced(i, value)._value if i in folded else value for i, value in enumerate(initial)]
        return self.builder.loop(count, firsts, step, **loop.attrs)
