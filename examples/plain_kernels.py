"""Four kernels that state only their maths, and what the compiler makes of each at a real size. No GPU is needed.

`pantile bench --kernels column_sum long_softmax nearest_centroid hist` times such kernels against PyTorch.
"""

import math

import numpy as np

import pantile as pt


@pt.kernel("m n -> n: float32")
def column_sum(x: pt.Tensor, y: pt.Tensor) -> None:
    """A tall matrix gives few programs and a long loop, which the compiler may split among blocks."""
    n = pt.tile("n")
    total = pt.zeros((n,), pt.float32)
    for m in pt.steps("m"):
        total += pt.sum(x[m, n], 0)
    y[n] = total


@pt.kernel("m n -> m n")
def long_softmax(x: pt.Tensor, y: pt.Tensor) -> None:
    """An online softmax, for rows of any length. Each thread keeps its own sum until the loop ends."""
    m = pt.index("m")
    row_max, row_sum = -math.inf, 0.0
    for n in pt.steps("n"):
        new_max = pt.maximum(row_max, pt.max(x[m, n]))
        row_sum = row_sum * pt.exp(row_max - new_max) + pt.sum(pt.exp(x[m, n] - new_max))
        row_max = new_max
    for n in pt.steps("n"):
        y[m, n] = pt.exp(x[m, n] - row_max) / row_sum


@pt.kernel("m d, c d -> m: int32")
def nearest_centroid(x: pt.Tensor, centroids: pt.Tensor, labels: pt.Tensor) -> None:
    """The assignment step of k-means. The distances come from the tensor cores, and never reach memory."""
    m = pt.tile("m")
    points = x[m, :]
    least, label = pt.full((m,), math.inf, pt.float32), pt.zeros((m,), pt.int32)
    for c in pt.steps("c"):
        centres = centroids[c, :]
        distance = pt.sum(centres * centres, 1)[None, :] - 2 * (points @ centres.T)
        nearest = pt.min(distance, 1)
        label = pt.where(nearest < least, c.start + pt.argmin(distance, 1), label)
        least = pt.minimum(least, nearest)
    labels[m] = label


@pt.kernel("n: int32 -> bins: int32 = 0", outputs=lambda x, bins: (bins,))
def histogram(x: pt.Tensor, counts: pt.Tensor, *, bins: int) -> None:
    """The counts are few, so the compiler gathers each block's atomics in shared memory."""
    n = pt.tile("n")
    pt.atomic_add(counts, x[n], 1)


def check() -> None:
    rng = np.random.default_rng(0)
    x, centroids = (rng.standard_normal((rows, 40), np.float32) for rows in (300, 70))
    np.testing.assert_allclose(column_sum(x), x.sum(0), atol=1e-4)
    np.testing.assert_allclose(long_softmax(x), np.exp(x) / np.exp(x).sum(1, keepdims=True), rtol=1e-5)
    labels = nearest_centroid(x, centroids)
    np.testing.assert_array_equal(labels, np.linalg.norm(x[:, None] - centroids, axis=2).argmin(1))
    np.testing.assert_array_equal(histogram(labels, bins=70), np.bincount(labels, minlength=70))
    print("All four agree with NumPy.")


def explain(kernel: pt.Kernel, dtype: pt.DType, *shapes: tuple[int, ...], **constants: int) -> None:
    compiled = kernel.compile(*(pt.TensorSpec(shape, dtype) for shape in shapes), target="sm_90a", **constants)
    print(f"{kernel.name} of {', '.join(map(str, shapes))}", *compiled.notes, sep="\n  ")


if __name__ == "__main__":
    check()
    explain(column_sum, pt.bfloat16, (65536, 1024))
    explain(long_softmax, pt.float32, (32, 128256))
    explain(nearest_centroid, pt.float16, (262144, 64), (1024, 64))
    explain(histogram, pt.int32, (1 << 24,), bins=256)
