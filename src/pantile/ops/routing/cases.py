"""References, test cases and benchmarks of `route`."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import pantile as pt
from pantile.ops._formulas import torch
from pantile.ops._registry import Benchmark, Case, Entry, Input, Refusal, Worked, filled, torch_peers
from pantile.ops.routing import route


def reference(logits: Any, k: int, bias: Any = None, renormalize: bool = True, **options: Any) -> Any:
    powers = np.exp(logits - logits.max(-1, keepdims=True, initial=-math.inf))
    sigmoid = options.get("scoring") == "sigmoid"
    scores = 1 / (1 + np.exp(-logits)) if sigmoid else powers / powers.sum(-1, keepdims=True)
    keys = logits if bias is None else scores + bias
    if groups := options.get("groups"):
        runs = keys.reshape(*keys.shape[:-1], groups, keys.shape[-1] // groups)
        worth = np.sort(runs)[..., -1 if bias is None else -2 :].sum(-1)
        allowed = np.argsort(np.argsort(-worth, kind="stable")) < options["top_groups"]
        keys = np.where(allowed[..., None], runs, -np.inf).reshape(keys.shape)
    ids = np.argsort(-keys, kind="stable")[..., :k]
    weights = np.take_along_axis(scores, ids, -1)
    return weights / weights.sum(-1, keepdims=True) if renormalize else weights, ids.astype(np.int32)


def baseline(logits: Any, k: int, bias: Any = None, renormalize: bool = True, **options: Any) -> Any:
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    scores = logits.sigmoid() if options.get("scoring") == "sigmoid" else logits.softmax(-1)
    keys = logits if bias is None else scores + bias
    if groups := options.get("groups"):
        runs = keys.unflatten(-1, (groups, -1))
        worth = runs.sort().values[..., -1 if bias is None else -2 :].sum(-1)
        allowed = worth.argsort(descending=True, stable=True).argsort() < options["top_groups"]
        keys = runs.masked_fill(~allowed[..., None], -torch.inf).flatten(-2)
    ids = keys.argsort(descending=True, stable=True)[..., :k]
    weights = (scores if bias is None else scores + 0 * bias).gather(-1, ids)
    return weights / weights.sum(-1, keepdim=True) if renormalize else weights, ids.int()


def _models(logits: Any, k: int) -> Any:
    """As Qwen3 and Mixtral write it. `topk` is quicker than a sort, and leaves ties open."""
    weights, ids = logits.float().softmax(-1).topk(k)
    return weights / weights.sum(-1, keepdim=True), ids


def _case(*shape: int, k: int, bias: bool = False, dtype: pt.DType = pt.bfloat16, **options: Any) -> Case:
    inputs = {"logits": Input(shape)} | ({"bias": Input(shape[-1:], pt.float32, scale=0.1)} if bias else {})
    quick = options.pop("quick", False)
    words = [" x ".join(map(str, shape)), f"k={k}", *["bias"] * bias, *(f"{n}={x}" for n, x in options.items())]
    return Case(", ".join(words), inputs, {"k": k, **options}, dtype, quick)


def _timed(tokens: int, experts: int, k: int) -> Benchmark:
    return Benchmark(_case(tokens, experts, k=k), k * tokens * experts, tokens * (2 * experts + 8 * k), group="routing")


ENTRIES = [
    Entry(
        route,
        reference,
        baseline,
        shaped=lambda rows, columns: _case(rows, columns, k=min(columns, 2)),
        tile=(16, 16),
        cases=[
            _case(9, 40, k=4, bias=True, scoring="sigmoid", groups=4, top_groups=2, quick=True),
            _case(2, 3, 12, k=3, renormalize=False, groups=6, top_groups=2, dtype=pt.float16),
            _case(5, k=5, scoring="sigmoid", renormalize=False, dtype=pt.float32),
            _case(3, 6, k=2, bias=True, groups=6, top_groups=3),
        ],
        large_cases=[
            _case(8192, 128, k=8, quick=True),
            _case(100, 256, k=8, bias=True, scoring="sigmoid", groups=8, top_groups=4, dtype=pt.float32),
            _case(70, 4096, k=40, dtype=pt.float16),
        ],
        refusals=[
            Refusal("k", _case(2, 4, k=5)),
            Refusal("k", _case(2, 8, k=3, groups=4, top_groups=1)),
            Refusal("scoring", _case(2, 4, k=1, scoring="tanh")),
            Refusal("groups", _case(2, 4, k=1, groups=3, top_groups=1)),
            Refusal("top_groups", _case(2, 4, k=1, groups=2)),
            Refusal("top_groups", _case(2, 4, k=1, groups=2, top_groups=3)),
            Refusal("logits", _case(1, 4097, k=1)),
            Refusal("bias", Case("a misshapen bias", {"logits": (2, 4), "bias": (2,)}, {"k": 1})),
        ],
        benchmarks=[_timed(32, 128, 8), _timed(8192, 128, 8)],
        peers=torch_peers(_models),
        nothing=[Worked(Case("all -inf", {"logits": filled((3, 8), -math.inf)}, {"k": 1}), (0.0, 0))],
        chooses=True,
    )
]
