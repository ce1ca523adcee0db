"""Makes one contiguous store of the strided ones that fill a row between them, as `y[2 * i]` and `y[2 * i + 1]` do."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from pantile.compiler.tile.masks import accessed, extents
from pantile.compiler.tile.taps import split_shift
from pantile.ir.core import Block, Op, Type, Value
from pantile.ir.dead_code import lasts, remove_dead
from pantile.ir.program import Program, Stride
from pantile.ir.rewrite import Rewriter, blocks

_STEPS = (2, 4, 8)


def interleave_stores(program: Program, _: object = None) -> bool:
    b, changed = Rewriter(program), False
    for block in list(blocks(program.body)):
        groups = [group for run in _runs(block, program) for group in _groups(run, program)]
        if not groups:
            continue
        at_last = {max(group, key=block.ops.index): group for group in groups}
        merged = {op for group in groups for op in group}
        with b.rewriting(block) as ops:
            for op in ops:
                if op in at_last:
                    b.location = op.location
                    _merge(b, at_last[op])
                elif op not in merged:
                    b.keep(op)
        changed = True
    if changed:
        remove_dead(program.body)
    return changed


def _runs(block: Block, program: Program) -> Iterator[list[Op]]:
    """Stores to one tensor, between which nothing else is written, and nothing is read that could be."""
    run: list[Op] = []
    for op in block.ops:
        is_store = op.name == "store"
        if is_store and run and op.attrs["tensor"] == run[0].attrs["tensor"]:
            run.append(op)
        elif op.blocks or lasts(op.name) or (op.name == "load" and program.tensors[op.attrs["tensor"]].writable):
            yield run
            run = [op] * is_store
    yield run


def _along_rows(op: Op, program: Program) -> int | None:
    """The tensor's contiguous dimension, if the store takes one of the steps along it."""
    strides, index = program.tensors[op.attrs["tensor"]].strides, op.attrs["index"]
    if strides.count(Stride.UNIT) != 1 or any(entry.kind == "gather" for entry in index):
        return None
    dim = strides.index(Stride.UNIT)
    is_alone = sum(entry.axis == index[dim].axis for entry in index) == 1
    return dim if index[dim].kind == "span" and index[dim].step in _STEPS and is_alone else None


def _groups(run: Sequence[Op], program: Program) -> Iterator[list[Op]]:
    """Each in the order of its elements. Its stores follow one another, so that none passes a rival."""
    start = 0
    while start < len(run):
        dim = _along_rows(run[start], program)
        group = run[start : start + run[start].attrs["index"][dim].step] if dim is not None else []
        ordered = _in_order(group, dim) if dim is not None else None
        if ordered:
            yield ordered
        start += len(ordered) if ordered else 1


def _in_order(group: Sequence[Op], dim: int) -> list[Op] | None:
    """None unless they differ only by shifts along `dim`, and leave no gap."""
    step, shifts = group[0].attrs["index"][dim].step, defaultdict[object, dict[int, Op]](dict)
    for op in group:
        index, (base, shift) = op.attrs["index"], split_shift(op.operands[dim])
        entries = tuple((entry.kind, entry.axis, entry.step) for entry in index)
        cuts = tuple(extents(op).items())
        others = (*op.operands[:dim], base, *op.operands[dim + 1 : len(index)])
        shifts[entries, cuts, others, accessed(op).shape, op.attrs["cache"]][shift] = op
    found = next(iter(shifts.values()))
    return [found[each] for each in sorted(found)] if len(found) == step == max(found) - min(found) + 1 else None


def _merge(b: Rewriter, group: Sequence[Op]) -> None:
    first, step = group[0], len(group)
    dim = b.program.tensors[first.attrs["tensor"]].strides.index(Stride.UNIT)
    entries = zip(*(op.attrs["index"] for op in group), strict=True)
    index = [replace(each[0], inside=all(x.inside for x in each), flush=all(x.flush for x in each)) for each in entries]
    axis, cuts, tile = index[dim].axis, extents(first), accessed(first)
    if axis in cuts:
        cuts[axis] = b.apply("mul", cuts[axis], step)
    index[dim] = replace(index[dim], step=1, flush=False)
    before, after = tile.shape[: axis + 1], tile.shape[axis + 1 :]

    def shaped(name: str, operands: Sequence[Value], *shape: int, **attrs: int) -> Value:
        return b.value(name, operands, Type.of(tile.dtype, *shape), **attrs)

    parts = [shaped("reshape", [accessed(op)], *before, 1, *after) for op in group]
    joined = shaped("concatenate", parts, *before, step, *after, axis=axis + 1)
    whole = shaped("reshape", [joined], *before[:-1], math.prod(joined.shape[axis : axis + 2]), *after)
    attrs = {**first.attrs, "index": tuple(index), "cut": tuple(cuts)}
    b.op("store", [*first.operands[: len(index)], whole, *cuts.values()], **attrs)
