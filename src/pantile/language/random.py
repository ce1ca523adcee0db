"""Random numbers that are a function of a seed and coordinates, so that no schedule changes them."""

from __future__ import annotations

from pantile.ir.dtypes import float32, int64, uint32
from pantile.language.context import error
from pantile.language.maths import mul_high
from pantile.language.spans import Span
from pantile.language.tiles import Tile, as_tile

# The constants of Philox4x32-10.
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_ROUNDS = 10


def _words(operand: Span | Tile | int) -> tuple[Tile, Tile]:
    """The low and high words of an integer, which do not depend on its dtype."""
    tile = operand.index if isinstance(operand, Span) else as_tile(operand)
    if not tile.dtype.is_integer:
        raise error(f"a seed or a coordinate must be an integer, got {operand!r}")
    return tile.astype(uint32), (tile.astype(int64) >> 32).astype(uint32)


def _philox(counter: list[Tile], key: list[Tile]) -> list[Tile]:
    first, second = _MULTIPLIERS
    for _ in range(_ROUNDS):
        a, b, c, d = counter
        counter = [mul_high(c, second) ^ b ^ key[0], c * second, mul_high(a, first) ^ d ^ key[1], a * first]
        key = [word + step for word, step in zip(key, _KEY_STEPS, strict=True)]
    return counter


def random_bits4(seed: Tile | int, *coordinates: Span | Tile | int) -> tuple[Tile, ...]:
    """Four independent tiles of `random_bits` for the cost of one, of which that is the first."""
    state, words = list(_words(seed)), [_words(coordinate) for coordinate in coordinates]
    zero = as_tile(0, uint32)
    for first in range(0, max(len(words), 1), 4):
        key, group = state[:2], words[first : first + 4]
        for i, (_, high) in enumerate(group):
            if high._value.facts is None or high._value.facts.high:
                key[i % 2] += high * _MULTIPLIERS[i // 2]
        state = _philox([low for low, _ in group] + [zero] * (4 - len(group)), key)
    return tuple(state)


def random_bits(seed: Tile | int, *coordinates: Span | Tile | int) -> Tile:
    """32 random bits as uint32 for each element of the integer coordinates, which broadcast. It is Philox4x32-10."""
    return random_bits4(seed, *coordinates)[0]


def _unit_interval(bits: Tile) -> Tile:
    return ((bits >> 9).astype(float32) + 0.5) * 2.0**-23


def uniform(seed: Tile | int, *coordinates: Span | Tile | int) -> Tile:
    """Random float32 numbers strictly between 0 and 1, keyed as for `random_bits`."""
    return _unit_interval(random_bits(seed, *coordinates))


def uniform4(seed: Tile | int, *coordinates: Span | Tile | int) -> tuple[Tile, ...]:
    """Four independent tiles of `uniform` for the cost of one, of which that is the first."""
    return tuple(map(_unit_interval, random_bits4(seed, *coordinates)))
