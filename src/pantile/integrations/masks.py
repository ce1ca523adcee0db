"""transformers' attention masks: how they are made for `huggingface.attend`, and how it reads them.

A model may do anything with its mask, so `make` gives what eager attention would get: `[B, 1, Sq, Sk]`, added to the
scores. As a `Mask` that is written out only if something other than `read` uses it, under `torch.compile` too.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch._subclasses import FakeTensor

# What a `Mask` answers by itself. torch.compile asks most of it, of a mask that is passed to a compiled layer.
_PROPERTIES = "shape ndim dtype device layout is_cuda is_cpu is_meta is_sparse is_mkldnn is_nested is_quantized"
_PROPERTIES += " requires_grad is_leaf grad grad_fn _base _version"
_METHODS = "size dim numel stride storage_offset untyped_storage is_floating_point is_inference is_conj is_neg _is_view"
_METADATA = {
    *(getattr(torch.Tensor, name).__get__ for name in _PROPERTIES.split()),
    *(getattr(torch.Tensor, name) for name in _METHODS.split()),
}


class Visibility(NamedTuple):
    """The keys that each query sees: those that all of these leave.

    Attributes:
        causal, window: As for `ops.attention`.
        padding: `[B, Sk]`, true for the keys that are seen.
        dense: Any other mask, as `ops.attention` takes it.
    """

    causal: bool = False
    window: tuple[int, int] | None = None
    padding: torch.Tensor | None = None
    dense: torch.Tensor | None = None

    @property
    def mask(self) -> Any:
        return self.dense if self.padding is None else hide(self.dense, self.padding[:, None, None, :])

    def written_out(self, q: torch.Tensor, k: torch.Tensor) -> Any:
        """All of it as one mask, for `[B, H, S, D]`."""
        m, n = q.shape[-2], k.shape[-2]
        left, right = self.window or (n, m)
        seen = q.new_ones(1, 1, m, n, dtype=torch.bool).tril(n - m + (0 if self.causal else right)).triu(n - m - left)
        return hide(self.mask, seen)


def hide(mask: Any, seen: torch.Tensor) -> Any:
    """A boolean or additive mask that also hides where `seen` is false."""
    return seen if mask is None else mask & seen if mask.dtype is torch.bool else mask.where(seen, -torch.inf)


def additive(seen: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return seen.new_zeros((), dtype=dtype).where(seen, torch.finfo(dtype).min)


def may_read(x: torch.Tensor) -> bool:
    """Whether the host may wait for a tensor's values."""
    capturing = torch.cuda.is_current_stream_capturing
    return not (torch.compiler.is_compiling() or x.is_meta or (x.is_cuda and capturing()))


def columns(padding: torch.Tensor, start: Any, count: int) -> Any:
    """Part of a padding mask, which hides all that is past its end. `start` may be on the device."""
    if not isinstance(start, torch.Tensor) and start + count <= padding.shape[1]:
        return padding[:, start : start + count].bool()
    places = torch.arange(count, device=padding.device) + start
    return padding[:, places.clamp(max=padding.shape[1] - 1)].bool() & (places < padding.shape[1])


def _terms(function: Any, reads: bool) -> Iterator[tuple[str, dict[str, Any]]]:
    """The functions that a mask function is put together from: each one's name in transformers, and its variables.

    If it `reads` their tensors, it leaves out those that add nothing.
    """
    if not inspect.isfunction(function) or function.__module__ != "transformers.masking_utils":
        yield "unknown", {}
        return
    name = function.__qualname__.partition(".")[0]
    variables = {
        key: cell.cell_contents for key, cell in zip(function.__code__.co_freevars, function.__closure__ or ())
    }
    parts = variables.get("mask_functions", [variables["mask_function"]] if "mask_function" in variables else [])
    if name == "or_masks" and reads:
        parts = [part for part in parts if not _has_no_blocks(part)]
    if name != "or_masks" or len(parts) != 1:
        yield name, variables
    for part in parts:
        yield from _terms(part, reads)


def _has_no_blocks(function: Any) -> bool:
    """Whether it lets the tokens of an image see each other, in a call that has no image."""
    name, variables = next(_terms(function, False))
    return name == "blockwise_overlay" and _hides_nothing(variables["block_sequence_ids"] < 0)


def _declared_terms(given: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    """The same for torch.compile, which cannot open a closure. A mask that may be skipped has no further terms."""
    from transformers.masking_utils import bidirectional_mask_function, causal_mask_function

    function, size, causal = given["mask_function"], given.get("local_size"), given.get("allow_is_causal_skip")
    if function is causal_mask_function or function is bidirectional_mask_function:
        return [("causal_mask_function", {})] if function is causal_mask_function else []
    slides = size is not None and size == getattr(given.get("config"), "sliding_window", None)
    chunked = size is not None and size == getattr(given.get("config"), "attention_chunk_size", None)
    if causal and slides != chunked:
        local = "sliding_window_overlay" if slides else "chunked_overlay"
        return [("causal_mask_function", {}), (local, {"sliding_window": size, "chunk_size": size})]
    if slides and not causal and given.get("allow_is_bidirectional_skip"):
        return [("sliding_window_bidirectional_overlay", {"sliding_window": size})]
    return [("unknown", {})]


class Request:
    """The arguments of one mask, and what its function says.

    Attributes:
        is_causal: Whether it starts from a causal mask, whatever it adds.
        sequence_ids: `[B, S]`: each token's sequence, if the mask keeps some apart.
        positions: The `position_ids` that the model made the mask for, if any.
        chunk: The size of the chunks to which attention keeps, if there are several.
        pattern: All that it hides besides padding, other sequences and chunks, or None if that takes a tensor to say.
        is_said: Whether `pattern` and the padding say all, for keys that end with the queries' own.
    """

    def __init__(self, given: dict[str, Any], positions: torch.Tensor | None) -> None:
        # A static cache moves its offset on in place, before attention reads the mask.
        self.given: dict[str, Any] = {
            key: x.clone() if key.endswith("_offset") and torch.is_tensor(x) else x for key, x in given.items()
        }
        self.is_causal, self.sequence_ids, self.positions, self.chunk = False, None, positions, None
        self.written: Any = None
        left, right, plain, compiled = [], [], True, torch.compiler.is_dynamo_compiling()
        for name, variables in (
            _declared_terms(given) if compiled else _terms(given["mask_function"], given["q_length"] > 1)
        ):
            if name == "causal_mask_function":
                self.is_causal = True
            elif name == "sliding_window_overlay":
                left.append(variables["sliding_window"] - 1)
            elif name == "sliding_window_bidirectional_overlay":
                left.append(variables["sliding_window"])
                right.append(variables["sliding_window"])
            elif name == "chunked_overlay":
                is_one = _is_aligned(given) and given["kv_offset"] + given["kv_length"] <= variables["chunk_size"]
                self.chunk = None if is_one else variables["chunk_size"]
            elif name == "packed_sequence_mask_function":
                self.sequence_ids = variables["packed_sequence_mask"]
            elif name not in ("and_masks", "bidirectional_mask_function", "remap_positions_for_packed_sequence"):
                plain = False
        window = (int(min(left)), 0 if self.is_causal else int(min(right or [given["q_length"]]))) if left else None
        self.pattern = Visibility(self.is_causal, window) if plain and min(window or (0,)) >= 0 else None
        placed = _is_aligned(given) or not (self.is_causal or window)
        self.is_said = self.pattern is not None and placed and self.sequence_ids is None and self.chunk is None
        if self.is_causal and given["q_length"] == 1 and not given.get("allow_is_causal_skip"):
            self.is_said = False  # it enters a compiled step, which must not depend on the offsets
        self._seen = _boolean(self.given) if given["q_length"] == 1 and not self.is_said else None

    @property
    def is_optional(self) -> bool:
        """Whether transformers would give SDPA no mask, and leave it to the layer to say that it is causal."""
        given = self.given
        is_whole = given.get("local_size") is None or given["kv_length"] < given["local_size"]
        is_square = given["q_length"] == given["kv_length"] and given.get("attention_mask") is None
        return bool(given.get("allow_is_causal_skip") and is_whole and is_square)

    def padding(self, side: str) -> torch.Tensor | None:
        """Which of the queries ("q") or the keys ("kv") are not padding."""
        whole = self.given.get("attention_mask")
        return None if whole is None else columns(whole, self.given[f"{side}_offset"], self.given[f"{side}_length"])

    def seen(self) -> Any:
        if self._seen is not None:
            return self._seen
        seen = _boolean(self.given)
        if not torch.compiler.is_dynamo_compiling():  # which lets a checkpointed layer change nothing outside it
            self._seen = seen
        return seen

    def write(self) -> Any:
        if self.written is None:
            self.written = additive(self.seen(), self.given["dtype"])
        return self.written

    @property
    def is_changed(self) -> bool:
        """Whether the model may have written to the mask."""
        if self.written is None:
            return False
        return bool(torch.compiler.is_dynamo_compiling() or self.written.is_inference() or self.written._version > 0)


class Mask(torch.Tensor):
    """Eager attention's mask, which has no elements of its own: any use of it is a use of `request.write()`."""

    request: Request

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_own = len(args) > 0 and isinstance(args[0], Mask) and args[0].request.written is None
        if is_own and func in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs or {})
        if is_own and func is torch.Tensor.detach:  # as checkpointing does
            return args[0]
        if is_own and func is torch.Tensor.to and (moved := _moved(*args, **kwargs or {})) is not None:
            return moved
        args, kwargs = torch.utils._pytree.tree_map_only(Mask, lambda mask: mask.request.write(), (args, kwargs or {}))
        return func(*args, **kwargs)


class _FakeMask(Mask, FakeTensor):
    """For `torch.export`, whose tensors have no `as_subclass`."""


def _moved(mask: Mask, *args: Any, **kwargs: Any) -> Any:
    """`mask.to(...)` without its elements, if it needs none. Device maps call this before each layer."""
    request = mask.request
    if kwargs.get("copy") or any(isinstance(each, Mask) for each in args):
        return None
    like = torch.empty(0, dtype=mask.dtype, device=mask.device).to(*args, **kwargs)
    if like.dtype != mask.dtype or like.device == mask.device:
        return mask if like.dtype == mask.dtype else None
    if request.pattern is None or request.chunk is not None or request.sequence_ids is not None:
        return None  # its function may hold tensors
    given = {key: x.to(like.device) if torch.is_tensor(x) else x for key, x in request.given.items()}
    return _standing_for(Request({**given, "device": like.device}, request.positions))


def _standing_for(request: Request) -> Any:
    given = request.given
    blank = torch.full((), torch.nan, dtype=given["dtype"], device=given.get("device"))
    mask: Any = blank.expand(given["batch_size"], 1, given["q_length"], given["kv_length"])
    if torch.compiler.is_dynamo_compiling() or type(mask) is torch.Tensor:
        mask = mask.as_subclass(Mask)
    elif type(mask) is FakeTensor:
        mask.__class__ = _FakeMask
    else:  # another tracer's tensor
        return request.write()
    mask.request = request
    return mask


def _boolean(given: dict[str, Any]) -> Any:
    from transformers.masking_utils import sdpa_mask

    return sdpa_mask(**{**given, "allow_is_causal_skip": False, "allow_is_bidirectional_skip": False})


def _is_aligned(given: dict[str, Any]) -> bool:
    """Whether the last query is the last key. A static cache has unused slots, and keeps its offset on the device."""
    first_query, first_key = given["q_offset"], given["kv_offset"]
    on_host = not isinstance(first_query, torch.Tensor) and not isinstance(first_key, torch.Tensor)
    return bool(on_host and first_query + given["q_length"] == first_key + given["kv_length"])


def _hides_nothing(padding: Any) -> bool:
    return may_read(padding) and bool(padding.all())


def make(**given: Any) -> Any:
    """The function for transformers' `AttentionMaskInterface`."""
    from transformers.masking_utils import bidirectional_mask_function, causal_mask_function

    given = {"q_offset": 0, "kv_offset": 0, "mask_function": causal_mask_function, "dtype": torch.float32, **given}
    padding, length = given.get("attention_mask"), given["kv_length"]
    optional = given["mask_function"] is bidirectional_mask_function and given.get("allow_is_bidirectional_skip")
    if optional and (padding is None or (padding.shape[-1] == length and _hides_nothing(padding))):
        return None  # as for eager attention: a model that expects this may have given any lengths
    covers = padding is not None and _is_aligned(given) and padding.shape[-1] >= given["kv_offset"] + length
    if covers and _hides_nothing(padding):
        given["attention_mask"] = None
    return _standing_for(Request(given, None if torch.compiler.is_dynamo_compiling() else _positions()))


def _positions() -> Any:
    """transformers has them but does not hand them on, and with a cache does not look for sequences in them."""
    caller: Any = sys._getframe(1)
    while str(caller.f_globals.get("__name__")).startswith("pantile."):
        caller = caller.f_back
    is_stock = caller.f_globals.get("__name__") == "transformers.masking_utils"
    return caller.f_locals.get("position_ids") if is_stock else None


def request_of(mask: Any) -> Request | None:
    """What a mask was made from, if that still says all."""
    return mask.request if isinstance(mask, Mask) and not mask.request.is_changed else None


def read(mask: Any, q_length: int, k_length: int, packed: bool) -> Visibility:
    """What a mask hides. If `packed`, the caller keeps sequences and chunks apart, and keys are the queries' own."""
    if (request := request_of(mask)) is not None:
        pattern = request.pattern
        if pattern is not None and (packed or (request.is_said and mask.shape[2:] == (q_length, k_length))):
            is_wide = pattern.causal and pattern.window is not None and k_length <= pattern.window[0] + 1
            return Visibility(
                pattern.causal, None if is_wide else pattern.window, request.padding("q" if packed else "kv")
            )
        mask = request.seen()
    return Visibility(dense=mask[..., :k_length])
