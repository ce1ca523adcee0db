"""Test cases and benchmarks of attention."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from random import Random
from typing import Any

import pantile as pt
from pantile.ops._registry import Benchmark, Case, Entry, Input, Refusal, Worked, filled, listed, torch_peers
from pantile.ops._shapes import log_uniform
from pantile.ops.attention import attention, formulas, merge_attention, peers
from pantile.ops.attention.formulas import portable

Pair = int | tuple[int, int]
_LOWEST_BFLOAT16 = -(2 - 2.0**-7) * 2.0**127
_WINDOW = 1024
_DOCUMENTS = (700, 2300, 2600, 4096, 5900, 6100)  # where each after the first starts


def _documents(xp: Any) -> Callable[..., Any]:
    def document(position: Any) -> Any:
        number = position * 0
        for start in _DOCUMENTS:
            number = xp.where(position >= start, start, number)
        return number

    return lambda b, h, i, j: (document(i) == document(j)) & (j <= i)


SOFTCAP = portable(lambda xp: lambda score, b, h, i, j: 30 * xp.tanh(score * (1 / 30)))
WINDOW = portable(lambda xp: lambda b, h, i, j: (j <= i) & (i - j < _WINDOW))
DOCUMENTS = portable(_documents)
_TILTED = portable(lambda xp: lambda score, b, h, i, j: score * xp.cos(score * 0.25) + (i - j + b - h) % 5 * 0.25)
_BLOCKS = portable(lambda xp: lambda b, h, i, j: ((i // 128 + j // 128 + b + h) % 3 != 0) & ((j < 256) | (j % 7 != 0)))
_PREFIX = portable(lambda xp: lambda b, h, i, j: (j < 20) | ((j <= i) & (i - j < 40)))
_PADDED = portable(lambda xp: lambda score, b, h, i, j: xp.where((j <= i) & (j >= 4), score, -3e38))


def _case(batch: int, lengths: Pair, heads: Pair, sizes: Pair, label: str | None = None, **arguments: Any) -> Case:
    """A pair is for q and k, or for D and Dv."""
    pairs = [each if isinstance(each, tuple) else (each, each) for each in (lengths, heads, sizes)]
    (m, n), (h, g), (d, e) = pairs
    inputs = {"q": Input((batch, m, h, d)), "k": Input((batch, n, g, d)), "v": Input((batch, n, g, e))}
    name = " x ".join([str(batch), *(str(a) if a == b else f"{a}/{b}" for a, b in pairs)])
    return Case.of(name, inputs, label, **arguments)


def _starts(lengths: Sequence[int], dtype: pt.DType = pt.int32) -> Input:
    return listed([*accumulate(lengths, initial=0)], dtype)


def _varlen(rows: Sequence[int], keys: Sequence[int], heads: Any, sizes: Any, spare: int = 0, **rest: Any) -> Case:
    dense = _case(len(rows), (sum(rows) + spare, sum(keys) + spare), heads, sizes, **rest)
    inputs = {name: Input(x.shape[1:]) if name in "qkv" else x for name, x in dense.specs.items()}
    inputs |= {"cu_seqlens_q": _starts(rows), "cu_seqlens_k": _starts(keys, pt.int64 if spare else pt.int32)}
    return Case(f"varlen {dense.name}", inputs, dense.options, dense.dtype, dense.quick)


def _top_left(mask: Any) -> None:
    mask[...] = False
    mask[..., :4, :4] = True


def _left_padding(mask: Any) -> None:
    mask[...] = True
    mask[0, ..., :140] = False


def _holes(mask: Any) -> None:
    mask[..., 3, :] = mask[..., :, 5] = -math.inf


def _lowest(mask: Any) -> None:
    mask[..., :130] = -3e38


def _padded(value: float, dtype: pt.DType | None = None) -> Input:
    """A causal mask as transformers makes it, whose first 4 keys are padding. Its first 4 rows are all `value`."""

    def edit(mask: Any) -> None:
        mask[...] = value
        for row in range(4, len(mask)):
            mask[row, 4 : row + 1] = 0

    return Input((40, 40), dtype, edit=edit)


def _huge(length: int, power: int, label: str = "", **rest: Any) -> Case:
    """With q and k both scaled by a power of two."""
    large = Input((1, length, 2, 64), scale=2.0**power)
    return _case(1, length, 2, 64, f"q and k times 2^{power}{label}", q=large, k=large, **rest)


def _slopes(*shape: int) -> Input:
    return Input(shape, pt.float32, mean=0.05, scale=0.01)


def _fp8(batch: int, length: int, heads: tuple[int, int], size: int, **rest: Any) -> Case:
    shapes = {"q_scale": (batch, heads[0]), "k_scale": (heads[1],), "v_scale": ()}
    scales: dict[str, Any] = {name: Input(shape, pt.float32, mean=0.8, scale=0.1) for name, shape in shapes.items()}
    return _case(batch, length, heads, size, "scales", dtype=pt.float8_e4m3fn, gradients=False, **scales, **rest)


_SINKS = Input((2,), pt.float32, mean=2)
_EVERYTHING: dict[str, Any] = {"causal": True, "window": (90, None), "softcap": 4.0}
_EVERYTHING |= {"sinks": _SINKS, "alibi_slopes": _slopes(2)}
_EVERYTHING |= {"dropout_p": 0.2, "seed": 5, "score_mod": _TILTED, "mask_mod": _BLOCKS, "return_lse": True}
# Of two equally accurate gradients with only two elements, one has twice the other's error about a time in five.
_SIX_HEADS: dict[str, Any] = {**_EVERYTHING, "sinks": Input((6,), pt.float32, mean=2), "alibi_slopes": _slopes(2, 6)}

_CASES = [
    _case(1, 300, (2, 1), 128, causal=True, quick=True),
    _case(2, (70, 260), 2, 64, dtype=pt.float16, return_lse=True),
    _case(1, (200, 60), 2, 40, causal=True, return_lse=True),
    _case(2, (1, 150), (4, 2), 64, causal=True),
    _case(1, (0, 5), 2, 8),
    _case(2, (5, 0), 2, 8, return_lse=True),
    _case(2, (5, 0), 2, 8, sinks=_SINKS, return_lse=True),
    _case(1, 150, 1, (192, 128), causal=True),
    _case(1, 170, 1, 256, causal=True, dtype=pt.float16),
    _case(1, 130, 1, (96, 8), scale=-0.2),
    _case(1, 70, (2, 1), 512, causal=True),
    _case(1, (20, 40), 1, (257, 300), mask=Input((20, 40), pt.bool_), dtype=pt.float32),
    _case(2, 70, (2, 1), (26, 13), causal=True),
    _case(1, 40, 2, (1, 3), dtype=pt.float32),
    _case(1, (70, 90), (2, 1), (24, 48), causal=True, dtype=pt.float32),
    _case(1, 40, 1, 256, dtype=pt.float32, softcap=2.0),
    _case(1, 400, 1, 64, window=(100, 20)),
    _case(1, (140, 300), 1, 64, window=(0, None), scale=0.3),
    _case(1, 140, 2, 64, softcap=1.5, causal=True),
    _case(2, (140, 100), 2, 64, sinks=_SINKS, causal=True, return_lse=True),
    _case(2, (100, 140), (2, 1), 64, alibi_slopes=_slopes(2, 2)),
    _case(1, 8, 1, 8, "a mask of the top left", mask=Input((8, 8), pt.bool_, edit=_top_left), return_lse=True),
    _case(2, 270, 1, 64, "left padding", mask=Input((2, 1, 1, 270), pt.bool_, edit=_left_padding), causal=True),
    _case(1, (130, 70), (2, 1), 64, "a random mask", mask=Input((2, 130, 70), pt.bool_)),
    _case(2, (70, 136), 2, 128, "an additive mask", mask=Input((2, 1, 70, 136), edit=_holes)),
    _case(1, (9, 141), 2, 32, "a mask of -3e38", mask=Input((141,), pt.float32, edit=_lowest)),
    _case(1, 40, 2, 64, "rows of finfo.min", mask=_padded(_LOWEST_BFLOAT16), return_lse=True, quick=True),
    _case(1, 40, 2, 64, "rows of finfo.min", mask=_padded(-65504.0), dtype=pt.float16, deterministic=True),
    _case(1, 40, 2, 16, "rows of -1e9", mask=_padded(-1e9), dtype=pt.float32),
    _case(1, 40, 2, 64, "rows that score_mod hides", score_mod=_PADDED),
    _huge(200, 15, return_lse=True, quick=True),
    _huge(40, 40, ", sinks", causal=True, sinks=_SINKS),
    _case(1, 2, 1, 64, "a tiny call"),
    _case(2, 140, (2, 1), 64, dropout_p=0.3, seed=(1 << 40) + 3),
    _case(2, 140, (2, 1), 64, score_mod=_TILTED),
    _case(2, (270, 400), (2, 1), 64, mask_mod=_BLOCKS, quick=True),
    _case(1, 400, 2, 64, mask_mod=_PREFIX, deterministic=True),
    _case(1, (150, 270), (2, 1), 128, causal=True, deterministic=True),
    _case(1, 150, (2, 1), 64, "every option", **_EVERYTHING),
    _case(2, 70, (6, 3), 16, "every option", dtype=pt.float32, deterministic=True, **_SIX_HEADS),
    _varlen((130, 0, 1, 20), (130, 0, 1, 20), (2, 1), 128, causal=True, return_lse=True, quick=True),
    _varlen((5, 70, 0, 140), (0, 150, 9, 30), 2, (64, 32), spare=3, sinks=_SINKS, alibi_slopes=_slopes(4, 2)),
    _varlen((140, 3, 60), (140, 50, 200), (2, 1), 64, label="every option", deterministic=True, **_EVERYTHING),
    _varlen((40, 70), (40, 70), 1, 16, window=(9, 3), dtype=pt.float32),
    _fp8(2, 140, (2, 1), 128, causal=True),
    _fp8(1, 70, (2, 2), 24),
]

_BLIND = [
    _case(1, (9, 140), 2, 16, "a false mask", mask=filled((9, 140), False, pt.bool_), return_lse=True),
    _case(1, (9, 140), 2, 16, "a mask of -inf", mask=filled((9, 140), -math.inf), return_lse=True),
    _case(1, (9, 0), 2, 16, "no keys", return_lse=True),
]

_LARGE = [
    _case(3, 2100, (8, 2), 128, causal=True, quick=True),
    _case(2, 2048, 16, 128, quick=True),
    _case(2, (1500, 3001), 8, 64, dtype=pt.float16, causal=True, return_lse=True),
    _case(2, 1100, 16, 256, causal=True),
    _case(1, 1100, (16, 2), 512, causal=True),
    _case(2, (1, 1500), (16, 2), 512, causal=True),
    _case(2, 700, 16, 100, causal=True),
    _huge(2100, 15, causal=True),
    _case(2, 1100, 16, (192, 128), causal=True, deterministic=True),
    _case(2, 1300, 12, 80, window=(500, 0), softcap=20.0),
    _case(2, 700, (9, 3), 64, causal=True, dtype=pt.float32),
    _case(1, 6500, (4, 2), 128, mask_mod=DOCUMENTS),
    _case(2, 1200, 8, 128, mask=Input((1200, 1200)), dropout_p=0.1, seed=1),
    _varlen((1000, 1, 0, 2500, 129, 640), (1000, 900, 3, 2500, 129, 64), (16, 4), 128, causal=True, quick=True),
    _fp8(2, 2100, (16, 4), 128, causal=True),
]


_refusal = _case(2, 4, (4, 2), 16).refused
_REFUSALS = [
    _refusal("k", "another head size", k=Input((2, 4, 2, 8))),
    _refusal("k", "another batch size", k=Input((1, 4, 2, 16))),
    _refusal("k", "heads that do not divide", k=Input((2, 4, 3, 16))),
    _refusal("v", "another length", v=Input((2, 5, 2, 16))),
    _refusal("v", "a head size of 0", v=Input((2, 4, 2, 0))),
    _refusal("v", "a head size of 513", v=Input((2, 4, 2, 513))),
    _refusal("v", "another dtype", v=Input((2, 4, 2, 16), pt.float16)),
    _refusal("q", "three dimensions", q=Input((8, 4, 16))),
    _refusal("sinks", "a sink for each KV head", sinks=Input((2,))),
    _refusal("alibi_slopes", "too few slopes", alibi_slopes=Input((3,))),
    _refusal("mask", "a mask that does not broadcast", mask=Input((3, 4), pt.bool_)),
    _refusal("mask", "a mask of integers", mask=Input((4, 4), pt.int32)),
    _refusal("window", "a window of -2", window=(-2, 0)),
    _refusal("window", "a window with one side", window=3),
    _refusal("softcap", "a softcap of 0", softcap=0.0),
    _refusal("scale", "a scale of NaN", scale=math.nan),
    _refusal("dropout_p", "a chance of 1.5", dropout_p=1.5),
    _refusal("seed", "two seeds", dropout_p=0.5, seed=Input((2,), pt.int64)),
    _refusal("mask_mod", "a plain function", mask_mod=len),
    _refusal("cu_seqlens_k", "only cu_seqlens_q", cu_seqlens_q=_starts((4, 4))),
    _refusal("k_scale", "a scale without FP8", k_scale=Input((), pt.float32)),
]


def _benchmarks(case: Case, share: float, baselines: Any, group: str = "", quick: bool = False) -> list[Benchmark]:
    """`share` is how much of the matrix of scores is seen."""
    (batch, length, heads, size), keys = case.specs["q"].shape, case.specs["k"].shape
    flops = int(4 * batch * heads * length * keys[1] * size * share)
    moved = 2 * case.dtype.bytes * (batch * length * heads * size + math.prod(keys))
    made = partial(Benchmark, case, bound="compute", peers=tuple(baselines), quick=quick)
    return [
        made(flops, moved, group=group or "attention"),
        made(flops * 7 // 2, 3 * moved, backward=True, group=group or "attention with backward"),
    ]


def _fused(batch: int, length: Pair, heads: Pair, size: int, causal: bool, quick: bool = False) -> list[Benchmark]:
    case = _case(batch, length, heads, size, causal=True) if causal else _case(batch, length, heads, size)
    return _benchmarks(case, 0.5 if causal else 1, peers.FUSED, quick=quick)


def _flexible(label: str, share: float, **functions: Any) -> list[Benchmark]:
    return _benchmarks(_case(2, 8192, 16, 128, label, **functions), share, peers.FLEXIBLE, "user functions")


def _drawn_long(random: Random, backward: bool) -> Benchmark:
    """Self-attention over up to 16,384 tokens in all, as in training."""
    length, size, causal = log_uniform(random, 1024, 16384), random.choice([64, 128, 128, 256]), random.random() < 1 / 2
    heads = 2048 // size
    return _fused(16384 // length, length, (heads, heads // random.choice([1, 4])), size, causal)[backward]


def _drawn_lengths(random: Random) -> tuple[int, int, bool]:
    """Queries, keys, and whether it is causal. SDPA's causal mask is ours only if the two are as many."""
    queries = log_uniform(random, 1, 4096)
    if queries >= 64 and random.random() < 3 / 4:
        return queries, queries, random.random() < 1 / 2
    return queries, log_uniform(random, 64, 8192), False


def _drawn_call(random: Random) -> Benchmark:
    (queries, keys, causal), size = _drawn_lengths(random), random.choice([40, 64, 64, 80, 96, 128, 128, 160, 192, 256])
    heads = random.choice([(8, 8), (12, 12), (16, 16), (32, 32), (8, 2), (16, 4), (32, 8)])
    batch = log_uniform(random, 1, min(8, 8192 // queries))
    return _fused(batch, (queries, keys), heads, size, causal)[queries > 1 and random.random() < 1 / 2]


def _drawn_float32(random: Random, tf32: bool = False) -> Benchmark:
    """SDPA's fused kernel for float32 takes no grouped heads."""
    (queries, keys, causal), size = _drawn_lengths(random), random.choice([64, 80, 128])
    batch, heads = log_uniform(random, 1, min(8, 4096 // queries)), random.choice([8, 12, 16])
    case = _case(batch, (queries, keys), heads, size, dtype=pt.float32)
    both = _benchmarks(case.variant("causal", causal=True) if causal else case, 0.5 if causal else 1, peers.FLOAT32)
    return replace(both[queries > 1 and random.random() < 1 / 2], tf32=tf32)


_EDGES = (0, *_DOCUMENTS, 8192)
_BENCHMARKS = [
    *_fused(2, 8192, 16, 128, False),
    *_fused(2, 8192, 16, 128, True),
    *_fused(4, 4096, (32, 8), 128, True, quick=True),
    *_fused(16, 1024, (32, 8), 128, True),
    *_fused(4, 4096, 32, 64, False),
    *_fused(4, 4096, 8, 256, True),
    *_flexible("softcap function", 1, score_mod=SOFTCAP),
    *_flexible("window function", (_WINDOW * 8192 - _WINDOW**2 / 2) / 8192**2, mask_mod=WINDOW),
    *_flexible("document function", sum((b - a) ** 2 for a, b in pairwise(_EDGES)) / 2**27, mask_mod=DOCUMENTS),
]


def _merge(*shape: int, empty: bool = False, **rest: Any) -> Case:
    def hide(lse: Any, tokens: slice) -> None:
        lse[..., tokens] = -math.inf

    def poison(out: Any) -> None:
        out[..., :2, :, :] = math.nan

    levels = partial(Input, (*shape[:-3], shape[-2], shape[-3]), pt.float32, scale=3)
    inputs = {
        "out_a": Input(shape, edit=poison if empty else None),
        "lse_a": levels(edit=partial(hide, tokens=slice(0, 2)) if empty else None),
        "out_b": Input(shape),
        "lse_b": levels(edit=partial(hide, tokens=slice(1, 3)) if empty else None),
    }
    return Case(" x ".join(map(str, shape)) + ", empty rows" * empty, inputs, **rest)


_TWO = _merge(1, 2, 3, 8).inputs
_EMPTY = filled((1, 3, 2), -math.inf, pt.float32)
_NEITHER = Case("two empty results", {**_TWO, "lse_a": _EMPTY, "lse_b": _EMPTY}, gradients=False)
_MERGED = 4 * 4096 * 32 * 128

ENTRIES = [
    Entry(
        attention,
        formulas.reference,
        formulas.baseline,
        # With two tiles of keys the sum for dq has one order, as the checks that compare bits need.
        shaped=lambda batch, length: _case(batch, length, (2, 1), 16, causal=True),
        tile=(1, 128),
        cases=_CASES,
        large_cases=_LARGE,
        refusals=_REFUSALS,
        benchmarks=_BENCHMARKS,
        peers={**peers.FUSED, **peers.FLOAT32, **peers.FLEXIBLE},
        sweeps={
            "attention-forward": partial(_drawn_long, backward=False),
            "attention-backward": partial(_drawn_long, backward=True),
            "attention-calls": _drawn_call,
            "float32": _drawn_float32,
            "tf32": partial(_drawn_float32, tf32=True),
        },
        program_per_row=True,
        nothing=[Worked(case, (0.0, -math.inf)) for case in _BLIND],
        opaque=("seed",),
        unordered=("gradient of q",),
    ),
    Entry(
        merge_attention,
        formulas.merge_reference,
        formulas.merge_baseline,
        shaped=lambda batch, length: _merge(batch, length, 2, 16),
        tile=(1, 128),
        cases=[_merge(2, 37, 3, 128, empty=True, quick=True), _merge(50, 2, 40, dtype=pt.float32)],
        large_cases=[_merge(4, 1000, 16, 128, dtype=pt.float16)],
        refusals=[
            Refusal("out_b", Case("another shape", {**_TWO, "out_b": (1, 2, 3, 16)})),
            Refusal("lse_a", Case("tokens before heads", {**_TWO, "lse_a": Input((1, 2, 3), pt.float32)})),
            Refusal("lse_b", Case("a narrow LSE", {**_TWO, "lse_b": (1, 3, 2)})),
        ],
        benchmarks=[Benchmark(_merge(4, 4096, 32, 128), 3 * _MERGED, 6 * _MERGED + 12 * _MERGED // 128)],
        peers=torch_peers(formulas.merge_baseline),
        program_per_row=True,
        nothing=[Worked(_NEITHER, (0.0, -math.inf))],
    ),
]
