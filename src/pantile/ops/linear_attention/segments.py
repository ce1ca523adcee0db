"""Cuts sequences into segments that are swept side by side, when they are too few to fill the machine.

A segment's last state is `transition @ first + own`. A sweep from zeros gives `own`, and one from the identity with no
values gives `transition`. `chain` then finds each segment's first state. Gradients go back the same way.
"""

from __future__ import annotations

import pantile as pt
from pantile.ops import _indices
from pantile.ops.linear_attention import schedules
from pantile.ops.linear_attention.chunks import Sequences


@pt.kernel("Sequences -> s: int32")
def cut(sequences: Sequences, cuts: pt.Tensor, tokens: int, count: int, size: int) -> None:
    """Where each segment starts, and the last ends. All but a sequence's last are whole chunks."""
    s, starts = pt.tile("s"), sequences.starts
    b, segment = divmod(s.index, count)
    first, stop = (x * pt.size("l") if starts is None else pt.clamp(starts[x], 0, tokens) for x in (b, b + 1))
    length = pt.maximum(stop - first, 0)
    cuts[s] = first + pt.minimum(segment * pt.cdiv(length, count * size) * size, length)


@pt.kernel("b p h k k, b p h k v, b h k v? -> b p h k v: float32, b h k v: float32?", schedule=schedules.chain)
def chain(
    transitions: pt.Tensor,
    own: pt.Tensor,
    given: pt.Tensor | None,
    firsts: pt.Tensor,
    last: pt.Tensor | None,
    *,
    back: bool,
) -> None:
    (b, h), v = pt.index("b h"), pt.tile("v", size=16)
    state = pt.zeros((pt.span("k"), v), pt.float32) if given is None else given[b, h, :, v].astype(pt.float32)
    for p in reversed(range(pt.size("p"))) if back else range(pt.size("p")):
        firsts[b, p, h, :, v] = state
        state = pt.dot(transitions[b, p, h, :, :], state, own[b, p, h, :, v])
    if last is not None:
        last[b, h, :, v] = state


@pt.kernel("b+1, t n!")
def zero_unused(starts: pt.Tensor, x: pt.Tensor, *, operator: str | None) -> None:
    """Clears the tokens that belong to no sequence. Most programs find none. For an `operator`, it checks `starts`."""
    tokens, n = pt.tile("t n")
    if operator is not None and tokens.start == 0 and n.start == 0:
        _indices.check_offsets(starts, pt.size("t"), f"{operator}: cu_seqlens")
    for outside in (tokens.narrow(stop=starts[0]), tokens.narrow(start=starts[pt.size("b")])):
        for t in pt.steps(outside, size=8):
            x[t, n] = 0
