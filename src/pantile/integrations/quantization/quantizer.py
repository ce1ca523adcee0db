"""`pantile.QuantizationConfig`, and the quantiser that it chooses in `from_pretrained`."""

from __future__ import annotations

import copy
import functools
from typing import Any

import torch
from transformers import modeling_utils
from transformers.core_model_loading import ConversionOps, WeightConverter
from transformers.quantizers import HfQuantizer, register_quantizer
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION
from transformers.utils.quantization_config import QuantizationConfigMixin

from pantile.integrations.quantization import checkpoints, configs
from pantile.integrations.quantization.loads import Load, replace_modules
from pantile.integrations.quantization.modules import Quantized

_NAME = "pantile"


class QuantizationConfig(QuantizationConfigMixin):  # type: ignore[misc]
    """Given to `from_pretrained` as `quantization_config`, it loads a quantised checkpoint onto Pantile's kernels.

    It has no settings: the checkpoint's own say how it was quantised.
    """

    def __init__(self) -> None:
        self.quant_method: Any = _NAME
        self._stored: Any = None

    def to_dict(self) -> dict[str, Any]:
        """The checkpoint's own quantization_config, once a model has been loaded from it."""
        return copy.deepcopy(self._stored or {"quant_method": _NAME})


class _Repacking(ConversionOps):  # type: ignore[misc]
    """Makes a module's parameters from its stored tensors. With `hf_quantizer` set, those keep their dtypes."""

    def __init__(self, quantizer: Quantizer, loads: list[Load], names: checkpoints.Names) -> None:
        self.hf_quantizer = quantizer
        self.loads = {load.reserve(): load for load in loads}
        self.targets = {names.renamed(key): first for first, load in self.loads.items() for key in load.keys()}  # noqa: SIM118

    def __deepcopy__(self, memo: Any) -> _Repacking:
        return self  # transformers copies a converter for each tensor

    def convert(self, input_dict: Any, *args: Any, **kwargs: Any) -> Any:
        return self.loads[kwargs["full_layer_name"]].parameters({key: x for key, (x,) in input_dict.items()})


class _Gathering(WeightConverter):  # type: ignore[misc]
    """Collects the tensors of each load. It goes by their whole names, where other converters have patterns."""

    operations: Any

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        target = self.operations[0].targets.get(source_key)
        return (target, _NAME) if target else (source_key, None)

    def add_tensor(self, target_key: str, source_key: str, source_pattern: str, future: Any) -> None:
        super().add_tensor(target_key, source_key, source_key, future)

    def convert(self, layer_name: str, *args: Any, loading_info: Any = None, **kwargs: Any) -> Any:
        """The base class would turn an error into a line of its log."""
        (repacking,) = self.operations
        parameters = repacking.convert(self.materialize_tensors(), full_layer_name=layer_name)
        loading_info.missing_keys.difference_update(name for name, x in parameters.items() if x is None)
        repacking.hf_quantizer.loading_info = loading_info
        return {name: x for name, x in parameters.items() if x is not None}


@register_quantizer(_NAME)
class Quantizer(HfQuantizer):  # type: ignore[misc]
    """Modules are replaced in `update_weight_conversions`, the first step to know how tensors will be renamed."""

    def __init__(self, quantization_config: QuantizationConfig, **kwargs: Any) -> None:
        super().__init__(quantization_config, pre_quantized=True)
        self.entries = configs.read(quantization_config.to_dict())
        self.loading_info: Any = None
        self._pending: Any = None
        self._expected: dict[str, torch.Tensor] = {}

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        if dtype not in (torch.float16, torch.bfloat16, torch.float32):
            raise ValueError(f"dtype must be float16, bfloat16 or float32 for a quantised model, got {dtype}")
        return dtype

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        self._pending = model, checkpoints.read_headers(kwargs["checkpoint_files"])

    def update_weight_conversions(self, weight_conversions: Any, *_: Any) -> Any:
        if self._pending is None:  # an adapter is being loaded
            return weight_conversions
        (model, headers), self._pending = self._pending, None
        groups, strays = checkpoints.find(headers, names := checkpoints.Names(model, weight_conversions))
        if strays:
            for name, key in strays.items():
                _separate_experts(model, name, key)
            groups, strays = checkpoints.find(headers, names := checkpoints.Names(model, weight_conversions))
        for name, key in strays.items():
            raise _no_place(model, name, key)
        if not groups:
            raise ValueError("the checkpoint has a quantization_config, but none of this model's tensors is quantised")
        loads = replace_modules(model, groups, self.entries)
        self._expected = dict(model.named_parameters())
        return [_Gathering(_NAME, _NAME, [_Repacking(self, loads, names)]), *weight_conversions]

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        """transformers only warns of missing tensors, and 5.17 checks no shape and casts no renamed tensor."""
        report, self.loading_info = self.loading_info, None
        expected, self._expected = self._expected, {}
        needed = [model.base_model, model.get_output_embeddings()]  # a task's new head may start at random
        prefixes = tuple(name and f"{name}." for name, module in model.named_modules() if module in needed)
        missing = [key for key in report.missing_keys if key.startswith(prefixes)]
        unset = report.missing_and_mismatched()  # nothing initialises a quantised module's bias
        missing += [key for key in unset if isinstance(model.get_submodule(key.rpartition(".")[0]), Quantized)]
        if missing:
            raise ValueError(f"the checkpoint has no tensor for {', '.join(sorted(set(missing)))}")
        wide = model._get_dtype_plan(model.config.dtype)
        for name, wanted in expected.items():
            parameter = model.get_parameter(name)
            if parameter.shape != wanted.shape:
                raise ValueError(f"{name} is {list(parameter.shape)}, but the model needs {list(wanted.shape)}")
            if parameter.dtype != wanted.dtype and not any(part in name for part in wide):
                parameter.data = parameter.data.to(wanted.dtype)
        return model

    def get_state_dict_and_metadata(self, model: Any) -> Any:
        if not getattr(model, "_hf_peft_config_loaded", False):
            raise ValueError(
                "Pantile cannot save a quantised model, whose weights it has repacked and never changes. "
                "Keep the checkpoint that it came from, and save only the adapters"
            )
        return None, {}

    def is_serializable(self) -> bool:
        """Adapters are. The method above gives the reason for the rest."""
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True


def _no_place(model: Any, name: str, key: str) -> ValueError:
    owner = type(model.get_submodule(name)).__name__
    return ValueError(f"the checkpoint has {key}, and Pantile does not support that quantisation of {owner}")


def _separate_experts(model: Any, name: str, key: str) -> None:
    """Tools quantise some families' experts as separate MLPs, for which transformers has modules."""
    stock = model.get_submodule(name)
    if (entry := MODULES_TO_PATCH_FOR_QUANTIZATION.get(type(stock).__name__)) is None:
        raise _no_place(model, name, key)
    with torch.device("meta"):
        separate = entry["module_name"](model.config.get_text_config())
    model.set_submodule(name, separate.to(next(stock.parameters()).dtype))


def _choosing(stock: Any) -> Any:
    """transformers picks a quantiser by the checkpoint's format alone. Only calls that ask for ours are changed."""

    @functools.wraps(stock)
    def get_hf_quantizer(config: Any, quantization_config: Any, *args: Any, **kwargs: Any) -> Any:
        if not any(isinstance(each, QuantizationConfig) for each in (quantization_config, _quantization_of(config))):
            return stock(config, quantization_config, *args, **kwargs)
        holders = config, config.get_text_config(decoder=True)
        stored = next(filter(None, map(_quantization_of, holders)), None)
        if stored is None:
            raise ValueError("pantile.QuantizationConfig loads quantised checkpoints, and this one's config has none")
        if quantization_config is not None and not isinstance(quantization_config, QuantizationConfig):
            raise ValueError(
                f"config is that of a model on Pantile, which takes no {type(quantization_config).__name__}"
            )
        if getattr(config, "distributed_config", None) is not None:
            raise ValueError("Pantile does not support distributed_config or tp_plan with a quantised checkpoint")
        chosen = QuantizationConfig()
        chosen._stored = stored.to_dict() if isinstance(stored, QuantizationConfigMixin) else stored
        if chosen._stored == {"quant_method": _NAME}:
            raise ValueError(
                "the checkpoint's quantization_config has been replaced by Pantile's, as `pipeline` does with "
                "model_kwargs. Load the model with from_pretrained first"
            )
        for holder in holders:
            vars(holder).pop("quantization_config", None)
        return stock(config, chosen, *args, **kwargs)

    return get_hf_quantizer


def _quantization_of(config: Any) -> Any:
    return getattr(config, "quantization_config", None)


modeling_utils.get_hf_quantizer = _choosing(modeling_utils.get_hf_quantizer)
