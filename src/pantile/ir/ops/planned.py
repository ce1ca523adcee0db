"""Tile ops that passes add on the way to the thread level. The language never makes them.

Once `passes.masks` has run, types hold no extents. A memory op or a `mask` then lists in `cut` the axes that
have one, and takes those extents as its last operands.
"""

from __future__ import annotations

from pantile.ir.core import Op
from pantile.ir.ops.registry import Effect, declare, require


@declare("tile", Effect.NONE)
def mask(op: Op) -> None:
    """`mask(x, other, *extents)`: x, with `other` past the extents of the axes in `cut`."""
    require(op, len(op.operands) == 2 + len(op.attrs["cut"]), "an extent for each cut axis")


@declare("tile", Effect.NONE)
def share(op: Op) -> None:
    """The operand, kept in shared memory as `format` describes."""
    require(op, op.result.type == op.operands[0].type, "a result of its operand's type")
