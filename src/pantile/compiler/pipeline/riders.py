"""Small loads that ride in the slots of a step's TMA copies, such as the scales of a block-scaled GEMM.

TMA cannot copy a column of a matrix, nor less than 16 bytes, and a thread that loads them itself waits for memory in
every step. In lockstep a warp beside the producer copies them by cp.async instead, and signals the mbarrier of the
TMA copies. They then arrive as early as those do. Nor does reading them cost the fence that what TMA wrote needs.
"""

from __future__ import annotations

import math

from pantile.compiler.analysis.dependence import Dependence
from pantile.compiler.layout.blocked import blocked, contiguous_axis, is_aligned
from pantile.compiler.options import Options
from pantile.compiler.pipeline import gathers
from pantile.ir.core import Op
from pantile.ir.program import Program
from pantile.ir.scheduled import Vectors

_MOST = 256  # elements


def by_one_warp(op: Op, program: Program, options: Options, dependence: Dependence) -> Vectors | None:
    """How a warp would copy a load, if it is a short vector of elements that cp.async can take singly."""
    tensor, copy, shape = program.tensors[op.attrs["tensor"]], options.target.cp_async, op.result.shape
    if not copy or tensor.dtype.bytes not in copy.sizes or len(shape) != 1 or shape[0] > _MOST:
        return None
    lanes, in_vectors = options.target.warp_size, contiguous_axis(op, tensor) is not None and is_aligned(tensor)
    width = gathers.copy_width(op, program, 0, copy) if in_vectors else 1
    layout = blocked(shape, lanes, lanes, vector=width)
    can_know = gathers.can_address(op, layout, program, dependence)
    return Vectors(layout, math.gcd(layout.run(0), width), producers=lanes) if can_know else None
