"""A builder of thread-level code."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from pantile.compiler.layout.blocked import split_threads
from pantile.ir import integers
from pantile.ir.builder import Builder, Operand
from pantile.ir.core import Block, Op, Type, Value
from pantile.ir.dtypes import DType, bool_, int32
from pantile.ir.errors import Location
from pantile.ir.layout import Factor, Layout
from pantile.ir.program import Buffer, Program, TensorMap
from pantile.ir.scheduled import Role
from pantile.targets import Target

STAGING_BARRIERS, TURN_BARRIERS = 2, 10
"""The first named barrier of each kind. Each warpgroup has its own."""


def vector(dtype: DType, count: int) -> Type:
    return Type.of(dtype, count) if count > 1 else Type(dtype)


def hidden_zero(b: Builder) -> Value:
    """The sign of a size, which the vendor's compiler does not know to be 0."""
    dim = next(dim for dim in b.program.dims if not dim.isdigit())
    size = b.op("size", (), [Type(b.program.index_dtype)], dim=dim).result
    return b.cast(b.apply("shr", size, size.dtype.bits - 1), int32)


def barrier_ops(role: Role, location: Location | None) -> list[Op]:
    """A barrier among a role's threads, last in a list that is not yet in any block."""
    if not role.barrier:
        return [Op("barrier", [], {"whole_role": True}, location=location)]
    number = Op("constant", [], {"value": role.barrier})
    number.results = [Value(Type(int32), number, integers.of_numbers([role.barrier]))]
    return [number, Op("barrier", [number.result], {"whole_role": True, "threads": role.threads}, location=location)]


class Threads(Builder):
    """`regions` has the block of each role that holds tiles, and `maps` the launch's tensor maps."""

    def __init__(self, program: Program, target: Target) -> None:
        super().__init__(program)
        self.target, self.regions, self.maps = target, dict[Role, Block](), list[TensorMap]()
        self.is_streaming = False  # whether it has no dots, so that its addresses are much of its work
        self.is_sharded = False  # whether it reduces rows across a cluster

    def enter(self, role: Role) -> None:
        """Starts a role's code, in which threads and warps are numbered from its first."""

        def own(name: str, unit: int) -> Value:
            first, count = role.first // unit, role.threads // unit
            return self.sub(integers.assume(self.op(name, (), [Type(int32)]).result, first, first + count - 1), first)

        self.role, self.count, self.regions[role] = role, role.threads, self.block
        self.thread, self.warp = own("thread_id", 1), own("warp_id", self.target.warp_size)
        self.lane = self.mod(self.thread, self.target.warp_size)

    @contextmanager
    def renumbered(self) -> Iterator[None]:
        """Gets the thread's number again by a shuffle, which the vendors' compilers do not move out of a loop."""
        before = self.thread, self.warp, self.lane
        for name, lane in (("thread", self.lane), ("warp", self.constant(0))):
            again = self.op("shuffle", [getattr(self, name), lane], [Type(int32)], mode="index").result
            again.facts = getattr(self, name).facts
            setattr(self, name, again)
        self.lane = self.mod(self.thread, self.target.warp_size)
        yield
        self.thread, self.warp, self.lane = before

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

    def elected(self, warp: Value) -> Value:
        """Whether this thread is the first of a warp for which that holds."""
        return self.all(warp, self.value("elect", (), Type(bool_)))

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

    def barrier(self) -> None:
        self.block.ops += barrier_ops(self.role, self.location)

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
