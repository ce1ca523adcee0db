"""The keys that an indexer's queries may choose, from either form of transformers' masks. Dynamo traces this module."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from pantile import ops
from pantile.integrations import masks, varlen


class Candidates(NamedTuple):
    """Keys go by their rank among those that are not padding, and a query sees one range of ranks.

    Attributes:
        counts: `[B, N + 1]`: how many keys come before each position. Negative ones only fill it up at the front.
        starts, stops: `[B, S]`: each query's range.
        mask: The mask that says the same, where the keys are still in their positions and not in order of rank.
    """

    counts: torch.Tensor
    starts: torch.Tensor
    stops: torch.Tensor
    mask: Any = None

    def within(self, packed: varlen.PackedSequences | None) -> Candidates:
        """Each query's own sequence alone. Its keys are then the queries' own."""
        if packed is None:
            return self
        ends = self.stops.cummax(1).values
        before = torch.nn.functional.pad(ends[:, :-1], (1, 0)).where(packed.first, 0).cummax(1).values
        return self._replace(starts=torch.maximum(self.starts, before))

    def best(self, q: torch.Tensor, k: torch.Tensor, weights: torch.Tensor, count: int) -> torch.Tensor:
        """The positions of each query's best keys, and -1 where it has too few."""
        ranks = torch.arange(k.shape[1], device=k.device).repeat(len(k), 1)
        positions = torch.searchsorted(self.counts, ranks, right=True) - 1 + self.counts[:, :1]
        if self.mask is not None:
            k = k.gather(1, positions.clamp(max=k.shape[1] - 1)[..., None].expand_as(k))
        bounds = torch.stack([self.starts, self.stops], -1)
        rows = ops.index_top_k(q, k, weights, count, causal=False, bounds=bounds)
        return torch.nn.functional.pad(positions.flatten().int(), (0, 1), value=-1)[rows]


class StandIn:
    """Goes through an attention module in place of its mask, whose one head the module gives its indexer."""

    def __init__(self, candidates: Candidates) -> None:
        self.candidates = candidates

    def __getitem__(self, index: Any) -> StandIn:
        return self


def of_counts(counts: torch.Tensor, queries: int) -> Candidates:
    """From `create_compression_mask`. A count stays the same at padding, and skips one where a sequence starts."""
    counts = counts.view(1, -1) if counts.ndim == 1 else counts
    own = counts[:, -(queries + 1) :]
    rises, stops = own.diff(dim=1), own[:, 1:]
    return Candidates(counts.contiguous(), (stops - 1).where(rises > 1, 0).cummax(1).values, stops.where(rises > 0, 0))


def of_mask(mask: Any, is_searched: bool) -> Candidates | None:
    """From a causal mask that is not written out, if the call `is_searched` for any sequences that it keeps apart."""
    request = masks.request_of(mask)
    if request is None or request.pattern is None or not request.pattern.causal or request.pattern.window is not None:
        return None
    if (
        request.chunk is not None
        or request.given["kv_offset"] != 0
        or not (is_searched or request.sequence_ids is None)
    ):
        return None
    (batch, _, queries, keys), live = mask.shape, request.padding("kv")
    live = torch.ones(batch, keys, dtype=torch.bool, device=mask.device) if live is None else live
    counts = torch.nn.functional.pad(live.cumsum(1), (1, 0))
    stops = counts[:, torch.arange(1, queries + 1, device=mask.device) + request.given["q_offset"]]
    return Candidates(counts, torch.zeros_like(stops), stops, mask)
