"""The backward pass of a bare kernel, as host code: it launches the kernels that `language.autodiff` derives.

`given`, `scalars`, `dtypes` and `constants` are what `Recordable._record` takes, and `wanted` names the inputs and
bound tensors that need a gradient.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from pantile.ir.dtypes import DType, float4_e2m1fn_x2, float32, int32, int64
from pantile.ir.errors import CompileError
from pantile.ir.schedule import Schedule
from pantile.language import source
from pantile.language.autodiff import programs
from pantile.language.autodiff.activity import NotDerivable
from pantile.language.autodiff.derivation import Derivation
from pantile.language.autodiff.passes import Launch, Passes, Sum
from pantile.language.autodiff.recipe import PARTS, Flattened, Recipe, Site, Target, incoming, peaks_of, tags_of
from pantile.language.context import setting
from pantile.runtime import derived, partials
from pantile.runtime.array import Array, empty, zeros
from pantile.runtime.derived import Argument
from pantile.runtime.learning import from_fixed_point
from pantile.runtime.movement import copy
from pantile.runtime.probes import Probes
from pantile.runtime.recorder import Plan, current, recording
from pantile.runtime.steps import Recordable

Given = Mapping[str, Any]


def saved_specs(
    kernel: Recordable, given: Given, dtypes: dict[str, DType], constants: dict[str, Any], wanted: Collection[str]
) -> list[tuple[tuple[str, ...], DType]]:
    """The dimensions and the dtype of each array that `record_forward` saves. `given` may hold `TensorSpec`s."""
    probes = Probes(kernel, given, {}, dtypes, constants)
    return [(each.saved.dims, each.saved.dtype) for each in probes.worth_saving(wanted)]


def record_forward(
    kernel: Recordable,
    given: dict[str, Array | None],
    scalars: dict[str, Any],
    dtypes: dict[str, DType],
    constants: dict[str, Any],
    wanted: Collection[str],
) -> tuple[list[Array | None], list[Array]]:
    """Launches the kernel. Gives its outputs, and the results of loops that its backward pass would compute again."""
    plan, probes = current(), Probes(kernel, given, scalars, dtypes, constants)
    if not (results := probes.worth_saving(wanted)):
        return kernel._record(plan, given, scalars, dtypes, constants)[1], []
    call, definition = probes.call, kernel._definition
    outputs: dict[str, Array] = {}
    for operand in (operand for operand in definition.outputs if operand.name in call.params):
        array = given[operand.name] or (zeros if operand.zeroed else empty)(*probes.binding.specs[operand.name])
        if operand.zeroed and given[operand.name]:
            kernel._clear(plan, array)
        outputs[operand.name] = array
    with setting(recording, Plan(plan.target)) as trial:  # which makes every check, and gives the tuned schedule
        schedule = kernel._record(trial, {**given, **outputs}, scalars, dtypes, constants)[0].schedule
    for check in trial.checks:
        plan.depend_on(check)
    written = {name: array for name, array in (call.arrays | outputs).items() if call.params[name].writable}
    arguments = {name: Argument(array, call.params[name].dims, True) for name, array in written.items()}
    saved = {each.name: Argument(_allocate(each, call.sizes), each.saved.dims, True) for each in results}

    def build(forward: Any, tensors: Any) -> Any:
        return programs.saving(forward, results, tensors)

    recipe = Recipe(frozenset(), frozenset())
    launch = functools.partial(derived.launch, call, "saving", tuple(results), recipe, build, arguments | saved)
    try:
        launch(schedule)
    except CompileError:  # with its stores it is another program, which may not allow the same split
        launch(Schedule(tile=schedule.tile))
    return [outputs.get(operand.name) for operand in definition.outputs], [each.array for each in saved.values()]


def record_backward(
    kernel: Recordable,
    given: Given,
    gradients: Mapping[str, Array | None],
    scalars: dict[str, Any],
    dtypes: dict[str, DType],
    constants: dict[str, Any],
    wanted: Collection[str],
    saved: Sequence[Array] = (),
    deterministic: bool = False,
) -> dict[str, Array | None]:
    """The gradient of each wanted tensor, which may be one of `gradients` itself.

    Args:
        given: An output may be a `TensorSpec`.
        gradients: Those of the outputs. One that is missing or None is zero.
        saved: What `record_forward` gave for the same `wanted`. Without it, loops are run again.
        deterministic: Whether gathers' gradients are summed in fixed point, and not with float32 atomics.
    """
    probes = Probes(kernel, given, scalars, dtypes, constants)
    seeds = {name: x for name, x in gradients.items() if x is not None and x.dtype.is_float}
    with _blaming(kernel):
        for name in (*wanted, *(name for name, x in gradients.items() if x is not None)):
            if probes.call.params[name].dtype is float4_e2m1fn_x2:
                raise NotDerivable(f"{name} holds pairs of FP4", source.locate(kernel._definition.function))
        derivation = probes.derivation(wanted, seeds.keys())
        known = {each.saved: x for each, x in zip(probes.worth_saving(wanted), saved, strict=True)} if saved else {}
        known = known if derivation.recipe.pinned == probes.pinned else {}
        found = _Backward(probes, derivation, seeds, known, deterministic).run()
    return {
        name: found[name].reshape(given[name].shape) if name in found else _zeros_like(given[name]) for name in wanted
    }


def record_both_passes(
    kernel: Recordable,
    given: dict[str, Array | None],
    scalars: dict[str, Any],
    dtypes: dict[str, DType],
    constants: dict[str, Any],
) -> list[Array | None]:
    """For a plan that is only looked at: the kernel, and every floating input's gradient if that can be derived."""
    plan, definition = current(), kernel._definition
    names = [operand.name for operand in definition.outputs]
    wanted = [name for name, x in given.items() if name not in names and x is not None and x.dtype.is_float]
    plan.backward = False  # the derived kernels have no backward pass of their own
    outputs, saved = record_forward(kernel, given, scalars, dtypes, constants, wanted)
    made = dict(zip(names, outputs, strict=True)) | {x.name: given[x.name] for x in definition.inputs if x.written}
    gradients = {name: empty(y.shape, y.dtype) for name, y in made.items() if y is not None and y.dtype.is_float}
    if wanted and gradients:
        with suppress(CompileError):
            found = record_backward(kernel, given, gradients, scalars, dtypes, constants, wanted, saved)
            plan.incoming += gradients.values()
            plan.gradients += found.values()
    plan.backward = True
    return outputs


def _zeros_like(array: Array) -> Array | None:
    return zeros(array.shape, array.dtype) if array.dtype.is_float else None


@contextmanager
def _blaming(kernel: Recordable) -> Iterator[None]:
    try:
        yield
    except CompileError as problem:
        what = "has no derived gradient" if isinstance(problem, NotDerivable) else "has a gradient that cannot compile"
        way_out = "Write its backward pass with pantile.host.Operator, or detach its inputs"
        raise CompileError(f"{kernel.name} {what}: {problem.message}. {way_out}", problem.location) from None


def _shape(dims: Sequence[str], sizes: Mapping[str, int]) -> list[int]:
    return [int(dim) if dim.isdigit() else sizes[dim] for dim in dims]


def _allocate(result: Flattened, sizes: Mapping[str, int]) -> Array:
    return empty(_shape(result.saved.dims, sizes), result.saved.dtype)


class _Backward:
    """The launches of one backward pass."""

    def __init__(
        self,
        probes: Probes,
        derivation: Derivation,
        seeds: Mapping[str, Array],
        known: Mapping[Any, Array],
        deterministic: bool,
    ) -> None:
        target = current().target
        self._probes, self._call, self._derivation, self._recipe = probes, probes.call, derivation, derivation.recipe
        self._passes: Passes = derivation.passes(target.multiprocessors if target else 1, deterministic)
        self._flattened = {each.name: each for each in self._recipe.flattened}
        self._seeds, self._known = dict(seeds), known
        self._readable = {incoming(name): Argument(x, self._call.params[name].dims) for name, x in seeds.items()}
        self._buffers: dict[str, Array] = {}
        self._peaks: dict[str, Array] = {}
        self._finished: dict[str, Array] = {}
        self._tilings: dict[tuple[Site, ...], Schedule] = {}  # both passes of a fixed-point sum need one

    def run(self) -> dict[str, Array]:
        launches = self._passes.launches
        reads = [self._probes.reads(self._derivation, each.plan) for each in launches]
        if self._derivation.forward.traced.program.blocks(self._call.sizes):
            self._tag()
            self._restore([each for name, each in self._flattened.items() if any(name in x for x in reads)])
            for name in (name for name, total in self._passes.sums.items() if total.same_as):
                self._finish(name)
            last = {target.site.tensor: each for each in launches for target in each.plan.targets}
            for each, names in zip(launches, reads, strict=True):
                self._launch(each, names)
                for name in (name for name, own in last.items() if own is each):
                    self._finish(name)
        return self._finished

    def _derive(
        self, role: str, key: Any, build: Any, arguments: Mapping[str, Argument], schedule: Schedule | None = None
    ) -> Schedule:
        return derived.launch(self._call, role, key, self._recipe, build, arguments, schedule)

    def _tag(self) -> None:
        recipe, params = self._recipe, self._call.params
        if names := sorted({site.tensor for site, _ in recipe.tagged}):
            tags = {tags_of(x): Argument(zeros(self._seeds[x].shape, int64), params[x].dims, True) for x in names}
            self._derive("tags", None, lambda forward, tensors: programs.tagging(forward, recipe, tensors), tags)
            self._readable.update((name, each._replace(written=False)) for name, each in tags.items())

    def _restore(self, results: Sequence[Flattened]) -> None:
        """Runs again the loops whose results are needed and were not saved."""
        recipe, missing = self._recipe, tuple(each for each in results if each.saved not in self._known)
        for each in results:
            array = self._known.get(each.saved) or _allocate(each, self._call.sizes)
            self._readable[each.name] = Argument(array, each.saved.dims)
        if missing:
            arguments = {each.name: self._readable[each.name]._replace(written=True) for each in missing}
            self._derive(
                "again", missing, lambda forward, x: programs.recomputing(forward, recipe, missing, x), arguments
            )

    def _dtype(self, name: str) -> DType:
        if name in self._flattened:
            return self._flattened[name].factors or float32
        return self._call.params[name].dtype

    def _buffer(self, name: str) -> Array:
        """What the passes write a tensor's gradient to."""
        if name not in self._buffers:
            total = self._passes.sums[name]
            shape = _shape(total.dims, self._call.sizes)
            dtype = int64 if total.fixed else float32 if total.wide or total.rows else self._dtype(name)
            allocate = zeros if total.zeroed else empty
            self._buffers[name] = allocate([total.rows, *shape] if total.rows else shape, dtype)
            if total.fixed:
                self._peaks[name] = zeros(shape, int32)
        return self._buffers[name]

    def _target(self, target: Target, parts: int) -> dict[str, Argument]:
        name, grid = target.site.tensor, self._derivation.flat.program.grid
        total, buffer = self._passes.sums[name], self._buffer(name)
        if target.parted:
            extra = tuple(grid[number].dim for number in target.extra)
            leading = [parts, *_shape(extra, self._call.sizes)]
            view = buffer[: math.prod(leading)].reshape(*leading, *buffer.shape[1:])
            return {target.tensor: Argument(view, (PARTS, *extra, *total.dims), True)}
        found = {target.tensor: Argument(buffer[0] if total.rows else buffer, total.dims, target.method != "peak")}
        if total.fixed:
            found[peaks_of(target.tensor)] = Argument(self._peaks[name], total.dims, target.method == "peak")
        return found

    def _launch(self, launch: Launch, reads: Collection[str]) -> None:
        recipe, plan = self._recipe, launch.plan
        arguments = {name: each for name, each in self._readable.items() if name in reads}
        for target in plan.targets:
            arguments |= self._target(target, launch.parts)
        build = functools.partial(programs.gradient_pass, recipe=recipe, plan=plan)
        sites = tuple(target.site for target in plan.targets)
        schedule = self._derive(
            "backward", plan, lambda forward, x: build(forward, tensors=x), arguments, self._tilings.get(sites)
        )
        self._tilings[sites] = Schedule(tile=schedule.tile)

    def _finish(self, name: str) -> None:
        total, dtype = self._passes.sums[name], self._dtype(name)
        if total.same_as is None:
            result = self._converted(name, total, dtype)
        else:
            seed = self._seeds[total.same_as]
            result = seed.contiguous() if seed.dtype is dtype or name in self._flattened else copy(seed, dtype=dtype)
        if name in self._flattened:
            self._readable[incoming(name)] = Argument(result, total.dims)
        else:
            self._finished[name] = result

    def _converted(self, name: str, total: Sum, dtype: DType) -> Array:
        buffer = self._buffer(name)
        if not total.rows and not total.fixed:
            return buffer if buffer.dtype is dtype else copy(buffer, dtype=dtype)
        result = empty(_shape(total.dims, self._call.sizes), dtype)
        if total.fixed:
            from_fixed_point(buffer.reshape(-1), self._peaks[name].reshape(-1), out=result.reshape(-1))
        else:
            partials.add_rows(buffer, result)
        return result
