"""The table of lowering rules, and the walk that applies them.

A scheduled value becomes one thread-level value: a scalar, the registers of a tile, or its address in shared memory.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from pantile.compiler.lower.grid import Position
from pantile.compiler.lower.shared import Home
from pantile.compiler.lower.threads import Threads
from pantile.ir import integers
from pantile.ir.core import Block, Op, Value
from pantile.ir.layout import Layout
from pantile.ir.program import Buffer
from pantile.ir.scheduled import Ring

Rule = Callable[..., Value | Sequence[Value] | None]
"""Takes the scope, the op and its lowered operands, and gives its lowered results."""

RULES: dict[str, Rule] = {}
_Rule = TypeVar("_Rule", bound=Rule)


def rule(*names: str) -> Callable[[_Rule], _Rule]:
    def register(function: _Rule) -> _Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


@dataclass(frozen=True)
class Scope:
    """`cursors` are the present role's variables for each producer's ring, and `position` is the present program's.

    `turns` count each `cluster_reduce` that runs more than once. In a producer role, `leader` holds for the one
    thread that issues TMA copies. `toggles` have the half of each doubled buffer that is written next, and for a
    writer's mbarriers a bit with each slot's phase.
    """

    b: Threads
    values: dict[Value, Value] = field(default_factory=dict)
    cursors: Mapping[Ring, tuple[Value, Value]] = field(default_factory=dict)
    turns: Mapping[Op, Value] = field(default_factory=dict)
    toggles: Mapping[Buffer, Value] = field(default_factory=dict)
    position: Position = field(default_factory=Position)
    leader: Value | None = None

    @property
    def live(self) -> Value:
        return self.position.live or self.b.constant(True)

    def block(self, block: Block, *params: Value) -> list[Value]:
        """Lowers a block, and gives what it yields."""
        self._bind(block.params, params)
        for op in block.ops:
            self.b.location = op.location
            results = RULES[op.name](self, op, *(self.values[value] for value in op.operands))
            self._bind(op.results, [results] if isinstance(results, Value) else results or ())
        return [self.values[value] for value in block.yields]

    def _bind(self, values: Sequence[Value], lowered: Sequence[Value]) -> None:
        for value, made in zip(values, lowered, strict=True):
            if value.facts is not None and not value.shape and made.constant is None:
                integers.assume(made, value.facts.low, value.facts.high, value.facts.divisor)
            made.name = made.name or (None if value.type.storage else value.name)
            self.values[value] = made

    def home(self, value: Value) -> Home:
        """Of a tile in shared memory."""
        assert value.type.storage is not None
        return Home(value.type.storage.tile, value.type.storage.buffer, self.values[value])

    def onto(self, values: Sequence[Value], layout: Layout) -> list[Value]:
        """Operands that broadcast: each a scalar, or a register for each of the layout's."""
        return [self.spread(self.values[value], value, layout) for value in values]

    def spread(self, data: Value, value: Value, layout: Layout) -> Value:
        """The same, for registers that lie as those of a value do."""
        own = value.type.layout
        if not data.shape or own == layout:
            return data
        return self.b.take([data], own.registers_at(layout.offsets * (np.array(value.shape) > 1)) or ())
