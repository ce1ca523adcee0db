"""The benchmark, from the command line down, on CPU tensors and a clock that counts Pantile's launches."""

import dataclasses
import json
import os
import time
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from pantile.bench.results import Report, Roofs, Row, TrainingStep
from pantile.bench.training import Training
from pantile.ops import _registry
from pantile.ops._registry import Benchmark, Case, Prepared, entries
from pantile.runtime.inspection import observe
from pantile.testing import timing
from pantile.testing.data import make_inputs
from pantile.tools import pool
from pantile.tools.bench import first_call, latency, overlap, roofs, run, sweep, warm
from pantile.tools.bench.cases import as_job, make_gradients, time_case
from pantile.tools.bench.selection import select
from pantile.tools.cli import machine, main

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


def drawn(random):
    rows = random.randint(1, 9)
    return Benchmark(Case(f"{rows} x 64", {"x": (rows, 64), "weight": (64,)}), rows, 1, peers=("PyTorch",))


def absent():
    raise ImportError("No module named 'rival'")


def broken():
    return lambda **_: 1 / 0


@pytest.fixture
def entry(monkeypatch):
    monkeypatch.setattr(timing, "ROTATION_BYTES", 2000)
    (real,) = entries(["rms_norm"])
    peers = {"PyTorch": real.peers["PyTorch"], "Absent": absent, "Broken": broken}
    return dataclasses.replace(real, benchmarks=[FORWARD, BOTH], peers=peers, sweeps={"tiny": drawn})


@pytest.fixture
def command(entry, monkeypatch, capsys):
    """`pantile bench` on a pretend GPU."""
    monkeypatch.setattr(_registry, "_all", lambda: {entry.name: entry})
    monkeypatch.setattr(sweep, "GROUPS", {"tiny": sweep.Group((entry.name,), 2, ruled=False)})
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


@pytest.mark.parametrize(
    ("spoil", "problem"),
    [
        (lambda y: y * 1.01, None),
        (lambda y: y * 1.1, "its result 0 differs from Pantile's by 10."),
        (lambda y: y.index_fill(0, torch.tensor(0), torch.nan), "its result 0 differs from Pantile's by nan%"),
        (lambda y: y[:4], "its result 0 has the shape [4, 64], and Pantile's [8, 64]"),
        (lambda y: (y, y), "it has 2 results, and Pantile 1"),
    ],
)
def test_a_peer_that_does_another_job_does_not_count(entry, spoil, problem):
    rival = dataclasses.replace(entry, peers={"Rival": lambda: lambda **tensors: spoil(entry.baseline(**tensors))})
    row = time_case(rival, FORWARD, ["Rival"], FakeClock(), "cpu")
    assert (row.error, row.fastest_peer) == (None, None if problem else "Rival")
    assert not problem or row.problems["Rival"].startswith(f"disagrees ({problem}")


def test_a_peer_with_a_wrong_gradient_does_not_count(entry):
    def rival(x, weight):
        return entry.baseline(x, 2 * weight - weight.detach())

    row = time_case(dataclasses.replace(entry, peers={"Rival": lambda: rival}), BOTH, ["Rival"], FakeClock(), "cpu")
    assert row.problems["Rival"].startswith("disagrees (its result 2 ")


def test_a_peer_may_take_tensors_of_its_own(entry):
    rival = Prepared(lambda x, weight: {"x": x, "half": weight / 2}, lambda x, half: entry.baseline(x, 2 * half))
    row = time_case(dataclasses.replace(entry, peers={"Rival": lambda: rival}), FORWARD, ["Rival"], FakeClock(), "cpu")
    assert (row.fastest_peer, row.problems) == ("Rival", {})


def test_the_accuracy_rule_is_left_out_only_if_a_peer_agrees(entry):
    assert not time_case(entry, FORWARD, ["PyTorch"], FakeClock(), "cpu", ruled=False).ruled
    wrong = dataclasses.replace(entry, function=lambda x, weight: entry.function(x, weight) * 1.1)
    for peers in ([], ["Absent"], ["PyTorch"]):
        assert time_case(wrong, FORWARD, peers, None, "cpu", ruled=False).error.startswith("wrong result")


@pytest.mark.parametrize("tf32", [False, True])
def test_a_case_runs_under_its_own_setting_for_tf32(entry, tf32):
    seen = set()

    def rival(**tensors):
        seen.add(torch.backends.cuda.matmul.allow_tf32)
        return entry.baseline(**tensors)

    watched = dataclasses.replace(entry, peers={"Rival": lambda: rival})
    row = time_case(watched, dataclasses.replace(FORWARD, tf32=tf32), ["Rival"], FakeClock(), "cpu")
    assert (seen, "TF32" in row.case, torch.get_float32_matmul_precision()) == ({tf32}, tf32, "highest")


def test_a_sweep_is_saved_and_resumed_with_more_shapes(command, timed, tmp_path):
    path = tmp_path / "run.json"
    assert command("--sweep", "--seed", 5, "-o", path)[0] == 0
    status, text = command("--sweep", "--seed", 5, "--count", 3, "-o", path, "--resume")
    rows = Report.load(path).rows
    assert (status, len(timed), {row.case for row in rows}) == (0, 3, set(timed))
    assert {(row.group, row.seed, row.ruled) for row in rows} == {("tiny", 5, False)}
    assert "tiny: geometric mean 3.000, lowest 3.000, over 3 cases" in text


@pytest.mark.parametrize(
    "arguments",
    ["--seed 1", "--count 2", "--sweep --count 0", "--sweep --count 10", "--sweep --seed -1", "--sweep --quick"],
)
def test_a_sweep_refuses_bad_options(command, timed, arguments):
    assert (command(*arguments.split())[0], timed) == (2, [])


@pytest.mark.parametrize("culprit", [None, "Pantile", "PyTorch", "the process"])
def test_workers_that_time_their_own_cases_blame_only_what_faulted(command, monkeypatch, culprit):
    def share(task, count, *_):
        return ((n, "its process crashed" if culprit == "the process" else task(n)[0]) for n in range(count))

    monkeypatch.setattr(pool, "share", share)
    monkeypatch.setattr(overlap, "_clock", FakeClock)
    monkeypatch.setattr(overlap.signal, "alarm", lambda seconds: None)
    monkeypatch.setattr(warm, "run_once", lambda _, names, device: {culprit: "a fault"} if culprit in names else {})
    data = json.loads(command("--sweep", "-j2", "--json")[1])
    error = {"Pantile": "a fault", "the process": "its process crashed"}.get(culprit)
    problems = {"PyTorch": "failed (a fault)"} if culprit == "PyTorch" else {}
    found = [(row["error"], row["problems"], bool(row["ratio"])) for row in data["rows"]]
    assert (found, data["complete"]) == ([(error, problems, not culprit)] * 2, True)


@pytest.mark.parametrize("culprit", ["Pantile", "PyTorch"])
@pytest.mark.parametrize("cause", ["an illegal memory access", "it did not finish in 150 s"])
def test_only_the_implementation_that_faults_or_hangs_in_a_worker_is_not_run_again(
    entry, monkeypatch, tmp_path, culprit, cause
):
    ran = []
    ours, theirs = (lambda name=name, **_: ran.append(name) for name in ("Pantile", "PyTorch"))
    watched = dataclasses.replace(entry, function=ours, peers={"PyTorch": lambda: theirs})

    def wait(device):
        if ran[-1] == culprit and "illegal" in cause:
            raise RuntimeError(cause)

    def share(task, count, *_):
        for number in range(count):
            outcome, usable = task(number)
            assert usable == (not outcome)
            yield number, cause if ran[-1] == culprit and usable else outcome

    monkeypatch.setattr(_registry, "_all", lambda: {entry.name: watched})
    monkeypatch.setattr(warm, "_wait", wait)
    monkeypatch.setattr(pool, "share", share)
    ((_, faults),) = warm.warm(select(quick=True), "cpu", 2, tmp_path)
    assert (list(faults), ran) == ([culprit], ["Pantile", "PyTorch"])
    row = time_case(entry, FORWARD, ["PyTorch"], FakeClock(), "cpu", faults)
    assert cause in (row.error if culprit == "Pantile" else row.problems["PyTorch"])
    assert (row.peers, row.seconds is None) == ({}, culprit == "Pantile")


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
    assert {"fla-core", "flashinfer-python", "liger-kernel", "triton"} <= set(data["machine"]["packages"])
    assert data["machine"]["builds"]["NVRTC"] and data["machine"]["builds"]["Pantile's source"]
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


@pytest.fixture
def timed(monkeypatch):
    """The names of the cases that are timed."""
    names = []
    monkeypatch.setattr(run, "time_case", lambda e, job, *rest: names.append(job.name) or time_case(e, job, *rest))
    return names


def edit(path, change):
    report = Report.load(path)
    change(report)
    report.save(path)


def test_a_resumed_run_times_only_what_is_missing_or_failed(command, timed, tmp_path):
    path = tmp_path / "run.json"
    assert command("-k", "backward", "-o", path, "--resume")[0] == 0
    edit(path, lambda report: report.machine.update(python="2.7"))
    assert command("-o", path, "--resume")[0] == command("-o", path, "--resume")[0] == 0
    report = Report.load(path)
    assert [(row.case, row.sitting) for row in report.rows] == [(FORWARD.name, 1), (BOTH.name, 0)]
    assert (timed, report.complete) == ([BOTH.name, FORWARD.name], True)
    (sitting,) = report.resumed
    assert (report.machine["python"], sitting.machine, sitting.roofs) == ("2.7", machine.describe(), report.roofs)
    edit(path, lambda report: setattr(report.rows[1], "error", "an illegal memory access"))
    assert command("-o", path, "--resume")[0] == command("--quick", "-o", path, "--resume", "--force")[0] == 0
    assert (timed[2:], [row.sitting for row in Report.load(path).rows]) == ([BOTH.name, FORWARD.name], [3, 2])


def test_resuming_for_another_peer_keeps_the_first(command, tmp_path):
    for peer in ("PyTorch", "Broken"):
        (row,) = json.loads(command("--quick", "-p", peer, "-o", tmp_path / "a.json", "--resume", "--json")[1])["rows"]
    assert (list(row["peers"]), list(row["problems"])) == (["PyTorch"], ["Broken"])


def test_resuming_never_spoils_a_file(command, timed, tmp_path):
    path = tmp_path / "run.json"
    Report({"gpus": [{"name": "Another"}]}).save(path)
    for content in (path.read_text(), '{"format": 2}', "mine"):
        path.write_text(content)
        assert command("-o", path, "--resume", "--force")[0] == 2
        assert (path.read_text(), timed) == (content, [])


def test_a_run_stops_at_its_time_limit_and_goes_on_later(command, timed, monkeypatch, tmp_path):
    """A case takes 100 s. Workers end one case in their share of the time, the last one first."""
    shares, path = [], tmp_path / "run.json"

    def compiled(cases, device, jobs, cache, until):
        shares.append(round(until - run.time.monotonic(), -1))
        yield cases[-1], {}

    monkeypatch.setattr(run, "warm", compiled)
    monkeypatch.setattr(run, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + 100 * len(timed)))
    monkeypatch.setattr(latency, "host_time", partial(latency.host_time, rounds=1, calls=1))
    status, text = command("-j2", "-o", path, "--resume", "--time-limit", 80)
    assert (status, timed, shares[0]) == (4, [BOTH.name], 40)
    assert f"Not yet measured: rms_norm {FORWARD.name}." in text
    assert command("--no-speed", "--host", "-o", path, "--resume")[0] == 0
    assert not Report.load(path).complete
    assert command("-j2", "--host", "-o", path, "--resume", "--time-limit", 900)[0] == 0
    report = Report.load(path)
    assert (timed, len(report.rows), report.complete, bool(report.host_time)) == ([BOTH.name, FORWARD.name], 2, 1, 1)


def test_workers_drop_what_they_have_not_ended_in_time():
    assert list(pool.share(time.sleep, 3, 1, patience=60, until=time.monotonic())) == []


def test_the_contenders_of_a_training_step_are_resumed_together():
    whole = run.Run([], training=Training(1, 8, ("stock", "Pantile")))
    report = Report({}, training=[TrainingStep("stock", 1, 8), TrainingStep("Pantile", 2, 8)])
    assert len(whole.after(report).names) == 2
    report.training.append(TrainingStep("Pantile", 1, 8))
    assert whole.after(report).names == []


def test_a_run_is_compared_with_an_old_file(command, timed, tmp_path):
    path = tmp_path / "old.json"
    assert (command("--compare", path)[0], timed) == (2, [])
    command("-o", path)
    edit(path, lambda report: report.rows.append(dataclasses.replace(report.rows[0], case="retired")))
    status, text = command("--quick", "--compare", path)
    assert (status, text.splitlines()[-1]) == (0, "1 gone, 1 same")
    assert "gone: rms_norm retired" in text
    edit(path, lambda report: setattr(report.rows[0], "seconds", 0.9e-3))
    status, text = command("--quick", "--compare", path, "--json")
    worst = json.loads(text)["comparison"]["changes"][0]
    assert (status, worst["verdict"], worst["case"], worst["peers"]) == (3, "worse", FORWARD.name, 1)


@pytest.fixture
def in_this_process(monkeypatch):
    """A new one would not see the test's cases."""
    monkeypatch.setattr(latency, "_in_new_process", lambda request, cache: first_call.main(json.loads(request)))


@pytest.mark.parametrize("operator", ["quantize", "int4_linear"])
def test_a_first_call_takes_the_arguments_of_its_case(operator, in_this_process, monkeypatch):
    (real,) = entries([operator])
    small = dataclasses.replace(real, benchmarks=[Benchmark(real.cases[0], 1, 1)])
    monkeypatch.setattr(_registry, "_all", lambda: {operator: small})
    assert latency.first_call(*select(), "cpu").warm_cache > 0


def test_a_first_call_in_new_processes():
    smallest = min(select(["sum"]), key=lambda choice: choice.benchmark.bytes)
    call = latency.first_call(smallest, "cpu")
    assert min(call.empty_cache, call.warm_cache, call.importing) > 0


def test_host_time_and_first_call(command, in_this_process, monkeypatch):
    monkeypatch.setattr(latency, "host_time", partial(latency.host_time, rounds=3, calls=2))
    status, text = command("--no-speed", "--host", "--first-call", "--json")
    data = json.loads(text)
    assert (status, data["rows"], data["problems"]) == (0, [], {})
    (backward,) = data["host_time"].pop("others")
    assert min(*data["host_time"].values(), backward["seconds"], backward["pytorch_seconds"]) > 0
    (call,) = data["first_calls"]
    assert call["case"] == FORWARD.name
    assert min(call["empty_cache"], call["warm_cache"], call["importing"]) > 0


def test_workers_leave_compiled_code_but_not_their_tuning():
    (choice, *_) = select(["sum"], ["4 x 2048"], ["PyTorch"])
    before = dict(os.environ)
    with warm.private_inductor_cache() as cache:
        assert os.environ["TORCHINDUCTOR_CACHE_DIR"] == str(cache)
        for name in ("kernel.py", "kernel.best_config", "kernel.autotune.json"):
            (cache / name).touch()
        assert list(warm.warm([choice], "cpu", 1, cache)) == [(choice, {})]
        assert [path.name for path in cache.glob("kernel.*")] == ["kernel.py"]
    assert dict(os.environ) == before
