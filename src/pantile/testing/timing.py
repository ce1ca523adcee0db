"""Timing on a GPU: inputs that L2 cannot serve, CUDA graphs replayed in turn, and a median."""

from __future__ import annotations

import contextlib
import math
import statistics
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch

from pantile.testing.audit import Auditable, Refused, audit, tensors_in

__all__ = ["Refused", "Timing", "benchmark"]

ROTATION_BYTES = 200 << 20
"""More than this passes through L2 between two reads of one input."""

ROUNDS = 7
REST = 0.005  # seconds between replays: without it, one implementation's heat slows the next
REPLAY_SECONDS = 0.002  # long enough to hide the few microseconds that a graph takes to start
BRIEF_SECONDS = 0.05  # of a replay that must not take long. It is far above REPLAY_SECONDS, so it has one lap
MOST_CALLS = 256  # in one graph, which bounds the host time of capturing it

Job = Callable[[], object]
Replay = Callable[[], float]
Arguments = tuple[list[Any], dict[str, Any]]

_FAILED: list[Any] = []
"""Graphs whose capture failed. PyTorch's allocators may still point at them, so they are never freed."""


@dataclass(frozen=True)
class Timing:
    """Seconds of GPU time for one call, in each replay."""

    samples: tuple[float, ...]

    @property
    def seconds(self) -> float:
        """The median."""
        return statistics.median(self.samples)

    @property
    def spread(self) -> float:
        """The range of the samples, as a share of the median."""
        return (max(self.samples) - min(self.samples)) / self.seconds


class Clock(Protocol):
    """All that timing needs from a device."""

    def rest(self) -> None:
        """Lets the device idle for a moment."""

    def capture(self, jobs: Sequence[Job]) -> Replay:
        """Records the jobs. The result runs them from a cold L2, and returns the seconds that they took."""


class CudaClock:
    """CUDA graphs and events, on PyTorch's current device."""

    def __init__(self) -> None:
        if not torch.cuda.is_available():
            raise RuntimeError("timing needs a GPU, and PyTorch finds none")
        self.device = torch.device("cuda", torch.cuda.current_device())
        self._stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        self._sweep = torch.ones(ROTATION_BYTES // 2, dtype=torch.float32, device="cuda")

    def capture(self, jobs: Sequence[Job]) -> Replay:
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            for job in (jobs[0], jobs[-1]):  # compiling, tuning and making handles cannot be captured
                job()
            torch.cuda.synchronize()
            graph = self._graph(jobs)
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]

        def replay() -> float:
            # The sweep flushes L2, and keeps the GPU busy while the host is still submitting the graph.
            self._sweep.sum()
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            return float(start.elapsed_time(end)) / 1e3

        return replay

    def rest(self) -> None:
        time.sleep(REST)

    def wait(self) -> None:
        torch.cuda.synchronize()

    def _graph(self, jobs: Sequence[Job]) -> torch.cuda.CUDAGraph:
        graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
        graph.capture_begin(pool=pool)
        try:
            for job in jobs:
                job()
        except BaseException:
            with contextlib.suppress(RuntimeError):  # the job's own error says more
                self._end(graph, pool)
            raise
        self._end(graph, pool)
        return graph

    def _end(self, graph: torch.cuda.CUDAGraph, pool: Any) -> None:
        try:
            graph.capture_end()
        except RuntimeError as error:
            _FAILED.append(graph)
            self._recover(pool)
            if "unjoined" in str(error).lower():
                raise Refused("it works on a stream that it does not join, so that work cannot be timed") from error
            raise

    def _recover(self, pool: Any) -> None:
        """PyTorch 2.11 stops short when a capture fails to end, which would spoil the cases that follow."""
        with contextlib.suppress(RuntimeError, AttributeError):  # later versions have done this, and say so
            torch._C._cuda_endAllocateToPool(self.device.index, pool)  # or the allocator frees nothing again
            torch._C._cuda_releasePool(self.device.index, pool)
        with contextlib.suppress(RuntimeError):  # after a fault on the GPU nothing works, and the caller hears of that
            graph = torch.cuda.CUDAGraph()  # only a capture that ends well lets the generator draw outside one again
            graph.capture_begin()
            try:
                self._sweep[:1].fill_(1.0)
            finally:
                graph.capture_end()


def private_copy(value: Any) -> Any:
    """A tensor with the same values, strides and alignment, in memory of its own."""
    if not isinstance(value, torch.Tensor) or value.numel() == 0:
        return value
    lead = int(value.storage_offset()) % 16
    span = lead + 1 + sum((size - 1) * stride for size, stride in zip(value.shape, value.stride(), strict=True))
    memory = value.detach().as_strided((span,), (1,), value.storage_offset() - lead).clone()
    return memory.as_strided(value.shape, value.stride(), lead).requires_grad_(value.requires_grad)


def rotation(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Arguments]:
    """Sets of arguments to go through in turn. The copies are private because some functions overwrite their inputs.

    Inputs too small to fill the rotation in MOST_CALLS calls are each read once a replay, and replays start cold.
    """
    size = sum(x.numel() * x.element_size() for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor))
    copies = min(ROTATION_BYTES // size + 1, MOST_CALLS) if size else 1
    return [_copies(args, kwargs) for _ in range(copies)]


def _copies(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
    return [*map(private_copy, args)], {name: private_copy(value) for name, value in kwargs.items()}


@dataclass(frozen=True, eq=False)
class Recording:
    """Captured calls of a function. Calling it replays them, and gives seconds a call.

    Attributes:
        given: The caller's arguments, which are never written.
        last: The copies of them that the last call takes.
        laps: How many of the calls take those.
        returned: The tensors in the last call's result. Each replay should write them anew.
    """

    replay: Replay
    function: Callable[..., Any]
    given: Arguments
    last: Arguments
    laps: int
    returned: list[torch.Tensor]

    def __call__(self) -> float:
        return self.replay()

    def copies(self) -> Arguments:
        return _copies(*self.given)


def record(
    clock: Clock, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], *, brief: bool = False
) -> Recording:
    """Captures calls on rotating copies of the tensors. The result replays them, and gives seconds a call.

    With `brief`, a slow function gets fewer copies. It reads each once a replay, and replays start cold.
    """
    sets = rotation(args, kwargs)
    jobs: list[Job] = [partial(function, *values, **named) for values, named in sets]
    if brief and len(jobs) > 1:
        kept = math.ceil(BRIEF_SECONDS / max(clock.capture(jobs[:1])(), 1e-6))
        sets, jobs = sets[:kept], jobs[:kept]
    returned: list[torch.Tensor] = []

    def last() -> object:
        # Every other result is freed at once, and the next call gets its memory. Keeping it would change the time.
        returned.clear()
        result = jobs[-1]()
        returned.extend(tensor.detach() for tensor in tensors_in(result))
        return result

    replay, laps = _in_laps(clock, jobs, last)
    return Recording(replay, function, (list(args), dict(kwargs)), sets[-1], laps, returned)


def capture(clock: Clock, jobs: list[Job]) -> Replay:
    """Captures as many laps of the jobs as make a replay long enough. The result gives seconds a job."""
    return _in_laps(clock, jobs, jobs[-1])[0]


def _in_laps(clock: Clock, jobs: list[Job], last: Job) -> tuple[Replay, int]:
    """`last` stands in for the last job of the last lap."""
    pilot = clock.capture([*jobs[:-1], last])
    pilot()  # a graph's first replay also uploads it
    laps = min(math.ceil(REPLAY_SECONDS / max(pilot(), 1e-6)), MOST_CALLS // len(jobs))
    replay = clock.capture([*(jobs * laps)[:-1], last]) if laps > 1 else pilot
    replay()
    return lambda: replay() / (len(jobs) * laps), laps  # naming `jobs` keeps the graph's inputs alive


def interleave(rest: Callable[[], None], replays: Mapping[str, Replay]) -> dict[str, Timing]:
    """Times the replays in turn, each after a rest, starting with another one each round."""
    names = list(replays)
    samples: dict[str, list[float]] = {name: [] for name in names}
    for lap in range(ROUNDS):
        for place in range(len(names)):
            name = names[(lap + place) % len(names)]
            rest()
            samples[name].append(replays[name]())
    return {name: Timing(tuple(times)) for name, times in samples.items()}


def benchmark(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Timing:
    """The GPU time of `function(*args, **kwargs)`, without the host's share.

    Tensor arguments are copied, and the copies rotate through more than 200 MB so that L2 does not serve them.
    The calls are captured in a CUDA graph, which is replayed seven times with a short rest between. Then the
    graph is audited: it must write what the function returns, and follow a change of its arguments. What may be on
    purpose, such as an output that is written only in part, is a RuntimeWarning.

    Args:
        function: Anything that can be captured in a CUDA graph: a kernel, an operator, a PyTorch function.
        *args: Its arguments. Tensors must be PyTorch's and on the GPU. They are never written.
        **kwargs: The same.

    Returns:
        A `Timing`, whose `seconds` is the median time of one call.

    Raises:
        RuntimeError: There is no GPU. Or, as `Refused`, the function leaves its output unwritten, returns a cached
            result, or works on a stream that it does not join.
    """
    if not callable(function):
        raise TypeError(f"benchmark: function must be callable, got {type(function).__name__}")
    clock = CudaClock()
    here = torch.device("cuda", torch.cuda.current_device())
    for name, value in (*enumerate(args), *kwargs.items()):
        if hasattr(value, "shape") and hasattr(value, "dtype") and value.shape and value.device != here:
            raise ValueError(f"benchmark: argument {name} must be a tensor on {here}, got one on {value.device}")
    return _audited(clock, function, args, kwargs)


def _audited(clock: Clock, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Timing:
    recording = record(clock, function, args, kwargs)
    timing = interleave(clock.rest, {"": recording})[""]
    try:
        findings = list(audit(clock, recording)) if isinstance(clock, Auditable) else []
    except Exception as error:  # such as too little memory for more copies: the time may still be sound
        warnings.warn(f"benchmark: the audit did not finish ({error})", RuntimeWarning, stacklevel=3)
        return timing
    for finding in findings:
        if finding.certain:
            raise Refused(f"benchmark: the function is refused, since {finding.text}")
    for finding in findings[:1]:
        warnings.warn(f"benchmark: {finding.text}", RuntimeWarning, stacklevel=3)
    return timing
