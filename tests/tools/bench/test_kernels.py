"""The benchmark of plain kernels: their results, the check, the timing and the run."""

import dataclasses
import json
import os
import time

import pytest
import torch
from typer.testing import CliRunner

import pantile as pt
from manual import kernels as manual
from pantile.bench.results import OURS, PASSED, Report, Roofs
from pantile.language.purity import is_pantiles
from pantile.tools import pool
from pantile.tools.bench.kernels import cases, run, tasks, timing
from pantile.tools.cli import app
from pantile.tools.cli.bench_results import show_report

each_case = pytest.mark.parametrize("case", cases(), ids=lambda case: case.name)


def tiny(case):
    torch.manual_seed(0)
    return case.inputs("cpu", tiny=True)


def test_there_are_forty_and_none_has_a_schedule():
    assert [len(cases(group)) for group in ("ten", "fitted", "held_out", "backward")] == [10, 15, 15, 3]
    assert len({case.name for case in cases()}) == 43
    assert all(case.kernel.schedule in (None, pt.Schedule()) for case in cases())


@each_case
def test_a_kernel_agrees_with_its_formula(case):
    assert case.check(tiny(case)) is None


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_80", "sm_90a", "gfx942"])
@each_case
def test_a_kernel_agrees_with_its_formula_when_simulated(case, target):
    with pt.simulate(target):
        assert case.check(tiny(case)) is None


@pytest.mark.gpu
@each_case
def test_a_kernel_agrees_with_its_formula_at_full_size(case):
    assert case.check(case.inputs("cuda")) is None


@pytest.mark.gpu
@pytest.mark.parametrize("case", cases("block_sparse", "window_alibi"), ids=lambda case: case.name)
def test_the_flex_peers_compute_the_same(case):
    tensors = case.inputs("cuda")
    assert case.check(tensors, case.implementation("flex", tensors)) is None


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("transpose", lambda y: y * 1.01, "relative error"),
        ("transpose", lambda y: y.T, "has shape"),
        ("transpose", lambda y: y.index_put_((torch.tensor(0),) * 2, y[0, 0] + 0.06), "an element"),
        ("cumsum", lambda y: y.index_fill_(1, torch.tensor(3), torch.nan), "relative error"),
        ("row_argmax", lambda y: y.index_fill_(0, torch.tensor(3), -1), "differs"),
    ],
)
def test_the_check_finds_a_wrong_result(name, spoil, message):
    (case,) = cases(name)
    assert message in case.check(tiny(case), lambda *tensors: spoil(case.formula(*tensors)))


def test_the_check_sees_inputs_that_should_be_written_and_writes_none():
    (case,) = cases("adamw")
    tensors = tiny(case)
    assert case.check(tensors, lambda *_: None)
    assert case.check(tensors, case.formula) is None
    assert all(map(torch.equal, tensors, tiny(case)))


def taped(case, clock, **changes):
    """With the formula in the kernel's place, since the tape sees only PyTorch's operations."""
    others = {OURS: lambda *_: case.formula, "broken": lambda *_: 1 / 0}
    case = dataclasses.replace(case, **changes)
    object.__setattr__(case, "implementation", lambda name, _: others.get(name, others[OURS])())
    return timing.time_case(case, tiny(case), ["eager", "broken"], clock)


def test_a_case_is_timed_and_audited_whatever_becomes_of_a_peer(tape_clock):
    row = taped(*cases("long_softmax"), tape_clock)
    assert row.ratio == pytest.approx(1) and row.audits == {OURS: PASSED, "eager": PASSED}
    assert "ZeroDivisionError" in row.problems["broken"] and row.schedule.startswith("Schedule(")


def test_a_wrong_result_is_not_timed(tape_clock):
    row = taped(*cases("long_softmax"), tape_clock, reference=lambda x, _: x)
    assert row.error.startswith("wrong result") and row.seconds is None


def test_a_backward_pass_is_timed_without_its_forward_pass(tape_clock):
    row = taped(*cases("silu_mul_backward"), tape_clock)
    assert row.seconds == pytest.approx(3 * tape_clock.cost, rel=0.01)  # two products, and the activation's derivative


def mock_warm(name, implementation):
    if (name, implementation) in (("transpose", OURS), ("gemv", "compile")):
        os._exit(1)


def mock_time(name, peers, audited):
    if name == "cumsum":
        time.sleep(60)
    return dataclasses.replace(cases(name)[0].row(), seconds=1e-5, peers=dict.fromkeys(peers, 2e-5))


def mock_tune(name):
    return 0.8, "Schedule(warps=2)"


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning", "ignore:.*fork:RuntimeWarning")
def test_a_crash_or_a_hang_costs_only_its_own_row(monkeypatch, tmp_path, capsys):
    mocks = {"warm": mock_warm, "time": mock_time, "tune": mock_tune, "start": bool, "roofs": Roofs}
    for name, mock in mocks.items():
        monkeypatch.setattr(tasks, name, mock)
    worker = pool._Worker
    monkeypatch.setattr(pool, "_Worker", lambda task, _: worker(task, "fork"))  # so that it has the mocks
    monkeypatch.setattr(tasks, "attempt", _attempt)
    monkeypatch.setattr(run, "_PATIENCE", 2.0)
    report, whole = Report({}), run.KernelRun(cases("transpose", "cumsum", "gemv"), tune=True)
    assert len([*whole.steps(report)]) == whole.count and report.complete and report.failed

    (tmp_path / "docs").mkdir()
    report.save(tmp_path / manual.FILE)
    crashed, hung, timed = Report.load(tmp_path / manual.FILE).rows
    assert "at its first call" in crashed.error and "did not finish" in hung.error
    assert (timed.ratio, timed.of_tuned) == pytest.approx((2, 0.8)) and "first call" in timed.problems["compile"]
    assert whole.after(report).names == ["transpose", "cumsum", "tuning transpose", "tuning cumsum"]
    assert "| `held_out` | 1 | 2.00 | 2.00 | 0.80 | 0.80 |" in manual.figures(tmp_path)
    show_report(report)
    assert "held_out, default of tuned: geometric mean 0.800" in capsys.readouterr().out


def _attempt(task):
    """A forked process may not ask after the GPU."""
    return task(), True


def test_the_command_lists_by_name_and_by_group():
    result = CliRunner().invoke(app, ["bench", "--kernels", "backward", "flash", "--list", "--json"])
    assert [each["operator"] for each in json.loads(result.stdout)["cases"]][:2] == ["flash", "rms_norm_backward"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--kernels", "flsh"], "no kernel or group 'flsh'"),
        (["--kernels", "--peer", "Liger"], "--peer must be one of"),
        (["--kernels", "--training"], "timed alone"),
        (["--tune"], "--tune needs --kernels"),
    ],
)
def test_the_command_refuses(words, message):
    assert message in str(CliRunner().invoke(app, ["bench", *words]).exception)


@pytest.mark.gpu
def test_the_command_on_a_gpu(tmp_path):
    words = ["bench", "--kernels", "gemv", "--tune", "-o", str(tmp_path / "kernels.json")]
    assert CliRunner().invoke(app, words).exit_code == 0
    (row,) = Report.load(tmp_path / "kernels.json").rows
    assert row.peers.keys() == {"eager", "compile"} and 0 < row.of_tuned <= 1


def test_the_kernels_are_treated_as_a_users_and_not_as_the_librarys():
    assert not any(is_pantiles(case.kernel._definition.function) for case in cases())
