"""Each target's matrix instructions and shared-memory layouts, in the simulator."""

from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np
import pytest

import pantile as pt
from pantile.backends.simulation import Simulation, entered
from pantile.compiler.layout import swizzles
from pantile.ir.layout import Layout, registers, threads
from pantile.ir.shared_tile import SharedTile
from pantile.ops._registry import Case, entries
from pantile.runtime.inspection import observe
from pantile.targets import TARGETS, amd
from pantile.testing import accuracy, data
from pantile.tools.verify import harness


@pt.kernel("m k, k n -> m n: result")
def gemm(a, b, c, *, result):
    m, n = pt.tile("m n")
    acc = pt.zeros((m, n), result)
    for k in pt.steps("k"):
        acc = pt.dot(a[m, k], b[k, n], acc)
    c[m, n] = acc


def instructions():
    for target in amd.TARGETS:
        for each in target.mma:
            yield pytest.param(target, each, id=f"{target} {each.name}")


def one_step(instruction):
    """A GEMM for which this instruction is the best that fits, and its operands."""
    k, random = instruction.shape[2], np.random.default_rng(0)
    shapes = zip(((40, 2 * k), (2 * k, 24)), instruction.dtypes)
    a, b = (random.integers(-3, 4, shape).astype(dtype.numpy) for shape, dtype in shapes)
    kernel = gemm.using(pt.Schedule(tile={"m": 32, "n": 32, "k": k}, warps=2))
    return kernel, a, b, pt.float32 if instruction.dtypes[0].is_float else pt.int32


@pytest.mark.parametrize(("target", "instruction"), list(instructions()))
def test_amd_instructions_multiply(target, instruction):
    kernel, a, b, result = one_step(instruction)
    with pt.simulate(target), observe() as launches:
        got = kernel(a, b, result=result)
    assert instruction.name in launches[0].lowered
    np.testing.assert_array_equal(got, a.astype(np.float64) @ b.astype(np.float64))


@pytest.mark.slow
@pytest.mark.parametrize(("target", "instruction"), list(instructions()))
def test_amd_instructions_assemble(target, instruction):
    kernel, a, b, result = one_step(instruction)
    assert instruction.name in kernel.compile(a, b, result=result, target=target).assembly


def test_a_swizzle_is_found_for_narrow_accesses():
    """Sixteen lanes write 8 bytes of sixteen rows, and the usual swizzle has only eight places for them."""
    target, tile = TARGETS["gfx942"], SharedTile.swizzled(pt.bfloat16, (16, 32), 1)
    uses = [swizzles.Use(Layout.of([threads(16, 1)], [registers(4, 1), threads(4, 16), registers(2, 4)]), False)]
    better = swizzles.improve(tile, uses, target)
    assert (swizzles.conflicts(tile, uses, target), swizzles.conflicts(better, uses, target)) == (8, 0)
    offsets = better.offsets(np.moveaxis(np.indices(tile.shape), 0, -1))
    assert sorted(offsets.ravel()) == list(range(0, tile.bytes, 2))
    assert better.piece == 4 and (np.diff(offsets.reshape(-1, 4)) == 2).all()
    assert swizzles.improve(tile, uses, TARGETS["sm_80"]) == tile


CALLS = {
    "linear": Case("", {"x": (256, 128), "weight": (256, 128)}),
    "attention": Case("", dict.fromkeys("qkv", (1, 128, 1, 128))),
}
MAIN_KERNELS = {"product", "attention", "attention_backward"}
OTHERS = [pytest.param(name, marks=pytest.mark.slow) for name in ("gfx90a", "gfx950", "gfx1201")]


@pytest.mark.parametrize("operator", CALLS)
@pytest.mark.parametrize("name", ["gfx942", *OTHERS])
def test_main_kernels_have_no_bank_conflicts(name, operator):
    (entry,), conflicts = entries([operator]), defaultdict(Counter)
    with entered(Simulation(replace(TARGETS[name], multiprocessors=1), 0, conflicts)):  # so, the largest tiles
        comparisons = accuracy.measure(entry, data.make_inputs(CALLS[operator], "cpu"), {}, operator == "attention")
    assert all(comparison.passed for comparison in comparisons)
    main = {kernel: lines for kernel, lines in conflicts.items() if kernel in MAIN_KERNELS}
    assert main and not any(main.values()), main


def assert_verified(names, target, level):
    results = list(harness.verify(names, mode="simulator", target=target, level=level))
    assert [f"{r.operator}, {r.kind}, {r.case}: {r.message}" for r in results if r.status == "failed"] == []
    assert any(r.comparisons for r in results)


@pytest.mark.parametrize("target", ["sm_80", "sm_120", "gfx942", "gfx1100"])
def test_a_sample_of_each_family(target):
    assert_verified(["linear", "rms_norm"], target, "quick")


@pytest.mark.slow
@pytest.mark.parametrize("operator", [entry.name for entry in entries()])
@pytest.mark.parametrize("target", TARGETS)
def test_every_operator_on_every_target(target, operator):
    assert_verified([operator], target, "full")
