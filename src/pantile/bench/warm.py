"""Compiles every contender in parallel processes before the clock starts, through each one's own disk cache."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

import torch

from pantile.bench.cases import as_job, make_gradients
from pantile.bench.selection import Choice
from pantile.testing.data import make_inputs


@contextlib.contextmanager
def private_inductor_cache() -> Iterator[Path]:
    """Gives torch.compile, here and in workers, a cache for this run, so that no earlier run's tuning leaks in."""
    with tempfile.TemporaryDirectory(prefix="pantile-bench-", ignore_cleanup_errors=True) as folder:
        settings = {
            "TORCHINDUCTOR_CACHE_DIR": folder,
            "TORCHINDUCTOR_COMPILE_THREADS": "1",
            "TRITON_CACHE_DIR": os.path.join(folder, "triton"),
        }
        before = {name: os.environ[name] for name in settings if name in os.environ}
        os.environ.update(settings)
        try:
            yield Path(folder)
        finally:
            for name in settings:
                os.environ.pop(name, None)
            os.environ.update(before)


def _run_once(choice: Choice, device: str) -> None:
    entry, benchmark = choice.entry, choice.benchmark
    tensors = make_inputs(benchmark.case, device=device)
    gradients = make_gradients(entry, benchmark, tensors)
    for build in (lambda: entry.function, *(entry.peers[name] for name in choice.peers)):
        with contextlib.suppress(Exception):  # it fails again in the timed run, which reports it
            as_job(build(), benchmark)(*gradients, **tensors)
    del tensors, gradients
    torch.cuda.empty_cache()


def warm(choices: Sequence[Choice], device: str, jobs: int, inductor_cache: Path) -> Iterator[None]:
    """Runs each case once, and yields as each ends. A worker that fails only leaves its compiling for later."""
    slow_first = sorted(choices, key=lambda choice: not choice.benchmark.backward)
    pool = ProcessPoolExecutor(jobs, mp_context=multiprocessing.get_context("spawn"))
    try:
        for _ in as_completed([pool.submit(_run_once, choice, device) for choice in slow_first]):
            yield
    finally:
        pool.shutdown(cancel_futures=True)
    # The workers tuned their kernels on a GPU that they shared. Tuning again on a quiet one is only fair to the peer.
    for verdict in inductor_cache.rglob("*.best_config"):
        verdict.unlink()
