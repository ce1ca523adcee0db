"""`Int4Weight`: where it comes from, and how it is stored."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import pantile as pt
from pantile.ops import _checks
from pantile.ops.int4 import codes, groups, kernels, packing, parts
from pantile.runtime import frameworks, host
from pantile.runtime.host import Array, TensorSpec

FORMAT_VERSION = 1
_TENSORS = ("words", "scales", "zeros", "order")
_SYMMETRIC_V2 = 0x88888888 - (1 << 32)  # eight zeros of 8, which version 1 would read as 9


def _unpack_shapes(words: TensorSpec, *rest: Any, columns: int, group: int | None, dtype: pt.DType | None) -> Any:
    parts.check("Int4Weight.dequantize", columns, group, words, *rest)
    _checks.floating("Int4Weight.dequantize", dtype=dtype)
    return [TensorSpec((words.shape[0], columns), dtype or parts.natural_dtype(rest[0]))], []


def _unpack(words: Array, *rest: Any, save: bool, columns: int, group: int | None, dtype: pt.DType | None) -> Any:
    scales, zeros, order = rest
    matrix = host.empty((words.shape[0], parts.stored_columns(columns, order)), dtype or parts.natural_dtype(scales))
    kernels.int4_unpack(codes.Packed(words, scales, zeros), order, out=matrix, group=group)
    return [matrix[:, :columns].contiguous()], []


UNPACK = host.Operator(
    "int4_dequantize",
    "words scales zeros? order?",
    {"columns": int, "group": int | None, "dtype": pt.DType | None},
    _unpack_shapes,
    _unpack,
)


@dataclass(frozen=True, eq=False, repr=False)
class Int4Weight:
    """An `[N, K]` matrix of 4-bit weights, for `int4_linear`. The class methods make one, where their tensors are.

    Attributes:
        group: How many stored columns share a scale, or None for a whole row.
    """

    _words: Any
    _scales: Any
    _zeros: Any
    _order: Any
    _columns: int
    group: int | None

    def __repr__(self) -> str:
        return f"Int4Weight(shape={list(self.shape)}, group={self.group}, device={self.device})"

    @property
    def shape(self) -> tuple[int, int]:
        return self._words.shape[0], self._columns

    @property
    def device(self) -> Any:
        return getattr(self._words, "device", "cpu")

    @classmethod
    def quantize(cls, w: Any, group: int | None = 128, *, symmetric: bool = False) -> Int4Weight:
        """Rounds each element of `w [N, K]` to the nearest of 16 even steps over its group's range.

        Args:
            w: Of any floating dtype, which the scales take too.
            group: A power of two from 32 up, or None or -1 for whole rows.
            symmetric: Whether the range is centred on 0, which saves storing a zero for each group.
        """
        owner = "Int4Weight.quantize"
        columns = parts.require(owner, "w", w, "N K", _checks.FLOATS)[1]
        group = groups.checked_size(owner, group, columns)
        words, scales, zeros = packing.QUANTIZE(w, group, symmetric)
        return cls(words, scales, zeros, None, columns, group)._registered()

    @classmethod
    def from_gptq(
        cls,
        qweight: Any,
        qzeros: Any,
        scales: Any,
        g_idx: Any = None,
        *,
        version: int | None = None,
        group: int | None = None,
    ) -> Int4Weight:
        """From a layer of a 4-bit GPTQ checkpoint.

        Args:
            qweight: int32 `[K/8, N]`.
            qzeros: int32 `[groups, N/8]`.
            scales: `[groups, N]`.
            g_idx: Each column's group, `[K]`. With it, the columns may be a shard of those that the scales are for.
            version: 1 (the default) where the checkpoint's format is "gptq", whose zeros are stored less one, and 2
                for "gptq_v2".
            group: The checkpoint's group size. It is needed only if the shapes leave it in doubt.
        """
        owner = "Int4Weight.from_gptq"
        if version not in (None, 1, 2):
            raise ValueError(f"{owner}: version must be 1 or 2, got {version!r}")
        words, rows = parts.require(owner, "qweight", qweight, "K/8 N", [pt.int32])
        count, _ = parts.require(owner, "scales", scales, f"groups {rows}", _checks.FLOATS)
        parts.require(owner, "qzeros", qzeros, f"{count} {pt.cdiv(rows, 8)}", [pt.int32])
        if g_idx is None and rows % 8 and not _shows_bits(rows) and not _fills(8 * words, count, group):
            raise ValueError(f"{owner}: with N={rows}, the shapes do not show that the weights have 4 bits: give g_idx")
        if version is None and count and rows >= 8 and (_read(qzeros[:, : rows // 8]) == _SYMMETRIC_V2).all():
            raise ValueError(f'{owner}: qzeros are those of symmetric weights in the format "gptq_v2": give version=')
        given = {"qweight": qweight.T, "scales": scales.T, "qzeros": qzeros.T, "g_idx": g_idx}
        return cls._converted(owner, given, 8 * words, group, "columns", "rows" if version == 2 else "gptq1")

    @classmethod
    def from_awq(cls, qweight: Any, qzeros: Any, scales: Any, *, group: int | None = None) -> Int4Weight:
        """From a layer of an AWQ checkpoint of version "gemm".

        Args:
            qweight: int32 `[K, N/8]`.
            qzeros: int32 `[groups, N/8]`.
            scales: `[groups, N]`.
            group: As for `from_gptq`.
        """
        owner = "Int4Weight.from_awq"
        columns, words = parts.require(owner, "qweight", qweight, "K N/8", [pt.int32])
        count, _ = parts.require(owner, "scales", scales, f"groups {8 * words}", _checks.FLOATS)
        parts.require(owner, "qzeros", qzeros, f"{count} {words}", [pt.int32])
        given = {"qweight": qweight.T, "scales": scales.T, "qzeros": qzeros.T, "g_idx": None}
        return cls._converted(owner, given, columns, group, "awq", "awq")

    @classmethod
    def from_compressed_tensors(
        cls,
        weight_packed: Any,
        weight_scale: Any,
        weight_zero_point: Any = None,
        weight_g_idx: Any = None,
        weight_shape: Any = None,
        *,
        group: int | None = None,
    ) -> Int4Weight:
        """From a layer of a 4-bit compressed-tensors checkpoint in the format "pack-quantized".

        Args:
            weight_packed: int32 `[N, K/8]`.
            weight_scale: `[N, groups]`.
            weight_zero_point: None if symmetric, else int32 `[N/8, groups]` or int8 `[N, groups]`.
            weight_g_idx: Each column's group, `[K]`, as for `from_gptq`.
            weight_shape: N and K. It may be left out only if K is a multiple of 8, and `weight_g_idx`, packed zero
                points or `group` show that the weights have 4 bits.
            group: As for `from_gptq`.
        """
        owner, zeros = "Int4Weight.from_compressed_tensors", weight_zero_point
        rows, words = parts.require(owner, "weight_packed", weight_packed, "N K/8", [pt.int32])
        _, count = parts.require(owner, "weight_scale", weight_scale, f"{rows} groups", _checks.FLOATS)
        packed_zeros = zeros is not None and parts.spec(owner, "weight_zero_point", zeros).dtype is not pt.int8
        if zeros is not None:
            height = pt.cdiv(rows, 8) if packed_zeros else rows
            parts.require(owner, "weight_zero_point", zeros, f"{height} {count}", [pt.int32, pt.int8])
            if not packed_zeros and not np.isin(_read(zeros), range(-8, 8)).all():
                raise ValueError(f"{owner}: weight_zero_point must be from -8 to 7, as it is for 4-bit weights")
        shown = weight_g_idx is not None or (packed_zeros and _shows_bits(rows)) or _fills(8 * words, count, group)
        if weight_shape is None and not shown:
            raise ValueError(
                f"{owner}: weight_packed {[rows, words]} may be a 4-bit {[rows, 8 * words]} or an 8-bit "
                f"{[rows, 4 * words]}: give the checkpoint's weight_shape"
            )
        shape = np.array([rows, 8 * words]) if weight_shape is None else _read(weight_shape)
        if shape.shape != (2,) or shape.dtype.kind not in "iu" or (shape[0], -(-shape[1] // 8)) != (rows, words):
            raise ValueError(f"{owner}: weight_shape {shape.tolist()} does not fit 4-bit weight_packed {[rows, words]}")
        given = {"weight_packed": weight_packed, "weight_scale": weight_scale, "weight_zero_point": zeros}
        return cls._converted(owner, given | {"weight_g_idx": weight_g_idx}, int(shape[1]), group, "columns", "rows")

    @classmethod
    def from_mxfp4(cls, blocks: Any, scales: Any) -> Int4Weight:
        """From one matrix of MXFP4 weights, as gpt-oss stores each expert's.

        Args:
            blocks: uint8 `[N, K/32, 16]`, two E2M1 codes to a byte with the first in the low bits.
            scales: uint8 `[N, K/32]`, each an E8M0 exponent.
        """
        owner = "Int4Weight.from_mxfp4"
        rows, count, _ = parts.require(owner, "blocks", blocks, "N K/32 16", [pt.uint8])
        parts.require(owner, "scales", scales, f"{rows} {count}", [pt.uint8])
        given = {"blocks": blocks.reshape(rows, 16 * count), "scales": scales, "zeros": None, "g_idx": None}
        return cls._converted(owner, given, codes.BLOCK * count, codes.BLOCK, "columns", "")

    @classmethod
    def _converted(cls, owner: str, given: dict[str, Any], columns: int, group: int | None, *how: str) -> Int4Weight:
        """`given` has the codes, scales and zeros with rows first, and each column's group, by the caller's names."""
        (_, scales_name, _, index_name), (source, scales, zeros, index) = given, given.values()
        parts.require_together(owner, {name: x for name, x in given.items() if name != index_name})
        if index is not None:
            parts.require(owner, index_name, index, f"{columns}", [pt.int32, pt.int64])
            index = _read(index)
        if index is None or groups.are_runs(index, scales.shape[1]):
            group, order, sources = groups.from_shapes(owner, scales_name, columns, scales.shape[1], group)
        else:
            group, order, sources = groups.from_index(owner, index_name, index, scales.shape[1], group)
        if sources is not None:
            scales, zeros = (None if x is None else x[:, _beside(sources, source)] for x in (scales, zeros))
        order = None if order is None else _beside(order, source)
        words, scales, zeros = packing.CONVERT(source, scales, zeros, order, parts.stored_columns(columns, order), *how)
        if zeros is not None and (_read(zeros) == codes.MIDDLE).all():
            zeros = None
        return cls(words, scales, zeros, order, columns, group)._registered()

    def dequantize(self, dtype: Any = None) -> Any:
        """The `[N, K]` matrix, rounded to `dtype`: by default that of the scales, or bfloat16 for MXFP4."""
        return UNPACK(self._words, self._scales, self._zeros, self._order, self._columns, self.group, dtype)

    def to(self, device: Any) -> Int4Weight:
        """The same weights as PyTorch tensors on `device`."""
        torch = importlib.import_module("torch")
        if not isinstance(device, str | int | torch.device):
            raise TypeError(f"Int4Weight.to: device must be a torch.device or its name, got {device!r}")

        def moved(x: Any) -> Any:
            if isinstance(x, np.ndarray):  # through integers, since PyTorch does not know NumPy's bfloat16
                x = torch.tensor(x.view(f"i{x.itemsize}")).view(getattr(torch, x.dtype.name))
            return x.to(device)

        return replace(self, **{f"_{name}": moved(x) for name, x in self._tensors().items()})

    def _registered(self) -> Int4Weight:
        """Itself, now a pytree if its tensors are JAX's."""
        if framework := frameworks.owning(self._words):
            framework.register_container(type(self), tuple(f"_{name}" for name in _TENSORS), ("_columns", "group"))
        return self

    def _tensors(self) -> dict[str, Any]:
        return {name: x for name in _TENSORS if (x := getattr(self, f"_{name}")) is not None}

    def state_dict(self, prefix: str = "") -> dict[str, Any]:
        """Contiguous tensors by name, each after `prefix`, from which `from_state_dict` makes these weights again."""
        present = [self._zeros is not None, self._order is not None]
        header = np.array([FORMAT_VERSION, *self.shape, self.group or 0, *present], np.int64)
        return {prefix + name: x for name, x in {"format": _beside(header, self._words), **self._tensors()}.items()}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any], prefix: str = "") -> Int4Weight:
        """The weights that `state_dict` gave. Their tensors are not copied, and other entries are ignored."""
        owner = "Int4Weight.from_state_dict"
        if not isinstance(state, Mapping):
            raise TypeError(f"{owner}: state must map names to tensors, got {type(state).__name__}")
        if (key := prefix + "format") not in state:
            raise ValueError(f"{owner}: state has no {key!r}")
        parts.require(owner, key, state[key], "fields", [pt.int64])
        header = _read(state[key]).tolist()
        if header[:1] != [FORMAT_VERSION]:
            found = header[0] if header else None
            raise ValueError(f"{owner}: {key} has version {found}, and this Pantile reads version {FORMAT_VERSION}")
        if len(header) != 6 or min(header) < 0 or max(header[4:]) > 1:
            raise ValueError(f"{owner}: {key} is damaged: {header}")
        _, rows, columns, group, *present = header
        given = {prefix + name: state.get(prefix + name) for name in _TENSORS}
        for (name, x), expected in zip(given.items(), (True, True, *present), strict=True):
            if (x is not None) != expected:
                raise ValueError(f"{owner}: {key} says that there is {'a' if expected else 'no'} {name!r} in state")
        parts.require(owner, prefix + "words", given[prefix + "words"], f"{rows} K/8", [pt.int32])
        specs = [None if x is None else parts.spec(owner, name, x) for name, x in given.items()]
        parts.check(owner, columns, group or None, *specs, prefix=prefix)
        parts.require_together(owner, given)
        words, scales, zeros, order = given.values()
        if order is not None and not np.array_equal(np.sort(_read(order)), np.arange(len(order))):
            raise ValueError(f"{owner}: {prefix}order must hold each of the {len(order)} columns once")
        return cls(words, scales, zeros, order, columns, group or None)._registered()


def _read(x: Any) -> Any:
    """Small integers, on the host."""
    return np.asarray(x.cpu() if hasattr(x, "cpu") else x)


def _beside(values: Any, tensor: Any) -> Any:
    """A NumPy array as a tensor of the same kind, and on the same device, as another. JAX would narrow int64."""
    if hasattr(tensor, "__array_namespace__") and not hasattr(tensor, "is_cuda"):
        return values if values.dtype == np.int64 else tensor.__array_namespace__().asarray(values)
    return importlib.import_module("torch").from_numpy(values).to(tensor.device)


def _shows_bits(rows: int) -> bool:
    """Whether so many rows' packed zeros take a number of words that only 4 bits give."""
    return pt.cdiv(3 * rows, 32) < pt.cdiv(4 * rows, 32) < pt.cdiv(5 * rows, 32)


def _fills(columns: int, count: int, group: Any) -> bool:
    """Whether the groups, at the size that the caller gave, have just the columns that 4 bits give."""
    return isinstance(group, int | np.integer) and bool(count * group == columns)
