"""tools/bench_models.py, which has no GPU to run on here."""

import json

import pytest

import bench_models


def test_it_times_and_compares_both_contenders(tmp_path, capsys):
    assert bench_models.main(["--tiny", "phi3", "-o", str(tmp_path / "steps.json")]) == 0
    stock, ours = json.loads((tmp_path / "steps.json").read_text())["families"]["phi3"].values()
    assert min(stock["step"]["seconds"], ours["step"]["seconds"]) > 0
    assert 0 < max(ours["differences"].values()) < 1e-4
    assert "geometric mean" in capsys.readouterr().out


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_vl"])
def test_a_model_at_real_sizes_fits_one_gpu(family):
    model, given = bench_models.FamilyTraining(family=family, device="meta").model_and_inputs()
    assert 1e9 < model.num_parameters() < 7e9
    assert ("pixel_values" in given) == (family == "qwen3_vl")
