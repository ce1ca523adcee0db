"""Past each limit a kernel is refused before the vendor's compiler starts. Below them, the work grows linearly."""

import contextlib
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

import pantile as pt
from pantile.backends import codegen
from pantile.backends.device import DeviceError
from pantile.ir import limits
from pantile.runtime import kernel as kernel_module
from pantile.targets import TARGETS

ROOT = Path(__file__).parents[2]
X = pt.TensorSpec((4096, 4096), pt.bfloat16)


@pytest.fixture(autouse=True)
def no_machine_code(monkeypatch):
    monkeypatch.setattr(kernel_module, "build", lambda kernels: [kernel.source for kernel in kernels])
    monkeypatch.setattr(codegen, "build", lambda *args: pytest.fail("the vendor's compiler was started"))


@pt.kernel("m n -> m n", schedule=pt.Schedule(tile={"m": 64, "n": 512}, warps=4))
def apply(x, y, *, f):
    m, n = pt.tile("m n")
    y[m, n] = f(x[m, n])


@pt.kernel("m k, k n -> m n")
def matmul(a, b, c):
    m, n = pt.tile("m n")
    acc = pt.zeros((m, n), pt.float32)
    for k in pt.steps("k"):
        acc = pt.dot(a[m, k], b[k, n], acc)
    c[m, n] = acc


def endless_unroll(x):
    return x + len(pt.unroll(range(10**12)))


def nested_unrolls(x):
    for _ in pt.unroll(range(10_000)):
        for _ in pt.unroll(range(10_000)):
            pass
    return x


def endless_comprehension(x):
    return x + sum([0 for _ in range(10**12)])


def many_operations(x):
    for _ in pt.unroll(range(10_000)):
        x = x * x + x * 2
    return x


def many_instructions(x):
    for _ in pt.unroll(range(200)):
        x = pt.exp(x)
    return x


def fib(v, n):
    return v if n < 2 else fib(v, n - 1) + fib(v, n - 2)


def endless_recursion(x):
    return fib(x, 40)


def endless_sum(x):
    return x + sum(range(10**12))


@pytest.mark.parametrize(
    ("function", "message", "line"),
    [
        (endless_recursion, f"limit of {limits.CALLS} calls", "fib(v, n"),
        (endless_sum, f"at most {limits.ITEMS} items", "10**12"),
        (endless_unroll, f"at most {limits.STEPS} items", "10**12"),
        (nested_unrolls, f"limit of {limits.STEPS} steps", "pt.unroll"),
        (endless_comprehension, f"limit of {limits.STEPS} steps", "10**12"),
        (many_operations, f"limit of {limits.OPERATIONS} operations", "x * x"),
        (many_instructions, f"limit of {limits.INSTRUCTIONS} instructions", "pt.exp"),
    ],
)
def test_unrolling(function, message, line):
    with pytest.raises(pt.CompileError, match=message) as caught:
        apply.compile(X, f=pt.function(function), target="sm_90a")
    assert line in caught.value.location.show()


@pytest.mark.parametrize("target", ["sm_80", "sm_90a", "gfx942"])
@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        ({"tile": {"m": 1024, "n": 1024, "k": 16}}, f"elements, and the limit is {limits.ELEMENTS}"),
        ({"tile": {"m": 128, "n": 128, "k": 1 << 20}}, r"\[128, 1048576\] operand takes 268435456 bytes"),
        ({"tile": {"m": 128, "n": 128, "k": 512}, "stages": 4}, "bytes of shared memory"),
        ({"stages": 10**7}, f"stages=10000000 is more than the limit of {limits.STAGES}"),
        ({"group": 10**12}, "group=1000000000000 is more than"),
        ({"warps": 1000}, "warps=1000 is more than"),
    ],
)
def test_schedules(schedule, message, target):
    with pytest.raises(pt.CompileError, match=message):
        matmul.using(pt.Schedule(**schedule)).compile(X, X, target=target)


@pytest.mark.parametrize("target", ["sm_90a", "gfx942"])
def test_a_gemm_that_is_unrolled_too_far(target):
    wide = pt.TensorSpec((4096, 4096), pt.float32)
    schedule = pt.Schedule(tile=dict.fromkeys("mnk", 128), warps=64 // TARGETS[target].warp_size, stages=1)
    with pytest.raises(pt.CompileError, match="32768 multiply-adds") as caught:
        matmul.using(schedule).compile(wide, wide, target=target)
    assert "pt.dot" in caught.value.location.show()


@pytest.mark.parametrize("machine", [contextlib.nullcontext, pt.simulate])
def test_too_many_programs_on_a_cpu(machine):
    @pt.kernel("m n -> ()")
    def each(x, y):
        pt.atomic_add(y, (), x[pt.index("m n")])

    with machine(), pytest.raises(DeviceError, match="2147483648 programs, and the limit is 2147483647"):
        each(np.broadcast_to(np.float32(0), (1 << 16, 1 << 15)))


def test_the_thread_level():
    @pt.kernel("m n -> m n", threads=32)
    def wide(x, y, *, registers, shared):
        staged = pt.thread.shared(shared, pt.float32)
        staged[0] = pt.sum(pt.zeros((registers,), pt.float32) + x[0, 0])
        y[0, 0] = staged[0]

    with pytest.raises(pt.CompileError, match=f"limit of {limits.INSTRUCTIONS} instructions"):
        wide.compile(X, registers=1 << 22, shared=1, target="sm_90a")
    with pytest.raises(pt.CompileError, match="needs 4294967296 bytes of shared memory and sm_90a has 232448"):
        wide.compile(X, registers=2, shared=1 << 30, target="sm_90a")


def test_the_page_states_the_limits():
    page = (ROOT / "docs" / "language.md").read_text()
    for name in ("STEPS", "CALLS", "ITEMS", "OPERATIONS", "INSTRUCTIONS", "MULTIPLY_ADDS", "ELEMENTS", "STAGES"):
        assert f"| {getattr(limits, name):,} |" in page


def calls_made(function):
    """A measure of work that does not depend on the machine."""
    count = 0

    def note(*_):
        nonlocal count
        count += 1

    sys.setprofile(note)
    try:
        function()
    finally:
        sys.setprofile(None)
    return count


KINDS = runpy.run_path(str(ROOT / "tools" / "compile_times.py"))["KINDS"]


@pytest.mark.parametrize("kind", [k if k == "attention" else pytest.param(k, marks=pytest.mark.slow) for k in KINDS])
def test_ten_times_the_kernel_is_about_ten_times_the_work(kind):
    kernel, specs, _ = KINDS[kind]
    kernel.compile(*specs, target="sm_90a", times=2)  # loads the compiler's modules
    one, ten = (calls_made(lambda n=n: kernel.compile(*specs, target="sm_90a", times=n)) for n in (1, 10))
    assert 2 * one < ten < 12 * one
