"""Reads CSV and JSON as people and spreadsheets save them, into cells that know their place in the file."""

from __future__ import annotations

import codecs
import csv
import io
import json
import re
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f\u2060\x1a"))
_GAP = re.compile(r"[\s,:]*")


class Cell(NamedTuple):
    """A value, and the words that find it. JSON's lists and objects hold cells in turn."""

    value: Any
    where: str

    @property
    def is_blank(self) -> bool:
        return self.value is None or self.value == ""

    def error(self, problem: str) -> ValueError:
        return ValueError(f"{self.where}: {problem}")


class Row(NamedTuple):
    """Cells with their headings, as written. A cell under no heading has an empty one."""

    cells: list[tuple[str, Cell]]
    where: str


def text_of(file: Path) -> str:
    try:
        data = file.read_bytes()
    except OSError as error:
        raise ValueError(f"{file}: {error.strerror}") from None
    if data.startswith(_WORKBOOKS):
        raise ValueError(f"{file} is a workbook or an archive: save the sheet as CSV")
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8")
    if encoding == "utf-8" and 4 * data.count(0) > len(data):
        encoding = "utf-16-le" if data[1::2].count(0) > data[::2].count(0) else "utf-16-be"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        text = data.decode("cp1252", "replace") if encoding == "utf-8" else "\0"
    if "\0" in text:
        raise ValueError(
            f"{file} is not text, or is damaged (it has a NUL or half a character): save it as CSV or JSON"
        )
    text = re.sub(r"\r+\n|\r", "\n", text.translate(_INVISIBLE))
    return re.sub(r"(?m)^```\w* *$", "", text)  # a fence, pasted with the rest


def tidy(text: str) -> str:
    """Without the odd spaces, wide digits and quoting that come from typing and pasting."""
    text = " ".join(unicodedata.normalize("NFKC", text).split())
    return re.sub(r"""^(?:="(.*)"|"(.*)"|'(.*?)'?)$""", lambda found: found[found.lastindex or 0], text).strip()


def is_json(file: Path, text: str) -> bool:
    return text.lstrip().startswith(("{", "[")) or file.suffix.lower() in (".json", ".jsonl")


def read_json(file: Path, text: str) -> list[Cell]:
    """The file's values: one, or one a line."""
    decoder, found, position = json.JSONDecoder(), [], 0

    def skip(start: int) -> int:
        gap = _GAP.match(text, start)
        return gap.end() if gap else start

    def parse(start: int) -> tuple[Cell, int]:
        """The text is known to be valid here."""
        line, column = text.count("\n", 0, start) + 1, start - text.rfind("\n", 0, start)
        where = f"{file}, line {line}, column {column}"
        if text[start] not in "[{":
            value, end = decoder.raw_decode(text, start)
            return Cell(tidy(value) if isinstance(value, str) else value, where), end
        items, end = [], skip(start + 1)
        while text[end] not in "]}":
            item, end = parse(end)
            items.append(item)
            end = skip(end)
        if text[start] == "[":
            return Cell(items, where), end + 1
        members: dict[str, Cell] = {}
        for key, item in zip(items[::2], items[1::2], strict=True):
            if members.setdefault(key.value, item) is not item and members[key.value].value != item.value:
                raise key.error(f"{key.value!r} is given twice")
        return Cell(members, where), end + 1

    while (position := skip(position)) < len(text):
        try:
            decoder.raw_decode(text, position)
            cell, position = parse(position)
        except json.JSONDecodeError as error:
            raise ValueError(f"{file}, line {error.lineno}, column {error.colno}: not JSON ({error.msg})") from None
        except RecursionError:
            raise ValueError(f"{file} is nested too deeply") from None
        found.append(cell)
    return found


def read_csv(file: Path, text: str, is_header: Callable[[list[str]], bool]) -> tuple[list[Row], str] | None:
    """The rows under the first header, and the separator. None if no separator gives a header.

    Titles above it, comments, blank rows and repeats of the header are passed over.
    """
    found = []
    for separator in ",;\t| ":
        lines = _lines(file, text, separator)
        try:
            header = next((line for line in lines if is_header(line[1])), None)
        except ValueError:
            continue
        if header is not None:
            found.append((header[0], -len(header[1]) if separator != " " else 0, separator, header[1], lines))
    if not found:
        return None
    _, _, separator, headings, lines = min(found, key=lambda each: each[:2])
    rows = []
    for number, values in lines:
        if not is_header(values):
            where, cells = f"{file}, line {number}", []
            for i in range(max(len(values), len(headings))):
                heading, value = (each[i] if i < len(each) else "" for each in (headings, values))
                cell = Cell(value, f"{where}, column {i + 1}" + f" ({heading})" * bool(heading))
                if i >= len(headings) and value:
                    heading = SURPLUS
                cells.append((heading, cell))
            rows.append(Row(cells, where))
        elif [value.lower() for value in values] != [heading.lower() for heading in headings]:
            headings = values  # a second table, pasted under the first
    return rows, separator


SURPLUS = "\0"
"""The heading of a cell beyond the header's last."""


def _lines(file: Path, text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """The records that hold anything, each with the number of its first line."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    number = 1
    try:
        for record in reader:
            values = [tidy(value) for value in record]
            if any("\n" in value and value.count(separator) > 1 for value in record) and text.count('"') % 2:
                raise ValueError(f"{file}, line {number}: a quotation mark is never closed")
            is_rule = all(re.fullmatch("[-:=]*", value) for value in values)
            if not is_rule and not re.match(r"#(?!$| ?of\b)|//", values[0]):
                yield number, values
            number = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"{file}, line {number}: {error}") from None
