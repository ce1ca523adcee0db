"""CUDA C++ with inline PTX."""

from __future__ import annotations

from pantile.backends.codegen import portable
from pantile.backends.codegen.artifacts import Source
from pantile.backends.codegen.emitter import Dialect, Emitter
from pantile.backends.cuda import accesses, clusters, copies, library, matrices, pairs, threads
from pantile.ir.program import Program
from pantile.targets import Target
from pantile.targets.nvidia import capability

_FIRST_WITH_FLOAT8, _FIRST_TO_ROUND_TF32 = 89, 90
_PREAMBLE = "#define DEVICE static __device__ __forceinline__"
_FENCE = 'asm volatile("{.reg .pred p; setp.eq.u32 p, %0, 0; @p trap;}" : : "r"(gridDim.x) : "memory");'  # never taken
_IN_PLACE = "const __grid_constant__"  # a parameter that is never copied to local memory

HANDLERS = portable.HANDLERS | threads.HANDLERS | copies.HANDLERS | matrices.HANDLERS | pairs.HANDLERS
HANDLERS |= clusters.HANDLERS


def _qualifiers(e: Emitter) -> str:
    launch = e.launch
    # ptxas ignores `setmaxnreg` unless it is told how many registers there are at entry.
    blocks = launch.min_blocks or int(any(op.name == "setmaxnreg" for op in e.program.body.walk()))
    bounds = f"{launch.threads}, {blocks}" if blocks else f"{launch.threads}"
    cluster = f" __cluster_dims__({launch.cluster}, 1, 1)" if launch.cluster > 1 else ""
    return f'extern "C" __global__ void __launch_bounds__({bounds}){cluster}'


def emit(program: Program, target: Target) -> Source:
    chip = capability(target.name)
    helpers = portable.LIBRARY | library.LIBRARY | (library.FLOAT8 if chip >= _FIRST_WITH_FLOAT8 else {})
    helpers |= library.TF32 if chip >= _FIRST_TO_ROUND_TF32 else {}
    memory = accesses.load, accesses.store, accesses.atomic
    cuda = Dialect(
        _PREAMBLE, helpers, HANDLERS, _qualifiers, *memory, "blockIdx.x", f"{_IN_PLACE} TensorMap", _IN_PLACE
    )
    return Emitter(program, target, cuda._replace(vector_add=accesses.vector_add, scheduling_fence=_FENCE)).source()
