"""The rule for functions that apply rotary positions. The tables stay the model's own, so any scaling works."""

from __future__ import annotations

import dataclasses
import dis
import functools
import inspect
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from pantile import ops
from pantile.integrations import probing
from pantile.integrations.matches import Decision, Match
from pantile.integrations.redirects import innermost, methods, nested
from pantile.integrations.replacements import stock_class, takes

# Code that names only these moves and multiplies values, so it is safe to run, and has no threshold to miss.
_NAMES = frozenset(
    """torch AssertionError enumerate len tuple shape size dim ndim dtype device float float32 to type_as contiguous
    unsqueeze view reshape flatten unflatten transpose chunk split unbind cat concat stack repeat_interleave neg
    view_as_complex view_as_real""".split()  # noqa: SIM905
)
_SIZE = 24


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
    interleaved: bool
    separates: bool
    sign: int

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
    return x.unflatten(-1, (-1, 2)).transpose(-1, -2).flatten(-2)


@dataclasses.dataclass(frozen=True)
class Rotation:
    """Stands for a function. A call that is unlike those that were probed goes to the function itself.

    Attributes:
        names: Its parameters for the heads, then for cos and sin or the complex table.
        defaults: Its other parameters, in order.
        layouts: The calls that were probed: the dimensions of the heads and of the tables, the values of the other
            parameters, and the axis that counts heads.
        partial: Whether it leaves the rest of a head as it is, if the tables are too narrow.
        promotes: Whether a result takes the dtype of the tables, if that is wider.
    """

    form: Form
    parameters: tuple[str, ...]
    names: tuple[str, ...]
    defaults: tuple[tuple[str, Any], ...]
    layouts: tuple[tuple[int, int, tuple[Any, ...], int], ...] = ()
    partial: bool = False
    promotes: bool = False

    def __call__(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        given = {**dict(zip(self.parameters, args)), **kwargs}
        tensors = [given.get(name) for name in self.names]
        others = tuple([given.get(name, default) for name, default in self.defaults])
        is_plain = all(isinstance(each, torch.Tensor) for each in tensors)
        is_plain = is_plain and all(each is None or isinstance(each, int) for each in others)
        result = self._rotated(tensors, others) if is_plain else None
        return function(*args, **kwargs) if result is None else result

    def _rotated(self, tensors: list[Any], others: tuple[Any, ...]) -> Any:
        if self.form.columns != "complex":
            *heads, cos, sin = tensors
        elif tensors[-1].is_complex():
            *heads, cos, sin = *tensors[:-1], *torch.view_as_real(tensors[-1].resolve_conj()).unbind(-1)
        else:
            return None
        q, k = heads[0], heads[-1]
        if not all(map(takes, (q, k, cos, sin))) or cos.requires_grad or sin.requires_grad or cos.shape != sin.shape:
            return None
        for x_ndim, table_ndim, values, axis in self.layouts:
            if (q.ndim, k.ndim, cos.ndim, others) == (x_ndim, x_ndim, table_ndim, values) and self._fits(
                q, k, cos, axis
            ):
                return self._call(heads, cos, sin, axis)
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
        for y, dtype in zip(ops.rope(*given, *form.tables(cos, sin), **options), dtypes):
            y = _separated(y) if form.separates else y
            y = y if first.ndim == 4 else y[0]
            y = y.transpose(-3, -2) if axis == -3 else y
            results.append(y if dtype is common else y.to(dtype))
        return results[0] if len(results) == 1 else tuple(results)


def _covers_batch(sizes: Any, q: torch.Tensor) -> bool:
    return len(sizes) == 0 or sizes[0] == 1 or sizes[0] == q.shape[0]


def _only_moves(function: Any, depth: int = 0) -> bool:
    """Whether its code, and that of the functions that it calls, has only `_NAMES` and small integers."""
    if not inspect.isfunction(function) or function.__closure__ or depth > 3:
        return False
    for code in nested(function.__code__):
        constants = [x for each in code.co_consts for x in (each if isinstance(each, tuple) else [each])]
        if any(isinstance(each, float) or (isinstance(each, int) and abs(each) > 4) for each in constants):
            return False
        for step in dis.get_instructions(code):
            is_own = step.opname == "LOAD_GLOBAL" and function.__globals__.get(step.argval, torch) is not torch
            if is_own and not _only_moves(function.__globals__[step.argval], depth + 1):
                return False
            if not is_own and step.opcode in dis.hasname and (step.argval not in _NAMES or "LOAD" not in step.opname):
                return False
    return True


def _forms(columns: str) -> list[Form]:
    pairings = ((False, False), (True, False), (True, True))
    return [Form(columns, *pairing, sign) for sign in (1, -1) for pairing in pairings]


def _layouts(defaults: tuple[tuple[str, Any], ...]) -> Iterator[tuple[int, int, tuple[Any, ...], int]]:
    choices = [dict.fromkeys((default, 1, 2)) if type(default) is int else [default] for _, default in defaults]
    for others, (x_ndim, table_ndim), axis in itertools.product(
        itertools.product(*choices), ((4, 3), (4, 2), (4, 4), (3, 2), (3, 3)), (-3, -2)
    ):
        yield x_ndim, table_ndim, others, axis


def _run(function: Any, rotation: Rotation, layout: Any, size: int, scale: float = 1e4, dtype: Any = None) -> Any:
    """Its results on heads of this size, and the heads, cos and sin as `Form.formula` takes them. None if it raises."""
    x_ndim, table_ndim, others, axis = layout
    columns = rotation.form.columns
    count, width = (
        len(rotation.names) - (1 if columns == "complex" else 2),
        _SIZE // (1 + (columns in ("pair", "complex"))),
    )
    heads = [probing.values(2, 5, 3 + at, size, scale=scale, dtype=dtype or torch.float32) for at in range(count)]
    is_batched = x_ndim == 4 and table_ndim > 2
    tables = [probing.values(2 if is_batched else 1, 5, 1, width, scale=30, seed=seed) for seed in (1, 2)]
    heads, tables = ([x.transpose(1, 2) if axis == -3 else x for x in each] for each in (heads, tables))
    heads, tables = ([x if x_ndim == 4 else x[0] for x in each] for each in (heads, tables))
    given = [x if table_ndim == x_ndim else x.squeeze(axis).squeeze(0) for x in tables]
    given = [torch.complex(*given)] if columns == "complex" else given
    arguments = dict(zip(rotation.names, [*heads, *given])) | {at: x for (at, _), x in zip(rotation.defaults, others)}
    try:
        results = function(**arguments)
    except (AssertionError, AttributeError, IndexError, RuntimeError, TypeError, ValueError):
        return None
    if any(each._version for each in (*heads, *given)):
        return None
    return [results] if count == 1 else results, heads, tables


def _agrees(run: Any, form: Form) -> bool:
    return run is not None and probing.agree(run[0], [form.formula(x, *run[2]) for x in run[1]])


def _candidates(function: Any) -> Iterator[Rotation]:
    parameters = list(inspect.signature(function).parameters.values())
    names = tuple(each.name for each in parameters)
    if len(names) > 6 or any(each.kind is not each.POSITIONAL_OR_KEYWORD for each in parameters):
        return
    for count in (4, 3, 2):
        defaults = tuple((each.name, each.default) for each in parameters[count:])
        if count <= len(names) and all(default is None or type(default) is int for _, default in defaults):
            swapped = (*names[: count - 2], names[count - 1], names[count - 2])
            for order, columns in itertools.product((names[:count], swapped), ("element", "twice", "pair")):
                if count > 2:
                    yield Rotation(_forms(columns)[0], names, order, defaults)
            if count < 4:
                yield Rotation(_forms("complex")[0], names, names[:count], defaults)


@functools.cache
def _recognise(function: Any) -> Rotation | None:
    for candidate in _candidates(function) if _only_moves(function) else ():
        runs = {layout: _run(function, candidate, layout, _SIZE) for layout in _layouts(candidate.defaults)}
        first = [run for run in runs.values() if run is not None]
        for form in _forms(candidate.form.columns):
            if any(_agrees(run, form) for run in first):
                layouts = tuple(layout for layout, run in runs.items() if _agrees(run, form))
                return _completed(function, dataclasses.replace(candidate, form=form, layouts=layouts))
    return None


def _completed(function: Any, rotation: Rotation) -> Rotation | None:
    form, layout = rotation.form, rotation.layouts[0]
    narrow = _run(function, rotation, layout, _SIZE, dtype=torch.bfloat16)
    dtypes = set() if narrow is None else {each.dtype for each in narrow[0]}
    if len(dtypes) != 1 or not _agrees(_run(function, rotation, layout, _SIZE, scale=1e-3), form):
        return None
    partial = not form.separates and _agrees(_run(function, rotation, layout, _SIZE + 10), form)
    return dataclasses.replace(rotation, partial=partial, promotes=dtypes == {torch.float32})


def rule(function: Any, module: torch.nn.Module) -> Decision:
    rotation = _recognise(function) if inspect.isfunction(function) else None
    if rotation is not None and any(each.dtype is torch.float64 for each in module.parameters()):
        return "float64 weights"
    return None if rotation is None else Match("rope", rotation)


def tables(names: Mapping[torch.nn.Module, str], functions: Mapping[str, str]) -> list[str]:
    """The modules that make cosines beside a rotation that is replaced. The report lists "rope" under their names."""
    users = [name for name, operator in functions.items() if operator == "rope"]
    found = []
    for module, name in names.items() if users else ():
        if not module._modules and not module._parameters:
            codes = [innermost(each).__code__ for each in methods(stock_class(module)).values()]
            is_table = any({"cos", "polar"} & set(code.co_names) for code in codes)
            found += [name] if is_table and any(each.startswith(name.rpartition(".")[0]) for each in users) else []
    return found
