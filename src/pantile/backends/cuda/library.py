"""Conversions and arithmetic that are single PTX instructions."""

from __future__ import annotations

from pantile.backends.cuda.ptx import pure

_ONE, _TWO = ["float x"], ["float a", "float b"]

_INSTRUCTIONS = [
    ("least_or_nan", "float", _TWO, "min.NaN.f32 %0, %1, %2;"),
    ("greatest_or_nan", "float", _TWO, "max.NaN.f32 %0, %1, %2;"),
    ("fast_exp2", "float", _ONE, "ex2.approx.ftz.f32 %0, %1;"),
    ("fast_rsqrt", "float", _ONE, "rsqrt.approx.f32 %0, %1;"),
    ("fast_reciprocal", "float", _ONE, "rcp.approx.ftz.f32 %0, %1;"),
    ("fast_tanh", "float", _ONE, "tanh.approx.f32 %0, %1;"),
    ("approximate_log2", "float", _ONE, "lg2.approx.f32 %0, %1;"),
    ("approximate_sqrt", "float", _ONE, "sqrt.approx.f32 %0, %1;"),
    ("approximate_div", "float", _TWO, "div.full.f32 %0, %1, %2;"),
    ("wide_product", "u64", ["u32 a", "u32 b"], "mul.wide.u32 %0, %1, %2;"),  # NVRTC would make the low half again
    ("truncate_to_int32", "int", _ONE, "cvt.rzi.s32.f32 %0, %1;"),
    ("truncate_to_uint32", "u32", _ONE, "cvt.rzi.u32.f32 %0, %1;"),
    ("saturate_to_int64", "i64", _ONE, "cvt.rzi.s64.f32 %0, %1;"),
    ("saturate_to_uint64", "u64", _ONE, "cvt.rzi.u64.f32 %0, %1;"),
    ("pack_bfloat16", "u32", _TWO, "cvt.rn.bf16x2.f32 %0, %2, %1;"),
    ("pack_float16", "u32", _TWO, "cvt.rn.f16x2.f32 %0, %2, %1;"),
    ("low_float16", "float", ["u32 word"], "{.reg .b16 a, b; mov.b32 {a, b}, %1; cvt.f32.f16 %0, a;}"),
    ("high_float16", "float", ["u32 word"], "{.reg .b16 a, b; mov.b32 {a, b}, %1; cvt.f32.f16 %0, b;}"),
    ("evict_first", "u64", [], "createpolicy.fractional.L2::evict_first.b64 %0, 1.0;"),
    ("evict_last", "u64", [], "createpolicy.fractional.L2::evict_last.b64 %0, 1.0;"),
]

LIBRARY = {
    **{row[0]: pure(*row) for row in _INSTRUCTIONS},
    "count_if": """// NVRTC makes three instructions of `count + condition`, where the test and this are two.
DEVICE int count_if(int count, bool condition) {
  asm("{.reg .pred p; setp.ne.s32 p, %1, 0; @p add.s32 %0, %0, 1;}" : "+r"(count) : "r"((int)condition));
  return count;
}""",
    "elect": """DEVICE bool elect() {
  u32 chosen;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(chosen));
  return chosen;
}""",
    "as_float": "DEVICE float as_float(u32 bits) { return __uint_as_float(bits); }",
    "as_bits": "DEVICE u32 as_bits(float x) { return __float_as_uint(x); }",
    "permute": "DEVICE u32 permute(u32 a, u32 b, int selector) { return __byte_perm(a, b, selector); }",
    "unpack_float16": (
        "DEVICE float unpack_float16(u32 word, int at) { return at ? high_float16(word) : low_float16(word); }"
    ),
    # Unlike those to 32 bits, these instructions do not turn NaN into 0.
    "truncate_to_int64": "DEVICE i64 truncate_to_int64(float x) { return saturate_to_int64(x == x ? x : 0.0f); }",
    "truncate_to_uint64": "DEVICE u64 truncate_to_uint64(float x) { return saturate_to_uint64(x == x ? x : 0.0f); }",
    "TensorMap": "struct __align__(64) TensorMap { u64 opaque[16]; };",
    "shared_start": """extern __shared__ __align__(1024) char shared_memory[];
DEVICE int shared_start() { return (int)__cvta_generic_to_shared(shared_memory); }""",
    "pin": """// Keeps the compiler from moving the making or the use of a register across a fence or a wait.
DEVICE void pin(float& x) { asm volatile("" : "+f"(x) : : "memory"); }
DEVICE void pin(int& x) { asm volatile("" : "+r"(x) : : "memory"); }
DEVICE void pin(u32& x) { asm volatile("" : "+r"(x) : : "memory"); }""",
}


def _float8(dtype: str, kind: str) -> dict[str, str]:
    narrow = f"cvt.rn.satfinite.{kind}x2.f32"
    pack = f"{{.reg .b16 a, b; {narrow} a, %2, %1; {narrow} b, %4, %3; mov.b32 %0, {{a, b}};}}"
    return {
        f"pack_{dtype}": pure(f"pack_{dtype}", "u32", [*_TWO, "float c", "float d"], pack),
        f"widen_{kind}": pure(f"widen_{kind}", "u32", ["u16 pair"], f"cvt.rn.f16x2.{kind}x2 %0, %1;"),
        f"unpack_{dtype}": f"""DEVICE float unpack_{dtype}(u32 word, int at) {{
  return unpack_float16(widen_{kind}((u16)(word >> at / 2 * 16)), at % 2);
}}""",
    }


FLOAT8 = _float8("float8_e4m3fn", "e4m3") | _float8("float8_e5m2", "e5m2")
"""From compute capability 8.9."""

TF32 = {"round_tf32": pure("round_tf32", "float", _ONE, "{.reg .b32 a; cvt.rn.tf32.f32 a, %1; mov.b32 %0, a;}")}
"""From compute capability 9.0."""
