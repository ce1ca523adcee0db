"""`quantize`, and what the operators that end with it share."""

from __future__ import annotations

from typing import Any

import pantile as pt
from pantile.ops import _checks
from pantile.ops._rows import WHOLE, allocate, as_rows, fits_whole, merge_leading
from pantile.ops.quantization import kernels
from pantile.ops.quantization.kernels import Block
from pantile.runtime import host
from pantile.runtime.host import Array, TensorSpec

FUSED_OPTIONS = {"quantize": pt.DType | None, "block": tuple | None}
"""Those of an operator that can quantise its result."""

_SIDES = (-1, 1, 16, 32, 64, 128)


def quantized_specs(
    operator: str, x: TensorSpec | Array, dtype: pt.DType | None, block: Block | None, option: str = "quantize"
) -> list[TensorSpec]:
    """Checks the options, of which `option` gives the dtype, and describes q and scale."""
    if dtype is None or dtype not in kernels.LARGEST:
        raise TypeError(f"{operator}: {option} must be an 8-bit float or int8, got {dtype}")
    if block is None:
        return [TensorSpec(x.shape, dtype), TensorSpec((), pt.float32)]
    if len(block) != 2 or any(side not in _SIDES for side in block):
        sides = ", ".join(map(str, _SIDES))
        raise ValueError(f"{operator}: block must be None or (rows, columns), each one of {sides}, got {block}")
    if not x.ndim:
        raise ValueError(f"{operator}: block must be None for a tensor with no dimensions, got {block}")
    counts = [1 if side < 0 else (size + side - 1) // side for size, side in zip(x.shape[-2:], block[-x.ndim :])]
    return [TensorSpec(x.shape, dtype), TensorSpec((*x.shape[:-2], *counts), pt.float32)]


def is_fusable(x: Array, block: Block | None, longest: int | None = None) -> bool:
    """Whether a kernel that makes rows like those of x can quantise them too.

    `longest` is given by one that holds whole rows whatever the block.
    """
    if block is None or block[0] != 1 or not x.size:
        return False
    return (longest is None and block[1] > 0) or fits_whole(as_rows(x)[0], longest or WHOLE)


def quantized(x: Array, dtype: pt.DType, block: Block | None) -> list[Any]:
    """q and scale."""
    results: list[Any] = allocate(quantized_specs("quantize", x, dtype, block))
    arrays = [x, *results]
    if block is None:
        flat = x.view(1, x.size) or x.flatten(0, -2)
        arrays = [flat, results[0].reshape(flat.shape), results[1].reshape(1, 1)]
        block = (1 if flat.shape[0] == 1 else -1, -1)
    elif block[0] == 1:
        arrays = as_rows(*arrays)
    else:
        arrays = merge_leading([array[None] if array.ndim == 1 else array for array in arrays], 2)
    x, q, scale = arrays
    if not x.size:
        kernels.least_scales(out=scale.reshape(scale.size))
    elif min(block) > 0 or (block[0] == 1 and fits_whole(x, WHOLE)):
        kernels.quantize_blocks(x, out=(q, scale), block=block)
    else:
        peaks = host.empty(scale.shape, pt.float32)
        kernels.find_peaks(x, out=peaks, block=block)
        kernels.quantize_by_peaks(x, peaks, out=(q, scale), block=block)
    return results


def _shapes(x: TensorSpec, *, dtype: pt.DType, block: Block | None) -> Any:
    _checks.floating("quantize", x=x)
    return quantized_specs("quantize", x, dtype, block, "dtype"), []


def _forward(x: Array, *, save: bool, dtype: pt.DType, block: Block | None) -> Any:
    return quantized(x, dtype, block), []


_QUANTIZE = host.Operator("quantize", "x", {"dtype": pt.DType, "block": tuple | None}, _shapes, _forward)


def quantize(x: Any, dtype: Any, *, block: tuple[int, int] | None = None) -> Any:
    """`(q, scale)` with x close to `q * scale`, where each block of x has one float32 scale. It has no gradient.

    A scale is the block's greatest finite magnitude over the dtype's, and at least 2^-126. Infinities saturate.
    NaN stays NaN, or is 0 in int8.

    Args:
        x: `[..., M, N]`, or one row. q has its shape.
        dtype: An 8-bit float or int8.
        block: `(rows, columns)`, each 1, 16, 32, 64, 128, or -1 for all. The scale is then
            `[..., M / rows, N / columns]`, rounded up. None gives the whole tensor one scale, with no dimensions.
    """
    return _QUANTIZE(x, dtype, block)
