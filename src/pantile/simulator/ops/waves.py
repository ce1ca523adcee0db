"""AMD's MFMA and WMMA. Layouts follow AMD's manuals, and share nothing with the compiler's own."""

from __future__ import annotations

import re
from typing import NamedTuple

import numpy as np

from pantile.ir.dtypes import BY_NAME, DType, float16
from pantile.simulator.arrays import Array

_NAME = re.compile(r"v_(mfma|wmma)_[fi]32_(16|32)x\2x(\d+)_?(f32|f16|bf16|bf16_1k|i8|iu8|[fb][pf]8_[fb][pf]8)")
_TYPES = {
    "f32": "float32",
    "f16": "float16",
    "bf16": "bfloat16",
    "i8": "int8",
    "iu8": "int8",
    "fp8": "float8_e4m3fn",
    "bf8": "float8_e5m2",
}


class Fragments(NamedTuple):
    """By (lane, element): where each element of A is in its matrix, and each of D. B is as A, transposed."""

    a_row: Array
    a_inner: Array
    d_row: Array
    d_column: Array
    operands: tuple[str, str]  # the types of A and B, as the instruction spells them


def fragments(instruction: str, chip: str) -> Fragments | None:
    name = _NAME.fullmatch(instruction)
    if name is None:
        return None
    side, k, types = int(name[2]), int(name[3]), name[4].removesuffix("_1k").split("_")
    lanes = 64 if name[1] == "mfma" else 32
    group, line = np.divmod(np.arange(lanes)[:, None], side)
    e, d = np.arange(k * side // lanes), np.arange(side * side // lanes)
    if name[1] == "mfma":
        inner, row = group * len(e) + e, d % 4 + 4 * group + d // 4 * (256 // side)
    elif chip.startswith("gfx11"):
        inner, row = np.arange(k) + 0 * group, 2 * d + group
    else:
        run = 4 if types[0].endswith("16") else 8
        inner, row = e % run + run * group + e // run * 2 * run, d + 8 * group
    return Fragments(line + 0 * inner, inner, row, line + 0 * row, (types[0], types[-1]))


def element(operand: str, chip: str) -> DType:
    """What an operand's bits mean. gfx942 reads 8-bit floats in its own way."""
    name = _TYPES[operand]
    if chip == "gfx942" and name.startswith("float8"):
        name = name.removesuffix("fn") + "fnuz"
    return BY_NAME[name]


def flushes(dtype: DType, chip: str) -> bool:
    """Whether subnormal operands and results become zero, as they do in gfx90a's 16-bit MFMA."""
    return chip == "gfx90a" and dtype.is_float and dtype.bytes == 2


def flushed(numbers: Array, dtype: DType) -> Array:
    """With zero for those that are subnormal in `dtype`."""
    least = 2.0 ** (-14 if dtype is float16 else -126)
    return np.where(np.abs(numbers) < least, np.copysign(np.float32(0), numbers), numbers)
