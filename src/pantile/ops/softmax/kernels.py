"""Softmax and its gradient: for rows that fit in a program, and for longer ones."""

from __future__ import annotations

import math

import pantile as pt
from pantile.ops import _tpu
from pantile.ops._online_softmax import OnlineSoftmax, inverse, recentred, weights
from pantile.ops._rows import whole_rows

_HEAVY = 0.6  # at most one weight of a row is larger


def running_statistics(x: pt.Tensor, m: pt.Span) -> OnlineSoftmax:
    """In one pass. Each element is a partial with one weight."""
    rows = OnlineSoftmax(pt.full((m, 1), -math.inf, pt.float32), pt.zeros((m, 1), pt.float32))
    for n in pt.steps("n"):
        rows = rows.merge(OnlineSoftmax(pt.load(x, (..., m, n), cache="keep"), 1.0), 1)
    return rows


def running_sums(y: pt.Tensor, dy: pt.Tensor, m: pt.Span) -> list[pt.Tile]:
    """Of `y * dy`. In float32, then also of `y * dy` and of `y` without a heavy weight."""
    sums = (pt.zeros((m, pt.tile_size("n")), pt.float32),) * (3 if y.dtype is pt.float32 else 1)
    for n in pt.steps("n"):
        row, grad = pt.load(y, (..., m, n), cache="keep"), pt.load(dy, (..., m, n), cache="keep")
        light = pt.where(row > _HEAVY, 0.0, row)
        sums = tuple(acc + term for acc, term in zip(sums, (row * grad, light * grad, light)))
    return [pt.sum(acc, 1, keepdims=True) for acc in sums]


def gradient(row: pt.Tile, grad: pt.Tile, dot: pt.Tile, *light: pt.Tile) -> pt.Tile:
    """At a heavy weight `grad - dot` cancels, and float32 would show it. There the other weights give it."""
    return row * (pt.where(row > _HEAVY, grad * light[1] - light[0], grad - dot) if light else grad - dot)


@pt.kernel("... m n -> ... m n", schedule=whole_rows)
def softmax(x: pt.Tensor, y: pt.Tensor) -> None:
    m = pt.tile("m")
    row = x[..., m, :]
    p = weights(row, pt.max(row, 1, keepdims=True))
    y[..., m, :] = p * inverse(pt.sum(p, 1, keepdims=True))


@pt.kernel("... m n -> ... m n", schedule=_tpu.rows)
def softmax_stepped(x: pt.Tensor, y: pt.Tensor) -> None:
    m = pt.tile("m")
    rows = running_statistics(x, m)
    scale = rows.normalizer()
    for n in pt.steps("n", reverse=True):  # what was read last is likeliest to be in L2
        pt.store(y, (..., m, n), weights(pt.load(x, (..., m, n), cache="once"), rows.row_max) * scale, cache="once")


@pt.kernel("... m n, ... m n -> ... m n", schedule=whole_rows)
def softmax_backward(y: pt.Tensor, dy: pt.Tensor, dx: pt.Tensor) -> None:
    m = pt.tile("m")
    row, grad = y[..., m, :], dy[..., m, :]
    grad = grad - pt.sum(row * grad, 1, keepdims=True)
    dx[..., m, :] = row * (recentred(row, grad, 1) if y.dtype is pt.float32 else grad)


@pt.kernel("... m n, ... m n -> ... m n", schedule=_tpu.rows)
def softmax_backward_stepped(y: pt.Tensor, dy: pt.Tensor, dx: pt.Tensor) -> None:
    m = pt.tile("m")
    sums = running_sums(y, dy, m)
    for n in pt.steps("n", reverse=True):
        row, grad = pt.load(y, (..., m, n), cache="once"), pt.load(dy, (..., m, n), cache="once")
        pt.store(dx, (..., m, n), gradient(row, grad, *sums), cache="once")
