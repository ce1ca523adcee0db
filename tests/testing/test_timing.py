"""The timing method, on a clock that charges each call a set price."""

import pytest
import torch

from pantile.testing import benchmark, timing


class Meter:
    """Runs a job when it is captured, and charges it what it returned."""

    def __init__(self):
        self.events = []

    def capture(self, jobs):
        seconds = sum(job() for job in jobs)
        return lambda: seconds

    def rest(self):
        self.events.append("rest")


def recorded(monkeypatch, rotation, price, *args, **kwargs):
    """The seconds a call, and the arguments of each call in the graph that is timed."""
    monkeypatch.setattr(timing, "ROTATION_BYTES", rotation)
    calls, clock = [], Meter()
    capture = clock.capture
    clock.capture = lambda jobs: calls.clear() or capture(jobs)
    replay = timing.record(clock, lambda *a, **k: calls.append((*a, *k.values())) or price, args, kwargs)
    return replay(), calls


@pytest.mark.parametrize("price", [2e-6, 1e-4, 0.1])
def test_more_than_the_rotation_passes_before_an_input_returns(monkeypatch, price):
    x, y = torch.randn(100), torch.randn(150)
    seconds, calls = recorded(monkeypatch, 10_000, price, x, 3, y=y)
    assert seconds == pytest.approx(price)
    addresses = [(a.data_ptr(), b.data_ptr()) for a, _, b in calls]
    assert len(set(addresses)) == 11
    assert addresses == addresses[:11] * (len(calls) // 11)
    assert all(torch.equal(a, x) and n == 3 and torch.equal(b, y) and a is not x for a, n, b in calls)
    assert len(calls) <= timing.MOST_CALLS
    assert len(calls) * price >= timing.REPLAY_SECONDS or len(calls) > timing.MOST_CALLS - 11


def test_tiny_inputs_are_read_once_a_replay(monkeypatch):
    _, calls = recorded(monkeypatch, 1 << 30, 2e-6, torch.randn(4))
    assert len({x.data_ptr() for (x,) in calls}) == len(calls) == timing.MOST_CALLS


@pytest.mark.parametrize(
    "view", [lambda x: x.T, lambda x: x[1:, 3:20:2], lambda x: x[2].expand(5, 24), lambda x: x[0, 1]]
)
def test_copies_keep_strides_and_alignment(monkeypatch, view):
    x = view(torch.randn(8, 24, requires_grad=True))
    (copy,) = recorded(monkeypatch, 1, 1.0, x)[1][0]
    assert torch.equal(copy, x)
    assert (copy.stride(), copy.data_ptr() % 16, copy.requires_grad) == (x.stride(), x.data_ptr() % 16, True)


def test_replays_are_interleaved_with_a_rest_and_the_median_ignores_outliers():
    clock, noisy = Meter(), iter([9.0, 1.0, 1.0, 0.1, 1.0, 9.0, 1.0])
    replays = {"a": lambda: clock.events.append("a") or next(noisy), "b": lambda: clock.events.append("b") or 2.0}
    timings = timing.interleave(clock.rest, replays)
    assert {name: (t.seconds, len(t.samples)) for name, t in timings.items()} == {"a": (1.0, 7), "b": (2.0, 7)}
    assert clock.events[::2] == ["rest"] * 14
    assert clock.events[1:8:2] == ["a", "b", "b", "a"]


def test_without_a_gpu_nothing_is_timed(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(RuntimeError, match="needs a GPU"):
        benchmark(torch.neg, torch.ones(4))


@pytest.mark.gpu
def test_time_grows_with_the_work():
    small, large = (benchmark(torch.neg, torch.randn(n, device="cuda")).seconds for n in (1 << 25, 1 << 27))
    assert 3 < large / small < 5
    with pytest.raises(ValueError, match="argument 0 must be a tensor on cuda"):
        benchmark(torch.neg, torch.ones(4))
