"""Rehearses a patched model's first call, so that its kernels compile side by side."""

from __future__ import annotations

import contextlib
import weakref
from typing import Any

import torch

from pantile.frameworks.torch.rehearsal import NothingNew, Rehearsal, rehearse
from pantile.frameworks.torch.tensors import FRAMEWORK
from pantile.integrations import masks, mixing, reading
from pantile.integrations.replacements import is_plain, is_watched, stock_class

_KNOWN = ("transformers.", "torch.nn.")

_rehearsed: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()


def rehearse_once(body: Any, x: torch.Tensor, mask: Any, positions: Any, cache: Any, makes_cache: bool) -> None:
    """`x` has the ids or their embeddings. Only a model that no further call could disturb is run."""
    if body in _rehearsed or not (x.is_cuda or x.is_cpu) or not masks.may_read(x):
        return
    _rehearsed.add(body)

    def code(rehearsal: Rehearsal) -> None:
        from transformers import DynamicCache, StaticCache

        recomputes = body.training and any(getattr(each, "gradient_checkpointing", False) for each in body.modules())
        if recomputes or not _is_stock(body, x.device):
            return
        weight, (batch, length) = body.get_input_embeddings().weight, x.shape[:2]
        learns = torch.is_grad_enabled() and (x if x.is_floating_point() else weight).requires_grad
        padded = torch.is_tensor(mask) and mask.ndim == 2 and not mask.all()
        rows = len(positions) if torch.is_tensor(positions) and positions.ndim == 2 else 1
        name = next(filter((names := reading.parameters(body)).__contains__, mixing.CACHES))
        room = max(layer.max_cache_len for layer in cache.layers) if isinstance(cache, StaticCache) else None
        own = StaticCache(body.config, max_cache_len=room) if room else DynamicCache(config=body.config)
        caching = {name: own, "use_cache": True}  # with no cache, transformers reads the positions

        def step(new: int, total: int) -> None:
            embeddings = weight.new_empty(batch, new, weight.shape[1], device="meta").requires_grad_(learns)
            given = mask.new_empty(batch, total, device="meta") if padded else None
            places = torch.empty(rows, new, dtype=torch.int64, device="meta")
            placed = {"position_ids": places} if "position_ids" in names else {}
            with contextlib.suppress(NothingNew), torch.random.fork_rng([x.device] if x.is_cuda else []):
                body.forward(inputs_embeds=embeddings, attention_mask=given, **placed, **caching)

        rehearsal.is_impatient = True
        step(length, length)
        if rehearsal.is_cold and (cache is not None or makes_cache) and not torch.is_grad_enabled():
            step(1, length + 1)

    rehearse(FRAMEWORK.place(x.device, "patch: the model"), code)


def _is_stock(body: torch.nn.Module, device: torch.device) -> bool:
    hooks = torch.nn.modules.module._global_forward_hooks or torch.nn.modules.module._global_forward_pre_hooks
    known = all(stock_class(each).__module__.startswith(_KNOWN) and not is_watched(each) for each in body.modules())
    known = known and not any(map(reading.changes_itself, body.modules()))
    return known and not hooks and all(is_plain(each) and each.device == device for each in body.parameters())
