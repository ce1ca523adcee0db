"""What is particular to Qwen3-Next's gated delta net. `test_families` compares the whole model with the stock one."""

import pytest
import torch
from tests.integrations.test_families import SEEDS, eager, results, stacked
from tests.integrations.test_patch import IDS, in_float64
from transformers.models.qwen3_next import modeling_qwen3_next

import pantile
from pantile.runtime.inspection import observe
from pantile.testing import assert_close

LAYER = "model.layers.0.linear_attn"


@torch.no_grad()
def test_a_cache_passes_between_the_stock_and_the_patched_code():
    def run(model, switch=lambda model: None):
        mask, cache, logits = (torch.arange(9) >= torch.tensor([[0], [1]])).long(), {}, []
        for start, stop in ((0, 2), (2, 3), (3, 4), (4, 7), (7, 8), (8, 9)):
            (switch if start != 3 and start != 8 else pantile.unpatch)(model)
            out = model(IDS[:, start:stop], attention_mask=mask[:, :stop], use_cache=True, **cache)
            cache = {(name := "cache" if "cache" in out else "past_key_values"): out[name]}
            logits.append(out.logits[:, -1])
        (cache,) = cache.values()
        return torch.stack(logits), int(getattr(cache.layers[0], "cumulative_length_linear", 9))

    model = eager("qwen3_next", output_router_logits=False).eval()
    (exact, _), (plain, _) = run(in_float64(model)), run(model)
    with observe() as launches:
        ours, count = run(model, pantile.patch)
    assert_close(ours, exact, baseline=plain)
    assert count == 9
    assert [launch.name for launch in launches].count("causal_convolution") == 4


def test_adapters_and_checkpointing():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["in_proj_qkvz", "out_proj", "q_proj"], init_lora_weights=False)
    models = [peft.get_peft_model(eager("qwen3_next", seed=seed), config).requires_grad_() for seed in SEEDS]
    exact = stacked([results(in_float64(model)) for model in models])
    plain = stacked([results(model) for model in models])
    for model in models:
        assert f"base_model.model.{LAYER}" in pantile.patch(model).replaced
        model.gradient_checkpointing_enable()
    for name, value in stacked([results(model) for model in models]).items():
        assert_close(value, exact[name], baseline=plain[name])


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"linear_key_head_dim": 12}, "head size of 12"), ({"hidden_act": "mish"}, "mish, is unknown")],
)
def test_a_layer_that_the_operators_cannot_run_is_left(options, reason):
    assert reason in pantile.patch(eager("qwen3_next", **options)).left[LAYER]


def test_a_replaced_function_is_kept(monkeypatch):
    monkeypatch.setattr(modeling_qwen3_next, "l2norm", lambda x, **_: x)
    assert "l2norm has been replaced" in pantile.patch(eager("qwen3_next")).left[LAYER]
