"""Reads the code that a module runs, for the rules whose modules branch too much to be traced."""

from __future__ import annotations

import ast
import functools
import gc
import inspect
import re
import textwrap
import types
from collections.abc import Iterator
from typing import Any

from pantile.integrations.redirects import as_written
from pantile.integrations.replacements import stock_class


def functions(module: Any) -> tuple[types.FunctionType, ...]:
    """A module's `forward`, and the methods and global functions that it may call, but for its libraries' own."""
    cls = stock_class(module)
    return _reached(cls, getattr(cls, "forward", None))  # TorchScript's has none


@functools.cache
def _reached(cls: type, forward: Any) -> tuple[types.FunctionType, ...]:
    found: dict[types.FunctionType, None] = {}
    seen, waiting = set(), [forward]
    while waiting:
        function = as_written(waiting.pop())
        if not callable(function) or inspect.isclass(function) or id(function) in seen:
            continue
        seen.add(id(function))
        waiting.append(inspect.getattr_static(function, "__wrapped__", None))
        if not inspect.isfunction(function):
            continue
        waiting.extend(gc.get_referents(*function.__closure__ or ()))  # what its cells hold, as some may be empty
        if not _is_library(function):
            found[function] = None
            for name in (own := names_in(function.__code__)):
                bases = cls.__mro__ if "super" in own else [each for each in cls.__mro__ if name in vars(each)][:1]
                members = [vars(base).get(name) for base in bases]
                waiting += [function.__globals__.get(name), *(getattr(each, "__func__", each) for each in members)]
    return tuple(found)


def _is_library(function: types.FunctionType) -> bool:
    home = str(function.__globals__.get("__name__"))
    return home.startswith(("torch.", "transformers.", "kernels.")) and not home.startswith("transformers.models.")


@functools.cache
def names_in(code: types.CodeType) -> frozenset[str]:
    """The globals and attributes that code names."""
    nested = [names_in(each) for each in code.co_consts if isinstance(each, types.CodeType)]
    return frozenset(code.co_names).union(*nested)


def names(module: Any) -> frozenset[str]:
    return frozenset().union(*(names_in(each.__code__) for each in functions(module)))


@functools.cache
def nodes(function: types.FunctionType) -> tuple[ast.AST, ...]:
    """All of a function's syntax tree, or nothing if it has no source. Each node but the first has its `parent`."""
    try:
        # Unlike the function, its code does not lead to one that it wraps. A string's lines may have no indent.
        source = inspect.getsource(function.__code__)
        tree = ast.parse(f"if True:\n{textwrap.indent(source, ' ')}")
    except (OSError, SyntaxError):
        return ()
    for node in ast.walk(tree):
        for child in ast.iter_child_nodes(node):
            child.parent = node  # type: ignore[attr-defined]
    return tuple(ast.walk(tree))


def calls(function: types.FunctionType) -> list[ast.Call]:
    return [node for node in nodes(function) if isinstance(node, ast.Call)]


def ancestors(node: Any) -> Iterator[Any]:
    while (node := getattr(node, "parent", None)) is not None:
        yield node


def further_keywords(function: types.FunctionType) -> str | None:
    """The name of its `**kwargs`."""
    return inspect.getargs(function.__code__).varkw


def hands_on(call: ast.Call) -> bool:
    """Whether a call is given `**kwargs`, or a mapping that was made from them."""
    return any(each.arg is None and "kwargs" in ast.unparse(each.value) for each in call.keywords)


def changes_itself(module: Any) -> bool:
    """Whether a call may change a module's attributes, or their contents."""
    counts = module.training and getattr(module, "track_running_stats", False)
    return counts or any(map(_changes_self, functions(module)))


@functools.cache
def _changes_self(function: types.FunctionType) -> bool:
    members = [node for node in nodes(function) if isinstance(node, ast.Attribute | ast.Subscript)]
    changed = [x for x in members if isinstance(x.ctx, ast.Store) or re.search(r"[^_]_$", getattr(x, "attr", ""))]
    sets = not {"setattr", "register_buffer"}.isdisjoint(names_in(function.__code__))
    return sets or any(ast.unparse(node).startswith("self.") for node in changed)


def parameters(module: Any) -> dict[str, inspect.Parameter]:
    """Those of `forward`, after `self`."""
    forward = stock_class(module).forward
    return dict([*inspect.signature(inspect.unwrap(forward)).parameters.items()][1:])


def keywords(module: Any) -> frozenset[str]:
    """The names under which a module's code may take or give arguments: its parameters, keywords and strings."""
    return frozenset().union(*(_words(each.__code__) for each in functions(module)))


@functools.cache
def _words(constant: Any) -> frozenset[str]:
    if isinstance(constant, types.CodeType):
        taken = constant.co_varnames[: constant.co_argcount + constant.co_kwonlyargcount]
        return _words(constant.co_consts) | frozenset(taken)
    if isinstance(constant, tuple):
        return frozenset().union(*map(_words, constant))
    return frozenset([constant] if isinstance(constant, str) and constant.isidentifier() else [])
