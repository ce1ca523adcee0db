"""Appends ops to blocks, simplifying as it goes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from pantile.ir import integers
from pantile.ir import limits as most
from pantile.ir.core import UNIT, Axis, Block, Facts, Op, Type, Value
from pantile.ir.dtypes import DType, bool_, convert, float32, int32, limits
from pantile.ir.errors import CompileError, Location
from pantile.ir.ops import OPS, Effect
from pantile.ir.ops.elementwise import COMPARISONS
from pantile.ir.program import NARROW_LIMIT, Program

Operand = Value | int | float | bool


class Builder:
    """Builds a program's body. Pure ops are folded, and made once in each scope."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.block = program.body
        self.location: Location | None = program.location
        self._known: dict[Any, Value] = {}
        self._made = 0

    @contextmanager
    def inside(self, block: Block) -> Iterator[Block]:
        """Appends to `block`, which will be nested in the present one."""
        outer = self.block, self._known
        self.block, self._known = block, dict(self._known)
        try:
            yield block
        finally:
            self.block, self._known = outer

    def once(self, key: Any, make: Callable[[], Value]) -> Value:
        """The value made under `key` in this scope or one around it, or else a new one."""
        if key not in self._known:
            self._known[key] = make()
        return self._known[key]

    def op(
        self,
        name: str,
        /,
        operands: Sequence[Value] = (),
        types: Sequence[Type] = (),
        blocks: Sequence[Block] = (),
        **attrs: Any,
    ) -> Op:
        """Appends an op exactly as given, after checking its type rule."""
        op = Op(name, list(operands), attrs, [], list(blocks), self.location)
        op.results = [Value(type_, op) for type_ in types]
        OPS[name].rule(op)
        self._count(most.instructions(op) if self.program.level == "thread" else 1)
        self.block.ops.append(op)
        return op

    def _count(self, more: int) -> None:
        self._made += more
        if self.program.level != "tile":
            limit, what, cure = most.INSTRUCTIONS, "instructions in a thread", "use smaller tiles or more warps, or "
        else:
            limit, what, cure = most.OPERATIONS, "operations", ""
        if self._made > limit:
            raise CompileError(
                f"{self.program.name} passes the limit of {limit} {what} here: "
                f"{cure}repeat with `range`, which is not unrolled",
                self.location,
            )

    def value(self, name: str, operands: Sequence[Value], type_: Type, /, **attrs: Any) -> Value:
        """An op with one result."""

        def make() -> Value:
            result = self.op(name, operands, [type_], **attrs).result
            if type_.dtype.is_integer:
                result.facts = integers.derive(name, operands, type_.dtype)
            return result

        if OPS[name].effects != Effect.NONE:
            return make()
        return self.once((name, tuple(operands), type_, tuple(attrs.items())), make)

    def constant(self, value: Any, dtype: DType | None = None) -> Value:
        """A scalar, or from a sequence a vector. A sequence of one number gives a scalar."""
        numbers = [value] if type(value) in (int, float, bool) else np.array(value, object).reshape(-1).tolist()
        if dtype is None:
            dtype = bool_ if isinstance(numbers[0], bool) else float32 if isinstance(numbers[0], float) else int32
        if dtype.is_float:
            numbers = convert(np.array(numbers, np.float64), dtype).astype(np.float64).tolist()
        elif dtype is bool_:
            numbers = [bool(number) for number in numbers]
        else:
            numbers = [int(number) for number in numbers]
            if not integers.fits(integers.of_numbers(numbers), dtype):
                raise CompileError(f"{max(numbers, key=abs)} does not fit in {dtype}", self.location)

        def make() -> Value:
            type_ = Type.of(dtype, len(numbers)) if len(numbers) > 1 else Type(dtype)
            result = self.op("constant", (), [type_], value=tuple(numbers) if type_.axes else numbers[0]).result
            result.facts = integers.of_numbers(numbers) if dtype.is_integer else None
            return result

        return self.once(("constant", dtype, repr(numbers)), make)

    def size(self, dim: str) -> Value:
        dtype = self.program.index_dtype
        value = self.value("size", (), Type(dtype), dim=dim)
        return integers.assume(value, 0, NARROW_LIMIT if dtype is int32 else 1 << 60, self.program.dims[dim])

    def cast(self, value: Value, dtype: DType) -> Value:
        return value if value.dtype is dtype else self.apply("cast", value, dtype=dtype)

    def apply(self, name: str, *operands: Operand, dtype: DType | None = None) -> Value:
        """An elementwise op. Python numbers take the dtype of the other operands; `dtype` is a cast's."""
        typed = operands[1:] if name == "where" else operands
        common = next((x.dtype for x in typed if isinstance(x, Value)), None)
        values = [x if isinstance(x, Value) else self.constant(x, common) for x in typed]
        if name == "where":
            values.insert(0, operands[0] if isinstance(operands[0], Value) else self.constant(operands[0], bool_))
        type_ = Type(dtype or (bool_ if name in COMPARISONS else values[-1].dtype), self.join(values))
        simpler = self.simplify(name, values, type_)
        if simpler is not None and simpler.type == type_:
            return simpler
        if simpler is not None and self.program.level == "thread" and simpler.dtype is type_.dtype:
            return self.take([simpler], [0] * type_.count)
        return self.value(name, values, type_)

    def join(self, values: Sequence[Value]) -> tuple[Axis, ...]:
        """The axes that operands of one rank broadcast to. Each keeps its name, and is live where it is in all."""
        tiles = [value.type.axes for value in values if value.type.axes]
        joined = []
        for axes in zip(*tiles, strict=False):
            result = UNIT
            for axis in axes:
                if result == UNIT or (result.extent is None and axis.size == result.size):
                    result = replace(axis, name=result.name) if result.name and axis.size == result.size else axis
                elif axis.extent is not None and result.extent not in (None, axis.extent):
                    assert result.extent is not None
                    result = replace(result, extent=self.apply("minimum", result.extent, axis.extent))
            joined.append(result)
        return tuple(joined)

    def take(self, sources: Sequence[Value], indices: Sequence[int]) -> Value:
        """Picks registers from vectors laid end to end."""
        if len(indices) > most.INSTRUCTIONS:
            self._count(len(indices))
        picks = tuple(int(index) for index in indices)
        dtype = sources[0].dtype
        if len(sources) == 1:
            (source,) = sources
            if picks == tuple(range(source.type.count)) and source.shape != (1,):
                return source
            if source.constant is not None:
                return self.constant(np.array(source.constant, object).reshape(-1)[list(picks)], dtype)
            if source.op is not None and source.op.name == "take":
                return self.take(source.op.operands, [source.op.attrs["indices"][index] for index in picks])
        return self.value("take", sources, Type.of(dtype, len(picks)) if len(picks) > 1 else Type(dtype), indices=picks)

    def loop(
        self, count: Value, initial: Sequence[Value], body: Callable[..., Sequence[Value] | None], **attrs: Any
    ) -> list[Value]:
        """A `for` op whose block is built by `body(i, *carried)`."""
        index = Value(count.type, facts=Facts(0, max(integers.facts(count).high - 1, 0)))
        with self.inside(Block([index, *(Value(value.type, name=value.name) for value in initial)])) as block:
            block.yields = list(body(*block.params) or ())
        return [*self.op("for", [count, *initial], [value.type for value in initial], [block], **attrs).results]

    def branch(
        self,
        condition: Value,
        then: Callable[[], Sequence[Value] | None],
        otherwise: Callable[[], Sequence[Value] | None] = tuple,
    ) -> list[Value]:
        """An `if` op whose blocks are built by the two functions. A constant condition builds only one."""
        if condition.constant is not None:
            return list((then if condition.constant else otherwise)() or ())
        blocks = []
        for build in (then, otherwise):
            with self.inside(Block()) as block:
                block.yields = list(build() or ())
            blocks.append(block)
        return [*self.op("if", [condition], [value.type for value in blocks[0].yields], blocks).results]

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        """What is built inside runs only where `condition` holds."""
        if condition.constant is True:
            yield
            return
        with self.inside(Block()) as block:
            yield
        if condition.constant is None:
            self.op("if", [condition], (), [block, Block()])

    def simplify(self, name: str, values: Sequence[Value], type_: Type) -> Value | None:
        """A constant or an operand that equals an elementwise op's result, if there is one."""
        meaning = OPS[name].numpy
        if meaning is None or values[0].constant is None or any(value.constant is None for value in values):
            return self._identity(name, values)
        op = Op(name, list(values), {}, [Value(type_)], location=self.location)
        OPS[name].rule(op)
        with np.errstate(all="ignore"):
            result = np.asarray(meaning(op, *(np.array(value.constant, value.dtype.numpy) for value in values)))
            if type_.dtype.is_float and name == "bitcast" and np.isnan(result.astype(np.float32)).any():
                return None  # a Python float would lose the NaN's payload
        return self.constant(result.astype(np.float64) if type_.dtype.is_float else result, type_.dtype)

    def _identity(self, name: str, values: Sequence[Value]) -> Value | None:
        a, b = values[0], values[-1]
        if name == "where":
            return values[1] if a.constant is True or values[1] is b else b if a.constant is False else None
        if len(values) != 2 or a.dtype is not b.dtype:
            return None
        if a.dtype.is_float:
            return a if name in ("mul", "div") and b.constant == 1 else None
        if a.dtype is bool_:
            for other, fixed in ((a, b), (b, a)):
                if name in ("and", "or") and isinstance(fixed.constant, bool):
                    return other if fixed.constant == (name == "and") else fixed
            return None
        x, y = integers.facts(a), integers.facts(b)
        if name in COMPARISONS:
            outcome = integers.decide(name, a, b)
            return None if outcome is None else self.constant(outcome)
        left, right = (known.low if known.low == known.high else None for known in (x, y))
        unit = 1 if name in ("mul", "floordiv") else 0
        if name in ("add", "sub", "or", "xor", "shl", "shr", "mul", "floordiv") and right == unit:
            return a
        if name in ("add", "or", "xor", "mul") and left == unit:
            return b
        if name in ("minimum", "maximum") and (a is b or x.high <= y.low or y.high <= x.low):
            return a if (x.high <= y.low) == (name == "minimum") else b
        if name == "mod" and x.low >= 0 and x.high < y.low:
            return a
        if (name == "sub" and a is b) or (name == "mod" and right and x.divisor % right == 0):
            return self.constant(0, a.dtype)
        known = integers.unwrapped(name, values)
        if known is not None and known.low == known.high and limits(a.dtype)[0] <= known.low <= limits(a.dtype)[1]:
            return self.constant(known.low, a.dtype)
        return None
