"""Turns a lowered program's prints into records in a log, which the host reads after the launch.

The vendors' own printf would need a library on AMD, would stop ptxas overlapping wgmma, and
writes to C's output, which a notebook does not show. A record is the message's number, the block, the thread, and each
operand in 32-bit words, padded to a whole 16 bytes. A thread claims its place by adding to a count, which goes on
rising when the log is full.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pantile.ir.core import Op, Type, Value
from pantile.ir.dtypes import BY_NAME, DType, float32, int32, int64, uint32
from pantile.ir.messages import Assembler, Field, Message
from pantile.ir.program import Program
from pantile.ir.rewrite import Rewriter, with_vectors

LOG, COUNT = "$log", "$logged"
WORDS = 1 << 22
"""The size of the log."""

_HEAD, _WIDTH = 3, 4


def messages(program: Program) -> list[Message]:
    return [op.attrs["message"] for op in program.body.walk() if op.name == "print"]


def _widened(dtype: DType) -> DType:
    return dtype if dtype.bytes >= 4 else float32 if dtype.is_float else int32


def _words(field: Field) -> int:
    return field.count * _widened(BY_NAME[field.dtype]).bytes // 4


def _length(message: Message) -> int:
    return -(-(_HEAD + sum(map(_words, message.operands))) // _WIDTH) * _WIDTH


def _room(known: Sequence[Message]) -> int:
    """A record is written if it starts before this."""
    return WORDS - max(map(_length, known))


def through_memory(lowered: Program) -> Program:
    """The program with no `print`. It then takes `LOG`, and `COUNT`, which must start as zero."""
    known = messages(lowered)
    if not known:
        return lowered
    b = Rewriter(with_vectors(lowered, {LOG: (uint32, WORDS), COUNT: (int64, 1)}))
    numbers = {op: number for number, op in enumerate(op for op in b.program.body.walk() if op.name == "print")}
    room = _room(known)
    for op in b.before_each(b.program.body, ["print"]):
        op.name, op.operands = "store_global", _record(b, op, numbers[op], room)
        op.attrs = {"tensor": LOG, "width": _WIDTH, "cache": None}
    return b.program


def _record(b: Rewriter, op: Op, number: int, room: int) -> list[Value]:
    """Claims a print's place in the log, and gives the operands of the store to it."""
    length, zero = _length(op.attrs["message"]), b.constant(0, int64)
    head = [b.constant(number), *(b.value(name, (), Type(int32)) for name in ("block_id", "thread_id"))]
    words = [_as_words(b, value) for value in (*head, *op.operands)]
    given = sum(value.type.count for value in words)
    data = b.take(words, [min(at, given - 1) for at in range(length)])
    claim = [zero, zero, b.constant(True), b.constant(length, int64)]
    manner = {"kind": "add", "order": "relaxed", "scope": "device"}
    start = b.value("atomic_global", claim, Type(int64), tensor=COUNT, width=1, **manner)
    return [start, b.constant(range(0, length, _WIDTH), int64), b.apply("lt", start, room), data]


def _as_words(b: Rewriter, value: Value) -> Value:
    wide = b.cast(value, _widened(value.dtype))
    if wide.dtype.bytes == 8:
        return b.value("repack", [wide], Type.of(uint32, 2 * wide.type.count))
    return wide if wide.dtype is uint32 else b.apply("bitcast", wide, dtype=uint32)


def read(name: str, known: Sequence[Message], log: NDArray[np.uint32], count: int) -> str:
    """The text of a launch's log, in the order of the grid. `count` may be more than the log has."""
    assembler, at = Assembler(), 0
    found: list[tuple[list[int], str]] = []
    forms = [(message, message.operands, _length(message)) for message in known]
    stop = min(count, _room(known))
    while at < stop:
        number, block, thread = log[at : at + _HEAD].tolist()
        message, fields, length = forms[number]
        found += assembler.add(message, block, thread, [*_operands(fields, log[at + _HEAD : at + length])])
        at += length
    text = "".join(text for _, text in sorted(found, key=lambda each: each[0]))
    if at < count:
        text += (
            f"{name}: {1 - at / count:.0%} of the output is lost, as a launch prints {4 * WORDS >> 20} MiB at most\n"
        )
    return text


def _operands(fields: Sequence[Field], words: NDArray[np.uint32]) -> Iterator[NDArray[Any]]:
    for field in fields:
        own, words = words[: _words(field)], words[_words(field) :]
        yield own.view(_widened(BY_NAME[field.dtype]).numpy)
