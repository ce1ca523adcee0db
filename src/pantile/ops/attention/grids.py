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
_FEW_KEYS = 256  # are not worth splitting
_COUNTS = (2, 3, 4, 6, 8)  # of parts. Each is a variant to compile, and up to 8 make one cluster
_CLUSTERED = 0.91  # the share of the multiprocessors that clusters of more than two blocks can fill
_RINGS = 192 << 10  # bytes of k and v on a multiprocessor


def arrangement(scores: tuple[int, ...], group: int, target: Target) -> dict[str, Any]:
    """The forward kernel's constants, for `[B, H, Sq, Sk]` scores of which `group` heads could share a tile."""
    batch, heads, queries, keys = scores
    packed = group if queries <= _ROWS and group <= _ROWS else 1
    programs = batch * heads // packed * cdiv(queries, _ROWS // packed)
    return {"packed": packed, "splits": bool(2 * programs <= target.multiprocessors and keys > _FEW_KEYS)}


def parts(programs: int, steps: int, price: float, target: Target, *, uneven: bool = False) -> int:
    """How many blocks should share the steps of each program.

    Args:
        steps: Those of the longest program.
        price: That of combining the parts, in steps.
        uneven: Whether the programs' steps go evenly from none to `steps`, as under a causal mask.
    """

    def cost(count: int) -> float:
        extra = price if count > 1 else 0
        longest = cdiv(steps, count) + extra
        waves = programs * count / (target.multiprocessors * (_CLUSTERED if count > 2 else 1))
        return longest if waves <= 1 else max(longest, waves * (longest + extra + 1) / 2) if uneven else math.inf

    return min((1, *_COUNTS), key=cost) if programs < target.multiprocessors else 1


def split(dim: str, count: int) -> dict[str, int]:
    return {dim: count} if count > 1 else {}


def forward(call: pt.Call, work: Work) -> Iterator[pt.Schedule]:
    """For packed heads, and for calls that tiles of 128 rows would leave half empty or spread over half the chip."""
    target, sizes, heads = call.target, call.sizes, head_tiles(call, 32)
    queries, packed, splits = sizes["m"], call.constants.get("packed", 1), call.constants.get("splits")

    def programs(rows: int) -> int:
        count: int = sizes["b"] * sizes["h"] // packed * cdiv(queries, rows // packed)
        return count

    if queries * packed <= 16 and not work.exact:
        rows = 16
    elif queries * packed <= _ROWS or programs(_ROWS) <= target.multiprocessors:
        rows = _ROWS
    elif packed > 1:
        rows = 128
    else:
        return
    blocks = 1 if programs(rows) <= target.multiprocessors or rows == 128 else 2  # on a multiprocessor
    stages = 1 if work.exact else 3 if rows == 16 else 2
    room = _RINGS // (blocks * stages * sum(heads.values()) * call.dtypes["v"].bytes)
    most = 64 if work.exact or work.heavy or (rows > 16 and heads["e"] > 192) else 128
    for n in (n for n in (128, 64, 32, 16) if n <= max(min(room, most), 32)):
        price = 1 if rows == 16 or work.exact else 2.5
        yield pt.Schedule(
            tile={"m": rows // packed, "n": n, **heads},
            warps=max(rows // 16, 4),
            stages=stages,
            overlap=rows > 16 and not work.exact,
            turns=rows == 128,
            persistent=False,
            split=split("n", parts(programs(rows), cdiv(sizes["n"], n), price, target) if splits else 1),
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
    by_heads = max(each for each in (1, *_COUNTS) if each <= count and group % each == 0)
    if by_heads > 1 and (by_heads == count or steps < 4 * count):
        return {"persistent": False, "split": split("h", by_heads)}
    if count > 1 and steps > 1:
        return {"persistent": False, "split": split("m", count)}
    if work.grows and steps == 1 and m < 64:  # its time goes on moving k, v, dk and dv
        return {"persistent": bool(programs > target.multiprocessors)}
    if not work.triangle:
        return {"persistent": False}
    if work.grows and n == 64 and programs > target.multiprocessors:  # with more keys, persistence costs spills
        return {"persistent": True, "balance": "n"}
    # About a wave of programs starts longest first, so that the last to start are short.
    return {"persistent": False, "group": 4 if sizes["n"] >= 3072 else 16}
