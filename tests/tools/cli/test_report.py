"""`pantile report`, on a pretend GPU whose failures are full of private details."""

import getpass
import json
import platform

import pytest

from pantile.bench.results import Row
from pantile.testing import timing
from pantile.tools.bench import run
from pantile.tools.cli import machine, main
from pantile.tools.verify import harness
from pantile.tools.verify.harness import Result

CARD = {"name": "Mock", "architecture": "gfx942", "multiprocessors": 304, "memory_bytes": 1, "target": "gfx942"}
LEAK = (
    "lovelace@engine.example.org: '/srv/Secret Plans/rocm/libhiprtc.so.6' failed on /data/private/kernels.py:7 "
    "in /tmp/torchinductor_lovelace/x, ~/hidden and ./near on ENGINE"
)
CLEAN = "<name>@<name>: 'libhiprtc.so.6' failed on kernels.py:7 in <path>, <path> and <path> on <name>"


@pytest.fixture
def report(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ROCM_PATH", "/srv/Secret Plans/rocm")
    monkeypatch.setattr(getpass, "getuser", lambda: "lovelace")
    monkeypatch.setattr(platform, "node", lambda: "engine.example.org")

    def call(*arguments, status):
        with pytest.raises(SystemExit) as stop:
            main(["report", *arguments])
        assert stop.value.code == status
        return json.loads((tmp_path / "pantile-report.json").read_text())

    return call


@pytest.fixture
def gpu(monkeypatch):
    """`sum` fails its check there, and everything else passes."""

    def verify(names, *, mode, jobs, **_):
        assert mode == "gpu" and jobs > 1
        for name in names:
            yield Result(name, "accuracy", "32/8", *(("failed", (), LEAK) if name == "sum" else ("passed",)))

    def steps(self, report, clock):
        for choice in self.cases:
            peers = dict.fromkeys(choice.peers, 2.0)
            report.rows.append(Row(choice.operator, "case", "rows", "memory", 1, 1, 1.0, 0, peers, {"Rival": LEAK}))
            yield str(choice)

    facts = {**machine.describe(), "gpus": [CARD]}
    monkeypatch.setattr(machine, "describe", lambda: facts)
    monkeypatch.setattr(machine, "why_no_gpu", lambda: None)
    monkeypatch.setattr(harness, "verify", verify)
    monkeypatch.setattr(timing, "CudaClock", object)
    monkeypatch.setattr(run.Run, "steps", steps)


def test_a_whole_report(report, gpu):
    data = report("add", "-j1", status=0)
    assert (data["format"], data["complete"], data["problem"]) == (1, True, None)
    assert data["machine"]["gpus"] == [CARD] and data["machine"]["targets"]["gfx942"]["toolchain"]
    assert (data["verify"]["level"], data["verify"]["passed"]) == ("full", 1)
    assert [(row["operator"], row["peers"]) for row in data["bench"]["rows"]] == [("add", {"PyTorch": 2.0})]


def test_failures_are_kept_without_names_or_paths_and_are_not_timed(report, gpu):
    data = report("add", "sum", status=1)
    assert [(r["case"], r["message"]) for r in data["verify"]["results"]] == [("32/8", ""), ("32/8", CLEAN)]
    assert [(row["operator"], row["problems"]) for row in data["bench"]["rows"]] == [("add", {"Rival": CLEAN})]
    assert report("sum", "--force", status=1)["bench"] is None


def test_a_benchmark_that_breaks_leaves_the_checks(report, gpu, monkeypatch):
    def broken():
        raise RuntimeError(LEAK)

    monkeypatch.setattr(timing, "CudaClock", broken)
    data = report("add", status=1)
    assert (data["complete"], data["problem"], data["verify"]["passed"]) == (False, f"RuntimeError: {CLEAN}", 1)


def test_without_a_gpu_it_describes_the_machine_and_never_overwrites(report, monkeypatch, tmp_path):
    monkeypatch.setattr(machine, "why_no_gpu", lambda: "no GPU was found")
    data = report(status=1)
    assert (data["complete"], data["problem"], data["verify"]) == (False, "no GPU was found", None)
    data["machine"].pop("processor")  # some have a slash in their names
    assert "/" not in json.dumps(data)
    (tmp_path / "pantile-report.json").write_text('"mine"')
    assert report(status=2) == "mine"
    assert [path.name for path in tmp_path.iterdir()] == ["pantile-report.json"]
