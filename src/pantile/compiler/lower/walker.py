"""The walk over a tile program that each warp role makes: scalars and control flow."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from pantile.compiler.lower.grid import Position
from pantile.compiler.lower.memory import Access
from pantile.compiler.lower.threads import Threads
from pantile.compiler.plan import Plan
from pantile.compiler.rewrite import carried
from pantile.ir import integers
from pantile.ir.core import Block, Op, Value
from pantile.ir.layout import SCALAR
from pantile.ir.ops import OPS


class Walker:
    """`values` maps each tile-level value to the registers that hold it in this role."""

    def __init__(self, b: Threads, plan: Plan, position: Position) -> None:
        self.b, self.plan, self.position = b, plan, position
        self.values: dict[Value, Value] = {}

    def keeps(self, value: Value) -> bool:
        """Whether this role computes the value."""
        return True

    def feed(self, value: Value, place: Value) -> Value:
        """The registers with which `value` enters the carried `place`."""
        return self.values[value]

    def block(self, block: Block, wanted: Sequence[tuple[Value, Value]]) -> list[Value]:
        """Lowers a block, and gives the registers for each (yielded value, place)."""
        for op in block.ops:
            self.b.location = op.location
            self.op(op)
        return [self.feed(value, place) for value, place in wanted]

    def op(self, op: Op) -> None:
        if op.blocks:
            self.control_flow(op)
        else:
            self.bind(op.result, self.scalar(op))

    def bind(self, value: Value, lowered: Value) -> None:
        if value.facts is not None and not value.shape and lowered.constant is None:
            integers.assume(lowered, value.facts.low, value.facts.high, value.facts.divisor)
        lowered.name = lowered.name or value.name
        self.values[value] = lowered

    def scalar(self, op: Op) -> Value:
        b, operands = self.b, [self.values[value] for value in op.operands]
        if OPS[op.name].elementwise:
            return b.apply(op.name, *operands, dtype=op.result.dtype)
        match op.name:
            case "constant":
                return b.constant(op.attrs["value"], op.result.dtype)
            case "size":
                return b.size(op.attrs["dim"])
            case "program_index":
                return self.position.indices[int(op.attrs["axis"])]
            case "load":
                return Access(b, op, SCALAR, operands, {}).load()
            case "broadcast" | "reshape" | "transpose":
                return operands[0]
        return b.value(op.name, operands, op.result.type, **op.attrs)

    def control_flow(self, op: Op) -> None:
        b, first = self.b, self.values[op.operands[0]]
        groups = [group for group in carried(op) if self.keeps(group[0])]
        if op.name == "if":
            then, otherwise = ([(group[side], group[0]) for group in groups] for side in (1, 2))
            results = b.branch(
                first, lambda: self.block(op.blocks[0], then), lambda: self.block(op.blocks[1], otherwise)
            )
        else:
            initial = [self.feed(group[2], group[0]) for group in groups]
            results = self.loop(op, first, initial, groups)
        for group, result in zip(groups, results, strict=True):
            self.bind(group[0], result)

    def step(self, op: Op, groups: list[list[Value]]) -> Callable[..., list[Value]]:
        """What builds a loop's body from its parameters, and gives what it yields."""
        (body,) = op.blocks
        own = body.params[:1] if op.name == "for" else []
        wanted = [(value, value) for value in body.yields[: op.name == "while"]] + [(g[3], g[0]) for g in groups]

        def build(*params: Value) -> list[Value]:
            for value, param in zip([*own, *(group[1] for group in groups)], params, strict=True):
                self.bind(value, param)
            return self.block(body, wanted)

        return build

    def loop(self, op: Op, first: Value, initial: list[Value], groups: list[list[Value]]) -> list[Value]:
        return self.repeat(op, first, initial, self.step(op, groups))

    def repeat(self, op: Op, first: Value, initial: list[Value], build: Callable[..., list[Value]]) -> list[Value]:
        b = self.b
        if op.name == "for":
            return b.loop(first, initial, build, **{k: v for k, v in op.attrs.items() if k == "unroll"})
        with b.inside(Block([Value(value.type) for value in initial])) as block:
            block.yields = build(*block.params)
        return b.op("while", [first, *initial], [value.type for value in initial], [block]).results
