"""How a kernel meets the hardware."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from types import MappingProxyType
from typing import Any, NamedTuple

_MAPPINGS = ("tile", "cluster", "split", "privatize")


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Schedule:
    """Choices that change a kernel's speed, and never its result beyond rounding.

    What is left out is chosen by the compiler, but a schedule that names every tile, the warps and the stages gets no
    lockstep, overlap, ping-pong, cluster, balance, split, privatization or emulation that it does not ask for.
    What a target lacks (clusters, a producer warp) is ignored there.

    Attributes:
        tile: Elements in a span of each named dimension. They need not be powers of two.
        warps: Consumer warps, as Triton's `num_warps`. A producer comes on top.
        stages: Slots in the ring buffer of each tensor that is loaded in a loop. 1 loads each tile where it is used.
        loader: Whether a producer warp fills the ring buffers with TMA.
        lockstep: Whether the tiles of a step are waited for and let go as one. That takes fewer instructions where
            there are many, and holds each for longer.
        overlap: Whether a loop's last `dot` is put off until the next step's first has started.
        turns: Whether consumer warpgroups ping-pong: take turns on the tensor cores.
        cluster: One grid dimension, and how many neighbouring programs along it share the loads they have in common.
            Or a dimension that is loaded whole, and how many blocks each hold a shard of it.
        persistent: Whether a block stays resident and runs one program after another.
        balance: A grid dimension along which the work grows or shrinks, as under a causal mask. A persistent block then
            runs its programs in pairs, one from each end. `"-m"` says that it shrinks along m. The last rounds are then
            dealt out singly, longest first, which also evens out a grid that is no whole number of rounds.
        group: Programs are ordered in bands of this many along the last grid dimension but one, so that L2
            serves both operands of a GEMM. 1 is row order.
        split: One dimension that loops reduce over, and how many blocks share its steps, as in split-K.
            Their partials are combined in a fixed order. 1 forbids splitting.
        privatize: For a tensor that only atomics touch, how many elements a block has in shared memory to gather its
            own there, and flush them once. A tensor with more is updated in global memory. It suits persistent blocks.
        emulate: Whether float32 dots run on tensor cores, at float32's accuracy, as six products of bfloat16 pieces.
    """

    tile: Mapping[str, int] = field(default_factory=dict)
    warps: int | None = None
    stages: int | None = None
    loader: bool | None = None
    lockstep: bool | None = None
    overlap: bool | None = None
    turns: bool | None = None
    cluster: Mapping[str, int] = field(default_factory=dict)
    persistent: bool | None = None
    balance: str | None = None
    group: int | None = None
    split: Mapping[str, int] = field(default_factory=dict)
    privatize: Mapping[str, int] = field(default_factory=dict)
    emulate: bool | None = None

    def __post_init__(self) -> None:
        for name in _MAPPINGS:
            given = getattr(self, name)
            if not isinstance(given, Mapping):
                keys = "tensor" if name == "privatize" else "dimension"
                raise TypeError(f"Schedule: {name} must map {keys} names to sizes, got {given!r}")
            for dim, size in given.items():
                _check_count(f"{name}[{dim!r}]", size)
            object.__setattr__(self, name, MappingProxyType(dict(sorted(given.items()))))
        for name in ("warps", "stages", "group"):
            if getattr(self, name) is not None:
                _check_count(name, getattr(self, name))
        for name in ("loader", "lockstep", "overlap", "turns", "persistent", "emulate"):
            if not isinstance(getattr(self, name), bool | None):
                raise TypeError(f"Schedule: {name} must be True or False, got {getattr(self, name)!r}")
        if not isinstance(self.balance, str | None):
            raise TypeError(f"Schedule: balance must name a dimension, got {self.balance!r}")
        if len(self.cluster) > 1 or any(size not in (1, 2, 4, 8, 16) for size in self.cluster.values()):
            raise ValueError(f"Schedule: cluster takes one dimension and 1, 2, 4, 8 or 16, got {dict(self.cluster)}")
        if len(self.split) > 1:
            raise ValueError(f"Schedule: split takes one dimension, got {dict(self.split)}")

    def _given(self) -> dict[str, Any]:
        """The fields that were set, as plain data."""
        values = {name: getattr(self, name) for name in self.__dataclass_fields__}
        values |= {name: dict(values[name]) or None for name in _MAPPINGS}
        return {name: value for name, value in values.items() if value != getattr(Schedule, name, None)}

    def __repr__(self) -> str:
        return f"Schedule({', '.join(f'{name}={value!r}' for name, value in self._given().items())})"

    @cached_property
    def _key(self) -> tuple[object, ...]:
        values = (getattr(self, name) for name in self.__dataclass_fields__)
        return tuple(tuple(value.items()) if type(value) is MappingProxyType else value for value in values)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schedule) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(Schedule, **self._given()), ()


class Chosen(NamedTuple):
    """A scheduler's answer. `reasons` says what was chosen and why. `ranking` gives the best candidates."""

    schedule: Schedule
    microseconds: float = math.inf
    reasons: Sequence[str] = ()
    ranking: Callable[[], list[Schedule]] = list


def _check_count(name: str, value: object) -> None:
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError(f"Schedule: {name} must be an integer, got {value!r}")
    if value < 1:
        raise ValueError(f"Schedule: {name} must be at least 1, got {value}")
