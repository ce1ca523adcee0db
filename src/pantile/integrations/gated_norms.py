"""The rule for RMS norms that take a gate, as those of Mamba-2 and of delta nets do."""

from __future__ import annotations

import functools
import itertools
from typing import Any, NamedTuple

import torch

from pantile import ops
from pantile.integrations import functions, probing
from pantile.integrations.matches import Decision, Match
from pantile.integrations.redirects import innermost
from pantile.integrations.replacements import Replacement, fit, odd_weights, stock_class, takes
from pantile.ops.gated_norm import LARGEST_GROUP
from pantile.ops.gated_norm.formulas import gated_rms_norm as formula

_OPERATORS = frozenset(("add", "div", "mean", "mul", "pow", "rsqrt", "sigmoid", "silu", "sqrt"))
_LAYOUTS = {(2, False): (3,), (2, True): (1,), (3, False): (2, 3), (3, True): (2, 1), (4, False): (2, 3, 2)}
_LAYOUTS[4, True] = (2, 3, 1)
"""Leading sizes to probe, by the rank and by whether the last of them is 1, as it is in decoding."""

_forms: dict[Any, Form | None] = {}


class Form(NamedTuple):
    """What a norm computes.

    Attributes:
        names: The parameters of `forward`.
        weight, size: The name of its weight, and its length.
        settings: The attributes that it reads, with their values.
        options: Those of `ops.gated_rms_norm`.
        layouts: The keys of `_LAYOUTS` for which it does.
        promotes: Whether a result takes the dtype of the weight, if that is wider.
    """

    names: tuple[str, ...]
    weight: str
    size: int
    settings: tuple[tuple[str, Any], ...]
    options: dict[str, Any]
    layouts: tuple[tuple[int, bool], ...]
    promotes: bool


class GatedRMSNorm(Replacement):
    _form: Form

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        form, given = self._form, {**dict(zip(self._form.names, args)), **kwargs}
        x, gate = (given.get(name) for name in form.names)
        weight = getattr(self, form.weight)
        if len(args) + len(kwargs) != 2 or not _are_taken(form, x, gate, weight):
            return super().forward(*args, **kwargs)
        if any(getattr(self, name) != value for name, value in form.settings):
            return super().forward(*args, **kwargs)
        y = ops.gated_rms_norm(x, gate, weight, **form.options)
        return y.to(torch.promote_types(y.dtype, weight.dtype)) if form.promotes else y


def _are_taken(form: Form, x: Any, gate: Any, weight: Any) -> bool:
    if not all(isinstance(each, torch.Tensor) for each in (x, gate, weight)) or x.ndim < 2:
        return False
    is_alike = gate.shape == x.shape and x.shape[-1:] == weight.shape == (form.size,)
    is_probed = any(x.ndim == rank and (x.shape[-2] == 1) == is_single for rank, is_single in form.layouts)
    return is_alike and is_probed and fit(weight, x) and takes(gate)


def _recognise(twin: Any, forward: Any, names: tuple[str, ...], weight: str, settings: Any) -> Form | None:
    gain = getattr(twin, weight)
    run = functools.partial(functions.result, _OPERATORS, forward, twin)

    def drawn(rows: tuple[int, ...], scale: float) -> list[torch.Tensor]:
        return [probing.values(*rows, len(gain), scale=scale, seed=seed) for seed in (1, 2)]

    def agrees(options: dict[str, Any], rows: tuple[int, ...], scale: float) -> bool:
        x, gate = drawn(rows, scale)
        expected = formula(x, gate, gain, **options)
        return probing.agree(run(x, gate), expected) and not any(each._version for each in (x, gate, gain))

    rows = next((each for each in _LAYOUTS.values() if torch.is_tensor(run(*drawn(each, 1.0)))), None)
    if rows is None:
        return None
    x, gate = drawn(rows, 1.0)
    size = int(run(x.index_fill(-1, torch.tensor([0]), torch.nan), gate).isnan().sum()) * len(gain) // x.numel()
    constants = [each for code in functions.codes(forward) or () for each in code.co_consts]
    numbers = {each for each in (*dict(settings).values(), *constants) if type(each) is float and each >= 0}
    for eps, first, name in itertools.product(sorted(numbers), (False, True), ("silu", "sigmoid")):
        options = {"eps": eps, "group_size": size, "norm_before_gate": first, "activation": name}
        is_whole = 0 < size <= LARGEST_GROUP and len(gain) % size == 0
        if is_whole and all(agrees(options, rows, scale) for scale in (1.0, 1e-6, *probing.SCALES)):
            layouts = tuple(key for key, each in _LAYOUTS.items() if agrees(options, each, 1.0))
            narrow = run(x.bfloat16(), gate.bfloat16())
            twin._parameters[weight] = gain.bfloat16()
            dtypes = [getattr(run(x.bfloat16(), each), "dtype", None) for each in (gate.bfloat16(), gate)]
            if narrow is None or dtypes != [torch.bfloat16] * 2:
                return None
            return Form(names, weight, len(gain), settings, options, layouts, narrow.dtype is torch.float32)
    return None


def rule(module: Any) -> Decision:
    weights = [(name, each) for name, each in module._parameters.items() if each is not None]
    if len(weights) != 1 or weights[0][1].ndim != 1 or module._modules or module._buffers:
        return None
    forward, ((name, weight),) = innermost(stock_class(module).forward), weights
    read = functions.names(forward) if forward.__code__.co_argcount == 3 else frozenset()
    signature = functions.Signature.of(forward) if read & {"rsqrt", "sqrt"} and "training" not in read else None
    own = [key for key in sorted(read - {name}) if hasattr(module, key) and not hasattr(torch.nn.Module, key)]
    settings = tuple((key, getattr(module, key)) for key in own)
    if signature is None or not all(isinstance(value, int | float | str | None) for _, value in settings):
        return None
    key = stock_class(module), forward, name, len(weight), settings
    if key not in _forms:
        _forms[key] = _recognise(probing.stand_in(module), forward, signature.names[1:], name, settings)
    return _forms[key] and (odd_weights(module) or Match("gated_rms_norm", GatedRMSNorm, _forms[key]))
