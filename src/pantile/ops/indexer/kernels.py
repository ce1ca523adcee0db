"""The kernels of `index_top_k`: the scores of a chunk of tokens, and a radix select in each token's row of them."""

from __future__ import annotations

from typing import Any

import pantile as pt
from pantile.ops.indexer import schedules
from pantile.ops.indexer.ranges import Ranges
from pantile.ops.sampling import ranks

_DIGITS = (21, 11), (10, 11), (0, 10)  # the shift and the width of the bits of a key that each pass settles


def _paged_keys(k: pt.Tensor, table: pt.Tensor, sequence: Any, n: pt.Span, page: int, piece: int) -> pt.Tile:
    """In boxes of `piece` keys, each of which lies within a page, or else gathered."""

    def number(position: Any) -> Any:
        return pt.clamp(table[sequence, position // page], -1, pt.size("p")).astype(pt.int32)

    if piece == 1:
        positions = n.start + pt.arange(n.size)
        return k[number(positions), positions % page, :]
    starts = [n.start + offset for offset in pt.unroll(range(0, n.size, piece))]
    return pt.concatenate([k[number(at), pt.span("s", size=piece).pad() + at % page, :] for at in starts])


@pt.kernel("b t h d, p s d, b t h, Ranges, a c? -> b t n: float32", schedule=schedules.scores)
def index_scores(
    q: pt.Tensor,
    k: pt.Tensor,
    weights: pt.Tensor,
    ranges: Ranges,
    table: pt.Tensor | None,
    scores: pt.Tensor,
    count: int,
    *,
    tokens: int,
    page: int,
    piece: int,
) -> None:
    """A program takes a few tokens. Without `table`, sequence b has page b of k.

    The keys are the rows of the GEMM, so a token's heads are summed within threads. A token that has no more than
    `count` keys needs no scores.
    """
    b, t, h = pt.index("b"), pt.tile("t", size=tokens), pt.span("h")
    low, high = pt.size("n"), pt.zeros((), pt.int32)
    for token in pt.unroll(range(tokens)):
        start, stop = ranges.starts[b, t.start + token], ranges.stops[b, t.start + token]
        low = pt.where(stop - start > count, pt.minimum(low, start), low)
        high = pt.where(stop - start > count, pt.maximum(high, stop), high)
    sequence, queries = ranges.sequences[b, t.start], q[b, t.pad(), h.pad(), :].reshape(tokens * h.size, pt.span("d"))
    gains = weights[b, t.pad(), h.pad()].astype(pt.float32).reshape(1, -1)
    for n in pt.steps("n", within=(low, high)):
        keys = k[b, n.pad(), :] if table is None else _paged_keys(k, table, sequence, n, page, piece)
        terms = pt.maximum(pt.dot(keys, queries.T), 0.0) * gains
        scores[b, t, n] = pt.sum(terms.reshape(n.size, tokens, h.size), 2).T


@pt.kernel("b t n, Ranges, a c? -> b t w: int32", schedule=schedules.select)
def select_keys(
    scores: pt.Tensor, ranges: Ranges, table: pt.Tensor | None, chosen: pt.Tensor, pages: int, page: int, origin: int
) -> None:
    """Finds the least score that is chosen, a digit at a time, and then lists the keys that reach it, in order.

    Without `table`, sequence b's keys are page `origin + b`.
    """
    b, t = pt.index("b t")
    start, stop, count = ranges.starts[b, t], ranges.stops[b, t], pt.size("w").astype(pt.int32)

    def rows(positions: pt.Tile) -> Any:
        if table is None:
            return (origin + b) * page + positions
        number = table[ranges.sequences[b, t], positions // page]
        return pt.where((number >= 0) & (number < pages), number * page + positions % page, -1)

    def keys(n: pt.Span) -> pt.Tile:
        return ranks.key(scores[b, t, n], pt.float32)

    if stop - start <= count:
        for w in pt.steps("w"):
            chosen[b, t, w] = pt.where(w.index < stop - start, rows(start + w.index), -1)
        return

    least, ties = pt.full((), -(2**31), pt.int32), count  # so many are still to be chosen, of those from `least` on
    for shift, bits in _DIGITS:
        counts = pt.zeros((1 << bits,), pt.int32)
        for n in pt.steps("n", within=(start, stop)):
            counts += pt.histogram((keys(n.narrow(start, stop)) >> shift) - (least >> shift), 1 << bits)
        is_above = pt.sum(counts) - pt.cumsum(counts) + counts < ties  # the bins that are chosen whole
        least, ties = least + (pt.sum(~is_above) - 1 << shift), ties - pt.sum(pt.where(is_above, counts, 0))

    greater, equal = pt.zeros((), pt.int32), pt.zeros((), pt.int32)
    for step in pt.steps("n", within=(start, stop)):
        n = step.narrow(start, stop)
        own = keys(n)
        marks = pt.where(own > least, 1, pt.where(own == least, 1 << 16, 0))  # two counts in one sum
        before, both = pt.cumsum(marks) - marks, pt.sum(marks)
        tied = equal + (before >> 16)
        place = greater + (before & 0xFFFF) + pt.minimum(tied, ties)
        chosen[b, t, pt.where((own > least) | ((own == least) & (tied < ties)), place, -1)] = rows(n.index)
        greater, equal = greater + (both & 0xFFFF), equal + (both >> 16)
