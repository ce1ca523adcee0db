"""Matrix instructions and asynchronous copies, as data."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from pantile.ir.dtypes import DType
from pantile.ir.layout import Layout


@dataclass(frozen=True)
class MatrixInstruction:
    """`c[m, n] += a[m, k] @ b[k, n]`, with each operand spread over one warp. float32 operands mean TF32.

    With `widened`, the operands are cast to float32, and `name` is issued once for each element that a lane holds.
    """

    name: str
    dtypes: tuple[DType, DType]
    a: Layout
    b: Layout
    c: Layout
    widened: bool = False

    @property
    def shape(self) -> tuple[int, int, int]:
        return (*self.c.shape, self.a.shape[1])  # type: ignore[return-value]


class AsyncMatrixInstruction(NamedTuple):
    """An MMA that `threads` threads issue together and wait for later. It reads b, or both, in shared memory.

    Attributes:
        name: The thread-level op that issues it.
        a: The left operand, when it is in registers.
        c: The narrowest result. A wider one repeats it along n.
        widths: Every n that it takes.
        mn_major: Whether it also reads operands whose rows run along m or n, and not only along k.
    """

    name: str
    dtypes: tuple[DType, DType]
    threads: int
    a: Layout
    c: Layout
    widths: range
    mn_major: bool


class ThreadCopy(NamedTuple):
    """A copy from global to shared memory. Each thread gives its own addresses, and moves one of `sizes` bytes."""

    name: str
    sizes: tuple[int, ...]


class BulkCopy(NamedTuple):
    """A copy of a box between global and shared memory, which one thread starts and an mbarrier counts.

    Attributes:
        rank: The most dimensions of a tensor.
        side: The most elements along one side of a box, counting those that it skips.
        step: The longest stride between a box's elements.
    """

    name: str
    rank: int
    side: int
    step: int
