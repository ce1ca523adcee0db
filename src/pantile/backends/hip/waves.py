"""Thread ids, shuffles, barriers and the matrix cores."""

from __future__ import annotations

from pantile.backends.codegen import vendors
from pantile.backends.codegen.emitter import Emitter, Handler, ctype
from pantile.backends.codegen.packing import from_words, to_words
from pantile.backends.codegen.writer import Terms, integer
from pantile.ir.core import Op
from pantile.ir.dtypes import bfloat16, float16
from pantile.targets import Target
from pantile.targets.instructions import MatrixInstruction

_THREAD = "__builtin_amdgcn_workitem_id_x()"
_IDS = {
    "thread_id": ("thread", _THREAD),
    "warp_id": ("warp", f"__builtin_amdgcn_readfirstlane({_THREAD} / {{lanes}})"),
    "block_id": ("block", "__builtin_amdgcn_workgroup_id_x()"),
    "block_count": ("blocks", "__builtin_amdgcn_grid_size_x() / {threads}"),
    "clock": ("now", "__builtin_amdgcn_{clock} * {tick}"),
    "cycles": ("cycles", "(u32)__builtin_amdgcn_{cycles}"),
}
_MESSAGES = "s_sendmsg_rtnl(0x83)", "s_sendmsg_rtn(0x83)"
_SCOPES = {"block": "workgroup", "device": "agent", "system": ""}


def _barrier_helper(name: str, scope: str, instruction: str) -> str:
    return f"""DEVICE void {name}() {{
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "{scope}");
  __builtin_amdgcn_{instruction}();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "{scope}");
}}"""


def library(target: Target) -> dict[str, str]:
    last = target.warp_size - 1
    return {
        "barrier": _barrier_helper("barrier", "workgroup", "s_barrier"),
        "warp_barrier": _barrier_helper("warp_barrier", "wavefront", "wave_barrier"),
        "shuffle_index": f"""DEVICE u32 shuffle_index(u32 x, int lane) {{
  return __builtin_amdgcn_ds_bpermute((lane & {last}) * 4, x);
}}""",
        "shuffle_xor": f"DEVICE u32 shuffle_xor(u32 x, int bits) {{ return shuffle_index(x, {_THREAD} ^ bits); }}",
    }


def _id(e: Emitter, op: Op) -> Terms:
    """RDNA reads the real-time counter with a message, and counts that for cycles: RDNA 3's own has 20 bits."""
    (hint, text), lanes, tick = _IDS[op.name], e.target.warp_size, e.target.tick_nanoseconds
    clock, cycles = ("s_memrealtime()", "s_memtime()") if lanes == 64 else _MESSAGES
    text = text.format(lanes=lanes, threads=e.launch.threads, clock=clock, cycles=cycles, tick=tick)
    return e.define(op.result.name or hint, ctype(op.result.dtype), lambda: text)


def _shared_address(e: Emitter, op: Op) -> Terms:
    return e.define(op.attrs["buffer"].name, "int", str, [integer(vendors.shared_offset(e, op))])


def _shuffle(e: Emitter, op: Op) -> Terms:
    x, lane = op.operands
    words, lanes = to_words(e, e[x], x.dtype), e[lane]
    if lane.type.count > 1:
        if x.dtype.bytes < 4 or lane.type.count != x.type.count:
            raise e.error("shuffle needs one lane, or one for each element that fills a register")
        lanes = [term for term in lanes for _ in range(x.dtype.bytes // 4)]
    if op.attrs["mode"] == "xor" and lane.constant in range(32):  # this form takes no address register
        moved = e.define(None, "u32", f"__builtin_amdgcn_ds_swizzle({{}}, {lane.constant << 10 | 31:#x})".format, words)
    else:
        moved = e.define(None, "u32", e.caller(f"shuffle_{op.attrs['mode']}"), words, lanes)
    return from_words(e, moved, op.result)


def _barrier(e: Emitter, op: Op) -> None:
    if op.operands and op.attrs["threads"] != e.launch.threads:
        raise e.error(f"{e.target} has no barrier for part of a block")
    e.line(e.caller(op.name)() + ";")


def _builtin(instruction: MatrixInstruction, words: int) -> tuple[str, str]:
    """The call that issues an instruction with its operands exchanged, and the definition of their type."""
    name, dtype, k = instruction.name.removeprefix("v_"), instruction.dtypes[0], instruction.shape[2]
    wave32 = name.startswith("wmma")
    if instruction.widened:
        operand = "float Operand"
    elif dtype in (float16, bfloat16):
        operand = f"{'_Float16' if dtype is float16 else '__bf16' if k == 32 else 'short'} Operand VECTOR({2 * words})"
    elif wave32 or words == 4:
        operand = f"int Operand VECTOR({words})"
    else:
        operand = f"{'long' if words == 2 else 'int'} Operand"
    if wave32:
        name += "_w32" if instruction.a.count == k else "_w32_gfx12"
        arguments = "b, a, c" if dtype.is_float else "true, b, true, a, c, false"  # both signed, and no saturation
    else:
        arguments = "b, a, c, 0, 0, 0"
        if k == 16:  # the builtins keep the names that gfx90a gave these
            name = name.replace("16_f16", "16f16").replace("16_bf16", "16bf16_1k")
    return f"__builtin_amdgcn_{name}({arguments})", operand


def _mma(e: Emitter, op: Op) -> Terms:
    (a, _, acc), instruction = op.operands, vendors.mma_instruction(e, op)
    name = instruction.name
    words = 1 if instruction.widened else instruction.a.count * a.dtype.bytes // 4
    sums, kind = range(instruction.c.count), ctype(acc.dtype)
    call, operand = _builtin(instruction, words)
    # LLVM sinks an MMA to its first use but leaves the loads behind, so all its fragments stay in registers.
    pin = ' asm volatile("" :: "v"(c));' if name.startswith("v_wmma") else ""
    left, right = ([f"{side}{at}" for at in range(words)] for side in "ab")
    definition = f"""DEVICE void {name}({kind}* r, {", ".join(f"u32 {each}" for each in left + right)}) {{
  typedef u32 Words VECTOR({words});
  typedef {operand};
  typedef {kind} Sums VECTOR({len(sums)});
  Operand a = __builtin_bit_cast(Operand, Words{{{", ".join(left)}}});
  Operand b = __builtin_bit_cast(Operand, Words{{{", ".join(right)}}});
  Sums c = {{{", ".join(f"r[{at}]" for at in sums)}}};
  c = {call};{pin}
  {" ".join(f"r[{at}] = c[{at}];" for at in sums)}
}}"""
    return vendors.mma_steps(e, op, e.helper(name, definition), words, words)


def _operand(ctype: str, text: str, mode: str) -> str:
    return f'"{mode}v"({text})'


HANDLERS: dict[str, Handler] = {
    **dict.fromkeys(_IDS, _id),
    "shared_address": _shared_address,
    "shuffle": _shuffle,
    "barrier": _barrier,
    "warp_barrier": _barrier,
    "fence": lambda e, op: e.line(f'__builtin_amdgcn_fence(__ATOMIC_ACQ_REL, "{_SCOPES[op.attrs["scope"]]}");'),
    "assembly": lambda e, op: vendors.assembly(e, op, _operand),
    "asm": lambda e, op: vendors.elementwise_assembly(e, op, _operand),
    "mma": _mma,
}
