"""Decides which float32 multiplications become FMAs, so that the simulator rounds as the chips do.

The vendors' compilers are told to fuse nothing. A product is fused only if additions in its own block are all that
use it. So a value that is also compared, stored or reduced is the same everywhere, and `x - max(x)` reaches 0.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

from pantile.ir.builder import Builder
from pantile.ir.core import Block, Op, Value
from pantile.ir.dead_code import remove_dead
from pantile.ir.dtypes import float32
from pantile.ir.program import Program
from pantile.ir.rewrite import blocks, users


def apply(program: Program) -> None:
    """The program is lowered."""
    used, b = users(program.body), Builder(program)
    for block in blocks(program.body):
        own = set(block.ops)
        products = {
            op
            for op in block.ops
            if op.name == "mul" and op.result.dtype is float32 and _is_only_added(op.result, used, own)
        }
        ops: list[Op] = []
        for op in block.ops:
            if op.name in ("add", "sub"):
                with b.inside(Block()) as before:
                    b.location = op.location
                    _fuse(b, op, products)
                ops += before.ops
            ops.append(op)
        block.ops = ops
    remove_dead(program.body)


def _is_only_added(x: Value, used: Mapping[Value, list[Op | Block]], own: Collection[Op]) -> bool:
    """A product that is broadcast does not count: fusing it would save nothing, and hold more registers."""

    def adds(user: Op | Block) -> bool:
        if not isinstance(user, Op) or user not in own or user.name not in ("add", "sub", "take"):
            return False
        if user.result.type.count > x.type.count:
            return False
        return user.name != "take" or (len(user.operands) == 1 and _is_only_added(user.result, used, own))

    return all(map(adds, used[x]))


def _factors(b: Builder, x: Value, products: Collection[Op]) -> list[Value] | None:
    if x.op is None:
        return None
    if x.op.name != "take":
        return x.op.operands if x.op in products else None
    factors = _factors(b, x.op.operands[0], products)
    return factors and [b.take([each], x.op.attrs["indices"]) if each.shape else each for each in factors]


def _fuse(b: Builder, op: Op, products: Collection[Op]) -> None:
    """Of two products, the first is fused."""
    for side in (0, 1):
        if factors := _factors(b, op.operands[side], products):
            operands = [*factors, op.operands[1 - side]]
            if op.name == "sub":
                negated = 0 if side else 2
                operands[negated] = b.apply("neg", operands[negated])
            op.name, op.operands = "fma", operands
            return
