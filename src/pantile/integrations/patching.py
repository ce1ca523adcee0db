"""`pantile.patch`, which applies a table of rules to a model's modules, and `pantile.unpatch`."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from pantile.integrations import huggingface, loss
from pantile.integrations.masks import EARLIER
from pantile.integrations.replacements import Replacement, rebased, replace, stock_class, stock_name
from pantile.integrations.rules import RULES, Rule, forward_is_stock

__all__ = ["PatchReport", "patch", "unpatch"]

_SKIP = "skip_logits"


@dataclass(frozen=True)
class PatchReport:
    """What `patch` did. `print` gives a summary.

    Attributes:
        replaced: For each module that now runs on Pantile, by its name in the model: the operator it calls.
        left: For each other module that computes something: why it was left as it is. Under "skip_logits": why that
            option could not be honoured, if it could not.
    """

    replaced: dict[str, str]
    left: dict[str, str]

    def __str__(self) -> str:
        left = [reason for name, reason in self.left.items() if name != _SKIP]
        options = [self.left[_SKIP]] if _SKIP in self.left else []
        return "\n".join([*_summary("replaced", self.replaced.values()), *_summary("left", left), *options])


def _summary(title: str, values: Iterable[str]) -> list[str]:
    counts = Counter(values)
    return [f"{title} {counts.total()} modules", *(f"  {count:5d}  {text}" for text, count in counts.most_common())]


def patch(model: torch.nn.Module, *, skip_logits: bool = False) -> PatchReport:
    """Puts a model's linears, norms, MLPs, experts, attention, rotary positions and loss on Pantile, in place.

    Each module stays the same object, with its parameters, hooks and state dict. A module is changed only if its
    maths is known: subclasses, replaced `forward` methods, and float64 or quantised weights are left alone.
    Patching twice changes nothing more, and `unpatch` undoes it.

    Args:
        model: A Hugging Face model, or any other `torch.nn.Module`.
        skip_logits: Whether a call with labels, in training mode, goes straight to the loss and never holds all the
            logits. That saves memory, and the output's `logits` is then None.

    Returns:
        What was replaced, and what was left and why.
    """
    _check_model("patch", model)
    if not isinstance(skip_logits, bool):
        raise TypeError(f"patch: skip_logits must be True or False, got {skip_logits!r}")
    kept, rotating = _kept_configurations(model), _rotating_configurations(model)
    fused: set[torch.nn.Module] = set()
    chosen: dict[str, tuple[Any, Rule]] = {}
    left = {}
    for name, module in model.named_modules():
        rule = _rule_for(type(module))
        if rule is None:
            if module not in fused and _computes(module):
                left[name] = f"no rule for {type(module).__name__}"
        elif reason := _objection(module, rule):
            left[name] = reason
        elif rule.attends and id(module.config) in kept:
            left[name] = "it shares its masks with attention that is left"
        elif rule.needs_attention and id(module.config) in kept:
            left[name] = "it serves attention that is left"
        elif rule.needs_attention and id(module.config) not in rotating:
            left[name] = "no attention that is replaced uses it"
        else:
            chosen[name] = module, rule
            fused.update(getattr(module, child) for child in rule.fuses)
    for name in left:  # an earlier call may have replaced it
        _restore(model.get_submodule(name))
    for module, rule in chosen.values():
        replace(module, rule.without_logits if skip_logits and rule.without_logits else rule.replacement)
    _select_attention(model, [module for module, rule in chosen.values() if rule.attends])
    if skip_logits and (reason := _why_logits(model, left)):
        left[_SKIP] = f"skip_logits=True is not honoured: {reason}"
    operators = {
        name: rule.operator(module) if callable(rule.operator) else rule.operator
        for name, (module, rule) in chosen.items()
    }
    return PatchReport({name: operator for name, operator in operators.items() if operator}, left)


def _why_logits(model: torch.nn.Module, left: dict[str, str]) -> str | None:
    """Why training will make all the logits, with `skip_logits`."""
    owners = [(name, each) for name, each in model.named_modules() if "lm_head" in each._modules]
    for name, owner in owners:
        if not isinstance(owner, loss.LossOnlyCausalLM):
            return left.get(name, f"no rule for the loss of {type(owner).__name__}")
        if reason := loss.needs_logits(owner):
            return reason
    return None if owners else f"no rule for the loss of {type(model).__name__}"


def unpatch(model: torch.nn.Module) -> None:
    """Gives each patched module of a model its own class back, and the attention implementation that it had.

    An implementation that was chosen after patching stays. A model that is not patched is left as it is.
    """
    _check_model("unpatch", model)
    for module in model.modules():
        _restore(module)


def _restore(module: Any) -> None:
    if EARLIER in vars(module):
        earlier = vars(module).pop(EARLIER)
        if module.config._attn_implementation == huggingface.NAME:
            module.config._attn_implementation = earlier
    if isinstance(module, Replacement):
        module.__class__ = _unpatched(type(module))


def _check_model(function: str, model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"{function}: model must be a torch.nn.Module, got {type(model).__name__}")


def _unpatched(cls: type) -> Any:
    if not issubclass(cls, Replacement):
        return cls
    if "_stock" in vars(cls):
        return cls._stock
    # A parametrization or FSDP has since given the module a further subclass, which must stay.
    return rebased(cls, tuple(map(_unpatched, cls.__bases__)))


def _select_attention(model: torch.nn.Module, modules: list[Any]) -> None:
    """The modules remember what they had, because anything put on a configuration is saved with it."""
    changing = [module for module in modules if module.config._attn_implementation != huggingface.NAME]
    if changing:
        _own_configurations(model)
    for module in changing:
        vars(module)[EARLIER] = module.config._attn_implementation
    for module in changing:
        module.config._attn_implementation = huggingface.register()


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


def _rotating_configurations(model: torch.nn.Module) -> set[int]:
    """Those with a layer that takes rotary positions."""
    known = [module for module in model.modules() if (rule := _rule_for(type(module))) and rule.attends]
    return {id(module.config) for module in known if getattr(module, "use_rope", True)}


def _kept_configurations(model: torch.nn.Module) -> set[int]:
    """Those with attention that cannot be replaced. The form of the masks follows the configuration, for all of it."""
    kept = set()
    for module in model.modules():
        rule = _rule_for(type(module))
        attends = rule.attends if rule else type(module).__name__.endswith("Attention")
        if attends and hasattr(module, "config") and (rule is None or _objection(module, rule)):
            kept.add(id(module.config))
    return kept


def _rule_for(cls: type) -> Rule | None:
    """The rule for this class or for one it inherits from."""
    names = {stock_name(base) for base in cls.__mro__}
    return next((rule for rule in RULES if not names.isdisjoint(rule.classes)), None)


def _objection(module: torch.nn.Module, rule: Rule) -> str | None:
    cls = stock_class(module)
    if stock_name(cls) not in rule.classes:
        return f"{cls.__name__} is a subclass, and may compute something else"
    if not forward_is_stock(module, cls):
        return f"the forward of {cls.__name__} has been replaced"
    return rule.objection(module)


def _computes(module: torch.nn.Module) -> bool:
    """Whether a module is worth a line in the report, as opposed to one that only calls its children."""
    childless = next(module.children(), None) is None
    weighted = next(module.parameters(recurse=False), None) is not None
    routes = hasattr(module, "experts")
    return childless or weighted or (type(module).__name__.endswith(("Attention", "MLP")) and not routes)
