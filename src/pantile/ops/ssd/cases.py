"""Test cases and benchmarks of `ssd`."""

from __future__ import annotations

import math
from dataclasses import replace
from itertools import accumulate
from typing import Any

import pantile as pt
from pantile.ops._registry import Benchmark, Case, Entry, Input, listed, without_none
from pantile.ops.ssd import formulas, peers, ssd

BF16, F16, F32 = pt.bfloat16, pt.float16, pt.float32

_STEPS = {
    "slow decay": (-3.0, 0.5),  # a state still matters several chunks later
    "fast decay": (-1.0, 4.0),
    "steep decay": (1.0, 60.0),  # the exponential of a chunk's sum, negated, overflows
    "no decay": (-3.0, 0.0),
}
"""The mean of dt before the softplus, and the size of A."""


def _negative(x: Any) -> None:
    x[...] = -abs(x)


def _positive(x: Any) -> None:
    x[...] = abs(x)


def _case(
    tokens: tuple[int, int] | list[int],
    heads: tuple[int, int] = (2, 1),
    sizes: tuple[int, int] = (64, 128),
    steps: str = "slow decay",
    *,
    plain: bool = False,
    parameters: pt.DType = F32,
    padding: tuple[int, int] = (0, 0),
    index: pt.DType = pt.int32,
    initial: bool = False,
    final: bool = False,
    **arguments: Any,
) -> Case:
    """`tokens` is a batch and a length, or a list of varlen lengths, with `padding` tokens before and after them.

    `heads` is H and G, and `sizes` P and N. A `plain` call has no D, bias or softplus.
    """
    if isinstance(tokens, list):
        count, rows, name = len(tokens), (1, sum(tokens) + sum(padding)), f"{len(tokens)} packed in {sum(tokens)}"
    else:
        count, rows, name = tokens[0], tokens, f"{tokens[0]} x {tokens[1]}"
    (level, rate), each, keys = _STEPS[steps], heads[:1], Input((*rows, heads[1], sizes[1]))
    dt = Input((*rows, *each), scale=math.exp(level), edit=_positive) if plain else Input((*rows, *each), mean=level)
    A = Input(each, parameters, scale=rate, edit=_negative)
    inputs = {"x": Input((*rows, *each, sizes[0])), "dt": dt, "A": A, "B": keys, "C": keys}
    last: dict[str, Any] = {"output_final_state": True} if final else {}
    if not plain:
        last |= {"D": Input(each, parameters), "dt_bias": Input(each, parameters, scale=0.5), "dt_softplus": True}
    if initial:
        last["initial_state"] = Input((count, *each, *sizes[::-1]), F32)
    if isinstance(tokens, list):
        last["cu_seqlens"] = listed([*accumulate(tokens, initial=padding[0])], index)
    words = {"plain": plain, "padded": any(padding), "initial state": initial, "final state": final}
    name = f"{name} x {heads[0]}/{heads[1]} x {sizes[0]}/{sizes[1]}, {steps}"
    return Case.of(", ".join([name, *filter(words.get, words)]), inputs, **arguments).given(**last)


_STATES: dict[str, Any] = {"initial": True, "final": True}

_SMALL = [
    _case((1, 150), quick=True, **_STATES),
    _case([70, 0, 1, 64, 0], (4, 2), (32, 32), "fast decay", padding=(3, 5), quick=True, **_STATES),
    _case((3, 1), (4, 2), quick=True, **_STATES),
    _case((2, 100), (8, 1), (32, 16), "fast decay", plain=True),
    _case((2, 70), (8, 2), (16, 16), seq_idx=listed([[0] * 5 + [1] * 59 + [0] * 6, [7] * 69 + [8]]), **_STATES),
    _case((2, 3), (8, 2), (16, 16), seq_idx=listed([[0, 1, 1], [2, 2, 2]], pt.int64), **_STATES),
    _case((1, 200), (3, 3), (16, 32), "no decay", final=True),
    _case((1, 100), (4, 1), (32, 64), "steep decay", initial=True),
    _case((2, 77), (6, 2), (80, 40), dtype=F16, parameters=F16, dt_limit=(0.02, 0.1), **_STATES),
    _case((1, 70), (3, 1), (136, 256), parameters=BF16, **_STATES),
    _case((1, 66), (18, 3), (5, 3), final=True),
    _case((2, 50), (4, 2), (24, 56), dtype=F32, **_STATES),
    _case([0, 33, 40], (4, 1), (64, 72), "fast decay", dtype=F32, index=pt.int64, dt_limit=(0.0, 0.5), final=True),
    _case([1, 0, 9, 2, 1], (4, 2), (40, 24), padding=(1, 2), **_STATES),
    _case((2, 4), (12, 4), (12, 256), "steep decay", dtype=F32, plain=True, final=True),
]
_LARGE = [
    _case((4, 1100), (64, 1), quick=True, **_STATES),
    _case((1, 9000), (24, 1), final=True),
    _case([1500, 0, 1, 63, 700, 65, 0], (32, 8), padding=(7, 100), quick=True, **_STATES),
    _case([9000, 100], (6, 2), (80, 128), "no decay", padding=(5, 5), **_STATES),
    _case((2, 700), (8, 2), (128, 256), dtype=F16, **_STATES),
    _case((9, 520), (32, 2), (64, 64), "steep decay"),
    _case((2, 600), (8, 1), dtype=F32, **_STATES),
    _case((70, 2), (64, 8), **_STATES),
]

_GOOD = _case((2, 20), (4, 2), (32, 16), initial=True)
_REFUSALS = [
    *_GOOD.refusals(x=(2, 20, 128), dt=(2, 19, 4), A=(2,), B=(2, 19, 2, 16), C=(2, 20, 2, 32), D=(4, 32), dt_bias=(2,)),
    *_GOOD.refusals(initial_state=Input((2, 4, 32, 16), F32), dt_limit=(1.0, 0.5), slots=listed([0, 1])),
    *_GOOD.refusals(seq_idx=listed([0] * 20)),
    _case([8, 12]).refused("seq_idx", "two kinds of sequences", seq_idx=listed([[0] * 20])),
    *_case([8, 12]).refusals(cu_seqlens=listed([0, 8, 20], F32)),
    _GOOD.refused("cu_seqlens", "a varlen batch", cu_seqlens=listed([0, 8, 20])),
    _GOOD.refused("state_cache", "two kinds of state", state_cache=Input((2, 4, 16, 32), F32)),
    _case((1, 20), (4, 3)).refused("B", "groups that do not divide the heads"),
    _case((1, 20), sizes=(32, 264)).refused("B", "a state of size 264"),
]

_UNEVEN = [1873, 4090, 211, 1029, 2950, 640, 97, 1502, 2211, 388, 1100, 293]
_TIMED: list[tuple[Any, ...]] = [
    ((4, 4096), (80, 1), (64, 128)),  # Mamba-2 2.7B
    ((4, 4096), (128, 8), (64, 128)),  # Nemotron-H 8B
    ((1, 32768), (24, 1), (64, 128)),  # Mamba-2 130M
    ((1, 2048), (128, 1), (64, 128)),  # Bamba 9B
    ((2, 4096), (32, 2), (128, 256)),  # Falcon-H1 34B
    (_UNEVEN, (128, 8), (64, 128)),
]


def _timed(case: Case, backward: bool) -> Benchmark:
    """A token takes two N x P GEMMs for each head."""
    moved = {name: math.prod(x.shape) * (x.dtype or case.dtype).bytes for name, x in case.specs.items()}
    read, written, group = sum(moved.values()), moved["x"], "ssd" + " with backward" * backward
    flops = 4 * math.prod(case.specs["x"].shape) * case.specs["B"].shape[-1]
    work = (3 * flops, 3 * read + 2 * written) if backward else (flops, read + written)
    return Benchmark(case, *work, backward, group, peers=tuple(peers.CHUNKED))


def _benchmarks() -> list[Benchmark]:
    first, *others = (_timed(_case(*shape), backward) for backward in (False, True) for shape in _TIMED)
    step, state, update = _case((256, 1), (128, 8), **_STATES), 256 * 128 * 64 * 128, ("mamba-ssm's update", "fla")
    decoding = Benchmark(step, 4 * state, 2 * F32.bytes * state, group="ssd decode", peers=update)
    return [replace(first, quick=True), *others, decoding]


def _shaped(rows: int, columns: int) -> Case:
    """A very large batch gets the smallest state, of which the formula keeps several for each token."""
    heads, sizes = ((4, 2), (32, 32)) if rows < 1000 else ((2, 1), (8, 8))
    return _case((rows, columns), heads, sizes, **_STATES)


_FORMULA = without_none(formulas.ssd)
ENTRIES = [
    Entry(
        without_none(ssd),
        _FORMULA,
        _FORMULA,
        _shaped,
        _SMALL,
        _LARGE,
        _REFUSALS,
        _benchmarks(),
        peers.BASELINES,
        tile=(2, 64),
        program_per_row=True,
        rounds=True,
        opaque=("seq_idx",),
    )
]
