"""Builds a Hugging Face language model on the meta device, from its configuration alone."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import torch
import transformers

from pantile.ir.dtypes import DType, bfloat16
from pantile.tools.tune import models


def _find(model: str) -> Path:
    path = Path(os.path.expanduser(model))
    if path.exists():
        return path
    if model.endswith(".json") or model.startswith((".", "~", os.sep)):
        raise ValueError(f"{model}: there is no such file or folder")
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(model, models.FILE))
    except Exception as error:  # the hub's client has errors of its own, and those of its HTTP library
        reason = str(error).strip().partition("\n")[0]
        raise ValueError(
            f"{model} is no file or folder, and the hub gave no {models.FILE} for it ({reason})"
        ) from error


def load(model: str, dtype: DType | None) -> tuple[Any, DType]:
    """The model with a name on the hub, a folder or a configuration's file, and its dtype: by default its own."""
    settings = models.read(_find(model))
    if not isinstance(kind := settings.value["model_type"], str) or kind not in transformers.CONFIG_MAPPING:
        raise settings.error(
            f"transformers {transformers.__version__} has no model_type {kind!r}; no other code is run"
        )
    dtype = dtype or models.dtype(settings) or bfloat16
    if dtype.name not in ("bfloat16", "float16", "float32"):
        raise ValueError(f"dtype must be bfloat16, float16 or float32, got {dtype}")
    given = {name: x for name, x in settings.value.items() if name not in ("dtype", "torch_dtype")}
    try:
        config = transformers.CONFIG_MAPPING[kind].from_dict(given)
        if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            raise ValueError(f"{kind} is not a causal language model")
        with torch.device("meta"):
            auto: Any = transformers.AutoModelForCausalLM
            return auto.from_config(config, dtype=getattr(torch, dtype.name), trust_remote_code=False), dtype
    except Exception as error:  # a wrong setting fails wherever transformers first uses it
        for name, value in settings.value.items():
            if isinstance(error, KeyError) and error.args == (value,):
                raise settings.error(f"transformers does not know the {name} {value!r}") from error
        raise settings.error(f"the model cannot be built: {' '.join(str(error).split())}") from error
