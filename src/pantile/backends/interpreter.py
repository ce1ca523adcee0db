"""Runs a tile-level program in NumPy. This defines what a kernel means.

Each tile is held as the array of its live elements, and programs run one after another in grid order.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from pantile.backends.device import Device
from pantile.backends.protocol import Backend, CpuFunction, Function, Specialised
from pantile.ir.core import UNIT, Block, Op, Type, Value
from pantile.ir.errors import CompileError
from pantile.ir.messages import say
from pantile.ir.ops import OPS
from pantile.ir.program import Arguments, Program
from pantile.language.definition import Traced

_PROBE_TILE = 256
_MOST_ELEMENTS = 1 << 21  # in the largest value: 8 MB of float32
_LONGEST_TILE = 1 << 18
_TILES: WeakKeyDictionary[Program, int] = WeakKeyDictionary()


class Interpreter(Backend[Program]):
    specialises = False  # NumPy takes any strides, so one program serves them all

    def default_tile(self, trace: Callable[[int], Traced]) -> int:
        probe = trace(_PROBE_TILE)
        return _TILES.get(probe.program) or _TILES.setdefault(probe.program, _largest_tile(probe))

    def compile(self, kernel: Specialised) -> Program:
        return kernel.program

    def load(self, code: Program, device: Device | None) -> Function:
        return CpuFunction(functools.partial(run, code))


BACKEND = Interpreter()


def _largest_tile(probe: Traced) -> int:
    """The largest power of two that keeps every value small, when each tile that is free to change has that size."""
    free = {size for size in probe.tiles.values() if _PROBE_TILE <= size < 2 * _PROBE_TILE}
    if not free:
        return _PROBE_TILE
    tile = _LONGEST_TILE
    for shape in {value.shape for op in probe.program.body.walk() for value in op.results}:
        rank = sum(size in free for size in shape)
        fixed = math.prod(size for size in shape if size not in free)
        while rank and tile > 2 and fixed * tile**rank > _MOST_ELEMENTS:
            tile //= 2
    return tile


class _State:
    def __init__(self, program: Program, arguments: Arguments) -> None:
        self.program, self.arguments = program, arguments
        self.values: dict[Value, Any] = {}
        self.position: tuple[int, ...] = ()
        self.left = math.inf  # operations that may still run
        written = [arguments.tensors[name] for name, tensor in program.tensors.items() if tensor.writable]
        # A load is a view of its tensor, unless a later store could change it.
        self.changing = {
            name for name, array in arguments.tensors.items() if any(np.may_share_memory(array, x) for x in written)
        }


_Step = Callable[[_State], None]
_PREPARED: WeakKeyDictionary[Program, _Step] = WeakKeyDictionary()


def run(program: Program, arguments: Arguments) -> None:
    """Runs every program of the grid, writing to the arrays in `arguments`."""
    for _ in each(program, arguments, itertools.product(*(range(x.count(arguments.sizes)) for x in program.grid))):
        pass


def each(
    program: Program, arguments: Arguments, positions: Iterable[tuple[int, ...]], most: float = math.inf
) -> Iterator[tuple[int, ...]]:
    """Runs the programs at `positions`, and gives each when it has ended. Raises after `most` operations."""
    if program.level != "tile" or program.launch is not None:
        raise CompileError(
            f"{program.name} is written at the thread level, so it needs a GPU or `with pt.simulate(target):`",
            program.location,
        )
    body = _PREPARED.get(program) or _PREPARED.setdefault(program, _block(program.body))
    state = _State(program, arguments)
    state.left = most
    for state.position in positions:
        with np.errstate(all="ignore"):
            body(state)
        yield state.position


def _block(block: Block) -> _Step:
    steps = [_CONTROL.get(op.name, _ordinary)(op) for op in block.ops]

    def run_block(state: _State) -> None:
        state.left -= len(steps) + 1
        if state.left < 0:
            raise CompileError(f"{state.program.name} has not ended", state.program.location)
        for step in steps:
            step(state)

    return run_block


def _live_shape(type_: Type) -> Callable[[dict[Value, Any]], tuple[int, ...]]:
    shape, axes = type_.shape, [(axis.size, axis.extent) for axis in type_.axes]
    if all(extent is None for _, extent in axes):
        return lambda values: shape
    return lambda values: tuple([size if extent is None else int(values[extent]) for size, extent in axes])


def _ordinary(op: Op) -> _Step:
    declaration, operands = OPS[op.name], op.operands
    meaning = declaration.numpy
    if meaning is None:
        raise CompileError(f"the interpreter cannot run {op.name}", op.location)
    result = op.results[0] if op.results else None
    type_ = (result or operands[-1]).type
    live_shape = _live_shape(type_)
    if declaration.elementwise:
        assert result is not None
        return _elementwise(op, result, meaning, live_shape)
    tensor = op.attrs.get("tensor")

    def step(state: _State) -> None:
        values = state.values
        arrays = [values[operand] for operand in operands]
        if tensor is not None:
            arrays.insert(0, state.arguments.tensors[tensor])
        made = meaning(op, live_shape(values), *arrays)
        if isinstance(made, list):
            values.update(zip(op.results, made, strict=True))
        elif result is not None:
            values[result] = made.copy() if tensor in state.changing else made

    return step


def _elementwise(op: Op, result: Value, meaning: Callable[..., Any], live_shape: Callable[..., Sequence[int]]) -> _Step:
    operands = op.operands
    longer = [
        i
        for i, operand in enumerate(operands)
        if any(own not in (UNIT, wanted) for own, wanted in zip(operand.type.axes, result.type.axes, strict=False))
    ]

    def step(state: _State) -> None:
        values = state.values
        arrays = [values[operand] for operand in operands]
        for i in longer:
            arrays[i] = arrays[i][tuple(map(slice, live_shape(values)))]
        values[result] = meaning(op, *arrays)

    return step


def _constant(op: Op) -> _Step:
    result, number = op.result, np.array(op.attrs["value"], op.result.dtype.numpy)[()]
    return lambda state: state.values.__setitem__(result, number)


def _parameter(read: Callable[[_State, dict[str, Any]], Any]) -> Callable[[Op], _Step]:
    def prepare(op: Op) -> _Step:
        result, scalar = op.result, op.result.dtype.numpy.type
        return lambda state: state.values.__setitem__(result, scalar(read(state, op.attrs)))

    return prepare


def _print(op: Op) -> _Step:
    def step(state: _State) -> None:
        message = op.attrs["message"].headed(state.program)
        say(message.text([*state.position, *(state.values[operand] for operand in op.operands)]))

    return step


def _move(values: dict[Value, Any], sources: Sequence[Value], targets: Sequence[Value]) -> None:
    values.update(zip(targets, [values[source] for source in sources], strict=True))


def _for(op: Op) -> _Step:
    (count, *initial), (block,) = op.operands, op.blocks
    (index, *carried), body, scalar = block.params, _block(block), count.dtype.numpy.type

    def step(state: _State) -> None:
        values = state.values
        _move(values, initial, carried)
        for i in range(int(values[count])):
            values[index] = scalar(i)
            body(state)
            _move(values, block.yields, carried)
        _move(values, carried, op.results)

    return step


def _while(op: Op) -> _Step:
    (block,), body = op.blocks, _block(op.blocks[0])

    def step(state: _State) -> None:
        values, sources = state.values, op.operands
        while values[sources[0]]:
            _move(values, sources[1:], block.params)
            body(state)
            sources = block.yields
        _move(values, sources[1:], op.results)

    return step


def _if(op: Op) -> _Step:
    bodies = [_block(block) for block in op.blocks]

    def step(state: _State) -> None:
        side = 0 if state.values[op.operands[0]] else 1
        bodies[side](state)
        _move(state.values, op.blocks[side].yields, op.results)

    return step


_CONTROL: dict[str, Callable[[Op], _Step]] = {
    "constant": _constant,
    "argument": _parameter(lambda state, attrs: state.arguments.scalars[attrs["name"]]),
    "size": _parameter(lambda state, attrs: state.arguments.sizes[attrs["dim"]]),
    "program_index": _parameter(lambda state, attrs: state.position[attrs["axis"]]),
    "print": _print,
    "for": _for,
    "while": _while,
    "if": _if,
}
