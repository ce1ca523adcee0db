"""Which values of a traced program decide what it does, as against the data that it only computes on."""

from __future__ import annotations

from collections.abc import Iterator

from pantile.ir.core import Op, Value
from pantile.ir.flow import Flow, controls, extents
from pantile.ir.program import Program

THREAD_ACCESSES = ("load_global", "store_global", "atomic_global", "copy_async")  # each starts with base, offsets, mask


def _deciding(op: Op) -> Iterator[Value]:
    yield from (extent for value in (*op.operands, *op.results) for extent in extents(value))
    if op.blocks:
        yield from controls(op)
    if op.name in THREAD_ACCESSES:
        yield op.operands[2]


def amounts(program: Program) -> set[Value]:
    """The values that decide how much work is done: bounds, conditions, extents and masks, and their sources."""
    return Flow(program.body).before(value for op in program.body.walk() for value in _deciding(op))


def tensors(program: Program) -> set[str]:
    """Those whose values reach an address, a loop's bound, a branch or a check."""
    ops, flow = list(program.body.walk()), Flow(program.body)
    roots: list[Value] = []
    for op in ops:
        roots += op.operands[:1] if op.name == "check" else _deciding(op)
        if "index" in op.attrs:
            roots += op.operands[: len(op.attrs["index"])]
        elif "width" in op.attrs:
            roots += op.operands[:2]
        if op.name in ("load_shared", "load_matrix", "atomic_shared") and op.results:
            writes = [x for x in ops if x.name in ("store_shared", "atomic_shared")]
            flow.sources[op.result] += [x.operands[2] for x in writes if x.attrs["buffer"] is op.attrs["buffer"]]
    reads = [value.op for value in flow.before(roots) if value.op is not None]
    buffers = {op.attrs["buffer"] for op in reads if "buffer" in op.attrs and op.name != "shared_address"}
    reads += [op for op in ops if op.name == "copy_async" and op.attrs["buffer"] in buffers]
    return {op.attrs["tensor"] for op in reads if "tensor" in op.attrs and op.name != "stride"}
