"""The experts' own arithmetic."""

from __future__ import annotations

from typing import Any, NamedTuple

import pantile as pt
from pantile.ops.gemm.kernels import accumulate
from pantile.ops.grouped_gemm.schedules import grouped_gemm
from pantile.ops.grouped_gemm.tiles import matrix, take
from pantile.ops.moe import schedules
from pantile.ops.moe.gates import clamped, gated
from pantile.ops.scaled_gemm.scaling import BLOCK


@pt.kernel("m k?, r k?, m?, e k n, e k n?, t 4 -> m n, m n?, m n?", schedule=grouped_gemm)
def gated_gemm(
    a: pt.Tensor | None,
    x: pt.Tensor | None,
    tokens: pt.Tensor | None,
    w_gate: pt.Tensor,
    w_up: pt.Tensor | None,
    tiles: pt.Tensor,
    hidden: pt.Tensor,
    gates: pt.Tensor | None,
    ups: pt.Tensor | None,
    *,
    activation: pt.Function,
    joint: bool,
    height: int,
) -> None:
    """The rows are those of a, or else those of x that `tokens` names."""
    expert, m, n = take(tiles, height)
    if m.extent > 0:
        source, index = (a, m) if tokens is None else (x, tokens[m])
        assert source is not None
        gate = up = pt.zeros((m, n), pt.float32)
        for k in pt.steps("k"):
            rows = source[index, k]
            gate = accumulate(rows, matrix(w_gate, expert, k, n, height), gate)
            if w_up is not None:
                up = accumulate(rows, matrix(w_up, expert, k, n, height), up)
        results = [(hidden, gated(gate, None if w_up is None else up, activation, joint)), (gates, gate), (ups, up)]
        # All are rounded before any is stored, since a tall tile's two accumulators leave no registers for a store.
        for tensor, tile in [(tensor, tile.astype(tensor.dtype)) for tensor, tile in results if tensor is not None]:
            tensor[m, n] = tile


@pt.kernel("m k, e k n, m q, e i j, t 4 -> m n", schedule=schedules.scaled_experts)
def scaled_experts(
    a: pt.Tensor,
    b: pt.Tensor,
    a_scale: pt.Tensor,
    b_scale: pt.Tensor,
    tiles: pt.Tensor,
    c: pt.Tensor,
    *,
    blocks: bool,
    height: int,
) -> None:
    """A grouped GEMM in FP8. Each step's sum starts from zero, since FP8 tensor cores add in few bits."""
    expert, m, n = take(tiles, height)
    if m.extent > 0:
        acc = pt.zeros((m, n), pt.float32)
        for k in pt.steps("k", size=BLOCK):
            left, right, scale = a[m, k], b[expert, k, n], a_scale[m, k.start // BLOCK][:, None]
            if blocks:
                columns = pt.span("i", n.start // BLOCK, size=1) if BLOCK % n.size == 0 else n.index // BLOCK
                scale *= b_scale[expert, columns, k.start // BLOCK].pad(0)
            acc += pt.dot(left, right) * scale
        c[m, n] = acc if blocks else acc * b_scale[expert, n, 0]


@pt.kernel("m k, e k n, e i j, t 4 -> m n", schedule=schedules.transposed_experts)
def unscaled_experts(
    a: pt.Tensor, b: pt.Tensor, b_scale: pt.Tensor, tiles: pt.Tensor, c: pt.Tensor, *, blocks: bool, height: int
) -> None:
    """The backward pass's GEMM, whose rows a stay wide. The FP8 weights b are scaled and rounded to their dtype."""
    expert, m, n = take(tiles, height)
    if m.extent > 0:
        acc = pt.zeros((m, n), pt.float32)
        for k in pt.steps("k", size=32 if a.dtype is pt.float32 else 64):
            if blocks:
                columns = pt.span("j", n.start // BLOCK, size=1) if BLOCK % n.size == 0 else n.index // BLOCK
                scale = b_scale[expert, k.start // BLOCK, columns].pad(0)
            else:
                scale = b_scale[expert, k, 0][:, None]
            acc = accumulate(a[m, k], (b[expert, k, n] * scale).astype(a.dtype), acc)
        c[m, n] = acc


@pt.bundle("m n, m n?, e n?, e n?, p, p")
class GateInputs(NamedTuple):
    """The halves of the first GEMM's result and of its bias, each pair's row and expert, and the gate's numbers."""

    gates: Any
    ups: Any
    gate_bias: Any
    up_bias: Any
    places: Any
    ids: Any
    limit: float
    alpha: float


def _biased(x: pt.Tensor | None, bias: pt.Tensor | None, row: pt.Tile, expert: pt.Tile, n: pt.Span) -> Any:
    if x is None:
        return None
    return x[row, n].astype(pt.float32) if bias is None else x[row, n] + bias[expert, n]


@pt.kernel("GateInputs -> m n")
def gate_forward(inputs: GateInputs, hidden: pt.Tensor, *, activation: pt.Function | None, joint: bool) -> None:
    gates, ups, gate_bias, up_bias, places, ids, limit, alpha = inputs
    pair, n = pt.index("p"), pt.tile("n")
    row, expert = places[pair], ids[pair]
    gate, up = _biased(gates, gate_bias, row, expert, n), _biased(ups, up_bias, row, expert, n)
    hidden[row, n] = gated(gate, up, activation, joint, limit, alpha)


@pt.kernel("GateInputs, m n, p, p? -> m n, m n?, m n, p?")
def gate_backward(
    inputs: GateInputs,
    dhidden: pt.Tensor,
    weights: pt.Tensor,
    bias_terms: pt.Tensor | None,
    dgates: pt.Tensor,
    dups: pt.Tensor | None,
    hidden: pt.Tensor,
    dweights: pt.Tensor | None,
    *,
    weighs_hidden: bool,
    activation: pt.Function | None,
    joint: bool,
) -> None:
    """`dhidden` lacks the pair's weight, so the weight's gradient needs no saved result of the second GEMM.

    `bias_terms` is what the second bias adds to that gradient.
    """
    gates, ups, gate_bias, up_bias, places, ids, limit, alpha = inputs
    pair = pt.index("p")
    row, expert, weight = places[pair], ids[pair], weights[pair]
    total = pt.zeros((pt.tile_size("n"),), pt.float32)
    of_gate, of_up = clamped(limit, alpha) if activation is None else (activation, None)
    if row >= 0:
        for n in pt.steps("n"):
            gate = _biased(gates, gate_bias, row, expert, n)
            if joint or ups is None:
                operands = (gate, _biased(ups, up_bias, row, expert, n))[: 1 + joint]
                (value, slope), dh = pt.with_derivative(of_gate, *operands), dhidden[row, n]
                total += dh * value
                dgates[row, n] = weight * dh * slope
                pt.accumulate_gradients(of_gate, weight * dh, *operands)
                if dups is not None:
                    _, slope = pt.with_derivative(lambda up, gate: of_gate(gate, up), *operands[::-1])
                    dups[row, n] = weight * dh * slope
                hidden[row, n] = weight * value if weighs_hidden else value
            else:
                assert dups is not None
                value, slope = pt.with_derivative(of_gate, gate)
                up, dh = _biased(ups, up_bias, row, expert, n), dhidden[row, n]
                up, up_slope = (up, 1.0) if of_up is None else pt.with_derivative(of_up, up)
                total += dh * value * up
                dgates[row, n] = weight * dh * up * slope
                pt.accumulate_gradients(of_gate, weight * dh * up, gate)
                dups[row, n] = weight * dh * value * up_slope
                hidden[row, n] = (weight * value if weighs_hidden else value) * up
    if dweights is not None:
        dweights[pair] = pt.sum(total) if bias_terms is None else pt.sum(total) + bias_terms[pair]


@pt.kernel("t k, e n k, e n k?, t j -> t j n")
def gated_vectors(
    x: pt.Tensor,
    w_gate: pt.Tensor,
    w_up: pt.Tensor | None,
    ids: pt.Tensor,
    hidden: pt.Tensor,
    *,
    activation: pt.Function,
    joint: bool,
) -> None:
    """The first GEMM for a few tokens: each choice reads its expert's matrix for itself."""
    token, choice = pt.index("t j")
    n, expert = pt.tile("n"), ids[token, choice]
    gate = up = pt.zeros((n, pt.tile_size("k")), pt.float32)
    for k in pt.steps("k"):
        row = x[token, k][None, :]
        gate += pt.load(w_gate, (expert, n, k), cache="once") * row
        if w_up is not None:
            up += pt.load(w_up, (expert, n, k), cache="once") * row
    value = activation(pt.sum(gate, 1), pt.sum(up, 1)) if joint else activation(pt.sum(gate, 1))
    hidden[token, choice, n] = value if joint or w_up is None else value * pt.sum(up, 1)


@pt.kernel("t j k, e n k, t j, t j -> t n")
def summed_vectors(hidden: pt.Tensor, w: pt.Tensor, weights: pt.Tensor, ids: pt.Tensor, y: pt.Tensor) -> None:
    """The second GEMM for a few tokens, summed over their choices."""
    token, n = pt.index("t"), pt.tile("n")
    total = pt.zeros((pt.tile_size("j"), n, pt.tile_size("k")), pt.float32)
    for j in pt.steps("j"):
        experts, weight = ids[token, j], weights[token, j]
        real = (experts >= 0) & (experts < pt.size("e"))
        for k in pt.steps("k"):
            rows = pt.where(real[:, None], hidden[token, j, k] * weight[:, None], 0)
            total += pt.load(w, (experts, n, k), cache="once") * rows[:, None, :]
    y[token, n] = pt.sum(total, (0, 2))
