"""CUDA C++ with inline PTX."""

from __future__ import annotations

from pantile.backends.codegen import portable
from pantile.backends.codegen.artifacts import Source
from pantile.backends.codegen.emitter import Dialect, Emitter
from pantile.backends.cuda import accesses, copies, library, matrices, pairs, threads
from pantile.ir.program import Program
from pantile.targets import Target
from pantile.targets.nvidia import capability

_FIRST_WITH_FLOAT8 = 89


class Cuda(Dialect):
    load = staticmethod(accesses.load)
    store = staticmethod(accesses.store)
    atomic = staticmethod(accesses.atomic)

    def __init__(self, target: Target) -> None:
        native = capability(target.name) >= _FIRST_WITH_FLOAT8
        self.preamble = "#define DEVICE static __device__ __forceinline__"
        self.library = portable.LIBRARY | library.LIBRARY | (library.FLOAT8 if native else {})
        self.handlers = portable.HANDLERS | threads.HANDLERS | copies.HANDLERS | matrices.HANDLERS | pairs.HANDLERS

    def qualifiers(self, e: Emitter) -> str:
        launch = e.launch
        # ptxas ignores `setmaxnreg` unless it is told how many registers there are at entry.
        blocks = launch.min_blocks or int(any(op.name == "setmaxnreg" for op in e.program.body.walk()))
        bounds = f"{launch.threads}, {blocks}" if blocks else f"{launch.threads}"
        cluster = f" __cluster_dims__({launch.cluster}, 1, 1)" if launch.cluster > 1 else ""
        return f'extern "C" __global__ void __launch_bounds__({bounds}){cluster}'

    def map_parameter(self, e: Emitter, name: str) -> str:
        return f"const __grid_constant__ TensorMap {name}"


def emit(program: Program, target: Target) -> Source:
    return Emitter(program, target, Cuda(target)).source()
