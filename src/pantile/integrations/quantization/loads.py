"""Puts quantised modules into a model on the meta device, and says how their matrices are made from a checkpoint."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from transformers.pytorch_utils import Conv1D

from pantile.integrations import experts
from pantile.integrations.quantization.checkpoints import Header, Source
from pantile.integrations.quantization.configs import Entry, scheme_for
from pantile.integrations.quantization.matrices import Int4Matrix
from pantile.integrations.quantization.modules import Quantized, QuantizedExperts, QuantizedLinear
from pantile.integrations.quantization.schemes import Fp8Scheme, Scheme

_EXPERT = re.compile(r"(.*\.)(\d+)(\..*)")


class Place(NamedTuple):
    """So many rows go to the module of this name, under `prefix`."""

    name: str
    module: Quantized
    prefix: str
    rows: int


@dataclass
class Load:
    """The rows of the sources' matrices, each of `shape`, are joined in turn and then divided among the places.

    Attributes:
        stacked: Whether a source has a first axis, for the experts.
        transposed: Whether its matrices and scales are stored with the columns first.
        zero_biases: Stored biases that the model has no place for. Some tools write zeros for those.
    """

    sources: list[Source]
    scheme: Scheme
    shape: tuple[int, int]
    places: list[Place]
    stacked: bool = False
    transposed: bool = False
    zero_biases: Sequence[Header] = ()

    def keys(self) -> list[str]:
        headers = [header for source in self.sources for header in source.headers.values()]
        return [header.key for header in (*headers, *self.zero_biases)]

    def reserve(self) -> str:
        """Gives the modules parameters of about their final size, for `device_map`. Returns the name of the first."""
        blanks = [self.scheme.blank(place.rows, self.shape[1]) for place in self.places]
        return next(iter(self._held(blanks)))

    def parameters(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, Any]:
        """Those of the modules, by name, from the tensors of `keys`. One that a module turns out to lack is None."""
        for header in self.zero_biases:
            if tensors[header.key].any():
                raise ValueError(f"{header.key} is not zero, and the model has no such bias")
        try:
            parts = [self.scheme.read(each, *self.shape) for each in self._stored(tensors)]
            if isinstance(self.places[0].module, QuantizedExperts) and any(map(_is_ordered, parts)):
                raise ValueError("Pantile does not support act-order in experts")
            whole = parts[0] if len(parts) == 1 else type(parts[0]).joined(parts)
        except ValueError as error:
            name = self.sources[0].module if len(self.sources) == 1 else self.sources[0].targets[0]
            raise ValueError(f"{name}: {error}") from None
        if len(self.places) == 1:
            return self._held([whole])
        ends = [sum(place.rows for place in self.places[:i]) for i in range(len(self.places) + 1)]
        return self._held(list(map(whole.rows, ends, ends[1:])))

    def _stored(self, tensors: Mapping[str, torch.Tensor]) -> list[dict[str, torch.Tensor]]:
        """Each matrix's tensors, by role."""
        found = [{role: tensors[header.key] for role, header in source.headers.items()} for source in self.sources]
        if self.stacked:
            found = [dict(zip(found[0], each)) for each in zip(*found[0].values())]
        return [{role: x.t() for role, x in each.items()} for each in found] if self.transposed else found

    def _held(self, matrices: Sequence[Any]) -> dict[str, Any]:
        return {
            f"{place.name}.{name}": parameter
            for place, matrix in zip(self.places, matrices, strict=True)
            for name, parameter in place.module.hold(place.prefix, matrix).items()
        }


def _is_ordered(matrix: Any) -> bool:
    return isinstance(matrix, Int4Matrix) and matrix.order is not None


def _steps(source: Source) -> str:
    """What transformers would do to the tensor if it were not quantised, each step with its axes."""
    words = []
    for step in getattr(source.converter, "operations", ()):
        words += [type(step).__name__, *(str(vars(step)[key]) for key in ("dim", "dim0", "dim1") if key in vars(step))]
    return " ".join(words)


def _unknown_steps(source: Source) -> ValueError:
    return ValueError(f"{source.module} is quantised, and Pantile cannot load it by the steps {_steps(source)}")


def _scheme(entries: Sequence[Entry], sources: Sequence[Source]) -> Scheme:
    owner = sources[0].targets[0].rpartition(".")[0]
    schemes = {scheme_for(entries, source.module, owner) for source in sources if source.is_quantized}
    if len(schemes) > 1:
        raise ValueError(f"{sources[0].targets[0]} joins matrices of different schemes, which Pantile does not support")
    return schemes.pop()


def _in_order(sources: Sequence[Source], count: int | None) -> list[Source]:
    """Each part of each of so many experts in turn, or else each part."""
    first, found = sources[0], {}
    for source in sources:
        match = _EXPERT.fullmatch(source.module)
        found[int(match[2]) if match and count else 0, source.part] = source
    patterns = getattr(first.converter, "source_patterns", [first.name])
    wanted = [(expert, part) for expert in range(count or 1) for part in range(len(patterns))]
    for expert, part in wanted:
        if (expert, part) not in found:
            name = patterns[part].replace("*", str(expert)).replace("\\", "")
            raise ValueError(f"the checkpoint has no tensors for {name}, which is a part of {first.targets[0]}")
    if extra := sorted(found.keys() - set(wanted)):
        raise ValueError(f"the checkpoint has {found[extra[0]].module}, and the model has {count} experts")
    return [found[each] for each in wanted]


def _linear_load(model: Any, sources: list[Source], scheme: Scheme) -> Load:
    if _steps(sources[0]) not in ("", "Chunk 0", "Split 0", "Concatenate 0"):
        raise _unknown_steps(sources[0])
    places, tied = [], {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
    for target in sources[0].targets:
        name, _, last = target.rpartition(".")
        stock = model.get_submodule(name)
        is_conv = type(stock) is Conv1D and not isinstance(scheme, Fp8Scheme)  # GPTQ and AWQ store it as a linear
        if last != "weight" or not (type(stock) is torch.nn.Linear or is_conv):
            raise ValueError(f"{target} is quantised, and Pantile has no quantised {type(stock).__name__}")
        if target in tied:
            raise ValueError(f"{target} is quantised and tied to another weight: set tie_word_embeddings to false")
        rows, columns = stock.weight.shape[:: -1 if is_conv else 1]
        module = QuantizedLinear(columns, rows, stock.bias, stock.weight.dtype)
        places.append(Place(name, module, "", rows))
    sources = _in_order(sources, None)
    load = Load(sources, scheme, (sum(place.rows for place in places) // len(sources), columns), places)
    if module.bias is None:
        load.zero_biases = [source.others["bias"] for source in sources if "bias" in source.others]
    return load


def _experts_load(stock: Any, module: QuantizedExperts, form: Any, sources: list[Source], scheme: Scheme) -> Load:
    (target,), steps = sources[0].targets, _steps(sources[0])
    name, _, last = target.rpartition(".")
    shape = stock.get_parameter(last).shape
    count, (rows, columns) = shape[0], shape[1:][:: -1 if form.transposed else 1]
    places = [Place(name, module, "w1_" if last == form.w1 else "w2_", count * rows)]
    if steps in ("MergeModulelist 0", "MergeModulelist 0 Concatenate 1") and not form.transposed:
        sources = _in_order(sources, count)
        load = Load(sources, scheme, (rows * count // len(sources), columns), places)
        if (form.w1_bias if last == form.w1 else form.w2_bias) is None:
            load.zero_biases = [source.others["bias"] for source in sources if "bias" in source.others]
    elif steps in ("", "Transpose 1 2"):
        load = Load(sources, scheme, (rows, columns), places, stacked=True)
        if isinstance(scheme, Fp8Scheme) and (header := sources[0].headers.get("weight")):
            kept = not steps or (sources[0].converter.operations[0].check_dims and header.shape == shape)
            load.transposed = form.transposed == kept
    else:
        raise _unknown_steps(sources[0])
    if reason := scheme.why_not_experts(load.shape[0]):
        raise ValueError(f"{target}: Pantile does not support {reason}")
    return load


def _experts_loads(model: Any, name: str, groups: Mapping[str, list[Source]], entries: Sequence[Entry]) -> list[Load]:
    stock = model.get_submodule(name)
    form = experts.recognise(stock)
    if isinstance(form, str):
        raise ValueError(f"{name} is quantised, and Pantile cannot run {type(stock).__name__}: {form}")
    if odd := sorted({form.w1, form.w2} ^ groups.keys()):
        raise ValueError(f"{name} must have its two weights quantised and nothing else, and {name}.{odd[0]} differs")
    module = QuantizedExperts(stock, form)
    loads = [_experts_load(stock, module, form, each, _scheme(entries, each)) for each in groups.values()]
    if type(loads[0].scheme) is not type(loads[1].scheme):
        raise ValueError(f"{name} has both FP8 and 4-bit weights, which Pantile does not support")
    return loads


def replace_modules(model: Any, groups: Sequence[list[Source]], entries: Sequence[Entry]) -> list[Load]:
    """`groups` are the sources of each quantised parameter. Every header is checked before any tensor is read."""
    loads = []
    stacks: dict[str, dict[str, list[Source]]] = {}
    for sources in groups:
        name, _, last = sources[0].targets[0].rpartition(".")
        if model.get_parameter_or_buffer(sources[0].targets[0]).ndim == 3:
            stacks.setdefault(name, {})[last] = sources
        else:
            loads.append(_linear_load(model, sources, _scheme(entries, sources)))
    for name, each in stacks.items():
        loads += _experts_loads(model, name, each, entries)
    for load in loads:
        count = [load.places[0].rows // load.shape[0]] if load.stacked else []
        for source in load.sources:
            source.check(load.scheme.stored(*load.shape, source.headers), count, load.transposed)
        for place in load.places:
            model.set_submodule(place.name, place.module)
    return loads
