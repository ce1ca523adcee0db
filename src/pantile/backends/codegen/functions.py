"""Functions of one float in plain C++, for a dialect whose compiler comes with no mathematical library.

They need only `expf`, `logf`, `fast_exp2` and rounding. The polynomials are least-squares fits on Chebyshev nodes.
"""

from __future__ import annotations


def _truncation(dtype: str, kind: str, bits: int, signed: bool) -> str:
    """A cast that is out of range is undefined in C++."""
    top = bits - signed
    low = f"x <= -0x1p{top}f ? ({kind})(1ull << {top}) : x != x" if signed else "!(x > 0)"
    return f"""DEVICE {kind} truncate_to_{dtype}(float x) {{
  return x >= 0x1p{top}f ? ({kind})(~0ull >> {64 - top}) : {low} ? 0 : ({kind})x;
}}"""


LIBRARY = {
    "truncate_to_int32": _truncation("int32", "int", 32, True),
    "truncate_to_uint32": _truncation("uint32", "u32", 32, False),
    "truncate_to_int64": _truncation("int64", "i64", 64, True),
    "truncate_to_uint64": _truncation("uint64", "u64", 64, False),
    "round_to_bfloat16": """DEVICE u32 round_to_bfloat16(float x) {
  return x != x ? 0x7fff0000u : as_bits(x) + 0x7fff + (as_bits(x) >> 16 & 1);
}""",
    "pack_bfloat16": """DEVICE u32 pack_bfloat16(float a, float b) {
  return permute(round_to_bfloat16(a), round_to_bfloat16(b), 0x7632);
}""",
    "with_sign": """DEVICE float with_sign(float size, float x) {
  return as_float(as_bits(size) | (as_bits(x) & 0x80000000u));
}""",
    "fast_tanh": """DEVICE float fast_tanh(float x) {
  float large = 1 - 2 * fast_reciprocal(fast_exp2(x * 2.88539008f) + 1);
  return fabsf(x) < 0.02f ? x : large;
}""",
    "own_tanh": """DEVICE float own_tanh(float x) {
  float a = fabsf(x), s = a * a;
  float p = -0.333333284f + s * (0.133327812f + s * (-0.0538523421f + s * (0.0210031141f + s * -0.00610434776f)));
  float small = a + a * s * p, large = 1 - 2 * fast_reciprocal(fast_exp2(a * 2.88539008f) + 1);
  return with_sign(a < 0.625f ? small : large, x);
}""",
    "own_erf": """DEVICE float own_erf(float x) {
  float a = fabsf(x), s = a * a, t = (a > 4 ? 4 : a) - 1;
  float p = -0.0268543288f + s * (0.00518931216f + s * (-0.000801885501f + s * 7.88249745e-05f));
  float small = a + a * (0.128379166f + s * (-0.37612626f + s * (0.112835974f + s * p)));
  float q = 0.0144681223f + t * (-0.00287294085f + t * (0.000401984667f + t * -2.82561541e-05f));
  float large = 1 - fast_exp2(-2.66841674f + t * (-3.80722523f + t * (-1.21634829f + t * (-0.059952762f + t * q))));
  return with_sign(a < 1 ? small : large, x);
}""",
    # What rounding took from 1 + x is put back by the logarithm's slope there.
    "own_log1p": """DEVICE float own_log1p(float x) {
  float sum = 1 + x, lost = x - (sum - 1), plain = logf(sum);
  return sum == 1 ? x : lost != 0 && x < 0x1p24f ? plain + lost * fast_reciprocal(sum) : plain;
}""",
    "own_expm1": """DEVICE float own_expm1(float x) {
  float p = 1 / 720.f + x * (1 / 5040.f + x * (1 / 40320.f + x * (1 / 362880.f)));
  float small = x * (1 + x * (0.5f + x * (1 / 6.f + x * (1 / 24.f + x * (1 / 120.f + x * p)))));
  return fabsf(x) < 0.7f ? small : expf(x) - 1;
}""",
    # The exponent multiplies the logarithm's error, so that is taken in double precision, from the series of atanh.
    "exact_log2": """DEVICE double exact_log2(float x) {
  bool tiny = x < 0x1p-126f;
  u32 bits = as_bits(tiny ? x * 0x1p24f : x);
  int exponent = (int)(bits - 0x3f3504f3u) >> 23;
  double m = as_float(bits - ((u32)exponent << 23)), r = (m - 1) / (m + 1), s = r * r;
  double sum = 1 + s * (1 / 3. + s * (1 / 5. + s * (1 / 7. + s * (1 / 9. + s * (1 / 11. + s * (1 / 13.))))));
  return exponent - (tiny ? 24 : 0) + 2.8853900817779268 * r * sum;
}""",
    "own_pow": """DEVICE float own_pow(float x, float y) {
  float a = fabsf(x), infinity = as_float(0x7f800000u);
  bool whole = floorf(y) == y, odd = whole && floorf(y / 2) != y / 2;
  if (y == 0 || x == 1 || (a == 1 && fabsf(y) == infinity)) return 1;
  if (x != x || y != y || (x < 0 && a != infinity && !whole)) return as_float(0x7fc00000u);
  double power = y * (a == 0 ? -infinity : a == infinity ? infinity : exact_log2(a));
  power = power < -200 ? -200 : power > 200 ? 200 : power;
  int n = (int)rintf((float)power);
  float size = fast_exp2((float)(power - n)) * as_float((127 + n / 2) << 23) * as_float((127 + n - n / 2) << 23);
  return odd ? with_sign(size, x) : size;
}""",
}
