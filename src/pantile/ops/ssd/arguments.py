"""The checks of `ssd`'s arguments, and the shapes of its results."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import pantile as pt
from pantile.ops import _checks
from pantile.runtime.host import TensorSpec

LARGEST_STATE = 256
"""The most that N may be: a program holds whole rows of B and C."""


class Tensors(NamedTuple):
    """As specs, Arrays or gradients. `state` is the initial one, or else those that are updated in place."""

    x: Any
    dt: Any
    A: Any
    B: Any
    C: Any
    D: Any
    dt_bias: Any
    seq_idx: Any
    state: Any
    cu_seqlens: Any

    @property
    def state_shape(self) -> tuple[Any, ...]:
        sequences = self.x.shape[0] if self.cu_seqlens is None else self.cu_seqlens.shape[0] - 1
        return sequences, self.x.shape[2], self.B.shape[3], self.x.shape[3]

    @property
    def is_empty(self) -> bool:
        return 0 in (*self.x.shape, *self.state_shape)


def limits(dt_limit: Any) -> tuple[float | None, float | None]:
    """None stands for no limit."""
    if dt_limit is None:
        return None, None
    if not isinstance(dt_limit, tuple | list) or len(dt_limit) != 2:
        raise TypeError(f"ssd: dt_limit must be a pair of numbers or None, got {dt_limit!r}")
    low, high = dt_limit
    if not (isinstance(low, int | float) and isinstance(high, int | float)):
        raise TypeError(f"ssd: dt_limit must be a pair of numbers or None, got {dt_limit!r}")
    if not low <= high or low == math.inf or high == -math.inf:
        raise ValueError(f"ssd: dt_limit must be the least step and then the greatest, got {dt_limit!r}")
    return None if low == -math.inf else float(low), None if high == math.inf else float(high)


def _check(given: Tensors) -> None:
    x, dt, A, B, C, D, dt_bias, ids, _, starts = given
    _checks.floating("ssd", x=x, dt=dt, A=A, D=D, dt_bias=dt_bias)
    _checks.same_dtype("ssd", x=x, B=B, C=C)
    _checks.rank("ssd", "[B, T, H, P]", x=x)
    _checks.rank("ssd", "[B, T, G, N]", B=B)
    _checks.shaped("ssd", x.shape[:3], "x", dt=dt)
    _checks.shaped("ssd", (*x.shape[:2], *B.shape[2:]), "the tokens of x", B=B)
    _checks.shaped("ssd", B.shape, "B", C=C)
    _checks.shaped("ssd", x.shape[2:3], "the heads of x", A=A, D=D, dt_bias=dt_bias)
    if B.shape[2] < 1 or x.shape[2] % B.shape[2] != 0:
        raise ValueError(f"ssd: the heads of x must be a multiple of the groups of B ({_checks.describe(x=x, B=B)})")
    if not 1 <= B.shape[3] <= LARGEST_STATE:
        raise ValueError(f"ssd: B must have a state size from 1 to {LARGEST_STATE}, got {B.shape[3]}")
    _checks.countable("ssd", "tokens in all", x=x.shape[0] * x.shape[1])
    _checks.starts("ssd", cu_seqlens=starts)
    _checks.indices("ssd", seq_idx=ids)
    _checks.shaped("ssd", x.shape[:2], "the tokens of x", seq_idx=ids)
    if starts is not None and ids is not None:
        raise ValueError("ssd: only one of cu_seqlens and seq_idx may be given")
    if starts is not None and x.shape[0] != 1:
        raise ValueError(f"ssd: with cu_seqlens, x must be [1, T, H, P], got {list(x.shape)}")


def shapes(*specs: TensorSpec | None, output_final_state: bool, **_: Any) -> Any:
    given = Tensors(*specs)
    _check(given)
    _checks.floating("ssd", initial_state=given.state)
    _checks.shaped("ssd", given.state_shape, "[S, H, N, P]", initial_state=given.state)
    final = TensorSpec(given.state_shape, pt.float32) if output_final_state else None
    return [TensorSpec(given.x.shape, given.x.dtype), final], specs


def shapes_in_place(*specs: TensorSpec | None, **_: Any) -> Any:
    given, slots = Tensors(*specs[:-1]), specs[-1]
    _check(given)
    _checks.floating("ssd", state_cache=given.state)
    _checks.rank("ssd", "[slots, H, N, P]", state_cache=given.state)
    sequences, *sizes = given.state_shape
    count = sequences if slots is None else given.state.shape[0]
    _checks.shaped("ssd", (count, *sizes), "[slots, H, N, P]", state_cache=given.state)
    _checks.indices("ssd", slots=slots)
    _checks.shaped("ssd", (sequences,), "the sequences", slots=slots)
    return [TensorSpec(given.x.shape, given.x.dtype)], []
