"""Conversions and arithmetic, from the compiler's builtins.

There is no inline assembly: the compiler would not see which waits a matrix instruction's result needs before it.
"""

from __future__ import annotations

from pantile.backends.codegen import functions
from pantile.targets import Target

_BUILTIN = ("fabsf", "floorf", "ceilf", "rintf", "fmaf", "sqrtf", "expf", "logf", "log2f")

PREAMBLE = "\n".join(
    [
        "#define DEVICE static inline __attribute__((device, always_inline))",
        "#define GLOBAL __attribute__((address_space(1)))",
        "#define VECTOR(count) __attribute__((ext_vector_type(count)))",
        *(f"#define {name} __builtin_{name}" for name in _BUILTIN),
    ]
)


def _extreme(name: str, kind: str) -> str:
    return f"""DEVICE float {name}(float a, float b) {{
#if defined(__gfx950__) && __has_builtin(__builtin_elementwise_{kind}imum)
  return __builtin_elementwise_{kind}imum(a, b);
#else
  return select(__builtin_isunordered(a, b), __builtin_nanf(""), __builtin_f{kind}f(a, b));
#endif
}}"""


_COMMON = {
    "as_float": "DEVICE float as_float(u32 bits) { return __builtin_bit_cast(float, bits); }",
    "as_bits": "DEVICE u32 as_bits(float x) { return __builtin_bit_cast(u32, x); }",
    "permute": """DEVICE u32 permute(u32 a, u32 b, int s) {
  return __builtin_amdgcn_perm(b, a, (s & 7) | (s & 0x70) << 4 | (s & 0x700) << 8 | (s & 0x7000) << 12);
}""",
    "least_or_nan": _extreme("least_or_nan", "min"),
    "greatest_or_nan": _extreme("greatest_or_nan", "max"),
    "fast_exp2": "DEVICE float fast_exp2(float x) { return __builtin_amdgcn_exp2f(x); }",
    "fast_reciprocal": "DEVICE float fast_reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }",
    "fast_rsqrt": """DEVICE float fast_rsqrt(float x) {
  bool tiny = x < 0x1p-126f;  // the instruction takes a subnormal for 0
  return __builtin_amdgcn_rsqf(tiny ? x * 0x1p24f : x) * (tiny ? 0x1p12f : 1.0f);
}""",
    "pack_float16": """DEVICE u32 pack_float16(float a, float b) {
  typedef _Float16 Pair VECTOR(2);
  return __builtin_bit_cast(u32, Pair{(_Float16)a, (_Float16)b});
}""",
    "unpack_float16": """DEVICE float unpack_float16(u32 word, int at) {
  return __builtin_bit_cast(_Float16, (u16)(word >> 16 * at));
}""",
    "saturated": """DEVICE float saturated(float x, float top) {
  return x != x ? x : __builtin_amdgcn_fmed3f(x, top, -top);
}""",
}

_NATIVE_BFLOAT16 = """DEVICE u32 pack_bfloat16(float a, float b) {
  typedef __bf16 Pair VECTOR(2);
  typedef float Wide VECTOR(2);
  return __builtin_bit_cast(u32, __builtin_convertvector(Wide{a, b}, Pair));
}"""

_FLOAT8_TOPS = {"float8_e4m3fn": 448, "float8_e4m3fnuz": 240, "float8_e5m2": 57344, "float8_e5m2fnuz": 57344}


def _float8(dtype: str) -> dict[str, str]:
    kind, top = "fp8" if "e4m3" in dtype else "bf8", _FLOAT8_TOPS[dtype]
    return {
        f"pack_{dtype}": f"""DEVICE u32 pack_{dtype}(float a, float b, float c, float d) {{
  int low = __builtin_amdgcn_cvt_pk_{kind}_f32(saturated(a, {top}), saturated(b, {top}), 0, false);
  return __builtin_amdgcn_cvt_pk_{kind}_f32(saturated(c, {top}), saturated(d, {top}), low, true);
}}""",
        f"unpack_{dtype}": f"""DEVICE float unpack_{dtype}(u32 word, int at) {{
  return __builtin_amdgcn_cvt_f32_{kind}(word >> 8 * at, 0);
}}""",
    }


def library(target: Target) -> dict[str, str]:
    """A chip converts the kind of 8-bit float that it multiplies. The other kind is left to portable code."""
    helpers = functions.LIBRARY | _COMMON
    for dtype in {instruction.dtypes[0].name for instruction in target.mma} & _FLOAT8_TOPS.keys():
        helpers |= _float8(dtype)
    return helpers | ({"pack_bfloat16": _NATIVE_BFLOAT16} if target.name == "gfx950" else {})
