"""A file of a model's shapes, as the calls that it asks for."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pantile.ir.dtypes import DType
from pantile.ops._registry import entries
from pantile.tuning import models, sheets, values
from pantile.tuning.sheets import Cell, Row

_SPELLINGS = {
    "m": ("m", "tokens", "num_tokens"),
    "n": ("n", "out_features"),
    "k": ("k", "in_features"),
    "operator": ("operator", "op"),
    "shapes": ("shapes", "shape"),
    "dtype": ("dtype", "data_type"),
    "bias": ("bias",),
    "backward": ("backward",),
}
_COLUMNS = {word.replace("_", ""): name for name, words in _SPELLINGS.items() for word in words}
_LABELS = {"", "name", "layer", "model", "note", "notes", "comment", "id"}
_TOTAL = re.compile(r"((grand |sub-?)?totals?|summe|gesamt):?", re.IGNORECASE)
_NEEDED = "m, n and k, or operator and shapes"
_MOST_PROBLEMS = 20


@dataclass(frozen=True)
class Request:
    """One call. A dtype or `backward` of None leaves it to the command line."""

    where: str
    operator: str
    shapes: Sequence[tuple[int, ...]]
    dtype: DType | None = None
    backward: bool | None = None
    options: dict[str, Any] = field(default_factory=dict)


def _word(heading: str) -> str:
    """A heading without its case, its punctuation, or a remark in brackets."""
    return re.sub(r"\(.*\)|\[.*\]|[\W_]", "", heading.lower())


def _is_header(headings: Sequence[str]) -> bool:
    names = {_COLUMNS.get(_word(heading)) for heading in headings}
    return {"n", "k"} <= names or {"operator", "shapes"} <= names


def read(file: Path, tokens: Sequence[int]) -> tuple[list[Request], list[str]]:
    """The file's calls, and notes on what was passed over. `tokens` are the values of m where the file has none.

    Raises ValueError with a line for each bad row.
    """
    text, separator = sheets.text_of(file), ","
    if sheets.is_json(file, text):
        found = sheets.read_json(file, text)
        if len(found) == 1 and (config := models.find(found[0])) is not None:
            if not tokens:
                raise ValueError(f"{file} describes a model: say how many tokens a call has, as in --tokens 1,16,4096")
            layers, dtype, notes = models.linears(config)
            made = [(m, layer) for m in tokens for layer in layers]
            return [Request(str(file), "linear", _linear(m, *layer), dtype) for m, layer in made], notes
        rows = [row for cell in found for row in _json_rows(cell)]
    elif (table := sheets.read_csv(file, text, _is_header)) is not None:
        rows, separator = table
    elif text.strip():
        raise ValueError(f"{file} has no header: a line must name the columns {_NEEDED}")
    else:
        rows = []
    sizes = [cell for row in rows for heading, cell in row.cells if _COLUMNS.get(_word(heading)) in ("m", "n", "k")]
    reader, requests, problems = _Reader(file, tokens, values.decimal_mark(sizes, separator)), [], []
    for row in rows:
        try:
            requests += reader.requests(row)
        except ValueError as error:
            problems.append(str(error))
    if problems:
        raise ValueError(listed(problems))
    if not requests:
        raise ValueError(f"{file} holds no shapes")
    notes = list(reader.notes)
    return requests, notes + [f"{file} gives every m, so --tokens is not used"] * (
        bool(tokens) and not reader.took_tokens
    )


def listed(problems: Sequence[str]) -> str:
    more = len(problems) - _MOST_PROBLEMS
    return "\n".join([*problems[:_MOST_PROBLEMS], *[f"and {more} more"] * (more > 0)])


def _linear(m: int, n: int, k: int, bias: bool) -> list[tuple[int, ...]]:
    return [(m, k), (n, k), (n,)][: 2 + bias]


def _json_rows(cell: Cell) -> Iterator[Row]:
    """A row is an object. Lists hold rows, and so do objects that are none themselves, as in {"shapes": [...]}."""
    if isinstance(cell.value, dict) and any(_is_row_member(*member) for member in cell.value.items()):
        yield Row([*cell.value.items()], cell.where)
    elif isinstance(cell.value, dict) and (
        inner := [x for x in cell.value.values() if isinstance(x.value, list | dict)]
    ):
        for item in inner:
            if isinstance(item.value, dict) or any(isinstance(x.value, list | dict) for x in item.value):
                yield from _json_rows(item)
    elif isinstance(cell.value, list) and all(isinstance(item.value, list | dict) for item in cell.value):
        for item in cell.value:
            yield from _json_rows(item)
    else:
        raise cell.error(f"expected an object with {_NEEDED}, got {values.shown(cell)}")


def _is_row_member(key: str, cell: Cell) -> bool:
    holds_objects = isinstance(cell.value, list) and any(isinstance(item.value, dict) for item in cell.value)
    return _word(key) in _COLUMNS and not holds_objects and not isinstance(cell.value, dict) and cell.value != []


@dataclass
class _Reader:
    file: Path
    tokens: Sequence[int]
    mark: str | None
    took_tokens: bool = False
    notes: dict[str, None] = field(default_factory=dict)

    def requests(self, row: Row) -> list[Request]:
        if any(isinstance(cell.value, str) and _TOTAL.fullmatch(cell.value) for _, cell in row.cells):
            self.notes[f"{row.where}: a row of totals is not used"] = None
            return []
        cells: dict[str, Cell] = {}
        others = []
        for heading, cell in row.cells:
            name = _COLUMNS.get(_word(heading))
            if heading == sheets.SURPLUS:
                raise cell.error("the row has more cells than the header: a number with commas in it needs quotes")
            if isinstance(cell.value, list) and name not in ("m", "shapes") and name is not None:
                raise cell.error(f"{heading} takes one value, got a list")
            if name is None:
                others.append((heading, cell))
            elif cells.setdefault(name, cell) is not cell and cells[name].value != cell.value:
                raise cell.error(f"{name} is given twice")
        given = {name: cell for name, cell in cells.items() if not cell.is_blank}
        if "shapes" in given and "operator" not in given:
            raise cells.get("operator", given["shapes"]).error("a row with shapes must name its operator")
        operator = str(given["operator"].value).lower().rpartition(".")[2] if "operator" in given else "linear"
        try:
            (entry,) = entries([operator])
        except ValueError as error:
            raise given["operator"].error(str(error)) from None
        dtype = values.dtype(given["dtype"]) if "dtype" in given else None
        backward = values.flag(given["backward"]) if "backward" in given else None
        options = self._options(entry.function, others)
        calls = self._shapes(row, operator, cells, given)
        return [Request(row.where, operator, shapes, dtype, backward, options) for shapes in calls]

    def _shapes(
        self, row: Row, operator: str, cells: dict[str, Cell], given: dict[str, Cell]
    ) -> list[list[tuple[int, ...]]]:
        bias = "bias" in given and values.flag(given["bias"])
        if bias and (operator != "linear" or "shapes" in given):
            raise given["bias"].error("bias goes with linear's m, n and k: with shapes, list the bias's own")
        if "shapes" in given:
            if mixed := [given[name] for name in "mnk" if name in given]:
                raise mixed[0].error("a row takes shapes, or m, n and k, but not both")
            return [values.shapes(given["shapes"])]
        if operator not in ("linear", "matmul"):
            raise given["operator"].error(f"{operator} needs shapes, as in 8x4096 4096: m, n and k are for products")
        if missing := [name for name in "mnk" if name not in cells and (name != "m" or not self.tokens)]:
            hint = ", and --tokens is not given" * (missing == ["m"])
            raise ValueError(f"{row.where}: {' and '.join(missing)} {'are' if missing[1:] else 'is'} missing{hint}")
        if "m" in given or not self.tokens:
            counts = cells["m"].value if isinstance(cells["m"].value, list) and cells["m"].value else [cells["m"]]
            ms: Sequence[int] = [values.size(cell, self.mark) for cell in counts]
        else:
            ms, self.took_tokens = self.tokens, True
        n, k = (values.size(cells[name], self.mark) for name in "nk")
        return [_linear(m, n, k, bias) if operator == "linear" else [(m, k), (k, n)] for m in ms]

    def _options(self, function: Any, cells: Sequence[tuple[str, Cell]]) -> dict[str, Any]:
        """Columns that are named after the operator's own options."""
        parameters = {_word(name): each for name, each in inspect.signature(function).parameters.items()}
        options: dict[str, Any] = {}
        for heading, cell in cells:
            if cell.is_blank or _word(heading) in _LABELS:
                continue
            if (parameter := parameters.get(_word(heading))) is None or parameter.default is parameter.empty:
                self.notes[f"{self.file}: the column {heading!r} is not used"] = None
            elif isinstance(parameter.default, bool):
                options[parameter.name] = values.flag(cell)
            elif (value := _option(cell)) is not None:
                options[parameter.name] = value
        return options


def _option(cell: Cell) -> Any:
    if isinstance(cell.value, list):
        return tuple(map(_option, cell.value))
    if not isinstance(cell.value, str):
        return cell.value
    try:
        number = float(cell.value)
    except ValueError:
        return None if cell.value.lower() in ("none", "null", "-") else cell.value.lower()
    return int(number) if number.is_integer() else number
