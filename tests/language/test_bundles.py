"""Kernels that take `NamedTuple`s of tensors."""

from __future__ import annotations

from typing import Generic, NamedTuple, TypeVar

import numpy as np
import pytest

import pantile as pt
from pantile import host

T = TypeVar("T")


@pt.bundle("n, n: weight?")
class Affine(NamedTuple):
    weight: pt.Tensor
    bias: pt.Tensor | None = None
    gain: float = 1.0

    def apply(self, x, n):
        y = x * self.weight[n] * self.gain
        return y if self.bias is None else y + self.bias[n]


@pt.bundle("n, n: int32 = 0")
class Pair(NamedTuple, Generic[T]):
    value: T
    sign: T


@pt.kernel("n, Affine -> n")
def affine(x: pt.Tensor, layer: Affine, y: pt.Tensor, shift: int = 0):
    n = pt.tile("n")
    y[n] = layer.apply(x[n], n) + shift


@pt.kernel("n, Affine? -> Pair")
def signs(x: pt.Tensor, layer: Affine | None, pair: Pair[pt.Tensor]):
    n = pt.tile("n")
    y = x[n] if layer is None else layer.apply(x[n], n)
    pair.value[n] = y
    pt.atomic_add(pair.sign, n, (y > 0).astype(pt.int32))


@pt.kernel("Pair, Pair(n=m)! ->")
def copy(source: Pair, target: Pair):
    m = pt.tile("m")
    target.value[m], target.sign[m] = source.value[m], source.sign[m]


X = np.arange(-3, 17, dtype=np.float32)
W = np.linspace(1, 2, 20, dtype=np.float32)


@pytest.mark.parametrize("framework", ["numpy", "torch", "jax.numpy"])
def test_bundles_go_in_and_come_out(framework):
    x, w = (pytest.importorskip(framework).asarray(each) for each in (X, W))
    for gain in (2.0, 3.0):  # the second call takes the shortcut
        np.testing.assert_allclose(affine(x, Affine(w, x, gain), 1), X * W * gain + X + 1, rtol=1e-6)
    np.testing.assert_allclose(affine(x, shift=2, layer=Affine(w)), X * W + 2, rtol=1e-6)
    pair = signs(x)
    assert type(pair) is Pair
    np.testing.assert_array_equal(pair.value, X)
    np.testing.assert_array_equal(pair.sign, X > 0)


def test_out_takes_a_bundle_and_fills_in_what_it_lacks():
    value = np.empty_like(X)
    pair = signs(X, Affine(-W), out=Pair(value, None))
    assert pair.value is value
    np.testing.assert_array_equal(value, -X * W)
    np.testing.assert_array_equal(pair.sign, X < 0)


def test_one_class_serves_two_parameters_with_other_dimensions():
    target = Pair(np.zeros(5, np.float32), np.zeros(5, np.int32))
    assert copy(signs(X), target) is None
    np.testing.assert_array_equal(target, [X[:5], X[:5] > 0])
    assert copy.signature == "n, n: int32, m!, m: int32! ->"


def test_jax_gives_the_written_fields_and_torch_compile_passes_through():
    jax, torch = pytest.importorskip("jax"), pytest.importorskip("torch")
    np.testing.assert_array_equal(jax.jit(lambda x: copy(signs(x), signs(-x)))(X), [X, X > 0])
    doubled = torch.compile(lambda x, w: 2 * signs(x, Affine(w)).value, backend="eager")
    np.testing.assert_array_equal(doubled(torch.tensor(X), torch.tensor(W)), 2 * X * W)


def test_compile_call_looks_inside_a_bundle():
    assert [kernel.name for kernel in host.compile_call(affine, X, Affine(W), target="sm_80")] == ["affine"]


def test_it_compiles_to_the_program_of_its_flat_twin():
    seen = []

    def schedule(call):
        seen.append(call.dtypes)
        return pt.Schedule()

    @pt.kernel("n, n, n? -> n", schedule=schedule)
    def flat(x, weight, bias, y, gain: float, shift: int):
        n = pt.tile("n")
        y[n] = Affine(weight, bias, gain).apply(x[n], n) + shift

    spec = pt.TensorSpec((64,), pt.float32)
    ours = affine.using(schedule).compile(spec, Affine(spec, spec), target="sm_80").program
    theirs = flat.compile(spec, spec, spec, 1.0, 0, target="sm_80").program
    assert [*ours.tensors.items(), *ours.scalars.items()] == [*theirs.tensors.items(), *theirs.scalars.items()]
    assert seen[0] == seen[1]


def test_a_local_class_of_scalars_and_a_shape_function():
    @pt.bundle("")
    class Line(NamedTuple):
        slope: float
        offset: float

    @pt.kernel("Affine -> m", outputs=lambda layer: (2 * layer.weight.shape[0],))
    def line(layer: Affine, y: pt.Tensor, line: Line):
        m = pt.tile("m")
        y[m] = m.index * line.slope + line.offset

    np.testing.assert_array_equal(line(Affine(W), Line(2.0, 1.0)), np.arange(40) * 2 + 1)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        ((W, None, 1.0), "layer must be of type Affine, got tuple"),
        (Affine(None), "layer.weight must be a tensor, got None"),
        (Affine(W, "bias"), "layer.bias must be"),
        (Affine(W[:3]), "layer.weight has n = 3 but x has 20"),
        (Affine(W, W.astype(np.float16)), "layer.bias must be float32, as layer.weight is"),
        (Affine(W, None, "2"), "layer.gain must be a number"),
    ],
)
def test_errors_name_the_parameter_and_the_field(layer, message):
    with pytest.raises((TypeError, ValueError), match=message):
        affine(X, layer)


@pytest.mark.parametrize(
    ("signature", "message"),
    [
        ("n -> n", "its entry in the signature must be Affine, got 'n'"),
        ("Affine(k=m) -> n", "no dimension k to rename"),
        ("-> Affine, n", "an output, so it cannot have the scalar gain"),
    ],
)
def test_a_signature_must_fit_the_bundle(signature, message):
    def body(layer: Affine, y: pt.Tensor): ...

    with pytest.raises((TypeError, ValueError), match=message):
        pt.kernel(signature)(body)
