"""Makes packed weights: from a matrix, or from the tensors of another format."""

from __future__ import annotations

from typing import Any

import pantile as pt
from pantile.ops import _checks
from pantile.ops._rows import allocate_outputs
from pantile.ops.int4 import codes
from pantile.runtime import host
from pantile.runtime.host import Array, TensorSpec


@pt.kernel("n k -> g n, g n?: uint8")
def int4_ranges(matrix: pt.Tensor, scales: pt.Tensor, zeros: pt.Tensor | None, *, group: int | None) -> None:
    """Each group's range holds 0, and its scale is above 0."""
    n, g = pt.tile("n"), pt.index("g")
    low, high = pt.zeros((n,)), pt.zeros((n,))
    for k in pt.steps("k" if group is None else pt.span("k").narrow(g * group, (g + 1) * group)):
        tile = matrix[n, k]
        low, high = pt.minimum(low, pt.min(tile, 1)), pt.maximum(high, pt.max(tile, 1))
    step = pt.maximum(-low, high) / 7 if zeros is None else high / 15 - low / 15
    scale = pt.maximum(step, 2.0**-24 if scales.dtype is pt.float16 else 2.0**-126).astype(scales.dtype)
    scales[g, n] = scale
    if zeros is not None:
        zeros[g, n] = pt.clamp(pt.round_even(-low / scale), 0, 15)


@pt.kernel("n k, g n, g n? -> n w: int32")
def int4_encode(
    matrix: pt.Tensor, scales: pt.Tensor, zeros: pt.Tensor | None, words: pt.Tensor, *, group: int | None
) -> None:
    n, w = pt.tile("n w")
    g = w.index * 8 // group if group else w.index * 0
    scale, zero = scales[g, n].T, codes.MIDDLE if zeros is None else zeros[g, n].T
    words[n, w] = codes.pack(lambda k: pt.clamp(pt.round_even(matrix[n, k] / scale) + zero, 0, 15).astype(pt.int32), w)


def _code(source: pt.Tensor, n: pt.Tile, k: pt.Tile, packing: str) -> pt.Tile:
    """Row n and column k of a matrix whose 4-bit codes are packed along its "columns" or "rows", the first lowest.

    "awq" interleaves the rows of a word. "gptq1" has had 1 taken from each row by a subtraction from the whole word.
    """
    if packing == "columns":
        count = source.dtype.bits // 4
        return source[n, k // count] >> k % count * 4 & 15
    place = n % 8 // 2 + n % 2 * 4 if packing == "awq" else n % 8
    return source[n // 8, k] + (0x11111111 if packing == "gptq1" else 0) >> place * 4 & 15


@pt.kernel("a b, k? -> n w: int32")
def int4_repack(source: pt.Tensor, order: pt.Tensor | None, words: pt.Tensor, *, packing: str) -> None:
    n, w = pt.tile("n w")
    rows = n.index[:, None]
    words[n, w] = codes.pack(lambda k: _code(source, rows, (k if order is None else order[k])[None, :], packing), w)


@pt.kernel("a w -> w n: uint8")
def int4_zeros(source: pt.Tensor, zeros: pt.Tensor, *, packing: str) -> None:
    """An int8 source is not packed, and counts from -8."""
    n, g = pt.tile("n w")
    unpacked = source.dtype is pt.int8
    zeros[g, n] = source[n, g].T + 8 if unpacked else _code(source, n.index[None, :], g.index[:, None], packing)


def _parts(rows: int, columns: int, groups: int, dtype: pt.DType, zeros: bool) -> list[TensorSpec | None]:
    words = TensorSpec((rows, codes.word_count(columns)), pt.int32)
    return [words, TensorSpec((groups, rows), dtype), TensorSpec((groups, rows), pt.uint8) if zeros else None]


def _quantize_shapes(w: TensorSpec, *, group: int | None, symmetric: bool) -> Any:
    _checks.floating("Int4Weight.quantize", w=w)
    return _parts(w.shape[0], w.shape[1], codes.group_count(w.shape[1], group), w.dtype, not symmetric), []


def _quantize(w: Array, *, save: bool, group: int | None, symmetric: bool) -> Any:
    words, scales, zeros = allocate_outputs(_quantize_shapes, w, group=group, symmetric=symmetric)
    int4_ranges(w, out=(scales, zeros), group=group)
    int4_encode(w, scales, zeros, out=words, group=group)
    return [words, scales, zeros], []


def _convert_shapes(source: TensorSpec, scales: TensorSpec, zeros: Any, order: Any, *, columns: int, **_: str) -> Any:
    return _parts(scales.shape[0], columns, scales.shape[1], scales.dtype, zeros is not None), []


def _convert(*tensors: Any, save: bool, columns: int, packing: str, zero_packing: str) -> Any:
    """Each tensor has the matrix's rows along its first axis."""
    source, scales, zeros, order = tensors
    words, own_scales, own_zeros = allocate_outputs(_convert_shapes, *tensors, columns=columns)
    int4_repack(source, order, out=words, packing=packing)
    if zeros is not None:
        int4_zeros(zeros, out=own_zeros, packing=zero_packing)
    return [words, host.copy(scales.mT, own_scales), own_zeros], []


QUANTIZE = host.Operator("int4_quantize", "w", {"group": int | None, "symmetric": bool}, _quantize_shapes, _quantize)
CONVERT = host.Operator(
    "int4_convert",
    "source scales zeros? order?",
    {"columns": int, "packing": str, "zero_packing": str},
    _convert_shapes,
    _convert,
)
