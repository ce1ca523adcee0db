import re
from types import FunctionType

import pytest

import pantile as pt
from pantile.language.binding import Spec
from pantile.language.context import whole_tile
from pantile.language.definition import Definition
from pantile.runtime.steps import KERNELS
from pantile.tools.tune.stale import library_kernels


def three(a, b, c, scale=1.0, *, kind=None):
    pass


def bind(signature, *shapes, outputs=None, **constants):
    tensors = {name: shape if shape is None else Spec(shape, pt.float16) for name, shape in zip("abc", shapes)}
    return Definition(three, signature, outputs=outputs).bind(tensors, constants)


@pytest.mark.parametrize(
    ("signature", "a", "b", "c"),
    [
        ("m k, k n -> m n", (2, 3), (3, 0), (2, 0)),
        ("... m k, ... k n -> ... m n", (5, 1, 2, 3), (4, 3, 7), (5, 4, 2, 7)),
        ("m k, k/128 -> m 4", (2, 129), (2,), (2, 4)),
        ("m 2*i, () -> m i", (2, 10), (), (2, 5)),
        ("b + 1, h*d h -> b d", (4,), (12, 3), (3, 4)),
        ("m, n? -> m+2*m", (4,), None, (12,)),
    ],
)
def test_output_shapes(signature, a, b, c):
    assert bind(signature, a, b).specs["c"] == Spec(c, pt.float16)


@pytest.mark.parametrize(
    ("signature", "shapes", "message"),
    [
        ("m k, k n -> m n", [(2, 3), (4, 5)], "three: b has k = 4 but a has 3 (a: [2, 3], b: [4, 5])"),
        ("m k, k n -> m n", [(2, 3), (3,)], "b must have 2 dimensions [k, n] (b: [3])"),
        ("m k, k n -> m n", [(2, 3), (3, 5), (2, 6)], "c has n = 6 but b has 5"),
        ("k/128, k -> k", [(1,), (129,)], "a has size 1, but k/128 is 2"),
        ("2*i, () -> i", [(7,), ()], "a has size 7, which does not fit 2*i"),
        ("m 16, m -> m", [(2, 8), (2,)], "a has size 8 where the signature has 16"),
        ("... m, ... m -> ... m", [(2, 3), (4, 3)], "the batch dimensions of b do not broadcast"),
        ("... m, ... m! -> ... m", [(2, 3), (1, 3)], "b is written, so it must have the batch shape [2]"),
        ("m, m -> p", [(2,), (2,)], "no input gives the size of p in c, so pass out="),
        ("m, m -> m-3", [(2,), (2,)], "m-3 in c would be -1"),
        ("m, m -> m; m*q", [(2,), (2,)], "do not give m*q a size"),
        ("m, m ... -> m", [], "'...' in 'm ...' is not a dimension"),
        ("m, -> m", [], "write () for none"),
        ("m = 0, m -> m", [], "a is an input, so it cannot be zeroed"),
        ("m, m -> m: double", [], "double is not a dtype"),
    ],
)
def test_mismatches_name_the_tensor(signature, shapes, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        bind(signature, *shapes)


def test_dtypes():
    assert bind("m, m -> m: float32", (1,), (1,)).specs["c"].dtype is pt.float32
    assert bind("m, m -> m: kind", (1,), (1,), kind=pt.int8).specs["c"].dtype is pt.int8
    assert "c" not in bind("m, m -> m: float32?", (1,), (1,)).specs
    with pytest.raises(TypeError, match="b must be int32, got float16"):
        bind("m, m: int32 -> m", (1,), (1,))
    with pytest.raises(TypeError, match=r"b must be a tensor of shape \[m\], got None"):
        bind("m, m -> m", (1,), None)


def test_a_shape_function_gets_the_constants_that_it_names():
    def outputs(a, b, kind):
        return (a.shape[0] * kind,)

    assert bind("m, m -> p", (2,), (2,), outputs=outputs, kind=3).sizes == {"m": 2, "p": 6}
    with pytest.raises(ValueError, match=r"c must have shape \[6\]"):
        bind("m, m -> p", (2,), (2,), (5,), outputs=outputs, kind=3)


def test_arguments():
    definition = Definition(three, "m, m? -> m")
    assert definition.arrange([1], {"out": 3}) == ({"a": 1, "b": None, "c": 3}, {"scale": 1.0}, {"kind": None})
    dtypes = [definition.scalar_dtypes({"scale": value})["scale"] for value in (True, 1, 2**31, 0.5)]
    assert dtypes == [pt.bool_, pt.int32, pt.int64, pt.float32]
    for args, kwargs, message in [
        ([], {}, "is missing a"),
        ([1, 2, 3, 4], {}, "takes 3 positional arguments"),
        ([1], {"kin": 0}, "no argument named kin"),
        ([1], {"out": (1, 2)}, "out must have 1 entries"),
    ]:
        with pytest.raises(TypeError, match=message):
            definition.arrange(args, kwargs)
    with pytest.raises(TypeError, match="scale must be a number, got str"):
        definition.scalar_dtypes({"scale": "1"})


def test_buckets_of_whole_dimensions():
    sizes = [0, 1, 3, 16, 17, 80, 129, 576, 4096, 4097]
    assert [whole_tile(size, None).tile for size in sizes] == [1, 1, 4, 16, 32, 80, 160, 640, 4096, 5120]
    assert [whole_tile(100, scheduled).tile for scheduled in (64, 256)] == [112, 256]


def test_only_the_librarys_signatures_wait_for_their_first_use():
    with pytest.raises(ValueError, match="is not a dimension"):
        pt.kernel("m, m% -> m")(three)
    waiting = pt.kernel("m, m% -> m")(FunctionType(three.__code__, {"__name__": "pantile.ops.made_up"}))
    KERNELS.discard(waiting)
    with pytest.raises(ValueError, match="is not a dimension"):
        waiting(None, None)
    assert library_kernels()["pantile.copy_elements"]  # which parses them all
