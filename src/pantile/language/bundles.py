"""Bundles: `NamedTuple` parameters of a kernel, which flatten to ordinary tensors and scalars."""

from __future__ import annotations

import functools
import re
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter
from types import FunctionType
from typing import Any, NamedTuple, TypeVar, get_args, get_origin

from pantile.language import signature as grammar

T = TypeVar("T", bound=type)

_USE = re.compile(r"\s*(?P<name>\w+)\s*(?:\((?P<renames>(?:\s*\w+=[^\s=()]*)*)\s*\))?\s*(?P<marks>[?!]*)\s*")
_DECLARED: weakref.WeakValueDictionary[tuple[str, str], type] = weakref.WeakValueDictionary()


def bundle(signature: str) -> Callable[[T], T]:
    """Lets a kernel take a `NamedTuple` of tensors as one parameter. The kernel's signature names the class.

    Args:
        signature: An entry for each of the first fields, which are tensors. The others are run-time scalars.
    """
    if not isinstance(signature, str) or "->" in signature or ";" in signature:
        raise TypeError(f'a bundle needs its entries, as in @pt.bundle("p s d, p s d"), got {signature!r}')
    if "[" in signature:
        raise TypeError(f"a bundle holds single tensors, so make each list a parameter of its own, got {signature!r}")
    entries = grammar.split(signature)[0]

    def declare(kind: Any) -> Any:
        if not _is_named_tuple(kind):
            raise TypeError(f"a bundle must be a NamedTuple class, got {kind!r}")
        if len(entries) > len(kind._fields):
            raise TypeError(f"{kind.__name__}: {signature!r} has {len(entries)} tensors for {len(kind._fields)} fields")
        kind._entries = entries
        _DECLARED[kind.__module__, kind.__qualname__] = kind
        return kind

    return declare


def _is_named_tuple(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, tuple) and hasattr(kind, "_fields")


def _class_of(function: FunctionType, annotation: Any) -> Any:
    """The `NamedTuple` class that an annotation names, or None. Type arguments and `| None` are ignored."""
    found: list[Any] = [annotation, *get_args(annotation)]
    if isinstance(annotation, str):
        first, *rest = re.split(r"[\[| ]", annotation)[0].split(".")
        scopes = [function.__qualname__[: match.end()] for match in re.finditer(r"\.", function.__qualname__)]
        found = [_DECLARED.get((function.__module__, scope + first)) for scope in reversed(scopes)]
        found.append(functools.reduce(lambda x, name: getattr(x, name, None), rest, function.__globals__.get(first)))
    return next(filter(_is_named_tuple, (get_origin(each) or each for each in found)), None)


class _Slot(NamedTuple):
    """A positional parameter as it was written. `kind` is its class, if it is a bundle."""

    name: str
    kind: Any
    members: tuple[str, ...]  # the names of the tensors and scalars that it flattens to
    default: Any
    optional: bool
    required: tuple[str, ...]  # the fields that an instance may not leave None


class Bundles:
    """Converts between the parameters that a kernel was written with and the flat ones that all else sees.

    A field keeps its own name, unless another parameter or field has it: then it is `parameter_field`.

    Attributes:
        parameters, inputs, outputs: The flat parameters, and the signature's entries for them.
        labels: `parameter.field`, for the flat name of each field.
    """

    def __init__(self, function: FunctionType, parameters: list[Parameter], inputs: list[str], outputs: list[str]):
        self._kernel, entries = function.__name__, inputs + outputs
        positional = [p for p in parameters if p.kind != p.KEYWORD_ONLY]
        kinds = [_class_of(function, p.annotation) for p in positional]
        self._uses = Counter([p.name for p in parameters] + [name for kind in kinds if kind for name in kind._fields])
        self._uses["out"] += 1
        self.labels: dict[str, str] = {}
        self.inputs: list[str] = []
        self.outputs: list[str] = []
        tensors, scalars, slots = [], [], []
        for position, (parameter, kind) in enumerate(zip(positional, kinds, strict=True)):
            own, output = entries[position : position + 1], len(inputs) <= position < len(entries)
            optional, members = "?" in "".join(own), [parameter]
            required: tuple[str, ...] = ()
            if kind is not None:
                members = [self._member(parameter.name, kind, field) for field in kind._fields]
                own = self._expand(parameter.name, kind, "".join(own), [each.name for each in members], output)
                stated = zip(kind._fields, getattr(kind, "_entries", ()))
                required = tuple(field for field, entry in stated if "?" not in entry and (optional or not output))
            (self.outputs if output else self.inputs).extend(own)
            tensors += members[: len(own)]
            scalars += members[len(own) :]
            default = parameter.default if not own or (kind and not optional) else None if optional else Parameter.empty
            names = tuple(each.name for each in members)
            slots.append(_Slot(parameter.name, kind, names, default, optional, required))
        self.parameters = [*tensors, *scalars, *parameters[len(positional) :]]
        for name, count in Counter(each.name for each in self.parameters).items():
            if count > 1:
                raise TypeError(
                    f"{self._kernel}: {self.labels[name]} and another parameter are both {name}: rename one"
                )
        self._tensors = {each.name for each in tensors}
        self._order = [each.name for each in (*tensors[: len(self.inputs)], *scalars)]
        self._slots, self._inputs, self._outputs = slots, slots[: len(inputs)], slots[len(inputs) : len(entries)]
        self._passed = self._inputs + slots[len(entries) :]

    def _member(self, parameter: str, kind: Any, field: str) -> Parameter:
        name = field if self._uses[field] == 1 + (field == parameter) else f"{parameter}_{field}"
        self.labels[name] = f"{parameter}.{field}"
        annotation = getattr(kind, "__annotations__", {}).get(field, Parameter.empty)
        return Parameter(name, Parameter.POSITIONAL_ONLY, annotation=getattr(annotation, "__forward_arg__", annotation))

    def _expand(self, parameter: str, kind: Any, entry: str, names: list[str], output: bool) -> list[str]:
        """The entries that one such as `Cache(s=t)?` stands for."""
        stated, use = getattr(kind, "_entries", []), _USE.fullmatch(entry)
        what = f"{self._kernel}: {parameter} is of type {kind.__name__}"
        if not stated and not entry:
            return []
        if not stated:
            raise TypeError(f'{what}, which needs the entries of its tensors, as in @pt.bundle("p s d, p s d")')
        if use is None or use["name"] != kind.__name__:
            raise TypeError(f"{what}, so its entry in the signature must be {kind.__name__}, got {entry.strip()!r}")
        if output and len(names) > len(stated):
            raise TypeError(f"{what} and an output, so it cannot have the scalar {kind._fields[len(stated)]}")
        if "?" in use["marks"] and (lacking := set(kind._fields[len(stated) :]) - set(kind._field_defaults)):
            raise TypeError(f"{what} and optional, so its scalar {min(lacking)} needs a default")
        renames = dict(re.findall(r"(\w+)=(\S*)", use["renames"] or ""))
        if unknown := set(renames) - set(grammar.names(" ".join(stated))):
            raise ValueError(f"{what}, which has no dimension {min(unknown)} to rename")
        dtypes = {**renames, **dict(zip(kind._fields, names, strict=True))}
        entries = []
        for each in stated:
            dims, colon, dtype = (each if output else re.sub(r"=\s*0", "", each)).partition(":")
            entries.append(f"{_renamed(dims, renames)}{colon}{_renamed(dtype, dtypes)}".strip() + use["marks"])
        return entries

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """The arguments of a call, as the flat parameters take them."""
        if len(args) > len(self._passed):
            names = ", ".join(slot.name for slot in self._passed)
            raise TypeError(f"{self._kernel} takes {len(self._passed)} positional arguments ({names}), got {len(args)}")
        rest = dict(kwargs)
        values = [*args, *[rest.pop(slot.name, slot.default) for slot in self._passed[len(args) :]]]
        flat: dict[str, Any] = {}
        for slot, value in zip(self._passed, values, strict=True):
            if slot.name in rest:
                raise TypeError(f"{self._kernel} got two values for {slot.name}")
            if value is Parameter.empty:
                raise TypeError(f"{self._kernel} is missing {slot.name}")
            flat.update(zip(slot.members, self._spread(slot, value, slot.optional), strict=True))
        if rest.get("out") is not None:
            rest["out"] = self.flatten_outputs(rest["out"], "out")
        return [flat[name] for name in self._order], rest

    def flatten_outputs(self, out: Any, what: str) -> list[Any]:
        several = isinstance(out, tuple | list) and not any(type(out) is slot.kind for slot in self._outputs)
        values = out if several else [out]
        if len(values) != len(self._outputs):
            names = ", ".join(slot.name for slot in self._outputs)
            raise TypeError(
                f"{self._kernel}: {what} must have {len(self._outputs)} entries ({names}), got {len(values)}"
            )
        return [x for slot, value in zip(self._outputs, values, strict=True) for x in self._spread(slot, value, True)]

    def _spread(self, slot: _Slot, value: Any, optional: bool) -> Sequence[Any]:
        if slot.kind is None:
            return [value]
        if value is None and optional:
            fields = zip(slot.members, slot.kind._fields, strict=True)
            return [None if name in self._tensors else slot.kind._field_defaults[field] for name, field in fields]
        if not isinstance(value, slot.kind):
            raise TypeError(
                f"{self._kernel}: {slot.name} must be of type {slot.kind.__name__}, got {type(value).__name__}"
            )
        for field in slot.required:
            if getattr(value, field) is None:
                raise TypeError(f"{self._kernel}: {slot.name}.{field} must be a tensor, got None")
        return list(value)

    def arguments(self, flat: Mapping[str, Any], *, inputs_only: bool = False) -> list[Any]:
        """The positional parameters as they were written, from the flat ones."""
        return [self._gather(slot, flat) for slot in (self._inputs if inputs_only else self._slots)]

    def results(self, flat: Any) -> Any:
        """What a call returns, from what the flat call does. With JAX, the written inputs follow the outputs."""
        values = flat if isinstance(flat, tuple) else (flat,)
        named = dict(zip((name for slot in self._outputs for name in slot.members), values))
        results = (*[self._gather(slot, named) for slot in self._outputs], *values[len(named) :])
        return results[0] if len(results) == 1 else results

    def _gather(self, slot: _Slot, flat: Mapping[str, Any]) -> Any:
        if slot.kind is None:
            return flat.get(slot.name)
        absent = slot.optional and all(flat.get(name) is None for name in slot.members if name in self._tensors)
        return None if absent else slot.kind(*[flat.get(name) for name in slot.members])


def _renamed(text: str, names: Mapping[str, str]) -> str:
    return re.sub(r"\w+", lambda word: names.get(word[0], word[0]), text)


def has_bundles(function: object) -> bool:
    if not isinstance(function, FunctionType):
        return False
    positional = function.__code__.co_varnames[: function.__code__.co_argcount]
    annotations = {id(each): each for each in map(function.__annotations__.get, positional)}
    return any(_class_of(function, annotation) for annotation in annotations.values())
