"""What `FlopCounterMode` counts for the operators. As for PyTorch's own, that is matrix products, with no mask."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from itertools import pairwise
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch


class Work(NamedTuple):
    """The multiply-adds of a forward pass, from a namespace with the op's arguments and its result, `y`.

    Attributes:
        saved: The names of the first residuals, which stand for the arguments in a backward pass.
        gradients: The tensors whose gradients each cost as much as the forward pass, or a function that gives that sum.
    """

    forward: Callable[[Any], Any]
    saved: str = ""
    gradients: str | Callable[[Any], Any] = ""


def _values(x: Any) -> list[int] | None:
    return x.tolist() if type(x) is torch.Tensor and not x.is_meta else None


def _scores(a: Any) -> Any:
    """Of all heads. Sequences whose lengths cannot be read count as equally long."""
    if a.cu_seqlens_q is None:
        return a.q.shape[:-1].numel() * a.k.shape[-3]
    queries, keys = _values(a.cu_seqlens_q), _values(a.cu_seqlens_k)
    if queries is None or keys is None:
        return a.q.shape[:-1].numel() * a.k.shape[-3] // max(len(a.cu_seqlens_q) - 1, 1)
    return a.q.shape[-2] * sum((q1 - q0) * (k1 - k0) for (q0, q1), (k0, k1) in zip(pairwise(queries), pairwise(keys)))


def _paged_scores(a: Any, cache: Any) -> Any:
    lengths, starts = _values(a.seq_lens), _values(getattr(a, "cu_seqlens_q", None))
    if lengths is None:
        return a.q.shape[:-1].numel() * a.block_table.shape[1] * cache.shape[1]
    queries = [a.q.shape[1]] * len(lengths) if starts is None else [end - start for start, end in pairwise(starts)]
    return a.q.shape[-2] * sum(count * length for count, length in zip(queries, lengths))


def _listed(a: Any, by_keys: int, by_values: int) -> Any:
    """Of so many products as wide as the keys, and as the values."""
    width = by_keys * a.q.shape[-1] + by_values * (a.value_dim or a.v.shape[-1])
    return a.q.shape[:-1].numel() * a.indices.shape[-1] * width


def _indexed(a: Any) -> Any:
    if a.block_table is not None:
        return _paged_scores(a, a.k)
    return _scores(SimpleNamespace(**{**vars(a), "k": a.k[..., None, :]}))


def _experts(a: Any, first: int, second: int) -> Any:
    """`first` is the width after the first product, and `second` that before the second."""
    return a.ids.numel() * a.x.shape[-1] * (first + second)


def _experts_backward(first: Callable[[Any], int], second: Callable[[Any], int]) -> Callable[[Any], Any]:
    def count(a: Any) -> Any:
        x, w1, w2, weights = (_wants(a, name) for name in ("x", "w1", "w2", "weights"))
        return _experts(a, first(a) * (x + w1), second(a) * (w2 + (x or w1 or weights)))

    return count


def _wants(a: Any, name: str) -> bool:
    return getattr(a, f"{name}_shape") is not None


def _losses_are_early(a: Any, dtype: torch.dtype) -> bool:
    return a.reduction != "none" and dtype is not torch.float16


def _fused_loss(a: Any) -> Any:
    gradients = a.x_learns + a.weight_learns if a.save and _losses_are_early(a, a.x.dtype) else 0
    return a.x.numel() * a.weight.shape[0] * (1 + gradients)


def _fused_loss_backward(a: Any) -> Any:
    if _losses_are_early(a, a.x_dtype or a.weight_dtype):
        return 0
    return a.x.numel() * a.weight.shape[0] * (1 + _wants(a, "x") + _wants(a, "weight"))


def _recurrence(products: int) -> Work:
    """Counted a token at a time, each with so many products by its state, whatever the chunks."""
    return Work(
        lambda a: products * a.v.numel() * a.k.shape[-1], "q k v", lambda a: 2 * products * a.v.numel() * a.k.shape[-1]
    )


def _int4_first(a: Any) -> int:
    return int(a.w1.shape[0] * a.x.shape[-1] // a.w2.shape[0])


def _of_input(a: Any) -> Any:
    """A linear whose weight is packed, and whose backward pass has only the shape of x."""
    return math.prod(a.x.shape if hasattr(a, "x") else a.x_shape or (0,)) * a.y.shape[-1]


_PAGED = Work(lambda a: _paged_scores(a, a.k_cache) * (a.q.shape[-1] + a.v_cache.shape[-1]))
_LATENT = Work(lambda a: _paged_scores(a, a.cache) * (a.q.shape[-1] + a.value_dim))
_SSD = Work(lambda a: 2 * a.x.numel() * a.B.shape[-1], "x dt A B", lambda a: 4 * a.x.numel() * a.B.shape[-1])
_WORK = {
    "matmul": Work(lambda a: a.y.numel() * a.a.shape[-1], "a b", "a b"),
    "linear": Work(lambda a: a.y.numel() * a.x.shape[-1], "x weight", "x weight"),
    "grouped_matmul": Work(lambda a: a.y.numel() * a.a.shape[-1], "a b", "a b"),
    "scaled_matmul": Work(lambda a: a.y.numel() * a.a.shape[-1]),
    "int4_linear": Work(_of_input, "", "x"),
    "fp8_linear": Work(_of_input, "", "x"),
    "conv2d": Work(lambda a: a.y.numel() * a.weight.shape[1:].numel(), "x weight", "x weight"),
    "causal_conv1d": Work(lambda a: a.x.numel() * a.weight.shape[-1], "x weight", "x weight"),
    "linear_cross_entropy": Work(_fused_loss, "x weight", _fused_loss_backward),
    "attention": Work(
        lambda a: _scores(a) * (a.q.shape[-1] + a.v.shape[-1]),
        "q k v sinks alibi_slopes mask seed cu_seqlens_q cu_seqlens_k",
        lambda a: _scores(a) * (3 * a.q.shape[-1] + 2 * a.v.shape[-1]),
    ),
    "paged_attention": _PAGED,
    "paged_attention_into": _PAGED,
    "paged_attention_alibi": _PAGED,
    "paged_attention_alibi_into": _PAGED,
    "mla_decode": _LATENT,
    "mla_decode_scaled": _LATENT,
    "sparse_attention": Work(lambda a: _listed(a, 1, 1), "q k v indices", lambda a: _listed(a, 3, 2)),
    "index_top_k": Work(lambda a: _indexed(a) * (a.q.shape[-1] + 1)),
    "gla": _recurrence(2),
    "simple_gla": _recurrence(2),
    **{f"gated_delta_rule{form}": _recurrence(3) for form in ("", "_activating", "_serving")},
    "ssd": _SSD,
    "ssd_in_place": _SSD,
    "moe": Work(
        lambda a: _experts(a, a.w1.shape[1], a.w2.shape[2]),
        "x w1 w2 weights ids",
        _experts_backward(lambda a: a.w1.shape[1], lambda a: a.w2.shape[2]),
    ),
    "moe_int4": Work(
        lambda a: _experts(a, _int4_first(a), a.inner),
        "x w1 w2 weights ids",
        _experts_backward(_int4_first, lambda a: a.inner),
    ),
}


def _named(op: Any, arguments: tuple[Any, ...]) -> dict[str, Any]:
    """The dispatcher leaves out `save` when it is True."""
    overload = op.lifted if len(arguments) > len(op.default._schema.arguments) else op.default
    return {"save": True, **{each.name: value for each, value in zip(overload._schema.arguments, arguments)}}


def _forward(op: Any, work: Work, *arguments: Any, out_val: Any) -> Any:
    y = out_val if isinstance(out_val, torch.Tensor) else out_val[0][0]
    return 2 * work.forward(SimpleNamespace(**_named(op, arguments), y=y))


def _backward(op: Any, work: Work, *arguments: Any, out_val: Any) -> Any:
    a = SimpleNamespace(**_named(op, arguments), **dict(zip(work.saved.split(), arguments[1])), y=arguments[0][0])
    if callable(work.gradients):
        return 2 * work.gradients(a)
    return 2 * work.forward(a) * sum(_wants(a, name) for name in work.gradients.split())


def inform_counters(key: str) -> None:
    """Gives active counters an operator's formulas. Each copied PyTorch's table, maybe before the op was made."""
    for place in range(torch._C._len_torch_dispatch_stack() if key in _WORK else 0):
        counter = getattr(torch._C._get_dispatch_stack_at(place), "counter", None)
        for name, count in ((key, _forward), (f"{key}_backward", _backward)):
            if hasattr(counter, "flop_registry") and hasattr(torch.ops.pantile, name):
                op = getattr(torch.ops.pantile, name)
                counter.flop_registry.setdefault(op, functools.partial(count, op, _WORK[key]))  # type: ignore[union-attr]
