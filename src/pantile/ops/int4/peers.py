"""Other libraries' GEMMs with 4-bit weights. Each gets the same codes, scales and zeros, in its own format."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any

from pantile.ops._formulas import library_of, torch
from pantile.ops._registry import Function, Prepared


def unpacked(weight: Any, columns: int) -> Any:
    """The codes, as `[N, K]`."""
    xp = library_of(weight)
    column = xp.arange(columns, dtype=xp.int32, device=weight.device)
    return weight[:, column // 32 * 4 + column % 8 // 2] >> (column % 2 * 16 + column % 32 // 8 * 4) & 15


def _packed(codes: Any) -> Any:
    """Eight neighbours of a row to a word, from its low bits up."""
    return functools.reduce(torch.bitwise_or, (codes[:, n::8].int() << 4 * n for n in range(8))).contiguous()


def _vllm(zeros: Any) -> tuple[Any, Any]:
    """Its operators, and its name for the codes' type."""
    types = importlib.import_module("vllm.scalar_type").scalar_types
    return importlib.import_module("vllm._custom_ops"), types.uint4b8 if zeros is None else types.uint4


def _machete() -> Function:
    importlib.import_module("vllm._custom_ops")

    def inputs(x: Any, weight: Any, scales: Any, zeros: Any = None, *, k: int, group: int) -> dict[str, Any]:
        ops, kind = _vllm(zeros)
        words = ops.machete_prepack_B(_packed(unpacked(weight, k)).T, x.dtype, kind, scales.dtype)
        return {"x": x, "weight": words, "scales": scales} | ({} if zeros is None else {"zeros": -scales * zeros})

    def linear(x: Any, weight: Any, scales: Any, zeros: Any = None, *, k: int, group: int) -> Any:
        ops, kind = _vllm(zeros)
        return ops.machete_mm(x, weight, kind, b_group_scales=scales, b_group_zeros=zeros, b_group_size=group)

    return Prepared(inputs, linear)


def _marlin() -> Function:
    helpers = importlib.import_module("vllm.model_executor.layers.quantization.utils.marlin_utils")
    workspace = helpers.marlin_make_workspace_new(torch.device("cuda", torch.cuda.current_device()))

    def inputs(x: Any, weight: Any, scales: Any, zeros: Any = None, *, k: int, group: int) -> dict[str, Any]:
        n = len(weight)
        words = _vllm(zeros)[0].gptq_marlin_repack(_packed(unpacked(weight, k)).T.contiguous(), k, n, 4)
        tensors = {"x": x, "weight": words, "scales": helpers.marlin_permute_scales(scales, k, n, group)}
        return tensors | ({} if zeros is None else {"zeros": helpers.marlin_zero_points(zeros.int(), len(zeros), n, 4)})

    def linear(x: Any, weight: Any, scales: Any, zeros: Any = None, *, k: int, group: int) -> Any:
        (ops, kind), sizes = _vllm(zeros), (len(x), scales.shape[1], k)
        return ops.marlin_gemm(
            x, None, weight, None, scales, None, zeros, workspace, kind, *sizes, use_fp32_reduce=True
        )

    return Prepared(inputs, linear)


def _humming() -> Function:
    """It is asked for its configuration at this M, and so compiles one kernel, not one for every range of M."""
    layers, tune, forward = (importlib.import_module(f"humming.{name}") for name in ("layer", "tune", "forward"))
    settings: dict[str, Any] = {}

    def inputs(x: Any, weight: Any, scales: Any, zeros: Any = None, *, k: int, group: int) -> dict[str, Any]:
        form = {"dtype": "uint4", "group_size": group, "has_zero_point": zeros is not None}
        with x.device:
            layer = layers.HummingLayer(shape_n=len(weight), shape_k=k, weight_config=form, torch_dtype=x.dtype)
        given = {"weight": _packed(unpacked(weight, k)), "weight_scale": scales.T}
        layer.load_from_tensors(given | ({} if zeros is None else {"zero_point": _packed(zeros).T}))
        layer.transform()
        tuning = tune.get_heuristics_config(layer.humming_config, shape_m=len(x))
        settings.update(config=layer.humming_config, locks=layer.locks, tuning_config=tuning)
        names = [*given] if zeros is None else [*given, "zero_point"]
        return {"inputs": x} | {name: getattr(layer, name).data for name in names}

    return Prepared(inputs, lambda k, group, **tensors: forward.humming_forward(**tensors, **settings))


INTEGER: dict[str, Callable[[], Function]] = {"Humming": _humming, "Machete": _machete, "Marlin": _marlin}
