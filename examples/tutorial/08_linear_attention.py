"""Causal linear attention: `S += k^T v` and `o = q S` for each token. Turn a recurrence into GEMMs."""

from dataclasses import replace

import torch
from lesson import Lesson, Step

import pantile as pt

B, H, T, D = 4, 16, 4096, 128
SIGNATURE = "b h t k, b h t k, b h t e -> b h t e"
CHUNK = 64


# The recurrence as it stands. The state stays in registers, but the tensor cores are idle and every token waits.
@pt.kernel(SIGNATURE, schedule=pt.Schedule(tile={"e": 128}, warps=8))
def recurrent(q: pt.Tensor, k: pt.Tensor, v: pt.Tensor, o: pt.Tensor) -> None:
    (b, h), e = pt.index("b h"), pt.tile("e")
    state = pt.zeros((pt.span("k"), e), pt.float32)
    for t in range(pt.size("t")):
        state += k[b, h, t, :, None] * v[b, h, t, None, e]
        o[b, h, t, e] = pt.sum(q[b, h, t, :, None] * state, 0)


def causal(scores: pt.Tile) -> pt.Tile:
    return pt.where(pt.arange(CHUNK)[:, None] >= pt.arange(CHUNK)[None, :], scores, 0.0)


# 64 tokens at a time. A token sees earlier chunks through the state, and its own chunk through masked scores, as in
# attention with no softmax. That is more arithmetic, but all of it is GEMMs, and there are a 64th as many steps.
WHOLE_HEADS = pt.Schedule(tile={"e": 128}, warps=8, stages=1, persistent=False)


@pt.kernel(SIGNATURE, schedule=WHOLE_HEADS)
def chunked(q: pt.Tensor, k: pt.Tensor, v: pt.Tensor, o: pt.Tensor) -> None:
    (b, h), e = pt.index("b h"), pt.tile("e")
    state = pt.zeros((pt.span("k").size, e.size), pt.float32)
    for t in pt.steps("t", size=CHUNK):
        queries, keys, values = q[b, h, t, :].pad(0), k[b, h, t, :].pad(0), v[b, h, t, e].pad(0)
        scores = causal(pt.dot(queries, keys.T)).astype(q.dtype)
        o[b, h, t, e] = pt.dot(scores, values, pt.dot(queries, state.astype(q.dtype)))
        state = pt.dot(keys.T, values, state)


# There are 64 heads, and Hopper has 132 multiprocessors. The state's columns are independent, so split them in two.
HALF_HEADS = replace(WHOLE_HEADS, tile={"e": 64}, warps=4)

# The loads do not depend on the state, so they can run ahead of it.
PIPELINED = replace(HALF_HEADS, stages=3, lockstep=True)


# Only wgmma's left operand can come from registers, so `chunked` sends its state through shared memory at every
# step. Transposing everything puts the state on the left.
@pt.kernel(SIGNATURE, schedule=PIPELINED)
def transposed(q: pt.Tensor, k: pt.Tensor, v: pt.Tensor, o: pt.Tensor) -> None:
    (b, h), e = pt.index("b h"), pt.tile("e")
    state = pt.zeros((e.size, pt.span("k").size), pt.float32)
    for t in pt.steps("t", size=CHUNK):
        queries, keys, values = q[b, h, t, :].pad(0), k[b, h, t, :].pad(0), v[b, h, t, e].pad(0).T
        narrow = state.astype(q.dtype)  # between two MMAs, this would make the second wait for the first
        scores, earlier = pt.dot(queries, keys.T), pt.dot(narrow, queries.T)
        result = pt.dot(values, causal(scores).astype(q.dtype).T, earlier)
        state = pt.dot(values, keys, state)  # it runs while the result is stored
        o[b, h, t, e] = result.T


def reference(q, k, v):
    return torch.stack([(q @ k.mT).tril() @ v for q, k, v in zip(q, k, v)])


def peer(q, k, v):
    """The chunked form in PyTorch, for whole chunks."""
    q, k, v = (x.unflatten(2, (-1, CHUNK)) for x in (q, k, v))
    own = (k.mT @ v).float()
    return ((q @ k.mT).tril() @ v + q @ (own.cumsum(2) - own).to(q.dtype)).flatten(2, 3)


TENSOR = 2 * B * H * T * D

LESSON = Lesson(
    "linear_attention",
    inputs=lambda *shape: [torch.randn(shape, dtype=torch.bfloat16) for _ in "qkv"],
    real=(B, H, T, D),
    small=(1, 1, 136, 64),
    reference=reference,
    peer=("PyTorch in chunks", peer),
    work=(4 * TENSOR, "GB/s"),
    steps=[
        Step("A token at a time", recurrent, 4 * TENSOR),
        Step("Chunks", chunked, 4 * TENSOR),
        Step("Twice the programs", chunked.using(HALF_HEADS), 6 * TENSOR),
        Step("A pipeline", chunked.using(PIPELINED), 6 * TENSOR),
        Step("The state in registers", transposed, 6 * TENSOR),
    ],
)

if __name__ == "__main__":
    LESSON.main()
