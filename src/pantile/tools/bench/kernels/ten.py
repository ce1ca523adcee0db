"""The sizes, data and PyTorch formulas of `ten_kernels`."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, Any

import pantile as pt
from pantile.tools.bench.kernels import ten_kernels as kernels
from pantile.tools.bench.kernels.attention_peers import flex
from pantile.tools.bench.kernels.case import Function, Group
from pantile.tools.bench.kernels.inputs import Input, integers, normal

if TYPE_CHECKING:
    from torch import Tensor

CASES = Group("ten")


@CASES.add(
    kernels.lora,
    full=(8192, 4096, 4096),
    tiny=(70, 64, 128),
    draw=lambda m, n, k: [normal(m, k), normal(n, k), normal(16, k), normal(n, 16)],
    scalars=(0.5,),
    against=("eager",),
    count=lambda m, n, k: 2 * m * (n * k + 16 * k + 16 * n),
)
def lora(x: Tensor, w: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
    return (x @ w.T).addmm(x @ a.T, b.T, alpha=scale)


@CASES.add(
    kernels.flash,
    full=(4, 16, 4096),
    tiny=(1, 1, 80),
    draw=lambda b, h, n: [normal(b, h, n, 128)] * 3,
    scalars=(128**-0.5,),
    constants={"causal": True},
    against=("eager", "cudnn"),
    count=lambda b, h, n: 2 * b * h * n * n * 128,
)
def flash(q: Tensor, k: Tensor, v: Tensor, scale: float, *, causal: bool) -> Tensor:
    import torch

    return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale)


@CASES.add(
    kernels.embed_bwd,
    full=(32768, 8192, 4096),
    tiny=(70, 50, 64),
    draw=lambda t, used, d: [normal(t, d), integers(t, stop=used)],
    constants={"vocab": 8192},
)
def embed_bwd(dy: Tensor, ids: Tensor, *, vocab: int) -> Tensor:
    wide = dy.float()
    return wide.new_zeros(vocab, dy.shape[1]).index_add_(0, ids, wide)


@CASES.add(
    kernels.dsa,
    full=(528, 32768, 2048),
    tiny=(2, 100, 32),
    draw=lambda t, n, s: [normal(t, 128, 576), normal(n, 576), integers(t, s, stop=n, dtype=pt.int32)],
    scalars=(576**-0.5,),
    count=lambda t, n, s: 2 * t * 128 * s * (576 + 512),
)
def dsa(q: Tensor, kv: Tensor, ids: Tensor, scale: float) -> Tensor:
    rows = kv[ids.clamp(min=0).long()]
    scores = (q @ rows.mT).float() * scale
    weights = scores.masked_fill((ids < 0)[:, None], -math.inf).softmax(-1).to(q.dtype)
    return weights @ rows[..., :512]


def _adamw_step(p: Tensor, g: Tensor, m: Tensor, v: Tensor, *scalars: float) -> tuple[Tensor, Tensor, Tensor]:
    lr, b1, b2, eps, wd, step, _ = scalars
    g = g.float()
    m1, v1 = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * g * g
    return p.float() * (1 - lr * wd) - lr * (m1 / (1 - b1**step)) / ((v1 / (1 - b2**step)).sqrt() + eps), m1, v1


def _unrounded_adamw(p: Tensor, g: Tensor, m: Tensor, v: Tensor, *scalars: float) -> None:
    for state, value in zip((p, m, v), _adamw_step(p, g, m, v, *scalars)):
        state.copy_(value)


@CASES.add(
    kernels.adamw,
    full=(1 << 26,),
    tiny=(5000,),
    draw=lambda n: [
        normal(n, scale=0.05),
        normal(n),
        normal(n, dtype=pt.float32),
        normal(n, dtype=pt.float32, least=0.1),
    ],
    scalars=(1e-2, 0.9, 0.999, 1e-8, 0.1, 10, 7),
    against=("compile",),
    reference=_unrounded_adamw,
    traffic=lambda n: 22 * n,
)
def adamw(p: Tensor, g: Tensor, m: Tensor, v: Tensor, *scalars: float) -> None:
    import torch

    new, m1, v1 = _adamw_step(p, g, m, v, *scalars)
    noise = torch.randint(0, 65536, new.shape, device=new.device, dtype=torch.int32)
    m.copy_(m1)
    v.copy_(v1)
    p.copy_(((new.view(torch.int32) + noise) & -65536).view(torch.float32))


def _hadamard(like: Tensor) -> Tensor:
    import torch

    matrix = like.new_ones(1, 1)
    while len(matrix) < 16:
        matrix = torch.cat([torch.cat([matrix, matrix], 1), torch.cat([matrix, -matrix], 1)])
    return matrix


def _compiled_nvfp4(x: Tensor) -> Function:
    import torch

    return functools.partial(torch.compile(nvfp4, dynamic=False), matrix=_hadamard(x))


@CASES.add(
    kernels.had_nvfp4,
    "nvfp4",
    full=(16384, 4096),
    tiny=(8, 64),
    draw=lambda m, k: [normal(m, k)],
    against=("compile",),
    others={"compile": _compiled_nvfp4},
    ties=1e-2,
)
def nvfp4(x: Tensor, matrix: Tensor | None = None) -> tuple[Tensor, Tensor]:
    import torch

    y = (x.view(-1, 16) @ (_hadamard(x) if matrix is None else matrix)).float() * 0.25
    scales = (y.abs().amax(1, keepdim=True) / 6).to(torch.float8_e4m3fn)
    v = y / scales.float().clamp(min=1e-30)
    a = v.abs()
    magnitude = (a > 0.25).int() + (a >= 0.75) + (a > 1.25) + (a >= 1.75) + (a > 2.5) + (a >= 3.5) + (a > 5.0)
    codes = (magnitude + 8 * (v < 0)).view(len(x), -1, 2)
    return (codes[..., 0] | codes[..., 1] << 4).to(torch.uint8), scales.view(len(x), -1)


@CASES.add(
    kernels.histogram,
    "hist",
    full=(1 << 24,),
    tiny=(5000,),
    draw=lambda n: [integers(n, stop=256, dtype=pt.int32)],
    constants={"bins": 256},
    against=("eager",),
    reference=lambda x, bins: x.bincount(minlength=bins),
)
def hist(x: Tensor, *, bins: int) -> Tensor:
    return (x if x.is_cuda else x.float()).histc(bins, 0, bins)


@CASES.add(
    kernels.norm_swiglu,
    "swiglu",
    full=(4096, 14336, 4096),
    tiny=(70, 64, 128),
    draw=lambda m, n, k: [normal(m, k), normal(k), normal(n, k, scale=0.02), normal(n, k, scale=0.02)],
    scalars=(1e-6,),
    against=("compile",),
    count=lambda m, n, k: 4 * m * n * k,
)
def swiglu(x: Tensor, g: Tensor, w1: Tensor, w3: Tensor, eps: float) -> Tensor:
    import torch

    h = torch.nn.functional.rms_norm(x, x.shape[-1:], g, eps)
    return torch.nn.functional.silu(h @ w1.T) * (h @ w3.T)


@CASES.add(
    kernels.jsd,
    full=(2048, 151936),
    tiny=(2, 5000),
    draw=lambda m, v: [normal(m, v, scale=3)] * 2,
    scalars=(0.5,),
    against=("compile",),
)
def jsd(student: Tensor, teacher: Tensor, beta: float) -> tuple[Tensor, Tensor]:
    s, t = student.float().log_softmax(-1), teacher.float().log_softmax(-1)
    ps, pq = s.exp(), t.exp()
    mix = (beta * pq + (1 - beta) * ps).log()
    kl_s, kl_t = (ps * (s - mix)).sum(-1), (pq * (t - mix)).sum(-1)
    return beta * kl_t + (1 - beta) * kl_s, ((1 - beta) * ps * (s - mix - kl_s[:, None])).to(student.dtype)


def _block_lists(heads: int, blocks: int, kept: int) -> Input:
    """For each block of queries its own block, then earlier ones at random, then -1."""

    def draw(device: str) -> Tensor:
        import torch

        scores = torch.rand(1, heads, blocks, blocks, device=device) + 2 * torch.eye(blocks, device=device) + 1
        values, order = scores.tril().sort(descending=True)
        return torch.where(values > 0, order, -1)[..., :kept]

    return Input(pt.TensorSpec((1, heads, blocks, kept), pt.int32), draw)


def _block_sparse_flex(q: Tensor, k: Tensor, v: Tensor, ids: Tensor) -> Function:
    import torch
    from torch.nn.attention.flex_attention import BlockMask

    def causal(batch: Any, head: Any, row: Any, column: Any) -> Any:
        return row >= column

    lists = torch.nn.functional.pad(ids.clamp(min=0), (0, ids.shape[2] - ids.shape[3]))
    mask = BlockMask.from_kv_blocks((ids >= 0).sum(-1).int(), lists, BLOCK_SIZE=64, mask_mod=causal)
    return flex(mask, kernel_options={"BLOCK_M": 64, "BLOCK_N": 64})


@CASES.add(
    kernels.block_sparse,
    full=(32, 8192, 16),
    tiny=(1, 256, 2),
    draw=lambda h, n, s: [*[normal(1, h, n, 128)] * 3, _block_lists(h, n // 64, s)],
    scalars=(128**-0.5,),
    against=("flex",),
    others={"flex": _block_sparse_flex},
    count=lambda h, n, s: 4 * h * sum(min(row + 1, s) for row in range(n // 64)) * 64 * 64 * 128,
)
def block_sparse(q: Tensor, k: Tensor, v: Tensor, ids: Tensor, scale: float) -> Tensor:
    import torch

    blocks = ids.shape[2]
    listed = torch.zeros(*ids.shape[:3], blocks + 1, dtype=torch.bool, device=q.device)
    listed.scatter_(3, torch.where(ids < 0, blocks, ids).long(), True)
    mask = listed[..., :blocks].repeat_interleave(64, 2).repeat_interleave(64, 3)
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask.tril(), scale=scale)
