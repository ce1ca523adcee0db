"""What experts do between their two GEMMs, as an expression: "gate", "up", a number, or `(name, *operands)`."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator
from typing import Any

import torch

import pantile as pt
from pantile.integrations import probing
from pantile.integrations.fusions.activations import FORMULAS
from pantile.ops._activations import NAMED

_ARITHMETIC = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "rsub": lambda x, y: y - x,
    "reciprocal": lambda x: 1 / x,
    "square": lambda x: x * x,
}
_OF_TENSORS: dict[str, Any] = {
    **_ARITHMETIC,
    **FORMULAS,
    **{name: getattr(torch, name) for name in ("exp", "erf", "clamp_min", "clamp_max")},
}
_OF_TILES: dict[str, Any] = {
    **_ARITHMETIC,
    **NAMED,
    "exp": pt.exp,
    "erf": pt.erf,
    "clamp_min": lambda x, limit: pt.maximum(limit, x),  # as the second operand, a value at the limit keeps its slope
    "clamp_max": lambda x, limit: pt.minimum(limit, x),
}


def expression(name: str, operands: list[Any], keywords: dict[str, Any]) -> Any:
    """That of an ATen operator's result, or None if it is not one that a gate may use."""
    if name == "gelu":
        return ("gelu_tanh" if keywords.get("approximate") == "tanh" else "gelu", *operands)
    if keywords:
        return None
    if name == "pow" and operands[1] in (2, 3):
        square = ("square", operands[0])
        return square if operands[1] == 2 else ("mul", square, operands[0])
    if name not in ("clamp", "hardtanh", "clamp_min", "clamp_max"):
        return (name, *operands) if name in _OF_TENSORS and name in _OF_TILES else None
    x, *limits = [*operands, *(-1.0, 1.0)[len(operands) - 1 :]] if name == "hardtanh" else operands
    for kind, limit in zip((name,) if "_" in name else ("clamp_min", "clamp_max"), limits, strict=False):
        if limit is not None and not isinstance(limit, float):
            return None
        x = x if limit is None else (kind, x, limit)
    return x


def parts(formula: Any) -> Iterator[Any]:
    """An expression and all that it is made of."""
    yield formula
    for operand in formula[1:] if isinstance(formula, tuple) else ():
        yield from parts(operand)


def _value(formula: Any, functions: dict[str, Any], gate: Any, up: Any) -> Any:
    if isinstance(formula, tuple):
        return functions[formula[0]](*[_value(each, functions, gate, up) for each in formula[1:]])
    return gate if formula == "gate" else up if formula == "up" else formula


def evaluate(formula: Any, gate: torch.Tensor, up: torch.Tensor | None) -> Any:
    return _value(formula, _OF_TENSORS, gate, up)


@functools.cache
def _options(formula: Any, has_up: bool) -> dict[str, Any]:
    """A name or gpt-oss's numbers where they serve, since a saved program can name those in any process."""
    scales = (*probing.SCALES, 3, 1e30)
    points = torch.cat([probing.values(8, scale=scale, dtype=torch.float64) for scale in scales])
    gate, up = points[:, None], points if has_up else torch.ones((), dtype=torch.float64, device="cpu")
    found = evaluate(formula, gate, up)

    def is_it(expected: torch.Tensor) -> bool:
        size = torch.maximum(expected.abs(), gate.abs().clamp(max=1) * up.abs().clamp(max=1))
        return bool(((found - expected).abs() <= 1e-7 * size).all())

    for name in NAMED:
        if is_it(FORMULAS[name](gate) * up):
            return {"activation": name}
    numbers = {each for each in parts(formula) if isinstance(each, float) and each > 0} if has_up else set()
    for limit, alpha in ((limit, alpha) for limit in numbers for alpha in numbers):
        clamped = gate.clamp(max=limit)
        if is_it(clamped * torch.sigmoid(alpha * clamped) * (up.clamp(-limit, limit) + 1)):
            return {"limit": limit, "alpha": alpha}
    if has_up:
        return {"activation": pt.function(lambda gate, up: _value(formula, _OF_TILES, gate, up))}
    return {"activation": pt.function(lambda gate: _value(formula, _OF_TILES, gate, None))}


class Gate:
    """An expression, with the `options` for which `ops.moe` computes it."""

    def __init__(self, formula: Any, has_up: bool) -> None:
        self.formula, self.has_up, self.options = formula, has_up, _options(formula, has_up)

    def __reduce__(self) -> Any:
        return Gate, (self.formula, self.has_up)
