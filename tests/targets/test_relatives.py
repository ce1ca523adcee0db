"""Chips that borrow a target's lowering, and what sets gfx90a apart from later chips."""

import inspect
import re
from dataclasses import replace

import numpy as np
import pytest
from tests.compiler.kernels import gemm

import pantile as pt
from pantile import ops
from pantile.ops._registry import entries
from pantile.runtime.inspection import compile_call
from pantile.targets import RELATIVES, TARGETS, amd, nvidia
from pantile.targets.occupancy import occupancy
from pantile.testing.data import dense_strides

LARGE = pt.TensorSpec((8192, 8192), pt.bfloat16)
UNKNOWN = {"sm_104": nvidia.nearest(104, 227 << 10), "sm_130": nvidia.nearest(130, 99 << 10)}
CRAMPED = nvidia.nearest(130, 80 << 10)


def slow_but(quick, names):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]


def linear(target):
    (kernel,) = compile_call(ops.linear, LARGE, LARGE, target=target)
    return kernel


def with_large_tiles(target):
    schedule = pt.Schedule(tile={"m": 128, "n": 256, "k": 64}, warps=8, stages=2)
    return gemm.using(schedule).compile(LARGE, LARGE, target=target)


@pytest.mark.parametrize("name", slow_but({"sm_110", "sm_121"}, ["sm_107", "sm_110", "sm_121"]))
def test_blackwells_relatives_keep_setmaxnreg(name):
    kernel = with_large_tiles(name)
    assert kernel.target.architecture == f"{name}a" and "USETMAXREG" in kernel.assembly
    assert (kernel.resources.registers, kernel.resources.spill_bytes, kernel.resources.notices) == (168, 0, ())


@pytest.mark.parametrize("name", slow_but({"sm_130"}, UNKNOWN))
def test_an_unknown_chip_has_no_producer_to_take_its_registers(name):
    kernel = with_large_tiles(UNKNOWN[name])
    assert not kernel.target.has_tma and kernel.lowered_program.launch.threads == 256
    assert kernel.resources.registers > 168 and kernel.resources.spill_bytes == 0


def test_an_unknown_chips_lowering_multiplies():
    x, weight = (np.random.default_rng(seed).integers(-3, 4, (136, 200)).astype(np.float16) for seed in (0, 1))
    with pt.simulate(replace(CRAMPED, multiprocessors=1)):
        np.testing.assert_array_equal(ops.linear(x, weight), x.astype(np.float64) @ weight.T)


@pytest.mark.slow
@pytest.mark.parametrize("entry", [entry for entry in entries() if entry.benchmarks], ids=lambda entry: entry.name)
@pytest.mark.parametrize("target", [*UNKNOWN.values(), CRAMPED], ids=[*UNKNOWN, "80 KiB"])
def test_an_unknown_chip_holds_every_operator(target, entry):
    case = max(entry.benchmarks, key=lambda benchmark: (benchmark.quick, benchmark.flops)).case
    specs = {
        name: pt.TensorSpec(x.shape, x.dtype or case.dtype, dense_strides(x.shape, x.order))
        for name, x in case.specs.items()
    }
    call = inspect.signature(entry.function, follow_wrapped=False).bind(**specs, **case.options)
    backward = any(benchmark.backward for benchmark in entry.benchmarks)
    for kernel in compile_call(entry.function, *call.args, **call.kwargs, target=target, backward=backward):
        assert kernel.resources.shared_bytes <= target.shared_bytes and kernel.resources.spill_bytes <= 64, kernel


@pytest.mark.parametrize("name", slow_but({"gfx1102"}, amd.RELATIVES))
def test_amd_relatives_are_compiled_for_their_own_names(name):
    kernel = linear(name)
    assert kernel.target.name == {"gfx11": "gfx1100", "gfx12": "gfx1201"}[name[:5]]
    assert f"amdhsa--{name}" in kernel.assembly and "v_wmma" in kernel.assembly
    assert kernel.resources.spill_bytes == 0
    # With no LDS and one wave a block, only the register file limits the waves of a SIMD. The compiler knows its size.
    waves = occupancy(RELATIVES[name], 32, kernel.resources.registers, 0).warps // 4
    assert min(waves, 8) == int(re.search(r"; Occupancy: (\d+)", kernel.assembly)[1])  # LDS allows 8


def small_gradients():
    random = np.random.default_rng(0)
    small = (random.integers(-1023, 1024, (40, 48)) * 2.0**-24).astype(np.float16)  # every one is subnormal
    return small, (random.integers(-3, 4, (24, 48)) * 256).astype(np.float16)


@pytest.mark.parametrize("order", [1, -1])
def test_gfx90a_keeps_float16_subnormals(order):
    x, weight = small_gradients()[::order]
    with pt.simulate("gfx90a"):
        got = ops.linear(x, weight)
    np.testing.assert_array_equal(got, (x.astype(np.float64) @ weight.T).astype(np.float16))


def test_gfx90a_keeps_small_probabilities():
    """Each of the later keys weighs exp(-12), which is subnormal in float16, and only their values are not zero."""
    q, k, v = (np.zeros((1, 64, 1, 16), np.float16) for _ in range(3))
    q[..., 0], k[0, 0, 0, 0], v[0, 1:] = 4, 12, 1024
    with pt.simulate("gfx90a"):
        got = ops.attention(q, k, v)
    np.testing.assert_allclose(got, 63 * 1024 * np.exp(-12), rtol=0.01)


def test_the_simulator_flushes_as_gfx90as_float16_mfma_does():
    target = TARGETS["gfx90a"]
    native = replace(target.mma[0], name="v_mfma_f32_16x16x16f16", widened=False)
    with pt.simulate(replace(target, mma=(native,))):
        assert not ops.linear(*small_gradients()).any()


@pytest.mark.parametrize(("name", "nanoseconds"), [("gfx90a", 40), ("gfx942", 10), ("gfx1100", 10), ("gfx1151", 10)])
def test_the_clock_counts_nanoseconds(name, nanoseconds):
    @pt.kernel("n -> n", threads=64)
    def now(x, y):
        y[pt.thread.id()] = pt.thread.clock()

    source = now.compile(pt.TensorSpec((64,), pt.int64), target=name).source
    assert re.search(r"(?:memrealtime\(\)|0x83\)) \* (\d+)", source)[1] == str(nanoseconds)
