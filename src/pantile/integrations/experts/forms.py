"""Finds how experts keep their weights and what they compute, by running their code on small stand-ins."""

from __future__ import annotations

import contextlib
import importlib
import itertools
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch

from pantile.integrations import probing
from pantile.integrations.experts import gates
from pantile.integrations.experts.readings import Readings, Unreadable, read
from pantile.integrations.experts.tape import Tape
from pantile.integrations.redirects import innermost
from pantile.integrations.replacements import is_watched, stock_class

Call = Callable[[Callable[..., Any], torch.Tensor, torch.Tensor, torch.Tensor], Any]
"""Calls a bound `forward` with x, ids and weights, in some convention."""

_SIZES = ((12, 5), (14, 3))  # H and I. A number in the gate that was taken for one of them shows in the second
_MISFITS = (RuntimeError, TypeError, ValueError, IndexError, AttributeError, AssertionError)
_UNLIKE = "its results are not those of any experts that `ops.moe` takes"
_found: dict[Hashable, Any] = {}


class Layout(NamedTuple):
    """The names of the parameters, and how they lie.

    Attributes:
        transposed: Whether the weights are `[E, K, N]`.
        sizes: E, H and I.
    """

    w1: str
    w2: str
    w1_bias: str | None
    w2_bias: str | None
    transposed: bool
    has_up: bool
    interleaved: bool
    sizes: tuple[int, int, int]

    def shapes(self, hidden: int, inner: int) -> dict[str, tuple[int, ...]]:
        experts, rows, step = self.sizes[0], inner << self.has_up, -1 if self.transposed else 1
        matrices = {self.w1: (experts, *(rows, hidden)[::step]), self.w2: (experts, *(hidden, inner)[::step])}
        return matrices | {name: (experts, n) for name, n in ((self.w1_bias, rows), (self.w2_bias, hidden)) if name}


class ExpertsForm(NamedTuple):
    """What experts compute. The first fields are `Layout`'s.

    Attributes:
        call: The convention in which they are called.
        ranks: Those of x and of the ids with which they do.
    """

    w1: str
    w2: str
    w1_bias: str | None
    w2_bias: str | None
    transposed: bool
    interleaved: bool
    experts: int
    gate: gates.Gate
    call: Call
    ranks: tuple[tuple[int, int], ...]
    readings: Readings

    def options(self) -> dict[str, Any]:
        """The keywords of `ops.moe`, but for its tensors."""
        return {**self.gate.options, "interleaved": self.interleaved}


def layouts(module: torch.nn.Module) -> Iterator[Layout]:
    """Those that fit the shapes of its parameters."""
    shapes = {name: tuple(each.shape) for name, each in itertools.islice(module.named_parameters(), 5)}
    stacks, others = ([name for name in shapes if (len(shapes[name]) == 3) == wanted] for wanted in (True, False))
    if len(stacks) != 2 or len(others) > 2:
        return
    biases = dict.fromkeys(itertools.permutations([*others, None, None][:2]))
    for (w1, w2), (b1, b2), *flags in itertools.product(itertools.permutations(stacks), biases, *[(False, True)] * 3):
        transposed, is_ungated, interleaved = flags
        hidden, inner = shapes[w2][1:][:: -1 if transposed else 1]
        layout = Layout(w1, w2, b1, b2, transposed, not is_ungated, interleaved, (shapes[w1][0], hidden, inner))
        if layout.shapes(hidden, inner) == shapes and not (is_ungated and interleaved):
            yield layout


class _Trial:
    """A stand-in with so many hidden and inner columns, and the formula on its weights."""

    def __init__(self, module: Any, layout: Layout, readings: Readings, call: Call, hidden: int, inner: int) -> None:
        self.layout, self.call, self.hidden = layout, call, hidden
        self.twin = probing.stand_in(module, layout.shapes(hidden, inner))
        experts, old_hidden, old_inner = layout.sizes
        sizes = {2 * old_inner: 2 * inner, old_inner: inner, old_hidden: hidden}
        for path, value in readings.attributes:
            if len(path) == 1 and type(value) is int and value in sizes and value != experts:
                vars(self.twin)[path[0]] = sizes[value]
        self.tensors: list[Any] = [name and _parameter(self.twin, name) for name in layout[:4]]
        # transformers' wrapper goes by the configuration, and the code that it wraps is the plain loop.
        forward = stock_class(module).forward
        self.forward = (innermost(forward) if has_implementations(module) else forward).__get__(self.twin)

    def inputs(self, tokens: int, scale: float = 1.0) -> list[torch.Tensor]:
        """The first expert gets every token, and the others get them in turn. Weights have either sign and any size."""
        turns = 1 + torch.arange(tokens) % max(self.layout.sizes[0] - 1, 1)
        ids = torch.stack([turns, 0 * turns], 1) % self.layout.sizes[0]
        return [probing.values(tokens, self.hidden, scale=scale), ids, probing.values(tokens, 2)]

    def _product(self, x: torch.Tensor, ids: torch.Tensor, w: torch.Tensor, bias: Any) -> torch.Tensor:
        y = ((w.mT if self.layout.transposed else w)[ids] @ x[..., None])[..., 0]
        return y if bias is None else y + bias[ids]

    def leaves(self, x: torch.Tensor, ids: torch.Tensor) -> dict[str, torch.Tensor]:
        y = self._product(x[:, None], ids, *self.tensors[::2])
        halves = (y[..., ::2], y[..., 1::2]) if self.layout.interleaved else y.chunk(1 + self.layout.has_up, -1)
        return dict(zip(("gate", "up"), halves, strict=False))

    def expected(self, formula: Any, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        real = ids < self.layout.sizes[0]
        leaves = self.leaves(x, ids * real)
        hidden = gates.evaluate(formula, leaves["gate"], leaves.get("up"))
        return (self._product(hidden, ids * real, *self.tensors[1::2]) * (weights * real)[..., None]).sum(1)

    def tape(self, training: bool, dtype: torch.dtype = torch.float32) -> tuple[Tape, Any]:
        """Leaves all the stand-in's experts alike."""
        for each in filter(torch.is_tensor, self.tensors):
            each.data = each[:1].to(dtype).expand_as(each).clone()
        for each in self.twin.modules():
            each.training = training
        x, ids, weights = self.inputs(3)
        x = x[:1].repeat(3, 1).to(dtype)
        with Tape(self.layout.sizes[0], **{name: each[0, 0] for name, each in self.leaves(x, ids).items()}) as tape:
            y = self.call(self.forward, x, ids, weights.to(dtype))
        return tape, y

    def agrees(self, formula: Any, forward: Any, *inputs: torch.Tensor) -> bool:
        return probing.agree(self.call(forward, *inputs), self.expected(formula, *inputs), 1e-4)

    def has_gradients(self, formula: Any) -> bool:
        x, ids, weights = self.inputs(4)
        leaves = [each.requires_grad_() for each in (x, weights, *filter(torch.is_tensor, self.tensors))]
        with torch.enable_grad():
            results = self.call(self.forward, x, ids, weights), self.expected(formula, x, ids, weights)
            found, expected = (torch.autograd.grad(y, leaves, x.detach()) for y in results)
        return probing.agree([each.flatten() for each in found], [each.flatten() for each in expected], 1e-4)

    def takes_ranks(self, formula: Any, ranks: tuple[int, int]) -> bool:
        x, ids, weights = flat = self.inputs(6)
        x, ids, weights = (each.view(2, 3, -1) if n == 3 else each for each, n in zip(flat, (*ranks, ranks[1])))
        with contextlib.suppress(*_MISFITS):
            return probing.agree(
                self.call(self.forward, x, ids, weights), self.expected(formula, *flat).view_as(x), 1e-4
            )
        return False


def _parameter(module: Any, name: str) -> Any:
    owner, _, last = name.rpartition(".")
    return getattr(module.get_submodule(owner), last)


def has_implementations(module: Any) -> bool:
    return hasattr(getattr(module, "config", None), "_experts_implementation") and hasattr(module, "_apply_gate")


def _formula(trials: Iterator[_Trial]) -> Any:
    """The gate, which must be the same at both sizes and in both modes."""
    tapes = [trial.tape(training)[0] for trial, training in zip(trials, (False, True), strict=False)]
    if not tapes[0].knows_layout:
        return None
    formulas = {each.formula() for each in tapes}
    if objection := tapes[0].objection or tapes[1].objection:
        raise Unreadable(objection)
    return formulas.pop() if len(formulas) == 1 else None


def _confirmed(trial: _Trial, formula: Any) -> bool:
    experts, state = trial.layout.sizes[0], dict(vars(trial.twin))
    calls = [trial.inputs(experts + 8), *(trial.inputs(4, scale) for scale in probing.SCALES)]
    if not (all(trial.agrees(formula, trial.forward, *each) for each in calls) and trial.has_gradients(formula)):
        return False
    x, ids, weights = trial.inputs(4)
    with contextlib.suppress(*_MISFITS):  # the id that stands for another rank's expert is skipped, if it is taken
        if not trial.agrees(formula, trial.forward, x, ids.masked_fill(ids == 0, experts), weights):
            return False
    if has_implementations(trial.twin):
        batched = importlib.import_module("transformers.integrations.moe").batched_mm_experts_forward
        if not trial.agrees(formula, batched.__get__(trial.twin), x, ids, weights):
            raise Unreadable("its gate function has been replaced")
    if any(state.get(name, state) is not value for name, value in vars(trial.twin).items()):
        raise Unreadable("it changes its attributes")
    return True


def _search(module: Any, readings: Readings, calls: tuple[Call, ...]) -> Any:
    reason = _UNLIKE
    for layout, call in itertools.product(layouts(module), calls):
        trials = (_Trial(module, layout, readings, call, *sizes) for sizes in itertools.cycle(_SIZES))
        try:
            with torch.no_grad():
                formula, trial = _formula(trials), next(trials)
                if formula is None or not _confirmed(trial, formula):
                    continue
                ranks = ((2, 2), *(each for each in ((3, 2), (3, 3)) if trial.takes_ranks(formula, each)))
                tape, y = trial.tape(False, torch.bfloat16)
        except Unreadable as error:
            reason = str(error)
        except _MISFITS:
            continue
        else:
            if {y.dtype, *tape.dtypes} != {torch.bfloat16}:
                return "it computes in float32"
            return *layout[:5], layout.interleaved, layout.sizes[0], gates.Gate(formula, layout.has_up), call, ranks
    return reason


def find(module: torch.nn.Module, calls: tuple[Call, ...]) -> ExpertsForm | str:
    """The form of experts that are called in one of these ways, or why they have none."""
    for name, child in list(module.named_modules())[1:]:
        if is_watched(child):
            return f"its activation, {name}, has hooks"
    if (buffer := next(module.named_buffers(), None)) is not None:
        return f"it has a buffer, {buffer[0]}"
    try:
        readings = read(module)
    except Unreadable as error:
        return str(error)
    cls = stock_class(module)
    key = cls, cls.forward, calls, readings.key(), *((name, each.shape) for name, each in module.named_parameters())
    if key not in _found:
        with ThreadPoolExecutor(1) as thread:  # which has none of the caller's autocast, default device or other modes
            _found[key] = thread.submit(_search, module, readings, calls).result()
    return _found[key] if isinstance(_found[key], str) else ExpertsForm._make((*_found[key], readings))
