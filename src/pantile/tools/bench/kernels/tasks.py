"""What the benchmark's worker processes do. Each task is a function of plain data."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from pantile.bench.results import Roofs, Row, describe
from pantile.testing.timing import CudaClock
from pantile.tools.bench.kernels import cases, timing
from pantile.tools.bench.kernels.case import Case
from pantile.tools.bench.roofs import measure_roofs

_clock = functools.cache(CudaClock)


def attempt(task: Callable[[], Any]) -> tuple[Any, bool]:
    """For the pool: the task's value or its error as text, and whether the GPU still serves this process."""
    try:
        value = task()
    except Exception as error:
        value = describe(error)
    try:
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
    except RuntimeError as error:
        return describe(error) if value is None else value, False
    return value, True


def _loaded(name: str) -> tuple[Case, list[torch.Tensor]]:
    torch.manual_seed(0)
    (case,) = cases(name)
    return case, case.inputs("cuda")


def warm(name: str, implementation: str) -> None:
    """Calls it once, which leaves its code in a disk cache."""
    with contextlib.suppress(Exception):  # it fails again when it is timed, and is reported then
        case, tensors = _loaded(name)
        case.call(case.implementation(implementation, tensors), *tensors)


def start(compiles: bool) -> None:
    """Pays for the imports of the process that will do the timing, while the others compile."""
    ones = torch.ones(16, device=_clock().device)
    if compiles:
        torch.compile(lambda x: x + 1)(ones)


def roofs() -> Roofs:
    return measure_roofs(_clock(), "cuda")


def time(name: str, peers: Sequence[str], audited: bool) -> Row:
    return timing.time_case(*_loaded(name), peers, _clock(), audited)


def tune(name: str) -> tuple[float, str | None]:
    return timing.tune(*_loaded(name))
