"""What the main schedules compile to for each target. No GPU is needed."""

import re
from dataclasses import replace

import pytest

import pantile as pt
from pantile.ops._registry import entries
from pantile.targets import TARGETS
from pantile.tools.calls import Call

MAIN_FAMILIES, OTHER_FAMILIES = ("sm_80", "gfx942"), ("sm_120", "gfx1100")
WIDE_LOAD = r"LDG(STS)?\.E\S*\.128|UTMALDG|UBLKCP|global_load_(dwordx4|b128)"
HALF_WIDE_LOAD = r"LDG\.E\S*\.64|global_load_(dwordx2|b64)"
PER_ITEM = r"q(_rest)? is loaded through registers|a \[\d+, (128|512)\] tile changes layout"
"""Paged attention gathers its queries and scatters its results, outside its loop over the keys."""
CROSSINGS = {
    "mix_vector": 2,
    "solve_chunks": 2,
    "solve_precisely": 3,
    "vector_gradients": 1,
    "scalar_gradients": 1,
    "solve_vector": 1,
    "solve_vector_precisely": 4,
    "vector_delta_gradients": 1,
}
"""The most tiles that change layout in each kernel of linear attention: gates, and the halves of an inverse."""


def build(entry, case, backward, target="sm_90a"):
    return Call.of(entry, case, backward).compile(target)


def variant_of(kernel):
    """The delta rule has a second gradient kernel, for chunks whose keys are much alike."""
    return f"precise {kernel.name}" if "dr_rests" in kernel.program.tensors else kernel.name


def assert_lean(kernel):
    assert kernel.resources.spill_bytes <= SPILLS.get(("sm_90a", variant_of(kernel)), 0), kernel
    assert kernel.resources.notices == (), kernel


def dots_of(kernel):
    return [op for op in kernel.program.body.walk() if op.name == "dot"]


def uses_mma_sync(kernel):
    return kernel.name == "product" and kernel.schedule.warps % 4 != 0


def assert_loads_widely(kernels, wide=WIDE_LOAD):
    """A depthwise thread's 4 x 4 sums leave it room for 8 bytes of channels: 36 inputs and 9 taps, each loaded once."""
    if kernels[-1].name == "convolve_depthwise":
        assert len(re.findall(HALF_WIDE_LOAD, kernels[-1].assembly)) == 36 + 9, kernels
    else:
        assert any(re.search(wide, kernel.assembly) for kernel in kernels), kernels


def benchmarks():
    for entry in entries():
        for benchmark in entry.benchmarks:
            marks = () if benchmark.quick else pytest.mark.slow
            yield pytest.param(entry, benchmark, id=f"{entry.name} {benchmark.name}", marks=marks)


@pytest.mark.parametrize(("entry", "benchmark"), list(benchmarks()))
def test_benchmarked_schedules(entry, benchmark):
    kernels = build(entry, benchmark.case, benchmark.backward)
    for kernel in kernels:
        assert_lean(kernel)
        mma_sync = uses_mma_sync(kernel)
        notes = [
            note for note in kernel.slow_paths if kernel.name != "paged_attention" or not re.search(PER_ITEM, note)
        ]
        if kernel.name in CROSSINGS:
            crossings = [note for note in notes if "changes layout" in note][: CROSSINGS[kernel.name]]
            notes = notes[len(crossings) :]
        assert len(notes) == mma_sync, kernel  # such a result crosses shared memory, to be stored in wide pieces
        if kernel.name == "product" and dots_of(kernel):  # a split's second launch only sums
            assert re.search("HMMA" if mma_sync else "[HI]GMMA", kernel.assembly), kernel
            assert "UTMALDG" in kernel.assembly, kernel
    assert_loads_widely(kernels)


def matrix_instruction(target, kernel):
    if target.dialect == "hip":
        return "v_mfma" if target.warp_size == 64 else "v_wmma"
    few_rows = kernel.name == "paged_attention" and all(op.result.shape[0] < 64 for op in dots_of(kernel))
    wgmma = target.has_async_mma and not uses_mma_sync(kernel) and not few_rows
    return r"\b[HQI]GMMA" if wgmma else r"\b[HQI]MMA"


SPILLS = {
    ("sm_80", "attention_backward"): 24,
    ("sm_86", "causal_convolution_backward"): 32,
    ("sm_89", "causal_convolution_backward"): 32,
    ("sm_90a", "attention_backward"): 8,
    ("sm_90a", "vector_gradients"): 56,
    ("sm_90a", "precise scalar_gradients"): 48,
    ("sm_90a", "vector_delta_gradients"): 64,
    ("sm_90a", "precise vector_delta_gradients"): 92,
    ("sm_100", "scaled_gemm"): 32,
    ("sm_103", "scaled_gemm"): 32,
    ("sm_120", "int4_gemm"): 16,
}
"""The most bytes that some benchmarked calls spill."""


def assert_fits(entry, benchmark, name, spills=()):
    target, kernels = TARGETS[name], build(entry, benchmark.case, benchmark.backward, name)
    thin = entry.name == "conv2d" and benchmark.case.specs["x"].shape[1] == 3  # a padded pixel has 8 bytes
    wide = WIDE_LOAD + r"|LDGSTS\.E\S*\.64" * thin
    for kernel in kernels:
        assert kernel.resources.spill_bytes <= dict(spills).get((name, variant_of(kernel)), 0), kernel
        assert kernel.resources.notices == (), kernel
        assert kernel.resources.shared_bytes <= target.shared_bytes, kernel
        if any(op.operands[0].dtype is not pt.float32 for op in dots_of(kernel)):
            assert not any("no matrix instruction" in note for note in kernel.slow_paths), kernel
            assert re.search(matrix_instruction(target, kernel), kernel.assembly), kernel
            assert re.search(wide, kernel.assembly), kernel
    assert_loads_widely(kernels, wide)


def main_benchmark(entry):
    """Of those in the short table, the one with most work."""
    return max(entry.benchmarks, key=lambda benchmark: (benchmark.quick, benchmark.backward, benchmark.flops))


def in_each_family():
    for target in (*MAIN_FAMILIES, *OTHER_FAMILIES):
        for entry in entries():
            quick = target in MAIN_FAMILIES or entry.name in ("matmul", "attention", "rms_norm")
            yield pytest.param(target, entry, id=f"{target}-{entry.name}", marks=() if quick else pytest.mark.slow)


@pytest.mark.parametrize(("target", "entry"), list(in_each_family()))
def test_main_schedules_in_each_family(target, entry):
    backward = target in MAIN_FAMILIES and any(b.backward for b in entry.benchmarks)
    assert_fits(entry, replace(main_benchmark(entry), backward=backward), target)


@pytest.mark.slow
@pytest.mark.parametrize("entry", [e for e in entries() if any(b.backward for b in e.benchmarks)], ids=lambda e: e.name)
@pytest.mark.parametrize("target", OTHER_FAMILIES)
def test_main_gradients_in_the_other_families(target, entry):
    assert_fits(entry, replace(main_benchmark(entry), backward=True), target)


@pytest.mark.slow
@pytest.mark.parametrize(("entry", "benchmark"), list(benchmarks()))
@pytest.mark.parametrize("target", TARGETS)
def test_benchmarked_schedules_on_every_target(target, entry, benchmark):
    assert_fits(entry, benchmark, target, SPILLS)


def test_operands_that_dots_share_hide_their_constants():
    """CUDA 13.0 gave this case's gradient of g random values in the lower half of each warp's rows."""
    (entry,) = entries(["gla"])
    (case,) = [case for case in entry.cases if case.dtype is pt.float16 and "resets" in case.name]
    *_, gradients = build(entry, case, True)
    assert not re.search(r"MOV\S* R\d+, (RZ, RZ, )?0x3c003c00", gradients.assembly)
    assert re.search(r"LOP3\S* U?R\d+, \S+, 0x3c003c00", gradients.assembly)


def test_new_batch_sizes_reuse_the_kernels():
    for entry in entries(["rms_norm", "softmax", "sum", "silu_mul"]):
        first, second = ([k.ir for k in build(entry, entry.shaped(rows, 4096), True)] for rows in (8192, 5001))
        assert first == second, entry.name


@pytest.mark.slow
@pytest.mark.parametrize("entry", entries(), ids=lambda entry: entry.name)
@pytest.mark.parametrize("target", TARGETS)
def test_every_case_compiles(target, entry):
    for case in (*entry.cases, *entry.large_cases):
        for kernel in build(entry, case, case.dtype.is_float and case.gradients, target):
            assert kernel.resources.notices == (), (case.name, kernel)
