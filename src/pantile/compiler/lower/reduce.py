"""Reductions and scans: within a thread, then between lanes, then between warps."""

from __future__ import annotations

import math

import numpy as np

from pantile.compiler.lower import shared
from pantile.compiler.lower.threads import Threads
from pantile.compiler.tile.masks import identity
from pantile.ir.core import Value
from pantile.ir.layout import Factor, Layout, registers, threads


def _with_axis(layout: Layout, axis: int, factors: list[Factor]) -> Layout:
    return Layout.of(*layout.axes[:axis], factors, *layout.axes[axis + 1 :])


def _shuffle(b: Threads, data: Value, distance: int) -> Value:
    return b.value("shuffle", [data, b.constant(distance)], data.type, mode="xor")


def in_thread(b: Threads, kind: str, data: Value, layout: Layout, axis: int) -> Value:
    """Combines the registers that differ only along `axis`, as a tree."""
    offsets = layout.offsets.copy()
    offsets[:, axis] = 0
    result = _with_axis(layout, axis, [])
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


def reduce(b: Threads, kind: str, data: Value, layout: Layout, axis: int) -> tuple[Value, Layout]:
    data = in_thread(b, kind, data, layout, axis)
    across = [factor for factor in b.by_warp(layout.axes[axis]) if factor.over_threads]
    for factor in across:
        for bit in range(factor.size.bit_length() - 1 if factor.stride < b.target.warp_size else 0):
            data = b.apply(kind, data, _shuffle(b, data, factor.stride << bit))
    warps = [factor for factor in across if factor.stride >= b.target.warp_size]
    if warps:
        gathered = _with_axis(layout, axis, [registers(math.prod(factor.size for factor in warps), 0)])
        data = in_thread(b, kind, shared.exchange(b, data, _with_axis(layout, axis, warps), gathered), gathered, axis)
    return data, _with_axis(layout, axis, [])


def scan(b: Threads, kind: str, data: Value, layout: Layout, axis: int, reverse: bool) -> Value:
    """Takes one digit of the axis at a time. `total` is the sum over all values of the digits taken so far."""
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
            # Each thread publishes its totals, and reads those of the threads that differ in this digit.
            rest = [f for _, _, f in layout.digits(over_threads=True)]
            rest = [f for f in b.by_warp(rest) if f != factor]
            mine = Layout.of(rest, [factor], [registers(layout.count, 1)])
            everyone = Layout.of(rest, [registers(factor.size, layout.count)], [registers(layout.count, 1)])
            totals, total = shared.exchange(b, total, mine, everyone), b.splat(nothing, layout.count)
            for j in range(factor.size):
                other = b.take([totals], (every + j * layout.count).tolist())
                prefix, total = absorb(b.digit(factor), j, other), b.apply(kind, total, other)
    return prefix
