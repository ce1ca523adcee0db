"""What a module's code may read beside its weights. A probe holds only while those stay as they were."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Hashable, Iterator
from types import CodeType
from typing import Any, NamedTuple

import torch

from pantile.integrations.fusions.children import is_still
from pantile.integrations.redirects import called_functions, innermost, methods, nested
from pantile.integrations.replacements import stock_class
from pantile.integrations.tracing.symbols import is_scalar

Path = tuple[str, ...]
_MISSING = object()
_ALWAYS = ("_apply_gate",)  # transformers' other implementations call it


class Unreadable(Exception):
    """Its message says what the module does that no probe can vouch for."""


def follow(module: Any, path: Path) -> Any:
    for name in path:
        module = getattr(module, name, None)
    return module


class Method(NamedTuple):
    function: Any


class Readings(NamedTuple):
    """Attributes by their paths from the module, globals by their modules and names, and the children's code."""

    attributes: tuple[tuple[Path, Any], ...]
    globals: tuple[tuple[str, str, Any], ...]
    children: tuple[tuple[Path, type, Any], ...]

    def hold(self, module: torch.nn.Module, experts: int, before: int) -> bool:
        """Expert parallelism changes the count of experts, from what it was `before`, together with their weights."""
        if not all(is_still(follow(module, path), cls, forward) for path, cls, forward in self.children):
            return False
        for path, value in self.attributes:
            if isinstance(value, Method):
                owner, name = follow(module, path[:-1]), path[-1]
                if name in owner.__dict__ or getattr(type(owner), name, None) != value.function:
                    return False
                continue
            found = follow(module, path)
            if type(found) is not type(value) or not (found == value or (found, value) == (experts, before)):
                return False
        return all(getattr(sys.modules[home], name, None) == value for home, name, value in self.globals)

    def key(self) -> Hashable:
        def plain(x: Any) -> Any:
            return (x.func, x.args, *x.keywords.items()) if isinstance(x, functools.partial) else (type(x), x)

        return tuple((path, plain(value)) for path, value in self.attributes), self.globals, self.children


def _code(cls: Any) -> list[tuple[CodeType, dict[str, Any]]]:
    functions = map(innermost, (cls.forward, *methods(cls).values(), *called_functions(cls).values()))
    return [
        (code, each.__globals__) for each in functions if inspect.isfunction(each) for code in nested(each.__code__)
    ]


def _attributes(owner: Any, path: Path, names: list[str], quoted: list[str]) -> Iterator[tuple[Path, Any]]:
    for name in names:
        value = getattr(owner, name, None if name in quoted else _MISSING)
        if value is _MISSING or isinstance(value, torch.nn.Module | torch.nn.Parameter):
            continue
        if is_scalar(value):
            yield (*path, name), value
        elif inspect.isroutine(value) and name not in vars(owner):
            yield (*path, name), Method(getattr(type(owner), name))
        elif callable(value):
            function = value.func if isinstance(value, functools.partial) else value
            if not (inspect.isroutine(function) and str(function.__module__).partition(".")[0] == "torch"):
                raise Unreadable(f"its {name} is a function that was put on it")
            yield (*path, name), value
        elif isinstance(owner, torch.nn.Module) and hasattr(value, "__dict__") and not torch.is_tensor(value):
            settings = [each for each in names if not callable(getattr(value, each, None))]
            yield from _attributes(value, (*path, name), settings, quoted)
        else:
            raise Unreadable(f"it reads {name}, a {type(value).__name__}")


@functools.cache
def _names(cls: Any, *_: Any) -> tuple[list[str], list[str], list[tuple[str, str]]]:
    """Those in the code of a class with these methods: all but `Module`'s own, any for `getattr`, and the globals."""
    found = [(name, home) for code, home in _code(cls) for name in code.co_names]
    asking = [code for code, _ in _code(cls) if {"getattr", "hasattr"} & set(code.co_names)]
    quoted = [each for code in asking for each in code.co_consts if isinstance(each, str) and each.isidentifier()]
    names = dict.fromkeys([*_ALWAYS, *quoted, *(name for name, _ in found)])
    own = [name for name in names if name != "training" and not hasattr(torch.nn.Module, name)]
    return own, quoted, [*dict.fromkeys((home["__name__"], name) for name, home in found if name in home)]


def read(module: torch.nn.Module) -> Readings:
    """It goes by the names in the code, so it may hold more than is read.

    Raises:
        Unreadable: If one names a tensor that is no parameter, a list or the like.
    """
    attributes: list[tuple[Path, Any]] = []
    scalars, children = [], []
    for name, owner in module.named_modules():
        cls, path = stock_class(owner), tuple(name.split(".")) if name else ()
        names, quoted, homes = _names(cls, cls.forward, *methods(cls).values())
        attributes += _attributes(owner, path, names, quoted)
        values = [(home, key, getattr(sys.modules.get(home), key, _MISSING)) for home, key in homes]
        scalars += [each for each in values if is_scalar(each[2])]
        children += [(path, cls, cls.forward)] if path else []
    return Readings(tuple(attributes), tuple(scalars), tuple(children))
