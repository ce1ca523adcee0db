"""Which tensors' atomics are worth gathering in shared memory."""

from __future__ import annotations

import math
from collections.abc import Mapping

from pantile.compiler.tile.atomics import cell_dtype, privatizable
from pantile.ir.core import Op
from pantile.ir.program import Program
from pantile.targets import Target

_FEWEST_UPDATES = 1 << 16  # in a launch, below which global atomics cost less than starting and flushing windows
_UPDATES_PER_FLUSHED = 4  # that an element must get in each block
_COPIES_CELLS = 8192  # the most that a window spends on copies of a small tensor
_GRANULE = 1024  # of a window's cells, so that similar sizes share a compile


def worthwhile_windows(program: Program, sizes: Mapping[str, int], target: Target) -> dict[str, int]:
    """A `Schedule.privatize` for a traced program, if its blocks are persistent. Empty where it would not pay."""
    found, room = {}, target.shared_bytes * 7 // 8
    candidates = privatizable(program)
    around = dict(program.body.nested()) if candidates else {}

    def size(dim: str) -> int:
        return int(dim) if dim.isdigit() else sizes.get(dim, 1)

    def updates(op: Op) -> int:
        stepped = [outer.attrs["dim"] for outer in around[op] if outer.attrs.get("dim")]
        steps = math.prod(-(-size(dim) // program.tiles.get(dim, 1)) for dim in stepped)
        return op.result.type.count * steps * math.prod(-(-size(axis.dim) // axis.tile) for axis in program.grid)

    for name, ops in candidates.items():
        tensor = program.tensors[name]
        count = math.prod(map(size, tensor.dims))
        copies = target.warp_size if any(entry.kind == "gather" for op in ops for entry in op.attrs["index"]) else 1
        wanted = max(count, min(count * copies, _COPIES_CELLS), 1)
        cells = -(-wanted // _GRANULE) * _GRANULE
        least = max(_FEWEST_UPDATES, _UPDATES_PER_FLUSHED * count * target.multiprocessors)
        if sum(map(updates, ops)) >= least and (needed := cells * cell_dtype(tensor.dtype).bytes) <= room:
            found[name], room = cells, room - needed
    return found
