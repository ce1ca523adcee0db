"""Constants, and the ops that move or convert elements: all that must know how narrow types are packed."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from pantile.backends.codegen.emitter import Emitter, Handler, ctype
from pantile.backends.codegen.writer import Term, Terms, integer
from pantile.ir.core import Op, Value
from pantile.ir.dtypes import DType, bfloat16, bool_, float4_e2m1fn, float32, int32, limits, uint8

Byte = tuple[Term, int]
"""A word, and a position in it."""


def bytes_of(words: Terms, size: int, index: int) -> list[Byte]:
    """Piece `index` of the words, when they are cut into pieces of `size` bytes."""
    return [(words[at // 4], at % 4) for at in range(index * size, (index + 1) * size)]


def gather(e: Emitter, hint: str | None, pieces: Sequence[Byte]) -> list[Term]:
    """Packs bytes into words. One that exists already is reused, and one from n words takes n - 1 permutes."""
    groups = [pieces[at : at + 4] for at in range(0, len(pieces), 4)]
    words = [group[0][0] for group in groups]
    places = [[place if word == group[0][0] else None for word, place in group] for group in groups]
    for at, group in enumerate(groups):
        if all(word.variable is None and word.number is not None for word, _ in group):
            known = bytes((word.number or 0) >> 8 * place & 255 for word, place in group)
            words[at], places[at] = integer(int.from_bytes(known, "little"), "u32"), list(range(len(group)))
    while pending := [at for at, found in enumerate(places) if found != list(range(len(found)))]:
        others, selectors = [], []
        for at in pending:
            group, found = groups[at], places[at]
            other = group[found.index(None)][0] if None in found else words[at]
            picks = [4 + p if f is None and word == other else f for (word, p), f in zip(group, found, strict=True)]
            others.append(other)
            selectors.append(integer(sum((pick or 0) << 4 * place for place, pick in enumerate(picks))))
            places[at] = [None if pick is None else place for place, pick in enumerate(picks)]
        merged = e.define(hint, "u32", e.caller("permute"), [words[at] for at in pending], others, selectors)
        for at, word in zip(pending, merged, strict=True):
            words[at] = word
    return words


def pick(e: Emitter, hint: str | None, sources: Sequence[Value], indices: Sequence[int]) -> list[Term]:
    """Registers that hold those elements of the sources laid end to end."""
    dtype = sources[0].dtype
    if not dtype.is_narrow:
        terms = [term for source in sources for term in e[source]]
        return [terms[index] for index in indices]
    elements = [bytes_of(e[source], dtype.bytes, at) for source in sources for at in range(source.type.count)]
    return gather(e, hint, [byte for index in indices for byte in elements[index]])


def spread(e: Emitter, value: Value, count: int) -> Terms:
    """The registers of an operand that is broadcast to `count` elements."""
    return e[value] if value.type.count == count else pick(e, value.name, [value], [0] * count)


def to_words(e: Emitter, terms: Terms, dtype: DType) -> Terms:
    """The same bytes, in `u32` registers."""
    if dtype is bool_:
        return convert(e, None, terms, len(terms), bool_, uint8)
    if dtype.bytes == 8:
        halves = [term for term in terms for _ in range(2)], [integer(0), integer(32)] * len(terms)
        return e.define(None, "u32", "(u32)({} >> {})".format, *halves)
    if ctype(dtype) == "u32":
        return terms
    return e.define(None, "u32", e.caller("as_bits") if dtype is float32 else "(u32){}".format, terms)


def from_words(e: Emitter, words: Terms, result: Value) -> Terms:
    dtype, kind = result.dtype, ctype(result.dtype)
    if dtype is bool_:
        return convert(e, result.name, words, result.type.count, uint8, bool_)
    if dtype.bytes == 8:
        return e.define(result.name, kind, f"({kind})({{}} | (u64){{}} << 32)".format, words[::2], words[1::2])
    if kind == "u32":
        return words
    return e.define(result.name, kind, e.caller("as_float") if dtype is float32 else "(int){}".format, words)


def fragments(e: Emitter, words: Terms, value: Value, starts: list[int], registers: int) -> list[Terms]:
    """A column for each register of the fragments that start at those elements."""
    if any(start * value.dtype.bytes % 4 for start in starts):
        raise e.error("a matrix fragment must start on a whole register")
    return [[words[start * value.dtype.bytes // 4 + at] for start in starts] for at in range(registers)]


def convert(e: Emitter, hint: str | None, terms: Terms, count: int, source: DType, target: DType) -> Terms:
    """`dtypes.convert` of `count` elements. Narrow types pass through float32 or int32."""
    if source is target:
        return terms
    if source is float4_e2m1fn and target is bfloat16:
        pairs = range(-(-count // 2))
        columns = [terms[at // 2] for at in pairs], [integer(at % 2) for at in pairs]
        return e.define(hint, "u32", e.caller("widen_float4"), *columns)
    if source.is_narrow:
        wide, lanes = (float32 if source.is_float else int32), 4 // source.bytes
        columns = [terms[at // lanes] for at in range(count)], [integer(at % lanes) for at in range(count)]
        terms = e.define(hint, ctype(wide), e.caller(f"unpack_{source}"), *columns)
        return convert(e, hint, terms, count, wide, target)
    if not target.is_narrow:
        return e.define(hint, ctype(target), _wide_cast(e, source, target), terms)
    terms = convert(e, None, terms, count, source, float32 if target.is_float else int32)
    if source.is_float and target.is_integer:
        bounds = [[integer(limit)] for limit in limits(target)]
        terms = e.define(None, "int", e.caller("clamp"), terms, *bounds)
    lanes = 4 // target.bytes
    padded = [*terms, *[terms[-1]] * (-count % lanes)]
    packer = e.caller(f"pack_{target}" if target.is_float else f"pack_int{target.bits}")
    return e.define(hint, "u32", packer, *(padded[lane::lanes] for lane in range(lanes)))


def _wide_cast(e: Emitter, source: DType, target: DType) -> Callable[..., str]:
    if target is bool_:
        return "{} != 0".format
    if source.is_float:
        return e.caller(f"truncate_to_{target}")
    return f"({ctype(target)}){{}}".format


def _float(e: Emitter, number: float) -> Term:
    exact = np.float32(number)
    if not math.isfinite(number):
        return Term(e.caller("as_float")(f"{int(exact.view(np.uint32)):#x}u"), "float")
    text = str(exact) if np.float32(float(str(exact))) == exact else repr(float(exact))
    return Term(f"({text}f)" if text.startswith("-") else f"{text}f", "float")


def _constant(e: Emitter, op: Op) -> Terms:
    value, dtype = op.attrs["value"], op.result.dtype
    numbers = value if isinstance(value, tuple) else (value,)
    if dtype.is_narrow:
        data = np.array(numbers, np.float32 if dtype.is_float else np.int32).astype(dtype.numpy).tobytes()
        return [integer(int.from_bytes(data[at : at + 4], "little"), "u32") for at in range(0, len(data), 4)]
    if dtype is bool_:
        return [Term("true" if number else "false", "bool") for number in numbers]
    return [_float(e, number) if dtype.is_float else integer(int(number), ctype(dtype)) for number in numbers]


def _take(e: Emitter, op: Op) -> Terms:
    return pick(e, op.result.name, op.operands, op.attrs["indices"])


def _cast(e: Emitter, op: Op) -> Terms:
    (x,), count = op.operands, op.result.type.count
    return convert(e, op.result.name, spread(e, x, count), count, x.dtype, op.result.dtype)


def _reinterpret(e: Emitter, op: Op) -> Terms:
    (x,) = op.operands
    terms = spread(e, x, op.result.type.count) if op.name == "bitcast" else e[x]
    return from_words(e, to_words(e, terms, x.dtype), op.result)


def _where(e: Emitter, op: Op) -> Terms:
    result, select = op.result, e.caller("select")
    conditions, a, b = (spread(e, value, result.type.count) for value in op.operands)
    if not result.dtype.is_narrow:
        return e.define(result.name, ctype(result.dtype), select, conditions, a, b)
    # Whole words are selected, once for each condition that their elements have, and the elements picked from those.
    size = result.dtype.bytes
    rows = [(condition, a[at * size // 4], b[at * size // 4]) for at, condition in enumerate(conditions)]
    distinct = list(dict.fromkeys(rows))
    chosen = dict(zip(distinct, e.define(result.name, "u32", select, *zip(*distinct, strict=True)), strict=True))
    return gather(e, result.name, [(chosen[rows[at // size]], at % 4) for at in range(len(rows) * size)])


HANDLERS: dict[str, Handler] = {
    "constant": _constant,
    "take": _take,
    "cast": _cast,
    "bitcast": _reinterpret,
    "repack": _reinterpret,
    "where": _where,
}
