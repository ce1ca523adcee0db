"""The report of `patch`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from pantile.integrations import gemms, loss, rotary
from pantile.integrations.matches import Decision, Match

_SKIP = "skip_logits"


@dataclass(frozen=True)
class PatchReport:
    """What `patch` did. `print` gives a summary.

    Attributes:
        replaced: For each module that now runs on Pantile, by its name in the model: the operator it calls.
        left: For each other module that computes something: why it was left as it is. Under "skip_logits": why that
            option could not be honoured, if it could not. A function that a module calls is named as in `functions`.
        functions: For each call of a function that now goes to Pantile, as "module.function": the operator.
    """

    replaced: dict[str, str]
    left: dict[str, str]
    functions: dict[str, str]

    def __str__(self) -> str:
        left = [reason for name, reason in self.left.items() if name != _SKIP]
        options = [self.left[_SKIP]] if _SKIP in self.left else []
        return "\n".join([*_summary("replaced", self.replaced.values()), *_summary("left", left), *options])


def _summary(title: str, values: Iterable[str]) -> list[str]:
    counts = Counter(values)
    return [f"{title} {counts.total()} modules", *(f"  {count:5d}  {text}" for text, count in counts.most_common())]


def describe(
    model: torch.nn.Module, decisions: dict[Any, Decision], calls: Mapping[Any, dict[str, Decision]], skip_logits: bool
) -> PatchReport:
    """`calls` has the decisions on the functions that each module calls."""
    report, names = PatchReport({}, {}, {}), {module: name for name, module in model.named_modules()}
    fused: set[torch.nn.Module] = set()
    for module, name in names.items():
        decision, found = gemms.reported(module, decisions[module]), calls.get(module, {})
        for function, each in found.items():
            key = f"{name}.{function}" if name else function
            if isinstance(each, str):
                report.left[key] = each
            elif each is not None and each.operator:
                report.functions[key] = each.operator
        matches = [each for each in (decision, *found.values()) if isinstance(each, Match)]
        operators = [each.operator for each in matches if each.operator]
        fused.update(module.get_submodule(child) for each in matches for child in each.fuses)
        if isinstance(decision, str) and module not in fused:
            report.left[name] = decision
        elif operators:
            report.replaced[name] = operators[0]
        elif decision is None and module not in fused and next(module.parameters(recurse=False), None) is not None:
            report.left[name] = f"no rule for {type(module).__name__}"
    for name in rotary.tables(names, report.functions):
        report.replaced[name] = "rope"
        report.left.pop(name, None)
    if skip_logits and (reason := loss.why_logits(model, decisions)):
        report.left[_SKIP] = f"skip_logits=True is not honoured: {reason}"
    return report
