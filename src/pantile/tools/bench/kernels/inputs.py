"""Random inputs, described so that a kernel can be compiled for them without PyTorch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import pantile as pt

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Input:
    """`draw` makes the values on a device, in any dtype."""

    spec: pt.TensorSpec
    draw: Callable[[str], Tensor]

    def make(self, device: str) -> Tensor:
        import torch

        return self.draw(device).to(getattr(torch, self.spec.dtype.name)).contiguous()


def normal(*shape: int, scale: float = 1.0, dtype: pt.DType = pt.bfloat16, least: float | None = None) -> Input:
    """Normal around 0. With `least`, that plus their magnitudes."""

    def draw(device: str) -> Tensor:
        import torch

        values = torch.randn(shape, device=device) * scale
        return values if least is None else values.abs() + least

    return Input(pt.TensorSpec(shape, dtype), draw)


def integers(*shape: int, start: int = 0, stop: int, dtype: pt.DType = pt.int64) -> Input:
    def draw(device: str) -> Tensor:
        import torch

        return torch.randint(start, stop, shape, device=device)

    return Input(pt.TensorSpec(shape, dtype), draw)
