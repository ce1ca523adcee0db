"""Kernels whose loops can be split, each written in another way, and small arguments for them."""

import math

import numpy as np

import pantile as pt


@pt.kernel("m k, n k, n -> m n")
def linear(x, w, bias, y):
    m, n = pt.tile("m n")
    acc = pt.zeros((m, n), pt.float32)
    for k in pt.steps("k"):
        acc = pt.dot(x[m, k], w[n, k].T, acc)
    y[m, n] = pt.maximum(acc + bias[n], 0) + m.index[:, None]


@pt.kernel("m k, k n, m n! -> ")
def subtract_product(a, b, c):
    m, n = pt.tile("m n")
    acc = c[m, n].astype(pt.float32)
    for k in pt.steps("k", reverse=True):
        acc -= a[m, k] @ b[k, n]
    c[m, n] = acc


@pt.kernel("m k, n k, r k, n r -> m n")
def lora(x, w, a, b, y):
    m, n = pt.tile("m n")
    acc, low, squares = pt.zeros((m, n), pt.float32), pt.zeros((m, "r"), pt.float32), pt.zeros((m,), pt.float32)
    for k in pt.steps("k"):
        xs = x[m, k]
        squares += pt.sum(xs * xs, 1)
        acc, low = pt.dot(xs, w[n, k].T, acc), pt.dot(xs, a[:, k].T, low)
    y[m, n] = pt.dot(low.astype(x.dtype), b[n, :].T, acc) * pt.rsqrt(squares + 1)[:, None]


@pt.kernel("k n -> n, n, n: bool, n: int32 = 0")
def columns(x, total, least, negative, calls):
    n = pt.tile("n")
    pt.atomic_add(calls, n, 1)
    acc, low, seen = pt.full((n,), 3.0, pt.float32), pt.full((n,), 1.0, pt.float32), pt.zeros((n,), pt.bool_)
    for k in pt.steps("k"):
        xs = x[k, n]
        acc = pt.sum(xs, 0) + acc
        if k.start % 2 == 0:
            acc += pt.sum(xs * xs, 0)
        low, seen = pt.minimum(low, pt.min(xs, 0)), seen | pt.any(xs < -2, 0)
    total[n], least[n], negative[n] = acc, low, seen


@pt.kernel("k n, n -> n, n")
def flagged(x, bias, y, squared, mode: int):
    n, acc = pt.tile("n"), 0.0
    for k in pt.steps("k"):
        acc += pt.sum(x[k, n], 0)
    if mode > 0:
        acc = acc + bias[n]
    y[n] = acc
    if mode == 2:
        pass
    elif n.start >= 0:
        squared[n] = acc * acc


@pt.kernel("k -> ()")
def everything(x, y):
    acc = pt.zeros((pt.tile_size("k"),), pt.float32)
    for k in pt.steps("k"):
        acc += x[k]
    y[()] = pt.sum(acc) / 2


@pt.kernel("b k n -> n")
def nested(x, y):
    n = pt.tile("n")
    acc = pt.full((n,), 1.0, pt.float32)
    for b in range(pt.size("b")):
        for k in pt.steps("k", size=8):
            acc += pt.sum(x[b, k, n], 0)
    y[n] = acc


@pt.kernel("m k -> m: int32, m")
def argmax(x, where, peak):
    row, best, at = pt.index("m"), -math.inf, -1
    for k in pt.steps("k"):
        if pt.max(x[row, k]) > best:
            best, at = pt.max(x[row, k]), k.start + pt.argmax(x[row, k])
    where[row], peak[row] = at, best


@pt.kernel("m k -> m: int32")
def argmin(x, where):
    m = pt.tile("m")
    best, at = pt.full((m,), math.inf, pt.float32), pt.zeros((m,), pt.int32)
    for k in pt.steps("k"):
        new = pt.minimum(best, pt.min(x[m, k], 1))
        at = pt.where(new < best, k.start + pt.argmin(x[m, k], 1), at)
        best = new
    where[m] = at


@pt.kernel("m k! -> m")
def softmax_in_place(x, lse, temperature: float):
    row, top, total = pt.index("m"), -math.inf, 0.0
    for k in pt.steps("k"):
        new = pt.maximum(top, pt.max(x[row, k]))
        total = total * pt.exp((top - new) / temperature) + pt.sum(pt.exp(x[row, k] / temperature - new / temperature))
        top = new
    lse[row] = top / temperature + pt.log(total)
    for k in pt.steps("k"):
        x[row, k] = pt.exp((x[row, k] - top) / temperature) / total


@pt.kernel("m k -> m k")
def layer_norm(x, y):
    m = pt.tile("m")
    mean, variance = pt.zeros((m, 1), pt.float32), pt.zeros((m, 1), pt.float32)
    for k in pt.steps("k"):
        mean += pt.sum(x[m, k], 1, keepdims=True) / pt.size("k")
    for k in pt.steps("k"):
        variance += pt.sum((x[m, k] - mean) ** 2, 1, keepdims=True)
    for k in pt.steps("k"):
        y[m, k] = (x[m, k] - mean) * pt.rsqrt(variance / pt.size("k") + 1e-5)


@pt.kernel("k -> k")
def double(x, y):
    for k in pt.steps("k"):
        y[k] = 2 * x[k]


@pt.kernel("h m d, h k d, h k d, h: int32 -> h m d, h m: float32")
def attention(q, keys, values, lengths, o, lse):
    h, m = pt.index("h"), pt.tile("m")
    if lengths[h] < 0:
        return
    qs = q[h, m, :]
    top, total = pt.full((m,), -math.inf, pt.float32), pt.zeros((m,), pt.float32)
    acc = pt.zeros((m, "d"), pt.float32)
    for k in pt.steps("k", within=(0, lengths[h])):
        s = pt.where(k.index[None, :] < lengths[h] - 3 * m.index[:, None], qs @ keys[h, k, :].T, -math.inf)
        new = pt.maximum(top, pt.max(s, 1))
        p, alpha = pt.exp2((s - new[:, None]) * (0.125 / math.log(2))), pt.exp(0.125 * (top - new))
        total = total * alpha + pt.sum(p, 1)
        acc = pt.dot(p.astype(values.dtype), values[h, k, :], acc * alpha[:, None])
        top = new
    o[h, m, :], lse[h, m] = acc / total[:, None], top * 0.125 + pt.log(total)


@pt.kernel("m k -> m")
def logsumexp_by_lanes(x, y):
    row, lanes = pt.index("m"), pt.tile_size("k")
    top, total = pt.full((lanes,), -math.inf, pt.float32), pt.zeros((lanes,), pt.float32)
    for k in pt.steps("k"):
        new = pt.maximum(top, x[row, k])
        safe = pt.where(new == -math.inf, 0.0, new)
        total = total * pt.exp(top - safe) + pt.exp(x[row, k] - safe)
        top = new
    y[row] = pt.max(top) + pt.log(pt.sum(total * pt.exp(top - pt.max(top))))


@pt.kernel("m k, k, p: int32 -> m")
def softmin_of_pages(x, values, pages, y):
    m = pt.tile("m")
    low, total, acc = pt.full((1, m), math.inf, pt.float32), pt.zeros((m,), pt.float32), pt.zeros((m,), pt.float32)
    for k in pt.steps("k", size=8, only=(pt.size("p"), lambda i: pages[i])):
        for half in range(2):
            rows = pt.span("k", k.start + 4 * half, size=4)
            if k.start != 16:
                new = pt.minimum(low, pt.min(x[m, rows].T, 0, keepdims=True))
                p, shrink = pt.exp(-(x[m, rows].T - new)), pt.exp(low - new)[0, :]
                total, acc = total / shrink + pt.sum(p, 0), pt.sum(p * values[rows][:, None], 0) + acc / shrink
                low = new
    y[m] = acc / total


@pt.kernel("... k n, g: int32 -> ... g n: int32, ... k n, ... g: int32 = 0")
def segments(x, ends, bits, doubled, tickets):
    g, n = pt.index("g"), pt.span("n")
    union = pt.full((n,), 64, pt.int32)
    for k in pt.steps(pt.span("k").narrow(ends[g - 1], ends[g]), size=2):
        doubled[..., k, n] = 2 * x[..., k, n]
        union |= 1 << pt.max(x[..., k, n] + 3, 0).astype(pt.int32)
    bits[..., g, n] = union + pt.atomic_add(tickets, (..., g), 1)


@pt.kernel("k -> k, (): int32")
def stages_through_memory(x, y, where):
    lanes = pt.tile_size("k")
    best, at = pt.full((lanes,), -math.inf, pt.float32), pt.zeros((lanes,), pt.int32)
    for k in pt.steps("k"):
        better = x[k] > best
        best, at, y[k] = pt.where(better, x[k], best), pt.where(better, k.index, at), x[k] + 1
    where[()] = pt.min(pt.where(best == pt.max(best), at, 1 << 30))
    for k in pt.steps("k", reverse=True):
        y[k] -= pt.max(best)


@pt.kernel("m k -> m k, m k, m, m: int32")
def running(x, sums, peaks, total, below):
    m = pt.tile("m")
    carry, peak, count = pt.full((m,), 2.0, pt.float32), pt.full((m, 1), -9.0, pt.float32), pt.zeros((m,), pt.int32)
    for k in pt.steps("k"):
        sums[m, k] = own = pt.cumsum(x[m, k], 1) + carry[:, None]
        peaks[m, k] = pt.maximum(pt.scan(pt.maximum, x[m, k], 1), peak)
        carry, peak = own[:, -1], pt.maximum(peak, pt.max(x[m, k], 1, keepdims=True))
        count += pt.sum(own < 0, 1)
    total[m], below[m] = carry, count


@pt.kernel("k n! -> ")
def suffix_sums(x):
    n = pt.tile("n")
    carry = pt.zeros((n,), pt.float32)
    for k in pt.steps("k", reverse=True):
        x[k, n] = own = pt.cumsum(x[k, n], 0, reverse=True) + carry
        carry = own[0]


@pt.kernel("k m n -> m 3 n")
def powers(x, y):
    m, n = pt.tile("m n")
    sums = [pt.zeros((m, n), pt.float32) for _ in pt.unroll(range(3))]
    for k in range(pt.size("k")):
        sums = [acc + x[k, m, n] ** (i + 1) for i, acc in enumerate(sums)]
    for i, acc in enumerate(sums):
        y[m, i, n] = acc
    y[m, 0, n] = sums[0] - sums[1]


@pt.kernel("k n -> n")
def normalised_columns(x, y):
    acc = pt.zeros(("n",), pt.float32)
    for k in pt.steps("k"):
        acc += pt.sum(x[k, :], 0)
    y[:] = acc / pt.max(acc)


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


def small_integers(*shape, dtype=np.float32):
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(dtype)


def masked(rows, length):
    """Scores with long runs of -inf, which some parts see alone."""
    x = normal(rows, length) * 5
    x[0, length // 4 :] = x[-1, length // 2 : -3] = -np.inf
    return x


def halves(*shapes):
    return [small_integers(*shape, dtype=np.float16) for shape in shapes]


MMA, ROWS = {"warps": 4, "stages": 2}, {"warps": 2, "stages": 1}
CASES = {
    "linear": (linear, {"m": 64, "n": 64, "k": 32}, MMA, halves((70, 200), (40, 200), (40,))),
    "few rows": (linear, {"m": 8, "n": 64, "k": 64}, MMA, halves((3, 328), (64, 328), (64,))),
    "in place": (subtract_product, {"m": 64, "n": 32, "k": 32}, MMA, halves((50, 104), (104, 32), (50, 32))),
    "lora": (lora, {"m": 64, "n": 32, "k": 32}, MMA, halves((40, 96), (32, 96), (16, 96), (32, 16))),
    "columns": (columns, {"n": 256, "k": 2}, ROWS, [small_integers(37, 300)]),
    "flagged": (flagged, {"n": 256, "k": 2}, ROWS, [small_integers(21, 300), small_integers(300), 1]),
    "everything": (everything, {"k": 32}, ROWS, [small_integers(1001)]),
    "nested": (nested, {"n": 32}, ROWS, [small_integers(2, 43, 20)]),
    "argmax": (argmax, {"k": 4}, ROWS, [small_integers(2, 90)]),
    "argmin": (argmin, {"m": 4, "k": 4}, ROWS, [small_integers(3, 90)]),
    "softmax": (softmax_in_place, {"k": 16}, ROWS, [masked(2, 301), 0.7]),
    "layer norm": (layer_norm, {"m": 2, "k": 16}, ROWS, [normal(1, 150)]),
    "double": (double, {"k": 16}, ROWS, [normal(150)]),
    "attention": (
        attention,
        {"m": 64, "k": 32},
        MMA,
        [*(normal(2, n, 32, dtype=np.float16) for n in (30, 170, 170)), np.int32([170, 100])],
    ),
    "lanes": (logsumexp_by_lanes, {"k": 32}, ROWS, [masked(2, 301)]),
    "pages": (softmin_of_pages, {"m": 4}, ROWS, [normal(3, 80), normal(80), np.int32([7, 2, 0, 5, 9, 3])]),
    "segments": (segments, {}, ROWS, [small_integers(2, 25, 9), np.int32([0, 25])]),
    "memory": (stages_through_memory, {"k": 8}, ROWS, [small_integers(203)]),
    "running": (running, {"m": 2, "k": 8}, ROWS, [small_integers(3, 150)]),
    "suffixes": (suffix_sums, {"n": 16, "k": 4}, ROWS, [small_integers(45, 20)]),
    "powers": (powers, {"m": 8, "n": 32}, ROWS, [small_integers(21, 7, 30)]),
    "normalised": (normalised_columns, {"k": 2}, ROWS, [small_integers(41, 600)]),
}
"""Each has a kernel, its tiles, the rest of its schedule, and its arguments. All step over k."""


def schedule(name, parts, **changes):
    _, tiles, rest, _ = CASES[name]
    return pt.Schedule(tile=tiles, split={"k": parts}, **(rest | changes))


def results(kernel, arguments, convert=np.copy):
    """The outputs, and then the tensors that were given."""
    given = [convert(x) if isinstance(x, np.ndarray) else x for x in arguments]
    outputs = kernel(*given)
    outputs = () if outputs is None else outputs if isinstance(outputs, tuple) else (outputs,)
    return [*outputs, *(x for x in given if hasattr(x, "shape"))]


def assert_agree(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        tolerance = 2e-3 if theirs.dtype == np.float16 else 2e-5
        np.testing.assert_allclose(np.float32(ours), np.float32(theirs), rtol=tolerance, atol=tolerance)
