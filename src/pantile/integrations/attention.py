"""The rule for attention modules, which keep their stock code and get `huggingface.attend` from their configuration."""

from __future__ import annotations

import copy
from typing import Any

import torch

from pantile.integrations import huggingface
from pantile.integrations.masks import EARLIER, is_known
from pantile.integrations.matches import Decision, Match
from pantile.integrations.replacements import Replacement


class Attention(Replacement):
    def __setstate__(self, state: dict[str, Any]) -> None:
        huggingface.register()  # the configuration names the implementation, which a new process must be given
        super().__setstate__(state)  # type: ignore[no-untyped-call]


def _attends(module: Any) -> bool:
    return type(module).__name__.endswith("Attention") and hasattr(module, "config")


def rule(module: Any) -> Decision:
    if not _attends(module):
        return None
    if not is_known(module.config) and module.config.model_type not in ("gemma2", "gemma3_text"):
        return f"no rule for {type(module).__name__}"
    chosen = module.config._attn_implementation
    if chosen not in (None, "eager", "sdpa", huggingface.NAME):
        return f"the attention implementation {chosen} was chosen"
    if getattr(module.config, "output_attentions", False):
        return "the configuration asks for attention weights"
    if module.head_dim not in range(8, 257, 8):
        return f"a head size of {module.head_dim}"
    if any(weight.dtype is torch.float64 for weight in module.parameters()):
        return "float64 weights"
    return Match("attention", Attention)


def reconcile(model: torch.nn.Module, decisions: dict[Any, Decision]) -> None:
    """The form of the masks follows the configuration, so the modules that share one are replaced all or none."""
    attending = {module: each for module, each in decisions.items() if _attends(module)}
    kept = {id(module.config) for module, each in attending.items() if not isinstance(each, Match)}
    for module, each in attending.items():
        if isinstance(each, Match) and id(module.config) in kept:
            decisions[module] = "it shares its masks with attention that is left"


def select(model: torch.nn.Module) -> None:
    """The modules remember what they had, because anything put on a configuration is saved with it."""
    modules: list[Any] = [each for each in model.modules() if isinstance(each, Attention)]
    changing = [module for module in modules if module.config._attn_implementation != huggingface.NAME]
    if changing:
        _own_configurations(model)
    for module in changing:
        vars(module)[EARLIER] = module.config._attn_implementation
    for module in changing:
        module.config._attn_implementation = huggingface.register()


def restore(module: Any) -> None:
    if EARLIER in vars(module):
        earlier = vars(module).pop(EARLIER)
        if module.config._attn_implementation == huggingface.NAME:
            module.config._attn_implementation = earlier


def _own_configurations(model: torch.nn.Module) -> None:
    """Gives a model copies of its configurations, which name its attention, and which other models may share.

    A model with no head may be part of a larger one, which must go on seeing the same settings.
    """
    from transformers import PreTrainedConfig, PreTrainedModel

    if any(isinstance(each, PreTrainedModel) and each.base_model is not each for each in model.modules()):
        copies: dict[int, Any] = {}
        for members in map(vars, model.modules()):
            for name, value in members.items():
                if isinstance(value, PreTrainedConfig):
                    members[name] = copy.deepcopy(value, copies)
