"""Times a call or a single launch beside its peers, as the benchmarks do."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from pantile.bench.results import OURS, describe
from pantile.ops._registry import Input, torch_peers
from pantile.runtime import frameworks
from pantile.runtime.kernel import Kernel
from pantile.runtime.recorder import Plan, Step
from pantile.testing import data, timing
from pantile.tools.bench.cases import as_job, time_case
from pantile.tools.calls import Call
from pantile.tools.profile import running
from pantile.tools.profile.findings import Job
from pantile.tools.profile.launches import Launch
from pantile.tools.tune.trials import Variant

_SAME_MATHS = 0.05  # the most that a peer's result may differ by, as a share of its norm


@dataclass(frozen=True)
class Stopwatch:
    clock: timing.Clock
    device: str

    def call(self, subject: Call, job: Job) -> None:
        benchmark = subject.benchmark
        torch.cuda.empty_cache()  # earlier graphs hold their memory until then
        if subject.entry is not None:
            row = time_case(subject.entry, benchmark, [*subject.peers], self.clock, self.device)
            job.seconds, job.spread, job.peers = row.seconds, row.spread, row.peers
            job.problems, job.error = row.problems, row.error
            return
        gradients, tensors = running.tensors(subject, self.device)
        ours = as_job(subject.function, benchmark)
        plain = replace(benchmark, case=replace(benchmark.case, options={}))
        peers = {
            name: lambda make=make: as_job(_by_position(make(), benchmark.case.options), plain)
            for name, make in _baselines(subject.peers, job).items()
        }
        self._compare(job, lambda: self._record(ours, gradients, tensors), ours, peers, gradients, tensors)

    def launch(self, launch: Launch, job: Job, formulas: Mapping[str, Callable[..., Any]]) -> None:
        if reason := why_not_alone(launch):
            job.error = reason
            return
        torch.cuda.empty_cache()
        try:
            alone = Alone(launch, self.device)
        except Exception as error:
            job.error = describe(error)
            return
        peers = {
            name: lambda make=make: _by_position(make(), launch.scalars)
            for name, make in _baselines(formulas, job).items()
        }
        record = partial(self._record, alone.variant, alone.rooms, {})
        self._compare(job, record, lambda **_: alone.outputs(), peers, (), alone.inputs)

    def _record(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> timing.Replay:
        return timing.record(self.clock, function, args, kwargs, brief=True)

    def _compare(
        self,
        job: Job,
        record: Callable[[], timing.Replay],
        ours: Callable[..., Any],
        peers: Mapping[str, Callable[..., Any]],
        args: Sequence[Any],
        tensors: Mapping[str, Any],
    ) -> None:
        def result(function: Callable[..., Any]) -> Any:
            return function(*args, **{name: timing.private_copy(tensor) for name, tensor in tensors.items()})

        try:
            replays = {OURS: record()}
            expected = result(ours) if peers else None
            for name, make in peers.items():
                try:
                    if problem := _difference(expected, result(peer := make())):
                        job.problems[name] = f"computes something else ({problem})"
                    else:
                        replays[name] = self._record(peer, args, tensors)
                except Exception as error:
                    job.problems[name] = f"failed ({describe(error)})"
            timings = timing.interleave(self.clock.rest, replays)
        except Exception as error:
            job.error = describe(error)
            return
        own = timings.pop(OURS)
        job.seconds, job.spread, job.peers = own.seconds, own.spread, {name: x.seconds for name, x in timings.items()}


def why_not_alone(launch: Launch) -> str | None:
    """Why making the launch again, with nothing before it, might hang or do other work."""
    program = launch.kernel.program
    if any(op.attrs.get("scope") == "system" for op in program.body.walk()):
        return "it works with other GPUs, so it cannot run alone"
    if launch.prints:
        return "it prints"
    if launch.unknown:
        return f"the values of {', '.join(launch.unknown)} are not known"
    for name in _state(launch):
        if launch.values[name].astype(np.float32).any():
            return f"it changes {name}, which steers it, so a second run would do other work"
    return None


def _state(launch: Launch) -> list[str]:
    """The tensors that steer it and that it changes, but for scratch in which it only stores and reads back."""
    program, arrays = launch.kernel.program, launch.step.tensors
    counters = {op.attrs["tensor"] for op in program.body.walk() if op.name in ("atomic", "atomic_global")}
    changed = [name for name in launch.values if program.tensors[name].writable]
    return [name for name in changed if name in counters or arrays[name].memory.position is not None]


class Alone:
    """A launch on tensors of its own: those that steer it as they were, and random values in the others."""

    def __init__(self, launch: Launch, device: str) -> None:
        self.rooms: list[torch.Tensor] = []
        self.inputs: dict[str, torch.Tensor] = {}
        params = launch.kernel.program.tensors
        arrays = {name: launch.apart(name) for name in launch.step.tensors}
        written = [array for name, array in arrays.items() if params[name].writable]
        for seed, (name, array) in enumerate(arrays.items()):
            if min(array.strides, default=0) < 0:
                raise ValueError(f"{name} has a negative stride, which no tensor on a GPU has")
            if params[name].writable and (name in _state(launch) or launch.step.tensors[name].memory.zeroed):
                array.memory.zeroed = True  # by each call, as the plan that it came from does
                continue
            room = data.random(Input(array.memory.shape), array.dtype, device, seed)
            view = data.view(room, array.shape, array.strides, array.offset)
            if name in launch.values and array.size:
                once = tuple(slice(None if stride else 1) for stride in array.strides)
                raw = torch.from_numpy(np.array(launch.values[name][once], order="C").reshape(-1).view(np.uint8))
                view[once].copy_(raw.view(room.dtype).reshape(view[once].shape))
            array.memory.position = len(self.rooms)
            self.rooms.append(room)
            if not params[name].writable:
                self.inputs[name] = view
        self.rooms = self.rooms or [torch.zeros(1, device=device)]
        step = Step(launch.kernel, arrays, launch.step.sizes, launch.scalars)
        plan = Plan(launch.kernel.target, steps=[step], results=written, written={array.memory for array in written})
        name = launch.kernel.name
        self.place = frameworks.common(name, [name], self.rooms[:1]).place(self.rooms[0].device, name)
        self.variant = Variant(plan, self.place)

    def outputs(self) -> tuple[Any, ...]:
        return self.variant(*map(timing.private_copy, self.rooms))


def _by_position(function: Callable[..., Any], settings: Mapping[str, Any]) -> Callable[..., Any]:
    """A peer takes the tensors in order, and by name those of the settings that it names."""
    try:
        named = {key: value for key, value in settings.items() if key in inspect.signature(function).parameters}
    except ValueError:  # a built-in function
        named = {}
    return lambda **tensors: function(*tensors.values(), **named)


def _baselines(formulas: Mapping[str, Callable[..., Any]], job: Job) -> dict[str, Callable[[], Callable[..., Any]]]:
    found: dict[str, Callable[[], Callable[..., Any]]] = {}
    for name, formula in formulas.items():

        def tuned(formula: Callable[..., Any] = formula) -> Callable[..., Any]:
            torch.compiler.reset()
            return torch.compile(formula, fullgraph=True, dynamic=False, mode="max-autotune-no-cudagraphs")

        if isinstance(formula, Kernel):  # torch.compile has nothing to add to it
            found[name] = torch_peers(formula)["PyTorch"]
            continue
        eager, compiled = torch_peers(formula).values()
        found |= {f"{name}, eager": eager, f"{name}, torch.compile": compiled}
        if job.work.product_flops:
            found[f"{name}, max-autotune"] = tuned
    return found


def _difference(ours: Any, theirs: Any) -> str | None:
    """How a peer's results differ from the first of ours, if by more than rounding would explain."""
    ours, theirs = (each if isinstance(each, tuple | list) else [each] for each in (ours, theirs))
    for a, b in zip(ours, theirs):
        if a is None:
            continue
        if not isinstance(b, torch.Tensor) or a.shape != b.shape:
            return f"its result is {list(b.shape) if isinstance(b, torch.Tensor) else b!r}, not {list(a.shape)}"
        a, b = (each.detach().float().nan_to_num(0.0, 0.0, 0.0) for each in (a, b))
        if (distance := float((a - b).norm())) > _SAME_MATHS * (size := float(max(a.norm(), b.norm()))):
            return f"the results differ by {distance / size:.0%} of their norm"
    return None
