"""Finds the entries in the user's file that do not apply, and why. They stay in the file."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from pantile import ops
from pantile.language.definition import Definition
from pantile.runtime import tuned
from pantile.runtime.steps import KERNELS
from pantile.runtime.tuned import Choice, Entry


class Stale(NamedTuple):
    """`entry` counts from 1, and `kernel` is the name in the file."""

    entry: int
    kernel: str
    why: str


def find(choices: Iterable[Choice]) -> list[Stale]:
    """Every entry for the library is held to its kernel's parameters. Those for these calls are tried as well."""
    try:
        stored = tuned.read(tuned.path())["entries"]
    except tuned.TuningError:  # tuning says so when it starts
        return []
    choices, found = list(choices), []
    library = library_kernels() if any(entry["kernel"].startswith("pantile.") for entry in stored) else {}
    for number, written in enumerate(stored, 1):
        entry = tuned.current(written)
        if served := [choice for choice in choices if choice.matches(entry)]:
            verdicts: list[object] = [choice.judge(entry) for choice in served]
        elif "retired" in entry:
            verdicts = [entry["retired"]]
        elif not entry["kernel"].startswith("pantile."):
            continue
        else:
            kernels = library.get(entry["kernel"], ())
            verdicts = [_mismatch(each, entry) for each in kernels] or ["the library has no such kernel"]
        if all(isinstance(verdict, str) for verdict in verdicts):
            found.append(Stale(number, written["kernel"], str(verdicts[0])))
    return found


def library_kernels() -> dict[str, list[Definition]]:
    """By their names in entries."""
    for module in pkgutil.walk_packages(ops.__path__, "pantile.ops."):
        if not module.name.rpartition(".")[2].startswith("_"):
            importlib.import_module(module.name)
    found: dict[str, list[Definition]] = {}
    for definition in {kernel._definition for kernel in KERNELS}:
        found.setdefault(tuned.name_of(definition.function), []).append(definition)
    return found


def _mismatch(definition: Definition, entry: Entry) -> str | None:
    """Why no call of the kernel can have the entry's parameters."""
    known = {*(operand.name for operand in definition.operands), *definition.constants}
    needed = {operand.name for operand in definition.operands if not operand.optional}
    needed |= set(definition.constants) - definition.defaults.keys()
    given = {name.partition("__")[0]: value for name, value in (entry["tensors"] | entry["constants"]).items()}
    if gone := {name for name, value in given.items() if isinstance(value, str)} - known:
        return f"the kernel has no parameter {min(gone)}"
    return f"the kernel has a new parameter, {min(new)}" if (new := needed - given.keys()) else None


def notes(found: Sequence[Stale]) -> Iterator[str]:
    """One for each kernel and reason."""
    numbers: dict[tuple[str, str], list[str]] = {}
    for each in found:
        numbers.setdefault((each.kernel, each.why), []).append(str(each.entry))
    for (kernel, why), listed in numbers.items():
        which = f"entries {', '.join(listed)}" if listed[1:] else f"entry {listed[0]}"
        yield f"{tuned.path()}, {which} ({kernel}): kept but not used, since {why}"
