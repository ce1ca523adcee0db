"""The rule for the functions that run a mixer's short causal convolution on `[B, C, T]`, whole or from a state."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import torch

from pantile import ops
from pantile.integrations import functions, probing, varlen
from pantile.integrations.matches import Decision, Match
from pantile.integrations.redirects import innermost
from pantile.integrations.replacements import fit, odd_weights, takes
from pantile.ops._formulas import activate
from pantile.ops.short_convolution import MOST_TAPS

_ACTIVATIONS = {None: None, "swish": "silu", "gelu_pytorch_tanh": "gelu_tanh"}
_ACTIVATIONS |= {name: name for name in ("silu", "relu", "gelu", "sigmoid", "tanh")}
_OPERATORS = frozenset(("convolution", "silu", "relu", "gelu", "sigmoid", "tanh"))
_OPTIONS = {"bias", "activation", "dilation"}


@dataclasses.dataclass(frozen=True)
class Convolution:
    """Stands for `f(x, weight, bias, activation, dilation)`. Results keep each token's channels together in memory.

    Attributes:
        activations: The values of that argument that were probed.
    """

    signature: functions.Signature
    activations: tuple[str | None, ...]
    keeps_apart = ("convolution",)

    def _filter(self, given: Any, x: Any, weight: Any) -> Any:
        """The weight, with zeros between the taps if it is dilated, or None if the operator does not take the call."""
        bias, dilation = given.get("bias"), given.get("dilation", 1)
        if not all(isinstance(each, torch.Tensor) for each in (x, weight)) or given.get("cu_seqlens") is not None:
            return None
        if (x.ndim, weight.ndim) != (3, 2) or not (fit(weight, x) and (bias is None or fit(bias, x))):
            return None
        if any(name in given and name not in self.signature.names for name in _OPTIONS):  # which it would not read
            return None
        if given.get("activation") not in self.activations or type(dilation) is not int or dilation < 1:
            return None
        if weight.shape[0] != x.shape[1] or not 0 < (weight.shape[1] - 1) * dilation + 1 <= MOST_TAPS:
            return None
        if dilation == 1:
            return weight
        return torch.nn.functional.pad(weight[..., None], (0, dilation - 1)).flatten(1)[:, : 1 - dilation]

    def __call__(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        given: Any = self.signature.bind(args, kwargs)
        weight = given and self._filter(given, *(given[name] for name in self.signature.names[:2]))
        if weight is None:
            return functions.as_stock(function, args, kwargs, "convolution")
        x, activation = given[self.signature.names[0]].mT, _ACTIVATIONS[given.get("activation")]
        x, packed = x if x.stride(-1) == 1 else x.contiguous(), functions.packed_sequences(x, given)
        if packed is None:
            return ops.causal_conv1d(x, weight, given.get("bias"), activation=activation)[0].mT
        lead = x.shape[1] - packed.first.shape[1]  # a cache puts zeros before a prompt that is shorter than the filter
        rows = x[:, lead:].flatten(0, 1)[None]
        y, _ = ops.causal_conv1d(rows, weight, given.get("bias"), activation=activation, cu_seqlens=packed.starts)
        y = y.view(x.shape[0], -1, x.shape[2])
        return (torch.nn.functional.pad(y, (0, 0, lead, 0)) if lead else y).mT


@dataclasses.dataclass(frozen=True)
class Update(Convolution):
    """Stands for `f(x, state, weight, bias, activation)`, which leaves the last inputs in the state."""

    keeps_apart = ()  # type: ignore[assignment]

    def __call__(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        given: Any = self.signature.bind(args, kwargs)
        x, state, weight = (given and given[name] for name in self.signature.names[:3])
        weight = given and self._filter(given, x, weight)
        if weight is None or not (torch.is_tensor(state) and takes(state) and state.shape == (len(x), *weight.shape)):
            return functions.as_stock(function, args, kwargs, "convolution")
        before = state.clone() if torch.is_grad_enabled() else state  # which a backward pass would need
        options: Any = {"activation": _ACTIVATIONS[given.get("activation")], "output_final_state": True}
        y, after = ops.causal_conv1d(x.mT, weight, given.get("bias"), initial_state=before, **options)
        state.copy_(after)
        return y.mT


def forget_earlier_sequences(cache: Any, packed: varlen.PackedSequences) -> None:
    """Mixers put a row's last inputs in the cache before they convolve. Only those of its last sequence may stay."""
    for layer in getattr(cache, "layers", ()):
        for key, state in getattr(layer, "conv_states", {}).items():
            if state is not None and state.is_floating_point():
                earlier = ~torch.nn.functional.pad(packed.last(), (state.shape[-1] - packed.first.shape[1], 0))
                earlier = earlier[:, None].to(state.device)
                if getattr(layer, "record_past", False):  # it is then the input itself
                    layer.conv_states[key] = state.masked_fill(earlier, 0)
                else:
                    state.masked_fill_(earlier, 0)


def _agrees(function: Any, is_update: bool, taps: int, tokens: int, scale: float, **options: Any) -> bool:
    x, state = (probing.values(2, 3, length, scale=scale, seed=at) for at, length in enumerate((tokens, taps)))
    weight, dilation = probing.values(3, taps), options.get("dilation", 1)
    reach = (taps - 1) * dilation
    whole = torch.cat([state, x], -1) if is_update else torch.nn.functional.pad(x, (reach, 0))
    y = torch.nn.functional.conv1d(whole, weight[:, None], options.get("bias"), dilation=dilation, groups=3)
    found = functions.result(_OPERATORS, function, *((x, state) if is_update else (x,)), weight, **options)
    y = activate(y[..., -tokens:], _ACTIVATIONS[options.get("activation")])
    keeps_state = not is_update or torch.equal(state, whole[..., -taps:])
    return probing.agree(found, y) and keeps_state and not (x._version or weight._version)


@functools.cache
def _recognise(function: Any) -> Convolution | None:
    signature = functions.Signature.of(function) if "conv1d" in functions.names(function) else None
    tensors = [] if signature is None else [name for name in signature.names if name not in _OPTIONS]
    if signature is None or len(tensors) not in (2, 3) or tuple(tensors) != signature.names[: len(tensors)]:
        return None
    is_update, known = len(tensors) == 3, signature.names

    def agrees(taps: int, tokens: int, scale: float, **options: Any) -> bool:
        options = {"bias": None, "activation": None, "dilation": 1} | options
        return _agrees(function, is_update, taps, tokens, scale, **{at: x for at, x in options.items() if at in known})

    bias = probing.values(3)
    if not all(agrees(4, 7, scale, bias=bias * scale) for scale in probing.SCALES):
        return None
    if not all(agrees(taps, tokens, 1.0, dilation=gap) for taps, tokens, gap in ((3, 1, 1), (1, 2, 1), (3, 9, 2))):
        return None
    names = _ACTIVATIONS if "activation" in known else [None]
    activations = [name for name in names if all(agrees(4, 7, scale, activation=name) for scale in (1.0, 1e4))]
    return (Update if is_update else Convolution)(signature, tuple(activations))


def rule(function: Any, module: torch.nn.Module) -> Decision:
    function = innermost(function)
    found = _recognise(function) if hasattr(function, "__code__") else None
    if found is None:
        return None
    children = module.named_children()
    filters = {name: each for name, each in children if type(each) is torch.nn.Conv1d and each.groups > 1}
    reasons = filter(None, map(odd_weights, filters.values()))
    return next(reasons, Match("causal_conv1d", found, fuses=tuple(filters)))
