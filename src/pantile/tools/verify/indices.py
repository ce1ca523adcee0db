"""Holds each input of ids, positions, lengths or offsets to what the manual says of an index out of range."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

import pantile as pt
from pantile import targets
from pantile.ops._registry import Case, Entry
from pantile.testing import accuracy, data
from pantile.testing.data import Tensor
from pantile.tools.verify import faults
from pantile.tools.verify.faults import Machine

Tensors = Mapping[str, Tensor]
Place = tuple[int, ...]


@dataclass(frozen=True)
class Rule:
    """What an argument holds. An argument's name means the same in every operator.

    Attributes:
        kind: A "read" out of range gives NaN on a GPU. A "write" and "offsets" raise. A "choice" is skipped.
        last: The greatest value in range.
        padding: Whether -1 is in range.
        depth: How many of its axes are also the output's. Those of a bad value say which row is NaN.
    """

    kind: Literal["read", "write", "offsets", "choice"]
    last: Callable[[Tensors], int]
    padding: bool = False
    depth: int = 1


def _pages(tensors: Tensors) -> tuple[int, int]:
    """How many there are, and their size."""
    count, size = next(tensors[name] for name in ("k_cache", "cache", "k") if name in tensors).shape[:2]
    return count, size


def _classes(tensors: Tensors) -> int:
    return int(tensors["logits"].shape[-1] if "logits" in tensors else tensors["weight"].shape[0])


RULES = {
    "positions": Rule("read", lambda x: len(x["cos"]) - 1, padding=True, depth=2),
    "block_table": Rule("read", lambda x: _pages(x)[0] - 1),
    "seq_lens": Rule("read", lambda x: x["block_table"].shape[1] * _pages(x)[1], padding=True),
    "target": Rule("read", lambda x: _classes(x) - 1),
    "indices": Rule("read", lambda x: len(x["k"]) - 1, padding=True),
    "order": Rule("read", lambda x: len(x["order"]) - 1, depth=0),
    "slots": Rule("write", lambda x: _pages(x)[0] * _pages(x)[1] - 1, padding=True),
    "offsets": Rule("offsets", lambda x: len(x["a"])),
    "cu_seqlens": Rule("offsets", lambda x: x["x" if "x" in x else "q"].shape[1]),
    "cu_seqlens_q": Rule("offsets", lambda x: len(x["q"])),
    "cu_seqlens_k": Rule("offsets", lambda x: len(x["k"])),
    "ids": Rule("choice", lambda x: len(x["w1"]) - 1),
    "top_k": Rule("choice", lambda x: x["logits"].shape[-1]),
}


class _Trial:
    """One operator's call, in which one value of one argument changes."""

    def __init__(self, case: Case, name: str, entry: Entry, machine: Machine) -> None:
        self.case, self.name, self.entry, self.machine, self.rule = case, name, entry, machine, RULES[name]
        self.tensors = data.make_inputs(case, machine.device)
        self.last, self.own = self.rule.last(self.tensors), data.to_host(self.tensors[name]).astype(np.int64)

    def bad_values(self) -> Iterator[tuple[Place, int, str]]:
        """Just outside each end, far outside, and in range once cut to 32 bits."""
        first, final = self.places()
        yield final, self.last + 1, "int32"
        yield first, -1 - self.rule.padding, "int32"
        yield final, 2**31 - 1, "int32"
        if self.rule.kind == "offsets":
            rise = int(np.argmax(self.own[:-1] > 0))
            yield (rise + 1,), int(self.own[rise]) - 1, "int32"
        if self.name not in self.entry.narrow:
            yield final, int(self.own[final]) + 2**32, "int64"
            yield first, int(self.own[first]) - 2**32, "int64"
            yield first, -(2**63), "int64"

    def places(self) -> tuple[Place, Place]:
        """The first and the last that are read."""
        if self.name != "block_table":
            return (0,) * self.own.ndim, tuple(size - 1 for size in self.own.shape)
        lengths = data.to_host(self.tensors["seq_lens"])
        longest = int(lengths.argmax())
        return (longest, 0), (longest, (int(lengths[longest]) - 1) // _pages(self.tensors)[1])

    def inputs(self, place: Place, value: int, dtype: str = "int32") -> dict[str, Tensor]:
        ids = data.clone(data.cast(self.tensors[self.name], dtype))
        ids[place] = value
        return {**self.tensors, self.name: ids, **{name: data.clone(self.tensors[name]) for name in self.entry.writes}}

    def results(self, inputs: Tensors) -> dict[str, Any]:
        gradients = self.case.gradients and self.rule.kind != "offsets"
        found = faults.results(self.entry, replace(self.case, gradients=gradients), inputs)
        return {name: data.to_host(y) for name, y in found.items() if name not in self.entry.unordered}

    def can_show_nan(self) -> bool:
        """An operator that gives only integers raises instead."""
        outputs = accuracy.evaluate(accuracy.on_copies(self.entry), self.tensors, self.case.options)
        return any(map(data.is_float, outputs.values()))

    def require_error(self, inputs: Tensors, said: str) -> None:
        """On a GPU the call returns, the next one raises, and the one after that works."""
        if self.machine.mode == "gpu":
            accuracy.evaluate(self.entry.function, inputs, self.case.options)
            self.machine.torch().cuda.synchronize()
            inputs = {**inputs, self.name: self.tensors[self.name]}
        try:
            accuracy.evaluate(self.entry.function, inputs, self.case.options)
        except Exception if self.machine.target in targets.TPUS else pt.CheckError as error:  # noqa: B030 - JAX wraps it
            if f"{self.entry.name}: {self.name}" not in str(error):
                raise AssertionError(f"{said} raises without naming the operator and the argument: {error}") from error
        else:
            raise AssertionError(f"{said} does not raise")

    def require_nan_row(self, inputs: Tensors, place: Place, clean: Mapping[str, Any], said: str) -> None:
        found = self.results(inputs)
        first, y = next(iter(found.items()))
        row = np.zeros(y.shape, bool)
        row[place[: min(self.rule.depth, y.ndim)]] = True
        if not np.array_equal(np.isnan(y), row):
            raise AssertionError(f"with {said}, {first} must be NaN in that row and in no other")
        for name, y in found.items():
            if not (np.isnan(y) | (y == clean[name])).all():
                raise AssertionError(f"with {said}, {name} has other numbers than it has without")


def _require_equal(found: Mapping[str, Any], expected: Mapping[str, Any], said: str) -> None:
    for name, y in found.items():
        if not np.array_equal(y, expected[name]):
            raise AssertionError(f"{name} is not what it must be with {said}")


def out_of_range(case: Case, name: str, entry: Entry, machine: Machine) -> None:
    if name not in RULES:
        raise AssertionError(f"{name} needs a rule for values out of range, or a place in the entry's `opaque`")
    trial, interpreted = _Trial(case, name, entry, machine), machine.mode == "interpreter"
    shows_nan = not interpreted and trial.can_show_nan()
    kind, known = trial.rule.kind, dict[tuple[Place, int], Any]()

    def clean(place: Place, value: int) -> dict[str, Any]:
        if (place, value) not in known:
            known[place, value] = trial.results(trial.inputs(place, value))
        return dict(known[place, value])

    for place, value, dtype in trial.bad_values():
        inputs, said = trial.inputs(place, value, dtype), f"{name}{list(place)} = {value} in {dtype}"
        if kind == "choice":
            _require_equal(trial.results(inputs), clean(place, -1 if value < 0 else trial.last + 1000), said)
        elif kind == "read" and shows_nan:
            trial.require_nan_row(inputs, place, clean(place, min(max(value, 0), trial.last)), said)
        else:
            trial.require_error(inputs, said)
        if kind == "write" and not interpreted:  # the other tokens are written, and nothing else is
            expected = list(clean(place, -1).values())[-len(entry.writes) :]
            written = {key: data.to_host(inputs[key]) for key in entry.writes}
            _require_equal(written, dict(zip(entry.writes, expected, strict=True)), said)
    for value in (trial.last, *[-1] * trial.rule.padding):
        if any(np.isnan(y).any() for y in clean(trial.places()[1], value).values()):
            raise AssertionError(f"{value} is in range for {name}, but gives NaN")
    pt.raise_failed_checks()
