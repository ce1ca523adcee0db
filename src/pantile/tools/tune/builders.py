"""Compiles many kernels at once. Lowering is Python, so it takes processes.

A process is sent the traced program, not the kernel, so it imports neither a framework nor the user's code, and a
kernel from a notebook is served like any other. What no process can take is compiled in a thread.
"""

from __future__ import annotations

import contextlib
import pickle
import threading
from concurrent.futures import Future

from pantile.backends import codegen
from pantile.backends.codegen import interrupts
from pantile.backends.codegen.artifacts import MachineCode
from pantile.ir.errors import CompileError
from pantile.runtime import cache
from pantile.runtime.compiled import Compiled, cache_key, machine_code
from pantile.tools import pool

_PATIENCE = 120.0  # seconds for one kernel
_MOST_JOBS = 32


def summary(error: Exception) -> str:
    """The message's first line, with the next if that only leads up to it."""
    first, *rest = (str(error).strip() or type(error).__name__).splitlines()
    return " ".join([first, *rest[: first.endswith(":")]])


def _attempt(compiled: Compiled) -> MachineCode | str:
    try:
        return machine_code(compiled)
    except Exception as error:  # a schedule that nobody has tried may fail anywhere in the compiler
        return summary(error)


def _build_sent(request: bytes) -> tuple[MachineCode | str | None, bool]:
    """In a worker. None if the program holds something that only the user's process knows."""
    try:
        compiled = Compiled(*pickle.loads(request))
    except (ImportError, AttributeError):
        return None, True
    return _attempt(compiled), True


class Builders:
    """Up to `jobs` processes, by default one a core, started as they are needed. With one job there are none."""

    def __init__(self, jobs: int | None = None) -> None:
        self._jobs = jobs or pool.cores(_MOST_JOBS)
        self._threads = interrupts.Pool(self._jobs)
        self._processes = pool.Pool(_build_sent, _PATIENCE, "bare")
        self._started: dict[Compiled, Future[str | None]] = {}
        self._in_python = threading.Lock()
        self._closed = False

    def submit(self, compiled: Compiled) -> Future[str | None]:
        """Gives the kernel its machine code. The result is None, or why it has none."""
        if compiled not in self._started:
            codegen.toolchain(compiled._gpu)  # its absence is no fault of one schedule
            self._started[compiled] = self._threads.submit(self._build, compiled)
        return self._started[compiled]

    def close(self) -> None:
        self._closed = True
        self._threads.cancel()
        self._processes.close()
        self._threads.shutdown()

    def _build(self, compiled: Compiled) -> str | None:
        try:
            launches = compiled.launches
        except CompileError as error:
            return summary(error)
        return next(filter(None, map(self._build_launch, launches)), None)

    def _build_launch(self, compiled: Compiled) -> str | None:
        stored = compiled._entry or cache.load(cache_key(compiled))
        outcome = stored or (self._in_process(compiled) if self._jobs > 1 else None) or self._in_thread(compiled)
        if isinstance(outcome, str):
            return outcome
        compiled._entry = outcome
        return None

    def _in_thread(self, compiled: Compiled) -> MachineCode | str:
        with self._in_python:  # only the vendor's compiler gains from threads
            if self._closed:
                return "interrupted"
            with contextlib.suppress(Exception):  # `_attempt` meets it again
                _ = compiled.lowered_program
        return _attempt(compiled)

    def _in_process(self, compiled: Compiled) -> MachineCode | str | None:
        """None if the program cannot be sent, or no process answers."""
        try:
            return self._processes.run(pickle.dumps((compiled.program, compiled.schedule, compiled.target)))
        except (pickle.PicklingError, AttributeError, TypeError, RecursionError, pool.NotStarted):
            return None
        except pool.Lost:  # what the vendor's compiler did to that process must not happen to this one too
            return "the compiler crashed, or did not finish"
