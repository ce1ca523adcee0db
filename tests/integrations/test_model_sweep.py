"""Each model is covered as the manual's table says, and agrees with its stock self."""

import json

import pytest
import transformers

import pantile
from manual import models, results
from model_sweep import comparing, coverage, families, sweeping
from model_sweep.building import KINDS, tiny
from model_sweep.inputs import inputs

STORED = json.loads((results.ROOT / models.FILE).read_text("utf-8"))
SAMPLE = ["GPT2LMHeadModel", "DeepseekV3ForCausalLM", "Qwen3VLForConditionalGeneration"]


@pytest.mark.parametrize(
    "name", [name if name in SAMPLE else pytest.param(name, marks=pytest.mark.slow) for name in sweeping.MODELS]
)
def test_a_model(name):
    record = sweeping.record(name)
    assert not models.differences(record)
    if transformers.__version__ == STORED["versions"]["transformers"]:
        stored = STORED["models"][name]
        assert models.row(name, record) == models.row(name, stored), "run tools/sweep_models.py, as the table says"


def test_the_stored_results_reach_the_floors():
    records = STORED["models"].values()
    assert sum(models.is_covered(each) for each in records if each["causal"]) >= 120
    assert not any(map(models.differences, records))
    for kind, names in families.NAMED.items():
        for name in filter(None, map(KINDS[kind].get, names.split())):
            record = STORED["models"][name]
            assert not any(record["parts"].values()) and record["skips_logits"], name
            assert set(record["calls"].values()) == {models.SAME}, name


@pytest.mark.parametrize(
    ("part", "name"), [("norms", "model.norm"), ("mlps", "model.layers.1.mlp"), ("mlps", "model.layers.1.mlp.up_proj")]
)
def test_one_module_that_runs_its_stock_code_is_found_whatever_the_report_says(part, name):
    model = tiny("llama")
    report, module = pantile.patch(model), model.get_submodule(name)
    module.__class__ = module._stock
    with coverage.Trace() as trace:
        model(**inputs(model))
    assert [each for each, left in coverage.gaps(model, report, trace).items() if left] == [part]


def test_a_slightly_wrong_weight_is_found():
    model = tiny("llama")
    expected = comparing.unpadded(model)
    model.model.layers[0].self_attn.k_proj.weight.data *= 1.01
    assert "off by" in comparing.difference(comparing.unpadded(model), expected)
