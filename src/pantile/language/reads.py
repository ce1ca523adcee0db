"""What a trace read from the Python world around the kernel, and a quick check that none of it has changed."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from pantile.ir.dtypes import DType

MISSING: Any = object()
_IMMUTABLE = (int, float, complex, str, bytes, type(None), DType, np.generic, range)


def is_own(module: str | None) -> bool:
    """Whether a module is part of the language itself, which does not change while a program runs."""
    return module == "pantile" or (module or "").startswith(("pantile.language", "pantile.ir"))


def names_in(code: CodeType) -> Iterator[str]:
    """The global and attribute names that a function, or one inside it, may read."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in(constant)


class Reads:
    def __init__(self) -> None:
        self._tests: dict[Any, tuple[str, tuple[Any, ...]]] = {}  # an expression, and the objects in its {} holes
        self._outside: dict[int, Any] = {}

    def is_outside(self, value: Any) -> bool:
        """Whether an object was there before the trace, and so can change after it."""
        return id(value) in self._outside

    def watch(self, value: Any) -> Any:
        """Notes that `value`, and all that it holds, came from outside."""
        if not isinstance(value, _IMMUTABLE) and id(value) not in self._outside:
            self._outside[id(value)] = value
            if isinstance(value, tuple | list | dict):
                for item in value.values() if isinstance(value, dict) else value:
                    self.watch(item)
        return value

    def name(self, scope: dict[str, Any], name: str) -> Any:
        """A global, or MISSING. Its absence is recorded too, as a new global would hide a builtin."""
        value = scope.get(name, MISSING)
        test = (f"{name!r} not in {{}}", (scope,)) if value is MISSING else (f"{{}}[{name!r}] is {{}}", (scope, value))
        self._tests.setdefault((id(scope), name), test)
        return self.watch(value)

    def cell(self, cell: CellType) -> Any:
        try:
            value = cell.cell_contents
        except ValueError:
            return MISSING
        self._tests.setdefault(id(cell), ("{}.cell_contents is {}", (cell, value)))
        return self.watch(value)

    def attribute(self, owner: Any, name: str) -> Any:
        value = getattr(owner, name)
        if id(owner) not in self._outside or (isinstance(owner, ModuleType) and is_own(owner.__name__)):
            return value
        test: tuple[str, tuple[Any, ...]]
        if isinstance(value, MethodType):
            test = "getattr({}, {}).__func__ is {}", (owner, name, value.__func__)
            self.watch(value.__self__)
        elif getattr(owner, name) is value:
            test = "getattr({}, {}) is {}", (owner, name, self.watch(value))
        elif isinstance(value, (*_IMMUTABLE, tuple)):
            test = "getattr({}, {}) == {}", (owner, name, value)
        else:
            return value
        self._tests.setdefault((id(owner), name), test)
        return value

    def function(self, function: FunctionType) -> None:
        """Records a function's code and defaults, which a reloader may replace in place."""
        for name in ("__code__", "__defaults__", "__kwdefaults__"):
            if (value := getattr(function, name)) is not None:
                self._tests.setdefault((id(function), name), (f"{{}}.{name} is {{}}", (function, self.watch(value))))

    def everything(self, function: FunctionType) -> None:
        """Records all that a function might read, for one that runs without the tracer following it."""
        if (id(function), "everything") in self._tests:
            return
        self._tests[id(function), "everything"] = "{} is not None", (function,)
        self.function(function)
        names = list(names_in(function.__code__))
        values = [self.name(function.__globals__, name) for name in names if name in function.__globals__]
        values += [self.cell(cell) for cell in function.__closure__ or ()]
        for value in values:
            found = [self.attribute(value, name) for name in names if name in getattr(value, "__dict__", ())]
            for each in (value, *found):
                if isinstance(each, FunctionType) and not is_own(each.__module__):
                    self.everything(each)

    def checker(self) -> Callable[[], bool]:
        """The check is compiled to one expression, because it runs before every launch."""
        tests = list(self._tests.values())
        for value in self._outside.values():
            if isinstance(value, list):
                tests.append(("{}({}, {})", (_same_items, value, tuple(value))))
            elif isinstance(value, dict):
                tests.append(("{}({}, {})", (_same_items, value, tuple(value))))
                tests.append(("{}({}, {})", (_same_items, value.values(), tuple(value.values()))))
            elif isinstance(value, set):
                tests.append(("{} == {}", (value, set(value))))
            elif isinstance(value, np.ndarray):
                tests.append(("{}.tobytes() == {}", (value, value.tobytes())))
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
    except (KeyError, ValueError, AttributeError):
        return False
"""


def _same_items(now: Any, before: tuple[Any, ...]) -> bool:
    return len(now) == len(before) and all(map(operator.is_, now, before))
