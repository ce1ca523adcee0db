"""What the layers of every framework share: the checks of their sizes, and their maths."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import pantile as pt
from pantile import ops
from pantile.ops.attention.arguments import WIDEST
from pantile.ops.short_convolution import MOST_TAPS

_HEAD_SIZES = range(8, 257, 8)


@pt.function
def _log_sigmoid(x: pt.Tile) -> pt.Tile:
    return pt.where(x < 0, x, 0.0) - pt.log(1 + pt.exp(pt.where(x < 0, x, -x)))


def attention_sizes(
    dim: int, heads: int, kv_heads: int | None, head_dim: int | None, dropout: float
) -> tuple[int, int]:
    """`kv_heads` and `head_dim`, with their defaults filled in."""
    kv_heads = heads if kv_heads is None else kv_heads
    if heads < 1 or kv_heads < 1 or heads % kv_heads:
        raise ValueError(f"Attention: heads must be a positive multiple of kv_heads, got {heads} and {kv_heads}")
    if head_dim is None and dim % heads:
        raise ValueError(f"Attention: without head_dim, dim must be a multiple of heads, got {dim} and {heads}")
    head_dim = dim // heads if head_dim is None else head_dim
    if not 1 <= head_dim <= WIDEST:
        raise ValueError(f"Attention: head_dim must be from 1 to {WIDEST}, got {head_dim}")
    if not 0 <= dropout <= 1:
        raise ValueError(f"Attention: dropout must be from 0 to 1, got {dropout}")
    return kv_heads, head_dim


def attend(layer: Any, x: Any, context: Any, rotary: Any, options: dict[str, Any]) -> Any:
    """The call of either framework's `Attention`. `options` override the layer's own."""
    if options.get("return_lse"):
        raise ValueError("Attention: return_lse is an option of ops.attention only")
    context, size = x if context is None else context, layer.head_dim
    projected = layer.q_proj(x), layer.k_proj(context), layer.v_proj(context)
    q, k, v = (each.reshape(*each.shape[:-1], each.shape[-1] // size, size) for each in projected)
    if q.shape[-2] * layer.kv_heads != k.shape[-2] * layer.heads:  # under tensor parallelism a rank has only some
        raise ValueError(
            f"Attention: q_proj and k_proj must give equal shares of their {layer.heads} and {layer.kv_heads} heads, "
            f"got {q.shape[-2]} and {k.shape[-2]}"
        )
    if rotary is not None:
        q, k = rotary(q, k)
    own = {"causal": layer.causal, "window": layer.window, "softcap": layer.softcap, "scale": layer.scale}
    y = ops.attention(q, k, v, **{**own, **options})
    return layer.o_proj(y.reshape(*y.shape[:-2], y.shape[-2] * y.shape[-1]))


def linear_attention_sizes(
    dim: int, key_dim: int | None, value_dim: int | None, conv_size: int | None, *, heads: int, **positive: float
) -> tuple[int, int]:
    """`key_dim` and `value_dim`, with their defaults filled in."""
    for name, value in {"heads": heads, **positive}.items():
        if not value > 0:
            raise ValueError(f"GatedLinearAttention: {name} must be above 0, got {value}")
    sizes = dim / 2 / heads if key_dim is None else key_dim, dim / heads if value_dim is None else value_dim
    for name, size in zip(("key_dim", "value_dim"), sizes):
        if size not in _HEAD_SIZES:
            raise ValueError(f"GatedLinearAttention: {name} must be one of 8, 16, ..., 256, got {size:g}")
    if conv_size is not None and conv_size not in range(1, MOST_TAPS + 1):
        raise ValueError(f"GatedLinearAttention: conv_size must be from 1 to {MOST_TAPS} or None, got {conv_size}")
    return int(sizes[0]), int(sizes[1])


def gated_linear_attention(
    layer: Any, x: Any, gate: Sequence[Any], filters: Sequence[Any], initial_state: Any, **options: Any
) -> tuple[Any, Any]:
    """The call of either framework's layer, given the tensors of its gates' weight and bias and of its filters."""
    if x.ndim != 3 or x.shape[2] != layer.dim:
        raise ValueError(f"GatedLinearAttention: x must be [B, T, {layer.dim}], got {list(x.shape)}")
    count = 1 + len(filters)
    if initial_state is not None and (not isinstance(initial_state, tuple | list) or len(initial_state) != count):
        raise ValueError(f"GatedLinearAttention: initial_state must be a tuple of {count}, as a final state is")
    state, *windows = [None] * count if initial_state is None else initial_state
    qkv = [project(x) for project in (layer.q_proj, layer.k_proj, layer.v_proj)]
    for i, weight in enumerate(filters):
        qkv[i], windows[i] = ops.causal_conv1d(qkv[i], weight, activation="silu", initial_state=windows[i], **options)
    gates = ops.linear(layer.gate_proj(x), *gate, activation=_log_sigmoid) / layer.gate_normalizer
    q, k, v, g = (each.reshape(*x.shape[:2], layer.heads, each.shape[2] // layer.heads) for each in (*qkv, gates))
    o, state = ops.gla(q, k, v, g, initial_state=state, **options)
    y = layer.o_proj(ops.silu_mul(layer.g_proj(x), layer.norm(o).reshape(qkv[2].shape)))
    return y, (state, *windows) if options["output_final_state"] else None
