"""Tables of small kernels, each with its signature as its docstring, and how to see one refused."""

import numpy as np
import pytest

import pantile as pt

RNG = np.random.default_rng(0)


def kernel_of(function, schedule=None):
    """The docstring is the signature."""
    return pt.kernel(function.__doc__, schedule=schedule)(function)


def inputs_of(function, **sizes):
    arrays = []
    for entry in function.__doc__.split("->")[0].split(","):
        dims, _, dtype = entry.replace("!", "").partition(":")
        shape = [int(dim) if dim.isdigit() else sizes.get(dim, 3) for dim in dims.split()]
        arrays.append(RNG.integers(0, 3, shape, np.int32) if "int" in dtype else RNG.standard_normal(shape, np.float32))
    return arrays


def assert_refused(function, message, **sizes):
    """On a CPU and for a GPU, at the line with a comment."""
    kernel, arrays = kernel_of(function), inputs_of(function, **sizes)
    for call in (kernel, lambda *args: kernel.compile(*args, target="sm_90a")):
        with pytest.raises(pt.CompileError, match=message) as caught:
            call(*arrays)
        assert "# here" in caught.value.location.show()


def cases(table):
    def add(*details):
        return lambda function: table.append(pytest.param(function, *details, id=function.__name__)) or function

    return add
