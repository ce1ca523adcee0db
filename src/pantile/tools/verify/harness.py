"""Runs every check of every operator: what `pantile verify` reports."""

from __future__ import annotations

import contextlib
import importlib.util
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from typing import Literal

from pantile import targets
from pantile.backends import device
from pantile.ops._registry import Entry, entries
from pantile.testing import data
from pantile.testing.accuracy import Comparison
from pantile.tools import pool
from pantile.tools.verify import ahead, faults, gradients, jax_bridge, jax_checks, memory, probes
from pantile.tools.verify.faults import Check, Machine, Skipped
from pantile.tpu import OutsideSubset

MODES = ("gpu", "simulator", "interpreter")
LEVELS = ("demo", "quick", "full")
"""The first is the simulator's quick level, wherever it runs."""

FRAMEWORKS = {"torch": faults.checks, "jax": jax_checks.checks}

Plan = list[tuple[Entry, Check]]

_QUICK_PROCESSES = 4  # on a GPU. Its kernels are soon compiled, and more would only take memory


@dataclass(frozen=True)
class Result:
    """The outcome of one check. `message` says why it failed, or what was skipped."""

    operator: str
    kind: str
    case: str
    status: Literal["passed", "failed", "skipped"]
    comparisons: tuple[Comparison, ...] = ()
    message: str = ""
    seconds: float = 0.0


def find_machine(mode: str, target: str = "sm_90a", framework: str = "torch") -> Machine:
    if mode not in MODES:
        raise ValueError(f"mode must be one of {', '.join(MODES)}, got {mode!r}")
    has_torch = importlib.util.find_spec("torch") is not None
    on_gpu = mode == "gpu" and has_torch and data.import_torch().cuda.is_available()
    if framework == "jax":
        if reason := jax_bridge.why_unusable(mode == "gpu"):
            raise RuntimeError(f"cannot verify through JAX: {reason}")
    elif mode == "gpu" and not on_gpu:
        raise RuntimeError("verifying on a GPU needs one, and a CUDA build of PyTorch")
    return Machine(mode, targets.find(target).name, "cuda" if on_gpu else "cpu" if has_torch else None, framework)


def run(entry: Entry, check: Check, machine: Machine) -> Result:
    """Makes one check. Whatever it raises is its failure."""
    start = time.perf_counter()
    result = partial(Result, entry.name, check.kind, check.name)
    try:
        with machine.running():
            comparisons = tuple(check.run(entry, machine) or ())
        if machine.device == "cuda":
            machine.torch().cuda.synchronize()
    except Skipped as reason:
        return result("skipped", message=str(reason))
    except OutsideSubset as reason:
        return result("skipped", message=reason.message)
    except Exception as error:
        if machine.mode == "gpu" and memory.is_exhausted(error):
            return result("skipped", message=memory.DOES_NOT_FIT)
        message = str(error) if isinstance(error, AssertionError) else f"{type(error).__name__}: {error}"
        return result("failed", (), message, time.perf_counter() - start)
    failed = "; ".join(str(comparison) for comparison in comparisons if not comparison.passed)
    note = "gradients were skipped: they need PyTorch" if comparisons and machine.device is None else ""
    return result("failed" if failed else "passed", comparisons, failed or note, time.perf_counter() - start)


def plan(
    names: Iterable[str], mode: str, level: str = "quick", framework: str = "torch", thorough: bool = False
) -> Plan:
    """What `verify` checks. The operators alternate, so that processes seldom compile the same kernel at once."""
    if framework not in FRAMEWORKS:
        raise ValueError(f"framework must be one of {', '.join(FRAMEWORKS)}, got {framework!r}")
    if level not in LEVELS:
        raise ValueError(f"level must be one of {', '.join(LEVELS)}, got {level!r}")
    by_operator = []
    for entry in entries(names):
        more = (*probes.checks(entry, mode), *gradients.checks(entry)) if thorough and framework == "torch" else ()
        checks = FRAMEWORKS[framework](entry, "simulator" if level == "demo" else mode, level == "full")
        by_operator.append([(entry, check) for check in (*checks, *more)])
    return [each for turn in zip_longest(*by_operator) for each in turn if each]


def _is_fit(machine: Machine) -> bool:
    """Whether this process can go on. A fault on a GPU spoils it."""
    try:
        if machine.device == "cuda":
            machine.torch().cuda.synchronize()
            machine.torch().cuda.empty_cache()
        elif machine.mode == "gpu":
            jax_bridge.import_jax().numpy.zeros(1).block_until_ready()
    except RuntimeError:
        return False
    return True


def _work(
    planned: Callable[[], Plan], numbers: Sequence[int], machine: Machine, share: int, at: int
) -> tuple[Result, bool]:
    if share:
        memory.hold_to(share)
    result = run(*planned()[numbers[at]], machine)
    if machine.device is not None:
        machine.torch().set_num_threads(1)
    return result, _is_fit(machine)


def _rehearse(planned: Callable[[], Plan], number: int) -> None:
    entry, check = planned()[number]
    check.run(ahead.without_formulas(entry), Machine("interpreter", "", "cpu"))


def _results(
    planned: Callable[[], Plan], numbers: Sequence[int], machine: Machine, jobs: int, share: int
) -> Iterator[tuple[int, Result]]:
    """Makes these checks in `jobs` processes, each held to `share` bytes of the GPU, or with no jobs here."""
    checks, waiting = planned(), list(numbers)
    while waiting and not jobs:
        number = waiting.pop(0)
        yield number, run(*checks[number], machine)
        jobs = 0 if _is_fit(machine) else 1
    work, patience = partial(_work, planned, waiting, machine, share), 120 if machine.mode == "gpu" else 1800
    for at, outcome in pool.share(work, len(waiting), jobs, patience):
        entry, check = checks[waiting[at]]
        failure = partial(Result, entry.name, check.kind, check.name, "failed", ())
        yield waiting[at], failure(outcome) if isinstance(outcome, str) else outcome


def verify(
    names: Iterable[str] | None = None,
    *,
    mode: str,
    target: str = "sm_90a",
    level: str = "quick",
    jobs: int = 1,
    framework: str = "torch",
    thorough: bool = False,
    isolated: bool = True,
) -> Iterator[Result]:
    """Checks the named operators, or all, and yields each result when it is known. `thorough` adds the slow ones.

    With several `jobs` the checks are shared among processes, and come back in any order. With one, or unless
    `isolated`, they run here until a fault on the GPU makes another process necessary. Only as many processes use a
    GPU as its free memory has room for, and the others compile for them. A check that runs out of memory beside
    others is made again alone.
    """
    machine = find_machine(mode, target, framework)
    planned = partial(plan, tuple(entry.name for entry in entries(names)), mode, level, framework, thorough)
    numbers, free = range(len(planned())), memory.free_bytes() if mode == "gpu" else None
    most = jobs if level == "full" or free is None else min(jobs, _QUICK_PROCESSES)
    users = memory.processes(most, free) if isolated else 1
    share, here, crowded = (free or 0) // users if users > 1 else 0, jobs <= 1 or not isolated, []
    with contextlib.ExitStack() as stack:
        if free is not None and framework == "torch":
            gpu = device.devices()[machine.torch().cuda.current_device()].target
            stack.enter_context(ahead.compiling(partial(_rehearse, planned), len(numbers), gpu, jobs - users))
        for number, result in _results(planned, numbers, machine, 0 if here else users, share):
            if share and result.message == memory.DOES_NOT_FIT:
                crowded.append(number)
            else:
                yield result
    yield from (result for _, result in _results(planned, crowded, machine, 1, 0))
