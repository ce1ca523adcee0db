"""Reads a checkpoint's headers, and finds the tensors that stand for each quantised parameter of a model."""

from __future__ import annotations

import copy
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from safetensors import safe_open
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from pantile.integrations.quantization.schemes import ROLES, Stored

_SUFFIX = re.compile(r"_(scale_inv|scale|blocks|scales)$")


class Header(NamedTuple):
    """A stored tensor. Its dtype has the name that safetensors gives it."""

    key: str
    shape: tuple[int, ...]
    dtype: str


@dataclass
class Source:
    """The tensors that stand, by role, for what would be the one tensor `name` without quantisation.

    Attributes:
        targets: The model's parameters that transformers would make from that tensor.
        converter: What would make them, if they are not just renamed.
        part: Which of the converter's sources it is.
        others: Every other tensor of its module, by the last part of its name.
    """

    name: str
    targets: tuple[str, ...]
    converter: Any
    part: int
    headers: dict[str, Header] = field(default_factory=dict)
    others: dict[str, Header] = field(default_factory=dict)

    @property
    def module(self) -> str:
        return self.name.removesuffix(".weight")

    @property
    def is_quantized(self) -> bool:
        return any(role != "weight" or header.dtype.startswith("F8") for role, header in self.headers.items())

    def key(self, role: str) -> str:
        """The name that a tensor has, or would have."""
        if self.name != self.module:
            return f"{self.module}.{role}"
        return self.name + (role.removeprefix("weight") if role.startswith("weight") else f"_{role}")

    def check(self, stored: Mapping[str, Stored], experts: Sequence[int] = (), transposed: bool = False) -> None:
        """The tensors must be those of `stored`, with a first axis for `experts` if given."""
        for role, (shapes, dtypes, optional) in stored.items():
            header = self.headers.get(role)
            if header is None and not optional:
                raise ValueError(f"the checkpoint has no tensor {self.key(role)}")
            allowed = [(*experts, *(shape[::-1] if transposed else shape)) for shape in shapes]
            if header is not None and (header.shape not in allowed or header.dtype not in dtypes):
                raise ValueError(
                    f"{header.key} is {header.dtype} {list(header.shape)}, but the model and its quantization_config "
                    f"need {' or '.join(dtypes)} {' or '.join(str(list(shape)) for shape in allowed)}"
                )
        extra = [header for role, header in (self.headers | self.others).items() if role not in (*stored, "bias")]
        if extra:
            raise ValueError(f"the checkpoint has {extra[0].key}, for which its quantization_config gives no use")


def read_headers(files: Sequence[str] | None) -> list[Header]:
    """In the order in which transformers takes them."""
    if not files or not all(file.endswith(".safetensors") for file in files):
        raise ValueError(f"Pantile loads quantised checkpoints from safetensors files only, and got {files or 'none'}")
    headers = []
    for file in files:
        with safe_open(file, framework="pt") as opened:
            for key in opened.keys():  # noqa: SIM118 - it is no mapping
                tensor = opened.get_slice(key)
                headers.append(Header(key, tuple(tensor.get_shape()), tensor.get_dtype()))
    return sorted(headers, key=lambda header: dot_natural_key(header.key))


class Names:
    """Takes a checkpoint's names to a model's, as transformers will with these conversions."""

    def __init__(self, model: Any, conversions: Iterable[Any]) -> None:
        conversions = copy.deepcopy(conversions)  # they remember what they have matched
        self._renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
        self._converters = [each for each in conversions if isinstance(each, WeightConverter)]
        self._by_pattern = {pattern: each for each in self._converters for pattern in each.source_patterns}
        self._prefix, self._state, self._modules = (
            model.base_model_prefix,
            model.state_dict(),
            dict(model.named_modules()),
        )

    def renamed(self, key: str) -> str:
        """The name as a converter sees it."""
        return str(rename_source_key(key, self._renamings, [])[0])

    def source(self, name: str) -> Source | None:
        """One with no tensors yet, if the model has a place for a tensor of this name."""
        target, pattern = rename_source_key(name, self._renamings, self._converters, self._prefix, self._state)
        if target not in self._state and name in self._state:
            target, pattern = name, None
        if target not in self._state:
            return None
        if pattern is None:
            return Source(name, (target,), None, 0)
        converter = self._by_pattern[pattern]
        targets = tuple(target.replace(converter.target_patterns[0], each) for each in converter.target_patterns)
        return Source(name, targets, converter, converter.source_patterns.index(pattern))

    def owner(self, key: str) -> str | None:
        """The module that a tensor belongs to, if it has no place there. None if the model leaves that part out."""
        renamed = self.renamed(key)
        for name in (renamed, f"{self._prefix}.{renamed}", renamed.removeprefix(f"{self._prefix}.")):
            parent = path = name.rpartition(".")[0]
            while path and path not in self._modules:
                path = path.rpartition(".")[0]
            if path and (path == parent or any(x.ndim > 1 for x in self._modules[path].parameters(recurse=False))):
                return path
        return None


def _split(key: str) -> tuple[str, str]:
    """The name of the unquantised tensor that this one may be a part of, and its role there."""
    module, _, last = key.rpartition(".")
    if last in ROLES:
        return f"{module}.weight", last
    if suffix := _SUFFIX.search(key):
        return key[: suffix.start()], "weight" + suffix.group()
    return key, "weight"


def find(headers: Sequence[Header], names: Names) -> tuple[list[list[Source]], dict[str, str]]:
    """The sources of each quantised parameter, or of those that one tensor is split into.

    Also the modules that have no place for a quantised tensor of theirs, each with that tensor's name.
    """
    sources: dict[str, Source | None] = {}
    by_module: dict[str, dict[str, Header]] = defaultdict(dict)
    strays: dict[str, str] = {}
    for header in headers:
        (name, role), (module, _, last) = _split(header.key), header.key.rpartition(".")
        if role != "weight" and (own := names.source(header.key)) and own.converter is None:
            name, role = header.key, "weight"  # the model's own tensor, such as `layer_scale`
        if name not in sources:
            sources[name] = names.source(name)
        if name != f"{module}.weight":
            by_module[module][last] = header
        if source := sources[name]:
            source.headers[role] = header
        elif (role != "weight" or "scale" in last) and (owner := names.owner(header.key)):
            strays.setdefault(owner, header.key)
    groups = defaultdict(list)
    for source in filter(None, sources.values()):
        source.others = by_module.get(source.module, {})
        groups[source.targets].append(source)
    return [group for group in groups.values() if any(source.is_quantized for source in group)], strays
