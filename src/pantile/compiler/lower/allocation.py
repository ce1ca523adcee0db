"""Gives each buffer its place in shared memory."""

from __future__ import annotations

from collections.abc import Collection

from pantile.compiler.rewrite import nested
from pantile.ir.core import Block, Op
from pantile.ir.program import Buffer

_SMALL = 2048  # below this, the barriers that reuse needs cost more than the bytes


def buffers_of(op: Op) -> tuple[Buffer, ...]:
    return (op.attrs["buffer"],) if "buffer" in op.attrs else tuple(op.attrs.get("buffers", ()))


def allocate(body: Block, scratch: Collection[Buffer]) -> int:
    """Sets offsets and returns the bytes needed. Scratch buffers that are never live together overlap."""
    places = list(nested(body))
    start = {op: position for position, (op, _) in enumerate(places)}
    end = {outer: position for position, (_, around) in enumerate(places) for outer in around}
    live: dict[Buffer, tuple[int, int]] = {}
    for position, (op, around) in enumerate(places):
        for buffer in buffers_of(op):
            if buffer not in scratch or buffer.size < _SMALL:
                live[buffer] = (0, len(places))
            elif op.name != "shared_address":
                first, last = live.get(buffer, (position, position))
                loops = [end[outer] for outer in around if outer.name != "if" and start[outer] > first]
                live[buffer] = (first, max(last, position, *loops))
    placed: list[Buffer] = []
    for buffer in sorted(live, key=lambda buffer: (-buffer.align, -buffer.size)):
        buffer.offset = 0
        for other in sorted(placed, key=lambda other: other.offset):
            together = live[other][0] <= live[buffer][1] and live[buffer][0] <= live[other][1]
            if together and overlap(buffer, other):
                buffer.offset = -(-(other.offset + other.size) // buffer.align) * buffer.align
        placed.append(buffer)
    return max((buffer.offset + buffer.size for buffer in placed), default=0)


def overlap(a: Buffer, b: Buffer) -> bool:
    return a.offset < b.offset + b.size and b.offset < a.offset + a.size
