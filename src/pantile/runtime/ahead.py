"""Compiles ahead of need: finds the kernels that host code will probably launch, and hands them to the workers."""

from __future__ import annotations

import contextlib
import functools
import gc
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import NamedTuple

from pantile.backends.codegen import interrupts
from pantile.language.context import setting
from pantile.runtime import cache
from pantile.runtime.compiled import Compiled, build, cache_key, on_miss
from pantile.runtime.recorder import Plan, guessing
from pantile.runtime.workers import workers
from pantile.targets import Target

_BACKLOG = 64  # jobs, past which no more are looked for


class Likely(NamedTuple):
    """Recordings of calls that may follow. Unless they are `evident`, only their schedules are worked out."""

    recordings: Iterator[Callable[[], Plan]]
    evident: bool


def guess(record: Callable[[], Plan]) -> tuple[Plan, list[Compiled]]:
    """The plan if the compiler confirms the scheduler's first choices, and its kernels."""
    with setting(guessing, True):
        plan = record()
    return plan, [*dict.fromkeys(step.kernel._whole or step.kernel for step in plan.steps)]


def is_missing(kernel: Compiled) -> bool:
    """Whether a worker has yet to finish it, or else the disk cache lacks it."""
    if kernel._job is not None and not kernel._job.done():
        return True
    for launch in kernel.launches:
        launch._entry = launch._entry or cache.load(cache_key(launch))
    return not all(launch._entry for launch in kernel.launches)


def hand_over(kernels: Iterable[Compiled], *, urgent: bool = False) -> None:
    """Each kernel goes to the workers once."""
    for kernel in kernels:
        if kernel._job is None and not kernel.launches[0]._entry:
            kernel._job = workers().submit(kernel.program, kernel.schedule, kernel._gpu)
        if urgent and kernel._job is not None:
            workers().hurry(kernel._job)


def while_waiting(needed: Callable[[], Plan], likely: Likely) -> None:
    """If a recording needs a compile, looks for more to compile until that has ended. The real one raises any error."""
    with contextlib.suppress(Exception):
        if not (missing := [*filter(is_missing, guess(needed)[1])]):
            return
        workers().wake(missing[0]._gpu)
        with interrupts.Pool(len(missing)) as pool:
            jobs: list[Future[None] | None]
            if workers().is_ready:
                hand_over(missing, urgent=True)
                jobs = [kernel._job for kernel in missing]
            else:  # lowering would take turns with this thread, and the vendor's compiler does not
                lowered = (launch for kernel in missing for launch in kernel.launches if launch.lowered_program)
                jobs = [pool.submit(build, [launch]) for launch in lowered]
            while not all(job.done() for job in jobs if job) and workers().backlog < _BACKLOG:
                if (record := next(likely.recordings, None)) is None:
                    break
                with contextlib.suppress(Exception):
                    kernels = guess(record)[1]
                    hand_over(kernels if likely.evident else ())


@functools.cache
def _wake_if_empty(target: Target) -> None:
    if cache.is_empty():
        workers().wake(target)


@contextlib.contextmanager
def compiling(target: Target) -> Iterator[None]:
    """Wakes the workers as soon as the disk cache is seen to lack a kernel, and puts off garbage collection.

    Compiling makes so many objects that it sets off full collections, each of which takes as long as a compile.
    """
    _wake_if_empty(target)
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        with setting(on_miss, workers().wake):
            yield
    finally:
        if was_enabled:
            gc.enable()
