"""One set of kernels for the three norms. Layer norm is RMS norm of rows that have been centred."""

from __future__ import annotations

from typing import Any, NamedTuple

import pantile as pt
from pantile.ops import _tpu
from pantile.ops._rows import LONGEST, whole_rows
from pantile.ops.quantization.kernels import Block, store_quantized, tile_of_blocks


@pt.bundle("... m n, ... m n?, n?, n?")
class Inputs(NamedTuple):
    x: Any
    residual: Any
    weight: Any
    bias: Any

    def read(self, m: pt.Span, n: pt.Span, cache: str | None = None) -> pt.Tile:
        """What is normalised. A sum is rounded first, so that the backward pass sees the same values."""
        row = pt.load(self.x, (..., m, n), cache=cache)
        if self.residual is None:
            return row
        return (row + pt.load(self.residual, (..., m, n), cache=cache)).astype(self.x.dtype)

    def parameters(self, n: pt.Span) -> tuple[pt.Tile | None, pt.Tile | None]:
        return optional(self.weight, n), optional(self.bias, n)


@pt.bundle("... m n, ... m n?, ... m: float32?, ... m: float32?")
class Outputs(NamedTuple):
    y: Any
    total: Any
    mean: Any
    rstd: Any


def optional(tensor: pt.Tensor | None, *index: Any) -> pt.Tile | None:
    """Kernels load all that they need before their first sum or store, so that the loads are in flight together."""
    return None if tensor is None else tensor[index]


def affine(row: pt.Tile, gain: pt.Tile | None, shift: pt.Tile | None, offset: float, offsets: bool) -> pt.Tile:
    if gain is not None:
        row = row * (gain + offset if offsets else gain)
    return row if shift is None else row + shift


def average(x: pt.Tile) -> pt.Tile:
    return pt.sum(x, 1, keepdims=True) * (1 / pt.size("n"))


@pt.kernel("Inputs -> Outputs", schedule=whole_rows)
def norm(inputs: Inputs, outputs: Outputs, eps: float, offset: float, *, centre: bool, offsets: bool) -> None:
    y, total, mean, rstd = outputs
    m, n = pt.tile("m"), pt.span("n")
    row = inputs.read(m, n)
    parameters = inputs.parameters(n) if n.size <= LONGEST else None  # a longer row needs their registers
    if total is not None:
        total[..., m, n] = row
    if centre:
        middle = pt.sum(row, 1, keepdims=True) / pt.size("n")
        row = row - middle
        if inputs.x.dtype is pt.float32:  # the mean's own rounding error can be as large as the spread
            error = average(row)
            row, middle = row - error, middle + error
        if mean is not None:
            mean[..., m] = middle[:, 0]
    scale = pt.rsqrt(average(row * row) + eps)
    y[..., m, n] = affine(row * scale, *(parameters or inputs.parameters(n)), offset, offsets)
    if rstd is not None:
        rstd[..., m] = scale[:, 0]


@pt.kernel("Inputs -> ... m n, ... i j, ... m n", schedule=whole_rows)
def norm_quantized(
    inputs: Inputs, q: pt.Tensor, scale: pt.Tensor, total: pt.Tensor, eps: float, *, block: Block
) -> None:
    m, n = pt.tile("m"), tile_of_blocks("n", block[1], whole=True)
    row, gain = inputs.read(m, n), optional(inputs.weight, n)
    total[..., m, n] = row
    normed = affine(row * pt.rsqrt(average(row * row) + eps), gain, None, 0.0, False)
    store_quantized(normed.astype(inputs.x.dtype), q, scale, m, n, block)


@pt.kernel("Inputs -> Outputs", schedule=_tpu.rows)
def norm_stepped(inputs: Inputs, outputs: Outputs, eps: float, offset: float, *, centre: bool, offsets: bool) -> None:
    y, total, mean, rstd = outputs
    m = pt.tile("m")
    sums = errors = squares = pt.zeros((m, pt.tile_size("n")), pt.float32)
    if centre:
        for n in pt.steps("n", reverse=True):  # each pass starts where the last ended, which is still in L2
            sums += inputs.read(m, n, "keep")
        middle = pt.sum(sums, 1, keepdims=True) / pt.size("n")
    for n in pt.steps("n"):
        part = inputs.read(m, n, "keep")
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
        row, (gain, shift) = inputs.read(m, n, "once"), inputs.parameters(n)
        if total is not None:
            pt.store(total, (..., m, n), row, cache="once")
        normed = (row - middle - error if centre else row) * scale
        pt.store(y, (..., m, n), affine(normed, gain, shift, offset, offsets), cache="once")


@pt.bundle("... m n, ... m n, ... m n?, n?, ... m?, ... m")
class Backward(NamedTuple):
    """The gradients of the outputs, and what the forward pass saved."""

    x: Any
    dy: Any
    dtotal: Any
    weight: Any
    mean: Any
    rstd: Any

    def normalised(self, scale: pt.Tile, m: pt.Span, n: pt.Span) -> Any:
        return (self.x[..., m, n] if self.mean is None else self.x[..., m, n] - self.mean[..., m][:, None]) * scale


@pt.kernel("Backward -> ... m: float32, ... m: float32?", schedule=_tpu.rows)
def norm_projections(
    given: Backward, slope: pt.Tensor, level: pt.Tensor | None, offset: float, *, offsets: bool
) -> None:
    """The two averages that `norm_backward` needs, for rows too long for it to hold."""
    m = pt.tile("m")
    scale = given.rstd[..., m][:, None]
    slopes = levels = pt.zeros((m, pt.tile_size("n")), pt.float32)
    for n in pt.steps("n"):
        grad = affine(given.dy[..., m, n], optional(given.weight, n), None, offset, offsets)
        slopes += grad * given.normalised(scale, m, n)
        if level is not None:
            levels += grad
    slope[..., m] = average(slopes)[:, 0]
    if level is not None:
        level[..., m] = average(levels)[:, 0]


def _backward_rows(call: pt.Call) -> pt.Schedule:
    return whole_rows(call) if "dx" in call.dtypes and "slope" not in call.dtypes else _tpu.rows(call)


@pt.kernel("Backward, ... m?, ... m? -> ... m n?, ... n?, ... n?", schedule=_backward_rows)
def norm_backward(
    given: Backward,
    slope: pt.Tensor | None,
    level: pt.Tensor | None,
    dx: pt.Tensor | None,
    dweight: pt.Tensor | None,
    dbias: pt.Tensor | None,
    offset: float,
    *,
    offsets: bool,
) -> None:
    """The parameters' gradients are sums down the rows, which the compiler splits among programs."""
    summing = dweight is not None or dbias is not None
    rows = pt.span("m") if summing else pt.tile("m")
    n = pt.span("n") if dx is not None and slope is None else pt.tile("n")
    weights = biases = pt.zeros((pt.tile_size("m"), n), pt.float32)
    gain = optional(given.weight, n)
    for m in pt.steps(rows) if summing else (rows,):
        scale = given.rstd[..., m][:, None]
        row, grad, extra = given.normalised(scale, m, n), given.dy[..., m, n], optional(given.dtotal, ..., m, n)
        if dweight is not None:
            weights += grad * row
        if dbias is not None:
            biases += grad
        if dx is not None:
            grad = affine(grad, gain, None, offset, offsets)
            result = grad - row * (average(grad * row) if slope is None else slope[..., m][:, None])
            if given.mean is not None:
                result -= average(grad) if level is None else level[..., m][:, None]
            dx[..., m, n] = result * scale if extra is None else result * scale + extra
    if dweight is not None:
        dweight[..., n] = pt.sum(weights, 0)
    if dbias is not None:
        dbias[..., n] = pt.sum(biases, 0)
