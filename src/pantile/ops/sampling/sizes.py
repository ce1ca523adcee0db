"""How `top_k` and `sample` cut up a row, and which method suits it."""

from __future__ import annotations

from pantile.ops._rows import cdiv, multiprocessors, power_of_two

LONGEST = 1 << 24
MOST_SPLITS = 64  # a radix select shares a row among programs, in splits of whole chunks
CHUNK = 2048  # 16 times its counts must fit 16 bits

_LEAST_WIDTH = 128
_MOST_GROUPS = 2048  # one program holds a few numbers for each
_LONG_SEARCH = 16384  # elements


def group_width(length: int) -> int:
    return max(power_of_two(cdiv(length, _MOST_GROUPS)), _LEAST_WIDTH)


def suits_radix_select(rows: int, length: int, k: int) -> bool:
    """A search reads up to k groups dozens of times, in one program. A radix select reads everything a few times."""
    searched = min(k * group_width(length), length)
    is_long = searched > _LONG_SEARCH
    return is_long and 3 * searched * max(rows, multiprocessors()) > rows * length


def splits(length: int) -> int:
    chunks = cdiv(length, CHUNK)
    return cdiv(chunks, cdiv(chunks, MOST_SPLITS))
