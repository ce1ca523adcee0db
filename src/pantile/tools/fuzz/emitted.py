"""Runs a kernel's emitted C++ on the CPU, since the simulator stops short of it.

Most of the emitter serves every vendor, and gfx1100's dialect has the fewest builtins to stand in for. g++ compiles
that text with its checks for undefined behaviour, which catch a value that leaves the range the emitter counted on.
"""

from __future__ import annotations

import re
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from pantile.backends.codegen import ToolchainError
from pantile.backends.codegen.artifacts import Parameter, Source, Table
from pantile.compiler.instrument import checking
from pantile.ir.program import ALIGNMENT, Program
from pantile.tools.fuzz.cases import Case, Placed

TARGET = "gfx1100"

_CHECKS = "signed-integer-overflow,shift,integer-divide-by-zero,float-cast-overflow,alignment,bounds"
_FLAGS = ("-std=c++20", "-w", "-Wno-psabi", "-ffp-contract=off", f"-fsanitize={_CHECKS}", "-fno-sanitize-recover")
_CLANG_ONLY = {
    r"typedef (\w+) (\w+) VECTOR\((\d+)\)": r"typedef \1 \2 __attribute__((vector_size(\3 * sizeof(\1))))",
    r'asm volatile\("" :: "v"\(c\)\);|, always_inline|#pragma unroll.*': "",
}
_RESIDENT = 2  # blocks of a persistent launch
_SECONDS = 60


class EmittedError(RuntimeError):
    """The C++ did something undefined, or failed a check."""


def compiler() -> str:
    found = shutil.which("g++")
    if found is None:
        raise ToolchainError("running the emitted C++ needs g++ 12 or later on the PATH")
    return found


def for_host(source: Source) -> str:
    """The C++ without what only clang takes."""
    text = source.text
    for pattern, replacement in _CLANG_ONLY.items():
        text = re.sub(pattern, replacement, text)
    return text


def run(case: Case, program: Program, source: Source, placed: Mapping[str, Placed]) -> None:
    """Launches a program that was lowered for TARGET on these tensors."""
    assert program.launch is not None
    image, starts = bytearray(), {}
    for name, each in placed.items():
        starts[name] = len(image)
        image += each.buffer.tobytes() + bytes(-each.buffer.nbytes % ALIGNMENT)
    flag = len(image)
    image += bytes(ALIGNMENT)

    def argument(parameter: Parameter) -> str:
        name = parameter.name
        if source.table is not None and parameter.kind in ("addresses", "members"):
            return table(source.table, parameter.kind)
        if name == checking.FLAG:
            return f"host::At{{{flag}}}"
        if parameter.kind == "pointer":
            return f"host::At{{{starts[name] + placed[name].offset * parameter.dtype.bytes}}}"
        if parameter.kind == "stride":
            return str(placed[name].strides[parameter.number])
        return str(int((case.sizes if parameter.kind == "size" else case.scalars)[name]))

    def table(table: Table, part: str) -> str:
        """Of one member."""
        if part == "addresses":
            pointers = (argument(Parameter("pointer", name, program.tensors[name].dtype)) for name in table.tensors)
            return f"Addresses{{{', '.join(f'(u64)(char*){pointer}' for pointer in pointers)}}}"
        starts = ", ".join(map(str, [0, *[blocks] * (table.bounds - 1)]))
        return f"Members{{{''.join(f'{{{argument(column)}}}, ' for column in table.columns)}{{{starts}}}}}"

    text, blocks = for_host(source), program.blocks(case.sizes)
    call = f"{source.entry}({', '.join(map(argument, source.parameters))})"
    launched = min(blocks, _RESIDENT) if program.launch.persistent and not case.listed else blocks
    grid = f"{launched}, {program.launch.threads}"
    text += f"int main(int, char** paths) {{ host::map(paths[1]); host::launch([] {{ {call}; }}, {grid}); }}\n"
    with tempfile.TemporaryDirectory() as folder:
        code, binary, memory = (Path(folder, name) for name in ("kernel.cc", "kernel", "memory"))
        code.write_text(text)
        memory.write_bytes(image)
        header = Path(__file__).with_name("waves.h")
        _check([compiler(), *_FLAGS, "-include", header, code, "-o", binary], ToolchainError, None)
        _check([binary, memory], EmittedError, _SECONDS)
        after = np.frombuffer(memory.read_bytes(), np.uint8)
    if after[flag:].any():
        raise EmittedError("a check failed")
    for name, each in placed.items():
        each.buffer.view(np.uint8)[...] = after[starts[name] :][: each.buffer.nbytes]


def _check(command: list[str | Path], error: type[Exception], seconds: float | None) -> None:
    done = subprocess.run(command, capture_output=True, text=True, timeout=seconds, check=False)
    if done.returncode:
        raise error(done.stderr[:2000] or f"it ended with status {done.returncode}")
