"""Functions that work element by element."""

from __future__ import annotations

import builtins
import math
from collections.abc import Callable
from typing import Any, overload

from pantile.ir import integers
from pantile.ir.dtypes import float32, uint32
from pantile.ir.ops import OPS
from pantile.language.context import error
from pantile.language.promotion import promote
from pantile.language.tiles import Operand, Tile, apply, as_tile, binary, clamped, kind_of, power, select


def _unary(name: str, keeps_integers: bool = False) -> Callable[[Operand], Tile]:
    def function(x: Operand) -> Tile:
        dtype = promote([kind_of(x)])
        return as_tile(x, dtype) if keeps_integers and dtype.is_integer else apply(name, float32, x)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = OPS[name].doc.rstrip(".") + "."
    return function


exp, exp2, log, log2 = _unary("exp"), _unary("exp2"), _unary("log"), _unary("log2")
expm1, log1p = _unary("expm1"), _unary("log1p")
sqrt, rsqrt, reciprocal = _unary("sqrt"), _unary("rsqrt"), _unary("reciprocal")
sin, cos, erf = _unary("sin"), _unary("cos"), _unary("erf")
floor, ceil, round_even = _unary("floor", True), _unary("ceil", True), _unary("round_even", True)


def tanh(x: Operand, *, fast: bool = False) -> Tile:
    """The hyperbolic tangent. With `fast` it is one instruction, good to about 11 bits."""
    return apply("fast_tanh" if fast else "tanh", float32, x)


def sigmoid(x: Operand) -> Tile:
    """1 / (1 + e^-x)."""
    return reciprocal(1 + exp2(as_tile(x, float32) * -math.log2(math.e)))  # as `derivatives.sigmoid_slope` knows it


def abs(x: Operand) -> Tile:
    """The absolute value."""
    return builtins.abs(as_tile(x))


def pow(base: Operand, exponent: Operand) -> Tile:
    """`base ** exponent`: by multiplication for a compile-time whole exponent from 0 to 64, otherwise in float32."""
    return power(base, exponent)


def minimum(a: Operand, b: Operand) -> Tile:
    """The lesser, or NaN if either is."""
    return binary("minimum", a, b)


def maximum(a: Operand, b: Operand) -> Tile:
    """The greater, or NaN if either is."""
    return binary("maximum", a, b)


def clamp(x: Operand, low: Operand | None = None, high: Operand | None = None) -> Tile:
    """x limited to `low..high`, either of which may be None. NaN stays NaN."""
    if low is None:
        return as_tile(x) if high is None else minimum(x, high)
    return maximum(x, low) if high is None else clamped(x, low, high)


def where(condition: Operand, a: Operand, b: Operand) -> Tile:
    """a where the condition holds and b elsewhere. Choices of one dtype keep it, even a narrow one."""
    return select(condition, a, b)


def isnan(x: Operand) -> Tile:
    """Whether each element is NaN."""
    return binary("ne", x, x)


def mul_high(a: Operand, b: Operand) -> Tile:
    """The upper 32 bits of the product of two uint32."""
    if promote([kind_of(a), kind_of(b), uint32]) is not uint32:
        raise error(f"mul_high needs uint32 operands, got {a!r} and {b!r}")
    return apply("mul_high", uint32, a, b)


@overload
def cdiv(a: int, b: int) -> int: ...
@overload
def cdiv(a: Tile, b: Tile | int) -> Tile: ...
@overload
def cdiv(a: Tile | int, b: Tile) -> Tile: ...
def cdiv(a: Any, b: Any) -> Any:
    """a / b for integers, rounded up. On Python integers it also works outside a kernel."""
    if not isinstance(a, Tile) and not isinstance(b, Tile):
        return -(-a // b)
    if isinstance(b, int) and b > 0 and a.dtype.is_integer:
        wide = as_tile(a, promote([a.dtype, b]))
        if integers.fits(integers.of_numbers([integers.facts(wide._value).high + b - 1]), wide.dtype):
            return (wide + (b - 1)) // b
    return a // b + (a % b != 0)
