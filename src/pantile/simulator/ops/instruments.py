"""The ops that only observe a kernel: prints, checks and the cycle counter."""

from __future__ import annotations

import numpy as np

from pantile.ir.core import Op
from pantile.ir.messages import say
from pantile.simulator.arrays import Array, spread
from pantile.simulator.ops.table import Action, means
from pantile.simulator.state import Run, Strand


@means("print")
def _print(run: Run, op: Op) -> Action:
    """A text appears as soon as it is whole, so what a kernel printed comes before its error."""
    assembler, message = run.assembler, op.attrs["message"]

    def give(strand: Strand, *values: Array) -> None:
        held = [spread(value, strand.count) for value in values]
        for row, thread in enumerate(strand.threads.tolist()):
            for _, text in assembler.add(message, strand.block.index, thread, [value[row] for value in held]):
                say(text)

    return give


@means("check")
def _check(run: Run, op: Op) -> Action:
    """As on a GPU, a kernel that fails one runs to its end."""

    def test(strand: Strand, holds: Array) -> None:
        if not holds.all():
            run.world.failed = run.world.failed or op

    return test


@means("cycles")
def _cycles(run: Run, op: Op) -> Action:
    return lambda strand: np.full((1, 1), next(strand.block.cycles), np.uint32)
