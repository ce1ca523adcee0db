"""Loads and stores, as copies of aligned windows between HBM and buffers in VMEM.

No copy ever leaves its array: a start that might is clamped, and the tile is then replaced by zeros or not written.
A store that fills only part of its window reads the window first. That is safe because programs run in order.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from pantile.backends.pallas.layouts import Layout, Reach, Side, dtype_name, reaches, round_up
from pantile.backends.pallas.writer import Writer, as_tuple, is_vector, matrix, transposed
from pantile.compiler.tile import masks
from pantile.ir import integers
from pantile.ir.core import Op, Value


@dataclass
class _Window:
    """Where an access lies. The last four lists have an entry for each side.

    Attributes:
        index: Of the window in HBM.
        conditions: All hold unless the tile is outside the tensor or empty.
        shifts: Where the tile starts in the window.
        bounds: The first and the stop of the tile's positions that count, each None if it cuts nothing.
        is_transposed: Whether the tile is the window's transpose.
    """

    index: list[str] = field(default_factory=list)
    conditions: list[str] = field(default_factory=list)
    shape: list[int] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    shifts: list[str] = field(default_factory=list)
    bounds: list[tuple[str | None, str | None]] = field(default_factory=list)
    is_transposed: bool = False
    is_shared: bool = False  # whether it holds elements that a store must leave as they are

    @property
    def condition(self) -> str:
        return " & ".join(f"({each})" for each in self.conditions) if self.conditions[1:] else self.conditions[0]

    @property
    def part(self) -> str:
        return "..." if self.sizes == self.shape else f":{self.sizes[0]}, :{self.sizes[1]}"


class Copies:
    """Writes a kernel's accesses, and gathers the scratch memory that they need."""

    def __init__(self, out: Writer, layouts: dict[str, Layout]) -> None:
        self.out, self.layouts = out, layouts
        self.refs = {name: out.fresh(name) for name in layouts}
        self.scratch: dict[str, str] = {}
        self.outboxes: dict[str, str] = {}
        self.bytes = 0
        self._ahead: dict[Op, tuple[str, Value]] = {}

    def is_scalar_load(self, op: Op) -> bool:
        return op.name == "load" and not self.layouts[op.attrs["tensor"]].sides

    def ahead(self, op: Op, step: Value) -> str:
        """The copy of a load's tile for one step of a loop, into the half of a double buffer that is that step's."""
        window, slot = self._window(op), f"{self.out.names[step]} & 1"
        buffer, done = self._buffer(op, window, 2)
        self._ahead[op] = buffer, step
        return f"pltpu.make_async_copy({self._at(op, window)}, {buffer}.at[{slot}], {done}.at[{slot}])"

    def load(self, op: Op) -> str:
        layout, result = self.layouts[op.attrs["tensor"]], op.result
        window = self._window(op)
        if not layout.sides:
            sizes = layout.padded
            terms = [(at, math.prod(sizes[dim + 1 :])) for dim, at in enumerate(window.index) if at != "0"]
            flat = " + ".join(at if stride == 1 else f"{at} * {stride}" for at, stride in terms)
            text = f"{self.refs[layout.param.name]}[{flat or 0}]"
        else:
            text = self._read(op, window)
        if window.conditions:
            text = f"jnp.where({window.condition}, {text}, 0)"
        if is_vector(result) and not layout.sides:
            text = f"jnp.full((1, 1), {text})"
        if layout.stored is not result.dtype:
            text = f"{text}.T" if window.is_transposed else text
            window.is_transposed = False
            text += f".astype({dtype_name(result.dtype)})"
        if window.is_transposed:
            name = self.out.fresh(result.name or layout.param.name)
            self.out.line(f"{name} = {text}")
            return transposed(name)
        return f"scalar({text})" if layout.sides and not is_vector(result) else text

    def _read(self, op: Op, window: _Window) -> str:
        if op in self._ahead:
            buffer, step = self._ahead[op]
            slot = f"{self.out.names[step]} & 1, "
        else:
            (buffer, done), slot = self._buffer(op, window), ""
            self.out.line(f"now({self._at(op, window)}, {buffer}, {done})")
        if window.shifts == ["0", "0"]:
            text = f"{buffer}[{slot}{window.part}]"
        else:
            text = f"extract({buffer}[{slot}...], {as_tuple(window.shifts)}, {tuple(window.sizes)})"
        limits = [
            f"{side}={stop if first is None else f'({first}, {stop})'}"
            for side, (first, stop) in zip(("rows", "columns"), window.bounds, strict=True)
            if stop is not None
        ]
        return f"cut({text}, 0, {', '.join(limits)})" if limits else text

    def store(self, op: Op) -> None:
        window = self._window(op)
        if not window.conditions:
            return self._write(op, window)
        self.out.line(f"@when({window.condition})")
        with self.out.function("_"):
            self._write(op, window)

    def _write(self, op: Op, window: _Window) -> None:
        out, layout, value = self.out, self.layouts[op.attrs["tensor"]], masks.accessed(op)
        tile = out.vector(value) + f".astype(jnp.{layout.stored})" * (layout.stored is not value.dtype)
        tile = transposed(tile) if window.is_transposed else tile
        (buffer, done), there = self._buffer(op, window), self._at(op, window)
        if window.is_shared:
            stops = [stop or str(size) for (_, stop), size in zip(window.bounds, window.sizes, strict=True)]
            out.line(f"now({there}, {buffer}, {done})")
            out.line(f"{buffer}[...] = merge({buffer}[...], {tile}, {as_tuple(window.shifts)}, {as_tuple(stops)})")
            out.line(f"now({buffer}, {there}, {done})")
        elif len(layout.sites) > 1:  # a later access must see it
            out.line(f"{buffer}[{window.part}] = {tile}")
            out.line(f"now({buffer}, {there}, {done})")
        else:
            outbox, busy = out.fresh(f"{layout.param.name}_outbox"), out.fresh(f"{layout.param.name}_busy")
            self.scratch[busy] = "pltpu.SMEM((1,), jnp.int32)"
            self.outboxes[outbox] = f"Outbox({self.refs[layout.param.name]}, {buffer}, {done}, {busy})"
            out.line(f"{outbox}.send({tile}, {there})")

    def _at(self, op: Op, window: _Window) -> str:
        return f"{self.refs[op.attrs['tensor']]}.at[{', '.join(window.index)}]"

    def _buffer(self, op: Op, window: _Window, *slots: int) -> tuple[str, str]:
        name, shape = op.attrs["tensor"], (*slots, *window.shape)
        buffer, done, dtype = self.out.fresh(f"{name}_vmem"), self.out.fresh(f"{name}_done"), self.layouts[name].stored
        self.scratch[buffer] = f"pltpu.VMEM({shape}, jnp.{dtype})"
        self.scratch[done] = f"pltpu.SemaphoreType.DMA({slots})"
        self.bytes += math.prod(shape) * dtype.bytes
        return buffer, done

    def _window(self, op: Op) -> _Window:
        layout, along, window = self.layouts[op.attrs["tensor"]], reaches(op), _Window()
        for dim in layout.leading:
            reach = along[dim]
            start = self._whole_tile(reach, layout.shape[dim], window)
            window.index.append("0" if dim in layout.repeated else start)
            if reach.extent is not None:
                window.conditions.append(f"{self.out.literal(reach.extent)} > 0")
        for place, side in enumerate(layout.sides):
            if side.dim is None:
                start, size, length, shift = "0", 1, side.length, "0"
                window.bounds.append((None, None))
            else:
                reach = along[side.dim]
                size, length = reach.size, side.window(reach)
                start, shift = self._placed(side, reach, layout.shape[side.dim], window)
                window.is_transposed |= size > 1 and reach.axis != place
                window.bounds.append(self._bounds(op, side, reach, window))
            aligned = start if start.isdigit() else f"pl.multiple_of({start}, {side.step})"
            window.index.append(":" if length == side.length else f"pl.ds({aligned}, {length})")
            window.shape.append(length)
            window.sizes.append(size)
            window.shifts.append(shift)
        sizes = window.sizes[::-1] if window.is_transposed else window.sizes
        assert not layout.sides or tuple(sizes) == matrix(masks.accessed(op))
        return window

    def _clamped(self, value: Value, low: int, high: int) -> str:
        known, text = integers.facts(value), self.out.literal(value)
        if value.constant is not None:
            return str(min(max(value.constant, low), high))
        text = text if known.low >= low else f"jnp.maximum({text}, {low})"
        return text if known.high <= high else f"jnp.minimum({text}, {high})"

    def _whole_tile(self, reach: Reach, size: int, window: _Window) -> str:
        """The start of a tile that either starts inside its dimension or lies wholly outside."""
        known, start = integers.facts(reach.start), self.out.literal(reach.start)
        window.conditions += [f"{start} >= 0"] * (known.low < 0) + [f"{start} < {size}"] * (known.high >= size)
        return self._clamped(reach.start, 0, round_up(max(size, 1), reach.size) - reach.size)

    def _placed(self, side: Side, reach: Reach, size: int, window: _Window) -> tuple[str, str]:
        """Where the window starts along a side, and where the tile starts in it."""
        if side.is_regular(reach):
            start = self._whole_tile(reach, size, window)
        else:
            start = self._clamped(reach.start, -side.front, round_up(max(size, 1), side.step))
        if side.block is not None:
            pitch = side.window(reach)
            if start.isdigit():
                return str(int(start) // side.block * pitch), "0"
            return f"lax.div({start}, {side.block}) * {pitch}", "0"
        if reach.start.constant is not None:
            steps, shift = divmod(int(start) + side.front, side.step)
            return str(steps * side.step), str(shift)
        start = f"({start} + {side.front})" if side.front else start
        return (f"{start} & -{side.step}", f"{start} & {side.step - 1}") if side.is_shifted(reach) else (start, "0")

    def _bounds(self, op: Op, side: Side, reach: Reach, window: _Window) -> tuple[str | None, str | None]:
        assert side.dim is not None
        layout, extent = self.layouts[op.attrs["tensor"]], reach.extent
        stop = None if extent is None or reach.flush else self.out.literal(extent)
        if op.name == "store":
            if extent is not None and stop is not None and integers.is_multiple(extent, reach.size):
                window.conditions.append(f"{stop} > 0")
                stop = None
            window.is_shared |= stop is not None or not side.is_regular(reach)
            return None, stop
        if not layout.param.writable:
            return None, stop
        start = self.out.literal(reach.start)  # the padding of what is written does not stay zero
        end = f"{layout.shape[side.dim]} - {start}"
        first = f"0 - {start}" if integers.facts(reach.start).low < 0 else None
        return first, end if stop is None else f"jnp.minimum({stop}, {end})"
