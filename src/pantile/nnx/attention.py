"""`Attention`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from pantile.nnx.projection import Projection
from pantile.ops._layers import attend, attention_sizes

Rotary = Callable[[jax.Array, jax.Array], tuple[jax.Array, jax.Array]]


class Attention(nnx.Module):
    """`pantile.nn.Attention`, with its arguments. It computes in the dtype of its input.

    Dropout's seeds come from the `dropout` stream of `rngs`, and `eval()` turns it off.
    """

    def __init__(
        self,
        dim: int,
        heads: int,
        *,
        kv_heads: int | None = None,
        head_dim: int | None = None,
        bias: bool = False,
        dropout: float = 0.0,
        causal: bool = False,
        window: tuple[int | None, int | None] | None = None,
        softcap: float | None = None,
        scale: float | None = None,
        param_dtype: Any = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        kv_heads, head_dim = attention_sizes(dim, heads, kv_heads, head_dim, dropout)
        self.heads, self.kv_heads, self.head_dim = heads, kv_heads, head_dim
        self.dropout, self.deterministic = dropout, False
        self.causal, self.window, self.softcap, self.scale = causal, window, softcap, scale
        self.q_proj = Projection(dim, heads * head_dim, param_dtype, rngs, bias)
        self.k_proj = Projection(dim, kv_heads * head_dim, param_dtype, rngs, bias)
        self.v_proj = Projection(dim, kv_heads * head_dim, param_dtype, rngs, bias)
        self.o_proj = Projection(heads * head_dim, dim, param_dtype, rngs, bias)
        self.rngs = rngs["dropout"].fork() if dropout else None

    def __call__(
        self, x: jax.Array, context: jax.Array | None = None, *, rotary: Rotary | None = None, **options: Any
    ) -> Any:
        """Gives an array like x. `options` are for `ops.attention`, and override the layer's own."""
        if self.rngs is not None and not self.deterministic:
            options = {"dropout_p": self.dropout, "seed": self.rngs(), **options}
        return attend(self, x, context, rotary, options)
