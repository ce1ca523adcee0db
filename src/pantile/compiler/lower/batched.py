"""A `batched_dot`: each thread takes its matrices in turn, as plain dots at an offset in shared memory."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from pantile.compiler.lower import shared
from pantile.compiler.lower.mma import by_fmas, by_instruction
from pantile.compiler.lower.scope import Scope, rule
from pantile.compiler.lower.shared import Home
from pantile.compiler.lower.threads import Threads
from pantile.ir.core import Op, Value
from pantile.ir.layout import Layout


@rule("batched_dot")
def _batched_dot(s: Scope, op: Op, _a: Value, _b: Value, *acc: Value) -> Value:
    b, axes = s.b, op.result.type.layout.axes
    batch, mma = Layout.of(*axes[:-2]), replace(op.attrs["mma"], c=Layout.of(*axes[-2:]))
    count, results = mma.c.count, []
    for i, offset in enumerate(batch.offsets):
        left, right = (_matrix(b, s.home(x), batch, offset) for x in op.operands[:2])
        initial = [b.take([each], range(i * count, (i + 1) * count)) for each in acc]
        if not mma.instruction:
            results.append(by_fmas(b, op, mma, left, right, *initial))
            continue
        total = initial[0] if initial else b.splat(b.constant(0, op.result.dtype), count)
        for inner in range(0, op.operands[0].shape[-1], mma.a.shape[1]):
            fragments = shared.read(b, left, mma.a, (0, inner)), shared.read(b, right, mma.b, (inner, 0))
            total = by_instruction(b, mma, *fragments, total)
        results.append(total)
    return b.take(results, range(batch.count * count))


def _matrix(b: Threads, home: Home, batch: Layout, offset: NDArray[np.int64]) -> Home:
    """A view that begins with one of this thread's matrices. It keeps all the rows, which set its panels apart."""
    tile, strides = home.tile, home.tile.row_strides()
    position = [b.add(first, int(step)) for first, step in zip(b.origin(batch), offset, strict=True)]
    skipped = [b.mul(each, strides[axis]) for axis, each in enumerate(position) if tile.shape[axis] > 1]
    stacked = replace(tile, shape=(tile.rows, tile.columns), order=(0, 1))
    order = (0, 1) if tile.inner == len(tile.shape) - 1 else (1, 0)
    return Home(stacked.transpose(order), home.buffer, b.add(home.address, *skipped))
