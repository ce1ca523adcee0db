"""Plans the atomics whose old values nobody reads: vector sums, and privatization in shared memory.

A privatized tensor has a window of shared memory in each block. The block starts it at the operation's identity,
makes its atomics there, and flushes it to the tensor once, after its last program. The tensor's size is a run-time
value: a small one has several copies in its window, and one that outgrows it is updated in global memory.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from pantile.compiler.layout.blocked import contiguous_axis
from pantile.compiler.options import Options
from pantile.compiler.pipeline.roles import consumer
from pantile.ir.core import Op
from pantile.ir.dtypes import DType, float32
from pantile.ir.errors import CompileError
from pantile.ir.program import Buffer, Program
from pantile.ir.rewrite import users
from pantile.ir.scheduled import Window
from pantile.targets import Target

_COMMUTING = ("add", "max", "min", "and", "or", "xor")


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
        window = _window(program, name, candidates[name], cells, target)
        for op in candidates[name]:
            op.attrs["window"] = window
    return True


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
    region = consumer(program)[1]
    windows = {op.attrs["window"]: op.location for op in region.walk() if "window" in op.attrs}
    for window, location in windows.items():
        attrs = {"window": window, "buffer": window.buffer}
        region.ops.insert(0, Op("window_start", [], dict(attrs), location=location))
        region.ops.append(Op("window_flush", [], dict(attrs), location=location))
    return bool(windows)
