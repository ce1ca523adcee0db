"""Recognises, by algebra, the values that a loop only accumulates, so that runs of its steps can be combined.

Each value in a step that depends on a carried one has a form. A sum is only added to. An extreme, such as a running
max m, is only compared. In an online softmax the sum stands for `sum * exp(rate * m)`: a step multiplies it by
`exp(rate * (old m - new m))`, and every term that it adds has the factor `exp(-rate * new m)`.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from pantile.compiler.analysis.algebra import Algebra, Use, long_axes, number_of
from pantile.compiler.analysis.forms import (
    Axes,
    Either,
    Extreme,
    Form,
    Pick,
    Rate,
    Shift,
    Sum,
    add,
    choice_keys,
    on_path,
    scaled,
)
from pantile.ir.core import Block, Op, Value
from pantile.ir.dead_code import lasts
from pantile.ir.flow import extents
from pantile.ir.program import Program
from pantile.ir.rewrite import inputs

_MOST_CHOICES = 6
_HUGE = 1e20


class Rule(NamedTuple):
    """How the partials of a carried value are combined.

    Attributes:
        kind: An element-wise op, or "pick" for the partial of the first part whose leader is the best.
        leader: The place, among the carried values, of the extreme that picks it or rescales it.
        axes, rate: Of a rescaled sum. Each part's weight is `exp(rate * (its leader - the combined leader))`.
    """

    kind: str
    leader: int | None = None
    axes: Axes = ()
    rate: Rate | None = None


def recognise(program: Program, loop: Op, known: int = 0) -> tuple[list[Rule], list[Use]]:
    """A rule for each value that a `for` carries but the last `known`. Raises Doubtful if one has none."""
    algebra = _Step(program, loop, range(len(loop.results) - known))
    return [*algebra.rules().values()], algebra.uses


class _Step(Algebra):
    """Follows a whole step, and finds the rules in what it yields."""

    def rules(self) -> dict[int, Rule]:
        self.block(self.body)
        self.op = self.loop
        ends = {place: self.forms.get(value) for place, value in enumerate(self.body.yields)}
        for place, form in ends.items():
            if (form is None) == (place in self.places):
                raise self.doubt(place)
        ends = {place: ends[place] for place in self.places}
        keys = [*set().union(*map(choice_keys, ends.values()))]
        if len(keys) > _MOST_CHOICES:
            raise self.doubt(next(place for place, form in ends.items() if isinstance(form, Either)))
        choices = (dict(zip(keys, each, strict=True)) for each in itertools.product((True, False), repeat=len(keys)))
        paths = [{place: on_path(form, taken) for place, form in ends.items()} for taken in choices]
        return {place: self.rule(place, paths) for place in self.places}

    def rule(self, place: int, paths: Sequence[Mapping[int, Form]]) -> Rule:
        """The one that holds on every path. Where a value stays as it is, so must its leader."""
        found = [self.rule_on(place, path) for path in paths]
        rule = next(filter(None, found), None)
        if rule is None or any(each not in (None, rule) for each in found):
            raise self.doubt(place)
        for each, path in zip(found, paths, strict=True):
            if each is None and rule.leader is not None and self.rule_on(rule.leader, path) is not None:
                raise self.doubt(place)
        return rule

    def rule_on(self, place: int, path: Mapping[int, Form]) -> Rule | None:
        """None if the value stays as it is."""
        params = self.body.params[1:]
        match form := path[place]:
            case Extreme() if (form.place, form.axes) == (place, long_axes(params[place])):
                return Rule(self.kinds[place]) if form.update else None
            case Sum(scale=None, shift=None) if form.place == place:
                return Rule("add") if form.adds else None
            case Sum(scale=Shift() as scale) if form.place == place and scale.old == -scale.new != 0:
                leader = path[scale.place]
                rescaled = not form.adds or form.shift == replace(scale, old=0)
                ordered = list(scale.axes) == sorted(scale.axes)
                if rescaled and ordered and isinstance(leader, Extreme) and self.stands_for(scale.update, leader):
                    return Rule("add", scale.place, scale.axes, scale.rate.times(Rate(scale.old)))
            case Pick(better=better) if form.place == place and better.strict:
                leader, at = path[better.extreme.place], better.extreme.place
                aligned = params[at].type.axes == params[place].type.axes and better.extreme.axes == long_axes(
                    params[at]
                )
                if (
                    aligned
                    and isinstance(leader, Extreme)
                    and (leader.source, self.kinds.get(at)) == (better.source, better.kind)
                ):
                    return Rule("pick", at)
        raise self.doubt(place)

    def stands_for(self, value: Value | None, leader: Extreme) -> bool:
        """Whether it is the leader's update, or that held to a huge bound, past which every weight is 0."""
        if value is None or value is leader.update or value.op is None:
            return value is leader.update
        side = 1 if self.kinds[leader.place] == "minimum" else -1
        is_bound = any(side * (number_of(x) or 0) > _HUGE for x in value.op.operands)
        updates = [form.update for form in map(self.forms.get, value.op.operands) if isinstance(form, Extreme)]
        return value.op.name == self.kinds[leader.place] and is_bound and updates == [leader.update] != [None]

    def block(self, block: Block) -> None:
        for op in block.ops:
            self.op = op
            if any(self.forms.get(extent) for value in op.results for extent in extents(value)):
                raise self.doubt(next(iter(self.places)))
            if not any(map(self.forms.get, inputs(op))):
                continue
            if op.name == "if":
                self.branch(op)
            elif op.name == "for":
                self.inner_loop(op)
            elif len(op.results) == 1 and (form := self.form(op, [*map(self.forms.get, op.operands)])):
                self.forms[op.result] = form
            else:
                raise self.doubt()

    def branch(self, op: Op) -> None:
        (condition,), (then, otherwise) = op.operands, op.blocks
        if self.forms.get(condition) and any(lasts(each.name) for each in Block(ops=[op]).walk()):
            raise self.doubt()
        self.block(then)
        self.block(otherwise)
        self.op = op
        for result, a, b in zip(op.results, then.yields, otherwise.yields, strict=True):
            if any(map(self.forms.get, (condition, a, b))):
                if (form := self.choose(condition, a, b, result)) is None:
                    raise self.doubt()
                self.forms[result] = form

    def inner_loop(self, op: Op) -> None:
        """It accumulates into the same values, by rules of its own."""
        given = {place: self.forms[x] for place, x in enumerate(op.operands[1:]) if x in self.forms}
        used = {*op.operands[:1], *op.blocks[0].yields}.union(*map(inputs, op.blocks[0].ops))
        if any(map(self.forms.get, used)):
            raise self.doubt()
        inner = _Step(self.program, op, given)
        rules = inner.rules()
        for place, rule in rules.items():
            form: Form = None
            if rule.kind == "add" and rule.leader is None:
                form = add(given[place], None)
            elif rule.leader is None:
                form = self.update(given[place], rule.kind, op.results[place], None)
            elif isinstance(leader := given[rule.leader], Extreme) and isinstance(own := given[place], Sum):
                untouched = not (own.scale or own.adds) and leader.update is None
                if untouched and rule.rate and all(self.is_invariant(x) for x, _ in rule.rate.factors):
                    scale = scaled(Shift(leader.place, rule.axes, Rate(), 1, -1, op.results[rule.leader]), rule.rate)
                    form = replace(own, scale=scale, adds=True, shift=replace(scale, old=0))
            if form is None:
                raise self.doubt()
            self.forms[op.results[place]] = form
        outer = {place: form.place for place, form in given.items() if isinstance(form, Extreme)}
        self.uses += [use._replace(place=outer[use.place]) for use in inner.uses]
