"""Each family's reference, from the signatures and docstrings of `pantile.ops` and `pantile.nn`."""

import inspect
import re
from collections.abc import Iterator
from typing import Any

from manual.families import FAMILIES, Family
from manual.markdown import joined, paragraph, table
from pantile import nn, ops
from pantile.language.reference import _call

_PACKAGES = {"ops": ops, "nn": nn}


def _prose(item: Any) -> Iterator[str]:
    """A docstring's paragraphs. Its arguments and attributes become a list."""
    for block in inspect.cleandoc(item.__doc__ or "").split("\n\n"):
        heading, _, body = block.partition("\n")
        if heading not in ("Args:", "Attributes:"):
            yield paragraph(" ".join(block.split()))
            continue
        items = (" ".join(each.split()).split(": ", 1) for each in re.split(r"\n(?= {4}\S)", body))
        yield "\n".join(
            paragraph(re.sub(r"\w+", r"**\g<0>**", names) + ":", text, first="- ", rest="  ") for names, text in items
        )


def _signature(name: str, function: Any) -> str:
    return "```\n" + paragraph(_call(name, function), rest=" " * (len(name) + 1)) + "\n```"


def _entry(path: str) -> Iterator[str]:
    """Of a class, only what it defines itself: the rest is PyTorch's, and changes with its releases."""
    package, name = path.split(".")
    item = getattr(_PACKAGES[package], name)
    yield f"### `{path}`"
    if not isinstance(item, type):
        yield from (_signature(path, item), *_prose(item))
        return
    members = vars(item)
    if "__init__" in members and package == "nn":
        yield _signature(path, item.__init__)
    yield from _prose(item)
    if properties := [f"`{key}`" for key, member in members.items() if isinstance(member, property)]:
        yield paragraph(f"Properties: {', '.join(properties)}.")
    for key, member in members.items():
        if not key.startswith("_") and isinstance(member, classmethod):
            yield from (_signature(f"{name}.{key}", getattr(item, key)), *_prose(member))
        elif not key.startswith("_") and inspect.isfunction(member) and member.__doc__:
            yield from (_signature(f"{name}.{key}", member), *_prose(member))


def _paths(family: Family) -> list[str]:
    return [*(f"ops.{name}" for name in family.operators.split()), *family.classes.split()]


def section(family: Family) -> str:
    return joined(*(block for path in _paths(family) for block in _entry(path)))


def index() -> str:
    def links(family: Family) -> Iterator[str]:
        for path in _paths(family):
            yield f"[`{path.removeprefix('ops.')}`]({family.page}.md#{path.replace('.', '').lower()})"

    rows = [(f"[{family.title}]({family.page}.md)", ", ".join(links(family))) for family in FAMILIES]
    return table(("Family", "Operators and modules"), rows)
