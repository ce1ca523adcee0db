"""The benchmark, from the command line down, on CPU tensors and a clock that counts Pantile's launches."""

import dataclasses
import json
import os
from functools import partial

import pytest
import torch

from pantile.bench import latency, roofs, run, warm
from pantile.bench.cases import as_job, make_gradients, time_case
from pantile.bench.results import Report, Roofs, Row
from pantile.bench.selection import select
from pantile.cli import machine, main
from pantile.ops import _registry
from pantile.ops._registry import Benchmark, Case, entries
from pantile.runtime.inspection import observe
from pantile.testing import timing
from pantile.testing.data import make_inputs

CASE = Case("8 x 64", {"x": (8, 64), "weight": (64,)})
FORWARD = Benchmark(CASE, flops=1, bytes=2000, quick=True)
BOTH = Benchmark(CASE, flops=1, bytes=5000, backward=True)


class FakeClock:
    """A call takes 1 ms if it runs Pantile's kernels, and 3 ms if not."""

    def capture(self, jobs):
        with observe() as launches:
            jobs[0]()
        return lambda: len(jobs) * (1e-3 if launches else 3e-3)

    def rest(self):
        pass


def absent():
    raise ImportError("No module named 'rival'")


def broken():
    return lambda **_: 1 / 0


@pytest.fixture
def entry(monkeypatch):
    monkeypatch.setattr(timing, "ROTATION_BYTES", 2000)
    (real,) = entries(["rms_norm"])
    peers = {"PyTorch": real.peers["PyTorch"], "Absent": absent, "Broken": broken}
    return dataclasses.replace(real, benchmarks=[FORWARD, BOTH], peers=peers)


@pytest.fixture
def command(entry, monkeypatch, capsys):
    """`pantile bench` on a pretend GPU."""
    monkeypatch.setattr(_registry, "_all", lambda: {entry.name: entry})
    monkeypatch.setattr(machine, "why_no_gpu", lambda: None)
    monkeypatch.setattr(timing, "CudaClock", FakeClock)
    monkeypatch.setattr(run, "Run", partial(run.Run, device="cpu"))
    monkeypatch.setattr(run, "measure_roofs", partial(roofs.measure_roofs, elements=5000, side=30))

    def call(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(["bench", "-j1", *map(str, arguments)])
        return stop.value.code, capsys.readouterr().out

    return call


@pytest.mark.parametrize("job", [FORWARD, BOTH], ids=["forward", "backward"])
def test_peers_that_are_missing_or_fail_are_reported(entry, job):
    row = time_case(entry, job, list(entry.peers), FakeClock(), "cpu")
    assert (row.error, row.fastest_peer, row.ratio) == (None, "PyTorch", pytest.approx(3))
    assert row.problems == {
        "Absent": "not installed (No module named 'rival')",
        "Broken": "failed (ZeroDivisionError: division by zero)",
    }


def test_a_wrong_result_is_never_timed(entry):
    wrong = dataclasses.replace(entry, function=lambda x, weight: entry.function(x, weight) * 1.1)
    row = time_case(wrong, FORWARD, ["PyTorch"], None, "cpu")
    assert row.error.startswith("wrong result: output")
    assert (row.seconds, row.ratio, row.peers) == (None, None, {})


@pytest.mark.parametrize(("healthy", "culprit"), [(0, "Pantile"), (1, "PyTorch")])
def test_a_contender_that_faults_in_a_worker_is_not_run_again(entry, monkeypatch, healthy, culprit):
    waits = iter(range(healthy))

    def wait(device):
        if next(waits, None) is None:
            raise RuntimeError("an illegal memory access")

    monkeypatch.setattr(_registry, "_all", lambda: {entry.name: entry})
    monkeypatch.setattr(warm, "_wait", wait)
    faults, usable = warm._run_once(select(), "cpu", 0)
    assert (list(faults), usable) == ([culprit], False)
    row = time_case(entry, FORWARD, ["PyTorch"], FakeClock(), "cpu", faults)
    assert "illegal memory access" in (row.problems["PyTorch"] if healthy else row.error)
    assert (row.peers, row.seconds is not None) == ({}, bool(healthy))


def test_a_backward_job_gives_every_gradient(entry):
    tensors = make_inputs(CASE, "cpu")
    gradients = as_job(entry.function, BOTH)(*make_gradients(entry, BOTH, tensors), **tensors)
    assert [gradient.shape for gradient in gradients] == [(8, 64), (64,)]


def test_means_use_the_fastest_peer_and_count_what_is_missing():
    row = partial(Row, "op", "case", "rows", "memory", 1, 8)
    rows = [row(1.0, peers={"a": 8.0, "b": 9.0}), row(2.0, peers={"a": 5.0, "b": 1.0}), row(error="wrong")]
    report = Report({}, Roofs(bandwidth=16.0), rows)
    data = report.to_json()
    assert data["means"] == {"rows": {"geometric": pytest.approx(2), "lowest": 0.5, "cases": 2, "missing": 1}}
    assert [(each["fastest_peer"], each["share"]) for each in data["rows"]] == [("a", 0.5), ("b", 0.25), (None, None)]
    assert report.failed


def test_a_whole_run(command, tmp_path):
    status, text = command("--output", tmp_path / "run.json")
    data = json.loads((tmp_path / "run.json").read_text())
    assert (status, data["format"], data["complete"]) == (0, 1, True)
    assert data["machine"]["packages"]["torch"].startswith(torch.__version__.partition("+")[0])
    assert data["roofs"] == {"bandwidth": pytest.approx(2e7), "flops": pytest.approx(1.8e7), "problems": {}}
    assert [row["share"] for row in data["rows"]] == pytest.approx([0.1, 0.25])
    assert "geometric mean 3.000, lowest 3.000, over 2 cases" in text
    assert "Absent: not installed" in text
    assert command("--output", tmp_path / "run.json")[0] == 2


def test_filters(command):
    (row,) = json.loads(command("rms_norm", "-k", "backward", "-p", "pytorch", "--json")[1])["rows"]
    assert (row["case"], list(row["peers"]), row["problems"]) == (BOTH.name, ["PyTorch"], {})
    (row,) = json.loads(command("--quick", "-p", "none", "--json")[1])["rows"]
    assert (row["case"], row["ratio"]) == (FORWARD.name, None)


def test_an_interrupted_run_leaves_what_it_measured(command, monkeypatch, tmp_path):
    def stop_at_backward(entry, job, *rest):
        if job.backward:
            raise KeyboardInterrupt
        return time_case(entry, job, *rest)

    monkeypatch.setattr(run, "time_case", stop_at_backward)
    assert command("-o", tmp_path / "run.json")[0] == 130
    data = json.loads((tmp_path / "run.json").read_text())
    assert ([row["case"] for row in data["rows"]], data["complete"]) == ([FORWARD.name], False)


def test_host_time_and_first_call(command, monkeypatch):
    monkeypatch.setattr(latency, "host_time", partial(latency.host_time, rounds=3, calls=2))
    status, text = command("--no-speed", "--host", "--first-call", "--json")
    data = json.loads(text)
    assert (status, data["rows"], data["problems"]) == (0, [], {})
    assert min(data["host_time"].values()) > 0
    (call,) = data["first_calls"]
    assert call["case"] == FORWARD.name
    assert min(call["empty_cache"], call["warm_cache"], call["importing"]) > 0


def test_workers_leave_compiled_code_but_not_their_tuning():
    (choice, *_) = select(["sum"], ["4 x 2048"], ["PyTorch"])
    before = dict(os.environ)
    with warm.private_inductor_cache() as cache:
        assert os.environ["TORCHINDUCTOR_CACHE_DIR"] == str(cache)
        for name in ("kernel.py", "kernel.best_config"):
            (cache / name).touch()
        assert list(warm.warm([choice], "cpu", 1, cache)) == [(choice, {})]
        assert [path.name for path in cache.glob("kernel.*")] == ["kernel.py"]
    assert dict(os.environ) == before
