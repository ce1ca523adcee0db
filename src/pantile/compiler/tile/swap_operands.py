"""Swaps a `dot`'s operands, `dot(a, b, acc) = dot(b.T, a.T, acc.T).T`, where the matrix instruction prefers that.

The instruction is not symmetric. It takes few columns but not few rows (wgmma has 64 rows, and from 8 columns), and
only its left operand can come from registers, as dequantised weights do. The dots of a loop nest are swapped together,
with all that the nest computes from their results. What is left to transpose is the tiles that enter that arithmetic,
which costs nothing, and the results on their way to a store or to the epilogue.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence

from pantile.compiler.analysis.views import Users, only_renames, untransposed
from pantile.compiler.layout.blocked import contiguous_axis
from pantile.compiler.mma.selection import choose, for_pieces
from pantile.compiler.options import Options
from pantile.compiler.tile.masks import accessed
from pantile.ir.core import Op, Type, Value
from pantile.ir.dead_code import remove_dead
from pantile.ir.flow import closure, passed_on
from pantile.ir.ops import OPS
from pantile.ir.ops.tile import is_exact
from pantile.ir.program import Program
from pantile.ir.rewrite import Rewriter, insert_at_definitions, users
from pantile.targets import Target


def swap_operands(program: Program, options: Options) -> bool:
    if not any(op.name == "dot" for op in program.body.walk()):
        return False
    swapped = _for_atomics(program, options)
    for region in _regions(program):
        gains = [_gain(op, region, program, options) for op in region if op.name == "dot"]
        if 1 in gains and -1 not in gains:
            swapped |= _results(region)
    if swapped:
        _transpose(program, swapped)
        remove_dead(program.body)
    return bool(swapped)


def _regions(program: Program) -> list[set[Op]]:
    """The ops of each loop nest that has a dot. If none has, those of the whole program."""
    nests: dict[Op | None, set[Op]] = defaultdict(set)
    for op, around in program.body.nested():
        nests[next((outer for outer in (*around, op) if outer.name in ("for", "while")), None)].add(op)
    found = [ops for loop, ops in nests.items() if loop and any(op.name == "dot" for op in ops)]
    return found or [set(program.body.walk())]


def _gain(dot: Op, region: Collection[Op], program: Program, options: Options) -> int:
    """1 if a dot is better swapped, -1 if it is worse, and otherwise 0."""
    (a, b), (m, n) = dot.operands[:2], dot.result.shape
    if is_exact(dot):  # both operands of an emulated one are computed, so only the kind of instruction matters
        ways = (for_pieces((*shape, a.shape[1]), options) for shape in ((m, n), (n, m)))
        before, after = (1 + bool(mma.async_instruction) if mma else 0 for mma in ways)
        return (after > before) - (after < before)
    before, after = _fill(a, b, (m, n, a.shape[1]), options), _fill(b, a, (n, m, a.shape[1]), options)
    if not before or not after:
        return bool(after) - bool(before)
    # A right operand that is computed, or that the instruction cannot read as it lies, goes through shared memory.
    crosswise = before > 1 and not _is_readable(b, 0, program, options.target)
    staged_before = _is_computed(b, region) or crosswise
    staged_after = _is_computed(a, region) or (after > 1 and not _is_readable(a, 1, program, options.target))
    if after == 1 < before or staged_after > staged_before:
        return -1
    if after > 2 * before or (staged_before > staged_after and (m <= n or crosswise or after > before)):
        return 1
    return -1 if before > 2 * after else 0


def _fill(a: Value, b: Value, shape: tuple[int, int, int], options: Options) -> int:
    """The columns that each asynchronous MMA would have, or 1 if only a warp's MMA fits, or 0 if none does."""
    mma = choose((a.dtype, b.dtype), shape, options)
    return mma.width or 1 if mma else 0


def _is_computed(x: Value, region: Collection[Op]) -> bool:
    """Whether a region makes a tile in registers, rather than only loading it."""
    if x.op not in region or x.op is None or x.op.name == "load":
        return False
    if only_renames(x.op) or x.op.name == "concatenate":
        return any(_is_computed(part, region) for part in x.op.operands)
    return True


def _is_readable(a: Value, k: int, program: Program, target: Target) -> bool:
    """Whether an asynchronous MMA can read an operand in shared memory as it lies in its tensor. `k` is that axis."""
    a, transposed = untransposed(a)
    if a.op is None or a.op.name != "load" or any(x.mn_major for x in target.async_mma if x.dtypes[0] is a.dtype):
        return True
    return contiguous_axis(a.op, program.tensors[a.op.attrs["tensor"]]) == k ^ transposed


def _results(region: Collection[Op]) -> set[Value]:
    """The dots' results, and what the region computes from them.

    It is empty if any is reduced, reshaped or multiplied again, since that would take a layout conversion.
    """
    flows, fixed = passed_on(region), set[Value]()
    for op in (op for op in region if not op.blocks):
        if OPS[op.name].elementwise or op.name in ("broadcast", "mask", "concatenate"):
            for value in op.operands:
                flows[value].append(op.result)
        elif op.results and op.name != "atomic":
            fixed.update(op.operands[:2] if op.name == "dot" else op.operands)
    found = closure((op.result for op in region if op.name == "dot"), flows.__getitem__)
    return set() if found & fixed else found


def _for_atomics(program: Program, options: Options) -> set[Value]:
    """The results that go straight to an atomic, which moves one element a lane.

    Where the MMA leaves neighbouring columns in one lane, each atomic would fill only half of its sectors. What
    TMA adds up meets the same trouble in shared memory, as bank conflicts.
    """
    target, used = options.target, users(program.body)
    instruction = target.mma[0]

    def gains(op: Op) -> bool:
        if op.name != "dot" or len(op.operands) > 2 or not _is_for_atomic(op.result, used):
            return False
        (user,), (m, n) = used[op.result], op.result.shape
        assert isinstance(user, Op)
        if target.has_async_mma:
            (a, b), k = op.operands, op.operands[0].shape[1]
            before, after = _fill(a, b, (m, n, k), options), _fill(b, a, (n, m, k), options)
            return a.dtype.bytes == 2 and after > 1 and (before <= 1 or after >= min(before, 64))
        fits = instruction.c.run(1) > 1 and not (n % instruction.shape[0] or m % instruction.shape[1])
        return fits and contiguous_axis(user, program.tensors[user.attrs["tensor"]]) == 1

    return {op.result for op in program.body.walk() if gains(op)}


def _transpose(program: Program, swapped: Collection[Value]) -> None:
    """Makes these matrices hold their transposes. A tile wanted the other way is transposed where it is made."""
    for value in swapped:
        value.type = Type(value.dtype, value.type.axes[::-1])
    views: dict[Value, Op] = {}

    def oriented(x: Value, transposed: bool, user: Op) -> Value:
        if not x.shape or (x in swapped) == transposed:
            return x
        if x.op and x.op.name == "transpose" and x.op.attrs["order"] == (1, 0):
            return oriented(x.op.operands[0], False, user)
        if x not in views:
            views[x] = view = Op("transpose", [x], {"order": (1, 0)}, location=user.location)
            view.results = [Value(Type(x.dtype, x.type.axes[::-1]), view, x.facts, x.name)]
        return views[x].result

    def feeds(values: Sequence[Value], op: Op) -> list[Value]:
        lead = len(values) - len(op.results)
        return [*values[:lead], *(oriented(x, y in swapped, op) for x, y in zip(values[lead:], op.results))]

    for op in program.body.walk():
        if op.blocks:
            op.operands = op.operands if op.name == "if" else feeds(op.operands, op)
            for block in op.blocks:
                block.yields = feeds(block.yields, op)
            continue
        transposed = any(result in swapped for result in op.results)
        op.operands = [oriented(x, transposed, op) for x in op.operands]
        if transposed and op.name == "dot":
            op.operands[:2] = op.operands[1::-1]
        elif transposed and op.name == "mask":
            op.attrs["cut"] = tuple(1 - axis for axis in op.attrs["cut"])
        elif transposed and op.name == "concatenate":
            op.attrs["axis"] = 1 - op.attrs["axis"]
    # One that only an atomic takes waits until then, since it would end a dot that could still be running.
    used = users(program.body)
    late = {used[view.result][0]: x for x, view in views.items() if _is_for_atomic(view.result, used)}
    for op in (b := Rewriter(program)).before_each(program.body, ["atomic"]):
        b.keep(*[views.pop(late[op])] if op in late else ())
    insert_at_definitions(program.body, {x: [view] for x, view in views.items()})


def _is_for_atomic(x: Value, used: Users) -> bool:
    user = used[x][0] if len(used[x]) == 1 else None
    return isinstance(user, Op) and user.name == "atomic" and accessed(user) is x
