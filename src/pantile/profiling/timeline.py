"""A timeline from inside kernels: what each warp role was doing, and on which line.

with timeline.record() as recorded:
    pt.ops.attention(q, k, v, causal=True)
print(recorded.summary())
recorded.save("attention.json")  # for ui.perfetto.dev
"""

from __future__ import annotations

import os
import sys
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from pantile import backends
from pantile.compiler.instrument.timeline import KINDS, TENSOR, Instrumented, instrument
from pantile.ir.dtypes import uint32
from pantile.ir.printer import show
from pantile.ir.program import Program
from pantile.profiling.timeline_events import Launch, Unit, read
from pantile.profiling.timeline_file import FORMAT, trace
from pantile.runtime import inspection, plans
from pantile.runtime.array import zeros
from pantile.runtime.compiled import Compiled
from pantile.runtime.frameworks import Place
from pantile.runtime.inspection import forget_plans
from pantile.runtime.recorder import Plan
from pantile.runtime.replay import Replay, make

__all__ = ["Timeline", "record"]

_RECORDING = threading.Lock()


@dataclass
class Timeline:
    """What `record` gives. It is filled in when the block ends.

    Attributes:
        launches: In the order in which they were made.
        unit: Of their times: "nanoseconds"; "cycles" if all were too brief to measure the clock's rate; or "steps" if
            they were simulated.
        notes: What is missing from it, and why.
    """

    launches: list[Launch] = field(default_factory=list)
    unit: Unit = "nanoseconds"
    notes: list[str] = field(default_factory=list)
    _finished: bool = False

    def __repr__(self) -> str:
        return self.summary() if self._finished else "<timeline that is being recorded>"

    def shares(self) -> dict[str, dict[str, dict[str, float]]]:
        """By kernel and role, the share of the recorded time that went to "copy", "wait", "product" and "other"."""
        self._check_finished()
        totals: dict[str, dict[str, dict[str, float]]] = defaultdict(dict)
        for launch in self.launches:
            for track in launch.tracks:
                times = totals[launch.name].setdefault(track.role, dict.fromkeys(KINDS, 0.0))
                for span in track.spans:
                    times[span.activity.kind] += span.end - span.start
        for times in (times for roles in totals.values() for times in roles.values()):
            whole = sum(times.values()) or 1.0
            times.update({kind: time / whole for kind, time in times.items()})
        return dict(totals)

    def summary(self) -> str:
        """The shares as a table, followed by the notes."""
        rows: list[tuple[str, ...]] = [("kernel", "role", *KINDS)]
        for name, roles in self.shares().items():
            rows += [(name, role, *(f"{times[kind]:.0%}" for kind in KINDS)) for role, times in roles.items()]
        first, second = (max(len(row[column]) for row in rows) for column in (0, 1))
        table = [f"{a:{first}}  {b:{second}}" + "".join(f"{x:>9}" for x in shares) for a, b, *shares in rows]
        return "\n".join([*(table if self.launches else []), *self.notes])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes it as Chrome trace JSON, which Perfetto opens. A file that is there is replaced."""
        self._check_finished()
        FORMAT.write(path, trace(self.launches, self.unit, self.notes))

    def _check_finished(self) -> None:
        if not self._finished:
            raise RuntimeError("a timeline can be read only after its `with timeline.record():` block has ended")


@contextmanager
def record(*, blocks: int = 4, events: int = 4096, launches: int = 64) -> Iterator[Timeline]:
    """Inside this block, kernels that any thread launches on a GPU or in the simulator record what they do.

    Each is compiled once more, with clock readings. The end of the block waits for the GPU.

    Args:
        blocks: How many blocks of each launch record, from the first.
        events: The most spans that are kept for each role of a block.
        launches: The most launches that are kept.
    """
    for name, value in (("blocks", blocks), ("events", events), ("launches", launches)):
        if type(value) is not int or value < 1:
            raise ValueError(f"record: {name} must be an integer of at least 1, got {value!r}")
    if not _RECORDING.acquire(blocking=False):
        raise RuntimeError("record: another timeline is being recorded")
    recorder, timeline = _Recorder(blocks, events, launches), Timeline()
    try:
        plans.interceptor = recorder.replay
        forget_plans()
        with inspection.observe() as launched:
            yield timeline
    finally:
        plans.interceptor, recorder.running = None, False
        forget_plans()
        _RECORDING.release()
    recorder.finish(timeline, launched)


class _Timed(Compiled):
    """A kernel with marks."""

    def __init__(self, plain: Compiled, blocks: int, events: int) -> None:
        super().__init__(plain.program, plain.schedule, plain.target)
        warps = plain.schedule.warps if plain.program.level == "tile" else None
        self.marks: Instrumented = instrument(plain.lowered_program, self._gpu, warps, blocks, events)

    @property
    def lowered_program(self) -> Program:
        return self.marks.program

    @cached_property
    def ir(self) -> str:
        """It names the machine code in the disk cache, so it must show the marks."""
        return show(self.lowered_program)


class _Recorder:
    def __init__(self, blocks: int, events: int, launches: int) -> None:
        self.blocks, self.events, self.launches = blocks, events, launches
        self.running = True
        self.timed: dict[Compiled, _Timed] = {}
        self.kept: list[tuple[_Timed, Place, Any]] = []
        self.dropped = 0

    def replay(self, plan: Plan, place: Place) -> Replay:
        """Gives each launch a tensor of its own for the marks, and holds on to those. Nothing waits for the GPU."""
        plan.depend_on(lambda: self.running)
        if not backends.find(plan.target).makes_machine_code:
            return make(plan, place)
        for kernel in {step.kernel for step in plan.steps} - self.timed.keys():
            self.timed[kernel] = _Timed(kernel, self.blocks, self.events)
        kernels = [self.timed[step.kernel] for step in plan.steps]
        arrays = [zeros([int(np.prod(kernel.marks.shape))], uint32) for kernel in kernels]
        steps = [
            step._replace(kernel=kernel, tensors={**step.tensors, TENSOR: array})
            for step, kernel, array in zip(plan.steps, kernels, arrays, strict=True)
        ]
        written = plan.written | {array.memory for array in arrays}
        run = make(replace(plan, steps=steps, written=written, results=[*plan.results, arrays]), place)

        def replay(tensors: Sequence[Any], addresses: Sequence[int], scalars: Sequence[Any]) -> tuple[Any, ...]:
            if place.device is not None and is_capturing():
                raise RuntimeError("record: a CUDA graph cannot be captured while a timeline is being recorded")
            *results, marks = run(tensors, addresses, scalars)
            for kernel, tensor in zip(kernels, marks, strict=True):
                if len(self.kept) < self.launches:
                    self.kept.append((kernel, place, tensor))
                else:
                    self.dropped += 1
            return tuple(results)

        return replay

    def finish(self, timeline: Timeline, launched: Sequence[Compiled]) -> None:
        simulated = [each for each in self.kept if each[1].device is None]
        kept = [each for each in self.kept if each[1].device is not None] or simulated
        found = [(kernel.marks, kernel._gpu.name, _fetch(tensor)) for kernel, _, tensor in kept]
        timeline.launches, timeline.unit = read(found, simulated=kept is simulated)
        notes, tracks = timeline.notes, [track for launch in timeline.launches for track in launch.tracks]
        if not kept:
            notes.append("No kernel was launched on a GPU or in `pt.simulate`, so nothing was recorded.")
        elif timeline.unit == "steps":
            notes.append("Simulated: a unit of time is one step of a block. It shows the order of events, not speed.")
        elif timeline.unit == "cycles":
            notes.append("The kernels were too brief to measure the clock's rate: a unit of time is one cycle.")
        if full := sum(track.overflowed for track in tracks):
            notes.append(f"{full} of {len(tracks)} tracks had over {self.events} spans, and stop there: raise events.")
        if self.dropped:
            notes.append(f"Launches after the first {self.launches} are left out ({self.dropped}): raise launches.")
        if simulated and kept is not simulated:
            notes.append(f"Simulated launches are left out ({len(simulated)}), as others ran on a GPU.")
        if missed := Counter(kernel.name for kernel in launched if not isinstance(kernel, _Timed)):
            notes.append(f"Not recorded, as they ran in the interpreter, on a TPU or under JAX: {', '.join(missed)}.")
        timeline._finished = True


def is_capturing() -> bool:
    """Whether PyTorch is recording a graph in this thread, when nothing may wait for the GPU."""
    torch = sys.modules.get("torch")
    return bool(torch and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def _fetch(tensor: Any) -> Any:
    """The marks, once their launch has ended on whichever stream it took."""
    if isinstance(tensor, np.ndarray):
        return tensor
    import torch

    if tensor.is_cuda:
        torch.cuda.synchronize(tensor.device)
    return tensor.view(torch.int32).cpu().numpy().view(np.uint32)
