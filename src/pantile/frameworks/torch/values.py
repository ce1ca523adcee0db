"""Python values as nested tuples of plain data, which a graph can hold. Dynamo traces `encode`.

Tensors and numbers, symbolic ones too, stay as they are. An object that is more than data goes by its name.
"""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Mapping
from enum import Enum
from typing import Any

import numpy as np
import torch

from pantile.frameworks.torch.modes import is_watched
from pantile.frameworks.torch.names import named
from pantile.frameworks.torch.options import pin, pinned
from pantile.ir.dtypes import BY_NAME, DType
from pantile.ir.schedule import Schedule
from pantile.language.functions import Function, token_of
from pantile.runtime.spec import TensorSpec

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "list": list, "set": set, "frozenset": frozenset, "size": torch.Size}


class HostNumber:
    """A number that a graph computes, in a tensor on the CPU."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor
        self.example = 1.0 if tensor.is_floating_point() else True if tensor.dtype is torch.bool else 1


def encode(value: Any, name: Callable[[Any], str]) -> Any:
    """`name` is `name_of`, or what stands for it under Dynamo."""
    kind = type(value)
    if value is None or kind in (bool, int, float, str) or isinstance(value, (torch.Tensor, *SYMBOLIC)):
        return value
    for word, collection in _COLLECTIONS.items():
        if kind is collection:
            return (word, *[encode(item, name) for item in value])
    if kind is dict:
        return ("dict", *[(encode(key, name), encode(item, name)) for key, item in value.items()])
    if kind is DType:
        return ("dtype", value.name)
    if kind is Function:
        token, tensors = token_of(value)
        pin(token)
        return ("function", token, encode(tensors, name))
    if kind is TensorSpec:
        return ("spec", encode(value.shape, name), value.dtype.name)
    if kind is Schedule:
        fields = {key: {**x} if isinstance(x, Mapping) else x for key, x in _fields(value).items()}
        return ("schedule", encode(fields, name))
    if kind is HostNumber:
        return ("number", value.tensor)
    if isinstance(value, (np.ndarray, np.generic)):
        if torch.compiler.is_dynamo_compiling():
            return ("number", torch.as_tensor(value))
        return ("numpy", value.dtype.name, value.item())
    if isinstance(value, Enum):
        return ("member", name(kind), value.name)
    if _is_named_tuple(value):
        return ("named tuple", name(kind), *[encode(item, name) for item in value])
    if _is_record(value):
        return ("dataclass", name(kind), encode(_fields(value), name))
    return ("object", name(value))


def decode(data: Any) -> Any:
    if not isinstance(data, tuple | list):
        return data
    kind, *parts = data
    if kind in _COLLECTIONS:
        return _COLLECTIONS[kind](map(decode, parts))
    if kind == "dict":
        return {decode(key): decode(item) for key, item in parts}
    first, *rest = parts
    match kind:
        case "dtype":
            return BY_NAME[first]
        case "function":
            return pinned(first).bind(**decode(rest[0]))
        case "spec":
            return TensorSpec(decode(first), rest[0])
        case "schedule":
            return Schedule(**decode(first))
        case "number":
            return first.item() if type(first) is torch.Tensor and not is_watched() else HostNumber(first)
        case "numpy":
            return np.dtype(first).type(rest[0])
        case "member":
            return named(first)[rest[0]]
        case "named tuple":
            return named(first)._make(map(decode, rest))
        case "dataclass":
            return _with_fields(object.__new__(named(first)), decode(rest[0]))
    return named(first)


def specialised(value: Any) -> Any:
    """The value with plain numbers for its symbolic ones. The graph that is being traced then holds for those alone."""
    if isinstance(value, SYMBOLIC):
        from torch.fx.experimental.symbolic_shapes import guard_scalar

        return guard_scalar(value)
    if type(value) is dict:
        return {key: specialised(item) for key, item in value.items()}
    if type(value) in _COLLECTIONS.values() or _is_named_tuple(value):
        return getattr(value, "_make", type(value))(map(specialised, value))
    if _is_record(value):
        fields = _fields(value)
        if _is_symbolic(fields):
            return _with_fields(copy.copy(value), specialised(fields))
    return value


def _is_symbolic(value: Any) -> bool:
    if _is_record(value) or type(value) is dict:
        value = [*(value if type(value) is dict else _fields(value)).values()]
    return any(map(_is_symbolic, value)) if isinstance(value, tuple | list) else isinstance(value, SYMBOLIC)


def _is_named_tuple(value: Any) -> bool:
    return isinstance(value, tuple) and hasattr(type(value), "_fields")


def _is_record(value: Any) -> bool:
    """Whether it is a dataclass that is no more than its fields."""
    return hasattr(type(value), "__dataclass_fields__") and not hasattr(type(value), "__post_init__")


def _fields(value: Any) -> dict[str, Any]:
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def _with_fields(record: Any, fields: Mapping[str, Any]) -> Any:
    for field, item in fields.items():
        object.__setattr__(record, field, item)
    return record
