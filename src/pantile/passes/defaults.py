"""Fills in what a schedule leaves out."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

from pantile.ir.core import Op, Value
from pantile.ir.dtypes import float32
from pantile.ir.errors import CompileError
from pantile.ir.program import Program, Stride
from pantile.ir.schedule import Schedule
from pantile.passes.rewrite import nested
from pantile.targets import Feature, Target

Trace = Callable[[Mapping[str, int]], Program]

_MARKS = (17, 19, 23, 29, 31, 37, 41, 43)  # times 64: tile sizes that show which axis comes from which name
_PER_THREAD = 32  # elements of the largest tile, in a kernel without products
_ACCUMULATORS = 128  # product results in one thread
_RESERVED = 18 * 1024  # shared memory that the rings leave for staging and exchanges


def complete(schedule: Schedule | None, trace: Trace, sizes: Mapping[str, int], target: Target) -> Schedule:
    """`trace` gives the kernel's program for some tiles, and takes any that are missing to be small."""
    schedule = schedule or Schedule()
    program = trace(schedule.tile)
    grid = [axis.dim for axis in program.grid if axis.tile > 1]
    stepped = [op.attrs["dim"] for op in program.body.walk() if op.name == "for" and op.attrs.get("dim")]
    names = [name for name in dict.fromkeys([*grid, *stepped]) if name not in schedule.tile]
    if names and program.level == "thread":
        schedule = replace(schedule, tile={**dict.fromkeys(names, program.threads or 1), **schedule.tile})
    elif names:
        schedule = replace(schedule, tile={**_tiles(schedule, trace, names, stepped, sizes, target), **schedule.tile})
        program = trace(schedule.tile)

    dots = _dots(program)
    matrix = any(_uses_matrix_units(op) for op in dots)
    loader = matrix and target.has(Feature.TENSOR_COPY) if schedule.loader is None else schedule.loader
    return replace(
        schedule,
        warps=schedule.warps or _warps(program, target),
        stages=schedule.stages or (_stages(program, target) if loader or matrix else 2 if dots else 1),
        loader=loader,
        persistent=loader and len(dots) == 1 if schedule.persistent is None else schedule.persistent,
        group=schedule.group or (8 if len(dots) == 1 else 1),
    )


def _dots(program: Program) -> list[Op]:
    return [op for op in program.body.walk() if op.name == "dot"]


def _uses_matrix_units(dot: Op) -> bool:
    return dot.operands[0].dtype is not float32 or dot.attrs.get("precision") == "tf32"


def _warps(program: Program, target: Target) -> int:
    dots = _dots(program)
    if dots:
        largest = max(op.result.type.count for op in dots)
        return 8 if largest >= 128 * 128 or (largest >= 64 * 64 and not _uses_matrix_units(dots[0])) else 4
    largest = max((value.type.count for op in program.body.walk() for value in op.results), default=1)
    threads = 1 << max(math.ceil(largest / _PER_THREAD) - 1, 0).bit_length()
    return min(max(threads, 128), 1024) // target.warp_size


def _stages(program: Program, target: Target) -> int:
    streamed, fixed = 0, _RESERVED
    for op, around in nested(program.body):
        if op.name == "load" and any(outer.attrs.get("pipelined") for outer in around):
            streamed += op.result.type.count * op.result.dtype.bytes
        elif op.name == "load":
            fixed += op.result.type.count * op.result.dtype.bytes
    return max(min((target.shared_bytes - fixed) // max(streamed, 1), 4), 1)


def _tiles(
    schedule: Schedule, trace: Trace, names: list[str], stepped: list[str], sizes: Mapping[str, int], target: Target
) -> dict[str, int]:
    marks = {64 * mark: name for mark, name in zip(_MARKS, names, strict=False)}
    try:
        probe = trace({**schedule.tile, **{name: mark for mark, name in marks.items()}})
    except CompileError:  # the kernel ties its tiles together in some way, and accepts equal ones
        return dict.fromkeys(names, 32)
    values = [value for op in probe.body.walk() for value in op.results]

    def count(value: Value, tiles: Mapping[str, int]) -> int:
        return math.prod(tiles[marks[size]] if size in marks else size for size in value.shape)

    dots = _dots(probe)
    if not dots:
        unit = {t.dims[t.strides.index(Stride.UNIT)] for t in probe.tensors.values() if Stride.UNIT in t.strides}
        tiles = dict.fromkeys(names, 1)
        budget = max(_PER_THREAD * target.warp_size * (schedule.warps or 4), *(count(v, tiles) for v in values))
        for growing in ([name for name in names if name in unit], names):
            for name in growing[::-1] * 12:
                larger = {**tiles, name: 2 * tiles[name]}
                useful = name not in unit or tiles[name] < max(sizes.get(name, budget), 64)
                if useful and larger[name] <= budget and all(count(value, larger) <= budget for value in values):
                    tiles = larger
        return tiles

    matrix = _uses_matrix_units(dots[0])
    loads = [value for value in values if value.op is not None and value.op.name == "load"]
    depth = 128 // dots[0].operands[0].dtype.bytes if matrix else 16
    room = (_ACCUMULATORS if matrix else 32) * target.warp_size * (schedule.warps or 8)
    outer = [name for name in names if name not in stepped]
    for side, last, step in ((128, 256, depth), (128, 128, depth), (64, 64, depth), (64, 64, 32), (32, 32, 16)):
        tiles = {name: step if name in stepped else last if outer[1:] and name == outer[-1] else side for name in names}
        programs = math.prod(-(-sizes.get(axis.dim, 1) // tiles.get(axis.dim, axis.tile)) for axis in probe.grid)
        fits = 2 * sum(count(value, tiles) * value.dtype.bytes for value in loads) + _RESERVED <= target.shared_bytes
        busy = side == 64 or 2 * programs > target.multiprocessors
        if fits and busy and sum(count(op.result, tiles) for op in dots) <= room:
            break
    return tiles
