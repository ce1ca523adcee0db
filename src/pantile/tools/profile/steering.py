"""Which values of a traced program decide what it does, as against the data that it only computes on."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

from pantile.ir.core import Op, Value
from pantile.ir.program import Program

CONTROL = ("for", "while", "if")
THREAD_ACCESSES = ("load_global", "store_global", "atomic_global", "copy_async")  # each starts with base, offsets, mask


def _inputs(program: Program) -> dict[Value, list[Value]]:
    """What each value is made from."""
    made: dict[Value, list[Value]] = defaultdict(list)
    for op in program.body.walk():
        for result in op.results:
            made[result] += op.operands[:1] if op.name in CONTROL else op.operands
        for block in op.blocks:  # the carried values come last in each of these lists
            for sources in (block.yields, op.operands[1:]):
                for receivers in (block.params, op.results):
                    for source, receiver in zip(reversed(sources), reversed(receivers)):
                        made[receiver].append(source)
    return made


def _closure(roots: Iterable[Value], inputs: dict[Value, list[Value]]) -> set[Value]:
    found, pending = set(), list(roots)
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            pending += inputs[value]
    return found


def _deciding(op: Op) -> Iterator[Value]:
    yield from (axis.extent for value in (*op.operands, *op.results) for axis in value.type.axes if axis.extent)
    if op.name in CONTROL:
        yield op.operands[0]
    if op.name == "while":
        yield op.blocks[0].yields[0]
    if op.name in THREAD_ACCESSES:
        yield op.operands[2]


def amounts(program: Program) -> set[Value]:
    """The values that decide how much work is done: bounds, conditions, extents and masks, and their sources."""
    return _closure((value for op in program.body.walk() for value in _deciding(op)), _inputs(program))


def tensors(program: Program) -> set[str]:
    """Those whose values reach an address, a loop's bound, a branch or a check."""
    ops, inputs = list(program.body.walk()), _inputs(program)
    roots: list[Value] = []
    for op in ops:
        roots += op.operands[:1] if op.name == "check" else _deciding(op)
        if "index" in op.attrs:
            roots += op.operands[: len(op.attrs["index"])]
        elif "width" in op.attrs:
            roots += op.operands[:2]
        if op.name in ("load_shared", "load_matrix", "atomic_shared"):
            writes = [x for x in ops if x.name in ("store_shared", "atomic_shared")]
            inputs[op.result] += [x.operands[2] for x in writes if x.attrs["buffer"] is op.attrs["buffer"]]
    reads = [value.op for value in _closure(roots, inputs) if value.op is not None]
    buffers = {op.attrs["buffer"] for op in reads if "buffer" in op.attrs and op.name != "shared_address"}
    reads += [op for op in ops if op.name == "copy_async" and op.attrs["buffer"] in buffers]
    return {op.attrs["tensor"] for op in reads if "tensor" in op.attrs and op.name != "stride"}
