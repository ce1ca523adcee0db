"""Tuned schedules: the format of their files, and the look-up that a first call makes. The tuner writes them.

An entry records that one schedule beat another for one call. It is used only while all that it records still holds,
so whatever has changed since, the worst that it can do is to be ignored.
"""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import json
import os
import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pantile import backends
from pantile.backends import simulation
from pantile.ir import symbolic
from pantile.ir.dtypes import DType
from pantile.ir.printer import show
from pantile.ir.schedule import Schedule
from pantile.language.functions import Function
from pantile.runtime.array import Array
from pantile.runtime.compiled import Compiled, code_of
from pantile.runtime.recorder import guessing
from pantile.runtime.spec import Call
from pantile.runtime.variants import classify
from pantile.runtime.versioned import Document, FileError, Format

if TYPE_CHECKING:
    from pantile.runtime.steps import Recordable

SHIPPED = Path(__file__).with_name("shipped.json")

Entry = dict[str, Any]

_FIELDS: dict[str, tuple[type, ...]] = {
    "kernel": (str,),
    "target": (str,),
    "multiprocessors": (int,),
    "sizes": (dict,),
    "tensors": (dict,),
    "constants": (dict,),
    "schedule": (dict, type(None)),
    "default": (dict,),
    "program": (str, type(None)),
}


def _one_entry_a_line(document: Document) -> str:
    head = json.dumps({name: value for name, value in document.items() if name != "entries"})
    lines = ",\n".join(json.dumps(entry) for entry in document["entries"])
    return f'{head[:-1]}, "entries": [\n{lines}' + "\n" * bool(lines) + "]}\n"


FORMAT = Format("tuned schedules", 1, ("entries",), _one_entry_a_line)


class TuningError(RuntimeError):
    """Tuning cannot start or go on: there is no GPU, or the file of schedules cannot be used."""


def path() -> Path:
    """`PANTILE_TUNING_FILE`, or else `pantile/tuned.json` in the user's data folder."""
    if chosen := os.environ.get("PANTILE_TUNING_FILE"):
        return Path(os.path.expanduser(chosen))
    base = os.environ.get("XDG_DATA_HOME", "")
    return Path(base if os.path.isabs(base) else os.path.expanduser("~/.local/share"), "pantile", "tuned.json")


def read(file: Path) -> Document:
    """The whole document as it is stored, checked. A file that is absent or empty has no entries."""
    try:
        if _is_blank(file):
            return {"format": FORMAT.version, "entries": []}
        document = FORMAT.read(file)
        if not isinstance(document["entries"], list):
            raise FileError(f'{file} is damaged: "entries" must be a list')
        for number, entry in enumerate(document["entries"], 1):
            for name, kinds in _FIELDS.items():
                if type(entry) is not dict or type(entry.get(name, ...)) not in kinds:
                    raise FileError(f'{file} is damaged: entry {number} has no valid "{name}"')
    except FileError as error:
        raise TuningError(f"{error}. To start afresh, move it away or name another in PANTILE_TUNING_FILE") from None
    return document


def _is_blank(file: Path) -> bool:
    try:
        return not file.read_bytes().strip()
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)


def current(entry: Entry) -> Entry:
    """A stored entry in today's terms. Only the first release named a library kernel by its module."""
    if not entry["kernel"].startswith(("pantile.ops.", "pantile.runtime.")):
        return entry
    from pantile.runtime.renamed import migrate

    return migrate(entry)


@functools.lru_cache(maxsize=8)
def table(file: Path) -> dict[str, list[Entry]]:
    """Each kernel's entries, newest first. A process reads a file once, and again when it has tuned."""
    found: dict[str, list[Entry]] = {}
    try:
        for entry in map(current, reversed(read(file)["entries"])):
            found.setdefault(entry["kernel"], []).append(entry)
    except TuningError as error:
        warnings.warn(f"{error}. Its schedules are not used", RuntimeWarning, stacklevel=1)
    return found


def bucket(size: int) -> int:
    """The largest size that shares tuned schedules with this one: 1, 2, 4 ... 64, 96, 128 ... 512, 576, 640 ..."""
    power = 1 << max(size - 1, 0).bit_length()
    step = power if size <= 64 else max(power // 16, 32)
    return -(-size // step) * step


def name_of(function: Callable[..., Any]) -> str:
    """A kernel's name in entries. The library's leave out their module, so that it can move.

    A script's kernels have the names that importing it would give them.
    """
    module, file = str(function.__module__), function.__globals__.get("__file__")
    if module.startswith("pantile."):
        module = "pantile"
    elif module.startswith("__") and isinstance(file, str):
        module = Path(file).stem
    return f"{module}.{function.__name__}"


def fingerprint(compiled: Compiled) -> str:
    """Changes with anything that the kernel's trace read: its code, its helpers, its globals.

    Entries in users' files hold it, so the text that is hashed must stay as the first release printed it.
    """
    return hashlib.sha256(show(compiled.program, axis_names=False).encode()).hexdigest()[:16]


@dataclass(frozen=True, eq=False)
class Choice:
    """A call that needs a schedule. `select` specialises the kernel for it, with any schedule."""

    kernel: Recordable
    call: Call
    arrays: Mapping[str, Array]
    default: Schedule
    select: Callable[[Schedule], Compiled]

    @functools.cached_property
    def key(self) -> Entry:
        """The fields of an entry that say which call it is for."""
        call, defaults = self.call, self.kernel._definition.defaults
        usual = {name: _text(value) for name, value in defaults.items()}
        constants = {name: _text(value) for name, value in call.constants.items()}
        return {
            "kernel": self._names[0],
            "target": call.target.name,
            "multiprocessors": call.target.multiprocessors,
            "sizes": {dim: symbolic.apply(int, size) for dim, size in call.sizes.items()},
            "tensors": {name: _layout(array) for name, array in self.arrays.items()},
            "constants": {name: text for name, text in constants.items() if text != usual.get(name)},
        }

    @functools.cached_property
    def _names(self) -> list[str]:
        """The kernel's name, then the one that it had if it was tuned in a notebook."""
        function = self.kernel._definition.function
        return [*dict.fromkeys([name_of(function), f"__main__.{function.__name__}"])]

    @functools.cached_property
    def _buckets(self) -> list[tuple[str, int]]:
        return [(dim, symbolic.apply(bucket, size)) for dim, size in self.call.sizes.items()]

    def candidates(self) -> Iterable[Schedule] | None:
        """What the kernel allows, or None if it leaves that open."""
        listed = self.kernel._candidates
        return listed(self.call) if callable(listed) else listed

    def schedule(self) -> Schedule:
        """The user's tuned schedule, or else a shipped one, or else the kernel's own."""
        if self.kernel._candidates == ():
            return self.default
        for file in (path(), SHIPPED) if self._names[0].startswith("pantile.") else (path(),):
            for entry in self._near(file):
                if isinstance(found := self.judge(entry), Schedule):
                    return found
        return self.default

    def matches(self, entry: Entry) -> bool:
        """Whether the entry is for this kind of call, with every size in the same bucket."""
        if entry["kernel"] not in self._names or not all(
            _in_bucket(entry["sizes"].get(dim), top) for dim, top in self._buckets
        ):
            return False
        key = self.key
        same_chip = (entry["target"], entry["multiprocessors"]) == (key["target"], key["multiprocessors"])
        return same_chip and all(_agree(entry[field], key[field]) for field in ("tensors", "constants"))

    def distance(self, entry: Entry) -> int:
        """How far a matching entry's sizes are from the call's."""
        pairs = ((entry["sizes"][dim], size) for dim, size in self.call.sizes.items())
        return sum(abs(tuned - size) for tuned, size in pairs if type(tuned) is int)

    def _near(self, file: Path) -> list[Entry]:
        """The entries that match, nearest first."""
        near = [entry for name in self._names for entry in table(file).get(name, ()) if self.matches(entry)]
        return sorted(near, key=self.distance)

    def judge(self, entry: Entry) -> Schedule | str:
        """The entry's schedule, or why it does not apply."""
        if entry["default"] is not None and _switched_on(entry["default"]) != _switched_on(self.default._given()):
            return "the kernel's own schedule for this call has changed"
        try:
            schedule = self.default if entry["schedule"] is None else Schedule(**entry["schedule"])
            allowed = None if schedule is self.default else self.candidates()
            if allowed is not None and schedule not in allowed:
                return "its schedule is not among the kernel's candidates"
            compiled = self.select(schedule)
            if entry["program"] not in (None, fingerprint(compiled)):
                return "the kernel, or something that it reads, has changed"
            if not guessing.get():
                _prove(compiled)
        except Exception as error:  # whatever this schedule makes the kernel or the compiler raise, the default may not
            return "its schedule does not compile: " + str(error).partition("\n")[0]
        return schedule


def _switched_on(schedule: Mapping[str, Any]) -> dict[str, Any]:
    """Entries need not record an `overlap`, `turns` or `lockstep` that is off."""
    return {name: value for name, value in schedule.items() if value or name not in ("overlap", "turns", "lockstep")}


def _in_bucket(tuned: object, top: int) -> bool:
    return bucket(tuned) == top if type(tuned) is int else isinstance(tuned, re.Pattern)


def _agree(tuned: Mapping[str, object], given: Mapping[str, str]) -> bool:
    """Only a translated entry has patterns."""
    pairs = ((tuned.get(name), given.get(name)) for name in {*tuned, *given})
    return all(old.fullmatch(new or "") if isinstance(old, re.Pattern) else old == new for old, new in pairs)


def _prove(compiled: Compiled) -> None:
    """Takes the kernel as far as the call will, so the work is not done twice."""
    backend = backends.find(compiled.target, on_cpu=simulation.active.get() is not None)
    for launch in compiled.launches:
        if backend.can_compile(compiled._gpu):
            code_of(launch, backend)
        else:
            _ = launch.lowered_program


def _layout(array: Array) -> str:
    strides = ", ".join(stride.value for stride in classify(array))
    return f"{array.dtype.name}[{strides}]" + " unaligned" * (not array.aligned)


def _text(value: Any) -> str:
    """A compile-time value, the same in every process. The fingerprint tells apart what this does not."""
    if isinstance(value, int | float | str | DType | Enum | None):
        return repr(value)
    if isinstance(value, Function):
        return f"{value.__name__} {value.digest[:8]}"
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_text, value))})"
    if isinstance(value, Mapping):
        return _text([*value.items()])
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _text([getattr(value, field.name) for field in dataclasses.fields(value)])
    return str(getattr(value, "__name__", type(value).__name__))
