"""The rule for stacked experts that are given each token's ids and weights. Their blocks keep their stock code."""

from __future__ import annotations

import inspect
from typing import Any

import torch

from pantile import ops
from pantile.integrations.experts import forms
from pantile.integrations.experts.forms import ExpertsForm
from pantile.integrations.experts.readings import follow
from pantile.integrations.matches import Decision, Match
from pantile.integrations.replacements import Replacement, fit, odd_weights, stock_class, takes

_IMPLEMENTATIONS = (None, "auto", "eager", "grouped_mm", "batched_mm")


def _ids_first(forward: Any, x: Any, ids: Any, weights: Any) -> Any:
    return forward(x, ids, weights)


def _weights_first(forward: Any, x: Any, ids: Any, weights: Any) -> Any:
    return forward(x, weights, ids)


def parameters(module: torch.nn.Module) -> tuple[str, ...]:
    return tuple(inspect.signature(stock_class(module).forward).parameters)[1:]


def _other_implementation(module: Any) -> str | None:
    chosen = getattr(getattr(module, "config", None), "_experts_implementation", None)
    return None if chosen in _IMPLEMENTATIONS else f"the experts implementation {chosen} was chosen"


def recognise(module: torch.nn.Module) -> ExpertsForm | str:
    """What these experts compute, or why `ops.moe` does not. Their weights may be on any device."""
    if len(parameters(module)) != 3:
        return "it is not called with tokens, ids and weights"
    return forms.find(module, (_ids_first, _weights_first))


def multiply(module: Any, form: ExpertsForm, x: Any, ids: Any, weights: Any) -> Any:
    """The experts' result, or None if they or the tensors are no longer what `form` is for."""
    names = form.w1, form.w2, form.w1_bias, form.w2_bias
    tensors: list[Any] = [name and follow(module, tuple(name.split("."))) for name in names]
    w1, w2, b1, b2 = tensors
    if not all(name is None or (torch.is_tensor(each) and fit(each, x)) for name, each in zip(names, tensors)):
        return None
    if not (w1.dtype is w2.dtype is x.dtype or torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu")):
        return None
    if not form.readings.hold(module, w1.shape[0], form.experts):
        return None
    w1, w2 = (w1.mT, w2.mT) if form.transposed else (w1, w2)
    y = ops.moe(x, w1, w2, weights, ids, w1_bias=b1, w2_bias=b2, **form.options())
    return y if y.dtype is x.dtype else y.to(x.dtype)


class Experts(Replacement):
    """Its form is an `ExpertsForm`, and the names of the stock method's parameters."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        form, names = self._form
        given: list[Any] = [*args, *(kwargs.get(name) for name in names[len(args) :])]
        if len(args) + len(kwargs) == 3 and all(map(torch.is_tensor, given)) and not _other_implementation(self):
            x, ids, weights = given if form.call is _ids_first else (given[0], given[2], given[1])
            is_known = (x.ndim, ids.ndim) in form.ranks and ids.shape == weights.shape
            if is_known and takes(weights) and ids.dtype in (torch.int32, torch.int64):
                if x.ndim != ids.ndim:
                    ids, weights = (each.unflatten(0, x.shape[:2]) for each in (ids, weights))
                if (y := multiply(self, form, x, ids, weights)) is not None:
                    return y
        return super().forward(*args, **kwargs)


def rule(module: torch.nn.Module) -> Decision:
    if next(forms.layouts(module), None) is None or len(names := parameters(module)) != 3:
        return None
    form = _other_implementation(module) or odd_weights(module) or recognise(module)
    if isinstance(form, str):
        return form
    return Match("moe", Experts, (form, names), tuple(".".join(path) for path, _, _ in form.readings.children))
