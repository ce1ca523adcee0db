"""Divergence, barriers and the checks on plain memory accesses."""

import pickle
from collections import Counter

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

from pantile.ir import integers
from pantile.ir.dtypes import int32
from pantile.ir.errors import Location
from pantile.simulator import SimulationError


def zeros(*shape):
    return np.zeros(shape, np.int32)


def test_loops_and_branches_may_differ_between_threads(kernel):
    out = zeros(80, 3)
    g = kernel(80, out=out)
    count = g.value("variable", 0)

    def body(i, total, last):
        with g.when((i % 2).eq(g.thread % 2)):
            g.do("write", count, g.value("read", count) + 1)
        return [total + g.branch(i < g.thread // 16, lambda: [i], lambda: [100])[0], i]

    total, last = g.loop(g.thread % 7 - 1, [0, -1], body)
    for column, value in enumerate([total, last, g.value("read", count)]):
        g.store("out", g.thread * 3 + column, value)
    g.run()
    for t in range(80):
        steps = range(t % 7 - 1)
        expected = [sum(i if i < t // 16 else 100 for i in steps), max(steps, default=-1), len(steps[t % 2 :: 2])]
        assert out[t].tolist() == expected


def test_division_floors_unless_its_operands_are_assumed_not_negative(kernel):
    g = kernel(1, x=np.array([-7], np.int32), out=(out := zeros(2)))
    g.store("out", 0, g.load("x", 0) // 3)
    g.store("out", 1, g.wrap(integers.assume(g.load("x", 0).value, 0)) // 3)
    g.run()
    assert out.tolist() == [-3, (2**32 - 7) // 3]


def test_warps_of_one_group_can_wait_for_each_other_from_different_places(kernel):
    out = zeros(64)
    g = kernel(64, out=out)
    buffer, at = g.buffer("box", 256)
    with g.when(g.thread < 32):
        g.do("barrier", 1, threads=64)
        g.store_shared(buffer, at + g.thread * 4, g.load_shared(buffer, at + g.thread * 4 + 128) + 1)
    with g.when(g.thread >= 32):
        g.store_shared(buffer, at + g.thread * 4, g.thread)
        g.do("barrier_arrive", 1, threads=64)
    g.do("barrier")
    g.store("out", g.thread, g.value("shuffle", g.load_shared(buffer, at + g.thread * 4), 1, mode="xor"))
    g.run()
    assert out.tolist() == [(t ^ 1) + 33 * (t < 32) for t in range(64)]


def exchange(kernel, between, distance):
    out = zeros(64)
    g = kernel(64, out=out)
    buffer, at = g.buffer("box", 256)
    g.line(1)
    g.store_shared(buffer, at + g.thread * 4, g.thread)
    if between == "shuffle":
        g.value("shuffle", g.thread, 0, mode="index")
    elif between:
        g.do(between)
    g.line(2)
    g.store("out", g.thread, g.load_shared(buffer, at + (g.thread ^ distance) * 4))
    return g, out, buffer, at


@pytest.mark.parametrize(("between", "distance"), [("barrier", 32), ("warp_barrier", 1), (None, 0)])
def test_an_ordered_exchange_passes(kernel, between, distance):
    g, out, *_ = exchange(kernel, between, distance)
    g.run()
    assert out.tolist() == [t ^ distance for t in range(64)]


@pytest.mark.parametrize(("between", "distance"), [(None, 1), ("shuffle", 1), ("warp_barrier", 32)])
def test_an_unordered_exchange_races_even_though_its_result_is_right(kernel, between, distance):
    assert exchange(kernel, between, distance)[0].fails("race") == {1, 2}


def test_refilling_what_others_still_read_races(kernel):
    g, _, buffer, at = exchange(kernel, "barrier", 32)
    g.line(3)
    g.store_shared(buffer, at + g.thread * 4, 0)
    assert g.fails("race") == {2, 3}


@pytest.mark.parametrize(
    ("arrivals", "warp_barrier", "races"), [(64, False, False), (2, True, False), (2, False, True)]
)
def test_an_arrival_releases_only_what_its_thread_has_seen(kernel, arrivals, warp_barrier, races):
    g = kernel(96, out=(out := zeros(1)))
    (buffer, at), (_, signal) = g.buffer("box", 256), g.buffer("signal", 8)
    with g.when(g.thread.eq(0)):
        g.do("mbarrier_init", signal, count=arrivals)
    g.do("barrier")
    with g.when(g.thread.eq(64)):
        g.do("mbarrier_wait", signal, 0)
        g.store("out", 0, g.load_shared(buffer, at + 4 * 37))
    with g.when(g.thread < 64):
        g.store_shared(buffer, at + g.thread * 4, g.thread)
        if warp_barrier:
            g.do("warp_barrier")
        with g.when((g.thread % (64 // arrivals)).eq(0)):
            g.do("mbarrier_arrive", signal)
    if races:
        g.fails("race", "thread 37")
    else:
        g.run()
        assert out[0] == 37


@pytest.mark.parametrize(("threads", "why"), [(48, "the rest of the warp"), (32, "32 of 64 threads")])
def test_a_barrier_that_some_threads_skip_is_a_deadlock(kernel, threads, why):
    g = kernel(64)
    g.line(5)
    with g.when(g.thread < threads):
        g.do("barrier")
    assert g.fails("deadlock", why) == {5}


@pytest.mark.parametrize(("shift", "kind"), [(4, "bounds"), (-4, "bounds"), (2, "alignment"), (0, "unwritten")])
def test_bad_shared_reads(kernel, shift, kind):
    g = kernel(32)
    g.buffer("around", 4096)
    buffer, at = g.buffer("box", 128, offset=1024)
    g.line(4)
    g.load_shared(buffer, at + g.thread * 4 + shift)
    assert g.fails(kind) == {4}


def test_a_buffer_that_another_overlaid_is_unwritten(kernel):
    g = kernel(32)
    (first, at), (second, _) = g.buffer("first", 128), g.buffer("second", 128, offset=0)
    for buffer in (first, second):
        g.store_shared(buffer, at + g.thread * 4, g.thread)
    g.load_shared(first, at + g.thread * 4)
    g.fails("unwritten", "last written as second")


VIEWS = {
    "padded": lambda x: x.reshape(8, 8)[1:6, 2:7],
    "reversed": lambda x: x.reshape(8, 8)[::-2, ::3].T,
    "broadcast": lambda x: np.broadcast_to(x[4:9], (3, 5)),
    "interleaved": lambda x: as_strided(x[3:], (3, 3), (12, 8)),
    "scalar": lambda x: x[5:6].reshape(()),
    "empty": lambda x: x[3:3],
}


@pytest.mark.parametrize("name", VIEWS)
def test_exactly_the_elements_of_a_view_can_be_read(kernel, name):
    view = VIEWS[name](np.arange(64, dtype=np.int32))
    origin, members = int(view.flat[0]) if view.size else 0, set(view.ravel().tolist())
    for element in range(-1, 65):
        g = kernel(1, read_only=("x",), x=view, out=(out := zeros(1)))
        g.store("out", 0, g.load("x", element - origin))
        if element in members:
            g.run()
            assert out[0] == element
        else:
            g.fails("bounds", "outside x")


def test_a_vector_may_not_run_off_a_row(kernel):
    g = kernel(1, x=zeros(4, 8)[:, :6])
    g.load("x", 4, width=4)
    g.fails("bounds", "4 elements at offset 4")


def test_huge_strides_touch_only_their_elements(kernel, tmp_path):
    rows = np.memmap(tmp_path / "sparse", np.int32, "w+", shape=(3, 1 << 30))[:, :4]
    g = kernel(3, x=rows)
    g.store("x", g.address(g.thread)[1] * (1 << 30), g.thread + g.constant([1, 2, 3, 4]), width=4)
    g.run()
    assert rows.tolist() == [[1, 2, 3, 4], [2, 3, 4, 5], [3, 4, 5, 6]]


def test_masked_accesses_are_not_checked_and_read_zero(kernel):
    g = kernel(8, x=np.arange(1, 6, dtype=np.int32), out=(out := zeros(8) - 1))
    g.store("out", g.thread, g.load("x", g.thread, mask=g.thread < 5))
    g.run()
    assert out.tolist() == [1, 2, 3, 4, 5, 0, 0, 0]


def test_alignment_is_that_of_the_real_address(kernel):
    g = kernel(1, x=zeros(16)[1:])
    g.load("x", 0, width=4)
    g.fails("alignment")


def test_a_read_only_tensor_cannot_be_written(kernel):
    g = kernel(1, read_only=("x",), x=zeros(1))
    g.store("x", 0, 1)
    g.fails("read-only")


@pytest.mark.parametrize(("threads", "blocks"), [(64, 1), (1, 3)])
def test_replicas_may_write_the_same_bytes_but_not_different_ones(kernel, threads, blocks):
    g = kernel(threads, blocks, out=(out := zeros(2)))
    g.store("out", 0, 7)
    g.run()
    assert out[0] == 7
    g.store("out", 1, g.thread + g.block)
    g.fails("race")


def test_aliases_race_with_each_other(kernel):
    def increment(shift):
        g = kernel(32, read_only=("x",), x=memory[:32], out=memory[shift : shift + 32])
        g.store("out", g.thread, g.load("x", g.thread) + 1)
        return g

    memory = zeros(40)
    increment(0).run()
    assert memory.sum() == 32
    increment(1).fails("race", "store_global .* with load_global")


def handover(kernel, release, acquire, fences=False, scope="device"):
    """Block 0 spins until block 1 has written."""
    g = kernel(32, 2, data=zeros(32), flag=zeros(1), out=zeros(32))
    with g.when(g.block.eq(1)):
        g.line(1)
        g.store("data", g.thread, g.thread + 5)
        g.do("barrier")
        with g.when(g.thread.eq(0)):
            if fences:
                g.do("fence", scope=scope)
            g.atomic("flag", 0, "exchange", 1, order=release, scope=scope)
    with g.when(g.block.eq(0)):
        with g.when(g.thread.eq(0)):
            g.repeat([], lambda: [g.atomic("flag", 0, "add", 0, order=acquire, scope=scope).eq(0)])
            if fences:
                g.do("fence", scope=scope)
        g.do("barrier")
        g.line(2)
        g.store("out", g.thread, g.load("data", g.thread ^ 1))
    return g


@pytest.mark.parametrize("orders", [("release", "acquire"), ("relaxed", "relaxed", True)])
@pytest.mark.parametrize("seed", range(3))
def test_blocks_hand_data_over_through_atomics(kernel, orders, seed):
    g = handover(kernel, *orders)
    g.run(seed)
    assert g.arguments.tensors["out"].tolist() == [(t ^ 1) + 5 for t in range(32)]


@pytest.mark.parametrize(
    "orders", [("relaxed", "acquire"), ("release", "relaxed"), ("release", "acquire", True, "block")]
)
def test_a_handover_that_is_too_weak_races(kernel, orders):
    assert handover(kernel, *orders).fails("race") == {1, 2}


def test_lanes_of_one_warp_can_share_a_lock(kernel):
    g = kernel(8, 3, lock=zeros(1), total=(total := zeros(1)))
    g.repeat([], lambda: [g.atomic("lock", 0, "compare_exchange", 1, 0, order="acquire").ne(0)])
    g.store("total", 0, g.load("total", 0) + 1)
    g.atomic("lock", 0, "exchange", 0, order="release")
    g.run()
    assert total[0] == 24


def test_a_spin_that_nothing_ends_is_a_deadlock(kernel):
    g = kernel(1, flag=zeros(1))
    g.line(9)
    g.repeat([0], lambda steps: [g.atomic("flag", 0, "add", 0).eq(0), steps + 1])
    with pytest.raises(SimulationError, match=r"kernel\.py:9: spinning"):
        g.run()


def test_atomics_on_one_address_each_see_another_old_value(kernel):
    g = kernel(64, 2, counter=zeros(1), out=(out := zeros(128)))
    buffer, at = g.buffer("counter", 4)
    g.store_shared(buffer, at, 0)
    g.do("barrier")
    g.value("atomic_shared", at, True, 2, buffer=buffer, width=1, kind="add")
    g.do("barrier")
    g.store("out", g.atomic("counter", 0, "add", 1), g.load_shared(buffer, at))
    g.run()
    assert out.tolist() == [128] * 128


def test_a_kernel_with_pdl_must_wait_before_touching_memory(kernel):
    g = kernel(32, out=zeros(64))
    with g.when(g.thread < 16):
        g.do("pdl_wait")
        g.store("out", g.thread, 1)
    g.run(dependent=True)
    g.line(3)
    g.store("out", g.thread + 32, 1)
    assert g.fails("dependency", dependent=True) == {3}


def test_assembly_runs_its_meaning_and_needs_one(kernel):
    g = kernel(4, out=(out := zeros(4)))
    g.store("out", g.thread, g.value("assembly", g.thread, dtype=int32, text="", meaning=lambda x: x * x))
    g.run()
    assert out.tolist() == [0, 1, 4, 9]
    g.do("assembly", text="trap;", meaning=None)
    g.fails("unsupported")


def test_bank_conflicts_are_counted_by_line(kernel):
    g = kernel(64)
    buffer, at = g.buffer("box", 64 * 128)
    for line, (stride, width) in enumerate([(4, 1), (128, 1), (16, 4), (32, 4), (0, 1)]):
        g.line(line)
        g.store_shared(buffer, at + g.thread * stride, [0] * width, width)
        g.do("barrier")
    g.run(conflicts=(counts := Counter()))
    assert {place.line: count for place, count in counts.items()} == {1: 2 * 31, 3: 8}


def test_an_error_crosses_processes_whole():
    error = SimulationError("race", "a message", Location("a.py", 1), Location("b.py", 2))
    assert str(pickle.loads(pickle.dumps(error))) == "race: a message\n  a.py:1\nearlier:\n  b.py:2"
