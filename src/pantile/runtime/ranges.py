"""Plans that hold for a range of sizes, so that a call at a new length runs no host code.

Calls that differ only in sizes and strides are a `Family`. Those that have differed so far are made symbolic, and each
recording gives a function from all of them to a plan that is ready, under guards. Where a guard fails, what it found
leads to the next function to try.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from pantile.ir.symbolic import Tape, example
from pantile.runtime.array import Array, Memory
from pantile.runtime.lengths import Lengths
from pantile.runtime.recorder import Plan

T = TypeVar("T")

_MOST = 512  # recordings of a family
_CREDIT = 48  # recordings that may be made beyond one for each that has served a call
_FAILURES = 4


class _Range(NamedTuple):
    make: Callable[[Sequence[int]], Any]
    others: dict[Hashable, _Range]


class Family(Generic[T]):
    """`first` are the sizes and strides of its first call, of which so many are `leading` axes of its first tensor."""

    def __init__(self, first: Sequence[int], leading: int = 0) -> None:
        self.lengths = Lengths(leading)
        self._first, self._free = first, [False] * len(first)
        self._ranges: dict[Hashable, _Range] = {}
        self._count, self._credit, self._failures = 0, _CREDIT, 0

    def find(self, numbers: Sequence[int]) -> T | None:
        """What a recording for other sizes gives for these, if one holds."""
        found, ranges = None, self._ranges
        while (next_ := ranges.get(found)) is not None:
            make, ranges = next_
            if type(found := make(numbers)) is not tuple:
                self._credit += 1
                return found  # type: ignore[no-any-return]
        return None

    def forget(self) -> None:
        self._ranges, self._count = {}, 0

    def learn(self, numbers: Sequence[int], seen: object, run: Callable[[Sequence[int]], tuple[object, T]]) -> None:
        """Runs on symbols what has just given `seen` for these numbers. `run` must give the same, and then a result.

        That first run has filled every cache on the way, so none is left holding a symbol.
        """
        free = [was or old != new for was, old, new in zip(self._free, self._first, numbers, strict=True)]
        if free != self._free:
            self._free = free
            self.forget()
        if not any(free) or self._count >= _MOST or self._credit <= 0 or self._failures >= _FAILURES:
            return
        found, ranges = None, self._ranges
        while (next_ := ranges.get(found)) is not None:
            make, ranges = next_
            if type(found := make(numbers)) is not tuple:
                return
        tape = Tape(numbers, free)
        try:
            with tape.recording():
                again, result = run(tape.inputs)
                make = tape.function(result)
            is_same = _outline(again) == _outline(seen)
        except Exception:  # host code may do with a size what only a real integer allows
            is_same = False
        if is_same:
            ranges[found] = _Range(make, {})
        self._count, self._credit, self._failures = self._count + 1, self._credit - 1, self._failures + (not is_same)


def _outline(seen: object) -> Any:
    """With plain numbers, and of a plan all that its replay takes."""
    numbers: dict[Memory, int] = {}
    written = seen.written if isinstance(seen, Plan) else set()

    def plain(value: Any) -> Any:
        if isinstance(value, Array):
            memory = value.memory
            number = numbers.setdefault(memory, len(numbers))
            owner = number, memory.position, memory.dtype, memory.shape, memory.zeroed, memory in written
            return plain((*owner, value.offset, value.shape, value.strides))
        if isinstance(value, tuple | list | dict):
            return [*map(plain, value.items() if isinstance(value, dict) else value)]
        return example(value)

    return plain([seen.steps, seen.results] if isinstance(seen, Plan) else seen)
