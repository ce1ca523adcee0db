"""Fifteen plain kernels, on which the scheduler's cost model is fitted."""

import math

import pantile as pt


@pt.kernel("m n, m, n -> m n")
def scale_bias_gelu(x: pt.Tensor, scale: pt.Tensor, bias: pt.Tensor, y: pt.Tensor) -> None:
    m, n = pt.tile("m n")
    z = x[m, n] * scale[m][:, None] + bias[n][None, :]
    y[m, n] = 0.5 * z * (1 + pt.erf(z / math.sqrt(2)))


@pt.kernel("m n -> n m")
def transpose(x: pt.Tensor, y: pt.Tensor) -> None:
    m, n = pt.tile("m n")
    y[n, m] = x[m, n].T


@pt.kernel("m n -> n: float32")
def column_sum(x: pt.Tensor, y: pt.Tensor) -> None:
    n = pt.tile("n")
    total = pt.zeros((n,), pt.float32)
    for m in pt.steps("m"):
        total += pt.sum(x[m, n], 0)
    y[n] = total


@pt.kernel("m n, m n, n, n -> m n, m n")
def add_layer_norm(
    x: pt.Tensor, residual: pt.Tensor, weight: pt.Tensor, bias: pt.Tensor, y: pt.Tensor, summed: pt.Tensor, eps: float
) -> None:
    m = pt.tile("m")
    h = x[m, :] + residual[m, :]
    centred = h - pt.sum(h, 1, keepdims=True) / pt.size("n")
    variance = pt.sum(centred * centred, 1, keepdims=True) / pt.size("n")
    y[m, :] = centred * pt.rsqrt(variance + eps) * weight[:][None, :] + bias[:][None, :]
    summed[m, :] = h


@pt.kernel("m n -> m n")
def long_softmax(x: pt.Tensor, y: pt.Tensor, temperature: float) -> None:
    m = pt.index("m")
    row_max, row_sum = pt.full((), -math.inf, pt.float32), pt.zeros((), pt.float32)
    for n in pt.steps("n"):
        z = x[m, n] / temperature
        new_max = pt.maximum(row_max, pt.max(z))
        row_sum = row_sum * pt.exp(row_max - new_max) + pt.sum(pt.exp(z - new_max))
        row_max = new_max
    for n in pt.steps("n"):
        y[m, n] = pt.exp(x[m, n] / temperature - row_max) / row_sum


@pt.kernel("m n -> m n")
def cumsum(x: pt.Tensor, y: pt.Tensor) -> None:
    m = pt.tile("m")
    carry = pt.zeros((m,), pt.float32)
    for n in pt.steps("n"):
        values = x[m, n]
        y[m, n] = pt.cumsum(values, 1) + carry[:, None]
        carry += pt.sum(values, 1)


@pt.kernel("v d, b s: int64 -> b d")
def embedding_bag(table: pt.Tensor, ids: pt.Tensor, y: pt.Tensor) -> None:
    b = pt.index("b")
    d = pt.tile("d")
    total = pt.zeros((d,), pt.float32)
    for s in pt.steps("s"):
        total += pt.sum(table[ids[b, s], d], 0)
    y[b, d] = total / pt.size("s")


@pt.kernel("t h 128, t 64: float32, t 64: float32 -> t h 128")
def rotary(x: pt.Tensor, cos: pt.Tensor, sin: pt.Tensor, y: pt.Tensor) -> None:
    t, h = pt.tile("t h")
    c, s = cos[t, :][:, None, :], sin[t, :][:, None, :]
    low, high = x[t, h, :64], x[t, h, 64:]
    y[t, h, :64] = low * c - high * s
    y[t, h, 64:] = high * c + low * s


@pt.kernel("m k -> m k: float8_e4m3fn, m k/128: float32")
def block_fp8(x: pt.Tensor, q: pt.Tensor, scales: pt.Tensor) -> None:
    m = pt.tile("m")
    k = pt.tile("k", size=128)
    values = x[m, k]
    scale = pt.maximum(pt.max(pt.abs(values), 1), 1e-4) / 448
    q[m, k] = values / scale[:, None]
    scales[m, k.start // 128] = scale


@pt.kernel("h w -> h w")
def heat_step(u: pt.Tensor, new: pt.Tensor, rate: float) -> None:
    h, w = pt.tile("h w")
    centre = u[h, w]
    new[h, w] = centre + rate * (u[h - 1, w] + u[h + 1, w] + u[h, w - 1] + u[h, w + 1] - 4 * centre)


@pt.kernel("m k, k n, n -> m n")
def gemm_bias_relu(a: pt.Tensor, b: pt.Tensor, bias: pt.Tensor, c: pt.Tensor) -> None:
    m, n = pt.tile("m n")
    acc = pt.zeros((m, n), pt.float32)
    for k in pt.steps("k"):
        acc = pt.dot(a[m, k], b[k, n], acc)
    c[m, n] = pt.maximum(acc + bias[n][None, :], 0)


@pt.kernel("t m, t n -> m n")
def weight_gradient(dy: pt.Tensor, x: pt.Tensor, dw: pt.Tensor) -> None:
    m, n = pt.tile("m n")
    acc = pt.zeros((m, n), pt.float32)
    for t in pt.steps("t"):
        acc = pt.dot(dy[t, m].T, x[t, n], acc)
    dw[m, n] = acc


@pt.kernel("m k, n k: int8, n -> m n")
def int8_linear(x: pt.Tensor, w: pt.Tensor, scales: pt.Tensor, y: pt.Tensor) -> None:
    m, n = pt.tile("m n")
    acc = pt.zeros((m, n), pt.float32)
    for k in pt.steps("k"):
        acc = pt.dot(x[m, k], w[n, k].astype(x.dtype).T, acc)
    y[m, n] = acc * scales[n][None, :]


@pt.kernel("m d, c d -> m: int32")
def nearest_centroid(x: pt.Tensor, centroids: pt.Tensor, labels: pt.Tensor) -> None:
    m = pt.tile("m")
    points = x[m, :]
    least = pt.full((m,), math.inf, pt.float32)
    label = pt.zeros((m,), pt.int32)
    for c in pt.steps("c"):
        centres = centroids[c, :]
        distance = pt.sum(centres * centres, 1)[None, :] - 2 * (points @ centres.T)
        nearest = pt.min(distance, 1)
        label = pt.where(nearest < least, c.start + pt.argmin(distance, 1), label)
        least = pt.minimum(least, nearest)
    labels[m] = label


@pt.kernel("b h g d, b h n d, b h n d -> b h g d")
def decode_attention(q: pt.Tensor, k: pt.Tensor, v: pt.Tensor, o: pt.Tensor, scale: float) -> None:
    """One new token of each sequence, with g query heads for each head of the cache."""
    b, h = pt.index("b h")
    queries = q[b, h, :, :]
    row_max = pt.full(("g",), -math.inf, pt.float32)
    row_sum = pt.zeros(("g",), pt.float32)
    acc = pt.zeros(("g", "d"), pt.float32)
    for n in pt.steps("n"):
        scores = (queries @ k[b, h, n, :].T) * scale
        new_max = pt.maximum(row_max, pt.max(scores, 1))
        p, rescale = pt.exp(scores - new_max[:, None]), pt.exp(row_max - new_max)
        row_sum = row_sum * rescale + pt.sum(p, 1)
        acc = acc * rescale[:, None] + p.astype(v.dtype) @ v[b, h, n, :]
        row_max = new_max
    o[b, h, :, :] = acc / row_sum[:, None]
