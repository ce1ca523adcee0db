"""Softmax and its gradient: for rows that fit in a program, for longer ones, and for a few very long ones."""

from __future__ import annotations

import math

import pantile as pt
from pantile.ops.softmax import schedules

LOG2_E = 1 / math.log(2)


def weights(x: pt.Tile, top: pt.Tile) -> pt.Tile:
    """`exp(x - top)`, which is 0 where both are -inf."""
    return pt.exp2((x - pt.where(top == -math.inf, 0.0, top)) * LOG2_E)


def inverse(total: pt.Tile) -> pt.Tile:
    return pt.where(total == 0, 0.0, 1 / total)


def running_statistics(x: pt.Tensor, m: pt.Span, columns: pt.Span | str) -> tuple[pt.Tile, pt.Tile]:
    """Each row's largest element and the sum of its `weights`, in one pass."""
    top, total = pt.full((m, 1), -math.inf, pt.float32), pt.zeros((m, 1), pt.float32)
    for n in pt.steps(columns):
        part = pt.load(x, (..., m, n), cache="keep")
        new = pt.maximum(top, pt.max(part, 1, keepdims=True))
        total = total * weights(top, new) + pt.sum(weights(part, new), 1, keepdims=True)
        top = new
    return top, total


def running_dot(y: pt.Tensor, dy: pt.Tensor, m: pt.Span, columns: pt.Span | str) -> pt.Tile:
    acc = pt.zeros((m, pt.tile_size("n")), pt.float32)
    for n in pt.steps(columns):
        acc += pt.load(y, (..., m, n), cache="keep") * pt.load(dy, (..., m, n), cache="keep")
    return pt.sum(acc, 1, keepdims=True)


@pt.kernel("... m n -> ... m n", schedule=schedules.whole)
def softmax(x: pt.Tensor, y: pt.Tensor) -> None:
    m = pt.tile("m")
    row = x[..., m, :]
    e = weights(row, pt.max(row, 1, keepdims=True))
    y[..., m, :] = e * inverse(pt.sum(e, 1, keepdims=True))


@pt.kernel("... m n -> ... m n", schedule=schedules.stepped)
def softmax_stepped(x: pt.Tensor, y: pt.Tensor) -> None:
    m = pt.tile("m")
    top, total = running_statistics(x, m, "n")
    scale = inverse(total)
    for n in pt.steps("n", reverse=True):  # what was read last is likeliest to be in the cache
        pt.store(y, (..., m, n), weights(pt.load(x, (..., m, n), cache="once"), top) * scale, cache="once")


@pt.kernel("... m n -> ... m p: float32, ... m p: float32", schedule=schedules.shared)
def softmax_parts(x: pt.Tensor, tops: pt.Tensor, totals: pt.Tensor) -> None:
    m = pt.tile("m")
    part, columns = pt.split("n", over="p")
    top, total = running_statistics(x, m, columns)
    tops[..., m, part] = top[:, 0]
    totals[..., m, part] = total[:, 0]


@pt.kernel("... m n, ... m p, ... m p -> ... m n", schedule=schedules.shared)
def softmax_from_parts(x: pt.Tensor, tops: pt.Tensor, totals: pt.Tensor, y: pt.Tensor) -> None:
    m, n = pt.tile("m n")
    row, part_tops, part_totals = x[..., m, n], tops[..., m, :], totals[..., m, :]
    top = pt.max(part_tops, 1, keepdims=True)
    total = pt.sum(part_totals * weights(part_tops, top), 1, keepdims=True)
    y[..., m, n] = weights(row, top) * inverse(total)


@pt.kernel("... m n, ... m n -> ... m n", schedule=schedules.whole_backward)
def softmax_backward(y: pt.Tensor, dy: pt.Tensor, dx: pt.Tensor) -> None:
    m = pt.tile("m")
    row, grad = y[..., m, :], dy[..., m, :]
    dx[..., m, :] = row * (grad - pt.sum(row * grad, 1, keepdims=True))


@pt.kernel("... m n, ... m n -> ... m n", schedule=schedules.stepped_backward)
def softmax_backward_stepped(y: pt.Tensor, dy: pt.Tensor, dx: pt.Tensor) -> None:
    m = pt.tile("m")
    dot = running_dot(y, dy, m, "n")
    for n in pt.steps("n", reverse=True):
        row, grad = pt.load(y, (..., m, n), cache="once"), pt.load(dy, (..., m, n), cache="once")
        pt.store(dx, (..., m, n), row * (grad - dot), cache="once")


@pt.kernel("... m n, ... m n -> ... m p: float32", schedule=schedules.shared_backward)
def softmax_backward_parts(y: pt.Tensor, dy: pt.Tensor, dots: pt.Tensor) -> None:
    m = pt.tile("m")
    part, columns = pt.split("n", over="p")
    dots[..., m, part] = running_dot(y, dy, m, columns)[:, 0]


@pt.kernel("... m n, ... m n, ... m p -> ... m n", schedule=schedules.shared_backward)
def softmax_backward_from_parts(y: pt.Tensor, dy: pt.Tensor, dots: pt.Tensor, dx: pt.Tensor) -> None:
    m, n = pt.tile("m n")
    dx[..., m, n] = y[..., m, n] * (dy[..., m, n] - pt.sum(dots[..., m, :], 1, keepdims=True))
