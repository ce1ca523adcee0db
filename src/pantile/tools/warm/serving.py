"""The steps of a generator on `PagedDecoder`, as examples/generate.py makes them, as workloads."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

import pantile as pt
from pantile import ops
from pantile.integrations.decoder import PagedDecoder
from pantile.tools.warm.models import Limits
from pantile.tools.warm.patterns import Workload


def _step(decoder: PagedDecoder, width: int, varlen: bool, batch: int, length: int) -> None:
    """A varlen step has `length` tokens in all, and any other has one for each sequence."""
    integers = partial(torch.empty, dtype=torch.int32, device="meta")
    tokens, positions, slots = (integers(length if varlen else batch) for _ in range(3))
    starts = integers(batch + 1) if varlen else None
    logits = decoder(tokens, positions, slots, integers(batch, width), integers(batch), starts)
    for temperature in (0.0, 1.0):
        ops.sample(logits, temperature=temperature, seed=integers(batch, dtype=torch.int64))


def workloads(model: Any, limits: Limits, pages: int, page_size: int) -> list[Workload]:
    """For a model on the meta device. A block table has room for the longest that the model, or `limits`, allows."""
    decoder, found = PagedDecoder(model, pages, page_size), []
    widths = {min(pages, pt.cdiv(length, page_size)) for length in (decoder.max_length, limits.length)}
    tokens = range(2, max(limits.tokens or limits.batch * limits.length, limits.batch) + 1)
    padded = 1 << (limits.batch - 1).bit_length()  # idle rows fill a batch up, so that few graphs serve
    for width in sorted(widths):
        found.append(
            Workload("paged decoding", partial(_step, decoder, width, False), range(1, padded + 1), range(1, 2))
        )
        if tokens:
            found.append(Workload("varlen", partial(_step, decoder, width, True), range(1, limits.batch + 1), tokens))
    return found
