"""What a trace read from the Python world around the kernel, and a quick check that none of it has changed.

Unknown means unsafe: once something that cannot be watched has been read, the check never passes.
"""

from __future__ import annotations

import builtins
import operator
from collections import deque
from collections.abc import Callable, Mapping
from types import BuiltinMethodType, CellType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy as np

from pantile.language.purity import is_immutable, is_library, is_own, is_pantiles, is_pure

MISSING: Any = object()
CONTAINERS = (tuple, list, dict, set, frozenset, deque, MappingProxyType)


class Reads:
    """The tests that a trace stays valid under.

    Attributes:
        unknown: The first thing that was read and cannot be watched, if there is one.
    """

    def __init__(self) -> None:
        self.unknown: str | None = None
        self._tests: dict[Any, tuple[str, tuple[Any, ...]]] = {}  # an expression, and the objects in its {} holes
        self._outside: dict[int, Any] = {}
        self._arrays: dict[int, np.ndarray] = {}

    def is_outside(self, value: Any) -> bool:
        """Whether an object was there before the trace, and so can change after it."""
        return id(value) in self._outside

    def watch(self, value: Any) -> Any:
        """Notes that `value`, and all that it holds, came from outside."""
        if id(value) not in self._outside and not is_immutable(value):
            self._outside[id(value)] = value
            if isinstance(value, CONTAINERS):
                for item in items_of(value):
                    self.watch(item)
            elif isinstance(value, MethodType | BuiltinMethodType):
                self.watch(value.__self__)
        return value

    def give_up(self, what: str) -> None:
        """Notes a read that no test can cover."""
        self.unknown = self.unknown or what

    def name(self, scope: Mapping[str, Any], name: str) -> Any:
        """An entry of a namespace, or MISSING. Its absence is recorded too, as a new global would hide a builtin."""
        value = scope.get(name, MISSING)
        key = repr(name) if type(name) is str and name.isidentifier() else "{2}"  # a literal is quicker to load
        text = f"{key} not in {{0}}" if value is MISSING else f"{{0}}[{key}] is {{1}}"
        self._tests.setdefault((id(scope), name), (text, (scope, value, name)))
        return self.watch(value)

    def names(self, scope: Mapping[str, Any]) -> None:
        """Records which names a namespace has."""
        self._tests.setdefault((id(scope),), ("{}.keys() == {}", (scope, frozenset(scope))))

    def global_(self, function: FunctionType, name: str) -> Any:
        """A global or a builtin, or MISSING."""
        if (value := self.name(function.__globals__, name)) is not MISSING:
            return value
        value = vars(builtins).get(name, MISSING)
        return value if callable(value) and is_pure(value) else self.name(vars(builtins), name)

    def cell(self, cell: CellType) -> Any:
        try:
            value = cell.cell_contents
        except ValueError:
            return MISSING
        self._tests.setdefault(id(cell), ("{}.cell_contents is {}", (cell, value)))
        return self.watch(value)

    def array(self, array: np.ndarray) -> None:
        """Records an array's elements."""
        self._arrays[id(array)] = array

    def attribute(self, owner: Any, name: str) -> Any:
        """`getattr(owner, name)`. The test reads it again, so it covers descriptors and `__getattr__` too."""
        is_code = isinstance(owner, type | ModuleType | FunctionType)
        if is_code and not is_pantiles(owner):
            self.watch(owner)
        if id(owner) not in self._outside or (isinstance(owner, ModuleType) and is_own(owner.__name__)):
            kind = type(owner)
            if not is_pantiles(kind) and not is_library(kind) and hasattr(kind, name):
                self.attribute(kind, name)
            return getattr(owner, name)
        test: tuple[str, tuple[Any, ...]]
        try:
            value = getattr(owner, name)
        except AttributeError:
            self._tests.setdefault((id(owner), name, "of"), ("not hasattr({}, {})", (owner, name)))
            raise
        if isinstance(value, BuiltinMethodType) and type(owner) in (*CONTAINERS, np.ndarray):
            return value
        if isinstance(value, MethodType) and value.__self__ is owner and is_pantiles(value.__func__):
            test = "getattr({}, {}).__func__ is {}", (owner, name, value.__func__)
        elif getattr(owner, name) is value:
            test = "getattr({}, {}) is {}", (owner, name, value)
        elif isinstance(value, MethodType | BuiltinMethodType):
            test = "getattr({}, {}) == {}", (owner, name, value)
        elif all(map(is_immutable, value if isinstance(value, tuple) else [value])):
            test = "repr(getattr({}, {})) == {}", (owner, name, repr(value))
        elif type(owner) is np.ndarray:
            self.array(owner)
            return value
        else:
            self.give_up(f"{type(owner).__name__}.{name}")
            return value
        self._tests.setdefault((id(owner), name, "of"), test)
        return self.watch(value)

    def function(self, function: FunctionType) -> None:
        """Records a function's code and defaults, which a reloader may replace in place. Pantile's own stay put."""
        for name in () if is_pantiles(function) else ("__code__", "__defaults__", "__kwdefaults__"):
            if (value := getattr(function, name)) is not None:
                self._tests.setdefault((id(function), name), (f"{{}}.{name} is {{}}", (function, self.watch(value))))

    def checker(self) -> Callable[[], bool]:
        """The check is compiled to one expression, because it runs before every launch."""
        if self.unknown is not None:
            return _never
        tests = list(self._tests.values())
        for value in self._outside.values():
            if isinstance(value, list | dict | set | deque | MappingProxyType):
                tests.append(("{}({}, {})", (_same_items, value, tuple(value))))
            if isinstance(value, dict | MappingProxyType):
                tests.append(("{}({}, {})", (_same_items, value.values(), tuple(value.values()))))
        tests += [("{}({}) == {}", (_contents, array, _contents(array))) for array in self._arrays.values()]
        scope: dict[str, Any] = {}
        terms = []
        for i, (text, objects) in enumerate(tests):
            holes = {f"_{i}_{j}": each for j, each in enumerate(objects)}
            scope.update(holes)
            terms.append(text.format(*holes))
        exec(_CHECK.format(" and ".join(terms) or "True"), scope)
        check: Callable[[], bool] = scope["still_valid"]
        return check


_CHECK = """
def still_valid():
    try:
        return bool({})
    except Exception:
        return False
"""


def items_of(container: Any) -> list[Any]:
    """All that one of `CONTAINERS` holds."""
    return [*container, *container.values()] if isinstance(container, dict | MappingProxyType) else [*container]


def _never() -> bool:
    return False


def _same_items(now: Any, before: tuple[Any, ...]) -> bool:
    return len(now) == len(before) and all(map(operator.is_, now, before))


def _contents(array: np.ndarray) -> tuple[Any, ...]:
    return array.shape, array.dtype, array.tobytes()
