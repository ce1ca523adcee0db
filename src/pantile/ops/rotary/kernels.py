"""The rotation of queries and keys by their positions."""

from __future__ import annotations

import pantile as pt
from pantile.ops._indices import names_row, nan_unless
from pantile.ops.rotary import schedules

_Heads = tuple[pt.Tile, pt.Span, pt.Span]
_Angles = tuple[pt.Tile, ...]


def rotate(first: pt.Tile, second: pt.Tile, *angles: pt.Tile) -> tuple[pt.Tile, pt.Tile]:
    """Rotates each point `(first, second)` by a cosine and a sine. A further two are for its second element."""
    return first * angles[0] - second * angles[1], second * angles[-2] + first * angles[-1]


def _rotate_halves(x: pt.Tensor, y: pt.Tensor, at: _Heads, angles: _Angles, pairs: int) -> None:
    low, high = (*at, pt.span("r")), (*at, pt.span("r") + pairs)
    y[low], y[high] = rotate(x[low], x[high], *angles)


def _rotate_neighbours(x: pt.Tensor, y: pt.Tensor, at: _Heads, angles: _Angles, pairs: int) -> None:
    (_, s, heads), width = at, pt.span("r").size
    index = (*at, pt.span("d", 0, size=2 * width).narrow(stop=2 * pairs))
    points = x[index].pad(0, -1).reshape(s, heads, width, 2)
    columns = [each.pad(0, -1)[..., None] for each in angles]
    rotated = rotate(points[..., :1], points[..., 1:], *columns)
    y[index] = pt.concatenate(rotated, -1).reshape(s, heads, 2 * width)


@pt.kernel("b s h d?, b s g d?, b t r, b t r, b s? -> b s h d?, b s g d?", schedule=schedules.rope)
def rope(
    q: pt.Tensor | None,
    k: pt.Tensor | None,
    cos: pt.Tensor,
    sin: pt.Tensor,
    positions: pt.Tensor | None,
    q_out: pt.Tensor | None,
    k_out: pt.Tensor | None,
    *,
    pairs: int,
    partial: bool,
    interleaved: bool,
    inverse: bool,
) -> None:
    """A program takes every head of its tokens, which share their angles. `pairs` is the size of r."""
    b, s = pt.index("b"), pt.tile("s")
    rows = s if positions is None else positions[b, s]

    def marked(x: pt.Tile) -> pt.Tile:
        if positions is None:
            return x
        return nan_unless(names_row(positions[b, s], pt.size("t"), "rope: positions")[:, None, None], x)

    for x, y, dim in ((q, q_out, "h"), (k, k_out, "g")):
        if x is not None and y is not None:
            cosines, sines = cos[b, rows, :][:, None, :], sin[b, rows, :][:, None, :]  # each in the layout of its x
            angles = marked(cosines), -sines if inverse else sines
            for heads in pt.steps(dim):
                (_rotate_neighbours if interleaved else _rotate_halves)(x, y, (b, s, heads), angles, pairs)
                if partial:
                    for d in pt.steps(pt.span("d", 2 * pairs)):
                        y[b, s, heads, d] = marked(x[b, s, heads, d])


@pt.kernel("b s h d?, b s g d?, b s r, b s r, b s r, b s r -> b s h d?, b s g d?", schedule=schedules.rope)
def rope_per_element(
    q: pt.Tensor | None,
    k: pt.Tensor | None,
    first_cos: pt.Tensor,
    first_sin: pt.Tensor,
    second_cos: pt.Tensor,
    second_sin: pt.Tensor,
    q_out: pt.Tensor | None,
    k_out: pt.Tensor | None,
    *,
    pairs: int,
    partial: bool,
    interleaved: bool,
    inverse: bool,
) -> None:
    """The two elements of a pair have tables of their own. `inverse` gives the transpose."""
    b, s = pt.index("b"), pt.tile("s")
    for x, y, dim in ((q, q_out, "h"), (k, k_out, "g")):
        if x is not None and y is not None:
            c1, s1, c2, s2 = (each[b, s, :][:, None, :] for each in (first_cos, first_sin, second_cos, second_sin))
            angles = (c1, -s2, c2, -s1) if inverse else (c1, s1, c2, s2)
            for heads in pt.steps(dim):
                (_rotate_neighbours if interleaved else _rotate_halves)(x, y, (b, s, heads), angles, pairs)
                if partial:
                    for d in pt.steps(pt.span("d", 2 * pairs)):
                        y[b, s, heads, d] = x[b, s, heads, d]
