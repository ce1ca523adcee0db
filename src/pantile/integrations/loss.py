"""The loss of a causal language model."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch

from pantile import ops
from pantile.integrations.replacements import Linear, Replacement, is_exactly, is_plain, takes, unwrapped

_SHARED_ARGUMENTS = 5  # those before `labels`, which a model and its decoder take in the same order
_LOGITS = ("Tensor", "DTensor", "AsyncCollectiveTensor")  # the last is what a head gives while it gathers them


def _next_token_loss(
    function: Callable[..., Any],
    x: torch.Tensor,
    labels: torch.Tensor,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    shift_labels: torch.Tensor | None = None,
    **_: Any,
) -> Any:
    """`function` takes the rows of x and their targets, as `ops.cross_entropy` does."""
    if shift_labels is None:
        shift_labels = torch.nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    rows, target = x.flatten(0, -2), shift_labels.flatten().to(x.device)
    if num_items_in_batch is None:
        return function(rows, target, ignore_index=ignore_index)
    count = num_items_in_batch.to(x.device) if torch.is_tensor(num_items_in_batch) else num_items_in_batch
    return function(rows, target, ignore_index=ignore_index, reduction="sum") / count


def _cross_entropy(logits: torch.Tensor, target: torch.Tensor, *, ignore_index: int, reduction: str = "mean") -> Any:
    """A sum is divided later, so a gradient that the forward pass wrote would take another pass to scale."""
    if reduction == "sum" and type(logits) is torch.Tensor:
        return ops.cross_entropy(logits, target, ignore_index=ignore_index, reduction="none").sum()
    return ops.cross_entropy(logits, target, ignore_index=ignore_index, reduction=reduction)


def _stock_loss() -> Any:
    from transformers.loss.loss_utils import ForCausalLMLoss

    return ForCausalLMLoss


def _loss_of_logits(logits: torch.Tensor, labels: torch.Tensor, vocab_size: int, *args: Any, **kwargs: Any) -> Any:
    if type(logits).__name__ not in _LOGITS or not takes(logits) or logits.shape[-1] != vocab_size:
        return _stock_loss()(logits, labels, vocab_size, *args, **kwargs)
    return _next_token_loss(_cross_entropy, logits, labels, *args, **kwargs)


def has_stock_loss(model: Any) -> bool:
    return model.loss_function is _stock_loss() or model.loss_function is _loss_of_logits


class CausalLM(Replacement):
    """Its stock `forward` makes the logits, and calls `loss_function` on them."""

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


def needs_logits(model: Any) -> str | None:
    """Why the head must be called: it is not a plain GEMM, or something adapts or watches it."""
    head = model.lm_head
    if not is_exactly(head, Linear) or not is_plain(unwrapped(head.weight)):
        return "the head has a hook, an adapter or weights that are left"
    return None if head.bias is None else "the head has a bias"


class LossOnlyCausalLM(CausalLM):
    """In training, with labels, it goes from the last hidden states to the loss, and gives no logits."""

    config: Any
    model: torch.nn.Module
    lm_head: Any

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        kept = kwargs.get("logits_to_keep", 0)
        labelled = kwargs.get("labels") is not None and len(args) <= _SHARED_ARGUMENTS
        wanted = self.training and labelled and isinstance(kept, int) and kept == 0
        if wanted and self.loss_function is _loss_of_logits and not needs_logits(self) and takes(self.lm_head.weight):
            return self._without_logits(*args, **kwargs)
        return super().forward(*args, **kwargs)

    def _without_logits(
        self, *args: Any, labels: torch.Tensor, logits_to_keep: int = 0, return_dict: bool | None = None, **kwargs: Any
    ) -> Any:
        from transformers.modeling_outputs import CausalLMOutputWithPast, MoeCausalLMOutputWithPast

        outputs = dict(self.model(*args, **kwargs, return_dict=True))
        loss = _next_token_loss(self._through_head, outputs.pop("last_hidden_state"), labels, **kwargs)
        if outputs.get("router_logits") is not None:
            mask = args[1] if len(args) > 1 else kwargs.get("attention_mask")
            balance = sys.modules[self._stock.__module__].load_balancing_loss_func
            outputs["aux_loss"] = balance(outputs["router_logits"], self.num_experts, self.num_experts_per_tok, mask)
            loss = loss + self.router_aux_loss_coef * outputs["aux_loss"].to(loss.device)
        kind = MoeCausalLMOutputWithPast if hasattr(self, "router_aux_loss_coef") else CausalLMOutputWithPast
        result = kind(loss=loss, **outputs)
        return result if (self.config.return_dict if return_dict is None else return_dict) else result.to_tuple()

    def _through_head(self, x: torch.Tensor, target: torch.Tensor, **options: Any) -> Any:
        family = self._stock.__name__
        if family == "GraniteForCausalLM":
            x = x / self.config.logits_scaling
        softcap = self.config.final_logit_softcapping if family.startswith("Gemma") else None
        return ops.linear_cross_entropy(x, self.lm_head.weight, target, softcap=softcap, **options)


def operator(model: Any) -> str:
    """The one that a patched model's loss calls in training."""
    skips = isinstance(model, LossOnlyCausalLM) and not needs_logits(model)
    return "linear_cross_entropy" if skips else "cross_entropy"
