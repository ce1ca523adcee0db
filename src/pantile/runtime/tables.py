"""The pieces of the in-memory caches: a bounded table, and keys for compile-time values."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from pantile.ir import symbolic
from pantile.ir.dtypes import DType
from pantile.language.content import Same, state_of
from pantile.language.functions import Function, key_of
from pantile.runtime import frameworks

K = TypeVar("K")
V = TypeVar("V")

_PLAIN = frozenset({type(None), bool, int, str, DType})
_ADDING = threading.Lock()


def remember(table: dict[K, V], key: K, value: V, limit: int) -> V:
    """Adds an entry, dropping the oldest from a full table. Look-ups stay those of a plain dict, with no lock."""
    with _ADDING:
        if key not in table and len(table) >= limit:
            del table[next(iter(table))]
        table[key] = value
    return value


def freeze(value: Any, owner: str, name: str) -> Hashable:
    """A key that tells apart what `==` does not (1, 1.0 and True; the two zeros), and holds no tensor."""
    kind: Any = type(value)
    if kind in _PLAIN:
        return kind, value
    if kind is symbolic.Symbol:
        return freeze(symbolic.fixed(value), owner, name)
    if isinstance(value, float):
        return kind, value.hex()
    if isinstance(value, Function):
        return kind, key_of(value)
    if (
        kind is not tuple
        and isinstance(value, tuple | list | set | frozenset | Mapping)
        and getattr(value, "__dict__", False)
    ):
        return Same(value)  # it has more than its items, and the trace watches what it reads of it
    if isinstance(value, tuple | list):
        return kind, tuple(freeze(item, owner, name) for item in value)
    if isinstance(value, set | frozenset):
        return kind, frozenset(freeze(item, owner, name) for item in value)
    if isinstance(value, Mapping):
        return kind, tuple(freeze(item, owner, name) for item in value.items())
    if frameworks.owning(value) is not None:
        raise TypeError(f"{owner}: {name} is a compile-time value, so it cannot be or hold a tensor")
    try:
        hash(value)
    except TypeError:
        raise TypeError(
            f"{owner}: {name} is a compile-time value, so it must be hashable, got {kind.__name__}"
        ) from None
    return state_of(value)


def bound_tensors(values: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """The tensors that the `pt.function`s among these named values are bound to."""
    return {
        f"{name}.{key}": x for name, value in values if isinstance(value, Function) for key, x in value.tensors.items()
    }


def rebind(values: Mapping[str, Any], tensors: Iterator[Any]) -> dict[str, Any]:
    """The values, with each tensor of a `pt.function` replaced by the next of `tensors`."""
    return {
        name: value.bind(**{key: next(tensors) for key in value.tensors})
        if isinstance(value, Function) and value.tensors
        else value
        for name, value in values.items()
    }
