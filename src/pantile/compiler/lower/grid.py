"""Maps blocks to programs: clusters, tile order and persistence."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pantile.compiler.lower.threads import Threads
from pantile.ir import integers
from pantile.ir.core import Value
from pantile.ir.dtypes import int32
from pantile.ir.program import GridAxis

_IDLE = 20  # pairs, for each place in the last round that may stay empty


@dataclass(frozen=True)
class Position:
    """Where a program stands on each grid axis. It is not `live` if it only fills up its cluster."""

    indices: Sequence[Value] = ()
    live: Value | None = None


def _tiles(b: Threads, axis: GridAxis) -> Value:
    size = b.constant(int(axis.dim), b.program.index_dtype) if axis.dim.isdigit() else b.size(axis.dim)
    count = b.div(b.add(size, axis.tile - 1), axis.tile)
    count = b.add(count, b.size(axis.extra)) if axis.extra else count
    return integers.assume(b.cast(count, int32), 1)  # an empty grid is never launched


def each_program(
    b: Threads, run: Callable[[Position], object], group: int, persistent: bool = False, balance: str | None = None
) -> None:
    """Builds `run` once, for the program or programs that this block has."""
    grid = b.program.grid
    cluster = max((axis.cluster for axis in grid), default=1)
    counts = [b.div(b.add(_tiles(b, axis), axis.cluster - 1), axis.cluster) for axis in grid]
    first = b.div(b.special("block_id"), cluster)

    def at(indices: list[Value]) -> None:
        live = b.constant(True)
        for i, axis in enumerate(grid):
            if axis.cluster > 1:
                index = b.add(b.mul(indices[i], cluster), b.mod(b.special("block_id"), cluster))
                indices[i] = integers.assume(index, 0)
                live = b.apply("lt", indices[i], _tiles(b, axis))
        run(Position([b.cast(index, b.program.index_dtype) for index in indices], live))

    if not persistent:
        at(_unravel(b, first, counts, group))
        return
    folded = next((i for i, axis in enumerate(grid) if axis.dim == (balance or "").removeprefix("-")), None)
    rounds = [b.div(b.add(count, 1), 2) if i == folded else count for i, count in enumerate(counts)]
    total = b.constant(1)
    for count in rounds:
        total = integers.assume(b.mul(total, count), 1)
    step = integers.assume(b.div(b.special("block_count", 1), cluster), 1)

    if folded is not None and balance != grid[folded].dim:
        _longest_first(b, at, counts, folded, first, step)
        return

    def one_round(number: Value) -> None:
        indices = _unravel(b, integers.assume(b.add(first, b.mul(number, step)), 0), rounds, group)
        if folded is None:
            at(indices)
            return
        near = indices[folded]
        far = integers.assume(b.sub(b.sub(counts[folded], 1), near), 0)

        def either(second: Value) -> None:
            at([*indices[:folded], b.apply("where", b.apply("eq", second, 0), near, far), *indices[folded + 1 :]])

        b.loop(b.add(b.cast(b.apply("ne", near, far), int32), 1), (), either, programs=True)

    b.loop(b.add(b.div(b.sub(b.sub(total, first), 1), step), 1), (), one_round, programs=True)


def _longest_first(
    b: Threads, at: Callable[[list[Value]], None], counts: list[Value], folded: int, first: Value, step: Value
) -> None:
    """For work that shrinks along one axis. A line is the programs that differ only there.

    Whole rounds of pairs keep few lines in L2 at a time. The lines that are left, for two or three rounds more, are
    dealt out by length: to and fro across the blocks, so that the one that had the most gets the least. There are
    none if pairs nearly fill their last round.
    """
    length, others = counts[folded], [*counts[:folded], *counts[folded + 1 :]]
    lines, half = b.constant(1), integers.assume(b.div(b.add(length, 1), 2), 1)
    for count in others:
        lines = integers.assume(b.mul(lines, count), 1)
    pairs = integers.assume(b.mul(lines, half), 1)
    all_rounds = b.add(b.div(b.sub(pairs, 1), step), 1)
    only_pairs = b.apply("le", b.sub(b.mul(all_rounds, step), pairs), b.div(pairs, _IDLE))
    rounds = b.apply("where", only_pairs, all_rounds, b.apply("maximum", b.sub(b.div(pairs, step), 2), 0))
    paired = b.mul(rounds, step)
    whole, begun = b.div(paired, half), b.mod(paired, half)  # lines, and pairs of the next one
    left = b.apply("maximum", b.sub(lines, whole), 1)

    def one_program(turn: Value) -> None:
        is_paired, is_odd = b.apply("lt", turn, b.mul(rounds, 2)), b.apply("eq", b.mod(turn, 2), 1)
        place = b.apply("where", is_odd, b.sub(b.sub(step, 1), first), first)
        single = b.add(b.sub(b.mul(turn, step), b.mul(paired, 2)), place)
        number = integers.assume(b.apply("where", is_paired, b.add(b.mul(b.div(turn, 2), step), first), single), 0)
        divisor = integers.assume(b.apply("where", is_paired, half, left), 1)
        slow, fast = b.div(number, divisor), b.mod(number, divisor)
        mirrored = b.sub(b.sub(length, 1), fast)
        index = b.apply("where", is_paired, b.apply("where", is_odd, mirrored, fast), slow)
        line = b.apply("where", is_paired, slow, b.add(whole, fast))
        is_spare = b.apply("or", b.all(is_odd, b.apply("eq", mirrored, fast)), b.apply("ge", slow, lines))
        from_end = b.apply("minimum", index, b.sub(b.sub(length, 1), index))
        is_done = b.apply("lt", from_end, b.apply("where", b.apply("eq", fast, 0), begun, 0))
        with b.when(b.apply("not", b.apply("where", is_paired, is_spare, is_done))):
            indices = _unravel(b, integers.assume(line, 0), others, 1)
            at([*indices[:folded], integers.assume(index, 0), *indices[folded:]])

    singles = b.apply("where", only_pairs, b.constant(0), b.add(b.div(b.sub(b.mul(left, length), 1), step), 1))
    b.loop(b.add(b.mul(rounds, 2), singles), (), one_program, programs=True)


def _unravel(b: Threads, number: Value, counts: list[Value], group: int) -> list[Value]:
    if group == 1 or len(counts) < 2:
        indices: list[Value] = []
        for count in reversed(counts[1:]):
            indices.insert(0, b.mod(number, count))
            number = b.div(number, count)
        return [number, *indices][: len(counts)]
    rows, columns = counts[-2:]
    *outer, within = _unravel(b, number, [*counts[:-2], integers.assume(b.mul(rows, columns), 1)], 1)
    band = integers.assume(b.mul(b.apply("minimum", rows, group), columns), 1)
    top = integers.assume(b.mul(b.div(within, band), group), 0)
    height = integers.assume(b.apply("minimum", b.sub(rows, top), group), 1)
    within = b.mod(within, band)
    return [*outer, integers.assume(b.add(top, b.mod(within, height)), 0), b.div(within, height)]
