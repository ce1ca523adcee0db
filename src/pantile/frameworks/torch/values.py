"""Python values as nested tuples of plain data, which a graph can hold. Dynamo traces `encode`.

Tensors and numbers, symbolic ones too, stay as they are. An object that is more than data goes by a name, which has a
hash of its content, so that another process finds the same object or says that it has none.
"""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from types import ModuleType
from typing import Any

import numpy as np
import torch

from pantile.frameworks.torch.modes import is_watched
from pantile.frameworks.torch.options import pin, pinned
from pantile.ir.dtypes import BY_NAME, DType
from pantile.ir.schedule import Schedule
from pantile.language.content import Description
from pantile.language.functions import Function, token_of
from pantile.runtime.kernel import Kernel
from pantile.runtime.spec import TensorSpec
from pantile.runtime.steps import KERNELS

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "list": list, "set": set, "frozenset": frozenset, "size": torch.Size}
_OBJECTS: dict[str, Any] = {}  # for good, as a graph that names one may run after the caller has dropped it
_NAMES: dict[int, tuple[str, Callable[[], bool]]] = {}
_NAMING = threading.RLock()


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
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return ("schedule", encode({key: {**x} if isinstance(x, Mapping) else x for key, x in fields.items()}, name))
    if kind is HostNumber:
        return ("number", value.tensor)
    if isinstance(value, (np.ndarray, np.generic)):
        if torch.compiler.is_dynamo_compiling():
            return ("number", torch.as_tensor(value))
        return ("numpy", value.dtype.name, value.item())
    if isinstance(value, Enum):
        return ("member", name(kind), value.name)
    if isinstance(value, tuple) and hasattr(kind, "_fields"):
        return ("named tuple", name(kind), *[encode(item, name) for item in value])
    if hasattr(kind, "__dataclass_fields__") and not hasattr(kind, "__post_init__"):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return ("dataclass", name(kind), encode(fields, name))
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
            made = object.__new__(named(first))
            for field, item in decode(rest[0]).items():
                object.__setattr__(made, field, item)
            return made
    return named(first)


def specialised(value: Any) -> Any:
    """The value with plain numbers for its symbolic ones. The graph that is being traced then holds for those alone."""
    if isinstance(value, SYMBOLIC):
        from torch.fx.experimental.symbolic_shapes import guard_scalar

        return guard_scalar(value)
    if isinstance(value, tuple | list | set | frozenset) and (type(value).__module__ in ("builtins", "torch")):
        return type(value)(map(specialised, value))
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(map(specialised, value))
    return {key: specialised(item) for key, item in value.items()} if type(value) is dict else value


class _Content(Description):
    """A kernel may read NumPy arrays, which a `pt.function` may not."""

    def _refuse_tensor(self, function: Any, value: Any) -> None:
        return

    def _opaque(self, value: Any) -> Any:
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            self.reads.array(value)
            return value.shape, str(value.dtype), hashlib.sha256(value.tobytes()).hexdigest()
        return super()._opaque(value)


def _digest(value: Any) -> tuple[str, Callable[[], bool]]:
    """A hash that is the same in every process, and a check that it still holds. A kernel's leaves out its schedule."""
    if isinstance(value, Kernel):
        definition = value._definition
        facts = definition.signature, repr(definition.scalars), definition.threads
        value = definition.function, definition._infer, facts, dict(value._variants.fixed)
    content = _Content(value, "a compile-time value")
    return hashlib.sha256(repr(content.data).encode()).hexdigest()[:16], content.reads.checker()


def _twins(title: str, digest: str) -> Sequence[Kernel]:
    """The kernels with this name and content, in the order in which they were made."""
    found = [each for each in list(KERNELS) if isinstance(each, Kernel) and each.name == title]
    return sorted((each for each in found if _digest(each)[0] == digest), key=lambda each: each._serial)


def _schedule_of(kernel: Kernel) -> str:
    schedule = kernel.schedule
    return _digest(repr(schedule) if isinstance(schedule, Schedule) else schedule)[0][:8]


def name_of(value: Any) -> str:
    """What it is, a title, its content's hash, and a number that tells it from others that are equal for the moment."""
    with _NAMING:
        known = _NAMES.get(id(value))
        if known is not None and known[1]():
            return known[0]
        digest, holds = _digest(value)
        if isinstance(value, Kernel):
            stem = f"kernel {value.name} {digest} {_schedule_of(value)}"
        else:
            owner = value if hasattr(value, "__qualname__") else type(value)
            title = str(value).removeprefix("torch.") if isinstance(value, torch.dtype) else owner.__qualname__
            stem = f"object {title} {digest} -"
        number = 0
        while _OBJECTS.setdefault(f"{stem} {number}", value) is not value:
            number += 1
        _NAMES[id(value)] = f"{stem} {number}", holds
        return f"{stem} {number}"


def named(name: str) -> Any:
    """The object that has this name, or its like if the name comes from another process."""
    if name not in _OBJECTS:
        kind, title, digest, schedule, _ = name.rsplit(" ", 4)
        found = _find_kernel(title, digest, schedule) if kind == "kernel" else _find_object(title, digest)
        with _NAMING:
            _OBJECTS.setdefault(name, found)
    return _OBJECTS[name]


def _find_kernel(title: str, digest: str, schedule: str) -> Kernel:
    if twins := _twins(title, digest):
        return next((each for each in twins if _schedule_of(each) == schedule), twins[0])
    problem = "which this process has not defined"
    if any(each.name == title for each in list(KERNELS)):
        problem = "but this process's has other code, signature or globals"
    raise RuntimeError(
        f"the program calls the Pantile kernel {title} (content hash {digest}), {problem}: "
        "define or import the kernel that it was exported with"
    )


def _find_object(title: str, digest: str) -> Any:
    """Looks in every module that has been imported, since one process's `__main__` has another name in the next."""
    first, *rest = title.split(".")
    for module in list(sys.modules.values()):
        found = vars(module).get(first) if type(module) is ModuleType else None
        found = functools.reduce(lambda owner, word: getattr(owner, word, None), rest, found)
        if found is not None and _digest(found)[0] == digest:
            return found
    raise RuntimeError(
        f"the program gives a Pantile kernel the compile-time value {title} (content hash {digest}), which this "
        "process does not have: import it, or export the program with plain data or a pt.function in its place"
    )
