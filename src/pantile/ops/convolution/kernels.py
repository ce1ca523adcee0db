"""Convolutions over channels-last views. Output position p and tap r meet at row `p * stride + top + r * down`.

A program takes a box of images, rows and columns. Its window for one tap is the same box, shifted, and what falls
outside the image reads as 0, which is the padding. The schedule gives the box and the depth in channels. The
interpreter has none, and would waste its time on huge ones, so there the host gives them.
"""

from __future__ import annotations

from itertools import product
from typing import Any, NamedTuple

import pantile as pt
from pantile.ops.convolution import schedules
from pantile.ops.convolution.boxes import Box, Pair
from pantile.ops.convolution.patches import Patch
from pantile.ops.gemm.kernels import accumulate

Spans = tuple[pt.Span, pt.Span, pt.Span]
Sums = dict[tuple[int, ...], pt.Tile]


class Offsets(NamedTuple):
    """The input's row and column for the first output's first tap, and how far apart the taps are."""

    top: int
    left: int
    down: int
    across: int

    def corner(self, r: pt.Tile, s: pt.Tile) -> tuple[pt.Tile, pt.Tile]:
        return self.top + r * self.down, self.left + s * self.across


def _shifted(box: Spans, stride: Pair, row: pt.Tile | int, column: pt.Tile | int) -> Spans:
    b, p, q = box
    return b.pad(), p.pad() * stride[0] + row, q.pad() * stride[1] + column


def _as_rows(tile: pt.Tile) -> pt.Tile:
    return tile.reshape(-1, tile.shape[-1])


def _counts(box: Box) -> tuple[pt.Tile, ...]:
    return tuple(pt.cdiv(pt.size(dim), side) for dim, side in zip("bpq", box, strict=True))


def _box_numbers(box: Box) -> pt.Span:
    images, rows, columns = _counts(box)
    return pt.span("b*p*q").narrow(stop=images * rows * columns)


def _numbered(box: Box, number: Any) -> Spans:
    corner = zip("bpq", box, pt.unravel(number, _counts(box)), strict=True)
    b, p, q = (pt.span(dim, size=side).pad() + at * side for dim, side, at in corner)
    return b, p, q


def _within_output(box: Spans, stride: Pair, row: pt.Tile, column: pt.Tile) -> Spans:
    """`_shifted`, less what overhangs the output. An infinity of x would there meet a gradient of 0, and make NaN."""
    b, p, q = box
    return b, p.narrow(stop=pt.size("p")) * stride[0] + row, q.narrow(stop=pt.size("q")) * stride[1] + column


@pt.kernel("... b h w c, ... o r s c, ... o? -> ... b p q o; r*s*c", schedule=schedules.convolve)
def convolve(
    x: pt.Tensor,
    weight: pt.Tensor,
    bias: pt.Tensor | None,
    y: pt.Tensor,
    offsets: Offsets,
    *,
    stride: Pair,
    box: Box | None = None,
    depth: int | None = None,
) -> None:
    b, p, q = pt.tile("b p q", size=box)
    o, depth = pt.tile("o"), depth or pt.tile_size("c")
    steps = pt.cdiv(pt.size("c"), depth), pt.size("r"), pt.size("s")
    acc = pt.zeros((b.size * p.size * q.size, o), pt.float32)
    for step in pt.steps(pt.span("r*s*c").narrow(stop=steps[0] * steps[1] * steps[2]), size=1):
        block, r, s = pt.unravel(step.start, steps)
        c = pt.span("c", size=depth).pad() + block * depth
        window = x[..., *_shifted((b, p, q), stride, *offsets.corner(r, s)), c]
        acc = accumulate(_as_rows(window), weight[..., o, r, s, c].T, acc)
    if bias is not None:
        acc += bias[..., o]
    y[..., b, p, q, o] = acc.reshape(b.size, p.size, q.size, o)


@pt.kernel("... b h w c, ... b p q o -> ... o t c; b*p*q")
def correlate(
    x: pt.Tensor, dy: pt.Tensor, dweight: pt.Tensor, offsets: Offsets, width: int, *, stride: Pair, box: Box, taps: int
) -> None:
    """The weight's gradient. Tap t is `r * width + s`, and a program keeps `taps` of them."""
    first = pt.tile("t", size=taps).start
    o, c = pt.tile("o c")
    places = [divmod(first + i, width) for i in range(taps)]
    sums = [pt.zeros((o, c), pt.float32) for _ in places]
    for number in pt.steps(_box_numbers(box), size=1):
        spans = _numbered(box, number.start)
        grad = _as_rows(dy[..., *spans, o]).T
        windows = [x[..., *_shifted(spans, stride, *offsets.corner(r, s)), c] for r, s in places]
        sums = [accumulate(grad, _as_rows(window), acc) for window, acc in zip(windows, sums, strict=True)]
    for i, acc in enumerate(sums):
        dweight[..., o, first + i, c] = acc


@pt.kernel("... b h w c, ... b p q o, ... o t c!", schedule=pt.Schedule(loader=False, stages=1))
def correlate_nans(
    x: pt.Tensor, dy: pt.Tensor, dweight: pt.Tensor, offsets: Offsets, width: int, *, stride: Pair
) -> None:
    """Makes any NaN of the weight's gradient again, since TMA cannot leave out what `_within_output` does."""
    t, (o, c), box = pt.index("t"), pt.tile("o c"), (1, 1, 32)
    found = dweight[..., o, t, c]
    if pt.any(pt.isnan(found)):
        (r, s), (images, rows, columns), acc = divmod(t, width), _counts(box), pt.zeros((o, c), pt.float32)
        for number in range(images * rows * columns):
            spans = _numbered(box, number)
            window = x[..., *_within_output(spans, stride, *offsets.corner(r, s)), c].pad(0, 1).pad(0, 2)
            acc = accumulate(_as_rows(dy[..., *spans, o]).T, _as_rows(window), acc)
        dweight[..., o, t, c] = pt.where(pt.isnan(found), acc, found)


@pt.kernel("b h w c g, o r s c g, o g? -> b p q o g", schedule=schedules.convolve_depthwise)
def convolve_depthwise(
    x: pt.Tensor,
    weight: pt.Tensor,
    bias: pt.Tensor | None,
    y: pt.Tensor,
    top: int,
    left: int,
    *,
    patch: Patch,
    box: Box | None = None,
) -> None:
    """For groups too narrow for an MMA. A thread has a patch of outputs, which share the inputs it loads."""
    b, p, q = pt.tile("b p q", size=box)
    o, g = pt.index("o"), pt.tile("g")
    (height, width), (down, across) = patch.outputs, patch.dilation
    rows = pt.span("p", size=pt.cdiv(p.size, height)).pad() * height + p.start
    columns = pt.span("q", size=pt.cdiv(q.size, width)).pad() * width + q.start
    places, taps = [[*product(*map(range, sides))] for sides in (patch.outputs, patch.taps)]
    sums = {place: pt.zeros((b.size, rows.size, columns.size, g), pt.float32) for place in places}

    def add(sums: Sums, c: pt.Tile | int, r: pt.Tile | int, s: pt.Tile | int) -> Sums:
        sums = dict(sums)
        weights = {(i, j): weight[o, r + i, s + j, c, g] for i, j in taps}
        for (i, j), meetings in patch.inputs():
            spans = _shifted((b, rows, columns), patch.stride, top + r * down + i, left + s * across + j)
            window = x[*spans, c, g]
            for place, tap in meetings:
                sums[place] += window * weights[tap]
        return sums

    if patch.whole:
        sums = add(sums, 0, 0, 0)
    else:
        for c in range(pt.size("c")):
            for r in range(0, pt.size("r"), patch.taps[0]):
                for s in range(0, pt.size("s"), patch.taps[1]):
                    sums = add(sums, c, r, s)
    for (i, j), acc in sums.items():
        y[b, rows + i, columns + j, o, g] = acc if bias is None else acc + bias[o, g]


@pt.kernel("b h w c g, b p q o g -> o t c g; b*p*q")
def correlate_depthwise(
    x: pt.Tensor, dy: pt.Tensor, dweight: pt.Tensor, offsets: Offsets, width: int, *, stride: Pair, box: Box, taps: int
) -> None:
    first = pt.tile("t", size=taps).start
    (o, c), g = pt.index("o c"), pt.tile("g")
    places = [divmod(first + i, width) for i in range(taps)]
    sums = [pt.zeros((*box, g), pt.float32) for _ in places]  # threads meet once, after the loop
    for number in pt.steps(_box_numbers(box), size=1):
        spans = _numbered(box, number.start)
        grad = dy[*spans, o, g]
        boxes_of_x = [_within_output(spans, stride, *offsets.corner(r, s)) for r, s in places]
        windows = [x[*each, c, g].pad(0, 1).pad(0, 2) for each in boxes_of_x]
        sums = [acc + grad * window for window, acc in zip(windows, sums, strict=True)]
    for i, acc in enumerate(sums):
        dweight[o, first + i, c, g] = pt.sum(_as_rows(acc), 0)


@pt.kernel("... g -> ... g", schedule=pt.Schedule(tile={"g": 256}))
def collect(x: pt.Tensor, rows: pt.Tensor) -> None:
    """A copy of something small, which does not repay a transposition in tiles."""
    g = pt.tile("g")
    rows[..., g] = x[..., g]


@pt.kernel("b h w c -> b h v d", schedule=schedules.surround)
def surround(x: pt.Tensor, wider: pt.Tensor, left: int) -> None:
    """A copy with zeros to the left and right of each row, and after the channels."""
    b, h, v, d = pt.tile("b h v d")
    wider[b, h, v, d] = x[b, h, v - left, d]
