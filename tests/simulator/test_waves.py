"""The simulator's MFMA and WMMA, against values from AMD's Matrix Instruction Calculator 1.3.2 (MIT licence)."""

import pytest

from pantile.simulator.ops import waves

# The lane, register and lowest bit of A[3, 6], B[7, 5] and D[13, 2].
WORKED = [
    ("gfx90a", "v_mfma_f32_16x16x16bf16_1k", (19, 1, 0), (21, 1, 16), (50, 1, 0)),
    ("gfx942", "v_mfma_f32_16x16x32_fp8_fp8", (3, 1, 16), (5, 1, 24), (50, 1, 0)),
    ("gfx942", "v_mfma_f32_32x32x8_f16", (35, 1, 0), (37, 1, 16), (34, 5, 0)),
    ("gfx1100", "v_wmma_f32_16x16x16_f16", (3, 3, 0), (5, 3, 16), (18, 6, 0)),
    ("gfx1100", "v_wmma_f32_16x16x16_f16", (19, 3, 0), (21, 3, 16), (18, 6, 0)),
    ("gfx1201", "v_wmma_f32_16x16x16_bf16", (19, 1, 0), (21, 1, 16), (18, 5, 0)),
    ("gfx1201", "v_wmma_i32_16x16x16_iu8", (3, 1, 16), (5, 1, 24), (18, 5, 0)),
]


@pytest.mark.parametrize(("chip", "instruction", "a", "b", "d"), WORKED)
def test_elements_are_where_amd_says(chip, instruction, a, b, d):
    held = waves.fragments(instruction, chip)
    bits = 8 * waves.element(held.operands[0], chip).bytes
    a, b = ((lane, (32 * register + bit) // bits) for lane, register, bit in (a, b))
    assert (held.a_row[a], held.a_inner[a]) == (3, 6)
    assert (held.a_inner[b], held.a_row[b]) == (7, 5)
    assert (held.d_row[d[:2]], held.d_column[d[:2]]) == (13, 2)


def test_the_float32_mfma_has_one_element_in_a_lane():
    held = waves.fragments("v_mfma_f32_16x16x4f32", "gfx90a")
    assert [(held.a_row[lane, 0], held.a_inner[lane, 0]) for lane in (35, 53)] == [(3, 2), (5, 3)]
    assert (held.d_row[50, 1], held.d_column[50, 1], held.a_row.shape) == (13, 2, (64, 1))


def test_each_chip_has_its_own_float8():
    kinds = {chip: waves.element("fp8", chip).name for chip in ("gfx942", "gfx950", "gfx1201")}
    assert kinds == {"gfx942": "float8_e4m3fnuz", "gfx950": "float8_e4m3fn", "gfx1201": "float8_e4m3fn"}
