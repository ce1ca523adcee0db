"""NVIDIA's chips. Blackwell's own tensor memory is not used: it runs `mma.sync`, fed by TMA."""

from __future__ import annotations

from dataclasses import replace

from pantile.ir.dtypes import DType, bfloat16, float8_e4m3fn, float8_e5m2, float16, float32, int8
from pantile.ir.layout import Layout, registers, threads
from pantile.targets.instructions import AsyncMatrixInstruction, BulkCopy, MatrixInstruction, ThreadCopy
from pantile.targets.target import Feature, Target


def _mma_sync(a: DType, b: DType, suffix: str) -> MatrixInstruction:
    word = 4 // a.bytes  # elements in a register
    row, inner = threads(8, 4), (registers(word, 1), threads(4, 1))
    return MatrixInstruction(
        f"mma.sync.aligned.m16n8k{8 * word}.row.col.{suffix}",
        (a, b),
        a=Layout.of((row, registers(2, word)), (*inner, registers(2, 2 * word))),
        b=Layout.of((*inner, registers(2, word)), (row,)),
        c=Layout.of((row, registers(2, 2)), (registers(2, 1), threads(4, 1))),
    )


_MMA = (
    _mma_sync(float16, float16, "f32.f16.f16.f32"),
    _mma_sync(bfloat16, bfloat16, "f32.bf16.bf16.f32"),
    _mma_sync(float32, float32, "f32.tf32.tf32.f32"),
    _mma_sync(int8, int8, "s32.s8.s8.s32"),
)
_FP8 = {float8_e4m3fn: "e4m3", float8_e5m2: "e5m2"}
MMA_SYNC_FP8 = _MMA + tuple(_mma_sync(a, b, f"f32.{_FP8[a]}.{_FP8[b]}.f32") for a in _FP8 for b in _FP8)


def _wgmma(warp: MatrixInstruction) -> AsyncMatrixInstruction:
    """Each of its four warps holds 16 rows as `mma.sync` would."""
    a, c = (Layout.of((*x.axes[0], threads(4, 32)), x.axes[1]) for x in (warp.a, warp.c))
    step, mn_major = 16 if warp.dtypes[0] is int8 else 8, warp.dtypes[0].bytes == 2
    return AsyncMatrixInstruction("wgmma", warp.dtypes, 128, a, c, range(step, 257, step), mn_major)


WGMMA = tuple(map(_wgmma, MMA_SYNC_FP8))
SWIZZLE_CODES = {128: 1, 64: 2, 32: 3}  # in a wgmma's descriptors
_CP_ASYNC = ThreadCopy("cp.async", (4, 8, 16))
TMA = BulkCopy("TMA", rank=5, side=256, step=8)
_VECTOR_ADDS = ((float32, 4), (float16, 8), (bfloat16, 8))

_AMPERE = Feature.L2_PREFETCH | Feature.LOAD_MATRIX | Feature.PAIRED_ARITHMETIC
_LASTING = _AMPERE | Feature.STORE_MATRIX | Feature.PDL  # in every later chip
_DESKTOP = _LASTING | Feature.SETMAXNREG  # its clusters have no multicast
_SERVER = _DESKTOP | Feature.CLUSTERS
_EMULATION = Feature.FLOAT32_EMULATION


def _chip(name: str, shared: int, l2: int, sms: int, features: Feature, flops: float, bandwidth: float) -> Target:
    chip, mma = capability(name), MMA_SYNC_FP8 if capability(name) >= 89 else _MMA
    architecture = f"sm_{chip}" + "a" * (chip >= 90)
    target = Target(name, "cuda", architecture, 32, shared << 10, 65536, sms, features, mma, flops, bandwidth)
    adds = _VECTOR_ADDS if chip >= 90 else ((float16, 2),)
    return replace(target, l2_bytes=l2 << 20, cp_async=_CP_ASYNC, tma=TMA if chip >= 90 else None, vector_adds=adds)


def capability(name: str) -> int:
    """The compute capability in a name: 90 for `sm_90a`."""
    return int("".join(filter(str.isdigit, name)))


# The figures are those of the A100, A10, L40S, H100, B200, B300 and RTX 5090.
TARGETS = (
    _chip("sm_80", 163, 40, 108, _AMPERE | _EMULATION, 312e12, 2.039e12),
    _chip("sm_86", 99, 6, 72, _AMPERE, 125e12, 0.6e12),
    _chip("sm_89", 99, 96, 142, _AMPERE, 362e12, 0.864e12),
    replace(_chip("sm_90a", 227, 50, 132, _SERVER | _EMULATION, 989e12, 3.35e12), async_mma=WGMMA),
    _chip("sm_100", 227, 126, 148, _SERVER, 2250e12, 8e12),
    _chip("sm_103", 227, 126, 148, _SERVER, 2250e12, 8e12),
    _chip("sm_120", 99, 96, 170, _DESKTOP, 209.5e12, 1.792e12),
)


def _relative(name: str, architecture: str) -> Target:
    return replace(next(target for target in TARGETS if target.name == name), architecture=architecture)


RELATIVES = {
    "sm_87": _relative("sm_86", "sm_87"),
    "sm_88": _relative("sm_86", "sm_88"),
    "sm_101": _relative("sm_100", "sm_101a"),  # Thor, until CUDA 13 renamed it sm_110
    "sm_107": _relative("sm_103", "sm_107a"),
    "sm_110": _relative("sm_103", "sm_110a"),
    "sm_121": _relative("sm_120", "sm_121a"),
}
"""Chips with all of a target's features."""


def nearest(chip: int, shared_bytes: int) -> Target | None:
    """The target of a compute capability. An unknown one gets the last before it, less what may be that chip's own.

    That takes away TMA too. Without setmaxnreg, a producer warp leaves the consumers too few registers for their tiles.
    """
    earlier = [target for target in TARGETS if capability(target.name) <= chip]
    if not earlier:
        return None
    last = earlier[-1]
    if capability(last.name) == chip:
        return last
    portable = replace(last, architecture=f"sm_{chip}", features=last.features & _LASTING, async_mma=(), tma=None)
    found = RELATIVES.get(f"sm_{chip}", portable)
    return replace(found, shared_bytes=min(found.shared_bytes, shared_bytes))
