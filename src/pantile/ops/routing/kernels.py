"""Chooses each token's experts. A tile is tokens by groups by the experts of a group."""

from __future__ import annotations

import math

import pantile as pt
from pantile.ops._online_softmax import recentred
from pantile.ops._rows import power_of_two

_EXPERTS = (1, 2)
_OUT, _FIRST = -(2**31), 2**31 - 1  # the keys of what cannot be chosen, and of NaN
_TINY = 1e-20  # added to a sum of sigmoids, as DeepSeek-V3 does


def _keys(x: pt.Tile) -> pt.Tile:
    """Integers in the order of x, with the two zeros equal and NaN greatest."""
    size = x.bitcast(pt.int32) & _FIRST
    return pt.where(pt.isnan(x), _FIRST, pt.where(x < 0, -size, size))


def _is_best(keys: pt.Tile, index: pt.Tile, axes: int | tuple[int, ...]) -> pt.Tile:
    """True at the greatest key with the lowest index."""
    tied = keys == pt.max(keys, axes, keepdims=True)
    return index == pt.min(pt.where(tied, index, _FIRST), axes, keepdims=True)


def _in_best_groups(scores: pt.Tile, index: pt.Tile, group: pt.Tile, count: int, by_two: bool) -> pt.Tile:
    worth = pt.max(scores, 2, keepdims=True)
    if by_two and pt.size("s") > 1:
        worth += pt.max(pt.where(_is_best(_keys(scores), index, 2), -math.inf, scores), 2, keepdims=True)
    keys = _keys(worth)
    for _ in range(count):
        keys = pt.where(_is_best(keys, group, 1), _OUT, keys)
    return keys == _OUT


def _weights(logits: pt.Tile, among: pt.Tile | None, sigmoid: bool) -> pt.Tile:
    """The scores, or with `among` their shares of those experts' sum."""
    logits = logits if among is None else pt.where(among, logits, -math.inf)
    if sigmoid:
        scores = pt.sigmoid(logits)
        return scores if among is None else scores / (pt.sum(scores, _EXPERTS, keepdims=True) + _TINY)
    peak = pt.max(logits, _EXPERTS, keepdims=True)
    scores = pt.exp(logits - pt.where(peak == -math.inf, 0.0, peak))
    return scores * (1 / pt.maximum(pt.sum(scores, _EXPERTS, keepdims=True), 1.0))


def _experts() -> pt.Tile:
    return pt.span("g").index[None, :, None] * pt.size("s") + pt.span("s").index[None, None, :]


def _whole_tokens(call: pt.Call) -> pt.Schedule:
    """Eight experts to a thread: one wide load, and a token of up to 256 is within a warp, so needs no barrier."""
    tile = {dim: power_of_two(call.sizes[dim]) for dim in "gs"}
    sharers = max(tile["g"] * tile["s"] // 8, 1)
    threads = min(max(sharers, 128), 512)
    return pt.Schedule(tile={"m": max(threads // sharers, 1), **tile}, warps=threads // call.target.warp_size)


@pt.kernel("m g s, g s? -> m k: float32, m k: int32", schedule=_whole_tokens)
def choose_experts(
    logits: pt.Tensor,
    bias: pt.Tensor | None,
    weights: pt.Tensor,
    ids: pt.Tensor,
    top_groups: int,
    *,
    sigmoid: bool,
    renormalize: bool,
    grouped: bool,
) -> None:
    m, index = pt.tile("m"), _experts()
    x = logits[m, :, :].astype(pt.float32)
    # The logits are in the scores' order, and do not tie where those round to 0 or 1.
    scores = x if bias is None else _weights(x, None, sigmoid) + bias[None, :, :]
    keys = _keys(scores)
    if grouped:
        allowed = _in_best_groups(scores, index, pt.span("g")[None, :, None], top_groups, by_two=bias is not None)
        keys = pt.where(allowed, keys, _OUT)
    rank = pt.full_like(keys, -1)
    for choice in range(pt.size("k")):
        best = _is_best(keys, index, _EXPERTS)
        keys, rank = pt.where(best, _OUT, keys), pt.where(best, choice, rank)
    weights[m[:, None, None], rank] = _weights(x, rank >= 0 if renormalize else None, sigmoid)
    ids[m[:, None, None], rank] = index


@pt.kernel("m g s, m k, m k -> m g s", schedule=_whole_tokens)
def choice_backward(
    logits: pt.Tensor, ids: pt.Tensor, dweights: pt.Tensor, dlogits: pt.Tensor, *, sigmoid: bool, renormalize: bool
) -> None:
    m, index = pt.tile("m"), _experts()
    x = logits[m, :, :].astype(pt.float32)
    dscores, chosen = pt.full_like(x, 0.0), pt.full_like(x, False, pt.bool_)
    for choice in range(pt.size("k")):
        hit = index == ids[m, choice][:, None, None]
        dscores, chosen = pt.where(hit, dweights[m, choice][:, None, None], dscores), chosen | hit
    scores = _weights(x, chosen if renormalize else None, sigmoid)
    if renormalize or not sigmoid:
        dscores -= pt.sum(scores * dscores, _EXPERTS, keepdims=True)
    dx = scores * dscores * pt.sigmoid(-x) if sigmoid else scores * recentred(scores, dscores, _EXPERTS)
    dlogits[m, :, :] = pt.where(chosen, dx, 0.0) if renormalize or sigmoid else dx
