"""The Python state that a run-time branch or loop may change: variables, and entries of lists, dicts and objects."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from pantile.ir.errors import Location
from pantile.language.context import current, error
from pantile.language.origins import TileSize
from pantile.language.purity import is_own
from pantile.language.reads import MISSING
from pantile.language.spans import Span, assumed
from pantile.language.tiles import Tile, as_tile


@dataclass(eq=False)
class Frame:
    """One call's variables. Other names come from `parent`, and at last from `function`'s closure and globals."""

    function: FunctionType
    caller: Location | None
    names: tuple[str, ...]
    parent: Frame | None = None
    variables: dict[str, Any] = field(default_factory=dict)
    shared: set[str] = field(default_factory=set)  # declared nonlocal
    comprehension: bool = False


@dataclass(eq=False)
class Closure:
    """A function that was defined inside a kernel."""

    node: ast.FunctionDef | ast.Lambda
    frame: Frame
    defaults: tuple[Any, ...]
    keyword_defaults: dict[str, Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return current().call(self, *args, **kwargs)


class Slot:
    """A place that holds a value: a key of a dict or a position of a list."""

    def __init__(self, container: Any, key: Any) -> None:
        self.container, self.key = container, key

    def get(self) -> Any:
        return self.container[self.key] if isinstance(self.container, list) else self.container.get(self.key, MISSING)

    def set(self, value: Any) -> None:
        if value is MISSING:
            self.container.pop(self.key, None)
        else:
            self.container[self.key] = value

    def __hash__(self) -> int:
        return hash((id(self.container), self.key))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Slot) and self.container is other.container and self.key == other.key

    def __str__(self) -> str:
        return self.key.lstrip("$") if isinstance(self.key, str) else f"item {self.key!r}"


class Snapshot:
    """Every mutable container that a frame can reach, with a copy of each."""

    def __init__(self, frame: Frame) -> None:
        self._copies: list[tuple[Any, Any]] = []
        reads, seen = current().reads, set()
        pending: list[Any] = [frame]
        while pending:
            value = pending.pop()
            if (
                isinstance(value, Tile | Span | int | float | str | None)
                or id(value) in seen
                or reads.is_outside(value)
            ):
                continue
            seen.add(id(value))
            if isinstance(value, list | dict | set):
                self._copies.append((value, value.copy()))
            if isinstance(value, list | tuple | dict):
                pending += value.values() if isinstance(value, dict) else value
            elif isinstance(value, Frame):
                pending += [value.parent, value.variables]
            elif isinstance(value, Closure):
                pending += [value.frame, value.defaults, value.keyword_defaults]
            elif not isinstance(value, type | ModuleType | FunctionType) and not is_own(type(value).__module__):
                pending += [getattr(value, "__dict__", None), getattr(value, "__self__", None)]

    def undo(self) -> dict[Slot, Any]:
        """Puts everything back as it was, and gives what each changed slot held."""
        changes = {}
        for container, copy in self._copies:
            if container != copy if isinstance(copy, set) else isinstance(copy, list) and len(container) != len(copy):
                raise error(
                    f"a {type(copy).__name__} from outside a run-time loop or branch cannot grow or shrink in it"
                )
            if isinstance(copy, list):
                changes.update({Slot(container, i): x for i, x in enumerate(container) if x is not copy[i]})
                container[:] = copy
            elif isinstance(copy, dict):
                for key in {**copy, **container}:
                    if (value := container.get(key, MISSING)) is not copy.get(key, MISSING):
                        changes[Slot(container, key)] = value
                container.clear()
                container.update(copy)
        return changes


def same(a: Any, b: Any) -> bool:
    """Whether two leaves are certainly equal, so that neither a branch nor a loop has to carry them."""
    if isinstance(a, Tile) or isinstance(b, Tile):
        return isinstance(a, Tile) and isinstance(b, Tile) and a._value is b._value
    a, b = (int(each) if isinstance(each, TileSize) else each for each in (a, b))
    return a is b or (type(a) is type(b) and isinstance(a, int | float | str | np.generic) and repr(a) == repr(b))


def is_numeric(leaf: Any) -> bool:
    return isinstance(leaf, Tile | int | float | np.number | np.bool_)


def flatten(value: Any) -> tuple[Any, list[Any]]:
    """A value's structure, which can be compared, and its leaves. Tuples, lists, dicts and spans are taken apart."""
    if isinstance(value, Span):
        return (Span, value._dim, value._size, value._skipped), [value._start, value._length, value._step]
    if type(value) is dict or isinstance(value, tuple | list):
        parts = [flatten(item) for item in (value.values() if isinstance(value, dict) else value)]
        keys = tuple(value) if isinstance(value, dict) else None
        return (type(value), keys, [shape for shape, _ in parts]), [leaf for _, leaves in parts for leaf in leaves]
    return None, [value]


def rebuild(like: Any, leaves: Iterator[Any]) -> Any:
    """A value with the structure of `like`."""
    if isinstance(like, Span):
        start, length, step = next(leaves), next(leaves), next(leaves)
        length = assumed(as_tile(length), 0, like._size or current().limit)
        return like._but(start=start, length=length, step=step, inside=False, grain=None)
    if type(like) is dict:
        return {key: rebuild(item, leaves) for key, item in like.items()}
    if isinstance(like, tuple | list):
        make: Callable[[Any], Any] = getattr(type(like), "_make", type(like))
        return make([rebuild(item, leaves) for item in like])
    return next(leaves)
