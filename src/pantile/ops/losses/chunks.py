"""`linear_cross_entropy` on a chunk of rows at a time, whose logits are turned into their gradient where they lie."""

from __future__ import annotations

from collections.abc import Sequence

import pantile as pt
from pantile.ops._rows import cdiv
from pantile.ops.gemm import multiply, packed
from pantile.ops.losses import kernels, sizes
from pantile.ops.losses.rows import Options, statistics
from pantile.runtime import host
from pantile.runtime.host import Array


def run(
    inputs: Sequence[Array], options: Options, dlosses: Array | None, dx: Array | None, dweight: Array | None
) -> Array:
    """Gives the loss of each row of x, and writes those of the two gradients that are passed.

    `inputs` is x, the weight, the labels and their count. `dlosses` is the gradient of each row's loss before a mean
    divides it, and None stands for 1.
    """
    x, weight, labels, count = inputs
    rows, classes = labels.size, weight.shape[0]
    x, weight = packed(x.flatten(0, -2), classes), packed(weight, rows)
    width = sizes.gemm_width(x.dtype)
    parts = cdiv(classes, width)
    step = sizes.chunk_rows(parts * width * x.dtype.bytes)
    losses = host.empty((rows,), pt.float32)
    scratch = host.empty((min(step, rows), parts, width), x.dtype) if dx or dweight else None
    wide = dweight is not None and dweight.dtype is not pt.float32 and cdiv(rows, step) > sizes.MOST_ROUNDINGS
    sums = host.empty(weight.shape, pt.float32) if wide else dweight
    for start in (chunk * step for chunk in range(cdiv(max(rows, 1), step))):
        chunk, size = slice(start, start + step), min(step, rows - start)
        logits = scratch and scratch[:size].flatten(1)[:, :classes]
        found = statistics(size, classes, width, options)
        kernels.gemm_statistics(x[chunk], weight.mT, labels[chunk], out=(found, logits), width=width, **options.of_cap)
        row_maxima, scales = (scratch and host.empty((size,), pt.float32) for _ in range(2))
        out = losses[chunk], row_maxima, scales
        kernels.row_losses(labels[chunk], found, classes, options.label_smoothing, out=out, width=width)
        if scratch is None or logits is None:
            continue
        given = kernels.Rows(labels[chunk], row_maxima, scales, dlosses and dlosses[chunk], options.divisor(count))
        kernels.shifted_gradient(scratch[:size], found.maxima, given, classes, **options.of_gradient)
        if dx is not None:
            multiply(logits, weight, dx.flatten(0, -2)[chunk])
        if sums is not None and start == 0:
            multiply(logits.mT, x[chunk], sums)
        elif sums is not None:
            kernels.gemm_add(logits.mT, x[chunk], sums, atomic=sizes.adds_with_tma(x.dtype))
    if sums is not None and wide:
        host.copy(sums, dweight)
    return losses
