"""Describes a function by its content, so that two with the same content can share their compiled kernels."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Hashable
from enum import Enum
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np

from pantile.language.bytecode import Chain, chains_in, names_in
from pantile.language.purity import is_immutable, is_library, is_own, is_pantiles, module_of
from pantile.language.reach import Wrapper, start_of
from pantile.language.reads import MISSING, Reads

# A captured tensor is refused, unless the function takes plain Python values from it.
_FACTS = frozenset({"shape", "ndim", "dtype", "size", "numel"})
_READ_OUT = frozenset({"item", "tolist"})
_DEEPEST = 40


class Same:
    """Equal only to another that holds the very same object."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and self.value is other.value

    def __hash__(self) -> int:
        return id(self.value)


def state_of(value: Any, depth: int = 0) -> Hashable:
    """A key that tells apart two objects which differ, even where their own `==` would call them equal."""
    kind: Any = type(value)
    if kind.__eq__ is object.__eq__ or isinstance(value, MethodType | BuiltinFunctionType):
        return kind, value
    if is_immutable(value):
        return kind, repr(value)
    if depth == _DEEPEST:
        return Same(value)
    if kind in (tuple, frozenset):
        return kind, kind(state_of(each, depth + 1) for each in value)
    if not any(map(is_library, kind.__mro__[:-1])):
        slots = [name for base in kind.__mro__ for name, x in vars(base).items() if type(x) is MemberDescriptorType]
        fields = {**getattr(value, "__dict__", {}), **{name: getattr(value, name, MISSING) for name in slots}}
        return kind, tuple((name, state_of(each, depth + 1)) for name, each in fields.items())
    return Same(value)


class Description:
    """A walk over all that a function names. It runs none of the user's code.

    Attributes:
        data: Plain data that is the same in every process.
        objects: Those that `data` does not describe whole. A trace watches what it reads of them, so two functions
            with the same `data` may share a trace only if they have the very same objects.
        reads: What `data` and `objects` were made from.
    """

    def __init__(self, function: Any, name: str) -> None:
        self.reads = Reads()
        self._objects: dict[int, Any] = {}
        self._name, self._depth = name, 0
        self._seen: dict[Any, int] = {}
        self.data = self._describe(function, ())
        self.objects = tuple(map(Same, self._objects.values()))

    def _describe(self, value: Any, names: tuple[str, ...]) -> Any:
        """Of an object's attributes, only `names` are in the code."""
        if value is MISSING:
            return "missing"
        if is_immutable(value):
            return repr(value)
        if self._depth == _DEEPEST:
            return self._opaque(value)
        self._depth += 1
        try:
            return self._container(value, names) or self._object(value, names)
        finally:
            self._depth -= 1

    def _opaque(self, value: Any) -> Any:
        if not (isinstance(value, ModuleType | BuiltinFunctionType | np.ufunc) and is_library(value)):
            self._objects[id(value)] = value
        named = isinstance(value, FunctionType | type | ModuleType)
        return (module_of(value), value.__name__) if named else type(value).__qualname__

    def _container(self, value: Any, names: tuple[str, ...]) -> Any:
        kind = type(value)
        if kind not in (tuple, list, dict, set, frozenset) and not (
            issubclass(kind, tuple) and "_fields" in vars(kind)
        ):
            return None
        if (id(value), "open") in self._seen:
            return "cycle", self._seen[id(value), "open"]
        self.reads.watch(value)
        if kind in (set, frozenset):
            return sorted(self._key(each) for each in value) or "empty"
        if not is_library(kind):
            self._opaque(kind)
        self._seen[id(value), "open"] = self._depth
        items = value.items() if kind is dict else enumerate(value)
        found = kind.__name__, [(self._key(key), self._describe(item, names)) for key, item in items]
        del self._seen[id(value), "open"]
        return found

    def _key(self, key: Any) -> str:
        return repr(key) if is_immutable(key) else repr(self._describe(key, ()))

    def _object(self, value: Any, names: tuple[str, ...]) -> Any:
        if isinstance(value, Enum):
            self._opaque(value)
            return repr(value)
        key = id(value), () if isinstance(value, FunctionType) else frozenset(names)
        if key in self._seen:
            return "seen", self._seen[key]
        self._seen[key] = sum(each[1] != "open" for each in self._seen)
        self.reads.watch(value)
        if isinstance(value, Wrapper):
            if getattr(value, "tensors", None):
                raise TypeError(
                    f"pt.function: {self._name} captures a function with tensors; bind them to {self._name}"
                )
            return self._describe(value.__wrapped__, names)
        if type(value) is functools.partial:
            for each in (*value.args, *value.keywords.values()):
                self._refuse_tensor(value.func, each)
            return self._describe((value.func, value.args, value.keywords), _names(value.func) + names)
        if isinstance(value, MethodType):
            return self._describe((value.__func__, value.__self__), _names(value.__func__) + names)
        if isinstance(value, BuiltinFunctionType | np.ufunc):
            owner = getattr(value, "__self__", None)
            self._opaque(value if isinstance(owner, ModuleType | None) else owner)
            return getattr(value, "__module__", None), value.__name__
        if isinstance(value, FunctionType | type | ModuleType) and is_own(module_of(value)):
            return module_of(value), value.__name__
        if isinstance(value, FunctionType):
            return self._opaque(value) if is_library(value) else self._function(value)
        if isinstance(value, ModuleType):
            self._opaque(value)
            found = [name for name in dict.fromkeys(names) if name in vars(value)]
            return value.__name__, [(name, self._describe(self.reads.name(vars(value), name), names)) for name in found]
        return self._instance(value, names)

    def _function(self, function: FunctionType) -> Any:
        self.reads.function(function)
        own, chains = _names(function), chains_in(function.__code__)
        for chain in chains:
            self._check(function, chain)
        for each in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            self._refuse_tensor(function, each)
        loaded = {chain.name for chain in chains if chain.origin == "global"}
        counted = [name for name in own if name in loaded or _is_harmless(function, name)]
        read = [self.reads.name(function.__globals__, name) if name in counted else MISSING for name in own]
        cells = [self.reads.cell(cell) for cell in function.__closure__ or ()]
        if vars(function) or not loaded.isdisjoint(("globals", "eval", "exec")):
            self._opaque(function)
        parts = [*read, *cells, function.__defaults__, function.__kwdefaults__]
        return _code(function.__code__), [self._describe(part, own) for part in parts]

    def _check(self, function: FunctionType, chain: Chain) -> None:
        value, rest = start_of(self.reads, function, chain), list(chain.attributes)
        while rest and value is not MISSING and not _is_tensor(value):
            value = inspect.getattr_static(value, rest.pop(0), MISSING)
        if _FACTS.isdisjoint(rest):
            self._refuse_tensor(function, value)

    def _refuse_tensor(self, function: Any, value: Any) -> None:
        if _is_tensor(value) and _READ_OUT.isdisjoint(_names(function)):
            raise TypeError(f"pt.function: {self._name} captures a tensor; take it as a keyword argument and use bind")

    def _instance(self, value: Any, names: tuple[str, ...]) -> Any:
        """An object of numbers and strings is described whole. Of any other, only the attributes that are named."""
        kind = value if isinstance(value, type) else type(value)
        bases = [base for base in kind.__mro__ if not is_library(base)]
        if (
            _is_tensor(value)
            or not (bases or inspect.getattr_static(value, "__dict__", None))
            or is_own(kind.__module__)
        ):
            return self._opaque(value)
        state = {} if value is kind else getattr(value, "__dict__", {})
        plain = {*kind.__mro__} <= {*bases, object, SimpleNamespace} and not hasattr(kind, "__slots__")
        whole = value is not kind and plain and all(map(is_immutable, state.values()))
        self._opaque(kind if whole else value)
        if whole:
            self.reads.names(state)
        special = ("__call__", "__getitem__", "__getattr__")
        members = [base_item for base in bases for base_item in vars(base).items()]
        methods = [getattr(each, "fget", each) for name, each in members if name in (*names, *special)]
        names = (*names, *(name for each in methods for name in _names(each)))
        own = [name for name in state if whole or name in names]
        found = [self.reads.name(state, name) for name in sorted(own)]
        return kind.__qualname__, own, [self._describe(each, names) for each in (*found, *methods)]


def _is_harmless(function: FunctionType, name: str) -> bool:
    """Whether a global that only shares an attribute's name is absent, the function itself, or one of ours.

    Those count in the digests that tuned schedules and saved programs are stored under.
    """
    value = function.__globals__.get(name, function)
    value = value.__wrapped__ if isinstance(value, Wrapper) else value
    return value is function or (isinstance(value, FunctionType) and is_pantiles(value))


def _is_tensor(value: Any) -> bool:
    return hasattr(type(value), "__dlpack__")


def _names(value: Any) -> tuple[str, ...]:
    return tuple(dict.fromkeys(names_in(value.__code__))) if isinstance(value, FunctionType) else ()


def _code(code: CodeType) -> tuple[Any, ...]:
    constants = [_code(each) if isinstance(each, CodeType) else each for each in code.co_consts]
    constants = [sorted(map(repr, each)) if isinstance(each, frozenset) else each for each in constants]
    counts = code.co_argcount, code.co_kwonlyargcount
    return code.co_code, constants, code.co_names, code.co_varnames, code.co_freevars, counts
