"""Which modules `patch` knows. A new family or a new kind of module is a row of `RULES`."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from pantile.integrations import body, delta_net, experts, huggingface, layers, loss, replacements
from pantile.integrations.replacements import activation, is_plain, is_watched, stock_class, stock_name, unwrapped
from pantile.ops.routing import MOST_EXPERTS

# Families go by their folders in transformers.
_GEMMAS = "gemma2 gemma3"
_LLAMAS = "llama mistral qwen2 qwen3 smollm3"
_ALL = f"{_LLAMAS} {_GEMMAS} granite mixtral qwen3_moe qwen3_next gpt_oss"
_DELTA_FUNCTIONS = (
    "apply_mask_to_padding_states",
    "causal_conv1d_fn",
    "causal_conv1d_forward",
    "causal_conv1d_update",
    "l2norm",
    "torch_chunk_gated_delta_rule",
    "torch_recurrent_gated_delta_rule",
)


@dataclass(frozen=True)
class Rule:
    """How one kind of module is patched.

    Attributes:
        classes: The full names of the classes whose maths `replacement` reproduces.
        operator: The operator that a module will call, if it calls one, or a function of the module that names it.
        objection: Says why a module of one of these classes must be left all the same, or returns None.
        fuses: Children whose work the replacement does itself.
        attends: Whether it follows the configuration's attention implementation. The modules that share one are
            replaced all or none.
        needs_attention: Whether it only serves the rotation in attention that is replaced.
        without_logits: What stands for `replacement` with `skip_logits`.
    """

    classes: frozenset[str]
    replacement: type[replacements.Replacement]
    operator: str | Callable[[Any], str] | None = None
    objection: Callable[[Any], str | None] = lambda _: None
    fuses: tuple[str, ...] = ()
    attends: bool = False
    needs_attention: bool = False
    without_logits: type[replacements.Replacement] | None = None


def _is_stock_decorator(wrapper: Any) -> bool:
    """Whether it is one of those with which transformers itself wraps a `forward`."""
    origin = str(getattr(wrapper, "__globals__", {}).get("__name__"))
    return origin.startswith(("transformers.", "kernels.", "torch.utils._contextlib"))


def forward_is_stock(module: torch.nn.Module, cls: type[torch.nn.Module]) -> bool:
    """Whether `forward` is still the one written in the class, not one put on the instance or on the class later."""
    forward = inspect.unwrap(cls.forward, stop=lambda wrapper: not _is_stock_decorator(wrapper))
    code = getattr(forward, "__code__", None)  # unlike a function's name, `functools.wraps` does not copy it
    written_here = getattr(inspect.getmodule(cls), "__dict__", None) is getattr(forward, "__globals__", ())
    named = code is not None and code.co_qualname == f"{cls.__qualname__}.forward"
    return "forward" not in vars(module) and written_here and named


def family_classes(suffix: str, families: str) -> frozenset[str]:
    prefixes = {at: "SmolLM3" if at == "smollm3" else at.title().replace("_", "") for at in families.split()}
    return frozenset(f"transformers.models.{at}.modeling_{at}.{prefix}{suffix}" for at, prefix in prefixes.items())


_FUSED_NORMS = family_classes("RMSNorm", f"{_LLAMAS} granite mixtral qwen3_moe gpt_oss")


def _has_float64(module: torch.nn.Module) -> str | None:
    return "float64 weights" if any(weight.dtype is torch.float64 for weight in module.parameters()) else None


def _odd_weights(module: torch.nn.Module) -> str | None:
    weights = [*module.parameters(), *([module.weight] if hasattr(module, "weight") else [])]
    for weight in map(unwrapped, weights):
        if not isinstance(weight, torch.Tensor) or type(weight) not in (torch.nn.Parameter, torch.Tensor):
            return f"weights of type {type(weight).__name__}"
        if not is_plain(weight):
            kind = weight.dtype if weight.layout is torch.strided else weight.layout
            return f"{str(kind).removeprefix('torch.')} weights"
        if weight.device.type not in ("cpu", "cuda", "meta"):
            return f"weights on {weight.device.type}"
    return None


def _odd_mlp(module: Any) -> str | None:
    if activation(module.act_fn) is None or not forward_is_stock(module.act_fn, type(module.act_fn)):
        return f"its activation, {type(module.act_fn).__name__}, is unknown or has hooks"
    return _odd_weights(module)


def _odd_attention(module: Any) -> str | None:
    chosen = module.config._attn_implementation
    if chosen not in (None, "eager", "sdpa", huggingface.NAME):
        return f"the attention implementation {chosen} was chosen"
    if getattr(module.config, "output_attentions", False):
        return "the configuration asks for attention weights"
    if module.head_dim not in range(8, 257, 8):
        return f"a head size of {module.head_dim}"
    return _has_float64(module)


def _replaced_function(module: Any, *names: str) -> str | None:
    """Says which of these functions of the module's family another library has replaced. A version may lack some."""
    family = vars(sys.modules[stock_class(module).__module__])
    for name in filter(family.__contains__, names):
        function = inspect.unwrap(family[name], stop=lambda wrapper: not _is_stock_decorator(wrapper))
        as_module = type(function).__module__.startswith(("transformers.", "kernels."))  # as their decorator leaves it
        if not as_module and getattr(function, "__globals__", None) is not family:
            return f"the family's {name} has been replaced"
    return None


def _odd_delta_net(module: Any) -> str | None:
    return (
        delta_net.odd_delta_net(module) or _replaced_function(module, *_DELTA_FUNCTIONS) or _odd_weights(module.conv1d)
    )


def _odd_gated_norm(module: Any) -> str | None:
    return _odd_weights(module) if module.activation == "silu" else f"its activation, {module.activation}, is unknown"


def _odd_rotary(module: Any) -> str | None:
    if reason := _replaced_function(module, "apply_rotary_pos_emb"):
        return reason
    if is_watched(module):
        return "it has hooks, which may change its tables"
    if any(table.requires_grad for table in (*module.parameters(), *module.buffers())):
        return "its tables require a gradient"
    return "float64 tables" if any(table.dtype is torch.float64 for table in module.buffers()) else None


def _odd_layer(module: Any) -> str | None:
    norm = module.post_attention_layernorm
    cls = getattr(norm, "_stock", type(norm))
    if is_watched(norm) or not (stock_name(cls) in _FUSED_NORMS and forward_is_stock(norm, cls)):
        return "its second norm is unknown or has hooks"
    dtypes = {weight.dtype for weight in module.self_attn.parameters() if weight.ndim == 2 and is_plain(weight)}
    if dtypes and norm.weight.dtype not in dtypes:
        return "its second norm has another dtype than its attention"
    return _odd_weights(norm)


def _odd_router(module: Any) -> str | None:
    return f"{module.num_experts} experts" if module.num_experts > MOST_EXPERTS else _odd_weights(module)


def _odd_experts(module: Any) -> str | None:
    if not str(type(module)._apply_gate.__module__).startswith("transformers."):
        return "its gate function has been replaced"
    return experts.odd_experts(module) or _odd_weights(module)


def _odd_loss(module: Any) -> str | None:
    if not loss.has_stock_loss(module):
        return "its loss function has been replaced"
    return _has_float64(module)


def _attention(families: str, replacement: type[layers.RotaryAttention]) -> Rule:
    return Rule(family_classes("Attention", families), replacement, "attention", _odd_attention, attends=True)


RULES = (
    Rule(frozenset({"torch.nn.modules.linear.Linear"}), replacements.Linear, "linear", _odd_weights),
    *(
        Rule(family_classes("RMSNorm", families), replacement, "rms_norm", _odd_weights)
        for families, replacement in (
            (f"{_LLAMAS} granite mixtral qwen3_moe", replacements.RMSNorm),
            (f"{_GEMMAS} qwen3_next", replacements.OffsetRMSNorm),
            ("gpt_oss", replacements.WideRMSNorm),
        )
    ),
    Rule(
        family_classes("MLP", f"{_LLAMAS} {_GEMMAS} granite qwen3_moe qwen3_next"),
        replacements.GatedMLP,
        lambda mlp: "silu_mul" if activation(mlp.act_fn) == "silu" else "gelu_mul",
        _odd_mlp,
        fuses=("act_fn",),
    ),
    Rule(family_classes("RotaryEmbedding", _ALL), layers.Rotary, "rope", _odd_rotary, needs_attention=True),
    _attention("llama mistral qwen2 granite mixtral", layers.RotaryAttention),
    _attention("smollm3", layers.SometimesRotaryAttention),
    _attention("qwen3 qwen3_moe", layers.NormedAttention),
    _attention("qwen3_next", layers.GatedAttention),
    _attention("gemma2", layers.CappedAttention),
    _attention("gemma3", layers.HeadsFirstNormedAttention),
    _attention("gpt_oss", layers.SinkAttention),
    Rule(
        family_classes("GatedDeltaNet", "qwen3_next"),
        delta_net.GatedDeltaNet,
        "gated_delta_rule",
        _odd_delta_net,
        fuses=("conv1d",),
    ),
    Rule(family_classes("RMSNormGated", "qwen3_next"), delta_net.GatedRMSNorm, "rms_norm", _odd_gated_norm),
    Rule(
        family_classes("DecoderLayer", f"{_LLAMAS} mixtral qwen3_moe gpt_oss"),
        layers.DecoderLayer,
        "add_rms_norm",
        _odd_layer,
    ),
    Rule(family_classes("TopKRouter", "mixtral"), experts.Router, "route", _odd_router),
    Rule(family_classes("TopKRouter", "qwen3_moe qwen3_next gpt_oss"), experts.NarrowRouter, "route", _odd_router),
    Rule(
        family_classes("Experts", "mixtral qwen3_moe qwen3_next"),
        experts.Experts,
        "moe",
        lambda module: _odd_experts(module) or _odd_mlp(module),
        fuses=("act_fn",),
    ),
    Rule(family_classes("Experts", "gpt_oss"), experts.ClampedExperts, "moe", _odd_experts),
    Rule(family_classes("Model", _ALL.replace("gemma3", "")) | family_classes("TextModel", "gemma3"), body.Body),
    Rule(
        family_classes("ForCausalLM", _ALL),
        loss.CausalLM,
        loss.operator,
        _odd_loss,
        without_logits=loss.LossOnlyCausalLM,
    ),
)
