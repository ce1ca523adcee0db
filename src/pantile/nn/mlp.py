"""`GatedMLP`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from pantile import ops
from pantile.nn.linear import Linear

_GATES: dict[str, Callable[[Any, Any], Any]] = {
    "silu": ops.silu_mul,
    "gelu": ops.gelu_mul,
    "gelu_tanh": partial(ops.gelu_mul, approximate="tanh"),
}


def check_activation(module: str, activation: str) -> str:
    if activation not in _GATES:
        raise ValueError(f"{module}: activation must be one of {', '.join(_GATES)}, got {activation!r}")
    return activation


class GatedMLP(torch.nn.Module):
    """`down_proj(activation(gate_proj(x)) * up_proj(x))`, with the state dict of a Hugging Face Llama's MLP.

    Args:
        dim: The size of the last dimension of the input and the output.
        intermediate: That of the gate.
        activation: "silu", "gelu" or "gelu_tanh".
        bias: Whether the projections have one.
    """

    def __init__(
        self,
        dim: int,
        intermediate: int,
        *,
        activation: str = "silu",
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.activation = check_activation("GatedMLP", activation)
        self.gate_proj = Linear(dim, intermediate, bias, device, dtype)
        self.up_proj = Linear(dim, intermediate, bias, device, dtype)
        self.down_proj = Linear(intermediate, dim, bias, device, dtype)

    def forward(self, x: torch.Tensor) -> Any:
        return self.down_proj(_GATES[self.activation](self.gate_proj(x), self.up_proj(x)))

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}"
