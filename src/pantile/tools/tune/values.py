"""What a cell of a file of shapes means: a number, a dtype, yes or no, or a list of shapes."""

from __future__ import annotations

import re
import reprlib
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

from pantile.ir.dtypes import BY_NAME, DType
from pantile.tools.tune.sheets import Cell

_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "f16": "float16", "half": "float16", "fp32": "float32"}
_DTYPES |= {"f32": "float32", "float": "float32", "i8": "int8", "fp8": "float8_e4m3fn", "e4m3": "float8_e4m3fn"}
_FLAGS = dict.fromkeys(("true", "yes", "y", "t", "x", "on", "1", "wahr", "ja", "vrai", "oui"), True)
_FLAGS |= dict.fromkeys(("false", "no", "n", "f", "-", "off", "0", "none", "falsch", "nein", "faux", "non"), False)


def _readings(cell: Cell, *, whole: bool) -> dict[str, Decimal]:
    """The number that a cell is, for each decimal mark under which it is one."""
    found, text = {}, cell.text.replace("\u2212", "-")
    for point, comma in (".,", ",.") if isinstance(cell.value, str) else ("..",):
        gap = f"[{comma} '_\u2019]" if comma != point else "_"
        digits = rf"\d*|[1-9]\d{{0,2}}(?:{gap}\d{{3}})+(?![eE])|[1-9]\d?(?:{gap}\d\d)+{gap}\d{{3}}"
        if parts := re.fullmatch(rf"([-+]?)(?=.?\d)({digits})(?:[{point}](\d*))?([eE][-+]?\d\d?)?", text, re.ASCII):
            found[point] = Decimal(f"{parts[1]}0{re.sub(gap, '', parts[2])}.{parts[3] or ''}{parts[4] or ''}")
    return {mark: x for mark, x in found.items() if not whole or x == int(x)}


def decimal_mark(sizes: Iterable[Cell], separator: str) -> str | None:
    """The one that a file's sizes agree on. Where none tells, a file without semicolons has no decimal commas."""
    readings = [_readings(cell, whole=True) for cell in sizes if isinstance(cell.value, str)]
    marks = {mark for each in readings if len(each) == 1 for mark in each}
    return marks.pop() if len(marks) == 1 else None if marks or separator == ";" else ""


def _number(cell: Cell, mark: str | None, *, whole: bool) -> Decimal | None:
    readings = _readings(cell, whole=whole)
    if len(set(readings.values())) > 1 and (mark is None or (whole and not mark and "," not in cell.text)):
        large, small = (f"{x.normalize():f}" for x in sorted(readings.values(), key=abs, reverse=True))
        raise cell.error(f"{cell.text!r} may be {large} or {small}: write it without separators, or with more decimals")
    return readings.get(mark or ".", next(iter(readings.values()), None))


def size(cell: Cell, mark: str | None = "") -> int:
    """A whole number above zero. `mark` is from `decimal_mark`."""
    number = _number(cell, mark, whole=True)
    if number is None or not 0 < number <= 1 << 40:
        got = reprlib.repr(cell.value) if cell.text else "nothing"
        raise cell.error(f"a size must be a whole number from 1 to 2^40, got {got}")
    if int(number.as_tuple().exponent) > 0:  # 1.43E+04 has lost digits
        raise cell.error(f"{cell.text!r} is rounded: write the size with all its digits")
    return int(number)


def option(cell: Cell, mark: str | None) -> Any:
    """A number, read as sizes are, or else a word, None, or a tuple of those."""
    if isinstance(cell.value, list):
        return tuple(option(cell.member(i), mark) for i in range(len(cell.value)))
    if not isinstance(cell.value, str):
        return cell.value
    if (number := _number(cell, mark, whole=False)) is not None:
        return int(number) if number == int(number) else float(number)
    word = cell.text.lower()
    return None if word in ("none", "null", "-") else float(word) if word in ("inf", "-inf") else word


def dtype(cell: Cell) -> DType:
    name = cell.text.lower().removeprefix("torch.").replace(" ", "")
    if (found := BY_NAME.get(_DTYPES.get(name, name))) is None:
        raise cell.error(f"a dtype must be bfloat16, float16, float32 or the like, got {reprlib.repr(cell.value)}")
    return found


def flag(cell: Cell) -> bool:
    if (found := _FLAGS.get(re.sub(r"[.,]0+$", "", cell.text.lower()))) is None:
        raise cell.error(f"expected yes or no, got {reprlib.repr(cell.value)}")
    return found


def shapes(cell: Cell) -> list[tuple[int, ...]]:
    """`8x4096 512x4096`, or in JSON also `[[8, 4096], [512, 4096]]`."""
    if isinstance(cell.value, list) and all(isinstance(each, list | str) for each in cell.value):
        text = " ".join("x".join(map(str, each)) if isinstance(each, list) else each for each in cell.value)
        cell = Cell(text, cell.where)
    words = re.split(r"[\s;]+|,\s", re.sub(r"\s*[xX*\u00d7]\s*", "x", cell.text))
    if not all(re.fullmatch(r"\d+(\.0)?(x\d+(\.0)?)*", word) for word in words):
        raise cell.error(f"shapes are written like 8x4096 512x4096, got {reprlib.repr(cell.value)}")
    return [tuple(size(Cell(part, cell.where)) for part in word.split("x")) for word in words]
