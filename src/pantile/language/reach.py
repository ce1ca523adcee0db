"""Watches all that Python may read when it runs code that the tracer does not follow.

That is a schedule function, host code, a helper without source, a library's function, and the special methods behind
`x[i]`, `a * b` or `for`. The walk goes from an object to everything that it can reach. Each thing is either immutable,
or watched, or on the allow-list in `purity`; anything else makes the trace unfit to use again.
"""

from __future__ import annotations

import argparse
import collections
import functools
import inspect
import os
import sys
import types
from collections.abc import Callable, Mapping
from types import BuiltinFunctionType, FunctionType, MethodType, MethodWrapperType, ModuleType
from typing import Any

import numpy as np

from pantile.language.bytecode import Chain, chains_in, matches, names_in
from pantile.language.purity import is_immutable, is_library, is_pantiles, is_pure, is_reflective, module_of
from pantile.language.reads import CONTAINERS, MISSING, Reads, items_of

_METHODS = (MethodType, BuiltinFunctionType, MethodWrapperType)
_NATIVE = (np.ufunc, type(np.sum), type(functools.cache(abs)), types.MethodDescriptorType, types.WrapperDescriptorType)
_CODE = (FunctionType, type, ModuleType, *_NATIVE)
_FIELDS = (types.MemberDescriptorType, types.GetSetDescriptorType, type(collections.namedtuple("_", "x").x))  # type: ignore[attr-defined]
_PARTS: dict[type, tuple[str, ...]] = {
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    functools.cached_property: ("func",),
    functools.partial: ("func", "args", "keywords"),
    collections.defaultdict: ("default_factory",),
    collections.UserDict: ("data",),
    collections.UserList: ("data",),
    collections.ChainMap: ("maps",),
    slice: ("start", "stop", "step"),
}
"""Library classes whose instances depend on these attributes."""

_PLAIN = {object, *CONTAINERS, int, float, str, collections.OrderedDict, collections.Counter, types.SimpleNamespace}
_PLAIN |= {argparse.Namespace, argparse.Namespace.__base__, np.ndarray, *_PARTS}  # type: ignore[arg-type]
_ABSTRACT = ("abc", "collections.abc", "enum", "typing")  # modules of base classes that keep no hidden state
_CONSUMING = frozenset({"pop", "popitem", "popleft"})
_REFLECTIVE = frozenset({"__dict__", "__getattribute__", "format", "format_map"})
_INTROSPECTIVE = frozenset({"__globals__", "__closure__", "__subclasses__", "__builtins__"})
_UNCALLED = frozenset({"__getstate__", "__setstate__", "__replace__", "__annotate__", "__annotate_func__"})


class Wrapper:
    """An object of ours whose call is that of the user's function in `__wrapped__`."""

    __wrapped__: Callable[..., Any]


class Reach:
    """One walk. With `tracing`, a `Wrapper` is left to the tracer, which follows its calls."""

    def __init__(self, reads: Reads, *, tracing: bool) -> None:
        self._reads, self._tracing = reads, tracing
        self._seen: dict[int, Any] = {}
        self._pending: list[Any] = []
        self._names = {"keys", "items", "get", "_value_"}  # attributes that Python, or code that was reached, may read
        self._every_name = False
        self._namespaces: list[Mapping[str, Any]] = []

    def use(self, value: Any) -> Any:
        """Notes that a traced value is handed to Python. What the trace made itself was noted as it was made."""
        if isinstance(value, _METHODS) and value.__self__ is not None and not self._reads.is_outside(value):
            owner = value.__self__
            if not isinstance(owner, ModuleType | type) and not self._reads.is_outside(owner):
                if isinstance(value, MethodType) and not is_library(value.__func__):
                    self.visit(value.__func__)
                elif value.__name__ in _REFLECTIVE:
                    self.visit(getattr)
                return value
        if self._reads.is_outside(value) or isinstance(value, (*_CODE, *_METHODS)):
            self.visit(value)
        return value

    def visit(self, value: Any) -> None:
        """Watches an object from outside, and all that it can reach."""
        if id(value) in self._seen:
            return
        self._pending.append(value)
        while self._pending and self._reads.unknown is None:
            each = self._pending.pop()
            if id(each) not in self._seen and each is not MISSING and not is_immutable(each):
                self._seen[id(each)] = each
                self._enter(each)
            if not self._pending:
                self._read_namespaces()

    def _read_namespaces(self) -> None:
        for space in self._namespaces:
            names = [name for name in space if name in self._names or (self._every_name and not _is_special(name))]
            values = [self._reads.name(space, name) for name in names if name not in ("__dict__", "_abc_impl")]
            self._pending += [each for each in values if id(each) not in self._seen and not is_immutable(each)]

    def _open(self, owner: Any) -> None:
        """Lets the code that was reached read any of an object's attributes that it names."""
        space = vars(owner)
        self._reads.names(space)
        self._namespaces.append(space)

    def _enter(self, value: Any) -> None:
        if value is os.environ or value is os.getenv:
            self._reads.watch(vars(os.environ)["_data"])
        elif isinstance(value, _METHODS) and not isinstance(value.__self__, ModuleType | None):
            self._method(value)
        elif not isinstance(value, (*_CODE, *_METHODS)):
            self._instance(self._reads.watch(value))
        elif is_pantiles(value):
            return
        elif isinstance(value, FunctionType) and module_of(value) in ("dataclasses", "reprlib"):
            self._pending.append(getattr(value, "__wrapped__", getattr))
        elif is_library(value) or not isinstance(value, FunctionType | type | ModuleType):
            self._library(value)
        elif isinstance(value, FunctionType):
            self._function(value)
        elif isinstance(value, type):
            self._class(value)
        else:
            self._open(value)
            self._names.add("__getattr__")

    def _library(self, value: Any) -> None:
        if not is_pure(value):
            self._reads.give_up(f"{module_of(value)}.{getattr(value, '__qualname__', '')}".strip("."))
        self._every_name = self._every_name or is_reflective(value) or isinstance(value, ModuleType)
        if isinstance(value, FunctionType):  # a decorator's result, which holds the function that it was given
            self._pending += map(self._reads.cell, value.__closure__ or ())

    def _method(self, method: Any) -> None:
        """A library's method is as pure as its object, which must be of a class that is known."""
        self._pending.append(method.__self__)
        if isinstance(method, MethodType) and not is_library(method.__func__):
            self._pending.append(method.__func__)
        elif method.__name__ in _CONSUMING:
            self._reads.give_up(f"{type(method.__self__).__name__}.{method.__name__}")
        elif method.__name__ in _REFLECTIVE:
            self._every_name = True

    def _function(self, function: FunctionType) -> None:
        self._reads.function(function)
        names = set(names_in(function.__code__))
        self._names |= names
        self._every_name = self._every_name or not names.isdisjoint(_REFLECTIVE) or matches(function.__code__)
        for name in names & _INTROSPECTIVE:
            self._reads.give_up(name)
        self._pending += [function.__defaults__, function.__kwdefaults__]
        self._pending += [self._follow(function, chain) for chain in chains_in(function.__code__)]
        if vars(function):
            self._open(function)

    def _follow(self, function: FunctionType, chain: Chain) -> Any:
        """The object at the end of a chain. Those on the way are only asked for one attribute."""
        if chain.origin == "import":
            if chain.name not in sys.modules:
                self._reads.give_up(f"the module {chain.name}")
            return sys.modules.get(chain.name), sys.modules.get(chain.name.partition(".")[0])
        value = start_of(self._reads, function, chain)
        for name in chain.attributes:
            try:
                value = MISSING if value is MISSING else self._reads.attribute(value, name)
            except AttributeError:
                return MISSING
            except Exception:  # the function may never read it, or may catch this
                self._reads.give_up(f"{type(value).__name__}.{name}")
                return MISSING
        return value

    def _class(self, kind: type) -> None:
        """Python calls special methods without their names being in any code."""
        self._open(kind)
        space = self._namespaces[-1]
        for name in [name for name in space if _is_special(name) and name not in _UNCALLED]:
            if callable(space[name]) or type(space[name]) in _PARTS:
                self._pending.append(self._reads.name(space, name))
        self._pending += [each.fset for each in space.values() if isinstance(each, property)]
        self._bases(kind.__bases__)
        if type(kind) is not type:
            self._bases([type(kind)])

    def _bases(self, kinds: Any) -> None:
        for kind in kinds:
            if not is_library(kind):
                self._pending.append(kind)
            elif kind not in _PLAIN and kind is not type and module_of(kind) not in _ABSTRACT:
                self._reads.give_up(f"a {module_of(kind)}.{kind.__qualname__}".replace("builtins.", ""))

    def _instance(self, value: Any) -> None:
        kind = type(value)
        if isinstance(value, Wrapper) and not self._tracing:
            self._pending.append(value.__wrapped__)
        if kind in _FIELDS or (is_library(kind) and (module_of(kind), kind.__name__) == ("torch", "Size")):
            return
        self._bases(kind.__mro__)
        if self._reads.unknown is not None:
            return
        if isinstance(value, CONTAINERS):
            self._pending += items_of(value)
        elif isinstance(value, np.ndarray):
            self._reads.array(value)
            self._pending += value.ravel().tolist() if value.dtype.hasobject else []
        names = [name for base in kind.__mro__ for name in _PARTS.get(base, ())]
        for base in kind.__mro__:
            if not is_library(base) and not is_pantiles(base):
                names += [name for name, each in vars(base).items() if isinstance(each, types.MemberDescriptorType)]
        for name in names:
            try:
                self._pending.append(self._reads.attribute(value, name))
            except AttributeError:  # an empty slot, which is now watched for being filled
                continue
        if not is_pantiles(kind) and inspect.getattr_static(value, "__dict__", None) is not None:
            self._open(value)


def start_of(reads: Reads, function: FunctionType, chain: Chain) -> Any:
    """The global or the closure cell that a chain starts from, or MISSING."""
    if chain.origin == "cell" and function.__closure__:
        return reads.cell(function.__closure__[function.__code__.co_freevars.index(chain.name)])
    return reads.global_(function, chain.name) if chain.origin == "global" else MISSING


def watch_call(function: Any, *arguments: Any) -> Callable[[], bool] | None:
    """A check that calling a function with these objects again would give the same, or None for one of ours."""
    plain = getattr(function, "__func__", None) or (function.func if type(function) is functools.partial else function)
    if isinstance(plain, FunctionType) and is_pantiles(plain):
        return None
    reads = Reads()
    reach = Reach(reads, tracing=False)
    for value in (function, *(each for each in arguments if not isinstance(each, Wrapper))):
        reach.visit(value)
    return reads.checker()


def _is_special(name: object) -> bool:
    return isinstance(name, str) and name.startswith("__") and name.endswith("__")
