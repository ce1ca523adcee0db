"""Tells in a warm call whether hundreds of tensors are like those of an earlier one.

Reading each one's shape and strides from Python would take most of such a call. Dynamo's guards compare them in C++.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch

from pantile.ir.program import ALIGNMENT

_LIMIT = 64


class _Kind:
    """Tensors of certain types, shapes, strides, dtypes, devices and alignments, with None in certain places."""

    def __init__(self, present: Sequence[Any], addresses: list[int]) -> None:
        native: Any = torch._C
        self.guards = native._dynamo.guards.TensorGuards(*present, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        self.phases = _phases(addresses)
        self.addresses = addresses  # the last that had those phases


def _phases(addresses: Sequence[int]) -> bytes:
    """A null address is its own case, which meta tensors and freed ones have."""
    numbers = np.array(addresses, np.int64)
    return np.where(numbers, numbers % ALIGNMENT, ALIGNMENT).tobytes()


class Recogniser:
    def __init__(self, plain: Collection[type]) -> None:
        self._plain = {*plain, type(None)}
        self._kinds: dict[tuple[type, ...], list[_Kind]] = {}

    def __call__(self, tensors: Sequence[Any]) -> tuple[object, list[int]] | None:
        """An object that is the same for all tensors like these, and their addresses. None if they are unusual."""
        types = tuple(map(type, tensors))
        kinds = self._kinds.get(types)
        if kinds is None:
            if not self._plain.issuperset(types):
                return None
            if len(self._kinds) >= _LIMIT:
                self._kinds.clear()
            kinds = self._kinds[types] = []
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        present = [tensor for tensor in tensors if tensor is not None]
        for kind in kinds:
            if kind.guards.check(*present) and (kind.addresses == addresses or kind.phases == _phases(addresses)):
                kind.addresses = addresses
                return kind, addresses
        kind = _Kind(present, addresses)
        if not kind.guards.check(*present):  # a tensor is passed twice
            return None
        kinds[:] = [kind, *kinds[: _LIMIT - 1]]
        return kind, addresses
