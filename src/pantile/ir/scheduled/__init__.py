"""What the types and attributes of the scheduled IR are made of. Its ops are in `ops`."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from pantile.ir.dtypes import DType
from pantile.ir.layout import Factor, Layout
from pantile.ir.program import Buffer, TensorMap
from pantile.ir.shared_tile import SharedTile

if TYPE_CHECKING:
    from pantile.targets.instructions import AsyncMatrixInstruction, MatrixInstruction

WARPGROUP = 128
"""Threads in a warpgroup."""


@dataclass(frozen=True)
class Role:
    """Whole warps that run one region of a kernel.

    Attributes:
        first: Its first thread. The layouts in its region number threads from there.
        registers: What setmaxnreg gives each of its threads, if anything.
        elected: Whether only its first thread runs. The region then holds no tile in registers.
        barrier: The named barrier at which its threads meet, or 0 if they are the whole block.
        idle: How many of its last threads only give their registers away.
    """

    name: str
    first: int
    threads: int
    registers: int | None = None
    elected: bool = False
    barrier: int = 0
    idle: int = 0


@dataclass(frozen=True)
class Storage:
    """Where a tile lies that is not in registers."""

    tile: SharedTile
    buffer: Buffer


@dataclass(frozen=True)
class Boxes:
    """A TMA copy, as boxes that start at `origins` in the tile.

    With multicast, each of `ranks` blocks copies them `rank_step` further on than the one before, to all the blocks.
    Along the `edge` axis, a box with no live element is skipped. The last live one has the map `last`, if there is one.
    """

    map: TensorMap
    origins: tuple[tuple[int, ...], ...]
    ranks: int = 1
    rank_step: tuple[int, ...] | None = None
    edge: int | None = None
    last: TensorMap | None = None


@dataclass(frozen=True)
class Vectors:
    """A cp.async copy: each thread moves its part of the tile, as `layout` gives it, `width` elements at a time.

    The threads are the consumers, unless there are so many `producers`.
    """

    layout: Layout
    width: int
    producers: int = 0
    ranks: int = 1


@dataclass(eq=False)
class Ring:
    """A staged buffer: slots that asynchronous copies fill in order, ahead of the consumers that read them.

    Attributes:
        consumers: How many threads read it.
        pipelined: Whether it has the schedule's stages. A ring for a load outside any loop has one.
        read_by_threads: Whether they do so themselves, and not only through asynchronous MMAs.
        may_go_unread: Whether a slot's MMAs all stand in loops or branches that may not run. Nothing then shows one
            warp that the others of its warpgroup have waited for the slot, so each releases it for itself.
        kept: Whether every program loads the same tile, so that a block fills it once and never releases it.
        lead: The ring, filled earlier in the same step, whose slot numbers and barriers serve for this one too.
        followed_bytes: Of one slot in each TMA ring that this one leads.
        followed_ranks: The most blocks that any of those is multicast to.
        last_rider: The last that it leads of those that cp.async fills. Its copy signals for them all.
        followed_gathers: The rings of gathered rows that it leads, if it is one. Each signals for its own copies.
    """

    name: str
    tile: SharedTile
    copy: Boxes | Vectors
    consumers: int
    stages: int = 1
    pipelined: bool = False
    read_by_threads: bool = False
    kept: bool = False
    may_go_unread: bool = False
    lead: Ring | None = None
    followed_bytes: int = 0
    followed_ranks: int = 1
    last_rider: Ring | None = None
    followed_gathers: int = 0

    @property
    def sharers(self) -> int:
        """The blocks that fill one of its slots, or one of a ring that it leads."""
        return max(self.copy.ranks, self.followed_ranks)

    @property
    def has_producer(self) -> bool:
        """Whether it is a queue between two roles, with mbarriers."""
        return isinstance(self.copy, Boxes) or self.copy.producers > 0

    @property
    def rides(self) -> bool:
        """Whether one warp fills it by cp.async, beside the producer."""
        return isinstance(self.copy, Vectors) and 0 < self.copy.producers < WARPGROUP

    @cached_property
    def storage(self) -> Storage:
        slots = Buffer(f"{self.name}_ring", self.stages * self.tile.slot_bytes, self.tile.align)
        if not self.has_producer:
            slots.lifetime = "loop"
        elif self.copy.ranks > 1:
            slots.space = "cluster"
        return Storage(self.tile, slots)

    @cached_property
    def mbarriers(self) -> Buffer:
        """Of a producer's ring: `full` for each slot, `empty` for each, and one at which nothing arrives."""
        return Buffer(f"{self.name}_barriers", 16 * self.stages + 8, 8)


@dataclass(frozen=True)
class Window:
    """Shared memory in which a block gathers its atomics of one `kind` on a tensor of up to `cells` elements.

    Attributes:
        dtype: Of a cell. 16-bit floats are summed in float32.
        by_rows: Whether lanes update neighbouring elements, and not scattered ones.
    """

    tensor: str
    kind: str
    dtype: DType
    cells: int
    buffer: Buffer
    by_rows: bool = False


@dataclass(frozen=True)
class Mma:
    """How a `dot` is computed: by a warp-wide instruction, an asynchronous one, or with neither by FMAs.

    Attributes:
        c: The layout of the result.
        a: That of one instruction's worth of k, of the left operand.
        b: The same of the right operand, unless the instruction reads it in shared memory.
        a_whole: That of all of the left operand, if it can be taken from registers.
        parts: Warps, or groups of them, along m and n.
        width: n of an asynchronous instruction.
        unswizzled: For each operand, whether it is read along its rows in whole 16-byte pieces.
    """

    c: Layout
    a: Layout
    b: Layout | None
    a_whole: Layout | None
    instruction: MatrixInstruction | None = None
    async_instruction: AsyncMatrixInstruction | None = None
    parts: tuple[int, int] = (1, 1)
    width: int = 0
    unswizzled: tuple[bool, bool] = (False, False)

    def granule(self, side: int, axis: int) -> int:
        """What the panels of an operand must divide if `axis` runs along its rows; 0 for no constraint."""
        return (self.async_instruction.c.shape[0], self.width)[side] if self.async_instruction and axis == side else 0

    def reads(self, tile: SharedTile, side: int) -> bool:
        """Whether it can read an operand that lies in shared memory in this form."""
        if self.async_instruction is None:
            return True
        mn_major = self.async_instruction.mn_major and self.granule(side, side) % tile.panel == 0
        return tile.swizzle > 0 and (tile.inner != side or mn_major)


@dataclass(frozen=True)
class Staging:
    """How a tile leaves through shared memory and TMA. Each warpgroup stages its own part, a piece at a time.

    Attributes:
        part: The layout of one warpgroup's part.
        groups: The axes along which warpgroups lie, each with its factor.
        piece: The layout of what a warpgroup stages at once.
        tile: A piece in shared memory.
        slots: How many pieces a warpgroup's share of the buffer holds.
    """

    part: Layout
    groups: tuple[tuple[int, Factor], ...]
    piece: Layout
    tile: SharedTile
    slots: int
    boxes: Boxes
