"""Sequences that are packed into the rows of a batch: how a call marks them, and how they are kept apart."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from pantile import ops
from pantile.integrations import masks

ARGUMENT = "pantile_packed_sequences"
"""The keyword under which a patched model hands its layers a `PackedSequences`, or None if it found none."""

MARKS = ("cu_seq_lens_q", "cu_seq_lens_k", "seq_idx", "position_ids")


class PackedSequences(NamedTuple):
    """The sequences of a `[B, T]` batch. Each row starts one.

    Attributes:
        first: `[B, T]`, true for the first token of each.
        starts: Their `cu_seqlens`, with the rows end to end.
        live: `[B, T]`, false for padding, or None if there is none.
        counted: Whether the host has seen that some row has several. If not, `starts` has room for a sequence a token.
    """

    first: torch.Tensor
    starts: torch.Tensor
    live: torch.Tensor | None
    counted: bool

    def refuse(self, reason: str) -> None:
        """Raises if a row has several sequences. Where the host cannot look, the device checks."""
        message = f"position_ids, cu_seq_lens_q or seq_idx mark packed sequences, but {reason}"
        if self.counted:
            raise ValueError(message)
        torch._assert_async(~self.first[:, 1:].any(), message)

    def together(self, chunk: int | None = None) -> torch.Tensor:
        """`[B, 1, T, T]`, true where two tokens are of one sequence, and of one `chunk` of it."""
        first = self.first
        if chunk is not None:
            first = first | (self.positions() % chunk == 0) & (True if self.live is None else self.live)
        ids = first.cumsum(1)
        return ids[:, None, :, None] == ids[:, None, None, :]

    def positions(self) -> torch.Tensor:
        """`[B, T]`: how many tokens of its sequence come before each."""
        live = (torch.ones_like(self.first) if self.live is None else self.live).long()
        before = live.cumsum(1) - live
        return before - before.where(self.first, 0).cummax(1).values

    def last(self) -> torch.Tensor:
        """`[B, T]`, true in each row's last sequence."""
        ids = self.first.cumsum(1)
        return ids == ids[:, -1:]

    def attention(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, **options: Any) -> Any:
        """`ops.attention` on `[B, T, H, D]`, in its varlen form. Padding is moved past the last sequence."""
        starts, rows, order = self.starts, [x.flatten(0, 1) for x in (q, k, v)], None
        if self.live is not None:
            live = self.live.flatten().int()
            order = live.argsort(stable=True, descending=True)
            starts, rows = torch.nn.functional.pad(live.cumsum(0), (1, 0))[starts].int(), [x[order] for x in rows]
        y = ops.attention(*rows, cu_seqlens_q=starts, cu_seqlens_k=starts, **options)
        return (y if order is None else y[order.argsort()]).unflatten(0, q.shape[:2])


def find(
    x: torch.Tensor, marks: Mapping[str, Any], live: Any, ids: Any = None, gaps: bool = False
) -> PackedSequences | None:
    """The sequences of x, `[B, T, ...]`, or None if each row is one. It reads on the host only if T is above 1.

    Args:
        marks: A call's keyword arguments. Its `position_ids` count only if it has no other of `MARKS`.
        live: As in `PackedSequences`.
        ids: Each token's sequence, if the mask keeps some apart.
        gaps: Whether positions that skip or repeat also start a sequence, as they do for transformers with no cache.
    """
    batch, length = x.shape[:2]
    if length < 2 or batch == 0 or x.is_meta:
        return None
    found = [_changes(x, each) for each in (marks.get("seq_idx"), ids) if each is not None]
    if marks.get("cu_seq_lens_q") is not None or marks.get("cu_seq_lens_k") is not None:
        found.append(_at_offsets(x, marks.get("cu_seq_lens_q"), marks.get("cu_seq_lens_k")))
    positions = marks.get("position_ids")
    if positions is not None and positions.ndim == 3:
        positions, gaps = _along_text(positions), gaps and len(positions) == 4
    if (gaps or not found) and positions is not None and positions.shape in ((1, length), (batch, length)):
        found.append(_restarts(positions.to(x.device).expand(batch, length), live, gaps))
    if not found:
        return None
    first = torch.stack(found).any(0) | (torch.arange(length, device=x.device) == 0)
    flags = torch.nn.functional.pad(first.flatten(), (0, 1), value=True)
    if not masks.may_read(x):
        starts = torch.arange(len(flags), device=x.device).where(flags, batch * length).sort().values
        return PackedSequences(first, starts.int(), live, False)
    starts = flags.nonzero()[:, 0].int()
    if len(starts) == batch + 1:
        return None
    return PackedSequences(first, starts, None if live is None or live.all() else live, True)


def trusted(x: torch.Tensor, offsets: torch.Tensor) -> PackedSequences:
    """The sequences of x at offsets that the model itself made, which the host need not read."""
    return PackedSequences(_flags(x, offsets), offsets.to(x.device, torch.int32), None, True)


def _along_text(positions: torch.Tensor) -> torch.Tensor:
    """For positions with several axes. A fourth comes first and counts the text, and else all start again at 0."""
    places = torch.arange(1, positions.shape[2] + 1, device=positions.device)
    return positions[0] if len(positions) == 4 else (positions != 0).any(0) * places


def _changes(x: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    if ids.shape not in ((1, x.shape[1]), x.shape[:2]):
        raise ValueError(f"seq_idx must have the tokens' shape {list(x.shape[:2])}, got {list(ids.shape)}")
    return (ids != ids.roll(1, 1)).to(x.device).expand(x.shape[:2])


def _at_offsets(x: torch.Tensor, offsets: Any, key_offsets: Any) -> torch.Tensor:
    """Tokens after the last offset, such as padding, are one more sequence."""
    batch, length = x.shape[:2]
    if offsets is None or not torch.is_tensor(offsets) or offsets.ndim != 1 or offsets.is_floating_point():
        raise ValueError(f"cu_seq_lens_q must be a tensor of integers with one dimension, got {offsets!r}")
    if masks.may_read(x):
        values = offsets.tolist()
        if values[:1] != [0] or values != sorted(values) or not (batch - 1) * length < values[-1] <= batch * length:
            raise ValueError(f"cu_seq_lens_q must rise from 0 to the batch's {batch * length} tokens, got {offsets}")
        rows = values == list(range(0, batch * length + 1, length))  # then the keys' offsets count the cache too
        if not rows and key_offsets is not None and key_offsets is not offsets and key_offsets.tolist() != values:
            raise ValueError(f"cu_seq_lens_k must equal cu_seq_lens_q, got {key_offsets} and {offsets}")
    return _flags(x, offsets)


def _flags(x: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    batch, length = x.shape[:2]
    flags = torch.zeros(batch * length + 1, dtype=torch.bool, device=x.device)
    return flags.index_fill(0, offsets.to(x.device, torch.int64), True)[:-1].view(batch, length)


def _restarts(positions: torch.Tensor, live: Any, gaps: bool) -> Any:
    """Where a position is below that of the token before, or both are the row's lowest. Padding is passed over."""
    places = torch.arange(positions.shape[1], device=positions.device)
    live = torch.ones_like(positions, dtype=torch.bool) if live is None else live
    previous = places.where(live, -1).cummax(1).values.roll(1, 1).where(places > 0, -1)
    step = positions - positions.gather(1, previous.clamp(min=0))
    lowest = positions.where(live, positions.amax(1, keepdim=True)).amin(1, keepdim=True)
    return live & (previous >= 0) & (step != 1 if gaps else (step < 0) | ((step == 0) & (positions == lowest)))
