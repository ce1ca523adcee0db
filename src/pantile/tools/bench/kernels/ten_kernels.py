"""Ten kernels as a new user wrote them from the manual. They measure the compiler, so they are never tuned by hand."""

import math

import pantile as pt


@pt.kernel("b h m d, b h n d, b h n d -> b h m d")
def flash(q: pt.Tensor, k: pt.Tensor, v: pt.Tensor, o: pt.Tensor, scale: float, *, causal: bool = False) -> None:
    b, h = pt.index("b h")
    m = pt.tile("m")
    qs = q[b, h, m, :]
    top = pt.full((m,), -math.inf, pt.float32)
    total = pt.zeros((m,), pt.float32)
    acc = pt.zeros((m, "d"), pt.float32)
    for n in pt.steps("n", within=(0, m.stop) if causal else None):
        s = (qs @ k[b, h, n, :].T) * scale
        if causal:
            s = pt.where(m.index[:, None] >= n.index[None, :], s, -math.inf)
        new = pt.maximum(top, pt.max(s, 1))
        p = pt.exp(s - new[:, None])
        alpha = pt.exp(top - new)
        total = total * alpha + pt.sum(p, 1)
        acc = pt.dot(p.astype(v.dtype), v[b, h, n, :], acc * alpha[:, None])
        top = new
    o[b, h, m, :] = acc / total[:, None]


@pt.kernel("b h m d, b h n d, b h n d, b h m/64 s: int32 -> b h m d")
def block_sparse(q: pt.Tensor, k: pt.Tensor, v: pt.Tensor, ids: pt.Tensor, o: pt.Tensor, scale: float) -> None:
    b, h = pt.index("b h")
    m = pt.tile("m", size=64)
    qs = q[b, h, m, :]
    top = pt.full((m,), -1e30, pt.float32)
    total = pt.zeros((m,), pt.float32)
    acc = pt.zeros((m, "d"), pt.float32)
    for n in pt.steps("n", size=64, only=(pt.size("s"), lambda i: ids[b, h, m.start // 64, i])):
        s = (qs @ k[b, h, n, :].T) * scale
        s = pt.where(m.index[:, None] >= n.index[None, :], s, -math.inf)
        new = pt.maximum(top, pt.max(s, 1))
        p = pt.exp(s - new[:, None])
        alpha = pt.exp(top - new)
        total = total * alpha + pt.sum(p, 1)
        acc = pt.dot(p.astype(v.dtype), v[b, h, n, :], acc * alpha[:, None])
        top = new
    o[b, h, m, :] = acc / total[:, None]


@pt.kernel("t h 576, n 576, t s: int32 -> t h 512")
def dsa(q: pt.Tensor, kv: pt.Tensor, ids: pt.Tensor, o: pt.Tensor, scale: float) -> None:
    t = pt.index("t")
    h = pt.tile("h")
    q1, q2 = q[t, h, :512], q[t, h, 512:]
    top = pt.full((h,), -1e30, pt.float32)
    total = pt.zeros((h,), pt.float32)
    acc = pt.zeros((h, 512), pt.float32)
    for s in pt.steps("s"):
        rows = ids[t, s]
        k1, k2 = kv[rows, :512], kv[rows, 512:]
        x = pt.where(rows[None, :] >= 0, pt.dot(q2, k2.T, q1 @ k1.T) * scale, -math.inf)
        new = pt.maximum(top, pt.max(x, 1))
        p = pt.exp(x - new[:, None])
        alpha = pt.exp(top - new)
        total = total * alpha + pt.sum(p, 1)
        acc = pt.dot(p.astype(kv.dtype), k1, acc * alpha[:, None])
        top = new
    o[t, h, :] = acc / total[:, None]


@pt.kernel("m k, n k, r k, n r -> m n")
def lora(x: pt.Tensor, w: pt.Tensor, a: pt.Tensor, b: pt.Tensor, y: pt.Tensor, scale: float) -> None:
    m, n = pt.tile("m n")
    acc = pt.zeros((m, n), pt.float32)
    low = pt.zeros((m, "r"), pt.float32)
    for k in pt.steps("k"):
        xs = x[m, k]
        acc = pt.dot(xs, w[n, k].T, acc)
        low = pt.dot(xs, a[:, k].T, low)
    y[m, n] = pt.dot((low * scale).astype(x.dtype), b[n, :].T, acc)


@pt.kernel("m k, k, n k, n k -> m n")
def norm_swiglu(x: pt.Tensor, g: pt.Tensor, w1: pt.Tensor, w3: pt.Tensor, y: pt.Tensor, eps: float) -> None:
    m, n = pt.tile("m n")
    gate, up = pt.zeros((m, n), pt.float32), pt.zeros((m, n), pt.float32)
    squares = pt.zeros((m,), pt.float32)
    for k in pt.steps("k"):
        xs = x[m, k]
        squares += pt.sum(xs * xs, 1)
        xg = (xs * g[k]).astype(x.dtype)
        gate = pt.dot(xg, w1[n, k].T, gate)
        up = pt.dot(xg, w3[n, k].T, up)
    r = pt.rsqrt(squares / pt.size("k") + eps)[:, None]
    gate, up = gate * r, up * r
    y[m, n] = gate * pt.sigmoid(gate) * up


def hadamard(size: int, dtype: pt.DType) -> pt.Tile:
    i = pt.arange(size)
    b = i[:, None] & i[None, :]
    for s in (4, 2, 1):
        b = b ^ (b >> s)
    return (1 - 2 * (b & 1)).astype(dtype)


def e2m1(v: pt.Tile) -> pt.Tile:
    a = pt.abs(v)
    code = (a > 0.25).astype(pt.int32) + (a >= 0.75) + (a > 1.25) + (a >= 1.75) + (a > 2.5) + (a >= 3.5) + (a > 5.0)
    return code | pt.where(v < 0, 8, 0)


@pt.kernel("m k -> m k/2: uint8, m k/16: float8_e4m3fn")
def had_nvfp4(x: pt.Tensor, q: pt.Tensor, scales: pt.Tensor) -> None:
    m = pt.tile("m")
    k = pt.tile("k", multiple_of=16)
    y = (x[m, k].pad(0).reshape(-1, 16) @ hadamard(16, x.dtype)) * 0.25
    s = (pt.max(pt.abs(y), 1, keepdims=True) / 6).astype(pt.float8_e4m3fn)
    code = e2m1(y / pt.maximum(s, 1e-30)).reshape(m.size, k.size // 2, 2)
    q[m, pt.span("k/2", k.start // 2, size=k.size // 2)] = code[:, :, 0] | (code[:, :, 1] << 4)
    scales[m, pt.span("k/16", k.start // 16, size=k.size // 16)] = s.reshape(m.size, k.size // 16)


@pt.kernel("t d, t: int64 -> v d: float32 = 0", outputs=lambda dy, ids, vocab: (vocab, dy.shape[1]))
def embed_bwd(dy: pt.Tensor, ids: pt.Tensor, dw: pt.Tensor, *, vocab: int) -> None:
    t, d = pt.tile("t d")
    pt.atomic_add(dw, (ids[t], d), dy[t, d])


@pt.kernel("m v, m v -> m: float32, m v")
def jsd(student: pt.Tensor, teacher: pt.Tensor, loss: pt.Tensor, grad: pt.Tensor, beta: float) -> None:
    m = pt.index("m")
    ms, mt, zs, zt = -math.inf, -math.inf, 0.0, 0.0
    for v in pt.steps("v"):
        s, t = student[m, v], teacher[m, v]
        ns, nt = pt.maximum(ms, pt.max(s)), pt.maximum(mt, pt.max(t))
        zs = zs * pt.exp(ms - ns) + pt.sum(pt.exp(s - ns))
        zt = zt * pt.exp(mt - nt) + pt.sum(pt.exp(t - nt))
        ms, mt = ns, nt
    ls, lt = ms + pt.log(zs), mt + pt.log(zt)
    kl_s, kl_t = 0.0, 0.0
    for v in pt.steps("v"):
        s, t = student[m, v] - ls, teacher[m, v] - lt
        ps, pq = pt.exp(s), pt.exp(t)
        mix = pt.log(beta * pq + (1 - beta) * ps)
        kl_s += pt.sum(ps * (s - mix))
        kl_t += pt.sum(pq * (t - mix))
    loss[m] = beta * kl_t + (1 - beta) * kl_s
    for v in pt.steps("v"):
        s, t = student[m, v] - ls, teacher[m, v] - lt
        ps = pt.exp(s)
        mix = pt.log(beta * pt.exp(t) + (1 - beta) * ps)
        grad[m, v] = (1 - beta) * ps * (s - mix - kl_s)


@pt.kernel("n: int32 -> bins: int32 = 0", outputs=lambda x, bins: (bins,))
def histogram(x: pt.Tensor, counts: pt.Tensor, *, bins: int) -> None:
    n = pt.tile("n")
    pt.atomic_add(counts, x[n], 1)


@pt.kernel("n!, n, n!: float32, n!: float32 -> ")
def adamw(
    p: pt.Tensor,
    g: pt.Tensor,
    m: pt.Tensor,
    v: pt.Tensor,
    lr: float,
    b1: float,
    b2: float,
    eps: float,
    wd: float,
    step: int,
    seed: int,
) -> None:
    n = pt.tile("n")
    grad = g[n]
    m1 = b1 * m[n] + (1 - b1) * grad
    v1 = b2 * v[n] + (1 - b2) * grad * grad
    new = p[n] * (1 - lr * wd) - lr * (m1 / (1 - b1**step)) / (pt.sqrt(v1 / (1 - b2**step)) + eps)
    bits = (new.bitcast(pt.uint32) + (pt.random_bits(seed, step, n.index) & 0xFFFF)) & 0xFFFF0000
    m[n], v[n], p[n] = m1, v1, bits.bitcast(pt.float32)
