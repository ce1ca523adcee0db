"""Kernels that each need something a dense GEMM does not, with inputs and float64 references.

`CASES` is a table: `case.kernel(*case.inputs(rng), **case.options())` should be close to `case.reference(*inputs)`.
"""

from collections.abc import Callable
from dataclasses import dataclass

import ml_dtypes
import numpy as np

import pantile as pt

INF = float("inf")


def online_softmax(scores, row_max, total):
    """One step of a running softmax along axis 1. Gives the weights, the rescaling factor and the new state."""
    new_max = pt.maximum(row_max, pt.max(scores, 1, keepdims=True))
    safe = pt.where(new_max == -INF, 0.0, new_max)
    weights, factor = pt.exp(scores - safe), pt.exp(row_max - safe)
    return weights, factor, new_max, total * factor + pt.sum(weights, 1, keepdims=True)


@pt.kernel("t h d, t h d, t h d, b+1 -> t h d, h t: float32")
def varlen_attention(q, k, v, bounds, out, lse, scale: float):
    h = pt.index("h")
    b, m = pt.ragged(bounds, "t")
    query, acc = q[m, h, :], pt.zeros((m, "d"))
    row_max, total = pt.full((m, 1), -INF), pt.zeros((m, 1))
    for n in pt.steps(pt.span("t").narrow(bounds[b], m.stop), by="keys"):
        scores = pt.where(m.index[:, None] >= n.index, pt.dot(query, k[n, h, :].T) * scale, -INF)
        weights, factor, row_max, total = online_softmax(scores, row_max, total)
        acc = pt.dot(weights.astype(v.dtype), v[n, h, :], acc * factor)
    out[m, h, :] = acc / total
    lse[h, m] = (row_max + pt.log(total))[:, 0]


@pt.kernel("t h d, t h d, t h d, t h d, t h d, h t, b+1 -> t h d: float32 = 0, t h d, t h d")
def varlen_attention_backward(q, k, v, out, grad, lse, bounds, dq, dk, dv, scale: float):
    h = pt.index("h")
    b, n = pt.ragged(bounds, "t")
    keys, values = k[n, h, :], v[n, h, :]
    key_sum, value_sum = pt.zeros((n, "d")), pt.zeros((n, "d"))
    for m in pt.steps(pt.span("t").narrow(n.start, bounds[b + 1]), by="queries"):
        query, upstream = q[m, h, :], grad[m, h, :]
        p = pt.where(n.index[:, None] <= m.index, pt.exp(pt.dot(keys, query.T) * scale - lse[h, m]), 0.0)
        ds = (p * (pt.dot(values, upstream.T) - pt.sum(upstream * out[m, h, :], 1)) * scale).astype(q.dtype)
        value_sum = pt.dot(p.astype(q.dtype), upstream, value_sum)
        key_sum = pt.dot(ds, query, key_sum)
        pt.atomic_add(dq, (m, h, slice(None)), pt.dot(ds.T, keys))
    dk[n, h, :], dv[n, h, :] = key_sum, value_sum


def decode_outputs(q, *rest, parts):
    batch, heads, group, size = q.shape
    return (batch, heads, parts, group, size), (batch, heads, parts, group)


@pt.kernel(
    "b h g d, pages 16 h d, pages 16 h d, b w, b -> b h p g d: float32, b h p g: float32; 16*w", outputs=decode_outputs
)
def paged_decode(q, k, v, table, lengths, out, lse, scale: float, *, parts):
    b, h = pt.index("b h")
    part, tokens = pt.split(pt.span("16*w").narrow(stop=lengths[b]), over="p", by="keys")
    query, acc = q[b, h, :, :], pt.zeros(("g", "d"))
    row_max, total = pt.full(("g", 1), -INF), pt.zeros(("g", 1))
    for n in pt.steps(tokens, by="keys"):
        page, slot = table[b, n.index // 16], n.index % 16
        weights, factor, row_max, total = online_softmax(pt.dot(query, k[page, slot, h, :].T) * scale, row_max, total)
        acc = pt.dot(weights.astype(v.dtype), v[page, slot, h, :], acc * factor)
    out[b, h, part, :, :] = pt.where(total > 0, acc / total, 0.0)
    lse[b, h, part, :] = (row_max + pt.log(total))[:, 0]


@pt.kernel("m k, k n, m k/128, k/128 n/128 -> m n: float32")
def block_scaled(a, b, a_scale, b_scale, c):
    m, n = pt.tile("m n", size=(None, 128))
    acc = pt.zeros((m, n))
    for k in pt.steps("k", size=128):
        scale = a_scale[m, k.start // 128] * b_scale[k.start // 128, n.start // 128]
        acc += pt.dot(a[m, k], b[k, n]) * scale[:, None]
    c[m, n] = acc


@pt.kernel("t k, e k n, m, e -> m n")
def gathered_groups(x, weights, rows, ends, y):
    expert, m = pt.ragged(ends, "m")
    n = pt.tile("n")
    acc, sources = pt.zeros((m, n)), rows[m]
    for k in pt.steps("k"):
        acc = pt.dot(x[sources, k], weights[expert, k, n], acc)
    y[m, n] = acc


@pt.kernel("b t k, b t k, b t v, b t, b t -> b t v, b k v: float32")
def delta_rule(q, k, v, gate, beta, out, final, *, chunk=16):
    b, columns = pt.index("b"), pt.tile("v")
    state, i = pt.zeros(("k", columns)), pt.arange(chunk)
    for t in pt.steps("t", size=chunk):
        query, keys = q[b, t, :].pad(0, 0), k[b, t, :].pad(0, 0)
        decay, strength = pt.cumsum(gate[b, t].pad(0))[:, None], beta[b, t].pad(0)[:, None]
        ratio = pt.where(i[:, None] >= i, pt.exp(decay - decay.T), 0.0)
        power = pt.where(i[:, None] > i, -strength * ratio * pt.dot(keys, keys.T), 0.0)
        new = strength * (v[b, t, columns].pad(0, 0) - pt.exp(decay) * pt.dot(keys, state))
        for _ in range((chunk - 1).bit_length()):  # (1 - A)^-1 = (1 + A)(1 + A^2)(1 + A^4)... as A is nilpotent
            new, power = pt.dot(power, new, new), pt.dot(power, power)
        out[b, t, columns] = pt.dot(ratio * pt.dot(query, keys.T), new, pt.exp(decay) * pt.dot(query, state))
        state = pt.dot((keys * pt.exp(decay[-1] - decay)).T, new, state * pt.exp(decay[-1]))
    final[b, :, columns] = state


@pt.kernel("m n, m n, m -> p n: float32", outputs=lambda x, grad, rstd, parts: (parts, x.shape[1]))
def weight_gradient(x, grad, rstd, partial, *, parts):
    part, rows = pt.split("m", over="p")
    total = pt.zeros((pt.tile_size("m"), "n"))
    for m in pt.steps(rows):
        total += x[m, :] * grad[m, :] * rstd[m][:, None]
    partial[part, :] = pt.sum(total, 0)


@pt.kernel("m n -> m n")
def long_softmax(x, y):
    m = pt.tile("m")
    row_max, total = pt.full((m, 1), -INF), pt.zeros((m, 1))
    for n in pt.steps("n"):
        _, _, row_max, total = online_softmax(x[m, n], row_max, total)
    for n in pt.steps("n", reverse=True):
        y[m, n] = pt.where(total > 0, pt.exp(x[m, n] - row_max) / total, 0.0)


def conv_outputs(x, weight, *, stride, padding):
    rows, columns = ((x.shape[1 + i] + 2 * padding - weight.shape[i]) // stride + 1 for i in range(2))
    return x.shape[0], rows, columns, weight.shape[3]


@pt.kernel("b h w c, r s c o -> b p q o", outputs=conv_outputs)
def conv2d(x, weight, y, *, stride, padding):
    b, p = pt.index("b p")
    q, o = pt.tile("q o")
    acc = pt.zeros((q, o))
    for r in range(pt.size("r")):
        for s in range(pt.size("s")):
            for c in pt.steps("c"):
                acc = pt.dot(x[b, p * stride + r - padding, q * stride + s - padding, c], weight[r, s, c, o], acc)
    y[b, p, q, o] = acc


@pt.kernel("b h w c, r s c o -> b p q o; b*p*q, r*s*c", outputs=conv_outputs)
def conv2d_fused(x, weight, y, *, stride, padding):
    pixels, o = pt.tile("b*p*q o")
    b, p, q = pt.unravel(pixels.index[:, None], "b p q")
    acc = pt.zeros((pixels, o))
    for taps in pt.steps("r*s*c"):
        r, s, c = pt.unravel(taps, "r s c")
        acc = pt.dot(x[b, p * stride + r - padding, q * stride + s - padding, c], weight[r, s, c, o], acc)
    y[b, p, q, o.index] = acc


@pt.kernel("b v -> b: int32, b: int32")
def top_p(probabilities, token, kept, mass: float, seed: int):
    """Bisects on the bits of the least probability that is kept, then draws by the Gumbel trick."""
    b = pt.index("b")
    row = probabilities[b, :]
    bits, low, high = row.bitcast(pt.int32), 0, 0x3F800001
    while high - low > 1:
        middle = (low + high) // 2
        if pt.sum(pt.where(bits >= middle, row, 0.0)) >= mass:
            low = middle
        else:
            high = middle
    noise = -pt.log(pt.uniform(seed, b, pt.span("v")))
    token[b] = pt.argmax(pt.where(bits >= low, row / noise, 0.0))
    kept[b] = pt.sum(bits >= low)


def normal(rng, *shape, dtype=np.float32):
    return rng.standard_normal(shape).astype(dtype)


def wide(*arrays):
    return [array.astype(np.float64) for array in arrays]


def softmax(scores):
    """The weights and the log of the normaliser along the last axis. Over nothing they are 0 and -inf."""
    row_max = scores.max(-1, keepdims=True, initial=-np.inf)
    weights = np.exp(scores - np.where(np.isinf(row_max), 0, row_max))
    total = weights.sum(-1, keepdims=True)
    with np.errstate(divide="ignore"):
        return weights / np.where(total > 0, total, 1), (row_max + np.log(total))[..., 0]


def varlen_inputs(rng):
    bounds = np.array([0, 70, 70, 71, 150], np.int32)
    return *(normal(rng, 150, 2, 64, dtype=np.float16) for _ in range(3)), bounds, 0.125


def varlen_weights(q, k, bounds, scale):
    i = np.arange(len(q))
    group = np.searchsorted(bounds, i, "right")
    visible = (group[:, None] == group) & (i[:, None] >= i)
    return softmax(np.where(visible, np.einsum("ihd,jhd->hij", *wide(q, k)) * scale, -np.inf))


def varlen_reference(q, k, v, bounds, scale):
    weights, lse = varlen_weights(q, k, bounds, scale)
    return np.einsum("hij,jhd->ihd", weights, *wide(v)), lse


def backward_inputs(rng):
    q, k, v, bounds, scale = varlen_inputs(rng)
    out, lse = varlen_reference(q, k, v, bounds, scale)
    return q, k, v, out.astype(q.dtype), normal(rng, *q.shape, dtype=q.dtype), lse.astype(np.float32), bounds, scale


def backward_reference(q, k, v, out, grad, lse, bounds, scale):
    p, (q, k, v, grad) = varlen_weights(q, k, bounds, scale)[0], wide(q, k, v, grad)
    dp = np.einsum("ihd,jhd->hij", grad, v)
    ds = p * (dp - (p * dp).sum(-1, keepdims=True)) * scale
    return np.einsum("hij,jhd->ihd", ds, k), np.einsum("hij,ihd->jhd", ds, q), np.einsum("hij,ihd->jhd", p, grad)


def decode_inputs(rng):
    lengths, table = np.array([150, 1, 0], np.int32), rng.permutation(30).reshape(3, 10).astype(np.int32)
    k, v = (normal(rng, 30, 16, 2, 64, dtype=np.float16) for _ in range(2))
    for row, length in zip(table, lengths):
        unused = np.arange(length, 160)
        k[row[unused // 16], unused % 16] = v[row[unused // 16], unused % 16] = np.nan
    return normal(rng, 3, 2, 16, 64, dtype=np.float16), k, v, table, lengths, 0.125


def decode_reference(q, k, v, table, lengths, scale):
    rows = []
    for query, pages, length in zip(*wide(q), table, lengths):
        keys, values = (x[pages].reshape(-1, *x.shape[2:])[:length] for x in wide(k, v))
        rows.append(np.einsum("hgn,nhd->hgd", softmax(np.einsum("hgd,nhd->hgn", query, keys) * scale)[0], values))
    return (np.stack(rows),)


def merge_parts(out, lse):
    return (np.einsum("bhgp,bhpgd->bhgd", softmax(np.swapaxes(lse, 2, 3))[0], out),)


def scaled_inputs(rng):
    a, b = (normal(rng, rows, 272, dtype=ml_dtypes.float8_e4m3fn) for rows in (70, 144))
    return a, b.T, rng.random((70, 3), np.float32), rng.random((3, 2), np.float32)


def scaled_reference(a, b, a_scale, b_scale):
    k, n = np.arange(b.shape[0]) // 128, np.arange(b.shape[1]) // 128
    return ((wide(a)[0] * a_scale[:, k]) @ (wide(b)[0] * b_scale[k][:, n]),)


def grouped_inputs(rng):
    x, weights = normal(rng, 40, 72, dtype=np.float16), normal(rng, 4, 72, 48, dtype=np.float16)
    return x, weights, rng.integers(0, 40, 100).astype(np.int32), np.array([2, 2, 75, 100], np.int64)


def grouped_reference(x, weights, rows, ends):
    return (np.einsum("mk,mkn->mn", *wide(x[rows], weights[np.searchsorted(ends, np.arange(len(rows)), "right")])),)


def delta_inputs(rng):
    k = normal(rng, 2, 37, 16)
    gate, beta = -rng.random((2, 37), np.float32), rng.random((2, 37), np.float32)
    return normal(rng, 2, 37, 16), k / np.linalg.norm(k, axis=-1, keepdims=True), normal(rng, 2, 37, 24), gate, beta


def delta_reference(q, k, v, gate, beta):
    state, out = np.zeros((len(q), k.shape[2], v.shape[2])), np.zeros(v.shape)
    for t in range(q.shape[1]):
        state *= np.exp(gate[:, t, None, None])
        new = beta[:, t, None] * (v[:, t] - np.einsum("bkv,bk->bv", state, k[:, t]))
        state += k[:, t, :, None] * new[:, None]
        out[:, t] = np.einsum("bkv,bk->bv", state, q[:, t])
    return out, state


def softmax_inputs(rng):
    x = normal(rng, 3, 131072) * 4
    x[1], x[2, :70000] = -np.inf, -np.inf
    return (x,)


def conv_inputs(rng):
    return normal(rng, 2, 5, 37, 24, dtype=np.float16), normal(rng, 3, 3, 24, 40, dtype=np.float16) / 8


def conv_reference(x, weight):
    padded = np.pad(wide(x)[0], [(0, 0), (1, 1), (1, 1), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))[:, ::2, ::2]
    return (np.einsum("bpqcrs,rsco->bpqo", windows, *wide(weight)),)


def top_p_inputs(rng):
    """Three tokens of each row hold 0.5, 0.3 and 0.1, so that a mass of 0.45 leaves no choice."""
    rows = np.full((4, 300), 0.1 / 297, np.float32)
    for row in rows:
        row[rng.choice(300, 3, replace=False)] = 0.5, 0.3, 0.1
    return rows, 0.45, 1234


@dataclass(frozen=True)
class Case:
    kernel: Callable
    inputs: Callable
    reference: Callable
    tolerance: float  # of the largest expected magnitude
    tiles: dict[str, int]  # sizes that suit a GPU, with partial tiles in every dimension
    options: Callable = dict
    combine: Callable = lambda *outputs: outputs  # the step that follows a split

    def check(self, schedule=None):
        """Runs the kernel wherever CPU arrays run now, and compares it with the reference."""
        inputs = self.inputs(np.random.default_rng(0))
        results = self.kernel.using(schedule or pt.Schedule(tile=self.tiles))(*inputs, **self.options())
        self.compare(inputs, results)

    def compare(self, inputs, results):
        results = self.combine(*wide(*(results if isinstance(results, tuple) else [results])))
        for got, expected in zip(results, self.reference(*inputs), strict=True):
            np.testing.assert_allclose(got, expected, rtol=0, atol=self.tolerance * np.abs(expected).max())


def conv_options():
    return {"stride": 2, "padding": 1}


CASES = {
    "varlen_attention": Case(varlen_attention, varlen_inputs, varlen_reference, 1e-3, {"t": 64, "keys": 32}),
    "varlen_attention_backward": Case(
        varlen_attention_backward, backward_inputs, backward_reference, 2e-3, {"t": 64, "queries": 32}
    ),
    "paged_decode": Case(
        paged_decode, decode_inputs, decode_reference, 1e-3, {"keys": 32}, lambda: {"parts": 3}, merge_parts
    ),
    "block_scaled": Case(block_scaled, scaled_inputs, scaled_reference, 1e-3, {"m": 64}),
    "gathered_groups": Case(gathered_groups, grouped_inputs, grouped_reference, 1e-3, {"m": 64, "n": 32, "k": 32}),
    "delta_rule": Case(delta_rule, delta_inputs, delta_reference, 1e-5, {"v": 16}),
    "weight_gradient": Case(
        weight_gradient,
        lambda rng: (normal(rng, 37, 200), normal(rng, 37, 200), rng.random(37, np.float32)),
        lambda x, grad, rstd: (np.einsum("mn,mn,m->n", *wide(x, grad, rstd)),),
        1e-6,
        {"m": 4},
        lambda: {"parts": 6},
        lambda partial: (partial.sum(0),),
    ),
    "long_softmax": Case(long_softmax, softmax_inputs, lambda x: softmax(*wide(x))[:1], 1e-5, {"m": 2, "n": 3072}),
    "conv2d": Case(conv2d, conv_inputs, conv_reference, 1e-3, {"q": 16, "o": 32, "c": 16}, conv_options),
    "conv2d_fused": Case(
        conv2d_fused, conv_inputs, conv_reference, 1e-3, {"b*p*q": 64, "o": 32, "r*s*c": 32}, conv_options
    ),
    "top_p": Case(top_p, top_p_inputs, lambda rows, mass, seed: (rows.argmax(1), np.ones(len(rows))), 0, {}),
}
