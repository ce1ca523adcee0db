"""The reference, test cases and benchmarks of `softmax`."""

from __future__ import annotations

import math
from dataclasses import replace
from random import Random
from typing import Any

import numpy as np

import pantile as pt
from pantile.ops._registry import Benchmark, Case, Entry, Input, Refusal, Worked, filled, liger, quack, torch_peers
from pantile.ops._shapes import long_rows
from pantile.ops.softmax import softmax


def reference(x: Any, dim: int = -1) -> Any:
    row_max = x.max(dim, keepdims=True, initial=-math.inf)
    weights = np.exp(x - np.where(row_max == -math.inf, 0, row_max))
    row_sum = weights.sum(dim, keepdims=True)
    return weights / np.where(row_sum == 0, 1, row_sum)


def plain(x: Any, dim: int = -1) -> Any:
    return x.softmax(dim)


def baseline(x: Any, dim: int = -1) -> Any:
    """PyTorch gives NaN for a row of all -inf, so those rows are kept from it."""
    nothing = (x == -math.inf).all(dim, keepdim=True)
    return x.masked_fill(nothing, 0).softmax(dim).masked_fill(nothing, 0)


def _mask(x: Any) -> None:
    """Leaves only the top right corner, so that long rows start with whole steps of -inf."""
    rows, columns = x.shape
    x[rows // 2 + 1 :] = -math.inf
    x[:, : 3 * columns // 4] = -math.inf


def _case(*shape: int, dim: int = -1, masked: bool = False, **rest: Any) -> Case:
    name = " x ".join(map(str, shape)) + (f", dim {dim}" if dim != -1 else "") + ", masked" * masked
    return Case(name, {"x": Input(shape, scale=2, edit=_mask if masked else None)}, {"dim": dim}, **rest)


def _timed(*shape: int, backward: bool = False, quick: bool = False) -> Benchmark:
    flops, moved = (9, 10) if backward else (5, 4)
    return _case(*shape).timed(flops, moved, backward, quick=quick)


def _drawn(random: Random) -> Benchmark:
    return replace(_timed(*long_rows(random), backward=random.random() < 1 / 3), peers=("QuACK",))


ENTRIES = [
    Entry(
        softmax,
        reference,
        baseline,
        shaped=_case,
        cases=[
            _case(3, 1000, quick=True),
            _case(8, 8, masked=True, quick=True),
            _case(2, 17, 100, dtype=pt.float32),
            _case(3, 33000, masked=True),
            _case(1, 33000, masked=True, dtype=pt.float16),
            _case(2, 50, 24, dim=1),
            _case(2100, 8, dim=0),
            Case("large logits", {"x": Input((9, 200), mean=1e4, scale=3)}, dtype=pt.float32),
            Case("a scalar", {"x": ()}),
        ],
        large_cases=[
            _case(1000, 4096, quick=True),
            _case(140, 131072, masked=True, quick=True),
            _case(4, 128256, masked=True, quick=True),
            _case(200, 32000, dtype=pt.float32),
            _case(40, 262144),
            _case(5, 1_100_000),
            _case(200, 50257, dtype=pt.float32),
            _case(30000, 80, dtype=pt.float16),
            _case(3000, 9000, dim=0),
        ],
        refusals=[Refusal("dim", _case(2, 3, dim=-3))],
        benchmarks=[
            _timed(16384, 4096, quick=True),
            _timed(16384, 4096, backward=True),
            _timed(2048, 131072, quick=True),
            _timed(2048, 131072, backward=True),
            _timed(131072, 512),
            _timed(4096, 32000),
            _timed(16, 128256),
        ],
        peers={
            **torch_peers(plain),
            "Liger": liger("softmax:LigerSoftmaxFunction", lambda x, dim=-1: (x,)),
            "QuACK": quack("softmax:softmax", lambda function, x, dim=-1: function(x)),
        },
        sweeps={"long-rows": _drawn},
        nothing=[Worked(Case(f"3 x {n}", {"x": filled((3, n), -math.inf)}), (0.0,)) for n in (8, 33000)],
    )
]
