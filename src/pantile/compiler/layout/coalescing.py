"""Makes an access in a coalesced layout, through shared memory, where its own would waste most of each sector.

It is an optimisation, so a kernel that has no room for the scratch goes without.
"""

from __future__ import annotations

from pantile.compiler import allocation
from pantile.compiler.analysis.views import rematerialisable
from pantile.compiler.layout.blocked import access_reach, coalesced, contiguous_axis
from pantile.compiler.layout.conversions import Converter
from pantile.compiler.options import Options
from pantile.compiler.pipeline import stores
from pantile.compiler.tile.masks import accessed
from pantile.ir.core import Block, Op
from pantile.ir.dead_code import remove_dead
from pantile.ir.layout import Layout
from pantile.ir.program import Program
from pantile.ir.rewrite import clone

_SECTOR = 32  # bytes that memory moves at least


def coalesce_accesses(program: Program, options: Options) -> bool:
    if not _wasteful(program, options):
        return False
    tried = clone(program)
    _rewrite(Converter(tried, options, rematerialisable(tried), ()), tried.body, _wasteful(tried, options))
    remove_dead(tried.body)
    if fits := allocation.needed(tried.body) <= options.target.shared_bytes:
        program.body, program.notes = tried.body, tried.notes
    return fits


def _wasteful(program: Program, options: Options) -> dict[Op, Layout]:
    """The accesses to change, each with its better layout. Those that TMA can make are left to it."""
    found, warp = {}, options.target.warp_size
    for op in (op for op in program.body.walk() if op.name in ("load", "store") or _is_global_sum(op)):
        tile, tensor = accessed(op), program.tensors[op.attrs["tensor"]]
        if tile.type.count >= 4 * options.threads and (axis := contiguous_axis(op, tensor)) is not None:
            better = coalesced(op, tensor, options.threads, warp)
            own, best = (access_reach(layout, axis, warp) * tile.dtype.bytes for layout in (tile.type.layout, better))
            if own < (_SECTOR if op.name == "store" else _SECTOR // 2) and best >= _SECTOR:
                found[op] = better
    staged = stores.candidates(program, options.target) if found else {}
    return {op: layout for op, layout in found.items() if op not in staged}


def _is_global_sum(op: Op) -> bool:
    """Whether it is an atomic whose old values are unused, and which has no window."""
    return "vector" in op.attrs and "window" not in op.attrs


def _rewrite(converter: Converter, block: Block, better: dict[Op, Layout]) -> None:
    with converter.b.rewriting(block) as ops:
        for op in ops:
            converter.b.location = op.location
            if layout := better.get(op):
                op.operands = [converter.get(x, layout.collapse(x.shape)) for x in op.operands]
            if layout and op.name == "load":
                converter.convert(*converter.giving(op, layout))
            elif layout and op.name == "atomic":
                converter.giving(op, layout)
            else:
                converter.b.keep(op)
            for inner in op.blocks:
                _rewrite(converter, inner, better)
