"""Schedules of cross entropy, and the sizes of its parts and chunks."""

from __future__ import annotations

import pantile as pt
from pantile.ops._rows import by_columns, power_of_two
from pantile.ops.gemm import schedules as gemm
from pantile.runtime import host
from pantile.runtime.host import Array
from pantile.targets import Target

SCRATCH = 512 << 20
"""The most bytes of logits that `linear_cross_entropy` holds, unless one row has more."""

MOST_ROUNDINGS = 12
"""The most chunks whose gradients of the weight are added up in its own dtype. More are added up in float32."""

ALONE = pt.Schedule(tile={"m": 4096}, warps=16, stages=1)

_WHOLE_TILES = 512  # rows, of which a chunk is a multiple if it can be
_WIDTH = 2048  # logits in a part that is read from memory: one warp's, so that no barrier is needed
_STATISTICS_PER_THREAD = 64
_GRADIENT_PER_THREAD = 32


def logit_width(logits: Array) -> int:
    return min(128 if by_columns(logits.strides) else _WIDTH, power_of_two(max(logits.shape[-1], 8)))


def _shapes(target: Target, dtype: pt.DType) -> list[gemm.Shape]:
    """The GEMM's tiles that leave registers for an epilogue, the best first."""
    roomy = target.has_async_mma
    return [shape for shape in gemm.tile_shapes(target, dtype, 128) if roomy or shape.n <= 128]


def gemm_width(dtype: pt.DType) -> int:
    """Logits in a part that a GEMM makes: a power of two."""
    target = host.target()
    return _shapes(target, dtype)[0].n if target else 256


def chunk_rows(row_bytes: int) -> int:
    rows = max(SCRATCH // max(row_bytes, 1), 1)
    return rows // _WHOLE_TILES * _WHOLE_TILES or power_of_two(rows + 1) // 2


def adds_with_tma(dtype: pt.DType) -> bool:
    """Whether TMA adds a GEMM's result to memory, while the warps go on to their next tile."""
    target = host.target()
    return target is not None and target.has_async_mma and dtype is not pt.float32


def statistics(call: pt.Call) -> pt.Schedule:
    count = 4 * 32 * _STATISTICS_PER_THREAD
    return pt.Schedule(tile={"m": min(count // call.constants["width"], 128)}, warps=4, stages=1)


def gemm_statistics(call: pt.Call) -> pt.Schedule:
    return gemm.cheapest(call, _shapes(call.target, call.dtypes["a"])[:1])


def gemm_add(call: pt.Call) -> pt.Schedule:
    return gemm.cheapest(call, _shapes(call.target, call.dtypes["a"]))


def losses(call: pt.Call) -> pt.Schedule:
    parts = min(power_of_two(call.sizes["p"]), 512)
    return pt.Schedule(tile={"m": max(256 // parts, 4), "p": parts}, warps=4, stages=1)


def gradient(call: pt.Call) -> pt.Schedule:
    count = 4 * 32 * _GRADIENT_PER_THREAD
    width = min(64 if by_columns(call.strides["logits"]) else count, power_of_two(max(call.sizes["n"], 32)))
    return pt.Schedule(tile={"m": count // width, "n": width}, warps=4, stages=1)


def shifted_gradient(call: pt.Call) -> pt.Schedule:
    return pt.Schedule(tile={"p": 4 * 32 * _GRADIENT_PER_THREAD // call.sizes["w"]}, warps=4, stages=1)


def scale(call: pt.Call) -> pt.Schedule:
    """Tiles are large, so that few programs start only to find a factor of 1."""
    return pt.Schedule(tile={"n": 32768 // call.dtypes["gradient"].bytes}, warps=8, stages=1)
