"""`moe`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import pantile as pt
from pantile.ops._rows import allocate, by_columns
from pantile.ops.elementwise.kernels import gated_quantized
from pantile.ops.grouped_gemm.kernels import grouped_gemm, grouped_outer
from pantile.ops.grouped_gemm.tiles import Groups
from pantile.ops.moe import arguments, biases, kernels, sorting
from pantile.ops.moe.gates import Gate
from pantile.ops.quantization import quantized, quantized_specs
from pantile.ops.scaled_gemm.scaling import BLOCK
from pantile.runtime import host
from pantile.runtime.host import Array, Specs, TensorSpec

_ROW_BLOCKS = (1, BLOCK)


def _needs_no_sort(tokens: int, choices: int, experts: int) -> bool:
    """Whether so few choices share an expert that reading its weights for each of them costs less than a sort."""
    return tokens == 1 or 4 * tokens * choices <= experts


def _can_gather(pairs: int, experts: int) -> bool:
    """Whether the first GEMM should read each token where it lies. That needs a producer, and saves little on a few."""
    target = host.target()
    return (target is None or target.has_async_mma) and pairs >= 16 * experts


class _Order(Groups):
    """The pairs of `[tokens, choices]` ids in order of expert, and the work on rows that are in that order."""

    def __init__(self, ids: Array, experts: int, dtype: pt.DType, *, gathers: bool = False) -> None:
        self.ids, self.pairs, self.at_once = ids, ids.size, min(max(ids.shape[1], 1), 8)
        self.places, ends = host.empty(ids.shape, pt.int32), host.empty((experts,), pt.int32)
        self.tokens = host.empty((self.pairs,), pt.int32) if gathers else None
        sorting.sort_pairs(ids, self.places, ends, self.tokens)
        super().__init__(ends, self.pairs, dtype, rest=False)

    def scatter(self, x: Array, weights: Array | None = None) -> Any:
        rows = host.empty((self.pairs, x.shape[1]), x.dtype)
        return sorting.scatter_rows(x, self.places, weights, out=rows, at_once=self.at_once)

    def multiply(self, rows: Array, matrices: Array, out: Array | None = None) -> Any:
        return grouped_gemm(rows, matrices, self.tiles, out=out, height=self.height)

    def multiply_scaled(self, rows: Sequence[Array], w: Array, scale: Array, dtype: pt.DType) -> Array:
        """`rows @ w.mT`, where `rows` is FP8 values and their scales."""
        (experts, columns, _), blocks = w.shape, arguments.has_blocks(scale, w)
        if not blocks:
            scale = scale[(..., *[None] * (3 - scale.ndim))].expand(experts, columns, 1)
        result = host.empty((self.pairs, columns), dtype)
        kernels.scaled_experts(rows[0], w.mT, rows[1], scale, self.tiles, out=result, blocks=blocks, height=self.height)
        return result

    def outer(self, a: Array, b: Array, like: Array) -> Any:
        """Each expert's `a.T @ b`, laid out as the weights `like` are, so that a framework need not copy it."""
        if by_columns(like.strides):
            return self.outer(b, a, host.empty(like.mT.shape, like.dtype)).mT
        return grouped_outer(a, b, self.bounds, out=host.empty(like.shape, like.dtype))

    def sums(self, rows: Array, weights: Array | None, spec: TensorSpec) -> Any:
        return biases.group_sums(rows, weights, self.bounds, out=host.empty(spec.shape, spec.dtype))

    def gate_inputs(self, gate: Gate, unactivated: Array) -> kernels.GateInputs:
        halves = *gate.halves(unactivated), *gate.halves(gate.bias)
        return kernels.GateInputs(*halves, self.places.reshape(-1), self.ids.reshape(-1), gate.limit or 0.0, gate.alpha)

    def activate(self, gate: Gate, unactivated: Array) -> Any:
        return kernels.gate_forward(self.gate_inputs(gate, unactivated), activation=gate.activation)

    def combine(self, rows: Array, weights: Array | None, out: Array, bias: Array | None = None) -> None:
        sorting.combine_rows(rows, self.places, weights, bias and self.ids, bias, out=out, at_once=self.at_once)


def _scaled_rows(order: _Order, x: Array, first: Any, second: Any, gate: Gate) -> Array:
    """Each pair's result, given each layer's FP8 weights and scales."""
    narrow = first[0].dtype
    rows = [order.scatter(each) for each in quantized(x, narrow, _ROW_BLOCKS)]
    unactivated = order.multiply_scaled(rows, first[0], first[1], x.dtype)
    if gate.is_plain:
        gates, ups = gate.halves(unactivated)
        hidden = allocate(quantized_specs("moe", gates, narrow, _ROW_BLOCKS))
        gated_quantized(gates, ups, out=hidden, activation=gate.activation, block=_ROW_BLOCKS)
    else:
        hidden = quantized(order.activate(gate, unactivated), narrow, _ROW_BLOCKS)
    return order.multiply_scaled(hidden, second[0], second[1], x.dtype)


def _plain_rows(order: _Order, x: Array, w1: Array, w2: Array, gate: Gate, unactivated: Array | None) -> Any:
    if not gate.is_plain:
        return order.multiply(order.activate(gate, order.multiply(order.scatter(x), w1.mT, unactivated)), w2.mT)
    hidden, (w_gate, w_up) = host.empty((order.pairs, w2.shape[2]), x.dtype), gate.halves(w1)
    rows = (order.scatter(x), None, None) if order.tokens is None else (None, x, order.tokens)
    inputs, out = (*rows, w_gate.mT, w_up.mT, order.tiles), (hidden, *gate.halves(unactivated))
    kernels.gated_gemm(*inputs, out=out, activation=gate.activation, height=order.height)
    return order.multiply(hidden, w2.mT)


def _forward(x: Array, w1: Array, w2: Array, *rest: Any, save: bool, **options: Any) -> Any:
    (weights, ids, w1_scale, w2_scale, w1_bias, w2_bias), (experts, _, inner) = rest, w2.shape
    y = (host.empty if experts else host.zeros)(x.shape, x.dtype)
    unactivated = host.empty((ids.size, 2 * inner), x.dtype) if save and w1_scale is None else None
    results = [y], [x, w1, w2, weights, ids, w1_bias, w2_bias, unactivated]
    if not experts:
        return results
    x, weights, ids, out = (each.flatten(0, -2) for each in (x, weights, ids, y))
    gate = Gate.of(x.dtype, w1_bias, **options)
    if w1_scale is not None:
        order = _Order(ids, experts, w1.dtype)
        order.combine(_scaled_rows(order, x, (w1, w1_scale), (w2, w2_scale), gate), weights, out, w2_bias)
    elif save or w2_bias or not gate.is_plain or not _needs_no_sort(ids.shape[0], ids.shape[1], experts):
        order = _Order(ids, experts, x.dtype, gathers=gate.is_plain and _can_gather(ids.size, experts))
        order.combine(_plain_rows(order, x, w1, w2, gate, unactivated), weights, out, w2_bias)
    else:
        hidden = host.empty((*ids.shape, inner), x.dtype)
        kernels.gated_vectors(x, *gate.halves(w1), ids, out=hidden, activation=gate.activation)
        kernels.summed_vectors(hidden, w2, weights, ids, out=out)
    return results


def _backward(grads: list[Any], residuals: list[Any], wanted: Specs, **options: Any) -> Any:
    (dy,), (x, w1, w2, weights, ids, w1_bias, w2_bias, unactivated) = grads, residuals
    if unactivated is None:
        raise TypeError(f"moe: w1 is {w1.dtype}, and there are no gradients through FP8 experts")
    if not w1.shape[0]:
        return [None] * len(wanted)
    dx, dweights = allocate([wanted[0], wanted[3]])
    order, gate = _Order(ids.flatten(0, -2), w1.shape[0], x.dtype), Gate.of(x.dtype, w1_bias, **options)
    weights, drows = weights.reshape(-1), order.scatter(dy.flatten(0, -2))
    bias_terms = row_weights = None
    if w2_bias is not None:
        pairs = order.places.reshape(-1), order.ids.reshape(-1), weights
        bias_terms, row_weights = biases.bias_projections(drows, w2_bias, *pairs)
    # float16 has little range. A row without its weight may overflow where the gradient does not, so it is kept in
    # float32, and for w2's gradient the weight goes with dy, which a loss scale has fitted to it.
    narrow = x.dtype is pt.float16
    dhidden = order.multiply(drows, w2, host.empty((order.pairs, w2.shape[2]), pt.float32 if narrow else x.dtype))
    dunactivated, hidden = host.empty(unactivated.shape, x.dtype), host.empty(dhidden.shape, x.dtype)
    out = *gate.halves(dunactivated), hidden, dweights and dweights.reshape(-1)
    inputs = order.gate_inputs(gate, unactivated), dhidden, weights, bias_terms
    kernels.gate_backward(*inputs, out=out, weighs_hidden=not narrow, activation=gate.activation)
    dw2 = None
    if wanted[2] is not None:
        rows = order.scatter(dy.flatten(0, -2), weights.reshape(order.ids.shape)) if narrow else drows
        dw2 = order.outer(rows, hidden, w2)
    dw2_bias = wanted[8] and order.sums(drows, row_weights, wanted[8])
    dw1 = wanted[1] and order.outer(dunactivated, order.scatter(x.flatten(0, -2)), w1)
    dw1_bias = wanted[7] and order.sums(dunactivated, None, wanted[7])
    if dx is not None:
        order.combine(order.multiply(dunactivated, w1), None, dx.flatten(0, -2))
    return [dx, dw1, dw2, dweights, None, None, None, dw1_bias, dw2_bias]


_MOE = host.Operator(
    "moe",
    "x w1 w2 weights ids w1_scale? w2_scale? w1_bias? w2_bias?",
    {"activation": pt.Function, "interleaved": bool, "limit": float | None, "alpha": float},
    arguments.shapes,
    _forward,
    _backward,
    autocast="x w1 w2",
    learns="activation",
)


def moe(
    x: Any,
    w1: Any,
    w2: Any,
    weights: Any,
    ids: Any,
    *,
    activation: str | pt.Function = "silu",
    w1_scale: Any = None,
    w2_scale: Any = None,
    w1_bias: Any = None,
    w2_bias: Any = None,
    interleaved: bool = False,
    limit: float | None = None,
    alpha: float = 1.702,
) -> Any:
    """Sends each token through its chosen experts, and sums their weighted results. It has x's shape and dtype.

    Expert e gives `(activation(gate) * up) @ w2[e].T`, where gate and up are the halves of `x @ w1[e].T`.

    Args:
        x: `[..., H]`.
        w1: `[E, 2 * I, H]`, of x's dtype or FP8.
        w2: `[E, H, I]`, of w1's dtype.
        weights: `[..., k]`, of any floating dtype.
        ids: `[..., k]`, int32 or int64. One outside `0..E-1` is skipped, whatever its weight.
        activation: As for `linear`.
        w1_scale: For FP8 weights, what multiplies them: `[E]`, `[E, 2 * I]`, or one for each 128 x 128 block,
            `[E, 2 * I / 128, H / 128]` rounded up. The inputs of both GEMMs are then quantised to that dtype,
            in runs of 128, and there are no gradients.
        w2_scale: The same for w2.
        w1_bias, w2_bias: `[E, 2 * I]` and `[E, H]`, of any floating dtype: added to the results of the two GEMMs.
        interleaved: Whether gate and up are the even and the odd columns of the first result, and not its halves.
        limit, alpha: A limit chooses gpt-oss's activation, `gate * sigmoid(alpha * gate) * (up + 1)`, with gate at
            most `limit` and up within `-limit..limit`.
    """
    return _MOE(x, w1, w2, weights, ids, w1_scale, w2_scale, w1_bias, w2_bias, activation, interleaved, limit, alpha)
