"""A whole run: time the host, compile, measure the roofs, benchmark each case, then time the models."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import torch

from pantile.bench.results import FirstCall, Report, Row, TrainingStep, describe
from pantile.bench.training import Training
from pantile.testing.timing import Clock
from pantile.tools.bench import in_jax, latency
from pantile.tools.bench.cases import time_case
from pantile.tools.bench.decoding import WAYS, Decoding
from pantile.tools.bench.overlap import overlap
from pantile.tools.bench.roofs import measure_roofs
from pantile.tools.bench.selection import Choice, select
from pantile.tools.bench.sweep import GROUPS
from pantile.tools.bench.warm import private_inductor_cache, warm
from pantile.tools.verify import memory

T = TypeVar("T", Row, FirstCall, TrainingStep)

_FIRST_CALLS_AT_ONCE = 2  # few, so that they do not slow each other
_COMPILING_SHARE = 0.5  # of the time that is left. What is compiled and then not timed is lost

_HOST = "host time"
_FIRST_CALL = "first call of {.operator}".format
_LENGTHS = "linear at random lengths"
_TRAINING = "training step of {}".format
_DECODING = "decoding a batch of {}".format
_FIRST_TOKEN = "first token of {}".format
_JAX = "{} under JAX".format


@dataclass(frozen=True)
class Run:
    """What to measure.

    Attributes:
        cases: Timed against their peers.
        first_calls: Each is timed in two new processes.
        jobs: Processes that compile ahead. With 1, each case compiles when its turn comes.
        training: A model's training step, if it is wanted.
        decoding: A model's decoding and its first token, likewise.
        jax: Timed inside `jax.jit`.
        audited: Whether each graph is audited once it has been timed.
        deadline: No step starts after this, by `time.monotonic`.
        overlapped: Whether the processes that compile also time, in turns.
        done: The names of the steps to leave out.
    """

    cases: Sequence[Choice]
    host_time: bool = False
    first_calls: Sequence[Choice] = ()
    jobs: int = 1
    device: str = "cuda"
    training: Training | None = None
    decoding: Decoding | None = None
    jax: Sequence[Choice] = ()
    audited: bool = True
    deadline: float = math.inf
    done: frozenset[str] = frozenset()
    overlapped: bool = False

    @property
    def names(self) -> list[str]:
        """Those of the steps that give results, but for the ones that are done."""
        return [name for name in self._held_in(Report({})) if name not in self.done]

    @property
    def count(self) -> int:
        """How many times `steps` yields, if it has the time."""
        cases = sum(str(choice) not in self.done for choice in self.cases)
        return len(self.names) + bool(cases) + (cases if self.jobs > 1 and not self.overlapped else 0)

    def after(self, report: Report) -> Run:
        """The run without what the report has a result for. What failed is tried again.

        A case that is timed again for the sake of another peer keeps the peers that it had.
        """
        held, had = self._held_in(report), {row.key: row.peers for row in report.rows}

        def widened(choice: Choice) -> Choice:
            earlier = [name for name in had.get(choice.key, ()) if name in choice.entry.peers]
            return replace(choice, peers=tuple(dict.fromkeys([*earlier, *choice.peers])))

        done = frozenset(name for name in held if held[name] and name not in report.pending)
        return replace(self, cases=[*map(widened, self.cases)], done=done)

    @property
    def _draws_lengths(self) -> bool:
        return self.device != "cpu" and any(choice.operator == "linear" for choice in self.first_calls)

    def _held_in(self, report: Report) -> dict[str, bool]:
        """For each step in order, whether the report has all that it would give."""
        rows, calls = {row.key: row for row in report.rows if not row.error}, {call.key for call in report.first_calls}
        held = {_HOST: report.host_time is not None} if self.host_time else {}
        for choice in self.cases:
            row = rows.get(choice.key)
            held[str(choice)] = row is not None and set(choice.peers) <= {*row.peers, *row.problems}
        for choice in self.first_calls:
            held[_FIRST_CALL(choice)] = (choice.operator, latency.call_name(choice.benchmark.case)) in calls
        if self._draws_lengths:
            held[_LENGTHS] = latency.RANDOM_LENGTHS in calls
        if model := self.training:  # its contenders are held to each other, so they are measured together
            wanted = {(name, model.layers, model.tokens) for name in model.contenders}
            whole = wanted <= {step.key for step in report.training if not step.error}
            names = [*map(_TRAINING, model.contenders)]
            held |= dict.fromkeys(names, whole and not set(names) & set(report.pending))
        if setting := self.decoding:
            held |= {_DECODING(n): all((way, setting.case(n)) in rows for way in WAYS) for n in setting.batches}
            held |= {_FIRST_TOKEN(way): (way, latency.token_name(setting)) in calls for way in WAYS}
        return held | {_JAX(choice): all(key in rows for key in in_jax.keys(choice)) for choice in self.jax}

    def steps(self, report: Report, clock: Clock) -> Iterator[str]:
        """Fills in the report, and yields a description of each step as it starts."""
        report.pending = list(dict.fromkeys([*report.pending, *self.names]))
        report.complete = False
        with contextlib.closing(self._steps(report, clock)) as steps:
            for step in steps:
                if time.monotonic() >= self.deadline:
                    break
                yield step
        report.complete = not report.pending

    def _steps(self, report: Report, clock: Clock) -> Generator[str, None, None]:
        def due(name: str) -> bool:
            return name not in self.done

        if self.host_time and due(_HOST):  # first, so that it does not depend on what else the run holds
            yield _HOST
            with _step(report, _HOST):
                report.host_time = latency.host_time(self.device)
        if cases := [choice for choice in self.cases if due(str(choice))]:
            yield from (self._overlap if self.overlapped and self.jobs > 1 else self._time_cases)(cases, report, clock)
        yield from self._first_calls([choice for choice in self.first_calls if due(_FIRST_CALL(choice))], report)
        if self._draws_lengths and due(_LENGTHS):
            yield _LENGTHS
            with _step(report, _LENGTHS):
                _put(report.first_calls, [latency.random_lengths(self.device)])
        for contender in self.training.contenders if self.training else ():
            if self.training and due(step := _TRAINING(contender)):
                yield step
                with _step(report, step):
                    _put(report.training, [self.training.measure(contender)])
        if self.decoding:
            yield from self._decode(self.decoding, report, clock, has_roofs=bool(cases))
        for choice in self.jax:
            if due(step := _JAX(choice)):
                yield step
                with _step(report, step):
                    _put_rows(report, in_jax.measure(choice, self.device))

    def _first_calls(self, choices: Sequence[Choice], report: Report) -> Iterator[str]:
        pool = ThreadPoolExecutor(_FIRST_CALLS_AT_ONCE)
        try:
            calls = [pool.submit(latency.first_call, choice, self.device) for choice in choices]
            for choice, call in zip(choices, calls, strict=True):
                yield (step := _FIRST_CALL(choice))
                with _step(report, step):
                    _put(report.first_calls, [call.result()])
        finally:
            pool.shutdown(cancel_futures=True)

    def _decode(self, setting: Decoding, report: Report, clock: Clock, has_roofs: bool) -> Iterator[str]:
        for batch in setting.batches:
            if (step := _DECODING(batch)) not in self.done:
                yield step
                with _step(report, step):
                    if not has_roofs:
                        self._roofs(report, clock)
                        has_roofs = True
                    _put_rows(report, setting.measure(batch, clock, self.audited))
        for way in WAYS:
            if (step := _FIRST_TOKEN(way)) not in self.done:
                yield step
                with _step(report, step):
                    _put(report.first_calls, [latency.first_token(way, setting)])

    def _roofs(self, report: Report, clock: Clock) -> None:
        """A file keeps the first roofs that were whole, so that all its shares are of the same ones."""
        roofs = measure_roofs(clock, self.device)
        for sitting in report.resumed[-1:]:
            sitting.roofs = roofs
        if not (report.resumed and report.roofs.bandwidth and report.roofs.flops):
            report.roofs = roofs

    def _overlap(self, cases: list[Choice], report: Report, clock: Clock) -> Iterator[str]:
        yield "roofs"
        self._roofs(report, clock)
        jobs = memory.processes(self.jobs, memory.free_bytes())
        for row in overlap(cases, self.device, jobs, self.audited, self.deadline):
            with _step(report, step := " ".join(row.key)):
                _put_rows(report, [row])
            yield step

    def _time_cases(self, cases: list[Choice], report: Report, clock: Clock) -> Iterator[str]:
        with private_inductor_cache() as cache:
            waiting = cases
            while waiting and (ready := (yield from self._compile(waiting, cache))):
                if waiting is cases:
                    yield "roofs"
                    self._roofs(report, clock)
                for choice in (choice for choice in waiting if choice in ready):
                    yield (step := str(choice))
                    torch.cuda.empty_cache()  # the last case's graphs hold their memory until then
                    what = choice.entry, choice.benchmark, choice.peers
                    with _step(report, step):
                        row = time_case(*what, clock, self.device, ready[choice], self.audited, choice.ruled)
                        _put_rows(report, [row])
                waiting = [choice for choice in waiting if choice not in ready]

    def _compile(self, cases: list[Choice], cache: Path) -> Generator[str, None, dict[Choice, dict[str, str]]]:
        """Returns the cases that are ready, with their faults. Under a deadline they may be only some."""
        if self.jobs <= 1:
            return {choice: {} for choice in cases}
        now, ready = time.monotonic(), {}
        until = now + _COMPILING_SHARE * (self.deadline - now)
        jobs = memory.processes(self.jobs, memory.free_bytes())
        for choice, faults in warm(cases, self.device, jobs, cache, until):
            ready[choice] = faults
            yield f"compiling in {jobs} processes"
        return ready


@contextlib.contextmanager
def _step(report: Report, name: str) -> Iterator[None]:
    """An exception is the step's problem. Either way the step has been taken, unless it was interrupted."""
    try:
        yield
        report.problems.pop(name, None)
    except Exception as error:
        report.problems[name] = describe(error)
    report.pending = [each for each in report.pending if each != name]


def _put(results: list[T], new: Iterable[T]) -> None:
    """Each takes the place of an earlier result for the same thing."""
    results[:] = ({each.key: each for each in results} | {each.key: each for each in new}).values()


def _put_rows(report: Report, rows: Iterable[Row]) -> None:
    """The operators' cases come first, in the library's order, and a sweep's last, by group and size."""
    _put(report.rows, [replace(row, sitting=len(report.resumed)) for row in rows])
    places = {choice.key: place for place, choice in enumerate(select())}
    groups = {name: len(places) + 1 + place for place, name in enumerate(GROUPS)}

    def order(row: Row) -> tuple[int, int]:
        return (places.get(row.key, len(places)), 0) if row.seed is None else (groups.get(row.group, 0), row.flops)

    report.rows.sort(key=order)
