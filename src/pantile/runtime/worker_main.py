"""The parent of the workers. It loads the compiler once, and forks. It never touches a GPU."""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import pickle
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

from pantile.backends import codegen
from pantile.backends.codegen.artifacts import Source
from pantile.runtime import cache
from pantile.runtime.workers import IDLE_SECONDS
from pantile.targets import Target

_MODULES = ("driver", "split.launches", "analysis.footprint", "instrument.printing", "scheduler.search")
_EMPTY = Source('extern "C" __global__ void empty() {}', "empty", ())


def serve(descriptor: str) -> None:
    """Each message but the first, which is the target, brings the socket of a worker to start."""
    owner, children = socket.socket(fileno=int(descriptor)), set[int]()
    gc.disable()
    _load(pickle.loads(owner.recv(1 << 20)))
    gc.freeze()  # or collecting would copy every page for each worker
    owner.send(b".")
    owner.settimeout(IDLE_SECONDS)
    while True:
        try:
            _, sockets, _, _ = socket.recv_fds(owner, 1, 1)
        except TimeoutError:
            if children := {child for child in children if not os.waitpid(child, os.WNOHANG)[0]}:
                continue
            return
        if not sockets:
            for child in children:
                os.kill(child, signal.SIGKILL)
            return
        with socket.socket(fileno=sockets[0]) as link:
            if not (child := os.fork()):
                try:
                    owner.close()
                    _work(link)
                finally:
                    os._exit(0)
        children.add(child)


def _load(target: Target) -> None:
    """The vendor's compiler starts up beside the imports. No thread is left to be forked."""
    with ThreadPoolExecutor(1) as pool:
        pool.submit(codegen.build, _EMPTY, target)
        for name in (*(f"compiler.{each}" for each in _MODULES), f"backends.{target.dialect}.dialect", "runtime.ahead"):
            importlib.import_module(f"pantile.{name}")
    with contextlib.suppress(codegen.ToolchainError):
        cache.toolchain_key(target)


def _work(link: socket.socket) -> None:
    link.setblocking(True)
    gc.enable()
    gc.set_threshold(100_000)
    jobs, result = link.makefile("rb"), None
    while True:
        link.sendall(pickle.dumps(result))
        (settings, folder, function, arguments), result = pickle.load(jobs), None
        with contextlib.suppress(Exception):  # it is raised again for whoever needs the work
            for name in [name for name in os.environ if name.startswith("PANTILE_")]:
                del os.environ[name]
            os.environ.update(settings)
            os.chdir(folder)
            result = function(*arguments)
