"""The sizes, data and PyTorch formulas of `backward_kernels`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pantile.tools.bench.kernels import backward_kernels as kernels
from pantile.tools.bench.kernels.case import Group
from pantile.tools.bench.kernels.inputs import normal

if TYPE_CHECKING:
    from torch import Tensor

CASES = Group("backward")


@CASES.add(
    kernels.rms_norm,
    "rms_norm_backward",
    full=(16384, 4096),
    tiny=(9, 100),
    draw=lambda m, n: [normal(m, n), normal(n), normal(m, n)],
    scalars=(1e-6,),
    traffic=lambda m, n: 3 * m * n * 2,
)
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    import torch

    return torch.nn.functional.rms_norm(x, weight.shape, weight, eps)


@CASES.add(
    kernels.silu_mul,
    "silu_mul_backward",
    full=(4096, 14336),
    tiny=(9, 100),
    draw=lambda m, n: [normal(m, n)] * 3,
    traffic=lambda m, n: 5 * m * n * 2,
)
def silu_mul(gate: Tensor, up: Tensor) -> Tensor:
    import torch

    return torch.nn.functional.silu(gate) * up


@CASES.add(
    kernels.linear_silu,
    "linear_silu_backward",
    full=(8192, 4096, 2048),
    tiny=(70, 40, 104),
    draw=lambda m, n, k: [normal(m, k), normal(n, k, scale=0.02), normal(n), normal(m, n)],
    count=lambda m, n, k: 4 * m * n * k,
)
def linear_silu(x: Tensor, w: Tensor, bias: Tensor) -> Tensor:
    import torch

    return torch.nn.functional.silu(bias.addmm(x, w.T))
