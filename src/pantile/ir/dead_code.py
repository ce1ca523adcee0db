"""Removes ops, and values carried by control flow, that nothing lasting depends on."""

from __future__ import annotations

import functools
from collections.abc import Callable

from pantile.ir.core import Block, Op, Value
from pantile.ir.flow import carried, closure, controls, extents
from pantile.ir.ops import OPS, Effect


@functools.cache
def lasts(name: str) -> bool:
    """Whether an op does more than give its results."""
    return bool(OPS[name].effects & (Effect.WRITE_GLOBAL | Effect.WRITE_SHARED | Effect.ORDERED))


def remove_dead(body: Block, keeps: Callable[[str], bool] = lasts) -> None:
    around = dict(body.nested())
    groups = [(op, group) for op in around if op.blocks for group in carried(op)]
    feeds = {value: group for op, group in groups for value in group[: 1 if op.name == "if" else 2]}

    def needs(item: Op | Value) -> tuple[Op | Value, ...]:
        if isinstance(item, Op):
            own = controls(item) if item.blocks else (*item.operands, *item.results)
            return (*around[item][-1:], *own) if item in around else ()
        return *([item.op] if item.op else ()), *feeds.get(item, ()), *extents(item)

    live: set[Op | Value] = closure((op for op in around if keeps(op.name)), needs)
    for block in (body, *(block for op in around for block in op.blocks)):
        block.ops = [op for op in block.ops if op in live]
    for op in (op for op in around if op.blocks and op.results):
        kept = [result in live for result in op.results]
        lists = [op.results, *(block.yields for block in op.blocks)]
        for values in lists if op.name == "if" else (*lists, op.operands, op.blocks[0].params):
            values[-len(kept) :] = [value for value, keep in zip(values[-len(kept) :], kept, strict=True) if keep]
