"""Writes the file of tuned schedules: merged under a lock, and renamed into place so that no reader sees half of it."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from pantile.runtime import tuned
from pantile.runtime.tuned import Entry, TuningError


def render(document: dict[str, Any]) -> str:
    """JSON with one entry a line."""
    head = json.dumps({name: value for name, value in document.items() if name != "entries"})
    lines = ",\n".join(json.dumps(entry) for entry in document["entries"])
    return f'{head[:-1]}, "entries": [\n{lines}' + "\n" * bool(lines) + "]}\n"


def check(file: Path) -> None:
    """Raises now what saving would raise later, before any time is spent."""
    with _locked(file) as real:
        tuned.read(real)


def save(file: Path, entry: Entry, replaces: Callable[[Entry], bool]) -> None:
    """Adds the entry in the place of those that it `replaces`. All else in the file stays, known to us or not."""
    with _locked(file) as real:
        document = tuned.read(real)
        document["entries"] = [*(old for old in document["entries"] if not replaces(old)), entry]
        private = real.with_name(f".{real.name}.new")
        try:
            with open(private, "w", encoding="utf-8") as stream:
                stream.write(render(document))
                stream.flush()
                os.fsync(stream.fileno())
            if real.exists():
                shutil.copymode(real, private)
            os.replace(private, real)
        finally:
            private.unlink(missing_ok=True)
    tuned.table.cache_clear()


@contextlib.contextmanager
def _locked(file: Path) -> Iterator[Path]:
    """Gives the file behind any links. The system drops the lock when its owner dies."""
    real = Path(os.path.realpath(file))

    def refuse(why: object) -> TuningError:
        return TuningError(f"cannot write tuned schedules to {file} ({why}): PANTILE_TUNING_FILE names another file")

    try:
        if real.exists() and not real.is_file():
            raise refuse("it is not a regular file")
        if real.exists() and not os.access(real, os.W_OK):
            raise refuse("it is read-only")
        real.parent.mkdir(parents=True, exist_ok=True)
        with open(real.with_name(f".{real.name}.lock"), "a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield real
    except OSError as error:
        raise refuse(error.strerror) from None
