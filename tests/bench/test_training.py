"""The training benchmark, on the CPU at a tiny size."""

import json
import sys
from functools import partial
from types import SimpleNamespace

import pytest
from transformers.models.llama import modeling_llama

from pantile.bench import training
from pantile.bench.training import Training
from pantile.runtime.inspection import observe
from pantile.testing import timing
from pantile.tools.cli import machine, main

SIZES = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
tiny = partial(Training, sizes={**SIZES, "initializer_range": 0.2}, repeats=1, device="cpu")


def test_the_command_shows_and_saves_each_contender(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(machine, "why_no_gpu", lambda: None)
    monkeypatch.setattr(timing, "CudaClock", object)
    monkeypatch.setattr(training, "Training", tiny)
    monkeypatch.setitem(sys.modules, "liger_kernel.transformers", None)
    monkeypatch.setitem(training.CONTENDERS, "torch.compile", lambda model: 1 / 0)
    with observe() as launches, pytest.raises(SystemExit) as stop:
        main(["bench", "--training", "--layers", "1", "--tokens", "12", "-o", str(tmp_path / "run.json")])
    data, text = json.loads((tmp_path / "run.json").read_text()), capsys.readouterr().out
    assert (stop.value.code, data["format"], data["complete"], data["rows"]) == (0, 1, True, [])
    assert [each["contender"] for each in data["training"]] == list(training.CONTENDERS)
    for each in data["training"][1:3]:
        assert min(each["step"]["seconds"], each["forward_backward"]["seconds"], *each["differences"].values()) > 0
    assert "rope_per_element" in {launch.name for launch in launches}
    assert "Liger: not installed" in text
    assert "torch.compile: failed (ZeroDivisionError" in text


def test_a_wrong_peer_is_a_failure_and_leaves_transformers_as_it_was(monkeypatch):
    def forget_positions(model):
        monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", lambda q, k, cos, sin: (q, k))

    liger = SimpleNamespace(apply_liger_kernel_to_llama=forget_positions)
    monkeypatch.setitem(sys.modules, "liger_kernel.transformers", liger)
    setting = tiny(1, 12)
    first, wrong, again = map(setting.measure, ["stock", "liger", "stock"])
    assert "q_proj.weight differs from stock's" in wrong.error
    assert wrong.step is None
    assert (first.error, again.error, set(again.differences.values())) == (None, None, {0})


def test_a_failure_of_ours_is_an_error(monkeypatch):
    monkeypatch.setitem(training.CONTENDERS, "Pantile", lambda model: 1 / 0)
    assert "ZeroDivisionError" in tiny(1, 12).measure("Pantile").error


@pytest.mark.parametrize(("name", "options"), [("layers", {"layers": 0}), ("contender", {"contenders": ("JAX",)})])
def test_a_bad_setting_is_named(name, options):
    with pytest.raises(ValueError, match=f"{name} must be"):
        Training(**options)


@pytest.mark.slow
def test_the_compiled_model_agrees():
    stock, compiled = map(tiny(2, 12).measure, ["stock", "torch.compile"])
    assert (stock.error, compiled.error, compiled.problem) == (None, None, None)
    assert max(compiled.differences.values()) > 0
