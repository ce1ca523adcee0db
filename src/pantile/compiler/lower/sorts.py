"""Sorts, by Batcher's bitonic network: within each thread, then between lanes, and between warps through shared memory.

A key holds its own position, so the network may number the elements as it likes. It makes a thread's registers the
lowest digit, which is compared most often. Half-cleaners need only an even length, so a thread may hold any number.
Threads whose run must fall hold their keys complemented, and so all run the same code. The merges across threads are
run-time loops, which keeps the code as short for thousands of elements as for a hundred.

For top-k, runs stop growing at k: each further merge keeps only the lesser half of two runs. Within a warp the
lanes of both share that half out, so that the work halves each time.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from pantile.compiler.layout.along import Runs
from pantile.compiler.lower.scope import Scope, rule
from pantile.compiler.lower.sort_keys import KeyFormat, Keys
from pantile.compiler.lower.threads import Threads, vector
from pantile.ir.core import Op, Value
from pantile.ir.dtypes import int32, limits
from pantile.ir.program import ALIGNMENT

Layer = list[tuple[int, int]]
"""Comparators that share no element. Each puts the lesser at its first position."""

_MOST_UNROLLED = 8  # 32-bit words of keys in a thread


@rule("sort")
def _sort(s: Scope, op: Op, x: Value, *extent: Value) -> list[Value]:
    b, axis, layout, keyed = s.b, op.attrs["axis"], op.operands[0].type.layout, KeyFormat(s.b, op)
    positions = b.add(b.origin(layout)[axis], b.constant(layout.offsets[:, axis]))
    keys = keyed.encode(x, positions, b.apply("lt", positions, extent[0]) if extent else b.constant(True))
    rows = layout.offsets.copy()
    rows[:, axis] = 0
    by_rows = np.argsort(layout.with_axis(axis, []).registers_at(rows) or [], kind="stable")
    return keyed.decode(_Network(b, op).sort([b.take([word], by_rows.tolist()) for word in keys]))


def _sorting_layers(count: int) -> Iterator[Layer]:
    """Batcher's merge exchange, for any count (Knuth, algorithm 5.2.2M)."""
    top = 1 << (count - 1).bit_length() >> 1
    for bit in reversed(range(top.bit_length())):
        span = 1 << bit
        yield [(i, i + span) for i in range(count - span) if not i & span]
        for distance in ((1 << higher) - span for higher in reversed(range(bit + 1, top.bit_length()))):
            yield [(i, i + distance) for i in range(count - distance) if i & span]


def _merging_layers(count: int) -> Iterator[Layer]:
    """Sorts a bitonic sequence: half-cleaners down to an odd length, and then a full network."""
    length = count
    while length % 2 == 0:
        length //= 2
        yield [(i, i + length) for i in range(count) if i // length % 2 == 0]
    for layer in _sorting_layers(length):
        yield [(start + i, start + j) for start in range(0, count, length) for i, j in layer]


class _Network:
    """A thread's keys lie row by row, where a row is its part of one line along the axis."""

    def __init__(self, b: Threads, op: Op) -> None:
        axis, self.layout = op.attrs["axis"], op.operands[0].type.layout
        runs = Runs.of(self.layout, axis, op.results[0].shape[axis])
        assert runs is not None
        self.b, self.runs, self.digit, self.buffer = b, runs, b.digit(runs.threads), op.attrs.get("buffer")
        self.rows = self.layout.with_axis(axis, []).count
        self.bits = runs.threads.size.bit_length() - 1
        self.lane_bits = min(max(b.target.warp_size // runs.threads.stride, 1).bit_length() - 1, self.bits)
        self.split_bits: list[int] = []  # so far. They count below the run's own bits, the earliest highest

    def sort(self, keys: Keys) -> Keys:
        b, runs = self.b, self.runs
        keys = self._cut(self._in_registers(keys, _sorting_layers))
        if self.bits:
            backwards = self._table(keys)[:, ::-1]
            falls = b.apply("ne", self._bit(0), 0)
            keys = [b.apply("where", falls, b.apply("not", self._pick([x], backwards)), x) for x in keys]
        keys = self._repeat(b.constant(runs.bits), keys, self._double)
        for bit in range(runs.bits, runs.bits + runs.splits):
            keys = self._split(bit, keys)
        for across_warps, end in ((False, self.lane_bits), (True, self.bits)):
            start = max(runs.bits + runs.splits, self.lane_bits * across_warps)
            keys = self._repeat(b.constant(end - start), keys, functools.partial(self._halve, start, across_warps))
        return keys

    def _repeat(self, count: Value, keys: Keys, body: Callable[[Value, Keys], Keys]) -> Keys:
        is_short = sum(x.type.count * x.dtype.bytes for x in keys) <= 4 * _MOST_UNROLLED
        if count.constant is None or (count.constant > 1 and not is_short):
            return self.b.loop(count, keys, lambda step, *carried: body(step, list(carried)))
        for step in range(count.constant):
            keys = body(self.b.constant(step), keys)
        return keys

    def _bit(self, bit: Value | int) -> Value:
        """Of this thread's number along the axis. Runs of `2 ** bit` threads fall where it is set."""
        return self.b.apply("and", self.b.apply("shr", self.digit, bit), 1)

    def _complement(self, keys: Keys, flag: Value) -> Keys:
        return [self.b.apply("xor", x, self.b.cast(self.b.apply("neg", flag), x.dtype)) for x in keys]

    def _double(self, bit: Value, keys: Keys) -> Keys:
        """Merges runs of `2 ** bit` threads in pairs."""
        b, bits = self.b, self.b.add(bit, 1)
        return self._merge(self._complement(keys, b.apply("xor", self._bit(bit), self._bit(bits))), bits)

    def _split(self, bit: int, keys: Keys) -> Keys:
        """Shares out the lesser half of two runs' keys among the lanes of both."""
        b, is_upper = self.b, self.b.apply("ne", self._bit(bit), 0)
        keys = self._complement(keys, self._bit(bit))
        low, high = ([self._pick([x], half) for x in keys] for half in np.hsplit(self._table(keys), 2))
        other = self._shuffled(self._choose(is_upper, low, high), b.constant(1 << bit))
        keys = self._kept(self._choose(is_upper, high, low), other, b.constant(False))
        self.split_bits.append(bit)
        return self._merge(self._complement(keys, self._bit(bit + 1)), b.constant(self.runs.bits))

    def _halve(self, first: int, across_warps: bool, step: Value, keys: Keys) -> Keys:
        """Leaves both of two runs with the lesser half of their keys."""
        b, bit = self.b, self.b.add(step, first)
        keys = self._complement(keys, self._bit(bit))
        keys = self._exchange(keys, bit, across_warps, b.constant(False))
        return self._merge(self._complement(keys, self._bit(b.add(bit, 1))), b.constant(self.runs.bits))

    def _merge(self, keys: Keys, bits: Value) -> Keys:
        """Sorts the bitonic sequence that each `2 ** bits` threads hold."""
        b = self.b

        def clean(top: Value, across_warps: bool, step: Value, keys: Keys) -> Keys:
            bit = b.sub(b.sub(top, 1), step)
            return self._exchange(keys, bit, across_warps, b.apply("ne", self._bit(bit), 0))

        if self.runs.bits > self.lane_bits:
            keys = self._repeat(b.sub(bits, self.lane_bits), keys, functools.partial(clean, bits, True))
        lanes = b.apply("minimum", bits, self.lane_bits)
        keys = self._repeat(lanes, keys, functools.partial(clean, lanes, False))
        for bit in self.split_bits:
            keys = self._exchange(keys, b.constant(bit), False, b.apply("ne", self._bit(bit), 0))
        return self._in_registers(keys, _merging_layers)

    def _table(self, keys: Keys) -> NDArray[np.int64]:
        return np.arange(keys[0].type.count).reshape(self.rows, -1)

    def _pick(self, sources: Sequence[Value], registers: NDArray[np.int64]) -> Value:
        return self.b.take(sources, registers.ravel().tolist())

    def _cut(self, keys: Keys) -> Keys:
        """Shortens sorted rows to what a thread keeps, or fills them up with the greatest key."""
        table = self._table(keys)
        missing = max(self.runs.held - table.shape[1], 0)
        table = np.pad(table, ((0, 0), (0, missing)), constant_values=table.size)[:, : self.runs.held]
        return [self._pick([x, self.b.constant(limits(x.dtype)[1], x.dtype)][: 1 + bool(missing)], table) for x in keys]

    def _precedes(self, first: Keys, second: Keys) -> Value:
        b = self.b
        result = b.apply("lt", first[-1], second[-1])
        for x, y in zip(first[-2::-1], second[-2::-1], strict=True):
            result = b.apply("or", b.apply("lt", x, y), b.apply("and", b.apply("eq", x, y), result))
        return result

    def _choose(self, condition: Value, chosen: Keys, otherwise: Keys) -> Keys:
        return [self.b.apply("where", condition, *pair) for pair in zip(chosen, otherwise, strict=True)]

    def _in_registers(self, keys: Keys, layers: Callable[[int], Iterator[Layer]]) -> Keys:
        b, table = self.b, self._table(keys)
        for layer in filter(None, layers(table.shape[1])):
            places = [table[:, list(side)].ravel() for side in zip(*layer, strict=True)]
            first, second = ([self._pick([x], side) for x in keys] for side in places)
            if [x.dtype for x in keys] == [int32]:
                low, high = ([b.apply(name, *first, *second)] for name in ("minimum", "maximum"))
            else:
                swaps = self._precedes(second, first)
                low, high = self._choose(swaps, second, first), self._choose(swaps, first, second)
            sources = table.ravel().copy()
            sources[np.concatenate(places)] = table.size + np.arange(2 * len(places[0]))
            keys = [self._pick(parts, sources) for parts in zip(keys, low, high, strict=True)]
        return keys

    def _exchange(self, keys: Keys, bit: Value, across_warps: bool, keeps_greater: Value) -> Keys:
        """Compares each key with that of the thread whose number differs in `bit`, and keeps one."""
        b, distance = self.b, self.b.apply("shl", 1, bit)
        if not across_warps:
            return self._kept(keys, self._shuffled(keys, distance), keeps_greater)
        assert self.buffer is not None
        count, room = keys[0].type.count, self.buffer.size // (self.layout.holders * sum(x.dtype.bytes for x in keys))
        parts = []
        for start in range(0, count, room):
            own = [b.take([x], range(start, min(start + room, count))) for x in keys]
            parts.append(self._kept(own, self._through_shared(own, distance, room), keeps_greater))
        return [b.take(words, range(count)) for words in zip(*parts, strict=True)]

    def _kept(self, own: Keys, other: Keys, keeps_greater: Value) -> Keys:
        return self._choose(self.b.apply("ne", self._precedes(other, own), keeps_greater), other, own)

    def _shuffled(self, keys: Keys, distance: Value) -> Keys:
        lanes = self.b.mul(distance, self.runs.threads.stride)
        return [self.b.value("shuffle", [x, lanes], x.type, mode="xor") for x in keys]

    def _through_shared(self, keys: Keys, distance: Value, room: int) -> Keys:
        """Each word has room for so many keys of each thread. Neighbouring threads' vectors are neighbours in it."""
        b, slots, own, partner = self.b, 1, self.b.constant(0), self.b.constant(0)
        for factor in sorted((f for _, _, f in self.layout.digits(over_threads=True)), key=lambda f: f.stride):
            digit = b.digit(factor)
            own = b.add(own, b.mul(digit, slots))
            partner = b.add(
                partner, b.mul(b.apply("xor", digit, distance) if factor == self.runs.threads else digit, slots)
            )
            slots *= factor.size
        assert self.buffer is not None
        start, reads = b.address(self.buffer), []
        for x in keys:
            width = math.gcd(x.type.count, ALIGNMENT // x.dtype.bytes)
            steps = b.constant(np.arange(x.type.count // width) * slots * width * x.dtype.bytes)
            places = [b.add(start, b.mul(slot, width * x.dtype.bytes), steps) for slot in (own, partner)]
            b.op("store_shared", [places[0], b.owns(self.layout), x], buffer=self.buffer, width=width)
            reads.append((places[1], vector(x.dtype, x.type.count), width))
            start = b.add(start, room * slots * x.dtype.bytes)
        always = b.constant(True)
        return [b.value("load_shared", [at, always], type_, buffer=self.buffer, width=n) for at, type_, n in reads]
