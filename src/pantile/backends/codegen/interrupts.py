"""Lets Ctrl-C end a compile.

Python cannot raise in a thread that is inside a vendor's library. So the library is called from a daemon thread, and
the caller waits where it can be interrupted. Then the compiler is told to stop, if it has a way, and whatever it still
makes is dropped, so nothing of it reaches the cache.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future, InvalidStateError, ThreadPoolExecutor
from typing import Any, TypeVar

from pantile.backends.codegen.artifacts import ToolchainError

T = TypeVar("T")

_here = threading.local()  # `pool`, in a Pool's threads
_abandoned: list[threading.Thread] = []


def run(work: Callable[[], T], stop: Callable[[], object] = lambda: None) -> T:
    """The result of `work`. If the wait for it is interrupted, or this thread's Pool is cancelled, calls `stop`."""
    pool: Pool | None = getattr(_here, "pool", None)
    if pool is None and threading.current_thread() is not threading.main_thread():
        return work()  # no signal is raised here
    outcome: Future[T] = Future()

    def compile_() -> None:
        with contextlib.suppress(InvalidStateError):  # it was cancelled
            try:
                made = work()
            except BaseException as error:
                outcome.set_exception(error)
            else:
                outcome.set_result(made)

    thread = threading.Thread(target=compile_, name="pantile compile", daemon=True)
    try:
        if pool is not None:
            pool.watch(outcome)
        thread.start()
        return result(outcome)
    finally:
        if outcome.cancel():
            _abandoned[:] = [*filter(threading.Thread.is_alive, _abandoned), thread]
            stop()


def result(future: Future[T]) -> T:
    """`future.result()`. NVRTC 12 gives SIGINT the flag SA_RESTART, after which only a wait with a timeout ends."""
    while not future.done():
        with contextlib.suppress(TimeoutError):
            future.exception(timeout=0.1)
    return future.result()


def run_program(command: Sequence[str], name: str, given: str = "") -> tuple[bytes, str]:
    """What a program prints for that input, and its log. `name` is what it works on. An interruption kills it."""
    import subprocess

    try:
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    except OSError as error:
        raise ToolchainError(f"{command[0]} cannot be run: {error}") from error
    printed, log = run(lambda: process.communicate(given.encode()), stop=process.kill)
    if process.returncode:
        raise ToolchainError(f"{command[0]} failed on {name}:\n{log.decode(errors='replace')}")
    return printed, log.decode(errors="replace")


def lingering() -> bool:
    """Whether a compile that was interrupted is still running."""
    return any(thread.is_alive() for thread in _abandoned)


class Pool(ThreadPoolExecutor):
    """Threads that compile. An interruption of its `with` block cancels them."""

    def __init__(self, threads: int) -> None:
        super().__init__(threads, initializer=lambda: setattr(_here, "pool", self))
        self._awaited: list[Future[Any]] = []
        self._cancelled = False
        self._watching = threading.Lock()

    def watch(self, outcome: Future[Any]) -> None:
        with self._watching:
            if self._cancelled:
                raise CancelledError
            self._awaited = [*(each for each in self._awaited if not each.done()), outcome]

    def cancel(self) -> None:
        """Drops the jobs that have not started. In the others, `run` raises CancelledError."""
        self.shutdown(wait=False, cancel_futures=True)
        with self._watching:
            self._cancelled = True
            for outcome in self._awaited:
                outcome.cancel()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None:
            self.cancel()
        self.shutdown()


@atexit.register
def _skip_destructors() -> None:
    """C's `exit` would free a compiler's globals under a thread that still uses them, and crash the process."""
    if lingering():
        with contextlib.suppress(AttributeError):  # `on_exit` is glibc's
            libc = ctypes.CDLL(None)
            libc.on_exit(libc._exit, None)  # the last to be registered runs first, and is given the exit status
