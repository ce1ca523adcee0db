"""The decay between each two tokens of a chunk, where each column of k has a gate, in as few GEMMs as the gates allow.

As in `vector_gates`, a level cuts the exponents at the middles of its blocks. That serves the pairs on opposite sides
of a middle, whose two parts are both at most 0. It serves all of a block's other pairs too if their positive parts stay
within the range of bfloat16, and is then the last. So mild gates take one level, and only a reset takes them all.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import pantile as pt
from pantile.ops.linear_attention import chunks, vector_gates

_RANGE = 100.0
"""To base 2. Below that, float32 and bfloat16 have 26 more powers, for the elements under a tile's largest."""


def operands(x: pt.Tile, dtype: pt.DType, precise: bool) -> list[pt.Tile]:
    """With the range of bfloat16, and at least the bits of `dtype`."""
    return chunks.halves(x, pt.bfloat16, precise or dtype is pt.float16)


def room(*factors: pt.Tile) -> Any:
    """The largest exponent, of either sign, by which a product of these tiles' elements may be scaled."""
    peaks = [pt.max(pt.abs(x)) for x in factors]
    return (_RANGE - sum(pt.where(peak > 0, pt.abs(pt.log2(peak)), 0.0) for peak in peaks)) * math.log(2)


class Level(NamedTuple):
    """Among its `pairs`, the decay from token j to token i is `later[i] * earlier[j]`, or else that product is 0."""

    pairs: pt.Tile
    later: pt.Tile
    earlier: pt.Tile
    is_last: pt.Tile

    @staticmethod
    def of(pieces: list[pt.Tile], depth: Any, room: pt.Tile) -> Level:
        """For blocks that have been halved `depth` times."""
        (i, j), half = chunks.grid(pieces[0].shape[0]), pieces[0].shape[0] // 2 >> depth
        sums = vector_gates.sums(vector_gates.to_middle(i, j, half), pieces)
        is_last, is_after = pt.max(pt.abs(sums)) <= room, i & half != 0
        slope = pt.where(is_after, math.log2(math.e), -math.log2(math.e))
        later = pt.exp2(sums * slope + pt.where(is_last | is_after, 0.0, -math.inf))
        earlier = pt.exp2(sums * -slope + pt.where(is_last | ~is_after, 0.0, -math.inf))
        return Level(vector_gates.between(i & (-2 * half), i, j), later, earlier, is_last)
