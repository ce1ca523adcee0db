"""The backward walk over ops that have been appended to the program, through branches and loops that accumulate."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pantile.ir.core import Block, Op, Type, Value
from pantile.ir.dtypes import float32
from pantile.ir.rewrite import clone_block
from pantile.language import derivatives, tiles
from pantile.language.autodiff import rules
from pantile.language.autodiff.activity import DOTS, THROUGH, WRITES, defined_in, require_sums, written
from pantile.language.autodiff.rules import Gradient, filled
from pantile.language.context import current
from pantile.language.tiles import Tile


@dataclass(frozen=True)
class Ends:
    """Where a walk's gradients come from, and where they go.

    Attributes:
        deposit: Takes a load and its gradient, which has the load's axes.
        seed: Gives the gradient of what a store or an atomic writes.
        halves_ties: As for `rules.of_operand`.
    """

    deposit: Callable[[Op, Tile], None]
    seed: Callable[[Op], Gradient] | None = None
    halves_ties: bool = True


class Reverse:
    """The gradients of one block's values. `active` has those that need one, and gains their copies."""

    def __init__(self, ends: Ends, active: set[Value]) -> None:
        self._ends, self._active, self._builder = ends, active, current().builder
        self._gradients: dict[Value, Gradient] = {}

    def add(self, value: Value, gradient: Gradient) -> None:
        """Adds to a value's gradient, that of something that the value was repeated to."""
        if value not in self._active:
            return
        gradient = rules.summed_to(gradient, value)
        if (known := self._so_far(value)) is not None:
            if known.tile._axes != gradient.tile._axes:
                known, gradient = filled(known, value.type.axes), filled(gradient, value.type.axes)
            gradient = Gradient(known.tile + gradient.tile, known.masked or gradient.masked)
        self._gradients[value] = gradient

    def run(self, ops: Sequence[Op]) -> None:
        for op in reversed(ops):
            if any(result in self._gradients for result in op.results) or self._writes(op):
                self._builder.location = op.location
                self._step(op)

    def _so_far(self, value: Value) -> Gradient | None:
        return self._gradients.get(value)

    def _writes(self, op: Op) -> bool:
        if self._ends.seed is None:
            return False
        return any(each.name in WRITES and written(each) in self._active for each in Block(ops=[op]).walk())

    def _whole(self, value: Value) -> Gradient:
        """A value's gradient as a loop or a branch can hand it on."""
        known = self._so_far(value) or Gradient(rules.zeros(value.type.axes))
        tile, masked = filled(known, value.type.axes)
        return Gradient(tile.astype(float32), masked)

    def _step(self, op: Op) -> None:
        if op.name == "if":
            self._branch(op)
        elif op.blocks:
            self._loop(op)
        elif op.name in WRITES:
            assert self._ends.seed is not None
            self.add(written(op), self._ends.seed(op))
        else:
            self._operands(op, next(self._gradients[x] for x in op.results if x in self._gradients))

    def _operands(self, op: Op, gradient: Gradient) -> None:
        if op.name == "load":
            self._ends.deposit(op, filled(gradient, op.result.type.axes).tile)
        elif op.name == THROUGH and "rounded" in op.attrs:
            self.add(op.operands[1], rules.rounded(gradient, Tile(op.operands[2]), op.attrs["rounded"]))
        elif op.name == THROUGH:
            for operand in op.operands[1:]:
                self.add(operand, gradient)
        elif (sigmoid := derivatives.sigmoid_slope(op)) is not None:
            self.add(sigmoid[0], rules.scaled(gradient, sigmoid[1]))
        else:
            for position, operand in enumerate(op.operands[:1] if op.name == "asm" else op.operands):
                if operand not in self._active:
                    continue
                if op.name not in DOTS:
                    self.add(operand, rules.of_operand(op, position, gradient, self._ends.halves_ties))
                elif position == 2:
                    self.add(operand, gradient)
                else:
                    self._product(op, position, gradient)

    def _product(self, dot: Op, position: int, gradient: Gradient) -> None:
        """A transposed operand's gradient is made the way round that it was loaded, and a dot adds to what there is."""
        value, (a, b) = dot.operands[position], rules.factors(dot, position, gradient)
        if value.op is not None and value.op.name == "transpose" and len(value.shape) == 2:
            value, a, b = value.op.operands[0], rules.swapped(b), rules.swapped(a)
        known, precision = self._so_far(value), dot.attrs["precision"]
        product = tiles.dot(a, b, None, precision)
        if known is not None and known.tile._axes == product._axes == value.type.axes:
            self._gradients[value] = Gradient(tiles.dot(a, b, known.tile, precision), known.masked or gradient.masked)
        else:
            self.add(
                value, Gradient(tiles.spread(product, tiles.meet(product._axes, value.type.axes)), gradient.masked)
            )

    def _again(self, block: Block) -> Block:
        """A copy of a block, whose values cannot be seen from outside."""
        copies: dict[Value, Value] = {}
        copy = clone_block(block, copies)
        self._active.update(new for old, new in copies.items() if old in self._active)
        return copy

    def _walk(self, walk: Reverse, op: Op, copy: Block) -> None:
        """Walks back through a copy of one of the op's blocks, and appends to it."""
        ops = list(copy.ops)
        for value, result in zip(copy.yields[op.name == "while" :], op.results, strict=True):
            if result in self._gradients:
                walk.add(value, self._gradients[result])
        walk.run(ops)
        self._builder.location = op.location

    def _branch(self, op: Op) -> None:
        """Takes the branch again."""
        builder, sides = self._builder, [(Reverse(self._ends, self._active), self._again(x)) for x in op.blocks]
        own = {copy: defined_in(copy) for _, copy in sides}
        for walk, copy in sides:
            with builder.inside(copy):
                self._walk(walk, op, copy)
        outer = list(dict.fromkeys(x for walk, copy in sides for x in walk._gradients if x not in own[copy]))
        for walk, copy in sides:
            with builder.inside(copy):
                copy.yields = [walk._whole(value).tile._value for value in outer]
        types = [Type(float32, value.type.axes) for value in outer]
        results = builder.op("if", op.operands, types, [copy for _, copy in sides], **op.attrs).results
        for value, result in zip(outer, results, strict=True):
            self.add(value, Gradient(Tile(result), True))

    def _loop(self, op: Op) -> None:
        """Each step of a sum has the gradient of the whole, so the steps run again in their own order."""
        require_sums(op, self._active)
        builder, copy = self._builder, self._again(op.blocks[0])
        self._active.difference_update(copy.params)
        step = _Step(self._ends, self._active, defined_in(copy))
        with builder.inside(copy):
            self._walk(step, op, copy)
            updates = [step._whole(value) for value in step.carried]
        initial = [self._whole(value) for value in step.carried]
        copy.params += step.carried.values()
        copy.yields += [update.tile._value for update in updates]
        operands = [*op.operands, *(each.tile._value for each in initial)]
        results = builder.op(op.name, operands, [value.type for value in operands[1:]], [copy], **op.attrs).results
        for value, result, *both in zip(step.carried, results[len(op.results) :], initial, updates, strict=True):
            self._gradients[value] = Gradient(Tile(result), any(each.masked for each in both))
        for value, result in zip(op.operands[1:], op.results, strict=True):
            if result in self._gradients:
                self.add(value, self._gradients[result])


class _Step(Reverse):
    """One step of a loop, which carries the gradient of each value that gets one and is not its `own`."""

    def __init__(self, ends: Ends, active: set[Value], own: set[Value]) -> None:
        super().__init__(ends, active)
        self._own = own
        self.carried: dict[Value, Value] = {}

    def _so_far(self, value: Value) -> Gradient | None:
        if value not in self._gradients and value not in self._own:
            self.carried[value] = Value(Type(float32, value.type.axes), name=value.name and f"d{value.name}")
            self._gradients[value] = Gradient(Tile(self.carried[value]))
        return self._gradients.get(value)
