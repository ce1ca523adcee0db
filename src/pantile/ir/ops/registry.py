"""The table in which each op is declared once."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from enum import Flag, auto
from functools import partial
from typing import Any, Literal, TypeVar

from pantile.ir.core import Op
from pantile.ir.dtypes import DType, int32
from pantile.ir.errors import CompileError

Level = Literal["tile", "scheduled", "thread", "both"]
"""The scheduled level has the tile ops too, and "both" is every level."""
Rule = Callable[[Op], None]
_Function = TypeVar("_Function", bound=Callable[..., Any])


class Effect(Flag):
    """What an op does besides giving results. A global access names its `tensor`, a shared one its `buffer`."""

    NONE = 0
    READ_GLOBAL = auto()
    WRITE_GLOBAL = auto()
    READ_SHARED = auto()
    WRITE_SHARED = auto()
    ASYNC = auto()  # the access is made later, by TMA, cp.async or the tensor cores
    ORDERED = auto()  # it synchronises or changes state, so it is never moved, merged or removed
    VARYING = auto()  # its result depends on where it stands, so it is never moved or merged
    NESTED = auto()  # it has the effects of its blocks


@dataclass
class Declaration:
    name: str
    level: Level
    effects: Effect
    rule: Rule  # raises CompileError when the op is ill-typed
    doc: str
    numpy: Callable[..., Any] | None = None
    elementwise: bool = False
    attributes: dict[str, Any] = field(default_factory=dict)  # each one's type; if that allows None, it may be absent

    def meaning(self, function: _Function) -> _Function:
        """Decorates the op's meaning in NumPy."""
        self.numpy = function
        return function


OPS: dict[str, Declaration] = {}


def declare(level: Level, effects: Effect, /, **attributes: Any) -> Callable[[Rule], Declaration]:
    """Declares the op that is named after the decorated type rule, and described by its docstring."""

    def register(rule: Rule) -> Declaration:
        name = rule.__name__.rstrip("_")
        OPS[name] = Declaration(name, level, effects, rule, inspect.getdoc(rule) or "", attributes=attributes)
        return OPS[name]

    return register


def declare_statement(level: Level, name: str, doc: str, scalars: Collection[int] = (0,), /, **attributes: Any) -> None:
    """Declares an ordered op with no result, which takes one of these numbers of int32 scalars."""
    rule = partial(require_scalars, counts=scalars)
    OPS[name] = Declaration(name, level, Effect.ORDERED, rule, doc, attributes=attributes)


def declare_scalar(
    level: Level, name: str, doc: str, dtypes: Collection[DType], effects: Effect = Effect.NONE, /, **attributes: Any
) -> None:
    """Declares an op with no operands, which gives a scalar of one of these dtypes."""

    def rule(op: Op) -> None:
        require(op, not op.operands and not op.result.shape and op.result.dtype in dtypes, needs)

    needs = f"no operands, and a scalar result of {' or '.join(map(str, dtypes))}"
    OPS[name] = Declaration(name, level, effects, rule, doc, attributes=attributes)


def require_scalars(op: Op, counts: Collection[int]) -> None:
    fits = len(op.operands) in counts and all(value.dtype is int32 and not value.shape for value in op.operands)
    require(op, fits, f"{min(counts)} to {max(counts)} int32 scalars")


def require(op: Op, condition: object, needs: str) -> None:
    if not condition:
        got = ", ".join(f"{value.dtype}{list(value.shape)}" for value in op.operands)
        raise CompileError(f"{op.name} needs {needs}" + (f", got {got}" if got else ""), op.location)
