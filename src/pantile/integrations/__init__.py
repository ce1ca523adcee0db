"""Pantile inside other libraries' models.

Importing this makes the operators take DTensors, and transformers take `attn_implementation="pantile"`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pantile.integrations import registration
from pantile.runtime import frameworks


def _call_sharded(operator: Any, tensors: Sequence[Any], options: Sequence[Any]) -> list[Any]:
    from pantile.integrations.sharding.calls import call

    return call(operator, tensors, options)


frameworks.WRAPPERS["DTensor"] = _call_sharded
registration.register_on_import()
