"""What is decided once about a kernel's backward pass, in terms that hold for every tile size."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from pantile.ir.core import Op
from pantile.ir.dtypes import DType
from pantile.ir.errors import Location


class Site(NamedTuple):
    """Names a load, a write or a loop in every trace of a kernel: the `number`-th of its kind that a line makes."""

    kind: str
    tensor: str
    location: Location | None
    number: int


def sites(ops: Iterable[Op]) -> dict[Op, Site]:
    seen: Counter[Site] = Counter()
    found = {}
    for op in ops:
        first = Site(op.name, op.attrs.get("tensor", ""), op.location, 0)
        found[op] = first._replace(number=seen[first])
        seen[first] += 1
    return found


class Label(NamedTuple):
    """Names a result of a loop. `role` is empty for the kernel's own loops, and else says what it was derived for."""

    loop: Site
    position: int
    role: str = ""


class Place(NamedTuple):
    """What indexes one dimension of a saved tensor: a "point" on an `axis` of the grid, or an axis of the tile."""

    kind: Literal["point", "whole", "tile"]
    axis: int


class Saved(NamedTuple):
    """A loop's result as a tensor. `axes` are those of the grid that it varies along."""

    label: Label
    dims: tuple[str, ...]
    places: tuple[Place, ...]
    axes: frozenset[int]
    dtype: DType


class Flattened(NamedTuple):
    """The result of a loop whose steps are programs of their own.

    If it `is_active` it has a gradient. That is kept in `factors`, the dtype of the dots that are all that it sums.
    """

    name: str
    saved: Saved
    is_active: bool
    factors: DType | None


@dataclass(frozen=True)
class Recipe:
    """How the kernel's program is rewritten before it is differentiated.

    Attributes:
        wanted: The tensors that need a gradient.
        seeded: The written tensors that have one.
        broadcast: Each tensor and axis of the batch along which it is repeated.
        pinned: The tiles that no schedule chooses.
        unstepped: The dimensions that are short enough for their loops to take one step.
        tagged: The stores that may be overwritten, each with the variables that tell its executions apart: an axis
            of the grid by its number, and a loop around it by minus its depth.
        flattened: The results of the loops that are flattened.
        merged: For each load, the first that reads the same tile. None while that is being found.
    """

    wanted: frozenset[str]
    seeded: frozenset[str]
    broadcast: frozenset[tuple[str, int]] = frozenset()
    pinned: tuple[tuple[str, int], ...] = ()
    unstepped: frozenset[str] = frozenset()
    tagged: tuple[tuple[Site, tuple[int, ...]], ...] = ()
    flattened: tuple[Flattened, ...] = ()
    merged: tuple[tuple[Site, Site], ...] | None = None

    @property
    def fixed(self) -> frozenset[str]:
        """The tiles that are not the scheduler's to choose."""
        return self.unstepped.union(dict(self.pinned))


class Target(NamedTuple):
    """Where a pass puts the gradient of one load.

    Attributes:
        tensor: What it writes. With `parted`, the first dimension is the part, and then come the `extra` axes.
        method: "update" adds to elements that it alone touches, and "add" with atomics. "peak" and "fixed" are
            the two passes of a sum in fixed point.
    """

    site: Site
    tensor: str
    method: Literal["store", "update", "add", "peak", "fixed"]
    parted: bool = False
    extra: tuple[int, ...] = ()


class Pass(NamedTuple):
    """One kernel: which axes of the flat program are its grid, and which its loops. Programs share the `split` one."""

    grid: tuple[int, ...]
    loops: tuple[int, ...]
    split: int | None
    targets: tuple[Target, ...]


PARTS = "parts__"
"""The dimension that a split loop is shared along."""


def incoming(tensor: str) -> str:
    """The name of a written tensor's gradient."""
    return f"grad__{tensor}"


def gradient_of(tensor: str, view: int | None = None) -> str:
    """The name of what a pass writes a loaded tensor's gradient to, or of one view of its partials."""
    return f"d{'' if view is None else view}__{tensor}"


def tags_of(tensor: str) -> str:
    """The name of the tensor that says which store wrote each element last."""
    return f"tags__{tensor}"


def peaks_of(tensor: str) -> str:
    return f"peaks__{tensor}"
