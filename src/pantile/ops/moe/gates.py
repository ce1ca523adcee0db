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


def gated(gate: pt.Tile, up: pt.Tile | None, activation: Any, joint: bool, limit: Any = 0, alpha: Any = 0) -> Any:
    """What the second GEMM takes. The arguments are a `Gate`'s."""
    if up is None:
        return activation(gate)
    if activation is None:
        of_gate, of_up = clamped(limit, alpha)
        return of_gate(gate) * of_up(up)
    return activation(gate, up) if joint else activation(gate) * up


def is_joint(activation: Any) -> bool:
    """Whether it takes both gate and up."""
    return isinstance(activation, pt.Function) and len(_activations.operands(activation)) == 2


@dataclass(frozen=True)
class Gate:
    """`activation(gate) * up`, after the bias. With a `limit` the activation is None, and `clamped` stands in."""

    activation: Any
    bias: Array | None
    has_up: bool
    interleaved: bool
    limit: float | None
    alpha: float

    @classmethod
    def of(cls, dtype: pt.DType, bias: Array | None, has_up: bool, *, activation: Any, **options: Any) -> Gate:
        return cls(_activations.find(activation, dtype) if options["limit"] is None else None, bias, has_up, **options)

    @property
    def is_plain(self) -> bool:
        """Whether a 16-bit first GEMM can apply it. Any other takes a pass of its own."""
        return self.limit is None and self.bias is None and not self.interleaved

    @property
    def constants(self) -> dict[str, Any]:
        return {"activation": self.activation, "joint": is_joint(self.activation)}

    def halves(self, x: Array | None) -> tuple[Any, Any]:
        """The gate's half of axis 1, and the other."""
        if x is None or not self.has_up:
            return x, None
        return (x[:, ::2], x[:, 1::2]) if self.interleaved else (x[:, : x.shape[1] // 2], x[:, x.shape[1] // 2 :])
