"""Runs several linears on one input as one GEMM, with no second copy of their weights."""

from __future__ import annotations

from collections.abc import Container, Sequence
from itertools import accumulate
from typing import Any

import torch

from pantile import ops


class Projection:
    """Linears whose weights become rows of one matrix, so that writing to one of them writes to it.

    Weights that something else shares cannot move, and then each linear is a GEMM of its own.

    Args:
        tied: The ids of the parameters that the model has in several places.
    """

    def __init__(self, linears: Sequence[Any], tied: Container[int]) -> None:
        weights, biases = [each.weight for each in linears], [each.bias for each in linears]
        self._sizes, self._parts = [len(weight) for weight in weights], list(zip(weights, biases, strict=True))
        groups = [weights] if all(bias is None for bias in biases) else [weights, biases]
        if all(x is not None and id(x) not in tied for group in groups for x in group):
            joined = [_adjacent(group) if _are_adjacent(group) else _moved(group) for group in groups]
            if all(x is not None for x in joined):
                self._parts = [(joined[0], joined[1] if len(joined) > 1 else None)]

    def __call__(self, x: torch.Tensor) -> Sequence[torch.Tensor]:
        results = [ops.linear(x, *part) for part in self._parts]
        return results[0].split(self._sizes, 1) if len(results) == 1 else results


def _are_adjacent(parts: Sequence[torch.Tensor]) -> bool:
    offsets = accumulate((x.numel() for x in parts), initial=parts[0].storage_offset())
    storage = parts[0].untyped_storage()
    return all(
        x.untyped_storage() is storage and x.is_contiguous() and x.storage_offset() == at
        for x, at in zip(parts, offsets)
    )


def _adjacent(parts: Sequence[torch.Tensor]) -> torch.Tensor:
    first = parts[0].detach()
    return first.as_strided((sum(map(len, parts)), *first.shape[1:]), first.stride())


def _moved(parts: Sequence[torch.Tensor]) -> torch.Tensor | None:
    """One new tensor, of which the parameters become views. None if another tensor is a view of their memory."""
    storages = [x.untyped_storage() for x in parts]
    for storage in storages:
        users = torch._C._storage_Use_Count(storage._cdata) - 1  # the Python object is one
        if users > sum(each is storage for each in storages) or (storage.device.type == "cpu" and storage.is_shared()):
            return None
    with torch.inference_mode(parts[0].is_inference()):
        joined = torch.cat([x.detach() for x in parts])
        for x, rows in zip(parts, torch.split(joined, [len(x) for x in parts]), strict=True):
            x.data = rows
    return joined
