"""The slopes of arithmetic ops, and forward-mode derivatives of functions that work element by element."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from pantile.ir.core import Block, Op, Value
from pantile.ir.dtypes import float32
from pantile.ir.errors import CompileError
from pantile.ir.rewrite import clone_block
from pantile.language import maths, tiles
from pantile.language.context import current
from pantile.language.tiles import Operand, Tile, as_tile, select

_LN2 = math.log(2)
_SIGMOID_SCALE = float(np.float32(-math.log2(math.e)))

# The slope of y = op(x), as a function of x and y.
_SLOPES: dict[str, Callable[[Tile, Tile], Operand]] = {
    "neg": lambda x, y: -1.0,
    "abs": lambda x, y: select(x > 0, 1.0, select(x < 0, -1.0, 0.0)),
    "exp": lambda x, y: y,
    "exp2": lambda x, y: y * _LN2,
    "expm1": lambda x, y: maths.exp(x),
    "log1p": lambda x, y: 1 / (1 + x),
    "log": lambda x, y: 1 / x,
    "log2": lambda x, y: 1 / (x * _LN2),
    "sqrt": lambda x, y: 0.5 / y,
    "rsqrt": lambda x, y: -0.5 * y * y * y,
    "reciprocal": lambda x, y: -y * y,
    "sin": lambda x, y: maths.cos(x),
    "cos": lambda x, y: -maths.sin(x),
    "tanh": lambda x, y: 1 - y * y,
    "fast_tanh": lambda x, y: 1 - y * y,
    "erf": lambda x, y: maths.exp(-x * x) * (2 / math.sqrt(math.pi)),
}

# The slopes of y = op(a, b) in a and in b.
_PARTIALS: dict[str, tuple[Callable[[Tile, Tile, Tile], Operand], ...]] = {
    "add": (lambda a, b, y: 1.0, lambda a, b, y: 1.0),
    "sub": (lambda a, b, y: 1.0, lambda a, b, y: -1.0),
    "mul": (lambda a, b, y: b, lambda a, b, y: a),
    "div": (lambda a, b, y: 1 / b, lambda a, b, y: y * -(1 / b)),
    "pow": (
        lambda a, b, y: select(b == 0, 0.0, b * maths.pow(a, b - 1)),
        lambda a, b, y: select(a == 0, 0.0, y * maths.log(a)),
    ),
}
FLAT = ("floor", "ceil", "round_even")
CHOICES = ("where", "minimum", "maximum")


def slopes_of(name: str) -> tuple[Callable[..., Operand], ...] | None:
    """An arithmetic op's slope in each operand, as a function of its operands and its result."""
    return (_SLOPES[name],) if name in _SLOPES else _PARTIALS.get(name)


def takes_first(op: Op) -> Tile:
    """Where one of `CHOICES` gives the first of its last two operands."""
    a, b = map(Tile, op.operands[-2:])
    return Tile(op.operands[0]) if op.name == "where" else a < b if op.name == "minimum" else a > b


def reads_of(op: Op) -> list[Value]:
    """The values from outside that an op or its blocks use."""
    inner = [op, *(each for block in op.blocks for each in block.walk())]
    blocks = [block for each in inner for block in each.blocks]
    defined = {value for each in inner for value in each.results} | {x for block in blocks for x in block.params}
    used = [*(value for each in inner for value in each.operands), *(x for block in blocks for x in block.yields)]
    return [value for value in dict.fromkeys(used) if value not in defined]


def sigmoid_slope(op: Op) -> tuple[Value, Tile] | None:
    """For an op that ends a sigmoid, the sigmoid's operand and its slope. The chain rule would give inf * 0."""
    total = op.operands[0].op if op.name == "reciprocal" else None
    power = total.operands[1].op if total and total.name == "add" and total.operands[0].constant == 1 else None
    product = power.operands[0].op if power and power.name == "exp2" else None
    if product is None or product.name != "mul" or product.operands[1].constant != _SIGMOID_SCALE:
        return None
    y = Tile(op.result)
    return product.operands[0], y * (1 - y)


def with_derivative(function: Callable[..., Any], x: Operand, *rest: Any) -> tuple[Tile, Tile]:
    """`function(x, *rest)` and its derivative in x, for a function that works element by element.

    x is passed as float32. Where `minimum` or `maximum` ties, the second operand counts: `maximum(x, 0)` has slope
    0 at 0.
    """
    context, given = current(), as_tile(x, float32)
    source = given._value
    # A copy, so that other uses of the same tile inside the function count as constants.
    variable = context.builder.op("cast", [source], [source.type]).result
    context.aliases[variable] = context.aliases.get(source, source)
    y = as_tile(context.call(function, Tile(variable, axes=given._axes), *rest))
    slope = _Tangents(variable).of(y._value)
    return y, tiles.spread(as_tile(0.0 if slope is None else slope, float32), y._axes)


def _times(a: Operand, b: Operand) -> Operand:
    return b if isinstance(a, float) and a == 1 else a * b


class _Tangents:
    """The derivative of each value in one variable. None stands for zero, which must not meet an infinity."""

    def __init__(self, variable: Value) -> None:
        self.known: dict[Value, Operand | None] = {variable: 1.0}

    def of(self, value: Value) -> Operand | None:
        if value not in self.known:
            self.known[value] = self._derive(value, value.op) if value.op and value.dtype.is_float else None
        return self.known[value]

    def _side(self, block: Block, position: int) -> list[Value]:
        copy = clone_block(block, {})  # the side's own values cannot be seen from outside
        current().builder.block.ops += copy.ops
        result = copy.yields[position]
        slope = self.of(result)
        return [tiles.spread(as_tile(0.0 if slope is None else slope, float32), result.type.axes)._value]

    def _derive(self, value: Value, op: Op) -> Operand | None:
        if op.blocks:
            # Every slope from outside is made here, where both sides of a branch can see it.
            if not [each for each in reads_of(op) if self.of(each) is not None]:
                return None
            if op.name != "if":
                raise CompileError("with_derivative cannot follow a run-time loop; use pt.unroll", op.location)
            sides = (functools.partial(self._side, block, op.results.index(value)) for block in op.blocks)
            return Tile(current().builder.branch(op.operands[0], *sides)[0])
        y = Tile(value)
        if (sigmoid := sigmoid_slope(op)) is not None:
            inner = self.of(sigmoid[0])
            return None if inner is None else _times(inner, sigmoid[1])
        operands, slopes = [Tile(each) for each in op.operands], [self.of(each) for each in op.operands]
        if op.name in FLAT or all(slope is None for slope in slopes):
            return None
        if op.name in ("cast", "broadcast", "asm"):
            return slopes[0]
        if op.name in CHOICES:
            return select(takes_first(op), *(0.0 if slope is None else slope for slope in slopes[-2:]))
        if op.name == "reshape" and slopes[0] is not None:
            full = tiles.spread(as_tile(slopes[0], float32), op.operands[0].type.axes)
            return tiles.reshaped(full, value.type.axes)
        rules = slopes_of(op.name)
        if rules is None:
            raise CompileError(
                f"with_derivative needs a function that works element by element, not {op.name}", op.location
            )
        terms = [
            _times(slope, rule(*operands, y)) for slope, rule in zip(slopes, rules, strict=True) if slope is not None
        ]
        return terms[0] if len(terms) == 1 else terms[0] + terms[1]
