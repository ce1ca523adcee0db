"""A GPU for the tuner to work on: the simulator gives the results, and a function of the schedules gives the times."""

import contextlib
import itertools
import json

import pytest

import pantile as pt
from pantile.runtime import tuned
from pantile.runtime.operator import REGISTRY
from pantile.targets import TARGETS
from pantile.testing import timing
from pantile.tools import pool
from pantile.tools.tune import api


class Clock:
    """A launch takes `cost(schedule)` microseconds, times the next of `noise`."""

    def __init__(self):
        self.cost, self.noise, self.captured = (lambda schedule: 10), itertools.repeat(1), []

    def capture(self, jobs):
        schedules = [step.kernel.schedule for step in jobs[0].func.plan.steps]
        self.captured += schedules
        return lambda: len(jobs) * sum(map(self.cost, schedules)) * next(self.noise) * 1e-6

    def rest(self):
        pass


class File:
    def __init__(self, path):
        self.path = path

    @property
    def entries(self):
        return json.loads(self.path.read_text())["entries"]

    def write(self, content):
        """As another process would leave it for a new one to find."""
        self.path.write_text(content if isinstance(content, str) else json.dumps({"format": 1, "entries": content}))
        self.forget()

    def forget(self):
        tuned.table.cache_clear()
        for operator in REGISTRY.values():
            operator.forget()


@pytest.fixture
def file(tmp_path, monkeypatch):
    made = File(tmp_path / "tuned.json")
    monkeypatch.setenv("PANTILE_TUNING_FILE", str(made.path))
    yield made
    made.forget()


@pytest.fixture
def clock(file, monkeypatch):
    made = Clock()
    monkeypatch.setattr(api, "_gpu", lambda tensors: contextlib.nullcontext((TARGETS["sm_90a"], "a card", made)))
    monkeypatch.setattr(pool, "cores", lambda most=1: 1)
    monkeypatch.setattr(timing, "MOST_CALLS", 2)
    with pt.simulate("sm_90a"):
        yield made
