"""The accuracy rule: against float64, at most twice the error of the plain formula in the same dtype, plus one step."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

from pantile.ir import dtypes
from pantile.ops._registry import Entry, Function, Input
from pantile.testing import data, draws
from pantile.testing.data import Tensor

Layout = Callable[[Tensor], Tensor]
_FINFO: Callable[[Any], Any] = ml_dtypes.finfo
_PIECE = 1 << 24  # elements that are compared at a time, since that takes several copies in float64


@dataclass(frozen=True)
class Comparison:
    """The largest error in one output or gradient, and the most that the accuracy rule allows."""

    name: str
    error: float
    bound: float

    @property
    def passed(self) -> bool:
        return self.error <= self.bound

    def __str__(self) -> str:
        return f"{self.name}: error {self.error:.3g}, bound {self.bound:.3g}"


def _wide(x: Tensor, like: Tensor, dtype: str = "float64") -> Tensor:
    """x in a 64-bit dtype, as the kind of tensor that `like` is."""
    wide = data.cast(x, dtype)
    if data.is_torch(like):
        return data.import_torch().as_tensor(wide, device=like.device)
    return data.to_numpy(wide)


def _largest(x: Tensor, where: Tensor) -> float:
    module = data.import_torch() if data.is_torch(x) else np
    return float(module.where(where, abs(x), 0.0).max()) if math.prod(x.shape) else 0.0


def _same(a: Tensor, b: Tensor) -> Tensor:
    return (a == b) | ((a != a) & (b != b))


def compare(name: str, actual: Tensor, exact: Tensor, plain: Tensor | None = None) -> Comparison:
    """Holds `actual` to the rule. Without `plain`, the plain result is taken to be `exact`, correctly rounded.

    Integers must be equal. So must NaN and infinities, once `exact` is rounded to the dtype.
    """
    if tuple(actual.shape) != tuple(np.shape(exact)):
        raise AssertionError(f"{name} has shape {list(actual.shape)}, expected {list(np.shape(exact))}")
    dtype, pieces = data.dtype_name(actual), [[actual, exact, plain]]
    if (count := math.prod(actual.shape)) > _PIECE:
        flat = [None if x is None else x.reshape(-1) for x in (actual, exact, plain)]
        pieces = [[None if x is None else x[at : at + _PIECE] for x in flat] for at in range(0, count, _PIECE)]
    with np.errstate(all="ignore"):
        error, plain_error, largest = map(max, zip(*(_extremes(*piece) for piece in pieces), strict=True))
    if not data.is_float(actual):
        return Comparison(name, error, 0.0)
    info = _FINFO(data.numpy_dtype(dtype))
    return Comparison(name, error, 2 * plain_error + float(info.eps) * max(largest, float(info.smallest_normal)))


def _extremes(actual: Tensor, exact: Tensor, plain: Tensor | None) -> tuple[float, float, float]:
    """Our largest error, the plain result's, and the largest true value."""
    ours, truth = _wide(actual, actual), _wide(exact, actual)
    if not data.is_float(actual):
        unequal = _wide(actual, actual, "int64") != _wide(exact, actual, "int64")  # float64 drops low bits
        return max(_largest(ours - truth, ours != truth), float(unequal.any())), 0.0, 0.0
    rounded = _wide(data.cast(truth, data.dtype_name(actual)), actual)
    finite = abs(rounded) < math.inf
    error = _largest(ours - truth, finite)
    if math.isnan(error) or not bool((finite | _same(ours, rounded)).all()):
        error = math.inf
    theirs = rounded if plain is None else _wide(plain, actual)
    return error, _largest(theirs - truth, finite & (abs(theirs) < math.inf)), _largest(truth, finite)


def _named(result: Any) -> dict[str, Tensor]:
    if isinstance(result, tuple | list):
        return {f"output {number}": value for number, value in enumerate(result)}
    return {"output": result}


def _compare_all(
    ours: Mapping[str, Tensor], exact: Mapping[str, Tensor], plain: Mapping[str, Tensor]
) -> list[Comparison]:
    if list(ours) != list(exact):
        raise AssertionError(f"the results are {list(ours)}, expected {list(exact)}")
    return [compare(name, ours[name], exact[name], plain.get(name)) for name in ours]


def _require(comparisons: Sequence[Comparison]) -> None:
    failed = [str(comparison) for comparison in comparisons if not comparison.passed]
    if failed:
        raise AssertionError("outside the accuracy rule: " + "; ".join(failed))


def output_gradients(outputs: Mapping[str, Tensor], layout: Layout | None = None, draw: int = 0) -> list[Tensor]:
    """A random gradient for each output, the same every time for one `draw`."""
    first = (1 + draw) << 20
    made = [
        data.random(Input(tuple(y.shape)), dtypes.BY_NAME[data.dtype_name(y)], data.device_of(y), first + number)
        for number, y in enumerate(outputs.values())
    ]
    return [layout(gradient) if layout else gradient for gradient in made]


def _drawn_once(kept: list[Tensor], layout: Layout | None, draw: int, outputs: Mapping[str, Tensor]) -> list[Tensor]:
    """Every formula gets the gradients that were drawn for the first."""
    kept[:] = kept or output_gradients(outputs, layout, draw)
    return kept


def evaluate(
    function: Function,
    tensors: Mapping[str, Tensor],
    options: Mapping[str, Any],
    gradients: Callable[[Mapping[str, Tensor]], Sequence[Tensor]] | None = None,
) -> dict[str, Tensor]:
    """The outputs by name. With `gradients`, which gives those of the outputs, also those of the floating inputs."""
    wanted = [name for name, x in tensors.items() if gradients and data.is_torch(x) and data.is_float(x)]
    if not (gradients and wanted):
        return _named(function(**tensors, **options))
    torch = data.import_torch()
    leaves = {name: tensors[name].detach().requires_grad_() for name in wanted}
    with torch.enable_grad():
        outputs = _named(function(**{**tensors, **leaves}, **options))
        given = [(y, g) for g, y in zip(gradients(outputs), outputs.values(), strict=True) if data.is_float(y)]
        if given and not any(y.requires_grad for y, _ in given):
            raise TypeError(f"{', '.join(leaves)} must not require a gradient, since the function gives none")
        incoming = [g.to(y.dtype) for y, g in given]
        found = torch.autograd.grad([y for y, _ in given], list(leaves.values()), incoming, allow_unused=True)
    # A gradient may be missing only if the reference lacks it too, since their names are compared.
    named = {f"gradient of {name}": g for name, g in zip(wanted, found, strict=True) if g is not None}
    return {name: y.detach() for name, y in outputs.items()} | named


def on_copies(entry: Entry) -> Function:
    """The operator, given a copy of each input that it writes."""

    def call(**arguments: Any) -> Any:
        return entry.function(**arguments | {name: data.clone(arguments[name]) for name in entry.writes})

    return call


def _numpy_reference(entry: Entry, tensors: Mapping[str, Tensor], options: Mapping[str, Any], dtype: str) -> Any:
    if dtype == "float64" or not entry.rounds:
        tensors = {name: data.widen(x, dtype) for name, x in tensors.items()}
    with np.errstate(all="ignore"):
        return _named(entry.reference(**tensors, **options))


def measure(
    entry: Entry,
    tensors: Mapping[str, Tensor],
    options: Mapping[str, Any],
    backward: bool = False,
    layout: Layout | None = None,
) -> list[Comparison]:
    """Calls the operator and holds its outputs, and with `backward` its gradients, to the rule.

    `layout` rearranges the outputs' gradients in memory. NumPy arrays have no gradients, and their plain result
    is the formula in float32, rounded to the output's dtype.
    """
    given: list[Tensor] = []
    gradients = partial(_drawn_once, given, layout, 0) if backward else None
    dense = {name: data.clone(x) for name, x in tensors.items()}
    ours = evaluate(on_copies(entry), tensors, options, gradients)
    for name, x in tensors.items():
        if not data.same_bits(x, dense[name]):
            raise AssertionError(f"the input {name} was written")
    if entry.draws:
        formula = entry.baseline if data.is_torch(ours["output"]) else entry.reference
        with np.errstate(all="ignore"):
            probabilities = formula(**{name: data.widen(x) for name, x in dense.items()}, **options)
        return [Comparison(*found) for found in draws.judge(ours["output"], probabilities)]
    if not all(data.is_torch(x) for x in tensors.values()):
        exact = _numpy_reference(entry, dense, options, "float64")
        single = _numpy_reference(entry, dense, options, "float32")
        plain = {name: data.cast(single[name], data.dtype_name(y)) for name, y in ours.items() if name in single}
        return _compare_all(*(entry.decode(results, options) for results in (ours, exact, plain)))
    given[:] = [g.contiguous() for g in given]  # the layout tests us, and cuBLAS faults on a stride of 2^30
    wide = {name: data.widen(x) for name, x in dense.items()}
    exact = evaluate(entry.baseline, wide, options, gradients)
    plain = evaluate(entry.baseline, dense, options, gradients)
    for name, y in ours.items():
        if name in plain and (not data.is_torch(y) or (y.dtype, y.device) != (plain[name].dtype, plain[name].device)):
            raise AssertionError(
                f"{name} is {y.dtype} on {y.device}, expected {plain[name].dtype} on {plain[name].device}"
            )
    return _compare_all(*(entry.decode(results, options) for results in (ours, exact, plain)))


def assert_close(actual: Any, expected: Any, *, baseline: Any = None) -> None:
    """Raises AssertionError unless `actual` meets the accuracy rule. Each argument is a tensor or a tuple of them.

    The largest error may be twice the largest error of `baseline`, plus one rounding step of `actual`'s dtype at
    the largest expected value. Shapes, integers, NaN and infinities must be equal.

    Args:
        actual: The result under test.
        expected: The true result, best computed in float64.
        baseline: What plain code gives in `actual`'s dtype. By default, `expected` rounded to that dtype.
    """
    _require(_compare_all(_named(actual), _named(expected), {} if baseline is None else _named(baseline)))


def check(kernel: Function, reference: Function, *arguments: Any, **options: Any) -> list[Comparison]:
    """Calls `kernel` and holds it to the accuracy rule. Returns each error beside its bound, or raises AssertionError.

    `reference` takes the same arguments. It is run once with floating tensors in float64, for the true result, and
    once with them as they are, for the plain one (narrow NumPy arrays are summed badly, so they go in as float32).
    Gradients are checked for positional tensors that require them.
    """
    comparisons = errors(kernel, reference, arguments, options)
    _require(comparisons)
    return comparisons


def errors(
    kernel: Function, reference: Function, arguments: Sequence[Any], options: Mapping[str, Any], draw: int = 0
) -> list[Comparison]:
    """What `check` finds, whether or not it is within the rule. `draw` chooses the outputs' gradients."""
    tracked = {f"argument {n}": x for n, x in enumerate(arguments) if data.is_torch(x) and x.requires_grad}
    gradients = partial(_drawn_once, [], None, draw)

    def run(function: Function, convert: Callable[[Any], Any]) -> dict[str, Tensor]:
        def call(**leaves: Tensor) -> Any:
            positional = [
                leaves[name] if (name := f"argument {n}") in leaves else convert(x) for n, x in enumerate(arguments)
            ]
            return function(*positional, **{name: convert(x) for name, x in options.items()})

        return evaluate(call, {name: convert(x) for name, x in tracked.items()}, {}, gradients)

    def plainly(x: Any) -> Any:
        if not data.is_tensor(x):
            return x
        return data.widen(x, "float32") if not data.is_torch(x) and data.is_float(x) else data.clone(x)

    # The references go first and get copies, since a kernel may write to its inputs.
    plain = {name: data.clone(y) for name, y in run(reference, plainly).items()}
    exact = run(reference, lambda x: data.widen(x) if data.is_tensor(x) and data.is_float(x) else plainly(x))
    ours = run(kernel, lambda x: x)
    rounded = {name: data.cast(plain[name], data.dtype_name(y)) for name, y in ours.items() if name in plain}
    return _compare_all(ours, exact, rounded)
