"""Other processes, which rank schedules and compile kernels into the disk cache before this one needs them.

Both are mostly Python, so threads would only contend for the GIL. Workers run `worker_main`. Whatever goes wrong
there, a job merely gives None, and the caller does the work itself.
"""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import socket
import struct
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from pantile.backends.codegen import interrupts
from pantile.runtime import cache
from pantile.targets import Target

VARIABLE = "PANTILE_COMPILE_JOBS"

IDLE_SECONDS = 20.0
"""After so long with no job a worker ends, and so does their parent after the last."""

_MOST = 16
_PATIENCE = 300.0  # seconds for one job
_START = """import sys
_, link, sys.prefix, *sys.path = sys.argv
from pantile.runtime.worker_main import serve
serve(link)"""


def count() -> int:
    """`PANTILE_COMPILE_JOBS`, or else this rank's share of the cores but one."""
    if text := os.environ.get(VARIABLE, "").strip():
        if not (text.isascii() and text.isdigit()):
            raise ValueError(f"{VARIABLE} must be a number of processes, or 0 for none, got {text!r}")
        return int(text)
    if sys.platform != "linux" or getattr(sys, "frozen", False):
        return 0
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    cores = min(len(os.sched_getaffinity(0)), _quota())
    return min(cores // max(int(ranks) if ranks.isdigit() else 1, 1) - 1, _MOST)


@functools.cache
def _quota() -> int:
    """The cores' worth of time that a container is allowed, which may be far less than it sees."""
    try:
        allowed, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
    except (OSError, ValueError):  # there is no limit
        return sys.maxsize
    return -(-allowed // period)


class Workers:
    """A thread here serves each worker. A job can be cancelled until a worker is ready to take it."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._jobs: deque[tuple[Future[Any], bytes]] = deque()
        self._running: set[Future[Any]] = set()
        self._threads = 0
        self._parent: socket.socket | None = None
        self._is_broken = self.is_ready = False

    @property
    def backlog(self) -> int:
        with self._changed:
            return sum(not future.done() for future, _ in self._jobs)

    def wake(self, target: Target) -> socket.socket | None:
        """Starts the workers' parent, which takes a while to import the compiler. Gives the way to it."""
        with self._changed:
            if self._parent is None and not self._is_broken and count() > 0 and cache.can_store():
                ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
                with theirs:
                    try:
                        process = _spawn(theirs.fileno())
                        ours.send(pickle.dumps(target), socket.MSG_NOSIGNAL)
                    except OSError:
                        self._is_broken = True
                        ours.close()
                        return None
                self._parent = ours
                threading.Thread(target=self._reap, args=(process, ours), name="pantile workers", daemon=True).start()
            return self._parent

    def _reap(self, process: subprocess.Popen[bytes], parent: socket.socket) -> None:
        with contextlib.suppress(OSError):
            self.is_ready = bool(parent.recv(1))
        status = process.wait()
        with self._changed:
            self._parent, self._is_broken, self.is_ready = None, status != 0, False
        parent.close()

    def submit(self, target: Target, function: Callable[..., Any], *arguments: Any) -> Future[Any] | None:
        """Has a worker call the function. None if there are no workers."""
        if (parent := self.wake(target)) is None:
            return None
        settings = {name: value for name, value in os.environ.items() if name.startswith(("PANTILE_", "XDG_"))}
        job: tuple[Future[Any], bytes] = Future(), pickle.dumps((settings, os.getcwd(), function, arguments))
        with self._changed:
            self._jobs.append(job)
            if self._threads < min(count(), len(self._running) + len(self._jobs)):
                self._threads += 1
                threading.Thread(target=self._serve, args=(parent,), name="pantile worker", daemon=True).start()
            self._changed.notify()
        return job[0]

    def hurry(self, future: Future[Any]) -> None:
        with self._changed:
            for job in [job for job in self._jobs if job[0] is future]:
                self._jobs.remove(job)
                self._jobs.appendleft(job)

    def finish(self, future: Future[Any]) -> None:
        """Waits for a job that is running, and cancels any other. In a forked child, nothing would end it."""
        with self._changed:
            is_running = not future.cancel() and future in self._running
        if is_running:
            interrupts.result(future)

    def _serve(self, parent: socket.socket) -> None:
        try:
            with contextlib.suppress(Exception), _fork(parent) as worker, worker.makefile("rb") as results:
                pickle.load(results)
                while job := self._take():
                    result = None
                    try:
                        worker.sendall(job[1], socket.MSG_NOSIGNAL)
                        result = pickle.load(results)
                    finally:
                        with self._changed:
                            job[0].set_result(result)
                            self._running.remove(job[0])
        finally:
            with self._changed:
                self._threads -= 1
                while self._jobs and not self._threads:
                    self._jobs.pop()[0].cancel()

    def _take(self) -> tuple[Future[Any], bytes] | None:
        with self._changed:
            while self._changed.wait_for(lambda: self._jobs, IDLE_SECONDS):
                if (job := self._jobs.popleft())[0].set_running_or_notify_cancel():
                    self._running.add(job[0])
                    return job
        return None


def _spawn(descriptor: int) -> subprocess.Popen[bytes]:
    """In a session of its own, which Ctrl-C does not reach. It ends when this process does."""
    path = [*map(str, sys.path), str(Path(__file__).parents[2])]  # so it needs no `site`, which is slow
    command = [sys.executable or "", "-S", "-c", _START, str(descriptor), sys.prefix, *path]
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    none = subprocess.DEVNULL
    return subprocess.Popen(
        command, stdin=none, stdout=none, stderr=none, env=environment, pass_fds=[descriptor], start_new_session=True
    )


def _fork(parent: socket.socket) -> socket.socket:
    """The way to a new worker, which sends None once it is ready, and then each job's result."""
    ours, theirs = socket.socketpair()
    with theirs, contextlib.suppress(OSError):  # then it sends nothing
        rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", theirs.fileno())
        parent.sendmsg([b"."], [rights], socket.MSG_NOSIGNAL)
    ours.settimeout(_PATIENCE)
    return ours


_own: dict[int, Workers] = {}


def workers() -> Workers:
    """This process's. A forked child has none of its parent's threads."""
    return _own.get(os.getpid()) or _own.setdefault(os.getpid(), Workers())
