"""The checks of `attention`'s arguments, and the shapes of its results."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import pantile as pt
from pantile.ops import _checks
from pantile.runtime.host import TensorSpec

FP8 = (pt.float8_e4m3fn, pt.float8_e5m2)
WIDEST = 512


class Tensors(NamedTuple):
    """The operator's tensors, as specs, Arrays or gradients. Any but the first three may be None."""

    q: Any
    k: Any
    v: Any
    sinks: Any
    alibi_slopes: Any
    mask: Any
    seed: Any
    cu_seqlens_q: Any
    cu_seqlens_k: Any
    q_scale: Any
    k_scale: Any
    v_scale: Any

    @property
    def sequences(self) -> Any:
        return self.q.shape[0] if self.cu_seqlens_q is None else self.cu_seqlens_q.shape[0] - 1


def results(given: Tensors, dropout_p: float) -> tuple[TensorSpec, ...]:
    """The output, the LSE, the output before dropout's boost, and each row max and row sum."""
    *batch, length, heads, _ = given.q.shape
    y = TensorSpec((*batch, length, heads, given.v.shape[-1]), pt.bfloat16 if given.q.dtype in FP8 else given.q.dtype)
    lse, statistics = (TensorSpec((*batch, heads, *count, length), pt.float32) for count in ((), (2,)))
    return y, lse, TensorSpec(y.shape, y.dtype) if dropout_p != 0 else y, statistics


def shapes(*specs: TensorSpec | None, return_lse: bool, dropout_p: float, **options: Any) -> Any:
    given = Tensors(*specs)
    _check_varlen(given)
    _check_heads(given)
    _check_extras(given)
    check_scores("attention", options["scale"], options["window"], options["softcap"])
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"attention: dropout_p must be from 0 to 1, got {dropout_p}")
    for name in ("score_mod", "mask_mod"):
        if isinstance(options[name], str):
            raise TypeError(f"attention: {name} must be a pt.function, got {options[name]!r}")
    y, lse, *saved = results(given, dropout_p)
    return [y, lse] if return_lse else [y], [*specs, *saved]


def _check_varlen(given: Tensors) -> None:
    varlen = given.cu_seqlens_q is not None
    if varlen != (given.cu_seqlens_k is not None):
        raise ValueError("attention: cu_seqlens_q and cu_seqlens_k must be given together, got only one")
    _checks.starts("attention", cu_seqlens_q=given.cu_seqlens_q, cu_seqlens_k=given.cu_seqlens_k)
    if varlen:
        _checks.shaped("attention", given.cu_seqlens_q.shape, "cu_seqlens_q", cu_seqlens_k=given.cu_seqlens_k)
    layout = "[T, H, D] with cu_seqlens_q" if varlen else "[B, S, H, D] without cu_seqlens_q"
    _checks.rank("attention", layout, q=given.q, k=given.k, v=given.v)
    if varlen and given.mask is not None:
        raise ValueError("attention: mask cannot be used with cu_seqlens_q; use mask_mod or score_mod")


def _check_heads(given: Tensors) -> None:
    q, k, v = given[:3]
    if q.dtype not in (*_checks.FLOATS, *FP8):
        raise TypeError(f"attention: q must be float16, bfloat16, float32 or FP8, got {q.dtype}")
    _checks.same_dtype("attention", q=q, k=k, v=v)
    problem = None
    if k.shape[-1] != q.shape[-1]:
        problem = f"k has head size {k.shape[-1]} but q has {q.shape[-1]}"
    elif k.shape[:-3] != q.shape[:-3]:
        problem = f"k has batch size {k.shape[0]} but q has {q.shape[0]}"
    elif q.shape[-2] % k.shape[-2] != 0 if k.shape[-2] != 0 else q.shape[-2] != 0:
        problem = f"the {q.shape[-2]} heads of q must be a multiple of the {k.shape[-2]} of k"
    if problem:
        raise ValueError(f"attention: {problem} ({_checks.describe(q=q, k=k)})")
    _checks.shaped("attention", (*k.shape[:-1], v.shape[-1]), "k", v=v)
    _checks.countable("attention", "tokens in a sequence, or in all of a varlen batch", q=q.shape[-3], k=k.shape[-3])
    check_head_sizes("attention", q=q, v=v)


def _check_extras(given: Tensors) -> None:
    q, k, mask, seed = given.q, given.k, given.mask, given.seed
    batch, heads = given.sequences, q.shape[-2]
    scales = {"q_scale": given.q_scale, "k_scale": given.k_scale, "v_scale": given.v_scale}
    _checks.floating("attention", sinks=given.sinks, alibi_slopes=given.alibi_slopes, **scales)
    _checks.shaped("attention", (heads,), "the heads of q", sinks=given.sinks)
    _checks.broadcasts("attention", (batch, heads), "[B, H]", alibi_slopes=given.alibi_slopes)
    for name, x in scales.items():
        if x is not None and q.dtype not in FP8:
            raise ValueError(f"attention: {name} is for FP8 inputs, but q is {q.dtype}")
        own = (heads, "[B, H]") if name == "q_scale" else (k.shape[-2], "[B, Hkv]")
        _checks.broadcasts("attention", (batch, own[0]), own[1], **{name: x})
    _checks.dtypes("attention", (pt.bool_, *_checks.FLOATS), mask=mask)
    _checks.broadcasts("attention", (batch, heads, q.shape[-3], k.shape[-3]), "[B, H, Sq, Sk]", mask=mask)
    if seed is not None and seed.dtype not in (pt.int32, pt.int64):
        raise TypeError(f"attention: seed must be an integer, or an int32 or int64 tensor, got {seed.dtype}")
    if seed is not None and math.prod(seed.shape) != 1:
        raise ValueError(f"attention: seed must have one element, got shape {list(seed.shape)}")


def check_head_sizes(operator: str, **tensors: TensorSpec) -> None:
    for name, x in tensors.items():
        if x.shape[-1] < 1 or x.shape[-1] > WIDEST:
            raise ValueError(f"{operator}: {name} must have a head size from 1 to {WIDEST}, got {x.shape[-1]}")


def check_scores(operator: str, scale: float | None, window: tuple[int, ...] | None, softcap: float | None) -> None:
    if scale is not None and not math.isfinite(scale):
        raise ValueError(f"{operator}: scale must be finite, got {scale}")
    if window is not None and (len(window) != 2 or any(side < -1 for side in window)):
        raise ValueError(f"{operator}: window must be (left, right), each None, -1, or 0 or more, got {window}")
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(f"{operator}: softcap must be above 0 and finite, or None, got {softcap}")
