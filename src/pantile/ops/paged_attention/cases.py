"""Test cases and benchmarks of the operators on paged caches."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from random import Random
from typing import Any

import pantile as pt
from pantile.ops._registry import Benchmark, Case, Entry, Input, Worked, listed, torch_peers
from pantile.ops._rows import cdiv
from pantile.ops._shapes import log_uniform
from pantile.ops.paged_attention import formulas, mla_decode, paged_attention, peers, rope_and_cache, write_kv_cache

E4M3, F16, F32 = pt.float8_e4m3fn, pt.float16, pt.float32
_SCALE = Input((), F32, 0.7, 0.05)


def _below(count: int, limit: int, dtype: pt.DType = pt.int32) -> Input:
    def edit(x: Any) -> None:
        x %= limit

    return Input((count,), dtype, edit=edit)


def _shuffled(shape: tuple[int, ...], step: int = 1, first: int = 0, dtype: pt.DType = pt.int32) -> Input:
    """`first`, `first + step` and so on, in a random order."""

    def edit(x: Any) -> None:
        x[...] = x.reshape(-1).argsort().reshape(x.shape) * step + first

    return Input(shape, dtype, edit=edit)


def _paged(
    lengths: Sequence[int],
    queries: int | Sequence[int] = 1,
    heads: tuple[int, int] = (4, 2),
    sizes: tuple[int, int] = (64, 64),
    page: int = 16,
    cached: pt.DType | None = None,
    **arguments: Any,
) -> Case:
    """A list of queries makes q varlen, with a token before the first sequence and two after the last."""
    batch, longest = len(lengths), max(lengths, default=0)
    width = cdiv(longest, page)
    tokens = (batch, queries) if isinstance(queries, int) else (sum(queries) + 3,)
    caches = [Input((batch * width, page, heads[1], size), cached) for size in sizes]
    inputs = dict(zip(("q", "k_cache", "v_cache"), (Input((*tokens, heads[0], sizes[0])), *caches), strict=True))
    inputs |= {"block_table": _shuffled((batch, width)), "seq_lens": listed(lengths)}
    if not isinstance(queries, int):
        inputs["cu_seqlens_q"] = listed([*accumulate(queries, initial=1)])
    keys = f"{batch} x {'' if len(set(lengths)) == 1 else 'up to '}{longest}"
    asking = "" if queries == 1 else f", {queries if isinstance(queries, int) else 'mixed'} queries"
    shape = f"heads {heads[0]}/{heads[1]} x {sizes[0]}, page {page}"
    name = f"{keys}{asking}, {shape}{f', {cached} cache' if cached else ''}"
    return Case.of(name, inputs, gradients=False, **arguments)


def _latent(lengths: Sequence[int], heads: int, page: int = 64, queries: int = 1, size: int = 576, **rest: Any) -> Case:
    case = _paged(lengths, queries, (heads, 1), (size, size), page, **rest)
    inputs = {name: x for name, x in case.specs.items() if not name.endswith("_cache")}
    return replace(
        case, inputs={"cache": Input((*case.specs["k_cache"].shape[:2], size), rest.get("cached")), **inputs}
    )


def _changing(case: Case, longest: int) -> Case:
    """With lengths that differ from seed to seed."""
    return case.given(seq_lens=_below(case.specs["seq_lens"].shape[0], longest + 1))


def _uneven(batch: int, longest: int) -> list[int]:
    """A few long sequences among many short ones."""
    return [max(longest // (number * 37 % batch + 1) - number, 1) for number in range(batch)]


def _timed(case: Case, lengths: Sequence[int], group: str, **how: Any) -> Benchmark:
    specs = case.specs
    caches = [x for name, x in specs.items() if name.endswith("cache")]
    row = sum(x.shape[-1] * (x.shape[2] if len(x.shape) == 4 else 1) * (x.dtype or case.dtype).bytes for x in caches)
    _, queries, heads, size = specs["q"].shape
    width = size + (512 if len(caches) == 1 else size)
    scores = heads * queries * sum(2 * length - queries + 1 for length in lengths)
    moved = sum(lengths) * row + 2 * len(lengths) * queries * heads * width
    return Benchmark(case, scores * width, moved, **how, group=group)


def _decoding(lengths: Sequence[int], quick: bool = False) -> Benchmark:
    return _timed(_paged(lengths, 1, (32, 8), (128, 128)), lengths, "paged decode", quick=quick)


def _alone(lengths: Sequence[int], queries: int, bound: str, **arguments: Any) -> Benchmark:
    case = _paged(lengths, queries, (32, 8), (128, 128), **arguments)
    return _timed(case, lengths, "paged, no peer", bound=bound, peers=())


def _latent_decoding(lengths: Sequence[int], heads: int, quick: bool = False) -> Benchmark:
    bound = "compute" if heads > 64 else "memory"
    return _timed(_latent(lengths, heads), lengths, "latent decode", bound=bound, quick=quick)


def _drawn_latent(random: Random) -> Benchmark:
    """Half of the batches have sequences of one length."""
    batch, longest = log_uniform(random, 8, 128), log_uniform(random, 1024, 8192)
    shortest = random.choice([longest, longest // 8])
    return _latent_decoding([random.randint(shortest, longest) for _ in range(batch)], 128)


def _written(
    tokens: int, heads: int = 2, sizes: tuple[int, int] = (64, 64), page: int = 16, cached: Any = None, **arguments: Any
) -> Case:
    """Every other slot is written, from -1 on."""
    pages = 2 * cdiv(tokens + 1, page) + 2
    inputs = {"k": Input((tokens, heads, sizes[0])), "v": Input((tokens, heads, sizes[1]))}
    inputs |= {f"{name}_cache": Input((pages, page, *x.shape[1:]), cached) for name, x in inputs.items()}
    inputs["slots"] = _shuffled((tokens,), 2, -1)
    name = f"{tokens} x {heads} x {sizes[0]}{f', {cached} cache' if cached else ''}"
    return Case.of(name, inputs, gradients=False, **arguments)


def _rotated(tokens: int, heads: tuple[int, int], size: int, pairs: int, norm: bool = True, **arguments: Any) -> Case:
    case = _written(tokens, heads[1], (size, size), **arguments)
    tables = {name: Input((50, pairs), F32, scale=0.7) for name in ("cos", "sin")}
    weights = {name: Input((size,), mean=1, scale=0.2) for name in ("q_weight", "k_weight") if norm}
    inputs = {"q": Input((tokens, heads[0], size)), **tables, "positions": _below(tokens, 50), **weights, **case.inputs}
    return replace(case, name=f"{heads[0]} heads, {pairs} pairs, {case.name}", inputs=inputs)


@functools.wraps(rope_and_cache)
def _rope_and_caches(*tensors: Any, **arguments: Any) -> Any:
    result = rope_and_cache(*tensors, **arguments)
    return result if isinstance(result, tuple) else (result, arguments["k_cache"], arguments["v_cache"])


def _moved(tokens: int, heads: int) -> int:
    return 4 * tokens * heads * 128


_MIXED = [300, 1, 77, 0, 130], [1, 1, 77, 0, 40]
_SLOTS: dict[str, Any] = {"label": "", "slots": _shuffled((8192,), 2, dtype=pt.int64)}

ENTRIES = [
    Entry(
        paged_attention,
        formulas.paged,
        formulas.paged,
        lambda rows, keys: _changing(_paged([keys] * rows, sizes=(32, 32), page=8, return_lse=True), keys),
        [
            _paged([333, 5, 0, 64], heads=(8, 2), sizes=(128, 128), return_lse=True, quick=True),
            _paged(*_MIXED, heads=(4, 1), return_lse=True, quick=True),
            _paged([150, 37], 3, (7, 1), (72, 40), 5, dtype=F16, window=(40, 0), sinks=Input((7,)), return_lse=True),
            _paged([200, 2], 4, page=256, causal=False, window=(70, 1), softcap=5.0, scale=0.3),
            _paged([90, 31], 2, page=1, sizes=(256, 256), heads=(1, 1)),
            _paged([90, 31], 9, sizes=(512, 512), heads=(2, 1)),
            _paged([50, 3], sizes=(26, 300)),
            _paged([150, 37], 3, alibi_slopes=Input((2, 4), F32, 0.05, 0.01), causal=False, return_lse=True),
            _paged(*_MIXED, sizes=(32, 32), alibi_slopes=Input((4,), F32, 0.05, 0.01), softcap=5.0),
            _paged([140, 3], cached=E4M3, k_scale=_SCALE, v_scale=replace(_SCALE, shape=(2,)), quick=True),
            _paged([70, 9], 2, sizes=(24, 24), dtype=F32, sinks=Input((4,)), scale=-0.2, return_lse=True),
            _paged(*_MIXED, heads=(2, 1), sizes=(32, 32), batch_invariant=True, window=(100, 0)),
            _paged([100], heads=(4, 4), label="a table of int64", block_table=_shuffled((1, 7), dtype=pt.int64)),
            _paged([40, 40], label="a full table and padding", seq_lens=listed([48, -1], pt.int64)),
        ],
        [
            _paged(_uneven(300, 3000), 1, (32, 8), (128, 128), quick=True),
            _paged([20000], 1, (28, 4), (128, 128), 32, return_lse=True),
            _paged([3000, 1, 700, 2049], [1, 1, 700, 600], (32, 8), (128, 128), quick=True, return_lse=True),
            _paged([3000, 900], [400, 1], (16, 2), (64, 64), 64, window=(127, 0), sinks=Input((16,))),
            _paged([3000, 900], [400, 1], (8, 4), (256, 256), cached=E4M3, softcap=30.0),
            _paged([3000, 900], 1, (16, 2), (512, 512)),
            _paged([4000, 77], 8, (16, 4), (128, 128), 3, dtype=F16),
        ],
        _paged([20, 20]).refusals(
            q=Input((2, 1, 3, 64)),
            k_cache=Input((4, 16, 2, 32)),
            v_cache=Input((4, 8, 2, 64)),
            block_table=_shuffled((3, 2)),
            seq_lens=Input((2,), F32),
            sinks=Input((3,)),
            alibi_slopes=Input((3, 4)),
            k_scale=_SCALE,
            out=Input((2, 1, 4, 32)),
            window=(-2, 0),
            softcap=0.0,
        ),
        [
            _decoding([4096] * 64, quick=True),
            _decoding([32768]),
            _decoding([512] * 256),
            _decoding(_uneven(32, 16384)),
            _decoding([1000] * 8),
            _alone([4096] * 64, 1, "memory", cached=E4M3),
            _alone([4096] * 64, 1, "memory", batch_invariant=True),
            _alone([8192] * 2, 2048, "compute"),
        ],
        peers.DECODE,
        tile=(2, 128),
        program_per_row=True,
        nothing=[Worked(_paged([20, 20], label="no keys", seq_lens=listed([0, 0]), return_lse=True), (0.0, -math.inf))],
    ),
    Entry(
        mla_decode,
        formulas.latent,
        formulas.latent,
        lambda rows, keys: _changing(_latent([keys] * rows, 4, 8, size=96, value_dim=64, return_lse=True), keys),
        [
            _latent([150, 0, 17], 16, return_lse=True, quick=True),
            _latent([70], 128, scale=0.1, quick=True),
            _latent([150, 17], 16, cached=E4M3, cache_scale=_SCALE, return_lse=True),
            _latent([70], 64, cached=E4M3),
            _latent([50, 20], 20, 7, 2, dtype=F16),
            _latent([40], 3, 16, size=64, value_dim=64, dtype=F32),
        ],
        [
            _latent(_uneven(40, 6000), 128, quick=True),
            _latent([9000], 16, 16, 2),
            _latent([300, 200], 16, 1, dtype=F32),
        ],
        _latent([20], 4).refusals(cache=Input((1, 64, 512)), value_dim=100, q=Input((1, 4, 576)), cache_scale=_SCALE),
        [
            _latent_decoding([4096] * 64, 16),
            _latent_decoding([4096] * 64, 128, quick=True),
            _latent_decoding(_uneven(32, 16384), 16),
            _latent_decoding(_uneven(32, 16384), 128),
        ],
        peers.LATENT,
        {"mla": _drawn_latent},
        tile=(2, 64),
        program_per_row=True,
        nothing=[Worked(_latent([20], 4, label="no keys", seq_lens=listed([0]), return_lse=True), (0.0, -math.inf))],
    ),
    Entry(
        write_kv_cache,
        formulas.write,
        formulas.write,
        lambda tokens, size: _written(tokens, 2, (size, size), 4),
        [
            _written(21, 3, (128, 40), 5, quick=True),
            _written(9, cached=E4M3, k_scale=_SCALE, v_scale=replace(_SCALE, shape=(2,))),
            _written(5, 1, (512, 64), dtype=F32, label="padding", slots=listed([3, -1, -1, 0, 63], pt.int64)),
        ],
        refusals=_written(5).refusals(
            v=Input((4, 2, 64)), v_cache=Input((4, 16, 2, 64), F16), slots=_below(4, 4), k_scale=_SCALE
        ),
        benchmarks=[Benchmark(_written(8192, 8, (128, 128), **_SLOTS), 0, _moved(8192, 16), group="caches")],
        peers=torch_peers(peers.scatter),
        tile=(4, 64),
        program_per_row=True,
        writes=("k_cache", "v_cache"),
    ),
    Entry(
        _rope_and_caches,
        formulas.rope_write,
        formulas.rope_write,
        lambda tokens, size: _rotated(tokens, (4, 2), size, size // 2, page=4),
        [
            _rotated(5, (8, 2), 128, 64, quick=True),
            _rotated(4, (7, 1), 80, 12, dtype=F16, weight_offset=1.0, eps=0.1),
            _rotated(4, (2, 2), 64, 16, False, interleaved=True, dtype=F32, quick=True),
            _rotated(6, (4, 2), 64, 32, cached=E4M3, k_scale=_SCALE, v_scale=_SCALE),
        ],
        refusals=_rotated(5, (4, 2), 64, 32).refusals(
            q=Input((5, 3, 64)), sin=Input((50, 16)), k_weight=Input((32,)), eps=-1.0
        ),
        benchmarks=[Benchmark(_rotated(8192, (32, 8), 128, 64, **_SLOTS), 0, _moved(8192, 48), group="caches")],
        peers=torch_peers(peers.rope_scatter),
        tile=(4, 64),
        program_per_row=True,
        writes=("k_cache", "v_cache"),
    ),
]
