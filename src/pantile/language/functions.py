"""Functions that are handed to kernels and operators as compile-time values."""

from __future__ import annotations

import functools
import hashlib
import threading
import weakref
from collections.abc import Callable, Mapping
from enum import Enum
from types import BuiltinFunctionType, CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy as np

from pantile.ir.dtypes import DType
from pantile.language import source
from pantile.language.context import active
from pantile.language.reads import MISSING, Reads, is_own, names_in


class Function:
    """A function of tiles that is identified by its content: its code, and the globals and closure that it reads.

    Two with the same content share their compiled kernels. Make one with `pt.function`.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise TypeError(f"pt.function needs a function, got {function!r}")
        if isinstance(function, FunctionType):
            source.remember(function)
        self.__wrapped__ = function
        self.__name__: str = getattr(function, "__name__", type(function).__name__)
        self.__doc__ = function.__doc__
        self._content = _enrol(_Content(function, self.__name__))
        self._tensors: dict[str, Any] = {}

    @property
    def tensors(self) -> Mapping[str, Any]:
        """The tensors that `bind` gave it."""
        return MappingProxyType(self._tensors)

    @property
    def digest(self) -> str:
        """A hash of its content and the names of its tensors. It follows changes to what the function reads."""
        return "-".join([self._content.digest(), *self._tensors])

    def bind(self, **tensors: Any) -> Function:
        """The function with tensors for these keyword arguments. A kernel that is given it may read them."""
        for name, tensor in tensors.items():
            if not hasattr(type(tensor), "shape") and not hasattr(tensor, "shape"):
                raise TypeError(f"{self.__name__}.bind: {name} must be a tensor, got {type(tensor).__name__}")
        bound = object.__new__(Function)
        # Spelled out, because `torch.compile` traces this method.
        bound.__wrapped__, bound.__name__, bound.__doc__ = self.__wrapped__, self.__name__, self.__doc__
        merged = {**self._tensors, **tensors}
        bound._content, bound._tensors = self._content, {name: merged[name] for name in sorted(merged)}
        return bound

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        context = active()
        if context is None:
            return self.__wrapped__(*args, **self._tensors, **kwargs)
        return context.call(context.reads.watch(self.__wrapped__), *args, **self._tensors, **kwargs)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Function) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return f"pt.function({self.__name__}, {self.digest})"


def function(f: Callable[..., Any]) -> Function:
    """Wraps a function of tiles, such as an activation, to be passed to a kernel or an operator.

    It may not capture tensors: give it those with `bind`.
    """
    return f if isinstance(f, Function) else Function(f)


class _Content:
    """The hash of a function, worked out again whenever something that it read has changed."""

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self._function, self._name = function, name
        self.token = ""
        self._refresh()

    def _refresh(self) -> None:
        walk = _Walk(self._name)
        text = repr(walk.describe(self._function, ()))
        self._state = hashlib.sha256(text.encode()).hexdigest()[:32], walk.reads.checker()

    def digest(self) -> str:
        if not self._state[1]():
            self._refresh()
        return self._state[0]


_ENROLLED: weakref.WeakValueDictionary[str, _Content] = weakref.WeakValueDictionary()
_ENROLLING = threading.Lock()


def _enrol(content: _Content) -> _Content:
    """Names it by its hash and a number, which tells apart functions that are equal now but may change separately."""
    with _ENROLLING:
        digest, number = content.digest(), 0
        while (found := _ENROLLED.setdefault(f"{digest}.{number}", content))._function is not content._function:
            number += 1
        found.token = f"{digest}.{number}"
        return found


def token_of(function: Function) -> tuple[str, dict[str, Any]]:
    """A string that stands for the function where only plain data can go, and its tensors."""
    return function._content.token, function._tensors


def from_token(token: str) -> Function:
    """The function that a token stands for, without tensors."""
    if token not in _ENROLLED:
        raise ValueError(f"no pt.function in this process has the content hash {token}")
    content = _ENROLLED[token]
    found = Function(content._function)
    found._content = content
    return found


def _code(code: CodeType) -> tuple[Any, ...]:
    constants = [_code(each) if isinstance(each, CodeType) else each for each in code.co_consts]
    constants = [sorted(map(repr, each)) if isinstance(each, frozenset) else each for each in constants]
    counts = code.co_argcount, code.co_kwonlyargcount
    return code.co_code, constants, code.co_names, code.co_varnames, code.co_freevars, counts


class _Walk:
    def __init__(self, name: str) -> None:
        self.name = name
        self.reads = Reads()
        self.seen: dict[Any, int] = {}

    def describe(self, value: Any, names: tuple[str, ...]) -> Any:
        """Plain data that differs when `value` does. Of an object's attributes, only `names` can be read."""
        if value is MISSING:
            return "missing"
        if isinstance(value, int | float | complex | str | bytes | range | DType | np.generic | Enum | None):
            return repr(value)
        self.reads.watch(value)
        if isinstance(value, tuple | list | dict):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            return type(value).__name__, [(repr(key), self.describe(item, names)) for key, item in items]
        if isinstance(value, set | frozenset):
            return sorted(map(repr, value))
        if hasattr(type(value), "__dlpack__"):
            raise TypeError(f"pt.function: {self.name} captures a tensor; take it as a keyword argument and use bind")
        key = id(value), () if isinstance(value, FunctionType) else names
        if key in self.seen:
            return "seen", self.seen[key]
        self.seen[key] = len(self.seen)
        return self._object(value, names)

    def _object(self, value: Any, names: tuple[str, ...]) -> Any:
        if isinstance(value, Function):
            if value.tensors:
                raise TypeError(f"pt.function: {self.name} captures a function with tensors; bind them to {self.name}")
            return self.describe(value.__wrapped__, names)
        if isinstance(value, functools.partial):
            return self.describe((value.func, value.args, value.keywords), self._names(value.func) + names)
        if isinstance(value, MethodType):
            return self.describe((value.__func__, value.__self__), self._names(value.__func__) + names)
        module = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
        if isinstance(value, BuiltinFunctionType | np.ufunc) or is_own(module):
            return module, getattr(value, "__name__", type(value).__name__)
        if isinstance(value, FunctionType):
            self.reads.function(value)
            own, scope = self._names(value), value.__globals__
            read = {name: self.reads.name(scope, name) for name in own}
            cells = [self.reads.cell(cell) for cell in value.__closure__ or ()]
            parts = [*read.values(), *cells, value.__defaults__, value.__kwdefaults__]
            return _code(value.__code__), [self.describe(part, own) for part in parts]
        if isinstance(value, ModuleType):
            found = [name for name in names if name in vars(value)]
            return module, [(name, self.describe(self.reads.attribute(value, name), names)) for name in found]
        return self._instance(value, names)

    def _instance(self, value: Any, names: tuple[str, ...]) -> Any:
        """An object may be passed on to any helper, so all of its own attributes count, and its class's methods."""
        kind = value if isinstance(value, type) else type(value)
        own = [name for name in getattr(value, "__dict__", ()) if not name.startswith("__")]
        if not own and not isinstance(value, type) and not callable(value):
            return kind.__qualname__, repr(value)
        methods = [each for base in kind.__mro__ for each in vars(base).values() if isinstance(each, FunctionType)]
        found = [self.reads.attribute(value, name) for name in sorted({*own, *(n for n in names if hasattr(value, n))})]
        return kind.__qualname__, own, [self.describe(each, names) for each in (*found, *methods)]

    @staticmethod
    def _names(value: Any) -> tuple[str, ...]:
        return tuple(dict.fromkeys(names_in(value.__code__))) if isinstance(value, FunctionType) else ()
