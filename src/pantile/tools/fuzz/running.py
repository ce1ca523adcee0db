"""Runs a case on one target, and holds it to the interpreter."""

from __future__ import annotations

import traceback
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from pantile.backends import codegen, interpreter
from pantile.backends.checking import raise_failed_checks
from pantile.backends.simulation import Simulation, entered
from pantile.ir.errors import CompileError
from pantile.ir.program import Arguments
from pantile.ir.verifier import verify
from pantile.language.signature import batch_dim
from pantile.runtime.compiled import Compiled
from pantile.runtime.inspection import observe
from pantile.simulator import SimulationError
from pantile.targets import TARGETS
from pantile.testing import data
from pantile.tools.fuzz import emitted
from pantile.tools.fuzz.cases import Case, Placed, Tensor

GPU = "gpu"
"""Stands for this machine's first GPU, among the names of targets."""

EMITTED = "c++"
"""Stands likewise for the emitted C++, run on the CPU."""

UNSPLIT = "cannot be split"
_NO_SPLIT = {"k": 1}  # one part of any dimension, which also keeps the scheduler from splitting another
"""Most random loops do more than accumulate. After an error with these words, the program runs without its split."""

_LIMITS = {
    "bytes of shared memory": "shared memory",
    "elements, and the limit is": "elements in a thread",
    "instructions in a thread": "instructions in a thread",
}


@dataclass(frozen=True)
class Outcome:
    """`reason` is short, and the same for every case that one limit refuses or one fault breaks."""

    target: str
    status: Literal["agreed", "empty", "refused", "failed"]
    reason: str = ""
    detail: str = ""
    compiled: bool = False


class Trial:
    """The runs of one case, which share its trace and the interpreter's results."""

    def __init__(self, case: Case, device: str = "cuda") -> None:
        self.case, self.device = case, device
        self._kernel = case.kernel()
        self._expected: dict[str, Placed] | None = None

    def run(self, target: str, *, build: bool = False) -> Outcome:
        """With `build`, a simulated program also goes through the vendor's compiler."""
        try:
            placed = self.case.place()
            with observe() as launches:
                if target == GPU:
                    self._call_on_device(placed)
                else:
                    self._simulate(placed, target)
            launches = launches[len(launches) // 2 :] if self.case.listed else launches
            for compiled in launches if target != GPU else ():
                assert compiled.target is not None
                verify(compiled.lowered_program)
                source = codegen.emit(compiled.lowered_program, compiled.target)
                if target == EMITTED:
                    emitted.run(self.case, compiled.lowered_program, source, placed)
                elif build:
                    codegen.build(source, compiled.target)
            expected = self._interpreted(launches)
        except Exception as error:
            return classified(target, error)
        for tensor in self.case.tensors:
            if tensor.name in placed and (problem := _difference(tensor, placed[tensor.name], expected[tensor.name])):
                return Outcome(target, "failed", "wrong result", problem)
        if not launches:
            return Outcome(target, "empty")
        return Outcome(target, "agreed", compiled=build or target in (GPU, EMITTED))

    def _call(self, placed: Mapping[str, Placed], buffers: Mapping[str, Any], *, splits: bool = True) -> None:
        """The first members of lists have copies of the buffers."""
        arrays = {name: each.view(buffers[name]) for name, each in placed.items()}
        if self.case.listed:
            copies = {name: x.copy() if isinstance(x, np.ndarray) else x.clone() for name, x in buffers.items()}
            arrays = {name: [each.view(copies[name]), arrays[name]] for name, each in placed.items()}
        inputs = [arrays.get(x.name) for x in self.case.tensors if x.role != "output"]
        outputs = [arrays[x.name] for x in self.case.tensors if x.role == "output"]
        whole = replace(self.case.schedule, split=_NO_SPLIT)
        kernel = self._kernel if splits else self._kernel.using(lambda call: whole)  # which gets no copies either
        try:
            kernel(*inputs, *self.case.scalars.values(), out=tuple(outputs))
        except CompileError as error:
            if not splits or UNSPLIT not in error.message:
                raise
            self._call(placed, buffers, splits=False)

    def _simulate(self, placed: Mapping[str, Placed], target: str) -> None:
        """For EMITTED the launch is only queued, and there can be only one."""
        queue: list[Any] | None = [] if target == EMITTED else None
        with entered(Simulation(TARGETS[emitted.TARGET if target == EMITTED else target], self.case.seed, queue=queue)):
            self._call(placed, {name: each.buffer for name, each in placed.items()}, splits=target != EMITTED)

    def _call_on_device(self, placed: Mapping[str, Placed]) -> None:
        """Whole buffers travel as bytes, so that strides, alignment and what lies between elements are the same."""
        torch = data.import_torch()
        host = {name: torch.from_numpy(each.buffer.view(np.uint8)) for name, each in placed.items()}
        copies = {name: buffer.to(self.device, copy=True) for name, buffer in host.items()}
        typed = {name: copies[name].view(getattr(torch, each.buffer.dtype.name)) for name, each in placed.items()}
        self._call(placed, typed)
        for name, buffer in host.items():
            buffer.copy_(copies[name])
        raise_failed_checks()

    def _interpreted(self, launches: list[Compiled]) -> dict[str, Placed]:
        """A plain call on a CPU chooses its own tiles, so this runs the program that was traced with the schedule's."""
        if self._expected is None:
            case, placed = self.case, self.case.place()
            arrays = {name: each.view() for name, each in placed.items()}
            for x in case.tensors:
                if x.name in arrays and not x.is_written:
                    batch = [case.sizes[batch_dim(position)] for position in range(len(x.batch))]
                    arrays[x.name] = np.broadcast_to(arrays[x.name], (*batch, *case.shape(x)[len(batch) :]))
            for compiled in dict.fromkeys(each._whole or each for each in launches if each.name == self._kernel.name):
                verify(compiled.program)
                interpreter.run(compiled.program, Arguments(arrays, dict(case.sizes), dict(case.scalars)))
            self._expected = placed
        return self._expected


def classified(target: str, error: Exception) -> Outcome:
    if isinstance(error, CompileError) and error.location is not None:
        for words, reason in _LIMITS.items():
            if words in error.message:
                return Outcome(target, "refused", reason, str(error))
    frame = traceback.extract_tb(error.__traceback__)[-1]
    reason = f"{type(error).__name__} in {Path(frame.filename).name}:{frame.name}"
    if isinstance(error, SimulationError):
        reason = f"SimulationError: {error.kind}"
    return Outcome(target, "failed", reason, "".join(traceback.format_exception(error, limit=-4)))


def _difference(tensor: Tensor, found: Placed, expected: Placed) -> str | None:
    bits = f"u{tensor.dtype.bytes}"
    wrong = found.buffer.view(bits) != expected.buffer.view(bits)
    if wrong.any() and not tensor.settled and tensor.dtype.is_float:
        with np.errstate(invalid="ignore"):
            a, b = found.view().astype(np.float32), expected.view().astype(np.float32)
        found.view(wrong)[...] = (a != b) & ~(np.isnan(a) & np.isnan(b))
    if not wrong.any():
        return None
    places = np.argwhere(found.view(wrong))
    if not len(places):
        return f"memory beside {tensor.name} was written"
    at = tuple(places[0].tolist())
    values = f"{found.view()[at]} where the interpreter has {expected.view()[at]}"
    return f"{tensor.name} differs in {len(places)} of {found.view().size} elements, first at {list(at)}: {values}"
