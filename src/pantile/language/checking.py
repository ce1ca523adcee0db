"""Assertions that are made while a kernel runs."""

from __future__ import annotations

from typing import Any

from pantile.language.context import current, error
from pantile.language.tiles import aligned, as_tile, meet, spread, truth


def check(condition: Any, message: str, *, got: Any = None, interpreter_only: bool = False) -> None:
    """Raises `CheckError` with `message` unless the condition holds, in every live element if it is a tile.

    The interpreter raises at once, and adds the value of `got` at the first failure. A GPU is never waited for: the
    kernel goes on, and a later call raises. `interpreter_only` leaves the check out of a chip's code, for a kernel
    that shows the failure in its result, as NaN.
    """
    if not isinstance(message, str):
        raise error(f"the message of a check must be a string, got {message!r}")
    if not isinstance(interpreter_only, bool):
        raise error(f"interpreter_only must be True or False, got {interpreter_only!r}")
    context, tiles = current(), [truth(condition)]
    if tiles[0]._value.constant == 1:
        return
    if got is not None and not context.threaded:
        tiles = aligned([*tiles, as_tile(got)])
        axes = meet(*(tile._value.type.axes for tile in tiles))
        tiles = [spread(tile, axes) for tile in tiles]
    operands = [tile.pad(True)._value for tile in tiles]
    context.builder.op("check", operands, message=message, interpreter_only=interpreter_only)
