"""The protocol of a loop whose threads copy its tiles ahead of time.

Step i waits for its own copies and meets the other threads at one barrier. Past it the slots of step i - 1 are free,
and the copies of step i + stages - 1 go there.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

from pantile.compiler.lower import shared
from pantile.compiler.lower.memory import Access
from pantile.compiler.lower.shared import Home
from pantile.compiler.lower.threads import Threads
from pantile.compiler.pipeline.cp_async import Stream
from pantile.ir import integers
from pantile.ir.core import Op, Value
from pantile.ir.dtypes import int32


class StreamedLoop:
    """`accesses(step)` gives each load's place in its tensor at that step."""

    def __init__(
        self,
        b: Threads,
        streams: Mapping[Op, Stream],
        stages: int,
        count: Value,
        accesses: Callable[[Value], list[Access]],
    ) -> None:
        self.b, self.streams, self.stages, self.count, self.accesses = b, streams, stages, count, accesses
        self.buffers = {}
        for op, stream in streams.items():
            size = stages * stream.tile.slot_bytes
            self.buffers[op] = b.new_scratch(f"{op.attrs['tensor']}_ring", size, stream.tile.align)
            b.self_ordered.add(self.buffers[op])
        self._due: Value | None = None

    def home(self, op: Op, step: Value) -> Home:
        b, tile, buffer = self.b, self.streams[op].tile, self.buffers[op]
        slot = b.cast(b.mod(step, self.stages), int32)
        return Home(tile, buffer, b.add(b.address(buffer), b.mul(slot, tile.slot_bytes)))

    def begin(self) -> None:
        b = self.b
        b.block.ops += b.barrier_ops()  # an earlier run of this loop may still be reading
        with b.when(b.apply("gt", self.count, 0)):
            for step in range(self.stages - 1):
                self._fetch(b.constant(step, self.count.dtype))

    def step(self, index: Value, fenced: bool) -> None:
        b = self.b
        b.op("copy_wait", pending=self.stages - 2)
        if fenced:
            b.op("proxy_fence")
        b.block.ops += b.barrier_ops()
        self._due = b.add(index, self.stages - 1)

    def fetch_ahead(self) -> None:
        """Starts the later step's copies, once in each step. It is best done when the tensor cores have work."""
        if self._due is not None:
            step, self._due = self._due, None
            self._fetch(step)

    def end(self) -> None:
        self.b.op("copy_wait", pending=0)

    def _fetch(self, step: Value) -> None:
        """A step past the last copies nothing, with no branch: it takes the last one's addresses and masks them."""
        b = self.b
        real = b.apply("lt", step, self.count)
        clamped = integers.assume(b.apply("maximum", b.apply("minimum", step, b.sub(self.count, 1)), 0), 0)
        for (op, stream), access in zip(self.streams.items(), self.accesses(clamped), strict=True):
            order, place = access.place(stream.width, real)
            home = self.home(op, step)
            targets = shared.addresses(b, home, stream.layout, order[:: stream.width])
            with b.when(b.owns(stream.layout)):
                b.op("copy_async", [*place, targets], tensor=op.attrs["tensor"], buffer=home.buffer, width=stream.width)
        b.op("copy_commit")
