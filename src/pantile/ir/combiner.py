"""The function of an associative scan or reduction, as an attribute of its op."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from pantile.ir.dtypes import DType

T = TypeVar("T")


class Step(NamedTuple):
    """An elementwise op on earlier values, or a "constant" with its `value`."""

    name: str
    operands: tuple[int, ...]
    dtype: DType
    value: bool | int | float | None = None


@dataclass(frozen=True)
class Combiner:
    """Straight-line scalar code.

    Values are numbered in this order: the members of the earlier element, those of the later one, the op's scalar
    operands, and the results of `steps`. `results` has a value for each member.
    """

    steps: tuple[Step, ...]
    results: tuple[int, ...]

    @staticmethod
    def of(name: str, dtype: DType) -> Combiner:
        """One binary op."""
        return Combiner((Step(name, (0, 1), dtype),), (2,))

    @property
    def members(self) -> int:
        return len(self.results)

    def evaluate(self, inputs: Sequence[T], apply: Callable[[Step, list[T]], T]) -> list[T]:
        values = list(inputs)
        for step in self.steps:
            values.append(apply(step, [values[number] for number in step.operands]))
        return [values[number] for number in self.results]
