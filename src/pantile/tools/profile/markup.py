"""HTML as a tree. A string is always text, so nothing of a user's can become markup."""

from __future__ import annotations

import html
import re
from collections.abc import Iterable
from dataclasses import dataclass

_VOID = {"meta"}
_UNSEEN = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")  # or reorder what is seen


@dataclass(frozen=True)
class Markup:
    text: str


Content = str | Markup | None | Iterable["Content"]


def visible(text: str) -> str:
    """With control characters, and bytes of a path that are no text, as Python would escape them."""
    return _UNSEEN.sub(lambda found: ascii(found[0])[1:-1], text)


def _written(content: Content) -> str:
    if isinstance(content, Markup):
        return content.text
    if isinstance(content, str):
        return html.escape(visible(content))
    return "".join(map(_written, content or ()))


def tag(kind: str, /, *content: Content, **attributes: object) -> Markup:
    """`kind` is an element's name, then its classes after dots. In an attribute's name `_` stands for `-`."""
    name, *classes = kind.split(".")
    pairs = {"class": " ".join(classes) or None, **attributes}.items()
    given = "".join(f' {key.replace("_", "-")}="{_written(str(value))}"' for key, value in pairs if value is not None)
    return Markup(f"<{name}{given}>" + ("" if name in _VOID else f"{_written(content)}</{name}>"))
