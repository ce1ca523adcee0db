"""Finds a store that several programs make to the same elements, each with a value of its own."""

from __future__ import annotations

from pantile.ir.core import Op
from pantile.ir.flow import Flow, controls, extents
from pantile.ir.program import Program


def contested(program: Program) -> list[tuple[Op, int]]:
    """Each store whose value depends on an axis of the grid, with that axis, though nothing else about it does.

    Its place, its extents and the conditions that it runs under may each give one program the last word. What an
    atomic gives back may differ along every axis.
    """
    flow, places = Flow(program.body), dict(program.body.nested())
    varying = [
        flow.after(
            op for op in places if op.name == "atomic" or (op.name, op.attrs) == ("program_index", {"axis": axis})
        )
        for axis in range(len(program.grid))
    ]
    found = []
    for op in (op for op in places if op.name == "store"):
        *indices, value = op.operands
        rest = {*indices, *controls(*places[op]), *extents(value)}
        found += [(op, axis) for axis, values in enumerate(varying) if value in values and not rest & values]
    return found
