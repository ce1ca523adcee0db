"""Causal attention. First keep the scores out of memory, then keep the tensor cores busy during the softmax."""

import math
from dataclasses import replace

import torch
from lesson import Lesson, Step

import pantile as pt

B, H, S, D = 2, 16, 8192, 128
PLAIN = pt.Schedule(tile={"m": 128, "n": 128}, warps=8, stages=2, persistent=False)


# The formula as it stands, with the library's GEMMs. The S x S matrix is written twice and read twice.
@pt.kernel("b h m n -> b h m n", schedule=pt.Schedule(tile={"m": 1}))
def causal_softmax(s: pt.Tensor, p: pt.Tensor, scale: float) -> None:
    (b, h), m, n = pt.index("b h"), pt.tile("m"), pt.span("n")
    scores = pt.where(n.index[None, :] <= m.index[:, None], s[b, h, m, n] * scale, -math.inf)
    weights = pt.exp(scores - pt.max(scores, 1, keepdims=True))
    p[b, h, m, n] = weights * (1 / pt.sum(weights, 1, keepdims=True))


def unfused(q, k, v):
    return pt.ops.matmul(causal_softmax(pt.ops.matmul(q, k.mT), q.shape[-1] ** -0.5), v)


def hide_future(s: pt.Tile, m: pt.Span, n: pt.Span) -> pt.Tile:
    return pt.where(n.pad().index[None, :] <= m.index[:, None], s, -math.inf)


# Flash attention. A program keeps a tile of queries and walks along the keys, with the row max and row sum so far.
# When the row max grows, what has been added up is rescaled to match. No score reaches memory.
#
# With `skip` it stops at the diagonal, which halves the work, and masks only the tiles that cross it.
@pt.kernel("b h m d, b h m d, b h m d -> b h m d", schedule=PLAIN)
def flash(q: pt.Tensor, k: pt.Tensor, v: pt.Tensor, y: pt.Tensor, *, skip: bool, base2: bool) -> None:
    (b, h), m = pt.index("b h"), pt.tile("m", reverse=True)  # the longest programs start first
    # With `base2`, the scale and the change of base are one factor, and a weight is one multiply-add and one `exp2`.
    power, factor = (pt.exp2, math.log2(math.e)) if base2 else (pt.exp, 1.0)
    factor = factor / pt.sqrt(pt.size("d"))

    queries = q[b, h, m, :]
    row_max, row_sum = pt.full((m, 1), -math.inf, pt.float32), pt.zeros((m, 1), pt.float32)
    acc = pt.zeros((m, pt.span("d").size), pt.float32)
    for n in pt.steps("m", by="n", within=(0, m.stop) if skip else None):
        s = pt.dot(queries, k[b, h, n, :].pad(0).T)  # keys past the end are in the future, so one mask serves
        if not skip or n.start + n.size - 1 > m.start:
            s = hide_future(s, m, n)
        new_max = pt.maximum(row_max, pt.max(s, 1, keepdims=True))  # finite, since every row sees the first key
        # The multiply-add leaves the rounding of `new_max * factor` in the exponent, where a huge one would overflow.
        # So a maximum that is far from 0 is subtracted first, which threads with no such row skip.
        far = pt.abs(new_max * factor) > 256
        p = power((s - pt.where(far, new_max, 0.0)) * factor - pt.where(far, 0.0, new_max * factor))
        rescale = power((row_max - new_max) * factor)
        row_max, row_sum = new_max, row_sum * rescale + pt.sum(p, 1, keepdims=True)
        acc = pt.dot(p.astype(v.dtype), v[b, h, n, :].pad(0), acc * rescale)
    y[b, h, m, :] = acc * (1 / row_sum)


# The tensor cores still idle during each softmax. `overlap` starts the next scores before this step's GEMM with v.
# `turns` is FlashAttention-3's ping-pong: one warpgroup multiplies while the other does its softmax.
OVERLAPPED = replace(PLAIN, overlap=True, turns=True)

# Persistent blocks load the next queries during the last stores. `balance` gives each a long program and a short one.
BALANCED = replace(OVERLAPPED, persistent=True, balance="m")


def step(title, schedule, *, skip=True, base2=True):
    kernel, keys = flash.using(schedule), (S + 128) / 2 if skip else S
    return Step(title, lambda q, k, v: kernel(q, k, v, skip=skip, base2=base2), 4 * B * H * S * D * (1 + keys / 128))


def reference(q, k, v):
    future = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).triu(1)
    heads = zip(*(x.flatten(0, 1) for x in (q, k, v)))  # one at a time, since all their scores in float64 are 17 GB
    ys = [(q @ k.T * q.shape[1] ** -0.5).masked_fill(future, -math.inf).softmax(1) @ v for q, k, v in heads]
    return torch.stack(ys).view(q.shape)


def peer(q, k, v):
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)


LESSON = Lesson(
    "attention",
    inputs=lambda *shape: [torch.randn(shape, dtype=torch.bfloat16) for _ in "qkv"],
    real=(B, H, S, D),
    small=(1, 1, 200, 64),
    reference=reference,
    peer=("F.scaled_dot_product_attention", peer),
    work=(2 * B * H * S * S * D, "TFLOP/s"),
    steps=[
        Step("Three kernels", unfused, 8 * B * H * S * (S + D)),  # at the least: the GEMMs read some tiles again
        step("An online softmax", PLAIN, skip=False, base2=False),
        step("Skipping hidden tiles", PLAIN, base2=False),
        step("Exponents to base 2", PLAIN),
        step("Overlap and ping-pong", OVERLAPPED),
        step("Persistent, balanced blocks", BALANCED),
    ],
)

if __name__ == "__main__":
    LESSON.main()
