"""A kernel that is specialised for one kind of call, and each form that it takes on the way to machine code."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from functools import cached_property
from typing import TYPE_CHECKING, Any

from pantile import backends
from pantile.backends.device import Device
from pantile.backends.protocol import Backend, Function
from pantile.ir.printer import show
from pantile.ir.program import Program
from pantile.ir.schedule import Chosen, Schedule
from pantile.targets import Target

if TYPE_CHECKING:
    from concurrent.futures import Future

    from pantile.backends.codegen.artifacts import MachineCode, Resources
    from pantile.targets.occupancy import Footprint

on_miss: ContextVar[Callable[[Target], object] | None] = ContextVar("pantile_on_miss", default=None)
"""Is told when the disk cache lacks a kernel."""


class Compiled:
    """What `Kernel.compile` returns.

    Attributes:
        name: The kernel's name.
        program: The traced program.
        schedule: The schedule, with the compiler's own choices filled in.
        target: The kind of GPU, or None for a program that the interpreter runs.
    """

    def __init__(
        self, program: Program, schedule: Schedule, target: Target | None, sizes: Mapping[str, int] | None = None
    ) -> None:
        self.name = program.name
        self.program = program
        self.schedule = schedule
        self.target = target
        self._sizes: Mapping[str, int] = sizes or {}
        self._backend = backends.find(target)
        self._entry: MachineCode | None = None
        self._job: Future[None] | None = None  # a worker's, which stores it in the disk cache
        self._chosen: Chosen | None = None
        self._whole: Compiled | None = None  # the split kernel of which this is one launch
        self._alternatives: dict[Schedule, Footprint] = {}  # the same call's footprints under other schedules
        self._codes: dict[Backend[Any], Any] = {}

    def __repr__(self) -> str:
        return f"<{self.name} for {self.target or 'the interpreter'}, {self.schedule}>"

    @cached_property
    def ir(self) -> str:
        """The traced program, as text."""
        return show(self.program)

    @property
    def launches(self) -> tuple[Compiled, ...]:
        """The kernels that a call launches: this one, unless it is split without a cluster.

        The first is then the one whose code and resources this one shows.
        """
        return self._derived or (self,)

    @cached_property
    def _derived(self) -> tuple[Compiled, ...]:
        if max(self.schedule.split.values(), default=1) == 1 or not self._backend.makes_machine_code:
            return ()
        from pantile.compiler.split.launches import separate_launches

        found = [Compiled(*each, self.target) for each in separate_launches(self.program, self.schedule, self._gpu)]
        for each in found:
            each._whole = self
        return tuple(found)

    @cached_property
    def scheduled_program(self) -> Program:
        """The program with its layouts, shared memory, warp roles and pipelines."""
        return self._derived[0].scheduled_program if self._derived else self._backend.schedule(self)

    @property
    def scheduled(self) -> str:
        """The scheduled program, as text."""
        from pantile.ir.scheduled import printer

        return printer.show(self.scheduled_program)

    @cached_property
    def lowered_program(self) -> Program:
        """The thread-level program that the emitter and the simulator take."""
        return self._derived[0].lowered_program if self._derived else self._backend.lower(self)

    @property
    def lowered(self) -> str:
        """The thread-level program, as text."""
        return show(self.lowered_program)

    @property
    def source(self) -> str:
        """The C++ that the vendor's compiler is given, or for a TPU a Python module with the Pallas kernel."""
        return self._entry.source.text if self._entry else self._backend.source(self)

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
            from pantile.compiler.analysis.footprint import footprint

            return footprint(self.scheduled_program, self._gpu)

        _await_worker(self)
        return cache.footprint(self.ir, self.schedule, self._gpu, measure)

    @property
    def resources(self) -> Resources:
        """The registers, spills and shared memory that it needs."""
        return machine_code(self).binary.resources

    @property
    def notes(self) -> list[str]:
        """The `reasons`, each after "schedule: ", and then the `slow_paths`."""
        return [*(f"schedule: {reason}" for reason in self.reasons), *self.slow_paths]

    @property
    def reasons(self) -> list[str]:
        """What the scheduler chose and why, for the latest call that was given this program."""
        if self._whole is not None:
            launches = self._whole.launches
            ((dim, parts),) = self._whole.schedule.split.items()
            own = f"launch {launches.index(self) + 1} of {len(launches)}, with {dim} split in {parts}"
            return [*(self._whole.reasons if self is launches[0] else ()), own]
        return [*self._chosen.reasons] if self._chosen else []

    @property
    def slow_paths(self) -> list[str]:
        """The slow paths that the compiler took, each with the line that caused it."""
        # A stored entry says whether there are any. Its lines may be those of the same kernel in another place.
        notes = self.lowered_program.notes if self._entry is None or self._entry.notes else []
        return [f"{location}: {text}" if location else text for text, location in notes]

    @property
    def _gpu(self) -> Target:
        if self.target is None:
            raise ValueError(f"{self.name} was specialised for the interpreter, so it is never lowered")
        return self.target


def _await_worker(kernel: Compiled) -> None:
    """A job that no worker has started is taken back."""
    if (job := (kernel._whole or kernel)._job) is not None and not job.done():
        from pantile.runtime.workers import workers

        workers().finish(job)


def code_of(kernel: Compiled, backend: Backend[Any] | None = None) -> Any:
    """What a back end, by default the kernel's own, compiles it to. That is done once."""
    backend = backend or kernel._backend
    if backend.makes_machine_code:
        return machine_code(kernel)
    if backend not in kernel._codes:
        kernel._codes[backend] = backend.compile(kernel)
    return kernel._codes[backend]


def machine_code(kernel: Compiled) -> MachineCode:
    build([kernel])
    kernel = kernel.launches[0]
    if kernel._entry is None:
        raise ValueError(f"{kernel.name} has no machine code for {kernel._gpu} until XLA compiles its source")
    return kernel._entry


def cache_key(kernel: Compiled) -> str:
    """A traced program's text has no line numbers, so a kernel with line information is named by its C++ too."""
    from pantile.backends.codegen import lines
    from pantile.runtime import cache

    return cache.key(kernel.ir + kernel.source if lines.wanted() else kernel.ir, kernel.schedule, kernel._gpu)


def build(kernels: Iterable[Compiled]) -> None:
    """Has each kernel's own back end compile it. Machine code is taken from the disk cache, or made side by side."""
    from pantile.runtime import cache

    missing = []
    for kernel in dict.fromkeys(launch for each in kernels for launch in each.launches):
        if not kernel._backend.makes_machine_code:
            code_of(kernel)
        elif kernel._entry is None:
            _await_worker(kernel)
            kernel._entry = cache.load(key := cache_key(kernel))
            if kernel._entry is None:
                missing.append((kernel, key))

    if missing and (wake := on_miss.get()) is not None:
        wake(missing[0][0]._gpu)

    def finish(kernel: Compiled, key: str, _: Program) -> None:
        kernel._entry = code = kernel._backend.compile(kernel)
        cache.store(key, code)

    # Lowering is Python, and stays in this thread. The vendor's compiler releases the GIL, so the longest goes first.
    jobs = ((kernel, key, kernel.lowered_program) for kernel, key in sorted(missing, key=lambda job: -len(job[0].ir)))
    if len(missing) == 1:
        finish(*next(jobs))
    elif missing:
        from pantile.backends.codegen import interrupts

        with interrupts.Pool(min(len(missing), os.cpu_count() or 1)) as pool:
            for future in [pool.submit(finish, *job) for job in jobs]:
                interrupts.result(future)


def load(kernels: Sequence[Compiled], target: Target | None, device: Device | None) -> list[Function]:
    """The kernels of one target, compiled and loaded on a GPU, or on the CPU if there is no device."""
    backend = backends.find(target, on_cpu=device is None)
    if backend.makes_machine_code:
        build(kernels)
    return [backend.load(code_of(kernel, backend), device) for kernel in kernels]
