"""How many blocks a multiprocessor holds at once, and which of its resources says so."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pantile.targets.target import Target

_QUARTERS = 4  # a multiprocessor's registers are in four files, and a warp's all come from one
_NVIDIA = {  # the most warps, and the most blocks
    "sm_80": (64, 32),
    "sm_86": (48, 16),
    "sm_89": (48, 24),
    "sm_90a": (64, 32),
    "sm_100": (64, 32),
    "sm_103": (64, 32),
    "sm_120": (48, 24),
}
_RESERVED_BYTES, _SHARED_GRANULE = 1024, 128  # of each block's shared memory, on NVIDIA's chips


@dataclass(frozen=True)
class Occupancy:
    """`allowed` has the blocks that each resource would leave room for on its own."""

    allowed: dict[str, int]
    block_warps: int
    most_warps: int

    @property
    def blocks(self) -> int:
        return min(self.allowed.values())

    @property
    def warps(self) -> int:
        return self.blocks * self.block_warps

    @property
    def limits(self) -> list[str]:
        return [name for name, blocks in self.allowed.items() if blocks == self.blocks]


@dataclass(frozen=True)
class Footprint:
    """What one block needs, by the compiler's own allocator. It is given for schedules that do not fit too.

    Attributes:
        threads: Of every role.
        shared_bytes: The least shared memory with which it compiles.
        stage_bytes: What one more stage would add to that.
        staging_bytes: What it takes on top, as far as there is room, to store its results through TMA.
        registers: The most that a consumer thread's tiles take at once. Addresses and temporaries come on top.
        blocks: How many a multiprocessor holds by those figures, or 0 if shared memory is too small for one.
    """

    threads: int
    shared_bytes: int
    stage_bytes: int
    staging_bytes: int
    registers: int
    blocks: int


class Capacity(NamedTuple):
    """Of a multiprocessor. Its methods take numbers, or arrays of them."""

    target: Target
    warps: int
    block_slots: int | None
    thread_registers: int
    register_granule: int
    shared_bytes: int
    reserved_bytes: int = 0  # of each block's shared memory
    shared_granule: int = 1

    def allowed(self, block_threads: Any, thread_registers: Any, shared_bytes: Any) -> dict[str, Any]:
        """The blocks that each resource would leave room for on its own."""
        lanes, granule = self.target.warp_size, self.register_granule
        warps = -(-block_threads // lanes)
        allotted = np.maximum(-(-thread_registers // granule), 1) * granule * lanes
        shared = -(-(shared_bytes + self.reserved_bytes) // self.shared_granule) * self.shared_granule
        return {
            **({"block slots": self.block_slots} if self.block_slots else {}),
            "warp slots": self.warps // warps,
            "registers": _QUARTERS * (self.target.registers // (_QUARTERS * allotted)) // warps,
            **({"shared memory": self.shared_bytes // np.maximum(shared, 1)} if np.any(shared) else {}),
        }


def capacity(target: Target) -> Capacity:
    if target.dialect == "cuda":
        room = target.shared_bytes + _RESERVED_BYTES
        return Capacity(target, *_NVIDIA[target.name], 255, 8, room, _RESERVED_BYTES, _SHARED_GRANULE)
    if target.warp_size == 64:  # half of the 512 registers serve only matrix instructions and spills
        return Capacity(target, 32, None, 256, 8, target.shared_bytes)
    return Capacity(target, 64, None, 256, target.registers // 8192, 128 << 10)  # 16, or 24 in the larger file


def occupancy(target: Target, block_threads: int, thread_registers: int, shared_bytes: int) -> Occupancy:
    room = capacity(target)
    allowed = {name: int(each) for name, each in room.allowed(block_threads, thread_registers, shared_bytes).items()}
    return Occupancy(allowed, -(-block_threads // target.warp_size), room.warps)
