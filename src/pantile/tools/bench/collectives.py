"""`all_reduce` against the process group's own. Every rank runs this."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist

from pantile import distributed
from pantile.bench.results import OURS, PASSED, Row
from pantile.ops._registry import Function
from pantile.testing import timing
from pantile.tools.bench.cases import enter

SIZES = (8 << 10, 32 << 10, 128 << 10, 512 << 10, 2 << 20, 8 << 20)
CALLS = 32  # in one replay. It is fixed, since the ranks must agree on it


def _is_right(xs: torch.Tensor, reduce: Callable[[], object]) -> bool:
    """Whether `reduce` sums each row of `xs` in place on every rank. It gets small integers, whose sums are exact."""
    drawn = torch.randint(-30, 31, (dist.get_world_size(), xs.shape[1]), generator=torch.Generator().manual_seed(0))
    parts = drawn.to(xs.device, torch.bfloat16)
    xs.copy_(parts[dist.get_rank()])
    reduce()
    wrong = (xs != parts.sum(0)).sum()
    dist.all_reduce(wrong)
    return not wrong


def measure(size: int, clock: timing.Clock, device: str) -> Row:
    """An implementation's time is the slowest rank's median."""
    xs, peer = torch.randn(CALLS, size // 2, dtype=torch.bfloat16, device=device), dist.get_backend().upper()
    case = f"{size >> 10} KiB bfloat16, {dist.get_world_size()} ranks, {distributed.path(xs[0]).algorithm}"
    row = Row("all_reduce", case, "all_reduce", "memory", 0, size)
    first = xs[:1].clone()
    if not _is_right(first, lambda: distributed.all_reduce(first[0])):
        row.error = "wrong result"
        return row
    implementations: dict[str, Function] = {OURS: distributed.all_reduce, peer: dist.all_reduce}
    replays = {name: clock.capture([partial(f, x) for x in xs]) for name, f in implementations.items()}
    found = timing.interleave(clock.rest, replays)
    distributed.synchronize()
    seconds = torch.tensor([found[name].seconds / CALLS for name in implementations], device=device)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    for name, slowest in zip(implementations, seconds.tolist(), strict=True):
        verdict = PASSED if _is_right(xs, replays[name]) else timing.Refused("a replay does not sum new inputs")
        samples = tuple(each * slowest / found[name].seconds for each in found[name].samples)
        enter(row, name, timing.Timing(samples), verdict, ours=name == OURS)
    return row
