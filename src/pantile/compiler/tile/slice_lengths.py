"""Works out the lengths of strided slices, such as `x[1::2]`, by trying every size that their row can have.

Their arithmetic hides that they are whole vectors, and that the two halves of an even row are equally long.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from pantile.compiler.tile.masks import accessed, extents
from pantile.ir import integers
from pantile.ir.core import Value
from pantile.ir.dead_code import remove_dead
from pantile.ir.program import Program
from pantile.ir.rewrite import blocks

_MOST_SIZES = 1 << 16
_STEPS = {"add": np.add, "sub": np.subtract, "floordiv": np.floor_divide, "minimum": np.minimum, "maximum": np.maximum}


def settle_slice_lengths(program: Program, _: object = None) -> bool:
    changed = False
    for block in blocks(program.body):
        first: dict[tuple[Value, bytes], Value] = {}
        for op in (op for op in block.ops if op.name in ("load", "store")):
            strided, cuts = {entry.axis for entry in op.attrs["index"] if entry.step > 1}, extents(op)
            before = dict(cuts)
            for axis in strided & cuts.keys():
                if (found := _tabulated(cuts[axis])) is None:
                    continue
                row, lengths = found
                facts, changed = integers.of_numbers(lengths.tolist()), True
                cuts[axis] = first.setdefault((row, lengths.tobytes()), cuts[axis])
                integers.assume(cuts[axis], facts.low, facts.high, facts.divisor if facts.high else 1)
                if facts.low == accessed(op).shape[axis]:
                    del cuts[axis]
            op.operands[len(op.operands) - len(before) :], op.attrs["cut"] = cuts.values(), tuple(cuts)
    if changed:
        remove_dead(program.body)
    return changed


def _tabulated(value: Value) -> tuple[Value, Any] | None:
    """The earliest value of few possibilities that it comes from by constants alone, and itself for each of those."""
    op, known = value.op, integers.facts(value)
    constant: Any = op.operands[1].constant if op and op.name in _STEPS else None
    is_small = op and constant is not None and (1 if op.name == "floordiv" else 0) <= constant <= _MOST_SIZES
    if op and is_small and (found := _tabulated(op.operands[0])):
        return found[0], _STEPS[op.name](found[1], constant)
    if not 0 <= known.low <= known.high <= _MOST_SIZES:
        return None
    return value, np.arange(-(-known.low // known.divisor) * known.divisor, known.high + 1, known.divisor)
