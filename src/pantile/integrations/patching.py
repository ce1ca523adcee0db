"""`pantile.patch`, which applies rules to a model's modules, and `pantile.unpatch`."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch

from pantile.integrations import attention, fusions, gemms, loss, rotary
from pantile.integrations.matches import Decision, Match, Rule
from pantile.integrations.quantization.modules import Quantized
from pantile.integrations.redirects import Redirect, as_written, called_functions, is_switched_off
from pantile.integrations.replacements import Replacement, forward_is_stock, rebased, replace, stock_class
from pantile.integrations.rules import FUNCTION_RULES, module_rules

__all__ = ["PatchReport", "patch", "unpatch"]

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


def patch(model: torch.nn.Module, *, skip_logits: bool = False, rules: Sequence[Rule] = ()) -> PatchReport:
    """Puts a model's linears, norms, MLPs, experts, attention, rotary positions and loss on Pantile, in place.

    Each module stays the same object, with its parameters, hooks and state dict. It is recognised by what it computes,
    whatever its class, and what does not match is left. Patching twice changes nothing more, and `unpatch` undoes it.

    Args:
        model: A Hugging Face model, or any other `torch.nn.Module`.
        skip_logits: Whether a call with labels, in training mode, goes straight to the loss and never holds all the
            logits. That saves memory, and the output's `logits` is then None.
        rules: Your own, which are asked first. Each takes a module, and returns a `Match`, a reason to leave the module
            as it is, or None to pass it on.

    Returns:
        What was replaced, and what was left and why.
    """
    _check_model("patch", model)
    if not isinstance(skip_logits, bool):
        raise TypeError(f"patch: skip_logits must be True or False, got {skip_logits!r}")
    if not isinstance(rules, list | tuple) or not all(map(callable, rules)):
        raise TypeError(f"patch: rules must be a list of functions that take a module, got {rules!r}")
    names = {module: name for name, module in model.named_modules()}
    decisions = {module: _own_decision(module, rules) for module in names}
    with ThreadPoolExecutor(1) as thread:  # which has none of the caller's autocast, default device or other modes
        calls = thread.submit(_decide, model, decisions, skip_logits).result()
    report, fused = PatchReport({}, {}, {}), set()
    for module, name in names.items():
        decision, found = decisions[module], calls.get(module, {})
        matches = {key: each for key, each in found.items() if isinstance(each, Match)}
        report.left.update({_joined(name, key): each for key, each in found.items() if isinstance(each, str)})
        report.functions.update({_joined(name, key): each.operator or "" for key, each in matches.items()})
        _apply(module, decision, matches)
        decision = gemms.reported(module, decision)
        for each in (decision, *matches.values()):
            fused.update(map(module.get_submodule, getattr(each, "fuses", ())))
        if isinstance(module, Quantized):
            report.replaced[name] = module.operator
        elif isinstance(decision, str) and module not in fused:
            report.left[name] = decision
        elif operator := next((each.operator for each in (decision, *matches.values()) if _names_one(each)), None):
            report.replaced[name] = operator
        elif decision is None and module not in fused and next(module.parameters(recurse=False), None) is not None:
            report.left[name] = f"no rule for {type(module).__name__}"
    attention.select(model)
    for name in rotary.tables(names, report.functions):
        report.replaced[name] = "rope"
        report.left.pop(name, None)
    if skip_logits and (reason := loss.why_logits(model, decisions)):
        report.left[_SKIP] = f"skip_logits=True is not honoured: {reason}"
    return report


def _joined(module: str, function: str) -> str:
    return f"{module}.{function}" if module else function


def _names_one(decision: Any) -> bool:
    return isinstance(decision, Match) and bool(decision.operator)


def _own_decision(module: torch.nn.Module, rules: Sequence[Rule]) -> Decision:
    for rule in rules:
        decision = rule(module)
        is_match = isinstance(decision, Match) and callable(decision.forward) and isinstance(decision.operator, str)
        if is_match and not set(decision.fuses) <= dict(module.named_modules()).keys():  # type: ignore[union-attr]
            raise ValueError(f"patch: a rule's fuses must name children of {type(module).__name__}, got {decision!r}")
        if is_match or isinstance(decision, str):
            return decision
        if decision is not None:
            raise TypeError(f"patch: a rule must return Match(operator, forward), a reason or None, got {decision!r}")
    return None


def _obstacle(module: torch.nn.Module) -> str | None:
    """Why no rule is asked."""
    cls = stock_class(module)
    if isinstance(module, torch.jit.ScriptModule):
        return "it is TorchScript"
    if isinstance(module, Quantized):
        return "it was loaded onto Pantile"
    if torch.nn.utils.parametrize.is_parametrized(module) or issubclass(cls, Replacement):
        return f"{cls.__name__} is a subclass that was made at run time"
    return None if forward_is_stock(module, cls) else f"the forward of {cls.__name__} has been replaced"


def _decide(
    model: torch.nn.Module, decisions: dict[Any, Decision], skip_logits: bool
) -> dict[Any, dict[str, Decision]]:
    """Fills in the decisions that are None. Gives those on the functions that each module calls."""
    calls, rules, functions_of = {}, module_rules(skip_logits), functools.cache(called_functions)
    own = {module for module, decision in decisions.items() if decision is not None}
    for module in [module for module in decisions if module not in own]:
        decisions[module] = _obstacle(module)
        if decisions[module] is not None:
            continue
        functions = functions_of(stock_class(module))
        found = {}
        for rule in FUNCTION_RULES:
            answers = {name: rule(as_written(each), module) for name, each in functions.items() if name not in found}
            found.update({name: answer for name, answer in answers.items() if answer is not None})
        found = {name: each for name, each in found.items() if not is_switched_off(module, stock_class(module), name)}
        calls[module], decisions[module] = found, next(filter(None, (rule(module) for rule in rules)), None)
        if decisions[module] is None:
            redirected = {each.operator for each in found.values() if isinstance(each, Match)}
            decisions[module] = fusions.rule(module, own, redirected)
        elif isinstance(match := decisions[module], Match) and own & set(map(module.get_submodule, match.fuses)):
            decisions[module] = "it would pass over a child that one of your rules has taken"
    attention.reconcile(model, decisions)
    loss.reconcile(decisions)
    return calls


def _apply(module: Any, decision: Decision, matches: dict[str, Match]) -> None:
    if isinstance(decision, Match) and decision.forward is None:
        return
    if not isinstance(decision, Match):
        _restore(module)  # an earlier call may have replaced it
    if isinstance(decision, Match) or matches:
        match = decision if isinstance(decision, Match) else Match(None, Replacement)
        replace(module, match.forward, tuple(Redirect(name, each.forward) for name, each in matches.items()))
        if match.form is not None:
            vars(module)["_form"] = match.form


def unpatch(model: torch.nn.Module) -> None:
    """Gives each patched module of a model its own class back, and the attention implementation that it had.

    An implementation that was chosen after patching stays. A model that is not patched is left as it is.
    """
    _check_model("unpatch", model)
    for module in model.modules():
        _restore(module)


def _restore(module: Any) -> None:
    attention.restore(module)
    if isinstance(module, Replacement):
        module.__class__ = _unpatched(type(module))
        vars(module).pop("_form", None)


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
