"""HIP C++ that uses only clang's builtins."""

from __future__ import annotations

from pantile.backends.codegen import portable
from pantile.backends.codegen.artifacts import Source
from pantile.backends.codegen.emitter import Dialect, Emitter
from pantile.backends.hip import accesses, library, waves
from pantile.ir.program import Program
from pantile.targets import Target

_SIMDS = 4

HANDLERS = portable.HANDLERS | waves.HANDLERS


def _qualifiers(e: Emitter) -> str:
    threads, blocks = e.launch.threads, e.launch.min_blocks
    resident = f", amdgpu_waves_per_eu({-(-blocks * threads // (_SIMDS * e.target.warp_size))})" if blocks else ""
    return f'extern "C" __attribute__((global, amdgpu_flat_work_group_size({threads}, {threads}){resident})) void'


def emit(program: Program, target: Target) -> Source:
    helpers = portable.LIBRARY | library.library(target) | waves.library(target)
    memory = accesses.load, accesses.store, accesses.atomic
    hip = Dialect(library.PREAMBLE, helpers, HANDLERS, _qualifiers, *memory, "__builtin_amdgcn_workgroup_id_x()")
    return Emitter(program, target, hip._replace(vector_add=accesses.vector_add)).source()._replace(shared_bytes=0)
