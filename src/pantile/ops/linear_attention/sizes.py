"""How linear attention cuts up its sequences and its heads."""

from __future__ import annotations

import pantile as pt
from pantile.ops import _tpu
from pantile.ops._rows import cdiv, power_of_two
from pantile.targets import Target

RECURRENT = 4
"""The most tokens, on average, of sequences that are taken a token at a time."""

STEPPED_CHUNK = 8
"""Tokens between the states that are saved when all are taken one at a time."""

INTERPRETED_SIDE = 128

_LEAST_SEGMENT, _MOST_SEGMENTS = 16, 16  # the first counts chunks


def has_wgmma(target: Target, dtype: pt.DType) -> bool:
    return target.has_async_mma and dtype is not pt.float32


def chunk_size(target: Target | None, dtype: pt.DType, keys: int) -> int:
    if target is None or _tpu.is_tpu(target) or has_wgmma(target, dtype):
        return 64
    return 16 if dtype is pt.float32 and keys > 64 else 32


def vector_delta_chunk_size(target: Target | None, dtype: pt.DType, keys: int) -> int:
    """A step of its precise sweeps holds five tiles as wide as k."""
    is_wide = keys > 128 and target is not None and not _tpu.is_tpu(target)
    return chunk_size(target, dtype, keys) // (2 if is_wide else 1)


def segments(target: Target | None, dtype: pt.DType, shape: tuple[int, ...], chunks: int) -> int:
    """Into how many to cut each sequence, given the states' shape and the chunks of all sequences."""
    sequences, heads, keys, values = shape
    if target is None:
        return 1
    most = min(
        chunks // sequences // _LEAST_SEGMENT, _MOST_SEGMENTS if keys <= 128 else 2
    )  # `chain` holds a transition
    narrow, wide = (min(target.multiprocessors // (sequences * heads * cdiv(values, n)), most) for n in (64, 128))
    # A step of 128 columns takes half as long again as one of 64, which a first cut does not repay.
    pairs = has_wgmma(target, dtype) and keys <= 128 <= values and wide > 2 and 2 * wide > 3 * narrow
    return max(wide if pairs else narrow, 1)


def gradient_width(target: Target | None, dtype: pt.DType, keys: int) -> int:
    """Columns of k in a program of `scalar_gradients`."""
    if _tpu.is_tpu(target):
        return _tpu.LANES
    if target is None or has_wgmma(target, dtype):
        return 64 if keys <= 64 else 128
    return 32 if dtype is pt.float32 else 64


def vector_gradient_width(target: Target | None, dtype: pt.DType) -> int:
    """Columns of k in a program of `vector_delta_gradients`."""
    if _tpu.is_tpu(target):
        return _tpu.LANES
    return 64 if target is None or has_wgmma(target, dtype) else 32


def together(group: int) -> int:
    """How many of the value heads that read one head of k share a program of `scalar_gradients`."""
    return max(count for count in range(1, 5) if group % count == 0)


def splits(target: Target | None, heads: int) -> int:
    """Programs of `solve_precisely` for each of so many heads of sequences: a few waves in all."""
    return 1 if target is None else cdiv(6 * target.multiprocessors, heads)


def stepped_width(target: Target | None, keys: int) -> int:
    """Columns of v in a program of `recur_back`, whose threads each hold 8 elements of every state of a chunk."""
    return INTERPRETED_SIDE if target is None or _tpu.is_tpu(target) else 2048 // max(power_of_two(keys), 64)
