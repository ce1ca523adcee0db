"""A transformer's `config.json`, for `tune` and `cache warm`: its settings, its dtype and its linear layers."""

from __future__ import annotations

from pathlib import Path

from pantile.ir.dtypes import DType
from pantile.tools.tune import sheets, values
from pantile.tools.tune.sheets import Cell

FILE = "config.json"

_SIGNS = {"hidden_size", "model_type", "architectures", "text_config"}
_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts")
_BIASED_INPUTS = ("qwen2", "qwen2_moe", "qwen2_vl", "qwen2_5_vl", "qwen2_vl_text", "qwen2_5_vl_text")


def file_in(path: Path) -> Path:
    """A folder stands for its configuration."""
    return path / FILE if path.is_dir() else path


def is_configuration(document: Cell) -> bool:
    return isinstance(document.value, dict) and not _SIGNS.isdisjoint(document.value)


def read(path: Path) -> Cell:
    """The configuration in a file or a folder. It must say which kind of model it is for."""
    document = sheets.read_json(file := file_in(path), sheets.text_of(file))
    if not is_configuration(document) or "model_type" not in document.value:
        raise ValueError(f'{file} is not a model\'s configuration, which is one JSON object with a "model_type"')
    return document


def _settings(config: Cell) -> dict[str, Cell]:
    return {name: config.member(name) for name, value in config.value.items() if value not in (None, "")}


def _language_model(config: Cell) -> Cell:
    return config.member("text_config") if isinstance(config.value.get("text_config"), dict) else config


def dtype(config: Cell) -> DType | None:
    """The whole model's, as transformers would load it, or else its language model's."""
    parts = map(_settings, (config, _language_model(config)))
    return next((values.dtype(part[name]) for part in parts for name in ("dtype", "torch_dtype") if name in part), None)


def linears(config: Cell) -> tuple[list[tuple[int, int, bool]], list[str]]:
    """Each layer's outputs, inputs and whether it has a bias; and notes on what is left out.

    Projections that share an input are listed apart, as transformers runs them, and joined, as servers do.
    """
    given = _settings(config := _language_model(config))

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
    return layers, notes
