"""Symbolic sizes: numbers that write down what is done with them, so that it can be done again with other values.

Arithmetic on a `Symbol` adds a line to its `Tape`. Whatever lets its value steer the code, such as a comparison, a hash
or `int`, adds a guard. So for other values that pass every guard, the same code would have taken the same path.
"""

from __future__ import annotations

import functools
import math
import operator
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")

_NAME = re.compile(r"\bv\d+")
_NUMBERS = (int, float, bool)

_active: ContextVar[Tape | None] = ContextVar("pantile_tape", default=None)


class NotSymbolic(Exception):
    """The code does something that a tape cannot repeat."""


class Symbol:
    """Passes for the int or float `value`. Without a `tape`, as it is once a guard has fixed it, it is a constant."""

    __slots__ = ("name", "tape", "value")

    def __init__(self, tape: Tape, name: str, value: Any) -> None:
        self.tape: Tape | None = tape
        self.name, self.value = name, value

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self.value)

    def __bool__(self) -> bool:
        return bool(operator.ne(self, 0))

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def bit_length(self) -> Any:
        return apply(int.bit_length, self)

    def __getattr__(self, name: str) -> Any:
        return getattr(fixed(self), name)


class _Made(NamedTuple):
    """Stands for what `later` will give."""

    name: str


def fixed(number: Any) -> Any:
    """The plain value, which a guard then requires."""
    if type(number) is not Symbol:
        return number
    if number.tape is not None:
        number.tape.guard(number.name, number.value)
        number.tape = None
    return number.value


def example(value: Any) -> Any:
    """The plain value, or a dict of them, with no guard. Nothing but a `require` of the outcome may come of it."""
    if type(value) is dict:
        return {name: example(each) for name, each in value.items()}
    return value.value if type(value) is Symbol else value


def apply(function: Callable[..., T], *numbers: Any) -> T:
    """A pure function of numbers that gives a number, and that needs plain ones."""
    value = function(*map(example, numbers))
    if tape := _tape_of(*numbers):
        made: T = tape.symbol(tape.call(function, numbers), value)
        return made
    return value


def require(function: Callable[[dict[str, int]], Hashable], sizes: dict[str, int]) -> None:
    """Guards what the function now gives for these sizes. It may give None for "unknown", which passes no guard."""
    if tape := _tape_of(*sizes.values()):
        if (value := function(example(sizes))) is None:
            refuse("an unknown outcome")
        tape.guard(tape.call(function, [sizes]), value)


def later(function: Callable[..., T], *arguments: Any) -> T:
    """Calls the function, or has the tape do so after its guards. Only another `later` can then use the result.

    Symbols may lie in tuples, lists, dicts and objects that give their constructor's arguments as `_parts()`.
    """
    tape = _active.get()
    return function(*arguments) if tape is None else tape.defer(function, arguments)


def refuse(reason: str) -> None:
    """Marks a path that must only see plain numbers."""
    if _active.get() is not None:
        raise NotSymbolic(reason)


def _tape_of(*numbers: Any) -> Tape | None:
    for number in numbers:
        if type(number) is Symbol and number.tape is not None:
            return number.tape
    return None


class Tape:
    """The lines of a function of `inputs`. Each that is not `free` must keep its value."""

    def __init__(self, values: Sequence[int], free: Sequence[bool]) -> None:
        self._symbols: dict[str, Symbol] = {}
        self._lines: dict[str, tuple[str | None, str]] = {}  # by text: the name that it is given, or None for a guard
        self._deferred: list[str] = []
        self._constants: dict[int, tuple[str, Any]] = {}
        self.inputs = [*values]
        for at in (at for at, is_free in enumerate(free) if is_free):
            self.inputs[at] = self.symbol(f"inputs[{at}]", values[at])
        if pinned := [at for at, is_free in enumerate(free) if not is_free]:
            pick = operator.itemgetter(*pinned)
            self.test(f"{self.text(pick)}(inputs) == {self._constant(pick(values))}", True)

    @contextmanager
    def recording(self) -> Iterator[None]:
        token = _active.set(self)
        try:
            yield
        finally:
            _active.reset(token)
            for symbol in self._symbols.values():
                symbol.tape = None

    def symbol(self, text: str, value: Any) -> Any:
        if type(value) not in (int, float):
            self.guard(text, value)
            return value
        if text not in self._symbols:
            self._symbols[text] = Symbol(self, name := f"v{len(self._symbols)}", value)
            self._lines[text] = name, f"{name} = {text}"
        return self._symbols[text]

    def test(self, text: str, outcome: bool) -> None:
        line = f"if {'not ' * outcome}({text}): return {len(self._lines)}, None"
        self._lines.setdefault(f"if {text}", (None, line))

    def guard(self, text: str, value: Hashable) -> None:
        line = f"if (found := {text}) != {self._constant(value)}: return {len(self._lines)}, found"
        self._lines.setdefault(f"is {text}", (None, line))

    def call(self, function: Callable[..., Any], arguments: Sequence[Any]) -> str:
        return f"{self._constant(function)}({', '.join(map(self.text, arguments))})"

    def defer(self, function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        self._deferred.append(f"m{len(self._deferred)} = {self.call(function, arguments)}")
        return _Made(f"m{len(self._deferred) - 1}")

    def text(self, value: Any) -> str:
        kind = type(value)
        if kind is Symbol:
            return value.name if value.tape is self else self.text(value.value)
        if kind is int or kind is bool or value is None:
            return f"({value})"
        if kind is _Made:
            return str(value.name)
        if kind is tuple or kind is list:
            items = "".join(f"{self.text(each)}, " for each in value)
            return f"({items})" if kind is tuple else f"[{items}]"
        if kind is dict:
            return f"{{{', '.join(f'{key!r}: {self.text(each)}' for key, each in value.items())}}}"
        if isinstance(value, tuple) and hasattr(kind, "_fields"):
            return self.call(kind, value)
        return self.call(kind, value._parts()) if hasattr(kind, "_parts") else self._constant(value)

    def _constant(self, value: Any) -> str:
        return self._constants.setdefault(id(value), (f"c{len(self._constants)}", value))[0]

    def function(self, result: Any) -> Callable[[Sequence[int]], Any]:
        """Gives the result for other inputs, or else a plain tuple: which guard failed first, and what it found."""
        lines = [f"return {self.text(result)}", *self._deferred[::-1]]
        used = set(_NAME.findall(" ".join(lines)))
        for name, line in reversed(self._lines.values()):
            if name is None or name in used:
                lines.append(line)
                used.update(_NAME.findall(line))
        scope = dict(self._constants.values())
        exec(_compiled("\n    ".join(["def resized(inputs):", *lines[::-1]])), scope)
        made: Callable[[Sequence[int]], Any] = scope["resized"]
        return made


@functools.lru_cache(maxsize=256)
def _compiled(source: str) -> Any:
    return compile(source, "<pantile sizes>", "exec")


def _arithmetic(sign: str, function: Callable[..., Any], neutral: int | None, reflected: bool) -> Callable[..., Any]:
    may_be_first = sign in ("+", "*")

    def method(self: Symbol, other: Any) -> Any:
        left, right = (other, self) if reflected else (self, other)
        if type(example(other)) not in _NUMBERS:
            return function(fixed(left), fixed(right))
        if type(other) is int and other == neutral and (may_be_first or not reflected) and type(self.value) is int:
            return self
        if sign in ("/", "//", "%"):
            bool(right)  # a division by zero must fail a guard, even if its result is not used
        value, tape = function(example(left), example(right)), _tape_of(self, other)
        return value if tape is None else tape.symbol(f"{tape.text(left)} {sign} {tape.text(right)}", value)

    return method


def _comparison(sign: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: Symbol, other: Any) -> Any:
        if type(example(other)) not in _NUMBERS:
            is_foreign = other is None or other is Ellipsis or type(other) is str
            return NotImplemented if is_foreign else function(fixed(self), other)
        outcome, tape = function(self.value, example(other)), _tape_of(self, other)
        if tape is None or (left := tape.text(self)) == (right := tape.text(other)):
            return outcome
        if sign not in ("==", "!="):
            tape.test(f"{left} {sign} {right}", outcome)
            return outcome
        tape.test(f"{left} == {right}", is_equal := outcome == (sign == "=="))
        if is_equal and type(self.value) is type(example(other)) is int:
            _unify(self, other)
        return outcome

    return method


def _unify(first: Symbol, second: Any) -> None:
    """Integers that a guard has found equal need only one name."""
    if type(second) is not Symbol or second.tape is None:
        first.tape = None
    elif first.tape is None:
        second.tape = None
    else:
        first.name = second.name = min(first.name, second.name, key=lambda name: int(name[1:]))


def _define() -> None:
    signs = {"add": "+", "sub": "-", "mul": "*", "floordiv": "//", "truediv": "/", "mod": "%", "pow": "**"}
    signs |= {"and": "&", "or": "|", "xor": "^", "lshift": "<<", "rshift": ">>"}
    neutral = {"+": 0, "-": 0, "*": 1, "//": 1}
    methods: dict[str, Callable[..., Any]] = {}
    for name, sign in signs.items():
        for prefix in ("", "r"):
            methods[prefix + name] = _arithmetic(
                sign, getattr(operator, f"__{name}__"), neutral.get(sign), bool(prefix)
            )
    for name, sign in {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}.items():
        methods[name] = _comparison(sign, getattr(operator, name))
    unary: list[Any] = [operator.neg, operator.pos, operator.invert, abs, round, math.floor, math.ceil, math.trunc]
    for each in unary:
        methods[each.__name__] = lambda self, *more, function=each: apply(function, self, *more)
    plain: list[Any] = [operator.index, int, float, hash, repr, str, format]
    for each in plain:
        methods[each.__name__] = lambda self, *more, function=each: function(fixed(self), *more)
    methods["reduce_ex"] = lambda self, _: (type(self.value), (fixed(self),))
    for name, method in methods.items():
        setattr(Symbol, f"__{name}__", method)


_define()
