"""The translation of the first release's tuned entries. tests/stored tries it on a file of them."""

import json

import pytest

from pantile.runtime import renamed, tuned
from pantile.tools.tune import stale


def translated(kernel, tensors=None, **constants):
    entry = {"kernel": f"pantile.ops.{kernel}", "sizes": {}, "tensors": tensors or {}, "constants": constants}
    return tuned.current(entry)


def test_the_tables_name_what_the_library_has():
    library = stale.library_kernels()
    assert {f"pantile.{name}" for name in (*renamed.KERNELS.values(), *renamed.UNRECORDED)} <= library.keys()
    assert not {f"pantile.{name}" for name in renamed.KERNELS} & library.keys()
    operands = {x.name for definitions in library.values() for each in definitions for x in each.operands}
    assert {new for names in renamed.TENSORS.values() for new in names.values()} <= operands


def test_values_that_are_passed_at_run_time_leave_a_flag():
    found = translated("losses.kernels.logit_gradient", smoothing="0.1", softcap="None")["constants"]
    assert found == {"smoothed": "True", "capped": "False"}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("(None, 0, None, 0.0, False, None, None)", "(False, True, True, False, False, False, None, None)"),
        ("(0, 16, 30.0, 0.1, True, 128, 64)", "(True, True, False, True, True, True, 128, 64)"),
    ],
)
def test_attentions_options_match_only_their_own(old, new):
    pattern = translated("attention.forward.attention", options=old)["constants"]["options"]
    assert pattern.fullmatch(new) and not pattern.fullmatch(new.replace("True", "False", 1))


def test_a_transposed_scaled_gemm_is_reported(tmp_path, monkeypatch):
    entry = {**tuned.read(tuned.SHIPPED)["entries"][0], "kernel": "pantile.ops.scaled.kernels.scaled_shares"}
    entry["tensors"] = {"shares": "float32[aligned, unit, aligned]"}
    monkeypatch.setenv("PANTILE_TUNING_FILE", str(tmp_path / "tuned.json"))
    tuned.path().write_text(json.dumps({"format": 1, "entries": [entry]}))
    assert ["transposed" in each.why for each in stale.find([])] == [True]


@pytest.mark.parametrize("name", renamed.REDRAWN)
def test_a_redrawn_kernel_is_retired(name):
    assert "linear attention" in translated(f"linear_attention.sweeps.{name}")["retired"]


@pytest.mark.parametrize("junk", [None, 3, [], "", "(1, 2)"])
def test_values_of_any_type_are_translated_without_an_error(junk):
    names = ("options", "layout", "offset", "packed")
    assert translated("scaled.kernels.scaled_shares", {"c": junk}, **dict.fromkeys(names, junk))["program"] is None
