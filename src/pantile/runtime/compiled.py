"""A kernel that is specialised for one kind of call, and each form that it takes on the way to machine code."""

from __future__ import annotations

import os
from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING

from pantile.ir.printer import show
from pantile.ir.program import Program
from pantile.ir.schedule import Schedule
from pantile.targets import Feature, Target
from pantile.targets.occupancy import Footprint

if TYPE_CHECKING:
    from pantile.backends.codegen import Resources
    from pantile.runtime.cache import Entry


class Compiled:
    """What `Kernel.compile` returns.

    Attributes:
        name: The kernel's name.
        program: The traced program.
        schedule: The schedule, with the compiler's own choices filled in.
        target: The kind of GPU, or None for a program that the interpreter runs.
    """

    def __init__(self, program: Program, schedule: Schedule, target: Target | None) -> None:
        self.name = program.name
        self.program = program
        self.schedule = schedule
        self.target = target
        self._entry: Entry | None = None

    def __repr__(self) -> str:
        return f"<{self.name} for {self.target or 'the interpreter'}, {self.schedule}>"

    @cached_property
    def ir(self) -> str:
        """The traced program, as text."""
        return show(self.program)

    @cached_property
    def lowered_program(self) -> Program:
        """The thread-level program that the emitter and the simulator take."""
        from pantile.compiler.driver import lower

        return lower(self.program, self.schedule, self._gpu)

    @property
    def lowered(self) -> str:
        """The thread-level program, as text."""
        return show(self.lowered_program)

    @property
    def source(self) -> str:
        """The C++ that the vendor's compiler is given."""
        from pantile.backends import codegen

        return (self._entry.source if self._entry else codegen.emit(self.lowered_program, self._gpu)).text

    @cached_property
    def assembly(self) -> str:
        """The machine code, as text."""
        from pantile.backends import codegen

        entry = machine_code(self)
        return codegen.disassemble(entry.source, entry.binary, self._gpu)

    @cached_property
    def footprint(self) -> Footprint:
        """What a block needs, found without the vendor's compiler. It is given for a schedule that does not fit too."""
        from pantile.runtime import cache

        def measure() -> Footprint:
            from pantile.compiler.driver import footprint

            return footprint(self.program, self.schedule, self._gpu)

        return cache.footprint(self.ir, self.schedule, self._gpu, measure)

    @property
    def resources(self) -> Resources:
        """The registers, spills and shared memory that it needs."""
        return machine_code(self).binary.resources

    @property
    def notes(self) -> list[str]:
        """The slow paths that the compiler took, each with the line that caused it."""
        # A stored entry says whether there are any. Its lines may be those of the same kernel in another place.
        notes = self.lowered_program.notes if self._entry is None or self._entry.notes else []
        return [f"{location}: {text}" if location else text for text, location in notes]

    @property
    def _gpu(self) -> Target:
        if self.target is None:
            raise ValueError(f"{self.name} was specialised for the interpreter, so it is never lowered")
        return self.target


def machine_code(compiled: Compiled) -> Entry:
    build([compiled])
    assert compiled._entry is not None
    return compiled._entry


def build(kernels: Iterable[Compiled]) -> None:
    """Gives each kernel its machine code: from the disk cache, or else compiled side by side."""
    from pantile.runtime import cache

    missing = []
    for kernel in dict.fromkeys(kernels):
        if kernel._entry is None and not kernel._gpu.has(Feature.VECTOR_CORE):  # XLA compiles for a TPU
            key = cache.key(kernel.ir, kernel.schedule, kernel._gpu)
            kernel._entry = cache.load(key)
            if kernel._entry is None:
                missing.append((kernel, key))

    def finish(kernel: Compiled, key: str, lowered: Program) -> None:
        from pantile.compiler.instrument import printing

        said = [message.as_data() for message in printing.messages(lowered)]
        kernel._entry = cache.Entry.build(lowered, kernel._gpu, {"messages": said} if said else None)
        cache.store(key, kernel._entry)

    # Lowering is Python, and stays in this thread. The vendor's compiler releases the interpreter lock.
    jobs = ((kernel, key, kernel.lowered_program) for kernel, key in missing)
    if len(missing) == 1:
        finish(*next(jobs))
    elif missing:
        from pantile.backends.codegen import interrupts

        with interrupts.Pool(min(len(missing), os.cpu_count() or 1)) as pool:
            for future in [pool.submit(finish, *job) for job in jobs]:
                interrupts.result(future)
