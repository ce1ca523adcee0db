"""A target is data: passes ask what a chip has, never who made it."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Flag, auto

from pantile.ir.dtypes import DType
from pantile.targets.banks import Banks
from pantile.targets.instructions import AsyncMatrixInstruction, BulkCopy, MatrixInstruction, ThreadCopy


class Feature(Flag):
    NONE = 0
    LOAD_MATRIX = auto()
    STORE_MATRIX = auto()
    SETMAXNREG = auto()  # warpgroups can give each other registers
    CLUSTERS = auto()
    PDL = auto()  # programmatic dependent launch
    L2_PREFETCH = auto()
    PAIRED_ARITHMETIC = auto()  # on the two 16-bit floats of a register
    FLOAT32_EMULATION = auto()  # six bfloat16 MMAs take less time than the FMAs of a float32 one
    VECTOR_CORE = auto()  # no threads or atomics: one core works on whole tiles, and runs the programs in order


@dataclass(frozen=True, repr=False)
class Target:
    """A kind of chip. Sizes are bytes; peaks are from the data sheet of the chip's main product."""

    name: str
    dialect: str  # which emitter and toolchain serve it
    architecture: str  # what the toolchain is asked for
    warp_size: int
    shared_bytes: int  # the most that one block can have
    registers: int  # 32-bit registers of a multiprocessor
    multiprocessors: int
    features: Feature
    mma: tuple[MatrixInstruction, ...]  # the best first
    peak_flops: float  # dense, 16-bit
    peak_bandwidth: float
    banks: Banks = field(default_factory=Banks)
    tick_nanoseconds: int = 1  # of the real-time counter
    l2_bytes: int = 40 << 20  # or of the last cache before memory
    async_mma: tuple[AsyncMatrixInstruction, ...] = ()  # such as wgmma, and preferred to `mma`
    cp_async: ThreadCopy | None = None
    tma: BulkCopy | None = None
    vector_adds: tuple[tuple[DType, int], ...] = ()  # the most neighbours that one atomic can add to, if several

    def __repr__(self) -> str:
        return self.name

    def has(self, feature: Feature) -> bool:
        return feature in self.features

    def atomic_add_width(self, dtype: DType) -> int:
        return dict(self.vector_adds).get(dtype, 1)

    @property
    def instructions(self) -> list[str]:
        """The names of its matrix instructions and copies."""
        return [each.name for each in (*self.async_mma, *self.mma, self.cp_async, self.tma) if each]

    @property
    def largest_cluster(self) -> int:
        """Past 8 a cluster is not portable. Of a chip's eight GPCs, one has 16 multiprocessors if there are 128."""
        return 1 if not self.has(Feature.CLUSTERS) else 16 if self.multiprocessors >= 128 else 8

    @property
    def has_async_mma(self) -> bool:
        return bool(self.async_mma)

    @property
    def has_cp_async(self) -> bool:
        return self.cp_async is not None

    @property
    def has_tma(self) -> bool:
        return self.tma is not None
