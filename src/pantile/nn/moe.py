"""`MoE`."""

from __future__ import annotations

from typing import Any

import torch

from pantile import ops
from pantile.nn.linear import Linear
from pantile.nn.mlp import check_activation


class _Experts(torch.nn.Module):
    def __init__(self, dim: int, intermediate: int, count: int, activation: str, **where: Any) -> None:
        super().__init__()
        self.activation = activation
        self.gate_up_proj = torch.nn.Parameter(torch.empty(count, 2 * intermediate, dim, **where))
        self.down_proj = torch.nn.Parameter(torch.empty(count, dim, intermediate, **where))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Each matrix starts as a `Linear`'s does."""
        for weight in (self.gate_up_proj, self.down_proj):
            bound = max(weight.shape[-1], 1) ** -0.5
            torch.nn.init.uniform_(weight, -bound, bound)

    def forward(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> Any:
        return ops.moe(x, self.gate_up_proj, self.down_proj, weights, ids, activation=self.activation)

    def extra_repr(self) -> str:
        count, dim, intermediate = self.down_proj.shape
        return f"{count} of {dim} x {intermediate}, activation={self.activation!r}"


class MoE(torch.nn.Module):
    """A softmax router and gated experts, with the state dict of a Hugging Face Qwen3-MoE or Mixtral block.

    The result has the input's dtype, under autocast too. A forward hook on `gate` sees the router's logits.

    Args:
        dim: The size of the last dimension of the input and the output.
        intermediate: That of each expert's gate.
        experts: How many there are.
        top_k: How many each token goes through.
        renormalize: Whether a token's weights are divided by their sum.
        activation: "silu", "gelu" or "gelu_tanh".
    """

    def __init__(
        self,
        dim: int,
        intermediate: int,
        experts: int,
        top_k: int,
        *,
        renormalize: bool = True,
        activation: str = "silu",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if not 1 <= top_k <= experts:
            raise ValueError(f"MoE: top_k must be from 1 to the number of experts, {experts}, got {top_k}")
        self.top_k, self.renormalize = top_k, renormalize
        self.gate = Linear(dim, experts, False, device, dtype)
        activation = check_activation("MoE", activation)
        self.experts = _Experts(dim, intermediate, experts, activation, device=device, dtype=dtype)

    def forward(self, x: torch.Tensor) -> Any:
        weights, ids = ops.route(self.gate(x), self.top_k, renormalize=self.renormalize)
        return self.experts(x, ids, weights).to(x.dtype)

    def extra_repr(self) -> str:
        return f"top_k={self.top_k}, renormalize={self.renormalize}"
