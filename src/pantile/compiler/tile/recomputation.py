"""Keeps a sharded row in the bytes that it was loaded as while a reduction is waited for, and computes from them again.

A multiprocessor has only as many loads in flight as its registers hold rows, and a widened row takes twice as many.
"""

from __future__ import annotations

import math
from itertools import accumulate

from pantile.compiler.analysis.sharding import is_sharded
from pantile.compiler.options import Options
from pantile.ir.core import Block, Op, Value
from pantile.ir.dead_code import remove_dead
from pantile.ir.dtypes import bfloat16, float16, float32
from pantile.ir.flow import closure
from pantile.ir.program import Program
from pantile.ir.rewrite import Rewriter, blocks, clone_ops, users

_LONG = 8  # elements in a thread
_CHEAP = ("add", "sub", "mul", "neg", "abs", "maximum", "minimum", "where", "exp", "exp2", "cast", "mask", "reshape")
_MOST_SOURCES = 2  # of 16 bits, that are kept for one tile of 32


def recompute_tiles(program: Program, options: Options) -> bool:
    if not is_sharded(program, options.schedule):
        return False
    for block in list(blocks(program.body)):
        if any(op.name == "cluster_reduce" for op in block.ops):
            _Recomputer(Rewriter(program), block, _LONG * options.threads).run()
    remove_dead(program.body)
    return True


class _Recomputer:
    """The phase of an op, and of its results, is the number of the block's reductions that come before it."""

    def __init__(self, b: Rewriter, block: Block, least: int) -> None:
        self.b, self.block, self.least = b, block, least
        with b.rewriting(block) as ops:
            for op in ops:
                b.location = op.location
                self.narrow(op) if op.name == "mask" and self.is_long(op.result) else b.keep(op)
        waits = accumulate((op.name == "cluster_reduce" for op in block.ops), initial=0)
        self.order = list(zip(block.ops, waits))
        self.phases = {x: phase for op, phase in self.order for x in op.results}
        self.last = {x: phase for op, phase in self.order for x in op.operands}  # the latest phase that uses it
        self.used = users(block)
        self.gaining: dict[tuple[Value, int], bool] = {}
        self.made: dict[tuple[Value, int], Value] = {}

    def narrow(self, mask: Op) -> None:
        """A mask goes before the cast that widens its tile. It takes no branch, which would hold all of both."""
        b, (x, other, *extents) = self.b, mask.operands
        x, mask.attrs["branches"] = x.op.operands[0] if x.op and x.op.name == "cast" else x, False
        if x.dtype in (bfloat16, float16) and x.shape == mask.result.shape and _is_exact(other.constant):
            masked = b.value("mask", [x, b.constant(other.constant, x.dtype), *extents], x.type, **mask.attrs)
            b.define("cast", [masked], mask.result)
        else:
            b.keep(mask)

    def run(self) -> None:
        operands: dict[Op, list[Value]] = {}
        with self.b.rewriting(self.block) as ops:
            for op, phase in self.order:
                self.b.location = op.location
                operands[op] = [self.again(x, phase) if self.gains(x, phase) else x for x in op.operands]
                self.b.keep(op)
        for op in ops:  # only now, since each is made again from the operands that it had
            op.operands = operands[op]

    def is_long(self, x: Value) -> bool:
        return x.type.count >= self.least

    def inputs(self, x: Value) -> list[Value]:
        """The long tiles that a wide one is cheaply made from here."""
        if x.op is None or x not in self.phases or x.dtype.is_narrow or x.op.name not in _CHEAP:
            return []
        return [each for each in x.op.operands if self.is_long(each)]

    def gains(self, x: Value, phase: int) -> bool:
        """Whether it would wait in registers, and what it is made from takes fewer or waits there anyway."""
        if not self.is_long(x) or self.phases.get(x, phase) >= phase:
            return False
        if (x, phase) not in self.gaining:
            found = closure([x], lambda each: () if each is not x and self.stays(each, phase) else self.inputs(each))
            extra = [each for each in found - {x} if not self.inputs(each) and not self.stays(each, phase)]
            is_less = len(extra) <= _MOST_SOURCES and all(each.dtype.is_narrow for each in extra)
            self.gaining[x, phase] = is_less if self.inputs(x) else x.dtype.is_narrow
        return self.gaining[x, phase]

    def stays(self, x: Value, phase: int) -> bool:
        """Whether it is in registers in that phase in any case."""
        return x not in self.phases or (self.last[x] >= phase and not (self.inputs(x) and self.gains(x, phase)))

    def again(self, x: Value, phase: int) -> Value:
        if not self.is_long(x) or self.phases.get(x, phase) >= phase:
            return x
        if (x, phase) not in self.made:
            if x.op is not None and self.inputs(x) and not self.stays(x, phase):
                is_added = all(isinstance(user, Op) and user.name in ("add", "sub") for user in self.used[x])
                if x.op.name == "mul" and x.dtype is float32 and not is_added:
                    x.op.attrs["rounded"] = True  # as it would have been, so that `x - max(x)` reaches 0
                (op,) = clone_ops([x.op], {each: self.again(each, phase) for each in x.op.operands})
                self.b.keep(op)
                made = op.result
            else:
                earlier = [self.made[x, each] for each in range(phase) if (x, each) in self.made]
                made = self.b.op("hold", earlier[-1:] or [x], [x.type]).result
            self.made[x, phase] = made
        return self.made[x, phase]


def _is_exact(number: float | None) -> bool:
    return number is not None and (number == 0 or math.isinf(number))
