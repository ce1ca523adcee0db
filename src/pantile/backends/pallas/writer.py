"""Lines of Python, and the name of each value in them.

A tile is a matrix there: one with a single axis is a row. A scalar lives in the scalar unit, unless its dtype is
narrow, which that unit lacks; it is then a matrix of one element.
"""

from __future__ import annotations

import builtins
import keyword
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager

from pantile.backends.pallas.layouts import dtype_name
from pantile.ir.core import Value
from pantile.ir.dtypes import bool_, float32, int32
from pantile.ir.names import Names

HELPERS = (
    *("Outbox", "branch", "check", "cut", "dot", "expm1", "extract", "floor_divide", "floor_mod", "launch", "loop"),
    *("merge", "mul_high", "now", "pad", "repeat", "scalar", "scan", "show", "to_integer", "turn", "unpad", "when"),
)
"""What generated code may import from the prelude."""

_RESERVED = {*HELPERS, *keyword.kwlist, *dir(builtins), "_", "jnp", "lax", "pl", "pltpu", "kernel", "interpret"}


def matrix(value: Value) -> tuple[int, ...]:
    return (1, 1, *value.shape)[-2:]


def is_vector(value: Value) -> bool:
    return bool(value.shape) or value.dtype.is_narrow


def transposed(text: str) -> str:
    """A transpose stays an expression, so that a dot can take it into its dimension numbers."""
    return text.removesuffix(".T") if text.endswith(".T") else f"{text}.T"


def as_tuple(items: list[str]) -> str:
    return f"({', '.join(items)}{',' * (len(items) == 1)})"


class Writer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.names: dict[Value, str] = {}
        self.fresh = Names(_RESERVED).fresh
        self._depth = 1

    def line(self, text: str) -> None:
        self.lines.append("    " * self._depth + text if text else "")

    @contextmanager
    def function(self, name: str, *params: str) -> Iterator[None]:
        """Values that are named inside are forgotten afterwards."""
        if self.lines and self.lines[-1] and not self.lines[-1].lstrip().startswith("@"):
            self.line("")
        self.line(f"def {name}({', '.join(params)}):")
        outer, self.names = self.names, dict(self.names)
        self._depth += 1
        yield
        self._depth -= 1
        self.names = outer
        self.line("")

    def tidied(self) -> list[str]:
        """The lines, less definitions that nothing uses and the comments that then head nothing."""
        used: set[str] = set()
        kept: list[str] = []
        for line in reversed(self.lines):
            text = line.strip()
            name, assigns, _ = text.partition(" = ")
            if text.startswith("#"):
                if kept and kept[-1].strip().startswith("#"):
                    continue
                if kept and not kept[-1]:  # it heads a function
                    kept.insert(-1, line)
                    continue
            elif assigns and name.isidentifier() and name not in used:
                continue
            else:
                used.update(re.findall(r"\w+", text))
            kept.append(line)
        return kept[::-1]

    def declare(self, value: Value, hint: str = "v") -> str:
        self.names[value] = self.fresh(value.name or hint)
        return self.names[value]

    def define(self, value: Value, text: str) -> None:
        if text.removesuffix(".T").isidentifier():
            self.names[value] = text
        else:
            self.line(f"{self.declare(value)} = {text}")

    def literal(self, value: Value) -> str:
        """As `typed`, but a bare number where JAX would give one the right dtype."""
        number = value.constant
        if number is None or value.dtype not in (int32, float32):
            return self.typed(value)
        return _number(number)

    def typed(self, value: Value) -> str:
        number = value.constant
        if number is None:
            return self.names[value]
        if value.dtype.is_narrow:
            return f"jnp.full((1, 1), {_number(number)}, {dtype_name(value.dtype)})"
        return f"{dtype_name(value.dtype)}({bool(number) if value.dtype is bool_ else _number(number)})"

    def vector(self, value: Value) -> str:
        """The value as a matrix, even if it is a scalar."""
        return self.typed(value) if is_vector(value) else f"jnp.full((1, 1), {self.typed(value)})"


def _number(number: float) -> str:
    return repr(number) if math.isfinite(number) else repr(number).replace("inf", "jnp.inf").replace("nan", "jnp.nan")
