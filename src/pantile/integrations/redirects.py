"""Copies of a class's methods that call other functions. The originals do not change."""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
import types
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

_DEPTH = 3
_MEMBER = "scaled_dot_product_attention"  # the one function of `torch.nn.functional` that rules are asked about
_numbers = itertools.count()
_readers: dict[tuple[int, str], Any] = {}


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


@functools.cache
def _owners(code: types.CodeType) -> list[list[str]]:
    """For each use of `_MEMBER`, the global and the attributes that lead to it, or one empty name."""
    found, path = [], [""]
    for step in [step for each in nested(code) if _MEMBER in each.co_names for step in dis.get_instructions(each)]:
        is_member = step.opname in ("LOAD_ATTR", "LOAD_METHOD")
        if step.opcode in dis.hasname and step.argval == _MEMBER:
            found.append(path if is_member else [""])
        if step.opname != "EXTENDED_ARG":
            path = [*path, step.argval] if is_member else [step.argval if step.opname == "LOAD_GLOBAL" else ""]
    return found


def _homes(function: Any) -> dict[str, dict[str, Any]]:
    """The namespace of each name that can be redirected in a function."""
    homes = dict.fromkeys(global_names(function.__code__), function.__globals__)
    owners = [
        functools.reduce(lambda x, name: getattr(x, name, None), path[1:], function.__globals__.get(path[0]))
        for path in _owners(function.__code__)
    ]
    is_pytorchs = bool(owners) and all(each is torch.nn.functional for each in owners)
    return homes | {_MEMBER: vars(torch.nn.functional)} if is_pytorchs else homes


def nested(code: types.CodeType) -> list[types.CodeType]:
    """The code, with that of its lambdas and comprehensions."""
    return [code, *(x for each in code.co_consts if isinstance(each, types.CodeType) for x in nested(each))]


def _renamed(code: types.CodeType, names: Mapping[str, str]) -> types.CodeType:
    constants = tuple(_renamed(each, names) if isinstance(each, types.CodeType) else each for each in code.co_consts)
    return code.replace(co_names=tuple(names.get(name, name) for name in code.co_names), co_consts=constants)


def methods(cls: type) -> dict[str, Any]:
    """A class's `forward`, and the Python methods that it leads to, with their decorators."""
    found: dict[str, Any] = {}
    names = ["forward"]
    for name in names:
        member = next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), None)
        if name not in found and inspect.isfunction(member) and not _is_torch(innermost(member)):
            found[name] = member
            names += [each for code in nested(innermost(member).__code__) for each in code.co_names]
    return found


def _is_torch(function: Any) -> bool:
    return str(function.__globals__.get("__name__")).startswith("torch.")


def _callees(function: Any) -> dict[str, Any]:
    inner = innermost(as_written(function))
    if not inspect.isfunction(inner) or _is_torch(inner):
        return {}
    values = {name: home.get(name) for name, home in _homes(inner).items()}
    return {name: value for name, value in values.items() if callable(value) and not inspect.isclass(value)}


def called_functions(cls: type) -> dict[str, Any]:
    """The global functions that a class's methods name, and those that these name, down to `_DEPTH`."""
    found: dict[str, Any] = {}
    callers = list(methods(cls).values())
    for _ in range(_DEPTH):
        named = {name: each for caller in callers for name, each in _callees(caller).items() if name not in found}
        found, callers = found | named, list(named.values())
    return found


def _reached(code: types.CodeType, attributes: Mapping[str, Any]) -> set[str]:
    """The names that a method can read, given those of its module's attributes that switch parts of it off."""
    steps = [each for each in dis.get_instructions(code) if each.opname != "TO_BOOL"]
    places, seen = {each.offset: at for at, each in enumerate(steps)}, set()
    pending = [0, *(at for at, each in enumerate(steps) if each.opname == "PUSH_EXC_INFO")]
    while pending:
        if (at := pending.pop()) in seen or at == len(steps):
            continue
        seen.add(at)
        step, is_attribute = (
            steps[at],
            at > 1 and steps[at - 1].opname == "LOAD_ATTR" and steps[at - 2].argval in code.co_varnames[:1],
        )
        flag = attributes.get(steps[at - 1].argval) if is_attribute and step.opname.endswith("IF_FALSE") else None
        pending += [places.get(step.argval, at + 1)] if step.opcode in dis.hasjrel else []
        pending += [] if isinstance(flag, int) and not flag else [at + 1]
    return {steps[at].argval for at in seen if steps[at].opcode in dis.hasname}


def is_switched_off(module: Any, cls: type, name: str) -> bool:
    """Whether its methods use a global only under `if self.something:`, and this module's is false."""
    codes = [each for method in methods(cls).values() for each in nested(innermost(method).__code__)]
    users = [each for each in codes if name in each.co_names]
    settings = vars(module) | {"training": None}  # which changes after patching
    return bool(users) and not any(name in _reached(each, settings) for each in users)


def reader(namespace: dict[str, Any], path: str) -> Any:
    """A function that gives what a global, or an attribute of one, is now. `torch.compile` can follow it."""
    if (key := (id(namespace), path)) not in _readers:
        _readers[key] = eval(f"lambda: {path}", namespace)
    return _readers[key]


def has_code(function: Any, code: types.CodeType) -> bool:
    """A notebook's autoreload gives new code to the functions that exist."""
    return function.__code__ is code


def snapshot(function: Any, depth: int = _DEPTH) -> tuple[tuple[Any, Any, types.CodeType], ...]:
    """The Python functions that one calls, directly or not: each with a reader of its name, and its code."""
    inner, found = innermost(as_written(function)), []
    for name, callee in _callees(function).items() if depth else ():
        if inspect.isfunction(callee):
            found += [(reader(_homes(inner)[name], name), callee, callee.__code__), *snapshot(callee, depth - 1)]
    return tuple(dict.fromkeys(found))


def _dispatcher(redirect: Redirect, namespace: dict[str, Any]) -> Any:
    current, function, substitute = reader(namespace, redirect.name), namespace[redirect.name], redirect.substitute
    relied_on = ((current, function, function.__code__), *snapshot(function)) if inspect.isfunction(function) else ()

    def call(*args: Any, **kwargs: Any) -> Any:
        is_same = current() is function
        for read, callee, code in relied_on:
            is_same = is_same and read() is callee and has_code(callee, code)
        return substitute(function, *args, **kwargs) if is_same else current()(*args, **kwargs)

    return call


def redirected(cls: type, redirects: tuple[Redirect, ...]) -> dict[str, Any]:
    """Copies of the methods that lead to these functions. Each substitute gets a new name beside the old one."""
    functions, substitutes = called_functions(cls) if redirects else {}, dict(redirects)

    def copy_of(function: Any, depth: int) -> Any:
        inner, aliases = innermost(as_written(function)), {}
        for name, callee in _callees(function).items() if depth else ():
            substitute = substitutes.get(name) if functions.get(name) is callee else None
            if substitute is None and (copy := copy_of(callee, depth - 1)) is not None:
                substitute = _instead(copy)
            if substitute is not None:
                aliases[name] = f"_pantile_{name}_{next(_numbers)}"
                home = _homes(inner)[name]
                home[aliases[name]] = _dispatcher(Redirect(name, substitute), home)
        if not aliases:
            return None
        return redecorated(as_written(function), _copied(inner, _renamed(inner.__code__, aliases), inner.__closure__))

    copies = {name: copy_of(method, _DEPTH) for name, method in methods(cls).items()} if redirects else {}
    return {name: copy for name, copy in copies.items() if copy is not None}


def _instead(copy: Any) -> Any:
    return lambda _, /, *args, **kwargs: copy(*args, **kwargs)
