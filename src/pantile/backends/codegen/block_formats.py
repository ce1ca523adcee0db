"""Casts to and from FP4 and the E8M0 scales, in plain C++."""

from __future__ import annotations


def _pack(dtype: str) -> str:
    return f"""DEVICE u32 pack_{dtype}(float a, float b, float c, float d) {{
  return narrow_{dtype}(a) | narrow_{dtype}(b) << 8
      | narrow_{dtype}(c) << 16 | narrow_{dtype}(d) << 24;
}}"""


LIBRARY = {
    "narrow_float4_e2m1fn": """DEVICE u32 narrow_float4_e2m1fn(float x) {
  return x != x ? 0 : narrow_magnitude(x, 1, 1, 6.0f) | (as_bits(x) >> 28 & 8);
}""",
    "pack_float4_e2m1fn": _pack("float4_e2m1fn"),
    # The eight magnitudes index two tables, which hold the high and the low bytes of their bfloat16.
    "widen_float4": """DEVICE u32 widen_float4(u32 word, int pair) {
  u32 magnitudes = word & 0x07070707u, picks = permute(magnitudes | magnitudes >> 4, 0, 0x4420);
  u32 high = permute(0x3f3f3f00u, 0x40404040u, picks) | (word << 4 & 0x80808080u);
  return permute(permute(0xc0800000u, 0xc0804000u, picks), high, pair ? 0x7362 : 0x5140);
}""",
    "unpack_float4_e2m1fn": """DEVICE float unpack_float4_e2m1fn(u32 word, int at) {
  return unpack_bfloat16(widen_float4(word, at / 2), at % 2);
}""",
    "narrow_float8_e8m0fnu": """DEVICE u32 narrow_float8_e8m0fnu(float x) {
  u32 bits = as_bits(x) & 0x7fffffffu;
  return !(x >= 0) ? 0xff : bits < 0x600000u ? 0 : least((bits + 0x400000u) >> 23, 0xfeu);
}""",
    "pack_float8_e8m0fnu": _pack("float8_e8m0fnu"),
    "unpack_float8_e8m0fnu": """DEVICE float unpack_float8_e8m0fnu(u32 word, int at) {
  u32 byte = word >> 8 * at & 0xff;
  return as_float(byte << 23 | (byte == 0 || byte == 0xff ? 0x400000u : 0));
}""",
}
