"""Results files. tests/stored opens those of the first release."""

import json
import math
from pathlib import Path

import pytest

from pantile.bench.results import Report
from pantile.runtime.versioned import FileError

SAMPLE = Path(__file__).parents[1] / "stored/format_1/results.json"


def edited(folder, edit):
    data = json.loads(SAMPLE.read_text())
    edit(data)
    (folder / "run.json").write_text(json.dumps(data))
    return folder / "run.json"


def test_keys_that_a_user_added_outlive_a_save(tmp_path):
    path = edited(tmp_path, lambda data: data.update(notes=["mine"], others=1))
    Report.load(path, others=True).save(path)
    assert json.loads(path.read_text()).items() >= {"notes": ["mine"], "others": 1}.items()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_windows_saved(tmp_path, encoding):
    (tmp_path / "run.json").write_text(SAMPLE.read_text(), encoding, newline="\r\n")
    assert Report.load(tmp_path / "run.json") == Report.load(SAMPLE)


def test_later_keys_points_in_whole_numbers_and_nan_in_a_wrong_gradient_are_read(tmp_path):
    assert Report.load(edited(tmp_path, lambda data: data["rows"][0].update(watts=1, flops=1.0))) == Report.load(SAMPLE)
    report = Report.load(edited(tmp_path, lambda data: data["training"][0]["differences"].update(loss=math.nan)))
    assert math.isnan(report.training[0].differences["loss"])


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda data: data.update(format=2, rows=None), "has format 2, and this Pantile reads format 1"),
        (lambda data: data.update(format="1"), "format must be a whole number, got '1'"),
        (lambda data: data["rows"][1].update(bound="Compute"), 'bound must be "memory" or "compute"'),
        (lambda data: data.pop("rows"), "holds no results"),
        (lambda data: data["rows"][0].pop("case"), r"rows\[0\].case is missing"),
        (lambda data: data["rows"][0].pop("seconds"), r"rows\[0\] has neither seconds nor an error"),
        (lambda data: data["rows"][2].update(seconds="1,5"), r"rows\[2\].seconds must be a number, got '1,5'"),
        (lambda data: data["rows"][0].update(spread=math.nan), "spread must be finite"),
        (lambda data: data["rows"][0]["peers"].update(PyTorch=-1), r"peers\['PyTorch'\] must be finite and not neg"),
        (lambda data: data["training"][0].update(step=[]), r"training\[0\].step must be an object"),
        (lambda data: data["machine"].update(gpus=["H200"]), r"machine.gpus\[0\] must be an object"),
    ],
)
def test_damage_is_named(tmp_path, edit, message):
    with pytest.raises(FileError, match=f"run.json .*{message}"):
        Report.load(edited(tmp_path, edit))


@pytest.mark.parametrize("content", [b"", SAMPLE.read_bytes()[:900], b"\xff\x00\xfe", b"[" * 100_000], ids=len)
def test_what_is_not_json(tmp_path, content):
    (tmp_path / "run.json").write_bytes(content)
    with pytest.raises(FileError, match=r"run\.json is damaged, or is not JSON"):
        Report.load(tmp_path / "run.json")


def test_what_is_not_a_file(tmp_path):
    for path in (tmp_path, tmp_path / "absent.json"):
        with pytest.raises(FileError, match="cannot be read"):
            Report.load(path)
