"""Builds CUDA C++ into a cubin, and reads the result."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Sequence

from pantile.backends.codegen.artifacts import Binary, Instruction, Resources, Source, ToolchainError
from pantile.backends.cuda import nvrtc, releases
from pantile.targets import Target
from pantile.targets.nvidia import capability

_UNUSED_VARIABLES = "177,550"
_DISASSEMBLERS = {"nvdisasm": "--print-code", "cuobjdump": "--dump-sass"}


def compiler_path(target: Target) -> str:
    """The path of the NVRTC that compiles for it."""
    return releases.choose(capability(target.architecture))


def _compile(source: Source, target: Target, output: str) -> tuple[bytes, str]:
    path = compiler_path(target)
    options = [
        f"-arch={_architecture(target)}",
        "-std=c++17",
        "--fmad=false",  # the compiler has chosen the FMAs
        f"-diag-suppress={_UNUSED_VARIABLES}",
        "--ptxas-options=-v",
    ]
    if source.line_info:
        options.append("-lineinfo")
    if nvrtc.version(path) >= (12, 4):
        options.append("--minimal")  # the same machine code, with no declarations of textures and the like to read
    if nvrtc.version(path) >= (12, 9):
        options.append("--no-cache")  # NVRTC's own cache starts the driver, and a hit skips ptxas's report
    return nvrtc.run(path, source.text, f"{source.entry}.cu", options, output)


def _architecture(target: Target) -> str:
    """The target's own, or for a chip that is newer than NVRTC the last one that it knows."""
    path, wanted = compiler_path(target), capability(target.architecture)
    earlier = [each for each in nvrtc.capabilities(path) if each <= wanted]
    if wanted in earlier:
        return target.architecture
    if target.architecture.endswith("a") or not earlier:
        release = ".".join(map(str, nvrtc.version(path)))
        raise ToolchainError(f"NVRTC {release} ({path}) does not know {target.architecture}. {releases.advice(wanted)}")
    return f"sm_{max(earlier)}"


def build(source: Source, target: Target) -> Binary:
    """For a chip that is newer than NVRTC the image is PTX, for the driver to compile, and resources are estimates."""
    image, log = _compile(source, target, "CUBIN" if _architecture(target) == target.architecture else "PTX")
    return Binary(image, read_resources(log, source.shared_bytes), log)


def read_resources(log: str, dynamic_shared: int) -> Resources:
    """Reads the report of `ptxas -v`."""

    def numbers(pattern: str) -> list[int]:
        return [int(number) for number in re.findall(pattern, log)]

    return Resources(
        registers=max(numbers(r"Used (\d+) registers"), default=0),
        spill_bytes=sum(numbers(r"(\d+) bytes spill")),
        stack_bytes=sum(numbers(r"(\d+) bytes stack frame")),
        shared_bytes=dynamic_shared + sum(numbers(r"(\d+) bytes smem")),
        notices=tuple(dict.fromkeys(line.strip() for line in re.findall(r"\(C75\d\d\).*", log))),
    )


def _find(tool: str) -> str | None:
    import shutil

    packages = ("nvidia/cu13/bin", f"nvidia/cuda_{tool}/bin", "triton/backends/nvidia/bin")
    folders = [os.path.join(root, package) for package in packages for root in sys.path if os.path.isabs(root)]
    folders += [*os.get_exec_path(), *(os.path.join(root, "bin") for root in nvrtc.toolkits())]
    return shutil.which(tool, path=os.pathsep.join(folders))


def _read(program: str, options: Sequence[str], source: Source, binary: Binary) -> str:
    import subprocess
    import tempfile

    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(binary.image)
        cubin.flush()
        done = subprocess.run([program, *options, cubin.name], capture_output=True, text=True, check=False)
    if done.returncode:
        raise ToolchainError(f"{program} could not read {source.entry}: {done.stderr.strip()}")
    return done.stdout


def instructions(source: Source, binary: Binary, target: Target) -> list[Instruction]:
    if not binary.image.startswith(b"\x7fELF"):
        raise ToolchainError(f"NVRTC does not know {target.architecture}, so the driver makes the machine code")
    if (program := _find("nvdisasm")) is None:
        raise ToolchainError("reading machine code needs nvdisasm: `pip install 'pantile[cuda]'`")
    found, file, line = [], None, 0
    for text in _read(program, ["--print-code", "--print-line-info"], source, binary).splitlines():
        if place := re.match(r'\s*//## File "(.*?)", line (\d+)', text):
            file, line = place[1], int(place[2])
        elif code := re.match(r"\s*/\*[0-9a-f]+\*/\s+(.*?)\s*;", text):
            found.append(Instruction(" ".join(code[1].split()), file, line))
    while found and found[-1].text == "NOP":  # padding
        found.pop()
    return found


def disassemble(source: Source, binary: Binary, target: Target) -> str:
    if not binary.image.startswith(b"\x7fELF"):
        return binary.image.rstrip(b"\0").decode()
    failure = None
    for tool, option in _DISASSEMBLERS.items():
        if program := _find(tool):
            try:
                return _read(program, [option], source, binary)
            except ToolchainError as error:
                failure = failure or str(error)
    ptx = _compile(source, target, "PTX")[0].rstrip(b"\0").decode()
    return f"// {' '.join(failure.split())}\n{ptx}" if failure else ptx
