"""The linear layers of a transformer, from its `config.json`."""

from __future__ import annotations

from pantile.ir.dtypes import DType
from pantile.tuning import values
from pantile.tuning.sheets import Cell

_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts")
_BIASED_INPUTS = ("qwen2", "qwen2_moe", "qwen2_vl", "qwen2_5_vl", "qwen2_vl_text", "qwen2_5_vl_text")


def find(cell: Cell) -> Cell | None:
    """The language model's settings, if this is a model's configuration."""
    if not isinstance(cell.value, dict):
        return None
    inner = cell.value.get("text_config")
    if inner is not None and isinstance(inner.value, dict):
        shared = {name: cell.value[name] for name in ("dtype", "torch_dtype") if name in cell.value}
        return Cell(shared | {name: x for name, x in inner.value.items() if not x.is_blank}, inner.where)
    return cell if {"hidden_size", "model_type", "architectures"} & cell.value.keys() else None


def linears(config: Cell) -> tuple[list[tuple[int, int, bool]], DType | None, list[str]]:
    """Each layer's outputs, inputs and whether it has a bias; the model's dtype; and notes on what is left out.

    Projections that share an input are listed apart, as transformers runs them, and joined, as servers do.
    """
    given = {name: cell for name, cell in config.value.items() if not cell.is_blank}

    def size(name: str, default: int | None = None) -> int:
        if name not in given and default is None:
            raise config.error(f"the model has no {name}: list its layers' m, n and k in a CSV file")
        return values.size(given[name]) if name in given else default or 0

    def flag(name: str) -> bool:
        return name in given and values.flag(given[name])

    if "kv_lora_rank" in given:
        raise given["kv_lora_rank"].error("latent attention has other layers: list their m, n and k in a CSV file")
    hidden, heads = size("hidden_size"), size("num_attention_heads")
    head = size("head_dim", max(hidden // heads, 1))
    queries, keys = heads * head, size("num_key_value_heads", heads) * head
    bias = flag("attention_bias") or ("model_type" in given and given["model_type"].value in _BIASED_INPUTS)
    layers = [(n, hidden, bias) for n in (queries, keys, queries + 2 * keys)]
    layers.append((hidden, queries, flag("attention_bias")))
    notes = []
    if experts := [given[name] for name in _EXPERTS if name in given and given[name].value not in (0, 1)]:
        notes.append(f"{experts[0].where}: the experts' layers are left out; pt.tune takes a real call of ops.moe")
    else:
        inner, bias = size("intermediate_size"), flag("mlp_bias")
        layers += [(inner, hidden, bias), (2 * inner, hidden, bias), (hidden, inner, bias)]
    if "vocab_size" in given:
        layers.append((size("vocab_size"), hidden, False))
    dtype = given.get("dtype") or given.get("torch_dtype")
    return layers, dtype and values.dtype(dtype), notes
