"""The JAX primitive behind every call. It holds host code, which is recorded once the platform is known."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir, partial_eval
from jax.interpreters.batching import primitive_batchers

from pantile.backends.simulation import Simulation
from pantile.frameworks.jax import batching, checkpoint, lowering, tpu
from pantile.frameworks.jax.values import carrier, varying_together
from pantile.runtime.array import Array, Memory
from pantile.runtime.batching import record_batched
from pantile.runtime.recorder import Plan, record
from pantile.runtime.spec import TensorSpec, row_major
from pantile.runtime.tables import remember
from pantile.targets import Target

_LIMIT = 4096


@dataclass(eq=False, repr=False)
class Job:
    """Host code with the specs of its arguments. It is the primitive's one parameter, and is compared by identity.

    Attributes:
        code: Gives a flat list of Arrays like `results`. Each is a whole allocation, or a whole argument in `written`.
        simulated: The simulation that was active when the call was traced.
        underivable: Why it has no derivative, to follow its owner's name.
        stacked: Gives the job that does so many of this one at once along first axes, if there is one.
    """

    owner: str
    names: Sequence[str]
    specs: Sequence[TensorSpec | None]
    results: Sequence[TensorSpec]
    code: Callable[[list[Array | None]], Sequence[Array | None]]
    simulated: Simulation | None
    underivable: str
    written: Sequence[int] = ()
    stacked: Callable[[int], Job | None] = lambda count: None
    _checks: list[Callable[[], bool]] = field(default_factory=list)
    _batches: dict[Hashable, Job] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.carriers = [carrier(spec) for spec in self.results]

    def __repr__(self) -> str:
        return self.owner

    def __call__(self, *operands: Any) -> list[Any]:
        """The results, given the arguments that are present."""
        return list(_CALL.bind(*varying_together(operands), job=self)) if self.results else []

    @functools.cached_property
    def compiled(self) -> Callable[..., Any]:
        def call(*operands: Any) -> Any:
            return _CALL.bind(*operands, job=self)

        call.__name__ = self.owner.replace(" ", "_")
        return jax.jit(call)

    def batched(self, count: int, mapped: tuple[bool, ...]) -> Job:
        """The job for `count` examples, which lie along a new first axis of its results and the `mapped` arguments."""

        def larger(spec: TensorSpec) -> TensorSpec:
            return TensorSpec((count, *spec.shape), spec.dtype)

        def code(arrays: list[Array | None]) -> Sequence[Array | None]:
            wholes = [x.expand(count, *x.shape) if x and not own else x for x, own in zip(arrays, mapped, strict=True)]
            return record_batched(self.code, wholes)

        def make() -> Job:
            specs = [larger(spec) if spec and own else spec for spec, own in zip(self.specs, mapped, strict=True)]
            results = [*map(larger, self.results)]
            return Job(self.owner, self.names, specs, results, code, self.simulated, self.underivable, self.written)

        return find_job(self._batches, (count, mapped), make)

    def arguments(self) -> list[Array | None]:
        """XLA's buffers are dense, row-major and aligned."""
        return [
            Memory(spec.dtype, spec.shape, row_major(spec.shape), position, name).whole() if spec else None
            for position, (name, spec) in enumerate(zip(self.names, self.specs, strict=True))
        ]

    def spread(self, operands: Sequence[Any]) -> list[Any]:
        """The operands by position, with None for the arguments that are absent."""
        given = iter(operands)
        return [spec and next(given) for spec in self.specs]

    def record(self, target: Target | None) -> Plan:
        plan = record(self.code, self.arguments(), target)
        for memory in plan.written:
            if memory.position is not None and memory.position not in self.written:
                raise RuntimeError(f"{self.owner}: an operator must not write its input {memory.name}")
        self._checks += [check for check in plan.checks if check not in self._checks]
        return plan

    def is_current(self) -> bool:
        """Whether all that its kernels read is as it was when they were lowered."""
        return all(check() for check in self._checks)


def find_job(table: dict[Hashable, Job], key: Hashable, make: Callable[[], Job]) -> Job:
    """The same job for the same call, so that JAX's own caches find what they compiled for it."""
    job = table.get(key)
    return job if job is not None and job.is_current() else remember(table, key, make(), _LIMIT)


def _eagerly(*operands: Any, job: Job) -> Any:
    with jax.disable_jit(False):
        return job.compiled(*operands)


def _types(*operands: Any, job: Job) -> list[Any]:
    """The results are not sharded, and inside `shard_map` they vary over the axes that the operands do."""
    if not operands:
        return [jax.core.ShapedArray(*each) for each in job.carriers]
    like = operands[0]
    whole = like.sharding.update(spec=())
    return [like.update(shape=shape, dtype=dtype, weak_type=False, sharding=whole) for shape, dtype in job.carriers]


def _derivative(primals: Sequence[Any], tangents: Sequence[Any], *, job: Job) -> tuple[list[Any], list[Any]]:
    if any(spec.dtype.is_float for spec in job.results):
        raise NotImplementedError(f"pantile's {job.owner} {job.underivable}")
    results = job(*primals)
    return results, [np.zeros(result.shape, jax.dtypes.float0) for result in results]


_CALL: Any = Primitive("pantile")
_CALL.multiple_results = True
_CALL.def_impl(_eagerly)
_CALL.def_effectful_abstract_eval(lambda *operands, job: (_types(*operands, job=job), tpu.effects_of(job)))
ad.primitive_jvps[_CALL] = _derivative
primitive_batchers[_CALL] = batching.rule
partial_eval.partial_eval_jaxpr_custom_rules[_CALL] = checkpoint.rule
for _platform, _rule in lowering.RULES.items():
    mlir.register_lowering(_CALL, _rule, _platform)
