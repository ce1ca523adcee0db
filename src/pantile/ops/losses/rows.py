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

    @property
    def of_cap(self) -> dict[str, Any]:
        """Kernels take the values at run time, and are compiled for whether they apply."""
        return {"softcap": self.softcap or 0.0, "capped": self.softcap is not None}

    @property
    def of_gradient(self) -> dict[str, Any]:
        return {"smoothing": self.label_smoothing, "smoothed": self.label_smoothing > 0, **self.of_cap}

    def divisor(self, count: Array) -> Array | None:
        return count if self.reduction == "mean" else None


class Statistics(NamedTuple):
    """The logit of each row's label, and what each part of the row leaves. Only label smoothing needs `gaps`."""

    picks: Array
    maxima: Array
    sums: Array
    gaps: Array | None

    @classmethod
    def allocate(cls, rows: int, classes: int, width: int, options: Options) -> Statistics:
        maxima, sums, gaps = (host.empty((rows, cdiv(classes, width)), pt.float32) for _ in range(3))
        return cls(host.empty((rows,), pt.float32), maxima, sums, gaps if options.label_smoothing else None)

    def conclude(
        self, labels: Array, losses: Array, classes: int, width: int, options: Options, *, softmax: bool
    ) -> list[Array | None]:
        """Writes the losses. With `softmax`, gives each row's max and scale."""
        found = [host.empty(labels.shape, pt.float32) if softmax else None for _ in range(2)]
        kernels.row_losses(labels, *self, classes, out=(losses, *found), width=width, smoothing=options.label_smoothing)
        return found


def label(operator: str, target: Array, classes: int, options: Options) -> tuple[Array, Array]:
    """The targets as one row of checked int32 labels, and what a mean divides by."""
    labels, count = kernels.label_targets(target.flatten(), options.ignore_index, classes, operator=operator)
    return labels, count


def reduce(losses: Array, count: Array, shape: tuple[int, ...], options: Options) -> Array:
    if options.reduction == "none":
        return losses.reshape(shape)
    loss: Array = kernels.total_loss(losses, options.divisor(count))
    return loss
