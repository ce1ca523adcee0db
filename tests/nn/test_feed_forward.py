"""`GatedMLP` and `MoE` against the transformers modules that they stand in for."""

import copy

import pytest
import torch

from pantile import nn
from pantile.testing import assert_close

llama = pytest.importorskip("transformers.models.llama.modeling_llama")
mixtral = pytest.importorskip("transformers.models.mixtral.modeling_mixtral")
qwen = pytest.importorskip("transformers.models.qwen3_moe.modeling_qwen3_moe")


def llama_mlp(theirs="silu", ours="silu", bias=False):
    config = llama.LlamaConfig(hidden_size=32, intermediate_size=24, hidden_act=theirs, mlp_bias=bias)
    return llama.LlamaMLP(config), nn.GatedMLP(32, 24, activation=ours, bias=bias)


def qwen_block():
    sizes = {"hidden_size": 32, "moe_intermediate_size": 24, "num_experts": 6, "num_experts_per_tok": 3}
    config = qwen.Qwen3MoeConfig(**sizes, norm_topk_prob=False, experts_implementation="eager")
    return qwen.Qwen3MoeSparseMoeBlock(config), nn.MoE(32, 24, 6, 3, renormalize=False)


def mixtral_block():
    config = mixtral.MixtralConfig(hidden_size=32, intermediate_size=24, experts_implementation="eager")
    return mixtral.MixtralSparseMoeBlock(config), nn.MoE(32, 24, 8, 2)


def results(module, x, autocast):
    x = x.clone().requires_grad_()
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        y = module(x)
    parameters = [parameter for _, parameter in sorted(module.named_parameters())]
    return y.detach(), *torch.autograd.grad(y, [x, *parameters], torch.arange(y.numel()).view_as(y) % 5 - 2.0)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(
    "make", [llama_mlp, lambda: llama_mlp("gelu_pytorch_tanh", "gelu_tanh", True), qwen_block, mixtral_block]
)
def test_outputs_and_gradients_match(make, autocast):
    torch.manual_seed(0)
    stock, ours = make()
    stock.load_state_dict(ours.state_dict())
    x = torch.randn(2, 5, 32)
    found, plain = results(ours, x, autocast), results(stock, x, autocast)
    assert [each.dtype for each in found] == [each.dtype for each in plain]
    assert_close(found, results(copy.deepcopy(stock).double(), x.double(), False), baseline=plain)


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="top_k"):
        nn.MoE(8, 8, 2, 3)
    with pytest.raises(ValueError, match="MoE: activation"):
        nn.MoE(8, 8, 2, 1, activation="swish")
    with pytest.raises(ValueError, match="GatedMLP: activation"):
        nn.GatedMLP(8, 8, activation="swish")
