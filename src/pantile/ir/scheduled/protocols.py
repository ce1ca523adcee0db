"""Checks the order of a scheduled program's asynchronous ops: ring slots, MMAs in flight, and ping-pong.

Each block is checked by itself, with the slots that it finds held. The simulator checks whole runs.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

from pantile.ir.core import Block, Op, Value

Require = Callable[[Op, object, str], None]

_BLOCKING = ("dot_wait", "convert_layout", "write_shared", "store", "async_store", "atomic", "for", "while", "if")


def slot_of(value: Value) -> Value | None:
    """The slot of a producer's ring that a tile lies in."""
    op = value.op
    if op is not None and op.name == "matrix_view":
        return slot_of(op.operands[0])
    return op.operands[0] if op and op.name == "slot_tile" and op.attrs["ring"].has_producer else None


def check(block: Block, require: Require, outer: Mapping[Value, str] | None = None) -> None:
    """A slot is "advanced", and then "acquired" by a producer, or "full" and at last "released" by its consumers."""
    state, own = dict(outer or {}), {op.results[0]: op for op in block.ops if op.name == "advance"}
    running: list[Op] = []  # the dots that may not have finished, oldest first
    in_flight: set[Value] = set()
    has_turn = False
    for op in block.ops:
        accumulator = op.operands[2:] if op.name == "async_dot" else op.operands * (op.name == "dot_wait")
        require(op, in_flight.intersection(op.operands) <= {*accumulator}, "uses the result of a dot that is in flight")
        require(op, not (has_turn and op.name in _BLOCKING), "may wait for another warpgroup while it has the turn")
        if op.name != "matrix_view":
            slots = filter(None, map(slot_of, op.operands))
            require(op, all(state.get(slot) == "full" for slot in slots), "reads a slot that it does not hold")
        match op.name:
            case "advance":
                state[op.results[0]] = "advanced"
            case "acquire" | "wait" if op.operands:
                require(op, state.get(op.operands[0]) == "advanced", "meets a slot for the second time")
                state[op.operands[0]] = "acquired" if op.name == "acquire" else "full"
            case "async_copy" if op.attrs["ring"].has_producer:
                require(op, state.get(op.operands[-1]) == "acquired", "fills a slot that it has not acquired")
            case "release":
                read = {slot_of(x) for dot in running for x in dot.operands}
                for slot in filter(state.__contains__, op.operands):  # others are carried from the step before
                    require(op, state[slot] == "full" and slot not in read, "gives back a slot that may be in use")
                    state[slot] = "released"
            case "async_dot":
                running.append(op)
                in_flight.add(op.result)
            case "dot_wait":
                del running[: max(len(running) - op.attrs["pending"], 0)]
                require(op, not any(x.op in running for x in op.operands), "gives back a result that it leaves pending")
            case "take_turn" | "pass_turn" if "group" not in op.attrs:
                require(op, has_turn == (op.name == "pass_turn"), "does not alternate with its counterpart")
                has_turn = not has_turn
        for inner in op.blocks:
            check(inner, require, state)
        if op.name == "for":
            yields = zip(op.results, op.blocks[0].yields, strict=True)
            in_flight.update(result for result, x in yields if x.op and x.op.name == "async_dot")
    for slot, op in own.items():
        require(op, state[slot] in ("acquired", "released") or slot in block.yields, "never gives its slot back")
    if has_turn:
        require(block.ops[-1], False, "ends its block with the turn")
