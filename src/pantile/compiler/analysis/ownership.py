"""Tensors of which each element is only ever accessed by one thread of a block, so that no barrier need order them."""

from __future__ import annotations

from collections import defaultdict

from pantile.compiler.tile.masks import accessed
from pantile.ir import integers
from pantile.ir.core import Op
from pantile.ir.program import Program


def owned_by_threads(scheduled: Program, threads: int) -> set[str]:
    """Those that are only loaded and stored, in tiles of one grid and one layout, as by an update in place,
    and those of which each access has a constant position of its own, as rows that are stored one by one do.

    Not those of a loop, whose barrier keeps the warps in step: `rope` takes up to 18% longer on an H200 without it.
    """
    grids: dict[str, set[object]] = defaultdict(set)
    places: dict[str, list[list[int | None]]] = defaultdict(list)
    for op, around in scheduled.body.nested():
        if "tensor" in op.attrs:
            repeats = any(outer.name in ("for", "while") for outer in around)
            grids[op.attrs["tensor"]].add(None if repeats else _grid(op, threads))
            places[op.attrs["tensor"]].append([] if repeats else _constants(op))
    alike = {name for name, found in grids.items() if len(found) == 1 and None not in found}
    return alike | {name for name, found in places.items() if len(found) > 1 and _differ(found)}


def _constants(op: Op) -> list[int | None]:
    """For each dimension, the position of an access if that is a constant."""
    pairs = zip(op.attrs["index"], op.operands, strict=False) if op.name in ("load", "store") else ()
    return [start.constant if entry.kind == "point" else None for entry, start in pairs]


def _differ(places: list[list[int | None]]) -> bool:
    return any(None not in column and len(set(column)) == len(column) for column in zip(*places, strict=False))


def _grid(op: Op, threads: int) -> object:
    """What says which thread takes an element, whichever tile it is in. None if that varies, or if several do."""
    if op.name not in ("load", "store") or "ring" in op.attrs:
        return None
    tile, index = accessed(op), op.attrs["index"]
    spans = {entry.axis: start for entry, start in zip(index, op.operands, strict=False) if entry.kind == "span"}
    if tile.type.layout.holders != threads or any(entry.kind == "gather" or entry.step != 1 for entry in index):
        return None
    for axis, size in enumerate(tile.shape):
        if size > 1 and not (axis in spans and integers.is_multiple(spans[axis], size)):
            return None
    return tile.type.layout, tuple(entry.axis for entry in index)
