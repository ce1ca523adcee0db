"""What a function's bytecode says that it reads."""

from __future__ import annotations

import dis
import functools
from collections.abc import Iterator
from types import CodeType
from typing import Literal, NamedTuple


class Chain(NamedTuple):
    """A read such as `cfg.model.gain`: a global, a closure cell or an imported module, and attributes of it in turn."""

    origin: Literal["global", "cell", "import"]
    name: str
    attributes: tuple[str, ...]


def names_in(code: CodeType) -> Iterator[str]:
    """The global and attribute names that a function, or one inside it, may read."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in(constant)


@functools.lru_cache(maxsize=1024)
def chains_in(code: CodeType) -> tuple[Chain, ...]:
    """Every read from outside itself by a function, or by one inside it."""
    found: list[Chain] = []
    following = False
    for each in dis.get_instructions(code):
        if each.opname == "EXTENDED_ARG":
            continue
        if following and each.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            found[-1] = found[-1]._replace(attributes=(*found[-1].attributes, each.argval))
            continue
        count = len(found)
        if each.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
            found.append(Chain("global", each.argval, ()))
        elif each.opname.startswith("LOAD_") and each.opname.endswith("DEREF"):
            found.append(Chain("cell", each.argval, ()))
        elif each.opname == "IMPORT_NAME":
            found.append(Chain("import", each.argval, ()))
        following = len(found) > count
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            found += chains_in(constant)
    return tuple(dict.fromkeys(each for each in found if each.origin != "cell" or each.name in code.co_freevars))


@functools.lru_cache(maxsize=1024)
def matches(code: CodeType) -> bool:
    """Whether a function has a class pattern, which reads attributes that `names_in` does not give."""
    inner = [each for each in code.co_consts if isinstance(each, CodeType)]
    return dis.opmap["MATCH_CLASS"] in code.co_code[::2] or any(map(matches, inner))
