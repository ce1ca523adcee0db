"""What the experts' biases add to the backward pass."""

from __future__ import annotations

import pantile as pt


@pt.kernel("m n, e n, p, p, p -> p: float32, m: float32")
def bias_projections(
    drows: pt.Tensor,
    bias: pt.Tensor,
    places: pt.Tensor,
    ids: pt.Tensor,
    weights: pt.Tensor,
    bias_terms: pt.Tensor,
    row_weights: pt.Tensor,
) -> None:
    """Gives the second bias's term in each weight's gradient, and the weights in the order of the rows."""
    pair = pt.index("p")
    row, expert = places[pair], ids[pair]
    total = pt.zeros((pt.tile_size("n"),), pt.float32)
    for n in pt.steps("n"):
        total += drows[row, n] * bias[expert, n]
    bias_terms[pair], row_weights[row] = pt.sum(total), weights[pair]


@pt.kernel("m n, m?, e+1 -> e n")
def group_sums(rows: pt.Tensor, weights: pt.Tensor | None, bounds: pt.Tensor, sums: pt.Tensor) -> None:
    group, n = pt.index("e"), pt.tile("n")
    total = pt.zeros((pt.tile_size("m"), n), pt.float32)
    for m in pt.steps(pt.span("m").narrow(bounds[group], bounds[group + 1])):
        total += rows[m, n] if weights is None else rows[m, n] * weights[m][:, None]
    sums[group, n] = pt.sum(total, 0)
