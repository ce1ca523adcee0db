"""`pantile.patch`, which applies rules to a model's modules, and `pantile.unpatch`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from pantile.integrations import attention, fusions, loss
from pantile.integrations.likeness import Likeness
from pantile.integrations.matches import Decision, Match, Rule
from pantile.integrations.quantization.modules import Quantized
from pantile.integrations.redirects import Redirect, as_written, called_functions, is_switched_off
from pantile.integrations.replacements import Replacement, Rewrite, forward_is_stock, rebased, replace, stock_class
from pantile.integrations.report import PatchReport, describe
from pantile.integrations.rules import FUNCTION_RULES, module_rules

__all__ = ["PatchReport", "patch", "unpatch"]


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
    decisions = {module: _own_decision(module, rules) for module in model.modules()}
    with ThreadPoolExecutor(1) as thread:  # which has none of the caller's autocast, default device or other modes
        calls = thread.submit(_decide, model, decisions, skip_logits).result()
    for module, decision in decisions.items():
        _apply(module, decision, calls.get(module, {}))
    attention.select(model)
    return describe(model, decisions, calls, skip_logits)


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


def _settled(module: torch.nn.Module) -> Decision:
    """The decision on a module that no rule is asked about."""
    cls = stock_class(module)
    if isinstance(module, torch.jit.ScriptModule):
        return "it is TorchScript"
    if isinstance(module, Quantized):
        return Match(module.operator, None)
    if torch.nn.utils.parametrize.is_parametrized(module) or issubclass(cls, Replacement):
        return f"{cls.__name__} is a subclass that was made at run time"
    return None if forward_is_stock(module, cls) else f"the forward of {cls.__name__} has been replaced"


def _decide(
    model: torch.nn.Module, decisions: dict[Any, Decision], skip_logits: bool
) -> dict[Any, dict[str, Decision]]:
    """Fills in the decisions that are None. Gives those on the functions that each module calls."""
    own = {module for module, decision in decisions.items() if decision is not None}
    calls, rules = {}, _Rules(skip_logits, own)
    for module in [module for module in decisions if module not in own]:
        decisions[module], calls[module] = rules.decide(module)
    attention.reconcile(model, decisions)
    loss.reconcile(decisions)
    return calls


class _Rules:
    """Pantile's own, for one call of `patch`. `own` has the modules that the caller's have taken."""

    def __init__(self, skip_logits: bool, own: set[Any]) -> None:
        self._rules, self._own, self._likeness = module_rules(skip_logits), own, Likeness(own)
        self._functions = functools.cache(called_functions)
        self._fused: dict[int, Decision] = {}

    def decide(self, module: torch.nn.Module) -> tuple[Decision, dict[str, Decision]]:
        """On the module, and on the functions that it calls."""
        if (decision := _settled(module)) is not None:
            return decision, {}
        try:
            calls = _decide_calls(module, self._functions(stock_class(module)))
            return self._decide_module(module, calls), calls
        except Exception as error:  # the rules run parts of its code on tensors that it was not written for
            return f"looking into {stock_class(module).__name__} raised {error!r}", {}

    def _decide_module(self, module: torch.nn.Module, calls: dict[str, Decision]) -> Decision:
        decision = next(filter(None, (rule(module) for rule in self._rules)), None)
        if decision is None:
            if (key := self._likeness.of(module)) not in self._fused:
                redirected = {each.operator for each in calls.values() if isinstance(each, Match)}
                self._fused[key] = fusions.rule(module, self._own, redirected)
            return self._fused[key]
        if isinstance(decision, Match) and not self._own.isdisjoint(map(module.get_submodule, decision.fuses)):
            return "it would pass over a child that one of your rules has taken"
        return decision


def _decide_calls(module: torch.nn.Module, functions: dict[str, Any]) -> dict[str, Decision]:
    found: dict[str, Decision] = {}
    for rule in FUNCTION_RULES:
        answers = {name: rule(as_written(each), module) for name, each in functions.items() if name not in found}
        found.update({name: answer for name, answer in answers.items() if answer is not None})
    return {name: each for name, each in found.items() if not is_switched_off(module, stock_class(module), name)}


def _redirects(calls: dict[str, Decision]) -> tuple[Redirect, ...]:
    return tuple(Redirect(name, each.forward) for name, each in calls.items() if isinstance(each, Match))


def _apply(module: Any, decision: Decision, calls: dict[str, Decision]) -> None:
    if not isinstance(decision, Match):
        _restore(module)  # an earlier call may have replaced it
        decision = Match(None, Replacement if _redirects(calls) else None)
    if decision.forward is not None:
        replace(module, decision.forward, _redirects(calls))
    if decision.form is not None:
        vars(module)["_form"] = decision.form


def recognise_again(module: torch.nn.Module) -> None:
    """Patches a module that has been unpickled, but not its children. Those with a function for a rule are called."""
    own = {each for each in module.modules() if inspect.isfunction(getattr(each, "_recipe", [None])[0])}
    with ThreadPoolExecutor(1) as thread:
        decision, calls = thread.submit(_Rules(False, own).decide, module).result()
    if isinstance(decision, Match) and isinstance(decision.forward, Rewrite):
        _apply(module, decision, calls)
    elif _redirects(calls):
        replace(module, Replacement, _redirects(calls))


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
