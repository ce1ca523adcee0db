"""Fills in what a schedule leaves out."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

from pantile.ir.core import Op
from pantile.ir.errors import CompileError
from pantile.ir.ops.tile import is_exact
from pantile.ir.program import Program, Stride
from pantile.ir.rewrite import slice_for
from pantile.ir.schedule import Schedule
from pantile.targets import Feature, Target

Trace = Callable[[Mapping[str, int]], Program]

_PER_THREAD = 32  # elements of the largest tile, in a kernel without a `dot`
_ACCUMULATORS = 128  # MMA accumulator elements in one thread
_RESERVED = 18 * 1024  # shared memory that the rings leave for staging and exchanges


def complete(schedule: Schedule | None, trace: Trace, sizes: Mapping[str, int], target: Target) -> Schedule:
    """`trace` gives the kernel's program for some tiles, and takes any that are missing to be small."""
    schedule = schedule or Schedule()
    program = trace(schedule.tile)
    grid = [axis.dim for axis in program.grid if axis.tile > 1]
    stepped = [op.attrs["dim"] for op in program.body.walk() if op.name == "for" and op.attrs.get("dim")]
    names = [name for name in dict.fromkeys([*grid, *stepped]) if name not in schedule.tile]
    if names:
        if program.level == "thread":
            tiles = dict.fromkeys(names, program.threads or 1)
        elif _dots(program):
            tiles = _gemm_tiles(schedule, trace, names, stepped, sizes, target)
        else:
            tiles = _tiles(schedule, trace, names, sizes, target)
        schedule = replace(schedule, tile={**tiles, **schedule.tile})
        program = program if program.level == "thread" else trace(schedule.tile)

    dots, gemm = _dots(program), _is_gemm(program)
    matrix = not all(map(is_exact, dots))
    loader = matrix and target.has_tma if schedule.loader is None else schedule.loader
    return replace(
        schedule,
        warps=schedule.warps or _warps(program, target),
        stages=schedule.stages or (_stages(program, target) if loader or matrix else 2 if dots else 1),
        loader=loader,
        cluster=schedule.cluster or (_pair(program, sizes, target) if names and loader and gemm else {}),
        persistent=loader and gemm if schedule.persistent is None else schedule.persistent,
        group=schedule.group or (8 if gemm else 1),
    )


def _is_gemm(program: Program) -> bool:
    """Whether it has one `dot`, or sums several side by side in one loop, none with another's result as a factor."""
    places = [around for op, around in program.body.nested() if op.name == "dot"]
    if len(places) < 2:
        return bool(places)
    if len(set(places)) > 1 or not places[0] or not places[0][-1].attrs.get("pipelined"):
        return False
    (body,) = places[0][-1].blocks
    if not {op.result.shape for op in _dots(program)} <= {value.shape for value in body.params[1:]}:
        return False
    factors = slice_for(body, [value for op in body.ops if op.name == "dot" for value in op.operands[:2]])
    used = {value for op in (*factors, *_dots(program)) for value in op.operands[: 2 if op.name == "dot" else None]}
    return not any(op.name == "dot" for op in factors) and not used.intersection(body.params[1:])


def _programs(program: Program, sizes: Mapping[str, int]) -> list[int]:
    return [-(-sizes.get(axis.dim, 1) // axis.tile) for axis in program.grid]


def _pair(program: Program, sizes: Mapping[str, int], target: Target) -> dict[str, int]:
    """Two rows of tiles share their right operand, where a GEMM has several waves and that wastes little."""
    counts, tiled = _programs(program, sizes), [axis for axis in program.grid[-2:] if axis.tile >= 128]
    if (
        not target.has(Feature.CLUSTERS)
        or len(tiled) < 2
        or tiled[0].extra
        or math.prod(counts) <= target.multiprocessors
    ):
        return {}
    return {tiled[0].dim: 2} if counts[-2] % 2 == 0 or counts[-2] > 16 else {}


def _dots(program: Program) -> list[Op]:
    return [op for op in program.body.walk() if op.name == "dot"]


def _warps(program: Program, target: Target) -> int:
    dots = _dots(program)
    if dots:
        largest = max(op.result.type.count for op in dots)
        return 8 if largest >= 128 * 128 or (largest >= 64 * 64 and is_exact(dots[0])) else 4
    threads = 1 << max(math.ceil(_largest(program) / _PER_THREAD) - 1, 0).bit_length()
    return min(max(threads, 128), 1024) // target.warp_size


def _stages(program: Program, target: Target) -> int:
    staged, fixed = 0, _RESERVED
    for op, around in program.body.nested():
        if op.name == "load" and any(outer.attrs.get("pipelined") for outer in around):
            staged += op.result.type.count * op.result.dtype.bytes
        elif op.name == "load":
            fixed += op.result.type.count * op.result.dtype.bytes
    return max(min((target.shared_bytes - fixed) // max(staged, 1), 4), 1)


def _largest(program: Program) -> int:
    return max((value.type.count for op in program.body.walk() for value in op.results), default=1)


def _tiles(
    schedule: Schedule, trace: Trace, names: list[str], sizes: Mapping[str, int], target: Target
) -> dict[str, int]:
    """Without a `dot`: as long as a thread's share allows along memory, in the largest tensors first."""
    probe = trace(schedule.tile)
    free: dict[object, str] = {(name, probe.tiles.get(name)): name for name in names}
    values = [value for op in probe.body.walk() for value in op.results]
    shapes = {tuple(free.get((axis.name, axis.size), axis.size) for axis in value.type.axes) for value in values}

    def largest(tiles: Mapping[str, int]) -> int:
        return max(math.prod(tiles[x] if isinstance(x, str) else x for x in shape) for shape in {(), *shapes})

    dense = [t for t in probe.tensors.values() if Stride.UNIT in t.strides]
    spanned = [set(t.dims).intersection(names) for t in dense]
    widest = [t for t, dims in zip(dense, spanned, strict=True) if not any(dims < other for other in spanned)]
    first, unit = ({t.dims[t.strides.index(Stride.UNIT)] for t in tensors} for tensors in (widest, dense))
    doublings = [dict.fromkeys(names, 1)]
    budget = max(_PER_THREAD * target.warp_size * (schedule.warps or 4), largest(doublings[0]))
    for growing in (first, unit, names):
        for name in [name for name in reversed(names) if name in growing] * 12:
            tiles = doublings[-1]
            larger = {**tiles, name: 2 * tiles[name]}
            useful = name not in unit or tiles[name] < max(sizes.get(name, budget), 64)
            if useful and larger[name] <= budget and largest(larger) <= budget:
                doublings.append(larger)
    try:
        # An axis computed from a tile, such as half of one, was counted as fixed. The trace shows its real size.
        while (excess := _largest(trace({**schedule.tile, **doublings[-1]})) / budget) > 1 and doublings[1:]:
            del doublings[max(len(doublings) - math.ceil(math.log2(excess)), 1) :]
        if len(set(doublings[-1].values())) < len(names):  # a kernel that needs equal tiles must not pass by luck
            trace({**schedule.tile, **{name: 64 << place for place, name in enumerate(names)}})
    except CompileError:  # it may take only small tiles
        return {name: max(32 >> place, 1) for place, name in enumerate(reversed(names))}
    return doublings[-1]


def _accumulators(program: Program) -> int:
    """Elements in registers while MMAs run: their accumulators, and the matrices that loops carry beside them."""
    dots = _dots(program)
    loops = {around[-1] for op, around in program.body.nested() if op.name == "dot" and around}
    carried = max((sum(v.type.count for v in op.results if len(v.shape) > 1) for op in loops), default=0)
    fresh = sum(op.result.type.count for op in dots if len(op.operands) == 2)
    return max(sum(op.result.type.count for op in dots), carried + fresh)


def _gemm_tiles(
    schedule: Schedule, trace: Trace, names: list[str], stepped: list[str], sizes: Mapping[str, int], target: Target
) -> dict[str, int]:
    """The largest that fit in registers and shared memory, and give most multiprocessors some work."""
    dot = _dots(trace(schedule.tile))[0]
    matrix = not is_exact(dot)
    depth = 128 // dot.operands[0].dtype.bytes if matrix else 16
    room = (_ACCUMULATORS if matrix else 32) * target.warp_size * (schedule.warps or 8)
    outer = [name for name in names if name not in stepped]
    accepted: dict[str, int] = {}
    refusal: CompileError | None = None
    for side, last, step in ((128, 256, depth), (128, 128, depth), (64, 64, depth), (64, 64, 32), (32, 32, 16)):
        tiles = {name: step if name in stepped else last if outer[1:] and name == outer[-1] else side for name in names}
        try:
            program = trace({**schedule.tile, **tiles})
        except CompileError as problem:  # it may take only smaller tiles
            refusal = problem
            continue
        accepted = tiles
        loads = sum(op.result.type.count * op.result.dtype.bytes for op in program.body.walk() if op.name == "load")
        busy = side == 64 or 2 * math.prod(_programs(program, sizes)) > target.multiprocessors
        if 2 * loads + _RESERVED <= target.shared_bytes and busy and _accumulators(program) <= room:
            break
    if refusal is not None and not accepted:
        raise refusal
    return accepted
