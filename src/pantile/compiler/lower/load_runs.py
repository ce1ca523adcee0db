"""Has a thread start all of a long run of loads before it uses any.

To save registers, ptxas would take a few at a time, and wait for memory after each few. It keeps to a `fenced` load.
"""

from __future__ import annotations

from itertools import groupby

from pantile.ir.ops import OPS
from pantile.ir.program import Program
from pantile.ir.rewrite import blocks

_MANY = 20  # instructions in a run
_SOME = 8  # in the load that ends it


def apply(program: Program) -> None:
    """The program is lowered."""
    for block in blocks(program.body):
        for _, run in groupby(
            block.ops, lambda op: op.name == "load_global" or not (op.blocks or OPS[op.name].effects)
        ):
            loads = [op for op in run if op.name == "load_global"]
            counts = [op.result.type.count // op.attrs["width"] for op in loads]
            long = [op for op, count in zip(loads, counts, strict=True) if count >= _SOME]
            if long and sum(counts) >= _MANY:
                long[-1].attrs["fenced"] = True
