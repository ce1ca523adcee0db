"""Reads CSV and JSON as people and spreadsheets save them, into cells that know their place in the file."""

from __future__ import annotations

import csv
import io
import itertools
import json
import re
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple


class Cell(NamedTuple):
    """A value, and the words that find it."""

    value: Any
    where: str

    @property
    def text(self) -> str:
        """Without the odd spaces, wide digits and quoting that come from typing and pasting."""
        text = unicodedata.normalize("NFKC", "" if self.value is None else str(self.value))
        return " ".join(re.sub("[\ufeff\u200b-\u200f\u2060\x1a]", "", text).split()).strip("=\"' ")

    def member(self, key: str | int) -> Cell:
        """A member of a JSON object or list."""
        return Cell(self.value[key], f"{self.where}[{key!r}]")

    def error(self, problem: str) -> ValueError:
        cause = " (the file is damaged, or is not Unicode: save it as UTF-8)" * ("\ufffd" in self.text)
        return ValueError(f"{self.where}: {problem}{cause}")


Row = tuple[str, list[tuple[str, Cell]]]
"""Its place, and its cells with their headings."""


def text_of(file: Path) -> str:
    try:
        data = file.read_bytes()
    except OSError as error:
        raise ValueError(f"{file}: {error.strerror}") from None
    text = data.decode(json.detect_encoding(data), "replace")
    if re.search("[\0-\x08]", text):
        raise ValueError(f"{file} is a workbook or is not text: save it as CSV or JSON")
    return re.sub(r"(?m)^```\w* *$", "", re.sub(r"\r+\n?", "\n", text))  # a fence, pasted with the rest


def read_json(file: Path, text: str) -> Cell:
    """The file's value, or a list of them if it has one a line."""

    def members(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found = dict(pairs)
        for key in (key for key, value in pairs if found[key] is not value and found[key] != value):
            raise ValueError(f"{file}: {key!r} is given twice")
        return found

    if re.match(r"\s*\{.*\}\s*\n\s*\{", text):
        text = "[" + re.sub(r"(?m)\}(?=\s*\n\s*\{)", "},", text) + "]"
    try:
        return Cell(json.loads(text, object_pairs_hook=members), str(file))
    except json.JSONDecodeError as error:
        raise ValueError(f"{file}, line {error.lineno}, column {error.colno}: not JSON ({error.msg})") from None
    except RecursionError:
        raise ValueError(f"{file} is nested too deeply") from None


def read_csv(file: Path, text: str, is_header: Callable[[list[str]], bool]) -> tuple[list[Row], str]:
    """The rows under each header, and the separator: the one that makes a header. Titles and comments are left out."""
    for separator in ",;\t| ":
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        try:
            records = [([], 0), *((record, reader.line_num) for record in reader)]
        except csv.Error as error:
            raise ValueError(f"{file}, line {reader.line_num}: {error}") from None
        rows: list[Row] = []
        header: list[str] = []
        for (_, before), (record, _) in itertools.pairwise(records):
            where, values = f"{file}, line {before + 1}", [Cell(value, "").text for value in record]
            if re.fullmatch("[-:=]*", "".join(values)) or re.match(r"#(?!$| ?of\b)|//", values[0]):
                continue
            if is_header(values):
                header = values
            elif header:
                if text.count('"') % 2 and any("\n" in x and x.count(separator) > 1 for x in record):
                    raise ValueError(f"{where}: a quotation mark is never closed")
                if any(values[len(header) :]):
                    where += f", column {len(header) + 1}"
                    raise ValueError(f"{where}: the row has more cells than the header: is a comma outside quotes?")
                pairs = enumerate(zip(header, [*values, *[""] * len(header)]), 1)
                rows.append((where, [(name, Cell(x, f"{where}, column {i} ({name})")) for i, (name, x) in pairs]))
        if header:
            return rows, separator
    return [], ""
