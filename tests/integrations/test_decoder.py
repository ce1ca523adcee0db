"""`PagedDecoder`, and the generator of the examples on it."""

import copy
import os
import runpy
from pathlib import Path

import pytest
import torch
import transformers

import pantile as pt
from pantile.runtime.inspection import observe
from pantile.testing import assert_close

Generator = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "generate.py"))["Generator"]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
SIZES = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 80, "num_hidden_layers": 2, "head_dim": 16}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 128, "initializer_range": 0.2}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32, "rope_theta": 1e4}
FAMILIES = {
    "llama": {"rope_parameters": YARN, "mlp_bias": True, "tie_word_embeddings": True},
    "mistral": {"sliding_window": 5},
    "qwen2": {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
    "qwen3": {},
}


def tiny(family="llama", **settings):
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **SIZES, **settings)
    )
    with torch.no_grad():
        for vector in (x for x in model.parameters() if x.ndim == 1):
            vector += 0.2 * torch.randn_like(vector)
    return model.eval()


def greedy(model, prompt, count):
    ids = torch.tensor([prompt], device=model.device)
    made = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False, eos_token_id=None
    )
    return made[0, len(prompt) :].tolist()


def prefill(decoder, ids):
    at = torch.arange(len(ids), device=ids.device)
    return decoder(ids, at, at, at[None, :3], at[-1:] + 1, torch.tensor([0, len(ids)], device=ids.device))


def assert_follows(decoder, model):
    ids = torch.randint(96, (12,), device=model.device)
    with torch.no_grad():
        plain, exact = (each(ids[None]).logits[:, -1] for each in (model, copy.deepcopy(model).double()))
    assert_close(prefill(decoder, ids), exact, baseline=plain)


def train(model):
    ids = torch.randint(96, (1, 8), device=model.device)
    model(ids, labels=ids).loss.backward()
    torch.optim.SGD(model.parameters(), 0.5).step()


def change_settings(model):
    model.model.rotary_emb.inv_freq /= 4
    model.model.layers[0].self_attn.scaling, model.model.norm.variance_epsilon = 1.0, 0.5
    model.config.sliding_window = 2


CHANGES = {
    "optimiser": train,
    "load_state_dict": lambda model: model.load_state_dict(tiny("qwen2").state_dict()),
    "assign": lambda model: model.load_state_dict(tiny("qwen2").state_dict(), assign=True),
    "data": lambda model: setattr(model.model.layers[0].self_attn.k_proj.weight, "data", torch.randn(32, 64)),
    "module": lambda model: setattr(model.model.layers[1].mlp, "up_proj", torch.nn.Linear(64, 80)),
    "vocabulary": lambda model: model.resize_token_embeddings(104, mean_resizing=False),
    "dtype": lambda model: model.half(),
    "settings": change_settings,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_decoder_follows_its_model(change):
    model = tiny("qwen2", **FAMILIES["qwen2"])
    decoders = pt.PagedDecoder(model, 3, 4), pt.PagedDecoder(model, 3, 4)
    CHANGES[change](model)
    for decoder in decoders:
        assert_follows(decoder, model)


def test_joined_weights_are_the_models_own(tmp_path):
    with torch.inference_mode():
        pt.PagedDecoder(model := tiny(), 3, 4)
    for each in (model, model := tiny()):
        decoder = pt.PagedDecoder(each, 3, 4)
        with observe() as launches:
            prefill(decoder, torch.arange(5))
        assert [launch.name for launch in launches].count("product") == 2 * 4 + 1
    storages = {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in model.parameters()}
    assert sum(storages.values()) == 4 * model.num_parameters()
    model.save_pretrained(tmp_path)
    assert_follows(decoder, transformers.AutoModelForCausalLM.from_pretrained(tmp_path))


def test_weights_that_others_share_stay_where_they_are():
    model = tiny()
    attention = model.model.layers[1].self_attn
    attention.v_proj.weight = attention.k_proj.weight
    alias = model.model.layers[0].mlp.up_proj.weight.detach()
    decoder = pt.PagedDecoder(model, 3, 4)
    alias.zero_()
    train(model)
    assert torch.equal(alias, model.model.layers[0].mlp.up_proj.weight)
    assert_follows(decoder, model)


@pytest.mark.gpu
def test_a_captured_graph_sees_an_optimiser_step():
    model, at = tiny().cuda(), torch.arange(3, device="cuda")
    decoder, graph = pt.PagedDecoder(model, 3, 4), torch.cuda.CUDAGraph()
    inputs = at[2:], at[:1], at[:1], at[None], at[1:2]
    before = decoder(*inputs)
    with torch.cuda.graph(graph):
        logits = decoder(*inputs)
    train(model)
    graph.replay()
    assert torch.equal(logits, decoder(*inputs)) and not torch.equal(logits, before)
    assert_follows(decoder, model)
    assert decoder(at[2:], at[:1] + 128, *inputs[2:]).isnan().all()


def test_what_a_decoder_cannot_follow_is_refused():
    model, at = tiny(rope_parameters=YARN), torch.arange(1)
    decoder = pt.PagedDecoder(model, 4)
    with pytest.raises(ValueError, match="positions must be below max_length, 128, got 128"):
        decoder(at, at + 128, at, at[None], at + 1)
    hooked(model)
    with pytest.raises(ValueError, match="has hooks"):
        decoder(at, at, at, at[None], at + 1)


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_after_a_prompt_and_after_a_step(family):
    model, ids, at = tiny(family, **FAMILIES[family]), torch.randint(96, (12,)), torch.arange(12)
    decoder, table = pt.PagedDecoder(model, 4, 4), torch.tensor([[3, 0, 2]])
    inputs = torch.stack([ids, at, table[0, at // 4] * 4 + at % 4])
    prompt = decoder(*inputs[:, :11], table, at[11:], torch.tensor([0, 11]))
    ours = torch.cat([prompt, decoder(*inputs[:, 11:], table, at[11:] + 1)])
    with torch.no_grad():
        plain, exact = model(ids[None]).logits[0, -2:], model.double()(ids[None]).logits[0, -2:]
    assert_close(ours, exact, baseline=plain)


@pytest.mark.parametrize("device", DEVICES)
def test_requests_that_come_and_go_get_the_stock_tokens(device):
    model = tiny().to(device)
    prompts = [torch.randint(3, 96, (length,)).tolist() for length in (5, 37, 1, 18, 9)]
    expected = [greedy(model, prompt, 6) for prompt in prompts]
    stop = expected[0][2]
    expected = [tokens[: tokens.index(stop) + 1] if stop in tokens else tokens for tokens in expected]
    generator = Generator(model, pages=5, batch=3, budget=16)
    assert generator.generate(prompts, 6, stop={stop}) == expected
    assert sorted(generator.free) == [*range(5)] and bool(generator.graphs) == (device == "cuda")
    with pytest.raises(ValueError, match="at most 80 tokens"):
        generator.generate([[1] * 78], 3)


def hooked(model):
    model.model.layers[1].mlp.register_forward_hook(lambda *_: None)
    return model


def wrapped(model):
    model.lm_head = torch.nn.Sequential(model.lm_head)
    return model


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: tiny("gemma2"), "got Gemma2ForCausalLM"),
        (lambda: tiny(hidden_act="relu"), "not known: model.layers.0.mlp.act_fn"),
        (lambda: wrapped(tiny()), "not known: lm_head"),
        (lambda: hooked(tiny()), "hooks on model.layers.1.mlp"),
        (lambda: tiny(is_causal=False), "is bidirectional"),
        (lambda: tiny().double(), "unlike model.embed_tokens.weight"),
        (lambda: tiny(rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}), "dynamic rotary"),
    ],
)
def test_a_model_whose_maths_is_not_known_is_refused(make, reason):
    with pytest.raises(ValueError, match=f"PagedDecoder: model .*{reason}"):
        pt.PagedDecoder(make(), 4)


def test_a_patched_model_serves_too():
    model, prompt = tiny(), [4, 9, 2]
    expected = greedy(model, prompt, 3)
    pt.patch(model)
    assert Generator(model, pages=2).generate([prompt], 3) == [expected]


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_smollm2_gives_the_stock_tokens(device):
    """`PANTILE_TEST_MODEL` may name a folder that holds the model."""
    name = os.environ.get("PANTILE_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    texts = [
        "The capital of France is",
        "Water boils at one hundred degrees, and if you cool it enough it",
        "Hi",
        "1, 2,",
    ]
    prompts = tokenizer(texts)["input_ids"]
    ours = Generator(model, pages=8, batch=3, budget=12).generate(prompts, 20)
    assert ours == [greedy(model, prompt, 20) for prompt in prompts]
    assert "Paris" in tokenizer.decode(ours[0])
