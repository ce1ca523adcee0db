"""The experts' GEMMs on 4-bit weights. The compiler makes those the MMA's A operand, which comes from registers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import pantile as pt
from pantile.ops.gemm.kernels import accumulate
from pantile.ops.grouped_gemm.tiles import take
from pantile.ops.int4 import codes
from pantile.ops.int4 import kernels as int4
from pantile.ops.moe import schedules
from pantile.ops.moe.gates import gated


@pt.bundle("e n w, e g n, e g n?")
class Stack(NamedTuple):
    """Each expert's `codes.Packed`."""

    words: Any
    scales: Any
    zeros: Any


class _Columns(NamedTuple):
    """Stands for a span whose start the compiler cannot see to be aligned, as TMA needs that of the words to be."""

    start: pt.Tile
    size: int


def _mxfp4(weight: Stack, expert: pt.Tile, n: pt.Span, k: pt.Span, once: bool) -> pt.Tile:
    """What `codes.rounded` gives in bfloat16, in fewer instructions, which are what limits few rows.

    One multiplication copies a pair of codes to where two bfloat16s have their signs, and to where their exponents
    end. That is each number over 2^126. Another makes a pair of a scale, for which 0 is 2^-127 and 255 is NaN.
    """
    w, g = (
        pt.span("w", k.start // 8, size=k.size // 8),
        pt.span("g", k.start // codes.BLOCK, size=k.size // codes.BLOCK),
    )
    words = pt.load(weight.words, (expert, n, w), cache="once" if once else None).pad(0).reshape(n.size, g.size, 1, 4)
    s = pt.arange(4)[:, None]
    copies = (words >> s // 2 * 8 & 0x000F000F << s % 2 * 4) * (0x1040 >> s % 2 * 4)
    tiny = (copies.bitcast(pt.uint32) & 0x81C081C0).bitcast(pt.bfloat16).reshape(n.size, g.size, 4, 4, 2)
    power = pt.maximum(weight.scales[expert, g, n].pad(0).T * 0x00800080, 0x00400040)
    power = power[..., None, None, None].bitcast(pt.bfloat16)
    half = (power * -0.5 + power).astype(pt.bfloat16)  # and NaN where that was infinite
    return ((tiny * 2.0**127).astype(pt.bfloat16) * half).astype(pt.bfloat16).reshape(n.size, k.size)


def _step(
    rows: Callable[[pt.Span], pt.Tile], weight: Stack, expert: pt.Tile, n: pt.Span, k: pt.Span, acc: pt.Tile, *form: Any
) -> pt.Tile:
    group, dtype, height = form
    once = height <= 64
    where = weight, n, k, group, dtype, once, expert
    if schedules.scales_sums(group, dtype, height):
        return int4.accumulate(rows, k, *codes.load(*where), acc)
    is_mx = weight.scales.dtype is pt.uint8 and dtype is pt.bfloat16
    values = _mxfp4(weight, expert, n, k, once) if is_mx else codes.rounded(*where)
    return accumulate(rows(k).pad(0, 1), values.T, acc)


@pt.kernel("m k, Stack, t 4 -> m n", schedule=schedules.packed_experts)
def packed_experts(a: pt.Tensor, weight: Stack, tiles: pt.Tensor, c: pt.Tensor, *, group: Any, height: int) -> None:
    """Each group's rows times the transpose of its matrix."""
    expert, m, n = take(tiles, height)
    if m.extent > 0:
        acc = pt.zeros((m, n), pt.float32)
        for k in pt.steps("k"):
            acc = _step(lambda k: a[m, k], weight, expert, n, k, acc, group, a.dtype, height)
        c[m, n] = acc


@pt.kernel("m k, Stack(n=k), t 4 -> m n", schedule=schedules.transposed_experts)
def unpacked_experts(a: pt.Tensor, weight: Stack, tiles: pt.Tensor, c: pt.Tensor, *, group: Any, height: int) -> None:
    """Each group's rows times its matrix, for the backward pass."""
    expert, m, n = take(tiles, height)
    if m.extent > 0:
        acc = pt.zeros((m, n), pt.float32)
        columns: Any = _Columns(n.start // n.size * n.size, n.size)
        for k in pt.steps("k"):
            acc = accumulate(a[m, k].pad(0, 1), codes.rounded(weight, k, columns, group, a.dtype, False, expert), acc)
        c[m, n] = acc


def _token() -> tuple[pt.Tile, pt.Span]:
    """This program's token, and the rows of an MMA of which only it is live."""
    token = pt.index("t")
    return token, pt.span("t", token, size=pt.tile_size("rows")).narrow(stop=token + 1)


@pt.kernel("t k, Stack, Stack?, e n?, e n?, t j -> t j i", schedule=schedules.packed_vectors)
def packed_vectors(
    x: pt.Tensor,
    w_gate: Stack,
    w_up: Stack | None,
    gate_bias: pt.Tensor | None,
    up_bias: pt.Tensor | None,
    ids: pt.Tensor,
    hidden: pt.Tensor,
    limit: float,
    alpha: float,
    *,
    group: int | None,
    interleaved: bool,
    activation: pt.Function | None,
    joint: bool,
) -> None:
    """The first GEMM for a few tokens. If `interleaved`, the odd rows of `w_gate` are those of up."""
    (token, m), choice = _token(), pt.index("j")
    n, expert, form = pt.tile("n", multiple_of=2), ids[token, choice], (group, x.dtype, 1)
    if 0 <= expert < pt.size("e"):
        gate = up = pt.zeros((m, n), pt.float32)
        for k in pt.steps("k"):
            gate = _step(lambda k: x[m, k], w_gate, expert, n, k, gate, *form)
            if w_up is not None:
                up = _step(lambda k: x[m, k], w_up, expert, n, k, up, *form)
        gate = gate if gate_bias is None else gate + gate_bias[expert, n]
        up = up if up_bias is None else up + up_bias[expert, n]
        if interleaved:
            i, gate = pt.span("i", n.start // 2, size=n.size // 2), gate.pad(0, 1)
            hidden[m, choice, i] = gated(gate[:, ::2], gate[:, 1::2], activation, joint, limit, alpha)
        else:
            hidden[m, choice, n] = gated(gate, None if w_up is None else up, activation, joint, limit, alpha)


@pt.kernel("t j k, Stack, e n?, t j, t j -> t n", schedule=schedules.packed_sums)
def packed_sums(
    hidden: pt.Tensor,
    weight: Stack,
    bias: pt.Tensor | None,
    weights: pt.Tensor,
    ids: pt.Tensor,
    y: pt.Tensor,
    *,
    group: int | None,
) -> None:
    """The second GEMM for a few tokens, summed over their choices."""
    (token, m), n = _token(), pt.tile("n")
    total = pt.zeros((m, n), pt.float32)
    for choice in range(pt.size("j")):
        expert, rows = ids[token, choice], lambda k, choice=choice: hidden[m, choice, k]
        if 0 <= expert < pt.size("e"):
            acc = pt.zeros((m, n), pt.float32)
            for k in pt.steps("k"):
                acc = _step(rows, weight, expert, n, k, acc, group, hidden.dtype, 1)
            total += weights[token, choice] * (acc if bias is None else acc + bias[expert, n])
    y[m, n] = total
