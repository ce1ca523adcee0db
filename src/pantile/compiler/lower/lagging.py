"""Lets a loop's step end while its products run, and waits instead for those of the step before.

The tensor cores then always have work queued. It is possible when the products only feed accumulators, and read
nothing that the next step overwrites. The slots of the step before are remembered, and let go after that wait.
"""

from __future__ import annotations

from collections.abc import Mapping

from pantile.compiler.lower.flight import Flight, Started
from pantile.compiler.lower.ring import RingMemory, release
from pantile.compiler.lower.threads import Threads
from pantile.compiler.plan import Plan
from pantile.ir.core import Block, Op, Value


def accumulators(body: Block, plan: Plan, users: Mapping[Value, list[Op | Block]], kind: str) -> set[Value]:
    """The results of products of this kind that the next step takes only as such a product's accumulator."""

    def is_product(op: Op | Block | None) -> bool:
        return isinstance(op, Op) and op in body.ops and op.name == "dot" and plan.products[op].kind == kind

    found = set()
    for param, result in zip(body.params[1:], body.yields, strict=True):
        if is_product(result.op) and users[result] == [body] and len(users[param]) == 1:
            (user,) = users[param]
            accumulates = isinstance(user, Op) and is_product(user) and user.operands[2:] == [param]
            if accumulates and plan.layouts[param] == plan.layouts[result] == plan.layouts[user.result]:  # type: ignore[union-attr]
                found.add(result)
    return found


class Lag:
    """Made just before a loop that runs at least once."""

    def __init__(self, b: Threads, body: Block, plan: Plan, accumulators: set[Value]) -> None:
        self.b, self.accumulators = b, accumulators
        self.loads = [plan.rings[op] for op in body.walk() if op in plan.rings]
        self.rewrites = any(op.name == "share" for op in body.walk())
        most = max((ring.stages for ring in self.loads), default=1)
        self.variables = [b.variable(0, most - 1) for _ in self.loads]
        self.running: list[Started] = []
        self.held: list[tuple[RingMemory, Value]] = []

    def end_step(self, flight: Flight, index: Value) -> set[Value]:
        """Takes over the products in flight if it can, and gives their results."""
        b, started = self.b, flight.started
        slots = [slot for each in started for slot in each.releases]
        crowded = any(flight.held(s.memory) + self.loads.count(s.memory.ring) > s.memory.ring.stages for s in slots)
        pure = all(not each.from_registers and each.result in (None, *self.accumulators) for each in started)
        if not started or self.rewrites or crowded or not pure:
            return set()
        self.running, flight.started = started, []
        self.held = [(slot.memory, variable) for slot, variable in zip(slots, self.variables, strict=False)]
        b.op("wgmma_wait", pending=len(started), buffers=())
        with b.when(b.apply("gt", index, 0)):
            self._release()
        for slot, variable in zip(slots, self.variables, strict=False):
            b.op("write", [variable, slot.number])
        return {each.result for each in started if each.result is not None}

    def finish(self, results: list[Value], yields: list[Value]) -> list[Value]:
        """The loop's results, once the last step's products are done."""
        if not self.running:
            return results
        places = [i for i, value in enumerate(yields) if any(value is each.result for each in self.running)]
        buffers = tuple(dict.fromkeys(buffer for each in self.running for buffer in each.buffers))
        running = [results[i] for i in places]
        wait = self.b.op("wgmma_wait", running, [value.type for value in running], pending=0, buffers=buffers)
        self._release()
        finished = dict(zip(places, wait.results, strict=True))
        return [finished.get(i, result) for i, result in enumerate(results)]

    def _release(self) -> None:
        release(self.b, [(memory, self.b.read(variable)) for memory, variable in self.held])
