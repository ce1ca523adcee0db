"""Small kernels, and a way to stop the compiler after any pass."""

import numpy as np

import pantile as pt
from pantile.compiler import driver
from pantile.ir.rewrite import clone
from pantile.runtime.inspection import record_call
from pantile.targets import find


@pt.kernel("m k, k n -> m n")
def gemm(a, b, c):
    m, n = pt.tile("m n")
    acc = pt.zeros((m, n), pt.float32)
    for k in pt.steps("k"):
        acc = pt.dot(a[m, k], b[k, n], acc)
    c[m, n] = acc


@pt.kernel("m d, n d, n e -> m e")
def two_dots(q, k, v, y):
    m = pt.tile("m")
    queries, acc = q[m, :], pt.zeros((m, pt.span("e")), pt.float32)
    for n in pt.steps("n"):
        s = pt.dot(queries, k[n, :].T)
        acc = pt.dot(s.astype(q.dtype), v[n, :], acc)
    y[m, :] = acc


@pt.kernel("m n -> m")
def row_max(x, y):
    m = pt.tile("m")
    y[m] = pt.max(x[m, :].astype(pt.float32), 1)


@pt.kernel("m n, n m -> m n")
def add_transposed(x, y, z):
    m, n = pt.tile("m n")
    z[m, n] = x[m, n] + y[n, m].T


@pt.kernel("m k, n k -> m n: float32")
def shifted_gemm(x, w, y):
    m, n = pt.tile("m n")
    acc = pt.zeros((m, n), pt.float32)
    for k in pt.steps("k"):
        acc += (x[m, k] + 1).astype(x.dtype) @ w[n, k].T
    y[m, n] = acc


@pt.kernel("m k, n k, m: float32, m n, m n!: float32 -> ")
def finished_gemm(x, w, scales, residual, y):
    m, n = pt.tile("m n")
    acc = pt.zeros((m, n), pt.float32)
    for k in pt.steps("k"):
        acc = pt.dot(x[m, k], w[n, k].T, acc)
    y[m, n] += acc * scales[m][:, None] + residual[m, n]


@pt.kernel("n: int32 -> 16: int32 = 0")
def count(x, counts):
    pt.atomic_add(counts, x[pt.tile("n")], 1)


def spec(*shape, dtype=pt.bfloat16):
    return pt.TensorSpec(shape, dtype)


SQUARES = spec(256, 256), spec(256, 256)
HEADS = spec(256, 64), spec(256, 64), spec(256, 64)


def specialised(kernel, specs, target="sm_90a", constants=None, tile=None, **fields):
    """The kernel with a complete schedule, not yet compiled."""
    chosen = kernel.using(pt.Schedule(tile=tile or {}, **{"persistent": False, **fields}))
    (step,) = record_call(chosen, specs, constants or {}, find(target), False).steps
    return step.kernel


def around(each, compiled):
    """The program just before and just after a pass, which must change it."""
    before = compiled.program
    for done, program in driver.stages(compiled.program, compiled.schedule, compiled.target):
        if done is each:
            return before, program
        before = clone(program)
    raise AssertionError(f"{each.__name__} changed nothing")


def named(place, *names):
    """The ops with these names in a program or a block, at any depth."""
    return [op for op in getattr(place, "body", place).walk() if op.name in names]


def order(block, *names):
    return [op.name for op in block.ops if op.name in names]


def consumer_loop(program):
    return named(program, "for")[0].blocks[0]


def integers(*shape, seed=0):
    """Sums of these are exact."""
    return np.random.default_rng(seed).integers(-2, 3, shape).astype(pt.bfloat16.numpy)


def on_gpu(array):
    import torch

    if array.dtype == pt.bfloat16.numpy:
        return torch.tensor(array.astype(np.float32), device="cuda").bfloat16()
    return torch.tensor(array, device="cuda")
