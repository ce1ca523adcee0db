"""Finds the loads whose padding need not be zero. TMA takes five times as long to fill a row with zeros as to copy it.

One block at a tensor's edge would otherwise hold up its whole wave. It is open to an operand of dots along the axis
that they do not sum over, since that padding reaches only their results' padding, which may hold anything.
"""

from __future__ import annotations

from pantile.compiler.analysis.views import Users, only_renames, views
from pantile.compiler.options import Options
from pantile.ir.core import Op, Value
from pantile.ir.ops.tile import is_exact
from pantile.ir.program import Program
from pantile.ir.rewrite import users


def mark_unused_padding(program: Program, options: Options) -> bool:
    """It comes before the masks, which drop a `pad` where a load's zeros will do."""
    if not (options.may_have_producer and any(op.name == "dot" for op in program.body.walk())):
        return False
    used, changed = users(program.body), False
    for op in program.body.walk():
        if op.name == "load" and len(op.result.shape) == 2 and (axis := _outer_axis(op.result, used)) is not None:
            op.attrs["loose"], changed = axis, True
    return changed


def _outer_axis(tile: Value, used: Users) -> int | None:
    """A float32 dot that is emulated would be slowed by a NaN in its padding. The other axis may be padded."""
    axes: set[int | None] = set()
    for view, order in views(tile, used):
        for user in (user for user in used[view] if not only_renames(user)):
            if view is tile and isinstance(user, Op) and user.name == "pad" and not user.operands[1].shape:
                axes.add(_outer_axis(user.result, used))
                continue
            if not (order and isinstance(user, Op) and user.name == "dot") or is_exact(user):
                return None
            axes |= {order[side] if side < 2 else None for side, x in enumerate(user.operands) if x is view}
    axis = axes.pop() if len(axes) == 1 else None
    return axis if axis is not None and tile.type.axes[axis].extent is not None else None
