"""The ways in which transformers runs a language model, as workloads."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from pantile.tools.warm.forms import unrecorded
from pantile.tools.warm.patterns import Workload

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")  # in one version of transformers or another


@dataclass(frozen=True)
class Limits:
    """The most sequences in a batch, tokens in a sequence, and tokens in one pass over a batch."""

    batch: int
    length: int
    tokens: int | None = None


def _inputs(batch: int, length: int, padded: bool, past: int = 0) -> dict[str, Any]:
    """A mask of all ones is as good as none, so only a padded batch has one."""
    ids = torch.empty(batch, length, dtype=torch.int64, device="meta")
    return {"input_ids": ids, "attention_mask": ids.new_empty(batch, past + length) if padded else None}


def _generating(batch: int, length: int, padded: bool, past: int = 0) -> dict[str, Any]:
    inputs = _inputs(batch, length, padded, past)
    return {**inputs, "position_ids": torch.empty_like(inputs["input_ids"]), "use_cache": True, "logits_to_keep": 1}


@torch.no_grad()
def _forward(model: Any, padded: bool, batch: int, length: int) -> None:
    model.eval()(**_inputs(batch, length, padded))


@torch.no_grad()
def _prefill(model: Any, padded: bool, batch: int, length: int) -> Any:
    return model.eval()(**_generating(batch, length, padded))


@torch.no_grad()
def _decode(model: Any, padded: bool, batch: int, length: int) -> None:
    with unrecorded():
        output = _prefill(model, padded, batch, length - 1)
    cache = {name: x for name, x in output.items() if name in _CACHE_NAMES}
    model(**_generating(batch, 1, padded, length - 1), **cache)


@torch.enable_grad()
def _train(model: Any, padded: bool, batch: int, length: int) -> None:
    inputs = _inputs(batch, length, padded)
    model.train()(**inputs, labels=inputs["input_ids"]).loss.backward()
    model.zero_grad()


def workloads(model: Any, limits: Limits, *, train: bool = False) -> list[Workload]:
    """For a patched model on the meta device: a call, `generate`, and with `train` a step of training."""
    batches, lengths, found = range(1, limits.batch + 1), range(1, limits.length + 1), []
    for padded in (False, True):
        passes = {"forward": _forward, "prefill": _prefill} | ({"training": _train} if train else {})
        for name, run in passes.items():
            found.append(Workload(name, partial(run, model, padded), batches, lengths, limits.tokens))
        if lengths[1:]:
            found.append(Workload("decoding", partial(_decode, model, padded), batches, lengths[1:]))
    return found
