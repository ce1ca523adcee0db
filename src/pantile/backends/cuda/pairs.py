"""Arithmetic on the two 16-bit floats of a register."""

from __future__ import annotations

from pantile.backends.codegen.emitter import Emitter, Handler
from pantile.backends.codegen.packing import spread
from pantile.backends.codegen.writer import Terms
from pantile.backends.cuda.ptx import pure
from pantile.ir.core import Op
from pantile.ir.dtypes import float16

# Every chip has the fused form for bfloat16. The constants are pairs of 1, -1 and -0.
_BFLOAT16 = {"add": ("0x3f803f80", "%2, c, %1"), "sub": ("0xbf80bf80", "%2, c, %1"), "mul": ("0x80008000", "%1, %2, c")}


def _paired(e: Emitter, op: Op) -> Terms:
    kind, result = op.attrs["kind"], op.result
    if kind == "fma":
        text = f"fma.rn.{'f16' if result.dtype is float16 else 'bf16'}x2 %0, %1, %2, %3;"
    elif kind in ("maximum", "minimum"):
        text = f"{kind[:3]}.NaN.{'f16' if result.dtype is float16 else 'bf16'}x2 %0, %1, %2;"
    elif result.dtype is float16:
        text = f"{kind}.rn.f16x2 %0, %1, %2;"
    else:
        text = "{{.reg .b32 c; mov.b32 c, {}; fma.rn.bf16x2 %0, {};}}".format(*_BFLOAT16[kind])
    name = f"{kind}_{result.dtype}_pair"
    e.helper(name, pure(name, "u32", ["u32 x", "u32 y", "u32 z"][: len(op.operands)], text))
    return e.define(result.name, "u32", e.caller(name), *(spread(e, x, result.type.count) for x in op.operands))


HANDLERS: dict[str, Handler] = {"paired": _paired}
