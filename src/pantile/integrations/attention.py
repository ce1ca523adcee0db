"""The rule for attention modules, which keep their stock code and get `huggingface.attend` from their configuration."""

from __future__ import annotations

import ast
import copy
import inspect
import re
from collections.abc import Iterator
from typing import Any

import torch

from pantile.integrations import body, huggingface, interface, mixing, reading
from pantile.integrations.huggingface import NAME, SELECTION, Selection
from pantile.integrations.matches import Decision, Match
from pantile.integrations.replacements import Replacement

_REPLACED = re.compile(rf"None|eager|sdpa|{NAME}|flash_attention_\d|kernels-community/(vllm-)?flash-attn\d?(@.*)?")
_EARLIER = "_configuration_before_patch"  # on attention, and on a module above it that has another configuration


class Attention(Replacement):
    """A module whose configuration `select` changes."""

    has_known_branches = False  # whether its rule has read what its own code does under each implementation


class PackingAttention(Attention):
    """A vision tower's, which gives attention the offsets of its images, and may be handed those of the text too."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        marks = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "is_causal")
        return super().forward(*args, **{name: each for name, each in kwargs.items() if name not in marks})


def rule(module: Any) -> Decision:
    if not interface.is_used(module):
        return None
    return objection(module) or Match("attention", PackingAttention if _packs(module) else Attention)


def objection(module: Any, known: tuple[str, ...] = ()) -> str | None:
    """Why a module that uses the attention interface cannot get ours. Its rule may know further keywords."""
    return huggingface.odd_attention(module) or interface.objection(module, known) or _odd_configuration(module.config)


def _odd_configuration(config: Any) -> str | None:
    if not _REPLACED.fullmatch(str(config._attn_implementation)):
        return f"the attention implementation {config._attn_implementation} was chosen"
    return "the configuration asks for attention weights" if getattr(config, "output_attentions", False) else None


def _packs(module: Any) -> bool:
    """Whether it asks about FlashAttention only in order to give it offsets."""
    asks = "is_flash_attention_requested"
    packing = [call.node for call in interface.calls(module) if "cu_seq_lens_q" in call.keywords]
    tests = [each.test for call in packing for each in reading.ancestors(call) if isinstance(each, ast.If)]
    calls = [call for method in {x.function for x in interface.calls(module)} for call in reading.calls(method)]
    asking = [call for call in calls if ast.unparse(call.func) == asks]
    return bool(asking) and all(call in tests for call in asking) and "cu_seq_lens_q" not in reading.parameters(module)


def packing_rule(function: Any, module: Any) -> Decision:
    """Sends a tower down its path for FlashAttention, which is one varlen call, in place of a call for each image."""
    substitutes = {"is_flash_attention_requested": _takes_offsets, "get_max_seqlen": _longest}
    substitute = substitutes.get(getattr(function, "__name__", ""))
    return Match("attention", substitute) if substitute and _packs(module) and not objection(module) else None


def _takes_offsets(original: Any, config: Any = None, *args: Any, **kwargs: Any) -> Any:
    return getattr(config, "_attn_implementation", None) == NAME or original(config, *args, **kwargs)


def _longest(original: Any, *args: Any, **kwargs: Any) -> Any:
    """The stock function still sees no FlashAttention, and so does not read the offsets on the host."""
    return original(*args, **kwargs)


def _lineages(module: Any, above: tuple[Any, ...] = ()) -> Iterator[tuple[Any, ...]]:
    """Each module, followed by its parent and all others above it."""
    yield (lineage := (module, *above))
    for child in module.children():
        yield from _lineages(child, lineage)


def _is_model(module: Any) -> bool:
    return hasattr(module, "set_attn_implementation") and hasattr(type(module), "config_class")


def _holders(lineage: tuple[Any, ...]) -> list[Any]:
    """The modules whose configurations decide on a layer's masks and attention: those up to the nearest model."""
    end = next((at + 1 for at, each in enumerate(lineage) if _is_model(each)), len(lineage))
    return [each for each in lineage[:end] if hasattr(vars(each).get("config"), "_attn_implementation_internal")]


def reconcile(model: torch.nn.Module, decisions: dict[Any, Decision]) -> None:
    """The form of the masks follows the configuration, so the modules that share one are replaced all or none."""
    lineages = [*_lineages(model)]
    attending = [each for each in lineages if interface.is_used(each[0])]
    above = {module for lineage in attending for module in lineage}
    unknown = [each for each in lineages if each[0] not in above and {"is_causal", "config"} <= vars(each[0]).keys()]
    kept: set[int] = set()
    for lineage in attending:
        module = lineage[0]
        if _is_ours(decisions[module]):
            decisions[module] = _odd_surroundings(lineage, decisions[module]) or decisions[module]
        if not (_is_ours(decisions[module]) or (isinstance(decisions[module], Match) and not objection(module))):
            unknown.append(lineage)
    while unknown:
        kept |= {id(each.config) for lineage in unknown for each in _holders(lineage)}
        sharing = [each for each in attending if any(id(holder.config) in kept for holder in _holders(each))]
        unknown = [each for each in sharing if _is_ours(decisions[each[0]])]
        decisions.update({each[0]: "it shares its masks with attention that is left" for each in unknown})


def _is_ours(decision: Decision) -> bool:
    return isinstance(decision, Match) and inspect.isclass(decision.forward) and issubclass(decision.forward, Attention)


def _odd_surroundings(lineage: tuple[Any, ...], match: Any) -> str | None:
    module, holders = lineage[0], _holders(lineage)
    if interface.strays(lineage[match.forward.has_known_branches :]):
        return "its model's code takes any other attention for FlashAttention"
    if reason := next(filter(None, (_odd_configuration(each.config) for each in holders)), None):
        return reason
    for parent in lineage[1:2]:
        names = {f"self.{name}" for name, child in parent.named_children() if child is module}
        calls = [(each, call) for each in reading.functions(parent) for call in reading.calls(each)]
        calls = [(function, call) for function, call in calls if ast.unparse(call.func) in names]
        if any(interface.uses_weights(*call, at) for call in calls for at in interface.returned_weights(module)):
            return "its layer uses the attention weights"
    return None


def select(model: torch.nn.Module) -> None:
    """The modules remember what they had, because anything put on a configuration is saved with it."""
    lineages = [*_lineages(model)]
    ours = [each for each in lineages if isinstance(each[0], Attention)]
    holders = [x for each in ours for x in _holders(each) if x is each[0] or x.config is not each[0].config]
    if changing := [each for each in holders if each.config._attn_implementation != NAME]:
        _own_configurations(model)
    for holder in changing:
        vars(holder)[_EARLIER] = holder.config._attn_implementation
    bodies = [each for each in lineages if isinstance(each[0], body.Body)]
    textual = {path[-1][1] for each in bodies for path in mixing.paths(each[0])}
    for lineage in ours:
        module, eager = lineage[0], next((call.eager for call in interface.calls(lineage[0])), None)
        own = inspect.signature(eager).parameters.keys() if eager else set()
        passing = frozenset().union(*map(reading.keywords, lineage)) - own
        is_tower, packs = bool(bodies) and module not in textual, isinstance(module, PackingAttention)
        earlier, groups = vars(module).get(_EARLIER, NAME), interface.repeats(module, eager)
        vars(module)[SELECTION] = Selection(earlier, eager, groups, passing, is_tower, packs)
    for holder in changing:
        holder.config._attn_implementation_internal = huggingface.register()  # the property sets sub-configurations too
    for lineage in bodies:
        generates = any(_is_model(each) and each.can_generate() for each in lineage)
        vars(lineage[0])["_form"] = body.survey(lineage[0], generates)
        for depth in [at for at, each in enumerate(lineage) if at and _is_model(each)]:
            body.guard(lineage[depth::-1])


def restore(module: Any) -> None:
    vars(module).pop(SELECTION, None)
    body.unguard(module)
    if _EARLIER in vars(module):
        earlier = vars(module).pop(_EARLIER)
        if module.config._attn_implementation == NAME:
            module.config._attn_implementation_internal = earlier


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
