"""`register` and `patch` on other families than the known ones: the eager model's results, or a refusal."""

import contextlib
import copy
import inspect

import pytest
import torch
from tests.integrations.test_patch import build
from transformers.models.auto import modeling_auto as auto

import pantile
from model_sweep import building
from model_sweep.configurations import configuration
from pantile import ops
from pantile.integrations.huggingface import attend, register

IDS = torch.randint(3, 60, (2, 12), generator=torch.Generator().manual_seed(0))
LEFT = (torch.arange(12) >= torch.tensor([[0], [4]])).long()
MAPPINGS = {
    "AutoModelForSeq2SeqLM": auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForMaskedLM": auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "AutoModelForImageTextToText": auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    "AutoModelForCausalLM": auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForImageClassification": auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
}


def tiny(family, kind=None, implementation="eager", **options):
    kind = kind or next(kind for kind, names in MAPPINGS.items() if family in names)
    return building.tiny(family, kind, implementation, **options)


@torch.no_grad()
def outcomes(model):
    """Logits with no mask, and those of the tokens that are not padding, with padding on either side."""
    if "input_ids" not in inspect.signature(model.forward).parameters or "Classification" in type(model).__name__:
        return [model(pixel_values=torch.linspace(0, 999, 3072).sin().view(1, 3, 32, 32)).logits]
    found, extra = [], {"decoder_input_ids": IDS.flip(1)} if model.config.is_encoder_decoder else {}
    for mask in (None, LEFT, LEFT.flip(1)):
        logits = model(input_ids=IDS, attention_mask=mask, **extra).logits
        found.append(logits if mask is None or extra else logits[mask == 1])
    return found


def assert_same(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).abs().max() <= 1e-3 * theirs.abs().max()


def registered(family, kind, **options):
    try:
        return tiny(family, kind, register(), **options)
    except KeyError:  # it picks its layers from a table of its own, which leaves only its masks to us
        model = tiny(family, kind, **options)
        model.set_attn_implementation(register())
        return model


def refusal(family, kind=None, **options):
    """Compares the family, registered and patched, with its eager self. Gives the message if it is refused."""
    stock = tiny(family, kind, **options)
    expected = outcomes(stock)
    pantile.patch(stock)
    assert_same(outcomes(stock), expected)
    try:
        found = outcomes(registered(family, kind, **options))
    except ValueError as error:
        return str(error)
    assert_same(found, expected)


@pytest.mark.parametrize("family", ["deepseek_v4", "git", "pegasus_x", "bigbird_pegasus", "bert", "t5", "modernbert"])
def test_a_family_gives_the_stock_logits(family):
    assert refusal(family) is None


@pytest.mark.parametrize("bidirectional", [True, False])
def test_paligemma_2(bidirectional):
    text = configuration("gemma2", {"use_bidirectional_attention": bidirectional}).to_dict()
    assert refusal("paligemma", text_config=text) is None
    model = tiny("paligemma", text_config=text)
    prefix = {"input_ids": IDS, "token_type_ids": (torch.arange(12) >= 5).long().expand(2, -1)}
    expected = model(**prefix).logits
    assert "attention" in pantile.patch(model).replaced.values()
    assert_same([model(**prefix).logits], [expected])


def test_paligemma_keeps_the_results_of_sdpa():
    """Its layers are bidirectional where they get no mask, so without padding they differ from the eager ones."""
    model = tiny("paligemma", implementation="sdpa")
    expected = outcomes(model)
    assert "attention" in pantile.patch(model).replaced.values()
    assert_same(outcomes(model), expected)


def test_minimax_m3_is_refused_for_its_block_indices():
    sparse = {"layer_types": ["full_attention", "minimax_m3_sparse"], "index_block_size": 2, "index_topk_blocks": 2}
    assert "block_indices" in refusal("minimax_m3_vl_text", **sparse)


def test_an_unknown_argument_is_refused():
    model = build()
    pantile.patch(model)
    model(IDS, token_type_ids=torch.zeros_like(IDS), block_indices=None)
    with pytest.raises(ValueError, match="LlamaAttention gives attention the argument block_indices"):
        model(IDS, block_indices=IDS)


@torch.no_grad()
@pytest.mark.parametrize("family", ["llama", "mistral", "starcoder2"])
def test_a_mask_or_a_switch_of_the_callers(family):
    stock = build(family, sliding_window=4, attn_implementation="eager")
    model = copy.deepcopy(stock)
    model.set_attn_implementation(register())
    prefix = torch.zeros(12, 12).masked_fill(torch.ones(12, 12).triu(1).bool() & (torch.arange(12) > 4), -1e9)
    masks = prefix.expand(2, 1, -1, -1), torch.randn(1, 4, 12, 12)
    for given in ({"is_causal": False}, *({"attention_mask": mask} for mask in masks)):
        assert_same([model(IDS, **given).logits], [stock(IDS, **given).logits])


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_a_mask_is_written_out_only_for_a_model_that_uses_it(mode, monkeypatch):
    masks, attention = [], ops.attention
    monkeypatch.setattr(ops, "attention", lambda *qkv, **given: masks.append(given["mask"]) or attention(*qkv, **given))

    def hide_a_key(module, args, kwargs):
        kwargs["attention_mask"][..., 2] = -1e9

    models = [build("starcoder2", sliding_window=4, attn_implementation=name) for name in ("eager", register())]
    with mode():
        assert_same(*([model(IDS).logits] for model in models))
        assert masks == [None, None]
        for model in models:
            model.model.layers[1].self_attn.register_forward_pre_hook(hide_a_key, with_kwargs=True)
        assert_same(*([model(IDS).logits] for model in models))


@pytest.mark.parametrize("whole", [True, False], ids=["whole", "by layer"])
def test_another_family_compiles(whole):
    torch.compiler.reset()
    model = build("starcoder2", sliding_window=4, num_hidden_layers=1, attn_implementation=register())
    with torch.no_grad():
        expected = model(IDS).logits
        (model if whole else model.model.layers[0]).compile(backend="eager", fullgraph=whole)
        assert_same([model(IDS).logits], [expected])


def test_a_layer_that_says_nothing_is_not_causal():
    q, k, v = torch.randn(3, 1, 2, 5, 8)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2)
    torch.testing.assert_close(attend(torch.nn.Module(), q, k, v, None)[0], expected)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "family"), [(kind, family) for kind, names in MAPPINGS.items() for family in names])
def test_every_family(kind, family):
    try:
        model = tiny(family, kind)
        if not all(each.isfinite().all() for each in outcomes(model)):
            raise FloatingPointError
    except Exception as error:
        pytest.skip(f"the stock model does not run at these sizes: {type(error).__name__}")
    message = refusal(family, kind)
    assert message is None or "Pantile does not know" in message or "head size" in message
