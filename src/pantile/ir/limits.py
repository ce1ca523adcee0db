"""How large a kernel may be. Each limit is met early, so that a mistake costs seconds. docs/language.md has them."""

from __future__ import annotations

from pantile.ir.core import Op

STEPS = 20_000
"""Turns of all loops and comprehensions that run at compile time."""

CALLS = 20_000
"""Of the Python functions that a kernel runs, which recursion can multiply without a loop."""

ITEMS = 1_000_000
"""In a range that a builtin such as `sum` goes through at compile time."""

OPERATIONS = 20_000
"""On whole tiles. A loop's body counts each time that it is traced."""

INSTRUCTIONS = 50_000
"""In one thread's code, by `instructions`. The vendors' compilers take more than linear time long before this."""

MULTIPLY_ADDS = 16_384
"""In one thread, of a `dot` without matrix instructions. Twice as many take ptxas minutes, as it spills the sums."""

ELEMENTS = 512
"""Of one tile in one thread: twice what its registers hold."""

PARTS = 65_536
"""Of a split."""

THREADS = 1024
"""In a block."""

STAGES = 64
GROUP = 1 << 30

PROGRAMS = 2**31 - 1
"""In one launch, persistent or not: a kernel numbers them in int32."""

_RENAMING = ("constant", "take", "repack")


def instructions(op: Op) -> int:
    """About how many a thread-level op becomes, without those inside it."""
    if op.blocks or op.name in _RENAMING:
        return 1
    if "steps" in op.attrs:
        return len(op.attrs["steps"])
    return max((value.type.count for value in op.results or op.operands), default=1)
