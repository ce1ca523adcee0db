"""The ways in which kernels fail for their users, as checks that apply to any operator."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pantile as pt
from pantile import targets
from pantile.ir import dtypes
from pantile.ops._registry import Case, Entry, Function, Refusal
from pantile.testing import accuracy, data
from pantile.testing.accuracy import Comparison, Layout
from pantile.testing.data import Tensor

FAR = 1 << 30


class Skipped(Exception):
    """This machine cannot make a check."""


@dataclass(frozen=True)
class Machine:
    """Where checks run. `device` holds the inputs and the references, and is None when there is only NumPy."""

    mode: str
    target: str
    device: str | None
    framework: str = "torch"

    def running(self, seed: int = 0) -> contextlib.AbstractContextManager[Any]:
        return pt.simulate(self.target, seed=seed) if self.mode == "simulator" else contextlib.nullcontext()

    def torch(self, gpu: bool = False) -> Any:
        if gpu and self.mode != "gpu":
            raise Skipped("needs a GPU")
        if self.device is None:
            raise Skipped("needs PyTorch")
        return data.import_torch()


Run = Callable[[Entry, Machine], list[Comparison] | None]
"""Returns the errors that it measured, if any, or raises."""


@dataclass(frozen=True)
class Check:
    kind: str
    name: str
    run: Run


def _evaluate(entry: Entry, case: Case, tensors: Mapping[str, Tensor], gradients: Function) -> dict[str, Tensor]:
    return accuracy.evaluate(accuracy.on_copies(entry), tensors, case.options, gradients if case.gradients else None)


def results(entry: Entry, case: Case, tensors: Mapping[str, Tensor], layout: Layout | None = None) -> dict[str, Tensor]:
    return _evaluate(entry, case, tensors, partial(accuracy.output_gradients, layout=layout))


def require_same(first: Mapping[str, Tensor], second: Mapping[str, Tensor], when: str) -> None:
    for name, value in first.items():
        if not data.same_bits(value, second[name]):
            raise AssertionError(f"{name} differs {when}")


def accurate(
    case: Case, entry: Entry, machine: Machine, layout: Layout | None = None, backward: bool = True
) -> list[Comparison]:
    tensors = {name: layout(x) if layout else x for name, x in data.make_inputs(case, machine.device).items()}
    return accuracy.measure(entry, tensors, case.options, backward and case.gradients, layout)


def simulated(case: Case, entry: Entry, machine: Machine, *, tiny: bool, seed: int = 0) -> list[Comparison]:
    """A small case fills a `tiny` GPU, so it gets large ones' schedules, and persistent blocks wrap their rings."""
    if machine.target in targets.TPUS:
        raise Skipped("a TPU has one core, so it has no smaller version, and its interpreter takes no seed")
    target = targets.find(machine.target)
    with pt.simulate(replace(target, multiprocessors=2) if tiny else target, seed=seed):
        return accurate(case, entry, machine)


def misaligned(x: Tensor) -> Tensor:
    return data.place(x, data.dense_strides(x.shape), offset=1)


def _transposed(x: Tensor) -> Tensor:
    return data.place(x, data.dense_strides(x.shape, range(x.ndim)[::-1]))


def spread(x: Tensor) -> Tensor:
    return data.place(x, [2 * stride for stride in data.dense_strides(x.shape)])


def _repeated(x: Tensor) -> Tensor:
    """One row, over and over."""
    if x.ndim < 2:
        return x
    return data.view(data.clone(x).reshape(-1), x.shape, [0, *data.dense_strides(x.shape[1:])])


def padded(x: Tensor, fill: float) -> Tensor:
    """Aligned rows with a gap after each, so that the fastest path reads next to the filling."""
    return data.place(x, data.dense_strides([-(-size // 16) * 16 + 16 for size in x.shape]), offset=64, fill=fill)


def _summed(case: Case, entry: Entry, machine: Machine) -> list[Comparison]:
    machine.torch()
    tensors = data.make_inputs(case, machine.device)
    return accuracy.measure(entry, tensors, case.options, True, lambda g: g.new_ones(()).expand(g.shape))


def _far_rows(case: Case, entry: Entry, machine: Machine) -> list[Comparison]:
    """Tensors of three rows share one buffer, of which only those rows are ever touched."""
    room = 1 << 20
    try:
        buffer = data.allocate(2 * FAR + room, case.dtype, machine.device)
    except (MemoryError, RuntimeError) as error:
        if machine.mode == "gpu":
            raise
        raise Skipped(f"needs {(2 * FAR * case.dtype.bytes) >> 30} GiB of address space") from error
    offsets = iter(range(0, room, room // 16))

    def layout(x: Tensor) -> Tensor:
        if not x.ndim or x.shape[0] != 3 or dtypes.BY_NAME[data.dtype_name(x)] is not case.dtype:
            return x
        far = data.view(buffer, x.shape, [FAR, *data.dense_strides(x.shape[1:])], next(offsets))
        far[...] = x
        return far.data if data.is_torch(far) else far  # or autograd takes a write to one for a write to all

    return accurate(case, entry, machine, layout)


def _dead_data(case: Case, entry: Entry, machine: Machine) -> None:
    tensors = data.make_inputs(case, machine.device)
    layouts = [partial(padded, fill=fill) for fill in (0.0, math.nan)]
    clean, dirty = (results(entry, case, {name: lay(x) for name, x in tensors.items()}, lay) for lay in layouts)
    require_same(clean, dirty, "when the padding holds NaN")


def _all_written(case: Case, entry: Entry, machine: Machine) -> list[Comparison]:
    torch = machine.torch()
    tensors = data.make_inputs(case, machine.device)
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")  # in which PyTorch fills fresh memory with NaN
    try:
        poisoned = results(entry, case, tensors)
    finally:
        torch.set_deterministic_debug_mode(before)
    require_same(poisoned, results(entry, case, tensors), "when fresh memory holds NaN")
    return accuracy.measure(entry, tensors, case.options, case.gradients)


def repeatable(case: Case, entry: Entry, machine: Machine) -> None:
    tensors = data.make_inputs(case, machine.device)
    first = results(entry, case, tensors)
    with machine.running(seed=1):
        require_same(first, results(entry, case, tensors), "on a second call")


def traced(case: Case, entry: Entry, machine: Machine) -> None:
    torch = machine.torch()
    tensors = data.make_inputs(case, machine.device)

    def ones(outputs: Mapping[str, Tensor]) -> list[Tensor]:
        return [torch.ones_like(y) for y in outputs.values()]

    real = _evaluate(entry, case, tensors, ones)
    with torch._subclasses.FakeTensorMode() as mode:
        fake = _evaluate(entry, case, {n: mode.from_tensor(x) for n, x in tensors.items()}, ones)
    for name, y in real.items():
        # An eager gradient may be a view of the output's, where a traced call would make a copy.
        seen, told = ((list(t.shape), t.stride() if "output" in name else "any", t.dtype) for t in (y, fake[name]))
        if seen != told:
            raise AssertionError(f"{name} has shape, strides and dtype {seen}, but is traced as {told}")


def _second_thread(case: Case, entry: Entry, machine: Machine) -> None:
    tensors = data.make_inputs(case, machine.device)

    def call() -> dict[str, Tensor]:
        with machine.running():
            return results(entry, case, tensors)

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(call).result()
    require_same(results(entry, case, tensors), other, "in a second thread")


def _graph(case: Case, entry: Entry, machine: Machine) -> None:
    torch = machine.torch(gpu=True)
    tensors, fresh = (data.make_inputs(case, machine.device, seed) for seed in (0, 1))
    gradients = accuracy.output_gradients(accuracy.evaluate(accuracy.on_copies(entry), tensors, case.options))
    expected = _evaluate(entry, case, fresh, lambda outputs: gradients)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = _evaluate(entry, case, tensors, lambda outputs: gradients)
    graph.replay()
    for name, x in tensors.items():
        x.copy_(fresh[name])
    graph.replay()
    require_same(expected, captured, "when a graph is replayed with new inputs")


def _two_streams(case: Case, entry: Entry, machine: Machine) -> None:
    torch = machine.torch(gpu=True)
    sources = [data.make_inputs(case, machine.device, seed) for seed in (0, 1)]
    expected = [results(entry, case, tensors) for tensors in sources]
    late = [{name: torch.zeros_like(x) for name, x in tensors.items()} for tensors in sources]
    streams, found = [torch.cuda.Stream() for _ in sources], []
    torch.cuda.synchronize()
    for stream, source, tensors in zip(streams, sources, late, strict=True):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(20_000_000)  # a launch on any other stream would run ahead of its inputs
            for name, x in tensors.items():
                x.copy_(source[name])
            found.append(results(entry, case, tensors))
    torch.cuda.synchronize()
    for wanted, got in zip(expected, found, strict=True):
        require_same(wanted, got, "on a stream of its own")


def _require_refusal(argument: str, call: Callable[[], object]) -> None:
    try:
        call()
    except (ValueError, TypeError) as error:
        if not re.search(rf"\b{argument}\b", str(error)):
            raise AssertionError(f"the error does not name {argument}: {error}") from error
    else:
        raise AssertionError(f"a bad {argument} was accepted")


def refused(refusal: Refusal, entry: Entry, machine: Machine) -> None:
    tensors = data.make_inputs(refusal.case, machine.device)
    _require_refusal(refusal.argument, partial(entry.function, **tensors, **refusal.case.options))


def bad_tensors(case: Case, entry: Entry, machine: Machine) -> None:
    tensors = data.make_inputs(case, machine.device)
    for name, x in tensors.items():
        wrong = [[1.0], data.cast(x, "float64")]
        if machine.mode == "gpu" and len(tensors) > 1:
            wrong.append(x.cpu())
        for bad in wrong:
            _require_refusal(name, partial(entry.function, **{**tensors, name: bad}, **case.options))


def checks(entry: Entry, mode: str, full: bool) -> Iterator[Check]:
    """Every check of one operator. The simulator's quick level is the shortest, as it is the slowest machine."""
    cases = [case for case in (*entry.cases, *(entry.large_cases if mode == "gpu" else ())) if full or case.quick]
    for case in cases:
        yield Check("accuracy", f"{case.name} {case.dtype}", partial(accurate, case))
        if mode == "simulator" and full:
            yield Check("accuracy", f"{case.name} {case.dtype}, on a tiny GPU", partial(simulated, case, tiny=True))
    rows, columns = entry.tile
    usual, ragged = entry.shaped(rows + 1, columns + 8), entry.shaped(rows + 1, columns + 1)
    yield Check("dead data", "NaN in the padding", partial(_dead_data, ragged))
    if mode == "simulator" and not full:
        return
    yield Check("accuracy", "with no gradient", partial(accurate, usual, backward=False))
    sizes = [(0, columns), (rows, 0), (rows + 1, columns + 1)]
    for size in sizes + ([(1, columns), (columns, 1), (rows - 1, columns - 1), (rows, columns)] if full else []):
        yield Check("empty and ragged", f"{size[0]} x {size[1]}", partial(accurate, entry.shaped(*size)))
    yield Check("empty and ragged", "every output is written", partial(_all_written, ragged))
    yield Check("size limits", "a stride of 2^30", partial(_far_rows, entry.shaped(3, columns)))
    if mode == "gpu" or (full and mode == "interpreter" and not entry.program_per_row):
        yield Check("size limits", "65,539 rows", partial(accurate, entry.shaped(65539, 8)))
    layouts = {"misaligned": misaligned, "transposed": _transposed}
    for name, layout in (layouts | ({"every other element": spread, "stride 0": _repeated} if full else {})).items():
        yield Check("arguments", name, partial(accurate, usual, layout=layout))
    if usual.gradients:
        yield Check("arguments", "the gradient of a sum", partial(_summed, usual))
    yield Check("arguments", "wrong kind, dtype or device", partial(bad_tensors, usual))
    for refusal in entry.refusals:
        yield Check("arguments", refusal.case.name, partial(refused, refusal))
    yield Check("hidden writes", "a second call", partial(repeatable, usual))
    if full:
        yield Check("hidden writes", "traced shapes", partial(traced, usual))
    yield Check("device, stream, graph", "a second thread", partial(_second_thread, usual))
    yield Check("device, stream, graph", "graph replay", partial(_graph, usual))
    yield Check("device, stream, graph", "two streams", partial(_two_streams, usual))
