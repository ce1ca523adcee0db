"""A run of the benchmark. Everything compiles side by side, and then one process times it on a quiet GPU.

No kernel runs in the calling process, so one that crashes or hangs costs only its own row.
"""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from pantile.bench.results import OURS, Report, Roofs, Row
from pantile.tools import pool
from pantile.tools.bench.kernels import tasks
from pantile.tools.bench.kernels.case import Case
from pantile.tools.bench.warm import forget_autotuning, private_inductor_cache
from pantile.tools.verify import memory

_PATIENCE = 90.0  # seconds for one task
_COMPILED = ("flex", "compile")  # the peers that go through inductor, the slowest first
_TUNING = "tuning {.name}".format

Faults = dict[tuple[str, str], str]


@dataclass(frozen=True)
class KernelRun:
    """What to measure.

    Attributes:
        peers: If not None, only those of a case's peers that are named.
        tune: Whether the tuner's best is found too, once every case has been timed.
        jobs: Processes that compile ahead.
        deadline: No step starts after this, by `time.monotonic`.
        done: The names of the steps to leave out.
    """

    cases: Sequence[Case]
    peers: Sequence[str] | None = None
    tune: bool = False
    jobs: int = 1
    audited: bool = True
    deadline: float = math.inf
    done: frozenset[str] = frozenset()

    @property
    def names(self) -> list[str]:
        """Those of the steps that give results, but for the ones that are done."""
        return [case.name for case in self._to_time] + [*map(_TUNING, self._to_tune)]

    @property
    def count(self) -> int:
        """How many times `steps` yields, if it has the time."""
        return len(self._to_compile) + len(self.names)

    def after(self, report: Report) -> KernelRun:
        """The run without what the report has a result for."""
        rows, done = {row.key: row for row in report.rows if row.seconds}, set()
        for case in self.cases:
            if (row := rows.get(case.key)) and set(self._peers(case)) <= {*row.peers, *row.problems}:
                done |= {case.name, _TUNING(case)} if row.tuned_seconds else {case.name}
        return replace(self, done=frozenset(done))

    @property
    def _to_time(self) -> list[Case]:
        return [case for case in self.cases if case.name not in self.done]

    @property
    def _to_tune(self) -> list[Case]:
        return [case for case in self.cases if self.tune and not case.backward and _TUNING(case) not in self.done]

    @property
    def _to_compile(self) -> list[tuple[str, str]]:
        cases = sorted(self._to_time, key=lambda case: not case.backward)
        return [(case.name, who) for who in (*_COMPILED, OURS) for case in cases if who in (OURS, *self._peers(case))]

    def _peers(self, case: Case) -> list[str]:
        return [peer for peer in case.against if self.peers is None or peer in self.peers]

    def steps(self, report: Report) -> Iterator[str]:
        """Fills in the report, and yields a description of each step as it starts."""
        report.pending = list(dict.fromkeys([*report.pending, *self.names]))
        report.complete = False
        with contextlib.closing(self._steps(report)) as steps:
            for step in steps:
                if time.monotonic() >= self.deadline:
                    break
                yield step
        report.complete = not report.pending

    def _steps(self, report: Report) -> Generator[str, None, None]:
        with (
            private_inductor_cache() as cache,
            pool.environment({"PANTILE_TUNING_FILE": str(cache / "tuned.json")}),  # so that default means default
            ThreadPoolExecutor(1) as background,
            contextlib.closing(pool.Pool(tasks.attempt, _PATIENCE)) as timer,
        ):
            ask = partial(_ask, timer)
            compiles = any(who != OURS for _, who in self._to_compile)
            started = background.submit(ask, tasks.start, compiles)
            faults = yield from self._compile()
            started.result()
            forget_autotuning(cache)
            if self._to_time and not report.roofs.bandwidth:
                roofs = ask(tasks.roofs)
                report.roofs = roofs if isinstance(roofs, Roofs) else Roofs(problems={"copy": roofs})
            for case in self._to_time:
                yield case.name
                row = replace(self._time(case, faults, ask), sitting=len(report.resumed))
                _finish(report, case.name, row)
            for case in self._to_tune:
                yield (step := _TUNING(case))
                row = next(row for row in report.rows if row.key == case.key)
                report.problems.pop(step, None)
                if row.seconds and isinstance(found := ask(tasks.tune, case.name), str):
                    report.problems[step] = found
                elif row.seconds:
                    row = replace(row, tuned_seconds=row.seconds * found[0], tuned_schedule=found[1])
                _finish(report, step, row)

    def _compile(self) -> Generator[str, None, Faults]:
        """Returns why each implementation that crashed or hung must not be run again."""
        runs, faults = self._to_compile, {}
        jobs = memory.processes(self.jobs, memory.free_bytes())
        for number, fault in pool.share(partial(_warm, runs), len(runs), jobs, _PATIENCE, self.deadline):
            if fault:
                faults[runs[number]] = f"at its first call, {fault}"
            yield f"compiling in {jobs} processes"
        return faults

    def _time(self, case: Case, faults: Faults, ask: Callable[..., Any]) -> Row:
        failed = {peer: f"failed ({fault})" for peer in case.against if (fault := faults.get((case.name, peer)))}
        peers = [peer for peer in self._peers(case) if peer not in failed]
        found = faults.get((case.name, OURS)) or ask(tasks.time, case.name, peers, self.audited)
        row = found if isinstance(found, Row) else replace(case.row(), error=found)
        return replace(row, problems=row.problems | failed)


def _warm(runs: Sequence[tuple[str, str]], number: int) -> tuple[str | None, bool]:
    return tasks.attempt(partial(tasks.warm, *runs[number]))


def _ask(timer: pool.Pool[Any], task: Callable[..., Any], *args: Any) -> Any:
    """The task's value, or as text why it has none."""
    try:
        return timer.run(partial(task, *args))
    except pool.Lost as error:
        return str(error)


def _finish(report: Report, step: str, row: Row) -> None:
    report.rows[:] = ({each.key: each for each in report.rows} | {row.key: row}).values()
    report.pending = [each for each in report.pending if each != step]
