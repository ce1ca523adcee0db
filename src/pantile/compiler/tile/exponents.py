"""Makes `exp(s * scale - row)` one FMA and one `exp2` for each element, where s comes from a tensor-core dot.

Such an s is already rounded as much as the FMA's operands are. The scale is folded through a max and through masks:
a step whose scale is positive and ordinary, and whose masks are all true or give -inf, goes on with s unscaled and
with `unit = scale`. Any other step runs the kernel's own lines in a branch, and has `unit = 1`. Either way the max of
the scaled scores is exactly `max(s) * unit`, so what the loop carries does not change.
"""

from __future__ import annotations

import math

from pantile.compiler.analysis.precision import Precision
from pantile.compiler.analysis.softmax import Exponential, exponential, made_by, number
from pantile.compiler.analysis.views import Users
from pantile.compiler.options import Options
from pantile.compiler.tile import skipping
from pantile.compiler.tile.skipping import Link
from pantile.ir.core import Block, Op, Value
from pantile.ir.dead_code import remove_dead
from pantile.ir.ops.tile import is_exact
from pantile.ir.program import Program
from pantile.ir.rewrite import Rewriter, blocks, users

_ORDINARY = 2.0**60  # a scale within this factor of 1 stays a normal number when it is multiplied by log2(e)


def fold_exponents(program: Program, options: Options) -> bool:
    ops = list(program.body.walk())
    if not any(op.name == "dot" and not is_exact(op) for op in ops):
        return False
    least = skipping.LEAST * options.threads
    powers = [op for op in ops if op.name in ("exp", "exp2") and op.result.type.count >= least]
    used, precision, changed = users(program.body), None, False
    for block in list(blocks(program.body)) if powers else ():
        for found in [each for op in block.ops if op in powers and (each := exponential(op.result))]:
            precision = precision or Precision(program)
            if _suits(found, block, used, precision):
                changed |= _fold(program, block, found, found.row in precision.from_reductions, options)
                used = users(program.body)
    remove_dead(program.body)
    return changed


def _suits(found: Exponential, block: Block, used: Users, precision: Precision) -> bool:
    result = found.ops[-1].result
    alone = all(op in block.ops for op in found.ops) and all(len(used[op.result]) == 1 for op in found.ops[:-1])
    broadcasts = found.x.shape == result.shape and found.row.type.count < result.type.count
    return alone and broadcasts and found.x in precision.from_dots and result not in precision.near_poles


def _fold(program: Program, block: Block, found: Exponential, is_max: bool, options: Options) -> bool:
    used, (difference, *_), power = users(program.body), found.ops, found.ops[-1]
    maxes = [op for op in used[found.x] if isinstance(op, Op) and op.name == "reduce" and op.attrs["kind"] == "maximum"]
    is_private = len(used[found.x]) == 1 + len(maxes) and all(op in block.ops for op in maxes)
    is_fused = not maxes and found.factor == 1 and made_by(found.x, "mul")  # the contraction makes one FMA of it
    unit = _postpone_scale(program, block, found.x, options) if is_private and not is_fused else None
    if unit is None and power.name == "exp2":
        return False
    b = Rewriter(program)
    with b.rewriting(block) as ops:
        for op in ops:
            b.location = op.location
            if op in maxes and unit is not None:
                raw = b.define("reduce", op.operands, Value(op.result.type), **op.attrs).result
                b.define("mul", [raw, unit], op.result, rounded=True)
            elif op is power:
                operands = [found.x, unit or b.constant(1.0), difference.operands[1]]
                exponent = b.define("exponent", operands, Value(op.result.type), factor=found.factor, rounded=is_max)
                b.define("exp2", exponent.results, op.result)
            else:
                b.keep(op)
    return True


def _postpone_scale(program: Program, block: Block, scores: Value, options: Options) -> Value | None:
    """Takes the scale out of the scores, and gives what they must then be multiplied by."""
    links, used = skipping.find_links(program, block, options), users(program.body)
    for op in block.ops:
        if not (scaled := _scaled(op, scores)):
            continue
        chain = skipping.following(op.result, links, used)
        if not _only_hidden(chain[-1].op.result if chain else op.result, scores, used):
            continue
        b, (x, scale) = Rewriter(program), scaled
        with b.rewriting(block) as ops:
            b.keep(*ops[: ops.index(op)])
            b.location = op.location
            unit = scale if op.name == "mul" else b.apply("div", 1.0, scale)
            is_ordinary = b.apply("and", b.apply("gt", unit, 1 / _ORDINARY), b.apply("lt", unit, _ORDINARY))
            b.keep(*ops[ops.index(op) :])
        if is_ordinary.constant is False:
            return None
        scaling, branch = Link(op, x, is_ordinary), (chain[-1].op if chain else op).result
        if chain and _only_hidden(product := op.result, scores, used):  # then a step with a mask need not scale either
            test = skipping.skip(program, block, [scaling])
            assert product.op is not None
            skipping.skip(program, block, [Link(product.op, x, test), *chain])
        else:
            test = skipping.skip(program, block, [scaling, *chain])
        with b.rewriting(block) as ops:
            assert branch.op is not None
            after = ops.index(branch.op) + 1
            b.keep(*ops[:after])
            unit = b.apply("where", test, unit, 1.0)
            b.keep(*ops[after:])
        return unit
    return None


def _scaled(op: Op, scores: Value) -> tuple[Value, Value] | None:
    """The tile and the scalar, if an op multiplies or divides one like the scores by one."""
    if op.name not in ("mul", "div") or op.result.type != scores.type:
        return None
    x, scale = op.operands if op.name == "div" or op.operands[0].shape else op.operands[::-1]
    return (x, scale) if x.shape == scores.shape and not scale.shape else None


def _only_hidden(value: Value, scores: Value, used: Users) -> bool:
    """Whether the scores are that value, with some elements set to -inf, and nothing else reads it on the way."""
    while scores is not value:
        if not (op := made_by(scores, "where", "mask")):
            return False
        choices = op.operands[1:] if op.name == "where" else op.operands[:2]
        shown = [x for x in choices if number(x) != -math.inf]
        if len(shown) != 1 or shown[0].shape != scores.shape or used[shown[0]] != [op]:
            return False
        (scores,) = shown
    return True
