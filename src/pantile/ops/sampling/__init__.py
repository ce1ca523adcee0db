"""`top_k` and `sample`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import pantile as pt
from pantile.ops import _checks, _seeds
from pantile.ops._rows import allocate, cdiv
from pantile.ops.sampling import kernels, radix, sizes
from pantile.runtime import host
from pantile.runtime.host import Array, TensorSpec

__all__ = ["sample", "top_k"]

_NUMBERS = (*_seeds.INTEGERS, float, np.floating)
_NOT_TENSORS = (*_NUMBERS, str, list, tuple)


def _check_rows(operator: str, name: str, x: TensorSpec) -> None:
    _checks.floating(operator, **{name: x})
    _checks.not_scalar(operator, **{name: x})
    if x.shape[-1] > sizes.LONGEST:
        raise ValueError(f"{operator}: rows of {name} must be at most {sizes.LONGEST} long, got {x.shape[-1]}")


def _in_groups(rows: Array) -> tuple[tuple[Array, Array | None], tuple[int, int]]:
    """Views of the rows' whole groups and of what is left, and the shape of a table with an entry for each group."""
    count, length = rows.shape
    width = sizes.group_width(length)
    whole = length // width * width
    views = rows[:, :whole].reshape(count, length // width, width), rows[:, whole:] if whole < length else None
    return views, (count, cdiv(length, width))


def _greatest(x: TensorSpec | Array, k: int) -> list[TensorSpec]:
    return [TensorSpec((*x.shape[:-1], k), dtype) for dtype in (x.dtype, pt.int64)]


def _top_k_shapes(x: TensorSpec, *, k: int) -> Any:
    _check_rows("top_k", "x", x)
    if not 0 <= k <= x.shape[-1]:
        raise ValueError(f"top_k: k must be from 0 to {x.shape[-1]}, the length of a row, got {k}")
    results = _greatest(x, k)
    return results, [results[1]]


def _choose_by_search(rows: Array, chosen: Array) -> int:
    """Fills `chosen` with the ranks of the greatest, and gives the length that those are reckoned with."""
    groups, table = _in_groups(rows)
    peaks = host.empty(table, pt.float32)
    kernels.survey_groups(*groups, None, 0.0, out=(peaks, None))
    kernels.collect_greatest(*groups, peaks, host.empty(table, pt.int32), out=chosen)
    return table[1] * groups[0].shape[2]


def _choose_by_radix(rows: Array, chosen: Array) -> int:
    """As `_choose_by_search`."""
    count, length = rows.shape
    table = count, sizes.splits(length)
    last: Sequence[Array | None] = None, None
    reaching = host.empty(table, pt.int32)
    for shift in radix.shifts(rows.dtype):
        counted = host.empty((count,), pt.int32), host.empty((*table, radix.BINS), pt.int32)
        radix.count_in_bins(rows, *last, chosen.shape[1], shift, out=(*counted, None if shift else reaching))
        last = counted
    radix.collect_counted(rows, *last, reaching, out=chosen)
    return length


def _top_k_forward(x: Array, *, save: bool, k: int) -> Any:
    values, indices = results = allocate(_greatest(x, k))
    if indices.size:
        rows = x.flatten(0, -2)
        count, chosen = rows.shape[0], host.empty((rows.shape[0], k), pt.int64)
        choose = _choose_by_radix if sizes.suits_radix_select(count, rows.shape[1], k) else _choose_by_search
        length = choose(rows, chosen)
        kernels.put_in_order(rows, chosen, length, out=(values.flatten(0, -2), indices.flatten(0, -2)))
    return results, [indices]


def _top_k_backward(grads: Sequence[Any], residuals: Sequence[Any], wanted: Sequence[Any], *, k: int) -> Any:
    (dvalues, _), (indices,), (spec,) = grads, residuals, wanted
    if dvalues is None or not indices.size:
        return [None]
    dx = host.zeros(spec.shape, spec.dtype)
    kernels.top_k_backward(dvalues.flatten(0, -2), indices.flatten(0, -2), out=dx.flatten(0, -2))
    return [dx]


_TOP_K = host.Operator("top_k", "x", {"k": int}, _top_k_shapes, _top_k_forward, _top_k_backward)


def top_k(x: Any, k: int) -> Any:
    """The k greatest elements along the last dimension, the greatest first: `(values, indices)`, both `[..., k]`.

    The indices are int64. Ties go to the lower index, and NaN counts as the greatest. k is from 0 to the length of a
    row, which is at most 2^24. Putting the chosen in order takes time in proportion to the square of k.
    """
    return _TOP_K(x, k)


def _sample_shapes(logits: TensorSpec, *given: TensorSpec | None, **scalars: Any) -> Any:
    _check_rows("sample", "logits", logits)
    if logits.shape[-1] == 0:
        raise ValueError(f"sample: logits must have a token to draw, got shape {list(logits.shape)}")
    tensors, rows = dict(zip(("seed", "temperature", "top_k", "top_p", "min_p"), given, strict=True)), logits.shape[:-1]
    for name, x in tensors.items():
        if x is None:
            continue
        if name not in ("seed", "top_k"):
            _checks.floating("sample", **{name: x})
        elif x.dtype not in (pt.int32, pt.int64):
            raise TypeError(f"sample: {name} must be an integer, or an int32 or int64 tensor, got {x.dtype}")
        if math.prod(x.shape) != 1:
            _checks.shaped("sample", rows, "the rows of logits (or have one element)", **{name: x})
    for name, most in (("temperature", math.inf), ("top_p", 1), ("min_p", 1)):
        if not 0 <= scalars[f"every_{name}"] <= most:
            raise ValueError(f"sample: {name} must be from 0 to {most}, got {scalars[f'every_{name}']}")
    return [TensorSpec(rows, pt.int64)], []


def _sample_forward(logits: Array, seed: Array, *given: Array | None, save: bool, **scalars: Any) -> Any:
    tokens = host.empty(logits.shape[:-1], pt.int64)
    if tokens.size:
        rows, (temperature, k, top_p, min_p) = logits.flatten(0, -2), (scalars[name] for name in _SCALARS)
        groups, table = _in_groups(rows)
        seeds, *options = (x and x.reshape(-1).expand(tokens.size) for x in (seed, *given))
        peaks, sums = host.empty(table, pt.float32), host.empty(table, pt.float32)
        kernels.survey_groups(*groups, options[0], temperature, out=(peaks, sums))
        kernels.draw_token(
            *(*groups, rows, peaks, sums, host.empty(table, pt.int32), seeds, *options),
            *(temperature, min(max(k, 0), rows.shape[1]), top_p, min_p, seed.size == 1),
            out=tokens.reshape(-1),
        )
    return [tokens], []


_SCALARS = {"every_temperature": float, "every_top_k": int, "every_top_p": float, "every_min_p": float}
_SAMPLE = host.Operator(
    "sample", "logits seed temperature? top_k? top_p? min_p?", _SCALARS, _sample_shapes, _sample_forward
)


def _split(name: str, value: Any, neutral: float) -> tuple[Any, Any]:
    """An option as a tensor or None, and as a number of the type of `neutral`."""
    whole = isinstance(neutral, int)
    if isinstance(value, _seeds.INTEGERS if whole else _NUMBERS) and not isinstance(value, bool):
        return None, value
    if isinstance(value, _NOT_TENSORS):
        raise TypeError(f"sample: {name} must be {'an integer' if whole else 'a number'} or a tensor, got {value!r}")
    return value, neutral


def sample(
    logits: Any, *, temperature: Any = 1.0, top_k: Any = None, top_p: Any = None, min_p: Any = None, seed: Any
) -> Any:
    """Draws a token from each row of `logits`, `[..., V]`, and gives the ids as int64 `[...]`. It has no gradient.

    Each option is a number, a tensor of one element, or a tensor `[...]` with a value for each row. The filters
    apply in the order below, as in transformers. Ties go to the lower id, and the likeliest token is always kept.

    Args:
        logits: Log-probabilities, but for a constant. A row whose greatest is NaN or infinite gives its argmax.
        temperature: Divides the logits. At 0 the result is the argmax.
        top_k: Keeps so many of the likeliest tokens, or all if it is 0 or less.
        top_p: Keeps the fewest of the likeliest that hold this share of the probability that is left.
        min_p: Keeps those that have at least this share of the likeliest token's probability.
        seed: The same seed gives the same ids. With one for each row, a row's id does not depend on the others or
            on its place among them. Only a tensor can change between replays of a CUDA graph.
    """
    if seed is None:
        raise TypeError("sample: seed must be an integer or a tensor, got None")
    if _split("seed", seed, 0)[0] is None:
        seed = _seeds.beside("sample", logits, seed)
    temperatures, temperature = _split("temperature", temperature, 1.0)
    top_ks, top_k = _split("top_k", top_k, 0)
    top_ps, top_p = _split("top_p", top_p, 1.0)
    min_ps, min_p = _split("min_p", min_p, 0.0)
    return _SAMPLE(logits, seed, temperatures, top_ks, top_ps, min_ps, temperature, top_k, top_p, min_p)
