"""What a rule of `patch` returns."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple


class Match(NamedTuple):
    """A rule's answer for a module that it can put on Pantile.

    Attributes:
        operator: What the report says that the module now calls.
        forward: `forward(module, *args, **kwargs)`, which runs in place of the module's own.
        form: Any data about this module that can be pickled. `forward` reads it as `module._form`.
        fuses: The names of children whose work `forward` does itself, which the report then leaves out.
    """

    operator: str | None
    forward: Any
    form: Any = None
    fuses: tuple[str, ...] = ()


Decision = Match | str | None
"""A string says why the module must be left, and None passes it on to the next rule."""

Rule = Callable[[Any], Decision]
"""It takes a module. In Pantile's own, `forward` may also be a `Replacement` class, a `Rewrite`, or None to keep it."""

FunctionRule = Callable[[Any, Any], Decision]
"""It takes a global function, and a module whose methods name it. `forward` gets the function, then its arguments.

That `forward` is pickled with the model, and is part of a class's key: a plain function, or a frozen dataclass.
"""
