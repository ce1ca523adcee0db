"""The collectives, as one kernel over peer memory. `protocol` says how the ranks meet.

A rank copies its input to its own staging buffer and meets the others. It then reads theirs, and meets them again
before it ends, so that the next call may fill the buffer anew. No rank ever reads another's input or writes its output.
With two shots, each first sums only its chunk of the elements, in place, and meets once more before it reads the rest.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import pantile as pt
from pantile.distributed.protocol import MOST_RANKS, THREADS, Meeting

KINDS = ("all_reduce", "all_reduce_rms_norm", "all_gather", "reduce_scatter")
DTYPES = (pt.float16, pt.bfloat16, pt.float32)
GRAIN = 8
"""Elements that a block's chunk is a multiple of, so that ranks agree on it whatever their alignment."""


class Form(NamedTuple):
    """What the kernel knows when it is compiled. Each access moves `width` elements."""

    kind: str
    rank: int
    two_shot: bool
    width: int


def describe(form: Form, dtype: pt.DType, count: Any, row: Any) -> Any:
    """One number for all that the ranks must agree on."""
    return (count << 32) + (row << 8) + (DTYPES.index(dtype) << 4) + (KINDS.index(form.kind) << 1) + form.two_shot


def _chunk(start: Any, stop: Any, part: Any, parts: Any, grain: Any) -> tuple[Any, Any]:
    each = pt.cdiv(stop - start, parts * grain) * grain
    return pt.minimum(start + part * each, stop), pt.minimum(start + (part + 1) * each, stop)


def _mine(start: Any, stop: Any, width: int) -> Any:
    """This thread's places."""
    return range(start + pt.thread.id() * width, stop, THREADS * width)


def _block_sum(x: pt.Tile, room: pt.thread.Shared) -> Any:
    """Through shared memory alone, which any size of warp allows."""
    side, i = 16, pt.thread.id()
    room[i] = x
    pt.thread.barrier()
    if i < side:
        room[THREADS + i] = sum([room[i + at] for at in pt.unroll(range(0, THREADS, side))])
    pt.thread.barrier()
    return sum([room[THREADS + at] for at in pt.unroll(range(side))])


class _Norm(NamedTuple):
    residual: Any
    weight: Any
    normed: pt.Tensor
    summed: Any
    row: Any
    eps: Any
    room: pt.thread.Shared

    def rows(self, start: Any, stop: Any, total: Callable[[Any], pt.Tile], width: int) -> None:
        for first in range(start, stop, self.row):
            squares = pt.zeros((), pt.float32)
            for at in _mine(first, first + self.row, width):
                x = (total(at) + pt.thread.load(self.residual, at, width=width)).astype(self.summed.dtype)
                pt.thread.store(self.summed, at, x)
                squares += pt.sum(x * x)
            gain = pt.rsqrt(_block_sum(squares, self.room) / self.row + self.eps)
            for at in _mine(first, first + self.row, width):
                y = pt.thread.load(self.summed, at, width=width) * gain
                if self.weight is not None:
                    y = y * self.weight[at - first + pt.arange(width) if width > 1 else at - first]
                pt.thread.store(self.normed, at, y)


_STAGES, _MAILBOXES = ", ".join(["c?"] * MOST_RANKS), ", ".join(["a 8 2: int64?!"] * MOST_RANKS)
SIGNATURE = f"n?, o!, o?, r?, o?!, c!, {_STAGES}, {_MAILBOXES}, b 8!, 1!, 4! ->"


@pt.kernel(SIGNATURE, threads=THREADS)
def collective(
    x: pt.Tensor | None,
    y: pt.Tensor,
    residual: pt.Tensor | None,
    weight: pt.Tensor | None,
    summed: pt.Tensor | None,
    stage: pt.Tensor,
    stage0: pt.Tensor | None,
    stage1: pt.Tensor | None,
    stage2: pt.Tensor | None,
    stage3: pt.Tensor | None,
    stage4: pt.Tensor | None,
    stage5: pt.Tensor | None,
    stage6: pt.Tensor | None,
    stage7: pt.Tensor | None,
    mailbox0: pt.Tensor | None,
    mailbox1: pt.Tensor | None,
    mailbox2: pt.Tensor | None,
    mailbox3: pt.Tensor | None,
    mailbox4: pt.Tensor | None,
    mailbox5: pt.Tensor | None,
    mailbox6: pt.Tensor | None,
    mailbox7: pt.Tensor | None,
    epochs: pt.Tensor,
    failed: pt.Tensor,
    report: pt.Tensor,
    count: int,
    row: int,
    eps: float,
    milliseconds: int,
    *,
    form: Form,
) -> None:
    """Without `x`, `y` is the input too. `count` is the smaller one's elements. A failure gives NaN."""
    given = mailbox0, mailbox1, mailbox2, mailbox3, mailbox4, mailbox5, mailbox6, mailbox7
    mailboxes = [each for each in given if each is not None]
    peers = (stage0, stage1, stage2, stage3, stage4, stage5, stage6, stage7)[: len(mailboxes)]
    stages, ranks, width = [stage if each is None else each for each in peers], len(mailboxes), form.width
    block, grain, pitch = pt.index("b"), GRAIN if summed is None else row, pt.cdiv(count, GRAIN) * GRAIN
    zero = pt.zeros((), pt.int64)
    call, patience = describe(form, y.dtype, zero + count, zero + row), (zero + milliseconds) * 10**6
    verdicts, room = pt.thread.shared(MOST_RANKS, pt.int32), pt.thread.shared(THREADS + 16, pt.float32)
    meeting = Meeting(form.rank, mailboxes, epochs, failed, report, block, call, patience, verdicts)
    start, stop = _chunk(0, count, block, pt.size("b"), grain)

    def read(tensor: pt.Tensor, at: Any) -> pt.Tile:
        return pt.thread.load(tensor, at, width=width)

    def total(at: Any) -> pt.Tile:
        """In float32 and in the order of the ranks, so that all get the same bits."""
        first, *others = [read(each, at + form.rank * pitch * (form.kind == "reduce_scatter")) for each in stages]
        for other in others:
            first = first + other
        return first.astype(y.dtype)

    def finish(first: Any, last: Any, value: Callable[[Any], pt.Tile], offset: Any = 0) -> None:
        if summed is not None:
            _Norm(residual, weight, y, summed, row, eps, room).rows(first, last, value, width)
        else:
            for at in _mine(first, last, width):
                pt.thread.store(y, offset + at, value(at))

    for part in range(ranks if form.kind == "reduce_scatter" else 1):
        for at in _mine(start, stop, width):
            pt.thread.store(stage, part * pitch + at, read(y if x is None else x, part * count + at))
    well = meeting.meet(entering=True)
    if form.two_shot:
        if well:
            for at in _mine(*_chunk(start, stop, form.rank, ranks, grain), width):
                pt.thread.store(stage, at, total(at))
        well = meeting.meet()
    if well:
        if form.two_shot or form.kind == "all_gather":
            for owner, theirs in enumerate(stages):
                first, last = _chunk(start, stop, owner, ranks, grain) if form.two_shot else (start, stop)
                finish(first, last, partial(read, theirs), 0 if form.two_shot else owner * count)
        else:
            finish(start, stop, total)
    if not meeting.meet():
        for part in range(ranks if form.kind == "all_gather" else 1):
            for at in _mine(start, stop, 1):
                for result in (y, *([] if summed is None else [summed])):
                    result[part * count + at] = math.nan
