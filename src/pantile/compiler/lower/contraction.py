"""Decides which float32 multiplications become FMAs, so that the simulator rounds as the chips do.

The vendors' compilers are told to fuse nothing. A product is fused only if additions in its own block are all that
use it. So a value that is also compared, stored or reduced is the same everywhere, and `x - max(x)` reaches 0.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

from pantile.compiler.analysis.views import Users
from pantile.ir.core import Block, Op, Value
from pantile.ir.dead_code import remove_dead
from pantile.ir.dtypes import float32
from pantile.ir.program import Program
from pantile.ir.rewrite import Rewriter, users


def apply(program: Program) -> None:
    """The program is lowered."""
    used, around, b = users(program.body), dict(program.body.nested()), Rewriter(program)
    multiplications = (op for op in around if op.name == "mul" and op.result.dtype is float32 and not op.attrs)
    products = {op for op in multiplications if _is_only_added(op, used, around)}
    for op in b.before_each(program.body, ["add", "sub"]):
        _fuse(b, op, products)
    remove_dead(program.body)


def _is_only_added(op: Op, used: Users, around: Mapping[Op, tuple[Op, ...]]) -> bool:
    """A product that is broadcast does not count: fusing it would save nothing, and hold more registers."""

    def adds(user: Op | Block) -> bool:
        if not isinstance(user, Op) or around[user] != around[op] or user.name not in ("add", "sub", "take"):
            return False
        if user.result.type.count > op.result.type.count:
            return False
        return user.name != "take" or (len(user.operands) == 1 and _is_only_added(user, used, around))

    return all(map(adds, used[op.result]))


def _factors(b: Rewriter, x: Value, products: Collection[Op]) -> list[Value] | None:
    if x.op is None:
        return None
    if x.op.name != "take":
        return x.op.operands if x.op in products else None
    factors = _factors(b, x.op.operands[0], products)
    return factors and [b.take([each], x.op.attrs["indices"]) if each.shape else each for each in factors]


def _fuse(b: Rewriter, op: Op, products: Collection[Op]) -> None:
    """Of two products, the first is fused."""
    for side in (0, 1):
        if factors := _factors(b, op.operands[side], products):
            operands = [*factors, op.operands[1 - side]]
            if op.name == "sub":
                negated = 0 if side else 2
                operands[negated] = b.apply("neg", operands[negated])
            op.name, op.operands = "fma", operands
            return
