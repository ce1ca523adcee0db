"""Schedules of `causal_conv1d`."""

from __future__ import annotations

import pantile as pt
from pantile.ops._rows import cdiv, multiprocessors, power_of_two

MOST_TAPS = 32
"""A thread holds four values for each tap of a channel."""

_THREADS = 128


def run_length(shape: tuple[int, ...], taps: int, longest: int) -> int:
    """The tokens of a program. Long runs read least twice, and short ones fill the machine."""
    batch, tokens, channels = shape
    abreast, length = batch * cdiv(channels, 256), longest
    while length > 16 and abreast * cdiv(tokens, length) < 16 * multiprocessors():
        length //= 2
    return max(length, power_of_two(2 * taps))


def tokens_ahead(shape: tuple[int, ...], taps: int, sequences: int) -> int:
    """How many tokens' loads are in flight together. One marks decoding, which moves more states than tokens."""
    if shape[0] * shape[1] < 4 * sequences and taps == power_of_two(taps):
        return 1
    return 8 if taps <= 8 else 2


def marching(call: pt.Call, values: int = 32) -> pt.Schedule:
    """A thread has about so many `values` in its window, and at most 16 bytes of a token."""
    taps, lanes = call.constants["taps"], call.target.warp_size
    each = max(min(values // power_of_two(taps), 16 // call.dtypes["x"].bytes), 1)
    if call.constants["ahead"] == 1:
        return pt.Schedule(tile={"c": _THREADS * each}, warps=_THREADS // lanes, stages=1)
    # There is a barrier between two stores to one tensor, at which a lone warp never waits.
    return pt.Schedule(tile={"c": lanes * each}, warps=1, stages=1)


def backward(call: pt.Call) -> pt.Schedule:
    return marching(call, 16)


def gaps(call: pt.Call) -> pt.Schedule:
    tile = {"t": 8, "c": 1024, **({"k": 4096} if "k" in call.sizes else {})}
    return pt.Schedule(tile=tile, warps=_THREADS // call.target.warp_size, stages=1)
