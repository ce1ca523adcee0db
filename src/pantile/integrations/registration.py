"""Makes `attn_implementation="pantile"` known to transformers, whichever is imported first. It imports no framework."""

from __future__ import annotations

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

NAME = "pantile"
_MODELS = "transformers.modeling_utils"  # which every model imports


def register() -> str:
    """Makes `attn_implementation="pantile"` available in transformers, and returns that name."""
    from transformers.masking_utils import AttentionMaskInterface
    from transformers.modeling_utils import AttentionInterface

    AttentionInterface.register(NAME, _attend)
    AttentionMaskInterface.register(NAME, _make)  # without it a model makes no mask, and padding is attended to
    return NAME


def _attend(*args: Any, **kwargs: Any) -> Any:
    from pantile.integrations.huggingface import attend

    return attend(*args, **kwargs)


def _make(**given: Any) -> Any:
    from pantile.integrations.masks import make

    return make(**given)


def register_on_import() -> None:
    if _MODELS in sys.modules:
        _register_with(sys.modules[_MODELS])
    else:
        sys.meta_path.insert(0, _Finder())


def _register_with(module: ModuleType | None) -> None:
    """An old transformers has no such interfaces, and must still import."""
    if hasattr(module, "AttentionInterface") and "transformers.masking_utils" in sys.modules:
        register()


class _Finder:
    """Leaves finding and loading to the other finders, and registers once transformers' models can be built."""

    def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != _MODELS:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None and spec.loader is not None:
            load = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                load(module)
                if module.__name__ == _MODELS:  # an archive has one loader for all its modules
                    _register_with(module)

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec
