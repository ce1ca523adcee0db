"""The loss of a language model: the rule for a module that calls a head, and takes a cross entropy."""

from __future__ import annotations

import dis
import functools
import inspect
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from pantile.frameworks.torch.modes import autocast
from pantile.integrations import logits
from pantile.integrations.deferred import Deferred
from pantile.integrations.matches import Decision, Match
from pantile.integrations.redirects import innermost
from pantile.integrations.replacements import Linear, Replacement, is_plain, is_watched, odd_tensor, stock_class, takes
from pantile.runtime.frameworks import outside_compiler

_LOGITS = (
    "Tensor",
    "Logits",
    "_Blank",
    "DTensor",
    "AsyncCollectiveTensor",
)  # the last is what a head gives while it gathers
_DEPTH = 3  # of the calls that are searched for the loss


class Form(NamedTuple):
    """`head` is the path to it. `labels` and `kept` are the places of those arguments, in a `forward` that has them."""

    head: tuple[str, ...]
    follows: bool
    skips: bool
    labels: int | None
    kept: int | None


def _stock_loss() -> Any:
    from transformers.loss.loss_utils import ForCausalLMLoss

    return ForCausalLMLoss


def _next_token_loss(
    scores: torch.Tensor,
    labels: torch.Tensor,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    shift_labels: torch.Tensor | None = None,
    **_: Any,
) -> Any:
    if shift_labels is None:
        shift_labels = torch.nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    rows, target = scores.flatten(0, -2), shift_labels.flatten().to(scores.device)
    if num_items_in_batch is None:
        return logits.cross_entropy(rows, target, ignore_index=ignore_index)
    count = num_items_in_batch.to(scores.device) if torch.is_tensor(num_items_in_batch) else num_items_in_batch
    return logits.cross_entropy(rows, target, ignore_index=ignore_index, reduction="sum") / count


def _loss_of_logits(logits: torch.Tensor, labels: torch.Tensor, vocab_size: int, *args: Any, **kwargs: Any) -> Any:
    if type(logits).__name__ not in _LOGITS or not takes(logits) or logits.shape[-1] != vocab_size:
        return _stock_loss()(logits, labels, vocab_size, *args, **kwargs)
    return _next_token_loss(logits, labels, *args, **kwargs)


class CausalLM(Replacement):
    """A model of transformers, whose stock `forward` makes the logits and calls `loss_function` on them."""

    _keeps_name = True
    _chosen_loss: Any

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "_stock" in vars(cls):  # torch.compile cannot follow `super()` to a property, so it gets a second name
            cls._chosen_loss = cls._stock.loss_function  # type: ignore[attr-defined]

    @property
    def loss_function(self) -> Any:
        chosen = self._chosen_loss
        return _loss_of_logits if chosen is _stock_loss() else chosen

    @loss_function.setter
    def loss_function(self, function: Any) -> None:
        self._loss_function = _stock_loss() if function is _loss_of_logits else function


class Head(Linear):
    """Gives `Logits` while its model has left it a call."""

    _form: logits.Call | None = None

    def forward(self, input: torch.Tensor) -> Any:
        call = self._form
        if call is not None and call.is_traced_in_part():
            return outside_compiler(Head.forward)(self, input)
        if call is None or not call.is_of_this_thread():
            return super().forward(input)
        if call.may_defer() and is_plain(input) and takes(input):
            input = input.clone()  # the model may go on to change its own in place
            x, weight = autocast([input, self.weight], (0, 1))
            if x.dtype == weight.dtype and x.ndim > 1:
                return logits.defer(call, Deferred(x, weight, x.dtype), super().forward, (input,))
        return logits.follow(call, super().forward(input))


class LanguageModel(Replacement):
    """Runs its stock `forward`, in which the head's `Logits` bring the loss to Pantile."""

    _keeps_name = True
    _form: Form

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return _called(self, super().forward, args, kwargs, self._form.skips)


class LossOnlyCausalLM(CausalLM):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return _called(self, super().forward, args, kwargs, self.loss_function is _loss_of_logits)


def _called(model: Any, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any], skips: bool) -> Any:
    form = model._form
    if form.labels is not None and _argument(args, kwargs, "labels", form.labels) is None:
        return forward(*args, **kwargs)
    head, kept = _open_head(model, form.head), _argument(args, kwargs, "logits_to_keep", form.kept)
    if not isinstance(head, Head) or head._form is not None or not takes(head.weight):
        return forward(*args, **kwargs)
    whole = kept is None or (isinstance(kept, int) and kept == 0)
    defers = skips and model.training and whole and head.bias is None and is_plain(head.weight)
    if not (defers or form.follows):
        return forward(*args, **kwargs)
    thread = None if torch.compiler.is_dynamo_compiling() else threading.get_ident()
    call = head._form = logits.Call(defers, thread, "cuda" if head.weight.is_cuda else "cpu")
    try:
        result = forward(*args, **kwargs)
    finally:
        head._form = None
    call.finish()
    return logits.settled(result, drops=hasattr(type(model), "loss_function"))


def _argument(args: tuple[Any, ...], kwargs: dict[str, Any], name: str, place: int | None) -> Any:
    return args[place] if place is not None and place < len(args) else kwargs.get(name)


def _open_head(model: Any, path: tuple[str, ...]) -> Any:
    """The head, unless something watches it or a module that its logits pass through."""
    for name in path:
        model = model._modules.get(name)
        if model is None or is_watched(model):
            return None
    return model


def rule(module: Any, skip_logits: bool = False) -> Decision:
    cls = stock_class(module)
    reached = {*_reached(module, cls.forward, _DEPTH)}
    asks = "loss_function" in reached and isinstance(getattr(cls, "loss_function", None), property)
    is_causal = asks and module.loss_function in (_stock_loss(), _loss_of_logits)
    if asks and not is_causal and "_loss_function" in vars(module):
        return "its loss function has been replaced"
    if asks and not is_causal:
        reached |= {*_reached(module, module.loss_function, _DEPTH)}
    path = _head(module) if is_causal or "cross_entropy" in reached else None
    if not is_causal and path is None:
        return None
    if any(weight.dtype is torch.float64 for weight in module.parameters()):
        return "float64 weights"
    if not is_causal and (reason := _closed(module, path)):
        return reason
    skips = skip_logits and not _needs_logits(module, path)
    arguments = list(inspect.signature(cls.forward).parameters)[1:]
    places = [arguments.index(name) if name in arguments else None for name in ("labels", "logits_to_keep")]
    forward = LanguageModel if not is_causal else LossOnlyCausalLM if skip_logits and path else CausalLM
    form = Form(path or (), not is_causal, skip_logits, *places)
    return Match("linear_cross_entropy" if skips else "cross_entropy", forward, form)


def _reached(module: Any, function: Any, depth: int) -> Iterator[str]:
    """Which of "loss_function" and "cross_entropy" a function names, itself or in the functions that it calls."""
    function = innermost(function)
    if not inspect.isfunction(function) or not depth:
        return
    cls = stock_class(module)
    for first, *rest in _paths(function.__code__):
        if first == "super" and function.__name__ == "forward":
            forwards = [innermost(vars(base)["forward"]) for base in cls.__mro__ if "forward" in vars(base)]
            value = forwards[forwards.index(function) + 1] if function in forwards[:-1] else None
        elif first == "self" and rest == ["loss_function"] and isinstance(getattr(cls, rest[0], None), property):
            yield "loss_function"
            continue
        elif first == "self" and len(rest) == 1:
            value = module._modules.get(rest[0], inspect.getattr_static(module, rest[0], None))
        else:
            value = function.__globals__.get(first)
            for name in rest:
                value = vars(value).get(name) if inspect.ismodule(value) else None
        known = torch.nn.functional.cross_entropy, torch.nn.CrossEntropyLoss
        if any(value is each for each in known) or isinstance(value, torch.nn.CrossEntropyLoss):
            yield "cross_entropy"
        elif inspect.isfunction(value) and not value.__module__.startswith("torch."):
            yield from _reached(module, value, depth - 1)


@functools.cache
def _paths(code: Any) -> set[tuple[str, ...]]:
    """The dotted names that code reads, such as `self.head` and `F.cross_entropy`."""
    paths: list[list[str]] = []
    for step in dis.get_instructions(code):
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD") and paths:
            paths[-1].append(step.argval)
        elif step.opname.startswith(("LOAD_GLOBAL", "LOAD_FAST", "LOAD_DEREF", "STORE_FAST_LOAD")):
            paths.append([step.argval if isinstance(step.argval, str) else step.argval[-1]])
        elif step.opname != "EXTENDED_ARG":
            paths.append([""])
    return {*map(tuple, paths)}.union(*(_paths(each) for each in code.co_consts if inspect.iscode(each)))


def _head(model: Any) -> tuple[str, ...] | None:
    """The module that the model says it is, or else its last linear that scores each row of its largest embedding."""
    if hasattr(model, "get_output_embeddings"):
        heads = [model.get_output_embeddings()]
    else:
        sizes = [each.num_embeddings for each in model.modules() if isinstance(each, torch.nn.Embedding)]
        heads = [each for each in model.modules() if getattr(each, "out_features", -1) in sizes]
    return next((tuple(name.split(".")) for name, each in model.named_modules() if heads and each is heads[-1]), None)


def _closed(model: Any, path: tuple[str, ...] | None) -> str | None:
    """Why the head cannot give `Logits`."""
    if path is None:
        return "its head is unknown"
    head = _open_head(model, path)
    if head is None or stock_class(head) is not torch.nn.Linear or odd_tensor(head.weight):
        return "the head has a hook, an adapter or weights that are left"
    return None


def _needs_logits(model: Any, path: tuple[str, ...] | None) -> str | None:
    return _closed(model, path) or (None if _open_head(model, path or ()).bias is None else "the head has a bias")


def reconcile(decisions: dict[Any, Decision]) -> None:
    """Has the heads of the models that need it give `Logits`."""
    for model, decision in list(decisions.items()):
        if isinstance(decision, Match) and decision.forward in (LanguageModel, LossOnlyCausalLM):
            head = model.get_submodule(".".join(decision.form.head))
            if isinstance(decisions[head], Match) and decisions[head].forward is Linear:  # type: ignore[union-attr]
                decisions[head] = Match("linear", Head)


def why_logits(model: torch.nn.Module, decisions: dict[Any, Decision]) -> str | None:
    """Why training will make all the logits, with `skip_logits`. The outermost module that takes a loss decides."""
    for module in model.modules():
        if isinstance(decision := decisions[module], Match) and isinstance(decision.form, Form):
            return _needs_logits(module, decision.form.head or None)
        if isinstance(decision, str) and rule(module) is not None:
            return decision
    return f"{type(model).__name__} takes no cross entropy of a linear head"
