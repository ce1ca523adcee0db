"""Loads, stores and atomics in PTX.

A mask becomes a predicate rather than a branch, so a thread's loads are all in flight together. Each is volatile,
and none is `.nc`, which ptxas would feel free to lift above `griddepcontrol.wait`.
"""

from __future__ import annotations

from pantile.backends.codegen.emitter import Access, Emitter, ctype
from pantile.backends.cuda.ptx import numbered, operand, ordered
from pantile.ir.core import Op
from pantile.ir.dtypes import DType, bfloat16, float16, float32, uint16
from pantile.targets.nvidia import capability

_FIRST_WITH_BFLOAT16_ADD = 90
SCOPES = {"block": "cta", "device": "gpu", "system": "sys"}
_HINTS = {None: "", "once": ".L1::evict_first", "keep": ".L1::evict_last"}
_SPACES = {"cluster": "shared::cluster"}
_KINDS = {"exchange": "exch", "compare_exchange": "cas"}
_HALVES = {float16: "f16", bfloat16: "bf16"}


def _spell(verb: str, access: Access, first: int) -> tuple[str, str, str]:
    """A helper's name, its instruction's suffixes, and its data operand numbered from `first`."""
    count, bits = access.registers, 8 * access.size // access.registers
    cache = access.cache if access.space == "global" else None
    kind = access.ctype if bits >= 32 else f"u{bits}"
    name = f"{verb}_{access.space}_{kind}" + (f"x{count}" if count > 1 else "") + (f"_{cache}" if cache else "")
    suffixes = f".{_SPACES.get(access.space, access.space)}{_HINTS[cache]}" + (f".v{count}" if count > 1 else "")
    suffixes += ".f32" if kind == "float" else f".u{bits}"
    return name + "_if" * access.masked, suffixes, numbered(first, count) if count > 1 else f"%{first}"


def _address(space: str, pointer: str) -> str:
    return f"{pointer} address" if space == "global" else "int address"


def load(e: Emitter, access: Access) -> str:
    count = access.registers
    name, suffixes, data = _spell("load", access, 0)
    text, parameters = f"ld{suffixes} {data}, [%{count}];", [_address(access.space, "const void*")]
    before = ""
    if access.space == "global" and access.cache == "once":
        before = ".reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0; "
        text = f"ld{suffixes.replace('first', 'first.L2::cache_hint')} {data}, [%{count}], policy;"
    if access.masked:
        zeros = "".join(f"mov.b{64 if '64' in access.ctype else 32} %{at}, 0; " for at in range(count))
        before += f".reg .pred p; setp.ne.b32 p, %{count + 1}, 0; {zeros}@p "
        parameters.append("bool mask")
    text = f"{{{before}{text}}}" if before else text
    return ordered(e, name, parameters, text, (access.ctype, count, "=&" if access.masked else "="))


def store(e: Emitter, access: Access) -> str:
    name, suffixes, data = _spell("store", access, 1)
    return _write(e, access, name, f"st{suffixes} [%0], {data};")


def vector_add(e: Emitter, op: Op, access: Access) -> str:
    """`red` of 2 or 4 float32, or of 1, 2 or 4 pairs of 16-bit floats."""
    dtype, scope, count = op.operands[3].dtype, op.attrs["scope"], access.registers
    vector, data = (f".v{count}", numbered(1, count)) if count > 1 else ("", "%1")
    suffixes = f"{vector}.f32" if dtype is float32 else f".noftz{vector}.{_HALVES[dtype]}x2"
    name = f"reduce_add_{dtype}x{op.attrs['width']}_{scope}" + "_if" * access.masked
    return _write(e, access, name, f"red.relaxed.{SCOPES[scope]}.global.add{suffixes} [%0], {data};")


def _write(e: Emitter, access: Access, name: str, text: str) -> str:
    """A helper for an instruction that takes an address and then the data."""
    parameters = [_address(access.space, "void*"), *(f"{access.ctype} x{at}" for at in range(access.registers))]
    if access.masked:
        text = f"{{.reg .pred p; setp.ne.b32 p, %{len(parameters)}, 0; @p {text}}}"
        parameters.append("bool mask")
    return ordered(e, name, parameters, text)


def atomic(e: Emitter, op: Op, space: str, dtype: DType) -> str:
    kind, order, scope = op.attrs["kind"], op.attrs.get("order", "relaxed"), op.attrs.get("scope", "block")
    if dtype is float32 and kind in ("max", "min"):
        return _float_extreme(e, kind, order, scope, space)
    if dtype is bfloat16 and capability(e.target.name) < _FIRST_WITH_BFLOAT16_ADD:
        return _bfloat16_add(e, order, scope, space)
    wanted = any(result in e.used for result in op.results) or kind in _KINDS or order not in ("relaxed", "release")
    return _instruction(e, kind, order, scope, space, dtype, wanted)


def _instruction(e: Emitter, kind: str, order: str, scope: str, space: str, dtype: DType, returns: bool) -> str:
    """When nobody wants the old value, `red` does not wait for it."""
    name = f"{'atomic' if returns else 'reduce'}_{kind}_{dtype}_{space}_{order}_{scope}"
    if dtype in _HALVES:
        suffix = f"noftz.{_HALVES[dtype]}"
    elif kind == "add":
        suffix = f"{'f' if dtype.is_float else 'u'}{dtype.bits}"
    else:
        suffix = f"{'b' if kind not in ('max', 'min') else 's' if dtype.kind == 'int' else 'u'}{dtype.bits}"
    held, register = ctype(dtype), "u16" if dtype.is_narrow else ctype(dtype)
    values = ["value", "expected"] if kind == "compare_exchange" else ["value"]
    address = _address(space, "void*")
    parameters = ", ".join([address, *(f"{held} {value}" for value in values)])
    inputs = [operand(*address.split()), *(operand(register, f"({register}){value}") for value in reversed(values))]
    instruction = f"{order}.{SCOPES[scope]}.{space}.{_KINDS.get(kind, kind)}.{suffix}"
    sources = ", ".join(f"%{2 + at}" for at in range(len(values)))
    text = f"atom.{instruction} %0, [%1], {sources};" if returns else f"red.{instruction} [%0], %1;"
    output = operand(register, "old", "=") if returns else ""
    statement = f'asm volatile("{text}"\n      : {output} : {", ".join(inputs)} : "memory");'
    return e.helper(
        name, f"DEVICE {held} {name}({parameters}) {{\n  {register} old = 0;\n  {statement}\n  return old;\n}}"
    )


def _float_extreme(e: Emitter, kind: str, order: str, scope: str, space: str) -> str:
    """No instruction does this, and comparing the bits as integers would lose NaN of one sign.

    Most values change nothing, and a relaxed one then needs only the load.
    """
    name = f"atomic_{kind}_float32_{space}_{order}_{scope}"
    swap = _instruction(e, "compare_exchange", order, scope, space, float32, True)
    address, better = _address(space, "void*"), "greatest_or_nan" if kind == "max" else "least_or_nan"
    changes = f"as_bits({better}(guess, value)) != as_bits(guess)" if order == "relaxed" else ""
    return e.helper(
        name,
        f"""DEVICE float {name}({address}, float value) {{
  float guess;
  asm volatile("ld.relaxed.{SCOPES[scope]}.{space}.f32 %0, [%1];"
      : {operand("float", "guess", "=")} : {operand(*address.split())} : "memory");
  while ({changes or "true"}) {{
    float old = {swap}(address, {better}(guess, value), guess);
    if (as_bits(old) == as_bits(guess)) break;
    guess = old;
  }}
  return guess;
}}""",
    )


def _bfloat16_add(e: Emitter, order: str, scope: str, space: str) -> str:
    name = f"atomic_add_bfloat16_{space}_{order}_{scope}"
    swap = _instruction(e, "compare_exchange", order, scope, space, uint16, True)
    return e.helper(
        name,
        f"""DEVICE u32 {name}({_address(space, "void*")}, u32 value) {{
  for (u32 guess = 0;;) {{
    u32 old = {swap}(address, pack_bfloat16(unpack_bfloat16(guess, 0) + unpack_bfloat16(value, 0), 0), guess);
    if (old == guess) return old;
    guess = old;
  }}
}}""",
    )
