"""Models on our attention: padding, caches and windows, and a real model's tokens."""

import copy
import inspect

import pytest
import torch
import transformers
from tests.integrations.test_patch import IDS, build

import pantile
from pantile.integrations.huggingface import register
from pantile.runtime.inspection import observe
from pantile.testing import assert_close

LEFT = (torch.arange(9) >= torch.tensor([[0], [4]])).long()
SLIDING = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}  # one full layer, and one sliding


def on_our_attention(model, function):
    """Calls `function` on the model, patched, and makes sure that our attention ran."""
    model = copy.deepcopy(model)
    pantile.patch(model)
    with observe() as launches:
        result = function(model)
    assert "attention" in {launch.name for launch in launches}
    return result


def assert_same_logits(model, function):
    with torch.no_grad():
        exact, plain = function(copy.deepcopy(model).double()), function(model)
        assert_close(on_our_attention(model, function), exact, baseline=plain)


@pytest.mark.parametrize(
    ("family", "options", "mask"),
    [("llama", {}, LEFT), ("llama", {}, LEFT.flip(1)), ("qwen2", SLIDING, LEFT), ("llama", {"is_causal": False}, LEFT)],
    ids=["left", "right", "sliding", "bidirectional"],
)
def test_padding_is_not_attended_to(family, options, mask):
    model = build(family, torch.bfloat16, **options)
    assert_same_logits(model, lambda model: model(IDS, attention_mask=mask).logits[mask == 1])


def test_a_bidirectional_model_with_no_mask():
    assert_same_logits(build(dtype=torch.bfloat16, is_causal=False), lambda model: model(IDS).logits)


def test_packed_positions_keep_their_sequences_apart():
    positions = torch.tensor([[0, 1, 2, 3, 0, 1, 0, 1, 2]])
    model = build(dtype=torch.bfloat16)
    assert_same_logits(model, lambda model: model(IDS, position_ids=positions, use_cache=False).logits)


@pytest.mark.parametrize("static", [False, True], ids=["dynamic", "static"])
@pytest.mark.parametrize("padded", [False, True], ids=["whole", "padded"])
def test_a_prompt_in_chunks(static, padded):
    def in_chunks(model):
        cache = transformers.StaticCache(model.config, 16) if static else transformers.DynamicCache(config=model.config)
        name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"  # by version
        logits = [
            model(IDS[:, a:b], attention_mask=LEFT[:, :b] if padded else None, **{name: cache}).logits
            for a, b in ((0, 5), (5, 8), (8, 9))
        ]
        return torch.cat(logits, 1)[LEFT == 1]

    assert_same_logits(build("qwen2", torch.bfloat16, **SLIDING), in_chunks)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(("family", "options"), [("llama", {}), ("mistral", {"sliding_window": 11})], ids=str)
def test_a_left_padded_batch_generates_the_stock_tokens(family, options, cache):
    def generate(model):
        lengths = {"max_new_tokens": 5, "min_new_tokens": 5}
        return model.generate(IDS * LEFT, attention_mask=LEFT, cache_implementation=cache, do_sample=False, **lengths)

    model = build(family, **options)
    assert torch.equal(on_our_attention(model, generate), generate(model))


def test_gradients_of_a_left_padded_batch():
    def gradients(model):
        labels = IDS.masked_fill((LEFT * LEFT.roll(1, 1)) == 0, -100)
        return torch.autograd.grad(model(IDS, attention_mask=LEFT, labels=labels).loss, list(model.parameters()))

    model = build(dtype=torch.bfloat16)
    assert_close(
        on_our_attention(model, gradients), gradients(copy.deepcopy(model).double()), baseline=gradients(model)
    )


def test_a_padded_model_compiles_whole():
    torch.compiler.reset()
    model = build(num_hidden_layers=1)
    pantile.patch(model)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    with torch.no_grad():
        assert torch.equal(*(each(IDS, attention_mask=LEFT, use_cache=False).logits for each in (compiled, model)))


def test_a_model_that_is_not_patched_can_select_it():
    """Gemma 2 caps its scores, which of the stock implementations only the eager one does."""
    options = {"head_dim": 8, "sliding_window": 4, "attn_logit_softcapping": 0.05, "attn_implementation": "eager"}
    model = build("gemma2", torch.bfloat16, **options)

    def logits(model):
        return model(IDS, attention_mask=torch.ones_like(IDS)).logits

    exact, plain = logits(copy.deepcopy(model).double()), logits(model)
    model.set_attn_implementation(register())
    with observe() as launches:
        assert_close(logits(model), exact, baseline=plain)
    assert "attention" in {launch.name for launch in launches}


def test_a_shard_of_the_queries_with_all_the_keys_is_refused():
    model = build()
    attention = model.model.layers[0].self_attn
    attention.q_proj, attention.o_proj = torch.nn.Linear(32, 16), torch.nn.Linear(16, 32)
    pantile.patch(model)
    with pytest.raises(ValueError, match="q_proj must give 2 heads for each of k_proj's, got 2 and 2"):
        model(IDS)


def test_attention_weights_need_the_eager_implementation():
    model = build()
    pantile.patch(model)
    with pytest.raises(ValueError, match="set_attn_implementation"):
        model(IDS, output_attentions=True)
    model.set_attn_implementation("eager")
    assert model(IDS, output_attentions=True).attentions[0].shape == (2, 4, 9, 9)


@pytest.mark.slow
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_smollm2_gives_the_stock_tokens_for_a_padded_batch(cache):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompts = ["The capital of France is", "Water boils at one hundred degrees, and if you cool it enough it", "Hi"]
    batch = tokenizer(prompts, padding=True, return_tensors="pt")
    assert len(set(batch["attention_mask"].sum(1).tolist())) == 3

    def generate(model):
        lengths = {"max_new_tokens": 8, "min_new_tokens": 8}
        return model.generate(**batch, cache_implementation=cache, do_sample=False, **lengths)

    ours = on_our_attention(model, generate)
    assert torch.equal(ours, generate(model))
    assert "Paris" in tokenizer.decode(ours[0])
