"""Lowered programs built by hand."""

import pytest

from pantile.backends import codegen
from pantile.ir.builder import Builder
from pantile.ir.core import Type
from pantile.ir.dtypes import bool_, int32, int64
from pantile.ir.program import Buffer, GridAxis, Launch, Program, Stride, TensorParam
from pantile.targets import TARGETS


class Sketch(Builder):
    """A builder with short spellings, whose tensors are declared by their first use."""

    target = TARGETS["sm_90a"]

    def __init__(self, threads=1, **launch):
        program = Program("sketch", "thread", {}, {}, {"n": 1}, [GridAxis("n", 1)], launch=Launch(threads, **launch))
        super().__init__(program)

    def tensor(self, name, dtype, rank=1):
        dims, strides = ("n",) * rank, (Stride.ALIGNED,) * (rank - 1) + (Stride.UNIT,)
        self.program.tensors[name] = TensorParam(name, dtype, dims, strides, True, True)
        return name

    def id(self, name):
        return self.value(name, (), Type(int32))

    def shared(self, name, size, offset=0):
        buffer = Buffer(name, size, offset=offset)
        return buffer, self.value("shared_address", (), Type(int32), buffer=buffer)

    def places(self, count, width, base=None, mask=None, step=None):
        offsets = self.constant([at * (step or width) for at in range(count // width)], int64)
        return [base or self.constant(0, int64), offsets, mask or self.constant(True, bool_)]

    def vector(self, dtype, count):
        return Type.of(dtype, count) if count > 1 else Type(dtype)

    def load(self, name, dtype, count, width=1, cache=None, **where):
        operands, tensor = self.places(count, width, **where), self.tensor(name, dtype)
        return self.value("load_global", operands, self.vector(dtype, count), tensor=tensor, width=width, cache=cache)

    def store(self, name, value, width=1, cache=None, **where):
        operands = [*self.places(value.type.count, width, **where), value]
        self.op("store_global", operands, tensor=self.tensor(name, value.dtype), width=width, cache=cache)

    def compile(self):
        """The source, the binary and its assembly."""
        source = codegen.emit(self.program, self.target)
        binary = codegen.build(source, self.target)
        return source, binary, codegen.disassemble(source, binary, self.target)


@pytest.fixture
def sketch():
    return Sketch
