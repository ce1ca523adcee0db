"""The tools' pool of processes. It outlives a task that crashes, hangs or spoils its process."""

from __future__ import annotations

import collections
import contextlib
import math
import multiprocessing
import os
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar

T = TypeVar("T")

Task = Callable[[Any], tuple[T, bool]]
"""Gives its value for an item, and whether its process is fit for another."""

Start = Literal["spawn", "fork", "bare"]
"""A spawned worker imports the main module again, and may use a GPU. A forked one knows all that this process has
defined, and may not. A bare one is silent and imports only its task, so it suits a user's script or notebook."""

_STARTING = 120.0  # seconds that a new process may take over its imports
_BARE = "import sys; sys.path.insert(0, sys.argv[1]); from pantile.tools.pool import _serve_bare; _serve_bare()"


class Lost(Exception):
    """A task gave no value. The message says what happened to it."""


class NotStarted(Lost):
    """No process came up, so the task is not to blame."""


def cores(most: int = 16) -> int:
    """How many workers to start. Each may hold a PyTorch, so very large machines do not get one a core."""
    return min(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1, most)


@contextlib.contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Sets variables during the block, for this process and any that it starts."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)


def _serve(task: Task[Any], connection: Connection, inherited: Connection | None = None) -> None:
    """A worker's life. It ends with its connection, and so with its parent."""
    if inherited is not None:
        inherited.close()
    # A worker ends by being killed. Under "spawn", which it inherits, a library's lock (tqdm's, in torch.compile) is
    # a named semaphore that would outlive it. Under "fork" it has no name. A daemon starts no process either way.
    multiprocessing.set_start_method("fork", force=True)
    os.environ["PANTILE_COMPILE_JOBS"] = "0"  # the pool has the cores already
    with contextlib.suppress(EOFError, BrokenPipeError, KeyboardInterrupt):
        connection.send(None)
        while True:
            connection.send(task(connection.recv()))


def _serve_bare() -> None:
    connection = Connection(int(sys.argv[2]))
    _serve(connection.recv(), connection)


class _Worker:
    def __init__(self, task: Task[Any], start: Start) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        self._ready = False
        self._process: Any
        with theirs:
            if start == "bare":
                self._connection.send(task)
                self._process = subprocess.Popen(
                    [sys.executable or "", "-P", "-c", _BARE, str(Path(__file__).parents[2]), str(theirs.fileno())],
                    env={**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                )
            else:
                context: Any = multiprocessing.get_context(start)
                arguments = task, theirs, self._connection if start == "fork" else None
                self._process = context.Process(target=_serve, args=arguments, daemon=True)
                self._process.start()

    def ask(self, item: object, patience: float) -> Any:
        try:
            if not self._ready:
                self._answer(_STARTING)
                self._ready = True
            self._connection.send(item)
            return self._answer(patience)
        except TimeoutError:
            problem = f"it did not finish in {patience:g} s"
        except (EOFError, OSError):
            problem = "its process crashed"
        raise Lost(problem) if self._ready else NotStarted("its process did not start")

    def _answer(self, seconds: float) -> Any:
        if not self._connection.poll(seconds if seconds < math.inf else None):
            raise TimeoutError
        return self._connection.recv()

    def stop(self) -> None:
        self._process.kill()
        self._process.wait() if isinstance(self._process, subprocess.Popen) else self._process.join()


class Pool(Generic[T]):
    """Has a worker for each thread that is inside `run`. A task may take `patience` seconds."""

    def __init__(self, task: Task[T], patience: float, start: Start = "spawn") -> None:
        self._task, self._patience, self._start = task, patience, start
        self._workers: set[_Worker] = set()
        self._idle: list[_Worker] = []
        self._lock = threading.Lock()
        self._closed = False

    def grow(self) -> None:
        """Starts one more worker."""
        self._workers.add(worker := _Worker(self._task, self._start))
        self._idle.append(worker)

    def run(self, item: object) -> T:
        """The task's value for an item. Raises `Lost` if there is none."""
        with self._lock:
            if self._closed:
                raise Lost("it was interrupted")
            if not self._idle:
                try:
                    self.grow()
                except OSError as error:
                    raise NotStarted(f"its process did not start ({error})") from error
            worker = self._idle.pop()
        value: T
        fit = False
        try:
            value, fit = worker.ask(item, self._patience)
        finally:
            with self._lock:
                if fit:
                    self._idle.append(worker)
                else:
                    worker.stop()
                    self._workers.discard(worker)
        return value

    def close(self) -> None:
        """Kills the workers, which ends every `run`."""
        with self._lock:
            self._closed = True
            while self._workers:
                self._workers.pop().stop()


@contextlib.contextmanager
def running(
    task: Task[T], count: int, jobs: int, patience: float, start: Start = "spawn"
) -> Iterator[queue.SimpleQueue[tuple[int, T | str]]]:
    """Runs `task` on each number below `count` until the block ends. The queue gets what `share` yields."""
    pool, waiting = Pool(task, patience, start), collections.deque(range(count))
    outcomes: queue.SimpleQueue[tuple[int, T | str]] = queue.SimpleQueue()

    def feed() -> None:
        with contextlib.suppress(IndexError):  # none is waiting
            while True:
                number = waiting.popleft()
                try:
                    outcomes.put((number, pool.run(number)))
                except Exception as error:
                    outcomes.put((number, str(error)))

    try:
        threads = [threading.Thread(target=feed, daemon=True) for _ in range(min(jobs, count))]
        for _ in threads:  # forking is safe only before they run
            pool.grow()
        for thread in threads:
            thread.start()
        yield outcomes
    finally:
        waiting.clear()
        pool.close()


def share(
    task: Task[T], count: int, jobs: int, patience: float, until: float = math.inf, start: Start = "spawn"
) -> Generator[tuple[int, T | str], None, None]:
    """Runs `task` on each number below `count`, and yields the number with its value, or with what went wrong.

    Tasks that have not ended when `time.monotonic()` reaches `until` are dropped, and yield nothing.
    """
    with running(task, count, jobs, patience, start) as outcomes:
        while count and time.monotonic() < until:
            with contextlib.suppress(queue.Empty):
                yield outcomes.get(timeout=1)
                count -= 1
