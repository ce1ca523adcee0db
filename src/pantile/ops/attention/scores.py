"""What the options do to a tile of scores. The forward and the backward kernels share it."""

from __future__ import annotations

from typing import Any, NamedTuple

import pantile as pt
from pantile.ops.attention.operands import Inputs
from pantile.ops.attention.walk import Numbers, Options, Walk


def allowed(walk: Walk, step: pt.Span, h: Any, mask: Any, mask_mod: Any) -> pt.Tile:
    """Which scores of a tile count."""
    visible = walk.in_window(step)
    if mask is not None and mask.dtype is pt.bool_:
        visible = visible & walk.read(mask, h, step)
    if mask_mod is not None:
        visible = visible & mask_mod(walk.b, h, *walk.coordinates(step))
    return visible


def distance(walk: Walk, step: pt.Span) -> pt.Tile:
    """From the diagonal, which ends in the bottom right corner."""
    rows, columns = walk.positions(step)
    return pt.abs((rows + (walk.width - walk.height)).astype(pt.float32) - columns.astype(pt.float32))


class Scores(NamedTuple):
    """The options of one head. `adjust(q @ k.T) * unit()` is the natural exponent of a weight."""

    walk: Walk
    h: Any
    x: Inputs
    numbers: Numbers
    options: Options
    score_mod: Any
    mask_mod: Any

    def unit(self) -> Any:
        return self.options.unit(self.numbers.scale, self.numbers.softcap)

    def scaled(self, s: pt.Tile) -> tuple[pt.Tile, Any]:
        return self.options.scaled(s, self.numbers.scale, self.numbers.softcap, self.x.v.dtype)

    def adjust(self, s: pt.Tile, step: pt.Span, *, derive: bool = False) -> tuple[pt.Tile, Any]:
        """Also gives, if asked, the derivative of the score by the scaled `q @ k.T`, or None where that is 1."""
        walk, (s, slope) = self.walk, self.scaled(s)
        if self.score_mod is not None and derive:
            s, inner = pt.with_derivative(self.score_mod, s, walk.b, self.h, *walk.coordinates(step))
            slope = inner if slope is None else slope * inner
        elif self.score_mod is not None:
            s = self.score_mod(s, walk.b, self.h, *walk.coordinates(step))
        if self.score_mod is not None:  # it may ignore the score, and give fewer axes
            s = pt.zeros((walk.own.size, step.size), pt.float32) + s if s.shape != (walk.own.size, step.size) else s
        if self.x.slopes is not None:
            s = s - self.x.slopes[walk.b, self.h] * distance(walk, step)
        if self.x.mask is not None and self.x.mask.dtype is not pt.bool_:
            s = s + walk.read(self.x.mask, self.h, step)
        return s, slope

    def allowed(self, step: pt.Span) -> pt.Tile:
        return allowed(self.walk, step, self.h, self.x.mask, self.mask_mod)

    def kept(self, step: pt.Span) -> pt.Tile:
        """Which weights dropout spares. That depends on the seed and their coordinates, and not on the tiles."""
        draw = pt.uniform(self.x.seed[()], self.walk.b, self.h, *self.walk.coordinates(step))
        kept: pt.Tile = draw >= self.numbers.dropout
        return kept
