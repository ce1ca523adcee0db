"""Translates the tuned entries that the first release wrote for the library's kernels. The file is left as it is."""

from __future__ import annotations

import re
from typing import Any

KERNELS = {
    "add_product": "gemm_add",
    "gated_product": "gated_gemm",
    "grouped_product": "grouped_gemm",
    "int4_product": "int4_gemm",
    "join_parts": "combine_partials",
    "product_finish": "split_k_reduce",
    "product_statistics": "gemm_statistics",
    "scaled_product": "scaled_gemm",
    "sequence_totals": "sequence_sums",
    "share_keys": "plan_splits",
}

SPLIT = {
    "norm_backward": ("norm_backward", "m", "dweight dbias"),
    "product_shares": ("product", "k", "shares bias c unactivated activation placed"),
    "softmax_backward_parts": ("softmax_backward_stepped", "n", "dots dx"),
    "softmax_parts": ("softmax_stepped", "n", "tops totals y"),
    "sum_parts": ("sum_rows", "n", "parts total"),
}
"""Kernels that the host split in p parts: what the compiler splits, along what, and the parameters that differ."""

DERIVED = ("norm_parameters", "softmax_backward_from_parts", "softmax_from_parts")

REDRAWN = ("chain", "cut", "key_head_gradient", "mix_scalar", "scalar_gradients", "sweep", "sweep_back")
"""Kernels of linear attention whose work has moved, so that their schedules say nothing of today's."""

TENSORS = {
    "attention": {"totals": "sums"},
    "experts": {"shares": "bias_terms", "weighted": "hidden"},
    "losses": {"tops": "maxima", "totals": "sums", "row_tops": "row_maxima"},
    "paged": {"tops": "row_maxes", "totals": "row_sums", "parts": "accs"},
    "products": {"shares": "partials"},
    "scaled": {"column_bias": "bias"},
    "short_convolution": {"shares": "partials"},
}
"""By the family that an entry names."""

UNRECORDED = {
    "attention": "lse row_max row_sum unboosted splits",
    "attention_backward": "1 bases far_heads",
    "attention_backward_queries": "1 bases far_heads",
    "attention_prepare": "1 lse options row_maxes row_sums bases far_heads",
    "gate_backward": "weighs_hidden",
    "gated_gemm": "4 r t a x tokens tiles height",
    "grouped_gemm": "4 t tiles height",
    "int4_reorder": "c",
    "label_targets": "operator",
    "list_tiles": "4 m n t result tiles",
    "mix_vector": "5 factors",
    "place_pairs": "tokens choices",
    "row_losses": "smoothed",
    "scaled_experts": "4 tiles",
    "zero_unused": "operator",
}
"""The dimensions and parameters of which an entry cannot tell. Any value matches, and so does none."""

_ANYTHING = re.compile(".*")
_FLAGS = {"offset": "offsets", "softcap": "capped", "smoothing": "smoothed"}  # their values are run-time scalars


def migrate(entry: dict[str, Any]) -> dict[str, Any]:
    """A pattern stands for what the entry does not record.

    The traced program and the kernel's own schedule have changed, so neither is compared.
    """
    family, old_name = entry["kernel"].split(".")[2], entry["kernel"].rpartition(".")[2]
    name = KERNELS.get(old_name, old_name)
    renamed, unknown = TENSORS.get(family, {}), dict.fromkeys(UNRECORDED.get(name, "").split(), _ANYTHING)
    if old_name in SPLIT and type(parts := entry["sizes"].get("p")) is int:
        name, dim, differing = SPLIT[old_name]
        renamed, unknown = {}, dict.fromkeys(["p", *differing.split()], _ANYTHING)
        entry = {**entry, "schedule": entry["schedule"] and {**entry["schedule"], "split": {dim: parts}}}
    elif old_name in DERIVED:
        entry = {**entry, "retired": "the compiler derives this launch from the one before it"}
    elif old_name in REDRAWN:
        entry = {**entry, "retired": "linear attention divides its work among other kernels"}
    elif old_name == "scaled_shares":
        entry = {**entry, "retired": "the compiler splits scaled_gemm itself"}
    by_columns = any(not str(entry["tensors"].get(key, "unit]")).endswith("unit]") for key in ("c", "shares"))
    if family == "scaled" and by_columns:
        entry = {**entry, "retired": "scaled_matmul does not launch the transposed problem for few rows"}
    return {
        **entry,
        "kernel": f"pantile.{name}",
        "sizes": entry["sizes"] | unknown,
        "tensors": {renamed.get(key, key): layout for key, layout in entry["tensors"].items()} | unknown,
        "constants": _constants(name, entry["constants"]) | unknown,
        "default": None,
        "program": None,
    }


def _constants(kernel: str, old: dict[str, Any]) -> dict[str, Any]:
    new = {_FLAGS.get(key, key): str(_is_set(text)) if key in _FLAGS else text for key, text in old.items()}
    new.pop("swapped", None)
    if new.pop("up_activation", "None") != "None":
        new["activation"] = "None"
    if "packed" in new:
        new["varlen"] = new.pop("packed")
    options, layout = (str(old.get(key)).strip("()").split(", ") for key in ("options", "layout"))
    if len(layout) == 14:  # paged attention's, which held the window. Its stages follow from the footprint
        new["layout"] = _tuple(*layout[:5], *layout[7:9], ..., *layout[10:], None, None)
        options = [*layout[5:7], *options[2:]]
    if options[1:]:
        left, right, *rest = options
        tail = [*map(_is_set, rest[:3]), *rest[3:]] if rest else [...]
        new["options"] = _tuple(left != "None", right != "None", right == "0", *tail)
    return new


def _tuple(*fields: object) -> re.Pattern[str]:
    """Matches the text of a tuple, in which `...` stands for any fields."""
    parts = (".*" if field is ... else re.escape(str(field)) for field in fields)
    return re.compile(rf"\({', '.join(parts)}\)")


def _is_set(text: object) -> bool:
    return text not in ("None", "False", "0", "0.0")
