"""The two ceilings of the card at hand: a copy kernel, and a large GEMM through the vendor's library."""

from __future__ import annotations

import math

import torch

import pantile as pt
from pantile.bench.results import Roofs, describe
from pantile.testing.timing import Clock, interleave, record
from pantile.tools.verify import memory

COPY_TILES = (2048, 4096, 8192)

_COPIES = 4 * len(COPY_TILES)  # of the array, that timing them all may hold at once
_FEWEST_ELEMENTS = 1 << 25


@pt.kernel("n -> n")
def copy(x: pt.Tensor, y: pt.Tensor) -> None:
    n = pt.tile("n")
    y[n] = x[n]


def _bandwidth(clock: Clock, device: str, elements: int) -> float:
    # A captured `Tensor.copy_` becomes a memory-copy node, which is far slower than a kernel and so no roof.
    x = torch.randn(elements, dtype=torch.bfloat16, device=device)
    kernels = {str(tile): copy.using(pt.Schedule(tile={"n": tile})) for tile in COPY_TILES}
    if not all(torch.equal(kernel(x), x) for kernel in kernels.values()):
        raise ArithmeticError("the copy kernel gave a wrong result")
    timings = interleave(clock.rest, {name: record(clock, kernel, [x], {}) for name, kernel in kernels.items()})
    return 2 * x.nbytes / min(timing.seconds for timing in timings.values())


def _flops(clock: Clock, device: str, side: int) -> float:
    operands = [torch.randn(side, side, dtype=torch.bfloat16, device=device) for _ in range(2)]
    replay = record(clock, torch.nn.functional.linear, operands, {})
    return 2 * side**3 / interleave(clock.rest, {"": replay})[""].seconds


def measure_roofs(clock: Clock, device: str, *, elements: int = 1 << 29, side: int = 8192) -> Roofs:
    roofs = Roofs()
    while _COPIES * 2 * elements > (memory.free_bytes() or math.inf) and elements > _FEWEST_ELEMENTS:
        elements //= 2
    for name, measure, size in (("bandwidth", _bandwidth, elements), ("flops", _flops, side)):
        try:
            setattr(roofs, name, measure(clock, device, size))
        except Exception as error:
            roofs.problems[name] = describe(error)
    return roofs
