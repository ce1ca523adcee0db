"""The error that the simulator raises."""

from __future__ import annotations

from typing import Any, Literal

from pantile.ir.errors import LocatedError, Location

Kind = Literal[
    "bounds",
    "read-only",
    "alignment",
    "unwritten",
    "race",
    "fence",
    "in-flight",
    "deadlock",
    "exit",
    "dependency",
    "illegal",
    "unsupported",
]


class SimulationError(LocatedError):
    """A kernel did something that a GPU leaves undefined, or that would hang it.

    Attributes:
        kind: Which check failed.
        location: The line that failed it.
        other: The earlier line that it conflicts with, if there is one.
    """

    def __init__(
        self, kind: Kind, message: str, location: Location | None = None, other: Location | None = None
    ) -> None:
        super().__init__(message, location)
        self.kind = kind
        self.other = other

    def __str__(self) -> str:
        return f"{self.kind}: {super().__str__()}" + (f"\nearlier:\n{self.other.show()}" if self.other else "")

    def __reduce__(self) -> tuple[Any, ...]:
        return SimulationError, (self.kind, self.message, self.location, self.other)
