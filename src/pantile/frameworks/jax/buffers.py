"""A plan laid onto the buffers of one custom call, and its replay when XLA makes that call.

The buffers are the arguments that are present, then the plan's results, then one that holds all its scratch.
"""

from __future__ import annotations

import ctypes
import hashlib
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

from pantile.backends import device as devices
from pantile.backends import simulation
from pantile.frameworks.jax import ffi
from pantile.ir.program import ALIGNMENT
from pantile.runtime import replay
from pantile.runtime.array import Array, Memory
from pantile.runtime.frameworks import Place
from pantile.runtime.recorder import Plan, arrays_in
from pantile.runtime.spec import TensorSpec

_SCRATCH_ALIGNMENT = 256

_KNOWN: dict[bytes, Laid] = {}
"""Nothing is ever dropped, since XLA does not say when the last executable that names a plan has gone."""


class _Current(threading.local):
    """The call that this thread is serving."""

    buffers: Sequence[int]
    stream: int


_current = _Current()


def _bytes(x: Memory | TensorSpec) -> int:
    return math.prod(x.shape) * x.dtype.bytes


def pack_scratch(plan: Plan) -> tuple[dict[Memory, int], int]:
    """The offset of each allocation that is not returned, and the bytes for all. Those never live together overlap."""
    returned = {array.memory for array in arrays_in(plan.results)}
    last = {array.memory: number for number, step in enumerate(plan.steps) for array in step.tensors.values()}
    offsets: dict[Memory, int] = {}
    live: list[tuple[int, int, int]] = []  # start, end and last step
    total = 0
    for number, step in enumerate(plan.steps):
        live = [each for each in live if each[2] >= number]
        for memory in (array.memory for array in step.tensors.values()):
            if memory.position is not None or memory in returned or memory in offsets:
                continue
            start, size = 0, -(-_bytes(memory) // _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT
            for low, high, _ in sorted(live):
                if start + size <= low:
                    break
                start = max(start, high)
            offsets[memory], total = start, max(total, start + size)
            live.append((start, start + size, last[memory]))
    return offsets, total


class Laid:
    """A plan whose results are whole allocations, or whole arguments that it writes.

    Attributes:
        key: A hash of all that it does, which names it in a compiled program. Any process gives it the same one.
        aliases: The result that each written operand becomes.
        scratch: The bytes in the last buffer, which is left out if there are none.
    """

    def __init__(
        self,
        owner: str,
        plan: Plan,
        specs: Sequence[TensorSpec | None],
        vendor: str | None,
        simulated: simulation.Simulation | None,
    ) -> None:
        self.owner, self.plan, self.vendor, self.simulated = owner, plan, vendor, simulated
        present = {position: spec for position, spec in enumerate(specs) if spec is not None}
        operands = {position: number for number, position in enumerate(present)}
        results = [array.memory for array in arrays_in(plan.results)]
        offsets, self.scratch = pack_scratch(plan)
        self.aliases = {operands[x.position]: number for number, x in enumerate(results) if x.position is not None}
        self.places = {x: (len(operands) + number, 0) for number, x in enumerate(results) if x.position is None}
        self.places |= {x: (len(operands) + len(results) if self.scratch else 0, at) for x, at in offsets.items()}
        self._arguments = [operands.get(position, 0) for position in range(len(specs))]
        self._sizes = [*map(_bytes, present.values()), *map(_bytes, results), *[self.scratch] * bool(self.scratch)]
        self._written = [(operand, len(operands) + result) for operand, result in self.aliases.items()]
        self._replays: dict[int, replay.Replay] = {}
        self.key = self._digest()
        _KNOWN[self.key.encode()] = self

    def _digest(self) -> str:
        def located(array: Array) -> tuple[Any, ...]:
            memory = array.memory
            where = self.places.get(memory, memory.position), memory.zeroed, memory.shape
            return where, array.dtype, array.offset, array.shape, array.strides

        target, seed = self.plan.target, self.simulated and self.simulated.seed
        parts: list[Any] = [self.owner, self.vendor, seed, self._arguments, self._sizes]
        parts += [target and (target.name, target.architecture, target.multiprocessors)]
        for step in self.plan.steps:
            tensors = {name: located(array) for name, array in step.tensors.items()}
            parts.append((step.kernel.ir, step.kernel.schedule, tensors, step.sizes, step.scalars))
        parts += map(located, arrays_in(self.plan.results))
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]

    def prepare(self, ordinal: int = 0) -> replay.Replay:
        """Loads the kernels on a GPU, or on the CPU if there is no vendor, once."""
        if ordinal not in self._replays:
            gpu = None if self.vendor is None else devices.get(ordinal, self.vendor)
            if gpu is not None and gpu.target != self.plan.target:
                raise devices.DeviceError(f"{self.owner} was lowered for {self.plan.target}, and {gpu} is another kind")
            self._replays[ordinal] = replay.make(self.plan, _Buffers(self, gpu))
        return self._replays[ordinal]

    def run(self, frame: ffi.Frame) -> None:
        buffers = _current.buffers = ffi.buffers(frame)
        if len(buffers) != len(self._sizes):
            raise ValueError(f"{self.owner} takes {len(self._sizes)} buffers, and XLA gave it {len(buffers)}")
        if self.plan.target is not None and any(at % ALIGNMENT and size for at, size in zip(buffers, self._sizes)):
            raise ValueError(f"{self.owner}: XLA gave it a buffer that is not on a multiple of {ALIGNMENT} bytes")
        # In a loop, XLA may give slices of two arrays as an operand and the result that aliases it.
        apart = {old: new for old, new in self._written if buffers[old] != buffers[new] and self._sizes[old]}
        copies = [(buffers[new], buffers[old], self._sizes[old]) for old, new in apart.items()]
        addresses = [buffers[apart.get(number, number)] for number in self._arguments]
        if self.vendor is None:
            for copy in copies:
                ctypes.memmove(*copy)
            with simulation.entered(self.simulated), ffi.keeping_subnormals():
                self.prepare()(addresses, addresses, ())
        else:
            _current.stream = ffi.stream(frame)
            for copy in copies:
                devices.get(ffi.ordinal(frame), self.vendor).copy(_current.stream, *copy)
            self.prepare(ffi.ordinal(frame))(addresses, addresses, ())


class _Buffers(Place):
    """XLA has allocated everything already, so a tensor is only an address."""

    def __init__(self, laid: Laid, gpu: devices.Device | None) -> None:
        self.laid, self.device, self.address, self.stream = laid, gpu, int, lambda: _current.stream

    def allocator(self, memory: Memory) -> Callable[[], Any]:
        number, offset = self.laid.places[memory]
        return lambda: _current.buffers[number] + offset

    def view(self, tensor: Any, array: Array) -> Any:
        raise RuntimeError(f"{self.laid.owner}: a result under JAX must be a whole buffer, got {array}")


def _execute(frame: ffi.Frame) -> None:
    key = ffi.key(frame)
    if key not in _KNOWN:
        raise LookupError(
            f"Pantile's plan {key.decode()} is unknown in this process. A serialised program holds only the names of "
            "its plans, so lower the same function here before running it"
        )
    _KNOWN[key].run(frame)


HANDLER = ffi.handler(_execute)
