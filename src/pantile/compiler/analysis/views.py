"""Tiles that are only other names for one, and tiles that cost nothing to make again."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

from pantile.ir.core import Block, Op, Value
from pantile.ir.ops import OPS
from pantile.ir.program import Program

Users = Mapping[Value, list[Op | Block]]


def merges_rows(op: Op | Block | None) -> bool:
    """Whether an op is a reshape that makes a matrix of a tile by merging all its axes but the last."""
    if not isinstance(op, Op) or op.name != "reshape":
        return False
    before, after = op.operands[0].shape, op.result.shape
    return len(before) > len(after) == 2 and before[-1] == after[-1]


def only_renames(op: Op | Block) -> bool:
    """Whether an op is a view, a transpose, or a reshape that merges rows or only adds or drops axes of one element."""
    if merges_rows(op):
        return True
    if isinstance(op, Op) and op.name == "reshape" and op.result.shape:
        return [n for n in op.operands[0].shape if n > 1] == [n for n in op.result.shape if n > 1]
    return isinstance(op, Op) and op.name in ("transpose", "matrix_view")


def axis_after_reshape(before: Sequence[int], after: Sequence[int], axis: int) -> int | None:
    """Where an axis longer than 1 goes, unless it is split or merged."""
    place = before[axis], math.prod(before[:axis])
    return next((i for i, size in enumerate(after) if (size, math.prod(after[:i])) == place), None)


def untransposed(value: Value) -> tuple[Value, bool]:
    """The matrix that a value is a transpose of, at any remove, and whether it lies the other way."""
    transposed = False
    while value.op is not None and value.op.name == "transpose":
        transposed ^= tuple(value.op.attrs["order"]) == (1, 0)
        value = value.op.operands[0]
    return value, transposed


def views(value: Value, used: Users, order: tuple[int, ...] | None = None) -> Iterator[tuple[Value, tuple[int, ...]]]:
    """A value and its renamings, each with the value's axis for each of its own, or with none where that is lost.

    Where all axes but the last are merged, the first stands for them.
    """
    in_order = tuple(range(len(value.shape)))
    order = in_order if order is None else order
    yield value, order
    for user in used.get(value, ()):
        if isinstance(user, Op) and merges_rows(user):
            yield from views(user.result, used, (0, order[-1]) if order == in_order else ())
        elif isinstance(user, Op) and only_renames(user):
            yield from views(user.result, used, order and tuple(order[axis] for axis in user.attrs.get("order", ())))


def rematerialisable(program: Program) -> set[Value]:
    """Tiles that can be had in any layout for nothing: those made from indices, and those in shared memory."""
    cheap: set[Value] = set()
    shared: set[Value] = set()
    for op in program.body.walk():
        if len(op.results) != 1 or not op.result.shape or op.blocks:
            continue
        if op.result.type.storage or op.name == "read_shared" or (only_renames(op) and op.operands[0] in shared):
            shared.add(op.result)
        elif OPS[op.name].elementwise or op.name in ("iota", "broadcast") or only_renames(op):
            cheap.update(op.results if all(value in cheap for value in op.operands if value.shape) else ())
    return cheap | shared
