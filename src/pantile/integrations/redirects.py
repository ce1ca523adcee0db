"""Copies of a class's methods that call other functions. The originals do not change."""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
import types
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

_PADDING = ("EXTENDED_ARG", "TO_BOOL")
_numbers = itertools.count()
_CURRENT: Any = None  # stands for the name that is redirected


class Redirect(NamedTuple):
    """Calls of the global `name` go to `substitute(function, ...)`, until the name is given another function."""

    name: str
    substitute: Callable[..., Any]


def _inner(function: Any) -> Any:
    """The function that a decorator's wrapper calls."""
    wrapped = getattr(function, "__wrapped__", None)
    cells = getattr(function, "__closure__", None) or ()
    return wrapped if inspect.isfunction(wrapped) and any(_holds(cell, wrapped) for cell in cells) else None


def _holds(cell: types.CellType, value: Any) -> bool:
    try:
        return cell.cell_contents is value
    except ValueError:
        return False


def innermost(function: Any) -> Any:
    """A function without its decorators."""
    return function if (inner := _inner(function)) is None else innermost(inner)


def as_written(function: Any) -> Any:
    """The function that was written, if transformers' `kernels` has made a module of it."""
    if not type(function).__qualname__.startswith("_create_func_module."):
        return function
    return inspect.getclosurevars(type(function).forward).nonlocals.get("func", function)


def redecorated(function: Any, new: Any) -> Any:
    """`new`, under the decorators of `function`."""
    if (inner := _inner(function)) is None:
        return new
    inner_copy = redecorated(inner, new)
    cells = tuple(types.CellType(inner_copy) if _holds(cell, inner) else cell for cell in function.__closure__)
    copy = _copied(function, function.__code__, cells)
    copy.__wrapped__ = inner_copy
    return copy


def _copied(function: Any, code: types.CodeType, cells: Any) -> Any:
    copy = types.FunctionType(code, function.__globals__, function.__name__, function.__defaults__, cells)
    functools.update_wrapper(copy, function)
    copy.__kwdefaults__ = function.__kwdefaults__
    del copy.__wrapped__  # type: ignore[attr-defined]
    return copy


@functools.cache
def global_names(code: types.CodeType) -> tuple[str, ...]:
    """Those that can be redirected: a code object has one list of names, for attributes too."""
    steps = [each for nested in nested(code) for each in dis.get_instructions(nested) if each.opcode in dis.hasname]
    others = {each.argval for each in steps if each.opname != "LOAD_GLOBAL"}
    return tuple(dict.fromkeys(each.argval for each in steps if each.argval not in others))


def nested(code: types.CodeType) -> list[types.CodeType]:
    """The code, with that of its lambdas and comprehensions."""
    return [code, *(x for each in code.co_consts if isinstance(each, types.CodeType) for x in nested(each))]


def _renamed(code: types.CodeType, names: Mapping[str, str]) -> types.CodeType:
    constants = tuple(_renamed(each, names) if isinstance(each, types.CodeType) else each for each in code.co_consts)
    return code.replace(co_names=tuple(names.get(name, name) for name in code.co_names), co_consts=constants)


def methods(cls: type) -> dict[str, Any]:
    """A class's Python methods that may run in a call, with their decorators."""
    own = [base for base in reversed(cls.__mro__[:-1]) if not base.__module__.startswith("torch.")]
    members = {name: member for base in own for name, member in vars(base).items()}
    return {name: each for name, each in members.items() if inspect.isfunction(each) and not name.startswith("__")}


def called_functions(cls: type) -> dict[str, Any]:
    """The global functions that a class's methods name."""
    found: dict[str, Any] = {}
    for method in map(innermost, methods(cls).values()):
        for name in global_names(method.__code__):
            value = method.__globals__.get(name)
            if callable(value) and not inspect.isclass(value):
                found.setdefault(name, value)
    return found


def _is_off(flag: Any) -> bool:
    return isinstance(flag, int) and not flag


def is_switched_off(module: Any, cls: type, name: str) -> bool:
    """Whether each use of a global stands under `if self.something:`, and this module's is false."""
    for code in (each for method in methods(cls).values() for each in nested(innermost(method).__code__)):
        steps, skipped = [each for each in dis.get_instructions(code) if each.opname not in _PADDING], 0
        for owner, flag, step in zip([None, None, *steps], [None, *steps], steps):
            is_test = step.opname.endswith("IF_FALSE") and flag and flag.opname == "LOAD_ATTR"
            if is_test and owner and flag and owner.argval == "self" and _is_off(vars(module).get(flag.argval)):
                skipped = max(skipped, step.argval)
            elif step.opname == "LOAD_GLOBAL" and step.argval == name and step.offset >= skipped:
                return False
    return True


def _dispatcher(redirect: Redirect, namespace: dict[str, Any]) -> Any:
    function, substitute = namespace[redirect.name], redirect.substitute

    def call(*args: Any, **kwargs: Any) -> Any:
        return substitute(function, *args, **kwargs) if _CURRENT is function else _CURRENT(*args, **kwargs)

    return types.FunctionType(
        _renamed(call.__code__, {"_CURRENT": redirect.name}), namespace, redirect.name, None, call.__closure__
    )


def redirected(cls: type, redirects: tuple[Redirect, ...]) -> dict[str, Any]:
    """Copies of the methods that name these functions. Each substitute gets a new name in the methods' own module."""
    copies, functions = {}, called_functions(cls) if redirects else {}
    for name, method in methods(cls).items() if redirects else ():
        inner, aliases = innermost(method), {}
        for each in redirects:
            if each.name in global_names(inner.__code__) and inner.__globals__.get(each.name) is functions[each.name]:
                aliases[each.name] = f"_pantile_{each.name}_{next(_numbers)}"
                inner.__globals__[aliases[each.name]] = _dispatcher(each, inner.__globals__)
        if aliases:
            copies[name] = redecorated(method, _copied(inner, _renamed(inner.__code__, aliases), inner.__closure__))
    return copies
