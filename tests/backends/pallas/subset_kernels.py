"""Users' kernels that between them use each part of the TPU subset. `CALLS` has a kernel and its arguments by name."""

import ml_dtypes
import numpy as np

import pantile as pt


@pt.kernel("m n -> m n", schedule=pt.Schedule(tile={"m": 16, "n": 128}))
def shifted(x, y, down: int, right: int):
    m, n = pt.tile("m n")
    y[m, n] = x[m + down, n + right] + x[m - 1, n - 3]


@pt.kernel("b+1, t n!", schedule=pt.Schedule(tile={"n": 40}))
def packed_in_place(starts, x):
    (b, t), n = pt.ragged(starts, "t", size=24), pt.tile("n")
    x[t, n] = pt.cumsum(x[t, n].astype(pt.float32), 0, reverse=True) + b


@pt.kernel("n, n -> n, n, n, n: bool")
def integers(a, b, quotient, remainder, bits, greater):
    n = pt.tile("n", size=128)
    quotient[n], remainder[n] = a[n] // b[n], a[n] % b[n]
    unsigned = a[n].bitcast(pt.uint32)
    bits[n] = (a[n] >> b[n]) ^ (a[n] << 3) ^ pt.mul_high(unsigned, unsigned).bitcast(pt.int32) ^ pt.max(b[n])
    greater[n] = unsigned > b[n].bitcast(pt.uint32)


@pt.kernel("m n -> m n: int32, m n: int8, n m: bool")
def casts(x, wide, narrow, positive):
    m, n = pt.tile("m n")
    wide[m, n], narrow[m, n], positive[n, m] = x[m, n], x[m, n], (x[m, n] > 0).T


@pt.kernel("m n -> m n")
def functions(x, y):
    m, n = pt.tile("m n")
    v = x[m, n]
    size = pt.abs(v) + 0.5
    smooth = pt.sin(v) + pt.cos(v) + pt.erf(v) + pt.tanh(v) + pt.log(size) + pt.log2(size) + pt.sqrt(size) + size**v
    smooth += pt.log1p(size) + pt.expm1(v)
    y[m, n] = smooth + pt.floor(v) + pt.ceil(v) + pt.round_even(v) + pt.exp(x[0, 0])


@pt.kernel("m n, m -> m n, m")
def control(x, limits, y, halvings, negate: bool):
    m = pt.index("m")
    row, count = x[m, :].astype(pt.float32), 0
    small = row < 0
    while pt.max(pt.abs(row)) > limits[m]:
        row, count = row * 0.5, count + 1
        small = small | (row < 0.25)
    if negate & (count > 1):
        row, small = -row, ~small
    y[m, :], halvings[m] = pt.where(small, row, 1.0), count


@pt.kernel("m k, k n -> m n: int32")
def int8_gemm(a, b, c):
    m, n = pt.tile("m n")
    acc = pt.zeros((m, n), pt.int32)
    for k in pt.steps("k"):
        acc = pt.dot(a[m, k], b[k, n], acc)
    c[m, n] = acc


@pt.kernel("p, r 64 -> p 64")
def picked_rows(ids, table, y):
    p = pt.index("p")
    row = table[ids[p], :64]
    y[p, :64] = pt.concatenate([row[32:], -row[:32]], 0)


def _normal(*shape, dtype=np.float32):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(dtype)


def _whole(low, high, *shape, dtype=np.int32):
    return np.random.default_rng(sum(shape)).integers(low, high, shape).astype(dtype)


_BF16 = ml_dtypes.bfloat16
_EXTREMES = np.array([[np.nan, np.inf, -np.inf, 3e9, -3e9, 127.9, -128.9, -0.9, 200.0]] * 3, np.float32)

CALLS = {
    "shifted": (shifted, (_normal(21, 140, dtype=_BF16), 5, -70)),
    "shifted outside": (shifted, (_normal(21, 140), -400, 1000)),
    "packed in place": (packed_in_place, (np.array([3, 8, 8, 41], np.int32), _whole(-4, 5, 45, 50, dtype=_BF16))),
    "integers": (integers, (_whole(-(2**31), 2**31, 200), _whole(-5, 6, 200))),
    "casts": (casts, (_EXTREMES,)),
    "functions": (functions, (_normal(9, 20),)),
    "control": (control, (4 * _normal(3, 70), np.array([0.3, 100, 2], _BF16), True)),
    "int8 gemm": (
        int8_gemm,
        (_whole(-128, 128, 33, 150, dtype=np.int8), _whole(-128, 128, 150, 20, dtype=np.int8)),
    ),
    "picked rows": (picked_rows, (np.array([4, -1, 0, 5], np.int32), _normal(5, 64, dtype=_BF16))),
}
