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
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pantile.backends import simulation
from pantile.ir.dtypes import DType
from pantile.ir.schedule import Schedule
from pantile.language.functions import Function
from pantile.runtime.array import Array
from pantile.runtime.compiled import Compiled, build
from pantile.runtime.spec import Call
from pantile.runtime.variants import classify

if TYPE_CHECKING:
    from pantile.runtime.kernel import Kernel

FORMAT = 1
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


class TuningError(RuntimeError):
    """Tuning cannot start or go on: there is no GPU, or the file of schedules cannot be used."""


def path() -> Path:
    """`PANTILE_TUNING_FILE`, or else `pantile/tuned.json` in the user's data folder."""
    if chosen := os.environ.get("PANTILE_TUNING_FILE"):
        return Path(os.path.expanduser(chosen))
    base = os.environ.get("XDG_DATA_HOME", "")
    return Path(base if os.path.isabs(base) else os.path.expanduser("~/.local/share"), "pantile", "tuned.json")


def read(file: Path) -> dict[str, Any]:
    """The whole document, checked. A file that is absent or empty has no entries."""

    def refuse(problem: str) -> TuningError:
        return TuningError(f"{file} {problem}, or name another file in PANTILE_TUNING_FILE")

    try:
        data = file.read_bytes()
        document: Any = json.loads(data) if data.strip() else {"format": FORMAT, "entries": []}
    except (FileNotFoundError, NotADirectoryError):
        return {"format": FORMAT, "entries": []}
    except OSError as error:
        raise refuse(f"cannot be read ({error.strerror}): make it a readable file") from None
    except (ValueError, RecursionError) as error:
        raise refuse(f"is damaged ({error}): repair or remove it") from None
    version = document.get("format") if isinstance(document, dict) else None
    if type(version) is int and version > FORMAT:
        raise refuse(f"has format {version}, and this version of Pantile reads format {FORMAT}: upgrade Pantile")
    if version != FORMAT or not isinstance(document.get("entries"), list):
        raise refuse('is not a file of tuned schedules (it needs "format": 1 and a list of "entries"): move it away')
    for number, entry in enumerate(document["entries"], 1):
        for name, kinds in _FIELDS.items():
            if type(entry) is not dict or type(entry.get(name, ...)) not in kinds:
                raise refuse(f'is damaged (entry {number} has no valid "{name}"): repair or remove it')
    checked: dict[str, Any] = document
    return checked


@functools.lru_cache(maxsize=8)
def table(file: Path) -> dict[str, list[Entry]]:
    """Each kernel's entries, newest first. A process reads a file once, and again when it has tuned."""
    found: dict[str, list[Entry]] = {}
    try:
        for entry in reversed(read(file)["entries"]):
            found.setdefault(entry["kernel"], []).append(entry)
    except TuningError as error:
        warnings.warn(f"{error}. Until then its schedules are not used", RuntimeWarning, stacklevel=1)
    return found


def bucket(size: int) -> int:
    """The largest size that shares tuned schedules with this one: 1, 2, 4 ... 64, 96, 128 ... 512, 576, 640 ..."""
    power = 1 << max(size - 1, 0).bit_length()
    step = power if size <= 64 else max(power // 16, 32)
    return -(-size // step) * step


def fingerprint(compiled: Compiled) -> str:
    """Changes with anything that the kernel's trace read: its code, its helpers, its globals."""
    return hashlib.sha256(compiled.ir.encode()).hexdigest()[:16]


@dataclass(frozen=True, eq=False)
class Choice:
    """A call that needs a schedule. `select` specialises the kernel for it, with any schedule."""

    kernel: Kernel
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
            "kernel": self._name,
            "target": call.target.name,
            "multiprocessors": call.target.multiprocessors,
            "sizes": {dim: int(size) for dim, size in call.sizes.items()},
            "tensors": {name: _layout(array) for name, array in self.arrays.items()},
            "constants": {name: text for name, text in constants.items() if text != usual.get(name)},
        }

    @property
    def _name(self) -> str:
        """A script's kernels have the names that importing it would give them."""
        function = self.kernel._definition.function
        module, file = function.__module__, function.__globals__.get("__file__")
        if str(module).startswith("__") and isinstance(file, str):
            module = Path(file).stem
        return f"{module}.{function.__name__}"

    def candidates(self) -> Iterable[Schedule] | None:
        """What the kernel allows, or None if it leaves that open."""
        listed = self.kernel._candidates
        return listed(self.call) if callable(listed) else listed

    def schedule(self) -> Schedule:
        """The user's tuned schedule, or else a shipped one, or else the kernel's own."""
        if self.kernel._candidates == ():
            return self.default
        for entry in self._near(path()):
            if (found := self.usable(entry)) is not None:
                return found
        for entry in self._near(SHIPPED) if self._name.startswith("pantile.") else ():
            if (found := self.usable(entry)) is not None:
                return found
        return self.default

    def _near(self, file: Path) -> Iterator[Entry]:
        """The entries for this kind of call with every size in the same bucket, nearest first."""
        sizes, near = self.call.sizes, []
        wanted = [(dim, bucket(size)) for dim, size in sizes.items()]
        names = dict.fromkeys([self._name, f"__main__.{self.kernel._definition.function.__name__}"])  # a notebook's
        for entry in (entry for name in names for entry in table(file).get(name, ())):
            tuned = entry["sizes"]
            close = all(type(tuned.get(dim)) is int and bucket(tuned[dim]) == top for dim, top in wanted)
            if close and all(
                entry[name] == value for name, value in self.key.items() if name not in ("kernel", "sizes")
            ):
                near.append(entry)
        yield from sorted(near, key=lambda entry: sum(abs(entry["sizes"][dim] - sizes[dim]) for dim in sizes))

    def usable(self, entry: Entry) -> Schedule | None:
        """The entry's schedule, unless it is stale."""
        if entry["default"] != self.default._given():
            return None
        try:
            schedule = self.default if entry["schedule"] is None else Schedule(**entry["schedule"])
            allowed = None if schedule is self.default else self.candidates()
            if allowed is not None and schedule not in allowed:
                return None
            compiled = self.select(schedule)
            if entry["program"] not in (None, fingerprint(compiled)):
                return None
            _prove(compiled)
        except Exception:  # whatever this schedule makes the kernel or the compiler raise, the default may not
            return None
        return schedule


def _prove(compiled: Compiled) -> None:
    """Takes the kernel as far as the call will, so the work is not done twice."""
    from pantile.backends import codegen

    try:
        codegen.toolchain(compiled._gpu)
        machine = simulation.active.get() is None
    except codegen.ToolchainError:
        machine = False
    if machine:
        build([compiled])
    else:
        _ = compiled.lowered_program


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
