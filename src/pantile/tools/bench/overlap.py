"""Times each case in the process that compiled it, while other processes compile theirs.

Much that a baseline prepares for a shape, such as cuDNN's plan, is in no disk cache, so one process would have to do it
all again. The processes take turns to check and time. Only the first calls run out of turn: they are brief and far
between, and the median of the replays passes over one that they disturb.
"""

from __future__ import annotations

import contextlib
import fcntl
import gc
import signal
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial

from pantile.bench.results import OURS, Row
from pantile.testing import timing
from pantile.tools import pool
from pantile.tools.bench import warm
from pantile.tools.bench.cases import empty_row, time_case
from pantile.tools.bench.selection import Choice

_PATIENCE = 400  # seconds for one case, with its compiling and its wait
_LONGEST_TURN = 60  # seconds

Faults = dict[str, str]


@contextlib.contextmanager
def _turn(lock: str) -> Iterator[None]:
    """A process that hangs in its turn is ended by the alarm, which frees the lock."""
    with open(lock, "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        signal.alarm(_LONGEST_TURN)
        try:
            yield
        finally:
            signal.alarm(0)


@cache
def _clock() -> timing.Clock:
    return timing.CudaClock()


def _measure(
    cases: Sequence[tuple[Choice, Faults]], device: str, audited: bool, lock: str, number: int
) -> tuple[Row | Faults, bool]:
    """Returns the row or else the implementation that faulted, and whether this process can go on."""
    (choice, faults), clock = cases[number], _clock()
    gc.collect()  # a peer's exception can keep the last case's tensors in a cycle
    if fault := warm.run_once(choice, [name for name in (OURS, *choice.peers) if name not in faults], device):
        return fault, False
    with _turn(lock):
        row = time_case(choice.entry, choice.benchmark, choice.peers, clock, device, faults, audited, choice.ruled)
        return row, warm.fault(device) is None


def overlap(choices: Sequence[Choice], device: str, jobs: int, audited: bool, until: float) -> Iterator[Row]:
    """Yields each case's row as it ends, until then. One in which a peer faults is timed again without that peer."""
    cases: list[tuple[Choice, Faults]] = [(choice, {}) for choice in choices]
    with tempfile.NamedTemporaryFile(prefix="pantile-bench-") as lock, pool.environment(warm.NO_WORKERS):
        while cases:
            task, again = partial(_measure, cases, device, audited, lock.name), []
            for number, outcome in pool.share(task, len(cases), jobs, _PATIENCE, until):
                choice, faults = cases[number]
                if isinstance(outcome, Row):
                    yield outcome
                elif isinstance(outcome, str) or OURS in outcome:
                    error = outcome if isinstance(outcome, str) else outcome[OURS]
                    yield replace(empty_row(choice.entry, choice.benchmark), error=error)
                else:
                    again.append((choice, {**faults, **outcome}))
            cases = again
