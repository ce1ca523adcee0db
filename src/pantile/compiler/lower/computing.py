"""The computing warps' code: the whole kernel, with each ring load replaced by a wait for its slot."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from functools import partial

from pantile.compiler.layout.coalescing import access_reach, coalesced, contiguous_axis
from pantile.compiler.lower import dot, lagging, shared
from pantile.compiler.lower.flight import Flight, Started
from pantile.compiler.lower.grid import Position
from pantile.compiler.lower.memory import Access
from pantile.compiler.lower.ring import RingMemory, Slot
from pantile.compiler.lower.shared import Home
from pantile.compiler.lower.staging import Staging
from pantile.compiler.lower.stream import StreamedLoop
from pantile.compiler.lower.threads import Threads
from pantile.compiler.lower.tiles import Tiles
from pantile.compiler.lower.walker import Walker
from pantile.compiler.pipeline.rings import Ring, views
from pantile.compiler.plan import Plan
from pantile.compiler.rewrite import inputs, slice_for, users
from pantile.compiler.tile.masks import accessed, extents
from pantile.ir.core import Block, Op, Value
from pantile.ir.layout import SCALAR, Layout

_SECTOR = 32  # bytes that memory moves at least


class Computing(Walker):
    def __init__(
        self,
        b: Threads,
        plan: Plan,
        position: Position,
        rings: Mapping[Ring, RingMemory],
        staging: Staging,
        turns: bool,
    ) -> None:
        super().__init__(b, plan, position)
        self.rings, self.staging = rings, staging
        self.users = users(plan.program.body)
        self.homes: dict[Value, Home] = {}
        self.held: dict[Op, Value] = {}
        self.slots: dict[Value, Slot] = {}
        self.flight = Flight(b, self.values, turns)
        self.tiles = Tiles(b, self.get, plan.layouts)
        self.streamed: dict[Block, StreamedLoop] = {}
        self.fetch_ahead: Callable[[], None] = lambda: None
        self.lagging: dict[Block, lagging.Lag] = {}
        self.owed: dict[Op, list[Value]] = {}

    def get(self, value: Value, layout: Layout) -> Value:
        """The registers that hold a value in a layout."""
        if not value.shape:
            return self.values[value]
        self.flight.need(value)

        def make() -> Value:
            if value in self.values:
                return shared.convert(self.b, self.values[value], self.plan.layouts[value], layout)
            if value in self.homes:
                return shared.read(self.b, self.homes[value], layout)
            assert value.op is not None
            return self.tiles.compute(value.op, layout)

        return self.b.once((self, value, layout), make)

    def feed(self, value: Value, place: Value) -> Value:
        return self.get(value, self.plan.layouts[place])

    def block(self, block: Block, wanted: Sequence[tuple[Value, Value]]) -> list[Value]:
        outside = self.flight.started, self.flight.read
        self.flight.started, self.flight.read = [], []
        spans = self._spans(block)
        outer_fetch, self.fetch_ahead = self.fetch_ahead, self._begin_step(block)
        results: list[Value] = []
        for position, op in enumerate([*block.ops, None]):
            for value, (first, _) in spans.items():
                if first == position:
                    self.slots[value].memory.wait(self.b, self.slots[value])
            if op is None:
                self.flight.pass_turn()
                self.fetch_ahead()
                lag = self.lagging.get(block)
                running = lag.end_step(self.flight, self.values[block.params[0]]) if lag else set()
                results = [self.values[x] if x in running else self.feed(x, place) for x, place in wanted]
            else:
                self.b.location = op.location
                self.op(op)
            for value, (_, last) in spans.items():
                if last == position:
                    self.flight.release(self.slots[value])
            if op is not None and self._is_long(op):
                self.flight.flush()
        self.flight.finish()
        self.flight.flush()
        (self.flight.started, self.flight.read), self.fetch_ahead = outside, outer_fetch
        return results

    def _is_long(self, op: Op) -> bool:
        """Whether an op takes long enough to be worth the fence that letting go of slots needs."""
        return op.name in ("reduce", "store") or (op.name == "dot" and self.plan.products[op].kind == "warp")

    def _spans(self, block: Block) -> dict[Value, tuple[int, int]]:
        """When each slot is held. One that others go with is held from the first read of any to the last."""
        rings = {op: self.plan.rings[op] for op in block.ops if op in self.plan.rings}
        spans = {}
        for op, ring in rings.items():
            if ring.lead is None:
                firsts, lasts = zip(*(self._held(block, x) for x in rings if x is op or rings[x].lead is ring))
                spans[op.result] = min(firsts), max(lasts)
        return spans

    def _held(self, block: Block, load: Op) -> tuple[int, int]:
        """The op before which a ring load is waited for, and the last one to read it. The yield counts as an op."""
        names = {view for view, _ in views(load.result, self.users)}
        at = [i for i, op in enumerate(block.ops) if inputs(op) & names and not names.intersection(op.results)]
        at += [len(block.ops)] if names.intersection(block.yields) else []
        # A wait in the middle of a stretch of arithmetic would keep its two halves from being fused and interleaved.
        start = block.ops.index(load)
        dots = [i + 1 for i, op in enumerate(block.ops[start : at[0] + 1], start) if op.name == "dot"]
        return min(at[0], dots[-1] if dots else at[0]), at[-1]

    def _begin_step(self, block: Block) -> Callable[[], None]:
        """If the block is a step of a streamed loop, waits for its tiles, and gives what starts the later copies."""
        if block not in self.streamed:
            return lambda: None
        loop, index = self.streamed[block], self.values[block.params[0]]
        kinds = {self.plan.products[op].kind for op in block.ops if op.name == "dot"}
        loop.step(index, fenced=any(product.kind == "warpgroup" for product in self.plan.products.values()))
        self.homes.update({op.result: loop.home(op, index) for op in loop.streams})
        if kinds != {"warp"}:
            loop.fetch_ahead()
        return loop.fetch_ahead

    def _accesses_at(self, body: Block, loads: list[Op], step: Value) -> list[Access]:
        other = copy(self)
        other.values = {**self.values, body.params[0]: step}
        other.tiles = Tiles(self.b, other.get, self.plan.layouts)
        for op in slice_for(body, [value for load in loads for value in load.operands]):
            other.op(op)
        return [other._access(op, self.plan.streams[op].layout) for op in loads]

    def op(self, op: Op) -> None:
        if op in self.plan.rings:
            memory = self.rings[self.plan.rings[op]]
            self.flight.make_room(memory)
            self.slots[op.result] = memory.advance(self.b)
            self.homes[op.result] = memory.home(self.b, self.slots[op.result])
        elif op in self.plan.streams:
            return
        elif op.name == "dot":
            self._dot(op)
        elif (
            not op.blocks and op.name not in ("store", "atomic") and not any(v.shape for v in (*op.operands, op.result))
        ):
            super().op(op)
        elif op.blocks or not op.results or op.result not in self.plan.on_demand:
            self.flight.pass_turn()
            self._tile_op(op)
            self.flight.busy = True

    def _tile_op(self, op: Op) -> None:
        if op.blocks:
            if self._needs_rest(op):
                self.flight.finish()
                self.flight.flush()
            self.flight.need(*inputs(op))
            self.control_flow(op)
        elif op.name == "share":
            (x,) = op.operands
            data = self.get(x, self.plan.layouts[x])
            self.homes[op.result] = shared.new_home(self.b, op.attrs["format"], x.name or "operand")
            shared.write(self.b, self.homes[op.result], data, self.plan.layouts[x])
            for product, layout in self.plan.held.items():
                if product.operands[0] is op.result:
                    self.held[product] = shared.read(self.b, self.homes[op.result], layout, (0, 0))
        elif op.name == "load":
            layout = self._memory_layout(op)
            self.bind(
                op.result, shared.convert(self.b, self._access(op, layout).load(), layout, self.plan.layouts[op.result])
            )
        elif op.name in ("store", "atomic"):
            self._write(op)
        else:
            self.bind(op.result, self.tiles.compute(op, self.plan.layouts[op.result]))

    def _needs_rest(self, op: Op) -> bool:
        """Whether the wgmmas in flight must end before some control flow. They may run past a ring that is its own."""
        inside = {inner for block in op.blocks for inner in block.walk()}
        rings = {ring for load, ring in self.plan.rings.items() if load in inside}
        others = {ring for load, ring in self.plan.rings.items() if load not in inside}
        return any(inner.name == "dot" for inner in inside) or bool(rings & others if op.name == "if" else rings)

    def _memory_layout(self, op: Op) -> Layout:
        """The tile's own layout, unless its accesses would fill so little of each sector that an exchange pays."""
        tile, warp = accessed(op), self.plan.target.warp_size
        tensor, own = self.plan.program.tensors[op.attrs["tensor"]], self.plan.layouts[tile]
        axis = contiguous_axis(op, tensor)
        if axis is None or tile.type.count < 4 * self.b.count or self.staging.room <= 0:
            return own
        better = coalesced(op, tensor, self.b.count, warp)
        enough = _SECTOR if op.name == "store" else _SECTOR // 2
        reach = [access_reach(layout, axis, warp) * tile.dtype.bytes for layout in (own, better)]
        return better if reach[0] < enough and reach[1] >= _SECTOR else own

    def _extents(self, op: Op) -> dict[int, Value]:
        return {axis: self.values[extent] for axis, extent in extents(op).items()}

    def _access(self, op: Op, layout: Layout) -> Access:
        indices = [self.tiles.onto(value, layout) for value in op.operands[: len(op.attrs["index"])]]
        return Access(self.b, op, layout, indices, self._extents(op))

    def _write(self, op: Op) -> None:
        b, tile, live = self.b, accessed(op), self.position.live
        if self.staging.takes(op):
            starts = [self.values[value] for value in op.operands[: len(op.attrs["index"])]]
            self.staging.store(b, op, self.get(tile, self.plan.layouts[tile]), starts, self._extents(op), live)
        elif op.name == "store":
            layout = self._memory_layout(op)
            self._access(op, layout).store(self.get(tile, layout), live)
        else:
            layout = self.plan.layouts[op.result]
            given = op.operands[len(op.attrs["index"]) : len(op.operands) - len(op.attrs["cut"])]
            data = [b.splat(self.tiles.onto(value, layout), layout.count) for value in given]
            access = self._access(op, layout)
            # One thread's release or acquire stands for the whole program's.
            b.block.ops += b.barrier_ops() if op.attrs["order"] in ("release", "acq_rel") else []
            old = access.atomic(data, live)
            b.block.ops += b.barrier_ops() if op.attrs["order"] in ("acquire", "acq_rel") else []
            if self.users[op.result]:
                self.bind(op.result, old if b.owns(layout).constant else shared.exchange(b, old, layout, layout))

    def _dot(self, op: Op) -> None:
        product, flight = self.plan.products[op], self.flight
        sources: list[dot.Source] = []
        for value, flipped in zip(op.operands, op.attrs["flipped"], strict=False):
            if value in self.homes and (sources or op.attrs["shared_left"]):
                sources.append(self.homes[value].matrix().transpose((1, 0) if flipped else (0, 1)))
            else:
                if self.plan.layouts[value] != product.a_whole:
                    flight.pass_turn()
                sources.append(self.get(value, product.a_whole or SCALAR))
        left, right = sources
        assert isinstance(right, Home)
        acc = None
        for value in op.operands[2:]:
            chained = product.kind == "warpgroup" and flight.holds(value) and len(self.users[value]) == 1
            if chained and self.plan.layouts[value] == product.c:
                next(each for each in flight.started if each.result is value).result = None
                acc = self.values[value]
            else:
                if self.plan.layouts[value] != product.c:
                    flight.pass_turn()
                acc = self.get(value, product.c)
        if product.kind != "warpgroup":
            flight.pass_turn()
            if product.kind == "warp":
                owed = self.owed.get(op)
                self.bind(op.result, dot.warp(self.b, op, product, left, right, acc, self.fetch_ahead, owed))
            else:
                self.bind(op.result, dot.scalar(self.b, op, product, left, right, acc))
            return
        buffers = [home.buffer for home in sources if isinstance(home, Home)]
        if self.b.scratch.intersection(buffers):  # a barrier may come first
            flight.pass_turn()
        else:
            flight.take_turn()
        reads, first = [self.slots[value] for value in op.operands[:2] if value in self.slots], 0
        if op in self.held:
            first = self.plan.held[op].shape[1]
            acc = dot.warpgroup(self.b, op, product, self.held[op], right, acc, 0, first)
            flight.started.append(Started(None, [right.buffer], reads, True))
        self.bind(op.result, dot.warpgroup(self.b, op, product, left, right, acc, first, right.tile.shape[0]))
        flight.started.append(Started(op.result, buffers, reads, isinstance(left, Value)))
        flight.busy = False

    def loop(self, op: Op, first: Value, initial: list[Value], groups: list[list[Value]]) -> list[Value]:
        (body,), b = op.blocks, self.b
        plain = partial(self._trailing if self._trails(op) else super().loop, op, first, initial, groups)
        streams = {inner: self.plan.streams[inner] for inner in body.ops if inner in self.plan.streams}
        if streams:
            stages = self.plan.schedule.stages or 2
            loop = StreamedLoop(b, streams, stages, first, lambda step: self._accesses_at(body, list(streams), step))
            self.streamed[body] = loop
            loop.begin()
            results = plain()
            loop.end()
            return results
        if op.name != "for" or not (accumulators := lagging.accumulators(body, self.plan, self.users, "warpgroup")):
            return plain()

        def run() -> list[Value]:
            self.lagging[body] = lag = lagging.Lag(b, body, self.plan, accumulators)
            return lag.finish(plain(), [group[3] for group in groups])

        # The path with no step joins only after the wait, or the vendor's compiler serialises the products.
        return b.branch(b.apply("gt", first, 0), run, lambda: initial)

    def _trails(self, loop: Op) -> bool:
        """Whether a loop's only product adds up tiles that were copied ahead, with warp-wide instructions."""
        (body,) = loop.blocks
        dots = [op for op in body.walk() if op.name == "dot"]
        if loop.name != "for" or len(dots) != 1 or not lagging.accumulators(body, self.plan, self.users, "warp"):
            return False
        return all(x.op in self.plan.rings or x.op in self.plan.streams for x in dots[0].operands[:2])

    def _trailing(self, op: Op, first: Value, initial: list[Value], groups: list[list[Value]]) -> list[Value]:
        """Each step leaves its last instructions to the next, where they cover the wait for the first fragments."""
        b, step = self.b, self.step(op, groups)
        (only,) = (inner for inner in op.blocks[0].ops if inner.name == "dot")
        product = self.plan.products[only]
        assert product.b is not None
        nothing = [b.splat(b.constant(0, x.dtype), y.count) for x, y in zip(only.operands, (product.a, product.b))]

        def build(*params: Value) -> list[Value]:
            self.owed[only] = list(params[-2:])
            return [*step(*params[:-2]), *self.owed[only]]

        *results, left, right = self.repeat(op, first, [*initial, *nothing], build)
        place = [group[3] for group in groups].index(only.result)
        results[place] = dot.multiply(b, product, [left, right], results[place])
        return results
