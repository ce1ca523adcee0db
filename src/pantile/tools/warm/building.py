"""Runs the operators' host code at every size of some workloads, and compiles what it chooses into the disk cache."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from rich.progress import Progress

from pantile.runtime import cache
from pantile.runtime.compiled import Compiled, cache_key, machine_code
from pantile.targets import Target
from pantile.tools import pool
from pantile.tools.warm.patterns import Workload, patterns

T = TypeVar("T")

_LENGTHS_IN_A_TASK = 1024
_HIDDEN = Progress(disable=True)


@dataclass(frozen=True)
class Warmed:
    """A kernel in the cache, and whether it was there before."""

    name: str
    key: str
    was_cached: bool


def _share(task: Callable[[Any], T], items: Sequence[Any], jobs: int, bar: Progress, doing: str) -> list[T]:
    """Workers are forked, so they know the operators and functions that this process has defined. None uses a GPU."""
    if min(jobs, len(items)) <= 1:
        return [task(item) for item in bar.track(items, description=doing)]

    def attempt(number: int) -> tuple[T | None, bool]:
        try:
            return task(items[number]), True
        except Exception:  # it is raised again in the parent
            return None, True

    values: dict[int, T] = {}
    outcomes = pool.share(attempt, len(items), jobs, math.inf, start="fork")
    for number, value in bar.track(outcomes, len(items), description=doing):
        if isinstance(value, str):
            raise OSError(f"{doing} failed: {value}")
        values[number] = task(items[number]) if value is None else value
    return [values[number] for number in range(len(items))]


def needed(
    workloads: Sequence[Workload], target: Target, jobs: int = 1, bar: Progress = _HIDDEN
) -> dict[str, Callable[[], Compiled]]:
    """The cache key of every kernel that the workloads launch on this target, with a function that gives the kernel."""
    found = list(dict.fromkeys(x for each in bar.track(workloads, description="recording") for x in patterns(each)))
    key_of = functools.cache(cache_key)

    def kernels(number: int, batch: int, length: int) -> dict[str, Compiled]:
        pattern = found[number]
        return {key_of(kernel): kernel for kernel in pattern.form.kernels(pattern.integers(batch, length), target)}

    def sweep(task: tuple[int, int, range]) -> dict[str, tuple[int, int, int]]:
        """For each kernel, a call that launches it. Unlike the kernel, that can be sent to another process."""
        number, batch, lengths = task
        return {key: (number, batch, length) for length in lengths for key in kernels(number, batch, length)}

    def again(key: str, call: tuple[int, int, int]) -> Compiled:
        return kernels(*call)[key]

    tasks = [
        (number, batch, lengths[start : start + _LENGTHS_IN_A_TASK])
        for number, pattern in enumerate(found)
        for batch, lengths in pattern.sizes()
        for start in range(0, len(lengths), _LENGTHS_IN_A_TASK)
    ]
    parts = _share(sweep, tasks, jobs, bar, "choosing schedules")
    return {key: functools.partial(again, key, call) for part in parts for key, call in part.items()}


def warm(workloads: Sequence[Workload], target: Target, jobs: int = 1, bar: Progress = _HIDDEN) -> list[Warmed]:
    """Makes sure that the disk cache has every kernel that the workloads launch on this target."""
    before = {listing.key for listing in cache.entries() if listing.name}  # trying a tuned schedule compiles it
    kernels = needed(workloads, target, jobs, bar)

    def build(key: str) -> Warmed:
        entry = cache.fetch(key, lambda: machine_code(kernels[key]()))  # stores even what this process built before
        return Warmed(entry.name, key, key in before)

    done = _share(build, list(kernels), jobs, bar, "compiling")
    for each in (each for each in done if cache.load(each.key) is None):
        cause = f"it is read-only, or the kernels need more than PANTILE_CACHE_SIZE, {cache.limit()} bytes"
        raise OSError(f"cannot write {each.name} to {cache.directory()}: {cause}")
    return done
