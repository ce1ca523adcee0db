"""Which calls the tracer follows, how their arguments bind, and Python's builtins on run-time values."""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter, Signature
from types import FunctionType
from typing import Any

from pantile.ir import limits
from pantile.ir.dtypes import float32, int32
from pantile.language import grid, maths, tiles
from pantile.language.context import current, error
from pantile.language.purity import is_library, is_own, module_of
from pantile.language.tiles import Tile


def is_users(function: Any) -> bool:
    """Whether the tracer should follow a function, and not just run it."""
    return isinstance(function, FunctionType) and not is_own(module_of(function)) and not is_library(function)


def parameters(arguments: ast.arguments, defaults: Sequence[Any], keyword_defaults: Mapping[str, Any]) -> Signature:
    positional = [each.arg for each in (*arguments.posonlyargs, *arguments.args)]
    values = dict(zip(reversed(positional), reversed(defaults)), **keyword_defaults)
    groups = (
        (Parameter.POSITIONAL_ONLY, arguments.posonlyargs),
        (Parameter.POSITIONAL_OR_KEYWORD, arguments.args),
        (Parameter.VAR_POSITIONAL, [arguments.vararg] if arguments.vararg else []),
        (Parameter.KEYWORD_ONLY, arguments.kwonlyargs),
        (Parameter.VAR_KEYWORD, [arguments.kwarg] if arguments.kwarg else []),
    )
    kinds = {each.arg: kind for kind, group in groups for each in group}
    return Signature([Parameter(name, kind, default=values.get(name, Parameter.empty)) for name, kind in kinds.items()])


def _extreme(builtin: Callable[..., Any], elementwise: Callable[[Any, Any], Tile]) -> Callable[..., Any]:
    def function(*args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and isinstance(args[0], Tile):
            raise error(f"to reduce a tile, use pt.{builtin.__name__}")
        items = list(args[0]) if len(args) == 1 else args
        if kwargs or not any(isinstance(item, Tile) for item in items):
            return builtin(items, **kwargs)
        return functools.reduce(elementwise, items)

    return function


def _conversion(builtin: Callable[..., Any], convert: Callable[[Tile], Tile]) -> Callable[..., Any]:
    def function(*args: Any, **kwargs: Any) -> Any:
        return convert(args[0]) if len(args) == 1 and isinstance(args[0], Tile) else builtin(*args, **kwargs)

    return function


def _range(*bounds: Any) -> Any:
    return grid.counted(*bounds) if any(isinstance(bound, Tile) for bound in bounds) else range(*bounds)


def _reversed(items: Any) -> Any:
    return items[::-1] if isinstance(items, range) else reversed(items)


def _next(*args: Any) -> Any:
    if current().depth:
        raise error("next() cannot be used inside a run-time loop or branch")
    return next(*args)


def _consumer(function: Callable[..., Any]) -> Callable[..., Any]:
    """A builtin that goes through a whole range, which no loop of the tracer counts and Ctrl-C cannot stop."""

    def guarded(*args: Any, **kwargs: Any) -> Any:
        if args and isinstance(args[0], range) and args[0][limits.ITEMS :]:
            raise error(
                f"a builtin takes a range of at most {limits.ITEMS} items: `for i in range(n)` runs at run time"
            )
        return function(*args, **kwargs)

    return guarded


def _print(*args: Any, **kwargs: Any) -> None:
    if current().splits is None:  # other tiles are tried in silence
        print(*args, **kwargs)  # noqa: T201


BUILTINS: dict[int, Callable[..., Any]] = {
    id(range): _range,
    id(reversed): _reversed,
    id(next): _next,
    id(print): _print,
    id(min): _consumer(_extreme(min, maths.minimum)),
    id(max): _consumer(_extreme(max, maths.maximum)),
    **{id(builtin): _consumer(builtin) for builtin in (sum, list, tuple, set, sorted)},
    id(float): _conversion(float, lambda x: x.astype(float32)),
    id(int): _conversion(int, lambda x: x if x.dtype.is_integer else x.astype(int32)),
    id(bool): _conversion(bool, tiles.truth),
}
