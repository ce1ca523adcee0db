"""The layouts in which sorts, scans, gathers and scatters work, and the shared memory that they go through."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from pantile.compiler.analysis.views import rematerialisable
from pantile.compiler.layout import swizzles
from pantile.compiler.layout.blocked import blocked, split_threads
from pantile.compiler.options import Options
from pantile.compiler.tile.sorts import power_of_two
from pantile.ir.core import Op, Value
from pantile.ir.dtypes import DType, int32, int64
from pantile.ir.layout import Factor, Layout, registers, threads
from pantile.ir.ops import along
from pantile.ir.program import Buffer, Program
from pantile.ir.rewrite import Rewriter, blocks, like
from pantile.ir.scheduled import Storage
from pantile.ir.shared_tile import SharedTile

_SORT_BYTES = 32 * 1024  # what the warps of a sort exchange at once, if each thread still moves whole vectors
_NARROWEST_WARP = 32
_FEW_WARPS, _FEW_TOTALS = 4, 16  # each thread scans the warps' totals by itself, unless both are passed


@dataclass(frozen=True)
class Level:
    """One digit of a scan's axis.

    Attributes:
        items: The layout of the totals over all lower digits.
        gathered: That of the same, once the digit lies within each warp.
        digit: Where it then lies.
        warps: Where it lay before, if that was across warps.
        totals: The layout of the totals over this digit too.
    """

    items: Layout
    gathered: Layout
    digit: Factor
    warps: Factor | None
    totals: Layout


def levels(layout: Layout, axis: int, warp: int) -> list[Level]:
    """The digits of an axis, least significant first."""
    found, lanes = [], threads(1, 1)
    while factors := split_threads(layout.axes[axis], warp):
        (digit, *rest), warps = factors, None
        if digit.over_threads and digit.stride >= warp:
            are_many = digit.size > _FEW_WARPS and digit.size * layout.count > _FEW_TOTALS
            dealt = are_many and lanes.size % digit.size == 0  # out to lanes
            digit, warps = threads(digit.size, lanes.stride) if dealt else registers(digit.size, 0), digit
        elif digit.over_threads:
            lanes = digit
        gathered = layout.with_axis(axis, [digit, *rest]) if warps else layout
        found.append(Level(layout, gathered, digit, warps, layout.with_axis(axis, rest)))
        layout = found[-1].totals
    return found


@dataclass(frozen=True)
class Runs:
    """How a sort deals out a sorted run. Neighbours are in one thread, since it compares them most.

    Attributes:
        threads: Those that share the axis. The network takes their number bit by bit.
        held: Keys of a run in each thread.
        bits: How many of the low bits number a run's threads.
        splits: For top-k, how many of the next bits each halve `held`, as the lanes of two runs share out one.
    """

    threads: Factor
    held: int
    bits: int
    splits: int

    @staticmethod
    def of(layout: Layout, axis: int, kept: int) -> Runs | None:
        """For the first `kept` elements. None unless the threads along the axis are neighbouring bits."""
        factor, *more = [each for each in layout.axes[axis] if each.over_threads] or [threads(1, 1)]
        if more or factor.size.bit_count() > 1 or factor.stride.bit_count() > 1:
            return None
        held = layout.shape[axis] // factor.size
        held = held if kept == layout.shape[axis] else min(power_of_two(held), kept)
        spare_lanes = min(_NARROWEST_WARP // factor.stride, factor.size) // (kept // held)
        return Runs(factor, held, (kept // held).bit_length() - 1, max(min(spare_lanes, held), 1).bit_length() - 1)

    @property
    def factors(self) -> list[Factor]:
        """Of the result's axis."""
        stride = self.threads.stride
        split = [threads(2, stride << self.bits + each) for each in reversed(range(self.splits))]
        return [registers(self.held >> self.splits, 0), *split, threads(1 << self.bits, stride)]


def sorted_layout(layout: Layout, axis: int, kept: int) -> Layout | None:
    runs = Runs.of(layout, axis, kept)
    return None if runs is None else layout.with_axis(axis, runs.factors)


def key_dtypes(op: Op) -> tuple[DType, ...]:
    """The words of a sort's keys, most significant first. A narrow element has room for its position in one."""
    x = op.operands[0]
    if x.dtype.bits > 32:
        return (int64, int32) if op.attrs["indexed"] else (int64,)
    if x.dtype.bits <= 16 and x.shape[op.attrs["axis"]] <= 1 << 15:
        return (int32,)
    return (int64,) if op.attrs["indexed"] or x.dtype.bits <= 16 else (int32,)


def plan_axis_ops(program: Program, options: Options) -> bool:
    if not any(op.name in _PLANS for op in program.body.walk()):
        return False
    planner = _Planner(Rewriter(program), options, rematerialisable(program))
    for block in list(blocks(program.body)):
        with planner.b.rewriting(block) as ops:
            for op in ops:
                planner.b.location = op.location
                _PLANS.get(op.name, _Planner.keep)(planner, op)
    return True


@dataclass
class _Planner:
    b: Rewriter
    options: Options
    free: Collection[Value]

    def keep(self, op: Op) -> None:
        self.b.keep(op)

    def _between(self, op: Op, tiles: Sequence[Value], taken: Layout, given: Layout) -> None:
        """Appends an op that takes its first operands, `tiles`, in one layout and gives its results in another."""
        for i, x in enumerate(tiles):
            if x.type.layout != taken:
                op.operands[i] = self.b.define("convert_layout", [x], like(x, taken)).result
        self.b.keep(op)
        for i, result in enumerate(op.results):
            if result.type.layout != given:
                op.results[i] = like(result, given)
                op.results[i].op = op
                self.b.define("convert_layout", [op.results[i]], result)

    def scan(self, op: Op) -> None:
        axis, target = op.attrs["axis"], self.options.target
        tiles = along.members(op) if "combine" in op.attrs else op.operands[:1]
        reduces = op.name == "associative_reduce"
        layout = (min(tiles, key=self.free.__contains__) if reduces else op.results[0]).type.layout
        exchanges = [(each.items, each.gathered) for each in levels(layout, axis, target.warp_size) if each.warps]
        op.attrs["scratch"] = tuple(swizzles.exchange(x.dtype, *pair, target) for pair in exchanges for x in tiles)
        self._between(op, tiles, layout, layout.with_axis(axis, []) if reduces else layout)

    def sort(self, op: Op) -> None:
        x, axis = op.operands[0], op.attrs["axis"]
        count = 1 << self.options.threads.bit_length() - 1  # the most threads that are a power of two
        layout, plain = x.type.layout, blocked(x.shape, count, self.options.target.warp_size, axis, vector=4)
        kept = op.results[0].shape[axis]
        if Runs.of(layout, axis, kept) is None or layout.count > 2 * plain.count:
            layout = plain
        runs = Runs.of(layout, axis, kept)
        assert runs is not None
        factor, given = runs.threads, layout.with_axis(axis, runs.factors)
        if factor.size > 1 and factor.size * factor.stride > self.options.target.warp_size:
            key_bytes = layout.holders * sum(dtype.bytes for dtype in key_dtypes(op))
            keys = min(given.count, max(_SORT_BYTES // key_bytes // 4 * 4, 4))
            op.attrs["buffer"] = Buffer("sort", math.ceil(keys / 4) * 4 * key_bytes, lifetime="scratch")
        self._between(op, [x], layout, given)

    def take_along_axis(self, op: Op) -> None:
        op.attrs["scratch"] = self._indexable("gathered", op.operands[0])
        self.b.keep(op)

    def scatter_add(self, op: Op) -> None:
        op.attrs["scratch"] = self._indexable("scattered", op.result)
        layout = min(op.operands[::-1], key=self.free.__contains__).type.layout
        self._between(op, op.operands, layout, op.result.type.layout)

    def _indexable(self, name: str, x: Value) -> Storage:
        """With no swizzle, so that an address is linear in the position."""
        inner = swizzles.tile_for(x.dtype, x.shape, [x.type.layout], self.options.target).inner
        return swizzles.scratch(name, SharedTile.plain(x.dtype, x.shape, inner))


_PLANS: dict[str, Callable[[_Planner, Op], None]] = {
    **dict.fromkeys(("scan", "associative_scan", "associative_reduce"), _Planner.scan),
    "sort": _Planner.sort,
    "take_along_axis": _Planner.take_along_axis,
    "scatter_add": _Planner.scatter_add,
}
