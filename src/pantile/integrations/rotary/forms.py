"""The ways in which code rotates heads, and how `ops.rope` does each."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from pantile import ops
from pantile.integrations.replacements import is_ordered, takes


@dataclasses.dataclass(frozen=True)
class Form:
    """What a function does to a head.

    Attributes:
        columns: Whether the tables have one for each "element", for each "pair", or each pair's "twice" over, of which
            it reads the first half. In a "complex" table each is `cos + i sin`.
        separates: Whether it then puts the first elements of the pairs before the second.
        sign: -1 if it turns the other way.
    """

    columns: str
    interleaved: bool = False
    separates: bool = False
    sign: int = 1

    def tables(self, cos: torch.Tensor, sin: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if self.columns == "twice":
            cos, sin = cos[..., : cos.shape[-1] // 2], sin[..., : sin.shape[-1] // 2]
        return cos, sin if self.sign > 0 else -sin

    def formula(self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        cos, sin = self.tables(cos, sin)
        pairs = cos.shape[-1] // 2 if self.columns == "element" else cos.shape[-1]
        a, b = (slice(at, 2 * pairs, 2) if self.interleaved else slice(at * pairs, (at + 1) * pairs) for at in (0, 1))
        i, j = (a, b) if self.columns == "element" else (slice(None), slice(None))
        y = x.clone()
        y[..., a], y[..., b] = (
            x[..., a] * cos[..., i] - x[..., b] * sin[..., i],
            x[..., b] * cos[..., j] + x[..., a] * sin[..., j],
        )
        return _separated(y) if self.separates else y


def _separated(x: torch.Tensor) -> torch.Tensor:
    return torch.unflatten(x, -1, (-1, 2)).transpose(-1, -2).flatten(-2)


@dataclasses.dataclass(frozen=True)
class Rotation:
    """Stands for a function. A call that is unlike those that were probed goes to the function itself.

    Attributes:
        names: Its parameters for the heads, then for cos and sin or the complex table.
        defaults: Its other parameters, in order.
        layouts: The calls that were probed: the dimensions of the heads and of the tables, the values of the other
            parameters, and the axis that counts heads.
        partial: Whether it leaves the rest of a head as it is, if the tables are too narrow.
        cuts: The layouts in which it takes the first rows of tables that have more than there are tokens.
        promotes: Whether a result takes the dtype of the tables, if that is wider.
        order: That of a result in memory: "contiguous", the same as its "input", or None if nothing depends on it.
    """

    form: Form
    parameters: tuple[str, ...]
    names: tuple[str, ...]
    defaults: tuple[tuple[str, Any], ...]
    layouts: tuple[tuple[int, int, tuple[Any, ...], int], ...] = ()
    partial: bool = False
    cuts: tuple[Any, ...] = ()
    promotes: bool = False
    order: str | None = None

    def __call__(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        given = {**dict(zip(self.parameters, args)), **kwargs}
        tensors = [given.get(name) for name in self.names]
        others = tuple([given.get(name, default) for name, default in self.defaults])
        is_bound = len(given) == len(args) + len(kwargs) and all(name in self.parameters for name in kwargs)
        is_plain = is_bound and all(isinstance(each, torch.Tensor) for each in tensors)
        is_plain = is_plain and all(each is None or isinstance(each, int) for each in others)
        result = self.rotated(tensors, others) if is_plain else None
        return function(*args, **kwargs) if result is None else result

    def rotated(self, tensors: list[Any], others: tuple[Any, ...]) -> Any:
        if self.form.columns != "complex":
            *heads, cos, sin = tensors
        elif tensors[-1].is_complex():
            heads, (cos, sin) = tensors[:-1], torch.view_as_real(tensors[-1].resolve_conj()).unbind(-1)
        else:
            return None
        q, k = heads[0], heads[-1]
        if not all(map(takes, (q, k, cos, sin))) or cos.requires_grad or sin.requires_grad or cos.shape != sin.shape:
            return None
        for *layout, axis in self.layouts:
            if layout == [q.ndim, cos.ndim, others] and k.ndim == q.ndim:
                rows, count = -5 - axis if cos.ndim == q.ndim else -2, q.shape[-5 - axis]
                is_long = (*layout, axis) in self.cuts and cos.shape[rows] > count
                tables = [x.narrow(rows, 0, count) if is_long else x for x in (cos, sin)]
                is_turned = [self.order == "input" and not is_ordered(x) for x in heads]
                is_laid_out = all(axis == -3 and is_ordered(x.transpose(-3, -2)) for x, t in zip(heads, is_turned) if t)
                if is_laid_out and self._fits(q, k, tables[0], axis):
                    return self._call(heads, tables[0], tables[1], axis)
        return None

    def _fits(self, q: torch.Tensor, k: torch.Tensor, cos: torch.Tensor, axis: int) -> bool:
        tokens, size = -5 - axis, q.shape[-1]
        covered = cos.shape[-1] * (2 if self.form.columns in ("pair", "complex") else 1)
        if covered % 2 or not (covered == size or (self.partial and 0 < covered < size)):
            return False
        if (q.shape[:-3], q.shape[tokens], size) != (k.shape[:-3], k.shape[tokens], k.shape[-1]):
            return False
        if cos.ndim == q.ndim:
            return cos.shape[axis] == 1 and cos.shape[tokens] == q.shape[tokens] and _covers_batch(cos.shape[:-3], q)
        return cos.shape[-2] == q.shape[tokens] and _covers_batch(cos.shape[:-2], q)

    def _call(self, heads: list[torch.Tensor], cos: torch.Tensor, sin: torch.Tensor, axis: int) -> Any:
        form, first = self.form, heads[0]
        if cos.ndim == first.ndim:
            cos, sin = cos.squeeze(axis), sin.squeeze(axis)
        promotes = self.promotes and not torch.is_autocast_enabled("cuda" if first.is_cuda else "cpu")
        dtypes = [torch.promote_types(x.dtype, cos.dtype) if promotes else x.dtype for x in heads]
        common = torch.promote_types(dtypes[0], dtypes[-1])
        given = [x.transpose(-3, -2) if axis == -3 else x for x in heads]
        given = [x if x.dtype is common else x.to(common) for x in (x if x.ndim == 4 else x[None] for x in given)]
        if len(given) == 1:
            given.append(given[0].new_empty(*given[0].shape[:2], 0, given[0].shape[3]))
        options = {"interleaved": form.interleaved, "per_element": form.columns == "element"}
        results = []
        for y, x, dtype in zip(ops.rope(given[0], given[1], *form.tables(cos, sin), **options), heads, dtypes):
            y = _separated(y) if form.separates else y
            y = y if first.ndim == 4 else y[0]
            y = y.transpose(-3, -2) if axis == -3 else y
            y = y.contiguous() if self.order == "contiguous" or (self.order and is_ordered(x)) else y
            results.append(y if dtype is common else y.to(dtype))
        return results[0] if len(results) == 1 else tuple(results)


def _covers_batch(sizes: Any, q: torch.Tensor) -> bool:
    return len(sizes) == 0 or sizes[0] == 1 or sizes[0] == q.shape[0]
