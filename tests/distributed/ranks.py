"""What each rank of `test_groups` runs: `torchrun ranks.py DEVICE CHECK...`. GPU ranks all share the first card."""

import datetime
import sys
import time
import timeit
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from pantile import distributed, ops
from pantile.tools.bench import collectives

DEVICE, *CHECKS = sys.argv[1:]
dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=120))
RANK, RANKS = dist.get_rank(), dist.get_world_size()


def whole(*shape, dtype=torch.bfloat16, seed=0):
    """Every rank's input, as small integers, whose sums are exact in any order."""
    return torch.randint(-30, 31, (RANKS, *shape), generator=torch.Generator().manual_seed(seed)).to(DEVICE, dtype)


def values():
    for dtype, count in ((torch.float32, 4099), (torch.float16, 1 << 19), (torch.bfloat16, 0)):
        xs = whole(count, dtype=dtype)
        x = xs[RANK].clone()
        expected = "back end" if DEVICE == "cpu" else "two-shot" if count > 5000 and RANKS > 2 else "one-shot"
        assert distributed.path(x).algorithm == expected
        assert distributed.all_reduce(x) is x
        assert torch.equal(x, xs.sum(0))
    xs = whole(2 * RANKS, 37)
    assert torch.equal(distributed.all_gather(xs[RANK]), xs.flatten(0, 1))
    assert torch.equal(distributed.reduce_scatter(xs[RANK]), xs.sum(0).chunk(RANKS)[RANK])
    assert torch.equal(distributed.all_reduce(xs[RANK].clone().T), xs.sum(0).T)
    for rows in (3, 128):
        xs, residual, weight = whole(rows, 4096), whole(rows, 4096, seed=1)[0], whole(4096, seed=2)[0]
        normed, summed = distributed.all_reduce_rms_norm(xs[RANK], residual, weight)
        assert torch.equal(summed, xs.sum(0) + residual)
        torch.testing.assert_close(normed, ops.rms_norm(summed, weight, 1e-6), rtol=2**-7, atol=0)
        assert torch.equal(xs, whole(rows, 4096))


def same_bits():
    xs = torch.randn(RANKS, 1 << 19, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    for count in (1000, 1 << 19):
        assert torch.equal(distributed.all_reduce(xs[RANK, :count].clone()), sum(xs[:, :count]))


def paths():
    assert distributed.path(whole(4)[0].cpu()) == ("back end", "x is on the CPU, so gloo takes it")
    if DEVICE != "cpu":
        x = torch.ones((4 << 20) + 8, dtype=torch.bfloat16, device=DEVICE)
        assert "over the limit of 8388608" in distributed.path(x).reason
        assert (distributed.all_reduce(x) == RANKS).all()
        assert "torch.int64" in distributed.path(x[:8].long()).reason


def bad_input():
    x = whole(RANKS + 1, 8)[0]
    for call, message in (
        (lambda: distributed.all_reduce([1.0]), "x must be a dense PyTorch tensor"),
        (lambda: distributed.all_reduce(x[:1].expand(2, 8)), "must not overlap"),
        (lambda: distributed.all_reduce(x, "world"), "group must be a process group"),
        (lambda: distributed.reduce_scatter(x), f"{RANKS} ranks divide"),
        (lambda: distributed.all_reduce_rms_norm(x, x[1:]), "residual must be"),
        (lambda: distributed.all_reduce_rms_norm(x, x, x[0, 1:]), "weight must be"),
        (lambda: distributed.configure(timeout=0), "timeout must be"),
        (lambda: distributed.configure(limit=100), "limit must be"),
        (lambda: distributed.path(x, operation="broadcast"), "operation must be one of"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def benchmark():
    def capture(jobs):
        return lambda: timeit.timeit(lambda: [job() for job in jobs], number=1)

    clock = SimpleNamespace(capture=capture, rest=lambda: None)
    row = collectives.measure(2048, clock, DEVICE)
    assert (row.case, row.error, row.fastest_peer) == (f"2 KiB bfloat16, {RANKS} ranks, back end", None, "GLOO")
    assert row.ratio > 0
    with mock.patch.object(distributed, "all_reduce", lambda x: x):
        assert collectives.measure(2048, clock, DEVICE).error == "wrong result"


def thousand_calls():
    xs, x = whole(1000, 16384), torch.zeros(16384, dtype=torch.bfloat16, device=DEVICE)
    distributed.all_reduce(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        distributed.all_reduce(x)
    for data, call in ((xs, lambda: distributed.all_reduce(x)), (-xs, graph.replay)):
        results = torch.empty_like(data[0])
        for mine, result in zip(data[RANK], results, strict=True):
            x.copy_(mine)
            call()
            result.copy_(x)
        distributed.synchronize()
        assert torch.equal(results, data.sum(0))


def disagreement():
    group = dist.new_group()
    x = distributed.all_reduce(whole(64 if RANK else 9000)[0], group)
    with pytest.raises(RuntimeError, match=r"the ranks disagree.*on 9000 bfloat16 values"):
        distributed.synchronize(group)
    assert x.isnan().all()


def absence():
    group, x = dist.new_group(), whole(64)[0]
    distributed.all_reduce(x, group)
    distributed.synchronize(group)
    distributed.configure(group, timeout=1)
    if RANK:
        start = time.monotonic()
        distributed.all_reduce(x, group)
        with pytest.raises(RuntimeError, match="waited 1 s for rank 0"):
            distributed.synchronize(group)
        assert 1 <= time.monotonic() - start < 5


for check in CHECKS:
    globals()[check]()
    dist.barrier()
    if RANK == 0:
        print("passed", check)
dist.destroy_process_group()
