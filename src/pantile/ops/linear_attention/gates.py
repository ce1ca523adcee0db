"""Gates that the kernels make themselves, as `-exp(A_log) * softplus(g + dt_bias)`."""

from __future__ import annotations

from typing import Any, NamedTuple

import pantile as pt
from pantile.ops import reductions
from pantile.runtime import host
from pantile.runtime.host import Array


def _softplus(x: pt.Tile) -> pt.Tile:
    return pt.maximum(x, 0.0) + pt.log1p(pt.exp(-pt.abs(x)))


def activated(g: pt.Tile, A_log: Any, dt_bias: Any, h: Any, *columns: Any) -> pt.Tile:
    """Some of a head's gates, which are g itself if there is no `A_log`."""
    if A_log is None:
        return g
    return -pt.exp(A_log[h]) * _softplus(g.astype(pt.float32) if dt_bias is None else g + dt_bias[(h, *columns)])


@pt.bundle("t h k?, h?, h k?")
class Gates(NamedTuple):
    """One for each column of k."""

    gates: Any
    A_log: Any = None
    dt_bias: Any = None

    def of_chunk(self, tokens: pt.Span, h: pt.Tile, columns: pt.Span) -> pt.Tile:
        return activated(self.gates[tokens, h, columns], self.A_log, self.dt_bias, h, columns).pad(0)

    def of_token(self, t: Any, h: pt.Tile) -> pt.Tile:
        """As a column."""
        return activated(self.gates[t, h, :, None], self.A_log, self.dt_bias, h, slice(None), None)


def _terms(g: pt.Tensor, A_log: pt.Tensor, dt_bias: Any, t: pt.Span, n: pt.Span) -> tuple[pt.Tile, pt.Tile]:
    """The softplus's factor and its argument."""
    rate = -pt.exp(A_log[n.index // (pt.size("n") // pt.size("h"))])
    return rate, g[t, n].astype(pt.float32) if dt_bias is None else g[t, n] + dt_bias[n]


@pt.kernel("t n, h, n? -> t n: float32")
def _activate(g: pt.Tensor, A_log: pt.Tensor, dt_bias: pt.Tensor | None, gates: pt.Tensor) -> None:
    t, n = pt.tile("t n")
    rate, x = _terms(g, A_log, dt_bias, t, n)
    gates[t, n] = rate * _softplus(x)


@pt.kernel("t n, h, n?, t n -> t n, t/64 n: float32, t/64 n: float32")
def _activation_gradients(
    g: pt.Tensor, A_log: pt.Tensor, dt_bias: Any, dgates: pt.Tensor, dg: pt.Tensor, dA_log: pt.Tensor, dbias: pt.Tensor
) -> None:
    """The last two are partial sums. A token of no sequence has no gradient, and may hold anything."""
    t, n = pt.tile("t", size=64), pt.tile("n")
    (rate, x), grad = _terms(g, A_log, dt_bias, t, n), dgates[t, n]
    dg[t, n] = dx = pt.where(grad == 0, 0.0, grad * rate * pt.sigmoid(x))
    dA_log[t.start // 64, n] = pt.sum(pt.where(grad == 0, 0.0, grad * rate * _softplus(x)), 0)
    dbias[t.start // 64, n] = pt.sum(dx, 0)


def activate(g: Array, A_log: Array, dt_bias: Any) -> Any:
    """Of g `[T, H]` or `[T, H, K]`."""
    return _activate(g.flatten(1), A_log, dt_bias and dt_bias.flatten()).reshape(g.shape)


def gradients(g: Array, A_log: Array, dt_bias: Any, dgates: Array) -> dict[str, Any]:
    """Those of the first three, given that of what `activate` gives."""
    flat = g.flatten(1)
    dg, dA_log, dbias = _activation_gradients(flat, A_log, dt_bias and dt_bias.flatten(), dgates.reshape(flat.shape))
    by_heads = dA_log.reshape(dA_log.shape[0], g.shape[1], flat.shape[1] // g.shape[1])
    return {
        "g": dg,
        "A_log": reductions.sum_to(by_heads, host.TensorSpec((g.shape[1], 1), A_log.dtype)),
        "dt_bias": dt_bias and reductions.sum_to(dbias, host.TensorSpec(flat.shape[1:], dt_bias.dtype)),
    }
