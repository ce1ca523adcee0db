"""Checks one case, times it against its baselines, and audits what was timed."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from pantile.bench.results import OURS, PASSED, SKIPPED, Row, describe
from pantile.ops._registry import Benchmark, Entry, Prepared
from pantile.testing.accuracy import measure
from pantile.testing.audit import Auditable, Refused, audit, tensors_in
from pantile.testing.data import make_inputs
from pantile.testing.timing import Clock, Recording, Timing, interleave, private_copy, record
from pantile.tools.bench.agreement import disagreement
from pantile.tools.verify import memory

Tensors = Mapping[str, torch.Tensor]


def make_gradients(entry: Entry, benchmark: Benchmark, tensors: Tensors) -> list[torch.Tensor]:
    """A random gradient for each output, if the case has a backward pass."""
    if not benchmark.backward:
        return []
    make = torch.ones_like if benchmark.root else torch.randn_like
    return [make(out) for out in tensors_in(entry.function(**tensors, **benchmark.case.options))]


def inputs_of(function: Callable[..., Any], benchmark: Benchmark, tensors: Tensors) -> Tensors:
    """The tensors that an implementation takes."""
    return function.inputs(**tensors, **benchmark.case.options) if isinstance(function, Prepared) else tensors


@contextlib.contextmanager
def precision(benchmark: Benchmark) -> Iterator[None]:
    """PyTorch's setting for float32 GEMMs, which Pantile follows too."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high" if benchmark.tf32 else "highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


def empty_row(entry: Entry, benchmark: Benchmark) -> Row:
    sizes = benchmark.flops, benchmark.bytes
    return Row(entry.name, benchmark.name, benchmark.group, benchmark.bound, *sizes, seed=benchmark.seed)


def as_job(function: Callable[..., Any], benchmark: Benchmark, *, everything: bool = False) -> Callable[..., Any]:
    """The whole job, as a function of the outputs' gradients and of the named inputs.

    A job with a backward pass returns the inputs' gradients, and with `everything` the outputs before them.
    """
    options = benchmark.case.options

    def forward(**tensors: torch.Tensor) -> Any:
        return function(**tensors, **options)

    def both(*gradients: torch.Tensor, **tensors: torch.Tensor) -> Any:
        # Fresh leaves tie the backward pass to the stream of this call, as a graph capture needs.
        leaves = {name: t.detach().requires_grad_() for name, t in tensors.items() if t.is_floating_point()}
        outputs = tensors_in(forward(**tensors | leaves))
        found = torch.autograd.grad(outputs, list(leaves.values()), gradients, allow_unused=True)
        return (*outputs, *found) if everything else found

    return both if benchmark.backward else forward


def time_case(
    entry: Entry,
    benchmark: Benchmark,
    peers: Sequence[str],
    clock: Clock,
    device: str,
    faults: Mapping[str, str] | None = None,
    audited: bool = True,
    ruled: bool = True,
) -> Row:
    """Never raises: a wrong result or a failure of ours is the row's error, and a peer's is one of its problems.

    `faults` names implementations that are already known to crash, which are reported and not run. One that the
    audit refuses has failed. Without `ruled`, ours is held to the accuracy rule only if no peer agrees with it.
    """
    row = empty_row(entry, benchmark)
    if faults and OURS in faults:
        row.error = faults[OURS]
        return row
    row.problems = {name: f"failed ({fault})" for name, fault in (faults or {}).items()}
    try:
        with precision(benchmark):
            tensors = make_inputs(benchmark.case, device=device)
            gradients = make_gradients(entry, benchmark, tensors)
            agreeing = _agreeing(row, entry, benchmark, peers, gradients, tensors)
            row.ruled = ruled or not agreeing
            if row.ruled and (wrong := _outside_the_rule(entry, benchmark, tensors)):
                row.error = "wrong result: " + "; ".join(wrong)
                return row
            replays = {OURS: record(clock, as_job(entry.function, benchmark, everything=True), gradients, tensors)}
            for name, (job, given) in agreeing.items():
                with _noted(row, name):
                    replays[name] = record(clock, job, gradients, given)
            timings = interleave(clock.rest, replays)
    except Exception as error:
        row.error = failure(error) if isinstance(error, Refused) or memory.is_exhausted(error) else describe(error)
        return row
    for name, replay in replays.items():
        verdict = None
        if audited and isinstance(clock, Auditable):
            with precision(benchmark):
                verdict = verdict_of(partial(_first_finding, clock, replay, entry.draws))
        enter(row, name, timings[name], verdict, ours=name == OURS)
    return row


def _outside_the_rule(entry: Entry, benchmark: Benchmark, tensors: Tensors) -> list[str]:
    comparisons = measure(entry, tensors, benchmark.case.options, backward=benchmark.backward)
    return [f"{c.name} is off by {c.error:.3g}, over {c.bound:.3g}" for c in comparisons if not c.passed]


def _agreeing(
    row: Row, entry: Entry, benchmark: Benchmark, peers: Sequence[str], gradients: list[torch.Tensor], tensors: Tensors
) -> dict[str, tuple[Callable[..., Any], Tensors]]:
    """The job and the tensors of each peer whose results are near ours. Any other gets a problem in the row."""

    def results(job: Callable[..., Any], given: Tensors) -> list[torch.Tensor]:
        return tensors_in(job(*map(private_copy, gradients), **{name: private_copy(x) for name, x in given.items()}))

    ours, found = results(as_job(entry.function, benchmark, everything=True), tensors), {}
    for name in [name for name in peers if name not in row.problems]:
        with _noted(row, name):
            peer = entry.peers[name]()
            job, given = as_job(peer, benchmark, everything=True), inputs_of(peer, benchmark, tensors)
            if difference := disagreement(results(job, given), ours):
                row.problems[name] = f"disagrees ({difference})"
            else:
                found[name] = job, given
    return found


@contextlib.contextmanager
def _noted(row: Row, peer: str) -> Iterator[None]:
    """An exception is the peer's problem."""
    try:
        yield
    except ImportError as error:
        row.problems[peer] = f"not installed ({error})"
    except NotImplementedError as error:
        row.problems[peer] = f"does not apply ({error})"
    except Exception as error:
        row.problems[peer] = failure(error)


def _first_finding(clock: Auditable, recording: Recording, draws: bool) -> str | None:
    return next((finding.text for finding in audit(clock, recording, known=True, draws=draws)), None)


def failure(error: Exception) -> str:
    """Why a peer has no time."""
    if memory.is_exhausted(error):
        return SKIPPED + memory.DOES_NOT_FIT
    return f"refused ({error})" if isinstance(error, Refused) else f"failed ({describe(error)})"


def verdict_of(find: Callable[[], str | None]) -> str | Refused:
    """Runs an audit, which gives what is amiss or None. One that breaks down is no ground for refusing anyone."""
    try:
        return Refused(text) if (text := find()) else PASSED
    except Exception as error:
        return f"did not finish ({describe(error)})"


def enter(row: Row, name: str, timing: Timing, verdict: str | Refused | None, *, ours: bool) -> None:
    """Puts an implementation's time in the row, where it counts unless the audit refused it."""
    if isinstance(verdict, Refused):
        row.refused[name] = timing.seconds
        if ours:
            row.error = failure(verdict)
        else:
            row.problems[name] = failure(verdict)
        return
    if verdict:
        row.audits[name] = verdict
    if ours:
        row.seconds, row.spread = timing.seconds, timing.spread
    else:
        row.peers[name] = timing.seconds
