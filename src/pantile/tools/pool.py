"""A pool of processes that outlives a task that crashes, hangs or spoils its process."""

from __future__ import annotations

import math
import multiprocessing
import time
from collections.abc import Callable, Generator
from multiprocessing.connection import wait
from typing import Any, TypeVar

T = TypeVar("T")

_STARTING = 120.0  # seconds that a new process may take over its imports, on top of its first task's patience


def _serve(task: Callable[[int], tuple[Any, bool]], connection: Any) -> None:
    # A worker ends by being killed. Under "spawn", which it inherits, a library's lock (tqdm's, in torch.compile) is
    # a named semaphore that would outlive it. Under "fork" it has no name. A daemon starts no process either way.
    if "fork" in multiprocessing.get_all_start_methods():
        multiprocessing.set_start_method("fork", force=True)
    try:
        connection.send(None)
        while True:
            connection.send(task(connection.recv()))
    except (EOFError, KeyboardInterrupt):
        return


def share(
    task: Callable[[int], tuple[T, bool]], count: int, jobs: int, patience: float, until: float = math.inf
) -> Generator[tuple[int, T | str], None, None]:
    """Runs `task` on each number below `count`, and yields the number with its value, or with what went wrong.

    A task returns its value and whether its process is fit for another. It may take `patience` seconds. Tasks that
    have not ended when `time.monotonic()` reaches `until` are dropped, and yield nothing.
    """
    context = multiprocessing.get_context("spawn")  # a forked child cannot use its parent's GPU context
    waiting = list(range(count))[::-1]
    processes: dict[Any, Any] = {}
    busy: dict[Any, tuple[int, float]] = {}

    def stop(connection: Any) -> None:
        process = processes.pop(connection)
        process.kill()
        process.join()
        connection.close()

    try:
        while (waiting or busy) and time.monotonic() < until:
            while waiting and len(busy) < jobs:
                connection = next((idle for idle in processes if idle not in busy), None)
                start = time.monotonic() + _STARTING * (connection is None)
                if connection is None:
                    connection, theirs = context.Pipe()
                    processes[connection] = context.Process(target=_serve, args=(task, theirs), daemon=True)
                    processes[connection].start()
                    theirs.close()
                busy[connection] = waiting.pop(), start
                connection.send(busy[connection][0])
            ready = wait(list(busy), timeout=1)
            for connection, (number, start) in list(busy.items()):
                outcome: T | str
                if connection in ready:
                    try:
                        if (answer := connection.recv()) is None:  # it has started
                            busy[connection] = number, time.monotonic()
                            continue
                        outcome, fit = answer
                    except (EOFError, OSError):
                        outcome, fit = "its process crashed", False
                elif time.monotonic() - start > patience:
                    outcome, fit = f"it did not finish in {patience:g} s", False
                else:
                    continue
                del busy[connection]
                if not fit:
                    stop(connection)
                yield number, outcome
    finally:
        for connection in list(processes):
            stop(connection)
