"""Inline assembly on tiles: the target's own text, or else the portable value."""

from __future__ import annotations

from pantile.compiler.lower.scope import Scope, rule
from pantile.ir.core import Op, Value
from pantile.targets.selectors import narrowest


@rule("asm")
def _asm(s: Scope, op: Op, *_: Value) -> Value:
    b, layout, texts = s.b, op.result.type.layout, dict(op.attrs["texts"])
    portable, *operands = (b.splat(value, layout.count) for value in s.onto(op.operands, layout))
    chosen = narrowest(texts, b.target)
    if chosen is None:
        return portable
    return b.value("asm", [portable, *operands], portable.type, **{**op.attrs, "texts": ((chosen, texts[chosen]),)})
