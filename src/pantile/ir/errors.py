"""Source locations, and the errors that point at them."""

from __future__ import annotations

import linecache
import os
import sys
from dataclasses import dataclass
from typing import Any


def ipython() -> Any:
    """The shell of the notebook that this process runs, or None."""
    find = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return find and find()


@dataclass(frozen=True, slots=True)
class Location:
    """A place in the user's Python. Columns count from 0; `caller` is the call that led into a helper."""

    file: str
    line: int
    column: int = 0
    end_column: int | None = None
    caller: Location | None = None

    def __str__(self) -> str:
        namer = getattr(getattr(ipython(), "compile", None), "format_code_name", None)  # older shells lack it
        cell = namer and namer(self.file)  # a cell's file is named by a hash
        return f"{' '.join(cell) if cell else os.path.basename(self.file)}:{self.line}"

    def show(self) -> str:
        """The line with the expression underlined, followed by each call that led to it."""
        text = linecache.getline(self.file, self.line).rstrip()
        code = text.lstrip()
        prefix = f"  {self}    "
        shown = (prefix + code).rstrip()
        if code:
            start = max(self.column - (len(text) - len(code)), 0)
            width = (self.end_column or len(text)) - self.column
            shown += "\n" + " " * (len(prefix) + start) + "^" * max(width, 1)
        return shown + ("\n" + self.caller.show() if self.caller else "")


class LocatedError(Exception):
    """An error about a line of a kernel."""

    def __init__(self, message: str, location: Location | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.location = location

    def __str__(self) -> str:
        return self.message + ("\n" + self.location.show() if self.location else "")


class CompileError(LocatedError):
    """A kernel cannot be compiled as written, or not with this schedule for this target."""


class CheckError(LocatedError, ValueError):
    """A `pt.check` failed: for an operator, an index was out of range."""
