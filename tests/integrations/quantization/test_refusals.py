"""What cannot be honoured, and checkpoints that are damaged or contradict themselves."""

import re

import pytest
import torch
import transformers

import pantile

UP, EXPERTS = "model.layers.0.mlp.up_proj", "model.layers.0.mlp.experts"
GROUP = "config_groups.group_0"


def refused(stored, message, **options):
    with pytest.raises(ValueError, match=re.escape(message)):
        stored.load(**options)


@pytest.mark.parametrize(
    ("name", "field", "value"),
    [
        ("awq", "quant_method", "bitsandbytes"),
        ("awq", "quant_method", "modelopt"),
        ("awq", "quant_method", None),
        ("awq", "bits", 8),
        ("awq", "bits", "4"),
        ("awq", "version", "gemv"),
        ("awq", "zero_point", False),
        ("awq", "backend", "llm-awq"),
        ("awq", "group_size", 48),
        ("awq", "group_size", 32.5),
        ("awq", "modules_to_not_convert", "lm_head"),
        ("awq", "modules_to_not_convert", ["mlp.up_proj"]),
        ("awq", "rotation", "hadamard"),
        ("gptq", "bits", 3),
        ("gptq", "checkpoint_format", "marlin"),
        ("gptq", "checkpoint_format", "gptq_v2"),
        ("gptq", "is_marlin_format", True),
        ("gptq", "pack_dtype", "int16"),
        ("gptq", "sym", 1),
        ("gptq", "dynamic", {"+:.*": {"bits": 8}}),
        ("gptq", "dynamic", {"+:.*": {"adapter": {"rank": 8}}}),
        ("gptq", "dynamic", {"-:.*mlp": {}}),
        ("gptq", "dynamic", {"-:(": {}}),
        ("fp8 ue8m0", "weight_block_size", [64, 64]),
        ("fp8 ue8m0", "fmt", "e5m2"),
        ("fp8 ue8m0", "activation_scheme", "none"),
        ("fp8 ue8m0", "expert_dtype", "fp4"),
        ("fp8 ue8m0", "modules_to_convert", ["embed_tokens"]),
        ("fp8 ue8m0", "dequantize", True),
        ("fbgemm", "activation_scale_ub", 0),
        ("compressed int4", "format", "marlin-24"),
        ("compressed int4", "quantization_status", "calibration"),
        ("compressed int4", "sparsity_config", {"format": "sparse-24-bitmask"}),
        ("compressed int4", "transform_config", {"config_groups": {}}),
        ("compressed int4", "kv_cache_scheme", {"num_bits": 8}),
        ("compressed int4", "ignore", ["re:.*up_proj"]),
        ("compressed int4", GROUP, ["Linear"]),
        ("compressed int4", f"{GROUP}.input_activations", {"num_bits": 8}),
        ("compressed int4", f"{GROUP}.output_activations", {"num_bits": 8}),
        ("compressed int4", f"{GROUP}.weights.num_bits", 8),
        ("compressed int4", f"{GROUP}.weights.strategy", "tensor_group"),
        ("compressed int4", f"{GROUP}.weights.group_size", 16),
        ("compressed int4", f"{GROUP}.weights.block_structure", [8, 8]),
        ("compressed fp8 rows", f"{GROUP}.weights.num_bits", 4),
        ("compressed fp8 rows", f"{GROUP}.weights.symmetric", False),
        ("compressed fp8 rows", f"{GROUP}.weights.scale_dtype", "torch.uint8"),
        ("compressed fp8 rows", f"{GROUP}.input_activations.type", "int"),
        ("compressed fp8 rows", f"{GROUP}.input_activations.dynamic", "local"),
        ("compressed fp8 blocks", f"{GROUP}.input_activations.group_size", 64),
    ],
)
def test_a_setting_is_refused_by_name(checkpoint, name, field, value):
    stored = checkpoint(name)
    *path, last = field.split(".")
    settings = stored.settings
    for part in path:
        settings = settings[part]
    settings[last] = value
    refused(stored, f"quantization_config.{field}")


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("awq", f"{UP}.qweight"),
        ("awq", f"{UP}.qzeros"),
        ("awq", "model.layers.0.self_attn.q_proj.bias"),
        ("gptq act-order", f"{UP}.g_idx"),
        ("compressed int4", f"{UP}.weight_zero_point"),
        ("compressed fp8 static", f"{UP}.input_scale"),
        ("fbgemm", f"{UP}.weight"),
        ("fp8 ue8m0", f"{UP}.weight_scale_inv"),
        ("gptq experts", f"{EXPERTS}.1.up_proj.scales"),
        ("mxfp4 experts", f"{EXPERTS}.down_proj_scales"),
    ],
)
def test_a_missing_or_misshapen_tensor_is_named(checkpoint, name, key):
    stored = checkpoint(name)
    tensor = stored.tensors.pop(key)
    refused(stored, key)
    stored.tensors[key] = torch.cat([tensor, tensor], -1)
    refused(stored, key, ignore_mismatched_sizes=True)


@pytest.mark.parametrize(
    ("name", "key", "tensor"),
    [
        ("awq", f"{UP}.qweight", torch.zeros(64, 8, dtype=torch.int64)),
        ("awq", f"{UP}.weight", torch.zeros(64, 64)),
        ("awq", "model.layers.0.mlp.act_fn.scales", torch.ones(64)),
        ("gptq act-order", f"{UP}.bias", torch.ones(64)),
        ("fbgemm", f"{UP}.weight", torch.zeros(64, 64)),
        ("fbgemm", f"{UP}.input_scale", torch.ones(1)),
        ("fbgemm", f"{UP}.bitmask", torch.ones(1)),
        ("fbgemm", "model.layers.0.self_attn.k_scale", torch.ones(1)),
        ("fbgemm", "model.embed_tokens.weight", torch.zeros(32, 64).to(torch.float8_e4m3fn)),
    ],
)
def test_a_tensor_that_does_not_belong_is_named(checkpoint, name, key, tensor):
    stored = checkpoint(name)
    stored.tensors[key] = tensor
    refused(stored, key)


@pytest.mark.parametrize("module", [UP, "model.norm", "lm_head"])
def test_a_module_with_no_tensors_is_named(checkpoint, module):
    stored = checkpoint("gptq act-order")
    stored.tensors = {key: x for key, x in stored.tensors.items() if not key.startswith(module)}
    refused(stored, f"no tensor for {module}.weight")


def test_tensors_that_contradict_the_configuration(checkpoint):
    stored = checkpoint("gptq act-order")
    stored.settings["desc_act"] = False
    refused(stored, "its g_idx reorders the columns, but quantization_config has no act-order")
    stored = checkpoint("compressed int4")
    stored.tensors[f"{UP}.weight_shape"] -= torch.tensor([0, 1], dtype=torch.int32)
    refused(stored, f"{UP}: its tensors hold a matrix [64, 63]")
    stored.settings["config_groups"]["group_0"]["targets"] = ["re:.*self_attn"]
    refused(stored, "has quantised tensors, but no group of quantization_config has it as a target")


def test_experts_that_cannot_run_are_refused(checkpoint):
    stored = checkpoint("gptq experts")
    whole = stored.tensors
    stored.tensors = {key: x for key, x in whole.items() if ".1.up_proj" not in key}
    refused(stored, "no tensors for mlp.experts.1.up_proj")
    stored.tensors = whole | {key.replace(".2.", ".3."): x.clone() for key, x in whole.items() if ".2.up_proj" in key}
    refused(stored, f"has {EXPERTS}.3.up_proj, and the model has 3 experts")
    stored.tensors = {key: x for key, x in whole.items() if "down_proj" not in key}
    refused(stored, f"{EXPERTS}.down_proj differs")

    stored = checkpoint("compressed int4 experts")
    stored.settings["config_groups"]["group_0"]["weights"]["actorder"] = "group"
    for key in [key for key in stored.tensors if key.endswith("weight_shape")]:
        columns = int(stored.tensors[key][1])
        stored.tensors[key.replace("shape", "g_idx")] = torch.arange(columns) % (columns // 32)
    refused(stored, f"{EXPERTS}.gate_up_proj: Pantile does not support act-order in experts")

    stored = checkpoint("fp8 experts")
    stored.settings["activation_scheme"] = "static"
    refused(stored, "Pantile does not support FP8 experts with static activations")


def test_calls_that_cannot_be_served(checkpoint):
    stored = checkpoint("awq")
    refused(stored, "dtype must be float16, bfloat16 or float32", dtype=torch.float64)
    options = {"quantization_config": pantile.QuantizationConfig()}
    with pytest.raises(ValueError, match="Load the model with from_pretrained first"):
        config = transformers.AutoConfig.from_pretrained(stored.folder, **options)
        transformers.AutoModelForCausalLM.from_pretrained(stored.folder, config=config, **options)
    (stored.folder / "model.safetensors").unlink()
    torch.save(stored.tensors, stored.folder / "pytorch_model.bin")
    with pytest.raises(ValueError, match="from safetensors files only"):
        transformers.AutoModelForCausalLM.from_pretrained(stored.folder, **options)
    stored.tensors = {key: x for key, x in stored.tensors.items() if "_proj" not in key}
    refused(stored, "none of this model's tensors is quantised")
    del stored.config["quantization_config"]
    refused(stored, "this one's config has none")
