"""What both losses keep for each row, and the steps that they share."""

from __future__ import annotations

from typing import Any, NamedTuple

import pantile as pt
from pantile.ops._rows import cdiv
from pantile.ops.losses import kernels
from pantile.runtime import host
from pantile.runtime.host import Array


class Options(NamedTuple):
    ignore_index: int
    reduction: str
    label_smoothing: float
    softcap: float | None
    x_learns: bool = False
    weight_learns: bool = False

    @property
    def of_cap(self) -> dict[str, Any]:
        """Kernels take the values at run time, and are compiled for whether they apply."""
        return {"softcap": self.softcap or 0.0, "capped": self.softcap is not None}

    @property
    def of_gradient(self) -> dict[str, Any]:
        return {"smoothing": self.label_smoothing, "smoothed": self.label_smoothing > 0, **self.of_cap}

    def divisor(self, count: Array | None) -> Array | None:
        return count if self.reduction == "mean" else None


def statistics(rows: int, classes: int, width: int, options: Options) -> kernels.Statistics:
    maxima, sums, gaps = (host.empty((rows, cdiv(classes, width)), pt.float32) for _ in range(3))
    return kernels.Statistics(host.empty((rows,), pt.float32), maxima, sums, gaps if options.label_smoothing else None)


def reduce(losses: Array, count: Array | None, shape: tuple[int, ...], options: Options) -> Array:
    if options.reduction == "none":
        return losses.reshape(shape)
    loss: Array = kernels.total_loss(losses, options.divisor(count))
    return loss
