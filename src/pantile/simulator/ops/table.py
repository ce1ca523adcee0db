"""The table of meanings.

A meaning prepares one op of one launch. It gives an action, `action(strand, *operands) -> results`; or, if the op
can wait, a list of gates and actions to pass through in order. The action of a pure op ignores its strand.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from pantile.ir.core import Op
from pantile.simulator.arrays import Array, is_uniform
from pantile.simulator.errors import SimulationError
from pantile.simulator.state import Run, Strand


@dataclass(frozen=True)
class Gate:
    """Both take a strand and the op's operands. `ready` says which threads may pass: all, none, or a mask."""

    ready: Callable[..., bool | Array]
    awaited: Callable[..., str]


Action = Callable[..., Any]
Stages = list[Gate | Action]
Meaning = Callable[[Run, Op], Action | Stages]
_Meaning = TypeVar("_Meaning", bound=Meaning)

MEANINGS: dict[str, Meaning] = {}
WAITING: set[str] = set()


def means(*names: str, waits: bool = False) -> Callable[[_Meaning], _Meaning]:
    def register(meaning: _Meaning) -> _Meaning:
        MEANINGS.update(dict.fromkeys(names, meaning))
        WAITING.update(names if waits else ())
        return meaning

    return register


def _whole_warps(strand: Strand, *_: Array) -> bool | Array:
    if strand.whole is None:
        run = strand.block.run
        warps = strand.threads // run.warp
        whole = np.bincount(warps)[warps] == np.minimum(run.launch.threads - warps * run.warp, run.warp)
        strand.whole = True if whole.all() else whole
    return strand.whole


WHOLE_WARPS = Gate(_whole_warps, lambda *_: "the rest of the warp")
WHOLE_WARPGROUP = Gate(
    lambda strand, *_: bool(strand.count == strand.block.run.warpgroup), lambda *_: "the rest of the warpgroup"
)


def full_warps(op: Op, strand: Strand) -> int:
    """How many warps the strand has, for an op that needs every lane."""
    warps, rest = divmod(strand.count, strand.block.run.warp)
    if rest:
        raise SimulationError("illegal", f"{op.name} needs full warps, but the last has {rest} threads", op.location)
    return warps


def agreed(op: Op, value: Array, what: str) -> int:
    """An operand that every thread must hold alike."""
    if not is_uniform(value):
        raise SimulationError("illegal", f"the threads of {op.name} disagree on {what}", op.location)
    return int(value.item(0))
