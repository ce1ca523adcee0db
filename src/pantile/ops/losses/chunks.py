"""`linear_cross_entropy` on a chunk of rows at a time, whose logits are turned into their gradient where they lie."""

from __future__ import annotations

import pantile as pt
from pantile.ops._rows import cdiv
from pantile.ops.gemm import multiply, packed
from pantile.ops.losses import kernels, schedules
from pantile.ops.losses.rows import Options, Statistics
from pantile.runtime import host
from pantile.runtime.host import Array


def run(
    x: Array,
    weight: Array,
    labels: Array,
    count: Array,
    options: Options,
    dlosses: Array | None = None,
    dx: Array | None = None,
    dweight: Array | None = None,
) -> Array:
    """Gives the loss of each row of the matrix x, and writes those of the two gradients that are passed.

    `dlosses` is the gradient of each row's loss before a mean divides it, and is 1 by default.
    """
    rows, classes = x.shape[0], weight.shape[0]
    x, weight = packed(x, classes), packed(weight, rows)
    width = schedules.gemm_width(x.dtype)
    parts = cdiv(classes, width)
    step = schedules.chunk_rows(parts * width * x.dtype.bytes)
    losses = host.empty((rows,), pt.float32)
    scratch = host.empty((min(step, rows), parts, width), x.dtype) if dx or dweight else None
    wide = dweight is not None and dweight.dtype is not pt.float32 and cdiv(rows, step) > schedules.MOST_ROUNDINGS
    sums = host.empty(weight.shape, pt.float32) if wide else dweight
    for start in range(0, max(rows, 1), step):
        chunk, size = slice(start, start + step), min(step, rows - start)
        logits = scratch and scratch[:size].flatten(1)[:, :classes]
        found = Statistics.allocate(size, classes, width, options)
        kernels.gemm_statistics(x[chunk], weight.mT, labels[chunk], out=(*found, logits), width=width, **options.of_cap)
        softmax = found.conclude(labels[chunk], losses[chunk], classes, width, options, softmax=logits is not None)
        if scratch is None or logits is None:
            continue
        factors = dlosses and dlosses[chunk], options.divisor(count)
        kernels.shifted_gradient(
            scratch[:size], found.maxima, labels[chunk], *softmax, *factors, classes, **options.of_gradient
        )
        if dx is not None:
            multiply(logits, weight, dx[chunk])
        if sums is not None and start == 0:
            multiply(logits.mT, x[chunk], sums)
        elif sums is not None:
            kernels.gemm_add(logits.mT, x[chunk], sums, atomic=schedules.adds_with_tma(x.dtype))
    if sums is not None and wide:
        host.copy(sums, dweight)
    return losses
