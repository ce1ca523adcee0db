"""Watches a function run, and stops it before it does anything that would not show in its graph."""

from __future__ import annotations

import builtins
import gc
import inspect
import math
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from pantile.integrations.redirects import reader
from pantile.integrations.tracing.bytecode import facts
from pantile.integrations.tracing.nodes import Node, apply, equal
from pantile.integrations.tracing.roots import globals_of
from pantile.integrations.tracing.symbols import Recorder, Star, Symbol, is_scalar, stand_ins

_PURE_BUILTINS = (abs, getattr, hasattr, len, max, min)
_ACTIVATIONS = ("transformers.activations", "torch.nn.modules.activation")
_PURE_MODULES = ("math", "torch")
_OPERATOR_MODULES = ("torch._C._nn", "torch._C._fft", "torch._C._linalg", "torch._C._special")


def _is_code(value: Any) -> bool:
    if inspect.ismodule(value):
        return value.__name__.partition(".")[0] in _PURE_MODULES
    is_table = isinstance(value, dict) and type(value).__module__ == "transformers.activations"
    return is_table or inspect.isroutine(value) or (inspect.isclass(value) and value is not type)


def _has(owner: Any, name: str) -> bool:
    """Asking a module might start an import."""
    return name in vars(owner) if inspect.ismodule(owner) else hasattr(owner, name)


def _is_table_activation(frame: FrameType) -> bool:
    """Whether this is either half of transformers' `ACT2FN[name](x)`, which makes a module and calls it."""
    is_step = frame.f_code.co_name in ("__getitem__", "_wrapped_call_impl")
    return is_step and type(frame.f_locals.get("self")).__module__ in _ACTIVATIONS


def _is_operator(function: Any) -> bool:
    is_variable_function = getattr(torch._C._VariableFunctions, function.__name__, None) == function
    return is_variable_function or function.__module__ in _OPERATOR_MODULES


class _Operators(TorchFunctionMode):
    """Records PyTorch's functions. One that takes no stand-in would run now, and might draw random numbers."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not stand_ins((args, kwargs)):
            self._recorder.refuse(f"it calls {function.__name__}")
        return self._recorder.record(function.__name__, args, kwargs, function)


class Vetting:
    """A profile function. A library's function that the traced code calls must be one node, or known to be pure.

    Attributes:
        asked: The values that the code may have compared with None. If None is among them, any other may have been.
    """

    def __init__(self, recorder: Recorder) -> None:
        self.asks_none = False
        self.asked: set[Node | None] = set()
        self._recorder, self._depth = recorder, 0
        self._calls: list[tuple[str | None, int]] = []
        self._seen: set[CodeType] = set()
        self._asking: set[int] = set()  # frames

    def run(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        earlier, collects, self._recorder.follow = sys.getprofile(), gc.isenabled(), self._follow
        gc.disable()  # what the collector calls would be taken for the function's doing
        with _Operators(self._recorder):
            sys.setprofile(self)
            try:
                return function(*args, **kwargs)
            finally:
                sys.setprofile(earlier)
                self._recorder.finish()
                if collects:
                    gc.enable()

    def _follow(self, function: Callable[..., Any], *args: Any) -> Any:
        """Watches a function that a stand-in calls."""
        depth, self._depth = self._depth, 0
        try:
            return function(*args)
        finally:
            self._depth = depth

    def __call__(self, frame: Any, event: str, function: Any) -> None:
        if self._depth:
            self._depth += (event == "call") - (event == "return")
            if not self._depth:
                self._leave()
            return
        self._note_asked(frame.f_back if event == "call" else frame)
        if frame.f_globals is globals() and frame.f_code.co_name != "__torch_function__":
            return
        if event == "call":
            self._enter(frame)
        elif event == "c_call":
            is_pure = function in _PURE_BUILTINS or function.__module__ == "math"
            is_pure = is_pure and not (function is len and self._recorder.has_stars)
            if not (is_pure or _is_operator(function)):
                self._recorder.refuse(f"it calls {function.__name__}")
            self._recorder.may_lack = function in (getattr, hasattr)
            self._calls.append((None if is_pure else function.__name__, len(self._recorder.nodes)))
        elif event != "return":
            self._recorder.may_lack = False
            self._leave()

    def _enter(self, frame: FrameType) -> None:
        code, home = frame.f_code, str(frame.f_globals.get("__name__"))
        package, is_ours = home.partition(".")[0], home.startswith(__package__) or _is_table_activation(frame)
        if (
            is_ours
            or home == "torch.nn.functional"
            or (package == "torch" and "handle_torch_function" in code.co_names)
        ):
            self._depth = 1
            self._calls.append((None if is_ours else code.co_name, len(self._recorder.nodes)))
        elif package in sys.stdlib_module_names or (package == "torch" and code.co_name != "forward"):
            self._recorder.refuse(f"it calls {code.co_name}")
        elif self._seen and "**" in frame.f_locals.get(inspect.getargs(code).varkw or "", ()):
            self._recorder.refuse(f"it hands its keyword arguments to {code.co_name}")
        elif any(type(each) is Star for each in stand_ins(dict(frame.f_locals))):
            self._recorder.refuse(f"it hands unpacked sizes to {code.co_name}")
        else:
            self._vet(frame)

    def _leave(self) -> None:
        name, count = self._calls.pop()
        if name is not None and [node.op for node in self._recorder.nodes[count:]] != [name]:
            self._recorder.refuse(f"it calls {name}")

    def _note_asked(self, frame: FrameType) -> None:
        """A variable is looked at whenever its frame calls something, until it has been asked about."""
        if id(frame) in self._asking:
            found = facts(frame.f_code)
            values = (frame.f_locals.get(name) for name in found.asked)
            self.asked |= {each._node for each in values if type(each) is Symbol}
            if frame.f_lasti > found.last_asked:
                self._asking.remove(id(frame))

    def _vet(self, frame: FrameType) -> None:
        code, found = frame.f_code, facts(frame.f_code)
        if found.objection:
            self._recorder.refuse(found.objection)
        self.asks_none |= found.asks_none
        self.asked |= {None} if "" in found.asked else set()
        self._asking.add(id(frame))
        self._note_asked(frame)
        for path in () if code in self._seen else found.paths:
            self._guard(globals_of(frame), path)
        is_nested = any(each is code for outer in self._seen for each in outer.co_consts)
        self._seen.add(code)
        for name in () if is_nested else code.co_freevars:
            if not _is_code(frame.f_locals.get(name)):
                self._recorder.refuse(f"it reads {name} from an enclosing function")

    def _guard(self, namespace: dict[str, Any], path: tuple[str, ...]) -> None:
        """Of a global, and what it leads to, each call checks the numbers and the functions."""
        value, owner, count = namespace.get(path[0], getattr(builtins, path[0], None)), None, 1
        while count < len(path) and _is_code(value) and _has(value, path[count]):
            value, owner, count = getattr(value, path[count]), value, count + 1
        if not (is_scalar(value) or _is_code(value) or inspect.ismodule(owner)):
            self._recorder.refuse(f"it reads the global {'.'.join(path[:count])}")
        is_function = inspect.isroutine(value) and (owner is None or getattr(owner, path[count - 1]) is value)
        is_setting = is_scalar(value) and not inspect.ismodule(owner)
        if path[0] in namespace and owner is not math and (is_function or is_setting):
            self._recorder.guards.append(equal(apply(reader(namespace, ".".join(path[:count]))), value))
            self._recorder.rely_on(value, path[count - 1])
