"""The patch of outputs that one thread of a depthwise convolution makes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

from pantile.ops._rows import power_of_two
from pantile.ops.convolution.boxes import Pair, divisor
from pantile.targets import Target


class Patch(NamedTuple):
    """A thread's outputs in a depthwise convolution, and the taps that it takes at once. Pairs are rows by columns.

    `whole` says that these are all the taps, of one input channel, so that the kernel needs no loop.
    """

    outputs: Pair
    taps: Pair
    stride: Pair
    dilation: Pair
    whole: bool

    def inputs(self) -> list[tuple[Pair, list[tuple[Pair, Pair]]]]:
        """Each input's place from the corner, with the outputs and taps that meet there."""
        found = defaultdict(list)
        for i, j, r, s in product(*map(range, (*self.outputs, *self.taps))):
            place = i * self.stride[0] + r * self.dilation[0], j * self.stride[1] + s * self.dilation[1]
            found[place].append(((i, j), (r, s)))
        return sorted(found.items())


_WHOLE = ((4, 4), (2, 4), (2, 2))
_IN_A_LOOP = ((1, 8), (1, 4), (1, 2))
_MOST_INPUTS = 45  # that a thread loads at once


def patch(
    target: Target | None, positions: Sequence[int], weight: Sequence[int], stride: Pair, dilation: Pair
) -> Patch:
    """The largest whose inputs are few enough. `weight` has the counts of rows, columns and input channels."""
    rows, columns, channels = weight
    whole = rows * columns <= 9 and channels == 1
    taps = (rows, columns) if whole else (1, divisor(columns, 7))
    for height, width in () if target is None else _WHOLE if whole else _IN_A_LOOP:
        outputs = min(height, power_of_two(positions[0])), min(width, power_of_two(positions[1]))
        chosen = Patch(outputs, taps, stride, dilation, whole)
        if len(chosen.inputs()) <= (_MOST_INPUTS if whole else _MOST_INPUTS // 3):
            return chosen
    return Patch((1, 1), taps, stride, dilation, whole)
