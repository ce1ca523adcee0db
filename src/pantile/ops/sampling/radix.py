"""The kernels of `top_k` for a large k: a radix select, with each row shared among many programs.

A pass cuts a range of keys into bins, and counts the elements above each bin in each split of the row. The next launch
adds up the splits, and goes on in the bin that holds the k-th greatest key. No program waits for another.
"""

from __future__ import annotations

import pantile as pt
from pantile.ops.sampling import ranks, schedules, sizes

_DIGIT = 4  # bits of a key that a pass settles
BINS = 1 << _DIGIT


def shifts(dtype: pt.DType) -> range:
    """The logarithm of a bin's width in each pass."""
    return range(0, ranks.key_bits(dtype), _DIGIT)[::-1]


def _chunks() -> pt.Tile:
    """How many chunks make a split."""
    return pt.cdiv(pt.cdiv(pt.size("n"), sizes.CHUNK), pt.size("p"))


def _chunk(split: pt.Tile, number: int) -> pt.Span:
    return pt.span("n", (split * _chunks() + number) * sizes.CHUNK, size=sizes.CHUNK)


def _bin(above: pt.Tensor, row: pt.Tile, k: int | pt.Tile) -> pt.Tile:
    """The bin that holds the k-th greatest: the first with fewer than k elements above it."""
    return pt.sum(pt.sum(above[row, pt.span("p", 0, size=sizes.MOST_SPLITS), :], 0) >= k)


def _count_above(bins: pt.Tile) -> pt.Tile:
    """For each bin, how many of a chunk's `bins`, which are from 0 to BINS, are greater.

    b > j just when b + BINS - 1 - j has the bit BINS. Each half of a word adds up that bit for one j.
    """
    twice, numbers, counts = 0x10001, pt.arange(BINS), pt.zeros((BINS,), pt.int32)
    for j in pt.unroll(range(0, BINS, 2)):
        lift = (BINS - 1 - j) + ((BINS - 2 - j) << 16)
        both = pt.sum((bins.pad(0) * twice + lift) & (BINS * twice))
        counts = pt.where(numbers >> 1 == j // 2, both, counts)
    return ((counts >> (16 * (numbers & 1))) & 0xFFFF) >> _DIGIT


@pt.kernel(f"m n, m?, m p {BINS}? -> m: int32, m p {BINS}: int32, m p?: int32", schedule=schedules.radix_select)
def count_in_bins(
    x: pt.Tensor,
    last_lows: pt.Tensor | None,
    last_above: pt.Tensor | None,
    lows: pt.Tensor,
    above: pt.Tensor,
    reaching: pt.Tensor | None,
    k: int,
    shift: int,
) -> None:
    """The key at which the first bin starts, the counts above each bin, and the count of those that reach the first."""
    m, p = pt.index("m"), pt.index("p")
    if last_lows is None or last_above is None:
        low = pt.full((), -(BINS // 2) << shift, pt.int32)
    else:
        low = last_lows[m] + (_bin(last_above, m, k) << (shift + _DIGIT))
    first, counts, reached = low >> shift, pt.zeros((BINS,), pt.int32), pt.zeros((), pt.int32)
    for number in range(_chunks()):
        keys = ranks.key(x[m, _chunk(p, number)].astype(pt.float32), x.dtype)
        counts += _count_above(pt.clamp(keys >> shift, first, first + BINS) - first)
        if reaching is not None:
            reached += pt.sum(keys >= low)
    above[m, p, :] = counts
    if reaching is not None:
        reaching[m, p] = reached
    if p == 0:
        lows[m] = low


@pt.kernel(f"m n, m, m p {BINS}, m p -> m k: int64", schedule=schedules.radix_select)
def collect_counted(x: pt.Tensor, lows: pt.Tensor, above: pt.Tensor, reaching: pt.Tensor, chosen: pt.Tensor) -> None:
    """The ranks of the k greatest elements, from the last pass, whose bins are single keys.

    Those above the k-th key come first. Those equal to it follow as they lie, so the ones too many fall off the end.
    """
    m, p, splits = pt.index("m"), pt.index("p"), pt.span("p", 0, size=sizes.MOST_SPLITS)
    digit, length = _bin(above, m, pt.size("k")), pt.size("n")
    least, greater = lows[m] + digit, above[m, splits, digit]
    equal = pt.where(digit == 0, reaching[m, splits], above[m, splits, digit - 1]) - greater
    greater_at = pt.sum(pt.where(splits.index < p, greater, 0))
    equal_at = pt.sum(greater + pt.where(splits.index < p, equal, 0))
    for number in range(_chunks()):
        n = _chunk(p, number)
        keys = ranks.key(x[m, n].astype(pt.float32), x.dtype)
        marks = pt.where(keys > least, 1, pt.where(keys == least, 1 << 16, 0))  # two counts in one sum
        before, both = pt.cumsum(marks) - marks, pt.sum(marks)
        place = pt.where(keys > least, greater_at + (before & 0xFFFF), equal_at + (before >> 16))
        chosen[m, pt.where(keys >= least, place, -1)] = ranks.rank(keys, n.index, length)
        greater_at, equal_at = greater_at + (both & 0xFFFF), equal_at + (both >> 16)
