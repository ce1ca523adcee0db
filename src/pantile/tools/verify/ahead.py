"""Fills the kernel cache from processes that never touch the GPU, while another process runs the kernels."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import pantile as pt
from pantile.ops._registry import Entry
from pantile.runtime import compiled, plans, replay
from pantile.runtime.frameworks import Place
from pantile.runtime.recorder import Plan
from pantile.targets import Target
from pantile.testing import data
from pantile.tools import pool

_PATIENCE = 120  # seconds


def _compile_only(plan: Plan, place: Place) -> replay.Replay:
    if plan.target is not None:
        compiled.build(step.kernel for step in plan.steps)
    return replay.make(replace(plan, steps=[]), place)


def _stop(*_: Any, **__: Any) -> NoReturn:
    raise NotImplementedError("there are no results to compare")


def without_formulas(entry: Entry) -> Entry:
    """A check of this entry ends once the operator has been called."""
    return replace(entry, baseline=_stop, reference=_stop)


def _rehearse(task: Callable[[int], object], target: Target, number: int) -> tuple[None, bool]:
    plans.interceptor = _compile_only
    data.import_torch().set_num_threads(1)
    with contextlib.suppress(Exception), pt.simulate(target):  # a real failure comes again on the GPU
        task(number)
    return None, True


def compiling(
    task: Callable[[int], object], count: int, target: Target, jobs: int
) -> contextlib.AbstractContextManager[object]:
    """During the block, `jobs` processes run `task` on each number below `count`, with CPU tensors.

    The kernels that it calls are compiled for the target and not run. Nothing waits for them: whoever needs a kernel
    that is not yet in the cache compiles it too.
    """
    return pool.running(partial(_rehearse, task, target), count, jobs, _PATIENCE)
