"""Parameters, variables and control flow."""

from __future__ import annotations

from collections.abc import Sequence

from pantile.backends.codegen.artifacts import Parameter
from pantile.backends.codegen.emitter import Emitter, Handler, ctype, register_count
from pantile.backends.codegen.writer import Term, Terms
from pantile.ir.core import Op, Value


def _argument(e: Emitter, op: Op) -> Terms:
    if op.result.dtype.is_narrow:
        raise e.error(f"the scalar {op.attrs['name']} must be a bool or have 32 or 64 bits, got {op.result.dtype}")
    return [e.parameter(Parameter("scalar", op.attrs["name"], op.result.dtype))]


def _size(e: Emitter, op: Op) -> Terms:
    return [e.parameter(Parameter("size", op.attrs["dim"], op.result.dtype))]


def _stride(e: Emitter, op: Op) -> Terms:
    return [e.parameter(Parameter("stride", op.attrs["tensor"], op.result.dtype, int(op.attrs["axis"])))]


def _snapshot(e: Emitter, op: Op) -> Terms:
    return e.copy(op.result.name or op.operands[0].name, e[op.operands[0]])


def _local_array(e: Emitter, op: Op) -> Terms:
    kind, count, name = ctype(op.result.dtype), register_count(op.result), e.name("stash")
    room = e.declare("room", f"volatile {kind}", count + 1)[0].variable
    e.line(f"volatile {kind}* {name} = {room} + {e.scalar(op.operands[0])};")
    return [Term(f"{name}[{index}]", kind, name, index) for index in range(count)]


def _write(e: Emitter, op: Op) -> None:
    e.assign([e[op.operands[0]]], [e[op.operands[1]]])


def _carry(e: Emitter, initial: Sequence[Value], params: Sequence[Value], results: Sequence[Value]) -> list[Terms]:
    """A loop's variables. They change only as a step ends, so the terms that a step takes from them stay true."""
    for start, param, result in zip(initial, params, results, strict=True):
        e[param] = e[result] = e.copy(param.name or result.name, e[start])
    return [e[param] for param in params]


def _for(e: Emitter, op: Op) -> None:
    (count, *initial), (body,) = op.operands, op.blocks
    carried = _carry(e, initial, body.params[1:], op.results)
    index, kind = e.name(body.params[0].name or "step"), ctype(count.dtype)
    if count.dtype.is_narrow:
        raise e.error(f"a loop's count must have 32 or 64 bits, got {count.dtype}")
    e[body.params[0]] = [Term(index, kind, index)]
    e.line("#pragma unroll 1")
    with e.scope(f"for ({kind} {index} = 0; {index} < {e.scalar(count)}; ++{index})"):
        e.assign(carried, e.block(body))


def _while(e: Emitter, op: Op) -> None:
    (condition, *initial), (body,) = op.operands, op.blocks
    carried = _carry(e, initial, body.params, op.results)
    going = e.copy("going", e[condition])
    e.line("#pragma unroll 1")
    with e.scope(f"while ({going[0].text})"):
        e.assign([going, *carried], e.block(body))


def _if(e: Emitter, op: Op) -> None:
    for result in op.results:
        e[result] = e.declare(result.name, ctype(result.dtype), register_count(result))
    for opening, block in zip((f"if ({e.scalar(op.operands[0])})", "else"), op.blocks, strict=True):
        if block.ops or block.yields or opening != "else":
            with e.scope(opening):
                e.assign([e[result] for result in op.results], e.block(block))


HANDLERS: dict[str, Handler] = {
    "argument": _argument,
    "size": _size,
    "stride": _stride,
    "variable": _snapshot,
    "local_array": _local_array,
    "read": _snapshot,
    "write": _write,
    "for": _for,
    "while": _while,
    "if": _if,
}
