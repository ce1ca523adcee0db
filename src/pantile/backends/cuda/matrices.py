"""The tensor cores, and the loads and stores of their fragments."""

from __future__ import annotations

from pantile.backends.codegen import vendors
from pantile.backends.codegen.emitter import Emitter, Handler, ctype
from pantile.backends.codegen.packing import fragments, from_words, to_words
from pantile.backends.codegen.writer import Terms, integer
from pantile.backends.cuda.ptx import numbered, ordered
from pantile.ir.core import Op, Value
from pantile.ir.dtypes import float32, int32, uint64
from pantile.ir.rewrite import blocks, users

_OPERANDS = {
    "float16": "f16",
    "bfloat16": "bf16",
    "float32": "tf32",
    "float8_e4m3fn": "e4m3",
    "float8_e5m2": "e5m2",
    "int8": "s8",
    "uint8": "u8",
}
_WARPGROUP_FRAGMENT = 4  # registers of a in each thread


def _words(name: str, count: int) -> list[str]:
    return [f"u32 {name}{at}" for at in range(count)]


def _matrices(op: Op, verb: str) -> tuple[int, str, str]:
    count, transposed = op.attrs["matrices"], bool(op.attrs.get("transposed"))
    name = f"{op.name}_x{count}" + "_transposed" * transposed
    return count, name, f"{verb}matrix.sync.aligned.m8n8.x{count}{'.trans' * transposed}.shared.b16"


def _load_matrix(e: Emitter, op: Op) -> Terms:
    count, name, instruction = _matrices(op, "ld")
    ordered(e, name, ["int address"], f"{instruction} {numbered(0, count)}, [%{count}];", ("u32", count, "="))
    addresses = e[op.operands[0]]
    words = e.declare(op.result.name, "u32", count * len(addresses))
    e.each(f"{name}(&{{}}, {{}})".format, words[::count], addresses)
    return from_words(e, words, op.result)


def _store_matrix(e: Emitter, op: Op) -> None:
    count, name, instruction = _matrices(op, "st")
    ordered(e, name, ["int address", *_words("x", count)], f"{instruction} [%0], {numbered(1, count)};")
    addresses, data = op.operands
    words = to_words(e, e[data], data.dtype)
    e.each(e.caller(name), e[addresses], *(words[at::count] for at in range(count)))


def _mma(e: Emitter, op: Op) -> Terms:
    (a, b, acc), instruction = op.operands, vendors.mma_instruction(e, op)
    (m, n, k), lanes = instruction.shape, e.target.warp_size
    sizes = m * n // lanes, m * k * a.dtype.bytes // (4 * lanes), k * n * b.dtype.bytes // (4 * lanes)
    total, left, right = numbered(0, sizes[0]), numbered(sizes[0], sizes[1]), numbered(sizes[0] + sizes[1], sizes[2])
    name = f"mma_m{m}n{n}k{k}_{a.dtype}_{b.dtype}"
    parameters, results = _words("a", sizes[1]) + _words("b", sizes[2]), (ctype(acc.dtype), sizes[0], "+")
    ordered(e, name, parameters, f"{instruction.name} {total}, {left}, {right}, {total};", results)
    return vendors.mma_steps(e, op, name, sizes[1], sizes[2])


def _wgmma_helper(e: Emitter, op: Op, accumulate: bool, overwrites: bool = False) -> str:
    n, (a, b), result = op.attrs["n"], op.attrs["dtypes"], op.result.dtype
    if result is not (int32 if a.is_integer else float32) or not {a.name, b.name} <= _OPERANDS.keys():
        raise e.error(f"wgmma cannot multiply {a} by {b} into {result}")
    described, count = op.operands[0].dtype is uint64, n // 2
    major = [int(each) for each in op.attrs["transposed"]]
    if (any(major) and a.bytes != 2) or (major[0] and not described):
        raise e.error("wgmma only transposes 16-bit operands in shared memory")
    parameters = [*(["u64 a"] if described else _words("a", _WARPGROUP_FRAGMENT)), "u64 b"]
    operands = [numbered(0, count), f"%{count}" if described else numbered(count, _WARPGROUP_FRAGMENT)]
    operands += [f"%{count + len(parameters) - 1}", str(int(accumulate))]
    if a.is_float:
        operands += ["1", "1"]  # neither is negated
    if a.bytes == 2:
        operands += map(str, major if described else major[1:])
    shape, types = f"m64n{n}k{32 // a.bytes}", f"{_OPERANDS[a.name]}.{_OPERANDS[b.name]}"
    text = f"wgmma.mma_async.sync.aligned.{shape}.{'f32' if a.is_float else 's32'}.{types} {', '.join(operands)};"
    form = ("nt"[major[0]] if described else "r") + "nt"[major[1]]
    name = f"wgmma_{shape}_{types.replace('.', '_')}_{form}" + (
        "" if accumulate else "_over" if overwrites else "_first"
    )
    return ordered(e, name, parameters, text, (ctype(result), count, "+" if accumulate or overwrites else "="))


def _pinned(e: Emitter, hint: str | None, terms: Terms) -> Terms:
    held = e.copy(hint, terms)
    e.each(e.caller("pin"), held)
    return held


def _is_data(x: Value) -> bool:
    """Whether every element is float arithmetic on something loaded, and so is no constant to ptxas."""
    if x.op is None or not x.dtype.is_float:
        return False
    if x.op.name == "take":
        return all(map(_is_data, x.op.operands))
    return x.op.name == "load_matrix" or (x.op.name in ("paired", "cast", "mul") and any(map(_is_data, x.op.operands)))


def _left_words(e: Emitter, a: Value, copied: bool) -> Terms:
    """Where two wgmmas share registers that hold a constant, such as part of a triangular mask, the ptxas of
    CUDA 13.0 may set it only after the first has read it. `blockIdx.z` is a zero that it cannot see through.
    `gridDim.z` is such a one, and is quicker to read.
    """
    words = to_words(e, e[a], a.dtype)
    readers = [op for op in e.program.body.walk() if op.name == "wgmma" and op.operands[0] is a]
    fragments_read = [i for op in readers for _, i, _ in op.attrs["steps"]]
    if copied:
        words = e.define(None, "u32", "{} * gridDim.z".format, words)
    elif len(set(fragments_read)) < len(fragments_read) and not _is_data(a):
        words = e.define(None, "u32", "{} ^ blockIdx.z".format, words)
    return _pinned(e, a.name, words)


def _spent(e: Emitter, op: Op) -> Value | None:
    """The result of an earlier wgmma of the same step that has only been added to other sums since.

    One that starts from zero takes its registers. ptxas otherwise starts it before those additions end, and spills.
    """
    ops, used = next(each.ops for each in blocks(e.program.body) if op in each.ops), users(e.program.body)
    free: list[Value] = []
    for at, each in enumerate(ops):
        if each.name == "wgmma_wait":
            free += [x for x in each.results if all(user in ops and user.name in ("add", "fma") for user in used[x])]
        elif each.name == "wgmma" and len(each.operands) == 2:
            taken = next((x for x in free if x.type == each.result.type and {*used[x]} <= {*ops[:at]}), None)
            if each is op:
                return taken
            free = [x for x in free if x is not taken]
    return None


def _wgmma(e: Emitter, op: Op) -> Terms:
    """Whatever the wgmmas read from registers is pinned before the fence, or ptxas would serialise them."""
    a, b, *acc = op.operands
    hint = op.result.name or "acc"
    held = acc[0] if acc else _spent(e, op)
    result = _pinned(e, hint, e[held]) if held else e.declare(hint, ctype(op.result.dtype), op.result.type.count)
    words = None if a.dtype is uint64 else _left_words(e, a, bool(op.attrs.get("copy_left")))
    e.line('asm volatile("wgmma.fence.sync.aligned;" : : : "memory");')
    started: set[int] = set()
    for c, i, j in op.attrs["steps"]:
        call = e.caller(_wgmma_helper(e, op, bool(acc) or c in started, held is not None))
        started.add(c)
        if words is None:
            left = [_advanced(e, a, i)]
        else:
            left = [column[0].text for column in fragments(e, words, a, [i], _WARPGROUP_FRAGMENT)]
        e.line(call(f"&{result[c].text}", *left, _advanced(e, b, j)) + ";")
    e.line('asm volatile("wgmma.commit_group.sync.aligned;" : : : "memory");')
    return result


def _advanced(e: Emitter, descriptor: Value, step: int) -> str:
    return f"{e.scalar(descriptor)} + {integer(int(step)).text}" if step else e.scalar(descriptor)


def _wgmma_wait(e: Emitter, op: Op) -> None:
    e.line(f'asm volatile("wgmma.wait_group.sync.aligned {op.attrs["pending"]};" : : : "memory");')
    for value, result in zip(op.operands, op.results, strict=True):
        e[result] = _pinned(e, result.name or value.name or "acc", e[value])


HANDLERS: dict[str, Handler] = {
    "load_matrix": _load_matrix,
    "store_matrix": _store_matrix,
    "mma": _mma,
    "wgmma": _wgmma,
    "wgmma_wait": _wgmma_wait,
}
