"""Chooses among measured tilings of a quantised GEMM on Hopper, and how many blocks share k.

The scheduler misjudges these kernels, whose steps wait for dequantising or for scales. So each tiling has the measured
time of its step, and what remains to be modelled is how the grid fills the chip. The constants are fitted to an H100.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import pantile as pt
from pantile.ir import symbolic
from pantile.ops._rows import cdiv

_MOST_PARTS = 16
_LEAST_PART = 256  # of k


class Tiling(NamedTuple):
    """A block's tile, warps and stages.

    Attributes:
        step: Nanoseconds of a multiprocessor that 128 of k take.
        alone: How long they take at least, if two blocks share a multiprocessor. Otherwise 0.
    """

    m: int
    n: int
    k: int
    warps: int
    stages: int
    step: float
    alone: float = 0


class Rates(NamedTuple):
    """Times are in nanoseconds.

    Attributes:
        memory, l2: Bytes a nanosecond.
        sharpness: The power of the norm that takes the greatest of the times that overlap.
        throttle: How much faster a step would be on an idle chip.
        ending: What a block takes beside its steps, and more for each element of its tile: when it has all of k, when
            it meets another in a cluster, and when it leaves partials to a second launch.
        launch: What that launch takes, and more for each partial.
    """

    memory: float
    l2: float
    sharpness: float
    throttle: float
    ending: tuple[tuple[float, float], ...]
    launch: tuple[float, float]


class Family(NamedTuple):
    """The tilings of a GEMM whose operands have so many bytes an element."""

    tilings: tuple[Tiling, ...]
    rates: Rates
    a_bytes: float
    b_bytes: float


class Choice(NamedTuple):
    """Two `parts` of k may be summed in a cluster. More would leave multiprocessors idle, and take a second launch."""

    tiling: Tiling
    parts: int = 1
    launched: bool = False

    def schedule(self, **tile: int) -> pt.Schedule:
        m, n, k, warps, stages, _, alone = self.tiling
        return pt.Schedule(
            tile={"m": m, "n": n, "k": k, **tile},
            warps=warps,
            stages=stages,
            lockstep=True,
            persistent=self.parts == 1 and not alone,
            group=16,
            split={"k": self.parts},
            cluster={"k": 1} if self.launched else {},
        )


def choose(family: Family, m: int, n: int, k: int, chips: int) -> Choice:
    """m may be symbolic. The plan then holds wherever the choice is the same."""
    number, parts = divmod(int(symbolic.apply(_chooser(family, chips), max(cdiv(m, 8), 1) * 8, n, k)), 2 * _MOST_PARTS)
    return Choice(family.tilings[number], parts // 2 + 1, bool(parts % 2))


@functools.cache
def _chooser(family: Family, chips: int) -> Callable[[int, int, int], int]:
    """Gives the best choice as a number, which is what a plan can guard."""

    @functools.lru_cache(maxsize=4096)
    def best(m: int, n: int, k: int) -> int:
        found = min(choices(family, m, n, k, chips), key=lambda each: nanoseconds(family, each, m, n, k, chips))
        return 2 * (family.tilings.index(found.tiling) * _MOST_PARTS + found.parts - 1) + found.launched

    return best


def choices(family: Family, m: int, n: int, k: int, chips: int) -> Iterator[Choice]:
    """Those worth pricing. A second launch gets as many parts as fill the chip."""
    least = min(tiling.m for tiling in family.tilings)
    for tiling in family.tilings:
        if tiling.m >= max(2 * m + 8, least + 1):
            continue
        yield Choice(tiling)
        most, tiles = min(k // max(tiling.k, _LEAST_PART), _MOST_PARTS), max(cdiv(m, tiling.m) * cdiv(n, tiling.n), 1)
        if most > 1:
            yield Choice(tiling, 2)
        for parts in {min(blocks * chips // tiles, most) for blocks in (1, 2)}:
            if parts > 1:
                yield Choice(tiling, parts, True)


def nanoseconds(family: Family, choice: Choice, m: int, n: int, k: int, chips: int) -> float:
    (tiling, parts, launched), rates = choice, family.rates
    blocks, depth = cdiv(m, tiling.m) * cdiv(n, tiling.n) * parts, cdiv(cdiv(k, tiling.k), parts) * tiling.k
    busiest = max(cdiv(blocks, chips), 1)
    waves = cdiv(busiest, 2) if tiling.alone else busiest
    clock = 1 - rates.throttle * (1 - blocks / (busiest * chips))
    steps = depth / 128 * max(busiest * tiling.step, waves * tiling.alone) * clock
    memory = (m * k * family.a_bytes + n * k * family.b_bytes + 2 * m * n) / rates.memory
    l2 = blocks * depth * (tiling.m * family.a_bytes + tiling.n * family.b_bytes) / rates.l2
    fixed, each = rates.ending[(parts > 1) + launched]
    ending = waves * fixed + busiest * each * tiling.m * tiling.n
    combining = launched * (rates.launch[0] + rates.launch[1] * parts * m * n)
    overlapped: float = sum(time**rates.sharpness for time in (steps + ending, memory, l2)) ** (1 / rates.sharpness)
    return overlapped + combining
