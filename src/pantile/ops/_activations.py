"""Activation functions. Their gradients come from `pt.with_derivative`."""

from __future__ import annotations

import inspect
import math

import pantile as pt

_SQRT_HALF = math.sqrt(0.5)
_TANH_SCALE, _CUBIC = math.sqrt(2 / math.pi), 0.044715
_HALF_LOG2_E = 0.5 / math.log(2)


@pt.function
def relu(x: pt.Tile) -> pt.Tile:
    return pt.where(x <= 0, 0.0, x)


@pt.function
def relu2(x: pt.Tile) -> pt.Tile:
    return pt.where(x <= 0, 0.0, x * x)


@pt.function
def sigmoid(x: pt.Tile) -> pt.Tile:
    return pt.sigmoid(x)


@pt.function
def tanh(x: pt.Tile) -> pt.Tile:
    return pt.tanh(x)


@pt.function
def silu(x: pt.Tile) -> pt.Tile:
    return x * pt.sigmoid(x)


@pt.function
def gelu(x: pt.Tile) -> pt.Tile:
    return 0.5 * x * (1 + pt.erf(x * _SQRT_HALF))


@pt.function
def narrow_gelu(x: pt.Tile) -> pt.Tile:
    """Abramowitz and Stegun's 26.2.17: within 1e-7 of the normal distribution, in half the instructions of erf."""
    size = pt.where(x < 0, -x, x)  # whose slope at 0 is 1, to go with the choice of tail
    t = pt.reciprocal(1 + 0.2316419 * size)
    series = t * (0.127414796 + t * (-0.142248368 + t * (0.7107068705 + t * (-0.7265760135 + t * 0.5307027145))))
    tail = series * pt.exp2(x * x * -_HALF_LOG2_E)
    return x * pt.where(x < 0, tail, 1 - tail)


@pt.function
def gelu_tanh(x: pt.Tile) -> pt.Tile:
    return 0.5 * x * (1 + pt.tanh(x * (_TANH_SCALE + _TANH_SCALE * _CUBIC * x * x)))


@pt.function
def narrow_gelu_tanh(x: pt.Tile) -> pt.Tile:
    """`(1 + tanh(u)) / 2` is `sigmoid(2u)`, which is quicker, and one bit of float32 worse."""
    return x * pt.sigmoid(x * (2 * _TANH_SCALE + 2 * _TANH_SCALE * _CUBIC * x * x))


NAMED = {each.__name__: each for each in (relu, relu2, gelu, gelu_tanh, silu, sigmoid, tanh)}
_NARROW = {**NAMED, "gelu": narrow_gelu, "gelu_tanh": narrow_gelu_tanh}


def find(activation: str | pt.Function | None, dtype: pt.DType) -> pt.Function | None:
    """The function to use where results are rounded to `dtype`."""
    if not isinstance(activation, str):
        return activation
    return (_NARROW if dtype.is_narrow else NAMED)[activation]


def operands(activation: pt.Function) -> list[str]:
    """The names of the parameters that a kernel must give it."""
    parameters = inspect.signature(activation.__wrapped__).parameters.values()
    positional = [each for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    return [each.name for each in positional if each.default is each.empty and each.name not in activation.tensors]
