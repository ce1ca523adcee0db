"""What a cell of a file of shapes means: a size, a dtype, yes or no, or a list of shapes."""

from __future__ import annotations

import re
from collections.abc import Iterable
from decimal import Decimal

from pantile.ir.dtypes import BY_NAME, DType
from pantile.tuning.sheets import Cell

_LARGEST = 1 << 40
_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "f16": "float16", "half": "float16", "fp32": "float32"}
_DTYPES |= {"f32": "float32", "float": "float32", "i8": "int8", "fp8": "float8_e4m3fn", "e4m3": "float8_e4m3fn"}
_YES = {"true", "yes", "y", "t", "x", "on", "1", "1.0", "1,0", "wahr", "ja", "vrai", "oui"}
_NO = {"false", "no", "n", "f", "-", "off", "0", "0.0", "0,0", "none", "falsch", "nein", "faux", "non"}


def shown(cell: Cell) -> str:
    return (
        "a list" if isinstance(cell.value, list) else "an object" if isinstance(cell.value, dict) else repr(cell.value)
    )


def _readings(text: str) -> dict[str, int]:
    """The whole number that the text is, for each decimal mark under which it is one."""
    found = {}
    for point, comma in (".,", ",."):
        mark = f"[{comma} '_\u2019]"
        whole = rf"\d+|[1-9]\d{{0,2}}(?:{mark}\d{{3}})+|[1-9]\d?(?:{mark}\d\d)+{mark}\d{{3}}"
        if parts := re.fullmatch(rf"\+?({whole})(?:[{point}](\d*))?(?:[eE]\+?(\d\d?))?", text, re.ASCII):
            fraction, exponent = parts[2] or "", int(parts[3] or 0)
            value = Decimal(f"{re.sub(mark, '', parts[1])}.{fraction}e{exponent}")
            if value == int(value) and exponent <= len(fraction):  # 1.43E+04 has lost digits
                found[point] = int(value)
    return found


def decimal_mark(cells: Iterable[Cell], separator: str) -> str | None:
    """The one that the sizes of a file agree on. Where none tells, a file without semicolons has no decimal commas."""
    readings = [_readings(cell.value) for cell in cells if isinstance(cell.value, str)]
    marks = {mark for each in readings if len(each) == 1 for mark in each}
    return marks.pop() if len(marks) == 1 else None if marks or separator == ";" else ""


def size(cell: Cell, mark: str | None = "") -> int:
    """A whole number above zero. `mark` is from `decimal_mark`."""
    value = cell.value
    if isinstance(value, str):
        readings = _readings(value)
        if len(set(readings.values())) > 1 and not mark and (mark is None or "," not in value):
            small, large = sorted(readings.values())
            raise cell.error(f"{value!r} may be {large} or {small}: write it without separators")
        if not readings and re.fullmatch(r"[\d.,]+[eE]\+?\d+", value):
            raise cell.error(f"{value!r} is rounded or not whole: write the size with all its digits")
        value = readings.get(mark or ".", next(iter(readings.values()), None))
    if type(value) is float and value.is_integer():
        value = int(value)
    if type(value) is not int or not 0 < value <= _LARGEST:
        got = "nothing" if cell.is_blank else shown(cell)
        raise cell.error(f"a size must be a whole number from 1 to 2^40, got {got}")
    return value


def dtype(cell: Cell) -> DType:
    name = str(cell.value).lower().removeprefix("torch.").replace(" ", "")
    if (found := BY_NAME.get(_DTYPES.get(name, name))) is None:
        raise cell.error(f"a dtype must be bfloat16, float16, float32 or the like, got {shown(cell)}")
    return found


def flag(cell: Cell) -> bool:
    word = re.sub(r"[.,]0+$", "", str(cell.value).lower())
    if word not in _YES and word not in _NO:
        raise cell.error(f"expected yes or no, got {shown(cell)}")
    return word in _YES


def shapes(cell: Cell) -> list[tuple[int, ...]]:
    """`8x4096 512x4096`, or in JSON also `[[8, 4096], [512, 4096]]`."""
    if isinstance(cell.value, str):
        words = re.split(r"[\s;]+|,\s", re.sub(r"\s*[xX*\u00d7]\s*", "x", cell.value))
        if not all(re.fullmatch(r"[0-9]+(x[0-9]+)*", word) for word in words):
            raise cell.error(f"shapes are written like 8x4096 512x4096, got {shown(cell)}")
        return [tuple(size(Cell(part, cell.where)) for part in word.split("x")) for word in words]
    if not isinstance(cell.value, list):
        return [(size(cell),)]
    found = []
    for item in cell.value:
        if not isinstance(item.value, list | str):
            raise item.error(f"a shape is a list of sizes, as in [[8, 4096], [512, 4096]], got {shown(item)}")
        found += [tuple(map(size, item.value))] if isinstance(item.value, list) else shapes(item)
    return found
