"""Rewrites a loop that keeps a running maximum or minimum into loops whose gradients pass through sums alone.

The loop as it was gives the values. A second finds how many elements tie for the extremum, and a third sums those,
which takes the extremum's gradient. The last has the loop's own sums and its writes. An online softmax's sums are there
taken against the final maximum, so that none is rescaled.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Container, Mapping, Sequence
from typing import Any, NamedTuple

from pantile.ir.core import UNIT, Block, Op, Value
from pantile.ir.dtypes import float32, int32, limits
from pantile.ir.flow import closure
from pantile.ir.rewrite import blocks, users
from pantile.language import maths, tiles
from pantile.language.autodiff import shifts
from pantile.language.autodiff.activity import WRITES, NotDerivable, defined_in, needs
from pantile.language.autodiff.replay import Replay, through
from pantile.language.tiles import Tile, as_tile, select


class Rewritten(NamedTuple):
    """What stands for the loop's results. `roles` has each result of the new loops: whose it is, and what for."""

    results: list[Value]
    roles: dict[Value, tuple[int, str]]


class _Extremum(NamedTuple):
    """A carried value that `update` joins with the extremum of `elements` along `axes`."""

    position: int
    update: Op
    elements: Value
    axes: tuple[int, ...]


def _extremum(loop: Op, position: int) -> _Extremum | None:
    (body,) = loop.blocks
    param, update = body.params[position + 1], body.yields[position].op
    if update is not None and update.name == "pad" and update.operands[1] is param:
        update = update.operands[0].op
    if update is None or update.name not in ("maximum", "minimum") or update.operands.count(param) != 1:
        return None
    term = elements = update.operands[update.operands[0] is param]
    if elements.op is not None and elements.op.name == "reshape":
        elements = elements.op.operands[0]
    fits, axes = _lengths(elements) == _lengths(term) == _lengths(param), []
    while (
        fits and elements.op is not None and elements.op.name == "reduce" and elements.op.attrs["kind"] == update.name
    ):
        axes.append(elements.op.attrs["axis"])
        elements = elements.op.operands[0]
    return _Extremum(position, update, elements if axes else term, tuple(sorted(axes)))


def _lengths(value: Value) -> list[int]:
    return [axis.size for axis in value.type.axes if axis != UNIT]


def _is_private(loop: Op, extremum: _Extremum, active: Container[Value]) -> bool:
    """Whether no gradient passes through the running extremum on its way to anything else."""
    (body,), used = loop.blocks, users(loop.blocks[0])
    own = {body.params[extremum.position + 1], extremum.update.result, body.yields[extremum.position]}
    others = [user for value in own for user in used[value] if user is not body]
    return all(
        isinstance(user, Op) and user.name not in WRITES and all(x in own or x not in active for x in user.results)
        for user in others
    )


def is_plain_extremum(loop: Op, position: int, kind: str) -> bool:
    """Whether a carried value is a running extremum of this kind that nothing else in a step reads."""
    found = _extremum(loop, position)
    return found is not None and found.update.name == kind and _is_private(loop, found, defined_in(loop.blocks[0]))


def _rescalings(loop: Op, extremum: _Extremum, others: Container[int]) -> dict[int, Op] | None:
    """For each sum that is kept relative to the running extremum, the product that moves it to the new one.

    None if anything else but the `others` among the carried values changes with the running extremum.
    """
    (body,) = loop.blocks
    old, new = body.params[extremum.position + 1], extremum.update.result
    given = {old: shifts.moved(old, "old"), new: shifts.moved(new, "new")}
    first, used, found = shifts.Shifts(given), users(body), {}
    first.run(body.ops)
    expected = dict.fromkeys(range(len(body.yields)), shifts.SAME)
    for position, param in enumerate(body.params[1:]):
        product = next((op for op in used[param] if isinstance(op, Op) and op.name == "mul"), None)
        factor = first.of(product.operands[product.operands[0] is param]) if product else shifts.SAME
        if product is not None and (forms := shifts.rescaled(factor)) is not None:
            found[position], (given[param], expected[position]) = product, forms
    second = shifts.Shifts(given)
    second.run(body.ops)
    forms_after = {position: second.of(value) for position, value in enumerate(body.yields) if position not in others}
    holds = all(form.agrees(expected[i]) if i in found else not form.moves for i, form in forms_after.items())
    return found if holds and not second.writes_move else None


def rewrite(replay: Replay, loop: Op, attrs: Mapping[str, Any], active: Container[Value]) -> Rewritten | None:
    """Builds the loops. Gives None, and builds nothing, if no gradient passes through an extremum or what it scales."""
    (body,) = loop.blocks
    places = {i for i, result in enumerate(loop.results) if result in active or body.params[i + 1] in active}
    candidates = [each for i in range(len(loop.results)) if places and (each := _extremum(loop, i)) is not None]
    extrema: dict[_Extremum, dict[int, Op] | None] = {}
    for each in candidates:
        if each.position in places and _is_private(loop, each, active):
            extrema[each] = None
        elif (found := _rescalings(loop, each, [other.position for other in candidates])) is not None:
            extrema.update({each: found} if places & {each.position, *found} else {})
    return _Loops(replay, loop, attrs).build(extrema, places) if extrema else None


class _Loops:
    def __init__(self, replay: Replay, loop: Op, attrs: Mapping[str, Any]) -> None:
        self._replay, self._loop, self._attrs = replay, loop, attrs
        self._count, *self._initial = replay.mapped(loop.operands)
        self._roles: dict[Value, tuple[int, str]] = {}

    def build(self, extrema: Mapping[_Extremum, dict[int, Op] | None], active: Container[int]) -> Rewritten:
        values = [through(value) for value in self._again("")]
        finals = {each.position: values[each.position] for each in extrema}
        for each in (each for each in extrema if each.position in active):
            ties = _Ties(self._replay, each, self._attrs.get("dim"), Tile(self._initial[each.position]))
            found = self._again(f"ties of {each.position}", ties.start(), ties.step)
            ties.settle(*(Tile(through(value)) for value in found))
            (total,) = self._again(f"hits of {each.position}", [ties.first_total()], ties.gather)
            mean = Tile(total) / maths.maximum(ties.count, 1)
            finals[each.position] = through(values[each.position], mean._value, extremum=True)
        online = {each: products for each, products in extrema.items() if products is not None}
        for each, products in online.items():
            self._start_from_final(each, products, finals[each.position])
        sums = self._again("sums")
        self._replay.replaced.clear()
        results = [finals.get(i) or through(value, sums[i]) for i, value in enumerate(values)]
        return Rewritten(results, self._roles)

    def _start_from_final(self, extremum: _Extremum, products: Mapping[int, Op], final: Value) -> None:
        """Makes the next loop take the final extremum for the running one, with its sums moved there beforehand."""
        replay, (body,) = self._replay, self._loop.blocks
        old, new = body.params[extremum.position + 1], extremum.update.result
        for position, product in products.items():
            param, first = body.params[position + 1], self._initial[position]
            if shifts.Shifts({}).of(first) != shifts.ZERO:
                factor = _between(body, product.result, {old, new, param})
                if factor is None:
                    raise NotDerivable("a sum that is rescaled like this must start from zeros", product.location)
                replay.values.update({old: self._initial[extremum.position], new: final, param: first})
                replay.run(factor)
                self._initial[position] = _kept(Tile(replay.values[product.result]), Tile(first))._value
            replay.replaced[product.result] = lambda param=param: replay.values[param]  # type: ignore[misc]
        replay.replaced[new] = lambda: final
        self._initial[extremum.position] = final

    def _again(
        self, role: str, more: Sequence[Tile] = (), step: Callable[..., list[Tile]] | None = None
    ) -> list[Value]:
        """The loop once more. With `step(number, *more)`, which follows each step, it gives only those results."""
        replay, builder, own = self._replay, self._replay.builder, len(self._initial)
        falls = "sweep" in self._attrs and self._attrs["sweep"].falls

        def body(index: Value, *params: Value) -> list[Value]:
            yields = replay.inline(self._loop.blocks[0], [index, *params[:own]])
            builder.location = self._loop.location
            number = Tile(self._count) - 1 - Tile(index) if falls else Tile(index)
            return [*yields, *(tile._value for tile in (step(number, *map(Tile, params[own:])) if step else ()))]

        results = builder.loop(self._count, [*self._initial, *(tile._value for tile in more)], body, **self._attrs)
        if role != "sums":
            for block in blocks(builder.block.ops[-1].blocks[0]):
                block.ops = [op for op in block.ops if op.name not in WRITES]
        self._roles.update((result, (0, f"{role}, {i}") if role else (i, "")) for i, result in enumerate(results))
        return results[own:] if step else results


def _between(body: Block, value: Value, given: Collection[Value]) -> list[Op] | None:
    """The ops of a step that compute a value from those given, or None if it needs other parameters."""
    before = closure([value], lambda each: needs(each.op) if each.op and each not in given else ())
    if any(param in before and param not in given for param in body.params):
        return None
    return [op for op in body.ops if any(result in before and result not in given for result in op.results)]


class _Ties:
    """The elements that equal an extremum.

    Another kernel may round them differently, so the first is also known by its place in the order of the steps.
    """

    def __init__(self, replay: Replay, extremum: _Extremum, dim: str | None, initial: Tile) -> None:
        self._replay, self.extremum, self._dim, self._initial = replay, extremum, dim, initial
        self.best, self.count, self.first = self.start()

    def start(self) -> list[Tile]:
        """A constant to start from takes no share."""
        source = self._initial._value
        source = source.op.operands[0] if source.op is not None and source.op.name == "broadcast" else source
        numbers = (int(source.constant is None), -1)
        return [self._initial, *(tiles.spread(as_tile(number), self._initial._axes) for number in numbers)]

    def settle(self, best: Tile, count: Tile, first: Tile) -> None:
        self.best, self.count, self.first = best, count, first

    def step(self, number: Tile, best: Tile, count: Tile, first: Tile) -> list[Tile]:
        kind, x = self.extremum.update.name, self._elements()
        peak = self._reduced(kind, x)
        hits = x == peak
        here = self._reduced("add", hits.astype(int32))
        place = self._reduced("minimum", select(hits, self._places(number), limits(int32)[1]))
        peak, here, place = (self._like(each, best) for each in (peak, here, place))
        new = tiles.binary(kind, best, peak)
        total = select(best == new, count, 0) + select(peak == new, here, 0)
        return [_kept(new, best), _kept(total, count), _kept(select(best == new, first, place), first)]

    def first_total(self) -> Tile:
        return _kept(select(self._initial == self.best, self._initial, 0.0), self._initial)

    def gather(self, number: Tile, total: Tile) -> list[Tile]:
        x = self._elements()
        best, first = (self._like(each, self._reduced("add", x)) for each in (self.best, self.first))
        chosen = select((x == best) | (self._places(number) == first), x, 0.0)
        return [_kept(total + self._like(self._reduced("add", chosen), total), total)]

    def _elements(self) -> Tile:
        return Tile(self._replay.values[self.extremum.elements]).astype(float32)

    def _reduced(self, kind: str, tile: Tile) -> Tile:
        for axis in reversed(self.extremum.axes):
            tile = tiles.reduced(kind, tile, axis)
        return tile

    def _like(self, tile: Tile, model: Tile) -> Tile:
        """With axes of one element put in or taken out, as the model has them."""
        if not self.extremum.axes:
            return tile
        own = iter(axis for axis in tile._axes if axis != UNIT)
        return tiles.reshaped(tile, [axis if axis == UNIT else next(own) for axis in model._axes])

    def _places(self, number: Tile) -> Tile:
        """The axis that the steps cut counts slowest, so that no tile size changes an element's place."""
        x = self._elements()
        order = sorted(self.extremum.axes, key=lambda axis: x._axes[axis].name != self._dim)
        place = number.astype(int32) * math.prod(x.shape[axis] for axis in order)
        for rank, axis in enumerate(order):
            place += tiles.positions(x, axis) * math.prod(x.shape[later] for later in order[rank + 1 :])
        return place.astype(int32)


def _kept(new: Tile, old: Tile) -> Tile:
    """A carried tile's next value, which stays as it was where the update is not live."""
    if any(own.extent not in (None, axis.extent) for own, axis in zip(new._axes, old._axes, strict=False)):
        return tiles.derived("pad", [new, old], old._axes)
    return tiles.spread(new, old._axes)
