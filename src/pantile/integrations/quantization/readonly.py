"""What a quantised module gives as its `weight`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

_REFUSAL = "a quantised weight cannot be changed, so no adapter can be merged into it or initialised by changing it"


class ReadOnly(torch.Tensor):
    """A tensor with no memory, whose values are made for each operation that reads them. Writing it raises.

    Its views are the same, since a write to a copy would be lost without a word.
    """

    _is_hf_initialized = True
    _blank: torch.Tensor
    _make: Callable[[], torch.Tensor]

    def __new__(cls, blank: torch.Tensor, device: torch.device, make: Callable[[], torch.Tensor]) -> ReadOnly:
        """`blank` is like it, on the meta device."""
        self: Any = torch.Tensor._make_wrapper_subclass(
            cls, blank.shape, blank.stride(), dtype=blank.dtype, device=device
        )
        self._blank, self._make = blank, make
        return self  # type: ignore[no-any-return]

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ReadOnly(shape={list(self.shape)}, dtype={self.dtype}, device={self.device})"

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data":
            raise RuntimeError(_REFUSAL)
        super().__setattr__(name, value)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        given = dict(zip((each.name for each in func._schema.arguments), args)) | kwargs
        written = [given.get(each.name) for each in func._schema.arguments if each.is_write]
        if any(isinstance(each, cls) for each in tree_leaves(written)):
            raise RuntimeError(_REFUSAL)

        def result() -> Any:
            values, options = tree_map_only(cls, lambda each: each._make(), (args, kwargs))
            return func(*values, **options)

        if not func.is_view:
            return result()
        views, device = func(args[0]._blank, *args[1:], **kwargs), args[0].device
        if isinstance(views, torch.Tensor):
            return cls(views, device, result)
        return [cls(view, device, lambda i=i: result()[i]) for i, view in enumerate(views)]  # type: ignore[misc]
