"""Operators that users make."""

import subprocess
import sys

import numpy as np
import pytest

import pantile as pt
from pantile import host

FACTOR = 2.0


@pt.kernel("n -> n")
def scale(x, y, factor):
    n = pt.tile("n")
    y[n] = x[n] * factor


def shapes(x):
    return [pt.TensorSpec(x.shape, x.dtype)], []


def forward(x, *, save):
    return [scale(x, FACTOR)], []


def test_host_code_follows_its_globals(monkeypatch):
    operator, x = host.Operator("scaled_by_a_global", "x", {}, shapes, forward), np.ones(3, np.float32)
    assert operator(x).tolist() == [2, 2, 2]
    monkeypatch.setitem(globals(), "FACTOR", 3.0)
    assert operator(x).tolist() == [3, 3, 3]
    monkeypatch.setitem(globals(), "scale", lambda x, factor: pt.ops.add(x, x))
    assert operator(x).tolist() == [2, 2, 2]


def test_host_code_runs_once_for_a_kind_of_call(capsys):
    operator = host.Operator("counted", "x", {}, shapes, lambda x, save: print("ran") or forward(x, save=save))
    for size in (3, 3, 4, 3):
        operator(np.ones(size, np.float32))
    assert capsys.readouterr().out == "ran\nran\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("my op", "x", {}, shapes, forward), "name must be an identifier"),
        (("my_backward", "x", {}, shapes, forward), "does not end in _backward"),
        (("mine", ["x"], {}, shapes, forward), "tensors must be a string"),
        (("mine", "x, y", {}, shapes, forward), "got 'x,'"),
        (("mine", "!x", {}, shapes, forward), "got '!x'"),
        (("mine", "x", {"x": int}, shapes, forward), "distinct"),
        (("mine", "x", {"save": bool}, shapes, forward), "got 'save'"),
        (("mine", "x", ["eps"], shapes, forward), "options must map"),
        (("mine", "x", {"eps": 1e-6}, shapes, forward), "the option eps cannot have the type"),
        (("mine", "x", {}, None, forward), "shapes must be a function"),
    ],
)
def test_a_wrong_description_is_refused(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        host.Operator(*arguments)


def test_a_wrong_result_names_the_function():
    import torch

    x = torch.ones(2, requires_grad=True)
    for functions, message in (
        ((lambda x: x, forward), "shapes must return two lists of TensorSpecs"),
        ((shapes, lambda x, save: scale(x, 1.0)), "forward must return two lists of Arrays"),
        ((shapes, lambda x, save: ([torch.ones(2)], [])), "forward must return two lists of Arrays"),
        ((shapes, forward, lambda grads, residuals, wanted: grads[0]), "backward must return a list of Arrays"),
    ):
        with pytest.raises(TypeError, match=f"mistaken: {message}"):
            host.Operator("mistaken", "x", {}, *functions)(x).sum().backward()


@pytest.mark.slow
def test_it_never_takes_a_name_from_the_library():
    """Exported programs name the library's operators by these keys."""
    code = "from pantile import host; print(host.Operator('softmax', 'x', {}, print, print).key)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).startswith("softmax_")
