"""Helper functions made of one inline PTX statement."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence

from pantile.backends.codegen.emitter import Emitter

_CONSTRAINTS = {"u16": "h", "int": "r", "u32": "r", "float": "f", "i64": "l", "u64": "l"}
_WIDTH = 116
_Results = tuple[str, int, str]  # a C type, a count and a mode


def operand(ctype: str, text: str, mode: str = "") -> str:
    """An operand of `asm`. `mode` is "=" for a result, and "+" for one that is also read."""
    if ctype == "bool":
        return f'"r"((int){text})'
    if ctype.endswith("&"):
        return f'"l"(&{text})'
    return f'"{mode}{"l" if ctype.endswith("*") else _CONSTRAINTS[ctype]}"({text})'


def numbered(first: int, count: int) -> str:
    """A vector operand: `{%0, %1}`."""
    return "{" + ", ".join(f"%{number}" for number in range(first, first + count)) + "}"


def _split(parameters: Sequence[str]) -> list[list[str]]:
    return [parameter.rsplit(" ", 1) for parameter in parameters]


def pure(name: str, result: str, parameters: Sequence[str], text: str) -> str:
    """A function of its parameters alone, which are %1 and so on. %0 is its result."""
    inputs = ", ".join(operand(*pair) for pair in _split(parameters))
    statement = f'asm("{text}" : {operand(result, "r", "=")} : {inputs});'
    return f"DEVICE {result} {name}({', '.join(parameters)}) {{\n  {result} r;\n  {statement}\n  return r;\n}}"


def ordered(e: Emitter, name: str, parameters: Sequence[str], text: str, results: _Results | None = None) -> str:
    """Defines and names a helper of one statement, which keeps its place among all others of its kind.

    `results` are reached through a first parameter, and numbered first.
    """
    inputs, outputs = ", ".join(operand(*pair) for pair in _split(parameters)), ""
    if results:
        ctype, count, mode = results
        outputs = ", ".join(operand(ctype, f"r[{at}]", mode) for at in range(count))
        parameters = [f"{ctype}* r", *parameters]
    pieces = textwrap.wrap(text, _WIDTH - 16, drop_whitespace=False, break_long_words=False, break_on_hyphens=False)
    tail = f': {outputs} : {inputs} : "memory"'
    lines = [*(f'"{piece}"' for piece in pieces), *textwrap.wrap(" ".join(tail.split()), _WIDTH - 6)]
    joined = " ".join(lines) if sum(map(len, lines)) < _WIDTH - 16 else "\n      ".join(lines)
    return e.helper(name, f"DEVICE void {name}({', '.join(parameters)}) {{\n  asm volatile({joined});\n}}")
