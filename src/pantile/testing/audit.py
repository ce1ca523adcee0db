"""Checks that a captured graph does the work that it was timed for.

The audit comes after the timing, so it cannot change a time. It looks at the graph's last call, whose results alone
can be kept without moving another call's memory. It poisons those results, changes that call's inputs in place,
replays the very graph that was timed, and compares it with direct calls on other copies of the same inputs.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import torch
from torch.multiprocessing.reductions import StorageWeakRef

if TYPE_CHECKING:
    from pantile.testing.timing import Arguments, Recording

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_POISONS = (0xFF, 0xA5, 0x5A, 0xC3, 0x3C, 0x96)  # so many, that a random byte cannot match them all by luck
_SAMPLED = 1 << 20  # about so many elements of each tensor are compared
_TOLERANCE = 0.1  # of the norm. Sums in another order differ by far less, and a stale result by about its whole size
_TRIES = 12  # a disagreement must show every time, or it was the luck of a draw
_FACTORS = (0.5, 8.0, 64.0)  # positive, so that gates and scales keep their signs. A loss or a draw may ignore 0.5
_LARGE = 1 / 16  # of the inputs' bytes. A peer may do less work by leaving out scales, but not an operand
_IDLE_SECONDS = 1e-7  # for a call. No launch is so short

_ELSEWHERE = "on a stream that it does not join"


class Refused(RuntimeError):
    """A function's time would not be that of its work."""


@runtime_checkable
class Auditable(Protocol):
    """A clock whose replays do the work, on this device."""

    device: torch.device

    def wait(self) -> None:
        """Returns once every stream is idle."""


@dataclass(frozen=True)
class Finding:
    """What is amiss. If it is not `certain`, a function of which nothing is known may have its reasons."""

    text: str
    certain: bool = True


def tensors_in(value: Any) -> list[torch.Tensor]:
    """The tensors in a result, however deep in tuples, lists and mappings."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


@dataclass(frozen=True)
class _Memory:
    """A tensor's elements as integers, which can be written without autograd or a version counter seeing it."""

    name: str
    bits: torch.Tensor
    dtype: torch.dtype

    @classmethod
    def of(cls, named: Mapping[str, Any], device: torch.device, once: bool = False) -> list[_Memory]:
        """For the values that are ordinary tensors on the device. `once` cuts broadcast axes, for copying into."""
        found = []
        for name, x in named.items():
            ordinary = type(x) in (torch.Tensor, torch.nn.Parameter) and x.layout == torch.strided and not x.is_nested
            if ordinary and x.device == device and x.numel() and x.element_size() in _INTEGERS:
                shape = [1 if once and not stride else size for size, stride in zip(x.shape, x.stride(), strict=True)]
                bits = torch.empty(0, dtype=_INTEGERS[x.element_size()], device=device)
                found.append(cls(name, bits.set_(x.untyped_storage(), x.storage_offset(), shape, x.stride()), x.dtype))
        return found

    @property
    def address(self) -> int:
        return self.bits.untyped_storage().data_ptr()

    @property
    def is_real(self) -> bool:
        """Whether PyTorch has arithmetic for it as floating numbers."""
        return self.dtype.is_floating_point and self.dtype.itemsize > 1

    def sample(self) -> torch.Tensor:
        """An odd step reaches every column."""
        some = self.bits.reshape(-1)[:: self.bits.numel() // _SAMPLED | 1].clone()
        return some.view(self.dtype).double() if self.is_real else some

    def changed(self, factor: float, shift: int) -> torch.Tensor:
        """The bits of other values, which are scaled and moved along their rows."""
        bits = (self.bits.view(self.dtype) * factor).view(self.bits.dtype) if self.is_real else self.bits
        return bits.roll(shift, -1) if shift and bits.ndim else bits


@dataclass(frozen=True)
class _Outcome:
    """Samples of a call's outputs and then of its inputs, and the places of the inputs that it wrote."""

    samples: list[torch.Tensor]
    written: set[int]


def _gap(found: torch.Tensor, expected: torch.Tensor) -> float:
    """As a share of the norm, or for integers of the count."""
    unequal = (found != expected) & ~(found.isnan() & expected.isnan())
    if not expected.is_floating_point():
        return float(unequal.double().mean())
    distance = float((found - expected).where(unequal, 0.0).norm())
    size = float(expected.nan_to_num(0.0, 0.0, 0.0).norm())
    return 0.0 if distance == 0 else distance / size if size and math.isfinite(distance) else math.inf


def _written(inputs: Sequence[_Memory], values: Sequence[torch.Tensor]) -> set[int]:
    return {place for place, x in enumerate(inputs) if not torch.equal(x.bits, values[place])}


class _Audit:
    def __init__(self, clock: Auditable, recording: Recording, known: bool, draws: bool) -> None:
        self.clock, self.recording, self.known = clock, recording, known
        self.given, self.inputs = self._inputs(recording.given), self._inputs(recording.last)
        self.outputs = self._outputs(recording.returned)
        self.old = [x.bits for x in self.given]
        # Wider integers may be indices, lengths or offsets: they must stay valid, and peers may have planned on them.
        self.data = [n for n, x in enumerate(self.given) if x.dtype.is_floating_point or x.dtype == torch.int8]
        # Beside floating values, integers are their indices, and ties may go either way.
        self.exact = known and not draws and not any(y.is_real for y in self.outputs)
        self.overwrites = False
        self.fresh: list[bool] = []

    def _inputs(self, arguments: Arguments) -> list[_Memory]:
        named = {f"argument {name}": x for name, x in (*enumerate(arguments[0]), *arguments[1].items())}
        return _Memory.of(named, self.clock.device, once=True)

    def _outputs(self, tensors: Sequence[torch.Tensor]) -> list[_Memory]:
        named = {f"output {n}" if len(tensors) > 1 else "its output": y for n, y in enumerate(tensors)}
        return _Memory.of(named, self.clock.device)

    def findings(self) -> Iterator[Finding]:
        # Each set of values has addresses of its own, so that a cache keyed on them has to work the result out.
        copies = self.recording.copies(), self.recording.copies()
        direct = self._call(copies[0], self.old)
        arguments = {x.address for x in self.inputs}
        own = [n for n, y in enumerate(self.outputs) if y.address not in arguments]
        seconds = self.recording()
        if seconds < _IDLE_SECONDS and own and not any(self.fresh[n] for n in own):
            yield Finding(f"its graph is empty: it returns a cached result, or works {_ELSEWHERE}")
        yield from self._unwritten([n for n in own if self.known or self.fresh[n]])
        if seconds < _IDLE_SECONDS and self.known:
            yield Finding("its graph is empty")
        new, finding = self._changed(self.data, 0), None
        for attempt in range(_TRIES):
            direct = self._call(copies[0], self.old) if attempt else direct
            replayed = self._replay(self.old), self._replay(new)
            if not (finding := self._disagreement(replayed, (direct, self._call(copies[1], new)))):
                break
        if finding:
            yield finding
        # What an earlier lap has overwritten, the last call never sees.
        if self.known and self.data and not (self.overwrites and self.recording.laps > 1):
            yield from self._ignored(*replayed)

    def _load(self, inputs: Sequence[_Memory], values: Sequence[torch.Tensor]) -> None:
        for x, bits in zip(inputs, values, strict=True):
            x.bits.copy_(bits)
        self.clock.wait()

    def _outcome(self, outputs: list[_Memory], inputs: list[_Memory], values: Sequence[torch.Tensor]) -> _Outcome:
        return _Outcome([x.sample() for x in outputs + inputs], _written(inputs, values))

    def _replay(self, values: Sequence[torch.Tensor]) -> _Outcome:
        self._load(self.inputs, values)
        self.recording()
        return self._outcome(self.outputs, self.inputs, values)

    def _call(self, arguments: Arguments, values: Sequence[torch.Tensor]) -> _Outcome:
        """Calls the function itself. If it writes its inputs, it is called as often as the graph calls it on them."""
        inputs = self._inputs(arguments)

        def call() -> list[_Memory]:
            result = self.recording.function(*arguments[0], **arguments[1])
            self.clock.wait()
            return self._outputs(tensors_in(result))

        self._load(inputs, values)
        outputs = call()
        if _written(inputs, values):
            self.overwrites = True
            for _ in range(self.recording.laps - 1):
                outputs = call()
        if [y.bits.shape for y in outputs] != [y.bits.shape for y in self.outputs]:
            raise ValueError("its results have other shapes from call to call")
        outcome = self._outcome(outputs, inputs, values)
        # Memory that outlives the result may be the caller's, such as a model's state, and must not be poisoned.
        marks = [(y.address, StorageWeakRef(y.bits.untyped_storage())) for y in outputs]  # type: ignore[no-untyped-call]
        del outputs
        self.fresh = [at != y.address and mark.expired() for (at, mark), y in zip(marks, self.outputs, strict=True)]  # type: ignore[no-untyped-call]
        return outcome

    def _changed(self, places: Sequence[int], step: int) -> list[torch.Tensor]:
        """Unknown values are only halved, since their order may matter: a row of floats can start with an index."""
        how = _FACTORS[step], step + 1 if self.known else 0
        return [x.changed(*how) if place in places else x.bits for place, x in enumerate(self.given)]

    def _unwritten(self, places: list[int]) -> Iterator[Finding]:
        """An element is unwritten if it keeps one poison after another."""
        left: dict[int, Any] = dict.fromkeys(places, True)
        for byte in _POISONS:
            if not left:
                return
            poisons = {n: int.from_bytes([byte] * self.outputs[n].dtype.itemsize, signed=True) for n in left}
            for n, poison in poisons.items():
                self.outputs[n].bits.fill_(poison)
            self._load(self.inputs, self.old)
            self.recording()
            kept = {n: (self.outputs[n].bits == poison) & left[n] for n, poison in poisons.items()}
            left = {n: mask for n, mask in kept.items() if mask.any()}
        nothing = len(left) == len(self.outputs) and all(mask.all() for mask in left.values())
        for n, mask in left.items():
            part = "" if mask.all() else f"{int(mask.count_nonzero())} of the {mask.numel()} elements of "
            cause = "leaves it unwritten" if self.fresh[n] else "returns a cached result"
            text = f"a replay does not write {part}{self.outputs[n].name}: it {cause}, or works {_ELSEWHERE}"
            yield Finding(text, nothing and not self.overwrites)

    def _disagreement(self, replayed: Sequence[_Outcome], direct: Sequence[_Outcome]) -> Finding | None:
        """Each holds the outcomes for the old inputs and for the new."""
        for graph, call in zip(replayed, direct, strict=True):
            for place in call.written - graph.written:
                name = self.inputs[place].name
                return Finding(f"a call writes {name} and a replay does not: it skips work, or works {_ELSEWHERE}")
        samples = zip(*(each.samples for each in (*replayed, *direct)), strict=True)
        for x, (before, after, expected_before, expected) in zip(self.outputs + self.inputs, samples, strict=True):
            gaps = _gap(before, expected_before), _gap(after, expected)
            repeatable = gaps[0] <= _TOLERANCE / 10
            if repeatable and gaps[1] > _TOLERANCE and not _gap(after, before):
                return Finding(self._stale(x))
            if max(gaps) > _TOLERANCE and (x.is_real or self.exact) and (repeatable or self.known):
                text = f"{x.name} differs between a replay and a call on the same inputs: not all its work is timed"
                return Finding(text, certain=False)
        return None

    def _stale(self, y: _Memory) -> str:
        return f"in a replay, {y.name} does not follow the inputs: it returns a cached result, or works {_ELSEWHERE}"

    def _ignored(self, before: _Outcome, after: _Outcome) -> Iterator[Finding]:
        """Finds a cache that a direct call uses too. Every output must follow the inputs, and each large one count."""

        def unmoved(outcome: _Outcome) -> set[int]:
            return {n for n in range(len(self.outputs)) if not _gap(outcome.samples[n], before.samples[n])}

        still = unmoved(after)
        for step in range(1, len(_FACTORS)):
            still = still and still & unmoved(self._replay(self._changed(self.data, step)))
        for n in sorted(still):
            yield Finding(self._stale(self.outputs[n]))
        total = sum(self.old[place].nbytes for place in self.data)
        for place in self.data if len(self.data) > 1 else ():
            outcomes = (self._replay(self._changed([place], step)) for step in range(len(_FACTORS)))
            if self.old[place].nbytes >= _LARGE * total and all(len(unmoved(x)) == len(self.outputs) for x in outcomes):
                yield Finding(f"a replay ignores {self.inputs[place].name}: it uses a cached result")


def audit(clock: Auditable, recording: Recording, *, known: bool = False, draws: bool = False) -> Iterator[Finding]:
    """Yields what is amiss, the plainest first. The recording is unfit for timing afterwards.

    Args:
        known: Whether the job is one of the library's benchmarks. Those write every element of their outputs, depend
            on their inputs, and keep no state. Of any other function, only memory that is the audit's own is written.
        draws: Whether such a job's result is random.
    """
    return _Audit(clock, recording, known, draws).findings()
