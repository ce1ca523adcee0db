"""Large operators inside `jax.jit`, against themselves under PyTorch, and attention against JAX's cuDNN.

All share one clock: the wall time of a lap of queued calls, long enough that starting and ending it do not count.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from pantile.bench.results import OURS, Row, describe
from pantile.ops._registry import Benchmark, Function
from pantile.testing import timing
from pantile.testing.accuracy import compare
from pantile.testing.data import make_inputs
from pantile.tools.bench.cases import as_job, make_gradients
from pantile.tools.bench.selection import CUDNN, PYTORCH, Choice
from pantile.tools.verify.jax_bridge import import_jax

CALLS = 16  # in one jitted program, so that the host keeps ahead of the GPU
LAP_SECONDS = 0.08
REST = 0.015  # seconds between laps: without it, one implementation's heat slows the next
PEER_TOLERANCE = 0.03  # of the largest value: bfloat16's rounding is well inside it, and a wrong mask far outside

_GROUPS = {PYTORCH: "JAX against PyTorch", CUDNN: "JAX against cuDNN"}


def _named(case: str, peer: str) -> str:
    return f"{case}, {_GROUPS[peer]}"


def plain_name(row: Row) -> str:
    """The name that a row's case has outside JAX."""
    return row.case.removesuffix(f", {row.group}") if row.group in _GROUPS.values() else row.case


def keys(choice: Choice) -> list[tuple[str, str]]:
    """Those of the rows that a case gives."""
    return [(choice.operator, _named(choice.benchmark.name, peer)) for peer in choice.peers]


def _cudnn(q: Any, k: Any, v: Any, causal: bool = False) -> Any:
    return import_jax().nn.dot_product_attention(q, k, v, is_causal=causal, implementation="cudnn")


def _jitted(function: Function, benchmark: Benchmark, gradients: Sequence[Any], arrays: dict[str, Any]) -> Function:
    """Queues CALLS jobs. Each has parameters of its own and is returned, so XLA can neither merge nor drop any."""
    jax = import_jax()

    def outputs(*values: Any) -> Any:
        return jax.tree.leaves(function(**dict(zip(arrays, values, strict=True)), **benchmark.case.options))

    def job(incoming: Any, values: Any) -> Any:
        return jax.vjp(outputs, *values)[1](incoming) if benchmark.backward else outputs(*values)

    arguments = [(list(gradients), list(arrays.values()))] * CALLS
    return partial(jax.jit(lambda sets: [job(*each) for each in sets]), arguments)


def _lap(queue: Function, wait: Callable[[Any], object]) -> timing.Replay:
    def seconds(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count - 1):
            queue()
        wait(queue())
        return (time.perf_counter() - start) / count

    least = min(seconds(1), seconds(2))

    def lap() -> float:
        nonlocal least  # a card that was busy at first would leave the laps short
        taken = seconds(math.ceil(LAP_SECONDS / least))
        least = min(least, taken)
        return taken / CALLS

    return lap


def _differences(results: Sequence[Any], expected: Sequence[torch.Tensor], share: float | None = None) -> str:
    """Those results that are further than a rounding step, or than this share of the largest value."""
    wrong = []
    for number, (y, theirs) in enumerate(zip(import_jax().block_until_ready(results), expected, strict=True)):
        found = compare(f"result {number}", torch.from_dlpack(y), theirs)  # type: ignore[attr-defined]
        found = found if share is None else replace(found, bound=share * float(theirs.abs().max()))
        wrong += [] if found.passed else [str(found)]
    return "; ".join(wrong)


def prepare(choice: Choice, device: str, row: Row) -> dict[str, timing.Replay]:
    """Compiles, checks and warms each implementation. Its lap gives its seconds a call, or the row says why not."""
    jax, entry, benchmark = import_jax(), choice.entry, choice.benchmark

    def settle(_: object = None) -> None:
        if device != "cpu":
            torch.cuda.synchronize()

    tensors = make_inputs(benchmark.case, device)
    gradients = make_gradients(entry, benchmark, tensors)
    job = partial(as_job(entry.function, benchmark), *gradients, **tensors)
    expected = jax.tree.leaves(job())
    settle()
    # Both frameworks read the very same memory.
    shared = [*map(jax.numpy.from_dlpack, gradients)], {name: jax.numpy.from_dlpack(x) for name, x in tensors.items()}
    ours = _jitted(entry.function, benchmark, *shared)
    if wrong := _differences(ours()[-1], expected):
        row.error = f"wrong result, beside the one under PyTorch: {wrong}"
        return {}
    settle()
    laps = {OURS: _lap(ours, jax.block_until_ready)}
    laps[PYTORCH] = _lap(lambda: [job() for _ in range(CALLS)], settle)
    if CUDNN in choice.peers:
        try:
            theirs = _jitted(_cudnn, benchmark, *shared)
            if wrong := _differences(theirs()[-1], expected, PEER_TOLERANCE):
                row.problems[CUDNN] = f"disagrees ({wrong})"
            else:
                settle()
                laps[CUDNN] = _lap(theirs, jax.block_until_ready)
        except Exception as error:
            row.problems[CUDNN] = f"failed ({describe(error)})"
    return laps


def measure(choice: Choice, device: str) -> list[Row]:
    """A row for each peer, so that each of the two comparisons has its own ratios and its own mean.

    Never raises: a wrong result or a failure of ours is the rows' error, and cuDNN's is one of its row's problems.
    """
    each, timings, rows = choice.benchmark, {}, []
    shared = Row(choice.operator, each.name, "", each.bound, each.flops, each.bytes)
    try:
        timings = timing.interleave(partial(time.sleep, REST), prepare(choice, device, shared))
    except Exception as error:
        shared.error = describe(error)
    if OURS in timings:
        shared.seconds, shared.spread = timings[OURS].seconds, timings[OURS].spread
    for peer in choice.peers:
        row = replace(shared, case=_named(each.name, peer), group=_GROUPS[peer])
        row.problems = {name: problem for name, problem in shared.problems.items() if name == peer}
        row.peers = {name: found.seconds for name, found in timings.items() if name == peer}
        rows.append(row)
    return rows
