"""Finds a swizzle for a tile that only plain loads and stores touch, by counting their bank conflicts.

Where no matrix load or TMA fixes the form, any address bit may flip any lower bit that chooses a bank, as long
as no access is split. Layouts are affine, so one warp's first access stands for all of its kind.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pantile.compiler.layout.blocked import warp_reach
from pantile.ir.dtypes import DType
from pantile.ir.layout import Layout
from pantile.ir.program import ALIGNMENT, Buffer
from pantile.ir.scheduled import Storage
from pantile.ir.shared_tile import SharedTile
from pantile.targets import Feature, Target
from pantile.targets.banks import BANK_BYTES

_FIRST_BIT = 7  # the lowest that the usual swizzle reads


class Use(NamedTuple):
    """Accesses that cover a tile, `layout.shape` at a time."""

    layout: Layout
    reading: bool


def conflicts(tile: SharedTile, uses: Sequence[Use], target: Target) -> int:
    """The extra passes that a warp takes."""
    total, lanes = 0, np.arange(target.warp_size)
    for layout, reading in uses:
        width = _width(tile, layout)
        addresses, size = tile.offsets(layout.origins(len(lanes))), width * tile.dtype.bytes
        accesses = layout.count // width * math.prod(tile.shape) // math.prod(layout.shape)
        total += accesses * target.banks.passes(reading, 0 * lanes, lanes, addresses, size)[1]
    return total


def improve(tile: SharedTile, uses: Sequence[Use], target: Target, plain: bool = False) -> SharedTile:
    """The tile with fewer conflicts, if changing what one address bit flips at a time leads to that.

    Matrix loads need the usual swizzle. `plain` says that they have no part in these uses.
    """
    span, by_matrices = BANK_BYTES * target.banks.count, target.has(Feature.LOAD_MATRIX) and not plain
    if by_matrices or tile.bytes % span or not (least := conflicts(tile, uses, target)):
        return tile
    widest = max(BANK_BYTES, *(_width(tile, use.layout) * tile.dtype.bytes for use in uses))
    bits = range(_FIRST_BIT, (tile.bytes - 1).bit_length())
    flipped = {bit: 1 << bit - 3 & tile.swizzle_mask for bit in bits}
    while True:
        before = least
        for bit in bits:
            for mask in sorted(range(0, min(span, 1 << bit), widest), key=int.bit_count):
                tried = replace(tile, own_flips=_by_shift({**flipped, bit: mask}))
                if least and (cost := conflicts(tried, uses, target)) < least:
                    tile, least, flipped[bit] = tried, cost, mask
        if least in (0, before):
            return tile


def scratch(name: str, tile: SharedTile) -> Storage:
    return Storage(tile, Buffer(name, tile.bytes, tile.align if tile.swizzle else ALIGNMENT, lifetime="scratch"))


def tile_for(dtype: DType, shape: Sequence[int], layouts: Sequence[Layout], target: Target) -> SharedTile:
    """The form for a tile that is written and read in these layouts."""

    def merit(axis: int) -> tuple[int, int]:
        reach = sum(warp_reach(layout, axis, target.warp_size) for layout in layouts)
        return math.prod(min(layout.run(axis), 8) for layout in layouts), reach

    return SharedTile.swizzled(dtype, shape, max(reversed(range(len(shape))), key=merit))


def exchange(dtype: DType, source: Layout, result: Layout, target: Target, plain: bool = False) -> Storage:
    """The scratch through which a tile changes layout. A scalar goes as one element."""
    if not source.axes:
        source = result = Layout(((),))
    tile = tile_for(dtype, source.shape, (source, result), target)
    uses = Use(source, reading=False), Use(result, reading=True)
    best = improve(tile, uses, target, plain)
    for axis in range(len(tile.shape)) if plain else ():  # the other layout's rows may leave fewer conflicts
        if axis != tile.inner and max(source.run(axis), result.run(axis)) > 1 and conflicts(best, uses, target):
            other = improve(SharedTile.swizzled(dtype, tile.shape, axis), uses, target, plain)
            best = min(best, other, key=lambda each: conflicts(each, uses, target))
    return scratch("exchange", best)


def _width(tile: SharedTile, layout: Layout) -> int:
    return math.gcd(layout.run(tile.inner), tile.piece)


def _by_shift(flipped: Mapping[int, int]) -> tuple[tuple[int, int], ...]:
    masks: Counter[int] = Counter()
    for bit, mask in flipped.items():
        masks.update({bit - low: 1 << low for low in range(bit) if mask >> low & 1})
    return tuple(sorted(masks.items()))
