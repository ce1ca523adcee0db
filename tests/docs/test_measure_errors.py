"""The errors in the manual: what they mean, and where they are said to be from."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

import measure_errors
import pantile as pt
from manual import accuracy, errors, families, results
from pantile.ops._registry import entries
from pantile.tools.verify.harness import find_machine


@pytest.mark.parametrize(
    ("exact", "gaps", "unit", "ulps"),
    [
        ([1, -1], [2**-7, 0], pt.bfloat16, 1),
        ([1.99, -1.99], [0, 2**-8], pt.bfloat16, 0.5),
        ([1, 1], [2**-23, 0], pt.float32, 1),
        ([4, 0, 0, 0], [2**-6, 0, 0, 0], pt.bfloat16, 0.5),  # above the root mean square, which is 2
        ([4, 0, 0, 0], [0, 2**-6, 0, 0], pt.bfloat16, 1),  # and below it
        ([2**-20, 2**-20], [2**-24, 0], pt.float16, 1),  # subnormal
        ([1, -np.inf], [2**-7, 0], pt.bfloat16, 1),
    ],
)
def test_ulps(exact, gaps, unit, ulps):
    assert errors.distances(np.float64(exact) + gaps, np.float64(exact), unit)["ulps"] == pytest.approx(ulps)


def test_absolute_and_relative_errors():
    found = errors.distances(np.float64([30.3, 39.6]), np.float64([30, 40]), pt.bfloat16)
    assert (found["absolute"], found["relative"]) == pytest.approx((0.4, 0.01))


@pytest.mark.parametrize("mode", ["simulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_one_rounding_is_half_an_ulp_and_a_wrong_result_is_refused(mode):
    (entry,), machine = entries(["silu_mul"]), find_machine(mode)
    case = entry.shaped(8, 256)
    records = list(errors.measure(entry, case, machine))
    assert [each["result"] for each in records] == ["output", "gradient of gate", "gradient of up"]
    assert all(0.4 < each["pantile"]["ulps"] < 0.6 < each["pytorch"]["ulps"] for each in records)
    with pytest.raises(ArithmeticError, match="silu_mul 8 x 256 bfloat16 is outside the accuracy rule"):
        list(errors.measure(replace(entry, function=pt.ops.gelu_mul), case, machine))


def test_every_operator_has_its_errors():
    stored = {
        (x["operator"], x["case"], x["dtype"]) for x in results.Results.load(results.ROOT / results.FILE).errors["rows"]
    }
    wanted = {(entry.name, case.name, case.dtype.name) for entry in entries() for case in errors.cases(entry)}
    assert stored == wanted, "run python tools/measure_errors.py"


def test_the_simulator_replaces_a_gpus_errors_only_by_force_and_says_so(tmp_path, monkeypatch, capsys):
    (tmp_path / "docs").mkdir()
    file = shutil.copy(results.ROOT / results.FILE, tmp_path / results.FILE)
    old = json.loads(file.read_text())
    old["errors"]["place"]["gpu"] = "NVIDIA X1"
    file.write_text(json.dumps(old))
    assert "on an NVIDIA X1" in accuracy.errors(results.Results.load(file), families.family_of("sum"))
    monkeypatch.setattr(measure_errors, "why_no_gpu", lambda: "no GPU was found")
    monkeypatch.setattr(measure_errors, "entries", lambda: entries(["sum"]))
    with pytest.raises(SystemExit):
        measure_errors.main([], tmp_path)
    assert "pass --force" in capsys.readouterr().err
    assert json.loads(file.read_text()) == old
    assert measure_errors.main(["--force"], tmp_path) == 0
    assert json.loads(file.read_text()) | {"errors": None} == old | {"errors": None}
    table = accuracy.errors(results.Results.load(file), families.family_of("sum"))
    assert "in the simulator of `sm_90a`" in table
    assert "`sum`" in table and "`add`" not in table


def test_missing_errors_are_added_beside_a_gpus_and_say_where_they_are_from(tmp_path, monkeypatch):
    (tmp_path / "docs").mkdir()
    file = shutil.copy(results.ROOT / results.FILE, tmp_path / results.FILE)
    old = json.loads(file.read_text())
    old["errors"]["place"]["gpu"] = "NVIDIA X1"
    old["errors"]["rows"] = kept = [row for row in old["errors"]["rows"] if row["operator"] == "add"]
    file.write_text(json.dumps(old))
    monkeypatch.setattr(measure_errors, "why_no_gpu", lambda: "no GPU was found")
    monkeypatch.setattr(measure_errors, "entries", lambda: entries(["add", "sum"]))
    assert measure_errors.main(["--missing"], tmp_path) == 0
    assert json.loads(file.read_text())["errors"]["rows"][: len(kept)] == kept
    on_gpu, _, simulated = accuracy.errors(results.Results.load(file), families.family_of("sum")).partition("simulator")
    assert "NVIDIA X1" in on_gpu and "`add`" in on_gpu and "`sum`" not in on_gpu and "`sum`" in simulated
