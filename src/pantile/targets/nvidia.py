"""NVIDIA's chips. Blackwell's own tensor memory is not used: it runs `mma.sync`, fed by the copy engine."""

from __future__ import annotations

from dataclasses import replace

from pantile.ir.dtypes import DType, bfloat16, float8_e4m3fn, float8_e5m2, float16, float32, int8
from pantile.ir.layout import Layout, registers, threads
from pantile.targets.matrix import MatrixInstruction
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

_AMPERE = Feature.LOAD_MATRIX | Feature.COPY_ASYNC | Feature.PAIRED_ARITHMETIC
_LASTING = _AMPERE | Feature.STORE_MATRIX | Feature.DEPENDENT_LAUNCH  # in every later chip
_DESKTOP = _LASTING | Feature.TENSOR_COPY | Feature.REGISTER_TRANSFER  # its clusters have no multicast
_SERVER = _DESKTOP | Feature.CLUSTERS
_HOPPER = _SERVER | Feature.WARPGROUP_PRODUCT

# The figures are those of the A100, A10, L40S, H100, B200, B300 and RTX 5090.
TARGETS = (
    Target("sm_80", "cuda", "sm_80", 32, 163 << 10, 65536, 108, _AMPERE, _MMA, 312e12, 2.039e12),
    Target("sm_86", "cuda", "sm_86", 32, 99 << 10, 65536, 72, _AMPERE, _MMA, 125e12, 0.6e12),
    Target("sm_89", "cuda", "sm_89", 32, 99 << 10, 65536, 142, _AMPERE, MMA_SYNC_FP8, 362e12, 0.864e12),
    Target("sm_90a", "cuda", "sm_90a", 32, 227 << 10, 65536, 132, _HOPPER, MMA_SYNC_FP8, 989e12, 3.35e12),
    Target("sm_100", "cuda", "sm_100a", 32, 227 << 10, 65536, 148, _SERVER, MMA_SYNC_FP8, 2250e12, 8e12),
    Target("sm_103", "cuda", "sm_103a", 32, 227 << 10, 65536, 148, _SERVER, MMA_SYNC_FP8, 2250e12, 8e12),
    Target("sm_120", "cuda", "sm_120a", 32, 99 << 10, 65536, 170, _DESKTOP, MMA_SYNC_FP8, 209.5e12, 1.792e12),
)


def capability(name: str) -> int:
    """The compute capability in a name: 90 for `sm_90a`."""
    return int("".join(filter(str.isdigit, name)))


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
    portable = replace(last, architecture=f"sm_{chip}", features=last.features & _LASTING)
    found = RELATIVES.get(f"sm_{chip}", portable)
    return replace(found, shared_bytes=min(found.shared_bytes, shared_bytes))
