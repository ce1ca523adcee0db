"""Runs the variants of a recorded call on private copies of its tensors, to check them and to time them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from pantile.ops._registry import Input
from pantile.runtime import frameworks, replay
from pantile.runtime.array import Array, Memory
from pantile.runtime.frameworks import Place
from pantile.runtime.recorder import Plan
from pantile.testing import data, timing
from pantile.tools.tune.recording import Recorded

_REORDERED_SUMS = 2.0**-14  # what another order of float32 additions may change, as a share of a typical element
_CHUNK = 1 << 25  # elements compared at a time, which bounds the temporaries


class _Kept(Place):
    """Makes each allocation once, so that dozens of captured graphs need no memory of their own."""

    def __init__(self, place: Place) -> None:
        self._place, self.device, self.address = place, place.device, place.address
        if place.device is not None:
            self.stream = place.stream
        self.tensors: dict[Memory, Any] = {}

    def allocator(self, memory: Memory) -> Callable[[], Any]:
        if memory not in self.tensors:
            self.tensors[memory] = self._place.allocator(memory)()
        return partial(self.tensors.__getitem__, memory)

    def view(self, tensor: Any, array: Array) -> Any:
        return self._place.view(tensor, array)


class Variant:
    """A plan that is ready to be called on tensors."""

    def __init__(self, plan: Plan, place: Place) -> None:
        self.plan = plan
        self._replay = replay.make(plan, place)

    def __call__(self, *tensors: Any) -> tuple[Any, ...]:
        return self._replay(tensors, [tensor.data_ptr() for tensor in tensors], ())


class Trials:
    """One call's copies, and its results under the default schedules."""

    def __init__(self, recorded: Recorded, tensors: Sequence[Any], clock: timing.Clock) -> None:
        device = tensors[0].device
        gradients = [data.random(Input(m.shape), m.dtype, str(device), i) for i, m in enumerate(recorded.incoming)]
        self._tensors = [*(tensor.detach().resolve_neg() for tensor in tensors), *gradients]
        self._place = _Kept(frameworks.common("tune", ["a tensor"], tensors[:1]).place(device, "tune: a tensor"))
        self._clock = clock
        self._copies = timing.rotation(self._tensors, {})
        used = {array.dtype for step in recorded.plan.steps for array in step.tensors.values()}
        halves = [torch.finfo(getattr(torch, each.name)).eps for each in used if each.is_float and each.bytes == 2]
        self._rounding = max([_REORDERED_SUMS, *halves])
        self._expected = [result.clone() for result in self._run(self.variant(recorded.using({})))]

    def variant(self, plan: Plan) -> Variant:
        return Variant(plan, self._place)

    def is_right(self, variant: Variant) -> bool:
        """Whether its results are the default's, within rounding."""
        return all(agree(a, b, self._rounding) for a, b in zip(self._run(variant), self._expected, strict=True))

    def capture(self, variant: Variant) -> timing.Replay:
        return timing.capture(self._clock, [partial(variant, *args) for args, _ in self._copies])

    def _run(self, variant: Variant) -> tuple[Any, ...]:
        """Allocations start as junk, or the variant before would have left the right answer in them."""
        for tensor in self._place.tensors.values():
            torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage()).fill_(0xFF)
        written = {memory.position for memory in variant.plan.written}
        pairs = enumerate(zip(self._tensors, self._copies[0][0], strict=True))
        return variant(*(timing.private_copy(given) if i in written else copy for i, (given, copy) in pairs))


def agree(actual: torch.Tensor, expected: torch.Tensor, rounding: float) -> bool:
    """Integers, infinities and NaNs must be the same. Other elements may differ by two steps of their dtype, and by
    `rounding` of their own size and of a typical element's."""
    if not expected.is_floating_point():
        return data.same_bits(actual, expected)
    relative = 2 * torch.finfo(expected.dtype).eps + rounding
    step = torch.finfo(expected.dtype).smallest_normal * torch.finfo(expected.dtype).eps
    for ours, theirs in zip(*(torch.split(x.reshape(-1), _CHUNK) for x in (actual, expected)), strict=True):
        a, b = ours.float(), theirs.float()
        sample = b[:: max(len(b) >> 16, 1) | 1].abs()
        sample = sample[sample.isfinite() & (sample > 0)]
        typical = float(sample.median()) if len(sample) else 0.0  # a mean would let a few huge elements excuse the rest
        if not torch.allclose(a, b, rtol=relative, atol=2 * rounding * typical + step, equal_nan=True):
            return False
    return True
