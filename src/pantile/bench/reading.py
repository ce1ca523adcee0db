"""Checks each value of a results file against the annotation of the field that it fills."""

from __future__ import annotations

import os
import reprlib
import sys
from dataclasses import MISSING, dataclass, field, fields, is_dataclass
from functools import cache
from types import UnionType
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

from pantile.runtime.versioned import Document, FileError

T = TypeVar("T")

_KINDS = {str: "text", int: "a whole number", float: "a number", bool: "true or false", list: "a list"}
_ANY_NUMBER = ("loss", "differences")  # a wrong result can make these NaN. All else is a time, a size or a rate


@dataclass
class _Card:
    name: str
    multiprocessors: int | None = None
    target: str | None = None


@dataclass
class _Machine:
    """The parts of a machine's description that are read. It stays plain data."""

    gpus: list[_Card] = field(default_factory=list)
    packages: dict[str, str | None] = field(default_factory=dict)
    builds: dict[str, str | None] = field(default_factory=dict)
    targets: dict[str, dict[str, str | None]] = field(default_factory=dict)


def checked(kind: type[T], data: Document, path: str | os.PathLike[str]) -> T:
    """The file's data as the dataclass `kind`. Keys that have no field are derived, or were added later."""
    try:
        made: T = _built(kind, data, "")
        _built(_Machine, data["machine"], "machine")
        for number, sitting in enumerate(data.get("resumed", ())):
            _built(_Machine, sitting["machine"], f"resumed[{number}].machine")
        for number, row in enumerate(data["rows"]):
            if not (row.get("seconds") or row.get("error")):
                raise FileError(f"rows[{number}] has neither seconds nor an error")
            if row["bound"] not in ("memory", "compute"):
                raise FileError(f'rows[{number}].bound must be "memory" or "compute", got {reprlib.repr(row["bound"])}')
    except FileError as error:
        raise FileError(f"{path} is damaged: {error}") from None
    return made


_annotations = cache(get_type_hints)


def _built(kind: Any, value: Any, where: str, any_number: bool = False) -> Any:
    origin, parts = get_origin(kind), get_args(kind)
    if kind is Any:
        return value
    if origin is UnionType:  # only ever with None
        return None if value is None else _built(parts[0], value, where, any_number)
    plain = dict if is_dataclass(kind) else origin or kind
    if plain is int and type(value) is float and value.is_integer():
        value = int(value)
    if type(value) is not plain and (plain, type(value)) != (float, int):
        raise FileError(f"{where} must be {_KINDS.get(plain, 'an object')}, got {reprlib.repr(value)}")
    if plain in (int, float) and not (any_number or 0 <= value <= sys.float_info.max):
        raise FileError(f"{where} must be finite and not negative, got {reprlib.repr(value)}")
    if origin is list:
        return [_built(parts[0], item, f"{where}[{number}]") for number, item in enumerate(value)]
    if origin is dict:
        return {key: _built(parts[1], item, f"{where}[{key!r}]", any_number) for key, item in value.items()}
    return _record(kind, value, where) if is_dataclass(kind) else value


def _record(kind: Any, value: dict[str, Any], where: str) -> Any:
    given = {}
    for each in (each for each in fields(kind) if each.init):
        place = f"{where}.{each.name}".lstrip(".")
        if each.name in value:
            given[each.name] = _built(_annotations(kind)[each.name], value[each.name], place, each.name in _ANY_NUMBER)
        elif each.default is MISSING and each.default_factory is MISSING:
            raise FileError(f"{place} is missing")
    return kind(**given)
