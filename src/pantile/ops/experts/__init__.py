"""`moe`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import pantile as pt
from pantile.ops import _activations
from pantile.ops._rows import allocate
from pantile.ops.elements.kernels import gated_quantized
from pantile.ops.experts import arguments, kernels, schedules, sorting
from pantile.ops.grouped.kernels import grouped_outer, grouped_product
from pantile.ops.grouped.tiles import Groups
from pantile.ops.quantization import quantized, quantized_specs
from pantile.runtime import host
from pantile.runtime.host import Array, TensorSpec

Activation = str | pt.Function

_ROW_BLOCKS = (1, arguments.BLOCK)


class _Order(Groups):
    """The pairs of `[tokens, choices]` ids in order of expert, and the work on rows that are in that order."""

    def __init__(self, ids: Array, experts: int, dtype: pt.DType) -> None:
        self.pairs, self.at_once = ids.size, schedules.at_once(ids.shape[1])
        self.places, ends = host.empty(ids.shape, pt.int32), host.empty((experts,), pt.int32)
        sorting.place_pairs(ids.reshape(-1), out=(self.places.reshape(-1), ends))
        super().__init__(ends, self.pairs, dtype, rest=False)

    def scatter(self, x: Array) -> Array:
        rows = host.empty((self.pairs, x.shape[1]), x.dtype)
        sorting.scatter_rows(x, self.places, out=rows, at_once=self.at_once)
        return rows

    def multiply(self, rows: Array, matrices: Array) -> Array:
        result = host.empty((self.pairs, matrices.shape[2]), rows.dtype)
        grouped_product(rows, matrices, self.tiles, out=result, **self.tiling)
        return result

    def multiply_scaled(self, rows: Sequence[Array], w: Array, scale: Array, dtype: pt.DType) -> Array:
        """`rows @ w.mT`, where `rows` is FP8 values and their scales."""
        (experts, columns, _), blocks = w.shape, arguments.has_blocks(scale, w)
        if not blocks:
            scale = scale[(..., *[None] * (3 - scale.ndim))].expand(experts, columns, 1)
        result = host.empty((self.pairs, columns), dtype)
        kernels.scaled_experts(rows[0], w.mT, rows[1], scale, self.tiles, out=result, blocks=blocks, **self.tiling)
        return result

    def combine(self, rows: Array, weights: Array | None, out: Array) -> None:
        sorting.combine_rows(rows, self.places, weights, out=out, at_once=self.at_once)


def _halves(x: Array) -> tuple[Array, Array]:
    """The gate's half of axis 1, and the other."""
    return x[:, : x.shape[1] // 2], x[:, x.shape[1] // 2 :]


def _shapes(x: TensorSpec, w1: TensorSpec, w2: TensorSpec, *rest: Any, activation: Activation) -> Any:
    weights, ids, w1_scale, w2_scale = rest
    arguments.check(x, w1, w2, weights, ids, w1_scale, w2_scale, activation)
    unactivated = TensorSpec((math.prod(ids.shape), w1.shape[1]), x.dtype) if w1_scale is None else None
    return [TensorSpec(x.shape, x.dtype)], [x, w1, w2, weights, ids, unactivated]


def _scaled_rows(order: _Order, x: Array, first: Any, second: Any, activation: Any) -> Array:
    """Each pair's result, given each layer's FP8 weights and scales."""
    narrow = first[0].dtype
    rows = [order.scatter(each) for each in quantized(x, narrow, _ROW_BLOCKS)]
    gates, ups = _halves(order.multiply_scaled(rows, first[0], first[1], x.dtype))
    hidden: Any = tuple(allocate(quantized_specs("moe", gates, narrow, _ROW_BLOCKS)))
    gated_quantized(gates, ups, out=hidden, activation=activation, block=_ROW_BLOCKS)
    return order.multiply_scaled(hidden, second[0], second[1], x.dtype)


def _plain_rows(order: _Order, x: Array, w1: Array, w2: Array, activation: Any, unactivated: Array | None) -> Array:
    hidden, (w_gate, w_up) = host.empty((order.pairs, w2.shape[2]), x.dtype), _halves(w1)
    outputs = hidden, *(_halves(unactivated) if unactivated else (None, None))
    rows = order.scatter(x)
    kernels.gated_product(rows, w_gate.mT, w_up.mT, order.tiles, out=outputs, activation=activation, **order.tiling)
    return order.multiply(hidden, w2.mT)


def _forward(x: Array, w1: Array, w2: Array, *rest: Any, save: bool, activation: Activation) -> Any:
    (weights, ids, w1_scale, w2_scale), (experts, _, inner) = rest, w2.shape
    y = (host.empty if experts else host.zeros)(x.shape, x.dtype)
    unactivated = host.empty((ids.size, 2 * inner), x.dtype) if save and w1_scale is None else None
    results = [y], [x, w1, w2, weights, ids, unactivated]
    if not experts:
        return results
    x, weights, ids, out = (each.flatten(0, -2) for each in (x, weights, ids, y))
    function = _activations.find(activation, x.dtype)
    if w1_scale is not None:
        order = _Order(ids, experts, w1.dtype)
        order.combine(_scaled_rows(order, x, (w1, w1_scale), (w2, w2_scale), function), weights, out)
    elif save or not schedules.needs_no_sort(ids.shape[0], ids.shape[1], experts):
        order = _Order(ids, experts, x.dtype)
        order.combine(_plain_rows(order, x, w1, w2, function, unactivated), weights, out)
    else:
        hidden = host.empty((*ids.shape, inner), x.dtype)
        kernels.gated_vectors(x, *_halves(w1), ids, out=hidden, activation=function)
        kernels.summed_vectors(hidden, w2, weights, ids, out=out)
    return results


def _backward(
    grads: Sequence[Any], residuals: Sequence[Any], wanted: Sequence[TensorSpec | None], *, activation: Activation
) -> Any:
    (dy,), (x, w1, w2, weights, ids, unactivated) = grads, residuals
    if unactivated is None:
        raise TypeError(f"moe: w1 is {w1.dtype}, and there are no gradients through FP8 experts")
    if not w1.shape[0]:
        return [None] * len(wanted)
    dx, dw1, dw2, dweights, *_ = gradients = allocate(wanted)
    order = _Order(ids.flatten(0, -2), w1.shape[0], x.dtype)
    drows = order.scatter(dy.flatten(0, -2))
    dhidden = order.multiply(drows, w2)
    dunactivated, weighted = host.empty(unactivated.shape, x.dtype), host.empty(dhidden.shape, x.dtype)
    kernels.gate_backward(
        *_halves(unactivated),
        dhidden,
        order.places.reshape(-1),
        weights.reshape(-1),
        out=(*_halves(dunactivated), weighted, dweights and dweights.reshape(-1)),
        activation=_activations.find(activation, x.dtype),
    )
    if dw2 is not None:
        grouped_outer(drows, weighted, order.bounds, out=dw2)
    if dw1 is not None:
        grouped_outer(dunactivated, order.scatter(x.flatten(0, -2)), order.bounds, out=dw1)
    if dx is not None:
        order.combine(order.multiply(dunactivated, w1), None, dx.flatten(0, -2))
    return gradients


_MOE = host.Operator(
    "moe",
    "x w1 w2 weights ids w1_scale? w2_scale?",
    {"activation": pt.Function},
    _shapes,
    _forward,
    _backward,
    autocast="x w1 w2",
)


def moe(
    x: Any,
    w1: Any,
    w2: Any,
    weights: Any,
    ids: Any,
    *,
    activation: Activation = "silu",
    w1_scale: Any = None,
    w2_scale: Any = None,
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
            `[E, 2 * I / 128, H / 128]` rounded up. The inputs of both products are then quantised to that dtype,
            in runs of 128, and there are no gradients.
        w2_scale: The same for w2.
    """
    return _MOE(x, w1, w2, weights, ids, w1_scale, w2_scale, activation)
