"""Finds a workload's calls at every batch size and length from a few runs of it.

Sizes, strides and offsets are polynomials in the batch size and the length, over stretches that end where the code
takes another path: after 1, say, or at a sliding window. Each stretch is found by bisection, so a path that
only scattered sizes take, such as multiples of 16, needs a workload of its own with those sizes.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pantile.tools.warm.forms import Form, recorded

_BATCH_TERMS, _LENGTH_TERMS = 2, 3  # a mask's strides have the square of the length


@dataclass(frozen=True)
class Workload:
    """Code to compile for.

    Attributes:
        run: Takes a batch size and a length, and calls operators on meta tensors.
        tokens: The most that a batch size times a length comes to, if that is limited.
    """

    name: str
    run: Callable[[int, int], object]
    batches: range
    lengths: range
    tokens: int | None = None


@dataclass(frozen=True)
class Pattern:
    """One call over a range of sizes. `differences` are those of its integers: by batch, by length, and by integer."""

    form: Form
    batches: range
    lengths: range
    tokens: int | None
    differences: tuple[tuple[tuple[int, ...], ...], ...]

    def sizes(self) -> Iterator[tuple[int, range]]:
        """Each batch size with its lengths."""
        for batch in self.batches:
            stop = self.lengths.stop if self.tokens is None else min(self.lengths.stop, self.tokens // batch + 1)
            if lengths := range(self.lengths.start, stop, self.lengths.step):
                yield batch, lengths

    def integers(self, batch: int, length: int) -> list[int]:
        by_length = _extend(np.array(self.differences, np.int64), self.batches.index(batch))
        found: list[int] = _extend(by_length, self.lengths.index(length)).tolist()
        return found


def _extend(differences: Any, steps: int) -> Any:
    """A polynomial's value, from its forward differences so many steps before."""
    return sum(math.comb(steps, order) * row for order, row in enumerate(differences))


def _stretches(
    observe: Callable[[int], tuple[Hashable, Any]], sizes: range, terms: int
) -> Iterator[tuple[range, Any, Any]]:
    """Cuts `sizes` into runs over which `observe` gives one form and a polynomial's values, with its differences."""
    observe = functools.cache(observe)
    while sizes:
        count, differences = _first_stretch(observe, sizes, terms)
        yield sizes[:count], observe(sizes[0])[0], differences
        sizes = sizes[count:]


def _first_stretch(observe: Callable[[int], tuple[Hashable, Any]], sizes: range, terms: int) -> tuple[int, Any]:
    form, first = observe(sizes[0])
    alone = 1, np.array([first])
    if any(observe(size)[0] != form for size in sizes[:terms]):
        return alone
    values = np.array([observe(size)[1] for size in sizes[:terms]])
    differences = np.array([np.diff(values, order, 0)[0] for order in range(len(values))])

    def fits(place: int) -> bool:
        found, integers = observe(sizes[place])
        return found == form and np.array_equal(integers, _extend(differences, place))

    if len(sizes) > terms and not fits(terms):
        return alone
    low, high, place = min(terms, len(sizes) - 1), len(sizes), len(sizes) - 1
    while high - low > 1:
        low, high = (place, high) if fits(place) else (low, place)
        place = (low + high) // 2
    return high, differences


def patterns(workload: Workload) -> Iterator[Pattern]:
    """The workload's calls. One that a size does not change gets only the first of that size."""

    def run(batch: int, length: int) -> tuple[Hashable, Any]:
        try:
            forms, integers = recorded(lambda: workload.run(batch, length))
        except Exception as error:
            where = f"the {workload.name} pass over {batch} x {length} tokens"
            raise ValueError(f"{where} fails on the meta device: {type(error).__name__}: {error}") from error
        return forms, np.array(integers, np.int64)

    def line(batch: int) -> tuple[Hashable, Any]:
        found = list(_stretches(functools.partial(run, batch), workload.lengths, _LENGTH_TERMS))
        outline = tuple((lengths, forms, differences.shape) for lengths, forms, differences in found)
        return outline, np.concatenate([differences.ravel() for _, _, differences in found])

    for batches, outline, table in _stretches(line, workload.batches, _BATCH_TERMS):
        parts = _cut(table, [math.prod(shape) for _, _, shape in outline])
        for (lengths, forms, shape), part in zip(outline, parts, strict=True):
            calls = _cut(part.reshape(len(table), *shape), [form.count for form in forms])
            for form, each in zip(forms, calls, strict=True):
                varying = batches if each[1:].any() else batches[:1], lengths if each[:, 1:].any() else lengths[:1]
                yield Pattern(form, *varying, workload.tokens, tuple(tuple(map(tuple, x)) for x in each.tolist()))


def _cut(array: Any, widths: Sequence[int]) -> Any:
    return np.split(array, list(itertools.accumulate(widths)), -1)[:-1]
