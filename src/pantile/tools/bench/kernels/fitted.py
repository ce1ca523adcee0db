"""The sizes, data and PyTorch formulas of `fitted_kernels`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pantile as pt
from pantile.tools.bench.kernels import fitted_kernels as kernels
from pantile.tools.bench.kernels.case import Group
from pantile.tools.bench.kernels.inputs import integers, normal

if TYPE_CHECKING:
    from torch import Tensor

CASES = Group("fitted")


@CASES.add(
    kernels.scale_bias_gelu, full=(4099, 3001), tiny=(19, 37), draw=lambda m, n: [normal(m, n), normal(m), normal(n)]
)
def scale_bias_gelu(x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    import torch

    return torch.nn.functional.gelu(x * scale[:, None] + bias)


@CASES.add(kernels.transpose, full=(8192, 4096), tiny=(70, 40), draw=lambda m, n: [normal(m, n, dtype=pt.float16)])
def transpose(x: Tensor) -> Tensor:
    return x.T.contiguous()


@CASES.add(kernels.column_sum, full=(65536, 1024), tiny=(300, 40), draw=lambda m, n: [normal(m, n)])
def column_sum(x: Tensor) -> Tensor:
    import torch

    return x.sum(0, dtype=torch.float32)


@CASES.add(
    kernels.add_layer_norm,
    full=(2048, 768),
    tiny=(9, 100),
    draw=lambda m, n: [normal(m, n), normal(m, n), normal(n), normal(n)],
    scalars=(1e-5,),
)
def add_layer_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    import torch

    summed = x + residual
    return torch.nn.functional.layer_norm(summed, weight.shape, weight, bias, eps), summed


@CASES.add(
    kernels.long_softmax,
    full=(32, 128256),
    tiny=(3, 5000),
    draw=lambda m, n: [normal(m, n, scale=3, dtype=pt.float32)],
    scalars=(0.7,),
)
def long_softmax(x: Tensor, temperature: float) -> Tensor:
    return (x / temperature).softmax(-1)


@CASES.add(kernels.cumsum, full=(1024, 32000), tiny=(5, 700), draw=lambda m, n: [normal(m, n, dtype=pt.float32)])
def cumsum(x: Tensor) -> Tensor:
    return x.cumsum(-1)


@CASES.add(
    kernels.embedding_bag,
    full=(1_000_000, 128, 8192, 40),
    tiny=(50, 24, 5, 11),
    draw=lambda v, d, b, s: [normal(v, d, dtype=pt.float32), integers(b, s, stop=v)],
    against=("eager", "compile", "embedding_bag"),
    others={"embedding_bag": lambda *_: _fused_embedding_bag},
    traffic=lambda v, d, b, s: b * (s + 1) * d * 4 + b * s * 8,
)
def embedding_bag(table: Tensor, ids: Tensor) -> Tensor:
    return table[ids].mean(1)


def _fused_embedding_bag(table: Tensor, ids: Tensor) -> Tensor:
    import torch

    return torch.nn.functional.embedding_bag(ids, table, mode="mean")


@CASES.add(
    kernels.rotary,
    full=(8192, 32),
    tiny=(7, 3),
    draw=lambda t, h: [normal(t, h, 128, dtype=pt.float16), *[normal(t, 64, dtype=pt.float32)] * 2],
)
def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    import torch

    low, high, cos, sin = x[..., :64], x[..., 64:], cos[:, None], sin[:, None]
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(x.dtype)


@CASES.add(kernels.block_fp8, full=(8192, 7168), tiny=(9, 384), draw=lambda m, k: [normal(m, k)], ties=1e-2)
def block_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    import torch

    blocks = x.float().view(len(x), -1, 128)
    scales = blocks.abs().amax(-1).clamp(min=1e-4) / 448
    return (blocks / scales[..., None]).to(torch.float8_e4m3fn).view(x.shape), scales


@CASES.add(
    kernels.heat_step,
    full=(4096, 4096),
    tiny=(37, 45),
    draw=lambda h, w: [normal(h, w, dtype=pt.float32)],
    scalars=(0.1,),
)
def heat_step(u: Tensor, rate: float) -> Tensor:
    import torch

    padded = torch.nn.functional.pad(u, (1, 1, 1, 1))
    return u + rate * (padded[:-2, 1:-1] + padded[2:, 1:-1] + padded[1:-1, :-2] + padded[1:-1, 2:] - 4 * u)


@CASES.add(
    kernels.gemm_bias_relu,
    full=(8192, 8192, 4096),
    tiny=(70, 40, 100),
    draw=lambda m, n, k: [normal(*shape, dtype=pt.float16) for shape in ((m, k), (k, n), (n,))],
    count=lambda m, n, k: 2 * m * n * k,
)
def gemm_bias_relu(a: Tensor, b: Tensor, bias: Tensor) -> Tensor:
    return bias.addmm(a, b).relu()


@CASES.add(
    kernels.weight_gradient,
    full=(131072, 64, 256),
    tiny=(300, 16, 40),
    draw=lambda t, m, n: [normal(t, m), normal(t, n)],
)
def weight_gradient(dy: Tensor, x: Tensor) -> Tensor:
    return dy.T @ x


@CASES.add(
    kernels.int8_linear,
    full=(16, 4096, 14336),
    tiny=(3, 40, 208),
    draw=lambda m, n, k: [normal(m, k), integers(n, k, start=-127, stop=128, dtype=pt.int8), normal(n, scale=0.01)],
)
def int8_linear(x: Tensor, w: Tensor, scales: Tensor) -> Tensor:
    return (x @ w.to(x.dtype).T) * scales


@CASES.add(
    kernels.nearest_centroid,
    full=(262144, 1024, 64),
    tiny=(70, 150, 24),
    draw=lambda m, c, d: [normal(m, d, dtype=pt.float16), normal(c, d, dtype=pt.float16)],
    ties=1e-4,
    count=lambda m, c, d: 2 * m * c * d,
)
def nearest_centroid(x: Tensor, centroids: Tensor) -> Tensor:
    return (centroids.float().square().sum(1) - 2 * (x @ centroids.T)).argmin(1).int()


@CASES.add(
    kernels.decode_attention,
    full=(4, 8, 4, 8192, 128),
    tiny=(1, 2, 4, 150, 32),
    draw=lambda b, h, g, n, d: [normal(b, h, g, d), normal(b, h, n, d), normal(b, h, n, d)],
    scalars=(128**-0.5,),
    against=("eager", "cudnn", "flash"),
)
def decode_attention(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    import torch

    heads = q.flatten(1, 2)[:, :, None]
    return torch.nn.functional.scaled_dot_product_attention(heads, k, v, scale=scale, enable_gqa=True).view(q.shape)
