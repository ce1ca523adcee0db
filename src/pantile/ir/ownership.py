"""Finds a store that several programs make to the same elements, each with a value of its own."""

from __future__ import annotations

from pantile.ir.core import Op
from pantile.ir.flow import Flow, controls, extents
from pantile.ir.program import MEMBER, Program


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


def contested_by_members(program: Program) -> list[Op]:
    """Likewise, each store to a tensor that all members of the lists share, whose value alone depends on the member."""
    places = dict(program.body.nested())
    stores = [op for op in places if op.name == "store" and not program.tensors[op.attrs["tensor"]].listed]
    if not stores:
        return []
    shared = {dim for tensor in program.tensors.values() if not tensor.listed for dim in tensor.dims}

    def varies(op: Op) -> bool:
        if op.name == "load":
            return program.tensors[op.attrs["tensor"]].listed
        if op.name == "size":
            return op.attrs["dim"] not in shared
        return op.name == "atomic" or (op.name, op.attrs) == ("argument", {"name": MEMBER})

    varying = Flow(program.body).after(filter(varies, places))
    found = []
    for op in stores:
        *indices, value = op.operands
        if value in varying and not {*indices, *controls(*places[op])} & varying:
            found.append(op)
    return found
