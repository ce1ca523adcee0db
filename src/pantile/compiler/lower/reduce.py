"""Reductions and scans: within a thread, then between lanes, then between warps."""

from __future__ import annotations

import numpy as np

from pantile.compiler.layout.blocked import scan_exchanges
from pantile.compiler.lower import shared
from pantile.compiler.lower.scope import Scope, rule
from pantile.compiler.lower.threads import Threads
from pantile.ir.core import Op, Value
from pantile.ir.layout import Layout, threads
from pantile.ir.ops.tile import identity


def _shuffle(b: Threads, data: Value, distance: int) -> Value:
    return b.value("shuffle", [data, b.constant(distance)], data.type, mode="xor")


def _in_thread(b: Threads, kind: str, data: Value, layout: Layout, axis: int) -> Value:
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


@rule("reduce", "partial_reduce")
def _reduce(s: Scope, op: Op, data: Value) -> Value:
    b, kind, axis, layout = s.b, op.attrs["kind"], op.attrs["axis"], op.operands[0].type.layout
    data = _in_thread(b, kind, data, layout, axis)
    for factor in b.by_warp(layout.axes[axis]):
        if factor.over_threads and factor.stride < b.target.warp_size:
            for bit in range(factor.size.bit_length() - 1):
                data = b.apply(kind, data, _shuffle(b, data, factor.stride << bit))
    return data


@rule("scan")
def _scan(s: Scope, op: Op, data: Value) -> Value:
    """Takes one digit of the axis at a time. `total` is the sum over all values of the digits taken so far."""
    b, kind, axis, reverse, layout = s.b, op.attrs["kind"], op.attrs["axis"], op.attrs["reverse"], op.result.type.layout
    exchanges = scan_exchanges(layout, axis, b.target.warp_size)
    scratch = dict(zip(exchanges, op.attrs["scratch"], strict=True))
    nothing = b.constant(identity(kind, data.dtype), data.dtype)
    before = "lt" if reverse else "gt"
    prefix = total = data

    def absorb(digit: Value, value: int, other: Value) -> Value:
        return b.apply(kind, prefix, b.apply("where", b.apply(before, digit, value), other, nothing))

    every = np.arange(layout.count)
    for factor in b.by_warp(layout.axes[axis]):
        if not factor.over_threads:
            digits = every // factor.stride % factor.size
            heads = every[digits == 0]
            parts = [b.take([total], (heads + j * factor.stride).tolist()) for j in range(factor.size)]
            sums = [b.splat(nothing, len(heads))]
            for part in parts[:: -1 if reverse else 1]:
                sums.append(b.apply(kind, sums[-1], part))
            head = np.searchsorted(heads, every - digits * factor.stride)
            rank = factor.size - 1 - digits if reverse else digits
            prefix = b.apply(kind, prefix, b.take(sums, (rank * len(heads) + head).tolist()))
            total = b.take([sums[-1]], head.tolist())
        elif factor.stride < b.target.warp_size:
            for bit in range(factor.size.bit_length() - 1):
                other = _shuffle(b, total, factor.stride << bit)
                prefix = absorb(b.digit(threads(2, factor.stride << bit)), int(reverse), other)
                total = b.apply(kind, total, other)
        else:
            totals = shared.exchange(b, scratch[factor], total, *exchanges[factor])
            total = b.splat(nothing, layout.count)
            for j in range(factor.size):
                other = b.take([totals], (every + j * layout.count).tolist())
                prefix, total = absorb(b.digit(factor), j, other), b.apply(kind, total, other)
    return prefix
