"""Other libraries' experts, with the arguments of `moe`."""

from __future__ import annotations

import importlib
from typing import Any

from pantile.ops import _peers
from pantile.ops._registry import Function, Prepared


def transformers() -> Function:
    """A Qwen3 model's experts under `experts_implementation="grouped_mm"`. Mixtral's are the same code."""
    torch = importlib.import_module("torch")
    model = importlib.import_module("transformers.models.qwen3_moe.modeling_qwen3_moe")
    config = model.Qwen3MoeConfig(num_experts=1, hidden_size=8, moe_intermediate_size=8)
    config._experts_implementation = "grouped_mm"
    module = model.Qwen3MoeExperts(config)

    def call(x: Any, w1: Any, w2: Any, weights: Any, ids: Any) -> Any:
        module.num_experts, module.hidden_dim, module.intermediate_dim = w2.shape
        return torch.func.functional_call(module, {"gate_up_proj": w1, "down_proj": w2}, (x, ids, weights))

    return call


def vllm() -> Function:
    """Its Triton kernel, in the configuration that it ships for the card. Its routers give float32 weights."""
    experts = importlib.import_module("vllm.model_executor.layers.fused_moe.fused_moe").fused_experts
    return Prepared(
        lambda weights, **rest: {"weights": weights.float(), **rest},
        lambda x, w1, w2, weights, ids: experts(x, w1, w2, weights, ids),
    )


def liger() -> Function:
    """Liger reads a count of tiles on the host. It tunes once for a model, and here for each number of tokens."""
    torch = importlib.import_module("torch")
    fused = importlib.import_module("liger_kernel.ops.fused_moe").LigerFusedMoEFunction
    for kernel in _peers.tuners("liger_kernel.ops.fused_moe_kernels"):
        kernel.cache.clear()
        _peers.hasten(kernel, 2)
    call = _peers.capturable(fused.apply, (torch.Tensor, "item"))
    return lambda x, w1, w2, weights, ids: call(x, w1, w2, ids, weights)
