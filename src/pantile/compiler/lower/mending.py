"""Adds an emulated float32 dot's estimate to its accumulator, or sums it again by FMAs where it is not finite."""

from __future__ import annotations

import numpy as np

from pantile.compiler.lower import shared
from pantile.compiler.lower.reduce import in_thread
from pantile.compiler.lower.scope import Scope, rule
from pantile.compiler.lower.threads import Threads, vector
from pantile.ir.core import Op, Value
from pantile.ir.dtypes import float32

_TRUSTED = 2.0**127  # a truncating adder may stop at the largest float32, and never reach infinity
_AT_ONCE = 16  # sums in one loop of FMAs, which has only the registers that the fast path leaves


@rule("mend_dot")
def _mend_dot(s: Scope, op: Op, _: Value, __: Value, estimate: Value, *acc: Value) -> list[Value]:
    """Each thread decides alone, and for each sum alone, so no sum depends on another row or column."""
    b, layout, scale = s.b, op.results[0].type.layout, op.attrs["scale"]
    by_row = in_thread(b, "add", b.apply("abs", estimate), layout, 1)
    magnitude = in_thread(b, "add", by_row, layout.with_axis(1, []), 0)

    def added(term: Value, *before: Value) -> list[Value]:
        if not before:
            return [b.mul(term, scale)]
        total = b.value("fma", [term, b.constant(scale), *before], term.type)
        residue = b.value("fma", [b.sub(before[0], total), b.constant(1 / scale), term], term.type)
        return [total, residue][: len(op.results)]

    def mended(registers: list[int]) -> list[Value]:
        term, *before = (b.take([x], registers) for x in (estimate, *acc))
        trusted, again = b.apply("lt", b.apply("abs", term), _TRUSTED), b.add(*before, _by_fmas(s, op, registers))
        return [b.apply("where", trusted, x, other) for x, other in zip(added(term, *before), (again, b.constant(0.0)))]

    def all_mended() -> list[Value]:
        order = np.lexsort(layout.offsets.T)
        parts = [mended(order[start : start + _AT_ONCE].tolist()) for start in range(0, layout.count, _AT_ONCE)]
        return [b.take(each, np.argsort(order).tolist()) for each in zip(*parts, strict=True)]

    return b.branch(b.apply("lt", magnitude, _TRUSTED), lambda: added(estimate, *acc), all_mended)


def _by_fmas(s: Scope, op: Op, registers: list[int]) -> Value:
    """The sums in these registers, by a loop that is not unrolled."""
    b, layout, inner = s.b, op.results[0].type.layout, op.attrs["inner"]
    homes = [s.home(x) for x in op.operands[:2]]

    def step(index: Value, total: Value) -> list[Value]:
        factors = []
        for side, home in enumerate(homes):
            lines, picks = np.unique(layout.offsets[registers, side], return_inverse=True)
            origins = np.unique(layout.origins(b.count)[:, side])
            position = b.origin(layout)[side], b.add(index, inner.start)
            addresses = shared.addresses_at(
                b, home, _oriented(position, side), _pairs(origins, inner, side), _pairs(lines, range(1), side)
            )
            factors.append(b.take([_load(b, home, addresses)], picks.tolist()))
        return [b.value("fma", [*factors, total], total.type)]

    return b.loop(b.constant(len(inner)), [b.splat(b.constant(0.0), len(registers))], step)[0]


def _oriented(position: tuple[Value, Value], side: int) -> list[Value]:
    """A line and a place along k, as a position in the left or the right operand."""
    return list(position[::-1] if side else position)


def _pairs(lines: shared.Positions, inner: range, side: int) -> shared.Positions:
    """The same of each line with each place."""
    pairs = np.stack(np.meshgrid(lines, inner, indexing="ij"), -1).reshape(-1, 2)
    return pairs[:, ::-1] if side else pairs


def _load(b: Threads, home: shared.Home, addresses: Value) -> Value:
    type_ = vector(float32, addresses.type.count)
    return b.value("load_shared", [addresses, b.constant(True)], type_, buffer=home.buffer, width=1)
