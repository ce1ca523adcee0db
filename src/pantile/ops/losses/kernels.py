"""Cross entropy. Each part of a row of logits leaves statistics, from which come the row's loss and its gradient."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import pantile as pt
from pantile.ops._online_softmax import LOG2_E, inverse, weights
from pantile.ops._rows import whole_rows
from pantile.ops.gemm.kernels import multiply
from pantile.ops.losses import schedules

IGNORED, INVALID = -1, -2
"""The labels of rows whose target is `ignore_index`, and of those whose target is no class."""


@pt.bundle("z m, z m p, z m p, z m p?")
class Statistics(NamedTuple):
    """The logit of each row's label, and what each part of the row leaves. Only label smoothing needs `gaps`."""

    picks: Any
    maxima: Any
    sums: Any
    gaps: Any


@pt.bundle("z m, z m, z m, z m?, ()?")
class Rows(NamedTuple):
    """What the gradient needs of each row, and what a mean divides by. Without `dlosses`, those are 1."""

    labels: Any
    row_maxima: Any
    scales: Any
    dlosses: Any
    count: Any


def _label(target: pt.Tile, ignore_index: Any, classes: Any, operator: str) -> pt.Tile:
    ignored, valid = target == ignore_index, (target >= 0) & (target < classes)
    pt.check(ignored | valid, f"{operator}: target must be a class or ignore_index", got=target, interpreter_only=True)
    return pt.where(ignored, IGNORED, pt.where(valid, target, INVALID)).astype(pt.int32)


def _capped(x: pt.Tile, softcap: Any) -> pt.Tile:
    return x.astype(pt.float32) if softcap is None else softcap * pt.tanh(x * (1 / softcap))


def _summarise(x: pt.Tile, m: pt.Span, n: pt.Span, found: Statistics) -> pt.Tile:
    """Stores each row's largest logit, and the sums of `exp(x - max)` and of `x - max`. Gives `x - max`.

    x has all the columns of `n.pad()`, so that only the last part of a row pays for a mask.
    """
    part, live = n.start // n.size, pt.arange(n.size) < n.extent
    if n.extent < n.size:
        x = pt.where(live, x, -math.inf)
    row_max = pt.max(x, 1, keepdims=True)
    shifted = x - pt.where(row_max == -math.inf, 0.0, row_max)
    found.maxima[..., m, part] = row_max[:, 0]
    found.sums[..., m, part] = pt.sum(pt.exp2(shifted * LOG2_E), 1)
    if found.gaps is not None:
        found.gaps[..., m, part] = pt.sum(pt.where(live, shifted, 0.0), 1)
    return shifted


def _pick(x: pt.Tile, column: pt.Tile) -> pt.Tile:
    """One column of each row. Halving takes one instruction an element, where a masked sum takes four."""
    width = x.shape[1]
    if width <= 8:
        return pt.sum(pt.where(pt.arange(width) == column % width, x, 0.0), 1)
    return _pick(pt.where(column & width // 2 == 0, x[:, : width // 2], x[:, width // 2 :]), column)


def _loss(
    label: pt.Tile, pick: pt.Tile, row_max: pt.Tile, row_sum: pt.Tile, gap: Any, classes: pt.Tile | int, smoothing: Any
) -> pt.Tile:
    """`gap` is the sum of `x - row_max`, or None without smoothing."""
    miss = row_max - pick
    if gap is not None:
        miss = (1 - smoothing) * miss - smoothing * gap / classes
    loss = pt.where(pick == -math.inf, math.inf, miss + pt.log(row_sum))
    return pt.where(label == IGNORED, 0.0, pt.where(label == INVALID, math.nan, loss))


def _gradient(
    x: pt.Tile,
    is_label: Any,
    row: list[Any],
    count: Any,
    classes: pt.Tile | int,
    smoothing: Any,
    softcap: Any,
    dtype: pt.DType,
) -> pt.Tile:
    """By the logits, given as x after the cap. `row` is each row's label, max, scale and the gradient of its loss.

    `count`, `smoothing` and `softcap` are None where they do not apply.
    """
    label, row_max, scale, factor = row
    if count is not None:
        factor = factor / count[()]
    factor, even = pt.where(label == INVALID, math.nan, factor), 0.0 if smoothing is None else smoothing / classes
    own = 1.0 if smoothing is None else 1 - smoothing + even
    wanted = pt.where(is_label, own * factor, even * factor)
    slope = weights(x, row_max) * (scale * factor) - wanted
    if softcap is not None:
        ratio = x * (1 / softcap)
        slope *= 1 - ratio * ratio
    return pt.where(label == IGNORED, pt.zeros((), dtype), slope.astype(dtype))


@pt.kernel("m -> m: int32, (): float32", schedule=schedules.ALONE)
def label_targets(
    target: pt.Tensor, labels: pt.Tensor, count: pt.Tensor, ignore_index: int, classes: int, *, operator: str
) -> None:
    """`count` is what a mean divides by: the number of rows that are not ignored, or 1 if all are."""
    kept = pt.zeros((pt.tile_size("m"),), pt.int32)
    for m in pt.steps("m"):
        given = target[m]
        labels[m] = _label(given, ignore_index, classes, operator)
        kept += given != ignore_index
    count[()] = pt.maximum(pt.sum(kept), 1)


@pt.kernel("... m n, ... m -> Statistics(z=...)", schedule=schedules.statistics)
def logit_statistics(
    logits: pt.Tensor, labels: pt.Tensor, found: Statistics, softcap: float, *, width: int, capped: bool
) -> None:
    """A part has `width` columns."""
    m, n = pt.tile("m n", size=(None, width))
    cap = softcap if capped else None
    _summarise(_capped(logits[..., m, n.pad()], cap), m, n, found)
    if n.start == 0:
        found.picks[..., m] = _capped(logits[..., m.index, labels[..., m]], cap)


@pt.kernel("m k, k n, m -> Statistics(z= p=part), m n?")
def gemm_statistics(
    a: pt.Tensor,
    b: pt.Tensor,
    labels: pt.Tensor,
    found: Statistics,
    shifted: pt.Tensor | None,
    softcap: float,
    *,
    width: int,
    capped: bool,
) -> None:
    """`logit_statistics` of `a @ b`. `shifted` gets the logits less their part's max, so the likeliest round least."""
    m, n = pt.tile("m n", size=(None, width))
    cap = softcap if capped else None
    column = labels[m] - n.start
    x = _capped(multiply(a, b, m, n.pad(), False), cap)
    found.picks[pt.where((column >= 0) & (column < width), m.index, -1)] = _pick(x, column[:, None])
    below = _summarise(x, m, n, found)
    if shifted is not None:
        shifted[m, n] = below


@pt.kernel("m, Statistics(z=) -> m, m?, m?")
def row_losses(
    labels: pt.Tensor,
    found: Statistics,
    losses: pt.Tensor,
    row_maxima: pt.Tensor | None,
    scales: pt.Tensor | None,
    classes: int,
    smoothing: float,
    *,
    width: int,
) -> None:
    """The softmax of a row is `exp(x - row_max) * scale`."""
    picks, maxima, sums, gaps = found
    m = pt.tile("m")
    label, pick = labels[m], picks[m]
    row_max, row_sum, gap = pt.full((m, 1), -math.inf, pt.float32), pt.zeros((m,)), pt.zeros((m,))
    for p in pt.steps("p"):
        row_max = pt.maximum(row_max, pt.max(maxima[m, p], 1, keepdims=True))
    for p in pt.steps("p"):
        part_maxima = maxima[m, p]
        row_sum += pt.sum(sums[m, p] * weights(part_maxima, row_max), 1)
        if gaps is not None:
            gap += pt.sum(gaps[m, p] + (part_maxima - row_max) * pt.minimum(classes - p.index * width, width), 1)
    losses[m] = _loss(label, pick, row_max[:, 0], row_sum, None if gaps is None else gap, classes, smoothing)
    if row_maxima is not None and scales is not None:
        row_maxima[m], scales[m] = row_max[:, 0], inverse(row_sum)


@pt.kernel("m, ()? -> ()", schedule=schedules.ALONE)
def total_loss(losses: pt.Tensor, count: pt.Tensor | None, loss: pt.Tensor) -> None:
    """The leading bits of the losses are summed apart from the rest, so that the total is rounded about once."""
    coarse, fine = pt.zeros((pt.tile_size("m"),)), pt.zeros((pt.tile_size("m"),))
    for m in pt.steps("m"):
        given = losses[m]
        leading = pt.where(given < 2.0**24, pt.floor(given), 0.0)
        coarse += leading
        fine += given - leading
    total = pt.sum(coarse) + pt.sum(fine)
    loss[()] = total if count is None else total / count[()]


@pt.kernel("... m n, Rows(z=...) -> ... m n")
def logit_gradient(
    logits: pt.Tensor, rows: Rows, dlogits: pt.Tensor, smoothing: float, softcap: float, *, smoothed: bool, capped: bool
) -> None:
    m, n = pt.tile("m n")
    cap, share = softcap if capped else None, smoothing if smoothed else None
    x = _capped(logits[..., m, n], cap)
    row = [each[..., m][:, None] for each in (rows.labels, rows.row_maxima, rows.scales, rows.dlosses)]
    dlogits[..., m, n] = _gradient(x, n.index == row[0], row, rows.count, pt.size("n"), share, cap, dlogits.dtype)


@pt.bundle("z m: float32, z m n?, z m: float32?, z m: float32?")
class Results(NamedTuple):
    """Each row's loss, and either the gradient or what it can be made from later."""

    losses: Any
    dlogits: Any
    row_maxima: Any
    scales: Any


@pt.kernel("... m n, ... m, ()? -> Results(z=...)", schedule=whole_rows)
def whole_losses(
    logits: pt.Tensor,
    target: pt.Tensor,
    count: pt.Tensor | None,
    results: Results,
    ignore_index: int,
    smoothing: float,
    softcap: float,
    *,
    smoothed: bool,
    capped: bool,
) -> None:
    """One pass over whole rows. The gradient is that of the losses' sum, divided by `count`."""
    m, n, classes = pt.tile("m"), pt.span("n"), pt.size("n")
    cap, share = softcap if capped else None, smoothing if smoothed else None
    given, divisor, x = target[..., m], 1.0 if count is None else count[()], _capped(logits[..., m, n], cap)
    label = _label(given, ignore_index, classes, "cross_entropy")
    pick, row_max = _capped(logits[..., m.index, label], cap), pt.max(x, 1, keepdims=True)
    gap = pt.sum(x - row_max, 1) if smoothed else None
    row_sum = pt.sum(weights(x, row_max), 1)
    scale = inverse(row_sum)
    if results.dlogits is not None:
        factor, rest = 1.0 / divisor, (None, classes, share, cap, results.dlogits.dtype)
        results.dlogits[..., m, n] = _gradient(x, False, [label[:, None], row_max, scale[:, None], factor], *rest)
        results.dlogits[..., m.index, label] = _gradient(pick, True, [label, row_max[:, 0], scale, factor], *rest)
    if results.scales is not None:
        results.row_maxima[..., m], results.scales[..., m] = row_max[:, 0], scale
    results.losses[..., m] = _loss(label, pick, row_max[:, 0], row_sum, gap, classes, smoothing)


@pt.kernel("m p w!, m p, Rows(z=) ->")
def shifted_gradient(
    shifted: pt.Tensor,
    maxima: pt.Tensor,
    rows: Rows,
    classes: int,
    smoothing: float,
    softcap: float,
    *,
    smoothed: bool,
    capped: bool,
) -> None:
    """Replaces what `gemm_statistics` left by the gradient of the logits."""
    labels, row_maxima, scales, dlosses, count = rows
    m, p, w = pt.index("m"), pt.tile("p"), pt.span("w")
    x = shifted[m, p, w] + maxima[m, p][:, None]
    row = [labels[m], row_maxima[m], scales[m], pt.full((), 1.0) if dlosses is None else dlosses[m]]
    columns = p.index[:, None] * w.size + w.index
    options = smoothing if smoothed else None, softcap if capped else None
    shifted[m, p, w] = _gradient(x, columns == row[0], row, count, classes, *options, shifted.dtype)


@pt.kernel("m k, k n, m n! ->")
def gemm_add(a: pt.Tensor, b: pt.Tensor, c: pt.Tensor, *, atomic: bool) -> None:
    """`c += a @ b`. Each element is added to once, so an atomic changes only who waits for memory."""
    m, n = pt.tile("m n")
    acc = multiply(a, b, m, n, False)
    if atomic:
        pt.atomic_add(c, (m, n), acc)
    else:
        c[m, n] = c[m, n] + acc


def _times(gradient: pt.Tile, factor: pt.Tile) -> pt.Tile:
    """An ignored row stays 0, whatever the factor."""
    return pt.where(gradient == 0, gradient, gradient * factor)


@pt.kernel("n, () -> n", schedule=schedules.scale)
def scale_gradient(gradient: pt.Tensor, dloss: pt.Tensor, scaled: pt.Tensor) -> None:
    n = pt.tile("n")
    scaled[n] = _times(gradient[n], dloss[()])


@pt.kernel("n!, () ->", schedule=schedules.scale)
def scale_in_place(gradient: pt.Tensor, dloss: pt.Tensor) -> None:
    n, factor = pt.tile("n"), dloss[()]
    if factor != 1:
        gradient[n] = _times(gradient[n], factor)
