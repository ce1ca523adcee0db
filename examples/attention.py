"""Causal attention with grouped heads, to be copied and changed. `pantile.ops.attention` has the same loop."""

import math

import torch

import pantile as pt
from pantile.testing import check

LOWEST = torch.finfo(torch.float32).min  # the maximum of a row that has seen no key: -inf would make NaN

# The compiler starts each step's scores while the step before multiplies its weights by v. Two warpgroups run
# in ping-pong (`turns`), and long causal programs are paired with short ones.
SCHEDULE = pt.Schedule(
    tile={"m": 128, "n": 128}, warps=8, stages=2, overlap=True, turns=True, persistent=True, balance="m"
)


@pt.kernel("b m h d, b n g d, b n g d -> b m h d", schedule=SCHEDULE)
def attention(q: pt.Tensor, k: pt.Tensor, v: pt.Tensor, y: pt.Tensor, scale: float) -> None:
    b, h = pt.index("b h")
    m = pt.tile("m", reverse=True)
    g = h // (pt.size("h") // pt.size("g"))
    behind = pt.size("n") - pt.size("m")  # query i sees the keys up to i + behind
    factor = scale * math.log2(math.e)  # exp2 is one instruction

    queries = q[b, m, h, :]
    row_max = pt.full((m, 1), LOWEST, pt.float32)
    row_sum = pt.zeros((m, 1), pt.float32)
    acc = pt.zeros((m, pt.span("d").size), pt.float32)
    for n in pt.steps("n", within=(0, m.stop + behind)):
        s = pt.dot(queries, k[b, n, g, :].pad(0).T)  # with its padding live, the one mask below is all that is needed
        if n.start + n.size - 1 > m.start + behind:  # only tiles on the diagonal pay for it
            keys = n.start + pt.arange(n.size)
            s = pt.where(keys[None, :] <= m.index[:, None] + behind, s, -math.inf)
        new_max = pt.maximum(row_max, pt.max(s, 1, keepdims=True))
        # An exponent is one FMA, which leaves the rounding of `new_max * factor` in it. That matters only for a
        # maximum far from 0, which is subtracted first. Threads with no such row skip the subtraction.
        far = pt.abs(new_max * factor) > 256
        p = pt.exp2((s - pt.where(far, new_max, 0.0)) * factor - pt.where(far, 0.0, new_max * factor))
        rescale = pt.exp2((row_max - new_max) * factor)
        row_max, row_sum = new_max, row_sum * rescale + pt.sum(p, 1, keepdims=True)
        acc = pt.dot(p.astype(v.dtype), v[b, n, g, :].pad(0), acc * rescale)
    y[b, m, h, :] = acc * pt.where(row_sum == 0, 0.0, 1 / row_sum)


def reference(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float) -> torch.Tensor:
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    s = torch.einsum("bmhd,bnhd->bhmn", q, k) * scale
    seen = torch.ones_like(s, dtype=torch.bool).tril(k.shape[1] - q.shape[1])
    return torch.einsum("bhmn,bnhd->bmhd", s.masked_fill(~seen, -math.inf).softmax(-1), v)


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    q, k, v = (torch.randn(2, n, h, 128, device=device).bfloat16() for n, h in ((200, 4), (300, 2), (300, 2)))
    print(*check(attention, reference, q, k, v, 128**-0.5))
    built = attention.compile(q, k, v, 128**-0.5, target="sm_90a")
    print(built.resources)
