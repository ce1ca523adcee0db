"""One rank's view of the peers' memory, and the launches on it. Tensors may be of any framework."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pantile as pt
from pantile.distributed import kernels, protocol
from pantile.distributed.protocol import MOST_BLOCKS, MOST_RANKS, THREADS
from pantile.runtime.spec import as_dtype

_ONE_SHOT_BYTES = 1 << 20  # the most that a rank reads from its peers in one shot


def algorithm(kind: str, size: int, ranks: int) -> str:
    """For a message of `size` bytes. Two ranks read no less with two shots."""
    large = ranks > 2 and size * (ranks - 1) > _ONE_SHOT_BYTES
    return "two-shot" if large and kind.startswith("all_reduce") else "one-shot"


def traffic(size: int, ranks: int) -> dict[str, Any]:
    """What an `all_reduce` of `size` bytes makes a rank read from its peers, and how often it waits for them."""
    if algorithm("all_reduce", size, ranks) == "one-shot":
        return {"algorithm": "one-shot", "bytes_read": (ranks - 1) * size, "round_trips": 2}
    return {"algorithm": "two-shot", "bytes_read": 2 * (ranks - 1) * size // ranks, "round_trips": 3}


def staged(kind: str, count: int, ranks: int) -> int:
    """How many elements of the staging buffer an input of `count` takes."""
    parts = ranks if kind == "reduce_scatter" else 1
    return parts * pt.cdiv(count // parts, kernels.GRAIN) * kernels.GRAIN


@dataclass
class Peers:
    """All that is written here starts as zeros.

    Attributes:
        stages: For each dtype, every rank's staging buffer.
        mailboxes: Every rank's, int64 `[MOST_BLOCKS, MOST_RANKS, 2]`.
        epochs: int64 `[MOST_BLOCKS, MOST_RANKS]`. It and the next two are this rank's alone.
        failed: int32 `[1]`.
        report: int64 `[4]`.
        timeout: In seconds.
    """

    rank: int
    stages: Mapping[pt.DType, Sequence[Any]]
    mailboxes: Sequence[Any]
    epochs: Any
    failed: Any
    report: Any
    timeout: float

    def launch(
        self,
        kind: str,
        x: Any,
        y: Any,
        norm: tuple[Any, Any, Any] | None = None,
        row: int = 0,
        eps: float = 0.0,
        *,
        aligned: bool,
    ) -> None:
        """Tensors are flat, and `aligned` if all start on 16 bytes. `norm` has the residual, the weight and the sum."""
        dtype, ranks = as_dtype(y.dtype), len(self.mailboxes)
        count = min(len(y), len(y if x is None else x))
        width = math.gcd(count, row, 16 // dtype.bytes) if aligned and count else 1
        form = kernels.Form(kind, self.rank, algorithm(kind, count * dtype.bytes, ranks) == "two-shot", width)
        blocks = max(min(pt.cdiv(count, max(THREADS * kernels.GRAIN, row)), MOST_BLOCKS), 1)
        stages, absent = [*self.stages[dtype]], [None] * (MOST_RANKS - ranks)
        own, stages[self.rank] = stages[self.rank], None
        memory = own, *stages, *absent, *self.mailboxes, *absent, self.epochs[:blocks], self.failed, self.report
        kernels.collective(
            x, y, *(norm or [None] * 3), *memory, count, row, eps, math.ceil(self.timeout * 1e3), form=form
        )


def explain(report: Sequence[int], rank: int, timeout: float) -> str | None:
    """What a report says went wrong, if anything did."""
    reason, peer, ours, theirs = report
    if reason == protocol.DISAGREED:
        return f"the ranks disagree: rank {rank} called {_spelled(ours)}, but rank {peer} called {_spelled(theirs)}"
    return f"rank {rank} waited {timeout:g} s for rank {peer} in {_spelled(ours)}" if reason else None


def _spelled(call: int) -> str:
    """Undoes `kernels.describe`."""
    rows = f" in rows of {row}" if (row := call >> 8 & 0xFFFFFF) else ""
    return f"{kernels.KINDS[call >> 1 & 7]} on {call >> 32} {kernels.DTYPES[call >> 4 & 15]} values{rows}"
