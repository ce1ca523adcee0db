"""Fifteen plain kernels, on which the scheduler's cost model was not fitted."""

import math

import pantile as pt


@pt.kernel("b t d, b t d, b d, b d -> b t d")
def modulate(x: pt.Tensor, h: pt.Tensor, gate: pt.Tensor, shift: pt.Tensor, y: pt.Tensor) -> None:
    b = pt.index("b")
    t, d = pt.tile("t d")
    y[b, t, d] = x[b, t, d] + pt.tanh(gate[b, d])[None, :] * h[b, t, d] + shift[b, d][None, :]


@pt.kernel("b c h w -> b h w c")
def channels_last(x: pt.Tensor, y: pt.Tensor) -> None:
    b = pt.index("b")
    h, w, c = pt.tile("h w c")
    y[b, h, w, c] = x[b, c, h, w].transpose(1, 2, 0)


@pt.kernel("n, n -> (): float32")
def mean_squared_error(x: pt.Tensor, target: pt.Tensor, loss: pt.Tensor) -> None:
    total = pt.zeros((), pt.float32)
    for n in pt.steps("n"):
        difference = x[n] - target[n]
        total += pt.sum(difference * difference)
    loss[()] = total / pt.size("n")


@pt.kernel("m c -> m: int64")
def row_argmax(x: pt.Tensor, labels: pt.Tensor) -> None:
    m = pt.tile("m")
    labels[m] = pt.argmax(x[m, :], 1)


@pt.kernel("m c -> c: float32, c: float32")
def batch_moments(x: pt.Tensor, mean: pt.Tensor, variance: pt.Tensor) -> None:
    c = pt.tile("c")
    total, squares = pt.zeros((c,), pt.float32), pt.zeros((c,), pt.float32)
    for m in pt.steps("m"):
        values = x[m, c]
        total += pt.sum(values, 0)
        squares += pt.sum(values * values, 0)
    average = total / pt.size("m")
    mean[c] = average
    variance[c] = squares / pt.size("m") - average * average


@pt.kernel("b g c s, g c, g c -> b g c s")
def group_norm_silu(x: pt.Tensor, weight: pt.Tensor, bias: pt.Tensor, y: pt.Tensor, eps: float) -> None:
    b, g = pt.index("b g")
    total, squares = pt.zeros((), pt.float32), pt.zeros((), pt.float32)
    for s in pt.steps("s"):
        values = x[b, g, :, s]
        total += pt.sum(values)
        squares += pt.sum(values * values)
    count = pt.size("c") * pt.size("s")
    mean = total / count
    scale = pt.rsqrt(squares / count - mean * mean + eps) * weight[g, :]
    for s in pt.steps("s"):
        z = (x[b, g, :, s] - mean) * scale[:, None] + bias[g, :][:, None]
        y[b, g, :, s] = z * pt.sigmoid(z)


@pt.kernel("m v, m: int64 -> m: float32")
def cross_entropy(logits: pt.Tensor, target: pt.Tensor, loss: pt.Tensor) -> None:
    m = pt.tile("m")
    row_max, row_sum = pt.full((m,), -math.inf, pt.float32), pt.zeros((m,), pt.float32)
    for v in pt.steps("v"):
        z = logits[m, v]
        new_max = pt.maximum(row_max, pt.max(z, 1))
        row_sum = row_sum * pt.exp(row_max - new_max) + pt.sum(pt.exp(z - new_max[:, None]), 1)
        row_max = new_max
    loss[m] = row_max + pt.log(row_sum) - logits[m.index, target[m]]


@pt.kernel("v d, e: int64, e: int64, e -> v d = 0")
def message_passing(x: pt.Tensor, source: pt.Tensor, target: pt.Tensor, weight: pt.Tensor, y: pt.Tensor) -> None:
    e, d = pt.tile("e d")
    pt.atomic_add(y, (target[e], d), x[source[e], d] * weight[e][:, None])


@pt.kernel("m n, n -> m n: int8, m: float32")
def rms_norm_int8(x: pt.Tensor, weight: pt.Tensor, q: pt.Tensor, scales: pt.Tensor, eps: float) -> None:
    m = pt.index("m")
    row = x[m, :]
    normed = row * pt.rsqrt(pt.sum(row * row) / pt.size("n") + eps) * weight[:]
    scale = pt.max(pt.abs(normed)) / 127
    q[m, :] = pt.round_even(normed / scale)
    scales[m] = scale


@pt.kernel("b c h w -> b c h/2 w/2")
def average_pool(x: pt.Tensor, y: pt.Tensor) -> None:
    """A window of 3 x 3, with a stride of 2 and a padding of 1."""
    b, c = pt.index("b c")
    p, q = pt.tile("h/2 w/2")
    total = pt.zeros((p, q), pt.float32)
    for row in (-1, 0, 1):
        for column in (-1, 0, 1):
            total += x[b, c, p * 2 + row, q * 2 + column]
    y[b, c, p, q] = total / 9


@pt.kernel("m k, n k, n, m n -> m n")
def linear_residual(x: pt.Tensor, w: pt.Tensor, bias: pt.Tensor, residual: pt.Tensor, y: pt.Tensor) -> None:
    m, n = pt.tile("m n")
    acc = pt.zeros((m, n), pt.float32)
    for k in pt.steps("k"):
        acc += x[m, k] @ w[n, k].T
    y[m, n] = acc + bias[n][None, :] + residual[m, n]


@pt.kernel("b m k, b n k -> b m n")
def batched_scores(x: pt.Tensor, w: pt.Tensor, y: pt.Tensor, cap: float) -> None:
    b = pt.index("b")
    m, n = pt.tile("m n")
    acc = pt.zeros((m, n), pt.float32)
    for k in pt.steps("k"):
        acc = pt.dot(x[b, m, k], w[b, n, k].T, acc)
    y[b, m, n] = cap * pt.tanh(acc / cap)


@pt.kernel("n k, k -> n")
def gemv(w: pt.Tensor, x: pt.Tensor, y: pt.Tensor) -> None:
    n = pt.tile("n")
    total = pt.zeros((n,), pt.float32)
    for k in pt.steps("k"):
        total += pt.sum(w[n, k] * x[k][None, :], 1)
    y[n] = total


@pt.kernel("b h m d, b h n d, b h n d, h: float32 -> b h m d")
def window_alibi(
    q: pt.Tensor, k: pt.Tensor, v: pt.Tensor, slopes: pt.Tensor, o: pt.Tensor, scale: float, *, window: int
) -> None:
    b, h = pt.index("b h")
    m = pt.tile("m")
    queries, slope = q[b, h, m, :], slopes[h]
    row_max, row_sum = pt.full((m,), -1e30, pt.float32), pt.zeros((m,), pt.float32)
    acc = pt.zeros((m, "d"), pt.float32)
    for n in pt.steps("n", within=(m.start - window + 1, m.stop)):
        distance = m.index[:, None] - n.index[None, :]
        scores = (queries @ k[b, h, n, :].T) * scale - slope * distance
        scores = pt.where((distance >= 0) & (distance < window), scores, -math.inf)
        new_max = pt.maximum(row_max, pt.max(scores, 1))
        p, rescale = pt.exp(scores - new_max[:, None]), pt.exp(row_max - new_max)
        row_sum = row_sum * rescale + pt.sum(p, 1)
        acc = pt.dot(p.astype(v.dtype), v[b, h, n, :], acc * rescale[:, None])
        row_max = new_max
    o[b, h, m, :] = acc / row_sum[:, None]


@pt.kernel("b h t d, b h t d, b h t e -> b h t e")
def linear_attention(q: pt.Tensor, k: pt.Tensor, v: pt.Tensor, o: pt.Tensor) -> None:
    b, h = pt.index("b h")
    e = pt.tile("e")
    state = pt.zeros(("d", e), pt.float32)
    for t in pt.steps("t"):
        queries, keys, values = q[b, h, t, :], k[b, h, t, :], v[b, h, t, e]
        scores = pt.where(t.index[:, None] >= t.index[None, :], queries @ keys.T, 0)
        o[b, h, t, e] = scores.astype(v.dtype) @ values + queries @ state.astype(q.dtype)
        state = pt.dot(keys.T, values, state)
