"""Watches a function run, for anything that would not show in its graph. What is unknown is refused."""

from __future__ import annotations

import builtins
import dis
import functools
import importlib
import inspect
import sys
from collections.abc import Callable
from itertools import pairwise
from types import CodeType, FrameType
from typing import Any, NamedTuple

from pantile.integrations.tracing.nodes import apply, attribute, equal
from pantile.integrations.tracing.symbols import Recorder, is_scalar

_PURE_BUILTINS = (abs, getattr, hasattr, len, max, min)
_ACTIVATIONS = ("transformers.activations", "torch.nn.modules.activation")
_STAR_MAKERS = ("LIST_EXTEND", "LIST_APPEND", "LIST_TO_TUPLE", "CALL_INTRINSIC_1")
_STAR_USERS = ("LIST_EXTEND", "CALL_FUNCTION_EX", "PRECALL", "CALL")
_PURE_MODULES = ("math", "torch")


class _Facts(NamedTuple):
    """What a function's bytecode shows.

    Attributes:
        asks_none: Whether it asks if something is None, which no stand-in can notice.
        asked: What it asks that of, other than attributes: its parameters by name, and anything else as "".
    """

    names: tuple[str, ...]
    objection: str | None
    asks_none: bool
    asked: frozenset[str]


@functools.cache
def _facts(code: CodeType) -> _Facts:
    steps = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    opnames = {each.opname for each in steps}
    objection = "it handles exceptions or enters a context" if "PUSH_EXC_INFO" in opnames else None
    if opnames & {"STORE_GLOBAL", "STORE_ATTR", "STORE_SUBSCR", "IMPORT_NAME", "MATCH_CLASS"}:
        objection = "it changes state"
    tested = [before for before, step in pairwise(steps) if step.opname.endswith("_NONE")]
    for operand, other, step in zip(steps, steps[1:], steps[2:]):
        if step.opname == "IS_OP" and other.opname == "LOAD_CONST" and other.argval is None:
            tested.append(operand)
        elif step.opname == "IS_OP":
            objection = "it compares with `is`"
    names = tuple(dict.fromkeys(each.argval for each in steps if each.opname == "LOAD_GLOBAL"))
    if code.co_flags & inspect.CO_VARKEYWORDS:
        rest = inspect.getargs(code).varkw
        uses = [after for step, after in pairwise(steps) if "LOAD_FAST" in step.opname and rest in _names(step)]
        if rest in code.co_cellvars or any(after.opname != "DICT_MERGE" for after in uses):
            objection = f"it looks into its {rest}"
    if _looks_into_stars(steps):
        objection = "it looks into a list of unpacked sizes"
    parameters = inspect.getargs(code).args
    asked = (_names(each)[-1] if "LOAD_FAST" in each.opname else "" for each in tested if each.opname != "LOAD_ATTR")
    return _Facts(names, objection, bool(tested), frozenset(each if each in parameters else "" for each in asked))


def _looks_into_stars(steps: list[dis.Instruction]) -> bool:
    """`*x.shape` is one element in the list that it goes to, so that list may only be passed on."""
    stores = [after for step, after in pairwise(steps) if step.opname in _STAR_MAKERS]
    stores += [steps[at + 1 + (step.arg or 0) % 256] for at, step in enumerate(steps) if step.opname == "UNPACK_EX"]
    lists = {name for step in stores if step.opname.startswith("STORE") for name in _names(step)}
    loads = [after for step, after in pairwise(steps) if "LOAD_FAST" in step.opname and _names(step)[-1] in lists]
    return any(after.opname not in _STAR_USERS for after in loads)


def _names(step: dis.Instruction) -> tuple[str, ...]:
    return step.argval if isinstance(step.argval, tuple) else (step.argval,)


def _is_code(value: Any) -> bool:
    if inspect.ismodule(value):
        return value.__name__.partition(".")[0] in _PURE_MODULES
    is_table = isinstance(value, dict) and type(value).__module__ == "transformers.activations"
    return is_table or inspect.isroutine(value) or (inspect.isclass(value) and value is not type)


def _is_table_activation(frame: FrameType) -> bool:
    """Whether this is either half of transformers' `ACT2FN[name](x)`, which makes a module and calls it."""
    is_step = frame.f_code.co_name in ("__getitem__", "_wrapped_call_impl")
    return is_step and type(frame.f_locals.get("self")).__module__ in _ACTIVATIONS


class Vetting:
    """A profile function. A library's function that the traced code calls must be one node, or known to be pure."""

    def __init__(self, recorder: Recorder) -> None:
        self.asks_none = False
        self.asked: set[str] = set()
        self._recorder, self._depth = recorder, 0
        self._calls: list[tuple[str | None, int]] = []
        self._seen: set[CodeType] = set()

    def run(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        earlier = sys.getprofile()
        sys.setprofile(self)
        try:
            return function(*args, **kwargs)
        finally:
            sys.setprofile(earlier)

    def __call__(self, frame: FrameType, event: str, function: Any) -> None:
        if self._depth:
            self._depth += (event == "call") - (event == "return")
            if not self._depth:
                self._leave()
        elif frame.f_globals is globals():
            return
        elif event == "call":
            home, name = str(frame.f_globals.get("__name__")), frame.f_code.co_name
            package = home.partition(".")[0]
            if home.startswith("pantile.integrations.tracing") or _is_table_activation(frame):
                self._enter(None)
            elif package in sys.stdlib_module_names or (package == "torch" and name != "forward"):
                self._enter(name)
            elif self._seen and "**" in frame.f_locals.get(inspect.getargs(frame.f_code).varkw or "", ()):
                self._object(f"it hands its keyword arguments to {name}")
            elif frame.f_code not in self._seen:
                self._vet(frame)
        elif event == "c_call":
            is_pure = function in _PURE_BUILTINS or function.__module__ == "math"
            is_pure = is_pure and not (function is len and self._recorder.has_stars)
            self._calls.append((None if is_pure else function.__name__, len(self._recorder.nodes)))
        elif event != "return":
            self._leave()

    def _enter(self, name: str | None) -> None:
        self._depth = 1
        self._calls.append((name, len(self._recorder.nodes)))

    def _leave(self) -> None:
        name, count = self._calls.pop()
        if name is not None and [node.op for node in self._recorder.nodes[count:]] != [name]:
            self._object(f"it calls {name}")

    def _object(self, reason: str | None) -> None:
        self._recorder.objection = self._recorder.objection or reason

    def _vet(self, frame: FrameType) -> None:
        code, home = frame.f_code, str(frame.f_globals.get("__name__"))
        facts = _facts(code)
        self.asked |= {"" if self._seen else name for name in facts.asked}
        self._seen.add(code)
        self._object(facts.objection)
        self.asks_none |= facts.asks_none
        for name in facts.names:
            value = frame.f_globals.get(name, getattr(builtins, name, None))
            if is_scalar(value) and getattr(sys.modules.get(home), "__dict__", None) is frame.f_globals:
                self._recorder.guards.append(equal(attribute(apply(importlib.import_module, home), name), value))
            elif not _is_code(value):
                self._object(f"it reads the global {name}")
        is_nested = any(each is code for outer in self._seen for each in outer.co_consts)
        for name in () if is_nested else code.co_freevars:
            if not _is_code(frame.f_locals.get(name)):
                self._object(f"it reads {name} from an enclosing function")
