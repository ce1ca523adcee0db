"""Line information: source whose machine code names the Python that it came from."""

from __future__ import annotations

import os
import re

from pantile.backends.codegen.artifacts import Source
from pantile.ir.errors import Location

VARIABLE = "PANTILE_LINE_INFO"

PREFIX = "pantile_"
"""Starts the name of a kernel that has line information, so that a vendor's tool can tell it from others."""

_CALL = r"(?<![.\w])\w+(?=\()"


def wanted() -> bool:
    return os.environ.get(VARIABLE, "").lower() not in ("", "0", "false", "no", "off")


def spelled(file: str) -> str:
    """A file as line tables name it. NVRTC garbles or refuses some characters, which become `_`."""
    return re.sub(r'[^ -~]|["\\]', "_", "/" + file if file.startswith("<") else os.path.abspath(file))


def annotate(source: Source, start: Location) -> Source:
    """The same function with a `#line` before every line. What has no place of its own gets `start`.

    Inlined code keeps the lines of its definition, so each line of Python gets its own copy of the helpers it calls.
    Only `start`'s file is named, since ptxas mixes up the files of inlined code. Another's lines take their call's.
    """
    outline = source.outline
    assert outline is not None
    functions = {name: text for name, whole in outline.helpers.items() if (text := _function(whole))}
    numbers: dict[str, int] = {}
    copies: dict[str, str] = {}

    def located(text: str, directive: str) -> str:
        def own_copy(call: re.Match[str]) -> str:
            if call[0] not in functions:
                return call[0]
            name = f"{call[0]}_at{numbers.setdefault(directive, len(numbers))}"
            if name not in copies:
                definition = re.sub(rf"(?<![.\w]){call[0]}\(", f"{name}(", functions[call[0]])
                copies[name] = located(definition, directive)  # after those that it calls
            return name

        return "\n".join(directive + line for line in re.sub(_CALL, own_copy, text).split("\n"))

    def directive(place: Location | None) -> str:
        while place is not None and place.file != start.file:
            place = place.caller
        return f'#line {max((place or start).line, 1)} "{spelled(start.file)}"\n'

    entry = PREFIX + source.entry
    heading = outline.heading.replace(f" {source.entry}(", f" {entry}(", 1)
    body = [located(text, directive(place)) for text, place in ((heading, None), *outline.body, ("}", None))]
    originals = [directive(None) + line for text in outline.helpers.values() for line in text.split("\n")]
    text = "\n".join([outline.preamble, *originals, *copies.values(), *body, ""])
    return source._replace(text=text, entry=entry, line_info=True, outline=None)


def _function(definition: str) -> str | None:
    """A helper less the declarations before it, if that is one function with no shared memory of its own."""
    _, *functions = re.split(r"^(?=(?:template <.*> )?DEVICE )", definition, flags=re.MULTILINE)
    return functions[0] if len(functions) == 1 and not re.search(r"__shared__|\(shared\b", functions[0]) else None
