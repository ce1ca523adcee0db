"""The baselines of `sparse_attention`'s benchmarks."""

from __future__ import annotations

from typing import Any

from pantile.ops._peers import first_of
from pantile.ops._registry import Function, torch_peers
from pantile.ops.sparse_attention import formulas


def _flash_mla() -> Function:
    library = first_of("flash_mla", "vllm.third_party.flashmla.flash_mla_interface")

    def attend(q: Any, k: Any, v: None, indices: Any, value_dim: int) -> Any:
        if q.requires_grad:
            raise NotImplementedError("it has no backward pass")
        return library.flash_mla_sparse_fwd(q, k, indices, q.shape[-1] ** -0.5, value_dim)[0]

    return attend


PEERS = {"FlashMLA": _flash_mla, "PyTorch": torch_peers(formulas.baseline)["PyTorch"]}
