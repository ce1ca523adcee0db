"""`Linear`."""

from __future__ import annotations

from typing import Any

import torch

from pantile import ops


class Linear(torch.nn.Linear):
    """`torch.nn.Linear`, with the same arguments and state dict, on `ops.linear`."""

    def forward(self, input: torch.Tensor) -> Any:
        return ops.linear(input, self.weight, self.bias)
