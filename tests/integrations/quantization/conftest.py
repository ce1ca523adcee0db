"""checkpoints.zip holds tiny models that each format's own code quantised: see tools/write_quantized_checkpoints.py."""

import copy
import json
import zipfile
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import pantile
from pantile.integrations.quantization.matrices import Fp8Matrix
from pantile.integrations.quantization.modules import QuantizedExperts, QuantizedLinear


class Checkpoint:
    """`config` and `tensors` may be changed before `load`."""

    tokens = torch.tensor([[1, 7, 30, 4, 19, 2]])

    def __init__(self, root, name):
        with zipfile.ZipFile(Path(__file__).with_name("checkpoints.zip")) as archive:
            archive.extractall(root, [file for file in archive.namelist() if file.startswith(f"{name}/")])
        self.folder = root / name
        self.config = json.loads((self.folder / "config.json").read_text())
        self.settings = self.config["quantization_config"]
        self.expected = load_file(self.folder / "expected.safetensors")
        self.tensors = {key: x.clone() for key, x in load_file(self.folder / "model.safetensors").items()}
        for file in self.folder.glob("model.*"):
            file.unlink()

    def write(self, shards=1):
        """Shards take the tensors in turn, so that those of one module are in several."""
        for file in self.folder.glob("model*"):
            file.unlink()
        (self.folder / "config.json").write_text(json.dumps(self.config))
        files = {key: f"model{f'-{i % shards}' * (shards > 1)}.safetensors" for i, key in enumerate(self.tensors)}
        for file in set(files.values()):
            save_file(
                {key: x.contiguous() for key, x in self.tensors.items() if files[key] == file}, self.folder / file
            )
        if shards > 1:
            (self.folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
        return self.folder

    def load(self, kind=AutoModelForCausalLM, shards=1, dtype=torch.float32, **options):
        folder = self.write(shards)
        return kind.from_pretrained(folder, quantization_config=pantile.QuantizationConfig(), dtype=dtype, **options)


@pytest.fixture
def checkpoint(tmp_path):
    return partial(Checkpoint, tmp_path)


def _rounded(x, inputs, limit=None, scale=None):
    """An FP8 layer's input by its formula. The gradient goes straight through."""
    clipped = x.detach() if limit is None else x.detach().clamp(-limit, limit)
    if inputs == "unquantized":
        return x
    if scale is None:
        size = {"tensor": x.numel(), "row": x.shape[-1]}.get(inputs, min(x.shape[-1], 128))
        clipped = clipped.reshape(-1, size)
        scale = (clipped.abs().amax(1, keepdim=True) / 448).clamp(min=2.0**-126)
        scale = scale.log2().ceil().exp2() if inputs == "power of two" else scale
    codes = (clipped / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
    return x + ((codes.float() * scale).reshape(x.shape) - x).detach()


def _rounding_experts(self, x, ids, weights):
    """As in `ops.moe`, the gradient of the routing weights does not see the second rounding."""
    y = torch.zeros_like(x)
    for e, (w1, w2) in enumerate(zip(self.gate_up_proj, self.down_proj)):
        gate, up = (_rounded(x, "group") @ w1.T).chunk(2, -1)
        hidden, weight = self.act_fn(gate) * up, (weights * (ids == e)).sum(1, keepdim=True)
        y = y + (weight * hidden + (weight * (_rounded(hidden, "group") - hidden)).detach()) @ w2.T
    return y


def _stock(model):
    config = copy.deepcopy(model.config)
    del config.quantization_config
    stock = type(model)._from_config(config, experts_implementation="eager").float().eval()
    stock.load_state_dict(model.state_dict(), strict=False)
    for name, module in model.named_modules():
        plain = stock.get_submodule(name)
        if isinstance(module, QuantizedLinear):
            matrix = module.matrix()
            plain.weight.data = matrix.dequantize(torch.float32)
            if isinstance(matrix, Fp8Matrix):
                how = matrix.inputs, matrix.limit, matrix.input_scale
                plain.register_forward_pre_hook(lambda _, args, how=how: _rounded(args[0], *how))
        elif isinstance(module, QuantizedExperts):
            for prefix, weight in (("w1_", getattr(plain, module._form.w1)), ("w2_", getattr(plain, module._form.w2))):
                stack = module.matrix(prefix).dequantize(torch.float32).unflatten(0, (len(weight), -1))
                weight.data = stack.mT if module._form.transposed else stack
            if isinstance(module.matrix("w1_"), Fp8Matrix):
                plain.forward = partial(_rounding_experts, plain)
    return stock


@pytest.fixture
def stock():
    """Gives transformers' own float32 model with a quantised one's weights, and its rounding of activations."""
    return _stock
