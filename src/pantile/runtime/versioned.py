"""JSON files that carry a format number: the one reader, and the one atomic writer."""

from __future__ import annotations

import contextlib
import json
import os
import reprlib
import stat
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

Document = dict[str, Any]


class FileError(ValueError):
    """A file cannot be used. The message names it."""


def _indented(document: Document) -> str:
    return json.dumps(document, indent=1) + "\n"


class Format(NamedTuple):
    """One kind of file. Files of every version up to `version` are in users' hands, and must stay readable.

    Attributes:
        holds: What is in it, for messages.
        needs: The keys that every such file has.
        under: The object that has the "format" key, if the top level belongs to somebody else's format.
    """

    holds: str
    version: int
    needs: tuple[str, ...]
    render: Callable[[Document], str] = _indented
    under: str | None = None

    def read(self, path: str | os.PathLike[str]) -> Document:
        """The whole file, with any keys that Pantile does not know."""
        try:
            document = json.loads(Path(path).read_bytes())
        except OSError as error:
            raise FileError(f"{path} cannot be read: {error.strerror}") from None
        except (ValueError, RecursionError) as error:
            raise FileError(f"{path} is damaged, or is not JSON: {error}") from None
        header = document.get(self.under) if self.under and isinstance(document, dict) else document
        version = header.get("format") if isinstance(header, dict) else None
        if version is not None and (type(version) not in (int, float) or version < 0 or version % 1):
            raise FileError(f"{path} is damaged: format must be a whole number, got {reprlib.repr(version)}")
        if version and version > self.version:
            reads = f"this Pantile reads format {self.version}"
            raise FileError(f"{path} has format {version}, and {reads}: upgrade Pantile")
        if not version or not document.keys() >= set(self.needs):
            keys = ", ".join(f'"{key}"' for key in ("format", *self.needs[:-1]))
            raise FileError(f'{path} holds no {self.holds}: it needs {keys} and "{self.needs[-1]}"')
        return dict(document)

    def write(self, path: str | os.PathLike[str], document: Document) -> None:
        replace(path, self.render(document).encode())


def replace(path: str | os.PathLike[str], data: bytes) -> None:
    """Writes a file in one step, so that neither a reader nor a crash finds half of it. Links and its mode stay."""
    if os.path.exists(path) and not os.path.isfile(path):  # a pipe or a device must not be renamed over
        Path(path).write_bytes(data)
        return
    real = Path(os.path.realpath(path))
    draft = real.with_name(f".{real.name[:48]}.{os.getpid()}.{threading.get_native_id()}")
    try:
        with open(draft, "wb") as stream:
            with contextlib.suppress(FileNotFoundError):
                draft.chmod(stat.S_IMODE(real.stat().st_mode))
            stream.write(data)
            stream.flush()
            os.fsync(stream.fileno())
        os.replace(draft, real)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
