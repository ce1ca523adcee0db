"""The parts that every vendor shares of the ops that each spells in its own way."""

from __future__ import annotations

import json
from collections.abc import Callable

from pantile.backends.codegen.emitter import Emitter, ctype
from pantile.backends.codegen.packing import fragments, to_words
from pantile.backends.codegen.writer import Terms
from pantile.ir.core import Op
from pantile.targets.instructions import MatrixInstruction


def shared_offset(e: Emitter, op: Op) -> int:
    buffer = op.attrs["buffer"]
    if buffer.offset < 0:
        raise e.error(f"the shared buffer {buffer.name} has not been allocated")
    return int(buffer.offset)


def assembly(e: Emitter, op: Op, operand: Callable[[str, str, str], str]) -> None:
    """`operand` writes an operand of `asm` from its C type, its text and its modifiers."""
    for result in op.results:
        e[result] = e.declare(result.name, ctype(result.dtype), 1)
    outputs = ", ".join(operand(ctype(value.dtype), e.scalar(value), "=&") for value in op.results)
    inputs = ", ".join(operand(ctype(value.dtype), e.scalar(value), "") for value in op.operands)
    e.line(f'asm volatile({json.dumps(op.attrs["text"])} : {outputs} : {inputs} : "memory");')


def elementwise_assembly(e: Emitter, op: Op, operand: Callable[[str, str, str], str]) -> Terms:
    """It is not volatile, so the vendor's compiler merges the copies that are made for several results."""
    ((_, text),), inputs = op.attrs["texts"], op.operands[1:]
    results = [e.declare(op.result.name, ctype(dtype), op.result.type.count) for dtype in op.attrs["dtypes"]]
    kinds = [ctype(dtype) for dtype in (*op.attrs["dtypes"], *(value.dtype for value in inputs))]

    def statement(*terms: str) -> str:
        outputs = ", ".join(operand(kind, term, "=&") for kind, term in zip(kinds, terms[: len(results)]))
        given = ", ".join(operand(*pair, "") for pair in zip(kinds[len(results) :], terms[len(results) :]))
        return f"asm({json.dumps(text)} : {outputs} : {given})"

    e.each(statement, *results, *(e[value] for value in inputs))
    return results[int(op.attrs["position"])]


def mma_instruction(e: Emitter, op: Op) -> MatrixInstruction:
    for instruction in e.target.mma:
        if instruction.name == op.attrs["instruction"]:
            return instruction
    raise e.error(f"{e.target} has no matrix instruction {op.attrs['instruction']}")


def mma_steps(e: Emitter, op: Op, helper: str, a_words: int, b_words: int) -> Terms:
    """Calls `helper(accumulator*, a's words..., b's words...)` for each step."""
    a, b, acc = op.operands
    outputs, rows, columns = (list(each) for each in zip(*op.attrs["steps"], strict=True))
    inputs = fragments(e, to_words(e, e[a], a.dtype), a, rows, a_words)
    inputs += fragments(e, to_words(e, e[b], b.dtype), b, columns, b_words)
    result, call = e.copy(op.result.name or acc.name, e[acc]), e.caller(helper)
    e.each(lambda to, *words: call(f"&{to}", *words), [result[at] for at in outputs], *inputs)
    return result
