"""Which page an operator belongs to, and which line of the summary a benchmark counts in."""

import statistics
from collections import Counter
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
        "add sum softmax rms_norm add_rms_norm layer_norm gated_rms_norm silu_mul gelu_mul rope merge_attention",
        "nn.RMSNorm nn.LayerNorm",
    ),
    Family("gemm", "GEMM", "matmul linear", "nn.Linear"),
    Family("quantization", "Quantisation", "quantize scaled_matmul int4_linear", "ops.Int4Weight"),
    Family("convolution", "Convolution", "conv2d", "nn.Conv2d"),
    Family("moe", "Mixture of experts", "route moe grouped_matmul", "nn.GatedMLP nn.MoE"),
    Family("attention", "Attention", "attention sparse_attention index_top_k", "nn.Attention"),
    Family("serving", "Serving", "paged_attention mla_decode write_kv_cache rope_and_cache"),
    Family("sampling", "Sampling", "top_k sample"),
    Family("losses", "Cross entropy", "cross_entropy linear_cross_entropy"),
    Family(
        "linear-attention",
        "Linear attention",
        "gla simple_gla gated_delta_rule causal_conv1d",
        "nn.GatedLinearAttention",
    ),
    Family("mamba", "Mamba-2", "ssd"),
)
OPERATORS = {name: family for family in FAMILIES for name in family.operators.split()}

_LINES = {
    "rows": "Norms, softmax and elementwise",
    "products": "16-bit GEMM, M ≥ 1024",
    "small products": "16-bit GEMM, M ≤ 512",
    "int8": "int8 GEMM",
    "quantize": "Quantisation",
    "FP8 tensor scales": "FP8 GEMM, per-tensor scales",
    "FP8 row scales": "FP8 GEMM, per-row scales",
    "FP8 block scales": "FP8 GEMM, block scales",
    "small FP8": "FP8 GEMM, M ≤ 128",
    "scaled int8": "int8 GEMM with scales",
    "int4": "int4 weights, M ≤ 16",
    "int4, other shapes": "Other 4-bit GEMMs",
    "conv": "Convolution",
    "conv with backward": "Convolution with backward",
    "thin conv": "Depthwise and 3-channel convolution",
    "routing": "MoE routing",
    "grouped": "Grouped GEMM",
    "moe": "MoE",
    "moe training": "MoE with backward",
    "attention": "Attention",
    "attention with backward": "Attention with backward",
    "user functions": "Attention with user functions",
    "sparse attention": "Sparse attention",
    "sparse attention with backward": "Sparse attention with backward",
    "indexer": "DeepSeek's indexer",
    "paged decode": "Paged decoding",
    "latent decode": "MLA decoding",
    "caches": "KV cache writes",
    "top_k": "Top-k",
    "sample": "Sampling",
    "cross_entropy": "Cross entropy",
    "linear losses": "Fused linear cross entropy",
    "linear attention": "Linear attention",
    "linear attention with backward": "Linear attention with backward",
    "linear decode": "Linear attention, decoding",
    "causal_conv1d": "Short convolution",
    "ssd": "Mamba-2",
    "ssd with backward": "Mamba-2 with backward",
    "ssd decode": "Mamba-2, decoding",
    "gemm": "bfloat16 GEMM",
    "float32": "float32 GEMM and attention",
    "tf32": "TF32 GEMM and attention",
    "fp8-blocks": "FP8 GEMM, block scales",
    "int4-weights": "int4 weights",
    "attention-forward": "Long attention",
    "attention-backward": "Long attention with backward",
    "attention-calls": "Attention, 1 to 4,096 queries",
    "long-rows": "Long rows and cross entropy",
    "delta-rule": "Gated delta rule",
    "experts": "MoE from 1,024 tokens",
    "mla": "MLA decoding, 128 heads",
}
"""The work, by group, or by operator for those in `_APART`."""
_APART = ("top_k", "sample", "cross_entropy", "causal_conv1d")  # their high ratios would hide the rest of a group
_NAMES = {"PyTorch": "eager PyTorch", "DeepGEMM with PDL": "DeepGEMM", "QuACK in one pass": "QuACK"}
_NAMES |= dict.fromkeys(("fla", "fla fused", "fla keeping states"), "flash-linear-attention")
_UNLIKE = ("eager PyTorch", "cuBLAS in bfloat16")


class Line(NamedTuple):
    """One kind of work. `rows` are its cases that have a ratio, from the lowest up, and `missing` counts the rest."""

    key: str
    rows: list[Row]
    missing: int

    @property
    def work(self) -> str:
        return _LINES.get(self.key, self.key)

    @property
    def family(self) -> Family:
        return family_of(self.rows[0].operator, self.rows[0].group)

    @property
    def ratios(self) -> list[float]:
        return [row.ratio for row in self.rows]

    @property
    def mean(self) -> float:
        return statistics.geometric_mean(self.ratios)

    @property
    def strongest(self) -> dict[str, int]:
        """In how many cases each peer was the fastest, from the most down."""
        return dict(Counter(sorted(map(strongest, self.rows))).most_common())

    @property
    def is_fair(self) -> bool:
        """Whether no ratio is against eager PyTorch or another dtype."""
        return self.strongest.keys().isdisjoint(_UNLIKE)


def strongest(row: Row) -> str:
    if (row.operator, row.fastest_peer) == ("grouped_matmul", "PyTorch"):
        return "torch._grouped_mm"
    return _NAMES.get(row.fastest_peer, row.fastest_peer or "")


def is_slower(ratio: float) -> bool:
    """As it is printed."""
    return round(ratio, 2) < 1


def family_of(operator: str, group: str = "") -> Family:
    """The fused forms of `quantize` go with it."""
    name = "quantize" if group == "quantize" else operator
    if name not in OPERATORS:
        raise ValueError(f"{operator} is in no family: add it to FAMILIES in tools/manual/families.py")
    return OPERATORS[name]


def summarise(rows: list[Row]) -> list[Line]:
    """Every row counts in one line, unless none of that line's has a ratio. A group with no title goes by its name."""
    grouped: dict[str, list[Row]] = {key: [] for key in _LINES}
    for row in rows:
        grouped.setdefault(row.operator if row.operator in _APART and row.seed is None else row.group, []).append(row)
    return [
        Line(key, timed, len(own) - len(timed))
        for key, own in grouped.items()
        if (timed := sorted((row for row in own if row.ratio), key=lambda row: row.ratio))
    ]
