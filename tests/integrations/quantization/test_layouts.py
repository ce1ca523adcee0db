"""Families whose checkpoints transformers renames, splits, joins or stacks while it loads them."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import pantile
from model_sweep.building import CAUSAL, VISION_LANGUAGE, tiny
from model_sweep.inputs import inputs
from pantile.integrations.quantization.matrices import Fp8Matrix
from pantile.integrations.quantization.modules import Quantized, QuantizedExperts

ROWS = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "channel"}
INT4 = {"quant_method": "compressed-tensors", "format": "pack-quantized", "quantization_status": "compressed"}
INT4["config_groups"] = {"all": {"targets": ["Linear"], "weights": ROWS}}
PROJECTIONS = ("proj", "qkv", "Wqkv", "fc1", "fc2", "w1", "w2", "w3", "proj_with_mqa")


def packed(state):
    """Two checkpoints whose projections have the same random 4-bit weights: in floats, and packed."""
    plain, stored = dict(state), dict(state)
    for key, x in state.items():
        if key.removesuffix(".weight").endswith(PROJECTIONS) and x.ndim == 2 and x.shape[1] % 8 == 0:
            codes, scale = torch.randint(16, x.shape), torch.rand(len(x), 1) / 40 + 0.01
            plain[key] = (codes - 8) * scale
            words = (codes.view(len(x), -1, 8) << torch.arange(0, 32, 4)).sum(2).int()
            stored |= {f"{key}_packed": words, f"{key}_scale": scale, f"{key}_shape": torch.tensor(x.shape)}
            del stored[key]
    return plain, stored


def loaded(folder, model, state, settings=None, dtype=torch.float32):
    save_file({key: x.contiguous() for key, x in state.items()}, folder / "model.safetensors")
    config = transformers.AutoConfig.from_pretrained(folder)
    config.quantization_config, option = settings, settings and pantile.QuantizationConfig()
    return type(model).from_pretrained(folder, config=config, quantization_config=option, dtype=dtype)


def saved(folder, model):
    model.save_pretrained(folder)
    return {key: x.clone() for key, x in load_file(folder / "model.safetensors").items()}


def logits(model):
    with torch.no_grad():
        return model(**inputs(model)).logits


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        ("nomic_bert", None),
        *(pytest.param(family, VISION_LANGUAGE, marks=pytest.mark.slow) for family in ("llava", "qwen3_5_moe")),
        *(pytest.param(family, CAUSAL, marks=pytest.mark.slow) for family in ("deepseek_v32", "nemotron_h")),
    ],
)
def test_a_family_gives_what_its_dequantised_checkpoint_gives(tmp_path, family, kind):
    model = tiny(family, kind)
    plain, stored = packed(saved(tmp_path, model))
    expected, model = logits(loaded(tmp_path, model, plain)), loaded(tmp_path, model, stored, INT4)
    assert any(isinstance(module, Quantized) for module in model.modules())
    assert_close(logits(model), expected, rtol=1e-4, atol=1e-4)
    narrow = loaded(tmp_path, model, stored, INT4, torch.bfloat16)
    assert narrow.get_input_embeddings().weight.dtype is torch.bfloat16


@pytest.mark.slow
def test_llama4_experts_that_are_stored_apart(tmp_path):
    model = tiny("llama4_text")
    state = saved(tmp_path, model)
    stacks = [key for key in state if key.endswith("experts.gate_up_proj")]
    for name in [key.removesuffix(".gate_up_proj") for key in stacks]:
        first, second = state.pop(f"{name}.gate_up_proj").mT, state.pop(f"{name}.down_proj").mT
        for part, stack in zip(("gate", "up", "down"), (*first.chunk(2, 1), second)):
            state |= {f"{name}.{e}.{part}_proj.weight": x for e, x in enumerate(stack)}
    plain, stored = packed(state)
    for name in [key.removesuffix(".gate_up_proj") for key in stacks]:
        gate, up, down = (
            torch.stack([plain.pop(f"{name}.{e}.{part}_proj.weight").T for e in range(len(second))])
            for part in ("gate", "up", "down")
        )
        plain |= {f"{name}.gate_up_proj": torch.cat([gate, up], 2), f"{name}.down_proj": down}
    expected = logits(loaded(tmp_path, model, plain))
    assert stacks
    assert_close(logits(loaded(tmp_path, model, stored, INT4)), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("transposed", [pytest.param(False, marks=pytest.mark.slow), True])
def test_fp8_experts_that_are_stored_stacked(tmp_path, transposed):
    sizes = {"hidden_size": 384, "moe_intermediate_size": 128}
    model = tiny("qwen3_vl_moe", VISION_LANGUAGE, text_config=sizes)
    state, expected = saved(tmp_path, model), {}
    for key, x in model.state_dict().items():
        if x.ndim == 3:
            codes, scales = x.to(torch.float8_e4m3fn), torch.rand(len(x), x.shape[1] // 128, x.shape[2] // 128)
            expected[key] = codes.float() * scales.repeat_interleave(128, 1).repeat_interleave(128, 2)
            state[key], state[f"{key}_scale_inv"] = (each.mT if transposed else each for each in (codes, scales))
    model = loaded(tmp_path, model, state, {"quant_method": "fp8", "weight_block_size": [128, 128]})
    name, experts = next(each for each in model.named_modules() if isinstance(each[1], QuantizedExperts))
    for prefix, last in (("w1_", "gate_up_proj"), ("w2_", "down_proj")):
        assert torch.equal(experts.matrix(prefix).dequantize(torch.float32), expected[f"{name}.{last}"].flatten(0, 1))


def test_fp8_blocks_are_cut_and_joined_anywhere():
    matrix = Fp8Matrix(torch.randn(300, 144).to(torch.float8_e4m3fn), torch.rand(3, 2), None, "group", None)
    exact = matrix.dequantize(torch.float32)
    for start, stop in ((0, 100), (100, 300), (128, 260)):
        part = matrix.rows(start, stop)
        assert torch.equal(Fp8Matrix.joined([part, part]).dequantize(torch.float32), exact[start:stop].repeat(2, 1))
    with pytest.raises(ValueError, match="different scales for their input"):
        Fp8Matrix.joined([matrix._replace(input_scale=torch.tensor([step])) for step in (1.0, 2.0)])
