"""transformers' attention masks: how they are made for `huggingface.attend`, and how it reads them.

A model may do anything with its mask, so `make` gives what eager attention would get: `[B, 1, Sq, Sk]`, added to the
scores. As a `Mask` that is written out only if something other than `read` uses it. The families of `_KNOWN` only hand
their masks on, so their own causal pattern is left unsaid: the mask is None, or `[B, Sk]` if it hides padding too.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

EARLIER = "_attention_before_patch"
"""The attribute in which a patched attention module keeps the implementation that it had."""

# By model type: which layers have a sliding window.
_KNOWN = {
    **dict.fromkeys(("llama", "granite", "qwen3_next"), "none"),
    **dict.fromkeys(("mistral", "mixtral", "qwen3_moe"), "all"),
    **dict.fromkeys(("qwen2", "qwen3", "smollm3", "gemma2", "gemma3_text", "gpt_oss"), "by type"),
}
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
        m, n = q.shape[2], k.shape[2]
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
    places = torch.arange(count, device=padding.device) + start
    return padding[:, places.clamp(max=padding.shape[1] - 1)].bool() & (places < padding.shape[1])


def is_known(config: Any) -> bool:
    stock = type(config).__module__.startswith("transformers.models.")
    return stock and config.model_type in _KNOWN and not getattr(config, "use_bidirectional_attention", False)


def window_of(family: str, config: Any, layer: Any) -> tuple[int, int] | None:
    """The window of the mask that a known family gives this layer."""
    kind = _KNOWN[family]
    slides = kind == "all" or (kind == "by type" and config.layer_types[layer] == "sliding_attention")
    return (config.sliding_window - 1, 0) if slides and config.sliding_window is not None else None


def _terms(function: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """The functions that a mask function is put together from: each one's name in transformers, and its variables."""
    if not inspect.isfunction(function) or function.__module__ != "transformers.masking_utils":
        yield "unknown", {}
        return
    name = function.__qualname__.partition(".")[0]
    variables = {
        key: cell.cell_contents for key, cell in zip(function.__code__.co_freevars, function.__closure__ or ())
    }
    yield name, variables
    for inner in variables.get("mask_functions", [variables["mask_function"]] if "mask_function" in variables else []):
        yield from _terms(inner)


class Request:
    """The arguments of one mask, and what its function says.

    Attributes:
        is_causal: Whether it starts from a causal mask, whatever it adds.
        sequence_ids: `[B, S]`: each token's sequence, if the mask keeps some apart.
        positions: The `position_ids` that the model made the mask for, if any.
        pattern: All that it hides besides padding and other sequences, or None if that takes a tensor to say.
    """

    def __init__(self, given: dict[str, Any], positions: torch.Tensor | None) -> None:
        # A static cache moves its offset on in place, before attention reads the mask.
        self.given: dict[str, Any] = {
            key: x.clone() if key.endswith("_offset") and torch.is_tensor(x) else x for key, x in given.items()
        }
        self.is_causal, self.sequence_ids, self.positions, self._seen = False, None, positions, None
        self.written: Any = None
        left, right, plain = [], [], True
        for name, variables in _terms(given["mask_function"]):
            if name == "causal_mask_function":
                self.is_causal = True
            elif name == "sliding_window_overlay":
                left.append(variables["sliding_window"] - 1)
            elif name == "sliding_window_bidirectional_overlay":
                left.append(variables["sliding_window"])
                right.append(variables["sliding_window"])
            elif name == "packed_sequence_mask_function":
                self.sequence_ids = variables["packed_sequence_mask"]
            elif name not in ("and_masks", "bidirectional_mask_function", "remap_positions_for_packed_sequence"):
                plain = False
        window = (int(min(left)), 0 if self.is_causal else int(min(right, default=given["q_length"]))) if left else None
        self.pattern = Visibility(self.is_causal, window) if plain and min(window or (0,)) >= 0 else None

    def padding(self, side: str) -> torch.Tensor | None:
        """Which of the queries ("q") or the keys ("kv") are not padding."""
        whole = self.given.get("attention_mask")
        return None if whole is None else columns(whole, self.given[f"{side}_offset"], self.given[f"{side}_length"])

    def seen(self) -> Any:
        self._seen = _boolean(self.given) if self._seen is None else self._seen
        return self._seen

    def write(self) -> Any:
        self.written = additive(self.seen(), self.given["dtype"]) if self.written is None else self.written
        return self.written

    @property
    def is_changed(self) -> bool:
        """Whether the model may have written to the mask."""
        return self.written is not None and (self.written.is_inference() or self.written._version > 0)


class Mask(torch.Tensor):
    """Eager attention's mask, which has no elements of its own: any use of it is a use of `request.write()`."""

    request: Request

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _METADATA and args[0].request.written is None:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs or {})
        args, kwargs = torch.utils._pytree.tree_map_only(Mask, lambda mask: mask.request.write(), (args, kwargs or {}))
        return func(*args, **kwargs)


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
    config: Any = given.get("config")
    function, padding = given["mask_function"], given.get("attention_mask")
    length, local, known = given["kv_length"], given.get("local_size"), is_known(config)
    whole = padding is None or padding.shape[-1] == length
    if known and given.get("allow_is_causal_skip") and whole and _is_aligned(given) and given["kv_offset"] == 0:
        # With `allow_is_causal_skip`, transformers has added nothing to the causal function but the window.
        slides = _KNOWN[config.model_type] != "none" and local is not None and local == config.sliding_window
        if slides or function is causal_mask_function:
            return None if padding is None or _hides_nothing(padding) else padding
    optional = function is bidirectional_mask_function and given.get("allow_is_bidirectional_skip") and not known
    if optional and (padding is None or (whole and _hides_nothing(padding))):
        return None  # as for eager attention: a model that expects this may have given any lengths
    shape = given["batch_size"], 1, given["q_length"], length
    if torch.compiler.is_compiling() or shape[2] == 1:  # one row is small, and often enters a compiled step
        return _boolean(given) if known else additive(_boolean(given), given["dtype"])
    mask = torch.full((), torch.nan, dtype=given["dtype"], device=given.get("device")).expand(shape).as_subclass(Mask)
    covers = padding is not None and _is_aligned(given) and padding.shape[-1] >= given["kv_offset"] + length
    if covers and _hides_nothing(padding):
        given["attention_mask"] = None
    # transformers has the positions, but does not hand them on, and with a cache does not look for sequences in them.
    caller = sys._getframe(2)
    is_stock = caller.f_globals.get("__name__") == "transformers.masking_utils"
    mask.request = Request(given, caller.f_locals.get("position_ids") if is_stock else None)
    return mask


def request_of(mask: Any) -> Request | None:
    """What a mask was made from, if that still says all."""
    return mask.request if isinstance(mask, Mask) and not mask.request.is_changed else None


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_eager_only(family: str) -> bool:
    """Whether a module of transformers has models, and none that runs on SDPA."""
    classes = [each for each in getattr(sys.modules.get(family), "__dict__", {}).values() if isinstance(each, type)]
    flags = [each._supports_sdpa for each in classes if each.__module__ == family and hasattr(each, "_supports_sdpa")]
    return bool(flags) and not any(flags)


def read(module: Any, mask: Any, q_length: int, k_length: int, is_causal: bool | None, packed: bool) -> Visibility:
    """What a mask hides. If `packed`, the caller keeps sequences apart, and the keys are the queries' own."""
    config = getattr(module, "config", None)
    known = is_known(config)
    if mask is None or (known and mask.ndim == 2):
        return _unsaid(module, known, mask, k_length, is_causal)
    if (request := request_of(mask)) is not None:
        pattern, fits = request.pattern, mask.shape[2:] == (q_length, k_length)
        if pattern is not None and packed:
            return pattern._replace(padding=request.padding("q"))
        placed = pattern is not None and (_is_aligned(request.given) or not (pattern.causal or pattern.window))
        if pattern is not None and placed and fits and request.sequence_ids is None:
            return pattern._replace(padding=request.padding("kv"))
        mask = request.seen()
    return Visibility(dense=mask[..., :k_length])


def _unsaid(module: Any, known: bool, padding: Any, k_length: int, is_causal: bool | None) -> Visibility:
    """To eager attention a missing mask hides nothing. To SDPA it is causal, if the layer says so."""
    if is_causal is None:
        is_causal = getattr(module, "is_causal", False) or (known and getattr(module, EARLIER, None) == "eager")
    if not known:
        return Visibility(bool(is_causal) and not _is_eager_only(getattr(module, "_stock", type(module)).__module__))
    if not is_causal and padding is None:
        return Visibility()
    window = window_of(module.config.model_type, module.config, getattr(module, "layer_idx", None))
    padding = None if padding is None else padding.bool()
    return Visibility(True, window if window and k_length > window[0] + 1 else None, padding)
