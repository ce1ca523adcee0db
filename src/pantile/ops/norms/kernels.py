"""One set of kernels for the three norms. Layer norm is RMS norm of rows that have been centred."""

from __future__ import annotations

from typing import Any

import pantile as pt
from pantile.ops.norms import schedules
from pantile.ops.quantization.kernels import Block, store_quantized, tile_of_blocks

FORWARD = "... m n, ... m n?, n?, n? -> ... m n, ... m n?, ... m: float32?, ... m: float32?"


def read(x: pt.Tensor, residual: pt.Tensor | None, m: pt.Span, n: pt.Span, cache: str | None = None) -> pt.Tile:
    """What is normalised. A sum is rounded first, so that the backward pass sees the same values."""
    row = pt.load(x, (..., m, n), cache=cache)
    return row if residual is None else (row + pt.load(residual, (..., m, n), cache=cache)).astype(x.dtype)


def optional(tensor: pt.Tensor | None, *index: Any) -> pt.Tile | None:
    """Kernels load all that they need before their first sum or store, so that the loads are in flight together."""
    return None if tensor is None else tensor[index]


def affine(row: pt.Tile, gain: pt.Tile | None, shift: pt.Tile | None, offset: float, offsets: bool) -> pt.Tile:
    if gain is not None:
        row = row * (gain + offset if offsets else gain)
    return row if shift is None else row + shift


def average(x: pt.Tile) -> pt.Tile:
    return pt.sum(x, 1, keepdims=True) * (1 / pt.size("n"))


@pt.kernel(FORWARD, schedule=schedules.whole)
def norm(
    x: pt.Tensor,
    residual: pt.Tensor | None,
    weight: pt.Tensor | None,
    bias: pt.Tensor | None,
    y: pt.Tensor,
    total: pt.Tensor | None,
    mean: pt.Tensor | None,
    rstd: pt.Tensor | None,
    eps: float,
    offset: float,
    *,
    centre: bool,
    offsets: bool,
) -> None:
    m, n = pt.tile("m"), pt.span("n")
    row, gain, shift = read(x, residual, m, n), optional(weight, n), optional(bias, n)
    if total is not None:
        total[..., m, n] = row
    if centre:
        middle = pt.sum(row, 1, keepdims=True) / pt.size("n")
        row = row - middle
        if x.dtype is pt.float32:  # the mean's own rounding error can be as large as the spread
            error = average(row)
            row, middle = row - error, middle + error
        if mean is not None:
            mean[..., m] = middle[:, 0]
    scale = pt.rsqrt(average(row * row) + eps)
    y[..., m, n] = affine(row * scale, gain, shift, offset, offsets)
    if rstd is not None:
        rstd[..., m] = scale[:, 0]


@pt.kernel("... m n, ... m n, n? -> ... m n, ... i j, ... m n", schedule=schedules.whole)
def norm_quantized(
    x: pt.Tensor,
    residual: pt.Tensor,
    weight: pt.Tensor | None,
    q: pt.Tensor,
    scale: pt.Tensor,
    total: pt.Tensor,
    eps: float,
    *,
    block: Block,
) -> None:
    m, n = pt.tile("m"), tile_of_blocks("n", block[1], whole=True)
    row, gain = read(x, residual, m, n), optional(weight, n)
    total[..., m, n] = row
    normed = affine(row * pt.rsqrt(average(row * row) + eps), gain, None, 0.0, False)
    store_quantized(normed.astype(x.dtype), q, scale, m, n, block)


@pt.kernel(FORWARD, schedule=schedules.stepped)
def norm_stepped(
    x: pt.Tensor,
    residual: pt.Tensor | None,
    weight: pt.Tensor | None,
    bias: pt.Tensor | None,
    y: pt.Tensor,
    total: pt.Tensor | None,
    mean: pt.Tensor | None,
    rstd: pt.Tensor | None,
    eps: float,
    offset: float,
    *,
    centre: bool,
    offsets: bool,
) -> None:
    m = pt.tile("m")
    sums = errors = squares = pt.zeros((m, pt.tile_size("n")), pt.float32)
    if centre:
        for n in pt.steps("n", reverse=True):  # each pass starts where the last ended, which is still in L2
            sums += read(x, residual, m, n, "keep")
        middle = pt.sum(sums, 1, keepdims=True) / pt.size("n")
    for n in pt.steps("n"):
        part = read(x, residual, m, n, "keep")
        if centre:
            part = part - middle
            errors += part
        squares += part * part
    variance = average(squares)
    if centre:
        error = average(errors)
        variance = pt.maximum(variance - error * error, 0.0)
        if mean is not None:
            mean[..., m] = (middle + error)[:, 0]
    scale = pt.rsqrt(variance + eps)
    if rstd is not None:
        rstd[..., m] = scale[:, 0]
    for n in pt.steps("n", reverse=True):
        row, gain, shift = read(x, residual, m, n, "once"), optional(weight, n), optional(bias, n)
        if total is not None:
            pt.store(total, (..., m, n), row, cache="once")
        normed = (row - middle - error if centre else row) * scale
        pt.store(y, (..., m, n), affine(normed, gain, shift, offset, offsets), cache="once")


def normalised(x: pt.Tensor, mean: pt.Tensor | None, scale: pt.Tile, m: pt.Span, n: pt.Span) -> pt.Tile:
    return (x[..., m, n] if mean is None else x[..., m, n] - mean[..., m][:, None]) * scale


@pt.kernel("... m n, ... m n, n?, ... m?, ... m -> ... m: float32, ... m: float32?", schedule=schedules.projections)
def norm_projections(
    x: pt.Tensor,
    dy: pt.Tensor,
    weight: pt.Tensor | None,
    mean: pt.Tensor | None,
    rstd: pt.Tensor,
    slope: pt.Tensor,
    level: pt.Tensor | None,
    offset: float,
    *,
    offsets: bool,
) -> None:
    """The two averages that `norm_backward` needs, for rows too long for it to hold."""
    m = pt.tile("m")
    scale = rstd[..., m][:, None]
    slopes = levels = pt.zeros((m, pt.tile_size("n")), pt.float32)
    for n in pt.steps("n"):
        grad = affine(dy[..., m, n], optional(weight, n), None, offset, offsets)
        slopes += grad * normalised(x, mean, scale, m, n)
        if level is not None:
            levels += grad
    slope[..., m] = average(slopes)[:, 0]
    if level is not None:
        level[..., m] = average(levels)[:, 0]


@pt.kernel(
    "... m n, ... m n, ... m n?, n?, ... m?, ... m, ... m?, ... m? -> ... m n?, ... p n?, ... p n?",
    schedule=schedules.backward,
)
def norm_backward(
    x: pt.Tensor,
    dy: pt.Tensor,
    dtotal: pt.Tensor | None,
    weight: pt.Tensor | None,
    mean: pt.Tensor | None,
    rstd: pt.Tensor,
    slope: pt.Tensor | None,
    level: pt.Tensor | None,
    dx: pt.Tensor | None,
    dweight: pt.Tensor | None,
    dbias: pt.Tensor | None,
    offset: float,
    *,
    offsets: bool,
) -> None:
    """Each of p programs goes down its run of the rows, and leaves partial sums of the parameters' gradients."""
    split = dweight is not None or dbias is not None
    part, rows = pt.split("m", over="p") if split else (None, pt.tile("m"))
    n = pt.span("n") if dx is not None and slope is None else pt.tile("n")
    weights = biases = pt.zeros((pt.tile_size("m"), n), pt.float32)
    gain = optional(weight, n)
    for m in pt.steps(rows) if split else (rows,):
        scale = rstd[..., m][:, None]
        row, grad, extra = normalised(x, mean, scale, m, n), dy[..., m, n], optional(dtotal, ..., m, n)
        if dweight is not None:
            weights += grad * row
        if dbias is not None:
            biases += grad
        if dx is not None:
            grad = affine(grad, gain, None, offset, offsets)
            result = grad - row * (average(grad * row) if slope is None else slope[..., m][:, None])
            if mean is not None:
                result -= average(grad) if level is None else level[..., m][:, None]
            dx[..., m, n] = result * scale if extra is None else result * scale + extra
    if dweight is not None:
        dweight[..., part, n] = pt.sum(weights, 0)
    if dbias is not None:
        dbias[..., part, n] = pt.sum(biases, 0)


@pt.kernel("p n?, p n? -> n?, n?", schedule=schedules.parameters)
def norm_parameters(
    weights: pt.Tensor | None, biases: pt.Tensor | None, dweight: pt.Tensor | None, dbias: pt.Tensor | None
) -> None:
    """Adds up the partials in a fixed order, so that every run gives the same bits."""
    n = pt.tile("n")
    for partials, total in ((weights, dweight), (biases, dbias)):
        if partials is not None and total is not None:
            acc = pt.zeros((pt.tile_size("p"), n), pt.float32)
            for p in pt.steps("p"):
                acc += partials[p, n]
            total[n] = pt.sum(acc, 0)
