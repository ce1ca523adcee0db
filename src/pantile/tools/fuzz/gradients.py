"""Holds the derived gradients of a `formulas` kernel to the accuracy rule, against PyTorch's autograd in float64."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pantile.backends.simulation import Simulation, entered
from pantile.runtime.compiled import build as compile_all
from pantile.runtime.inspection import observe
from pantile.targets import TARGETS
from pantile.testing import accuracy, data
from pantile.tools.fuzz.formulas import MARK
from pantile.tools.fuzz.running import GPU, Outcome, Trial, classified

INTERPRETER = "cpu"

_MOST_DRAWS = 32


def _moved(x: Any, by: int, axis: int) -> Any:
    """x at each position plus `by`, or 0 outside it."""
    return _taken(x, data.import_torch().arange(x.shape[axis]) + by, axis)


def _taken(x: Any, index: Any, axis: int) -> Any:
    inside = (index >= 0) & (index < x.shape[axis])
    return x.index_select(axis, index * inside).masked_fill(~inside.reshape(-1, *[1] * (-1 - axis)), 0)


def _scattered(x: Any, rows: Any, count: int) -> Any:
    """The sums of the rows that have each number, over the batch too."""
    hits = data.import_torch().arange(count)[:, None] == rows
    return (hits.to(x.dtype) @ x).reshape(-1, count, x.shape[-1]).sum(0)


class GradientTrial(Trial):
    """Some inputs and outputs are left without a gradient. A simulated run is interpreted first."""

    def run(self, target: str, *, build: bool = False) -> Outcome:
        for place in (target,) if target in (GPU, INTERPRETER) else (INTERPRETER, target):
            try:
                failed = self._failures(place, build)
            except Exception as error:
                return classified(target, error)
            if failed:
                return Outcome(target, "failed", "outside the accuracy rule", f"on {place}: {'; '.join(failed)}")
        return Outcome(target, "agreed", compiled=build and target != GPU)

    def _failures(self, place: str, build: bool) -> list[str]:
        """The plain error of a few elements can be small by luck, so a miss is judged again with more data added."""
        torch, device = data.import_torch(), self.device if place == GPU else "cpu"
        pool: list[tuple[dict[str, Any], ...]] = []
        for draw in range(_MOST_DRAWS):
            inputs = self._inputs(draw)
            exact = self._gradients(self._formula, {name: data.widen(x) for name, x in inputs.items()}, draw)
            plain = self._gradients(self._formula, inputs, draw)
            with self._simulation(place), observe() as launches:
                ours = self._gradients(self._launch, {name: x.to(device) for name, x in inputs.items()}, draw)
            if build and place in TARGETS:
                compile_all(launches)
            pool.append((ours, exact, plain))
            stacks = {name: [torch.stack([x[name] for x in side]) for side in zip(*pool, strict=True)] for name in ours}
            found = [accuracy.compare(f"gradient of {name}", *sides) for name, sides in stacks.items()]
            if all(each.passed for each in found):
                break
        return [str(each) for each in found if not each.passed]

    def _simulation(self, place: str) -> contextlib.AbstractContextManager[Any]:
        return entered(Simulation(TARGETS[place], self.case.seed)) if place in TARGETS else contextlib.nullcontext()

    def _inputs(self, draw: int) -> dict[str, Any]:
        """Normal numbers, in each tensor's layout."""
        torch, case, inputs = data.import_torch(), self.case, {}
        generator, placed = torch.Generator().manual_seed(case.seed * _MOST_DRAWS + draw), case.place()
        for tensor in (each for each in case.tensors if each.role == "input"):
            own = placed[tensor.name]
            x = own.view(torch.from_numpy(own.buffer.view("u1")).view(getattr(torch, tensor.dtype.name)))
            inputs[tensor.name] = x.copy_(torch.randn(x.shape, generator=generator)) if x.is_floating_point() else x
        return inputs

    def _launch(self, inputs: Mapping[str, Any]) -> Sequence[Any]:
        outputs = self._kernel(*inputs.values(), *self.case.scalars.values())
        return outputs if isinstance(outputs, tuple) else [outputs]

    def _formula(self, inputs: Mapping[str, Any]) -> Sequence[Any]:
        torch, case = data.import_torch(), self.case
        rows, columns = case.sizes["m"], case.sizes["n"]
        names = {"torch": torch, "moved": _moved, "taken": _taken, "scattered": _scattered, **inputs, **case.scalars}
        names |= {"I": torch.arange(rows)[:, None], "J": torch.arange(columns), "N": columns, "K": case.sizes["k"]}
        names["ZEROS"] = inputs["x"].new_zeros(rows, columns)
        exec("\n".join(line.partition(MARK)[2] for line in case.body), names)
        return [names[tensor.name] for tensor in case.tensors if tensor.role == "output"]

    def _gradients(
        self, function: Callable[..., Sequence[Any]], inputs: Mapping[str, Any], draw: int
    ) -> dict[str, Any]:
        torch, choices = data.import_torch(), random.Random(self.case.seed)
        floats = [name for name, x in inputs.items() if x.is_floating_point()]
        leaves = {x: inputs[x].detach().requires_grad_() for x in floats if x == "x" or choices.random() < 0.8}
        outputs = function({**inputs, **leaves})[choices.choice([0, 0, -1]) :]
        generator = torch.Generator().manual_seed(-1 - draw)
        incoming = [torch.randn(y.shape, generator=generator).bfloat16().to(y) for y in outputs]
        found = torch.autograd.grad(outputs, [*leaves.values()], incoming, materialize_grads=True)
        return {name: gradient.cpu() for name, gradient in zip(leaves, found, strict=True)}
