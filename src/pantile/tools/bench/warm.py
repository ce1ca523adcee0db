"""Compiles Pantile and the baselines into their disk caches, in parallel processes, before the clock starts."""

from __future__ import annotations

import contextlib
import math
import os
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import torch

from pantile.bench.results import OURS, describe
from pantile.runtime import workers
from pantile.testing.data import make_inputs
from pantile.tools import pool
from pantile.tools.bench.cases import as_job, inputs_of, make_gradients, precision
from pantile.tools.bench.selection import Choice

_PATIENCE = 150  # seconds for one implementation in one case

NO_WORKERS = {workers.VARIABLE: "0"}
"""For processes that already fill the cores, and should not compile ahead for lengths that no case has."""


@contextlib.contextmanager
def private_inductor_cache() -> Iterator[Path]:
    """Gives torch.compile, here and in workers, a cache for this run, so that no earlier run's tuning leaks in."""
    with tempfile.TemporaryDirectory(prefix="pantile-bench-", ignore_cleanup_errors=True) as folder:
        settings = {
            "TORCHINDUCTOR_CACHE_DIR": folder,
            "TORCHINDUCTOR_COMPILE_THREADS": "1",
            "TRITON_CACHE_DIR": os.path.join(folder, "triton"),
        }
        with pool.environment(settings):
            yield Path(folder)


def run_once(choice: Choice, names: Sequence[str], device: str) -> dict[str, str]:
    """Calls these implementations in turn. Returns the one that faults on the GPU, which spoils this process."""
    entry, benchmark = choice.entry, choice.benchmark
    tensors, gradients = None, None
    for name in names:
        with contextlib.suppress(Exception), precision(benchmark):  # it fails again in the timed run, which reports it
            function = entry.function if name == OURS else entry.peers[name]()
            tensors = tensors or make_inputs(benchmark.case, device=device)
            gradients = gradients or make_gradients(entry, benchmark, tensors)
            as_job(function, benchmark)(*gradients, **inputs_of(function, benchmark, tensors))
        if name == names[-1]:
            tensors = gradients = None
        if problem := fault(device):
            return {name: problem}
    return {}


def _run_once(runs: Sequence[tuple[Choice, str]], device: str, number: int) -> tuple[dict[str, str], bool]:
    choice, name = runs[number]
    faults = run_once(choice, [name], device)
    return faults, not faults


def fault(device: str) -> str | None:
    """Waits for the GPU, and gives back the memory that is not in use."""
    try:
        _wait(device)
    except RuntimeError as error:
        return describe(error)
    return None


def _wait(device: str) -> None:
    if device != "cpu":
        torch.cuda.synchronize()
        torch.cuda.empty_cache()


def warm(
    choices: Sequence[Choice], device: str, jobs: int, cache: Path, until: float = math.inf
) -> Iterator[tuple[Choice, dict[str, str]]]:
    """Runs each case once. As each ends, yields it with the names of those that must not be run again, and why.

    A fault on a GPU spoils its process and a hang blocks it, so in the timed run either would cost every later case.
    Each implementation is a task, so that it alone is blamed. Cases that have not ended by `until` are left out.
    """
    slow_first = sorted(choices, key=lambda choice: not choice.benchmark.backward)
    runs = [(choice, name) for choice in slow_first for name in (OURS, *choice.peers)]
    awaited = Counter(choice for choice, _ in runs)
    faults: dict[Choice, dict[str, str]] = {choice: {} for choice in choices}
    with pool.environment(NO_WORKERS):
        for number, outcome in pool.share(partial(_run_once, runs, device), len(runs), jobs, _PATIENCE, until):
            choice, name = runs[number]
            faults[choice] |= {name: f"while compiling, {outcome}"} if isinstance(outcome, str) else outcome
            awaited[choice] -= 1
            if not awaited[choice]:
                yield choice, faults[choice]
    forget_autotuning(cache)


def forget_autotuning(cache: Path) -> None:
    """Workers tune their kernels on a GPU that they share. Tuning again on a quiet one is only fair to the peer."""
    for verdict in (*cache.rglob("*.best_config"), *cache.rglob("*.autotune.json")):
        verdict.unlink()
