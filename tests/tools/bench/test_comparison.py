"""Comparing two runs. The times are made up."""

import json
import math
from dataclasses import replace
from pathlib import Path

import pytest

from pantile.bench.results import Cost, HostTime, Report, Row
from pantile.tools.bench.comparison import compare
from pantile.tools.cli import machine, main

SAMPLE = Path(__file__).parents[2] / "stored/format_1/results.json"


def row(seconds=1.0, peer=None, spread=0.0, case="a", **rest):
    return Row("op", case, "rows", "memory", 1, 1, seconds, spread, {"peer": peer} if peer else {}, **rest)


def report(*rows, card="H100"):
    return Report({"gpus": [{"name": card}]}, rows=list(rows), complete=True)


@pytest.mark.parametrize(
    ("new", "card", "verdict"),
    [
        (row(1.029, 1), "H100", "same"),
        (row(1.031, 1), "H100", "worse"),
        (row(0.96, 1), "H100", "better"),
        (row(1.1, 1, spread=0.085), "H100", "worse"),
        (row(1.1, 1, spread=0.095), "H100", "noisy"),
        (row(1.2, 1.19), "H100", "moved with peers"),
        (row(1.1, 1.3), "H100", "moved with peers"),
        (row(1.3, 1.1), "H100", "worse"),
        (row(1.0, 0.7), "H100", "peers moved"),
        (row(1.1), "H100", "worse"),
        (row(0.7, 0.7), "H200", "moved with peers"),
        (row(0.9, 0.7), "H200", "worse"),
        (row(1.1, 1.3), "H200", "better"),
        (row(1.5), "H200", "unclear"),
        (row(None, error="wrong"), "H100", "now fails"),
    ],
)
def test_verdicts(new, card, verdict):
    found = compare(report(row(1, 1, spread=0.01)), report(new, card=card))
    assert [change.verdict for change in found.changes] == [verdict]
    assert found.regressed == (verdict in ("worse", "now fails"))
    assert found.machine == ({} if card == "H100" else {"card": ("H100", "H200")})


def test_a_case_with_no_peer_goes_by_the_peers_of_the_others():
    old, new = (report(row(x), *(row(x, x, case=name) for name in "bcd")) for x in (1.0, 1.2))
    assert {(change.verdict, change.peers) for change in compare(old, new).changes} == {("moved with peers", 1.2)}


def test_pantile_is_no_peer_of_its_own():
    old, new = (report(replace(row(x), peers={"Pantile under PyTorch": x})) for x in (1.0, 1.2))
    assert compare(old, new).regressed


def test_cases_that_come_go_and_fail():
    old = report(
        row(case="gone"), row(None, case="fixed", error="x"), row(None, case="still fails", error="x"), row(1, 1)
    )
    new = report(row(case="new"), row(case="fixed"), row(None, case="still fails", error="y"), row(1))
    found = compare(old, new)
    assert [(x.case, x.lost) for x in found.changes if x.verdict != x.case] == [("a", ("peer",))]
    assert (len(found.changes), found.regressed) == (5, False)


def changes(edit):
    new = Report.load(SAMPLE)
    edit(new)
    return [(x.kind, x.verdict) for x in compare(Report.load(SAMPLE), new).changes if x.verdict not in QUIET]


QUIET = ("same", "still fails")


def call(**times):
    return lambda new: new.first_calls.append(replace(new.first_calls.pop(), **times))


def steps(stock, ours):
    def edit(new):
        new.training[0].step, new.training[1].step = Cost(stock, 4096), Cost(ours, None)

    return edit


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (lambda new: setattr(new, "host_time", HostTime(2.1e-5, 2.5e-5)), []),
        (lambda new: setattr(new, "host_time", HostTime(3e-5, 2.5e-5)), [("host", "worse")]),
        (lambda new: setattr(new, "host_time", HostTime(4e-5, 5e-5)), [("host", "moved with peers")]),
        (call(empty_cache=1.2, warm_cache=0.17), []),
        (call(empty_cache=1.3, importing=0.1), [("first call", "worse"), ("first call", "better")]),
        (steps(0.5, 0.27), [("training", "worse")]),
        (steps(0.55, 0.27), [("training", "moved with peers")]),
        (lambda new: setattr(new.training[1], "error", "wrong"), [("training", "now fails")] * 2),
        (lambda new: new.problems.update({"host time": "broken"}), [("step", "now fails")]),
    ],
)
def test_the_other_measures(edit, expected):
    assert changes(edit) == expected


def test_memory_that_grows():
    old, new = Report.load(SAMPLE), Report.load(SAMPLE)
    old.training[1].step, new.training[1].step = Cost(0.25, 1000), Cost(0.25, 1030)
    assert [x.kind for x in compare(old, new).changes if x.verdict == "worse"] == ["memory"]


@pytest.fixture
def command(capsys, monkeypatch):
    monkeypatch.setattr(machine, "why_no_gpu", lambda: "no GPU was found")

    def call(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(["bench", *map(str, arguments)])
        return stop.value.code, "".join(capsys.readouterr())

    return call


def test_two_stored_files_need_no_gpu(command, tmp_path):
    new, path = Report.load(SAMPLE), tmp_path / "new.json"
    new.rows[0].seconds *= 1.1
    new.training[0].differences["loss"] = math.nan
    new.machine["driver"], new.machine["packages"]["triton"], new.machine["packages"]["fla-core"] = "9", "3.6", "1"
    del new.rows[2]
    new.save(path)
    status, text = command("--load", path, "--compare", SAMPLE)
    assert status == 3
    assert [line for line in text.splitlines() if "Differs" in line] == [
        "Differs: driver: 1.2.3 -> 9",
        "Differs: triton: none -> 3.6",
    ]
    assert "worse rms_norm 8 x 64 bfloat16 10.00 µs 11.00 µs +10.0% +0.0% 3.0%" in " ".join(text.split())
    assert "gone: PagedDecoder 4 layers, 1 x 1024" in text
    status, text = command("--load", path, "--compare", SAMPLE, "--noise", 15, "--json")
    assert (status, json.loads(text)["comparison"]["regressed"]) == (0, False)
    status, text = command("--load", SAMPLE)
    assert (status, "rows: geometric mean 2.000" in text) == (0, True)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--compare", SAMPLE], 1, "nothing was compared, since no GPU was found"),
        (["--compare", __file__], 2, "is not JSON"),
        (["--load", SAMPLE, "--host"], 2, "--load times nothing"),
        (["--compare", SAMPLE, "--noise", "nan"], 2, "--noise must be a number above 0"),
        (["--noise", 5], 2, "--noise needs --compare"),
        (["--time-limit", 0], 2, "--time-limit must be a number above 0"),
        (["--resume"], 2, "--resume needs --output"),
        (["all_reduce", "--compare", SAMPLE], 2, "timed alone"),
    ],
)
def test_what_is_refused(command, arguments, status, message):
    found, text = command(*arguments)
    assert (found, message in text) == (status, True)


def test_a_file_with_no_measurements_is_no_baseline(command, tmp_path):
    (tmp_path / "old.json").write_text(command("--json")[1].partition("Nothing was timed")[0])
    assert command("--load", SAMPLE, "--compare", tmp_path / "old.json")[1].endswith("holds no measurements\n")
