"""Some statements of a method, as a function of their own: to probe them alone, or to run them without the rest."""

from __future__ import annotations

import ast
import itertools
import linecache
import textwrap
import types
from collections.abc import Iterable
from typing import Any

from pantile.integrations import reading

_numbers = itertools.count()


def definition(function: types.FunctionType) -> ast.FunctionDef | None:
    return next((node for node in reading.nodes(function) if isinstance(node, ast.FunctionDef)), None)


def variables(nodes: Iterable[ast.AST], context: type[ast.expr_context]) -> list[str]:
    """The names that are read, or assigned to."""
    names = (each for node in nodes for each in ast.walk(node) if isinstance(each, ast.Name))
    return list(dict.fromkeys(each.id for each in names if isinstance(each.ctx, context)))


def inputs(function: types.FunctionType, statements: Iterable[ast.stmt]) -> list[str]:
    """The function's variables that these statements may read before they have assigned to them."""
    found: dict[str, None] = {}
    assigned: set[str] = set()
    for statement in statements:
        read = [name for name in variables([statement], ast.Load) if name in function.__code__.co_varnames]
        found |= dict.fromkeys(name for name in read if name not in assigned)
        assigned.update(variables([statement], ast.Store) if isinstance(statement, ast.Assign) else ())
    return list(found)


def source(parameters: Iterable[str], statements: Iterable[ast.stmt], result: str = "") -> str:
    lines = [*map(ast.unparse, statements), *([f"return {result}"] if result else [])]
    return f"def excerpt({', '.join(parameters)}):\n" + textwrap.indent("\n".join(lines), "    ") + "\n"


def compiled(text: str, function: types.FunctionType) -> Any:
    """The function that a `source` defines, with the globals of the one that it was cut from."""
    file, defined = f"<part of {function.__qualname__}, {next(_numbers)}>", dict[str, Any]()
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file  # for tracebacks
    exec(compile(text, file, "exec"), function.__globals__, defined)
    return defined["excerpt"]
