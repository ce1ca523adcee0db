"""Compiles ahead of need: finds the kernels that host code will probably launch, and hands them to the workers."""

from __future__ import annotations

import contextlib
import functools
import gc
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

from pantile.backends.codegen import interrupts
from pantile.compiler.scheduler import Elsewhere, Pending
from pantile.ir.program import Program
from pantile.ir.schedule import Schedule
from pantile.language.context import setting
from pantile.runtime import cache
from pantile.runtime.compiled import Compiled, build, cache_key, on_miss
from pantile.runtime.lengths import Lengths
from pantile.runtime.recorder import Guessing, Plan, guessing
from pantile.runtime.workers import workers
from pantile.targets import Target

_BACKLOG = 128  # jobs, past which no more are looked for


Record = Callable[[Sequence[int]], Plan]
"""Records a call with other sizes and strides."""


def guess(record: Callable[[], Plan], elsewhere: Elsewhere | None = None) -> tuple[Plan, list[Compiled]]:
    """The plan if the compiler confirms the scheduler's first choices, and its kernels."""
    with setting(guessing, Guessing(elsewhere)):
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
    """Each kernel goes to the workers once, unless this process has lowered it, and so is building it or has."""
    for kernel in kernels:
        first = kernel.launches[0]
        if kernel._job is None and not first._entry and "lowered_program" not in vars(first):
            kernel._job = workers().submit(kernel._gpu, _build, kernel.program, kernel.schedule, kernel._gpu)
        if urgent and kernel._job is not None:
            workers().hurry(kernel._job)


def _build(program: Program, schedule: Schedule, target: Target) -> None:
    if (kernel := Compiled(program, schedule, target)).footprint.blocks:
        build([kernel])


def while_waiting(record: Record, numbers: Sequence[int], lengths: Lengths) -> None:
    """If a call needs a compile, works on other lengths until that has ended. Its real recording raises any error.

    While it is only suspected that the length will change, their schedules are ranked and nothing is compiled.
    """
    evident = lengths.around(numbers)
    likely = evident or lengths.suspected(numbers) or iter(())
    if (first := next(likely, None)) is None:
        return
    likely = itertools.chain([first], likely)
    with contextlib.suppress(Exception):
        if not (missing := [*filter(is_missing, guess(functools.partial(record, numbers))[1])]):
            return
        workers().wake(target := missing[0]._gpu)
        with interrupts.Pool(len(missing)) as pool:
            jobs: list[Future[None] | None]
            if workers().is_ready:
                hand_over(missing, urgent=True)
                jobs = [kernel._job for kernel in missing]
            else:  # lowering would take turns with this thread, and the vendor's compiler does not
                lowered = (launch for kernel in missing for launch in kernel.launches if launch.lowered_program)
                jobs = [pool.submit(build, [launch]) for launch in lowered]
            for _ in _compile(record, likely, lengths, target) if evident else _rank(record, likely):
                if all(job.done() for job in jobs if job):
                    break


def _rank(record: Record, likely: Iterable[Sequence[int]]) -> Iterator[None]:
    for numbers in likely:
        yield
        with contextlib.suppress(Exception):
            guess(functools.partial(record, numbers))


def _compile(record: Record, likely: Iterable[tuple[int, ...]], lengths: Lengths, target: Target) -> Iterator[None]:
    """Hands over all the rankings, which are short, and then the kernels that they lead to. It never waits."""
    found: dict[tuple[int, ...], Future[Any] | list[Compiled]] = {}

    def elsewhere(*job: Any) -> Future[Any] | None:
        if (future := workers().submit(target, *job)) is not None:
            workers().hurry(future)
        return future

    def attempt(numbers: tuple[int, ...], elsewhere: Elsewhere | None) -> None:
        try:
            found[numbers] = guess(functools.partial(record, numbers), elsewhere)[1]
        except Pending as ranking:
            found[numbers] = ranking.job
        except Exception:
            found[numbers] = []

    for numbers in likely if workers().backlog < _BACKLOG else ():
        yield
        attempt(numbers, elsewhere)
    while found:
        yield
        ready = next((numbers for numbers, x in found.items() if isinstance(x, list) or x.done()), None)
        if isinstance(kernels := found.pop(numbers := ready or next(iter(found))), list):
            hand_over(kernels)
            lengths.tried.add(numbers)
        else:
            attempt(numbers, elsewhere if ready else None)
            found = {numbers: found.pop(numbers), **found}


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
