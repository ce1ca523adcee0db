"""Writes the file of tuned schedules, merged under a lock."""

from __future__ import annotations

import contextlib
import fcntl
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from pantile.runtime import tuned
from pantile.runtime.tuned import Entry, TuningError


def check(file: Path) -> None:
    """Raises now what saving would raise later, before any time is spent."""
    with _locked(file) as real:
        tuned.read(real)


def save(file: Path, entry: Entry, replaces: Callable[[Entry], bool]) -> None:
    """Adds the entry in the place of those that it `replaces`. All else in the file stays, known to us or not."""
    with _locked(file) as real:
        document = tuned.read(real)
        document["entries"] = [*(old for old in document["entries"] if not replaces(old)), entry]
        tuned.FORMAT.write(real, document)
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
