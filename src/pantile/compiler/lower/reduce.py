"""Reductions: within a thread, then between lanes, then between warps."""

from __future__ import annotations

import numpy as np

from pantile.compiler.lower.scope import Scope, rule
from pantile.compiler.lower.threads import Threads
from pantile.ir.core import Op, Value
from pantile.ir.dtypes import bfloat16, float16
from pantile.ir.layout import Layout
from pantile.targets import Feature


def _shuffle(b: Threads, data: Value, distance: int) -> Value:
    return b.value("shuffle", [data, b.constant(distance)], data.type, mode="xor")


def in_thread(b: Threads, kind: str, data: Value, layout: Layout, axis: int) -> Value:
    """Combines the registers that differ only along `axis`, as a tree."""
    offsets = layout.offsets.copy()
    offsets[:, axis] = 0
    result = layout.with_axis(axis, [])
    owners = np.array(result.registers_at(offsets))
    table = np.argsort(owners, kind="stable").reshape(result.count, -1)
    while (count := table.shape[1]) > 1:
        even, odd = (b.take([data], table[:, i : count - count % 2 : 2].ravel().tolist()) for i in (0, 1))
        pairs = b.apply(kind, even, odd)
        rest = table[:, count - count % 2 :] + pairs.type.count
        table = np.hstack([np.arange(pairs.type.count).reshape(result.count, -1), rest])
        data = b.take([pairs, data], table.ravel().tolist()) if count % 2 else pairs
        table = np.arange(table.size).reshape(table.shape)
    return b.take([data], table.ravel().tolist())


def _before_widening(b: Threads, kind: str, data: Value, layout: Layout, axis: int) -> Value | None:
    """The extreme of a row of 16-bit floats, two at a time. It takes a quarter of the instructions."""
    x = data.op.operands[0] if data.op is not None and data.op.name == "cast" else data
    is_row = layout.with_axis(axis, []).count == 1 and layout.count % 2 == 0
    if not (is_row and x.dtype in (bfloat16, float16) and b.target.has(Feature.PAIRED_ARITHMETIC)):
        return None
    pairs = [b.take([x], [i, i + 1]) for i in range(0, layout.count, 2)]
    while len(pairs) > 1:
        pairs = [*pairs[2:], b.value("paired", pairs[:2], pairs[0].type, kind=kind)]
    wide = b.cast(pairs[0], data.dtype)
    return b.apply(kind, b.take([wide], [0]), b.take([wide], [1]))


@rule("thread_reduce")
def _thread_reduce(s: Scope, op: Op, data: Value) -> Value:
    layout = op.operands[0].type.layout
    for axis in op.attrs["axes"]:
        data, layout = in_thread(s.b, op.attrs["kind"], data, layout, axis), layout.with_axis(axis, [])
    return data


@rule("thread_broadcast")
def _thread_broadcast(s: Scope, op: Op, data: Value) -> Value:
    offsets = np.pad(op.result.type.layout.offsets, ((0, 0), (0, 1)))
    offsets[:, op.attrs["axes"]] = 0
    return s.b.take([data], op.operands[0].type.layout.registers_at(offsets) or ())


@rule("reduce", "partial_reduce")
def _reduce(s: Scope, op: Op, data: Value) -> Value:
    b, kind, axis, layout = s.b, op.attrs["kind"], op.attrs["axis"], op.operands[0].type.layout
    narrow = _before_widening(b, kind, data, layout, axis) if kind != "add" and b.is_sharded else None
    data = in_thread(b, kind, data, layout, axis) if narrow is None else narrow
    for factor in b.by_warp(layout.axes[axis]):
        if factor.over_threads and factor.stride < b.target.warp_size:
            for bit in range(factor.size.bit_length() - 1):
                data = b.apply(kind, data, _shuffle(b, data, factor.stride << bit))
    return data
