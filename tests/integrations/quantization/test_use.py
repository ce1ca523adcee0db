"""What is done with a quantised model once it is loaded."""

import copy

import peft
import pytest
import torch
from torch.testing import assert_close

import pantile

SOME = ["gptq act-order", "compressed fp8 static"]
EXPERTS = ["mxfp4 experts", "compressed fp8 rows experts"]


def each_kind(*quick):
    """The other kinds of module are slow tests."""
    names = [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in SOME + EXPERTS]
    return pytest.mark.parametrize("name", names)


def same(actual, expected):
    assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def with_lora(model, targets="all-linear", **options):
    torch.manual_seed(1)
    options = {"r": 2, "init_lora_weights": False} | options
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=targets, **options))


def gradients(model, tokens):
    model.train()(tokens, labels=tokens).loss.backward()
    return {name: x.grad for name, x in model.named_parameters() if x.requires_grad}


@each_kind(*SOME)
def test_lora_trains_as_on_the_dequantised_model(checkpoint, stock, name, tmp_path):
    stored, targets = checkpoint(name), ["q_proj", "o_proj"] if name in EXPERTS else "all-linear"
    model = stored.load()
    plain, model = with_lora(stock(model), targets), with_lora(model, targets)
    assert type(model.model.model.layers[0].self_attn.q_proj) is peft.tuners.lora.Linear
    same(peft.get_peft_model_state_dict(model), peft.get_peft_model_state_dict(plain))
    same(gradients(model, stored.tokens), gradients(plain, stored.tokens))
    model.save_pretrained(tmp_path / "adapter")
    again = peft.PeftModel.from_pretrained(stored.load(), tmp_path / "adapter")
    assert torch.equal(again(stored.tokens).logits, model.eval()(stored.tokens).logits)


def test_transformers_own_adapter_methods(checkpoint, tmp_path):
    stored = checkpoint("awq")
    model = stored.load(dtype=torch.float16)
    with pytest.raises(ValueError, match="Pantile cannot save a quantised model"):
        model.save_pretrained(tmp_path / "whole")
    assert not any((tmp_path / "whole").iterdir())
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))
    model.save_pretrained(tmp_path / "adapter")
    again = stored.load(dtype=torch.float16)
    again.load_adapter(str(tmp_path / "adapter"))
    options = {"quantization_config": pantile.QuantizationConfig(), "dtype": torch.float16}
    for each in (again, type(model).from_pretrained(tmp_path / "adapter", **options)):
        assert torch.equal(each(stored.tokens).logits, model(stored.tokens).logits)


def test_a_weight_can_be_read_and_never_written(checkpoint, stock):
    stored = checkpoint("awq")
    model = stored.load()
    plain = stock(model)
    weight, expected = (each.model.layers[0].self_attn.k_proj.weight for each in (model, plain))
    assert (weight.shape, weight.dtype, weight.device) == (expected.shape, expected.dtype, expected.device)
    assert torch.equal(weight.T.chunk(2)[1] + 0, expected.T.chunk(2)[1])
    for write in (weight.zero_, weight.data[0].zero_, lambda: torch.neg(expected.data, out=weight)):
        with pytest.raises(RuntimeError, match="a quantised weight cannot be changed"):
            write()
    for safe in (False, True):
        with pytest.raises(RuntimeError, match="no adapter can be merged"):
            with_lora(copy.deepcopy(model), ["q_proj"]).merge_and_unload(safe_merge=safe)
    with pytest.raises(RuntimeError, match="or initialised by changing it"):
        with_lora(copy.deepcopy(model), ["q_proj"], init_lora_weights="pissa")
    same(*(gradients(with_lora(each, ["q_proj"], use_dora=True), stored.tokens) for each in (model, plain)))


@each_kind(SOME[1])
def test_casts_and_copies_keep_the_quantised_tensors(checkpoint, name, tmp_path):
    stored = checkpoint(name)
    model = stored.load()
    expected = model(stored.tokens).logits
    frozen = {key: x.clone() for key, x in model.named_parameters() if not x.requires_grad}
    empty = copy.deepcopy(model).to("meta")
    assert all(x.is_meta for x in empty.parameters())
    empty.to_empty(device="cpu").load_state_dict(model.state_dict())
    assert all(torch.equal(empty.get_parameter(key), x) for key, x in frozen.items())
    torch.save(model, tmp_path / "model.pt")
    assert torch.equal(torch.load(tmp_path / "model.pt", weights_only=False)(stored.tokens).logits, expected)
    model.to("cpu", torch.bfloat16)
    assert frozen and all(torch.equal(model.get_parameter(key), x) for key, x in frozen.items())
    assert all(model.get_parameter(key).dtype is x.dtype for key, x in frozen.items())
    assert model.model.layers[0].self_attn.o_proj.weight.dtype is model(stored.tokens).logits.dtype is torch.bfloat16


@each_kind(SOME[0])
def test_a_device_map_may_put_layers_on_disk(checkpoint, name, tmp_path):
    stored = checkpoint(name)
    expected = stored.load()(stored.tokens).logits
    places = dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    model = stored.load(device_map=places | {"model.layers.0": "disk"}, offload_folder=tmp_path / "disk")
    assert all(x.is_meta for x in model.model.layers[0].parameters())
    assert torch.equal(model(stored.tokens).logits, expected)


@each_kind(SOME[0])
def test_patching_leaves_the_results(checkpoint, name):
    stored = checkpoint(name)
    model = stored.load()
    options = {"max_new_tokens": 2, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(stored.tokens, **options).logits
    replaced = pantile.patch(model).replaced
    if name in EXPERTS:
        assert replaced["model.layers.0.mlp.experts"] == "moe"
    else:
        assert replaced["model.layers.0.mlp.up_proj"] == ("fp8_linear" if "fp8" in name else "int4_linear")
        assert replaced["model.layers.0.mlp"] == "silu_mul"
    same(model.generate(stored.tokens, **options).logits, expected)


@each_kind(SOME[1])
def test_a_block_compiles_into_one_graph(checkpoint, name):
    mlp, x = checkpoint(name).load().model.layers[0].mlp, torch.randn(1, 3, 64, requires_grad=True)
    torch._dynamo.reset()
    results = [each(x) for each in (mlp, torch.compile(mlp, fullgraph=True, backend="aot_eager"))]
    results = [y[0] if isinstance(y, tuple) else y for y in results]
    assert torch.equal(*results)
    same(*(torch.autograd.grad(y.square().sum(), x) for y in results))


@each_kind()
def test_a_block_is_exported(checkpoint, name):
    mlp, x = checkpoint(name).load().model.layers[0].mlp, torch.randn(1, 3, 64)
    assert_close(torch.export.export(mlp, (x,)).module()(x), mlp(x), rtol=0, atol=0)
