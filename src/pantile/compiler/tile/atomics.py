"""Plans the atomics whose old values nobody reads: vector sums, and privatization in shared memory.

A privatized tensor has a window of shared memory in each block. The block starts it at the operation's identity,
makes its atomics there, and flushes it to the tensor once, after its last program. The tensor's size is a run-time
value: a small one has several copies in its window, and one that outgrows it is updated in global memory.

Where every program updates the same places, each thread keeps their running total in registers instead.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from pantile.compiler.analysis.dependence import are_fixed
from pantile.compiler.layout.blocked import contiguous_axis
from pantile.compiler.options import Options
from pantile.compiler.pipeline.roles import consumer
from pantile.ir.core import Block, Op, Type, Value
from pantile.ir.dtypes import DType, float32
from pantile.ir.errors import CompileError
from pantile.ir.flow import closure
from pantile.ir.program import Buffer, Program
from pantile.ir.rewrite import Rewriter, clone_ops, users
from pantile.ir.scheduled import Window
from pantile.targets import Target

_COMMUTING = ("add", "max", "min", "and", "or", "xor")
MOST_HELD = 32
"""Elements of a running total, in a thread."""


def privatizable(program: Program) -> dict[str, list[Op]]:
    """The tensors that only one kind of atomic touches, in any order and unobserved, each with those atomics."""
    accesses: dict[str, list[Op]] = defaultdict(list)
    for op in program.body.walk():
        if "tensor" in op.attrs:
            accesses[op.attrs["tensor"]].append(op)
    atomics = [op for ops in accesses.values() for op in ops if op.name == "atomic"]
    # A release would have to publish the windows too.
    if not atomics or any(op.attrs["order"] != "relaxed" for op in atomics):
        return {}
    used = users(program.body)

    def is_unobserved(op: Op) -> bool:
        return op.name == "atomic" and not used[op.result] and op.attrs["scope"] != "system"

    found = {name: ops for name, ops in accesses.items() if all(map(is_unobserved, ops))}
    kinds = {name: {op.attrs["kind"] for op in ops} for name, ops in found.items()}
    return {name: ops for name, ops in found.items() if len(kinds[name]) == 1 and kinds[name] <= {*_COMMUTING}}


def plan_atomics(program: Program, options: Options) -> bool:
    asked, target = options.schedule.privatize, options.target
    for name in asked.keys() - program.tensors.keys():
        raise CompileError(f"Schedule: privatize names {name!r}, which is not a tensor", program.location)
    atomics = [op for op in program.body.walk() if op.name == "atomic"]
    if not atomics and not asked:
        return False
    used, candidates = users(program.body), privatizable(program)
    for op in atomics:
        if (op.attrs["kind"], op.attrs["order"]) == ("add", "relaxed") and not used[op.result]:
            op.attrs["vector"] = target.atomic_add_width(op.result.dtype)
    for name, cells in asked.items():
        if name not in candidates:
            why = "it must get only relaxed atomics of one kind, whose old values are unused"
            program.notes.append((f"{name} is not privatized: {why}", program.location))
            continue
        in_registers = all(
            is_fixed(op) and op.result.type.count <= MOST_HELD * options.threads for op in candidates[name]
        )
        how = {"held": True} if in_registers else {"window": _window(program, name, candidates[name], cells, target)}
        for op in candidates[name]:
            op.attrs |= how
    return True


def is_fixed(atomic: Op) -> bool:
    """Whether it updates the same places, once each, whatever the program and the step."""
    return are_fixed(_places(atomic))


def _places(atomic: Op) -> list[Value]:
    """Its starts and its extents."""
    rank = len(atomic.attrs["index"])
    extents = (axis.extent for axis in atomic.result.type.axes if axis.extent)  # until masks make operands of them
    return [*atomic.operands[:rank], *atomic.operands[rank + 1 :], *extents]


def cell_dtype(dtype: DType) -> DType:
    return float32 if dtype.is_narrow else dtype


def _window(program: Program, name: str, atomics: list[Op], cells: int, target: Target) -> Window:
    tensor, warp = program.tensors[name], target.warp_size
    dtype = cell_dtype(tensor.dtype)
    buffer = Buffer(f"{name}_window", (-(-cells // warp) + 1) * warp * dtype.bytes)
    window = Window(name, atomics[0].attrs["kind"], dtype, cells, buffer)
    axes = {op: contiguous_axis(op, tensor) for op in atomics}
    return replace(window, by_rows=any(axis is not None and op.result.shape[axis] > 1 for op, axis in axes.items()))


def open_windows(program: Program, options: Options) -> bool:
    """Starts each window before the block's first program, and flushes it after the last."""
    b, region = Rewriter(program), consumer(program)[1]
    held = [op for op in region.walk() if op.attrs.get("held")]
    for op in held:
        _hold(b, op, region)
    windows = {op.attrs["window"]: op.location for op in region.walk() if "window" in op.attrs}
    for window, location in windows.items():
        attrs = {"window": window, "buffer": window.buffer}
        region.ops.insert(0, Op("window_start", [], dict(attrs), location=location))
        region.ops.append(Op("window_flush", [], dict(attrs), location=location))
    return bool(windows or held)


def _hold(b: Rewriter, atomic: Op, region: Block) -> None:
    """Makes the atomic an update of a running total, and makes it once with that, after the last program."""
    places, rank, result = _places(atomic), len(atomic.attrs["index"]), atomic.result
    attrs = {name: value for name, value in atomic.attrs.items() if name != "held"}
    sources, copies = closure(places, lambda x: x.op.operands if x.op else ()), dict[Value, Value]()
    b.location, total, kind = atomic.location, Value(Type(cell_dtype(result.dtype))), attrs["kind"]
    with b.rewriting(region) as ops:
        b.define("open_total", [], total, kind=kind, layout=result.type.layout)
        b.keep(*ops, *clone_ops((op for op in Block(ops=ops).walk() if sources.intersection(op.results)), copies))
        operands = [copies.get(x, x) for x in atomic.operands]
        operands[rank] = b.define("read_total", [total], Value(result.type)).result
        b.define("atomic", operands, Value(result.type), **attrs)
    atomic.name, atomic.operands, atomic.results = "add_to_total", [total, atomic.operands[rank]], []
    atomic.attrs = {"kind": kind, "layout": result.type.layout}
