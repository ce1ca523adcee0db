"""The collectives' kernel on several simulated GPUs at once, and as machine code."""

import re

import numpy as np
import pytest
import torch

import pantile as pt
from pantile import simulator, targets
from pantile.backends import simulation
from pantile.distributed import kernels, peers, protocol
from pantile.distributed.protocol import MOST_BLOCKS, MOST_RANKS
from pantile.runtime.inspection import compile_call
from pantile.simulator import SimulationError


@pt.kernel("n, n! ->", threads=protocol.THREADS)
def overwrite(x, y):
    for at in range(pt.thread.id(), pt.size("n"), protocol.THREADS):
        y[at] = x[at]


class Host:
    """Ranks with their shared memory. `queue` collects a rank's launches and `run` runs them all."""

    def __init__(self, ranks, size=1 << 16, target="sm_90a"):
        memory = [torch.zeros(size, dtype=torch.uint8) for _ in range(ranks)]
        stages = {dtype: [each.view(getattr(torch, dtype.name)) for each in memory] for dtype in kernels.DTYPES}
        boxes = [torch.zeros(MOST_BLOCKS, MOST_RANKS, 2, dtype=torch.int64) for _ in range(ranks)]
        own = ((MOST_BLOCKS, MOST_RANKS), torch.int64), ((1,), torch.int32), ((4,), torch.int64)
        self.ranks = [
            peers.Peers(rank, stages, boxes, *(torch.zeros(shape, dtype=dtype) for shape, dtype in own), 1.0)
            for rank in range(ranks)
        ]
        self.target, self.streams = targets.find(target), [[] for _ in range(ranks)]

    def queue(self, rank):
        return simulation.entered(simulation.Simulation(self.target, 0, queue=self.streams[rank]))

    def launch(self, rank, *arguments):
        with self.queue(rank):
            self.ranks[rank].launch(*arguments, aligned=True)

    def run(self, **options):
        simulator.run_together(self.streams, self.target, **options)
        self.streams = [[] for _ in self.ranks]
        return [peers.explain(each.report.tolist(), each.rank, each.timeout) for each in self.ranks]


def draw(*shape, dtype=torch.bfloat16, seed=0):
    return torch.from_numpy(np.random.default_rng(seed).standard_normal(shape)).to(dtype)


def in_order(xs):
    total = xs[0].float()
    for x in xs[1:]:
        total = total + x.float()
    return total.to(xs.dtype)


@pytest.fixture(params=["one-shot", "two-shot"])
def shots(request, monkeypatch):
    monkeypatch.setattr(peers, "algorithm", lambda *_: request.param)


def reduce_twice(host, count, dtype=torch.bfloat16, **options):
    """Each rank overwrites its tensor straight after a call, and calls again."""
    ranks = len(host.ranks)
    data, kept = draw(2, ranks, count, dtype=dtype), torch.zeros(2, ranks, count, dtype=dtype)
    for rank in range(ranks):
        x = torch.zeros(count, dtype=dtype)
        for call in range(2):
            with host.queue(rank):
                overwrite(data[call, rank], x)
                host.launch(rank, "all_reduce", None, x)
                overwrite(x, kept[call, rank])
    assert host.run(**options) == [None] * ranks
    trips = 3 if peers.algorithm("all_reduce", count * dtype.itemsize, ranks) == "two-shot" else 2
    assert host.ranks[0].epochs[0, :ranks].tolist() == [2 * trips] * ranks
    for call in range(2):
        assert torch.equal(kept[call], in_order(data[call]).expand(ranks, count))


@pytest.mark.parametrize("ranks", [2, 3, 4, pytest.param(8, marks=pytest.mark.slow)])
def test_every_rank_gets_the_same_bits_in_any_order(ranks, shots):
    for seed in range(3):
        reduce_twice(Host(ranks), 200, seed=seed, late=[seed % ranks] if seed else [])


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 3, 4, 8])
@pytest.mark.parametrize("seed", range(3, 15))
def test_many_orders_of_several_blocks(ranks, seed, shots):
    reduce_twice(Host(ranks), 4104, seed=seed, late=[seed % ranks] if seed % 3 == 0 else [])


@pytest.mark.parametrize(("dtype", "count"), [(torch.float16, 4099), (torch.float32, 4), (torch.float32, 0)])
def test_any_length(dtype, count, shots):
    reduce_twice(Host(2), count, dtype)


@pytest.mark.parametrize("target", ["gfx942", "gfx1100"])
def test_on_amd(target):
    reduce_twice(Host(2, target=target), 200)


def test_gather_and_scatter():
    host, x = Host(3), draw(3, 3 * 37)
    gathered, parts = torch.zeros(3, 9 * 37, dtype=x.dtype), torch.zeros(3, 37, dtype=x.dtype)
    for rank in range(3):
        host.launch(rank, "all_gather", x[rank], gathered[rank])
        host.launch(rank, "reduce_scatter", x[rank], parts[rank])
    assert host.run(late=[1]) == [None] * 3
    assert torch.equal(gathered, x.flatten().expand(3, -1))
    assert torch.equal(parts.flatten(), in_order(x))


def test_sum_residual_and_norm(shots):
    host, x, residual, weight = Host(3), draw(3, 5 * 48), draw(5 * 48, seed=1), draw(48, seed=2)
    normed, summed = torch.zeros_like(x), torch.zeros_like(x)
    for rank in range(3):
        host.launch(rank, "all_reduce_rms_norm", x[rank], normed[rank], (residual, weight, summed[rank]), 48, 1e-6)
    assert host.run() == [None] * 3
    total = in_order(x) + residual
    assert torch.equal(summed, total.expand(3, -1))
    assert torch.equal(normed, normed[0].expand(3, -1))
    exact = torch.nn.functional.rms_norm(total.double().view(5, 48), [48], weight.double(), 1e-6)
    torch.testing.assert_close(normed[0].double().view(5, 48), exact, rtol=2**-8, atol=0)


def test_a_rank_that_never_arrives_is_named():
    host, x = Host(3), draw(3, 64)
    for rank in (0, 1):
        host.launch(rank, "all_reduce", None, x[rank])
    *failures, absent = host.run()
    assert absent is None
    assert failures == [f"rank {r} waited 1 s for rank 2 in all_reduce on 64 bfloat16 values" for r in (0, 1)]
    assert x[:2].isnan().all()


@pytest.mark.parametrize("theirs", [draw(72), draw(9000), draw(64, dtype=torch.float16)], ids=["72", "9000", "dtype"])
def test_ranks_that_disagree_both_get_an_error(theirs):
    host, xs = Host(2), [draw(64), theirs.clone()]
    for rank, x in enumerate(xs):
        host.launch(rank, "all_reduce", None, x)
    for failure in host.run():
        assert "the ranks disagree" in failure
        assert "on 64 bfloat16 values" in failure
        assert f"on {len(theirs)} {str(theirs.dtype).removeprefix('torch.')} values" in failure
    assert all(x.isnan().all() for x in xs)


MEETINGS = [("one-shot", 0), ("one-shot", 1), ("two-shot", 0), ("two-shot", 1), ("two-shot", 2)]


@pytest.mark.parametrize(("shots", "removed"), MEETINGS, indirect=["shots"])
def test_without_a_barrier_there_is_a_race(shots, removed, monkeypatch):
    meet = protocol.Meeting.meet

    class Careless(protocol.Meeting):
        met = 0

        def meet(self, *, entering=False):
            self.met += 1
            return pt.zeros((), pt.int32) == 0 if self.met - 1 == removed else meet(self, entering=entering)

    monkeypatch.setattr(kernels, "Meeting", Careless)
    monkeypatch.setattr(
        kernels, "collective", pt.kernel(kernels.SIGNATURE, threads=512)(kernels.collective.__wrapped__)
    )
    with pytest.raises(SimulationError, match=r"race.*stage(.|\n)*on GPU"):
        reduce_twice(Host(3), 200)


@pytest.mark.parametrize("target", ["sm_90a", "sm_80", "gfx942", "gfx1100"])
def test_one_launch_with_flags_at_system_scope(target, monkeypatch):
    x, calls, collective = draw(4, 4096), [], kernels.collective
    monkeypatch.setattr(kernels, "collective", lambda *given, **options: calls.append((given, options)))
    Host(4).launch(1, "all_reduce_rms_norm", x[0], x[1], (x[2], x[2, :512], x[3]), 512, 1e-6)
    ((given, options),) = calls
    (kernel,) = compile_call(collective, *given, **options, target=target)
    assert kernel.resources.spill_bytes == 0
    assert re.search(r"LDG\.E\.128|global_load_(dwordx4|b128)", kernel.assembly)
    assert re.search(r"GLOBALTIMER|s_memrealtime|MSG_RTN_GET_REALTIME", kernel.assembly)
    flags = [op.attrs for op in kernel.program.body.walk() if op.attrs.get("scope") == "system" and "order" in op.attrs]
    assert {each["order"] for each in flags} == {"release", "acquire"}
    if target.startswith("sm"):
        assert "MEMBAR.ALL.SYS" in kernel.assembly
        assert "STRONG.SYS" in kernel.assembly
