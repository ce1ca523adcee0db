"""Delta nets: which functions are recognised, and their caches. `test_families` compares a whole model with stock."""

import copy
import importlib.util
import inspect

import pytest
import torch
from tests.integrations.test_families import SEEDS, eager, results, stacked
from tests.integrations.test_packed_sequences import IDS as PACKED
from tests.integrations.test_packed_sequences import POSITIONS, alone, assert_alone
from tests.integrations.test_patch import IDS, in_float64
from transformers.models.qwen3_next import modeling_qwen3_next

import pantile
from model_sweep.building import tiny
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


@torch.no_grad()
@pytest.mark.parametrize(
    ("family", "kernel"),
    [
        pytest.param("qwen3_5", "solve_chunks", marks=pytest.mark.slow),
        ("olmo_hybrid", "solve_chunks"),
        ("kimi_linear", "solve_vector"),
    ],
)
def test_other_families_in_16_bits(family, kernel):
    model = tiny(family).bfloat16()
    mixer = next(each for each in model.modules() if hasattr(each, "conv1d"))
    x = torch.randn(2, 70, model.config.hidden_size).bfloat16()
    exact, plain = copy.deepcopy(mixer).double()(x.double()), mixer(x)
    pantile.patch(model)
    with observe() as launches:
        assert_close(mixer(x), exact, baseline=plain)
    assert {kernel, "causal_convolution", "gated_norm"} <= {launch.name for launch in launches}


@torch.no_grad()
@pytest.mark.slow
def test_packed_sequences_that_the_host_does_not_count_with_a_gate_for_each_channel():
    torch.compiler.reset()
    stock = tiny("kimi_linear")
    model = copy.deepcopy(stock)
    pantile.patch(model)
    found = torch.compile(model, fullgraph=True, backend="eager")(PACKED, position_ids=POSITIONS, use_cache=False)
    assert_alone(found.logits, stock, lambda stock: alone(stock, PACKED))


def test_a_layer_that_the_operator_cannot_run_is_left():
    left = pantile.patch(eager("qwen3_next", linear_key_head_dim=12)).left
    assert "head size of 12" in left[f"{LAYER}.torch_chunk_gated_delta_rule"]


def test_a_replaced_function_is_kept(monkeypatch):
    """The verdict on the stock one is not remembered for it."""
    pantile.patch(eager("qwen3_next"))
    monkeypatch.setattr(modeling_qwen3_next, "l2norm", lambda x, **_: x)
    left = pantile.patch(eager("qwen3_next")).left
    assert "not the gated delta rule" in left[f"{LAYER}.torch_chunk_gated_delta_rule"]


def recurrence(q, k, v, g, beta, initial_state=None, output_final_state=False):
    """A user's own, with a gate for each channel."""
    dtype, outputs = q.dtype, []
    q, k, v, g, beta = (x.float() for x in (q, k, v, g, beta))
    state = q.new_zeros(len(q), *k.shape[2:], v.shape[3]) if initial_state is None else initial_state
    for t in range(q.shape[1]):
        state = state * g[:, t, :, :, None].exp()
        e = beta[:, t, :, None] * (v[:, t] - (k[:, t, :, :, None] * state).sum(2))
        state = state + k[:, t, :, :, None] * e[:, :, None]
        outputs.append((q[:, t, :, :, None] * state).sum(2)[:, None] * q.shape[3] ** -0.5)
    return torch.cat(outputs, 1).to(dtype), state if output_final_state else None


class Mixer(torch.nn.Module):
    def forward(self, x):
        return recurrence(x, x / 4, x, -x.abs(), x[..., 0].sigmoid())[0]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("", ""),
        ("** -0.5", "** -1"),
        (".exp()", ".clamp(min=-50).exp()"),
        ("state = state * g", "state = state.detach() * g"),
        ("* e[:, :, None]", "* e[:, :, None] * 1.01"),
        ("range(q.shape[1])", "range(min(q.shape[1], 4096))"),
        (".to(dtype)", ""),
    ],
)
def test_a_users_function_is_taken_only_if_it_computes_the_rule(old, new, tmp_path):
    source = "\n\n".join(["import torch", inspect.getsource(recurrence).replace(old, new), inspect.getsource(Mixer)])
    (path := tmp_path / "own_mixer.py").write_text(source)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    mixer, x = module.Mixer(), torch.randn(1, 5, 2, 8)
    expected = mixer(x)
    pantile.patch(mixer)
    with observe() as launches:
        torch.testing.assert_close(mixer(x), expected)
    assert ("recur" in {launch.name for launch in launches}) == (old == new)
