"""Checks one case, times it against its baselines, and audits what was timed."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from pantile.bench.results import OURS, PASSED, SKIPPED, Row, describe
from pantile.ops._registry import Benchmark, Entry
from pantile.testing.accuracy import measure
from pantile.testing.audit import Auditable, Refused, audit, tensors_in
from pantile.testing.data import make_inputs
from pantile.testing.timing import Clock, Recording, Timing, interleave, record
from pantile.tools.verify import memory


def make_gradients(entry: Entry, benchmark: Benchmark, tensors: Mapping[str, torch.Tensor]) -> list[torch.Tensor]:
    """A random gradient for each output, if the case has a backward pass."""
    if not benchmark.backward:
        return []
    return [torch.randn_like(out) for out in tensors_in(entry.function(**tensors, **benchmark.case.options))]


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
) -> Row:
    """Never raises: a wrong result or a failure of ours is the row's error, and a peer's is one of its problems.

    `faults` names implementations that are already known to crash, which are reported and not run. One that the
    audit refuses has failed.
    """
    row = Row(entry.name, benchmark.name, benchmark.group, benchmark.bound, benchmark.flops, benchmark.bytes)
    if faults and OURS in faults:
        row.error = faults[OURS]
        return row
    row.problems = {name: f"failed ({fault})" for name, fault in (faults or {}).items()}
    try:
        tensors = make_inputs(benchmark.case, device=device)
        comparisons = measure(entry, tensors, benchmark.case.options, backward=benchmark.backward)
        if wrong := [f"{c.name} is off by {c.error:.3g}, over {c.bound:.3g}" for c in comparisons if not c.passed]:
            row.error = "wrong result: " + "; ".join(wrong)
            return row
        gradients = make_gradients(entry, benchmark, tensors)
        job = partial(as_job, benchmark=benchmark, everything=True)
        replays = {OURS: record(clock, job(entry.function), gradients, tensors)}
        tensors = entry.peer_inputs(tensors, benchmark.case.options)
        for name in [name for name in peers if name not in row.problems]:
            try:
                replays[name] = record(clock, job(entry.peers[name]()), gradients, tensors)
            except ImportError as error:
                row.problems[name] = f"not installed ({error})"
            except NotImplementedError as error:
                row.problems[name] = f"does not apply ({error})"
            except Exception as error:
                row.problems[name] = failure(error)
        timings = interleave(clock.rest, replays)
    except Exception as error:
        row.error = failure(error) if isinstance(error, Refused) or memory.is_exhausted(error) else describe(error)
        return row
    for name, replay in replays.items():
        verdict = None
        if audited and isinstance(clock, Auditable):
            verdict = verdict_of(partial(_first_finding, clock, replay, entry.draws))
        enter(row, name, timings[name], verdict, ours=name == OURS)
    return row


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
