"""A file of a model's shapes, as the calls that it asks for."""

from __future__ import annotations

import functools
import inspect
import re
import reprlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pantile.ir.dtypes import DType, bfloat16
from pantile.ops._registry import Entry, entries
from pantile.tools import parsing
from pantile.tools.calls import Call
from pantile.tools.tune import models, sheets, values
from pantile.tools.tune.sheets import Cell, Row

_COLUMNS = {name: name for name in ("m", "n", "k", "operator", "shapes", "dtype", "bias", "backward")}
_COLUMNS |= {"tokens": "m", "numtokens": "m", "outfeatures": "n", "infeatures": "k"}
_COLUMNS |= {"op": "operator", "shape": "shapes", "datatype": "dtype"}
_LABELS = {"", "name", "layer", "model", "note", "notes", "comment", "id"}
_TOTAL = re.compile(r"((grand |sub-?)?totals?|summe|gesamt):?", re.IGNORECASE)
_NEEDED = "m, n and k, or operator and shapes"
_MOST_PROBLEMS = 20


def call_to_tune(
    entry: Entry, shapes: Sequence[str], dtype: DType, backward: bool, options: dict[str, Any] | None = None
) -> Call:
    """An operator's call, unless its shapes leave its work unknown."""
    call = parsing.operator_call(entry, shapes, dtype, options or {}, backward)
    for name in call.zeros:
        raise ValueError(
            f"the work of {entry.name} depends on the values in {name}: give no shapes, which tunes its "
            "benchmarks, or pass real tensors to pt.tune"
        )
    return call


def _call(
    where: str, entry: Entry, shapes: Sequence[Sequence[int]], dtype: DType, backward: bool, options: dict[str, Any]
) -> Call:
    try:
        call = call_to_tune(entry, ["x".join(map(str, shape)) for shape in shapes], dtype, backward, options)
    except ValueError as error:
        raise ValueError(f"{where}: {error}") from None
    return replace(call, where=f"{where}: ")


def _word(heading: str) -> str:
    """A heading without its case, its punctuation, or a remark in brackets. A column's other names give its own."""
    word = re.sub(r"\(.*\)|\[.*\]|[\W_]", "", heading.lower())
    return _COLUMNS.get(word, word)


def _is_header(headings: Sequence[str]) -> bool:
    return any({*needed} <= {*map(_word, headings)} for needed in ("nk", ("operator", "shapes")))


def read(
    file: Path, tokens: Sequence[int], dtype: DType | None = None, backward: bool = False
) -> tuple[list[Call], list[str]]:
    """The file's calls, and notes on what was passed over. `tokens` are the values of m where the file has none.

    `dtype` overrides the file's. Raises ValueError with a line for each bad row.
    """
    text, separator = sheets.text_of(file := models.file_in(file)), ","
    if text.lstrip().startswith(("{", "[")) or (text.strip() and file.suffix.lower() in (".json", ".jsonl")):
        if models.is_configuration(document := sheets.read_json(file, text)):
            if not tokens:
                raise ValueError(f"{file} describes a model: say how many tokens a call has, as in --tokens 1,16,4096")
            (layers, notes), own = models.linears(document), models.dtype(document)
            make = functools.partial(_call, str(file), entries(["linear"])[0])
            return [make(_linear(m, *x), dtype or own or bfloat16, backward, {}) for m in tokens for x in layers], notes
        rows = list(_json_rows(document))
    else:
        rows, separator = sheets.read_csv(file, text, _is_header)
        if text.strip() and not separator:
            raise ValueError(f"{file} has no header: a line must name the columns {_NEEDED}")
    mark = values.decimal_mark((x for _, row in rows for name, x in row if _word(name) in ("m", "n", "k")), separator)
    calls, problems, notes = [], [], []
    for row in rows:
        try:
            calls += _calls(row, tokens, dtype, backward, mark, notes)
        except ValueError as error:
            problems.append(str(error))
    if problems or not calls:
        raise ValueError(listed(problems) or f"{file} holds no shapes")
    if tokens and all(any(_word(name) in ("m", "shapes") and x.text for name, x in row) for _, row in rows):
        notes.append("the file gives every m, so --tokens is not used")
    return calls, [note if note.startswith(str(file)) else f"{file}: {note}" for note in dict.fromkeys(notes)]


def listed(problems: Sequence[str]) -> str:
    more = len(problems) - _MOST_PROBLEMS
    return "\n".join([*problems[:_MOST_PROBLEMS], *[f"and {more} more"] * (more > 0)])


def _linear(m: int, n: int, k: int, bias: bool) -> list[tuple[int, ...]]:
    return [(m, k), (n, k), (n,)][: 2 + bias]


def _holds_rows(value: Any) -> bool:
    return isinstance(value, dict) or (isinstance(value, list) and all(map(_holds_rows, value)))


def _json_rows(cell: Cell) -> Iterator[Row]:
    """A row is an object. Lists hold rows, and so do objects that are none themselves, as in {"shapes": [...]}."""
    value = cell.value
    if isinstance(value, dict) and any(_word(key) in _COLUMNS and not _holds_rows(value[key]) for key in value):
        yield cell.where, [(key, cell.member(key)) for key in value]
    elif isinstance(value, list) and any(isinstance(each, list | dict) for each in value or [[]]):
        yield from (row for i in range(len(value)) for row in _json_rows(cell.member(i)))
    elif isinstance(value, dict) and (keys := [key for key in value if _holds_rows(value[key])]):
        yield from (row for key in keys for row in _json_rows(cell.member(key)))
    else:
        raise cell.error(f"expected an object with {_NEEDED}, got {reprlib.repr(value)}")


def _calls(
    row: Row, tokens: Sequence[int], dtype: DType | None, backward: bool, mark: str | None, notes: list[str]
) -> list[Call]:
    where, cells = row[0], dict[str, Cell]()
    if any(_TOTAL.fullmatch(cell.text) for _, cell in row[1]):
        notes.append(f"{where}: a row of totals is not used")
        return []
    for heading, cell in row[1]:
        if cells.setdefault(name := _word(heading), cell).text != cell.text and name in _COLUMNS:
            raise cell.error(f"{name} is given twice")
    given = {name: cell for name, cell in cells.items() if cell.text}
    if "shapes" in given and "operator" not in given:
        raise cells.get("operator", given["shapes"]).error("a row with shapes must name its operator")
    operator = given["operator"].text.lower().rpartition(".")[2] if "operator" in given else "linear"
    try:
        (entry,) = entries([operator])
    except ValueError as error:
        raise given["operator"].error(str(error)) from None
    parameters = inspect.signature(entry.function).parameters
    named, options = {_word(name): each for name, each in parameters.items() if each.default is not each.empty}, {}
    for heading, cell in ((name, x) for name, x in row[1] if x.text and _word(name) not in (*_COLUMNS, *_LABELS)):
        if (parameter := named.get(_word(heading))) is None:
            notes.append(f"the column {heading!r} is not used")
        elif (value := values.flag(cell) if type(parameter.default) is bool else values.option(cell, mark)) is not None:
            options[parameter.name] = value
    own = values.dtype(given["dtype"]) if "dtype" in given else bfloat16
    dtype, backward = dtype or own, ("backward" in given and values.flag(given["backward"])) or backward
    bias = "bias" in given and values.flag(given["bias"])
    if bias and (operator != "linear" or "shapes" in given):
        raise given["bias"].error("bias goes with linear's m, n and k: with shapes, list the bias's own")
    if "shapes" in given:
        for name in sorted(given.keys() & {"m", "n", "k"}):
            raise given[name].error("a row takes shapes, or m, n and k, but not both")
        return [_call(where, entry, values.shapes(given["shapes"]), dtype, backward, options)]
    if operator not in ("linear", "matmul"):
        raise given["operator"].error(f"{operator} needs shapes, as in 8x4096 4096: m, n and k are for GEMMs")
    if missing := [name for name in "mnk" if name not in cells and (name != "m" or not tokens)]:
        hint = ", and --tokens is not given" * (missing == ["m"])
        raise ValueError(f"{where}: {' and '.join(missing)} {'are' if missing[1:] else 'is'} missing{hint}")
    if "m" in given or not tokens:
        many = range(len(cells["m"].value)) if isinstance(cells["m"].value, list) else ()
        tokens = [values.size(cell, mark) for cell in [*map(cells["m"].member, many)] or [cells["m"]]]
    n, k = (values.size(cells[name], mark) for name in "nk")
    calls = [_linear(m, n, k, bias) if operator == "linear" else [(m, k), (k, n)] for m in tokens]
    return [_call(where, entry, shapes, dtype, backward, options) for shapes in calls]
