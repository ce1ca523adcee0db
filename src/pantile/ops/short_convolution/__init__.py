"""`causal_conv1d`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import pantile as pt
from pantile.ops import _activations, _checks
from pantile.ops._rows import allocate, cdiv, multiprocessors, power_of_two
from pantile.ops.reductions import sum_into
from pantile.ops.short_convolution import kernels
from pantile.runtime import host
from pantile.runtime.host import Array, Specs, TensorSpec

_NAME = "causal_conv1d"
ACTIVATIONS = {**{name: name for name in _activations.NAMED}, "swish": "silu"}

MOST_TAPS = 32
"""A thread holds four values for each tap of a channel."""


def _run_length(shape: tuple[int, ...], taps: int, longest: int) -> int:
    """The tokens of a program. Long runs read least twice, and short ones fill the machine."""
    batch, tokens, channels = shape
    abreast, length = batch * cdiv(channels, 256), longest
    while length > 16 and abreast * cdiv(tokens, length) < 16 * multiprocessors():
        length //= 2
    return max(length, power_of_two(2 * taps))


def _tokens_ahead(shape: tuple[int, ...], taps: int, sequences: int) -> int:
    """How many tokens' loads are in flight together. One marks decoding, which moves more states than tokens."""
    if shape[0] * shape[1] < 4 * sequences and taps == power_of_two(taps):
        return 1
    return 8 if taps <= 8 else 2


def _sequences(x: TensorSpec | Array, cu_seqlens: TensorSpec | Array | None) -> int:
    return x.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1


def _shapes(*specs: Any, activation: str | None, output_final_state: bool) -> Any:
    x, weight, bias, initial_state, cu_seqlens = specs
    _checks.floating(_NAME, x=x, weight=weight, bias=bias, initial_state=initial_state)
    _checks.starts(_NAME, cu_seqlens=cu_seqlens)
    _checks.rank(_NAME, "[B, T, C]", x=x)
    _checks.rank(_NAME, "[C, W]", weight=weight)
    channels, taps = x.shape[2], weight.shape[1]
    _checks.shaped(_NAME, (channels, taps), "the channels of x", weight=weight)
    _checks.shaped(_NAME, (channels,), "the channels of x", bias=bias)
    if not 1 <= taps <= MOST_TAPS:
        raise ValueError(f"{_NAME}: weight must have 1 to {MOST_TAPS} taps, got {list(weight.shape)}")
    if cu_seqlens is not None and x.shape[0] != 1:
        raise ValueError(f"{_NAME}: with cu_seqlens, x must be [1, T, C], got {list(x.shape)}")
    state = TensorSpec((_sequences(x, cu_seqlens), channels, taps), x.dtype)
    _checks.shaped(_NAME, state.shape, "the sequences and weight", initial_state=initial_state)
    if activation is not None and activation not in ACTIVATIONS:
        raise ValueError(f"{_NAME}: activation must be one of {', '.join(ACTIVATIONS)}, or None, got {activation!r}")
    return [TensorSpec(x.shape, x.dtype), state if output_final_state else None], specs


def _flat(array: Array | None) -> Array | None:
    return None if array is None else array.flatten(-2)


def _constants(x: Array, taps: int, count: int, activation: str | None, longest: int) -> dict[str, Any]:
    function = _activations.find(activation and ACTIVATIONS[activation], x.dtype)
    length, ahead = _run_length(x.shape, taps, longest), _tokens_ahead(x.shape, taps, count)
    return {"taps": taps, "length": length, "ahead": ahead, "activation": function}


def _unchanged(state: Array | None, spec: TensorSpec | None) -> Array | None:
    """A state, or its gradient, after no tokens."""
    if spec is None:
        return None
    result = host.zeros(spec.shape, spec.dtype)
    if state is not None:
        host.copy(state, out=result)
    return result


def _forward(*arrays: Any, save: bool, activation: str | None, output_final_state: bool) -> Any:
    x, weight, bias, initial, offsets = arrays
    count = _sequences(x, offsets)
    state = TensorSpec((count, *weight.shape), x.dtype) if output_final_state else None
    if not (x.size and count):
        return [host.zeros(x.shape, x.dtype), _unchanged(initial, state)], arrays
    y, (final,), initial = host.empty(x.shape, x.dtype), allocate([state]), _flat(initial)
    constants = _constants(x, weight.shape[1], count, activation, 64)
    if offsets is not None:
        kernels.fill_gaps(x[0], offsets, initial, out=(y[0], _flat(final)))
    kernels.causal_convolution(x, _flat(weight), bias, initial, offsets, out=(y, _flat(final)), **constants)
    return [y, final], arrays


def _backward(
    grads: Sequence[Any], residuals: Sequence[Any], wanted: Specs, *, activation: str | None, **_: Any
) -> Any:
    (dy, dfinal), (x, weight, bias, initial, offsets) = grads, residuals
    (batch, tokens, channels), taps, count = x.shape, weight.shape[1], _sequences(x, offsets)
    if not (x.size and count):
        return [None, None, None, _unchanged(dfinal, wanted[3]), None]
    dy = host.zeros((channels,), x.dtype).expand(x.shape) if dy is None else dy
    dx, dweight, dbias, dinitial, _ = results = allocate(wanted)
    constants, partials, dfinal = _constants(x, taps, count, activation, 128), None, _flat(dfinal)
    if dweight is not None or dbias is not None:
        runs = cdiv(tokens, constants["length"])
        make, rows = (host.empty, batch * runs) if offsets is None else (host.zeros, runs + count)
        partials = make((rows, taps + 1, channels), pt.float32)
    inputs = x, dy, _flat(weight), bias, _flat(initial), dfinal, offsets
    kernels.causal_convolution_backward(*inputs, out=(dx, dinitial, partials), **constants)
    if offsets is not None and (dx is not None or dinitial is not None):
        kernels.fill_gaps(x[0], offsets, dfinal, out=(None if dx is None else dx[0], _flat(dinitial)))
    if partials is not None and dweight is not None:
        sum_into(partials[:, :taps], 0, dweight.mT)
    if partials is not None and dbias is not None:
        sum_into(partials[:, taps], 0, dbias)
    return results


_CAUSAL_CONV1D = host.Operator(
    _NAME,
    "x weight bias? initial_state? cu_seqlens?",
    {"activation": str | None, "output_final_state": bool},
    _shapes,
    _forward,
    _backward,
)


def causal_conv1d(
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    activation: str | None = None,
    initial_state: Any = None,
    output_final_state: bool = False,
    cu_seqlens: Any = None,
) -> Any:
    """A short filter along each channel's tokens. Gives `(y, final state or None)`, both in the dtype of x.

    `y[t] = activation(bias + sum(weight[:, j] * x[t - (W - 1) + j]))`, so the last tap meets the newest token.

    Args:
        x: `[B, T, C]`, or `[1, T, C]` with `cu_seqlens`.
        weight, bias: `[C, W]` and `[C]`, of any floating dtype, with W from 1 to 32.
        activation: "silu" (or "swish"), "relu", "gelu", "gelu_tanh", "sigmoid" or "tanh".
        initial_state: `[N, C, W]`: the W inputs before each sequence, the oldest first. By default zeros.
        output_final_state: Whether to give each sequence's last W inputs, as the next call's `initial_state`.
        cu_seqlens: `[N + 1]`, int32 or int64 and never falling: where each sequence starts, and the last one ends.
            Sequences may be empty, and tokens outside them all give 0. Entries that fall or leave `0..T` raise: on a
            GPU, at a later call.
    """
    return _CAUSAL_CONV1D(x, weight, bias, initial_state, cu_seqlens, activation, output_final_state)
