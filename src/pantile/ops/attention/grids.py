"""How a call with few queries or few programs fills a chip with wgmma: by packed heads, short tiles and splits."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import pantile as pt
from pantile.ops._rows import cdiv
from pantile.ops.attention.work import Work, head_tiles
from pantile.targets import Target

_ROWS = 64  # of a warpgroup
_BOXES = 2, 4, 8  # groups of heads whose packed queries TMA moves, which suits any length
_FEW_KEYS = 256  # are not worth splitting
_FILLS = {1: 1.0, 2: 1.0, 3: 0.85, 4: 0.91, 6: 0.73, 8: 0.85}  # the share of the chip that such clusters can take
_MOST_WAVES = 3  # with more, the last one's idle share costs less than a split
_RINGS = 192 << 10  # bytes of k and v on a multiprocessor


def arrangement(scores: tuple[int, ...], group: int, head: int, target: Target) -> dict[str, Any]:
    """The forward kernel's constants, for `[B, H, Sq, Sk]` scores of which `group` heads could share a tile."""
    batch, heads, queries, keys = scores
    is_large = batch * heads * cdiv(queries, _ROWS) > 2 * target.multiprocessors
    as_box = group in _BOXES and head > 96 and is_large  # smaller heads gain more from 192 rows, which are no box
    packed = group if as_box or (queries <= _ROWS and group <= _ROWS) else 1
    programs = batch * heads // packed * cdiv(queries, _ROWS // packed)
    return {"packed": packed, "splits": bool(2 * programs <= target.multiprocessors and keys > _FEW_KEYS)}


def programs(call: pt.Call, rows: int) -> int:
    """Those of a dense call, with so many rows of queries in each."""
    sizes, packed = call.sizes, call.constants.get("packed", 1)
    count: int = sizes["b"] * sizes["h"] // packed * cdiv(sizes["m"], rows // packed)
    return count


def parts(programs: int, steps: int, price: float, target: Target, *, uneven: bool = False) -> int:
    """How many blocks should share the steps of each program.

    Args:
        steps: Those of the longest program.
        price: That of combining the parts, in steps.
        uneven: Whether the programs' steps go evenly from none to `steps`, as under a causal mask.
    """

    def cost(count: int) -> float:
        fixed, own = 1 + price * (count > 1), cdiv(steps, count)
        waves = programs * count / (target.multiprocessors * _FILLS[count])
        return max(own + fixed, waves * (own / 2 + fixed)) if uneven else math.ceil(waves) * (own + fixed)

    return min(_FILLS, key=cost) if programs < _MOST_WAVES * target.multiprocessors else 1


def longest_first(work: Work, call: pt.Call, dim: str) -> int:
    """A `group` under which about a wave of programs starts in order of length, so that the last to start are short."""
    return 1 if not (work.counted and work.triangle) else 4 if call.sizes[dim] >= 3072 else 16


def split(dim: str, count: int) -> dict[str, int]:
    return {dim: count} if count > 1 else {}


def forward(call: pt.Call, work: Work) -> Iterator[pt.Schedule]:
    """For calls that 128 rows would leave half empty or spread over half the chip, and for heads that are gathered."""
    target, sizes, heads = call.target, call.sizes, head_tiles(call, 32)
    queries, packed, splits = sizes["m"], call.constants.get("packed", 1), call.constants.get("splits")

    if queries * packed <= 16 and not work.exact:
        rows = 16
    elif queries * packed <= _ROWS or programs(call, _ROWS) <= target.multiprocessors:
        rows = _ROWS
    elif packed not in (1, *_BOXES):
        rows = 128
    else:
        return
    blocks = 1 if programs(call, rows) <= target.multiprocessors or rows == 128 else 2  # on a multiprocessor
    stages, row = 1 if work.exact else 3 if rows == 16 else 2, sum(heads.values()) * call.dtypes["v"].bytes
    room = _RINGS // (blocks * stages * row)
    most = 64 if work.exact or work.heavy or (rows > 16 and heads["e"] > 192) else 128
    for n in (n for n in (128, 64, 32, 16) if n <= max(min(room, most), 32)):
        has_room = stages == 2 and blocks == 1 and rows == _ROWS and 3 * n * row <= _RINGS and not work.heavy
        price = 1 if rows == 16 or work.exact else 2.5
        yield pt.Schedule(
            tile={"m": rows // packed, "n": n, **heads},
            warps=max(rows // 16, 4),
            stages=stages + has_room,
            overlap=rows > 16 and not work.exact,
            turns=rows == 128,
            persistent=False,
            group=longest_first(work, call, "m"),
            split=split("n", parts(programs(call, rows), cdiv(sizes["n"], n), price, target) if splits else 1),
            emulate=work.exact or None,
        )


def backward(call: pt.Call, work: Work, m: int, n: int) -> dict[str, Any]:
    """The fields that deal out the programs. A split sums dk and dv over parts of the queries, or of their heads."""
    sizes, target = call.sizes, call.target
    if not work.counted:
        return {"persistent": False}
    programs, group = sizes["b"] * sizes["g"] * cdiv(sizes["n"], n), sizes["h"] // sizes["g"]
    steps, price = cdiv(sizes["m"], m), 1 if work.exact else 3.5 if m >= 64 else 6
    only_sums = not (work.derived or "dslopes" in call.dtypes or "dmask" in call.dtypes)
    count = parts(programs, group * steps, price, target, uneven=work.triangle) if only_sums else 1
    by_heads = max(each for each in _FILLS if each <= count and group % each == 0)
    order = {"persistent": False, "group": longest_first(work, call, "n")}
    if by_heads > 1 and (by_heads == count or steps < 4 * count):
        return {**order, "split": split("h", by_heads)}
    if count > 1 and steps > 1:
        return {**order, "split": split("m", count)}
    if not work.grows or programs <= target.multiprocessors:
        return order
    return {"persistent": True, "balance": "-n" if work.triangle and steps > 1 else None}
