"""Copies a program's ops into another, through the builder, which folds them and makes equal ones once."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from pantile.ir import integers
from pantile.ir.core import Axis, Block, Op, Type, Value
from pantile.ir.dead_code import remove_dead
from pantile.ir.ops import OPS
from pantile.ir.program import GridAxis, TensorParam
from pantile.language.autodiff.activity import THROUGH, WRITES
from pantile.language.context import Context, current, setting, tracing
from pantile.language.definition import Traced
from pantile.language.tiles import Tile, spread


@dataclass(frozen=True)
class Forward:
    """A trace of the kernel, with the sizes and the `Schedule.tile` that it was made for.

    `unstepped` names the dimensions whose loops were given one tile for all of them.
    """

    traced: Traced
    sizes: Mapping[str, int]
    schedule: Mapping[str, int]
    unstepped: frozenset[str] = frozenset()

    @contextmanager
    def building(self, tensors: Mapping[str, TensorParam], grid: Sequence[GridAxis] = ()) -> Iterator[Context]:
        """Traces a new program that knows as much of the sizes as this one."""
        model = self.traced.program
        dims = {dim: model.dims.get(dim, 1) for dim in self.sizes}
        program = replace(model, tensors=dict(tensors), grid=[], body=Block(), dims=dims, notes=[], tiles={})
        context = Context(program, self.sizes, self.schedule, 1)
        program.grid.clear()  # of the batch, which need not be an axis of this grid
        with setting(tracing, context):
            for dim in (*self.traced.wholes, *sorted(self.unstepped)):
                context.whole(dim)
            for axis in grid:
                context.grid_axis(axis)
            yield context


def prune(body: Block) -> None:
    """Removes all that no store or atomic depends on."""
    remove_dead(body, WRITES.__contains__)


def through(value: Value, *receivers: Value, **attrs: object) -> Value:
    builder = current().builder
    op = Op(THROUGH, [value, *receivers], attrs, location=builder.location)
    op.results = [Value(value.type, op, value.facts, value.name)]
    builder.block.ops.append(op)
    return op.result


def position(axis: int) -> Value:
    """This program's position on an axis of the grid."""
    context = current()
    return context.builder.value("program_index", (), Type(context.program.index_dtype), axis=axis)


class Replay:
    """`values` maps each value that has been copied. One in `replaced` is not, but is what its function gives.

    What is known of the range of a value in `widened` does not hold for its copy.
    """

    def __init__(self) -> None:
        self.context = current()
        self.builder = self.context.builder
        self.values: dict[Value, Value] = {}
        self.replaced: dict[Value, Callable[[], Value]] = {}
        self.widened: set[Value] = set()

    def mapped(self, values: Iterable[Value]) -> list[Value]:
        return [self.values[value] for value in values]

    def type(self, type_: Type) -> Type:
        return Type(type_.dtype, tuple(map(self._axis, type_.axes)))

    def _axis(self, axis: Axis) -> Axis:
        extent = axis.extent and self.values[axis.extent]
        full = extent is None or integers.facts(extent).low >= axis.size
        return Axis(axis.size, None if full else extent, name=axis.name)

    def run(self, ops: Iterable[Op]) -> None:
        for op in ops:
            self.builder.location = op.location
            if op.results and op.results[0] in self.replaced:
                tile = Tile(self.replaced[op.result]())
                self.values[op.result] = spread(tile, self.type(op.result.type).axes)._value
                continue
            for old, new in zip(op.results, self.op(op), strict=True):
                self.values[old] = new
                if old.facts and new.constant is None and op.name != "program_index" and old not in self.widened:
                    integers.assume(new, old.facts.low, old.facts.high, old.facts.divisor)
                new.name = new.name or (old.name if new.constant is None else None)

    def inline(self, block: Block, params: Sequence[Value] = ()) -> list[Value]:
        """Copies a block's ops to where the builder is, and gives its yields."""
        self.values.update(zip(block.params, params, strict=True))
        self.run(block.ops)
        return self.mapped(block.yields)

    def op(self, op: Op) -> Sequence[Value]:
        """Copies one op, and gives what stands for its results."""
        operands = self.mapped(op.operands)
        if op.name == "constant":
            return [self.builder.constant(op.attrs["value"], op.result.dtype)]
        if op.name == "size":
            return [self.context.size(op.attrs["dim"])]
        if op.name == THROUGH:
            return [through(*operands, **op.attrs)]
        if op.name == "if" and operands[0].constant is not None:
            return self.inline(op.blocks[not operands[0].constant])
        if OPS[op.name].elementwise and not op.attrs and not op.result.shape:
            return [self._scalar(op, operands)]
        return self.copy(op, operands, **op.attrs)

    def copy(self, op: Op, operands: Sequence[Value], /, **attrs: object) -> Sequence[Value]:
        """The op with these operands and attributes."""
        types = [self.type(result.type) for result in op.results]
        if len(types) == 1 and not op.blocks:
            return [self.builder.value(op.name, operands, types[0], **attrs)]
        blocks = [self._block(block) for block in op.blocks]
        self.builder.location = op.location
        return self.builder.op(op.name, operands, types, blocks, **attrs).results

    def _block(self, block: Block) -> Block:
        params = [Value(self.type(param.type), None, param.facts, param.name) for param in block.params]
        with self.builder.inside(Block(params)) as copy:
            copy.yields = self.inline(block, params)
        return copy

    def _scalar(self, op: Op, operands: Sequence[Value]) -> Value:
        """A step's number comes back out of the index that it was turned into: `a - (a - b)`, or `a + (b - a)`."""
        inner = operands[-1].op
        if op.result.dtype.is_integer and inner is not None and inner.name == "sub":
            if op.name == "sub" and inner.operands[0] is operands[0]:
                return inner.operands[1]
            if op.name == "add" and inner.operands[1] is operands[0]:
                return inner.operands[0]
        return self.builder.apply(op.name, *operands, dtype=op.result.dtype)
