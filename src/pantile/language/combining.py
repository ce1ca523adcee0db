"""Scans and reductions by a function of the kernel's own, which is traced on single elements."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from pantile.ir.combiner import Combiner, Step
from pantile.ir.core import UNIT, Axis, Block, Op, Type, Value
from pantile.ir.dead_code import lasts
from pantile.ir.dtypes import DType
from pantile.ir.errors import CompileError
from pantile.ir.ops import OPS
from pantile.ir.rewrite import inputs
from pantile.language import tiles
from pantile.language.context import current, error, tile_level
from pantile.language.origins import Blame, origin_of, plain
from pantile.language.promotion import common
from pantile.language.tiles import Tile, as_tile, axis_of, kind_of, static

Tiles = TypeVar("Tiles", bound=Tile | tuple[Any, ...])


def scan(f: Callable[[Tiles, Tiles], Tiles], xs: Tiles, axis: int, *, reverse: bool = False) -> Tiles:
    """The inclusive running combination of the live elements along an axis, by an associative `f(earlier, later)`.

    `xs` is a tile, or a tuple of tiles that broadcast, and f takes and gives single elements in the same form. It
    need not commute, and needs no identity. With `reverse` the scan starts at the last live element, and `earlier`
    is the side that it came from.
    """
    members = _members("scan", xs)
    axes, axis = members[0]._axes, axis_of(members[0], axis)
    current().note(origin_of(axes[axis]), Blame.REDUCED, "this scan restarts in each tile of {}")
    attrs = {"axis": axis, "reverse": bool(static(reverse, "reverse"))}
    return _like(xs, _combine("scan", f, xs, members, axes, attrs))


def reduce(f: Callable[[Tiles, Tiles], Tiles], xs: Tiles, axis: int, keepdims: bool = False) -> Tiles:
    """The live elements along an axis, combined in order by f as for `scan`; 0 if there are none."""
    members = _members("reduce", xs)
    axes, axis = members[0]._axes, axis_of(members[0], axis)
    current().note(origin_of(axes[axis]), Blame.REDUCED, "this reduction sees one tile of {}")
    before, after = axes[:axis], axes[axis + 1 :]
    totals = _combine("reduce", f, xs, members, (*before, UNIT, *after), {"axis": axis})
    return _like(xs, totals if keepdims else [tiles.reshaped(total, (*before, *after)) for total in totals])


def _members(what: str, xs: Any) -> list[Tile]:
    """The tiles, broadcast to the same axes."""
    tile_level(what)
    given = tiles.aligned([as_tile(x) for x in (xs if isinstance(xs, tuple | list) else [xs])])
    if not any(x.ndim for x in given):
        raise error(f"{what} needs a tile, or a tuple with at least one, got {xs!r}")
    axes = tiles.meet(*(x._axes for x in given))
    return [tiles.spread(x, axes) for x in given]


def _like(xs: Tiles, members: Sequence[Tile]) -> Tiles:
    """The members in the form of `xs`: one tile, a tuple, or a NamedTuple."""
    made: Any = getattr(type(xs), "_make", tuple)(members) if isinstance(xs, tuple | list) else members[0]
    return made  # type: ignore[no-any-return]


def _combine(
    what: str, f: Any, xs: Any, members: list[Tile], axes: Sequence[Axis], attrs: dict[str, Any]
) -> list[Tile]:
    """As in a loop, each member takes a dtype that holds both it and what f makes of it."""
    if not callable(f):
        raise error(f"{what} needs a function f(earlier, later) as its first argument, got {f!r}")
    dtypes = [member.dtype for member in members]
    block = _trace(what, f, xs, dtypes)
    while (wider := [x.dtype for x in block.yields]) != dtypes:
        dtypes, block = wider, _trace(what, f, xs, wider)
    combiner, scalars = _Flattener(what, block).run()
    operands = [*(member.astype(dtype)._value for member, dtype in zip(members, dtypes, strict=True)), *scalars]
    types = [Type(dtype, plain(axes)) for dtype in dtypes]
    op = current().builder.op(f"associative_{what}", operands, types, combine=combiner, **attrs)
    return [Tile(result, axes=axes) for result in op.results]


def _trace(what: str, f: Any, xs: Any, dtypes: list[DType]) -> Block:
    context, count = current(), len(dtypes)
    builder, location = context.builder, context.builder.location
    with builder.inside(Block([Value(Type(dtype)) for dtype in dtypes * 2])) as block:
        elements = [Tile(param) for param in block.params]
        given = context.call(f, _like(xs, elements[:count]), _like(xs, elements[count:]))
        builder.location = location
        several = isinstance(xs, tuple | list)
        results = list(given) if isinstance(given, tuple | list) else [given]
        if given is None or several != isinstance(given, tuple | list) or len(results) != count:
            form = f"a tuple of {count}" if several else "one value"
            raise error(f"the function of {what} must return {form}, as it is given, but returns {given!r}")
        for dtype, result in zip(dtypes, results, strict=True):
            block.yields.append(as_tile(result, common([dtype, kind_of(result)]))._value)
    return block


class _Flattener:
    """Makes straight-line code of a traced function. What does not depend on the elements moves out of it."""

    def __init__(self, what: str, block: Block) -> None:
        self.what, self.block = what, block
        self.varying = set(block.params)
        self.ops: list[Op] = []

    def run(self) -> tuple[Combiner, list[Value]]:
        self._walk(self.block)
        used = dict.fromkeys([*(x for op in self.ops for x in op.operands), *self.block.yields])
        if any(x.shape for x in used):
            raise error(self._captured())
        constants = [x for x in used if x.constant is not None]
        scalars = [x for x in used if x not in self.varying and x.constant is None]
        values = [*self.block.params, *scalars, *constants, *(op.result for op in self.ops)]
        numbers = {value: number for number, value in enumerate(values)}
        steps = [Step("constant", (), x.dtype, x.constant) for x in constants]
        steps += [Step(op.name, tuple(numbers[x] for x in op.operands), op.result.dtype) for op in self.ops]
        return Combiner(tuple(steps), tuple(numbers[x] for x in self.block.yields)), scalars

    def _captured(self) -> str:
        return f"the function of {self.what} works on single elements, so it cannot use a tile; pass that among xs"

    def _walk(self, block: Block) -> None:
        for op in block.ops:
            if any(lasts(each.name) for each in Block(ops=[op]).walk()):
                problem = f"the function of {self.what} runs in no fixed order, so it cannot write, print or check"
                raise CompileError(problem, op.location)
            if self.varying.isdisjoint(inputs(op)):
                current().builder.block.ops.append(op)
                continue
            self.varying.update(op.results)
            if any(x.shape for x in (*op.operands, *op.results)):
                raise CompileError(self._captured(), op.location)
            if op.name == "if":
                for side in op.blocks:
                    self._walk(side)
                choices = zip(op.results, *(side.yields for side in op.blocks), strict=True)
                self.ops += [Op("where", [op.operands[0], a, b], {}, [result]) for result, a, b in choices]
            elif OPS[op.name].elementwise and not op.attrs:
                self.ops.append(op)
            else:
                found = "a run-time loop; use pt.unroll" if op.blocks else op.name
                problem = f"the function of {self.what} may only do arithmetic on its arguments, not {found}"
                raise CompileError(problem, op.location)
