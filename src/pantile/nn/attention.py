"""`Attention`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from pantile.nn.linear import Linear
from pantile.ops._layers import attend, attention_sizes

Rotary = Callable[[torch.Tensor, torch.Tensor], tuple[torch.Tensor, torch.Tensor]]


class Attention(torch.nn.Module):
    """Multi-head attention with its four projections, which are named as in a Hugging Face Llama.

    Args:
        dim: The size of the last dimension of the input and the output.
        heads: Heads of the queries.
        kv_heads: Heads of the keys and values. It divides `heads`, and by default equals it.
        head_dim: Up to 512. By default `dim / heads`.
        bias: Whether the projections have one.
        dropout: The chance that a weight is dropped in training.
        causal, window, softcap, scale: As for `ops.attention`.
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
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        kv_heads, head_dim = attention_sizes(dim, heads, kv_heads, head_dim, dropout)
        self.heads, self.kv_heads, self.head_dim, self.dropout = heads, kv_heads, head_dim, dropout
        self.causal, self.window, self.softcap, self.scale = causal, window, softcap, scale
        self.q_proj = Linear(dim, heads * head_dim, bias, device, dtype)
        self.k_proj = Linear(dim, kv_heads * head_dim, bias, device, dtype)
        self.v_proj = Linear(dim, kv_heads * head_dim, bias, device, dtype)
        self.o_proj = Linear(heads * head_dim, dim, bias, device, dtype)

    def forward(
        self, x: torch.Tensor, context: torch.Tensor | None = None, *, rotary: Rotary | None = None, **options: Any
    ) -> Any:
        """Gives a tensor like x.

        Args:
            x: `[B, S, dim]`, or `[T, dim]` with `cu_seqlens_q` and `cu_seqlens_k`.
            context: What the keys and values are made from. By default x.
            rotary: Takes q and k, as `[..., heads, head_dim]`, and returns them with positions applied.
            options: For `ops.attention`, such as `mask` or `score_mod`. They override the module's own.
        """
        return attend(self, x, context, rotary, {"dropout_p": self.dropout if self.training else 0.0, **options})

    def extra_repr(self) -> str:
        return f"heads={self.heads}, kv_heads={self.kv_heads}, head_dim={self.head_dim}, causal={self.causal}"
