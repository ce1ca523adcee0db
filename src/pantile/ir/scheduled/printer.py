"""The scheduled IR as text. Rings, layouts and forms in shared memory are named once, above the ops."""

from __future__ import annotations

from typing import Any

from pantile.ir.core import Block, Op, Type
from pantile.ir.layout import Layout
from pantile.ir.printer import Printer
from pantile.ir.program import Program
from pantile.ir.scheduled import Boxes, Mma, Ring, Role, Staging, Storage, Window
from pantile.ir.shared_tile import SharedTile


def show(program: Program) -> str:
    return _Printer().program(program)


class _Printer(Printer):
    def __init__(self) -> None:
        super().__init__()
        self.rings: dict[Ring, str] = {}
        self.forms: dict[Layout | SharedTile, str] = {}

    def declarations(self) -> list[str]:
        rings = [f"ring {name}: {self.ring(ring)}" for ring, name in self.rings.items()]
        return [*rings, *super().declarations(), *(f"{name} = {_form(form)}" for form, name in self.forms.items())]

    def ring(self, ring: Ring) -> str:
        if isinstance(ring.copy, Boxes):
            multicast = f", multicast to {ring.copy.ranks} blocks" * (ring.copy.ranks > 1)
            copy = f"TMA with {self.data((ring.lead or ring).mbarriers)}{multicast}"
        else:
            copy = f"cp.async of {ring.copy.width} elements in {self.data(ring.copy.layout)}"
            copy += f" with {self.data((ring.lead or ring).mbarriers)}" if ring.has_producer else ""
        return f"{ring.stages} stages of {self.data(ring.storage)}, by {copy}" + ", kept" * ring.kept

    def type(self, type_: Type) -> str:
        place = type_.storage or (type_.layout if type_.layout.axes else None)
        return super().type(type_) + (f" {self.data(place)}" if place else "")

    def label(self, op: Op, block: Block) -> str:
        return self.data(op.attrs["roles"][op.blocks.index(block)]) if op.name == "roles" else super().label(op, block)

    def arguments(self, op: Op) -> str:
        return "" if op.name == "roles" else super().arguments(op)

    def data(self, item: Any) -> str:
        match item:
            case Ring():
                return self.rings.setdefault(item, f"{item.name}.{len(self.rings)}")
            case Layout() | SharedTile():
                return self.forms.setdefault(item, f"#{'layout' if type(item) is Layout else 'tile'}{len(self.forms)}")
            case Storage(tile, buffer):
                return f"{self.data(tile)} in {self.data(buffer)}"
            case Role(name, first, threads, registers, elected):
                more = ", one elected" * elected + f", {registers} registers" * bool(registers)
                return f"{name}(threads {first}..{first + threads - 1}{more})"
            case Mma(async_instruction=wide, instruction=narrow, parts=(down, across)):
                name = f"{wide.name}.m{wide.c.shape[0]}n{item.width}k{item.a.shape[1]}" if wide else "fma"
                return f"{narrow.name if narrow else name} on {down} x {across}"
            case Window(cells=cells, dtype=dtype):
                return f"{cells} of {dtype}"
            case Staging():
                return f"{item.slots} of {self.data(item.tile)}"
        return super().data(item)


def _form(form: Layout | SharedTile) -> str:
    """A factor reads as its size, `t` for threads or `r` for registers, and its stride among those."""
    if isinstance(form, Layout):
        return "[" + ", ".join(" ".join(map(repr, axis)) or "1" for axis in form.axes) + "]"
    swizzle = f"flips {form.own_flips}" if form.own_flips else f"swizzle {form.swizzle}"
    return f"{list(form.shape)}, rows along axis {form.inner}, panels of {form.panel}, {swizzle}"
