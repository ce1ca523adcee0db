"""`pantile profile` in a folder of its own, with or without a pretend GPU."""

import json
import sys
from functools import partial

import pytest

from pantile.backends import device
from pantile.runtime.inspection import observe
from pantile.tools.cli import machine, main

KERNELS = """
import sys

import numpy as np

import pantile as pt


def twice(x):
    return x + x


@pt.kernel("m n -> m n")
def double(x, y):
    m, n = pt.tile("m n")
    y[m, n] = twice(x[m, n])


@pt.kernel("m 32 32 -> m 32 32", threads=32)
def flip(x, y):
    b, i = pt.index("m"), pt.thread.id()
    staged = pt.thread.shared((32, 32), x.dtype)
    for j in range(32):
        staged[j, i] = x[b, i, j]  # a sector a lane
    pt.thread.barrier()
    for j in range(32):
        y[b, i, j] = staged[i, j]  # a bank for all


@pt.kernel("m n, g -> g n")
def take(x, rows, y, factor: float):
    g, n = pt.index("g"), pt.tile("n")
    y[g, n] = x[rows[g], n] * factor


def formula(x):
    return 2 * x


def wrong(x):
    return 3 * x


def taken(x, rows, factor):
    return x[rows.long()] * factor


if __name__ == "__main__":
    import torch

    print("given", sys.argv[1:])
    for rows in (64, 64, 128):
        assert (double(torch.ones(rows, 64)) == 2).all()
    assert take(torch.arange(8.0)[:, None].repeat(1, 64), torch.tensor([5, 2], dtype=torch.int32), 0.5)[0, 0] == 2.5
    sys.exit(int(sys.argv[-1]) if sys.argv[1:] else 0)
"""


@pytest.fixture
def profile(tmp_path, monkeypatch, capsys):
    """Gives the JSON if that is asked for, and otherwise what was printed. `kernels.py` is in the folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(device, "devices", list)
    monkeypatch.setattr(machine, "why_no_gpu", lambda: "no GPU was found")
    (tmp_path / "kernels.py").write_text(KERNELS)

    def call(*words, status=0):
        with pytest.raises(SystemExit) as stop:
            main(["profile", *map(str, words)])
        output = capsys.readouterr()
        assert stop.value.code == status, output.out + output.err
        return json.loads(output.out) if "--json" in words else output.out + output.err

    return call


class Clock:
    """A call takes 10 µs for each of Pantile's launches in it, and 30 µs if there is none."""

    def capture(self, jobs):
        with observe() as launches:
            jobs[0]()
        return lambda: len(jobs) * (len(launches) * 10e-6 or 30e-6)

    def rest(self):
        pass


@pytest.fixture
def timed(profile, monkeypatch):
    """The same, with that clock. The ceilings come to 4 GB/s and 1.8 GFLOP/s, and torch.compile changes nothing."""
    import torch

    from pantile.testing import timing
    from pantile.tools.bench import roofs

    monkeypatch.setattr(machine, "why_no_gpu", lambda: None)
    monkeypatch.setattr("pantile.tools.cli.profile.DEVICE", "cpu")
    monkeypatch.setattr(timing, "CudaClock", Clock)
    monkeypatch.setattr(timing, "ROTATION_BYTES", 2000)
    monkeypatch.setattr(roofs, "measure_roofs", partial(roofs.measure_roofs, elements=10_000, side=30))
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    monkeypatch.setattr(torch.compiler, "reset", lambda: None)
    return profile
