"""Casts to and from 8-bit floats in plain C++, for chips that have no instruction for that kind."""

from __future__ import annotations

# Both directions take the number of fraction bits and the exponent's bias, and leave sign and NaN to the caller.
_MAGNITUDES = {
    "narrow_magnitude": """DEVICE u32 narrow_magnitude(float x, int fraction, int bias, float top) {
  u32 bits = least(as_bits(x) & 0x7fffffffu, as_bits(top)), dropped = 23 - fraction;
  u32 normal = ((bits + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped) - ((127 - bias) << fraction);
  u32 spacer = (128 - bias + dropped) << 23;  // a float whose last place is the least subnormal
  return bits < (u32)(128 - bias) << 23 ? as_bits(as_float(bits) + as_float(spacer)) - spacer : normal;
}""",
    "widen_magnitude": """DEVICE float widen_magnitude(u32 byte, int fraction, int bias) {
  return as_float((byte & 0x80) << 24 | (byte & 0x7f) << (23 - fraction)) * as_float((254 - bias) << 23);
}""",
}


def _casts(dtype: str, fraction: int, bias: int, top: int, nan: str) -> dict[str, str]:
    """`nan` tells whether `byte` is one."""
    unsigned_zero = dtype.endswith("uz")
    signed = "code | (as_bits(x) >> 24 & 0x80)"
    byte = f"x != x ? 0x80 : code ? {signed} : 0" if unsigned_zero else f"x != x ? 0x7f : {signed}"
    value = f"widen_magnitude(byte, {fraction}, {bias})"
    if dtype == "float8_e5m2":
        value = f"(byte & 0x7f) == 0x7c ? as_float((byte & 0x80) << 24 | 0x7f800000u) : {value}"
    return {
        f"narrow_{dtype}": f"""DEVICE u32 narrow_{dtype}(float x) {{
  u32 code = narrow_magnitude(x, {fraction}, {bias}, {top}.0f);
  return {byte};
}}""",
        f"pack_{dtype}": f"""DEVICE u32 pack_{dtype}(float a, float b, float c, float d) {{
  return narrow_{dtype}(a) | narrow_{dtype}(b) << 8
      | narrow_{dtype}(c) << 16 | narrow_{dtype}(d) << 24;
}}""",
        f"unpack_{dtype}": f"""DEVICE float unpack_{dtype}(u32 word, int at) {{
  u32 byte = word >> 8 * at & 0xff;
  if ({nan}) return as_float(0x7fc00000u);
  return {value};
}}""",
    }


LIBRARY = {
    **_MAGNITUDES,
    **_casts("float8_e4m3fn", 3, 7, 448, "(byte & 0x7f) == 0x7f"),
    **_casts("float8_e5m2", 2, 15, 57344, "(byte & 0x7f) > 0x7c"),
    **_casts("float8_e4m3fnuz", 3, 8, 240, "byte == 0x80"),
    **_casts("float8_e5m2fnuz", 2, 16, 57344, "byte == 0x80"),
}
