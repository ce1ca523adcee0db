"""Stores a product's result through shared memory, so that the copy engine writes it while the warps go on.

Each warpgroup stages its own part of the tile in its own part of one buffer, a few panels at a time. Its first thread
issues the copies, and waits for the engine to have read the buffer before the warpgroup writes it again.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from pantile.compiler.layout.coalescing import contiguous_axis, split_threads
from pantile.compiler.lower import shared
from pantile.compiler.lower.ring import coordinates
from pantile.compiler.lower.threads import STAGING_BARRIERS, Threads
from pantile.compiler.mma.selection import GROUP
from pantile.compiler.pipeline import tma
from pantile.compiler.plan import Plan
from pantile.compiler.rewrite import nested, users
from pantile.compiler.tile.masks import accessed
from pantile.ir.core import Op, Value
from pantile.ir.dtypes import bfloat16, float16, float32
from pantile.ir.layout import Factor, Layout
from pantile.ir.program import Buffer
from pantile.ir.shared_tile import SharedTile


@dataclass
class _Staged:
    part: Layout  # of one warpgroup's part of the tile
    groups: list[tuple[int, Factor]]  # the axes along which warpgroups lie
    whole: SharedTile  # that part in shared memory


class Staging:
    """`room` is the shared memory that may be spent on staging."""

    def __init__(self, plan: Plan, room: int) -> None:
        self.plan, self.room = plan, room
        self.staged: dict[Op, _Staged] = {}
        count = plan.threads // GROUP
        if plan.target.has_tma and any(p.kind == "warpgroup" for p in plan.products.values()):
            places = [(op, around) for op, around in nested(plan.program.body) if "tensor" in op.attrs]
            used = users(plan.program.body)
            for op, around in places:
                # The engine's writes are not ordered, so the tensor must be written once, or only added to.
                others = [other for other, _ in places if other.attrs["tensor"] == op.attrs["tensor"]]
                once = op.name == "store" and others == [op] and all(outer.name == "if" for outer in around)
                if (
                    once
                    or all(_only_adds(other, bool(used[other.result]) if other.results else True) for other in others)
                ) and (found := self._examine(op)):
                    self.staged[op] = found
        share = room // max(count, 1) // 1024 * 1024
        self.staged = {op: staged for op, staged in self.staged.items() if staged.whole.panel_bytes <= share}
        self.share = min(share, max((staged.whole.bytes for staged in self.staged.values()), default=0))
        self.buffer = Buffer("staging", -(-self.share // 1024) * 1024 * count, 1024)

    def _examine(self, op: Op) -> _Staged | None:
        program, value = self.plan.program, accessed(op)
        inner = contiguous_axis(op, program.tensors[op.attrs["tensor"]])
        if inner is None or min(value.shape[inner], value.type.count // value.shape[inner]) < 8:
            return None
        if tma.obstacle(op, program):
            return None
        axes = [split_threads(axis, GROUP) for axis in self.plan.layouts[value].axes]
        groups = [
            (i, axis.pop())
            for i, axis in enumerate(axes)
            if axis and axis[-1].over_threads and axis[-1].stride >= GROUP
        ]
        part = Layout.of(*axes)
        inside = [factor for _, _, factor in part.digits(over_threads=True)]
        if math.prod(f.size for _, f in groups) * GROUP != self.plan.threads or any(
            f.size * f.stride > GROUP for f in inside
        ):
            return None
        whole = SharedTile.swizzled(value.dtype, part.shape, inner)
        if not whole.swizzle or tma.boxes(op, program, whole) is None:
            return None
        return _Staged(part, groups, whole)

    def store(
        self, b: Threads, op: Op, data: Value, starts: list[Value], extents: dict[int, Value], live: Value
    ) -> None:
        staged = self.staged[op]
        part, whole, inner = staged.part, staged.whole, staged.whole.inner
        group, leader = b.div(b.warp, 4), b.apply("eq", b.mod(b.thread, GROUP), 0)
        # The engine clips a store at the far edges only.
        live = b.all(
            live, *(b.apply("ge", x, 0) for x, e in zip(starts, op.attrs["index"], strict=True) if not e.inside)
        )
        corner = [b.constant(0) for _ in part.shape]
        for axis, factor in staged.groups:
            corner[axis] = b.mul(b.digit(factor), part.shape[axis])
        piece, halves = self._pieces(staged)
        tile = SharedTile(whole.dtype, piece.shape, whole.order, whole.panel, whole.swizzle)
        boxes = tma.boxes(op, self.plan.program, tile)
        assert boxes is not None
        for turn, column in enumerate(range(0, whole.columns, tile.columns)):
            shift = np.eye(len(corner), dtype=np.int64)[inner] * column
            mine = b.mul(group, self.buffer.size * GROUP // b.count)
            home = shared.Home(tile, self.buffer, b.add(b.address(self.buffer), mine, turn % halves * tile.bytes))
            if turn == 0 or turn >= halves:
                with b.when(leader):
                    b.op("tma_wait", pending=halves - 1 if turn else 0)
                b.op("barrier", [b.add(group, STAGING_BARRIERS)], threads=GROUP)
            shared.write(b, home, b.take([data], part.registers_at(piece.offsets + shift) or ()), piece, among=GROUP)
            b.op("proxy_fence")
            b.op("barrier", [b.add(group, STAGING_BARRIERS)], threads=GROUP)
            with b.when(b.all(leader, live)):
                for origin in boxes.origins:
                    within = [b.add(at, int(shift[axis]) + origin[axis]) for axis, at in enumerate(corner)]
                    address = b.add(home.address, int(tile.linear(np.array(origin))))
                    place = coordinates(b, op, boxes.map, starts, extents, within)
                    number = b.map_number(boxes.map)
                    b.op("tma_store", [address, *place], map=number, buffer=self.buffer, add=op.name == "atomic")
                b.op("tma_commit")

    def takes(self, op: Op) -> bool:
        return op in self.staged and self._pieces(self.staged[op])[1] > 0

    def _pieces(self, staged: _Staged) -> tuple[Layout, int]:
        """The layout of what is staged at once, and how many such pieces the buffer holds (0 if none fits)."""
        whole = staged.whole
        if whole.bytes <= self.share:
            return staged.part, 1
        panels = whole.columns // whole.panel
        for halves in (2, 1):
            for count in range(self.share // halves // whole.panel_bytes, 0, -1):
                piece = staged.part.resize(whole.inner, count * whole.panel)
                if piece is not None and panels % count == 0:
                    return piece, halves
        return staged.part, 0

    def finish(self, b: Threads) -> None:
        """Shared memory must outlive the copies that read it."""
        if self.staged:
            with b.when(b.apply("eq", b.mod(b.thread, GROUP), 0)):
                b.op("tma_wait", pending=0)


def _only_adds(op: Op, result_used: bool) -> bool:
    relaxed_add = op.name == "atomic" and (op.attrs["kind"], op.attrs["order"]) == ("add", "relaxed")
    floats = relaxed_add and accessed(op).dtype in (float32, float16, bfloat16)
    return floats and not result_used and op.attrs["scope"] != "system"
