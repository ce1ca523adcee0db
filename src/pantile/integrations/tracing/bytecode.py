"""What a traced function's bytecode shows, and no stand-in could notice."""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
import math
import re
from types import CodeType, FrameType
from typing import NamedTuple

_MEMBERS = ("LOAD_ATTR", "LOAD_METHOD")
_STAR_MAKERS = ("LIST_EXTEND", "LIST_APPEND", "LIST_TO_TUPLE", "CALL_INTRINSIC_1")
_STAR_USERS = ("LIST_EXTEND", "CALL_FUNCTION_EX", "CALL")
_OBJECTIONS = {
    "PUSH_EXC_INFO": "it handles exceptions or enters a context",
    **dict.fromkeys(("MATCH_CLASS", "MATCH_MAPPING", "MATCH_SEQUENCE"), "it matches a pattern"),
    **dict.fromkeys(("STORE_GLOBAL", "STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "IMPORT_NAME"), "it changes state"),
    **dict.fromkeys(("DELETE_GLOBAL", "DELETE_ATTR", "DELETE_SUBSCR"), "it changes state"),
}


class Facts(NamedTuple):
    """Those of one function.

    Attributes:
        paths: The globals that it reads, each with the attributes that it then reads.
        asks_none: Whether it asks if something is None.
        asked: What it asks that of, other than attributes: variables by name, and anything else as "".
        last_asked: The offset past which it asks no more.
    """

    paths: tuple[tuple[str, ...], ...]
    objection: str | None
    asks_none: bool
    asked: frozenset[str]
    last_asked: float


@functools.cache
def _steps(code: CodeType) -> list[dis.Instruction]:
    """Python 3.13 joins two loads or stores of variables in one instruction. Here they are two."""
    steps = []
    for step in dis.get_instructions(code):
        if len(kinds := re.findall("(?:LOAD|STORE)_FAST", step.opname)) == 2:
            steps += [step._replace(opname=kind, argval=name) for kind, name in zip(kinds, step.argval)]
        elif step.opname not in ("EXTENDED_ARG", "PRECALL"):
            steps.append(step)
    return steps


def steps_from(frame: FrameType) -> list[dis.Instruction]:
    """The instruction that a frame is at, and the next three."""
    return list(itertools.islice((each for each in _steps(frame.f_code) if each.offset >= frame.f_lasti), 4))


def reads_member(frame: FrameType) -> bool:
    """Whether it is at `x.name`, and not in `getattr` or `hasattr`."""
    return steps_from(frame)[0].opname in _MEMBERS


def asserts(frame: FrameType) -> bool:
    """Whether the truth that it is asking for is all the condition of an `assert`."""
    jump, *rest = (each.opname for each in steps_from(frame) if each.opname not in ("TO_BOOL", "COMPARE_OP"))
    return jump.endswith("IF_TRUE") and rest[:1] == ["LOAD_ASSERTION_ERROR"]


@functools.cache
def facts(code: CodeType) -> Facts:
    steps = _steps(code)
    objection = next((_OBJECTIONS[each.opname] for each in steps if each.opname in _OBJECTIONS), None)
    tested = [at - 1 for at, step in enumerate(steps) if step.opname.endswith("_NONE")]
    for at, step in enumerate(steps):
        if step.opname == "IS_OP" and _is_none(steps[at - 1]):
            tested.append(at - 2)
        elif step.opname == "IS_OP":
            objection = "it compares with `is`"
        elif step.opname in _MEMBERS and step.argval == "__class__":
            objection = "it asks for a class"
    if code.co_flags & inspect.CO_VARKEYWORDS:
        rest = inspect.getargs(code).varkw
        uses = [b for a, b in itertools.pairwise(steps) if "LOAD_FAST" in a.opname and a.argval == rest]
        if rest in code.co_cellvars or any(each.opname != "DICT_MERGE" for each in uses):
            objection = f"it looks into its {rest}"
    if _looks_into_stars(steps):
        objection = "it looks into a list of unpacked sizes"
    asked = frozenset(name for at in tested if (name := _operand(code, at)) is not None)
    loops = any("BACKWARD" in each.opname for each in steps)
    last = math.inf if loops else max((steps[at].offset for at in tested), default=0)
    paths = (_path(steps[at:]) for at, step in enumerate(steps) if step.opname == "LOAD_GLOBAL")
    return Facts(tuple(dict.fromkeys(paths)), objection, bool(tested), asked, last)


@functools.cache
def stored(code: CodeType) -> frozenset[str]:
    """The attributes and the globals that it sets."""
    return frozenset(each.argval for each in _steps(code) if each.opname in ("STORE_ATTR", "STORE_GLOBAL"))


def _is_none(step: dis.Instruction) -> bool:
    return step.opname == "LOAD_CONST" and step.argval is None


def _operand(code: CodeType, at: int) -> str | None:
    """The variable that an instruction loads, None for an attribute, or else an empty name."""
    before, step = _steps(code)[at - 1], _steps(code)[at]
    if step.opname == "LOAD_ATTR" or (step.opname == "CALL" and _is_none(before) and "getattr" in code.co_names):
        return None
    return step.argval if "LOAD_FAST" in step.opname or step.opname == "LOAD_DEREF" else ""


def _path(steps: list[dis.Instruction]) -> tuple[str, ...]:
    members = itertools.takewhile(lambda each: each.opname in _MEMBERS, steps[1:])
    return tuple(each.argval for each in (steps[0], *members))


def _looks_into_stars(steps: list[dis.Instruction]) -> bool:
    """`*x.shape` is one element in the list that it goes to, so that list may only be passed on."""
    stores = [after for step, after in itertools.pairwise(steps) if step.opname in _STAR_MAKERS]
    stores += [steps[at + 1 + (step.arg or 0) % 256] for at, step in enumerate(steps) if step.opname == "UNPACK_EX"]
    lists = {step.argval for step in stores if step.opname.startswith("STORE")}
    loads = [b for a, b in itertools.pairwise(steps) if "LOAD_FAST" in a.opname and a.argval in lists]
    return any(after.opname not in _STAR_USERS for after in loads)
