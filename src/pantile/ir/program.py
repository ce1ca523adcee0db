"""A whole kernel: its parameters, its grid, its body, and at the thread level how it is launched."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Literal

from numpy.typing import NDArray

from pantile.ir.core import Block, Op
from pantile.ir.dtypes import DType, int32
from pantile.ir.errors import Location

ALIGNMENT = 16
"""Bytes of the widest access, and the only alignment that a kernel is specialised on."""

NARROW_LIMIT = 1 << 30
"""A program with int32 indices is only given sizes up to this, so that sums of indices cannot wrap."""

MOST_SPREAD = 8
"""Blocks on a multiprocessor, up to which a launch is `spread`. More would miss the L1 that it takes."""

PORTABLE_CLUSTER = 8
"""Blocks in the largest cluster that the driver launches without being asked to allow it."""

MEMBER = "$member"
"""The scalar that holds a member's position in its lists."""


class Stride(Enum):
    """What the compiler knows of a stride."""

    ZERO = "zero"
    UNIT = "unit"
    ALIGNED = "aligned"  # a positive multiple of ALIGNMENT bytes below 2^40, or the axis has one element
    ANY = "any"


@dataclass(frozen=True)
class TensorParam:
    """A tensor argument. `aligned` says that it is not empty and starts on a multiple of ALIGNMENT.

    One that is `listed` is a member of a list, and differs among the programs of a launch. Where rows of narrow
    elements start on multiples of 4 or 8 bytes but not of ALIGNMENT, that is its `grain`.
    """

    name: str
    dtype: DType
    dims: tuple[str, ...]
    strides: tuple[Stride, ...]
    aligned: bool
    writable: bool
    listed: bool = False
    grain: int = 0


@dataclass(frozen=True)
class GridAxis:
    """One axis of the grid: `ceil(size of dim / tile)` programs, plus the size of `extra` if there is one.

    A `dim` that is a number has that size.
    """

    dim: str
    tile: int
    extra: str | None = None
    cluster: int = 1  # set with the rings: the count is rounded up to a multiple of this

    def count(self, sizes: Mapping[str, int]) -> int:
        size = int(self.dim) if self.dim.isdigit() else sizes[self.dim]
        count = -(-size // self.tile) + (sizes[self.extra] if self.extra else 0)
        return -(-count // self.cluster) * self.cluster


@dataclass(eq=False)
class Buffer:
    """A range of a block's shared memory.

    Attributes:
        offset: From a 1024-aligned base. The allocator sets it.
        lifetime: The whole "kernel", or else from its first use to its last, so that others may overlap it. Barriers
            are added between the accesses to "scratch". A "loop" orders its own. The "rest" is scratch that lasts to
            the kernel's end.
        space: "cluster" if the block's peers write or read it too.
        elastic: Whether it was sized to the room that the others left.
        doubled: Whether it has two halves, which are written in turn.
        reuses: Buffers that it may overlap whatever their lifetimes, since they are finished with before its first use.
    """

    name: str
    size: int
    align: int = 16
    offset: int = -1
    lifetime: Literal["kernel", "scratch", "loop", "rest"] = "kernel"
    space: Literal["shared", "cluster"] = "shared"
    elastic: bool = False
    doubled: bool = False
    reuses: frozenset[Buffer] = frozenset()

    def overlaps(self, other: Buffer) -> bool:
        return self.offset < other.offset + other.size and other.offset < self.offset + self.size


RAGGED = 1 << 30
"""The size of the clipped dimension of a ragged tensor map."""


@dataclass(frozen=True)
class TensorMap:
    """A TMA descriptor, encoded on the host. `axes` and `box` run innermost first.

    TMA clips only at encoded sizes. With `ragged` (a position in `axes`), that dimension has size RAGGED
    and two more are appended whose offsets cancel modulo 2^64. Rows `start..start+count` are then addressed as
    `RAGGED - count` in that dimension and `(start + count, RAGGED)` in the last two, and clip after `count`.

    With `skips`, the box takes every so-manyth element along each axis. With `tf32`, a load rounds to that.
    With `remainder`, it has only the rows of the last of the boxes that cover the tensor's.
    """

    tensor: str
    axes: tuple[int, ...]
    box: tuple[int, ...]
    swizzle: int  # 0, 32, 64 or 128 bytes
    ragged: int | None = None
    skips: tuple[int, ...] = ()
    tf32: bool = False
    remainder: bool = False

    def element_strides(self, rank: int) -> list[int]:
        return [*self.skips, *[1] * (rank - len(self.skips))]

    def is_idle(self, box: Sequence[int]) -> bool:
        """Whether, with this box from `geometry`, it is for a remainder that there is not. No copy then reads it."""
        return self.remainder and box[1] == self.box[1]

    def geometry(
        self, shape: Sequence[int], strides: Sequence[int], itemsize: int
    ) -> tuple[list[int], list[int], list[int]]:
        """The sizes, byte strides and box to encode for a tensor with these element strides."""
        sizes = [shape[axis] for axis in self.axes]
        steps = [itemsize] + [strides[axis] * itemsize if shape[axis] > 1 else ALIGNMENT for axis in self.axes[1:]]
        box = [side * skip for side, skip in zip(self.box, self.element_strides(len(self.box)), strict=True)]
        if self.remainder:
            box[1] = (sizes[1] - 1) % box[1] + 1
        if self.ragged is None:
            return sizes, steps, box
        sizes[self.ragged] = RAGGED
        step = steps[self.ragged]
        return [*sizes, 2**31 - 2**16, 2**31 - 2**16], [*steps, step, (2**34 - step) % 2**34], [*box, 1, 1]


@dataclass(frozen=True)
class Launch:
    """How a lowered program starts: a one-dimensional grid of one-dimensional blocks."""

    threads: int
    shared_bytes: int = 0
    cluster: int = 1
    persistent: bool = False  # launch no more blocks (whole clusters) than are resident at once
    min_blocks: int = 0  # blocks that registers must leave room for on a multiprocessor; 0 leaves it open
    tensor_maps: tuple[TensorMap, ...] = ()
    dependent: bool = False  # may start early, as it runs `pdl_wait` before touching global memory
    spread: bool = False  # if its grid is less than a wave, each multiprocessor is left room for only its share


@dataclass(eq=False)
class Program:
    """A kernel, specialised. It is lowered when it is at the thread level and has a `launch`.

    "planned" is the scheduled level before layout conversions, where operands need not have the layouts that ops take.
    """

    name: str
    level: Literal["tile", "planned", "scheduled", "thread"]
    tensors: dict[str, TensorParam]
    scalars: dict[str, DType]
    dims: dict[str, int]  # every dimension's name, and a number that its size is a multiple of
    grid: list[GridAxis] = field(default_factory=list)  # slowest first
    body: Block = field(default_factory=Block)
    index_dtype: DType = int32  # of sizes and span starts; int64 once a size passes NARROW_LIMIT
    threads: int | None = None  # of a kernel written at the thread level
    launch: Launch | None = None
    location: Location | None = None
    notes: list[tuple[str, Location | None]] = field(default_factory=list)  # slow paths that lowering took
    tiles: dict[str, int] = field(default_factory=dict)  # each entry of `Schedule.tile` that the trace asked for

    @property
    def has_lists(self) -> bool:
        return MEMBER in self.scalars

    def blocks(self, sizes: Mapping[str, int]) -> int:
        """How many programs the grid has."""
        return math.prod(axis.count(sizes) for axis in self.grid)

    def tensor_of(self, op: Op) -> str:
        """The tensor that an access to global memory names, itself or through its tensor map."""
        if "map" not in op.attrs:
            return str(op.attrs["tensor"])
        return str((self.launch.tensor_maps[op.attrs["map"]] if self.launch else op.attrs["map"]).tensor)


@dataclass
class Arguments:
    """One call on the CPU. Each array has its parameter's full shape, and the caller's own strides."""

    tensors: dict[str, NDArray[Any]]
    sizes: dict[str, int]
    scalars: dict[str, Any]
