"""What two runs' descriptions of their machines have in common."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

Machine = Mapping[str, Any]


def card(machine: Machine) -> str:
    """The kind of card that was timed, which is the first. A slice of one has fewer multiprocessors."""
    for gpu in machine.get("gpus", ())[:1]:
        count = gpu.get("multiprocessors")
        return f"{gpu['name']} ({count} multiprocessors)" if count else str(gpu["name"])
    return "none"


def _facts(machine: Machine) -> dict[str, Any]:
    names = {"driver": "driver", "processor": "processor", "pantile": "Pantile", "python": "Python"}
    facts = {"card": card(machine), **{name: machine[key] for key, name in names.items() if key in machine}}
    for gpu in machine.get("gpus", ())[:1]:
        facts["compiler"] = machine.get("targets", {}).get(gpu.get("target"), {}).get("toolchain")
    return {**facts, **machine.get("builds", {}), **machine.get("packages", {})}


def differences(old: Machine, new: Machine) -> dict[str, tuple[Any, Any]]:
    """The old and new value of each fact that differs. One that a run did not record is not known to."""
    before, after = _facts(old), _facts(new)
    return {name: (value, after[name]) for name, value in before.items() if name in after and value != after[name]}
