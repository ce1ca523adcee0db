"""Makes an access in a coalesced layout, through shared memory, where its own would waste most of each sector.

It is an optimisation, so a kernel that has no room for the scratch goes without.
"""

from __future__ import annotations

from pantile.compiler import allocation
from pantile.compiler.analysis.views import rematerialisable
from pantile.compiler.layout.blocked import access_reach, blocked, coalesced, contiguous_axis
from pantile.compiler.layout.conversions import Converter
from pantile.compiler.options import Options
from pantile.compiler.pipeline import stores
from pantile.compiler.tile.masks import accessed
from pantile.ir.core import Block, Op
from pantile.ir.dead_code import remove_dead
from pantile.ir.layout import Layout
from pantile.ir.program import ALIGNMENT, Program
from pantile.ir.rewrite import clone

_SECTOR = 32  # bytes that memory moves at least
_LINE = 128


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
    has_fragments = any("mma" in op.attrs for op in program.body.walk())
    for op in (op for op in program.body.walk() if op.name in ("load", "store") or _is_global_sum(op)):
        tile, tensor = accessed(op), program.tensors[op.attrs["tensor"]]
        if tile.type.count >= 4 * options.threads and (axis := contiguous_axis(op, tensor)) is not None:
            better = coalesced(op, tensor, options.threads, warp)
            own, best = (access_reach(layout, axis, warp) * tile.dtype.bytes for layout in (tile.type.layout, better))
            # A transpose's lanes may fill half a sector between them, one element each.
            crosswise = not has_fragments and tile.type.layout.run(axis) == 1 and better.run(axis) > 1
            least = 2 * _SECTOR if crosswise else _SECTOR if op.name == "store" else _SECTOR // 2
            if own < least and best >= max(2 * own, _SECTOR):
                found[op] = _by_lines(better, axis, tile.dtype.bytes, options) if crosswise else better
    staged = stores.candidates(program, options.target) if found else {}
    return {op: layout for op, layout in found.items() if op not in staged}


def _by_lines(layout: Layout, axis: int, itemsize: int, options: Options) -> Layout:
    """With one line of a row for each warp's access. Its other lanes then take other rows, and meet other banks."""
    run = layout.run(axis)
    narrower = blocked(layout.shape, options.threads, options.target.warp_size, axis, run, _LINE // (run * itemsize))
    return narrower if run * itemsize == ALIGNMENT and narrower.count == layout.count else layout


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
