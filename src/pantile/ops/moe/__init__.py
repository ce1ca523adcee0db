"""`moe`."""

from __future__ import annotations

from typing import Any

import pantile as pt
from pantile.ops._rows import allocate
from pantile.ops.int4 import Int4Weight
from pantile.ops.moe import arguments, biases, kernels
from pantile.ops.moe.gates import Gate
from pantile.ops.moe.matrices import Dense, FourBit, Matrices, Scaled
from pantile.ops.moe.order import Order
from pantile.runtime import host
from pantile.runtime.host import Array, Specs


def _needs_no_sort(tokens: int, choices: int, experts: int) -> bool:
    """Whether so few choices share an expert that reading its weights for each of them costs less than a sort."""
    return tokens == 1 or 4 * tokens * choices <= experts


def _layers(x: Array, w1: Array, w2: Array, w1_bias: Any, quantized: list[Any], **options: Any) -> Any:
    """The matrices of both GEMMs, and the gate between them. `quantized` has the scales, and any zeros."""
    first: Matrices
    second: Matrices
    if "inner" in options:
        inner, hidden = options.pop("inner"), x.shape[-1]
        experts, rows = arguments.stacked_sizes(w1, w2, hidden, inner)
        first = FourBit.of(w1, quantized[0], quantized[2], options.pop("w1_group"), (experts, rows, hidden))
        second = FourBit.of(w2, quantized[1], quantized[3], options.pop("w2_group"), (experts, hidden, inner))
    else:
        first, second = (Scaled(w1, quantized[0]), Scaled(w2, quantized[1])) if quantized else (Dense(w1), Dense(w2))
    return first, second, Gate.of(x.dtype, w1_bias, first.shape[1] == 2 * second.shape[2], **options)


def _forward(x: Array, w1: Array, w2: Array, weights: Array, ids: Array, *rest: Any, save: bool, **options: Any) -> Any:
    w1_scale, w2_scale, w1_bias, w2_bias, *zeros = rest
    quantized = [] if w1_scale is None else [w1_scale, w2_scale, *zeros]
    first, second, gate = _layers(x, w1, w2, w1_bias, quantized, **options)
    experts, columns, _ = first.shape
    y = (host.empty if experts else host.zeros)(x.shape, x.dtype)
    unactivated = host.empty((ids.size, columns), x.dtype) if save else None
    results = [y], [x, w1, w2, weights, ids, w1_bias, w2_bias, unactivated, *quantized]
    if not experts:
        return results
    x, weights, ids, out = (each.flatten(0, -2) for each in (x, weights, ids, y))
    if save or not first.serves_vectors(x, gate, w2_bias) or not _needs_no_sort(ids.shape[0], ids.shape[1], experts):
        order = first.sort(ids, x.dtype, gate)
        hidden = first.activated(order, x, gate, unactivated)
        order.combine(second.multiply(order, hidden, x.dtype), weights, out, w2_bias)
    else:
        hidden = host.empty((*ids.shape, second.shape[2]), x.dtype)
        first.activate_vectors(x, ids, gate, hidden)
        second.sum_vectors(hidden, weights, ids, w2_bias, out)
    return results


def _backward(grads: list[Any], residuals: list[Any], wanted: Specs, **options: Any) -> Any:
    (dy,), (x, w1, w2, weights, ids, w1_bias, w2_bias, unactivated, *quantized) = grads, residuals
    if quantized and (wanted[1] or wanted[2]):
        raise ValueError(
            f"moe: {'w1' if wanted[1] else 'w2'} requires a gradient, and FP8 weights have none: detach it"
        )
    first, second, gate = _layers(x, w1, w2, w1_bias, quantized, **options)
    if not first.shape[0]:
        return [None] * len(wanted)
    dx, dweights = allocate([wanted[0], wanted[3]])
    order = Order(ids.flatten(0, -2), first.shape[0], x.dtype)
    weights, drows = weights.reshape(-1), order.scatter(dy.flatten(0, -2))
    bias_terms = row_weights = None
    if w2_bias is not None:
        pairs = order.places.reshape(-1), order.ids.reshape(-1), weights
        bias_terms, row_weights = biases.bias_projections(drows, w2_bias, *pairs)
    # float16 has little range. A row without its weight may overflow where the gradient does not, so it is kept in
    # float32, and for w2's gradient the weight goes with dy, which a loss scale has fitted to it.
    narrow = x.dtype is pt.float16
    dhidden = second.multiply_back(order, drows, pt.float32 if narrow else x.dtype)
    dunactivated, hidden = host.empty(unactivated.shape, x.dtype), host.empty(dhidden.shape, x.dtype)
    out = *gate.halves(dunactivated), hidden, dweights and dweights.reshape(-1)
    inputs = order.gate_inputs(gate, unactivated), dhidden, weights, bias_terms
    kernels.gate_backward(*inputs, out=out, weighs_hidden=not narrow, **gate.constants)
    dw2 = None
    if wanted[2] is not None:
        rows = order.scatter(dy.flatten(0, -2), weights.reshape(order.ids.shape)) if narrow else drows
        dw2 = order.outer(rows, hidden, w2)
    dw2_bias = wanted[8] and order.sums(drows, row_weights, wanted[8])
    dw1 = wanted[1] and order.outer(dunactivated, order.scatter(x.flatten(0, -2)), w1)
    dw1_bias = wanted[7] and order.sums(dunactivated, None, wanted[7])
    if dx is not None:
        order.combine(first.multiply_back(order, dunactivated, x.dtype), None, dx.flatten(0, -2))
    return [dx, dw1, dw2, dweights, None, None, None, dw1_bias, dw2_bias, None, None][: len(wanted)]


_OPTIONS = {"activation": pt.Function, "interleaved": bool, "limit": float | None, "alpha": float}
_MOE = host.Operator(
    "moe",
    "x w1 w2 weights ids w1_scale? w2_scale? w1_bias? w2_bias?",
    _OPTIONS,
    arguments.shapes,
    _forward,
    _backward,
    autocast="x w1 w2",
    constant="w1_scale w2_scale",
    learns="activation",
)
_MOE_INT4 = host.Operator(
    "moe",
    "x w1 w2 weights ids w1_scale w2_scale w1_bias? w2_bias? w1_zeros? w2_zeros?",
    {**_OPTIONS, "inner": int, "w1_group": int | None, "w2_group": int | None},
    arguments.packed_shapes,
    _forward,
    _backward,
    autocast="x",
    constant="w1_scale w2_scale",
    learns="activation",
    key="moe_int4",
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

    Expert e gives `(activation(gate) * up) @ w2[e].T`, where gate and up are the halves of `x @ w1[e].T`. An ungated
    one gives `activation(x @ w1[e].T) @ w2[e].T`. All has a gradient but quantised weights and their scales.

    Args:
        x: `[..., H]`.
        w1: `[E, 2 * I, H]`, or `[E, I, H]` if ungated, of x's dtype or FP8. Or an `Int4Weight` whose rows are those of
            each expert in turn: `[E * 2 * I, H]` or `[E * I, H]`.
        w2: `[E, H, I]`, of w1's dtype. Or an `Int4Weight` `[E * H, I]`, if w1 is one.
        weights: `[..., k]`, of any floating dtype.
        ids: `[..., k]`, int32 or int64. One outside `0..E-1` is skipped, whatever its weight.
        activation: A name, as for `linear`, or a `pt.function`. One that takes two tiles is the whole gate:
            `activation(gate, up)`.
        w1_scale: For FP8 weights, what multiplies them: `[E]`, one for each row, or one for each 128 x 128 block,
            as in `[E, 2 * I / 128, H / 128]` rounded up. The inputs of both GEMMs are then quantised to that dtype,
            in runs of 128. Gradients pass straight through that rounding.
        w2_scale: The same for w2.
        w1_bias, w2_bias: `[E, 2 * I]` or `[E, I]`, and `[E, H]`, of any floating dtype: added to the results of the two
            GEMMs.
        interleaved: Whether gate and up are the even and the odd columns of the first result, and not its halves.
        limit, alpha: A limit chooses gpt-oss's activation, `gate * sigmoid(alpha * gate) * (up + 1)`, with gate at
            most `limit` and up within `-limit..limit`.
    """
    options = activation, interleaved, limit, alpha
    if not isinstance(w1, Int4Weight) and not isinstance(w2, Int4Weight):
        return _MOE(x, w1, w2, weights, ids, w1_scale, w2_scale, w1_bias, w2_bias, *options)
    arguments.check_packed(x, w1=(w1, w1_scale), w2=(w2, w2_scale))
    rest = w1._scales, w2._scales, w1_bias, w2_bias, w1._zeros, w2._zeros
    return _MOE_INT4(x, w1._words, w2._words, weights, ids, *rest, *options, w2._columns, w1.group, w2.group)
