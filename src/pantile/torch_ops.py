"""Importing this defines every operator in `torch.ops.pantile`, which `torch.export.load` needs beforehand.

An operator of your own must have been made by then, and a bare kernel before the program runs.
"""

import pantile.frameworks.torch.transforms  # it defines the ops that serve bare kernels
import pantile.ops  # noqa: F401 - it makes the library's operators
from pantile.frameworks.torch.library import register as _register
from pantile.runtime.operator import REGISTRY as _REGISTRY

__all__: list[str] = []

for _key, _operator in [*_REGISTRY.items()]:
    if _operator.has_ops:
        _register(_key)
