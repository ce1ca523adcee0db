"""Finds the syntax tree of a function, wherever `linecache` has its source."""

from __future__ import annotations

import ast
import functools
import linecache
import time
from collections.abc import Sequence
from types import CodeType, FunctionType
from typing import Any

from pantile.ir.errors import CompileError, Location
from pantile.language.notebook import magic_cells

FunctionNode = ast.FunctionDef | ast.Lambda

_MAGICS = ("<timed exec>", "<magic-timeit>", "<string>")  # the files of code that %%time, %%timeit and %%prun compile
_STARTED = time.time()
_VERSIONS: dict[str, list[list[str]]] = {}  # each text that a file has had, the latest first
_TREES: dict[tuple[CodeType, str], FunctionNode | None] = {}


def locate(function: FunctionType) -> Location:
    return Location(function.__code__.co_filename, function.__code__.co_firstlineno)


def remember(function: FunctionType) -> list[list[str]]:
    """Reads a function's file now, so that editing it later does not change what the function means."""
    if function.__code__.co_filename in _MAGICS:
        _find_cell(function)
    file = function.__code__.co_filename
    linecache.checkcache(file)
    lines, versions = linecache.getlines(file, function.__globals__), _VERSIONS.setdefault(file, [])
    if lines and (not versions or versions[0] != lines):
        versions.insert(0, lines)
    return versions


def _find_cell(function: FunctionType) -> None:
    """Moves a function's code to the notebook cell that compiles to it, if one does."""
    code = function.__code__
    for name, magics, body in magic_cells():
        if _defines(body, code):
            lines = [*(f"# {line}" for line in magics), *body]
            linecache.cache[name] = sum(map(len, lines)), None, lines, name
            function.__code__ = code.replace(co_filename=name, co_firstlineno=code.co_firstlineno + len(magics))
            return


def tree(function: FunctionType) -> FunctionNode | None:
    """The function's definition, with the file's line numbers, or None if there is no source."""
    key = function.__code__, function.__code__.co_filename
    if key not in _TREES:
        versions, code = remember(function), function.__code__
        key = code, code.co_filename
        if versions and _edited(code.co_filename):
            versions = [lines for lines in versions if _defines(lines, code)]
            if not versions:
                raise CompileError(
                    f"{code.co_filename} was edited after it was imported; import it again", locate(function)
                )
        _TREES[key] = (_lambda if code.co_name == "<lambda>" else _definition)(versions[0], code) if versions else None
    return _TREES[key]


def _edited(file: str) -> bool:
    """As `remember` has just found it. A notebook's cell has no time, even if a debugger has saved it as a file."""
    entry: Sequence[Any] = linecache.cache.get(file, ())
    return any((modified or 0) > _STARTED - 1 for modified in entry[1:2])


def _defines(lines: Sequence[str], code: CodeType) -> bool:
    """Whether a text still has this function. Test runners rewrite asserts, so then only the position is compared."""
    rewritten = any(name.startswith("@py") for name in (*code.co_varnames, *code.co_names))
    return any(
        (each.co_name, each.co_firstlineno) == (code.co_name, code.co_firstlineno)
        and (
            rewritten
            or (each.co_code, each.co_names, _literals(each)) == (code.co_code, code.co_names, _literals(code))
        )
        for each in _compiled("".join(lines))
    )


def _literals(code: CodeType) -> list[object]:
    return [(each.co_code, _literals(each)) if isinstance(each, CodeType) else each for each in code.co_consts]


@functools.lru_cache(maxsize=8)
def _compiled(text: str) -> list[CodeType]:
    try:
        found = [compile(text, "<source>", "exec", dont_inherit=True)]
    except SyntaxError:
        return []
    for code in found:
        found += [each for each in code.co_consts if isinstance(each, CodeType)]
    return found


@functools.lru_cache(maxsize=8)
def _parse(text: str) -> ast.Module:
    try:
        return ast.parse(text)
    except SyntaxError:
        return ast.parse("")


def _definition(lines: Sequence[str], code: CodeType) -> FunctionNode | None:
    """Parses only the function's own lines if it can, which is far quicker than parsing a long file."""
    first = code.co_firstlineno
    if first > len(lines):
        return None
    indent = len(lines[first - 1]) - len(lines[first - 1].lstrip())
    last = max(first, *(line or 0 for _, _, line in code.co_lines()))
    while last < len(lines) and (not lines[last][: indent + 1].strip() or lines[last].lstrip().startswith("#")):
        last += 1
    before = "\n" * (first - 2) + "if 1:\n" if indent else "\n" * (first - 1)
    for text in (before + "".join(lines[first - 1 : last]), "".join(lines)):
        for node in (x for x in ast.walk(_parse(text)) if isinstance(x, ast.FunctionDef) and x.name == code.co_name):
            if first in (node.lineno, *(each.lineno for each in node.decorator_list)):
                return node
    return None


def _lambda(lines: Sequence[str], code: CodeType) -> FunctionNode | None:
    """Of the lambdas on the line, the innermost whose body holds all of the code."""
    spans = [
        ((line, column), (end, end_column))
        for line, end, column, end_column in code.co_positions()
        if line is not None and end is not None and (column or end_column)
    ]
    nodes = ast.walk(_parse("".join(lines)))
    found = [node for node in nodes if isinstance(node, ast.Lambda) and node.lineno == code.co_firstlineno]
    if len(found) > 1 and not spans:
        return None
    for node in sorted(found, key=lambda each: -each.col_offset):
        low, high = (node.body.lineno, node.body.col_offset), (node.body.end_lineno, node.body.end_col_offset)
        if len(found) == 1 or all(low <= start and end <= high for start, end in spans):
            return node
    return None


def _own_nodes(node: ast.AST, stop: tuple[type, ...]) -> list[ast.AST]:
    found = []
    for field in node._fields:  # `ast.iter_child_nodes` takes half as long again, and every first call pays it
        for child in value if isinstance(value := getattr(node, field, None), list) else (value,):
            if isinstance(child, ast.AST):
                found += [child] if isinstance(child, stop) else [child, *_own_nodes(child, stop)]
    return found


@functools.cache
def assigned(node: ast.AST) -> tuple[str, ...]:
    """The names that a function or a loop binds in its own scope, in order."""
    names, shared = [], set()
    for each in _own_nodes(node, (ast.FunctionDef, ast.Lambda, ast.comprehension, ast.Name, ast.Constant)):
        if isinstance(each, ast.Name) and not isinstance(each.ctx, ast.Load):
            names.append(each.id)
        elif isinstance(each, ast.FunctionDef):
            names.append(each.name)
        elif isinstance(each, ast.Nonlocal):
            shared.update(each.names)
    return tuple(name for name in dict.fromkeys(names) if name not in shared)


@functools.cache
def exits(node: ast.AST) -> bool:
    """Whether a statement holds a `return`, or a `break` or `continue` of a loop around it."""
    if any(isinstance(each, ast.Return) for each in _own_nodes(node, (ast.FunctionDef, ast.expr))):
        return True
    inner = _own_nodes(node, (ast.FunctionDef, ast.For, ast.While, ast.expr))
    return any(isinstance(each, ast.Break | ast.Continue) for each in inner)
