"""Each format's checkpoints give what its own tools give."""

import pytest
import torch
import transformers
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import pantile
from pantile.integrations.quantization.modules import Quantized

INT4 = ["awq", "gptq", "gptq act-order", "compressed int4"]
FP8 = ["compressed fp8 static", "compressed fp8 rows", "compressed fp8 blocks", "fbgemm", "fp8 ue8m0"]
INT4_EXPERTS = ["awq experts", "gptq experts", "compressed int4 experts", "mxfp4 experts"]
FP8_EXPERTS = ["compressed fp8 rows experts", "fp8 experts"]
LAYER = "model.layers.0"


def logits(model, tokens):
    with torch.no_grad():
        return model(tokens.to(model.device)).logits.cpu()


def same(actual, expected):
    assert_close(actual, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", INT4 + FP8 + INT4_EXPERTS + FP8_EXPERTS)
def test_weights_and_logits_are_those_of_the_tool(checkpoint, stock, name):
    stored = checkpoint(name)
    model, report = stored.load(shards=3, output_loading_info=True)
    assert not any(report.values())
    quantized = {key for key, module in model.named_modules() if isinstance(module, Quantized)}
    assert (f"{LAYER}.mlp.experts" if "experts" in name else f"{LAYER}.mlp.down_proj") in quantized
    assert model.config.to_dict()["quantization_config"] == stored.settings
    plain = stock(model)
    for key, x in plain.named_parameters():
        probe = torch.arange(x.shape[-1], dtype=torch.float64).mul(1.7).sin()
        assert_close(x.double() @ probe, stored.expected[key], rtol=1e-12, atol=1e-12)
    found = logits(model, stored.tokens)
    same(found, logits(plain, stored.tokens))
    if name in INT4 + INT4_EXPERTS:
        same(found, stored.expected["logits"])
    elif "logits with activations" in stored.expected:
        same(found, stored.expected["logits with activations"])


def test_limits_and_powers_of_two_come_from_the_configuration(checkpoint):
    found = [checkpoint(name).load().model.layers[0].mlp.up_proj.matrix()[3:] for name in ("fbgemm", "fp8 ue8m0")]
    assert found == [("row", 2.0), ("power of two", None)]


@pytest.mark.gpu
@pytest.mark.parametrize("name", INT4 + FP8 + INT4_EXPERTS + FP8_EXPERTS)
def test_on_a_gpu(checkpoint, name):
    """FP8 tensor cores round their sums, after which a later layer's input may round to another code."""
    stored = checkpoint(name)
    expected, found = logits(stored.load(), stored.tokens), logits(stored.load(device_map="cuda"), stored.tokens)
    assert (found - expected).norm() < (0.05 if name in FP8 + FP8_EXPERTS else 1e-4) * expected.norm()
    assert torch.equal(logits(stored.load().cuda(), stored.tokens), found)


@pytest.mark.parametrize("name", ["awq", "fbgemm", "mxfp4 experts"])
def test_no_quantised_matrix_is_made_in_floats(checkpoint, name):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            for x in torch.utils._pytree.tree_leaves(result):
                if isinstance(x, torch.Tensor) and x.dtype.is_floating_point and x.itemsize > 1 and not x.is_meta:
                    self.size = max(self.size, x.numel())
            return result

    with Largest() as largest:
        model = checkpoint(name).load(dtype="auto")
    smallest = 3 * 64 * 64 if "experts" in name else 64 * 64
    assert 0 < largest.size < smallest
    assert model.dtype is (torch.float16 if name == "awq" else torch.bfloat16)


def test_weights_that_are_left_out_or_tied_stay_as_they_are(checkpoint):
    stored = checkpoint("awq")
    name, before = f"{LAYER}.mlp.up_proj", stored.load()
    stored.tensors = {key: x for key, x in stored.tensors.items() if not key.startswith(name)}
    stored.tensors[f"{name}.weight"] = before.get_submodule(name).weight.clone()
    stored.settings["modules_to_not_convert"] = ["up_proj", "gate"]
    model = stored.load()
    assert type(model.get_submodule(name)) is torch.nn.Linear
    assert model.lm_head.weight is model.model.embed_tokens.weight
    same(logits(model, stored.tokens), stored.expected["logits"])


def test_a_head_may_be_quantised(checkpoint):
    stored = checkpoint("compressed fp8 rows")
    weight = stored.tensors["lm_head.weight"] = (100 * stored.tensors["lm_head.weight"]).to(torch.float8_e4m3fn)
    stored.tensors["lm_head.weight_scale"], stored.settings["ignore"] = torch.full((32, 1), 0.5), []
    assert torch.equal(stored.load().lm_head.weight.clone(), weight.float() / 2)
    stored.config["tie_word_embeddings"] = True
    with pytest.raises(ValueError, match=r"lm_head\.weight is quantised and tied"):
        stored.load()


def test_other_classes_and_names_load(checkpoint):
    stored = checkpoint("gptq act-order")
    expected = stored.load().model(stored.tokens).last_hidden_state
    assert torch.equal(stored.load(transformers.AutoModel)(stored.tokens).last_hidden_state, expected)
    classifier = stored.load(transformers.AutoModelForSequenceClassification, num_labels=3)
    assert classifier(stored.tokens).logits.shape == (1, 3)
    stored.tensors |= {key.replace(".0.", ".1."): x.clone() for key, x in stored.tensors.items()}  # a layer too many
    stored.tensors = {key.removeprefix("model.").replace("mlp", "ffn"): x for key, x in stored.tensors.items()}
    same(logits(stored.load(key_mapping={"ffn": "mlp"}), stored.tokens), stored.expected["logits"])


def test_the_second_version_of_gptq_and_its_overrides(checkpoint):
    stored = checkpoint("gptq")
    stored.tensors |= {key: x + 0x11111111 for key, x in stored.tensors.items() if key.endswith("qzeros")}
    with pytest.raises(ValueError, match='sym is true, but read as "gptq" its qzeros are not all 8'):
        stored.load()
    stored.settings |= {"format": "gptq_v2", "checkpoint_format": "gptq_v2", "group_size": 64}
    stored.settings["dynamic"] = {"-:.*visual": {}, r"+:.*\.layers\.0\.": {"group_size": 32, "bits": 4}}
    same(logits(stored.load(), stored.tokens), stored.expected["logits"])


def test_compressed_tensors_with_act_order_and_several_groups(checkpoint):
    """Releases of compressed-tensors before 0.21 wrote `weight_g_idx`."""
    stored = checkpoint("compressed int4")
    name, groups = f"{LAYER}.mlp.down_proj", stored.settings["config_groups"]
    before = stored.load().get_submodule(name).weight.clone()
    groups["ordered"] = {
        "targets": ["re:.*down_proj$"],
        "weights": groups["group_0"]["weights"] | {"actorder": "group"},
    }
    order = torch.tensor([0, 4, 1, 5, 6, 2, 7, 3])  # of words, which hold eight columns each
    stored.tensors[f"{name}.weight_packed"] = stored.tensors[f"{name}.weight_packed"][:, order]
    stored.tensors[f"{name}.weight_g_idx"] = (order // 4).repeat_interleave(8).int()
    assert torch.equal(stored.load().get_submodule(name).weight.clone(), before.view(64, 8, 8)[:, order].flatten(1))


@pytest.mark.parametrize("inputs", ["unquantized", "tensor"])
def test_other_activations_of_compressed_tensors(checkpoint, stock, inputs):
    stored = checkpoint("compressed fp8 rows")
    (group,) = stored.settings["config_groups"].values()
    group["input_activations"] = group["input_activations"] | {"strategy": "tensor"} if inputs == "tensor" else None
    model = stored.load()
    assert model.model.layers[0].mlp.up_proj.matrix().inputs == inputs
    expected = stored.expected["logits"] if inputs == "unquantized" else logits(stock(model), stored.tokens)
    same(logits(model, stored.tokens), expected)


def test_one_scale_for_each_matrix_as_autofp8_writes_it(checkpoint):
    stored = checkpoint("compressed fp8 static")
    stored.tensors |= {key: x.reshape(()) for key, x in stored.tensors.items() if key.endswith("_scale")}
    settings = {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": ["lm_head"]}
    stored.config["quantization_config"] = settings
    same(logits(stored.load(), stored.tokens), stored.expected["logits with activations"])


def test_other_calls_are_left_to_transformers(checkpoint):
    stored = checkpoint("fp8 ue8m0")
    stored.load()
    options = {"quantization_config": transformers.FineGrainedFP8Config(dequantize=True), "dtype": torch.float32}
    model = transformers.AutoModelForCausalLM.from_pretrained(stored.folder, **options)
    assert not any(isinstance(module, Quantized) for module in model.modules())
    same(logits(model, stored.tokens), stored.expected["logits"])
    assert "QuantizationConfig" not in pantile.__all__  # so that `import *` needs no transformers
