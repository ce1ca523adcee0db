"""Lost gradients: each floating input, alone, gets its right gradient, or backward raises and names the call."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from pantile.ops._registry import Case, Entry
from pantile.testing import accuracy, data
from pantile.testing.accuracy import Comparison
from pantile.testing.data import Tensor
from pantile.tools.verify.faults import Check, Machine

KIND = "lost gradients"
_REFUSALS = (RuntimeError, TypeError, ValueError)


def _outputs(entry: Entry, function: Callable[..., Any], case: Case, tensors: Mapping[str, Tensor]) -> list[Tensor]:
    """The floating ones. What is written is a copy that autograd knows of."""
    results = function(**{**tensors, **{name: tensors[name].clone() for name in entry.writes}}, **case.options)
    return [y for y in (results if isinstance(results, tuple | list) else [results]) if data.is_float(y)]


def _asking(entry: Entry, case: Case, name: str) -> Callable[..., Any] | None:
    """The operator, without the wrapper that detaches its constants. None if it does not take the case's tensors."""
    if name not in entry.constants:
        return entry.function
    function: Callable[..., Any] = inspect.unwrap(entry.function)
    return function if set(case.inputs) <= set(inspect.signature(function).parameters) else None


def _gradient(outputs: list[Tensor], incoming: Mapping[int, Tensor], leaf: Tensor) -> Tensor:
    """What a user would get, with zeros for whatever autograd does not reach."""
    torch = data.import_torch()
    followed = [at for at in incoming if outputs[at].requires_grad]
    given = [outputs[at] for at in followed], leaf, [incoming[at].to(outputs[at].dtype) for at in followed]
    (found,) = torch.autograd.grad(*given, retain_graph=True, allow_unused=True) if followed else (None,)
    return torch.zeros_like(leaf) if found is None else found


def _given_or_refused(case: Case, entry: Entry, machine: Machine) -> list[Comparison]:
    machine.torch()
    tensors, comparisons = data.make_inputs(case, machine.device), []
    wide = {name: data.widen(x) for name, x in tensors.items()}

    def follow(function: Callable[..., Any], given: Mapping[str, Tensor], name: str) -> tuple[list[Tensor], Tensor]:
        leaf = given[name].detach().requires_grad_()
        return _outputs(entry, function, case, {**given, name: leaf}), leaf

    for name in (name for name, x in tensors.items() if data.is_float(x)):
        if (function := _asking(entry, case, name)) is None:
            continue
        outputs, leaf = follow(function, tensors, name)
        if not all(y.requires_grad for y in outputs):
            raise AssertionError(f"an output is detached from {name}")
        incoming = dict(enumerate(accuracy.output_gradients({str(at): y for at, y in enumerate(outputs)})))
        # A call that has gradients is asked for them all at once. Of any other, some outputs may have one.
        for used in [incoming] if case.gradients else [{at: grad} for at, grad in incoming.items()]:
            try:
                ours = _gradient(outputs, used, leaf)
            except _REFUSALS as error:
                if case.gradients and name not in entry.constants:
                    raise
                if entry.name not in str(error) or "gradient" not in str(error):
                    raise AssertionError(f"the refusal of {name}'s gradient does not name the call: {error}") from error
                continue
            formulas = (follow(entry.baseline, given, name) for given in (wide, tensors))
            exact, plain = (_gradient(results, used, source) for results, source in formulas)
            comparisons.append(accuracy.compare(f"gradient of {name}", ours, exact, plain))
    return comparisons


def _tangents(case: Case, entry: Entry, machine: Machine) -> None:
    forward_ad, tensors = machine.torch().autograd.forward_ad, data.make_inputs(case, machine.device)
    for name in (name for name, x in tensors.items() if data.is_float(x) and name not in entry.constants):
        with forward_ad.dual_level():
            try:
                entry.function(**{**tensors, name: forward_ad.make_dual(tensors[name], tensors[name])}, **case.options)
            except NotImplementedError as error:
                if entry.name in str(error):
                    continue
        raise AssertionError(f"a tangent of {name} was not refused by name")


def checks(entry: Entry) -> Iterator[Check]:
    """The accuracy checks hold the cases that have gradients to them, so of those one is enough here."""
    usual, seen = entry.shaped(entry.tile[0] + 1, entry.tile[1] + 8), set()
    for case in (usual, *(case for case in entry.cases if not case.gradients)):
        form = (case.gradients, *case.inputs, *(key for key in case.options if key == "quantize"))
        if form not in seen:
            seen.add(form)
            name = "each input alone" if case is usual else f"each input alone, {case.name}"
            yield Check(KIND, name, partial(_given_or_refused, case))
    yield Check(KIND, "forward mode", partial(_tangents, usual))
