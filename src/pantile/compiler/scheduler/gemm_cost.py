"""The time of a loop that only feeds one asynchronous MMA from two TMA rings.

Such kernels run so near the chip's limits that a few per cent separate good schedules from bad. So their price also
counts what the general model has no room for: which operand a cluster shares, how many blocks want each line of L2 at
once, how clusters pack into the chip, and its power. The constants are cycles, or bytes a cycle, fitted on Hopper.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pantile.compiler.scheduler.rates import blend
from pantile.compiler.scheduler.sizes import Numbers
from pantile.compiler.scheduler.transfers import LINE

BAND = 8
"""Rows of tiles, or of clusters, that programs go down before they move right."""

_HEIGHT = 64  # of the MMA
_PRODUCTS = 4096  # of the tensor cores in a cycle, times an operand's bytes
_CROWDED = 0.7  # of the multiprocessors. Larger grids measured no worse than the other candidates
_ROOMY = 40_000  # bytes for a result, past which it leaves no faster


@dataclass(frozen=True)
class GemmRates:
    mma: float = 0.965  # of the data sheet's cycles, until the chip's power binds
    lone: float = 0.0167  # more, for one warpgroup
    three: float = 0.00662  # or for three
    shared: float = 134.0
    ingest: float = 88.6  # of a multiprocessor
    narrow: float = 0.321  # more bytes, for each further panel that a line is cut into
    straddling: float = 0.359  # and for rows that start inside a line
    reading: float = 300.0  # a left operand into registers
    latency: float = 1400.0
    box: float = 23.0  # of the producer
    turn: float = 42.7
    coupled: float = 13.7  # for a step of two blocks that wait for each other
    l2: float = 29.6  # for each multiprocessor
    merged: float = 0.317  # the power of a line's readers by which their requests shrink
    paired: float = 0.218  # more of them, in clusters of two
    memory: float = 2000.0  # between an H100's and an H200's
    drawing: float = 0.85  # the share of the multiprocessors that it takes to draw that
    page: float = 1.83  # bytes' worth for each run
    cached: float = 9.78e6  # bytes that L2 keeps from one wave to the next
    again: float = 1.68  # what each further pass over an operand then costs, in its own bytes
    power: float = 1.01  # of the data sheet's cycles, over all multiprocessors
    moving: float = 7.36e-05  # of that, for each byte from L2
    launch: float = 3220.0
    early: float = 379.0  # less, if the next kernel has room to start
    cluster: float = 570.0
    last: float = 0.0614  # for each byte of the last result
    between: float = 0.0448  # and of each earlier one
    cramped: float = 0.0415  # more, with no room to stage it
    exchanged: float = 0.0869  # for each byte of partials in a cluster
    second_launch: float = 1380.0
    spilt: float = 0.00477  # for each byte of a block's partials in a workspace
    combined: float = 1.51  # their traffic, in their own bytes
    in_step: float = 6.51  # the exponents with which limits blend
    with_l2: float = 4.36
    with_memory: float = 4.48
    with_power: float = 13.1


RATES = GemmRates()


class Problem(NamedTuple):
    """`a_crosswise` and `b_crosswise` say whether an operand's rows run across k. `size` is an element's bytes."""

    m: Numbers
    n: Numbers
    k: Numbers
    size: int
    result_size: int
    a_crosswise: Numbers
    b_crosswise: Numbers


class Blocks(NamedTuple):
    """A cluster is `down` by `across` tiles, or else the `parts` of one, unless a second launch combines those."""

    m: Numbers
    n: Numbers
    k: Numbers
    warpgroups: Numbers
    stages: Numbers
    down: Numbers
    across: Numbers
    parts: Numbers
    launched: Numbers


class Price(NamedTuple):
    cycles: Numbers
    blocks: Numbers
    waves: Numbers
    limits: dict[str, Numbers]


def tiles(whole: Problem, each: Blocks) -> Numbers:
    """With those that only fill up their clusters."""
    return np.ceil(whole.m / (each.m * each.down)) * np.ceil(whole.n / (each.n * each.across)) * each.down * each.across


def price(whole: Problem, each: Blocks, chips: int, shared_bytes: int, rates: GemmRates = RATES) -> Price:
    in_cluster, sharers = (each.parts > 1) & np.logical_not(each.launched), each.down * each.across
    members = np.where(in_cluster, each.parts, sharers)
    room = np.where(members <= 2, chips, chips * np.where(members == 3, 0.85, 0.91) // members * members)  # in GPCs
    room = np.maximum(room, 1)
    blocks, steps = tiles(whole, each) * each.parts, np.ceil(whole.k / each.k / each.parts)
    waves, rows, columns = np.ceil(blocks / room), np.ceil(whole.m / each.m), np.ceil(whole.n / each.n)
    step, ingest, (a, b) = _step(whole, each, rates)
    a, b = a * whole.m / rows / each.across, b * whole.n / columns / each.down  # bytes that a block asks of L2

    # The tiles that run together, and so the blocks that want the same lines.
    running = np.minimum(blocks, room) / each.parts
    tall = np.minimum(rows, np.maximum(BAND * each.down, running / columns))
    wide = np.clip(running / tall, 1, columns)
    asked = a / np.maximum(wide / each.across, 1) ** rates.merged + b / np.maximum(tall / each.down, 1) ** rates.merged
    l2 = blocks * steps * asked * (1 + rates.paired * (sharers == 2)) / chips / rates.l2

    result, ring = each.m * each.n * whole.result_size, each.stages * (each.m + each.n) * each.k * whole.size
    cramped = np.clip(1 - (shared_bytes - ring) / np.minimum(result, _ROOMY), 0, 1)
    loops = waves * steps * step + (waves - 1) * result * (rates.between + rates.cramped * cramped)
    memory = _bytes(whole, each, rows / tall, columns / wide, waves, rates) / rates.memory
    memory = memory * _starved(whole, blocks, chips, rates)
    products = rows * each.m * columns * each.n * whole.k * whole.size / _PRODUCTS
    power = (products * rates.power + rates.moving * blocks * steps * (a + b)) / chips
    cycles = blend(rates.with_power, blend(rates.with_memory, blend(rates.with_l2, loops, l2), memory), power)

    partials = 4 * whole.m * whole.n / (rows * columns)
    second = rates.second_launch + partials * (rates.spilt + rates.combined * blocks / rates.memory)
    ends = ingest / 2 + rates.last * result / np.where(in_cluster, each.parts, 1) + rates.cluster * (members > 1)
    ends = ends + rates.exchanged * partials * in_cluster + second * each.launched
    cycles = cycles + ends + rates.launch - rates.early * (2.1 * ring < shared_bytes)
    limits = {"tensor cores": np.maximum(loops, power), "L2's bandwidth": l2, "memory": memory}
    return Price(cycles, blocks, waves, limits)


def _starved(whole: Problem, blocks: Numbers, chips: int, rates: GemmRates) -> Numbers:
    """How much longer a small grid takes to stream a large b past a few rows.

    A pair of multiprocessors draws only so much from memory. Once some pair has two blocks, those two set the time.
    """
    streams = (whole.m <= _HEIGHT) & (whole.n * whole.k * whole.size > 2 * rates.cached) & (blocks < _CROWDED * chips)
    needed = rates.drawing * chips / np.where(2 * blocks > chips, 1, 2)
    return np.where(streams, np.maximum(needed / blocks, 1), 1)


def _step(whole: Problem, each: Blocks, rates: GemmRates) -> tuple[Numbers, Numbers, list[Numbers]]:
    """Its cycles, those of its copies, and the bytes that a row of each operand is worth."""
    depth, line = each.k * whole.size, LINE // whole.size
    in_registers = (whole.size != 2) & (whole.a_crosswise | whole.b_crosswise)  # and read with two-way conflicts
    is_swapped = (each.m % _HEIGHT > 0) | (in_registers & whole.b_crosswise)
    right = np.where(is_swapped, each.m, each.n)
    left = each.m * each.n // right // _HEIGHT
    shared = (
        left
        * (right + _HEIGHT * (1 + in_registers) * each.warpgroups // np.gcd(left, each.warpgroups))
        * depth
        / rates.shared
    )
    mma = each.m * each.n * depth / _PRODUCTS * rates.mma
    mma = mma * (1 + rates.lone * (each.warpgroups == 1) + rates.three * (each.warpgroups == 3))
    mma = mma + rates.reading * in_registers / each.warpgroups**3  # unless another warpgroup's MMAs hide it
    worth, boxes = [], 0.0
    operands = (each.m, whole.m, whole.a_crosswise, each.across), (each.n, whole.n, whole.b_crosswise, each.down)
    for side, length, crosswise, ranks in operands:
        straddles = np.where(crosswise, length % line, whole.k % line)
        panel = np.where(crosswise, np.gcd(side, line), line)
        worth.append(depth * (1 + rates.narrow * (line / panel - 1) + rates.straddling * np.sign(straddles)))
        boxes = boxes + np.maximum(np.where(crosswise, side / ranks, each.k) / panel, 1)
    ingest = (np.minimum(each.m, whole.m) * worth[0] + np.minimum(each.n, whole.n) * worth[1]) / rates.ingest
    waiting, issuing = (rates.latency + ingest) / (each.stages - 1), rates.turn + rates.box * boxes
    step = blend(rates.in_step, mma, shared, ingest, waiting, issuing)
    return step + rates.coupled * (each.down * each.across == 2), ingest, worth


def _bytes(whole: Problem, each: Blocks, bands: Numbers, turns: Numbers, waves: Numbers, rates: GemmRates) -> Numbers:
    """Of memory. Each of the `bands` reads b, and each of its `turns` its part of a. L2 keeps the last results."""
    a, b = whole.m * whole.k * whole.size, whole.n * whole.k * whole.size
    total = whole.m * whole.n * whole.result_size * (waves - 1) / waves
    operands = (a, whole.a_crosswise, each.m, turns, a / bands), (b, whole.b_crosswise, each.n, bands, a / bands + b)
    for size, crosswise, side, passes, between in operands:
        missed = rates.again * np.clip(between / rates.cached - 0.5, 0, 1) * (np.ceil(passes) - 1)
        run: Numbers = np.where(crosswise, side, each.k)
        total = total + size * (1 + rates.page / (run * whole.size)) * (1 + missed)
    return total
