"""The disk cache of compiled kernels.

An entry is one file, written under a private name and then renamed, so processes share the folder without locks.
A file that fails its checksum counts as absent, and a folder that cannot be written only costs time.
Loading an entry renews its modification time, and writers remove the oldest entries to keep within `limit`.

A traced program's text has no line numbers, so a kernel with line information is filed under its C++, which has.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import json
import os
import re
import struct
import time
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pantile.backends import codegen
from pantile.backends.codegen import Binary, Parameter, Resources, Source, lines
from pantile.ir.dtypes import BY_NAME
from pantile.ir.errors import Location
from pantile.ir.program import GridAxis, Launch, Program, TensorMap
from pantile.ir.schedule import Schedule
from pantile.targets import Target
from pantile.targets.occupancy import Footprint

FORMAT = 1

_MAGIC = b"PANTILE\0"
_HEADER = struct.Struct("<8sI32sQ")  # magic, format, SHA-256 of the rest, bytes of JSON; then the JSON and the image
_ENTRY = re.compile(r"[0-9a-f]{64}\.pantile")
_STORED = re.compile(r"[0-9a-f]{64}\.(pantile|footprint)")
_UNFINISHED = re.compile(r"[0-9a-f]{64}\.(pantile|footprint)\.[0-9a-f]{16}")
_COMPILER = ("ir", "targets", "compiler", "backends")

LIMIT = 1 << 30
"""Bytes, unless `PANTILE_CACHE_SIZE` says otherwise."""

_ABANDONED_SECONDS = 3600
_room: dict[tuple[Path, int], int] = {}  # bytes that this process may add to a folder before it measures it again


@dataclass(frozen=True)
class Entry:
    """A compiled kernel, with all that a launch needs. `extra` is the caller's, and must be JSON data."""

    name: str
    target: str
    source: Source
    binary: Binary
    launch: Launch
    grid: tuple[GridAxis, ...]
    notes: tuple[tuple[str, Location | None], ...] = ()
    extra: Mapping[str, Any] = field(default_factory=dict)

    @staticmethod
    def build(
        lowered: Program, target: Target, extra: Mapping[str, Any] | None = None, *, line_info: bool | None = None
    ) -> Entry:
        """Emits and compiles a lowered program. `line_info` is as for `codegen.emit`."""
        source = codegen.emit(lowered, target, line_info=line_info)
        assert lowered.launch is not None
        named = key(source.text, Schedule(), target) if source.line_info else None
        stored = load(named) if named else None
        binary = stored.binary if stored else codegen.build(source, target)
        grid, notes = tuple(lowered.grid), tuple(lowered.notes)
        entry = Entry(lowered.name, target.name, source, binary, lowered.launch, grid, notes, extra or {})
        if named and not stored:
            _write(named, entry)
        return entry


@dataclass(frozen=True)
class Listing:
    """A file in the cache. `name` and `target` are None when this version cannot read it.

    `modified` is when it was last stored or loaded.
    """

    key: str
    name: str | None
    target: str | None
    bytes: int
    modified: float


def directory() -> Path:
    """`PANTILE_CACHE_DIR`, or else `pantile` in the user's cache folder."""
    if chosen := os.environ.get("PANTILE_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    base = os.environ.get("XDG_CACHE_HOME", "")
    return Path(base if os.path.isabs(base) else os.path.expanduser("~/.cache"), "pantile")


def limit() -> int:
    """The most bytes to keep: `PANTILE_CACHE_SIZE`, such as `500M` or `4GiB`, or else `LIMIT`."""
    if not (text := os.environ.get("PANTILE_CACHE_SIZE", "").strip()):
        return LIMIT
    if not (match := re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]+)?) ?(?:([KMGT])I?)?B?", text.upper())):
        raise ValueError(f"PANTILE_CACHE_SIZE must be a size such as 500M or 4G, got {text!r}")
    return int(float(match[1]) * 1024 ** " KMGT".index(match[2] or " "))


def key(program_text: str, schedule: Schedule, target: Target) -> str:
    """Names what compiling this traced program would give, with this compiler and toolchain."""
    return _key(program_text, schedule, target, codegen.toolchain(target), *["line information"] * lines.wanted())


def _key(program_text: str, schedule: Schedule, target: Target, *more: str) -> str:
    chip = {each.name: getattr(target, each.name) for each in dataclasses.fields(target)}
    del chip["multiprocessors"]  # it steers the choice of schedule and nothing after, so cards of one kind share code
    chip["mma"], chip["async_mma"] = target.instructions, ()  # their layouts are in the hash of the sources
    parts = [FORMAT, program_text, repr(schedule), repr(chip), _compiler_hash(), *more]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def footprint(program_text: str, schedule: Schedule, target: Target, measure: Callable[[], Footprint]) -> Footprint:
    """The stored footprint, or else the one from `measure`, which is then stored."""
    path = directory() / f"{_key(program_text, schedule, target)}.footprint"
    with contextlib.suppress(OSError, ValueError, TypeError):
        return Footprint(**json.loads(path.read_bytes()))
    found = measure()
    _save(path, json.dumps(dataclasses.asdict(found)).encode())
    return found


def fetch(key: str, make: Callable[[], Entry]) -> Entry:
    """The stored entry, or else the one from `make`, which is then stored."""
    entry = load(key)
    if entry is None:
        entry = make()
        store(key, entry)
    return entry


def load(key: str) -> Entry | None:
    """The entry, if it is there and whole. It then counts as used."""
    if (entry := _read(key)) is not None:
        with contextlib.suppress(OSError):  # the folder is read-only, or another process has just removed the file
            os.utime(_path(key))
    return entry


def _read(key: str) -> Entry | None:
    try:
        return _decode(key, _path(key).read_bytes())
    except (OSError, ValueError, KeyError, TypeError, struct.error):
        return None


def store(key: str, entry: Entry) -> None:
    """Saves the entry, or warns that it cannot. One with line information was saved as it was built."""
    if not entry.source.line_info:
        _write(key, entry)


def _write(key: str, entry: Entry) -> None:
    _save(_path(key), _encode(key, entry))


def _save(path: Path, data: bytes) -> None:
    if len(data) > (most := limit()):
        return
    private = path.with_name(f"{path.name}.{os.urandom(8).hex()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        private.write_bytes(data)
        os.replace(private, path)
        _room[path.parent, most] = _room.get((path.parent, most), 0) - len(data)
        if _room[path.parent, most] < 0:
            # Other processes add too, so even a folder with much room is measured after every 1/64 of the limit.
            _room[path.parent, most] = min(most - _trim(most, path), most // 64)
    except OSError as error:
        with contextlib.suppress(OSError):
            private.unlink()
        warnings.warn(
            f"cannot write to the kernel cache in {path.parent} ({error.strerror}), so the next process will compile "
            "again. PANTILE_CACHE_DIR chooses another folder",
            RuntimeWarning,
            stacklevel=1,
        )


def _trim(most: int, newest: Path) -> int:
    """Gives the bytes that are stored. Past `most`, the least recently used entries go until a tenth of it is free."""
    abandoned = [path for path, status in _files(_UNFINISHED) if status.st_mtime < time.time() - _ABANDONED_SECONDS]
    stored = sorted(_files(_STORED), key=lambda file: file[1].st_mtime_ns)
    total, oldest = sum(status.st_size for _, status in stored), []
    for path, status in stored if total > most else ():
        if total > most - most // 10 and path != newest:
            total -= status.st_size
            oldest.append(path)
    for path in oldest + abandoned:
        with contextlib.suppress(OSError):  # another process was first, or the file is another user's
            path.unlink()
    return total


def entries() -> list[Listing]:
    """What is stored, the most recently used first."""
    found = []
    for path, status in _files(_ENTRY):
        entry = _read(path.stem)
        name, target = (entry.name, entry.target) if entry else (None, None)
        found.append(Listing(path.stem, name, target, status.st_size, status.st_mtime))
    return sorted(found, key=lambda listing: -listing.modified)


def size() -> int:
    """Bytes that `clear` would free."""
    return sum(status.st_size for _, status in _files(_STORED) + _files(_UNFINISHED))


def clear() -> int:
    """Removes every entry and what killed processes left half written, but no other file. Gives the entries' count."""
    stored = _files(_ENTRY)
    for path, _ in _files(_STORED) + _files(_UNFINISHED):
        path.unlink(missing_ok=True)
    return len(stored)


def _path(key: str) -> Path:
    return directory() / f"{key}.pantile"


def _files(pattern: re.Pattern[str]) -> list[tuple[Path, os.stat_result]]:
    found = []
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(directory()) as files:
        for file in files:
            with contextlib.suppress(FileNotFoundError):  # another process may be clearing
                if pattern.fullmatch(file.name) and file.is_file():
                    found.append((Path(file), file.stat()))
    return found


@functools.cache
def _compiler_hash() -> str:
    return _hash_sources(Path(__file__).parents[1])


def _hash_sources(root: Path) -> str:
    digest = hashlib.sha256()
    for package in _COMPILER:
        for folder, children, names in os.walk(root / package):
            children[:] = sorted(child for child in children if child != "__pycache__")
            for name in sorted(name for name in names if name.endswith(".py")):
                with open(os.path.join(folder, name), "rb") as file:
                    digest.update(name.encode() + b"\0" + file.read() + b"\0")
    return digest.hexdigest()


def _encode(key: str, entry: Entry) -> bytes:
    source, binary = entry.source, entry.binary
    record = {
        "key": key,
        "name": entry.name,
        "target": entry.target,
        "source": {name: getattr(source, name) for name in ("text", "entry", "shared_bytes", "line_info")},
        "parameters": [[each.kind, each.name, each.dtype.name, each.index] for each in source.parameters],
        "resources": dataclasses.asdict(binary.resources),
        "log": binary.log,
        "launch": dataclasses.asdict(entry.launch),
        "grid": [dataclasses.asdict(axis) for axis in entry.grid],
        "notes": [[text, place and dataclasses.asdict(place)] for text, place in entry.notes],
        "extra": dict(entry.extra),
    }
    text = json.dumps(record, default=int).encode()  # `default` is for NumPy's integers
    body = text + binary.image
    return _HEADER.pack(_MAGIC, FORMAT, hashlib.sha256(body).digest(), len(text)) + body


def _decode(key: str, data: bytes) -> Entry:
    magic, version, checksum, length = _HEADER.unpack_from(data)
    body = data[_HEADER.size :]
    if (magic, version, checksum) != (_MAGIC, FORMAT, hashlib.sha256(body).digest()):
        raise ValueError("damaged, or of another format")
    record = json.loads(body[:length])
    if record["key"] != key:
        raise ValueError("stored under another key")
    parameters = tuple(
        Parameter(kind, name, BY_NAME[dtype], index) for kind, name, dtype, index in record["parameters"]
    )
    maps = tuple(TensorMap(**_frozen(each)) for each in record["launch"].pop("tensor_maps"))
    return Entry(
        record["name"],
        record["target"],
        Source(parameters=parameters, **record["source"]),
        Binary(body[length:], Resources(**_frozen(record["resources"])), record["log"]),
        Launch(tensor_maps=maps, **_frozen(record["launch"])),
        tuple(GridAxis(**axis) for axis in record["grid"]),
        tuple((text, _location(place)) for text, place in record["notes"]),
        record["extra"],
    )


def _frozen(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}


def _location(fields: dict[str, Any] | None) -> Location | None:
    return None if fields is None else Location(**{**fields, "caller": _location(fields["caller"])})
