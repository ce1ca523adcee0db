"""Reads each format's quantization_config into the scheme of each module."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pantile.integrations.quantization.fields import Fields
from pantile.integrations.quantization.schemes import Fp8Scheme, Int4Scheme, Scheme
from pantile.ops.int4 import codes, parts
from pantile.ops.scaled_gemm.scaling import BLOCK

_ALL = re.compile("")
_CALIBRATION = """
    act_group_aware batch_size block_name_to_quantize cache_block_outputs damp_auto_increment damp_percent dataset meta
    model_file_base_name model_name_or_path model_seqlen module_name_preceding_first_block mse pad_token_id
    modules_in_block_to_quantize pack_impl static_groups tokenizer true_sequential
"""
"""How GPTQ or AWQ found the weights."""

_KERNELS = """
    disable_exllama do_fuse exllama_config fuse_max_seq_len max_input_length modules_to_fuse use_cuda_fp16 use_exllama
"""
"""Which of another library's kernels to run."""


class Entry(NamedTuple):
    """The modules whose names `pattern` matches have `scheme`. Without one they are not quantised, as `field` says."""

    pattern: re.Pattern[str]
    scheme: Scheme | None
    field: str = ""


def scheme_for(entries: Sequence[Entry], *names: str) -> Scheme:
    """That of a module with quantised tensors. Configurations use its name in the checkpoint or that in the model."""
    entry = next((entry for entry in entries if any(map(entry.pattern.match, names))), None)
    if entry is None or entry.scheme is None:
        reason = f"{entry.field} leaves it out" if entry else "no group of quantization_config has it as a target"
        raise ValueError(f"{names[0]} has quantised tensors, but {reason}")
    return entry.scheme


def _left_out(fields: Fields, key: str) -> list[Entry]:
    """A name stands for whole parts of a module's. Libraries differ on the rest, which the tensors therefore settle."""
    names = "|".join(map(re.escape, fields.names(key)))
    return [Entry(re.compile(rf"(.*\.)?({names})(\.|$)"), None, f"{fields.path}.{key}")] if names else []


def _head(fields: Fields) -> list[Entry]:
    return [Entry(re.compile("lm_head$"), None, f"{fields.path}.lm_head")] if fields.flag("lm_head") is False else []


def _group(fields: Fields) -> int | None:
    size = fields.get("group_size")
    if type(size) is not int or not (size == -1 or parts.is_group(size)):
        raise fields.refusal("group_size", f"a power of two from {codes.BLOCK} up, or -1")
    return None if size == -1 else size


def _packing(fields: Fields, keys: Sequence[str], *choices: str) -> str:
    """Each of the keys has been the name of this field."""
    given = {fields.choice(key, *choices, None) for key in keys} - {None}
    if len(given) > 1:
        raise ValueError(f"{fields.path}.{keys[0]} and {keys[1]} differ")
    return next(iter(given), choices[0])


def _gptq_scheme(fields: Fields) -> Int4Scheme:
    fields.choice("bits", 4)
    fields.choice("method", "gptq", None)
    fields.choice("pack_dtype", "int32", None)
    fields.absent("is_marlin_format", "Marlin's layout")
    fields.skip(f"{_CALIBRATION} {_KERNELS} backend")
    packing = _packing(fields, ("checkpoint_format", "format"), "gptq", "gptq_v2")
    return Int4Scheme(packing, _group(fields), fields.flag("sym"), fields.flag("desc_act"))


def _gptq(fields: Fields) -> list[Entry]:
    """GPTQModel's `dynamic` leaves out what matches after "-:", and overrides settings for what matches otherwise."""
    entries = _left_out(fields, "modules_to_not_convert") + _head(fields)
    scheme, dynamic = _gptq_scheme(fields), Fields(f"{fields.path}.dynamic", fields.get("dynamic", {}))
    for key in sorted(dynamic.values, key=lambda key: not key.startswith("-:")):
        path, pattern = f"{dynamic.path}[{key!r}]", fields.pattern("dynamic", re.sub("^[-+]:", "", key))
        if key.startswith("-:"):
            entries.append(Entry(pattern, None, path))
            continue
        overrides = Fields(path, dynamic.values[key]).values
        with Fields(path, fields.values | overrides) as merged:
            merged.skip(" ".join(fields.values.keys() - overrides.keys()))
            entries.append(Entry(pattern, _gptq_scheme(merged)))
    return [*entries, Entry(_ALL, scheme)]


def _awq(fields: Fields) -> list[Entry]:
    fields.choice("bits", 4)
    fields.choice("method", "awq", None)
    fields.choice("pack_dtype", "int32", None)
    fields.choice("zero_point", True, None)
    _packing(fields, ("version", "format", "checkpoint_format"), "gemm")
    fields.absent("desc_act", "act-order in AWQ")
    if fields.get("backend") == "llm-awq":
        raise fields.refusal("backend", "the layout of AutoAWQ")
    fields.skip(f"{_CALIBRATION} {_KERNELS} sym")  # transformers writes GPTQ's defaults, and AWQ's `sym` is zero_point
    entries = _left_out(fields, "modules_to_not_convert") + _head(fields)
    return [*entries, Entry(_ALL, Int4Scheme("awq", _group(fields)))]


def _mxfp4(fields: Fields) -> list[Entry]:
    fields.absent("dequantize", "loading in 16 bits")
    return [*_left_out(fields, "modules_to_not_convert"), Entry(_ALL, Int4Scheme("mxfp4", codes.BLOCK, True))]


def _fp8(fields: Fields) -> list[Entry]:
    """Without `weight_block_size`, which AutoFP8 does not write, each matrix has one scale."""
    fields.choice("fmt", "e4m3", None)
    fields.choice("expert_dtype", "fp8", None)
    fields.absent("dequantize", "loading in 16 bits")
    fields.absent("modules_to_convert", "FP8 embeddings")
    fields.absent("kv_cache_scheme", "a quantised KV cache")
    fields.absent("act_per_tensor", "that option")
    blocks = fields.choice("weight_block_size", [BLOCK, BLOCK], None) is not None
    fields.choice("weight_per_tensor", not blocks, None)
    exponents = fields.choice("scale_fmt", "float", *["ue8m0"] * blocks, None) == "ue8m0"
    inputs = "power of two" if exponents else "group" if blocks else "row"
    inputs = "static" if fields.choice("activation_scheme", "dynamic", "static", None) == "static" else inputs
    scheme = Fp8Scheme((BLOCK, BLOCK) if blocks else (-1, -1), inputs, exponents=exponents)
    return [*_left_out(fields, "modules_to_not_convert"), *_left_out(fields, "ignored_layers"), Entry(_ALL, scheme)]


def _fbgemm_fp8(fields: Fields) -> list[Entry]:
    limit = fields.get("activation_scale_ub", 1200.0)
    if type(limit) not in (int, float) or not 0 < limit < math.inf:
        raise fields.refusal("activation_scale_ub", "a positive number")
    return [*_left_out(fields, "modules_to_not_convert"), Entry(_ALL, Fp8Scheme((1, -1), "row", float(limit)))]


def _arguments(group: Fields, key: str) -> Fields:
    """compressed-tensors' description of weights or activations. The scales' and zeros' dtypes show in the tensors."""
    fields = Fields(f"{group.path}.{key}", group.get(key))
    fields.skip("observer observer_kwargs zp_dtype")
    fields.choice("scale_dtype", "torch.float32", "torch.float16", "torch.bfloat16", None)
    return fields


def _fp8_strategy(fields: Fields, *strategies: str) -> str:
    fields.choice("type", "float")
    fields.choice("num_bits", 8, None)
    fields.choice("symmetric", True, None)
    strategy: str = fields.choice("strategy", *strategies)
    fields.choice("group_size", *([BLOCK] if strategy == "group" else [-1, None]))
    fields.choice("block_structure", *([[BLOCK, BLOCK], f"{BLOCK}x{BLOCK}"] if strategy == "block" else [None]))
    fields.choice("actorder", "weight", "static", False, None)
    return strategy


def _fp8_inputs(group: Fields) -> str:
    if group.get("input_activations") is None:
        return "unquantized"
    with _arguments(group, "input_activations") as fields:
        dynamic = fields.flag("dynamic")
        strategy = _fp8_strategy(fields, "tensor", *["token", "group"] * bool(dynamic))
    return {"token": "row"}.get(strategy, strategy) if dynamic else "static"


def _compressed_scheme(group: Fields, outer: str) -> Scheme:
    group.absent("output_activations", "quantised outputs")
    with _arguments(group, "weights") as weights:
        weights.choice("dynamic", False, None)
        if weights.choice("type", "int", "float", default="int") == "float":
            group.choice("format", "float-quantized", "naive-quantized", default=outer)
            blocks = {"tensor": (-1, -1), "channel": (1, -1), "group": (1, BLOCK), "block": (BLOCK, BLOCK)}
            return Fp8Scheme(blocks[_fp8_strategy(weights, *blocks)], _fp8_inputs(group))
        weights.choice("num_bits", 4)
        group.choice("format", "pack-quantized", default=outer)
        group.absent("input_activations", "quantised activations with 4-bit weights")
        if weights.choice("strategy", "group", "channel") == "channel":
            size = weights.choice("group_size", -1, None) and None
        else:
            size = _group(weights)
        order = weights.choice("actorder", "group", "dynamic", True, "weight", "static", False, None)
        return Int4Scheme("pack-quantized", size, weights.flag("symmetric", True), order in ("group", "dynamic", True))


def _targets(fields: Fields, key: str, scheme: Scheme | None) -> list[tuple[int, Entry]]:
    """Each is a name, an expression after "re:", or the class Linear. They apply in that order, which is the number."""
    ranked = []
    for target in fields.names(key):
        if target.startswith("re:"):
            ranked.append((1, fields.pattern(key, target.removeprefix("re:"))))
        else:
            ranked.append((2, _ALL) if target == "Linear" else (0, re.compile(re.escape(target) + "$")))
    return [(rank, Entry(pattern, scheme, f"{fields.path}.{key}")) for rank, pattern in ranked]


def _compressed_tensors(fields: Fields) -> list[Entry]:
    fields.absent("sparsity_config", "sparsity")
    fields.absent("moe_sparsity_config", "sparsity")
    fields.absent("transform_config", "transforms")
    fields.absent("kv_cache_scheme", "a quantised KV cache")
    fields.choice("quantization_status", "compressed", "frozen")
    fields.skip("global_compression_ratio version")
    outer = fields.choice("format", "pack-quantized", "float-quantized", "naive-quantized", "mixed-precision")
    groups, targets = Fields(f"{fields.path}.config_groups", fields.get("config_groups")), []
    for name, values in groups.values.items():
        with Fields(f"{groups.path}.{name}", values) as group:
            targets += _targets(group, "targets", _compressed_scheme(group, outer))
    targets.sort(key=lambda target: (target[0], target[1].pattern.pattern))
    return [entry for _, entry in _targets(fields, "ignore", None) + targets]


_READERS: dict[str, Callable[[Fields], list[Entry]]] = {
    "fp8": _fp8,
    "fbgemm_fp8": _fbgemm_fp8,
    "awq": _awq,
    "gptq": _gptq,
    "compressed-tensors": _compressed_tensors,
    "mxfp4": _mxfp4,
}


def read(config: Any) -> list[Entry]:
    """The first entry that matches a module applies to it."""
    with Fields("quantization_config", config) as fields:
        return _READERS[fields.choice("quant_method", *_READERS)](fields)
