"""Compiles many kernels at once. Lowering is Python, so it takes processes.

A process is sent the traced program, not the kernel, so it imports neither a framework nor the user's code, and a
kernel from a notebook is served like any other. What no process can take is compiled in a thread.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import queue
import subprocess
import sys
import threading
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from pantile.backends import codegen
from pantile.backends.codegen import interrupts
from pantile.runtime import cache
from pantile.runtime.compiled import Compiled, machine_code

PATIENCE = 120.0
"""Seconds that a process may take over one kernel."""

_SERVE = "import sys; sys.path.insert(0, sys.argv[1]); from pantile.tools.tune.builders import serve; serve()"


def summary(error: Exception) -> str:
    """The message's first line, with the next if that only leads up to it."""
    first, *rest = (str(error).strip() or type(error).__name__).splitlines()
    return " ".join([first, *rest[: first.endswith(":")]])


def _attempt(compiled: Compiled) -> cache.Entry | str:
    try:
        return machine_code(compiled)
    except Exception as error:  # a schedule that nobody has tried may fail anywhere in the compiler
        return summary(error)


def serve() -> None:
    """A process's life. It ends with its input, and so with its parent."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever else prints must not mix with the answers
    while True:
        pickle.dump(_attempt(Compiled(*pickle.load(sys.stdin.buffer))), answers)
        answers.flush()


class Builders:
    """Up to `jobs` processes, started as they are needed. With one job there are none."""

    def __init__(self, jobs: int) -> None:
        self._jobs = jobs
        self._threads = interrupts.Pool(jobs)
        self._idle: queue.SimpleQueue[subprocess.Popen[bytes]] = queue.SimpleQueue()
        self._processes: list[subprocess.Popen[bytes]] = []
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
        for process in self._processes:
            process.kill()
        self._threads.shutdown()
        for process in self._processes:
            process.kill()
            with contextlib.suppress(OSError), process:  # closes its pipes, and waits
                pass

    def _build(self, compiled: Compiled) -> str | None:
        stored = compiled._entry or cache.load(cache.key(compiled.ir, compiled.schedule, compiled._gpu))
        outcome = stored or (self._in_process(compiled) if self._jobs > 1 else None) or self._in_thread(compiled)
        if isinstance(outcome, str):
            return outcome
        compiled._entry = outcome
        return None

    def _in_thread(self, compiled: Compiled) -> cache.Entry | str:
        with self._in_python:  # only the vendor's compiler gains from threads
            if self._closed:
                return "interrupted"
            with contextlib.suppress(Exception):  # `_attempt` meets it again
                _ = compiled.lowered_program
        return _attempt(compiled)

    def _in_process(self, compiled: Compiled) -> cache.Entry | str | None:
        """None if the program cannot be sent, or no process answers."""
        try:
            request = pickle.dumps((compiled.program, compiled.schedule, compiled.target))
            process = self._process()
        except (pickle.PicklingError, AttributeError, TypeError, RecursionError, OSError):
            return None
        assert process.stdin is not None and process.stdout is not None
        alarm = threading.Timer(PATIENCE, process.kill)
        alarm.start()
        try:
            process.stdin.write(request)
            process.stdin.flush()
            outcome: cache.Entry | str = pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            # A signal means that the vendor's compiler crashed or hung, which must not happen to this process too.
            return "the compiler crashed, or did not finish" if process.wait() < 0 else None
        finally:
            alarm.cancel()
        self._idle.put(process)
        return outcome

    def _process(self) -> subprocess.Popen[bytes]:
        with contextlib.suppress(queue.Empty):
            return self._idle.get_nowait()
        if self._closed or not sys.executable:
            raise OSError("no process can be started")
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        command = [sys.executable, "-P", "-c", _SERVE, str(Path(__file__).parents[3])]
        alone = {**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        self._processes.append(process := subprocess.Popen(command, env=alone, start_new_session=True, **pipes))
        return process
