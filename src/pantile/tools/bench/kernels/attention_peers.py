"""PyTorch's fused attention kernels, as peers."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

Function = Callable[..., Any]

BACKENDS = {"cudnn": "CUDNN_ATTENTION", "flash": "FLASH_ATTENTION"}


def with_backend(formula: Function, backend: str) -> Function:
    """The formula, with its `scaled_dot_product_attention` held to one of the `BACKENDS`."""
    from torch.nn.attention import SDPBackend, sdpa_kernel

    def run(*args: Any, **kwargs: Any) -> Any:
        with sdpa_kernel(getattr(SDPBackend, BACKENDS[backend])):
            return formula(*args, **kwargs)

    return run


def flex(mask: Any, **options: Any) -> Function:
    """Compiled FlexAttention under a block mask. Arguments after q, k and v are ignored: the mask stands for them."""
    import torch
    from torch.nn.attention.flex_attention import flex_attention

    compiled = torch.compile(flex_attention, dynamic=False)

    def run(q: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any) -> Any:
        return compiled(q, k, v, block_mask=mask, **options)

    return run
