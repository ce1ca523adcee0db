"""Adds an emulated float32 dot's estimate to its accumulator, or sums it again by FMAs where it is not finite."""

from __future__ import annotations

import numpy as np

from pantile.compiler.lower import shared
from pantile.compiler.lower.reduce import in_thread
from pantile.compiler.lower.scope import Scope, rule
from pantile.compiler.lower.threads import Threads, vector
from pantile.compiler.mma.emulation import MENDED_AT_ONCE
from pantile.ir.core import Op, Value
from pantile.ir.dtypes import float32

_TRUSTED = 2.0**127  # a truncating adder may stop at the largest float32, and never reach infinity


@rule("open_stash")
def _open_stash(s: Scope, op: Op) -> list[Value]:
    b, bit = s.b, s.b.mod(s.b.special("block_id"), 2)
    return [b.variable(0, 1), *(b.value("local_array", [bit], vector(float32, count)) for count in op.attrs["counts"])]


@rule("mend_dot")
def _mend_dot(s: Scope, op: Op, _: Value, __: Value, estimate: Value, *others: Value) -> list[Value]:
    """Each thread decides alone, and for each sum alone, so no sum depends on another row or column.

    A sum whose residue is in the stash gets NaN in its place, which keeps it on FMAs.
    """
    b, layout, scale, acc, stash = s.b, op.results[0].type.layout, op.attrs["scale"], others[:1], others[1:]
    by_row = in_thread(b, "add", b.apply("abs", estimate), layout, 1)
    magnitude = in_thread(b, "add", by_row, layout.with_axis(1, []), 0)

    def added(term: Value, *before: Value) -> list[Value]:
        if not before:
            return [b.mul(term, scale)]
        total = b.value("fma", [term, b.constant(scale), *before], term.type)
        residue = b.value("fma", [b.sub(before[0], total), b.constant(1 / scale), term], term.type)
        return [total, residue][: len(op.results)]

    def mended(part: int, registers: list[int]) -> list[Value]:
        term, *before = (b.take([x], registers) for x in (estimate, *acc))
        trusted, again = b.apply("lt", b.apply("abs", term), _TRUSTED), _by_fmas(s, op, registers)
        total = (
            _add_stashed(b, before[0], again, trusted, stash[0], stash[1 + part]) if stash else b.add(*before, again)
        )
        instead = total, b.constant(np.nan if stash else 0.0)
        return [b.apply("where", trusted, x, other) for x, other in zip(added(term, *before), instead)]

    def all_mended() -> list[Value]:
        order = np.lexsort(layout.offsets.T)
        groups = np.split(order, range(MENDED_AT_ONCE, layout.count, MENDED_AT_ONCE))
        parts = [mended(part, registers.tolist()) for part, registers in enumerate(groups)]
        if stash:
            b.op("write", [stash[0], b.constant(1)])
        return [b.take(each, np.argsort(order).tolist()) for each in zip(*parts, strict=True)]

    return b.branch(b.apply("lt", magnitude, _TRUSTED), lambda: added(estimate, *acc), all_mended)


def _add_stashed(b: Threads, before: Value, term: Value, trusted: Value, used: Value, array: Value) -> Value:
    """One step of Kahan's summation, with the residues in one array of the stash."""
    zero, held = b.constant(0.0), b.read(array)
    term = b.add(term, b.apply("where", b.apply("gt", b.read(used), 0), held, zero))
    total = b.add(before, term)
    residue = b.apply("where", b.apply("lt", b.apply("abs", total), np.inf), b.add(b.sub(before, total), term), zero)
    b.op("write", [array, b.apply("where", trusted, zero, residue)])
    return total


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
