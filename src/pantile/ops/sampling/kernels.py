"""The kernels of `top_k` and `sample`. Many programs survey a row's groups, and then one searches it."""

from __future__ import annotations

import math

import pantile as pt
from pantile.ops.sampling import schedules
from pantile.ops.sampling.ranks import LOWEST, Row, Search

_ROW = "m h w, m t?"


def _option(given: pt.Tensor | None, row: pt.Tile, scalar: float, dtype: pt.DType = pt.float32) -> pt.Tile:
    return pt.full((), scalar if given is None else given[row], dtype)


def _weights(x: pt.Tile, peak: pt.Tile, temperature: pt.Tile) -> pt.Tile:
    """Probabilities over that of `peak`. The scale is finite and positive, so neither 0 nor -inf makes NaN with it."""
    return pt.exp2((x - peak) * pt.clamp(math.log2(math.e) / temperature, 1e-37, 1e38))


@pt.kernel(f"{_ROW}, m? -> m g: float32, m g?: float32", schedule=schedules.survey, candidates=())
def survey_groups(
    body: pt.Tensor,
    tail: pt.Tensor | None,
    temperatures: pt.Tensor | None,
    peaks: pt.Tensor,
    masses: pt.Tensor | None,
    temperature: float,
) -> None:
    """Each group's greatest element, and the sum of its probabilities over that element's."""
    m, g = pt.index("m"), pt.tile("g")
    x = Row(body, tail, m).values(g.index)
    peak = pt.max(x, 1, keepdims=True)
    peaks[m, g] = peak[:, 0]
    if masses is not None:
        heat = _option(temperatures, m, temperature)
        if heat > 0:
            masses[m, g] = pt.sum(_weights(x, pt.where(peak == -math.inf, 0.0, peak), heat), 1)


class _Draws:
    """Draws from the elements of a row that are at or above a floor: first a group, then one of its elements."""

    def __init__(self, search: Search, row_max: pt.Tile, temperature: pt.Tile, seed: pt.Tile, stream: pt.Tile) -> None:
        self.search, self.row_max, self.temperature, self.seed, self.stream = search, row_max, temperature, seed, stream

    def weights(self, groups: pt.Tile, floor: pt.Tile, least: pt.Tile | float) -> pt.Tile:
        """Zero for elements that are below the floor or weigh less than `least`."""
        row = self.search.row
        x = row.values(groups)
        weights = _weights(x, self.row_max, self.temperature)
        return pt.where((row.rank(x, row.indices(groups)) >= floor) & (weights >= least), weights, 0.0)

    def weigh(self, places: pt.Span, floor: pt.Tile, least: pt.Tile | float, sums: pt.Tensor) -> pt.Tile:
        """The sum of `weights` for each group. Only those on the shortlist mean anything."""
        m = self.search.row.number
        for r in pt.steps(places, by="r"):
            groups = self.search.at(r)
            sums[m, groups] = pt.sum(self.weights(groups, floor, least), 1)
        return sums[m, :]

    def race(self, weights: pt.Tile, runners: pt.Tile, lap: pt.Tile) -> pt.Tile:
        """A position, drawn in proportion to `weights`: the first to arrive after an exponential wait."""
        return pt.argmax(weights / -pt.log(pt.uniform(self.seed, self.stream, lap, runners)))

    def draw(self, masses: pt.Tile, floor: pt.Tile, least: pt.Tile, attempt: pt.Tile) -> pt.Tile:
        group, width = self.race(masses, self.search.groups, 2 * attempt), self.search.row.width
        return group * width + self.race(self.weights(group, floor, least), pt.arange(width), 2 * attempt + 1)


@pt.kernel(f"{_ROW}, m n, m g, m g!, m g!, m, m?, m?, m?, m? -> m: int64", schedule=schedules.search, candidates=())
def draw_token(
    body: pt.Tensor,
    tail: pt.Tensor | None,
    logits: pt.Tensor,
    peaks: pt.Tensor,
    sums: pt.Tensor,
    listed: pt.Tensor,
    seeds: pt.Tensor,
    temperatures: pt.Tensor | None,
    top_ks: pt.Tensor | None,
    top_ps: pt.Tensor | None,
    min_ps: pt.Tensor | None,
    tokens: pt.Tensor,
    temperature: float,
    top_k: int,
    top_p: float,
    min_p: float,
    shared_seed: bool,
) -> None:
    """Top-k sets a floor. Top-p and min-p keep a run of the greatest elements too, but its end is never found: a
    token that turns out to lie beyond it raises the floor to just above itself, and another is drawn."""
    m = pt.index("m")
    row, peak, heat = Row(body, tail, m), peaks[m, :], _option(temperatures, m, temperature)
    row_max = pt.max(peak)
    if not (heat > 0 and pt.abs(row_max) < math.inf):
        group = pt.argmax(peak)
        tokens[m] = group * row.width + pt.argmax(row.values(group))
        return
    k, share = _option(top_ks, m, top_k, pt.int64), _option(top_ps, m, top_p)
    cutoff = pt.minimum(_option(min_ps, m, min_p), 1.0)
    search, heights = Search(row, peak, listed), _weights(peak, row_max, heat)
    draws = _Draws(search, row_max, heat, seeds[m], pt.where(shared_seed, m, 0))
    floor, least, masses = pt.full((), LOWEST, pt.int64), pt.zeros(()), heights * sums[m, :]
    if 0 < k < pt.size("n"):
        floor, places = search.top(k)
        masses = pt.where(search.most >= floor, draws.weigh(places, floor, 0.0, sums), 0.0)
    token, attempt, total = pt.zeros((), pt.int32), pt.zeros((), pt.int32), pt.zeros(())
    while True:
        token = draws.draw(masses, floor, least, attempt)
        if not (share < 1 or cutoff > 0):
            break
        x = logits[m, token].astype(pt.float32)
        likely = not _weights(x, row_max, heat) < cutoff
        if likely and not share < 1:
            break
        if attempt == 0:
            total = pt.sum(masses)
        floor, least, attempt = row.rank(x, token) + 1, pt.where(cutoff > 0, cutoff, 0.0), attempt + 1
        wanted = (search.most >= floor) & (heights >= least)
        masses = pt.where(wanted, draws.weigh(search.shortlist(wanted), floor, least, sums), 0.0)
        before = pt.sum(masses)
        if before == 0 or (likely and before < share * total):
            break
    tokens[m] = token


@pt.kernel(f"{_ROW}, m g, m g! -> m k: int64", schedule=schedules.search)
def collect_greatest(
    body: pt.Tensor, tail: pt.Tensor | None, peaks: pt.Tensor, listed: pt.Tensor, chosen: pt.Tensor
) -> None:
    """The ranks of the k greatest elements, in the order in which they lie."""
    m = pt.index("m")
    row = Row(body, tail, m)
    search = Search(row, peaks[m, :], listed)
    floor, places = search.top(pt.size("k"))
    filled = pt.zeros((), pt.int32)
    for r in pt.steps(places, by="r"):
        ranks = row.ranks(search.at(r))
        kept = ranks >= floor
        counts = pt.sum(kept, 1)
        place = (filled + pt.cumsum(counts) - counts)[:, None] + pt.cumsum(kept, 1) - 1
        chosen[m, pt.where(kept, place, -1)] = ranks
        filled += pt.sum(counts)


@pt.kernel("m n, m k -> m k, m k: int64", schedule=schedules.order)
def put_in_order(x: pt.Tensor, chosen: pt.Tensor, values: pt.Tensor, indices: pt.Tensor, length: int) -> None:
    """An element's place is the number of those that outrank it. `length` is that in the ranks."""
    m, mine = pt.index("m"), pt.tile("k")
    ranks = chosen[m, mine[:, None]]
    ahead = pt.zeros((mine, pt.tile_size("others")), pt.int32)
    for others in pt.steps("k", by="others"):
        ahead += chosen[m, pt.full((mine, others), others.index)] > ranks  # loaded in the layout of the sums
    place, index = pt.sum(ahead, 1, keepdims=True), length - 1 - ranks % length
    values[m, place] = pt.where(place >= 0, x[m, index], 0)  # always true: it lends the load the layout of `place`
    indices[m, place] = index


@pt.kernel("m k, m k -> m n = 0")
def top_k_backward(dvalues: pt.Tensor, indices: pt.Tensor, dx: pt.Tensor) -> None:
    m, k = pt.index("m"), pt.tile("k")
    dx[m, indices[m, k]] = dvalues[m, k]
