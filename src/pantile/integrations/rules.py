"""The rules of `patch`, in the order in which they are asked."""

from __future__ import annotations

import functools
import inspect
import sys
from typing import Any

from pantile.integrations import attention, body, convolutions, delta_net, experts, gated_norms, loss, mamba, rotary
from pantile.integrations.experts import dense
from pantile.integrations.fusions import sdpa
from pantile.integrations.matches import Decision, FunctionRule, Match, Rule
from pantile.integrations.replacements import (
    _is_stock_decorator,
    odd_weights,
    stock_class,
    stock_name,
)
from pantile.integrations.sparse import indexers
from pantile.integrations.sparse import rules as sparse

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


def family_classes(suffix: str, families: str) -> frozenset[str]:
    prefixes = {at: "SmolLM3" if at == "smollm3" else at.title().replace("_", "") for at in families.split()}
    return frozenset(f"transformers.models.{at}.modeling_{at}.{prefix}{suffix}" for at, prefix in prefixes.items())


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
        delta_net.odd_delta_net(module) or _replaced_function(module, *_DELTA_FUNCTIONS) or odd_weights(module.conv1d)
    )


def _listed(classes: frozenset[str], forward: Any, operator: Any, objection: Any, *fuses: str) -> Rule:
    def rule(module: Any) -> Decision:
        if stock_name(stock_class(module)) not in classes:
            return None
        return objection(module) or Match(operator(module) if callable(operator) else operator, forward, None, fuses)

    return rule


def module_rules(skip_logits: bool) -> tuple[Rule, ...]:
    """A module that none of these takes, and that calls none of the known functions, goes to `fusions.rule`."""
    nets = family_classes("GatedDeltaNet", "qwen3_next")

    return (
        sparse.rule,
        indexers.rule,
        attention.rule,
        body.rule,
        # Losses.
        functools.partial(loss.rule, skip_logits=skip_logits),
        # Experts.
        experts.rule,
        dense.rule,
        # Recurrent mixers.
        gated_norms.rule,
        _listed(nets, delta_net.GatedDeltaNet, "gated_delta_rule", _odd_delta_net, "conv1d"),
    )


FUNCTION_RULES: tuple[FunctionRule, ...] = (
    sdpa.rule,
    attention.packing_rule,
    sparse.mask_rule,
    mamba.rule,
    convolutions.rule,
    rotary.rule,
)
"""A module with no rule of its own is reported with the operator of the first that matches."""
