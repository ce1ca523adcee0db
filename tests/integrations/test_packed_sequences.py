"""Sequences that are packed into one row each come out as if they were alone."""

import copy
from itertools import accumulate

import pytest
import torch
from tests.integrations.test_families import FAMILIES, eager
from tests.integrations.test_patch import build, in_float64

import pantile
from model_sweep import building
from pantile import ops
from pantile.integrations.huggingface import register
from pantile.testing import assert_close

IDS = torch.randint(3, 96, (2, 12), generator=torch.Generator().manual_seed(0))
ROWS = [[5, 7], [1, 1, 8, 2]]
POSITIONS = torch.tensor([[at for length in row for at in range(length)] for row in ROWS])
STARTS = torch.tensor([0, *accumulate(ROWS[0] + ROWS[1])], dtype=torch.int32)
MARKS = {
    "position_ids": {"position_ids": POSITIONS},
    "no cache": {"position_ids": POSITIONS, "use_cache": False},
    "mask of ones": {"position_ids": POSITIONS, "attention_mask": torch.ones_like(IDS)},
    "offsets": {"cu_seq_lens_q": STARTS, "cu_seq_lens_k": STARTS.clone(), "max_length_q": 8, "max_length_k": 8},
    "seq_idx": {"seq_idx": (POSITIONS == 0).cumsum(1).int()},
}
DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def tiny(family, **options):
    return eager(family, output_router_logits=False, **options)


def alone(model, ids=IDS, rows=ROWS):
    parts = [part for row, lengths in zip(ids, rows, strict=True) for part in row.split(lengths)]
    return torch.cat([model(part[None]).logits[0] for part in parts]).unflatten(0, ids.shape)


def with_gradients(model, logits):
    """All the gradients are one vector, since a small parameter's largest error is mostly chance."""
    gradients = torch.autograd.grad(logits.square().sum(), list(model.parameters()))
    return logits.detach(), torch.cat([each.flatten() for each in gradients])


def assert_alone(found, model, expected=alone):
    """Positions that do not restart round the rotary angles differently, so this is not the accuracy rule."""
    torch.testing.assert_close(found, expected(model), atol=2e-4, rtol=2e-4)


def cache_of(result):
    name = "cache" if "cache" in result else "past_key_values"  # by version
    return {name: result[name]}


@pytest.fixture
def varlen(monkeypatch):
    """For each call of attention: whether it had offsets and no mask."""
    calls, attention = [], ops.attention

    def watched(*args, **options):
        calls.append(options.get("cu_seqlens_q") is not None and options.get("mask") is None)
        return attention(*args, **options)

    monkeypatch.setattr(ops, "attention", watched)
    return calls


@DEVICES
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_gradients(family, device, varlen):
    stock, ids, positions = tiny(family).to(device), IDS.to(device), POSITIONS.to(device)
    model, expected = copy.deepcopy(stock), with_gradients(stock, alone(stock, ids))
    pantile.patch(model)
    assert_alone(model(ids, position_ids=positions).logits, stock, lambda _: expected[0])
    model.gradient_checkpointing_enable()
    _, gradients = with_gradients(model, model(ids, position_ids=positions).logits)
    assert (gradients - expected[1]).norm() < 1e-4 * expected[1].norm()
    assert varlen and all(varlen)


@torch.no_grad()
@pytest.mark.parametrize("marks", MARKS)
@pytest.mark.parametrize("how", ["gemma2", "qwen3_next", "registered mistral", "registered starcoder2"])
def test_every_way_to_mark_them(how, marks, varlen):
    family = how.removeprefix("registered ")
    stock = tiny(family) if family in FAMILIES else build(family, sliding_window=4)
    model = copy.deepcopy(stock)
    pantile.patch(model) if family == how else model.set_attn_implementation(register())
    assert_alone(model(IDS, **MARKS[marks]).logits, stock)
    assert varlen and all(varlen)


@torch.no_grad()
@pytest.mark.parametrize("marks", MARKS)
def test_a_family_that_gives_its_attention_no_positions(marks):
    stock = build("llama4_text", intermediate_size_mlp=32, num_local_experts=2, no_rope_layer_interval=2)
    model = copy.deepcopy(stock)
    model.set_attn_implementation(register())
    assert_alone(model(IDS, **MARKS[marks]).logits, stock)


@torch.no_grad()
def test_the_accuracy_rule_holds():
    model = build(dtype=torch.bfloat16)
    exact, plain = alone(in_float64(model)), alone(model)
    pantile.patch(model)
    assert_close(model(IDS, position_ids=POSITIONS).logits, exact, baseline=plain)


@torch.no_grad()
@DEVICES
@pytest.mark.parametrize(("family", "options"), [("mistral", {}), ("qwen3_next", {}), ("llama", {"is_causal": False})])
def test_with_padding(family, options, device, varlen):
    stock, ids = tiny(family, **options).to(device), IDS.to(device)
    model, mask = copy.deepcopy(stock), torch.ones(2, 14, dtype=torch.bool, device=device)
    mask[0, :2] = mask[1, 12:] = False
    padded, positions = (ids.new_ones(2, 14).masked_scatter(mask, x.to(device)) for x in (IDS, POSITIONS))
    pantile.patch(model)
    found = model(padded, mask.long(), positions).logits[mask].view(2, 12, -1)
    assert_alone(found, stock, lambda stock: alone(stock, ids))
    assert all(varlen)


@torch.no_grad()
@pytest.mark.parametrize("family", ["qwen2", "qwen3_next"])
def test_a_cache_continues_each_rows_last_sequence(family):
    stock, new = tiny(family), torch.tensor([[7, 8, 9], [10, 11, 12]])
    model, logits = copy.deepcopy(stock), []
    pantile.patch(model)
    cache = cache_of(model(IDS, position_ids=POSITIONS))
    for part in (slice(0, 1), slice(1, 3)):
        logits.append(model(new[:, part], position_ids=POSITIONS[:, -1:] + torch.arange(1, 4)[part], **cache).logits)
    longer = torch.cat([IDS, new], 1), [[*row[:-1], row[-1] + 3] for row in ROWS]
    assert_alone(torch.cat(logits, 1), stock, lambda stock: alone(stock, *longer)[:, -3:])
    with pytest.raises(ValueError, match="the cache may hold earlier tokens"):
        model(IDS, position_ids=POSITIONS, **cache)


@torch.no_grad()
def test_an_empty_static_cache(varlen):
    import transformers

    stock = tiny("qwen2")
    model, (name,) = copy.deepcopy(stock), cache_of(stock(IDS))
    pantile.patch(model)
    assert_alone(model(IDS, position_ids=POSITIONS, **{name: transformers.StaticCache(model.config, 16)}).logits, stock)
    assert all(varlen)


@torch.no_grad()
@pytest.mark.parametrize("use_cache", [True, False])
def test_positions_that_only_skip_or_come_with_a_mask_mean_what_they_do_to_stock(use_cache):
    stock = build()
    model, skipping = copy.deepcopy(stock), torch.tensor([[0, 1, 2, 2, 3, 9, 10, 11, 12, 20, 21, 22]])
    pantile.patch(model)
    tree = {"position_ids": POSITIONS, "attention_mask": torch.ones(2, 1, 12, 12, dtype=torch.bool).tril()}
    for given in ({"position_ids": skipping}, tree):
        given = given | {"use_cache": use_cache}
        assert_alone(model(IDS, **given).logits, stock, lambda stock, given=given: stock(IDS, **given).logits)


@torch.no_grad()
@DEVICES
@pytest.mark.parametrize("family", ["mistral", "qwen3_next"])
def test_compiled_whole(family, device):
    torch.compiler.reset()
    stock, ids = tiny(family).eval().to(device), IDS.to(device)
    model = copy.deepcopy(stock)
    pantile.patch(model)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    found = compiled(ids, position_ids=POSITIONS.to(device), use_cache=False).logits
    assert_alone(found, stock, lambda stock: alone(stock, ids))


def test_what_cannot_be_kept_apart_is_refused():
    registered, odd, model = tiny("qwen3_next"), tiny("qwen3_next", linear_key_head_dim=12), build()
    registered.set_attn_implementation(register())
    pantile.patch(odd)
    pantile.patch(model)
    for each in (registered, odd):
        with pytest.raises(ValueError, match="would see each other"):
            each(IDS, position_ids=POSITIONS)
    for message, marks in {
        "must rise from 0 to the batch's 24": {"cu_seq_lens_q": STARTS[:3]},
        "cu_seq_lens_k must equal": {"cu_seq_lens_q": STARTS, "cu_seq_lens_k": 2 * STARTS},
        "seq_idx must have": {"seq_idx": POSITIONS[:, :3]},
    }.items():
        with pytest.raises(ValueError, match=message):
            model(IDS, **marks)


@torch.no_grad()
@pytest.mark.parametrize(
    ("family", "options", "marks"),
    [("gpt2", {}, "offsets"), ("llama4_text", {"attention_chunk_size": 3}, "position_ids")],
    ids=["learnt positions", "chunks"],
)
def test_positions_and_chunks_count_from_each_sequences_start(family, options, marks):
    stock = building.tiny(family, **options)
    model = copy.deepcopy(stock)
    pantile.patch(model)
    assert_alone(model(IDS, **MARKS[marks]).logits, stock)


@torch.no_grad()
@pytest.mark.parametrize(
    ("family", "marks", "reason"),
    [
        ("recurrent_gemma", "no cache", "would see each other in the"),
        ("doge", "position_ids", "in the indexer of DogeAttention"),
        ("bloom", "position_ids", "BloomForCausalLM does not hand these on|in the own code"),
        ("roberta", "offsets", "needs position_ids"),
    ],
)
def test_a_family_that_would_mix_them_refuses_them(family, marks, reason):
    model = building.tiny(family)
    pantile.patch(model)
    with pytest.raises(ValueError, match=reason):
        model(IDS, **MARKS[marks])
    pantile.unpatch(model)
    model(IDS, **MARKS[marks])


@torch.no_grad()
def test_attention_that_is_left_takes_only_what_transformers_keeps_apart():
    stock = build()
    model = copy.deepcopy(stock)
    pantile.patch(model)
    model.set_attn_implementation("sdpa")
    assert_alone(model(IDS, **MARKS["no cache"]).logits, stock)
    with pytest.raises(ValueError, match="would see each other in attention"):
        model(IDS, **MARKS["position_ids"])


@torch.no_grad()
@pytest.mark.parametrize("axes", [3, 4])
def test_positions_of_several_axes(axes, varlen):
    stock = building.tiny("qwen3_vl", building.VISION_LANGUAGE)
    model = copy.deepcopy(stock)
    pantile.patch(model)
    assert_alone(model(IDS, position_ids=POSITIONS.expand(axes, -1, -1)).logits, stock)
    assert varlen and all(varlen)
