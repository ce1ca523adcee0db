"""The back end of a GPU: C++ through the vendor's compiler, launched through the vendor's driver."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pantile.backends import codegen
from pantile.backends.codegen.artifacts import MachineCode, Source
from pantile.backends.protocol import Backend, Function, Specialised
from pantile.ir.program import Program
from pantile.targets import Target

if TYPE_CHECKING:
    from pantile.backends.device import Device


class GpuBackend(Backend[MachineCode]):
    """A vendor's package supplies the modules `dialect`, `toolchain` and `device`."""

    makes_machine_code = True
    simulated_by = "simulator"

    def source(self, kernel: Specialised) -> str:
        return codegen.emit(kernel.lowered_program, kernel._gpu).text

    def can_compile(self, target: Target) -> bool:
        try:
            codegen.toolchain(target)
        except codegen.ToolchainError:
            return False
        return True

    def compile(self, kernel: Specialised) -> MachineCode:
        return build(kernel.lowered_program, kernel._gpu)

    def load(self, code: MachineCode, device: Device | None) -> Function:
        assert device is not None
        return device.load(code)


def build(lowered: Program, target: Target, source: Source | None = None) -> MachineCode:
    """Compiles a lowered program. `source` is its C++, if that has been emitted."""
    from pantile.compiler.instrument import printing

    assert lowered.launch is not None
    source = source or codegen.emit(lowered, target)
    messages = tuple(message.as_data() for message in printing.messages(lowered))
    grid, notes = tuple(lowered.grid), tuple(lowered.notes)
    binary = codegen.build(source, target)
    return MachineCode(lowered.name, target.name, source, binary, lowered.launch, grid, notes, messages)
