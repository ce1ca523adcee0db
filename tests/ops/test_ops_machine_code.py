"""What the main schedules compile to for Hopper. No GPU is needed."""

import re

import pytest

import pantile as pt
from pantile.ops._registry import entries
from pantile.runtime.inspection import compile_call
from pantile.testing.data import dense_strides


def build(entry, case, backward):
    specs = [
        pt.TensorSpec(x.shape, x.dtype or case.dtype, dense_strides(x.shape, x.order)) for x in case.specs.values()
    ]
    return compile_call(entry.function, *specs, target="sm_90a", backward=backward, **case.options)


def assert_lean(kernel):
    assert (kernel.resources.spill_bytes, kernel.resources.notices) == (0, ()), kernel


def benchmarks():
    for entry in entries():
        for benchmark in entry.benchmarks:
            yield pytest.param(entry, benchmark, id=f"{entry.name} {benchmark.name}")


@pytest.mark.parametrize(("entry", "benchmark"), list(benchmarks()))
def test_benchmarked_schedules(entry, benchmark):
    kernels = build(entry, benchmark.case, benchmark.backward)
    for kernel in kernels:
        assert_lean(kernel)
        assert kernel.notes == [], kernel
        if kernel.name == "product":
            assert "HGMMA" in kernel.assembly, kernel
            assert "UTMALDG" in kernel.assembly, kernel
    assert re.search(r"LDG\.E\S*\.128|UTMALDG|UBLKCP", kernels[0].assembly), kernels[0]


def test_new_batch_sizes_reuse_the_kernels():
    for entry in entries(["rms_norm", "softmax", "sum", "silu_mul"]):
        first, second = ([k.ir for k in build(entry, entry.shaped(rows, 4096), True)] for rows in (8192, 5001))
        assert first == second, entry.name


@pytest.mark.slow
@pytest.mark.parametrize("entry", entries(), ids=lambda entry: entry.name)
def test_every_case_compiles(entry):
    for case in (*entry.cases, *entry.large_cases):
        for kernel in build(entry, case, case.dtype.is_float):
            assert kernel.resources.notices == (), (case.name, kernel)
