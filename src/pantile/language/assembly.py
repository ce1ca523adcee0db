"""Inline assembly on each element of a tile."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

from pantile.ir.core import Type
from pantile.ir.dtypes import bool_
from pantile.language import tiles
from pantile.language.context import current, error, tile_level
from pantile.language.origins import plain
from pantile.language.promotion import promote
from pantile.language.tiles import Operand, Tile, as_tile, kind_of
from pantile.targets.selectors import is_selector


def asm(text: str | Mapping[str, str], *operands: Operand, portable: Callable[..., Any]) -> Any:
    """Inline assembly for each element, where %0, %1 and so on are the results and then the operands.

    `portable(*operands)` computes the same in the language. It gives the results their dtypes, and runs on other
    targets, in the interpreter and in the simulator. Operands broadcast, and narrow ones are widened to 32 bits. The
    text must depend on its operands alone. A string is PTX; a dict has texts by target, with keys such as "sm_90a",
    "sm_89+", "cuda", "gfx942" and "hip", of which the narrowest applies.
    """
    tile_level("asm")
    texts = _texts(text)
    if not operands or not callable(portable):
        raise error("asm needs at least one operand, and a function of its operands as portable=")
    given = tiles.aligned([as_tile(each, promote([kind_of(each)])) for each in operands])
    returned = current().call(portable, *given)
    results = [as_tile(each) for each in (returned if isinstance(returned, tuple | list) else [returned])]
    for result in results:
        if result.dtype.is_narrow or result.dtype is bool_:
            raise error(
                f"asm's results have 32 or 64 bits, but portable gives {result!r}; bitcast or cast it afterwards"
            )
    _check_numbers(texts, len(results), len(given))
    both = tiles.aligned([*results, *given])
    axes = tiles.meet(*(each._axes for each in both))
    values = [each._value for each in both[len(results) :]]
    attrs = {"texts": texts, "dtypes": tuple(result.dtype for result in results)}
    made = []
    for position, result in enumerate(both[: len(results)]):
        meaning, type_ = tiles.spread(result, axes)._value, Type(result.dtype, plain(axes))
        made.append(
            Tile(current().builder.value("asm", [meaning, *values], type_, position=position, **attrs), axes=axes)
        )
    return tuple(made) if isinstance(returned, tuple | list) else made[0]


def _texts(text: Any) -> tuple[tuple[str, str], ...]:
    texts = {"cuda": text} if isinstance(text, str) else text
    if not isinstance(texts, Mapping) or not all(isinstance(each, str) for each in texts.values()):
        raise error(f"asm needs its text as a string, or a dict of them by target, got {text!r}")
    for name in texts:
        if not is_selector(name):
            raise error(f'asm has a text for {name!r}, which is not a GPU target, "cuda", "hip" or like "sm_89+"')
    return tuple(sorted(texts.items()))


def _check_numbers(texts: tuple[tuple[str, str], ...], results: int, operands: int) -> None:
    for _, text in texts:
        numbers = {int(number) for number in re.findall(r"%(\d+)", text.replace("%%", ""))}
        if max(numbers, default=0) >= results + operands:
            raise error(
                f"the text names %{max(numbers)}, but its results and operands end at %{results + operands - 1}"
            )
        if unset := set(range(results)) - numbers:
            raise error(f"the text never names its result %{min(unset)}")
