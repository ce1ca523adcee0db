"""A call to profile: an operator's or a user's, with the inputs to make for it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pantile.ops._registry import Benchmark, Entry
from pantile.runtime.inspection import record_call
from pantile.runtime.spec import TensorSpec
from pantile.targets import Target
from pantile.testing import data
from pantile.tools.profile import launches
from pantile.tools.profile.launches import Launch


@dataclass(frozen=True)
class Subject:
    """`function` takes the benchmark's inputs and options by name. Its FLOPs and bytes are 0 unless they are known.

    Attributes:
        peers: Those of an operator's `entry` to race.
        formulas: A user's peers.
        zeros: Integer inputs that hold zeros, as only their shapes were given.
    """

    name: str
    function: Callable[..., Any]
    benchmark: Benchmark
    entry: Entry | None = None
    peers: Sequence[str] = ()
    formulas: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    zeros: Sequence[str] = ()

    @property
    def label(self) -> str:
        case = self.benchmark.case
        shapes = [f"{name} {list(x.shape)}" + (f" {x.dtype}" if x.dtype else "") for name, x in case.specs.items()]
        options = [f"{key}={getattr(value, '__name__', value)}" for key, value in case.options.items()]
        return f"{self.name}({', '.join(shapes + options)}), {case.dtype}" + ", with backward" * self.benchmark.backward

    def recorded(self, target: Target) -> list[Launch]:
        """Its launches, from its host code alone."""
        case, specs = self.benchmark.case, {}
        for name, x in case.specs.items():
            last = sum(case.specs[part].shape[-1] for part in case.fused) if name in case.fused else None
            strides = data.dense_strides(x.shape if last is None else (*x.shape[:-1], last), x.order)
            specs[name] = TensorSpec(x.shape, x.dtype or case.dtype, strides)
        try:
            plan = record_call(self.function, (), {**specs, **case.options}, target, self.benchmark.backward)
        except (AttributeError, TypeError) as error:
            if self.entry is not None or "Array" not in str(error):
                raise
            advice = "so it may only call kernels and operators: profile a script that calls it"
            raise ValueError(f"with no GPU, {self.name} gets arrays that have no data ({error}), {advice}") from error
        if self.benchmark.backward and not plan.incoming:
            raise ValueError(f"{self.name} has no gradient, so --backward does not apply")

        def given(name: str) -> Any:
            if name not in specs:
                return None
            return data.random(case.specs[name], specs[name].dtype, None, [*specs].index(name))

        return launches.of_plan(plan, given)

    def tensors(self, device: str) -> tuple[list[Any], dict[str, Any]]:
        """PyTorch's tensors for the outputs' gradients, and for the inputs."""
        inputs = data.make_inputs(self.benchmark.case, device)
        if not self.benchmark.backward:
            return [], inputs
        leaves = {name: x.detach().requires_grad_(x.is_floating_point()) for name, x in inputs.items()}
        result = self.function(**leaves, **self.benchmark.case.options)
        outputs = result if isinstance(result, tuple | list) else [result]
        if not all(getattr(output, "requires_grad", False) for output in outputs):
            raise ValueError(f"an output of {self.name} has no gradient, so --backward does not apply")
        return [data.import_torch().randn_like(output) for output in outputs], inputs

    def ready(self, device: str) -> Callable[[], object]:
        """The whole job, on PyTorch's tensors."""
        from pantile.tools.bench.cases import as_job

        gradients, inputs = self.tensors(device)
        return lambda: as_job(self.function, self.benchmark)(*gradients, **inputs)
