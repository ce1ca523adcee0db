"""Checks. As on a GPU, a kernel that fails one runs to its end."""

from __future__ import annotations

from pantile.ir.core import Op
from pantile.simulator.arrays import Array
from pantile.simulator.ops.table import Action, means
from pantile.simulator.state import Run, Strand


@means("check")
def _check(run: Run, op: Op) -> Action:
    def test(strand: Strand, holds: Array) -> None:
        if not holds.all():
            run.world.failed = run.world.failed or op

    return test
