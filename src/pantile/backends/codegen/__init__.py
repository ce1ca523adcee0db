"""From a lowered program to C++, and from there to machine code. None of it needs a GPU."""

from __future__ import annotations

import importlib
import os
from types import ModuleType

from pantile.backends.codegen import lines
from pantile.backends.codegen.artifacts import Binary, Instruction, Source, ToolchainError
from pantile.ir.errors import Location
from pantile.ir.program import Program
from pantile.targets import Target

__all__ = ["ToolchainError", "build", "disassemble", "emit", "instructions", "toolchain"]


def _part(target: Target, name: str) -> ModuleType:
    """Imported on demand, since a call that finds its kernel in the disk cache never needs the emitter."""
    if target.dialect == "pallas":
        raise ToolchainError(f"kernels for {target} are compiled by XLA, when JAX calls them")
    return importlib.import_module(f"pantile.backends.{target.dialect}.{name}")


def emit(program: Program, target: Target, *, line_info: bool | None = None) -> Source:
    """The C++ of a lowered program. By default, PANTILE_LINE_INFO says whether it has line information."""
    from pantile.compiler.instrument import checking, printing

    source: Source = _part(target, "dialect").emit(checking.through_memory(printing.through_memory(program)), target)
    if lines.wanted() if line_info is None else line_info:
        return lines.annotate(source, program.location or Location("<unknown>", 1))
    return source._replace(outline=None)


def build(source: Source, target: Target) -> Binary:
    """Compiles with the vendor's library. Several threads may do so at once."""
    binary: Binary = _part(target, "toolchain").build(source, target)
    return binary


def disassemble(source: Source, binary: Binary, target: Target) -> str:
    """The machine code as text, or the vendor's portable assembly when no disassembler is installed."""
    text: str = _part(target, "toolchain").disassemble(source, binary, target)
    return text


def instructions(source: Source, binary: Binary, target: Target) -> list[Instruction]:
    """The machine code of a source with line information. Raises ToolchainError when nothing here can read it."""
    found: list[Instruction] = _part(target, "toolchain").instructions(source, binary, target)
    return found


def toolchain(target: Target) -> str:
    """Names the compiler that `build` would use. Raises ToolchainError when there is none."""
    path = _part(target, "toolchain").compiler_path(target)
    # Its name and length tell releases apart, and loading it to ask would take longer than a warm start.
    return f"{os.path.basename(path)} ({os.path.getsize(path)} bytes)"
