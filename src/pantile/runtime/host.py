"""What an operator's host code is written with.

An operator is three functions. `shapes` is pure, and must work on symbolic sizes: compare and multiply them, but do
not hash them or call `int`. `forward` and `backward` take `Array`s, which have no data, and call kernels on them. They
run once for each combination of dtypes, shapes, strides, alignment and options, and later calls replay what they did.
On a GPU they also run on symbolic sizes, and then serve every size that takes the same branches.

    def _shapes(x, weight, *, eps):
        if weight is not None and weight.shape != x.shape[-1:]:
            raise ValueError(f"rms_norm: weight must have shape {list(x.shape[-1:])}, got {list(weight.shape)}")
        return [TensorSpec(x.shape, x.dtype)], [x, weight, TensorSpec(x.shape[:-1], pt.float32)]

    def _forward(x, weight, *, save, eps):
        rows = x.flatten(0, -2)
        y = host.empty(x.shape, x.dtype)
        rstd = host.empty(x.shape[:-1], pt.float32) if save else None
        normalise(rows, weight, eps, out=(y.reshape(rows.shape), rstd.reshape(-1) if save else None))
        return [y], [x, weight, rstd]

    def _backward(grads, residuals, wanted, *, eps):
        (dy,), (x, weight, rstd) = grads, residuals
        dx = host.empty(x.shape, x.dtype)
        ...
        return [dx, dweight if wanted[1] else None]

    _RMS_NORM = host.Operator("rms_norm", "x weight?", {"eps": float}, _shapes, _forward, _backward)

    def rms_norm(x, weight=None, eps=1e-6):
        return _RMS_NORM(x, weight, eps)

Keep the public function that thin: `torch.compile` traces it, and a warm call pays for each of its lines. Checks belong
in `shapes`. `Operator` gives the details.
"""

from __future__ import annotations

from pantile.runtime.array import Array, collapse, empty, zeros
from pantile.runtime.learning import is_learning
from pantile.runtime.movement import copy
from pantile.runtime.operator import Operator, Specs
from pantile.runtime.precision import precision
from pantile.runtime.recorder import target
from pantile.runtime.spec import TensorSpec

__all__ = [
    "Array",
    "Operator",
    "Specs",
    "TensorSpec",
    "collapse",
    "copy",
    "empty",
    "is_learning",
    "precision",
    "target",
    "zeros",
]
