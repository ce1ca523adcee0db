"""Users' names as identifiers of generated code, in any language."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable


def ascii_name(name: str) -> str:
    """An ASCII identifier that still reads like the name: accents go, and Greek letters are spelled out."""

    def spelled(match: re.Match[str]) -> str:
        if unicodedata.combining(match[0]):
            return ""
        words = unicodedata.name(match[0], "").lower().split()
        return words[-1] if words[:1] == ["greek"] else f"u{ord(match[0]):x}"

    plain = re.sub(r"[^\0-\x7f]", spelled, unicodedata.normalize("NFKD", name))
    return re.sub(r"\W|^(?=\d)|^$", "_", plain)


def printable(text: str) -> str:
    """Text that stays on the one line of a comment."""
    return "".join(each if each.isprintable() else "?" for each in text)


class Names:
    """Hands out identifiers that differ from each other and from the reserved ones."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self._taken = set(reserved)

    def fresh(self, hint: str) -> str:
        stem = name = ascii_name(hint)
        number = 1
        while name in self._taken:
            number += 1
            name = f"{stem}{number}"
        self._taken.add(name)
        return name
