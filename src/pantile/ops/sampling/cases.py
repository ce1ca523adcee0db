"""References, test cases and benchmarks of `top_k` and `sample`."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

import pantile as pt
from pantile.ops._formulas import library_of, torch
from pantile.ops._registry import Case, Entry, Input, Refusal, Worked, cycle, filled, torch_peers
from pantile.ops.sampling import sample, top_k

_VOCABULARY = 128256


def top_k_reference(x: Any, k: int) -> Any:
    indices = np.lexsort((-x, ~np.isnan(x)))[..., :k]
    return np.take_along_axis(x, indices, -1), indices


def top_k_baseline(x: Any, k: int) -> Any:
    values, indices = x.sort(descending=True, stable=True)
    return values[..., :k], indices[..., :k]


def _probabilities(x: Any, temperature: Any = 1.0, top_k: Any = 0, top_p: Any = 1.0, min_p: Any = 0.0, **_: Any) -> Any:
    """Of logits that are in order, the greatest first."""
    xp, options = library_of(x), (temperature, top_k, top_p, min_p)
    temperature, k, top_p, min_p = (each[..., None] if hasattr(each, "shape") else each for each in options)
    place, weights = xp.arange(x.shape[-1], device=x.device), xp.exp((x - x[..., :1]) / temperature)
    weights = xp.where(xp.isfinite(x[..., :1]) & (temperature > 0), weights, place == 0) * ((place < k) | (k <= 0))
    weights *= (weights.cumsum(-1) - weights < top_p * weights.sum(-1)[..., None]) | (top_p >= 1) | (place == 0)
    weights *= (weights >= min_p) | (place == 0)
    return weights / weights.sum(-1)[..., None]


def sample_reference(logits: Any, **options: Any) -> Any:
    x, order = top_k_reference(logits, logits.shape[-1])
    return np.take_along_axis(_probabilities(x, **options), order.argsort(-1), -1)


def sample_baseline(logits: Any, **options: Any) -> Any:
    x, order = top_k_baseline(logits, logits.shape[-1])
    return _probabilities(x, **options).gather(-1, order.argsort(-1))


def _by_sorting(logits: Any, seed: Any, temperature: float = 1.0, top_k: int = 0, top_p: float = 1.0) -> Any:
    """As servers write it in PyTorch. It races exponential waits, since `multinomial` reads from the GPU."""
    if not temperature:
        return logits.argmax(-1)
    x, order = logits.float() / temperature, None
    if top_k or top_p < 1:
        x, order = x.topk(top_k) if top_k else x.sort(descending=True)
    weights = x.softmax(-1)
    if top_p < 1:
        weights = weights * (weights.cumsum(-1) - weights < top_p)
    drawn = (weights / torch.empty_like(weights).exponential_()).argmax(-1, keepdim=True)
    return (drawn if order is None else order.gather(-1, drawn))[..., 0]


def _ties(x: Any) -> None:
    x[...] = x // 1


def _extremes(x: Any) -> None:
    x[0], x[1], x[2, 1::2], x[3, 200:] = math.nan, -math.inf, -math.inf, math.inf
    x[4, 7], x[4, -1], x[5], x[5, ::3] = math.nan, math.nan, 0.0, -0.0


def _name(shape: tuple[int, ...], edit: Any, options: dict[str, Any]) -> str:
    words = [" x ".join(map(str, shape)), *([edit.__name__.strip("_")] if edit else [])]
    words += [f"{name} by row" if isinstance(x, Input) else f"{name}={x}" for name, x in options.items()]
    return ", ".join(words)


def _top(*shape: int, k: int, edit: Any = None, dtype: pt.DType = pt.bfloat16, quick: bool = False) -> Case:
    return Case(_name(shape, edit, {"k": k}), {"x": Input(shape, edit=edit)}, {"k": k}, dtype, quick)


def _draw(*shape: int, edit: Any = None, dtype: pt.DType = pt.bfloat16, quick: bool = False, **options: Any) -> Case:
    inputs = {"logits": Input(shape, scale=2.0, edit=edit), "seed": Input((), pt.int64)}
    return Case(_name(shape, edit, options), inputs, {}, dtype, quick, gradients=False).given(**options)


def _requests(rows: int) -> dict[str, Any]:
    """Options for each row, in cycles whose lengths have no common factor."""
    return {
        "temperature": Input((rows,), pt.float32, edit=cycle(1.0, 0.7, 0.0, 2.5, 1.3)),
        "top_k": Input((rows,), pt.int32, edit=cycle(0, 2, 40, -1, 3, 5000, 1)),
        "top_p": Input((rows,), pt.float32, edit=cycle(0.83, 1.0, 0.31)),
        "min_p": Input((rows,), pt.float32, edit=cycle(0.0, 0.07)),
        "seed": Input((rows,), pt.int64),
    }


_timed = partial(Case.timed, flops=1, moved=2, group="sampling")
_DECODING: list[dict[str, Any]] = [
    {"temperature": 0.0},
    {"temperature": 0.8},
    {"top_k": 50},
    {"top_p": 0.9},
    {"top_k": 50, "top_p": 0.9},
]

ENTRIES = [
    Entry(
        top_k,
        top_k_reference,
        top_k_baseline,
        shaped=lambda rows, columns: _top(rows, columns, k=min(columns, 2)),
        tile=(2, 256),
        cases=[
            _top(2, 1100, k=5, edit=_ties, quick=True),
            _top(6, 260, k=70, edit=_extremes, dtype=pt.float32),
            _top(6, 384, k=2, edit=_extremes, dtype=pt.float16),
            _top(2, 2, 5, k=5),
            _top(9000, k=66, dtype=pt.float32),
            _top(16500, k=130, edit=_ties, quick=True),
            _top(2, 16400, k=129, dtype=pt.float32),
            _top(3, 4, k=0),
        ],
        large_cases=[
            _top(32, _VOCABULARY, k=50, quick=True),
            _top(7, 50257, k=2000, edit=_extremes, dtype=pt.float32),
            _top(3, 20000, k=20000, edit=_ties, dtype=pt.float16),
            _top(32, _VOCABULARY, k=1024, quick=True),
            _top(2, 3_000_001, k=100),
            _top(2, 3_000_001, k=5),
        ],
        refusals=[
            Refusal("k", _top(2, 4, k=5)),
            Refusal("k", _top(2, 4, k=-1)),
            Refusal("x", _top(k=0)),
            Refusal("x", _top(0, 2**24 + 1, k=1)),
        ],
        benchmarks=[_timed(_top(rows, _VOCABULARY, k=k)) for rows in (1, 32) for k in (50, 1024)],
        peers=torch_peers(lambda x, k: x.topk(k)),
        program_per_row=True,
        chooses=True,
    ),
    Entry(
        sample,
        sample_reference,
        sample_baseline,
        shaped=lambda rows, columns: _draw(rows, max(columns, 1), top_k=20, top_p=0.6),
        tile=(2, 256),
        cases=[
            _draw(42, 400, **_requests(42), quick=True),
            _draw(2, 30, 256, temperature=1.5, dtype=pt.float32),
            _draw(24, 300, top_k=7, top_p=0.7, edit=_ties, dtype=pt.float16),
            _draw(6, 260, top_k=100, top_p=0.57, edit=_extremes),
            _draw(6, 260, temperature=0.0, edit=_extremes),
            _draw(9000, top_p=0.1),
        ],
        large_cases=[
            _draw(420, _VOCABULARY, **_requests(420), quick=True),
            _draw(50000, 1000, temperature=0.8, quick=True),
            _draw(50000, 1000, top_k=5, edit=_ties, dtype=pt.float16),
            _draw(50000, 1000, top_p=0.6, min_p=0.02, dtype=pt.float32),
            _draw(1000, 50257, top_k=1000, top_p=0.9, edit=_extremes, dtype=pt.float32),
            _draw(20, 3_000_001, top_p=0.5),
        ],
        refusals=[
            Refusal("logits", _draw(2, 0)),
            Refusal("temperature", _draw(2, 4, temperature=-1.0)),
            Refusal("temperature", _draw(2, 4, temperature=Input((3,)))),
            Refusal("top_k", _draw(2, 4, top_k=2.5)),
            Refusal("top_k", _draw(2, 4, top_k=Input((2,)))),
            Refusal("top_p", _draw(2, 4, top_p=1.5)),
            Refusal("min_p", _draw(2, 4, min_p=math.nan)),
            Refusal("seed", _draw(2, 4, seed=Input((2, 4), pt.int64))),
        ],
        benchmarks=[_timed(_draw(rows, _VOCABULARY, **options)) for rows in (1, 32) for options in _DECODING],
        peers=torch_peers(_by_sorting),
        program_per_row=True,
        draws=True,
        nothing=[Worked(Case("all -inf", {"logits": filled((3, 300), -math.inf)}, {"seed": 1}, gradients=False), (0,))],
        chooses=True,
        opaque=("seed",),
    ),
]
