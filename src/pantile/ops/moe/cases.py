"""References, test cases and benchmarks of `moe`."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from random import Random
from typing import Any

import numpy as np

import pantile as pt
from pantile.ops._formulas import activate, cast_like, library_of, torch
from pantile.ops._registry import Benchmark, Case, Entry, Function, Input, Prepared, Refusal, constant, listed
from pantile.ops._rows import cdiv
from pantile.ops._shapes import log_uniform
from pantile.ops.int4 import Int4Weight, codes
from pantile.ops.int4 import cases as int4
from pantile.ops.moe import moe, peers
from pantile.ops.scaled_gemm.scaling import BLOCK

QWEN, MIXTRAL = (2048, 768, 128, 8), (4096, 14336, 8, 2)
"""H, I, experts and choices of Qwen3-30B-A3B and of Mixtral 8x7B."""
GPT_OSS = (2880, 2880, 32, 4)
"""Those of gpt-oss-20b."""
_DENSE = "Pantile in bfloat16"


def _from_parts(x: Any, w1: Any, w2: Any, *rest: Any, packed: Any = None, **options: Any) -> Any:
    """With `packed`, which is I and the size of a group, w1 and w2 are the words of `Int4Weight`s."""
    if packed is not None:
        w1, w2 = (Int4Weight(*each) for each in _parts(x, w1, w2, packed, options))
    return moe(x, w1, w2, *rest, **options)


_from_parts.__wrapped__ = moe  # type: ignore[attr-defined]


def _parts(x: Any, w1: Any, w2: Any, packed: Any, options: dict[str, Any]) -> list[tuple[Any, ...]]:
    """The fields of each `Int4Weight`, whose scales and zeros it takes out of `options`."""
    return [
        (w, constant(options.pop(f"{name}_scale")), options.pop(f"{name}_zeros", None), None, columns, packed[1])
        for name, w, columns in (("w1", w1, np.shape(x)[-1]), ("w2", w2, packed[0]))
    ]


def _unpacked(x: Any, w1: Any, w2: Any, options: dict[str, Any]) -> Any:
    """The weights as three-dimensional tensors, if they were packed."""
    if (packed := options.pop("packed", None)) is None:
        return w1, w2
    matrices = [int4.dequantized(x, *each[:3], *each[4:]) for each in _parts(x, w1, w2, packed, options)]
    experts = len(w2) // x.shape[-1]
    return [w.reshape(experts, len(w) // experts, w.shape[1]) for w in matrices]


def _dense() -> Function:
    def inputs(x: Any, w1: Any, w2: Any, **rest: Any) -> dict[str, Any]:
        w1, w2 = _unpacked(x, w1, w2, rest)
        return {"x": x, "w1": w1, "w2": w2, **{name: each for name, each in rest.items() if hasattr(each, "shape")}}

    return Prepared(inputs, lambda packed, **arguments: moe(**arguments))


def _dequantized(w: Any, scale: Any) -> Any:
    """`w` is already in the dtype of `scale`."""
    if scale.ndim == 3 and scale.shape[1:] == tuple(-(-size // BLOCK) for size in w.shape[1:]):
        rows, columns = (np.arange(size) // BLOCK for size in w.shape[1:])
        return w * scale[:, rows][:, :, columns]
    return w * scale[(..., *[None] * (3 - scale.ndim))]


def _rounded(x: Any, narrow: Function) -> Any:
    """x, after a trip through FP8 in runs that share a scale."""
    library, runs = library_of(x), [x[..., start : start + BLOCK] for start in range(0, x.shape[-1], BLOCK)]
    scales = [library.amax(abs(run), -1)[..., None].clip(1e-30) / 448 for run in runs]
    return library.concatenate([x[..., :0], *(narrow(run / s) * s for run, s in zip(runs, scales, strict=True))], -1)


def _gemms(name: str, w: Any, like: Any, operand: Function, options: dict[str, Any]) -> list[Function]:
    """Each expert's GEMM with these weights, whose scale and bias it takes out of `options`.

    With a scale, `operand` quantises the input, except in float64, which gives the true result.
    """
    scale, bias = options.pop(f"{name}_scale", None), options.pop(f"{name}_bias", None)

    def gemm(expert: int, matrix: Any, x: Any) -> Any:
        y = (x if scale is None or x.itemsize == 8 else operand(x)) @ matrix.T
        return y if bias is None else y + bias[expert]

    matrices = w if scale is None else cast_like(_dequantized(cast_like(w, scale), scale), like)
    return [partial(gemm, expert, matrix) for expert, matrix in enumerate(matrices)]


def _gated(x: Any, inner: int, name: str, interleaved: bool = False, limit: Any = None, alpha: float = 1.702) -> Any:
    if x.shape[-1] == inner:
        return activate(x, name)
    gate, up = (x[..., ::2], x[..., 1::2]) if interleaved else (x[..., :inner], x[..., inner:])
    if limit is None:
        return activate(gate, name) * up
    return activate(alpha * gate.clip(None, limit), name) / alpha * (up.clip(-limit, limit) + 1)


def reference(x: Any, w1: Any, w2: Any, weights: Any, ids: Any, activation: str = "silu", **options: Any) -> Any:
    operand = partial(_rounded, narrow=lambda run: run.astype(pt.float8_e4m3fn.numpy).astype(x.dtype))
    w1, w2 = _unpacked(x, w1, w2, options)
    layers = _gemms("w1", w1, x, operand, options), _gemms("w2", w2, x, operand, options)
    rows, weights, ids = (each.reshape(math.prod(x.shape[:-1]), each.shape[-1]) for each in (x, weights, ids))
    y = np.zeros_like(rows)
    for expert, (first, second) in enumerate(zip(*layers, strict=True)):
        token, choice = np.nonzero(ids == expert)
        hidden = _gated(first(rows[token]), w2.shape[2], activation, **options)
        np.add.at(y, token, second(hidden) * weights[token, choice, None])
    return y.reshape(x.shape)


def baseline(x: Any, w1: Any, w2: Any, weights: Any, ids: Any, activation: str = "silu", **options: Any) -> Any:
    def operand(x: Any) -> Any:
        return _rounded(x.detach().float(), lambda run: run.to(w1.dtype).float()).to(x.dtype) + (x - x.detach())

    w1, w2 = _unpacked(x, w1, w2, options)
    layers = _gemms("w1", w1, x, operand, options), _gemms("w2", w2, x, operand, options)
    rows, weights, ids = (each[None].flatten(0, -2) for each in (x, weights, ids))
    y = torch.zeros_like(rows)
    for expert, (first, second) in enumerate(zip(*layers, strict=True)):
        token, choice = torch.where(ids == expert)
        hidden = _gated(first(rows[token]).to(x.dtype), w2.shape[2], activation, **options)
        y.index_add_(0, token, (second(hidden) * weights[token, choice, None]).to(y.dtype))
    return y.view(x.shape)


def _ids(tokens: int, experts: int, choices: int, skew: float = 0.0) -> Input:
    """Each token chooses different experts. With `skew`, some are far more popular than others."""

    def fill(x: Any) -> None:
        scores = np.random.default_rng(0).gumbel(size=(tokens, experts)) + skew * np.log1p(np.arange(experts))
        ids = np.argsort(scores, -1)[:, -choices:].astype(np.int32)
        x[...] = ids if isinstance(x, np.ndarray) else x.new_tensor(ids)

    return Input((tokens, choices), pt.int32, edit=fill)


def _case(tokens: int, h: int, i: int, experts: int, choices: int, skew: float = 0.0, **rest: Any) -> Case:
    inputs = {
        "x": Input((tokens, h)),
        "w1": Input((experts, 2 * i, h), scale=max(h, 1) ** -0.5),
        "w2": Input((experts, h, i), scale=max(i, 1) ** -0.5),
        "weights": Input((tokens, choices), mean=1 / choices, scale=0.3 / choices),
        "ids": _ids(tokens, experts, choices, skew),
    }
    name = f"{tokens} x {h} x {i}, {choices} of {experts}" + ", uneven" * bool(skew)
    return Case(name, inputs, **rest)


def _fp8(case: Case, first: str, second: str) -> Case:
    """Each layer has a scale for each "expert", "row" or "block"."""
    inputs = {}
    for name, kind in (("w1", first), ("w2", second)):
        e, n, k = shape = case.specs[name].shape
        scales = {"expert": (e,), "row": (e, n), "block": (e, cdiv(n, BLOCK), cdiv(k, BLOCK))}[kind]
        inputs[name] = Input(shape, pt.float8_e4m3fn)
        inputs[f"{name}_scale"] = Input(scales, pt.float32, mean=k**-0.5, scale=0.3 * k**-0.5)
    return replace(case.variant(f"FP8 by {first} and {second}", **inputs), gradients=False)


def _ungated(case: Case) -> Case:
    w1 = case.specs["w1"]
    experts, rows, columns = w1.shape
    return case.variant("ungated", w1=replace(w1, shape=(experts, rows // 2, columns)), activation="relu2")


def _packed(case: Case, group: int | None = 128, kind: str = "", scales: pt.DType | None = None) -> Case:
    """`kind` may be symmetric or MXFP4."""
    inputs: dict[str, Input] = {}
    for name in ("w1", "w2"):
        experts, rows, columns = case.specs[name].shape
        parts = int4.weight_inputs(experts * rows, columns, group, kind, scales)
        inputs |= {name + suffix: parts[key] for key, suffix in _SUFFIXES.items() if key in parts}
    label = "MXFP4" if kind == "MXFP4" else f"int4 {kind + ' ' * bool(kind)}by {group or 'row'}"
    return replace(case.variant(label, **inputs, packed=(case.specs["w2"].shape[2], group)), gradients=False)


def _biased(case: Case, name: str, **options: Any) -> Case:
    """The weights are stored transposed, as gpt-oss's are."""
    weights = {name: replace(case.specs[name], order=(0, 2, 1)) for name in ("w1", "w2")}
    biases = {f"{name}_bias": Input(spec.shape[:2], scale=0.5) for name, spec in weights.items()}
    return case.variant(name, **weights, **biases, **options)


def _timed(tokens: int, h: int, i: int, experts: int, choices: int, backward: bool = False) -> Benchmark:
    """The bytes count the experts that random choices are expected to reach."""
    reached, gemms = experts * (1 - (1 - choices / experts) ** tokens), 3 if backward else 1
    return Benchmark(
        _case(tokens, h, i, experts, choices),
        flops=6 * tokens * choices * h * i * gemms,
        bytes=round(2 * (3 * reached * h * i + 2 * tokens * h) * gemms),
        backward=backward,
        group="moe training" if backward else "moe",
        bound="compute" if tokens * choices > 256 * experts else "memory",
        quick=(tokens, experts) == (512, 128),
        peers=("transformers",) if backward else ("vLLM", "transformers", "Liger"),
    )


def _timed_packed(tokens: int, model: tuple[int, int, int, int]) -> Benchmark:
    """Against the same weights in 16 bits. gpt-oss's are MXFP4, and the others int4."""
    dense, is_mx = _timed(tokens, *model), model == GPT_OSS
    case = _biased(dense.case, "gpt-oss's form", interleaved=True, limit=7.0) if is_mx else dense.case
    case, bits = (_packed(case, codes.BLOCK, "MXFP4"), 4 + 8 / 32) if is_mx else (_packed(case), 4 + 24 / 128)
    moved = round(dense.bytes * bits / 16)
    return replace(dense, case=case, bytes=moved, group="4-bit experts", quick=False, peers=(_DENSE,))


def _drawn(random: Random) -> Benchmark:
    """The other three are OLMoE, DeepSeek-V2-Lite and Qwen3-Next."""
    model = random.choice([QWEN, MIXTRAL, (2048, 1024, 64, 8), (2048, 1408, 64, 6), (2048, 512, 512, 10)])
    return replace(_timed(log_uniform(random, 1024, 8192), *model), peers=("vLLM", "transformers"))


_SUFFIXES = {"weight": "", "scales": "_scale", "zeros": "_zeros"}
_SMALL = _case(2, 8, 8, 3, 2)
_GPT_OSS: dict[str, Any] = {"name": "gpt-oss's form", "interleaved": True, "limit": 1.5}
_SKIPPED = listed([[0, -1], [1, 1], [3, 1 << 32], [2, 0]], pt.int64)

ENTRIES = [
    Entry(
        _from_parts,
        reference,
        baseline,
        shaped=lambda rows, columns: _case(rows, columns, columns, 3, 2),
        tile=(8, 16),
        cases=[
            _case(9, 40, 24, 4, 2, quick=True),
            _case(1, 40, 24, 12, 9, gradients=False, quick=True),
            _case(200, 24, 16, 2, 2, dtype=pt.float16),
            _case(4, 18, 10, 3, 2, dtype=pt.float32, options={"activation": "gelu"}).variant("odd ids", ids=_SKIPPED),
            _fp8(_case(5, 144, 80, 3, 2), "block", "row"),
            _biased(_case(9, 40, 24, 4, 2, dtype=pt.float32), **_GPT_OSS),
            _biased(_case(4, 24, 16, 3, 2, quick=True).variant("odd ids", ids=_SKIPPED), "biases", interleaved=True),
            _case(1, 16, 8, 3, 2, gradients=False).variant("a second bias", w2_bias=Input((3, 16), pt.float32)),
            _fp8(_biased(_case(5, 144, 80, 3, 2), **_GPT_OSS), "row", "expert"),
            _ungated(_case(9, 40, 24, 4, 2)),
            _ungated(_case(1, 40, 24, 4, 2, gradients=False)),
            _packed(_case(5, 160, 40, 3, 2)),
            _packed(_biased(_case(1, 64, 32, 3, 2, quick=True), **_GPT_OSS), 32, "MXFP4"),
        ],
        large_cases=[
            _case(4096, *QWEN, skew=2.0, quick=True),
            _case(32, *QWEN, quick=True),
            _case(3, *QWEN, dtype=pt.float16, gradients=False),
            _biased(_case(1024, 2880, 2880, 8, 4), "gpt-oss's form", interleaved=True, limit=7.0),
            _case(512, 1024, 3584, 8, 2),
            _case(700, 301, 203, 260, 6),
            _case(300, 512, 256, 8, 2, dtype=pt.float32),
            _fp8(_case(4096, 1024, 768, 16, 4, quick=True), "block", "block"),
            _fp8(_case(40, 1024, 704, 16, 4), "row", "expert"),
            _ungated(_case(2048, 2688, 1856, 16, 6)),
            _packed(_case(2, *QWEN, quick=True)),
            _packed(_case(32, *QWEN, dtype=pt.float16, quick=True)),
            _packed(_case(700, 1024, 512, 8, 2), 32, "symmetric"),
            *(_packed(_biased(_case(tokens, *GPT_OSS), **_GPT_OSS), 32, "MXFP4") for tokens in (1, 32, 2000)),
        ],
        refusals=[
            Refusal("w1", _SMALL.variant("an odd number of rows", w1=(3, 15, 8))),
            Refusal("w2", _SMALL.variant("too few experts", w2=(2, 8, 8))),
            Refusal("ids", _SMALL.variant("too many tokens", ids=_SKIPPED)),
            Refusal("weights", _SMALL.variant("too few weights", weights=(2, 1))),
            Refusal("w2_scale", _SMALL.variant("a scale for 16-bit weights", w2_scale=Input((3,)))),
            Refusal("w1_scale", _fp8(_SMALL, "row", "row").variant("a misshapen scale", w1_scale=(3, 8))),
            Refusal("w1_bias", _SMALL.variant("a bias for the gate alone", w1_bias=Input((3, 8)))),
            Refusal("w2_bias", _SMALL.variant("one bias for all", w2_bias=Input((8,)))),
            Refusal("interleaved", _ungated(_SMALL).variant("interleaved", interleaved=True)),
            Refusal("w1", _packed(_SMALL.variant("a row too few", w1=(3, 15, 8)))),
            Refusal("limit", _biased(_SMALL, "a limit of 0", limit=0.0)),
            Refusal("activation", _biased(_SMALL, "a limit on GELU", limit=7.0, activation="gelu")),
            Refusal("activation", replace(_SMALL, options={"activation": "swish"})),
        ],
        benchmarks=[
            *(_timed(tokens, *model) for model in (QWEN, MIXTRAL) for tokens in (1, 32, 512, 8192)),
            _timed(8192, *QWEN, backward=True),
            *(_timed_packed(tokens, model) for model in (QWEN, MIXTRAL, GPT_OSS) for tokens in (1, 8, 32)),
            _timed_packed(8192, GPT_OSS),
        ],
        peers={"vLLM": peers.vllm, "transformers": peers.transformers, "Liger": peers.liger, _DENSE: _dense},
        opaque=("w1", "w2"),
        constants=("w1_scale", "w2_scale"),
        sweeps={"experts": _drawn},
        program_per_row=True,
    )
]
