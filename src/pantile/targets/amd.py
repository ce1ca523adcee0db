"""AMD's chips: CDNA with MFMA on 64 lanes, and RDNA with WMMA on 32.

Each instruction is issued with its operands exchanged, which transposes its result. A lane then holds neighbouring
columns of one row, as the left operand of another MMA and a store both want.
"""

from __future__ import annotations

from dataclasses import replace

from pantile.ir.dtypes import (
    DType,
    bfloat16,
    float8_e4m3fn,
    float8_e4m3fnuz,
    float8_e5m2,
    float8_e5m2fnuz,
    float16,
    int8,
)
from pantile.ir.layout import Factor, Layout, registers, threads
from pantile.targets.banks import Banks
from pantile.targets.instructions import MatrixInstruction
from pantile.targets.target import Feature, Target

_LINE = (threads(16, 1),)


def _instruction(
    name: str, dtypes: tuple[DType, DType], inner: tuple[Factor, ...], columns: tuple[Factor, ...]
) -> MatrixInstruction:
    return MatrixInstruction(name, dtypes, Layout.of(_LINE, inner), Layout.of(inner, _LINE), Layout.of(_LINE, columns))


def _mfma(suffix: str, k: int, a: DType, b: DType | None = None) -> MatrixInstruction:
    name = f"v_mfma_{'f' if a.is_float else 'i'}32_16x16x{k}{suffix}"
    return _instruction(name, (a, b or a), (registers(k // 4, 1), threads(4, 16)), (registers(4, 1), threads(4, 16)))


def _wmma(generation: int, suffix: str, a: DType, b: DType | None = None) -> MatrixInstruction:
    name, dtypes, halves = f"v_wmma_{'f' if a.is_float else 'i'}32_16x16x16{suffix}", (a, b or a), threads(2, 16)
    if generation == 3:  # both halves of the wave hold the whole of each operand
        return _instruction(name, dtypes, (registers(16, 1),), (halves, registers(8, 1)))
    run = 8 // a.bytes
    return _instruction(name, dtypes, (registers(run, 1), halves, registers(8 // run, run)), (registers(8, 1), halves))


def _pairs(fp8: DType, bf8: DType) -> list[tuple[str, DType, DType]]:
    """The suffix names the right operand first, since that is how it is issued."""
    names = {fp8: "fp8", bf8: "bf8"}
    return [(f"_{names[b]}_{names[a]}", a, b) for a in names for b in names]


_STANDARD, _FNUZ = _pairs(float8_e4m3fn, float8_e5m2), _pairs(float8_e4m3fnuz, float8_e5m2fnuz)
# CDNA2's float16 MFMA flushes subnormal operands, which small gradients are. Its float32 MFMA is exact.
_WIDENED = replace(_mfma("f16", 16, float16), name="v_mfma_f32_16x16x4f32", widened=True)
_CDNA2 = (_WIDENED, _mfma("bf16_1k", 16, bfloat16), _mfma("i8", 16, int8))
_SHARED = (_mfma("_f16", 16, float16), _mfma("_bf16", 16, bfloat16), _mfma("_i8", 32, int8))
_CDNA3 = (*_SHARED, *(_mfma(suffix, 32, a, b) for suffix, a, b in _FNUZ))
_DOUBLED = (_mfma("_f16", 32, float16), _mfma("_bf16", 32, bfloat16), _mfma("_i8", 64, int8))
_CDNA4 = (*_DOUBLED, *_SHARED, *(_mfma(suffix, 32, a, b) for suffix, a, b in _STANDARD))
_WMMA = (("_f16", float16), ("_bf16", bfloat16), ("_iu8", int8))
_RDNA3 = tuple(_wmma(3, *each) for each in _WMMA)
_RDNA4 = (*(_wmma(4, *each) for each in _WMMA), *(_wmma(4, *each) for each in _STANDARD))

# The passes of 16-byte reads are from published measurements of the MI300X, MI350X, W7900 and RX 9070 XT. The MI250X
# is taken to be like the MI300X.
_CROSSED = Banks(32, (0, 1, 2, 3, 1, 0, 3, 2))
_WIDE = Banks(64, (0, 1, 1, 0, 1, 0, 0, 1))

# The figures are those of one die of the MI250X, and of the MI300X, MI355X, RX 7900 XTX and RX 9070 XT. On RDNA a
# multiprocessor is a pair of compute units, as HIP counts them.
_NONE = Feature.NONE
_CHIPS = (
    Target("gfx90a", "hip", "gfx90a", 64, 64 << 10, 131072, 110, _NONE, _CDNA2, 191.5e12, 1.638e12, _CROSSED, 40),
    Target("gfx942", "hip", "gfx942", 64, 64 << 10, 131072, 304, _NONE, _CDNA3, 1307e12, 5.3e12, _CROSSED, 10),
    Target("gfx950", "hip", "gfx950", 64, 160 << 10, 131072, 256, _NONE, _CDNA4, 2517e12, 8e12, _WIDE, 10),
    Target("gfx1100", "hip", "gfx1100", 32, 64 << 10, 196608, 48, _NONE, _RDNA3, 123e12, 0.96e12, _CROSSED, 10),
    Target("gfx1201", "hip", "gfx1201", 32, 64 << 10, 196608, 32, _NONE, _RDNA4, 195e12, 0.64e12, Banks(), 10),
)
TARGETS = tuple(replace(chip, vector_adds=((float16, 2), (bfloat16, 2))) for chip in _CHIPS)


def _relatives(name: str, **registers: int) -> dict[str, Target]:
    (target,) = (target for target in TARGETS if target.name == name)
    return {chip: replace(target, architecture=chip, registers=count) for chip, count in registers.items()}


RELATIVES = {
    **_relatives("gfx1100", gfx1101=196608, gfx1102=131072, gfx1103=131072),
    **_relatives("gfx1100", gfx1150=131072, gfx1151=196608, gfx1152=131072, gfx1153=131072),
    **_relatives("gfx1201", gfx1200=196608),
}
"""Chips with a target's instructions. None is guessed from its number: another WMMA layout would give wrong sums."""
