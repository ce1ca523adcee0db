"""A target is data: passes ask what a chip has, never who made it."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Flag, auto

from pantile.targets.banks import Banks
from pantile.targets.matrix import MatrixInstruction


class Feature(Flag):
    NONE = 0
    LOAD_MATRIX = auto()
    STORE_MATRIX = auto()
    COPY_ASYNC = auto()
    TENSOR_COPY = auto()  # with transaction barriers
    WARPGROUP_PRODUCT = auto()
    REGISTER_TRANSFER = auto()  # warpgroups can give each other registers
    CLUSTERS = auto()
    DEPENDENT_LAUNCH = auto()
    PAIRED_ARITHMETIC = auto()  # on the two 16-bit floats of a register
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
    matrix: tuple[MatrixInstruction, ...]  # the best first
    peak_flops: float  # dense, 16-bit
    peak_bandwidth: float
    banks: Banks = field(default_factory=Banks)
    tick_nanoseconds: int = 1  # of the real-time counter

    def __repr__(self) -> str:
        return self.name

    def has(self, feature: Feature) -> bool:
        return feature in self.features
