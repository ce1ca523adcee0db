"""Each family, patched, against its stock model in float32: logits, losses, gradients and tokens."""

import copy
from collections import Counter

import pytest
import torch
from tests.integrations.test_patch import IDS, build, in_float64

import pantile
from pantile.runtime.inspection import observe
from pantile.testing import assert_close

ALTERNATING = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 0.5}
GEMMA = {**ALTERNATING, "head_dim": 16, "query_pre_attn_scalar": 4, "final_logit_softcapping": 1.5}
FAMILIES = {
    "llama": {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 100.0}},
    "mistral": {"sliding_window": 4},
    "qwen2": {**ALTERNATING, "use_sliding_window": True},
    "qwen3": {"head_dim": 16},
    "smollm3": {"no_rope_layers": [1, 0]},
    "granite": {"logits_scaling": 3.0, "residual_multiplier": 0.5, "attention_multiplier": 0.2},
    "gemma2": {**GEMMA, "attn_logit_softcapping": 0.5},
    "gemma3_text": {**GEMMA, "attn_logit_softcapping": 0.5},  # which its attention ignores
    "mixtral": {**EXPERTS, "num_local_experts": 4},
    "qwen3_moe": {**EXPERTS, "num_experts": 4, "moe_intermediate_size": 24, "mlp_only_layers": [0]},
    "qwen3_next": {
        **EXPERTS,
        "num_experts": 4,
        "moe_intermediate_size": 24,
        "shared_expert_intermediate_size": 16,
        "mlp_only_layers": [0],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 16,
        "head_dim": 16,
        "layer_types": ["linear_attention", "full_attention"],
        "rms_norm_eps": 0.01,  # or the gated norm magnifies the rounding of outputs that nearly cancel
    },
    "gpt_oss": {**EXPERTS, **ALTERNATING, "num_local_experts": 4, "head_dim": 16, "initializer_range": 0.2},
}
SEEDS = range(8)
EVERY = pytest.mark.parametrize("family", FAMILIES)


def eager(family, **options):
    """Of the stock implementations, only the eager ones have every family's maths, and in float64."""
    chosen = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = build(family, **chosen | FAMILIES[family] | options).train()
    for layer in model.model.layers if family == "gpt_oss" else ():
        layer.mlp.experts.limit = 1.0  # so that many values are clamped
    return model


def results(model, logits=True):
    """By name: the logits, the losses, the routers' logits and every gradient."""
    out = model(IDS, labels=IDS)
    names, parameters = zip(*model.named_parameters())
    assert (out.logits is not None) == logits
    found = {name: out[name] for name in ("loss", "logits", "aux_loss") if name in out}
    routers = {f"router {i}": x for i, x in enumerate(out.get("router_logits", ()))}
    return found | routers | dict(zip(names, torch.autograd.grad(out.loss, parameters)))


def stacked(each):
    """Several models' results as one. A single tiny model's largest error is mostly chance, and varies by CPU."""
    return {name: torch.stack([found[name] for found in each]) for name in each[0]}


@EVERY
def test_logits_losses_and_gradients_agree(family):
    models = [eager(family, seed=seed) for seed in SEEDS]
    exact = stacked([results(in_float64(model)) for model in models])
    plain = stacked([results(model) for model in models])
    for skip_logits in (False, True):
        each = []
        for model in models:
            report = pantile.patch(model, skip_logits=skip_logits)
            with observe() as launches:
                each.append(results(model, not skip_logits))
        ours = stacked(each)
        assert set(exact) - set(ours) == ({"logits"} if skip_logits else set())
        for name in ours:
            assert_close(ours[name], exact[name], baseline=plain[name])
        assert list(report.left) == ["model.embed_tokens"]
        assert report.replaced[""] == ("linear_cross_entropy" if skip_logits else "cross_entropy")
        kernels = Counter(launch.name for launch in launches)
        expected = {"smollm3": (2, 2, 0), "qwen3_next": (1, 2, 1)}.get(family, (2, 4, 0))
        assert (
            kernels["attention"],
            kernels["rope"] + kernels["rope_per_element"],
            kernels["causal_convolution"],
        ) == expected
        assert kernels["choose_experts"] == kernels["gate_backward"] == len(ours.keys() & {"router 0", "router 1"})


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", ["mistral", "gemma2", "gemma3_text", "mixtral", "qwen3_next", "gpt_oss"])
def test_a_padded_batch_generates_the_stock_tokens(family, cache):
    mask = (torch.arange(9) >= torch.tensor([[0], [3]])).long()
    options = {"attention_mask": mask, "max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False}
    model = eager(family, output_router_logits=False).eval()
    model.generation_config.cache_implementation = cache
    expected = model.generate(IDS, **options)
    pantile.patch(model, skip_logits=True)
    assert torch.equal(model.generate(IDS, **options), expected)


@EVERY
def test_a_model_made_float64_later_runs_as_stock(family):
    model = eager(family)
    expected = copy.deepcopy(model).double()(IDS, labels=IDS).loss
    pantile.patch(model, skip_logits=True)
    with observe() as launches:
        torch.testing.assert_close(model.double()(IDS, labels=IDS).loss, expected)
    assert not launches


@EVERY
def test_unpatch_restores_classes_attributes_and_results(family):
    def state(model):
        modules = [(type(module), set(vars(module))) for module in model.modules()]
        return modules, model.config._attn_implementation, model.config.to_dict()

    model = eager(family)
    expected, before = model(IDS, labels=IDS).loss, state(model)
    pantile.patch(model)
    pantile.patch(model, skip_logits=True)
    for each in (copy.deepcopy(model), model):
        pantile.unpatch(each)
        assert state(each) == before
        assert torch.equal(each(IDS, labels=IDS).loss, expected)


def test_a_sliding_window_needs_no_mask():
    model, masks = eager("mistral"), []
    pantile.patch(model)
    attention = model.model.layers[0].self_attn
    attention.register_forward_pre_hook(
        lambda _, args, kwargs: masks.append(kwargs["attention_mask"]), with_kwargs=True
    )
    model(IDS)
    assert [(mask.request.written, mask.request._seen) for mask in masks] == [(None, None)]


def test_a_hook_on_a_gemma_head_norm_sees_the_stock_layout():
    model, seen = eager("gemma3_text"), []
    model.model.layers[0].self_attn.q_norm.register_forward_hook(lambda _, args, out: seen.append(out))
    model(IDS)
    pantile.patch(model)
    model(IDS)
    torch.testing.assert_close(*seen)


@EVERY
def test_the_default_implementations_are_replaced(family):
    model = build(family, **FAMILIES[family])
    chosen = model.config._attn_implementation
    assert list(pantile.patch(model).left) == ["model.embed_tokens"]
    pantile.unpatch(model)
    assert model.config._attn_implementation == chosen != "pantile"


def test_another_experts_implementation_is_left():
    model = eager("mixtral")
    model.config._experts_implementation = "deepgemm"
    assert "deepgemm was chosen" in pantile.patch(model).left["model.layers.0.mlp.experts"]
