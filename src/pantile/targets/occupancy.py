"""How many blocks a multiprocessor holds at once, and which of its resources says so."""

from __future__ import annotations

from dataclasses import dataclass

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


def occupancy(target: Target, block_threads: int, thread_registers: int, shared_bytes: int) -> Occupancy:
    warps, room, allowed = -(-block_threads // target.warp_size), target.shared_bytes, {}
    if target.dialect == "cuda":
        granule, (most_warps, allowed["block slots"]) = 8, _NVIDIA[target.name]
        room += _RESERVED_BYTES
        shared_bytes = -(-(shared_bytes + _RESERVED_BYTES) // _SHARED_GRANULE) * _SHARED_GRANULE
    elif target.warp_size == 64:
        granule, most_warps = 8, 32
    else:
        granule, most_warps, room = target.registers // 8192, 64, 128 << 10  # 16, or 24 in the larger register file
    allotted = max(-(-thread_registers // granule), 1) * granule * target.warp_size
    allowed["warp slots"] = most_warps // warps
    allowed["registers"] = _QUARTERS * (target.registers // (_QUARTERS * allotted)) // warps
    if shared_bytes:
        allowed["shared memory"] = room // shared_bytes
    return Occupancy(allowed, warps, most_warps)
