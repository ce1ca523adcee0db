"""Kernels that quantise, and `store_quantized`, with which any kernel can end.

A block is a number of rows and of columns that share a scale, with -1 for all of them.
"""

from __future__ import annotations

import pantile as pt
from pantile.ops._rows import whole_rows

Block = tuple[int, ...]

LARGEST = {
    pt.float8_e4m3fn: 448.0,
    pt.float8_e5m2: 57344.0,
    pt.float8_e4m3fnuz: 240.0,
    pt.float8_e5m2fnuz: 57344.0,
    pt.int8: 127.0,
}
LEAST_SCALE = 2.0**-126
"""The least normal float32, whose reciprocal is finite."""

_EXPONENT = 1 << 24  # its lowest bit, in a float32 that is shifted left by one
_FRACTION = (1 << 23) - 1  # of a float32
_ROUNDER = 1.5 * 2**23  # adding it rounds to an integer, which it leaves in the lowest bits


def tile_of_blocks(dim: str, block: int, whole: bool = False) -> pt.Span:
    """This program's span, in a whole number of blocks. With `whole` it is all of the dimension."""
    if not whole:
        span: pt.Span = pt.tile(dim, multiple_of=max(block, 1))
        return span
    span = pt.span(dim)
    return span if block < 0 or span.size % block == 0 else span[: pt.cdiv(span.size, block) * block]


def one_pass(call: pt.Call) -> pt.Schedule:
    return whole_rows(call) if call.constants["block"][1] < 0 else pt.Schedule()


def _places(m: pt.Span, n: pt.Span, block: Block) -> list[pt.Span]:
    """Where a tile's blocks are, along the dimensions i and j."""
    return [
        pt.span(dim, 0, size=1) if size < 0 else pt.span(dim, span.start // size, size=span.size // size)
        for dim, span, size in zip("ij", (m, n), block, strict=True)
    ]


def _in_blocks(x: pt.Tile, block: Block) -> pt.Tile:
    """Splits each axis in two: the block, and the position within it."""
    rows, columns = [whole if size < 0 else size for whole, size in zip(x.shape, block, strict=True)]
    return x.pad(0).reshape(x.shape[0] // rows, rows, x.shape[1] // columns, columns)


def _peaks(blocks: pt.Tile) -> pt.Tile:
    """The greatest finite magnitudes. Doubling drops the sign, and raising the exponent wraps inf and NaN round."""
    keys = blocks.astype(pt.float32).bitcast(pt.uint32) * 2 + _EXPONENT
    return ((pt.maximum(pt.max(keys, (1, 3), keepdims=True), _EXPONENT) - _EXPONENT) >> 1).bitcast(pt.float32)


def _rounded(x: pt.Tile, dtype: pt.DType) -> pt.Tile:
    if dtype.is_float:
        return x.astype(dtype)
    x = pt.where(pt.isnan(x), 0.0, pt.clamp(x, -LARGEST[dtype], LARGEST[dtype]))
    return (x + _ROUNDER).bitcast(pt.int32).astype(dtype)  # conversion instructions are slower than memory


def store_quantized(
    x: pt.Tile, q: pt.Tensor, scale: pt.Tensor, m: pt.Span, n: pt.Span, block: Block, peaks: pt.Tile | None = None
) -> None:
    """Stores the tile x at `q[..., m, n]`, and its blocks' scales in `scale`, whose dimensions are `... i j`.

    The tile holds whole blocks, unless `peaks` gives their greatest finite magnitudes.
    """
    blocks = _in_blocks(x, block)
    scales = pt.maximum((_peaks(blocks) if peaks is None else peaks) / LARGEST[q.dtype], LEAST_SCALE)
    q[..., m, n] = _rounded(blocks * (1 / scales), q.dtype).reshape(*x.shape)
    i, j = _places(m, n, block)
    first = [span.start == 0 for span, size in zip((m, n), block, strict=True) if size < 0 and peaks is not None]
    if not first or (first[0] and first[-1]):
        scale[..., i, j] = scales.reshape(i.size, j.size)


@pt.kernel("... m n -> ... m n, ... i j", schedule=one_pass)
def quantize_blocks(x: pt.Tensor, q: pt.Tensor, scale: pt.Tensor, *, block: Block) -> None:
    """For blocks that one program can hold."""
    m, n = tile_of_blocks("m", block[0]), tile_of_blocks("n", block[1], block[1] < 0)
    store_quantized(x[..., m, n], q, scale, m, n, block)


@pt.kernel("... m n -> ... i j = 0", schedule=pt.Schedule(persistent=False))
def find_peaks(x: pt.Tensor, peaks: pt.Tensor, *, block: Block) -> None:
    m, n = tile_of_blocks("m", block[0]), tile_of_blocks("n", block[1])
    i, j = _places(m, n, block)
    pt.atomic_max(peaks, (..., i, j), _peaks(_in_blocks(x[..., m, n], block)).reshape(i.size, j.size))


@pt.kernel("... m n, ... i j -> ... m n, ... i j")
def quantize_by_peaks(x: pt.Tensor, peaks: pt.Tensor, q: pt.Tensor, scale: pt.Tensor, *, block: Block) -> None:
    """It starts where `find_peaks` ended, which is still in L2."""
    m = pt.tile("m", multiple_of=max(block[0], 1), reverse=True)
    n = pt.tile("n", multiple_of=max(block[1], 1), reverse=True)
    i, j = _places(m, n, block)
    found = peaks[..., i, j].pad(0).reshape(i.size, 1, j.size, 1)
    store_quantized(pt.load(x, (..., m, n), cache="once"), q, scale, m, n, block, found)


@pt.kernel("... m n -> ... m n, ... i j")
def quantize_by_powers(x: pt.Tensor, q: pt.Tensor, scale: pt.Tensor, *, block: Block) -> None:
    """Each scale is rounded up to a power of two."""
    m, n = tile_of_blocks("m", block[0]), tile_of_blocks("n", block[1])
    tile, largest = x[..., m, n], LARGEST[q.dtype]
    bits = (_peaks(_in_blocks(tile, block)) / largest).bitcast(pt.int32)
    store_quantized(tile, q, scale, m, n, block, (bits + _FRACTION & ~_FRACTION).bitcast(pt.float32) * largest)


@pt.kernel("m n, 1 -> m n")
def quantize_by_scale(x: pt.Tensor, scale: pt.Tensor, q: pt.Tensor) -> None:
    """With a scale that calibration found. What is too large for it saturates."""
    m, n = pt.tile("m n")
    q[m, n] = _rounded(x[m, n].astype(pt.float32) / scale[0], q.dtype)


@pt.kernel("m n -> m n")
def clip(x: pt.Tensor, y: pt.Tensor, limit: float) -> None:
    m, n = pt.tile("m n")
    y[m, n] = pt.clamp(x[m, n], -limit, limit)


@pt.kernel("-> n")
def least_scales(scale: pt.Tensor) -> None:
    """Those of blocks with no elements."""
    n = pt.tile("n")
    scale[n] = pt.full((n,), LEAST_SCALE, pt.float32)
