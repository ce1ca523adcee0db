"""Checks and benchmarks fit into a GPU's free memory, and what cannot is skipped."""

import dataclasses
from functools import partial

import pytest
import torch

from pantile import targets
from pantile.bench.results import SKIPPED, Report, Row
from pantile.ops._registry import entries
from pantile.runtime import plans
from pantile.runtime.inspection import observe
from pantile.tools.calls import Call
from pantile.tools.verify import ahead, harness, memory
from pantile.tools.verify.faults import Check, Machine

GIB = 1 << 30


@pytest.mark.parametrize(("free", "expected"), [(0, 1), (6 * GIB, 1), (25 * GIB, 4), (140 * GIB, 16), (None, 16)])
def test_processes_follow_the_free_memory(free, expected):
    assert memory.processes(16, free) == expected


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 4.00 GiB"), "skipped"),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"), "skipped"),
        (RuntimeError("cuModuleLoadData failed: CUDA_ERROR_OUT_OF_MEMORY"), "skipped"),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), "failed"),
        (AssertionError("out of memory"), "failed"),
    ],
)
def test_only_running_out_of_memory_is_skipped(error, status):
    def fail(entry, machine):
        raise error

    assert harness.run(*entries(["add"]), Check("accuracy", "", fail), Machine("gpu", "sm_90a", "cpu")).status == status


def test_a_check_that_was_crowded_out_is_made_again_alone(monkeypatch):
    def share(work, count, jobs, patience):
        calls.append((count, jobs, work.args[-1]))
        for at in range(count):
            result = harness.Result("add", "accuracy", str(work.args[1][at]), "passed")
            crowded = dataclasses.replace(result, status="skipped", message=memory.DOES_NOT_FIT)
            yield at, crowded if result.case == "3" and jobs > 1 else result

    calls, total = [], len(harness.plan(["add"], mode="gpu", framework="jax"))
    monkeypatch.setattr(harness, "find_machine", lambda *_: Machine("gpu", "sm_90a", "cpu", "jax"))
    monkeypatch.setattr(memory, "free_bytes", lambda: 14 * GIB)
    monkeypatch.setattr(harness.pool, "share", share)
    results = list(harness.verify(["add"], mode="gpu", jobs=16, framework="jax"))
    assert calls == [(total, 2, 7 * GIB), (1, 1, 0)]
    assert sorted(int(result.case) for result in results if result.status == "passed") == list(range(total))


def test_a_rehearsal_compiles_both_passes_and_runs_nothing(monkeypatch, tmp_path):
    (entry,) = entries(["silu_mul"])
    first = harness.plan(["silu_mul"], "gpu", "demo", "torch", False)[:1]
    monkeypatch.setenv("PANTILE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(plans, "interceptor", None)
    built = []
    monkeypatch.setattr(ahead.compiled, "build", lambda kernels: built.extend(kernels))
    target = dataclasses.replace(targets.find("sm_90a"), multiprocessors=7)  # no other test shares its plans
    with observe() as launches:
        ahead._rehearse(partial(harness._rehearse, lambda: first), target, 0)
    assert not launches
    expected = Call.of(entry, next(case for case in entry.cases if case.quick), True).compile(target)
    assert [kernel.ir for kernel in built] == [kernel.ir for kernel in expected]


def test_a_skipped_benchmark_is_no_failure():
    row = Row("add", "large", "rows", "memory", 1, 1, error=SKIPPED + memory.DOES_NOT_FIT)
    assert not Report({}, rows=[row]).failed
    assert Report({}, rows=[dataclasses.replace(row, error="wrong result")]).failed
