"""The disk cache of compiled kernels, and of their footprints.

An entry is one file, written under a private name and then renamed, so processes share the folder without locks.
A file that fails its checksum counts as absent, and a folder that cannot be written only costs time.
Loading an entry renews its modification time, and writers remove the oldest entries to keep within `limit`.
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
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from pantile.backends import codegen
from pantile.backends.codegen import lines
from pantile.backends.codegen.artifacts import MachineCode
from pantile.backends.device import VENDORS
from pantile.ir.schedule import Schedule
from pantile.targets import Target

if TYPE_CHECKING:
    from pantile.targets.occupancy import Footprint

T = TypeVar("T")

FORMAT = 2

_MAGIC = b"PANTILE\0"
_HEADER = struct.Struct("<8sI32sQ")  # magic, format, SHA-256 of the rest, bytes of JSON; then the JSON and the image
_ENTRY = r"[0-9a-f]{64}\.pantile"
_STORED = r"[0-9a-f]{64}\.(pantile|footprint)"
_UNFINISHED = _STORED + r"\.[0-9a-f]{16}"

# All that decides a footprint; with a vendor's folder, all that decides machine code; and what in that folder does not.
_ROOT = os.path.dirname(os.path.dirname(__file__))
_COMPILER = ("ir", "targets", "compiler", "backends/protocol.py")
_EMITTER = ("backends/gpu.py", "backends/codegen")
_LAUNCHING = {
    f"backends/{vendor}/{name}.py" for vendor in VENDORS for name in ("device", "driver", "launch", "maps", "sharing")
}

LIMIT = 1 << 30
"""Bytes, unless `PANTILE_CACHE_SIZE` says otherwise."""

_ABANDONED_SECONDS = 3600
_room: dict[tuple[Path, int], int] = {}  # bytes that this process may add to a folder before it measures it again


class Listing(NamedTuple):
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


def is_empty() -> bool:
    try:
        with os.scandir(directory()) as files:
            return next(files, None) is None
    except OSError:
        return True


def can_store() -> bool:
    """Whether the folder, or else the nearest that would hold it, takes new entries."""
    folder = directory().absolute()
    nearest = next(each for each in (folder, *folder.parents) if os.path.exists(each))
    return limit() > 0 and os.path.isdir(nearest) and os.access(nearest, os.W_OK)


def key(program_text: str, schedule: Schedule, target: Target) -> str:
    """Names what compiling this traced program would give, with this compiler and toolchain."""
    return _key(program_text, schedule, target, *toolchain_key(target), *["line information"] * lines.wanted())


def toolchain_key(target: Target) -> tuple[str, str]:
    """Names the emitter and the vendor's compiler."""
    _source_hash(*_COMPILER)  # read at the same time, so that both are those that this process has loaded
    return _source_hash(*_EMITTER, f"backends/{target.dialect}"), codegen.toolchain(target)


def _key(program_text: str, schedule: Schedule, target: Target, *more: str) -> str:
    chip = {each.name: getattr(target, each.name) for each in dataclasses.fields(target)}
    del chip["multiprocessors"]  # it steers the choice of schedule, and cards of one kind share code
    chip["cluster"] = min(max(schedule.cluster.values(), default=1), target.largest_cluster)  # which does depend on it
    chip["mma"], chip["async_mma"] = target.instructions, ()  # their layouts are in the hash of the sources
    parts = [FORMAT, program_text, repr(schedule), repr(chip), _source_hash(*_COMPILER), *more]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def footprint(program_text: str, schedule: Schedule, target: Target, measure: Callable[[], Footprint]) -> Footprint:
    """The stored footprint, or else the one from `measure`, which is then stored."""
    from pantile.targets.occupancy import Footprint  # which a call with a fixed schedule never needs

    path = directory() / f"{_key(program_text, schedule, target)}.footprint"
    if (found := _read(path, lambda data, _: Footprint(**data))) is None:
        found = measure()
        _save(path, _encode(path, dataclasses.asdict(found)))
    return found


def fetch(key: str, make: Callable[[], MachineCode]) -> MachineCode:
    """The stored entry, or else the one from `make`, which is then stored."""
    if (code := load(key)) is None:
        code = make()
        store(key, code)
    return code


def load(key: str) -> MachineCode | None:
    """The entry, if it is there and whole. It then counts as used."""
    return _read(_path(key), MachineCode.from_data)


def store(key: str, code: MachineCode) -> None:
    """Saves the entry, or warns that it cannot."""
    _save(path := _path(key), _encode(path, code.as_data(), code.binary.image))


def _encode(path: Path, data: dict[str, Any], image: bytes = b"") -> bytes:
    text = json.dumps({"key": path.stem, **data}, default=int).encode()  # `default` is for NumPy's integers
    return _HEADER.pack(_MAGIC, FORMAT, hashlib.sha256(text + image).digest(), len(text)) + text + image


def _read(path: Path, decode: Callable[[dict[str, Any], bytes], T], *, renew: bool = True) -> T | None:
    """None if the file is absent, damaged, of another format, or stored under another key."""
    try:
        whole = path.read_bytes()
        (*header, length), body = _HEADER.unpack_from(whole), whole[_HEADER.size :]
        if header != [_MAGIC, FORMAT, hashlib.sha256(body).digest()]:
            return None
        data = json.loads(body[:length])
        if data.pop("key") != path.stem:
            return None
        found = decode(data, body[length:])
    except (OSError, ValueError, KeyError, TypeError, struct.error):
        return None
    if renew:
        with contextlib.suppress(OSError):  # the folder is read-only, or another process has just removed the file
            os.utime(path)
    return found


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
        entry = _read(path, MachineCode.from_data, renew=False)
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


def _files(pattern: str) -> list[tuple[Path, os.stat_result]]:
    found = []
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(directory()) as files:
        for file in files:
            with contextlib.suppress(FileNotFoundError):  # another process may be clearing
                if re.fullmatch(pattern, file.name) and file.is_file():
                    found.append((Path(file), file.stat()))
    return found


@functools.cache
def _source_hash(*parts: str) -> str:
    """Raises if a part is missing, since passing over it would serve stale machine code."""
    digest = hashlib.sha256()
    for part in parts:
        if not (names := _sources(part)):
            raise FileNotFoundError(f"{os.path.join(_ROOT, part)} has no source, which the kernel cache is keyed on")
        for name in names:
            with open(f"{_ROOT}/{name}", "rb", buffering=0) as file:
                digest.update(name.encode() + b"\0" + file.read() + b"\0")
    return digest.hexdigest()


def _sources(part: str) -> list[str]:
    """The modules in a file or folder of this package."""
    if part.endswith(".py"):
        return [] if part in _LAUNCHING else [part]
    with os.scandir(os.path.join(_ROOT, part)) as files:
        names = [x.name for x in files if x.name.endswith(".py") or (x.is_dir() and x.name != "__pycache__")]
    return [found for name in sorted(names) for found in _sources(f"{part}/{name}")]
