"""Plans each `batched_dot`: whole matrices are dealt out to warps, which read both operands in shared memory.

Its `Mma` has the layout of the whole result as `c`, with the batch in the highest registers. The rest is one matrix's.
"""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import replace

from pantile.compiler.layout import swizzles
from pantile.compiler.layout.blocked import warp_reach
from pantile.compiler.mma import selection
from pantile.compiler.options import Options
from pantile.ir.core import Op, Type, Value
from pantile.ir.dead_code import remove_dead
from pantile.ir.layout import Layout, registers, threads
from pantile.ir.ops.tile import is_exact
from pantile.ir.program import Program
from pantile.ir.rewrite import Rewriter, blocks, insert_at_definitions, like
from pantile.ir.scheduled import Mma, Storage
from pantile.ir.shared_tile import SharedTile

_SWIZZLE_ROWS = 8  # after which every swizzle repeats


def select_batched_instructions(program: Program, options: Options) -> bool:
    dots = [op for op in program.body.walk() if op.name == "batched_dot"]
    if turned := [op for op in dots if _fits_only_swapped(op, options)]:
        _swap_operands(program, turned)
    for op in dots:
        mma = None if is_exact(op) else _by_warps(op, options)
        if mma is None and not is_exact(op):
            program.notes.append((selection.NO_INSTRUCTION, op.location))
        op.attrs["mma"] = mma or selection.by_fmas(op, options.warps, options.target)
    selection.check_unrolling(dots)
    return bool(dots)


def _fits_only_swapped(op: Op, options: Options) -> bool:
    """An instruction takes fewer columns than rows."""
    (a, b), (m, n) = op.operands[:2], op.result.shape[-2:]
    forms = ((a.dtype, b.dtype), (m, n, a.shape[-1])), ((b.dtype, a.dtype), (n, m, a.shape[-1]))
    fits, fits_swapped = (selection.by_warps(*form, 1, options.target) is not None for form in forms)
    return fits_swapped and not fits and not is_exact(op)


def _swap_operands(program: Program, dots: list[Op]) -> None:
    """Computes `(b.mT @ a.mT).mT`."""
    b = Rewriter(program)

    def turned(x: Value) -> Value:
        order = _last_two_swapped(x)
        if x.op is not None and x.op.name == "transpose" and x.op.attrs["order"] == order:
            return x.op.operands[0]
        return b.value("transpose", [x], Type(x.dtype, tuple(x.type.axes[axis] for axis in order)), order=order)

    for block in list(blocks(program.body)):
        with b.rewriting(block) as ops:
            for op in ops:
                if op not in dots:
                    b.keep(op)
                    continue
                b.location, (left, right, *acc), result = op.location, op.operands, op.result
                order = _last_two_swapped(result)
                op.operands = [*map(turned, (right, left, *acc))]
                op.results = [Value(Type(result.dtype, tuple(result.type.axes[axis] for axis in order)), op)]
                b.keep(op)
                b.define("transpose", op.results, result, order=order)
    remove_dead(program.body)


def _last_two_swapped(x: Value) -> tuple[int, ...]:
    *batch, rows, columns = range(len(x.shape))
    return (*batch, columns, rows)


def _by_warps(op: Op, options: Options) -> Mma | None:
    (a, b), (*batch, m, n), warp = op.operands[:2], op.result.shape, options.target.warp_size
    each = options.warps // math.gcd(math.prod(batch), options.warps)  # warps for one matrix
    mma = selection.by_warps((a.dtype, b.dtype), (m, n, a.shape[-1]), each, options.target)
    if mma is None:
        return None
    axes, used, held = list(mma.c.axes), each, mma.c.count
    for size in reversed(batch):
        across = math.gcd(size, options.warps // used)
        axes.insert(0, (threads(across, used * warp), registers(size // across, held)))
        used, held = used * across, held * size // across
    return replace(mma, c=Layout.of(*axes), a_whole=None)


def place_batched_operands(program: Program, options: Options) -> bool:
    """Each operand becomes a `matrix_view` of the ring's slot that it lies in, or else of a copy."""
    dots = [op for op in program.body.walk() if op.name == "batched_dot"]
    if not dots:
        return False
    sources: dict[Value, tuple[Value, Storage]] = {}
    copies: dict[Value, list[Op]] = defaultdict(list)
    for x, op in {x: dot for dot in dots for x in dot.operands[:2]}.items():
        if not (source := _in_ring(x)):
            storage = swizzles.scratch(x.name or "operand", _form(x, options.target.warp_size))
            copy = like(x, storage=storage)
            copy.op = Op("write_shared", [x], {}, [copy], location=op.location)
            copies[x].append(copy.op)
            source = copy, storage
        sources[x] = source
    insert_at_definitions(program.body, copies)
    b = Rewriter(program)
    for op in b.before_each(program.body, ["batched_dot"]):
        for side, x in enumerate(op.operands[:2]):
            stored, storage = sources[x]
            op.operands[side] = b.define("matrix_view", [stored], like(x, storage=storage)).result
    remove_dead(program.body)
    return True


def _in_ring(x: Value) -> tuple[Value, Storage] | None:
    """The tile in shared memory that an operand is, perhaps transposed, if its matrices lie whole and alike there."""
    source, order = x, tuple(range(len(x.shape)))
    if x.op is not None and x.op.name == "transpose":
        source, order = x.op.operands[0], x.op.attrs["order"]
    if (storage := source.type.storage) is None:
        return None
    tile = storage.tile.transpose(order)
    are_whole = min(tile.order[-2:]) == len(order) - 2
    are_alike = tile.own_flips is None and (not tile.swizzle or tile.shape[tile.order[-2]] % _SWIZZLE_ROWS == 0)
    return (source, replace(storage, tile=tile)) if are_whole and are_alike else None


def _form(x: Value, warp: int) -> SharedTile:
    """Rows run the way that the threads hold neighbours."""
    layout, last = x.type.layout, len(x.shape) - 1
    inner, outer = sorted((last, last - 1), key=lambda axis: (-layout.run(axis), -warp_reach(layout, axis, warp)))
    form = SharedTile.plain if x.shape[outer] % _SWIZZLE_ROWS else SharedTile.swizzled
    return form(x.dtype, x.shape, inner)
