"""clang and lld as programs: ROCm's, the system's, or those inside the `ziglang` package."""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence

from pantile.backends.codegen.interrupts import run_program
from pantile.backends.hip.hiprtc import installations

_RELEASES = range(26, 19, -1)  # 20 is the first that knows every target
_DEVICE_ONLY = ("-x", "hip", "--offload-device-only", "--no-gpu-bundle-output", "-nogpuinc", "-nogpulib")


def _candidates() -> Iterator[str | None]:
    yield from (os.path.join(root, "ziglang", "zig") for root in sys.path if os.path.isabs(root))
    yield from (shutil.which(f"clang-{release}") for release in _RELEASES)
    yield from (os.path.join(root, "llvm", "bin", "clang") for root in installations())


def find() -> str | None:
    """The first that has a linker. ROCm's own comes last, as it is no newer than the hiprtc that was passed over."""
    for path in filter(None, _candidates()):
        if os.path.isfile(path) and os.path.isfile(_tool(path, "ld.lld")[0]):
            return path
    return None


def _tool(path: str, name: str) -> list[str]:
    if os.path.basename(path) == "zig":
        return [path, name]
    return [path if name == "clang" else os.path.join(os.path.dirname(os.path.realpath(path)), name)]


def assembly(path: str, text: str, name: str, options: Sequence[str]) -> tuple[str, str]:
    """The assembly of `text`, and the log."""
    command = [*_tool(path, "clang"), *_DEVICE_ONLY, *options, "-cuid=0", "-S", "-", "-o", "-"]
    printed, log = run_program(command, name, text)
    return printed.decode(), log


def link(path: str, code: str, name: str, architecture: str) -> bytes:
    """The code object of that assembly."""
    with tempfile.TemporaryDirectory() as folder:
        assembled, linked = os.path.join(folder, "kernel.o"), os.path.join(folder, "kernel.co")
        chip = ["-target", "amdgcn-amd-amdhsa", f"-mcpu={architecture}"]
        run_program([*_tool(path, "clang"), *chip, "-x", "assembler", "-c", "-", "-o", assembled], name, code)
        run_program([*_tool(path, "ld.lld"), "-shared", "--no-undefined", assembled, "-o", linked], name)
        with open(linked, "rb") as file:
            return file.read()


def disassemble(image: bytes, name: str) -> str | None:
    """The text of a code object, if LLVM's disassembler is installed."""
    tools = [os.path.join(root, "llvm", "bin", "llvm-objdump") for root in installations()]
    tools += [f"llvm-objdump-{release}" for release in _RELEASES]
    found = next(filter(None, map(shutil.which, tools)), None)
    if found is None:
        return None
    with tempfile.NamedTemporaryFile(suffix=".co") as file:
        file.write(image)
        file.flush()
        return run_program([found, "--disassemble", "--symbolize-operands", file.name], name)[0].decode()
