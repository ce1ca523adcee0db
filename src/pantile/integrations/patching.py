"""`pantile.patch`: walks a model, and applies a table of rules to its modules."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from pantile.integrations.replacements import Replacement, replacement_class, stock_name
from pantile.integrations.rules import RULES, Rule, forward_is_stock

__all__ = ["PatchReport", "patch"]


@dataclass(frozen=True)
class PatchReport:
    """What `patch` did. `print` gives a summary.

    Attributes:
        replaced: For each module that now runs on Pantile, by its name in the model: the operator it calls.
        left: For each other module that computes something: why it was left as it is.
    """

    replaced: dict[str, str]
    left: dict[str, str]

    def __str__(self) -> str:
        return "\n".join([*_summary("replaced", self.replaced.values()), *_summary("left", self.left.values())])


def _summary(title: str, values: Iterable[str]) -> list[str]:
    counts = Counter(values)
    return [f"{title} {counts.total()} modules", *(f"  {count:5d}  {text}" for text, count in counts.most_common())]


def patch(model: torch.nn.Module) -> PatchReport:
    """Puts a model's linears, RMS norms, gated MLPs and attention on Pantile's operators, in place.

    Each module stays the same object, with its parameters, hooks and state dict. A module is changed only if its
    maths is known: subclasses, replaced `forward` methods, and float64 or quantised weights are left alone.
    Patching twice changes nothing more.

    Args:
        model: A Hugging Face model of the Llama family, or any other `torch.nn.Module`.

    Returns:
        What was replaced, and what was left and why.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"patch: model must be a torch.nn.Module, got {type(model).__name__}")
    report = PatchReport({}, {})
    fused: set[torch.nn.Module] = set()
    kept = _kept_configurations(model)
    for name, module in model.named_modules():
        rule = _rule_for(type(module))
        if rule is None:
            if module not in fused and _computes(module):
                report.left[name] = f"no rule for {type(module).__name__}"
        elif reason := _objection(module, rule):
            report.left[name] = reason
        elif rule.switch and id(module.config) in kept:
            report.left[name] = "it shares its masks with attention that is left"
        else:
            if rule.switch:
                rule.switch(module)
            if not isinstance(module, Replacement):
                module.__class__ = replacement_class(rule.replacement, type(module))
            report.replaced[name] = rule.operator(module)
            fused.update(getattr(module, child) for child in rule.fuses)
    return report


def _kept_configurations(model: torch.nn.Module) -> set[int]:
    """Those with attention that cannot be replaced. The form of the masks follows the configuration, for all of it."""
    kept = set()
    for module in model.modules():
        rule = _rule_for(type(module))
        attends = rule.switch is not None if rule else type(module).__name__.endswith("Attention")
        if attends and hasattr(module, "config") and (rule is None or _objection(module, rule)):
            kept.add(id(module.config))
    return kept


def _rule_for(cls: type) -> Rule | None:
    """The rule for this class or for one it inherits from."""
    names = {stock_name(base) for base in cls.__mro__}
    return next((rule for rule in RULES if not names.isdisjoint(rule.classes)), None)


def _objection(module: torch.nn.Module, rule: Rule) -> str | None:
    cls = vars(type(module)).get("_stock", type(module))
    if stock_name(cls) not in rule.classes:
        return f"{cls.__name__} is a subclass, and may compute something else"
    if not forward_is_stock(module, cls):
        return f"the forward of {cls.__name__} has been replaced"
    return rule.objection(module)


def _computes(module: torch.nn.Module) -> bool:
    """Whether a module is worth a line in the report, as opposed to one that only calls its children."""
    childless = next(module.children(), None) is None
    weighted = next(module.parameters(recurse=False), None) is not None
    return childless or weighted or type(module).__name__.endswith(("Attention", "MLP"))
