"""Fits each sort to what is asked of it: top-k sorts less, and a length with a large odd factor is padded."""

from __future__ import annotations

from pantile.compiler.analysis.views import Users
from pantile.compiler.options import Options
from pantile.ir.core import Axis, Block, Op, Type, Value
from pantile.ir.program import Program
from pantile.ir.rewrite import Rewriter, blocks, users

# Lanes divide an axis only by powers of two. The odd factor that is left needs a general network in each thread.
_LARGEST_ODD, _LONGEST_IN_THREAD = 15, 32


def power_of_two(count: int) -> int:
    """The least that is at least `count`."""
    return 1 << (count - 1).bit_length()


def fit_sorts(program: Program, options: Options) -> bool:
    if not any(op.name == "sort" for op in program.body.walk()):
        return False
    b, used = Rewriter(program), users(program.body)
    for block in list(blocks(program.body)):
        with b.rewriting(block) as ops:
            for op in ops:
                b.location = op.location
                b.keep(*_fit(b, op, used) if op.name == "sort" else [op])
    return True


def _resized(x: Value, axis: int, size: int) -> Type:
    axes = x.type.axes
    return Type(x.dtype, (*axes[:axis], Axis(size), *axes[axis + 1 :]))


def _needed(op: Op, used: Users) -> int:
    """How many of the first sorted elements are used."""
    axis, length = op.attrs["axis"], op.operands[0].shape[op.attrs["axis"]]

    def end(user: Op | Block) -> int:
        if isinstance(user, Op) and user.name == "slice" and user.attrs["axis"] == axis:
            return int(user.attrs["start"] + user.result.shape[axis])
        return int(length)

    return max(end(user) for result in op.results for user in used[result])


def _fit(b: Rewriter, op: Op, used: Users) -> list[Op]:
    """Builds what goes before a sort, and gives it with what follows."""
    x, axis = op.operands[0], op.attrs["axis"]
    length, kept = x.shape[axis], power_of_two(_needed(op, used))
    op.attrs["indexed"] = bool(used[op.results[1]])
    if pads := length > _LONGEST_IN_THREAD and length // (length & -length) > _LARGEST_ODD:
        filler = b.value("broadcast", [b.constant(1, x.dtype)], _resized(x, axis, power_of_two(length) - length))
        padded = b.value("concatenate", [x, filler], _resized(x, axis, power_of_two(length)), axis=axis)
        op.operands, op.attrs["cut"] = [padded, *(op.operands[1:] or [b.constant(length)])], (axis,)
    if kept < length:
        for result in op.results:
            result.type = _resized(result, axis, kept)
    elif pads:
        results = op.results
        op.results = [Value(_resized(result, axis, power_of_two(length)), op) for result in results]
        for whole, result in zip(op.results, results, strict=True):
            result.op = Op("slice", [whole], {"axis": axis, "start": 0}, [result], location=op.location)
        return [op, *(result.op for result in results if result.op)]
    return [op]
