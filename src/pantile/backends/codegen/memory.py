"""Loads, stores and atomics, cut into accesses that the dialect spells."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pantile.backends.codegen.artifacts import Parameter
from pantile.backends.codegen.emitter import Access, Emitter, Handler, ctype
from pantile.backends.codegen.packing import bytes_of, from_words, gather, to_words
from pantile.backends.codegen.writer import Term, Terms, integer
from pantile.ir.core import Op, Value
from pantile.ir.dtypes import bfloat16, bool_, float16, float32


@dataclass(frozen=True)
class Places:
    """Where an op's accesses go. `address` makes the C++ for one of `offsets`; `rest` are the op's other operands."""

    address: Callable[[str], str]
    offsets: Terms
    mask: Terms
    rest: Sequence[Value]

    @property
    def masks(self) -> list[Terms]:
        """The mask as a column, unless it is always true."""
        return [] if all(term.text == "true" for term in self.mask) else [self.mask]


def places(e: Emitter, op: Op) -> Places:
    if op.name.endswith(("_shared", "_cluster")):
        return Places(str, e[op.operands[0]], e[op.operands[1]], op.operands[2:])
    (base, offsets, mask, *rest), name = op.operands, op.attrs["tensor"]
    pointer = e.parameter(Parameter("pointer", name, e.program.tensors[name].dtype))
    # One pointer for the op leaves constant offsets to the instructions' immediate fields.
    start = pointer.text if base.constant == 0 else f"{pointer.text} + {e.scalar(base)}"
    if base.constant != 0 and offsets.type.count > 1:
        start = e.define(f"{name}_at", e.pointer_type(name), lambda: start)[0].text
    return Places(lambda offset: start if offsets.constant == 0 else f"{start} + {offset}", e[offsets], e[mask], rest)


def _access(op: Op, data: Value, at: Places) -> Access:
    size = op.attrs["width"] * data.dtype.bytes
    kind = "u32" if data.dtype is bool_ else ctype(data.dtype)
    registers = max(size // max(data.dtype.bytes, 4), 1)
    return Access(op.name.partition("_")[2], kind, registers, size, bool(at.masks), op.attrs.get("cache"))


def _lowest(e: Emitter, words: Terms, size: int, count: int) -> list[Term]:
    """Each piece of `size` bytes in the low end of a word."""
    if count == 1:
        return list(words)
    starts = range(0, count * size, size)
    shifts = [integer(at % 4 * 8) for at in starts]
    return e.define(None, "u32", "{} >> {}".format, [words[at // 4] for at in starts], shifts)


def _joined(e: Emitter, hint: str | None, pieces: Terms, size: int) -> list[Term]:
    """The inverse of `_lowest`."""
    return gather(e, hint, [byte for piece in pieces for byte in bytes_of([piece], size, 0)])


def _load(e: Emitter, op: Op) -> Terms:
    result, at = op.result, places(e, op)
    access = _access(op, result, at)
    call = e.caller(e.dialect.load(e, access))
    terms = e.declare(result.name or op.attrs.get("tensor"), access.ctype, access.registers * len(at.offsets))
    firsts = terms[:: access.registers]
    e.each(lambda to, offset, *mask: call(f"&{to}", at.address(offset), *mask), firsts, at.offsets, *at.masks)
    if op.attrs.get("fenced") and e.dialect.scheduling_fence:
        e.line(e.dialect.scheduling_fence)
    if access.size < 4:
        terms = _joined(e, result.name, terms, access.size)
    return from_words(e, terms, result) if result.dtype is bool_ else terms


def _writer(e: Emitter, op: Op, access: Access) -> str:
    if op.name != "atomic_global":
        return e.dialect.store(e, access)
    if e.dialect.vector_add is None:
        raise e.error(f"{e.target} has no atomic on vectors")
    return e.dialect.vector_add(e, op, access)


def _store(e: Emitter, op: Op) -> None:
    at = places(e, op)
    (data,) = at.rest
    access = _access(op, data, at)
    call = e.caller(_writer(e, op, access))
    terms = to_words(e, e[data], bool_) if data.dtype is bool_ else e[data]
    if access.size < 4:
        terms = _lowest(e, terms, access.size, len(at.offsets))
    columns = [terms[register :: access.registers] for register in range(access.registers)]
    e.each(lambda offset, *rest: call(at.address(offset), *rest), at.offsets, *columns, *at.masks)


def _atomic(e: Emitter, op: Op) -> Terms | None:
    if op.attrs["width"] > 1:
        _store(e, op)
        return None
    at = places(e, op)
    dtype, count = at.rest[0].dtype, len(at.offsets)
    kind, bitwise = op.attrs["kind"], op.attrs["kind"] in ("and", "or", "xor")
    integral, half = dtype.is_integer and not dtype.is_narrow, dtype in (float16, bfloat16)
    if not (integral or (dtype is float32 and not bitwise) or (half and kind == "add")):
        raise e.error(f"there is no atomic {kind} of {dtype}")
    call = e.caller(e.dialect.atomic(e, op, op.name.partition("_")[2], dtype))
    columns = [_lowest(e, e[value], dtype.bytes, count) if dtype.is_narrow else e[value] for value in at.rest]

    def update(mask: str, offset: str, *values: str) -> str:
        return ("{}" if mask == "true" else f"{mask} ? {{}} : 0").format(call(at.address(offset), *values))

    if not any(result in e.used for result in op.results):
        e.each(update, at.mask, at.offsets, *columns)
        return None
    old = e.define(op.result.name, ctype(dtype), update, at.mask, at.offsets, *columns)
    return _joined(e, op.result.name, old, dtype.bytes) if dtype.is_narrow else old


HANDLERS: dict[str, Handler] = {
    f"{kind}_{space}": handler
    for kind, handler in (("load", _load), ("store", _store), ("atomic", _atomic))
    for space in ("global", "shared")
} | {"load_cluster": _load}
