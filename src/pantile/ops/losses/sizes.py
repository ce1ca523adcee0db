"""The sizes of cross entropy's parts and chunks."""

from __future__ import annotations

import pantile as pt
from pantile.ops._rows import LONGEST, by_columns, fits_cluster, fits_whole, power_of_two
from pantile.ops._tpu import on_tpu
from pantile.runtime import host
from pantile.runtime.host import Array

SCRATCH = 512 << 20
"""The most bytes of logits that `linear_cross_entropy` holds, unless one row has more."""

MOST_ROUNDINGS = 12
"""The most chunks whose gradients of the weight are added up in its own dtype. More are added up in float32."""

_WHOLE_TILES = 512  # rows, of which a chunk is a multiple if it can be
_WIDTH = 2048  # logits in a part that is read from memory: one warp's, so that no barrier is needed


def logit_width(logits: Array) -> int:
    return min(128 if by_columns(logits.strides) else _WIDTH, power_of_two(max(logits.shape[-1], 8)))


def is_held(logits: Array, capped: bool) -> bool:
    """Whether a program can hold a row. Capped logits are held in float32."""
    fits = fits_whole(logits, LONGEST) or fits_cluster(logits, dtype=pt.float32 if capped else None)
    return not on_tpu() and logits.strides[-1] == 1 and logits.size > 0 and fits


def gemm_width(dtype: pt.DType) -> int:
    """Logits in a part that a GEMM makes: a power of two."""
    target = host.target()
    return 256 if target is None or (target.has_async_mma and dtype is not pt.float32) else 128


def chunk_rows(row_bytes: int) -> int:
    rows = max(SCRATCH // max(row_bytes, 1), 1)
    return rows // _WHOLE_TILES * _WHOLE_TILES or power_of_two(rows + 1) // 2


def adds_with_tma(dtype: pt.DType) -> bool:
    """Whether TMA adds a GEMM's result to memory, while the warps go on to their next tile."""
    target = host.target()
    return target is not None and target.has_async_mma and dtype is not pt.float32
