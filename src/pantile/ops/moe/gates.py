"""How the result of an expert's first GEMM becomes the input of its second."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import pantile as pt
from pantile.ops import _activations
from pantile.runtime.host import Array


def clamped(limit: float, alpha: float) -> tuple[Any, Any]:
    """gpt-oss's functions of gate and of up. A value at its limit keeps its slope, as the second operand."""

    def of_gate(x: pt.Tile) -> pt.Tile:
        x = pt.minimum(limit, x)
        return x * pt.sigmoid(alpha * x)

    def of_up(x: pt.Tile) -> pt.Tile:
        return pt.maximum(-limit, pt.minimum(limit, x)) + 1

    return of_gate, of_up


@dataclass(frozen=True)
class Gate:
    """`activation(gate) * up`, after the bias. With a `limit` the activation is None, and `clamped` stands in."""

    activation: Any
    bias: Array | None
    interleaved: bool
    limit: float | None
    alpha: float

    @classmethod
    def of(cls, dtype: pt.DType, bias: Array | None, *, activation: Any, **options: Any) -> Gate:
        return cls(_activations.find(activation, dtype) if options["limit"] is None else None, bias, **options)

    @property
    def is_plain(self) -> bool:
        """Whether the first GEMM can apply it. Any other takes a pass of its own."""
        return self.limit is None and self.bias is None and not self.interleaved

    def halves(self, x: Array | None) -> tuple[Any, Any]:
        """The gate's half of axis 1, and the other."""
        if x is None:
            return None, None
        return (x[:, ::2], x[:, 1::2]) if self.interleaved else (x[:, : x.shape[1] // 2], x[:, x.shape[1] // 2 :])
