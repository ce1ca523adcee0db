"""The thorough checks: values and inputs that an operator's own cases do not reach, and more orders of its warps."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

import pantile as pt
from pantile import targets
from pantile.ir import dtypes
from pantile.ops._registry import Case, Entry, Worked
from pantile.testing import accuracy, data
from pantile.testing.accuracy import Comparison
from pantile.testing.data import Tensor
from pantile.tools.verify import faults, indices
from pantile.tools.verify.faults import Check, Machine, Skipped

_REPEATS = 20
_REACH = {pt.float16: 10, pt.bfloat16: 40}  # the powers of two by which an input is scaled up and down


def _new_inputs(entry: Entry, usual: Case) -> Iterator[tuple[Case, list[str]]]:
    """The first case to have each tensor that the usual one lacks, with the names of those."""
    seen = set(usual.inputs)
    for case in entry.cases:
        new = [name for name in case.inputs if name not in seen]
        if new and all(0 not in spec.shape for spec in case.specs.values()):
            seen.update(new)
            yield case, new


def _far_apart(case: Case, entry: Entry, machine: Machine) -> list[Comparison]:
    """The slowest axis of every input and incoming gradient is stretched until its last offset needs 33 bits."""
    if machine.target in targets.TPUS:
        raise Skipped("a TPU's arrays have no strides")

    def layout(x: Tensor) -> Tensor:
        axis = next((axis for axis, size in enumerate(x.shape) if size > 1), None)
        if axis is None:
            return x
        strides = data.dense_strides(x.shape)
        strides[axis] = (2**31 // (x.shape[axis] - 1) // 64 + 1) * 64
        count, dtype = data.extent(x.shape, strides), dtypes.BY_NAME[data.dtype_name(x)]
        try:
            far = data.view(data.allocate(count, dtype, machine.device), x.shape, strides)
        except (MemoryError, RuntimeError) as error:
            raise Skipped(f"needs {count * dtype.bytes >> 30} GiB of address space") from error
        far[...] = x
        return far

    return faults.accurate(case, entry, machine, layout)


def _scaled(case: Case, factor: float, entry: Entry, machine: Machine) -> list[Comparison]:
    """A true result that its dtype cannot hold spoils all that is computed from it, in any formula.

    So an operator that misses where there is one is judged at the square root of the factor.
    """
    tensors = data.make_inputs(case, machine.device)
    name = entry.ranged or next(iter(tensors))
    tensors[name] = data.cast(data.cast(tensors[name], "float32") * factor, data.dtype_name(tensors[name]))
    comparisons = accuracy.measure(entry, tensors, case.options, case.gradients)
    if factor > 2 and not all(each.passed for each in comparisons) and _overflows(case, tensors, entry):
        return _scaled(case, math.sqrt(factor), entry, machine)
    return comparisons


def _overflows(case: Case, tensors: Mapping[str, Tensor], entry: Entry) -> bool:
    """Whether a true output is finite, and too large for the dtype that the operator gives it."""
    ours = accuracy.evaluate(accuracy.on_copies(entry), tensors, case.options)
    wide = {name: data.widen(x) for name, x in tensors.items()}
    formula = entry.baseline if any(map(data.is_torch, wide.values())) else entry.reference
    with np.errstate(all="ignore"):
        exact = accuracy.evaluate(formula, wide, case.options)
        rounded = {name: data.cast(exact[name], data.dtype_name(y)) for name, y in ours.items() if data.is_float(y)}
    return any(np.isfinite(data.to_host(exact[name])[np.isinf(data.to_host(y))]).any() for name, y in rounded.items())


def _chosen_ids(entry: Entry, machine: Machine) -> None:
    """Rows that are all NaN, all tied, all infinite, and partly each."""
    columns = entry.tile[1] + 1
    case = entry.shaped(8, columns)
    tensors = data.make_inputs(case, machine.device)
    x = next(iter(tensors.values()))
    x[0], x[1], x[2], x[3] = math.nan, 1.0, -math.inf, math.inf
    x[4, ::2], x[5, 1:], x[6, -2:], x[7, :-1] = math.nan, -math.inf, math.inf, -math.inf
    outputs = accuracy.evaluate(entry.function, tensors, case.options).values()
    ids = next(data.to_host(y) for y in outputs if not data.is_float(y)).reshape(8, -1)
    for number, row in enumerate(ids.tolist()):
        if min(row) < 0 or max(row) >= columns or len(set(row)) < len(row):
            raise AssertionError(f"row {number} gives the ids {row}, which must differ and be below {columns}")
    if ids[:, 0].tolist()[2:] != [0, 0, 0, 0, columns - 2, columns - 1]:
        raise AssertionError(f"the first ids are {ids[:, 0].tolist()}, but ties go to the lower id and NaN is greatest")


def _nothing(worked: Worked, entry: Entry, machine: Machine) -> None:
    tensors = data.make_inputs(worked.case, machine.device)
    found = faults.results(entry, worked.case, tensors)
    expected = [*worked.outputs, *[0.0] * (len(found) - len(worked.outputs))]
    for (name, y), value in zip(found.items(), expected, strict=True):
        if not (data.to_host(y) == value).all():
            raise AssertionError(f"{name} must be {value} everywhere, and has {np.unique(data.to_host(y))[:4]}")


def _over_and_over(case: Case, entry: Entry, machine: Machine) -> None:
    """Calls are queued with no wait between them, so each starts while the last still runs."""
    tensors = data.make_inputs(case, machine.device)
    call = partial(accuracy.evaluate, accuracy.on_copies(entry), tensors, case.options)
    for _ in range(_REPEATS // 2):
        faults.require_same(call(), call(), "between two calls")


def _refilled(case: Case, entry: Entry, machine: Machine) -> None:
    tensors, fresh = (data.make_inputs(case, machine.device, seed) for seed in (0, 1))
    expected = faults.results(entry, case, fresh)
    faults.results(entry, case, tensors)
    for name, x in tensors.items():
        (x.data if data.is_torch(x) else x)[...] = fresh[name]  # which PyTorch's version counter does not see
    faults.require_same(expected, faults.results(entry, case, tensors), "when the same tensors hold new values")


def checks(entry: Entry, mode: str) -> Iterator[Check]:
    usual = shared = entry.shaped(entry.tile[0] + 1, entry.tile[1] + 8)
    if entry.constants and not usual.gradients:  # its other inputs have gradients, which its own cases leave out
        usual = replace(usual, gradients=True)
    for case, new in [(usual, list(usual.inputs)), *_new_inputs(entry, usual)]:
        names = ", ".join(new)
        if mode == "simulator":  # a GPU would need the memory, and the interpreter leaves offsets to NumPy
            yield Check("size limits", f"offsets past 2^31 in {names}", partial(_far_apart, case))
        if case is not shared:
            for label, layout in (("misaligned", faults.misaligned), ("every other element of", faults.spread)):
                yield Check("arguments", f"{label} {names}", partial(faults.accurate, case, layout=layout))
            yield Check("arguments", f"wrong kind, dtype or device of {names}", partial(faults.bad_tensors, case))
            yield Check("hidden writes", f"traced shapes with {names}", partial(faults.traced, case))
            beside = partial(faults.accurate, case, layout=partial(faults.padded, fill=math.nan))
            yield Check("dead data", f"NaN beside {names}", beside)
        for name in new:
            if case.specs[name].dtype in (pt.int32, pt.int64) and name not in entry.opaque:
                yield Check("indices made from data", f"{name} out of range", partial(indices.out_of_range, case, name))
    if entry.chooses:
        yield Check("indices made from data", "ties, NaN and infinities", _chosen_ids)
    for worked in entry.nothing:
        yield Check("softmax over nothing", worked.case.name, partial(_nothing, worked))
    for dtype, reach in _REACH.items():
        case = replace(usual, dtype=dtype) if usual.dtype is pt.bfloat16 else usual
        for power in (reach, -reach):
            yield Check("numeric range", f"{case.dtype} times 2^{power}", partial(_scaled, case, 2.0**power))
    yield Check("numeric range", "zeros", partial(_scaled, usual, 0.0))
    yield Check("stale caches", "new values in the same tensors", partial(_refilled, usual))
    if mode == "gpu":
        yield Check("synchronisation", f"{_REPEATS} calls", partial(_over_and_over, (*entry.large_cases, usual)[0]))
    for seed in (1, 2, 3) if mode == "simulator" else ():
        run = partial(faults.simulated, entry.cases[0], tiny=seed % 2 == 1, seed=seed)
        yield Check("synchronisation", f"seed {seed}", run)
