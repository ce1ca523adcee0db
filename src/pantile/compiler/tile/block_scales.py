"""Applies block scales in registers, for targets with no block-scaled MMA.

An FP4 or FP8 number times its scale has at most eight significant bits, so bfloat16 holds it exactly. The product is
written on 16-bit operands, which chips with paired arithmetic multiply two at a time.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from pantile.ir.core import UNIT, Axis, Op, Type, Value
from pantile.ir.dtypes import bfloat16, float32
from pantile.ir.program import Program
from pantile.ir.rewrite import Rewriter


def apply_block_scales(program: Program, _: object = None) -> bool:
    if not any(op.name == "block_scale" for op in program.body.walk()):
        return False
    b = Rewriter(program)
    for op in b.before_each(program.body, ["block_scale"]):
        op.operands = [_product(b, op)]
        op.name, op.attrs = "cast", {}
    return True


def _product(b: Rewriter, op: Op) -> Value:
    (x, scales), axis, block = op.operands, op.attrs["axis"], op.attrs["block"]
    factors = _repeated(b, b.cast(scales, bfloat16), axis, block, x.type.axes[axis])
    operands = [b.cast(b.cast(x, bfloat16), float32), b.cast(factors, float32)]
    return b.value("mul", operands, Type(float32, op.result.type.axes))


def _repeated(b: Rewriter, scales: Value, axis: int, block: int, like: Axis) -> Value:
    """Each scale `block` times along `axis`, which is then as long as `like`, and all live."""
    axes, count = scales.type.axes, scales.shape[axis]

    def made(name: str, operands: Sequence[Value], *inner: Axis, **attrs: int) -> Value:
        return b.value(name, operands, Type(bfloat16, (*axes[:axis], *inner, *axes[axis + 1 :])), **attrs)

    if axes[axis].extent is not None:
        scales = made("pad", [scales, b.constant(math.nan, bfloat16)], Axis(count))
    scales = made("reshape", [scales], Axis(count), UNIT)
    scales = made("broadcast", [scales], Axis(count), Axis(block))
    if count * block == like.size:
        return made("reshape", [scales], replace(like, extent=None))
    scales = made("reshape", [scales], Axis(count * block))
    return made("slice", [scales], replace(like, extent=None), axis=axis, start=0)
