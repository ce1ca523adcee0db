"""Test cases and benchmarks of `index_top_k`. Their numbers are small integers, so scores are exact and often tie."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import pantile as pt
from pantile.ops._registry import Benchmark, Case, Entry, Input, listed
from pantile.ops._rows import cdiv
from pantile.ops.indexer import formulas, index_top_k

F16, F32 = pt.float16, pt.float32


def _whole(*shape: int, dtype: pt.DType | None = None) -> Input:
    def edit(x: Any) -> None:
        x[...] = x.round()

    return Input(shape, dtype, scale=2, edit=edit)


def _case(
    name: str, tokens: Sequence[int], keys: Sequence[int], heads: tuple[int, int], count: int, **rest: Any
) -> Case:
    inputs = {
        "q": _whole(*tokens, *heads),
        "k": _whole(*keys, heads[1]),
        "weights": _whole(*tokens, heads[0], dtype=F32),
    }
    name = f"{name}, heads {heads[0]} x {heads[1]}, {count} keys"
    return Case.of(name, inputs, gradients=False, **rest).given(count=count)


def _dense(batch: int, queries: int, keys: int, heads: tuple[int, int], count: int, **rest: Any) -> Case:
    return _case(f"{batch} x {queries}/{keys}", (batch, queries), (batch, keys), heads, count, **rest)


def _varlen(queries: Sequence[int], keys: Sequence[int], heads: tuple[int, int], count: int, **rest: Any) -> Case:
    """With a token before the first sequence and two after the last."""
    case = _case(f"varlen {sum(queries)}/{sum(keys)}", (sum(queries) + 3,), (sum(keys) + 3,), heads, count, **rest)
    starts = [listed([*accumulate(each, initial=1)]) for each in (queries, keys)]
    return case.given(cu_seqlens_q=starts[0], cu_seqlens_k=starts[1])


def _paged(
    queries: int | Sequence[int], lengths: Sequence[int], page: int, heads: tuple[int, int], count: int, **rest: Any
) -> Case:
    def shuffle(x: Any) -> None:
        x[...] = x.reshape(-1).argsort().reshape(x.shape)

    batch, width = len(lengths), cdiv(max(lengths), page)
    tokens = (batch, queries) if isinstance(queries, int) else (sum(queries),)
    name = f"{batch} x up to {max(lengths)}, {queries if isinstance(queries, int) else 'mixed'} queries, page {page}"
    case = _case(name, tokens, (batch * width, page), heads, count, **rest)
    case = case.given(block_table=Input((batch, width), pt.int32, edit=shuffle), seq_lens=listed(lengths))
    return case if isinstance(queries, int) else case.given(cu_seqlens_q=listed([*accumulate(queries, initial=0)]))


def _prefill(length: int, quick: bool = False) -> Benchmark:
    """Only tokens with more keys than they get need scores."""
    flops, moved = 64 * 128 * (length**2 - 2048**2), length * (2 * 65 * 128 + 4 * 64 + 4 * 2048)
    case = _dense(1, length, length, (64, 128), 2048)
    return Benchmark(case, flops, moved, group="indexer", bound="compute", quick=quick)


def _decoding(batch: int, length: int) -> Benchmark:
    case = _paged(1, [length] * batch, 64, (64, 128), 2048)
    return Benchmark(case, 2 * 64 * 128 * batch * length, 2 * 128 * batch * length, group="indexer")


_BOUNDS = listed([[[0, 200], [150, 1000], [-5, 3]], [[7, 7], [30, 20], [100, 130]]], pt.int64)

ENTRIES = [
    Entry(
        index_top_k,
        formulas.choose,
        formulas.choose,
        lambda batch, keys: _dense(batch, 3, keys, (4, 16), 8),
        [
            _dense(1, 6, 300, (64, 128), 40, quick=True),
            _dense(2, 9, 5, (3, 20), 4, dtype=F32),
            _dense(2, 3, 200, (32, 64), 16, causal=False, bounds=_BOUNDS, dtype=F16),
            _case("one sequence", (2,), (9000,), (2, 8), 3000),
            _varlen((3, 0, 9, 2), (140, 7, 9, 0), (16, 32), 6),
            _paged(2, [150, 5, 0], 16, (8, 64), 10, quick=True),
            _paged([1, 0, 4], [70, 9, 33], 5, (4, 32), 12),
        ],
        [
            _dense(1, 5000, 5000, (64, 128), 2048, quick=True),
            _dense(3, 300, 70000, (32, 128), 2048),
            _varlen((1000, 1, 2500), (3000, 900, 2500), (64, 128), 512),
            _paged(1, [100000, 77, 30000], 64, (64, 128), 2048),
        ],
        [
            *_dense(2, 3, 9, (4, 16), 4).refusals(
                k=Input((1, 9, 16)),
                weights=Input((2, 3, 5)),
                count=-1,
                bounds=Input((2, 3, 3), pt.int32),
                cu_seqlens_k=listed([0, 9]),
                seq_lens=listed([9, 9]),
            ),
            _case("200 heads", (2,), (9,), (200, 16), 4).refused("q", "too many heads"),
            *_paged(1, [20, 20], 16, (4, 16), 4).refusals(block_table=Input((3, 2), pt.int32), seq_lens=listed([1])),
        ],
        [_prefill(8192, quick=True), _prefill(32768), _decoding(64, 32768)],
        {"PyTorch": lambda: formulas.choose},
        tile=(2, 128),
        program_per_row=True,
        opaque=("bounds",),
    )
]
