"""How much the last bits of each float matter to what a kernel writes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from functools import cached_property

from pantile.compiler.analysis.softmax import number
from pantile.ir.core import Op, Value
from pantile.ir.dead_code import lasts
from pantile.ir.flow import Flow, closure, controls
from pantile.ir.ops.tile import DOTS
from pantile.ir.program import Program

_FUNCTIONS = ("exp", "exp2", "expm1", "log", "log2", "log1p", "pow", "rsqrt", "reciprocal", "tanh", "fast_tanh", "erf")
_ROUNDINGS = ("floor", "ceil", "round_even")
_STEPS = ("eq", "ne", "lt", "le", "gt", "ge", *_ROUNDINGS, "sort", "associative_scan", "associative_reduce")
_POLES = {"log": 0, "log2": 0, "sqrt": 0, "rsqrt": 0, "reciprocal": 0, "pow": 0, "div": 1}  # and which operand


def _is_sum(op: Op) -> bool:
    return op.name in DOTS or (op.name == "reduce" and op.attrs["kind"] == "add")


def _narrows(op: Op) -> bool:
    return op.name == "cast" and op.result.dtype.is_float and op.result.dtype.is_narrow


class Precision:
    """Each set is worked out when it is first asked for."""

    def __init__(self, program: Program) -> None:
        self._sources, self._ops = Flow(program.body).sources, list(program.body.walk())

    def _before(self, roots: Iterable[Value], stops: Callable[[Op], bool]) -> set[Value]:
        return closure(roots, lambda x: () if x.op and stops(x.op) else self._sources.get(x, ()))

    def _after(self, names: Iterable[str], stops: Callable[[Op], bool]) -> set[Value]:
        """The floats that are computed from the results of such ops."""
        following: dict[Value, list[Value]] = {}
        for value, sources in self._sources.items():
            for source in sources if value.dtype.is_float and not (value.op and stops(value.op)) else ():
                following.setdefault(source, []).append(value)
        return closure((x for op in self._ops if op.name in names for x in op.results), lambda x: following.get(x, ()))

    @cached_property
    def inexact(self) -> set[Value]:
        """What comes from a function that is not correctly rounded, so that its last bits vary between chips."""
        return self._after(_FUNCTIONS, lambda op: op.name in _ROUNDINGS)

    @cached_property
    def from_reductions(self) -> set[Value]:
        return self._after(("reduce",), lambda op: False)

    @cached_property
    def from_dots(self) -> set[Value]:
        return self._after(("dot",), lambda op: False)

    @cached_property
    def fine(self) -> set[Value]:
        """What is written without first being rounded to 16 bits or fewer."""
        return self._before(self._written, _narrows)

    @cached_property
    def exposed(self) -> set[Value]:
        """What is written without first going through an inexact function."""
        return self._before(self._written, lambda op: op.name in _FUNCTIONS)

    @cached_property
    def _written(self) -> list[Value]:
        written = [x for op in self._ops if lasts(op.name) for x in op.operands]
        return [*written, *controls(*(op for op in self._ops if op.blocks))]

    @cached_property
    def _tested(self) -> list[Value]:
        """What is rounded to a whole number or compared, other than with an infinity or with itself."""
        tests = [op for op in self._ops if op.name in _STEPS and len(set(op.operands)) == len(op.operands)]
        return [x for op in tests if not any(math.isinf(number(x) or 0) for x in op.operands) for x in op.operands]

    @cached_property
    def compared(self) -> set[Value]:
        """What reaches a comparison without being summed. Two copies of it must then have the same bits."""
        return self._before(self._tested, self._sums)

    @cached_property
    def near_poles(self) -> set[Value]:
        """What reaches a logarithm, a root, a divisor or a comparison without being summed: a tiny number is not 0."""
        poles = [op.operands[_POLES[op.name]] for op in self._ops if op.name in _POLES]
        return self._before(poles, self._sums) | self.compared

    @cached_property
    def near_steps(self) -> set[Value]:
        """What is compared, or converted to an integer or to 8 bits, where an exact tie is not rare."""
        casts = (op for op in self._ops if op.name == "cast")
        coarse = [op.operands[0] for op in casts if not op.result.dtype.is_float or op.result.dtype.bytes == 1]
        return self._before(coarse, self._sums) | self.compared

    @staticmethod
    def _sums(op: Op) -> bool:
        """A sum is taken to have a term that is not tiny, so what rescales a running one does not count either."""
        if _is_sum(op):
            return True
        for term in op.operands if op.name == "add" else ():
            while term.op is not None and term.op.name == "reshape":
                term = term.op.operands[0]
            if term.op is not None and _is_sum(term.op):
                return True
        return False
