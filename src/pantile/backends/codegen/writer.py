"""C++ text: names, scopes, and statements that are repeated for each register of a vector.

A vector is a list of terms, so picking from one or building a constant emits nothing. A repeated statement becomes
one unrolled loop when each of its operands is a formula of the loop's index, and is otherwise written out. Either
way every array index is a constant to the vendor's compiler, and nothing needs local memory.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from pantile.ir.errors import Location
from pantile.ir.names import ascii_name

_SHORTEST_LOOP = 3


class Term(NamedTuple):
    """One register's value, as text that needs no brackets.

    `number` is an index into `variable`, or with no variable the value of an integer literal.
    """

    text: str
    ctype: str
    variable: str | None = None
    number: int | None = None


Terms = Sequence[Term]


def integer(number: int, ctype: str = "int") -> Term:
    suffix = {"int": "", "u32": "u", "i64": "ll", "u64": "ull"}[ctype]
    if number == -(1 << (31 if ctype == "int" else 63)):  # its magnitude is no literal of the type
        text = f"({number + 1}{suffix} - 1)"
    else:
        text = f"({number}{suffix})" if number < 0 else f"{number:#x}{suffix}" if number >> 24 else f"{number}{suffix}"
    return Term(text, ctype, None, number)


def formula(numbers: Sequence[int]) -> str | None:
    """`numbers[i]` as a sum over the digits of `i` in some mixed radix, if it is one."""
    first, count, place = numbers[0], len(numbers), 1
    parts, built = [], [first]
    while place < count:
        step, left, radix = numbers[place] - first, count // place, 2
        while radix < left and numbers[radix * place] == first + radix * step:
            radix += 1
        while left % radix:
            radix -= 1
        if radix == 1:
            return None
        if step:
            digit = "i" + (f" / {place}" if place > 1 else "") + (f" % {radix}" if radix < left else "")
            parts.append(digit + (f" * {step}" if step != 1 else ""))
        built = [number + digit * step for digit in range(radix) for number in built]
        place *= radix
    if built != list(numbers):
        return None
    return " + ".join([*reversed(parts), *([str(first)] if first or not parts else [])])


def _rolled(column: Terms) -> str | None:
    """An expression in `i` for the i-th term."""
    first = column[0]
    if all(term == first for term in column):
        return first.text
    numbers = [term.number for term in column if term.variable == first.variable and term.number is not None]
    found = formula(numbers) if len(numbers) == len(column) and max(map(abs, numbers)) < 1 << 30 else None
    if found is None:
        return None
    if first.variable:
        return f"{first.variable}[{found}]"
    return f"({found})" if first.ctype == "int" else f"({first.ctype})({found})"


def identifier(name: str) -> str:
    """Any name as one that is not reserved in C++, once it has a suffix."""
    plain = re.sub(r"[^a-z0-9]+", "_", ascii_name(name).lower()).strip("_")
    return plain if plain[:1].isalpha() else f"n{plain}"


class Writer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.location: Location | None = None  # of the statements that follow
        self.places: dict[int, Location | None] = {}  # of each of `lines` that is no comment
        self._shown = ""
        self._depth = 1
        self._counts: dict[str, int] = {}

    def line(self, text: str) -> None:
        indent = "  " * self._depth
        if self.location is not None and (place := str(self.location)) != self._shown:
            self._shown = place
            self.lines.append(f"{indent}// {re.sub(r'[^ -~]', '?', place)}")
        self.places[len(self.lines)] = self.location
        self.lines.append(indent + text)

    @contextmanager
    def scope(self, opening: str) -> Iterator[None]:
        if opening == "else":
            self.lines[-1] += " else {"
        else:
            self.line(opening + " {")
        place = self.places.get(len(self.lines) - 1)
        self._depth += 1
        yield
        self._depth -= 1
        self.places[len(self.lines)] = place
        self.lines.append("  " * self._depth + "}")

    def name(self, hint: str | None) -> str:
        """A new name. It ends in `_` and a number, as no keyword, parameter or helper does."""
        stem = identifier(hint or "t")
        self._counts[stem] = self._counts.get(stem, 0) + 1
        return f"{stem}_{self._counts[stem]}"

    def declare(self, hint: str | None, ctype: str, count: int) -> list[Term]:
        """Registers that are yet to be assigned. They are consecutive, so `&term` points at a run of them."""
        name = self.name(hint)
        self.line(f"{ctype} {name}[{count}];" if count > 1 else f"{ctype} {name};")
        if count == 1:
            return [Term(name, ctype, name)]
        return [Term(f"{name}[{index}]", ctype, name, index) for index in range(count)]

    def each(self, statement: Callable[..., str], *columns: Terms) -> None:
        """Writes `statement` of the first term of each column, then of the second... A lone term is repeated."""
        count = max(map(len, columns))
        rolled = [_rolled(column) for column in columns] if count >= _SHORTEST_LOOP else [None]
        if None in rolled:
            for row in range(count):
                self.line(statement(*(column[row if len(column) > 1 else 0].text for column in columns)) + ";")
        else:
            self.line("#pragma unroll")
            self.line(f"for (int i = 0; i < {count}; ++i) {statement(*rolled)};")

    def define(self, hint: str | None, ctype: str, expression: Callable[..., str], *columns: Terms) -> list[Term]:
        """New registers that hold `expression` of each row of the columns."""
        count = max(map(len, columns), default=1)
        if count == 1:
            name = self.name(hint)
            self.line(f"{ctype} {name} = {expression(*(column[0].text for column in columns))};")
            return [Term(name, ctype, name)]
        result = self.declare(hint, ctype, count)
        self.each(lambda to, *terms: f"{to} = {expression(*terms)}", result, *columns)
        return result

    def copy(self, hint: str | None, terms: Terms) -> list[Term]:
        return self.define(hint, terms[0].ctype, str, terms)

    def assign(self, targets: Sequence[Terms], sources: Sequence[Terms]) -> None:
        """Assigns every source to its target as if at once."""
        changes = [(to, terms) for to, terms in zip(targets, sources, strict=True) if list(to) != list(terms)]
        written = {to[0].variable for to, _ in changes}
        safe = [self.copy(None, terms) if written & {t.variable for t in terms} else terms for _, terms in changes]
        for (to, _), terms in zip(changes, safe, strict=True):
            self.each("{} = {}".format, to, terms)
