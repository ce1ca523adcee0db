"""The sizes, data and PyTorch formulas of `held_out_kernels`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import pantile as pt
from pantile.tools.bench.kernels import held_out_kernels as kernels
from pantile.tools.bench.kernels.attention_peers import flex
from pantile.tools.bench.kernels.case import Function, Group
from pantile.tools.bench.kernels.inputs import integers, normal

if TYPE_CHECKING:
    from torch import Tensor

CASES = Group("held_out")


@CASES.add(
    kernels.modulate,
    full=(2, 1025, 1152),
    tiny=(2, 9, 40),
    draw=lambda b, t, d: [normal(b, t, d), normal(b, t, d), normal(b, d), normal(b, d)],
)
def modulate(x: Tensor, h: Tensor, gate: Tensor, shift: Tensor) -> Tensor:
    return x + gate.tanh()[:, None] * h + shift[:, None]


@CASES.add(
    kernels.channels_last,
    full=(64, 96, 56, 56),
    tiny=(2, 12, 5, 9),
    draw=lambda *shape: [normal(*shape, dtype=pt.float32)],
)
def channels_last(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1).contiguous()


@CASES.add(
    kernels.mean_squared_error, full=(25_000_000,), tiny=(5000,), draw=lambda n: [normal(n, dtype=pt.float32)] * 2
)
def mean_squared_error(x: Tensor, target: Tensor) -> Tensor:
    import torch

    return torch.nn.functional.mse_loss(x, target)


@CASES.add(kernels.row_argmax, full=(1 << 20, 21), tiny=(70, 21), draw=lambda m, c: [normal(m, c, dtype=pt.float32)])
def row_argmax(x: Tensor) -> Tensor:
    return x.argmax(1)


@CASES.add(kernels.batch_moments, full=(802816, 64), tiny=(300, 24), draw=lambda m, c: [normal(m, c, dtype=pt.float16)])
def batch_moments(x: Tensor) -> tuple[Tensor, Tensor]:
    wide = x.float()
    mean = wide.mean(0)
    return mean, wide.square().mean(0) - mean * mean


@CASES.add(
    kernels.group_norm_silu,
    full=(2, 32, 10, 16384),
    tiny=(2, 2, 3, 300),
    draw=lambda b, g, c, s: [normal(*shape, dtype=pt.float16) for shape in ((b, g, c, s), (g, c), (g, c))],
    scalars=(1e-5,),
)
def group_norm_silu(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    import torch

    normed = torch.nn.functional.group_norm(x.flatten(1, 2), x.shape[1], weight.flatten(), bias.flatten(), eps)
    return torch.nn.functional.silu(normed).view(x.shape)


@CASES.add(
    kernels.cross_entropy,
    full=(4096, 50257),
    tiny=(5, 701),
    draw=lambda m, v: [normal(m, v, scale=3), integers(m, stop=v)],
)
def cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    import torch

    return torch.nn.functional.cross_entropy(logits.float(), target, reduction="none")


@CASES.add(
    kernels.message_passing,
    full=(100_000, 64, 1_000_000),
    tiny=(20, 24, 90),
    draw=lambda v, d, e: [normal(v, d, dtype=pt.float32), *[integers(e, stop=v)] * 2, normal(e, dtype=pt.float32)],
)
def message_passing(x: Tensor, source: Tensor, target: Tensor, weight: Tensor) -> Tensor:
    return x.new_zeros(x.shape).index_add_(0, target, x[source] * weight[:, None])


@CASES.add(
    kernels.rms_norm_int8,
    full=(16384, 5120),
    tiny=(7, 200),
    draw=lambda m, n: [normal(m, n), normal(n)],
    scalars=(1e-6,),
    ties=5e-3,
)
def rms_norm_int8(x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    import torch

    normed = torch.nn.functional.rms_norm(x.float(), weight.shape, weight.float(), eps)
    scales = normed.abs().amax(1) / 127
    return (normed / scales[:, None]).round().to(torch.int8), scales


@CASES.add(
    kernels.average_pool,
    full=(32, 64, 112, 112),
    tiny=(1, 2, 13, 18),
    draw=lambda *shape: [normal(*shape, dtype=pt.float16)],
)
def average_pool(x: Tensor) -> Tensor:
    import torch

    return torch.nn.functional.avg_pool2d(x, 3, 2, 1)


@CASES.add(
    kernels.linear_residual,
    full=(1576, 768, 3072),
    tiny=(70, 40, 104),
    draw=lambda m, n, k: [normal(m, k), normal(n, k, scale=0.02), normal(n), normal(m, n)],
    count=lambda m, n, k: 2 * m * n * k,
)
def linear_residual(x: Tensor, w: Tensor, bias: Tensor, residual: Tensor) -> Tensor:
    return bias.addmm(x, w.T) + residual


@CASES.add(
    kernels.batched_scores,
    full=(96, 512, 512, 256),
    tiny=(2, 20, 40, 72),
    draw=lambda b, m, n, k: [normal(b, m, k), normal(b, n, k)],
    scalars=(30.0,),
    count=lambda b, m, n, k: 2 * b * m * n * k,
)
def batched_scores(x: Tensor, w: Tensor, cap: float) -> Tensor:
    return cap * (x @ w.mT / cap).tanh()


@CASES.add(
    kernels.gemv,
    full=(11008, 4096),
    tiny=(37, 300),
    draw=lambda n, k: [normal(n, k, dtype=pt.float16), normal(k, dtype=pt.float16)],
)
def gemv(w: Tensor, x: Tensor) -> Tensor:
    return w @ x


_WINDOW = 512


def _window_flex(q: Tensor, k: Tensor, v: Tensor, slopes: Tensor) -> Function:
    from torch.nn.attention.flex_attention import create_block_mask

    def visible(batch: Any, head: Any, row: Any, column: Any) -> Any:
        return (row >= column) & (row - column < _WINDOW)

    def alibi(score: Any, batch: Any, head: Any, row: Any, column: Any) -> Any:
        return score - slopes[head] * (row - column)

    return flex(create_block_mask(visible, None, None, q.shape[2], k.shape[2], q.device), score_mod=alibi)


@CASES.add(
    kernels.window_alibi,
    full=(4, 16, 4096),
    tiny=(1, 1, 600),
    draw=lambda b, h, n: [*[normal(b, h, n, 64)] * 3, normal(h, scale=0.02, dtype=pt.float32, least=0)],
    scalars=(64**-0.5,),
    constants={"window": _WINDOW},
    against=("flex",),
    others={"flex": _window_flex},
    count=lambda b, h, n: 4 * b * h * 64 * sum(min(row + 1, _WINDOW) for row in range(n)),
)
def window_alibi(q: Tensor, k: Tensor, v: Tensor, slopes: Tensor, scale: float, *, window: int) -> Tensor:
    import torch

    positions = torch.arange(q.shape[2], device=q.device)
    distance = positions[:, None] - positions
    bias = (-slopes[:, None, None] * distance).masked_fill((distance < 0) | (distance >= window), -torch.inf)
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, bias[None].to(q.dtype), scale=scale)


@CASES.add(
    kernels.linear_attention,
    full=(4, 16, 4096, 64, 128),
    tiny=(1, 2, 192, 16, 24),
    draw=lambda b, h, t, d, e: [normal(b, h, t, d), normal(b, h, t, d), normal(b, h, t, e)],
)
def linear_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    queries, keys, values = (x.view(*x.shape[:2], -1, 64, x.shape[3]) for x in (q, k, v))
    updates = (keys.mT @ values).float()
    states = (updates.cumsum(2) - updates).to(q.dtype)
    return ((queries @ keys.mT).tril() @ values + queries @ states).flatten(2, 3)
