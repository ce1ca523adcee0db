"""Lowered programs built by hand, so that these tests depend on no compiler pass."""

import numpy as np
import pytest

from pantile import simulator, targets
from pantile.ir.builder import Builder
from pantile.ir.core import Block, Type, Value
from pantile.ir.dtypes import BY_NAME, int32, int64
from pantile.ir.errors import Location
from pantile.ir.program import Arguments, Buffer, GridAxis, Launch, Program, Stride, TensorParam


def _binary(name):
    return lambda a, b: a.kernel.wrap(a.kernel.builder.apply(name, a.value, getattr(b, "value", b)))


class Expression:
    """A value with Python's operators."""

    def __init__(self, kernel, value):
        self.kernel, self.value = kernel, value

    __add__ = __radd__ = _binary("add")
    __mul__ = __rmul__ = _binary("mul")
    __sub__, __floordiv__, __mod__ = map(_binary, ("sub", "floordiv", "mod"))
    __and__, __xor__, __lt__, __ge__, eq, ne = map(_binary, ("and", "xor", "lt", "ge", "eq", "ne"))

    def to(self, dtype):
        return self.kernel.wrap(self.kernel.builder.cast(self.value, dtype))

    def __getitem__(self, indices):
        return self.kernel.wrap(self.kernel.builder.take([self.value], indices))


class Kernel:
    """Builds a program over the given arrays. `line(n)` sets the location of the ops that follow."""

    def __init__(self, threads, blocks=1, read_only=(), **arrays):
        params = {
            name: TensorParam(
                name, BY_NAME[x.dtype.name], ("d",) * x.ndim, (Stride.ANY,) * x.ndim, True, name not in read_only
            )
            for name, x in arrays.items()
        }
        self.program = Program("test", "thread", params, {}, {"blocks": 1}, [GridAxis("blocks", 1)])
        self.builder = Builder(self.program)
        self.arguments = Arguments(arrays, {"blocks": blocks}, {})
        self.threads, self.shared_bytes = threads, 0
        self.thread, self.block = self.value("thread_id"), self.value("block_id")

    def wrap(self, value):
        return Expression(self, value)

    def raw(self, x, dtype=None):
        return x.value if isinstance(x, Expression) else self.builder.constant(x, dtype)

    def line(self, number):
        self.builder.location = Location("kernel.py", number)

    def do(self, name, /, *operands, **attrs):
        self.builder.op(name, [self.raw(x) for x in operands], **attrs)

    def value(self, name, /, *operands, dtype=int32, elements=1, **attrs):
        type_ = Type.of(dtype, elements) if elements > 1 else Type(dtype)
        return self.wrap(self.builder.op(name, [self.raw(x) for x in operands], [type_], **attrs).result)

    def constant(self, value, dtype=None):
        return self.wrap(self.builder.constant(value, dtype))

    def buffer(self, name, size, offset=None):
        offset = -(-self.shared_bytes // 1024) * 1024 if offset is None else offset
        buffer = Buffer(name, size, 16, offset)
        self.shared_bytes = max(self.shared_bytes, offset + size)
        return buffer, self.value("shared_address", buffer=buffer)

    def address(self, offsets, mask=True):
        return self.constant(0, int64), self.wrap(self.raw(offsets)).to(int64), mask

    def load(self, tensor, offsets, mask=True, width=1):
        dtype, count = self.program.tensors[tensor].dtype, self.raw(offsets).type.count * width
        return self.value(
            "load_global", *self.address(offsets, mask), dtype=dtype, elements=count, tensor=tensor, width=width
        )

    def store(self, tensor, offsets, data, mask=True, width=1):
        self.do("store_global", *self.address(offsets, mask), data, tensor=tensor, width=width)

    def atomic(self, tensor, offsets, kind, *data, order="relaxed", scope="device"):
        attrs = {"tensor": tensor, "width": 1, "kind": kind, "order": order, "scope": scope}
        return self.value("atomic_global", *self.address(offsets), *data, dtype=self.raw(data[0]).dtype, **attrs)

    def load_shared(self, buffer, addresses, dtype=int32, width=1):
        return self.value("load_shared", addresses, True, dtype=dtype, elements=width, buffer=buffer, width=width)

    def store_shared(self, buffer, addresses, data, width=1):
        self.do("store_shared", addresses, True, data, buffer=buffer, width=width)

    def when(self, condition):
        return self.builder.when(condition.value)

    def _yields(self, values):
        return [self.raw(x) for x in values or ()]

    def loop(self, count, initial, body):
        results = self.builder.loop(
            self.raw(count), self._yields(initial), lambda *params: self._yields(body(*map(self.wrap, params)))
        )
        return [self.wrap(x) for x in results]

    def branch(self, condition, then, otherwise):
        results = self.builder.branch(condition.value, lambda: self._yields(then()), lambda: self._yields(otherwise()))
        return [self.wrap(x) for x in results]

    def repeat(self, initial, body):
        """Runs `body(*carried) -> (again, *carried)` at least once."""
        initial = self._yields(initial)
        with self.builder.inside(Block([Value(x.type) for x in initial])) as block:
            block.yields = self._yields(body(*map(self.wrap, block.params)))
        op = self.builder.op("while", [self.raw(True), *initial], [x.type for x in initial], [block])
        return [self.wrap(x) for x in op.results]

    def run(self, seed=0, conflicts=None, **launch):
        self.program.launch = Launch(self.threads, self.shared_bytes, **launch)
        simulator.run(self.program, targets.find("sm_90a"), self.arguments, seed=seed, bank_conflicts=conflicts)

    def fails(self, kind, match=None, **launch):
        """Checks that every order gives this error, and gives the set of lines that it names."""
        for seed in range(3):
            before = {name: np.array(x) for name, x in self.arguments.tensors.items() if x.flags.writeable}
            with pytest.raises(simulator.SimulationError, match=match) as caught:
                self.run(seed, **launch)
            assert caught.value.kind == kind, caught.value
            for name, x in before.items():
                self.arguments.tensors[name][...] = x
        return {place.line for place in (caught.value.location, caught.value.other) if place}


@pytest.fixture
def kernel():
    return Kernel
