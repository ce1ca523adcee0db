"""`attention` and `merge_attention`."""

from __future__ import annotations

from typing import Any

import pantile as pt
from pantile.ops import _seeds
from pantile.ops.attention import arguments, launches
from pantile.ops.attention.merge import merge_attention
from pantile.runtime import host

__all__ = ["attention", "merge_attention"]


def _batched(*specs: Any, score_mod: Any, mask_mod: Any, **_: Any) -> str:
    """Every other tensor but the sinks, and either function, may tell one sequence from another."""
    return "" if any(specs[4:]) or score_mod or mask_mod else "q k v"


_ATTENTION = host.Operator(
    "attention",
    " ".join(name if name in ("q", "k", "v") else f"{name}?" for name in arguments.Tensors._fields),
    {
        "causal": bool,
        "scale": float | None,
        "window": tuple | None,
        "softcap": float | None,
        "dropout_p": float,
        "score_mod": pt.Function | None,
        "mask_mod": pt.Function | None,
        "return_lse": bool,
        "deterministic": bool,
    },
    arguments.shapes,
    launches.forward,
    launches.backward,
    autocast="q k v",
    batched=_batched,
    learns="score_mod mask_mod",
    varying="window softcap dropout_p",
)


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    sinks: Any = None,
    alibi_slopes: Any = None,
    mask: Any = None,
    dropout_p: float = 0.0,
    seed: Any = None,
    score_mod: pt.Function | None = None,
    mask_mod: pt.Function | None = None,
    cu_seqlens_q: Any = None,
    cu_seqlens_k: Any = None,
    return_lse: bool = False,
    deterministic: bool = False,
    q_scale: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
) -> Any:
    """`softmax(scale * q k^T) v` for each head, as `[B, Sq, H, Dv]`. A row that sees no key gives 0.

    A score is scaled, capped and given to `score_mod`; then ALiBi and an additive mask are added. Query i's diagonal
    is key `i + Sk - Sq`.

    Args:
        q: `[B, Sq, H, D]`. D and Dv are up to 512. FP8 gives bfloat16, and has no gradients.
        k: `[B, Sk, Hkv, D]`. Head h reads head `h // (H / Hkv)` of k and v.
        v: `[B, Sk, Hkv, Dv]`.
        causal: Hides the keys after the diagonal.
        scale: By default `D ** -0.5`.
        window: `(left, right)`: how many keys are seen before and after the diagonal. None or -1 is all.
        softcap: Turns a score s into `softcap * tanh(s / softcap)`.
        sinks: `[H]`: one more score in each row, which has no value. It counts in the LSE.
        alibi_slopes: `[H]` or `[B, H]`: subtracts the slope times the distance from the diagonal.
        mask: Broadcasts to `[B, H, Sq, Sk]`. It is True where a key is seen, or else it is added to the scores.
        dropout_p: The chance that a weight is dropped.
        seed: Dropout's: an integer, or a tensor of one. By default it is drawn from the framework's generator.
        score_mod: `score_mod(score, b, h, i, j)` gives a new score. Tensors that are bound to it get gradients.
        mask_mod: `mask_mod(b, h, i, j)` is True where query i sees key j.
        cu_seqlens_q, cu_seqlens_k: `[B + 1]`: where each sequence starts and the last ends, in q, k and v of shape
            `[T, H, D]`. Positions then count from the start of their sequence.
        return_lse: Also returns the natural log of each row's sum of exponentials: float32 `[B, H, Sq]` or `[H, T]`.
        deterministic: Makes the gradients of q and of `score_mod`'s tensors the same on every call, at some cost. All
            else always is. A framework's switch for determinism sets it too.
        q_scale, k_scale, v_scale: For FP8 inputs: positive tensors that broadcast to `[B, H]` (`[B, Hkv]` for k and
            v), by which the inputs are multiplied.
    """
    if isinstance(window, tuple | list):
        window = tuple([-1 if side is None else side for side in window])  # type: ignore[assignment]
    if seed is None or isinstance(seed, _seeds.INTEGERS):
        seed = _seeds.beside("attention", q, seed) if dropout_p else None
    return _ATTENTION(
        *(q, k, v, sinks, alibi_slopes, mask, seed, cu_seqlens_q, cu_seqlens_k, q_scale, k_scale, v_scale),
        *(causal, scale, window, softcap, dropout_p, score_mod, mask_mod, return_lse, deterministic),
    )
