"""Gives every op its operands in the layouts that it takes, and says which ops go through shared memory.

A tile that can be rematerialised is made where it is first used, once for each layout. One in shared memory is read
there. Any other is converted: within each thread if it can be, and otherwise through scratch, with a note.
"""

from __future__ import annotations

import math
from collections.abc import Collection

from pantile.compiler.analysis.views import rematerialisable
from pantile.compiler.layout import blocked, swizzles
from pantile.compiler.layout.blocked import along, free_conversion, registers_within, split_threads
from pantile.compiler.options import Options
from pantile.ir.core import Block, Op, Value
from pantile.ir.dead_code import remove_dead
from pantile.ir.layout import Layout, registers
from pantile.ir.program import Program
from pantile.ir.rewrite import Rewriter, like
from pantile.ir.scheduled.layout_rules import is_view, operand_layouts


def insert_conversions(program: Program, options: Options) -> bool:
    free = rematerialisable(program)
    sunk = {x for x in free if not x.type.storage and x.op and x.op.name != "read_shared"}
    Converter(program, options, sunk, sunk).block(program.body, ())
    program.level = "scheduled"
    remove_dead(program.body)
    return True


class Converter:
    """Tiles that are `free` can be made again in another layout. Those that are `sunk` are made only where used."""

    def __init__(self, program: Program, options: Options, free: Collection[Value], sunk: Collection[Value]) -> None:
        self.b, self.free, self.sunk = Rewriter(program), free, sunk
        self.threads, self.target = options.threads, options.target
        self.same: dict[Value, Value] = {}
        self.has_fragments = any("mma" in op.attrs for op in program.body.walk())

    def block(self, block: Block, places: Collection[Value]) -> None:
        """What the block yields last goes to `places`."""
        with self.b.rewriting(block) as ops:
            for op in ops:
                self.b.location = op.location
                if op.name == "convert_layout":
                    self.same[op.result] = self.get(op.operands[0], op.result.type.layout)
                elif not (op.results and op.results[0] in self.sunk):
                    self.place(op)
                for inner in op.blocks:
                    self.block(inner, op.results)
            for i, place in enumerate(places, len(block.yields) - len(places)):
                block.yields[i] = self.get(block.yields[i], place.type.layout)

    def get(self, value: Value, layout: Layout) -> Value:
        """The value in registers, in a layout."""
        value = self.same.get(value, value)
        if not value.shape or (value.type.layout == layout and value not in self.sunk and not value.type.storage):
            return value

        def make() -> Value:
            result = like(value, layout)
            if value.type.storage:
                self.b.define("read_shared", [value], result)
            elif value.op and value in self.free:
                result.op = Op(value.op.name, value.op.operands, value.op.attrs, [result], location=value.op.location)
                self.place(result.op)
            else:
                self.convert(value, result)
            return result

        return self.b.once((value, layout), make)

    def convert(self, value: Value, result: Value) -> None:
        if free_conversion(value.type.layout, result.type.layout, self.threads) is not None:
            self.b.define("convert_layout", [value], result)
        else:
            self.note(f"a {list(value.shape)} tile changes layout through shared memory")
            self.exchange(value, result)

    def exchange(self, value: Value, result: Value) -> Value:
        plain = not self.has_fragments and value.type.count >= 4 * self.threads
        scratch = swizzles.exchange(value.dtype, value.type.layout, result.type.layout, self.target, plain)
        return self.b.define("convert_layout", [value], result, scratch=scratch).result

    def note(self, text: str) -> None:
        if (text, self.b.location) not in self.b.program.notes:
            self.b.program.notes.append((text, self.b.location))

    def place(self, op: Op) -> None:
        """Appends an op, after what its operands need."""
        wanted = operand_layouts(op)
        if op.name == "concatenate":
            wanted = self._parts(op)
        elif op.name == "reinterpret":
            wanted = [op.result.type.layout.regroup(op.operands[0].shape[-1])]
        stays = [op.name in ("matrix_view", "read_shared") or is_view(x) for x in op.operands]
        operands = zip(op.operands, wanted, stays, strict=True)
        op.operands = [x if stay else self.get(x, layout or x.type.layout) for x, layout, stay in operands]
        rule = getattr(self, f"_{op.name}", None)
        if not (rule and rule(op, wanted)):
            self.b.keep(op)

    def giving(self, op: Op, layout: Layout) -> tuple[Value, Value]:
        """Appends an op with a new result in `layout`. Gives that, and the old result, which is yet to be defined."""
        result = op.result
        return self.b.define(op.name, op.operands, like(result, layout), **op.attrs).result, result

    def _reshape(self, op: Op, wanted: list[Layout | None]) -> bool:
        (x,) = op.operands
        if not x.shape or wanted[0] is not None:
            return False
        self.note("a reshape goes through shared memory")
        source, result = (like(each, each.type.layout.reshape((x.type.count,))) for each in (x, op.result))
        self.b.define("reshape", [x], source)
        self.b.define("reshape", [self.exchange(source, result)], op.result)
        return True

    def _reinterpret(self, op: Op, wanted: list[Layout | None]) -> bool:
        made = op.operands[0].type.layout.regroup(op.result.shape[-1])
        assert made is not None
        if made != op.result.type.layout:
            self.convert(*self.giving(op, made))
        return made != op.result.type.layout

    def _slice(self, op: Op, wanted: list[Layout | None]) -> bool:
        (x,), layout = op.operands, op.result.type.layout
        start = along(len(x.shape), op.attrs["axis"], op.attrs["start"])
        if registers_within(x.type.layout, layout, start, self.threads) is not None:
            return False
        self.note("a slice goes through shared memory")
        self.b.define("read_shared", [self._stored([x], x, (x.type.layout, layout), 0)], op.result, start=start)
        return True

    def _parts(self, op: Op) -> list[Layout | None]:
        """The layouts in which each thread holds its own part of a concatenation, if there are such."""
        layout, axis = op.result.type.layout, op.attrs["axis"]
        parts = [layout.resize(axis, x.shape[axis]) for x in op.operands]
        places = zip(parts, blocked.starts(op), strict=True)
        fits = all(part and registers_within(layout, part, start, self.threads) for part, start in places)
        return parts if fits else [None] * len(parts)

    def _concatenate(self, op: Op, wanted: list[Layout | None]) -> bool:
        if all(wanted):
            return False
        self.note("a concatenation goes through shared memory")
        whole = self._stored(op.operands, op.result, (op.result.type.layout,), op.attrs["axis"])
        self.b.define("read_shared", [whole], op.result)
        return True

    def _stored(self, parts: list[Value], whole: Value, layouts: tuple[Layout, ...], axis: int) -> Value:
        storage = swizzles.scratch("exchange", swizzles.tile_for(whole.dtype, whole.shape, layouts, self.target))
        return self.b.define("write_shared", parts, like(whole, storage=storage), axis=axis).result

    def _reduce(self, op: Op, wanted: list[Layout | None]) -> bool:
        """Within each warp, and then every thread gathers the warps' partials."""
        (x,), axis, warp = op.operands, op.attrs["axis"], self.target.warp_size
        layout = x.type.layout
        if warps := [f for f in split_threads(layout.axes[axis], warp) if f.over_threads and f.stride >= warp]:
            partials = self.b.define("partial_reduce", [x], like(x, layout.with_axis(axis, warps)), **op.attrs).result
            gathered = layout.with_axis(axis, [registers(math.prod(factor.size for factor in warps), 0)])
            op.operands = [self.exchange(partials, like(x, gathered))]
        natural = layout.with_axis(axis, [])
        if natural != op.result.type.layout:
            self.convert(*self.giving(op, natural))
        return natural != op.result.type.layout

    def _atomic(self, op: Op, wanted: list[Layout | None]) -> bool:
        """Only the first thread that holds an element makes the access, and tells the others what it found."""
        if is_replicated := op.result.type.layout.holders < self.threads:
            self.exchange(*self.giving(op, op.result.type.layout))
        return is_replicated
