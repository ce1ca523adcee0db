"""What attention's main kernels take, and the decorator that makes each for a batch and for varlen sequences."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import pantile as pt
from pantile.ops.attention import schedules


@pt.bundle("z h m d, z g n d, z g n e, b+1?, b+1?, z h r c?, z h r c+4?, b h?, z h m n?, ()?")
class Inputs(NamedTuple):
    """z is the batch dimension, which varlen tensors lack. `kinds` and `tiles` are what `lists` makes of a mask."""

    q: Any
    k: Any
    v: Any
    starts_q: Any
    starts_k: Any
    kinds: Any
    tiles: Any
    slopes: Any
    mask: Any
    seed: Any


class Kernels(NamedTuple):
    """One function in both forms. With `by_keys`, a program owns a tile of keys."""

    dense: pt.Kernel
    varlen: pt.Kernel
    candidates: schedules.Candidates
    by_keys: bool


def kernels(
    signature: str, candidates: schedules.Candidates, *, by_keys: bool = False
) -> Callable[[Callable[..., None]], Kernels]:
    """As `pt.kernel`, with `@` for the batch dimension."""

    def schedule(call: pt.Call) -> pt.Schedule:
        return schedules.choose(candidates, by_keys, call)

    def define(function: Callable[..., None]) -> Kernels:
        dense, varlen = (pt.kernel(signature.replace("@", b), schedule=schedule)(function) for b in ("b", ""))
        return Kernels(dense, varlen, candidates, by_keys)

    return define
