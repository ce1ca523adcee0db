"""A depthwise causal convolution. A program goes along a run of tokens, and keeps the last W of them in registers.

A sequence's state stands in the W positions before its first token, and its last W positions are the final state. The
kernels take a filter or a state with each channel's W values side by side in one dimension.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import pantile as pt
from pantile.ops._indices import check_offsets, nan_unless
from pantile.ops.short_convolution import schedules

Rows = list[pt.Tile]


class Run(NamedTuple):
    """Tokens `start..stop` of a sequence that has `begin..end` of a row of x. Runs are at least 2W tokens apart."""

    row: Any
    sequence: pt.Tile
    begin: Any
    end: pt.Tile
    start: pt.Tile
    stop: pt.Tile


def _own_run(offsets: pt.Tensor | None, length: int) -> Run:
    if offsets is None:
        row, t = pt.index("b"), pt.tile("t", size=length)
        return Run(row, row, 0, pt.size("t"), t.start, t.stop)
    sequence, t = pt.ragged(offsets, "t", size=length)
    begin, end = (pt.clamp(offsets[sequence + i], 0, pt.size("t")).astype(t.start.dtype) for i in (0, 1))
    return Run(0, sequence, begin, end, t.start, t.stop)


def _side_by_side(c: pt.Span, taps: int) -> pt.Span:
    return pt.span("k", c.start * taps, size=c.size * taps)


def _columns(tensor: pt.Tensor | None, at: tuple[Any, ...], c: pt.Span, taps: int, ahead: int) -> Rows:
    """Each of the channels' W values in turn, or zeros."""
    if tensor is None:
        return [pt.zeros((c.size,), pt.float32)] * taps
    if ahead > 1:  # most loads are of tokens, so a thread's channels must suit those
        return [tensor[(*at, c * taps + tap)].pad(0).astype(pt.float32) for tap in range(taps)]
    values = tensor[(*at, _side_by_side(c, taps))].pad(0).reshape(c.size, taps)
    return [values[:, tap].astype(pt.float32) for tap in range(taps)]


def _store_columns(state: pt.Tensor, sequence: pt.Tile, c: pt.Span, columns: Rows, ahead: int) -> None:
    if ahead > 1:
        for tap, column in enumerate(columns):
            state[sequence, c * len(columns) + tap] = column
    else:
        joined = pt.concatenate([column.astype(state.dtype)[:, None] for column in columns], 1)
        state[sequence, _side_by_side(c, len(columns))] = joined.reshape(c.size * len(columns))


def _window(x: pt.Tensor, initial: pt.Tensor | None, run: Run, t: pt.Tile, c: pt.Span, taps: int, ahead: int) -> Rows:
    """The W inputs before token t, which is the sequence's first or at least W later.

    The kernels load these before the filter, since the first load decides which thread holds which channels.
    """
    if t != run.begin:
        return [x[run.row, t - taps + tap, c].astype(pt.float32) for tap in range(taps)]
    return _columns(initial, (run.sequence,), c, taps, ahead)


def _filtered(window: Rows, weights: Rows, shift: Any) -> pt.Tile:
    total: pt.Tile = shift
    for value, weight in zip(window, weights):
        total = total + value * weight
    return total


def _march(
    step: Callable[..., Any], held: Any, sources: Sequence[pt.Tensor], at: tuple[Any, Any, Any, pt.Span], ahead: int
) -> Any:
    """`held = step(held, t, *tokens)` for each token in turn, with the loads of `ahead` tokens in flight together."""
    row, start, stop, c = at
    for count in (ahead, 1) if ahead > 1 else (1,):
        steps = (stop - start) // count
        for number in range(steps):
            t = start + number * count
            tokens = [[source[row, t + i, c] for source in sources] for i in range(count)]
            for i in pt.unroll(range(count)):
                held = step(held, t + i, *[token.astype(pt.float32) for token in tokens[i]])
        start = start + steps * count
    return held


@pt.kernel("b t c, k, c?, n k?, n+1? -> b t c, n k?", schedule=schedules.marching)
def causal_convolution(
    x: pt.Tensor,
    weight: pt.Tensor,
    bias: pt.Tensor | None,
    initial: pt.Tensor | None,
    offsets: pt.Tensor | None,
    y: pt.Tensor,
    final: pt.Tensor | None,
    *,
    taps: int,
    length: int,
    ahead: int,
    activation: pt.Function | None,
) -> None:
    run, c = _own_run(offsets, length), pt.tile("c").pad()
    if run.start == run.stop:
        return
    window = _window(x, initial, run, run.start, c, taps, ahead)
    weights, shift = _columns(weight, (), c, taps, ahead), 0.0 if bias is None else bias[c]
    if offsets is not None:  # `fill_gaps` reports it
        shift = nan_unless((offsets[run.sequence] >= 0) & (offsets[run.sequence + 1] <= pt.size("t")), shift)

    def step(window: Rows, t: pt.Tile, token: pt.Tile) -> Rows:
        window = [*window[1:], token]
        total = _filtered(window, weights, shift)
        y[run.row, t, c] = total if activation is None else activation(total)
        return window

    window = _march(step, window, [x], (run.row, run.start, run.stop, c), ahead)
    if final is not None and run.stop == run.end:
        _store_columns(final, run.sequence, c, window, ahead)


@pt.kernel("b t c, b t c, k, c?, n k?, n k?, n+1? -> b t c?, n c w?, p j c: float32?", schedule=schedules.backward)
def causal_convolution_backward(
    x: pt.Tensor,
    dy: pt.Tensor,
    weight: pt.Tensor,
    bias: pt.Tensor | None,
    initial: pt.Tensor | None,
    dfinal: pt.Tensor | None,
    offsets: pt.Tensor | None,
    dx: pt.Tensor | None,
    dinitial: pt.Tensor | None,
    partials: pt.Tensor | None,
    *,
    taps: int,
    length: int,
    ahead: int,
    activation: pt.Function | None,
) -> None:
    """An input's gradient is whole when it leaves the window, so a run starts by going over the W tokens before it.

    Each run leaves its partial sums of the gradients of the W taps and, after them, of the bias.
    """
    run, c = _own_run(offsets, length), pt.tile("c").pad()
    if run.start == run.stop:
        return
    first, zero = run.start == run.begin, pt.zeros((c.size,), pt.float32)
    start = pt.where(first, run.start, run.start - taps)
    held = _window(x, initial, run, start, c, taps, ahead), [zero] * taps, [zero] * (taps + 1)
    weights, shift = _columns(weight, (), c, taps, ahead), 0.0 if bias is None else bias[c]

    def advance(held: tuple[Rows, Rows, Rows], token: pt.Tile, grad: pt.Tile) -> tuple[Rows, Rows, Rows]:
        window, grads, sums = held
        window = [*window[1:], token]
        if activation is not None:
            grad = grad * pt.with_derivative(activation, _filtered(window, weights, shift))[1]
        grads = [*(earlier + grad * weight for earlier, weight in zip(grads[1:], weights)), grad * weights[-1]]
        return window, grads, [*(total + grad * value for total, value in zip(sums, window)), sums[-1] + grad]

    def lead_in(held: Any, t: pt.Tile, token: pt.Tile, grad: pt.Tile) -> Any:
        if dinitial is not None and first:
            dinitial[run.sequence, c, t - run.begin] = held[1][0]
        return advance(held, token, grad)

    def step(held: Any, t: pt.Tile, token: pt.Tile, grad: pt.Tile) -> Any:
        if dx is not None:
            dx[run.row, t - taps, c] = held[1][0]
        return advance(held, token, grad)

    middle = min(start + taps, run.stop)
    window, grads, sums = _march(lead_in, held, [x, dy], (run.row, start, middle, c), min(taps, ahead))
    held = window, grads, [pt.where(first, total, 0.0) for total in sums]
    _, grads, sums = _march(step, held, [x, dy], (run.row, middle, run.stop, c), ahead)
    if partials is not None:
        number = run.start // length + run.sequence * (pt.cdiv(pt.size("t"), length) if offsets is None else 1)
        for tap in pt.unroll(range(taps + 1)):
            partials[number, tap, c] = sums[tap]
    if run.stop == run.end:
        extra = _columns(dfinal, (run.sequence,), c, taps, ahead)
        for tap in pt.unroll(range(taps)):
            t, total = run.end - taps + tap, grads[tap] + extra[tap]
            if dx is not None and t >= run.begin:
                dx[run.row, t, c] = total
            if dinitial is not None and t < run.begin:
                dinitial[run.sequence, c, t - run.begin + taps] = total


@pt.kernel("t c, n+1, n k? -> t c?, n k?")
def fill_gaps(
    x: pt.Tensor, offsets: pt.Tensor, given: pt.Tensor | None, tokens: pt.Tensor | None, states: pt.Tensor | None
) -> None:
    """Writes what no run does: zeros outside every sequence, and an empty sequence's state. x only gives the grid."""
    t = pt.tile("t")
    check_offsets(offsets, pt.size("t"), "causal_conv1d: cu_seqlens", t.start // t.size, pt.cdiv(pt.size("t"), t.size))
    if tokens is not None:
        for outside in (t.narrow(stop=offsets[0]), t.narrow(start=offsets[pt.size("n")])):
            if outside.extent > 0:
                for c in pt.steps("c"):
                    tokens[outside, c] = 0
    if states is not None:
        share = pt.cdiv(pt.size("n"), pt.cdiv(pt.size("t"), t.size))
        for n in range(t.start // t.size * share, min((t.start // t.size + 1) * share, pt.size("n"))):
            if max(offsets[n], 0) >= min(offsets[n + 1], pt.size("t")):
                for k in pt.steps("k"):
                    states[n, k] = 0 if given is None else given[n, k]
