"""Which modules `patch` knows. A new family or a new kind of module is a row of `RULES`."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from pantile.integrations import huggingface, replacements
from pantile.integrations.replacements import activation, is_plain

# Their norms and MLPs are Llama's, line for line, and their attention goes through transformers' interface.
# Each is a folder of transformers, and its classes' prefix.
_LLAMA_FAMILY = {
    "llama": "Llama",
    "mistral": "Mistral",
    "qwen2": "Qwen2",
    "qwen3": "Qwen3",
    "smollm3": "SmolLM3",
    "granite": "Granite",
}


@dataclass(frozen=True)
class Rule:
    """How one kind of module is patched.

    Attributes:
        classes: The full names of the classes whose maths `replacement` reproduces.
        operator: Names the operator that a module will call.
        objection: Says why a module of one of these classes must be left all the same, or returns None.
        fuses: Children whose work the replacement does itself.
        switch: For modules that follow a setting of the configuration, which they share: changes it. It is called
            only if all of them can be replaced.
    """

    classes: frozenset[str]
    replacement: type[replacements.Replacement]
    operator: Callable[[Any], str]
    objection: Callable[[Any], str | None]
    fuses: tuple[str, ...] = ()
    switch: Callable[[Any], None] | None = None


def _is_stock_decorator(wrapper: Any) -> bool:
    """Whether it is one of those with which transformers itself wraps a `forward`."""
    return str(getattr(wrapper, "__globals__", {}).get("__name__")).startswith(("transformers.utils.", "kernels."))


def forward_is_stock(module: torch.nn.Module, cls: type[torch.nn.Module]) -> bool:
    """Whether `forward` is still the one written in the class, not one put on the instance or on the class later."""
    forward = inspect.unwrap(cls.forward, stop=lambda wrapper: not _is_stock_decorator(wrapper))
    code = getattr(forward, "__code__", None)  # unlike a function's name, `functools.wraps` does not copy it
    written_here = getattr(inspect.getmodule(cls), "__dict__", None) is getattr(forward, "__globals__", ())
    named = code is not None and code.co_qualname == f"{cls.__qualname__}.forward"
    return "forward" not in vars(module) and written_here and named


def _family(suffix: str) -> frozenset[str]:
    return frozenset(f"transformers.models.{at}.modeling_{at}.{name}{suffix}" for at, name in _LLAMA_FAMILY.items())


def _odd_weights(module: torch.nn.Module) -> str | None:
    weights = [*module.parameters(), *([module.weight] if hasattr(module, "weight") else [])]
    for weight in weights:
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
    dtypes = {weight.dtype for weight in module.parameters()}
    return "float64 weights" if torch.float64 in dtypes else None


def _choose_attention(module: Any) -> None:
    module.config._attn_implementation = huggingface.register()


RULES = (
    Rule(frozenset({"torch.nn.modules.linear.Linear"}), replacements.Linear, lambda _: "linear", _odd_weights),
    Rule(_family("RMSNorm"), replacements.RMSNorm, lambda _: "rms_norm", _odd_weights),
    Rule(
        _family("MLP"),
        replacements.GatedMLP,
        lambda mlp: "silu_mul" if activation(mlp.act_fn) == "silu" else "gelu_mul",
        _odd_mlp,
        fuses=("act_fn",),
    ),
    Rule(_family("Attention"), replacements.Attention, lambda _: "attention", _odd_attention, switch=_choose_attention),
)
