"""Keeps TMA from filling with zeros the padding that nothing needs, which takes it five times as long as a copy.

One block at a tensor's edge would otherwise hold up its whole wave. So such a tile is copied in thin boxes, and only as
far as it is live. That is open to an operand of dots along the axis that they do not sum over, since that padding only
reaches their results' padding, which may hold anything.
"""

from __future__ import annotations

from dataclasses import replace

from pantile.compiler.analysis.views import Users, only_renames, views
from pantile.compiler.options import Options
from pantile.ir.core import Op
from pantile.ir.ops.tile import is_exact
from pantile.ir.program import Program, TensorMap
from pantile.ir.rewrite import users
from pantile.ir.scheduled import Ring
from pantile.targets.nvidia import TMA

_THIN = 16  # rows


def mark_unused_padding(program: Program, options: Options) -> bool:
    """It comes before the masks, which drop a `pad` where a load's zeros will do."""
    if not (options.may_have_producer and any(op.name == "dot" for op in program.body.walk())):
        return False
    used, changed = users(program.body), False
    for op in program.body.walk():
        if op.name == "load" and len(op.result.shape) == 2 and (axis := _outer_axis(op, used)) is not None:
            op.attrs["loose"], changed = axis, True
    return changed


def _outer_axis(load: Op, used: Users) -> int | None:
    """A float32 dot that is emulated would be slowed by a NaN in its padding."""
    axes = set()
    for view, order in views(load.result, used):
        for user in (user for user in used[view] if not only_renames(user)):
            if not (order and isinstance(user, Op) and user.name == "dot") or is_exact(user):
                return None
            axes |= {order[side] if side < 2 else None for side, x in enumerate(user.operands) if x is view}
    axis = axes.pop() if len(axes) == 1 else None
    return axis if axis is not None and load.result.type.axes[axis].extent is not None else None


def thin_boxes(copy: Op) -> tuple[int, int, TensorMap] | None:
    """For a TMA copy that may stop at its edge: that axis, the boxes' side along it, and their map."""
    ring: Ring = copy.attrs["ring"]
    axis, tile, whole = copy.attrs.get("loose"), ring.tile, getattr(ring.copy, "map", None)
    if axis not in copy.attrs["cut"] or whole is None or whole.skips or "pieces" in copy.attrs or not tile.swizzle:
        return None
    rows = tile.rows if axis == tile.inner else _THIN if tile.rows > 2 * _THIN and not tile.rows % _THIN else 8
    side = tile.panel if axis == tile.inner else rows
    if side == tile.shape[axis] or rows > TMA.side:
        return None
    return axis, side, replace(whole, box=(tile.panel, rows, *whole.box[2:]))
