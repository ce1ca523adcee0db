"""Guesses, from the sizes of calls that differ only in a length, those of the calls to come."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence

_REMEMBERED = 32  # calls
_MOST_TRIED = 4096
_STEPS = 16  # in an octave, as the scheduler rounds sizes
_FINEST = 8
_ROUND = 16  # a model's own sizes are multiples of it

_Line = tuple[tuple[int, int], ...]
"""Each of a call's numbers, as a constant and a multiple of the length."""


class Lengths:
    """Of one family of calls. A length is among the first `leading` of a call's numbers."""

    def __init__(self, leading: int) -> None:
        self._leading = leading
        self._seen: deque[Sequence[int]] = deque(maxlen=_REMEMBERED)
        self.tried: set[tuple[int, ...]] = set()

    def around(self, numbers: Sequence[int]) -> Iterator[tuple[int, ...]] | None:
        """The numbers of likely calls that are not `tried`, or None if this is like no earlier one."""
        earlier = [*reversed(self._seen)]
        self._seen.append(numbers)
        for other in earlier:
            if found := self._line(numbers, other):
                if len(self.tried) >= _MOST_TRIED:
                    self.tried.clear()
                return (each for each in _along(*found) if each not in self.tried)
        return None

    def suspected(self, numbers: Sequence[int]) -> Iterator[tuple[int, ...]] | None:
        """The same from one call alone, if it has a size that is long and uneven."""
        length = next((size for size in numbers[: self._leading] if size > 4 * _ROUND and size % _ROUND), None)
        if length is None:
            return None
        return _along(tuple((0, x // length) if x % length == 0 else (x, 0) for x in numbers), length)

    def _line(self, first: Sequence[int], second: Sequence[int]) -> tuple[_Line, int] | None:
        """The one through two calls, if they differ only in a length, and the longer length."""
        place = next((at for at in range(self._leading) if first[at] != second[at]), None)
        if place is None or min(first[place], second[place]) < 2:  # a step of decoding says nothing of lengths
            return None
        line, length = [], first[place]
        for one, other in zip(first, second, strict=True):
            slope, rest = divmod(one - other, length - second[place])
            if rest or slope < 0 or abs(one - slope * length) > (1 if slope else one):
                return None
            line.append((one - slope * length, slope))
        return tuple(line), max(length, second[place])


def _along(line: _Line, longest: int) -> Iterator[tuple[int, ...]]:
    """Up to the next power of two, and coarsely at first, so that most kernels are found early."""
    tops = [1 << bit for bit in range((longest - 1).bit_length(), _FINEST.bit_length() - 2, -1)]
    passes = ((top, max(top // 2 // steps, _FINEST)) for steps in (_STEPS // 4, _STEPS // 2, _STEPS) for top in tops)
    for length in dict.fromkeys(length for top, step in passes for length in range(top, top // 2, -step)):
        yield tuple(constant + slope * length for constant, slope in line)
