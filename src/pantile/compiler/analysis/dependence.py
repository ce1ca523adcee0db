"""Which values a producer can know, and which can be computed for another step."""

from __future__ import annotations

from collections.abc import Iterable

from pantile.ir.core import Value
from pantile.ir.flow import Flow, closure
from pantile.ir.ops import OPS, along
from pantile.ir.program import Program

_COMPUTING = ("dot", "batched_dot", "reduce", "scan", *along.NAMES)


class Dependence:
    """What is computed from what.

    Attributes:
        on_data: What needs a dot, a reduction, or memory that the kernel writes: it is more than an address.
        on_tiles: That, and whatever needs any tile. Only the consumers can know it.
    """

    def __init__(self, program: Program) -> None:
        self._flow, self._ops = Flow(program.body), list(program.body.walk())
        written = {name for name, tensor in program.tensors.items() if tensor.writable}
        data = (op for op in self._ops if op.name in _COMPUTING or op.attrs.get("tensor") in written)
        self.on_data = self._flow.after(data)
        tiles = (op for op in self._ops if not op.blocks and any(result.shape for result in op.results))
        self.on_tiles = self.on_data | self._flow.after(tiles)

    def on_grid_axis(self, axis: int) -> set[Value]:
        return self._flow.after(op for op in self._ops if op.name == "program_index" and op.attrs["axis"] == axis)


def are_fixed(values: Iterable[Value]) -> bool:
    """Whether they are scalars that the launch's sizes and arguments alone decide."""
    sources = closure(values, lambda x: x.op.operands if x.op else ())
    given = "constant", "size", "argument"
    return all(not x.shape and x.op and (OPS[x.op.name].elementwise or x.op.name in given) for x in sources)
