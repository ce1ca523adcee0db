"""An RMS norm over each of g groups of n columns, with a gate before or after it. A program holds whole groups."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import pantile as pt
from pantile.ops._rows import whole_rows
from pantile.ops.norms.kernels import average


@pt.bundle("m g n, m g n, g n?")
class Inputs(NamedTuple):
    x: Any
    gate: Any
    weight: Any
    eps: float

    def gain(self, g: pt.Tile) -> Any:
        return 1.0 if self.weight is None else self.weight[g, :]

    def scale(self, row: pt.Tile) -> pt.Tile:
        return pt.rsqrt(average(row * row) + self.eps)


@pt.kernel("Inputs -> m g n", schedule=whole_rows)
def gated_norm(given: Inputs, y: pt.Tensor, *, activation: pt.Function, norm_first: bool) -> None:
    m, g = pt.tile("m"), pt.index("g")
    x, gate, gain = given.x[m, g, :], given.gate[m, g, :], given.gain(g)
    gated = x * activation(gate.astype(pt.float32))
    y[m, g, :] = gated * given.scale(x if norm_first else gated) * gain


def _backward_rows(call: pt.Call) -> pt.Schedule:
    """Long rows would spill in one block. The scheduler splits no loop of a cluster's that has a grid."""
    if call.sizes["n"] <= 6144 or call.target.largest_cluster < 2:
        return whole_rows(call)
    parts = call.target.multiprocessors // (2 * call.sizes["g"])
    split = {"m": parts} if "dweight" in call.dtypes and parts > 1 else {}
    return replace(whole_rows(call), cluster={"n": 2}, split=split)


@pt.kernel("Inputs, m g n -> m g n?, m g n?, g n?", schedule=_backward_rows)
def gated_norm_backward(
    given: Inputs,
    dy: pt.Tensor,
    dx: pt.Tensor | None,
    dgate: pt.Tensor | None,
    dweight: pt.Tensor | None,
    *,
    activation: pt.Function,
    norm_first: bool,
) -> None:
    """The weight's gradient is a sum down the rows, which the compiler splits among programs."""
    rows, g, n = pt.tile("m") if dweight is None else pt.span("m"), pt.index("g"), pt.span("n")
    gain, sums = given.gain(g), pt.zeros((pt.tile_size("m"), n), pt.float32)
    for m in (rows,) if dweight is None else pt.steps(rows):
        x, grad = given.x[m, g, n], dy[m, g, n]
        opening, slope = pt.with_derivative(activation, given.gate[m, g, n].astype(pt.float32))
        scale = given.scale(x if norm_first else x * opening)
        normed = x * opening * scale
        sums, grad = sums + grad * normed, grad * gain
        along = average(grad * normed)
        if norm_first:
            by_x, by_opening = (grad * opening - x * scale * along) * scale, grad * x * scale
        else:
            by_product = (grad - normed * along) * scale
            by_x, by_opening = by_product * opening, by_product * x
        if dx is not None:
            dx[m, g, n] = by_x
        if dgate is not None:
            dgate[m, g, n] = by_opening * slope
    if dweight is not None:
        dweight[g, n] = pt.sum(sums, 0)
