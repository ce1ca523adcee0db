"""Builds HIP C++ into a code object, and reads the result."""

from __future__ import annotations

import functools
import os
import re
from typing import NamedTuple

from pantile.backends.codegen.artifacts import Binary, Instruction, Resources, Source, ToolchainError
from pantile.backends.hip import clang, hiprtc
from pantile.targets import Target
from pantile.targets.occupancy import occupancy

# An earlier hiprtc ends the process when it is given a chip that it does not know.
_FIRST_RELEASE = {"gfx950": (7, 0), "gfx1153": (7, 0)}
_OLDEST_RELEASE = (6, 3)
_ADVICE = "Install ROCm, or `pip install 'pantile[amd]'`, or set PANTILE_HIP_COMPILER to the path of libhiprtc or clang"


class Compiler(NamedTuple):
    path: str
    is_library: bool


@functools.cache
def compiler(architecture: str, chosen: str | None) -> Compiler:
    """The one that is `chosen`, or else hiprtc if it knows the chip, or else clang."""
    if chosen and not os.path.isfile(chosen):
        raise ToolchainError(f"PANTILE_HIP_COMPILER must be the path of libhiprtc or clang, but {chosen!r} is no file")
    if chosen and not os.path.basename(chosen).startswith("libhiprtc"):
        return Compiler(os.path.abspath(chosen), False)
    library = os.path.realpath(chosen) if chosen else hiprtc.find("libhiprtc")
    needed = _FIRST_RELEASE.get(architecture, _OLDEST_RELEASE)
    if library and hiprtc.release(library) >= needed:
        return Compiler(library, True)
    if not chosen and (program := clang.find()):
        return Compiler(program, False)
    release = ".".join(map(str, needed))
    raise ToolchainError(f"compiling for {architecture} needs hiprtc {release} or clang 20, or later ones. {_ADVICE}")


def _compiler(target: Target) -> Compiler:
    return compiler(target.architecture, os.environ.get("PANTILE_HIP_COMPILER"))


def compiler_path(target: Target) -> str:
    return _compiler(target).path


def _options(source: Source, target: Target) -> list[str]:
    """Every ROCm since 6.0 loads version 5. Float atomics are only unsafe on host memory, where no tensor is."""
    chip = f"--offload-arch={target.architecture}"
    options = [chip, "-O3", "-std=c++17", "-w", "-munsafe-fp-atomics", "-mcode-object-version=5"]
    options.append("-ffp-contract=on")  # only within an expression: the compiler has chosen the other FMAs
    return options + ["-gline-tables-only"] * source.line_info


def build(source: Source, target: Target) -> Binary:
    (path, is_library), name = _compiler(target), f"{source.entry}.hip"
    if is_library:
        image, log = hiprtc.run(path, source.text, name, _options(source, target))
    else:
        code, log = clang.assembly(path, source.text, name, _options(source, target))
        image = clang.link(path, code, name, target.architecture)
    return Binary(image, read_resources(image, target), log)


def read_resources(image: bytes, target: Target) -> Resources:
    """Reads the kernel's metadata, a MessagePack map in which each of these keys is followed by an unsigned number."""

    def number(key: str) -> int:
        at = image.find(bytes([0xA0 + len(key)]) + key.encode())
        if at < 0:
            raise ToolchainError(f"the code object for {target} has no {key}")
        first = image[(at := at + 1 + len(key))]
        return first if first < 0x80 else int.from_bytes(image[at + 1 : at + 1 + (1 << first - 0xCC)], "big")

    registers, shared_bytes = number(".vgpr_count"), number(".group_segment_fixed_size")
    threads, stack_bytes = number(".max_flat_workgroup_size"), number(".private_segment_fixed_size")
    waves = occupancy(target, threads, registers, shared_bytes).warps
    # What is spilled into the accumulation registers never reaches memory.
    spill_bytes = 4 * number(".vgpr_spill_count") if stack_bytes else 0
    return Resources(registers, spill_bytes, stack_bytes, shared_bytes, resident_warps=waves)


def instructions(source: Source, binary: Binary, target: Target) -> list[Instruction]:
    """From clang's assembly. Where hiprtc made the binary, that is another compiler's code for the same source."""
    path, is_library = _compiler(target)
    if (program := clang.find() if is_library else path) is None:
        raise ToolchainError(f"reading code for {target} by line needs clang: `pip install 'pantile[amd]'`")
    files: dict[str, str] = {}
    found, file, line, folder = [], None, 0, ""
    for text in clang.assembly(program, source.text, f"{source.entry}.hip", _options(source, target))[0].splitlines():
        if named := re.match(r'\t\.file\t(\d+) "(.*?)"(?: "(.*?)")?(?: md5 .*)?$', text):
            folder = folder or named[2]  # the first is the compiler's own, to which others are relative
            files[named[1]] = os.path.join(folder, named[2], named[3]) if named[3] else os.path.join(folder, named[2])
        elif place := re.match(r"\t\.loc\t(\d+) (\d+)", text):
            line = int(place[2])
            file = files.get(place[1]) if line else None
        elif re.match(r"\t[a-z]", text):
            found.append(Instruction(" ".join(text.partition(";")[0].split()), file, line))
    return found


def disassemble(source: Source, binary: Binary, target: Target) -> str:
    (path, is_library), name = _compiler(target), f"{source.entry}.hip"
    if not is_library:
        return clang.assembly(path, source.text, name, _options(source, target))[0]
    if text := clang.disassemble(binary.image, name):
        return text
    if program := clang.find():
        warning = f"; There is no llvm-objdump to read hiprtc's code. This is the same source as {program} compiles it."
        return f"{warning}\n{clang.assembly(program, source.text, name, _options(source, target))[0]}"
    raise ToolchainError(f"reading code for {target} needs llvm-objdump or clang: `pip install 'pantile[amd]'`")
