"""Finds the modules that a trace cannot tell apart, so that thousands of experts are traced once."""

from __future__ import annotations

from collections.abc import Container
from typing import Any

import torch

from pantile.integrations.tracing.symbols import is_scalar

_TENSORS = ("_parameters", "_buffers")


class Likeness:
    """Numbers modules by their classes, their settings, the kinds of their tensors, and their children."""

    def __init__(self, kept: Container[torch.nn.Module]) -> None:
        self._kept = kept
        self._known: dict[torch.nn.Module | None, int] = {None: -1}
        self._numbers: dict[Any, int] = {}

    def of(self, module: Any) -> int:
        if module not in self._known:
            self._known[module] = -2 - len(self._known)  # for a child that holds its parent
            members = dict(vars(module))
            children = tuple((name, self.of(each)) for name, each in members.pop("_modules").items())
            tensors = tuple((name, _kind(each)) for kind in _TENSORS for name, each in members.pop(kind).items())
            settings = tuple((name, _setting(each)) for name, each in members.items() if name != "training")
            key = type(module), module in self._kept, children, tensors, settings
            self._known[module] = self._numbers.setdefault(key, len(self._numbers))
        return self._known[module]


def _kind(x: Any) -> Any:
    is_plain = type(x) in (torch.nn.Parameter, torch.Tensor) and not x.is_nested
    return (type(x), x.dtype, x.shape, x.device, x.layout) if is_plain else id(x)


def _setting(value: Any) -> Any:
    if isinstance(value, dict | set) and not value:
        return type(value)
    return repr(value) if is_scalar(value) else id(value)
