"""A builder for one role's thread-level code."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from pantile.compiler.layout.coalescing import split_threads
from pantile.ir import integers
from pantile.ir.builder import Builder, Operand
from pantile.ir.core import Op, Type, Value
from pantile.ir.dtypes import DType, int32
from pantile.ir.layout import Factor, Layout
from pantile.ir.program import Buffer, Program, TensorMap
from pantile.targets import Target

# Numbered barriers. Each warpgroup has its own from the last two.
COMPUTING_BARRIER, STAGING_BARRIERS, TURN_BARRIERS = 1, 2, 10


def vector(dtype: DType, count: int) -> Type:
    return Type.of(dtype, count) if count > 1 else Type(dtype)


@dataclass
class Threads(Builder):
    """`count` threads compute; when `alone` is false the block also has loading warps."""

    program: Program
    target: Target
    count: int
    alone: bool = True
    scratch: set[Buffer] = field(default_factory=set)
    self_ordered: set[Buffer] = field(default_factory=set)  # scratch whose own protocol orders its accesses
    maps: list[TensorMap] = field(default_factory=list)

    def __post_init__(self) -> None:
        super().__init__(self.program)

    def enter(self) -> None:
        """Starts the computing warps' code."""
        self.thread = integers.assume(self.op("thread_id", (), [Type(int32)]).result, 0, self.count - 1)
        warps = self.count // self.target.warp_size
        self.warp = integers.assume(self.op("warp_id", (), [Type(int32)]).result, 0, warps - 1)
        self.lane = self.mod(self.thread, self.target.warp_size)

    def add(self, *terms: Operand) -> Value:
        total = terms[0]
        for term in terms[1:]:
            total = self.apply("add", total, term)
        return total if isinstance(total, Value) else self.constant(total)

    def sub(self, a: Operand, b: Operand) -> Value:
        return self.apply("sub", a, b)

    def mul(self, a: Operand, b: Operand) -> Value:
        return self.apply("mul", a, b)

    def div(self, a: Operand, b: Operand) -> Value:
        return self.apply("floordiv", a, b)

    def mod(self, a: Operand, b: Operand) -> Value:
        return self.apply("mod", a, b)

    def all(self, *conditions: Value) -> Value:
        result = self.constant(True)
        for condition in conditions:
            result = self.apply("and", result, condition)
        return result

    def splat(self, value: Value, count: int) -> Value:
        return value if value.type.count == count else self.take([value], [0] * count)

    def special(self, name: str, low: int = 0) -> Value:
        return integers.assume(self.value(name, (), Type(int32)), low)

    def digit(self, factor: Factor) -> Value:
        """This thread's digit in a factor over threads."""
        warp = self.target.warp_size
        if factor.stride % warp == 0:
            return self.mod(self.div(self.warp, factor.stride // warp), factor.size)
        return self.mod(self.div(self.thread, factor.stride), factor.size)

    def origin(self, layout: Layout) -> list[Value]:
        """The position of this thread's first element."""
        position = [self.constant(0) for _ in layout.axes]
        for axis, weight, factor in layout.digits(over_threads=True):
            position[axis] = self.add(position[axis], self.mul(self.digit(factor), weight))
        return position

    def owns(self, layout: Layout, count: int | None = None) -> Value:
        """Whether this is the first, among each `count` threads, of those that hold the same elements."""
        count = count or self.count
        factors = sorted((f for _, _, f in layout.digits(over_threads=True)), key=lambda factor: factor.stride)
        tests, covered = [], 1
        for stride, size in [*((f.stride, f.size) for f in factors), (count, 1)]:
            if stride > covered:
                gap = self.mod(self.thread, stride)
                tests.append(self.apply("lt", gap, covered))
            covered = stride * size
        return self.all(*tests)

    def by_warp(self, factors: Sequence[Factor]) -> list[Factor]:
        return split_threads(factors, self.target.warp_size)

    def address(self, buffer: Buffer) -> Value:
        return integers.assume(self.value("shared_address", (), Type(int32), buffer=buffer), 0, 1 << 28, buffer.align)

    def new_scratch(self, name: str, size: int, align: int) -> Buffer:
        buffer = Buffer(name, size, align)
        self.scratch.add(buffer)
        return buffer

    def barrier_ops(self) -> list[Op]:
        """A barrier among the computing threads, last in a list that is not yet in any block."""
        if self.alone:
            return [Op("barrier", [], {"all_computing": True}, location=self.location)]
        number = Op("constant", [], {"value": COMPUTING_BARRIER})
        number.results = [Value(Type(int32), number, integers.of_numbers([COMPUTING_BARRIER]))]
        attrs = {"all_computing": True, "threads": self.count}
        return [number, Op("barrier", [number.result], attrs, location=self.location)]

    def variable(self, initial: int, high: int) -> Value:
        """A counter that stays in `0..high`."""
        return integers.assume(self.op("variable", [self.constant(initial)], [Type(int32)]).result, 0, high)

    def read(self, variable: Value) -> Value:
        value = self.op("read", [variable], [variable.type]).result
        value.facts = variable.facts
        return value

    def map_number(self, tensor_map: TensorMap) -> int:
        if tensor_map not in self.maps:
            self.maps.append(tensor_map)
        return self.maps.index(tensor_map)

    def note(self, text: str) -> None:
        if (text, self.location) not in self.program.notes:
            self.program.notes.append((text, self.location))
