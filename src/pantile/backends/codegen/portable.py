"""The part of every dialect that is plain C++.

A dialect adds `as_float`, `as_bits`, `permute`, `truncate_to_*`, `pack_*` and `unpack_*` for 16-bit floats, the
`fast_*` functions, `least_or_nan` and `greatest_or_nan`, and the single-precision functions of `math.h`
or its `own_*` ones. `functions` has many of these in plain C++.
"""

from __future__ import annotations

from pantile.backends.codegen import arithmetic, block_formats, control, float8, memory, packing

HANDLERS = {**control.HANDLERS, **packing.HANDLERS, **arithmetic.HANDLERS, **memory.HANDLERS}

_GENERIC = "template <class T> DEVICE T"

LIBRARY = {
    **float8.LIBRARY,
    **block_formats.LIBRARY,
    # Arguments are passed by value: `?:` on two array elements would choose between their addresses.
    "select": f"{_GENERIC} select(bool condition, T a, T b) {{ return condition ? a : b; }}",
    "least": f"{_GENERIC} least(T a, T b) {{ return a < b ? a : b; }}",
    "greatest": f"{_GENERIC} greatest(T a, T b) {{ return a > b ? a : b; }}",
    "clamp": "DEVICE int clamp(int x, int low, int high) { return least(greatest(x, low), high); }",
    "magnitude": f"{_GENERIC} magnitude(T x) {{ return x < 0 ? (T)-(u64)x : x; }}",
    "divide_or_zero": f"{_GENERIC} divide_or_zero(T a, T b) {{ return b ? a / b : 0; }}",
    "modulo_or_zero": f"{_GENERIC} modulo_or_zero(T a, T b) {{ return b ? a % b : 0; }}",
    "floor_divide": f"""{_GENERIC} floor_divide(T a, T b) {{
  if (b == 0 || b == -1) return (T)((u64)a * (u64)b);
  return a / b - (a % b != 0 && (a ^ b) < 0);
}}""",
    "floor_modulo": f"""{_GENERIC} floor_modulo(T a, T b) {{
  T rest = b == 0 || b == -1 ? 0 : a % b;
  return rest != 0 && (rest ^ b) < 0 ? rest + b : rest;
}}""",
    "unpack_int8": "DEVICE int unpack_int8(u32 word, int at) { return (signed char)(word >> 8 * at); }",
    "unpack_uint8": "DEVICE int unpack_uint8(u32 word, int at) { return (u8)(word >> 8 * at); }",
    "unpack_int16": "DEVICE int unpack_int16(u32 word, int at) { return (short)(word >> 16 * at); }",
    "unpack_uint16": "DEVICE int unpack_uint16(u32 word, int at) { return (u16)(word >> 16 * at); }",
    "unpack_bfloat16": (
        "DEVICE float unpack_bfloat16(u32 word, int at) { return as_float(at ? word & 0xffff0000u : word << 16); }"
    ),
    "round_tf32": """DEVICE float round_tf32(float x) {
  u32 bits = as_bits(x);
  return as_float(x == x ? (bits + (bits >> 13 & 1) + 0xfff) & 0xffffe000u : 0x7fffe000u);
}""",
    "pack_int16": "DEVICE u32 pack_int16(int a, int b) { return permute(a, b, 0x5410); }",
    "pack_int8": """DEVICE u32 pack_int8(int a, int b, int c, int d) {
  return permute(permute(a, b, 0x40), permute(c, d, 0x40), 0x5410);
}""",
    # The vendors' sinf keeps an array in local memory for large arguments. Here a 96-bit window of 2/pi, chosen by
    # the exponent, is multiplied in registers. Taylor series then do on a quarter turn.
    "two_over_pi": """DEVICE u32 two_over_pi(int bit) {
  static const u64 windows[] = {0x00000000a2f9836e, 0xa2f9836e4e441529, 0x4e441529fc2757d1, 0xfc2757d1f534ddc0,
                                0xf534ddc0db629599, 0xdb6295993c439041, 0x3c439041fe5163ab};
  return (u32)(windows[bit >> 5] << (bit & 31) >> 32);
}""",
    "turned_sine": """DEVICE float turned_sine(float x, int quarters) {
  float r;
  if (x < 32768.0f) {
    float n = rintf(x * 0.636619772f);
    r = fmaf(n, 1.71512451e-15f, fmaf(n, 4.37113883e-8f, fmaf(n, -1.57079637f, x)));
    quarters += (int)n;
  } else {
    u64 digits = (as_bits(x) & 0x7fffff) | 0x800000;
    int bit = (as_bits(x) >> 23 & 255) - 120;
    u64 turns = (digits * two_over_pi(bit) << 32) + digits * two_over_pi(bit + 32)
        + (digits * two_over_pi(bit + 64) >> 32);
    r = (float)(i64)(turns << 2) * 8.51530395e-20f + (x - x);
    quarters += (int)((turns + (1ull << 61)) >> 62);
  }
  float s = r * r;
  float odd = r + r * s * (-1 / 6.0f + s * (1 / 120.0f + s * (-1 / 5040.0f + s * (1 / 362880.0f))));
  float even = 1 + s * (-0.5f + s * (1 / 24.0f + s * (-1 / 720.0f + s * (1 / 40320.0f + s * (-1 / 3628800.0f)))));
  float y = quarters & 1 ? even : odd;
  return quarters & 2 ? -y : y;
}""",
    "sine": """DEVICE float sine(float x) {
  return as_float(as_bits(turned_sine(fabsf(x), 0)) ^ (as_bits(x) & 0x80000000u));
}""",
    "cosine": "DEVICE float cosine(float x) { return turned_sine(fabsf(x), 1); }",
}
