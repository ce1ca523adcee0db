"""FLOPs and bytes, against what can be counted on paper."""

import dataclasses

import numpy as np
import pytest
from tests.compiler.kernels import count

import pantile as pt
from pantile import targets
from pantile.runtime import host
from pantile.runtime.inspection import record_call
from pantile.tools.cli.profiled import CommandLine
from pantile.tools.profile import launches, running, steering, study, work
from pantile.tools.profile.findings import Ceilings, Profile

HOPPER = targets.find("sm_90a")


def spec(*shape, dtype=pt.bfloat16):
    return pt.TensorSpec(shape, dtype)


def recorded(function, *args, **values):
    return launches.of_plan(record_call(function, args, {}, HOPPER, False), values.get)


def counted(function, *args, **values):
    return work.count(recorded(function, *args, **values)[-1])


@pt.kernel("m k, k n -> m n", schedule=pt.Schedule(tile={"m": 128, "n": 64, "k": 64}))
def product(a, b, c):
    m, n = pt.tile("m n")
    acc = pt.zeros((m, n), pt.float32)
    for k in pt.steps("k"):
        acc = pt.dot(a[m, k], b[k, n], acc)
    c[m, n] = pt.exp(acc) + 1


@pt.kernel("m n, m -> m: float32", schedule=pt.Schedule(tile={"n": 64}, split={"n": 1}))
def sum_prefix(x, lengths, total):
    m, acc = pt.index("m"), 0.0
    for n in pt.steps(pt.span("n").narrow(stop=lengths[m])):
        acc += pt.sum(x[m, n])
    total[m] = acc


@pt.kernel("m -> m")
def halve(x, y):
    m = pt.tile("m")
    y[m] = x[m] // 2


@pt.kernel("m n -> m: int32", schedule=pt.Schedule(tile={"n": 64}))
def first_positive(x, found):
    row, column = pt.index("m"), -1
    for n in pt.steps("n"):
        if pt.any(x[row, n] > 0):
            column = n.start
            break
    found[row] = column


@pt.kernel("n -> n", threads=32)
def first_lanes(x, y):
    b, i = pt.index("n"), pt.thread.id()
    if i == 0 and b % 2 == 0:
        y[b] = 3 * x[b] + 1


def test_a_product_counts_only_live_elements():
    m, k, n = 3000, 1000, 200
    found = counted(product, spec(m, k), spec(k, n))
    assert (found.product_flops, found.other_flops, found.product_dtype) == (2 * m * n * k, 2 * m * n, "bfloat16")
    assert found.bytes == 2 * (m * k + k * n + m * n)
    assert found.requested_bytes == 2 * (4 * m * k + 24 * k * n + m * n)
    assert not found.doubts


def test_a_broadcast_tensor_counts_once():
    rows = pt.TensorSpec((256, 64), pt.bfloat16, (0, 1))
    assert counted(product, rows, spec(64, 64)).bytes == 2 * (64 + 64 * 64 + 256 * 64)


def test_lengths_are_read_even_when_an_earlier_kernel_makes_them():
    def call(x, doubled):
        return sum_prefix(x, halve(doubled))

    arguments = spec(3, 4096), spec(3, dtype=pt.int32)
    found = counted(call, *arguments, doubled=np.int32([0, 200, 2000]))
    assert (found.bytes, found.doubts) == (2 * 1100 + 3 * 4 + 3 * 4, [])


def test_lengths_that_are_unknown_are_said_to_be():
    def call(x, long):
        return sum_prefix(x, host.copy(long)[:3])

    launch = recorded(call, spec(3, 4096), spec(1 << 26, dtype=pt.int32))[-1]
    assert launch.unknown == ["lengths"]
    assert "the data decides" in work.count(launch).doubts[0]


def test_a_loop_that_data_ends_is_said_to_be_inexact():
    (launch,) = recorded(first_positive, spec(4, 256))
    assert steering.tensors(launch.kernel.program) == {"x"}
    assert "test_work.py:" in work.count(launch).doubts[0]


def test_a_privatized_histogram_is_steered_by_its_values():
    schedule = pt.Schedule(tile={"n": 256}, warps=2, stages=1, persistent=True, privatize={"counts": 64})
    launch = recorded(count.using(schedule), spec(999, dtype=pt.int32))[-1]
    assert "x" in steering.tensors(launch.kernel.lowered_program)


def test_threads_count_only_where_they_are_active():
    found = counted(first_lanes, spec(10, dtype=pt.float32))
    assert (found.other_flops, found.bytes) == (2 * 5, 2 * 4 * 5)


def test_a_huge_grid_is_scaled_from_a_sample(monkeypatch):
    monkeypatch.setattr(work, "_EFFORT", 1)
    found = counted(first_lanes, spec(1 << 20, dtype=pt.float32))
    assert (found.other_flops, found.doubts) == (1 << 20, ["scaled from 1,024 of 1,048,576 programs"])


@pytest.mark.parametrize(("operator", "most"), [("linear", 1), ("attention", 1.04), ("grouped_matmul", 1)])
def test_mma_flops_agree_with_the_benchmarks(operator, most):
    """Causal attention also computes the far half of each tile on the diagonal."""
    subject = CommandLine(operator, [], None, False, [], None, [], []).subject
    flops = sum(launch.count * work.count(launch).product_flops for launch in running.recorded(subject, HOPPER))
    assert 1 <= flops / subject.benchmark.flops <= most


@pt.kernel("m n -> n: float32", schedule=pt.Schedule(tile={"m": 4, "n": 1024}, warps=4, stages=1))
def column_sum(x, y):
    n = pt.tile("n")
    total = pt.zeros((n,), pt.float32)
    for m in pt.steps("m"):
        total += pt.sum(x[m, n], 0)
    y[n] = total


@pt.kernel("m -> m")
def growing(x, y, steps: int):
    m, length, total = pt.index("m"), 0, 0.0
    for _ in range(steps):
        length = min(length + 1, 3)
        for _ in range(length):
            total += x[m]
    y[m] = total


@pytest.mark.parametrize(("rows", "exact"), [(65_537, True), (2**31 - 7, False)])
def test_a_long_loop_is_counted_without_taking_each_step(rows, exact):
    found = counted(column_sum, spec(rows, 1024))
    assert (found.requested_bytes, not found.doubts) == (2 * rows * 1024 + 4 * 1024, exact)


def test_a_long_loop_that_carries_its_bounds_is_scaled_from_its_first_steps(monkeypatch):
    monkeypatch.setattr(work, "_EFFORT", 100_000)
    found = counted(growing, spec(1, dtype=pt.float32), 10**9)
    assert found.other_flops == 3 * 10**9 - 3 and "some steps" in found.doubts[0]


@pytest.mark.parametrize("parts", [1, 4, 32])
def test_the_sectors_of_a_long_loop_are_those_of_all_its_steps(parts):
    rows = 1 << 20
    kernel = column_sum.using(dataclasses.replace(column_sum.schedule, split={"m": parts}))
    profile = Profile("", HOPPER.name, 132, Ceilings(1, 1, False), "", {})
    list(study.study(profile, recorded(kernel, spec(rows, 1024)), HOPPER, None))
    main = profile.kernels[0]
    (line,) = [line for line in main.lines if "x[m, n]" in line.text]
    assert not main.gaps and main.launches[0].programs == parts
    assert line.costs.sectors == pytest.approx(main.simulated_blocks * rows // parts * 1024 * 2 // 32, rel=1e-3)


def test_a_bare_kernels_backward_pass_is_recorded_if_it_has_one():
    plan = record_call(column_sum, [spec(256, 64)], {}, HOPPER, True)
    assert len(plan.steps) == 2 and [x.shape for x in plan.gradients] == [(256, 64)]
    plan = record_call(first_positive, [spec(4, 256)], {}, HOPPER, True)
    assert len(plan.steps) == 1 and not plan.incoming


def test_a_tensor_larger_than_the_machines_memory_can_be_simulated():
    (launch,) = recorded(column_sum, spec(1 << 28, 1024))
    assert not launch.arguments().tensors["x"][-1].any()
