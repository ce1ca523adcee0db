"""Two ops that put any `Pass` in a graph: a bare kernel's, and whatever else has no op of its own.

`launch_kernels` gives new tensors. `launch_kernels_` writes an operator's tensors, and its outputs into empty ones,
since PyTorch cannot functionalise an op that both writes and returns a list. Both take the pass as JSON, and the
results' shapes and dtypes are in the graph, so no cache of compiled graphs can confuse two kernels, and a program loads
without them. Symbolic integers cross in `integers`, and symbolic floats as tensors on the CPU in `numbers`. A CUDA
graph leaves out the overloads named `uncaptured`.
"""

from __future__ import annotations

import functools
import json
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from pantile.frameworks.torch.modes import is_deterministic, is_watched
from pantile.frameworks.torch.names import name_of, named
from pantile.frameworks.torch.shortcut import PLAIN
from pantile.frameworks.torch.values import HostNumber, decode, encode
from pantile.runtime.frameworks import outside_compiler
from pantile.runtime.kernel import stand_in
from pantile.runtime.kernel_operator import KernelOperator, operator_for
from pantile.runtime.operator import REGISTRY, Operator
from pantile.runtime.passes import Pass, check_results
from pantile.runtime.spec import TensorSpec

LIBRARY = torch.library.Library("pantile", "FRAGMENT")  # type: ignore[no-untyped-call]
_NUMBERS = "SymInt[] integers, Tensor[] numbers"
SCHEMAS = {
    "launch_kernels": f"(str call, Tensor[] tensors, {_NUMBERS}) -> Tensor[]",
    "launch_kernels_": f"(str call, Tensor[] tensors, Tensor(a!)[] written, {_NUMBERS}) -> ()",
}


class Launch(NamedTuple):
    """What an op's text and numbers say. `present` tells which of the pass's tensors are not None."""

    call: Pass
    present: Sequence[bool]
    results: Sequence[TensorSpec | None]
    promised: list[Any]  # the shape and PyTorch's dtype of each result that is not None

    def tensors(self, read: Sequence[Any], written: Sequence[Any] = ()) -> tuple[list[Any], list[Any]]:
        """The pass's tensors, and the outputs that follow them in `written`."""
        places = self.call.operator.written if written else ()
        sources = iter(read), iter(written)
        return [next(sources[i in places]) if there else None for i, there in enumerate(self.present)], [*sources[1]]


def run(call: Pass, tensors: Sequence[Any]) -> Sequence[Any]:
    """A pass's results, through the dispatcher if anything must see the call."""
    if not is_watched() and all(x is None or (type(x) in PLAIN and not x.is_meta) for x in tensors):
        return call.run(tensors, deterministic=is_deterministic())
    results, given = call.results(tensors), _on_one_device(call, tensors)
    text, integers, numbers = _describe(call, tensors, results)
    overloads = torch.ops.pantile.launch_kernels
    op = overloads.uncaptured if numbers or _may_refuse(call, tensors) else overloads.default
    found = iter(op(text, given, integers, numbers))
    return [spec and next(found) for spec in results]


def run_in_place(call: Pass, tensors: Sequence[Any]) -> Sequence[Any]:
    """The outputs of an operator that writes its tensors, through the dispatcher."""
    layout, places = call.layout(call.examples(tensors)), call.operator.written
    specs, like = layout.results[: layout.outputs], _on_one_device(call, tensors)[0]
    outputs = [spec and _allocate(like, spec) for spec in specs]
    read = [x for i, x in enumerate(tensors) if x is not None and i not in places]
    written = [x for x in (*(tensors[i] for i in places), *outputs) if x is not None]
    text, integers, numbers = _describe(call, tensors, [])
    overloads = torch.ops.pantile.launch_kernels_
    (overloads.uncaptured if numbers else overloads.default)(text, read, written, integers, numbers)
    return outputs


def _on_one_device(call: Pass, tensors: Sequence[Any]) -> list[Any]:
    """The tensors that are present."""
    given = [(name, x) for name, x in zip(call._names(len(tensors)), tensors, strict=True) if x is not None]
    for name, x in given:
        if x.device != given[0][1].device:
            first = f"{given[0][0]} is on {given[0][1].device}"
            raise ValueError(f"{call.operator.name}: {name} is on {x.device} but {first}")
    return [x for _, x in given]


def _allocate(like: torch.Tensor, spec: TensorSpec) -> torch.Tensor:
    return torch.empty(spec.shape, dtype=getattr(torch, spec.dtype.name), device=like.device)


def example_scalars(scalars: Sequence[Any]) -> tuple[Any, ...]:
    """Plain numbers of the same kinds as a kernel's run-time scalars."""
    kinds = {torch.SymFloat: 1.0, torch.SymInt: 1, torch.SymBool: True}
    return tuple(kinds.get(type(x), x.example if isinstance(x, HostNumber) else x) for x in scalars)


def example_options(call: Pass) -> dict[str, Any]:
    if not isinstance(call.operator, KernelOperator):
        return call.options
    return {**call.options, "scalars": example_scalars(call.options["scalars"])}


def example_specs(specs: Sequence[Any]) -> list[TensorSpec | None] | None:
    """The specs with the sizes that they were traced with for their symbolic ones, or None if one depends on data."""
    shapes = [x and [size.node.hint if isinstance(size, torch.SymInt) else size for size in x.shape] for x in specs]
    if any(shape is not None and None in shape for shape in shapes):
        return None
    return [None if shape is None else TensorSpec(shape, x.dtype) for x, shape in zip(specs, shapes, strict=True)]


def _may_refuse(call: Pass, tensors: Sequence[Any]) -> bool:
    """Whether it is a backward pass that cannot be made, and will look at its gradients on the host."""
    if call.wanted is None or not (isinstance(call.operator, KernelOperator) or call.operator.backward is None):
        return False
    specs, wanted = example_specs(call.examples(tensors)), example_specs(call.wanted)
    if specs is None or wanted is None:
        return True
    example = replace(call, options=example_options(call), depth=0, wanted=wanted)
    try:
        example.rehearse([stand_in(call.operator.name, "a tensor", spec) if spec else None for spec in specs])
    except RuntimeError:
        return True
    return False


def _describe(call: Pass, tensors: Sequence[Any], results: Sequence[Any]) -> tuple[str, list[Any], list[Any]]:
    operator, integers, numbers = call.operator, [], []

    def symbol(value: Any) -> Any:
        if isinstance(value, torch.SymBool):
            return bool(value)
        if isinstance(value, torch.SymInt):
            integers.append(value)
            return {"integer": len(integers) - 1}
        is_float = isinstance(value, torch.SymFloat)
        numbers.append(torch.ones((), dtype=torch.float64, device="cpu") * value if is_float else value)
        return {"float" if is_float else "tensor": len(numbers) - 1}

    who: list[Any] = [operator.key]
    if isinstance(operator, KernelOperator):
        written = [operator.names[position] for position in operator.written]
        kernel, count = operator.kernel._listed or (operator.kernel, None)
        who = [name_of(kernel), count, [*operator.names], written, dict(operator.constants)]
    parts = who, [x is not None for x in tensors], call.options, call.depth, call.save, call.wanted, call.grads
    text = json.dumps([encode(each, name_of) for each in (results, *parts)], default=symbol, separators=(",", ":"))
    return text, integers, numbers


def _parse(text: str, integers: Sequence[Any], numbers: Sequence[Any]) -> list[Any]:
    def value(entry: dict[str, int]) -> Any:
        ((kind, position),) = entry.items()
        if kind == "integer":
            return integers[position]
        return numbers[position] if kind == "tensor" else ["number", numbers[position]]

    parts: list[Any] = json.loads(text, object_hook=value)
    return parts


def read(text: str, integers: Sequence[Any], numbers: Sequence[Any]) -> Launch:
    """The launch that an op's arguments describe."""
    if numbers or torch.SymInt in map(type, integers):
        return _read(text, integers, numbers)
    return _read_once(text, tuple(integers), ())


def _read(text: str, integers: Sequence[Any], numbers: Sequence[Any]) -> Launch:
    results, who, present, *rest = map(decode, _parse(text, integers, numbers))
    promised = [(spec.shape, getattr(torch, spec.dtype.name)) for spec in results if spec]
    return Launch(Pass(_find_operator(who), *rest), present, results, promised)


_read_once = functools.lru_cache(maxsize=4096)(_read)


def _find_operator(who: Sequence[Any]) -> Operator:
    if len(who) > 1:
        title, count, names, written, constants = who
        kernel = named(title) if count is None else named(title)._flat(count)
        return operator_for(kernel, {name: name in written or None for name in names}, constants)
    if who[0] not in REGISTRY:
        raise RuntimeError(f"the program calls the pantile.host.Operator {who[0]}, which this process has not made")
    return REGISTRY[who[0]]


def _launch(text: str, tensors: list[Any], integers: list[int], numbers: list[Any]) -> list[Any]:
    launch = read(text, integers, numbers)
    found = [y for y in _run_or_excuse(launch, launch.tensors(tensors)[0]) if y is not None]
    check_results(launch.call.operator.name, [(y.shape, y.dtype) for y in found], launch.promised)
    return found


def _run_or_excuse(launch: Launch, tensors: list[Any]) -> Sequence[Any]:
    """A compiled graph is given zeros for an output that the loss does not use, and they are owed no error."""
    call = launch.call
    try:
        return call.run(tensors, deterministic=is_deterministic())
    except RuntimeError:
        grads = tensors[: call.grads]
        used = [x if x is not None and x.float().any() else None for x in grads]
        if all(x is y for x, y in zip(grads, used, strict=True)):
            raise
    if any(x is not None for x in used):
        return call.run([*used, *tensors[call.grads :]], deterministic=is_deterministic())
    like = next(x for x in grads if x is not None)
    return [spec and _allocate(like, spec).zero_() for spec in launch.results]


def _launch_in_place(
    text: str, tensors: list[Any], written: list[Any], integers: list[int], numbers: list[Any]
) -> None:
    launch = read(text, integers, numbers)
    launch.call.run_in_place(*launch.tensors(tensors, written))


def _fake_launch(text: str, tensors: list[Any], integers: list[Any], numbers: list[Any]) -> list[Any]:
    return [_allocate(tensors[0], spec) for spec in decode(_parse(text, integers, numbers)[0]) if spec]


def _define(name: str, real: Any, fake: Any) -> None:
    for overload, more in (("", []), (".uncaptured", [torch.Tag.cudagraph_unsafe])):
        tags = [torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout, *more]
        LIBRARY.define(f"{name}{overload}{SCHEMAS[name]}", tags=tags)  # type: ignore[no-untyped-call]
        kernel = outside_compiler(real) if "torch._dynamo" in sys.modules else real
        LIBRARY.impl(name + overload, kernel, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
        torch.library.register_fake(f"pantile::{name}{overload}", fake, lib=LIBRARY)


_define("launch_kernels", _launch, _fake_launch)
_define("launch_kernels_", _launch_in_place, lambda *arguments: None)
