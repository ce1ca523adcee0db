"""Which of a model's modules let one token see another, and whether each would keep packed sequences apart.

A decoder must keep in its cache whatever one token takes from those before, so its use of the cache gives these away.
"""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterator
from typing import Any

import torch

from pantile.integrations import interface, reading

Path = tuple[tuple[str, Any], ...]
"""Modules with their names, each the parent of the next."""

CACHES = ("cache", "past_key_values", "cache_params", "past_key_value", "layer_past")
_STATES = {
    "convolution": ("conv_state", "conv1d_state"),
    "recurrence": ("recurrent_state", "ssm_state", "linear_cache"),
    "indexer": ("update_indexer", "update_compress"),
}
_SIZES = {"get_seq_length", "get_mask_sizes", "get_query_offset", "is_sliding", "is_compileable", "is_initialized"}
_KEYS = {"update", "layers", "is_updated", "self_attention_cache", "cross_attention_cache", "shared_layers"}


def paths(module: Any, path: Path = ()) -> Iterator[Path]:
    """To a model and all its modules, but for those of the models inside it, such as vision towers."""
    from transformers import PreTrainedModel

    yield (path := path or (("", module),))
    for name, child in module.named_children():
        if not isinstance(child, PreTrainedModel):
            yield from paths(child, (*path, (name, child)))


def kinds(module: Any) -> set[str]:
    """How a module's own code mixes tokens, besides through the attention interface."""
    names, attends = reading.names(module), interface.is_used(module)
    found = {kind for kind, words in _STATES.items() if any(word in name for word in words for name in names)}
    if any(isinstance(child, torch.nn.Conv1d) and child.kernel_size != (1,) for child in module.children()):
        found.add("convolution")
    if attends and (any("topk" in name for name in names) or _shows_mask(module)):
        found.add("indexer")
    used = {name for each in reading.functions(module) for name in _cache_members(each)} - _SIZES
    used -= _KEYS if attends else _KEYS - {"update"} if hasattr(module, "base_model") else set()
    is_pytorchs = isinstance(module, torch.nn.RNNBase | torch.nn.MultiheadAttention)
    if is_pytorchs or "scaled_dot_product_attention" in names or (used and not found):
        found.add("own code")
    return found


def _shows_mask(module: Any) -> bool:
    """Whether an attention module gives its mask to a child, which may then choose among the keys."""
    children = {f"self.{name}" for name, _ in module.named_children()}
    calls = [call for each in reading.functions(module) for call in reading.calls(each)]
    return any(ast.unparse(call.func) in children and "attention_mask" in ast.unparse(call) for call in calls)


def _cache_members(function: Any) -> list[str]:
    if not set(CACHES) & set(function.__code__.co_varnames):
        return []
    members = [node for node in reading.nodes(function) if isinstance(node, ast.Attribute)]
    return [node.attr for node in members if isinstance(node.value, ast.Name) and node.value.id in CACHES]


def leak(path: Path) -> str | None:
    """Where packed sequences would see each other in the last module of a path, if they would."""
    module, kept = path[-1][1], set()
    for length in range(1, len(path) + 1) if (mixes := kinds(module)) else ():
        kept |= _kept_apart(path[length - 1][1]) if delivers(path[:length]) else set()
    if lost := sorted(mixes - kept):
        return f"they would see each other in the {lost[0]} of {type(module).__name__}"
    return None


def _kept_apart(module: Any) -> set[str]:
    """What a patched module says, and those of its substitutes that are given its keywords."""
    forward, _, redirects = getattr(module, "_recipe", (None, None, ()))
    calls = [call for function in reading.functions(module) for call in reading.calls(function)] if redirects else []
    served = [
        x.substitute for x in redirects if all(reading.hands_on(c) for c in calls if ast.unparse(c.func) == x.name)
    ]
    return {kind for each in (forward, *served) for kind in getattr(each, "keeps_apart", ())}


def delivers(path: Path) -> bool:
    """Whether a further keyword that the first module of a path is given reaches the last."""
    for at, (_, parent) in enumerate(path[:-1], 1):
        routes = {*itertools.accumulate((f".{name}" for name, _ in path[at:]), initial="self")}
        calls = [call for function in reading.functions(parent) for call in reading.calls(function)]
        direct = [call for call in calls if ast.unparse(call.func) in routes]
        direct = [
            call for call in direct if len(call.args) + len(call.keywords) > 1
        ] or direct  # as a name may be shared
        is_list = type(parent).forward is torch.nn.Module.forward
        if not (is_list or (all(map(reading.hands_on, direct)) if direct else any(map(reading.hands_on, calls)))):
            return False
    return any(each.kind is each.VAR_KEYWORD for each in reading.parameters(path[-1][1]).values())
