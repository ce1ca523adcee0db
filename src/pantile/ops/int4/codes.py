"""The stored order of 4-bit codes, and their values. A `group` of None is a whole row.

A row's codes lie in blocks of 32, each of four int32 words. Column `8 * s + 2 * t + h` of a block is in its word t, at
bit `16 * h + 4 * s`. A mask then leaves two neighbouring columns in the halves of a word, and in the thread that a
matrix instruction wants them in.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import pantile as pt

BLOCK = 32
MIDDLE = 8
"""The zero of symmetric weights."""

# Bits of the fraction, and the greatest exponent.
_FORMS = {pt.bfloat16: (7, 127), pt.float16: (10, 15)}


@pt.bundle("n w, g n, g n?")
class Packed(NamedTuple):
    words: Any
    scales: Any
    zeros: Any


def word_count(columns: int) -> int:
    return (columns + BLOCK - 1) // BLOCK * 4


def group_count(columns: int, group: int | None) -> int:
    return 1 if group is None else (columns + group - 1) // group


def pack(code_at: Callable[[pt.Tile], pt.Tile], w: pt.Span) -> pt.Tile:
    """The words of a span, given what finds the codes of a tile of columns."""
    first = w.index // 4 * BLOCK + w.index % 4 * 2
    words = code_at(first)
    for place in pt.unroll(range(1, 8)):
        words |= code_at(first + (place % 4 * 8 + place // 4)) << 4 * place
    return words


def _integers(words: pt.Tile, zeros: pt.Tile | None, half: pt.DType) -> tuple[pt.Tile, float]:
    """Codes less their zero, as floats that the second result must multiply.

    Read as a 16-bit float, a low byte is that many times the least subnormal. So each code of the byte can stay where
    it is, and one multiplication with an addition brings it into range and takes the zero away.
    """
    (fraction, top), s = _FORMS[half], pt.arange(4)[:, None]
    tiny = (words >> s // 2 * 8 & 0x000F000F << s % 2 * 4).bitcast(half)
    unit = 2.0 ** (fraction - 1)
    offset = -MIDDLE / unit if zeros is None else (zeros * (-1 / unit)).astype(half)
    return (tiny * pt.where(s % 2 == 0, 2.0**top, 2.0 ** (top - 4)) + offset).astype(half), unit


def _floats(words: pt.Tile, half: pt.DType) -> pt.Tile:
    """E2M1's exponent goes to the lowest bits of the wider one, which keeps its subnormal 0.5 right."""
    fraction, top = _FORMS[half]
    bits = words.bitcast(pt.uint32) >> 4 * pt.arange(4)[:, None]
    tiny = (bits << fraction - 1 & 0x00070007 << fraction - 1 | bits << 12 & 0x80008000).bitcast(half)
    return (tiny * 2.0 ** (top - 1)).astype(half)


def _power(exponents: pt.Tile) -> pt.Tile:
    """E8M0 as float32: 0 is 2^-127, and 255 is NaN."""
    power = pt.maximum(exponents << 23, 1 << 22).bitcast(pt.float32)
    return power + power * 0.0


def _factors(
    weight: Any, n: pt.Span, k: pt.Span, group: int | None, dtype: pt.DType, once: bool, batch: tuple[pt.Tile, ...]
) -> tuple[pt.Tile, float, pt.Tile]:
    """The weights as a product: of 16-bit values, a power of two, and a scale for each row of each group."""
    words, scales, zeros = weight
    groups, half = max(k.size // (group or k.size), 1), pt.float16 if dtype is pt.float16 else pt.bfloat16
    g = pt.span("g", k.start // group if group else 0, size=groups)
    packed = pt.load(words, (*batch, n, pt.span("w", k.start // 8, size=k.size // 8)), cache="once" if once else None)
    packed, scale = packed.pad(0).reshape(n.size, groups, -1, 1, 4), scales[(*batch, g, n)].pad(0).T
    if scales.dtype is pt.uint8:
        return _floats(packed, half), 1.0, _power(scale)
    zero = None if zeros is None else zeros[(*batch, g, n)].pad(0).T[..., None, None, None]
    values, unit = _integers(packed, zero, half)
    return values, unit, scale


def load(
    weight: Any, n: pt.Span, k: pt.Span, group: int | None, dtype: pt.DType, once: bool = False, *batch: pt.Tile
) -> tuple[pt.Tile, pt.Tile]:
    """Rows n and columns k of the matrix, as exact values of `dtype` and a float32 scale for each row of each group.

    Both are live throughout. The size of k is a power of two, and a block or more. `once` is a hint to L2.
    `batch` chooses the matrix, if the tensors of `weight` have more axes in front than those of `Packed`.
    """
    values, unit, scale = _factors(weight, n, k, group, dtype, once, batch)
    return values.reshape(n.size, k.size).astype(dtype), scale * unit


def rounded(
    weight: Any, n: pt.Span, k: pt.Span, group: int | None, dtype: pt.DType, once: bool = False, *batch: pt.Tile
) -> pt.Tile:
    """The same weights, each rounded once to `dtype`. Factors that are exact in 16 bits are multiplied in pairs."""
    values, unit, scale = _factors(weight, n, k, group, dtype, once, batch)
    if dtype is pt.bfloat16 and weight.scales.dtype in (pt.bfloat16, pt.uint8):
        scale = (scale * unit).astype(dtype)
    else:
        values = (values * unit).astype(values.dtype)
    return (values * scale[..., None, None, None]).astype(dtype).reshape(n.size, k.size)
