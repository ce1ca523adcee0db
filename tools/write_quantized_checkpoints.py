"""Writes tests/integrations/quantization/checkpoints.zip: tiny models that each format's own code has quantised.

    pip install --no-deps --target FOLDER compressed-tensors loguru autoawq auto-gptq
    PYTHONPATH=FOLDER HF_HUB_OFFLINE=1 python tools/write_quantized_checkpoints.py

Each has "made by.txt", and expected.safetensors with what the tool's own dequantised weights give in float32: the
logits of `TOKENS`, and each parameter's product with `probe`. No GPU is needed, so two formats have no writer:
fbgemm's tensors are those of compressed-tensors' rows, which are the same, and MXFP4's are random.
"""

import importlib.metadata
import importlib.util
import json
import re
import sys
import tempfile
import types
import zipfile
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

TOKENS = torch.tensor([[1, 7, 30, 4, 19, 2]])
SMALL = {"vocab_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
SMALL |= {"hidden_size": 64, "intermediate_size": 64, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
BLOCKS = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 128, "num_attention_heads": 1}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
LINEAR = re.compile(r".*(_proj|\.w[123])\.weight")


def probe(size):
    return torch.arange(size, dtype=torch.float64).mul(1.7).sin()


def version(package):
    return f"{package} {importlib.metadata.version(package)}"


def stock(folder, family, dtype, **sizes):
    """Saves a model and gives its tensors. They have few distinct values in each block of 32, so that they compress."""
    model = AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **SMALL | sizes), dtype=dtype)
    for x in model.parameters():
        if x.ndim == 1:
            x.add_(0.2 * torch.randn_like(x))
            continue
        steps = torch.rand(*x.shape[:-2], -(-x.shape[-2] // 32), x.shape[-1] // 32) + 0.3
        steps = steps.repeat_interleave(32, -2).repeat_interleave(32, -1)[..., : x.shape[-2], :]
        x.copy_(torch.randint(-1, 3, x.shape).sub(0.4) * steps * x.shape[-1] ** -0.5)
    model.save_pretrained(folder)
    return load_file(folder / "model.safetensors")


def linears(state):
    """Takes the projections out of a state dict, as modules by name."""
    found = {}
    for name in [key.removesuffix(".weight") for key in state if LINEAR.fullmatch(key)]:
        weight, bias = state.pop(f"{name}.weight"), state.pop(f"{name}.bias", None)
        found[name] = torch.nn.Linear(*weight.shape[::-1], bias is not None, dtype=weight.dtype)
        found[name].load_state_dict({"weight": weight} | ({} if bias is None else {"bias": bias}))
    return found


def part_of(package, module):
    """Imports a module without its package's `__init__`, which needs an old transformers."""
    root = Path(importlib.util.find_spec(package).origin).parent if package not in sys.modules else None
    for folder in root.glob("**/") if root else ():
        name = ".".join(folder.relative_to(root.parent).parts)
        if name in (package, "awq.models", "awq.modules.linear", "auto_gptq.nn_modules"):
            sys.modules[name] = mock.MagicMock(__path__=[str(folder)], __spec__=None)
    return importlib.import_module(f"{package}.{module}")


def packed(state, pack):
    """`pack` gives a linear's quantised module and its dequantised weight."""
    plain = dict(state)
    for name, linear in linears(state).items():
        module, plain[f"{name}.weight"] = pack(linear)
        state |= module.state_dict(prefix=f"{name}.")
    return plain


def gptq(state, group, ordered, symmetric):
    algorithm, layers = (
        part_of("auto_gptq", "quantization.gptq"),
        part_of("auto_gptq", "nn_modules.qlinear.qlinear_cuda"),
    )

    def pack(linear):
        solver = algorithm.GPTQ(linear)
        solver.quantizer.configure(4, perchannel=True, sym=symmetric, mse=False)
        solver.add_batch(torch.randn(1, 256, linear.in_features) * torch.rand(linear.in_features).add(0.5), None)
        with mock.patch("torch.cuda.synchronize"):
            found = solver.fasterquant(group_size=group, actorder=ordered)
        module = layers.QuantLinear(4, group, linear.in_features, linear.out_features, True)  # as its models do
        module.pack(linear, *found)
        scales, bias = module.scales, module.bias
        module.scales, module.bias = scales.float(), None
        weight = module(torch.eye(linear.in_features)).T
        module.scales, module.bias = scales, bias
        return module, weight

    settings = transformers.GPTQConfig(4, group_size=group, desc_act=ordered, sym=symmetric, act_group_aware=False)
    return packed(state, pack), settings.to_dict(), version("auto-gptq")


def awq(state):
    layers, tools = part_of("awq", "modules.linear.gemm"), part_of("awq", "utils.packing_utils")
    with mock.patch.dict(sys.modules, {f"awq.{name}": mock.Mock() for name in ("utils.calib_data", "quantize.scale")}):
        quantizer = part_of("awq", "quantize.quantizer").AwqQuantizer
    settings = part_of("awq", "models._config").AwqConfig(q_group_size=32)

    def pack(linear):
        options = types.SimpleNamespace(group_size=32, zero_point=True, w_bit=4)
        linear.weight.data, scales, zeros = quantizer.pseudo_quantize_tensor(options, linear.weight.data)
        module = layers.WQLinear_GEMM.from_linear(linear, 4, 32, False, scales.T.contiguous(), zeros.T.contiguous())
        return module, tools.dequantize_gemm(module.qweight, module.qzeros, module.scales.float(), 4, 32).T

    return packed(state, pack), settings.to_transformers_dict(), version("autoawq")


def compressed(state, preset, **changes):
    """Scales come from each block's range, as llm-compressor's default observer finds them."""
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams

    plain, tree, modules = dict(state), torch.nn.Module(), linears(state)
    for name, linear in modules.items():
        parent, (*path, last) = tree, name.split(".")
        for part in path:
            parent = parent._modules.setdefault(part, torch.nn.Module())
        parent.add_module(last, linear)
    tree.lm_head = torch.nn.Linear(1, 1)
    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = scheme.weights.model_copy(update=changes)
    recipe = quantization.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    quantization.apply_quantization_config(tree, recipe)
    for linear in modules.values():
        shape = linear.weight_scale.shape
        (j, q), (n, k) = shape if len(shape) == 2 else (1, 1), linear.weight.shape
        blocks = linear.weight.reshape(j, n // j, q, k // q)
        scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), scheme.weights)
        linear.weight_scale.copy_(scale.reshape(shape))
        if hasattr(linear, "weight_zero_point"):
            linear.weight_zero_point.copy_(zero.reshape(shape))
        if hasattr(linear, "input_scale"):
            linear.input_scale.fill_(2 / 448)  # so that some inputs saturate
    compressor = ModelCompressor.from_pretrained_model(tree)
    compressor.compress_model(tree)
    state |= {key: x.clone() for key, x in tree.state_dict().items() if not key.startswith("lm_head")}
    with tempfile.TemporaryDirectory() as folder:
        compressor.update_config(folder)
        settings = json.loads(Path(folder, "config.json").read_text())["quantization_config"]
    for linear in modules.values():
        linear.weight_scale.data = linear.weight_scale.float()
    compressor.decompress_model(tree)
    plain |= {f"{name}.weight": linear.weight for name, linear in modules.items()}
    return plain, settings, version("compressed-tensors")


def fbgemm(state):
    plain, _, tool = compressed(state, "FP8_DYNAMIC")
    state |= {key: x.float() for key, x in state.items() if key.endswith("weight_scale")}
    return plain, transformers.FbgemmFp8Config(2.0, ["lm_head"]).to_dict(), tool


def fp8(state, **options):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    settings = transformers.FineGrainedFP8Config(modules_to_not_convert=["lm_head", "mlp.gate"], **options)
    plain, quantizer = dict(state), types.SimpleNamespace(quantization_config=settings)
    for key in filter(LINEAR.fullmatch, plain):
        state |= Fp8Quantize(quantizer).convert({key: state[key]})
        plain[key] = Fp8Dequantize(quantizer)._dequantize_one(state[key], state[f"{key}_scale_inv"], torch.float32)
    return plain, settings.to_dict(), version("transformers")


def mxfp4(state):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    plain = dict(state)
    for key in [key for key in state if key.endswith("_proj")]:
        experts, columns, rows = state.pop(key).shape
        blocks = state[f"{key}_blocks"] = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
        scales = state[f"{key}_scales"] = torch.randint(121, 126, blocks.shape[:-1], dtype=torch.uint8)
        plain[key] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    left = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    return plain, transformers.Mxfp4Config(left).to_dict(), version("transformers")


half, brain = torch.float16, torch.bfloat16
MIXTRAL, GROUPS = {"num_local_experts": 3, "intermediate_size": 32}, {"group_size": 32}
CHECKPOINTS = {
    "awq": (awq, "qwen2", half, {"tie_word_embeddings": True}),
    "awq experts": (awq, "mixtral", half, MIXTRAL),
    "gptq": (partial(gptq, group=32, ordered=False, symmetric=True), "phi3", half, {}),
    "gptq act-order": (partial(gptq, group=32, ordered=True, symmetric=False), "llama", half, {}),
    "gptq experts": (partial(gptq, group=-1, ordered=False, symmetric=True), "qwen3_moe", half, EXPERTS),
    "compressed int4": (partial(compressed, preset="W4A16_ASYM", **GROUPS), "llama", brain, {}),
    "compressed int4 experts": (partial(compressed, preset="W4A16", **GROUPS), "qwen3_moe", brain, EXPERTS),
    "compressed fp8 static": (partial(compressed, preset="FP8"), "llama", brain, {}),
    "compressed fp8 rows": (partial(compressed, preset="FP8_DYNAMIC"), "qwen2", brain, {}),
    "compressed fp8 rows experts": (partial(compressed, preset="FP8_DYNAMIC"), "mixtral", brain, MIXTRAL),
    "compressed fp8 blocks": (partial(compressed, preset="FP8_BLOCK"), "llama", brain, BLOCKS),
    "fbgemm": (fbgemm, "llama", brain, {}),
    "fp8 ue8m0": (partial(fp8, scale_fmt="ue8m0"), "llama", brain, BLOCKS),
    "fp8 experts": (fp8, "qwen3_moe", brain, BLOCKS | EXPERTS | {"num_experts": 2, "moe_intermediate_size": 128}),
    "mxfp4 experts": (mxfp4, "gpt_oss", brain, {"num_local_experts": 3, "num_experts_per_tok": 2}),
}


def write(folder, name, quantize, family, dtype, sizes):
    torch.manual_seed(0)
    state = stock(folder, family, dtype, **sizes)
    plain, settings, tool = quantize(state)
    save_file({key: x.contiguous() for key, x in plain.items()}, folder / "model.safetensors")
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")
    expected = {key: x.double() @ probe(x.shape[-1]) for key, x in model.named_parameters()}
    expected["logits"] = model(TOKENS).logits

    save_file({key: x.contiguous() for key, x in state.items()}, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    if name.startswith("compressed fp8") and "experts" not in name:  # its own modules also round the activations
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        expected["logits with activations"] = model(TOKENS).logits
    save_file(expected, folder / "expected.safetensors")
    (folder / "made by.txt").write_text(f"{tool}, on a model of {version('transformers')}\n")
    (folder / "generation_config.json").unlink()


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    path = Path(__file__).parent.parent / "tests/integrations/quantization/checkpoints.zip"
    with zipfile.ZipFile(path, "w", zipfile.ZIP_LZMA) as archive:
        for name, recipe in CHECKPOINTS.items():
            with tempfile.TemporaryDirectory() as folder:
                write(Path(folder), name, *recipe)
                for file in sorted(Path(folder).iterdir()):
                    archive.write(file, f"{name}/{file.name}")
