"""A graph on the CPU: PyTorch's operations are taped, and a replay does them again on the same memory."""

import contextlib
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from pantile.testing import timing
from pantile.testing.audit import tensors_in


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.nodes, self.paused = [], False

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if not (self.paused or function.is_view or "empty" in function.__name__):
            self.nodes.append((partial(function, *args, **kwargs or {}), tensors_in(result)))
        return result

    def replay(self):
        for function, outputs in self.nodes:
            for y, found in zip(outputs, tensors_in(function()), strict=True):
                if y.data_ptr() != found.data_ptr():
                    kept = [size if stride else 1 for size, stride in zip(y.shape, y.stride())]
                    with torch.inference_mode():
                        y.data.as_strided(kept, y.stride()).copy_(found.data[tuple(map(slice, kept))])


class TapeClock:
    """An operation takes `cost` seconds."""

    device, cost = torch.device("cpu"), 1e-5

    def __init__(self):
        self.tape, self.replays = None, 0

    def capture(self, jobs):
        jobs[0](), jobs[-1]()
        self.tape = tape = Tape()
        with tape:
            for job in jobs:
                job()
        self.tape = None

        def replay():
            self.replays += 1
            with torch.no_grad():
                tape.replay()
            return 1e-9 + self.cost * len(tape.nodes)

        return replay

    def rest(self):
        pass

    wait = rest

    @property
    def capturing(self):
        return self.tape is not None

    @contextlib.contextmanager
    def aside(self, joined):
        """Work on another stream is in a graph only if that stream is joined to it."""
        if self.tape and not joined:
            self.tape.paused = True
        yield
        if self.tape:
            self.tape.paused = False

    def whole(self, function, gradients=True):
        """For work that PyTorch does not see, such as the interpreter's: a call is one operation."""

        def call(*args, **kwargs):
            with _disable_current_modes(), torch.set_grad_enabled(gradients):
                result = function(*args, **kwargs)
            if self.tape:
                self.tape.nodes.append((partial(call, *args, **kwargs), tensors_in(result)))
            return result

        return call


class StreamClock(timing.CudaClock):
    """The real one, with the same extras."""

    def __init__(self):
        super().__init__()
        self.side = torch.cuda.Stream()

    @property
    def capturing(self):
        return torch.cuda.is_current_stream_capturing()

    @contextlib.contextmanager
    def aside(self, joined):
        main, orderly = torch.cuda.current_stream(), joined or not self.capturing
        if orderly:
            self.side.wait_stream(main)
        with torch.cuda.stream(self.side):
            yield
        if orderly:
            main.wait_stream(self.side)


@pytest.fixture
def tape_clock(monkeypatch):
    """Small inputs get two copies, and go through them twice."""
    monkeypatch.setattr(timing, "ROUNDS", 1)
    monkeypatch.setattr(timing, "MOST_CALLS", 4)
    monkeypatch.setattr(timing, "rotation", lambda args, kwargs: [timing._copies(args, kwargs) for _ in range(2)])
    return TapeClock()


@pytest.fixture(params=["tape", pytest.param("graph", marks=pytest.mark.gpu)])
def clock(request):
    return request.getfixturevalue("tape_clock") if request.param == "tape" else StreamClock()
