"""The layouts in which each op of the scheduled IR takes its operands."""

from __future__ import annotations

import numpy as np

from pantile.ir.core import Op, Value
from pantile.ir.layout import Layout
from pantile.ir.ops import OPS
from pantile.ir.scheduled import Vectors

_BROADCASTING = ("broadcast", "mask", "predicated", "exponent", "scan", "associative_scan", "load", "atomic")


def operand_layouts(op: Op) -> list[Layout | None]:
    """One for each operand. None is a scalar, a tile that stays in shared memory, or one that may have any layout."""
    wanted: list[Layout | None]
    layout = op.results[0].type.layout if op.results else None
    match op.name:
        case "for" | "while":
            wanted = [None, *(result.type.layout for result in op.results)]
        case "transpose" if layout:
            wanted = [layout.transpose(np.argsort(op.attrs["order"]).tolist())]
        case "reshape" if layout:
            wanted = [layout.reshape(op.operands[0].shape)]
        case "thread_broadcast" if layout:
            wanted = [layout.partials(op.attrs["axes"])]
        case "dot" | "async_dot":
            mma, (a, b) = op.attrs["mma"], op.operands[:2]
            sliced = not is_view(b)
            left = None if is_view(a) or "inner" in op.attrs else mma.a if sliced else mma.a_whole
            wanted = [left, mma.b if sliced else None, mma.c]
        case "batched_dot":
            wanted = [None, None, op.attrs["mma"].c]
        case "mend_dot":
            wanted = [None, None, layout, layout, *[None] * len(op.operands[4:])]
        case "add_to_total":
            wanted = _broadcast(op, op.attrs["layout"])
        case "cluster_reduce" | "hold":
            wanted = [layout]
        case "take_along_axis":
            wanted = [None, layout, None]
        case "associative_reduce" | "scatter_add":
            wanted = _broadcast(op, op.operands[0].type.layout)
        case "store" | "async_store":
            wanted = _broadcast(op, op.operands[len(op.attrs["index"])].type.layout)
        case "async_copy" if isinstance(copy := op.attrs["ring"].copy, Vectors):
            wanted = _broadcast(op, copy.layout)
        case name if layout and (OPS[name].elementwise or name in _BROADCASTING):
            wanted = _broadcast(op, layout)
        case _:
            wanted = [None] * len(op.operands)
    return [each if x.shape else None for x, each in zip(op.operands, wanted, strict=False)]


def is_view(x: Value) -> bool:
    """Whether a dot reads this operand in shared memory."""
    return x.op is not None and x.op.name == "matrix_view"


def _broadcast(op: Op, layout: Layout) -> list[Layout | None]:
    return [layout if x.shape == layout.shape else layout.collapse(x.shape) if x.shape else None for x in op.operands]
