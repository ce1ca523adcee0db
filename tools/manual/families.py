"""Which page an operator belongs to, and which line of the summary a benchmark counts in."""

import statistics
from typing import NamedTuple

from pantile.bench.results import Row


class Family(NamedTuple):
    """`page` is its file in docs, without the suffix. `classes` are those of `pantile.ops` and `pantile.nn`."""

    page: str
    title: str
    operators: str
    classes: str = ""


FAMILIES = (
    Family(
        "norms",
        "Norms, softmax and elementwise",
        "add sum softmax rms_norm add_rms_norm layer_norm silu_mul gelu_mul rope merge_attention",
        "nn.RMSNorm nn.LayerNorm",
    ),
    Family("gemm", "GEMM", "matmul linear", "nn.Linear"),
    Family("quantization", "Quantisation", "quantize scaled_matmul int4_linear", "ops.Int4Weight"),
    Family("convolution", "Convolution", "conv2d", "nn.Conv2d"),
    Family("moe", "Mixture of experts", "route moe grouped_matmul", "nn.GatedMLP nn.MoE"),
    Family("attention", "Attention", "attention", "nn.Attention"),
    Family("serving", "Serving", "paged_attention mla_decode write_kv_cache rope_and_cache"),
    Family("sampling", "Sampling", "top_k sample"),
    Family("losses", "Cross entropy", "cross_entropy linear_cross_entropy"),
    Family(
        "linear-attention",
        "Linear attention",
        "gla simple_gla gated_delta_rule causal_conv1d",
        "nn.GatedLinearAttention",
    ),
)
OPERATORS = {name: family for family in FAMILIES for name in family.operators.split()}

_LINES = {
    "rows": ("Norms, softmax and elementwise", "PyTorch, torch.compile, Liger"),
    "products": ("16-bit GEMM, M ≥ 1024", "cuBLAS"),
    "small products": ("16-bit GEMM, M ≤ 512", "cuBLAS"),
    "int8": ("int8 GEMM", "torch._int_mm"),
    "quantize": ("Quantisation", "PyTorch, torch.compile"),
    "FP8 tensor scales": ("FP8 GEMM, per-tensor scales", "torch._scaled_mm"),
    "FP8 row scales": ("FP8 GEMM, per-row scales", "torch._scaled_mm"),
    "FP8 block scales": ("FP8 GEMM, block scales", "torch._scaled_mm"),
    "small FP8": ("FP8 GEMM, M ≤ 128", "torch._scaled_mm"),
    "scaled int8": ("int8 GEMM with scales", "torch._int_mm"),
    "int4": ("int4 weights, M ≤ 16", "cuBLAS in bfloat16"),
    "int4, other shapes": ("MXFP4, and int4 with more rows", "cuBLAS in bfloat16"),
    "conv": ("Convolution", "cuDNN"),
    "conv with backward": ("Convolution with backward", "cuDNN"),
    "thin conv": ("Depthwise and 3-channel convolution", "cuDNN"),
    "routing": ("MoE routing", "PyTorch, torch.compile"),
    "grouped": ("Grouped GEMM", "torch._grouped_mm"),
    "moe": ("MoE", "transformers, Liger"),
    "moe training": ("MoE with backward", "transformers"),
    "attention": ("Attention", "cuDNN, FlashAttention-2"),
    "attention with backward": ("Attention with backward", "cuDNN, FlashAttention-2"),
    "user functions": ("Attention with user functions", "FlexAttention"),
    "paged decode": ("Paged decoding", "FlashInfer"),
    "latent decode": ("MLA decoding", "FlashInfer"),
    "caches": ("KV cache writes", "PyTorch, torch.compile"),
    "top_k": ("Top-k", ""),
    "sample": ("Sampling", ""),
    "cross_entropy": ("Cross entropy", "torch.compile, Liger"),
    "linear losses": ("Fused linear cross entropy", "the same, in as little memory"),
    "linear attention": ("Linear attention", "flash-linear-attention"),
    "linear attention with backward": ("Linear attention with backward", "flash-linear-attention"),
    "linear decode": ("Linear attention, decoding", "flash-linear-attention"),
    "causal_conv1d": ("Short convolution", ""),
}
"""The work and its baselines, by group, or by operator for those in `_APART`. Blank ones come from the rows."""
_APART = ("top_k", "sample", "cross_entropy", "causal_conv1d")  # their high ratios would hide the rest of a group


class Line(NamedTuple):
    """The ratios of one kind of work."""

    work: str
    against: str
    family: Family
    cases: int
    mean: float
    lowest: float


def family_of(operator: str, group: str = "") -> Family:
    """The fused forms of `quantize` go with it."""
    name = "quantize" if group == "quantize" else operator
    if name not in OPERATORS:
        raise ValueError(f"{operator} is in no family: add it to FAMILIES in tools/manual/families.py")
    return OPERATORS[name]


def summarise(rows: list[Row]) -> list[Line]:
    """Every row that has a ratio counts in one line. A group that has no title here goes by its name."""
    grouped: dict[str, list[Row]] = {key: [] for key in _LINES}
    for row in rows:
        if row.ratio:
            grouped.setdefault(row.operator if row.operator in _APART else row.group, []).append(row)
    lines = []
    for key, own in grouped.items():
        if ratios := [row.ratio for row in own]:
            work, against = _LINES.get(key, (key, ""))
            timed = sorted({"eager PyTorch" if peer == "PyTorch" else peer for row in own for peer in row.peers})
            names = work, against or ", ".join(timed)
            family = family_of(own[0].operator, own[0].group)
            lines.append(Line(*names, family, len(own), statistics.geometric_mean(ratios), min(ratios)))
    return sorted(lines, key=lambda line: FAMILIES.index(line.family))
