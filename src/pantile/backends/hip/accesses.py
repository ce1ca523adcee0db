"""Loads, stores and atomics. Shared addresses count from the start of one static array."""

from __future__ import annotations

from pantile.backends.codegen.emitter import Access, Emitter, ctype
from pantile.ir.core import Op
from pantile.ir.dtypes import DType, bfloat16, float16, float32

# The values of __HIP_MEMORY_SCOPE_WORKGROUP, _AGENT and _SYSTEM.
_SCOPES = {"block": 3, "device": 4, "system": 5}

# A masked load reads these instead of branching, so that a thread's loads are all in flight together. They are not
# constant, or the compiler could turn the choice of address back into a branch.
_ZEROS = "__attribute__((device, aligned(16))) u32 zeros[4];"


def _address(e: Emitter, space: str, pointer: str) -> tuple[str, str]:
    """The parameter that takes an address, and the pointer made from it."""
    if space == "global":
        return f"{pointer} address", "address"
    size = max(e.launch.shared_bytes, 16)
    e.helper("shared_memory", f"__attribute__((shared, aligned(1024))) char shared_memory[{size}];")
    return "int address", "(shared_memory + address)"


def _spell(verb: str, access: Access) -> tuple[str, str, str]:
    """A helper's name, the definition of `Data`, and the type of a pointer to that."""
    count, bits = access.registers, 8 * access.size // access.registers
    kind = access.ctype if bits >= 32 else f"u{bits}"
    name = f"{verb}_{access.space}_{kind}" + (f"x{count}" if count > 1 else "") + "_once" * _streams(access)
    data = f"typedef {kind} Data{f' VECTOR({count})' if count > 1 else ''} __attribute__((may_alias));"
    return name + "_if" * access.masked, data, "GLOBAL Data*" if access.space == "global" else "Data*"


def _streams(access: Access) -> bool:
    return access.space == "global" and access.cache == "once"


def load(e: Emitter, access: Access) -> str:
    (name, data, pointer), count = _spell("load", access), access.registers
    parameter, place = _address(e, access.space, "const void*")
    if access.masked and access.space == "global":
        place = f"(mask ? address : {e.helper('zeros', _ZEROS)})"
    value = f"__builtin_nontemporal_load(({pointer}){place})" if _streams(access) else f"*({pointer}){place}"
    if access.masked and access.space == "shared":
        value = f"mask ? {value} : Data{{}}"
    results = " ".join(f"r[{at}] = x[{at}];" for at in range(count)) if count > 1 else "*r = x;"
    parameters = f"{access.ctype}* r, {parameter}" + ", bool mask" * access.masked
    return e.helper(name, f"DEVICE void {name}({parameters}) {{\n  {data}\n  Data x = {value};\n  {results}\n}}")


def store(e: Emitter, access: Access) -> str:
    (name, data, pointer), values = _spell("store", access), [f"x{at}" for at in range(access.registers)]
    parameter, place = _address(e, access.space, "void*")
    value = f"(Data{{{', '.join(values)}}})" if len(values) > 1 else "(Data)x0"
    statement = f"*({pointer}){place} = {value};"
    if _streams(access):
        statement = f"__builtin_nontemporal_store({value}, ({pointer}){place});"
    parameters = ", ".join([parameter, *(f"{access.ctype} {each}" for each in values), *["bool mask"] * access.masked])
    return e.helper(
        name, f"DEVICE void {name}({parameters}) {{\n  {data}\n  {'if (mask) ' * access.masked}{statement}\n}}"
    )


def vector_add(e: Emitter, op: Op, access: Access) -> str:
    """Two 16-bit floats in one exchange. Lanes that took one each would keep undoing their neighbours' attempts."""
    dtype, scope = op.operands[3].dtype, op.attrs["scope"]
    name = f"reduce_add_{dtype}x2_{scope}" + "_if" * access.masked
    sums = ", ".join(f"unpack_{dtype}(old, {half}) + unpack_{dtype}(pair, {half})" for half in (0, 1))
    manner = f"__ATOMIC_RELAXED, {_SCOPES[scope]}"
    return e.helper(
        name,
        f"""DEVICE void {name}(void* address, u32 pair{", bool mask" * access.masked}) {{
  {"if (!mask) return;" * access.masked}
  u32* at = (u32*)address;
  u32 old = __hip_atomic_load(at, {manner});
  while (!__hip_atomic_compare_exchange_strong(at, &old,
      pack_{dtype}({sums}),
      __ATOMIC_RELAXED, {manner})) {{}}
}}""",
    )


def atomic(e: Emitter, op: Op, space: str, dtype: DType) -> str:
    kind, order, scope = op.attrs["kind"], op.attrs.get("order", "relaxed"), op.attrs.get("scope", "block")
    name, held = f"atomic_{kind}_{dtype}_{space}_{order}_{scope}", ctype(dtype)
    parameter, place = _address(e, space, "void*")
    manner, relaxed = (f"__ATOMIC_{each.upper()}, {_SCOPES[scope]}" for each in (order, "relaxed"))
    failing = "__ATOMIC_ACQUIRE" if order in ("acquire", "acq_rel") else "__ATOMIC_RELAXED"

    def swap(new: str) -> str:
        return f"__hip_atomic_compare_exchange_strong(at, &old, {new},\n      {manner.replace(',', f', {failing},')})"

    def retry(cell: str, new: str) -> str:
        return f"{cell} old = __hip_atomic_load(at, {relaxed});\n  while (!{swap(new)}) {{}}\n  "

    cell, parameters = held, f"{parameter}, {held} value"
    if dtype in (float16, bfloat16):
        cell = "u16"
        body = retry(cell, f"(u16)pack_{dtype}(unpack_{dtype}(old, 0) + unpack_{dtype}(value, 0), 0)") + "return old;"
    elif dtype is float32 and kind in ("max", "min"):  # the instructions would lose a NaN
        cell, better = "u32", "greatest_or_nan" if kind == "max" else "least_or_nan"
        body = retry(cell, f"as_bits({better}(as_float(old), value))") + "return as_float(old);"
    elif kind == "compare_exchange":
        parameters += f", {held} expected"
        cell, into, back = ("u32", "as_bits", "as_float") if dtype is float32 else (held, "", "")
        body = f"{cell} old = {into}(expected);\n  {swap(f'{into}(value)')};\n  return {back}(old);"
    else:
        body = f"return __hip_atomic_{kind if kind == 'exchange' else f'fetch_{kind}'}(at, value, {manner});"
    pointer = f"{cell}* at = ({cell}*){place};"
    return e.helper(name, f"DEVICE {held} {name}({parameters}) {{\n  {pointer}\n  {body}\n}}")
