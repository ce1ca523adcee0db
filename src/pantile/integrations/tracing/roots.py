"""Lets traced code take `math.sqrt` of a size. Python's own needs a number, so a copy of the code gets another."""

from __future__ import annotations

import inspect
import math
import types
from typing import Any

from pantile.integrations.tracing.nodes import is_shape

_HOME = "__traced_globals__"


def _sqrt(x: Any) -> Any:
    return x**0.5 if is_shape(getattr(x, "_node", None)) else math.sqrt(x)


_MATH = types.ModuleType("math")
vars(_MATH).update(vars(math), sqrt=_sqrt)


def with_roots(function: Any, depth: int = 2) -> Any:
    """The function, or a copy if it or a global function that it names takes such a root."""
    if not (depth and inspect.isfunction(function)):
        return function
    names, home = function.__code__.co_names, function.__globals__
    own = {
        name: _sqrt if home[name] is math.sqrt else with_roots(home[name], depth - 1) for name in names if name in home
    }
    own |= {name: _MATH for name, value in own.items() if value is math and "sqrt" in names}
    if all(value is home[name] for name, value in own.items()):
        return function
    namespace = {**home, **own, _HOME: home}
    copy = types.FunctionType(function.__code__, namespace, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def globals_of(frame: types.FrameType) -> dict[str, Any]:
    """Those of the function that was written."""
    found: dict[str, Any] = frame.f_globals.get(_HOME, frame.f_globals)
    return found
