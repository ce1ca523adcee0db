"""Test cases and benchmarks of `sparse_attention`."""

from __future__ import annotations

import math
from typing import Any

import pantile as pt
from pantile.ops._registry import Benchmark, Case, Entry, Input, Worked, filled
from pantile.ops.sparse_attention import formulas, peers, sparse_attention

F16, F32 = pt.float16, pt.float32


def _lists(shape: tuple[int, int, int], keys: int, padded: bool, dtype: pt.DType = pt.int32) -> Input:
    """If `padded`, the first token lists nothing, the second half as many, and the third has -1 here and there."""

    def edit(x: Any) -> None:
        x[...] = x % keys if keys else -1
        if padded:
            x[:1], x[1:2, :, shape[2] // 2 :], x[2:3, :, ::3] = -1, -1, -1

    return Input(shape, dtype, edit=edit)


def _case(
    tokens: int,
    listed: tuple[int, int],
    heads: tuple[int, int],
    sizes: tuple[int, int],
    absorbed: bool = False,
    padded: bool = True,
    **arguments: Any,
) -> Case:
    """Each token lists `listed[0]` of `listed[1]` keys. If `absorbed`, the keys start with the values."""
    (count, keys), (h, g), (d, e) = listed, heads, sizes
    inputs = {"q": Input((tokens, h, d)), "k": Input((keys, g, d)), "indices": _lists((tokens, g, count), keys, padded)}
    name = f"{tokens} x {count} of {keys}, heads {h}/{g} x {d if d == e else f'{d}/{e}'}"
    case = Case.of(name, inputs, **arguments)
    return case.given(v=None, value_dim=e) if absorbed else case.given(v=Input((keys, g, e)))


def _deepseek(tokens: int, keys: int, heads: int = 128, backward: bool = False, quick: bool = False) -> Benchmark:
    case = _case(tokens, (2048, keys), (heads, 1), (576, 512), absorbed=True, padded=False)
    flops = 2 * tokens * heads * 2048 * (4 * 576 + 3 * 512 if backward else 576 + 512)
    moved = 2 * (tokens * heads * (576 + 512) + min(keys, tokens * 2048) * 576) * (3 if backward else 1) + tokens * 8192
    group = "sparse attention" + " with backward" * backward
    return Benchmark(case, flops, moved, backward, group, "compute", quick)


_SINKS = Input((4,), F32, mean=2)
_NOTHING = _case(
    2, (70, 9), (4, 2), (16, 16), label="only -1", indices=filled((2, 2, 70), -1, pt.int32), return_lse=True
)

ENTRIES = [
    Entry(
        sparse_attention,
        formulas.reference,
        formulas.baseline,
        lambda tokens, count: _case(tokens, (count, 50), (2, 1), (16, 24), padded=False, deterministic=True),
        [
            _case(4, (136, 90), (64, 1), (576, 512), True, return_lse=True, quick=True),
            _case(3, (70, 40), (4, 2), (64, 64), sinks=_SINKS, return_lse=True),
            _case(1, (300, 500), (80, 1), (96, 64), True, False, dtype=F16, scale=-0.1),
            _case(3, (33, 20), (4, 1), (27, 13), True, dtype=F32, sinks=_SINKS, return_lse=True),
            _case(3, (40, 60), (3, 3), (192, 128), deterministic=True),
            _case(3, (20, 9), (20, 1), (32, 32), True, label="int64", indices=_lists((3, 1, 20), 9, True, pt.int64)),
            _case(2, (5, 0), (4, 2), (8, 8), sinks=_SINKS, return_lse=True),
        ],
        [
            _case(300, (2048, 5000), (128, 1), (576, 512), True, return_lse=True, quick=True),
            _case(4, (2048, 50000), (128, 1), (576, 512), True, sinks=Input((128,))),
            _case(200, (640, 3000), (64, 1), (512, 512), True, dtype=F16, deterministic=True),
            _case(150, (500, 3000), (64, 1), (576, 512)),
            _case(500, (256, 3000), (32, 2), (128, 128)),
        ],
        [
            *_case(2, (8, 9), (4, 2), (16, 16)).refusals(
                q=Input((2, 3, 16)),
                k=Input((9, 2, 8)),
                v=Input((8, 2, 16)),
                indices=_lists((2, 1, 8), 9, False),
                sinks=Input((2,)),
                value_dim=8,
                scale=math.inf,
            ),
            *_case(2, (8, 9), (4, 2), (16, 16), True).refusals(value_dim=24),
        ],
        [
            _deepseek(4096, 8192, quick=True),
            _deepseek(4096, 8192, backward=True),
            _deepseek(4096, 8192, heads=64),
            _deepseek(64, 262144),
            _deepseek(4, 262144),
        ],
        peers.PEERS,
        tile=(2, 64),
        program_per_row=True,
        nothing=[Worked(_NOTHING, (0.0, -math.inf))],
        unordered=("gradient of k", "gradient of v"),
    )
]
