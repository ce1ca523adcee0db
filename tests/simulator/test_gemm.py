"""A persistent GEMM with a producer warp, multicast and staged stores, whole and with one fault planted in it."""

import numpy as np
import pytest

from pantile.ir.dtypes import bfloat16, float32, uint64
from pantile.ir.program import TensorMap
from pantile.simulator import SimulationError

STAGES, A_BYTES, B_BYTES = 3, 128 * 128, 128 * 128
STAGE_BYTES = A_BYTES + B_BYTES


def gemm(kernel, m, n, k, cluster=1, fault=None):
    """c = a @ b.T in tiles of 128 x 128 x 64. Gives the kernel, its launch and the right answer."""
    random = np.random.default_rng(0)
    a, b = (random.integers(-2, 3, (rows, k)).astype(bfloat16.numpy) for rows in (m, n))
    rows, columns, steps = -(-m // (128 * cluster)), -(-n // 128), -(-k // 64)
    c = np.full((m + 1, n + 8), np.nan, bfloat16.numpy)[:m, :n]
    g = kernel(384, rows * columns * cluster, ("a", "b"), a=a, b=b, c=c)
    ring, ring_at = g.buffer("ring", STAGES * STAGE_BYTES)
    staging, staging_at = g.buffer("staging", 2 * 8192)
    _, full = g.buffer("barriers", 16 * STAGES)
    empty, thread, rank = full + 8 * STAGES, g.thread % 128, g.block % cluster
    group = g.value("warp_id") // 4
    g.line(1)
    with g.when(g.thread.eq(0)):
        for stage in range(STAGES):
            g.do("mbarrier_init", full + 8 * stage, count=1)
            g.do("mbarrier_init", empty + 8 * stage, count=2 * cluster + (fault == "arrival count"))
        g.do("mbarrier_init_fence")
    if fault != "no barrier after init":
        g.do("cluster_barrier" if cluster > 1 else "barrier")
    first, stride = g.block // cluster, g.value("block_count") // cluster
    tiles = (stride + (rows * columns - 1) - first) // stride

    def corner(iteration):
        tile = first + iteration * stride
        return (tile // columns * cluster + rank) * 128, tile % columns * 128

    def load_tile(iteration):
        top, left = corner(iteration)

        def load(step):
            position = iteration * steps + step
            slot, signal = ring_at + position % STAGES * STAGE_BYTES, full + position % STAGES * 8
            g.line(10)
            if fault != "no wait for empty":
                g.do("mbarrier_wait", empty + position % STAGES * 8, (position // STAGES & 1) ^ 1)
            g.do("mbarrier_expect", signal, bytes=A_BYTES if fault == "too few bytes" else STAGE_BYTES)
            g.line(11)
            g.do("tma_load", slot, signal, step * 64, top, buffer=ring, map=0, multicast=0)
            share = slot + A_BYTES + rank * (B_BYTES // cluster) + (STAGES * STAGE_BYTES if fault == "overrun" else 0)
            mask = 2**cluster - 1 if cluster > 1 else 0
            g.do(
                "tma_load",
                share,
                signal,
                step * 64,
                left + rank * (128 // cluster),
                buffer=ring,
                map=1,
                multicast=mask,
            )

        g.loop(steps, [], load)

    def loader():
        g.do("setmaxnreg", count=40, more=False)
        with g.when(thread.eq(0)):
            g.loop(tiles, [], load_tile)

    def release(position):
        g.line(22)
        with g.when(thread < cluster):
            g.do("mbarrier_arrive", empty + position % STAGES * 8, *[thread] * (cluster > 1))

    def descriptor(address):
        return (address // 16).to(uint64) + (1 << 16 | 64 << 32 | 1 << 62)

    def compute_tile(iteration):
        top, left = corner(iteration)

        def multiply(step, acc):
            position = iteration * steps + step
            slot = ring_at + position % STAGES * STAGE_BYTES
            g.line(20)
            if fault != "no wait for full":
                g.do("mbarrier_wait", full + position % STAGES * 8, position // STAGES & 1)
            g.line(21)
            acc = g.value(
                "wgmma",
                descriptor(slot + (group - 1) * 8192),
                descriptor(slot + A_BYTES),
                acc,
                dtype=float32,
                elements=64,
                n=128,
                dtypes=(bfloat16, bfloat16),
                transposed=(False, False),
                buffers=(ring,),
                steps=tuple((0, 2 * i, 2 * i) for i in range(4)),
            )
            if fault == "a second wait for full":
                g.line(23)
                g.do("mbarrier_wait", full + position % STAGES * 8, position // STAGES & 1)
            g.do("wgmma_wait", pending=2 if fault == "early release" else 1)
            with g.when(step >= 1):
                release(position - 1)
            return [acc]

        (acc,) = g.loop(steps, [[0.0] * 64], multiply)
        if fault != "no wait for the wgmma":
            acc = g.value("wgmma_wait", acc, dtype=float32, elements=64, pending=0)
        release(iteration * steps + steps - 1)
        g.line(30)
        result, mine, lane = acc.to(bfloat16), staging_at + (group - 1) * 8192, thread % 32
        row = thread // 32 * 16 + lane % 16
        for half in range(2):
            if fault != "no wait for the store":
                with g.when(thread.eq(0)):
                    g.do("tma_wait", pending=0)
            g.do("barrier", group, threads=128)
            g.line(31)
            addresses = mine + row * 128 + ((lane // 16 + [0, 2, 4, 6]) ^ row % 8) * 16
            values = result[range(32 * half, 32 * half + 32)]
            g.do("store_matrix", addresses, values, buffer=staging, matrices=4, transposed=False)
            if fault != "no proxy fence":
                g.do("proxy_fence")
            if fault != "no barrier before the store":
                g.do("barrier", group, threads=128)
            g.line(32)
            with g.when(thread.eq(0)):
                g.do("tma_store", mine, left + 64 * half, top + (group - 1) * 64, buffer=staging, map=2, add=False)
                g.do("tma_commit")

    def computer():
        g.line(19)
        g.do("setmaxnreg", count=240 if fault == "too many registers" else 232, more=True)
        g.loop(tiles, [], compute_tile)
        if fault != "no last wait":
            with g.when(thread.eq(0)):
                g.do("tma_wait", pending=0)

    g.branch(group.eq(0), loader, computer)
    if cluster > 1 and fault != "no last cluster barrier":
        g.do("cluster_barrier")
    boxes = {"a": 128, "b": 128 // cluster, "c": 64}
    maps = tuple(TensorMap(name, (1, 0), (64, height), 128) for name, height in boxes.items())
    launch = {"cluster": cluster, "persistent": True, "tensor_maps": maps}
    return g, launch, (a.astype(np.float32) @ b.astype(np.float32).T).astype(bfloat16.numpy)


@pytest.mark.parametrize("cluster", [1, 2])
@pytest.mark.parametrize("shape", [(256, 256, 256), (300, 200, 328), (1, 8, 8)])
def test_the_gemm_is_exact_in_every_order(kernel, shape, cluster):
    g, launch, expected = gemm(kernel, *shape, cluster)
    c = g.arguments.tensors["c"]
    for seed in range(3):
        c[...] = np.nan
        g.run(seed, **launch)
        np.testing.assert_array_equal(c.astype(np.float32), expected.astype(np.float32))
    assert np.isnan(c.base.astype(np.float32)).sum() == c.base.size - c.size


@pytest.mark.parametrize(
    ("fault", "kind", "lines"),
    [
        ("overrun", "bounds", {11}),
        ("early release", "race", {11, 21}),
        ("too few bytes", "race", {11}),
        ("a second wait for full", "race", {11, 23}),
        ("no wait for the wgmma", "in-flight", {21, 30}),
        ("no wait for the store", "race", {31, 32}),
        ("no barrier before the store", "race", {31, 32}),
        ("no proxy fence", "fence", {31, 32}),
        ("no last wait", "exit", {32}),
        ("arrival count", "deadlock", {10}),
        ("no last cluster barrier", "exit", {22}),
    ],
)
def test_a_planted_fault_is_named(kernel, fault, kind, lines):
    g, launch, _ = gemm(kernel, 256, 128, 320, 2 if "cluster" in fault else 1, fault)
    assert g.fails(kind, **launch) == lines


@pytest.mark.parametrize("fault", ["no wait for full", "no wait for empty", "no barrier after init"])
@pytest.mark.parametrize("seed", range(4))
def test_a_fault_whose_first_symptom_depends_on_the_order_is_still_caught(kernel, fault, seed):
    g, launch, _ = gemm(kernel, 128, 128, 320, fault=fault)
    with pytest.raises(SimulationError) as caught:
        g.run(seed, **launch)
    assert caught.value.kind in ("race", "unwritten", "illegal")
    assert caught.value.location.line in (10, 11, 20, 21)


def test_a_deadlock_says_who_waits_where(kernel):
    g, launch, _ = gemm(kernel, 128, 128, 320, fault="arrival count")
    g.fails(
        "deadlock",
        r"thread 0 at kernel.py:10: .* lacks 1 of 3 arrivals(.|\n)*threads 128-255 at kernel.py:20",
        **launch,
    )


def test_registers_that_nobody_gave_up_are_awaited_for_ever(kernel):
    g, launch, _ = gemm(kernel, 128, 128, 64, fault="too many registers")
    g.fails("deadlock", "kernel.py:19: setmaxnreg waits for 9216 registers", **launch)
