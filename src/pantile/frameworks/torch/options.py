"""How an operator's options cross PyTorch's dispatcher. Dynamo traces `encode` and `lift`, so they are plain Python.

A `pt.function` crosses as a string with its content hash, followed by its tensors. A graph cannot hand a symbolic
float to an op, so such floats cross as tensors on the CPU, in a list that follows the options, and leave stand-ins.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from pantile.ir.dtypes import DType
from pantile.language.functions import Function, from_token, token_of
from pantile.runtime.operator import Operator

_FUNCTIONS: dict[str, Function] = {}
_TYPES = {bool: "bool", int: "int", float: "float", str: "str", tuple: "int[]", DType: "ScalarType", Function: "str"}
_FUNCTION = "pt.function "
_STAND_IN = 0.5


def schema(operator: Operator) -> list[str]:
    words = []
    for name, kinds in operator.options.items():
        kind = "SymInt[]" if kinds[0] is tuple and name in operator.varying else _TYPES[kinds[0]]
        words.append(f"{kind}{'?' * (len(kinds) > 1)} {name}")
        words += [f"Tensor[] {name}_tensors"] if kinds[0] is Function else []
    return words


def _lifted(operator: Operator, options: Sequence[Any]) -> list[str]:
    named = zip(operator.options, options)
    return [name for name, value in named if name in operator.varying and isinstance(value, float) and value != 0]


def lift(operator: Operator, options: Sequence[Any]) -> tuple[Sequence[Any], list[Any]]:
    """The options, and no tensors. But if a varying float is symbolic, all those but 0 become tensors."""
    if not (operator.varying and torch.compiler.is_dynamo_compiling()):
        return options, []
    named, lifted = dict(zip(operator.options, options)), _lifted(operator, options)
    if all([torch.fx.experimental.symbolic_shapes.has_static_value(named[name]) for name in lifted]):  # noqa: C419
        return options, []
    scalars = [torch.ones((), dtype=torch.float64, device="cpu") * named[name] for name in lifted]
    return [_STAND_IN if name in lifted else value for name, value in named.items()], scalars


def lowered(operator: Operator, options: dict[str, Any], scalars: Sequence[Any]) -> dict[str, Any]:
    """The options, with the values of real tensors in place of the stand-ins."""
    return options | {name: x.item() for name, x in zip(_lifted(operator, [*options.values()]), scalars)}


def encode(operator: Operator, options: Sequence[Any]) -> list[Any]:
    encoded = []
    for kinds, value in zip(operator.options.values(), options, strict=True):
        if isinstance(value, Function):
            token, tensors = token_of(value)
            pin(token)
            encoded += [_FUNCTION + " ".join([token, *tensors]), list(tensors.values())]
        elif kinds[0] is Function:
            encoded += [value, []]
        elif kinds[0] is DType and isinstance(value, (DType, str)):
            encoded.append(getattr(torch, value if isinstance(value, str) else value.name))
        else:
            encoded.append(value)
    return encoded


def decode(operator: Operator, encoded: Sequence[Any]) -> dict[str, Any]:
    values, options, symbolic = iter(encoded), [], {}
    for name, kinds in operator.options.items():
        value = next(values)
        tensors = next(values) if kinds[0] is Function else None
        if tensors is not None and value is not None and value.startswith(_FUNCTION):
            token, *names = value.removeprefix(_FUNCTION).split()
            value = pinned(token).bind(**dict(zip(names, tensors, strict=True)))
        elif kinds[0] is tuple and value is not None and torch.SymInt in map(type, value):
            symbolic[name], value = tuple(value), ()
        options.append(value)
    return operator.read_options(options) | symbolic


def pinned(token: str) -> Function:
    """The function that a graph names, without tensors."""
    pin(token)
    return _FUNCTIONS[token]


def pin(token: str) -> bool:
    """Keeps a function for good, as a graph that names it may run after the caller has dropped it."""
    if token not in _FUNCTIONS:
        _FUNCTIONS[token] = from_token(token)
    return True


# This is `torch.compiler.assume_constant_result`, which would import Dynamo.
pin._dynamo_marked_constant = True  # type: ignore[attr-defined]
