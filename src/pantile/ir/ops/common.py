"""Constants, parameters, printing, checks and control flow, at every level.

At the thread level conditions and loop bounds may differ between threads, which then diverge.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from pantile.ir.core import Op, Value
from pantile.ir.dtypes import BY_NAME, bool_, int32, int64
from pantile.ir.errors import CheckError
from pantile.ir.messages import Message
from pantile.ir.ops.registry import Effect, declare, declare_scalar, require

_scalar, _INDEX = partial(declare_scalar, "both"), (int32, int64)
_scalar("argument", "The run-time scalar `name`.", BY_NAME.values(), name=str)
_scalar("size", "The size of dimension `dim`, in the program's index dtype.", _INDEX, dim=str)
_POSITION = "This program's position on grid axis `axis`, in the index dtype. Lowering removes it."
_scalar("program_index", _POSITION, _INDEX, axis=int)


def _same_types(*lists: Sequence[Value]) -> bool:
    return len({tuple(value.type for value in values) for values in lists}) == 1


def _is_condition(value: Value) -> bool:
    return value.dtype is bool_ and not value.shape


@declare("both", Effect.NONE, value=int | float | tuple)
def constant(op: Op) -> None:
    """`value`: a Python number that the dtype holds exactly, or at the thread level a tuple of them."""
    value = op.attrs["value"]
    require(op, op.result.shape == ((len(value),) if isinstance(value, tuple) else ()), "a value for each element")


@declare("both", Effect.ORDERED, message=Message)
def print_(op: Op) -> None:
    """Prints `message`, whose fields are the operands. A tile is followed by its extents."""
    fields = op.attrs["message"].operands
    require(op, [x.dtype.name for x in op.operands] == [field.dtype for field in fields], "an operand for each field")


@declare("both", Effect.ORDERED, message=str, interpreter_only=bool)
def check(op: Op) -> None:
    """`check(condition[, got])`: fails with `message` unless every element is true. It may be `interpreter_only`."""
    require(op, op.operands[0].dtype is bool_ and len({x.shape for x in op.operands}) == 1, "a bool condition")


@check.meaning
def _check(op: Op, shape: tuple[int, ...], condition: Any, *got: Any) -> None:
    if not np.all(condition):
        shown = "".join(f", got {np.ravel(x)[np.argmin(condition)]}" for x in got)
        raise CheckError(op.attrs["message"] + shown, op.location)


@declare("both", Effect.NESTED, dim=str | None, pipelined=bool | None, programs=bool | None)
def for_(op: Op) -> None:
    """`for(count, *initial)`: runs its block with parameters `(i, *carried)` for i from 0 to count - 1.

    The block yields the next carried values, and the last are the results. A count below 1 runs nothing.
    `pipelined` marks a loop whose loads may be made early. `programs` marks one over the grid's programs.
    """
    count, *initial = op.operands
    (body,) = op.blocks
    require(op, count.dtype.is_integer and not count.shape and body.params[0].type == count.type, "an integer count")
    require(op, _same_types(initial, body.params[1:], body.yields, op.results), "carried values that keep their types")


@declare("both", Effect.NESTED)
def while_(op: Op) -> None:
    """`while(condition, *initial)`: while the condition holds, runs its block on the carried values.

    The block yields `(next condition, *next carried)`.
    """
    condition, *initial = op.operands
    (body,) = op.blocks
    require(op, _is_condition(condition) and _is_condition(body.yields[0]), "a scalar bool condition")
    require(op, _same_types(initial, body.params, body.yields[1:], op.results), "carried values that keep their types")


@declare("both", Effect.NESTED, pipelined=bool | None)
def if_(op: Op) -> None:
    """`if(condition)`: runs the first of its two blocks or the second, and gives what that block yields."""
    require(op, _is_condition(op.operands[0]), "a scalar bool condition")
    require(op, _same_types(*(block.yields for block in op.blocks), op.results), "branches that yield the same types")
