"""Ops that touch no memory."""

from __future__ import annotations

from typing import Any

import numpy as np

from pantile.ir import integers
from pantile.ir.core import Op
from pantile.ir.ops import OPS
from pantile.simulator.arrays import Array, spread
from pantile.simulator.errors import SimulationError
from pantile.simulator.ops.table import WHOLE_WARPS, Action, Stages, means
from pantile.simulator.shared import BASE
from pantile.simulator.state import Run, Strand


def _fixed(op: Op, numbers: Any) -> Action:
    value = np.array(numbers, op.result.dtype.numpy).reshape(1, -1)
    return lambda _: value


means("constant")(lambda run, op: _fixed(op, op.attrs["value"]))
means("argument")(lambda run, op: _fixed(op, run.arguments.scalars[op.attrs["name"]]))
means("size")(lambda run, op: _fixed(op, run.arguments.sizes[op.attrs["dim"]]))
means("stride")(lambda run, op: _fixed(op, run.tensors[op.attrs["tensor"]].strides[op.attrs["axis"]]))
means("block_count")(lambda run, op: _fixed(op, run.blocks))
means("block_id")(lambda run, op: lambda strand: np.array([[strand.block.index]], np.int32))
means("thread_id")(lambda run, op: lambda _: np.arange(run.launch.threads, dtype=np.int32)[:, None])


@means("warp_id", waits=True)
def _warp_id(run: Run, op: Op) -> Stages:
    return [WHOLE_WARPS, lambda strand: (strand.threads // run.warp).astype(np.int32)[:, None]]


@means("elect", waits=True)
def _elect(run: Run, op: Op) -> Stages:
    return [WHOLE_WARPS, lambda strand: (strand.threads % run.warp == 0)[:, None]]


@means("shared_address")
def _shared_address(run: Run, op: Op) -> Action:
    buffer, size = op.attrs["buffer"], run.launch.shared_bytes
    if buffer.offset < 0 or buffer.offset + buffer.size > size:
        message = f"{buffer.name} ({buffer.size} bytes at offset {buffer.offset}) is outside the block's {size} bytes"
        raise SimulationError("bounds", message, op.location)
    return _fixed(op, BASE + buffer.offset)


@means(*(name for name, declaration in OPS.items() if declaration.elementwise))
def _elementwise(run: Run, op: Op) -> Action:
    meaning = OPS[op.name].numpy
    assert meaning is not None
    if op.name in ("floordiv", "mod") and all(integers.facts(value).low >= 0 for value in op.operands):
        # Generated code divides these unsigned, so a range that was wrongly assumed goes wrong here too.
        dtype, unsigned = op.result.dtype.numpy, f"u{op.result.dtype.bytes}"
        return lambda _, a, b: meaning(op, a.view(unsigned), b.view(unsigned)).view(dtype)
    return lambda _, *values: meaning(op, *values)


@means("take")
def _take(run: Run, op: Op) -> Action:
    indices = op.attrs["indices"]
    consecutive = tuple(indices) == tuple(range(indices[0], indices[0] + len(indices)))
    columns = slice(indices[0], indices[-1] + 1) if consecutive else np.array(indices)

    def gather(_: Strand, *values: Array) -> Array:
        rows = max(map(len, values))
        return np.concatenate([spread(value, rows) for value in values], 1)[:, columns]

    return gather if len(op.operands) > 1 else lambda _, value: value[:, columns]


@means("repack")
def _repack(run: Run, op: Op) -> Action:
    dtype = op.result.dtype.numpy
    return lambda _, value: np.ascontiguousarray(value).view(dtype)


@means("paired")
def _paired(run: Run, op: Op) -> Action:
    kinds: dict[str, Any] = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "fma": lambda a, b, c: a * b + c}
    kinds |= {"maximum": np.maximum, "minimum": np.minimum}
    meaning, dtype = kinds[op.attrs["kind"]], op.result.dtype.numpy
    return lambda _, *values: meaning(*(x.astype(np.float32) for x in values)).astype(dtype)


@means("fma")
def _fma(run: Run, op: Op) -> Action:
    return lambda _, a, b, c: (a.astype(np.float64) * b + c).astype(np.float32)


@means("outer_add")
def _outer_add(run: Run, op: Op) -> Action:
    wide = np.float64 if op.result.dtype.is_float else op.result.dtype.numpy

    def outer_add(_: Strand, a: Array, b: Array, acc: Array) -> Array:
        products = a.astype(wide)[:, :, None] * b.astype(wide)[:, None, :]
        return np.asarray(products.reshape(len(products), -1) + acc, acc.dtype)

    return outer_add


@means("shuffle", waits=True)
def _shuffle(run: Run, op: Op) -> Stages:
    by_xor, last = op.attrs["mode"] == "xor", run.warp - 1

    def shuffle(strand: Strand, value: Array, lane: Array) -> Array:
        rows, lanes = np.arange(strand.count), lane[:, 0] & last
        sources = rows ^ lanes if by_xor else rows & ~last | lanes
        if strand.count & last and sources.max() >= strand.count:
            raise SimulationError("illegal", "shuffle reads a lane that the block's last warp lacks", op.location)
        return value if len(value) == 1 else value[sources]

    return [WHOLE_WARPS, shuffle]


@means("assembly")
def _assembly(run: Run, op: Op) -> Action:
    meaning = op.attrs.get("meaning")

    def assembly(strand: Strand, *values: Array) -> Any:
        if meaning is None:
            message = "inline assembly needs a NumPy `meaning` to be simulated"
            raise SimulationError("unsupported", message, op.location)
        given = meaning(*(spread(value, strand.count)[:, 0].copy() for value in values))
        given = given if isinstance(given, tuple | list) else [] if given is None else [given]
        results = [np.asarray(x).astype(result.dtype.numpy).reshape(-1, 1) for x, result in zip(given, op.results)]
        if len(given) != len(op.results) or any(len(result) not in (1, strand.count) for result in results):
            message = f"the meaning must give {len(op.results)} arrays, each with an element for each thread"
            raise SimulationError("illegal", message, op.location)
        return results[0] if len(results) == 1 else results

    return assembly
