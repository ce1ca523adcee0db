"""The step in which a loop over a dimension visits a given tile."""

from __future__ import annotations

from pantile.ir.core import Block, Op, Value
from pantile.ir.rewrite import inputs, users
from pantile.language.autodiff.replay import Replay
from pantile.language.tiles import Tile, as_tile


def is_sweep(op: Op) -> bool:
    """Whether it is a loop over a dimension by that dimension's own tile, as an axis of the grid is."""
    sweep = op.attrs.get("sweep")
    if sweep is None or op.attrs.get("dim") not in (None, sweep.dim):
        return False
    return not sweep.late or _skipping(op) is not None


def _skipping(loop: Op) -> Op | None:
    """The op that adds the number of a sweep's first tile to its step, and is all that uses the step."""
    step, used = loop.blocks[0].params[0], users(loop.blocks[0])
    for name in ("sub", "add") if loop.attrs["sweep"].falls else ("add",):
        op = used[step][0] if len(used[step]) == 1 else None
        if not isinstance(op, Op) or op.name != name or op.operands[1] is not step:
            return None
        step = op.result
    return step.op


def _following(body: Block) -> set[Value]:
    found = {body.params[0]}
    for op in body.walk():
        if not found.isdisjoint(inputs(op)):
            found.update(op.results, *(block.params for block in op.blocks))
    return found


def step_at(replay: Replay, loop: Op, tile: Value) -> tuple[Value, Tile]:
    """The index of a sweep's step at this tile, and whether the loop takes that step."""
    sweep, count = loop.attrs["sweep"], Tile(replay.values[loop.operands[0]])
    if sweep.partial:  # what follows from the index is also computed at the tiles that the loop skips
        replay.widened |= _following(loop.blocks[0])
    skipping = _skipping(loop) if sweep.late else None
    step = Tile(tile) - (Tile(replay.values[skipping.operands[0]]) if skipping else 0)
    index = count - 1 - step if sweep.falls else step
    return index._value, (step >= 0) & (step < count) if sweep.partial else as_tile(True)
