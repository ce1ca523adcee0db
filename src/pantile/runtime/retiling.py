"""Runs a kernel on a small made-up call under different tiles, to see which of them change its result.

No rule of syntax tells an online softmax from a mean of means, but a dozen elements do. A kernel is only ever blamed
for a difference that was seen, twice, and that is several times what a rounding of its inputs makes.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pantile.backends import interpreter
from pantile.ir.dtypes import DType
from pantile.ir.errors import CompileError
from pantile.ir.ops import OPS, Effect
from pantile.ir.ops.elementwise import COMPARISONS
from pantile.ir.program import Arguments
from pantile.ir.rewrite import blocks
from pantile.language import signature
from pantile.language.definition import Traced
from pantile.language.origins import Blame
from pantile.runtime.invariance import Findings
from pantile.runtime.probing import Probe, Style, precision

Trace = Callable[[Mapping[str, int], Mapping[str, int], Mapping[str, int]], Traced]
"""Takes the sizes, the tiles, and the grains of `pt.split`."""

Results = dict[str, NDArray[Any]]

_TILES = (4, 16, 64, 256)  # the first that the kernel takes is compared with one four times as large
_LENGTH = 2.75  # of a dimension, in tiles; against one tile, the count, the last tile and its padding all differ
_LONGEST_WHOLE = 128  # a longer whole dimension is shortened, if the kernel allows
_LONGEST_PERIOD = 4096
_MOST_ELEMENTS = 1 << 25
_MOST_OPERATIONS = 60_000  # of one run; made-up data may keep a loop going for ever
_MARGIN = 4
_CONFIRMING = 6  # more calls, to see a difference again
_BOUNDING = ("floordiv", "mod", "shr", "minimum", *COMPARISONS)


def examine(
    trace: Trace, given: Traced, sizes: Mapping[str, int], names: frozenset[str], own: Mapping[str, int]
) -> Findings:
    """Tries the tiles under `names`, of a kernel that was traced as `given` for `sizes` and came with `own` tiles."""
    findings = Findings()
    small = [_start(given, names, tile) for tile in _TILES]
    starts = [small[0], {**small[0], **{name: own[name] for name in small[0] if name in own}}, *small[1:]]
    for shorten, tiles in itertools.product((True, False), starts):
        lengths = {
            name: _length(tile if name in names and not name.isdigit() else _TILES[0]) for name, tile in tiles.items()
        }
        trial = _Trial(trace, _sizes(given, sizes, lengths, shorten), tiles, max(lengths.values(), default=_length(4)))
        if trial.base is not None:
            break
    else:
        return findings
    trial.compare(names, findings)
    placed = {
        use.tile
        for use in given.tiling.uses
        if use.blame in (Blame.STARTED, Blame.PLACED, Blame.MEASURED, Blame.PICKED)
    }
    for name, period in itertools.product(sorted(placed & names & set(tiles)), _period(trial.base)):
        if name not in findings.tiles and period > tiles[name]:
            longer = _sizes(given, sizes, {**lengths, name: _length(period)}, shorten)
            _Trial(trace, longer, {**tiles, name: period}, trial.reach).compare(frozenset([name]), findings)
    return findings


def _start(given: Traced, names: frozenset[str], tile: int) -> dict[str, int]:
    """A dimension that is not in question gets one tile, and one whose size the signature fixes gets a few."""
    tiles = {}
    for name, multiple in given.tiling.multiples.items():
        fixed = [1 << int(dim).bit_length() >> 3 for dim in given.tiling.dims.get(name, ()) if dim.isdigit()]
        tiles[name] = -(-max(tile, 0 if name in names else 16, *fixed) // multiple) * multiple
    return tiles


def _length(tile: int) -> int:
    return math.ceil(_LENGTH * tile)


def _period(traced: Traced) -> list[int]:
    """The largest constant that a position may be held to, if any: `k.start // 128` is right in all small tiles."""
    periods = set(traced.tiling.bounds)
    for op in traced.program.body.walk():
        if op.name in _BOUNDING and op.operands[0].dtype.is_integer:
            numbers = [abs(value.constant) for value in op.operands if value.constant]
            periods.update(1 << number if op.name == "shr" else number for number in numbers)
    periods -= {size + more for size in traced.tiles.values() for more in (0, -1)}
    return sorted(period for period in periods if period <= _LONGEST_PERIOD)[-1:]


def _sizes(given: Traced, actual: Mapping[str, int], lengths: Mapping[str, int], shorten: bool) -> dict[str, int]:
    """Small sizes that keep to the signature, in which each tile's dimensions have at least its length."""
    program, short = given.program, _length(_TILES[0])
    derived = [dim for dim in actual if not dim.isidentifier() and signature.evaluate(dim, actual) is not None]
    derived = [dim for dim in derived if not dim.startswith("...")]

    def parts(dim: str) -> Sequence[str]:
        return signature.names(dim) if dim in derived else [dim]

    cut = {dim: length for name, length in lengths.items() for dim in given.tiling.dims.get(name, ())}
    few = [axis.dim for i, axis in enumerate(program.grid) if axis.tile == 1 and i not in given.tiling.axes]
    few += [*(axis.extra for axis in program.grid if axis.extra), *(dim for dim in cut if dim in derived)]
    written = [dim for tensor in program.tensors.values() if tensor.writable for dim in tensor.dims]
    sizes = {dim: min(max(size, 1), short) for dim, size in actual.items()}
    sizes |= {part: max(lengths.values(), default=short) for dim in written for part in parts(dim) if dim not in cut}
    sizes |= {part: 2 for dim in few for part in parts(dim)}
    for dim in given.wholes:
        if actual[dim] <= _LONGEST_WHOLE or not shorten:
            sizes |= {part: max(actual[part], 1) for part in parts(dim)}
    for dim, length in sorted(cut.items(), key=lambda item: item[0] in derived):
        for part in list(parts(dim)) * 64 if dim in derived else ():
            if (signature.evaluate(dim, sizes) or 0) < length:
                sizes[part] += max(sizes[part] // 4, 1)
        sizes[dim] = max(length, sizes[dim] if dim in given.wholes else 0)
    return sizes | {dim: max(signature.evaluate(dim, sizes) or 0, 0) for dim in derived}


class _Trial:
    """One set of sizes, with the kernel's program for `tiles`, or None. Integers are drawn below `reach`."""

    def __init__(self, trace: Trace, sizes: dict[str, int], tiles: dict[str, int], reach: int) -> None:
        self._trace, self.sizes, self.tiles, self.reach = trace, sizes, tiles, reach
        self.base = self._traced(tiles)

    def _traced(self, tiles: Mapping[str, int]) -> Traced | None:
        try:
            traced = self._trace(self.sizes, tiles, {name: 4 * tile for name, tile in self.tiles.items()})
        except Exception:  # a kernel may raise what it likes at tiles that it does not take
            return None
        for block in blocks(traced.program.body):
            block.ops = [op for op in block.ops if OPS[op.name].effects != Effect.ORDERED]  # prints and checks
        return traced

    def compare(self, names: frozenset[str], findings: Findings) -> None:
        if self.base is None:
            return
        wholes = {name: whole.tile for name, whole in self.base.wholes.items()}
        tiles = {name: max(wholes.get(name, 0), self.tiles.get(name, 0)) for name in sorted(names)}
        tiles = {name: tile for name, tile in tiles.items() if tile}

        def grown(*group: str) -> Traced | None:
            choices = ({**self.tiles, **{name: factor * tiles[name] for name in group}} for factor in (4, 2))
            return next(filter(None, map(self._traced, choices)), None)

        others: dict[tuple[str, ...], Traced | None] = {(name,): grown(name) for name in tiles}
        if len(tied := tuple(name for name in tiles if others[name,] is None)) > 1:
            others[tied] = grown(*tied)
        tensors = self.base.program.tensors.values()
        if sum(math.prod(self.sizes[dim] for dim in tensor.dims) for tensor in tensors) > _MOST_ELEMENTS:
            return
        likely = {use.tile for use in self.base.tiling.uses if use.blame >= Blame.MEASURED}
        runs = _Runs(self.base, self.sizes, self.reach)
        try:
            for group, other in others.items():
                if other is not None and runs.differ(other, rounds=3 if likely.intersection(group) else 1):
                    findings.tiles.update(group)
            for axis, name in self.base.tiling.axes.items() if runs.probe.shared else ():
                if name in names and runs.differ(self.base, axis):
                    findings.tiles.add(name)
        except CompileError:  # it ran out of operations
            pass
        findings.races |= {name: tensor for name, tensor in runs.races.items() if name in names}


class _Runs:
    """What the first program makes of each made-up call, to hold other programs to."""

    def __init__(self, base: Traced, sizes: dict[str, int], reach: int) -> None:
        self.base, self.sizes, self.probe = base, sizes, Probe(base, sizes, reach)
        self.races: dict[str, str] = {}
        self._results: dict[tuple[Style, int, int], Results] = {}

    def differ(self, other: Traced, backwards: int | None = None, rounds: int = 1) -> bool:
        """Whether two calls show a difference. `backwards` is an axis of the grid to run from its end, as a GPU may."""
        calls = [(style, seed) for seed in range(rounds) for style in self.probe.styles]
        seen = False
        for style, seed in calls:
            if self._differs(other, backwards, style, seed):
                if seen:
                    return True
                seen = True
                calls += [(style, rounds + more) for more in range(_CONFIRMING)]
        return False

    def _differs(self, other: Traced, backwards: int | None, style: Style, seed: int) -> bool:
        found = self._run(other, self.probe.arguments(style, seed), backwards)
        for name, values in self._expected(style, seed, 0).items():
            dtype, size = other.program.tensors[name].dtype, np.abs(values[np.isfinite(values)]).max(initial=0)
            floor = _MARGIN * self.probe.rounding * size + 1e-5 if dtype.is_float else 0
            if (gap := _gap(values, found[name], dtype)) > floor:
                noise = max(_gap(values, self._expected(style, seed, shake)[name], dtype) for shake in (1, 2))
                if gap > floor + _MARGIN * noise:
                    return True
        return False

    def _expected(self, style: Style, seed: int, shake: int) -> Results:
        if (key := (style, seed, shake)) not in self._results:
            self._results[key] = self._run(self.base, self.probe.arguments(*key), watch=not shake)
        return self._results[key]

    def _run(self, traced: Traced, arguments: Arguments, backwards: int | None = None, watch: bool = False) -> Results:
        """With `watch`, it notes the elements that two tiles of one dimension both change."""
        program, free = traced.program, traced.tiling.axes
        axes = [range(axis.count(self.sizes)) for axis in program.grid]
        order = [each[::-1] if i == backwards else each for i, each in enumerate(axes)]
        watched = {name: arguments.tensors[name] for name in self.probe.stored if free and watch}
        bits = {name: x.view(f"u{x.itemsize}") for name, x in watched.items()}
        before = {name: x.copy() for name, x in bits.items()}
        owners = {name: np.full(x.shape, -1) for name, x in bits.items()}
        done: list[tuple[int, ...]] = []
        for position in interpreter.each(program, arguments, itertools.product(*order), _MOST_OPERATIONS):
            for name, now in bits.items():
                changed = now != before[name]
                for earlier in set(owners[name][changed].tolist()) - {-1}:
                    apart = {i for i, (a, b) in enumerate(zip(done[earlier], position, strict=True)) if a != b}
                    if len(apart) == 1 and apart <= free.keys():
                        self.races[free[apart.pop()]] = name
                owners[name][changed], before[name][...] = len(done), now
            done.append(position)
        return {name: arguments.tensors[name].astype(np.float64) for name in self.probe.compared}


def _gap(a: NDArray[Any], b: NDArray[Any], dtype: DType) -> float:
    """The greatest difference beyond the last place, where both are finite: a kernel may never be given such data."""
    both = np.isfinite(a) & np.isfinite(b)
    a, b, last = a[both], b[both], 0
    if dtype.is_float:
        last = float(precision(dtype).eps) * np.maximum(abs(a), abs(b)) + float(precision(dtype).smallest_subnormal)
    return float((abs(a - b) - last).max(initial=0))
