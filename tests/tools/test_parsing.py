"""Commands make each argument in the dtype that a kernel declares for it."""

import pytest

import pantile as pt
from pantile.tools import parsing
from pantile.tools.cli import machine, main

OWN = """
from typing import NamedTuple
import pantile as pt
from pantile import host

@pt.kernel("m n, k: int64, n: x, n: wide -> k n")
def gather(x, rows, scale, shift, y, times: pt.int64 = 1, *, wide=pt.float32):
    k, n = pt.tile("k n")
    y[k, n] = x[rows[k], n] * scale[n][None, :] * times + shift[n][None, :]

@pt.bundle("n, n: float32")
class Affine(NamedTuple):
    weight: pt.Tensor
    bias: pt.Tensor
    gain: float

@pt.kernel("n, Affine -> n")
def affine(x, layer: Affine, y, *, power=1):
    n = pt.tile("n")
    y[n] = x[n] * layer.weight[n] * layer.gain * power + layer.bias[n]

def wrapper(ids, table, shift):
    return gather(table, ids[::2], table[0], shift)

shapes = lambda ids, table, shift, n: ([pt.TensorSpec((2, 16), table.dtype)], [])
operator = host.Operator("gathering", "ids table shift", {"n": int}, shapes, lambda *x, save, n: ([wrapper(*x)], []))
"""


@pytest.fixture(autouse=True)
def own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.py").write_text(OWN)


@pytest.mark.parametrize(
    ("what", "shapes", "settings", "dtypes"),
    [
        ("gather", "8x16:float16 4 16 16", [], [pt.float16, pt.int64, pt.float16, pt.float32]),
        ("gather", "8x16 4:int32 16 16:float32", [], [pt.bfloat16, pt.int32, pt.bfloat16, pt.float32]),
        ("wrapper", "4 8x16 16", [], [pt.int64, pt.bfloat16, pt.float32]),
        ("affine", "8 8 8", ["gain=2.0", "power=3"], [pt.bfloat16, pt.bfloat16, pt.float32]),
        ("operator", "4 8x16 16", ["n=1"], [pt.int64, pt.bfloat16, pt.float32]),
    ],
)
def test_inputs_follow_declarations(what, shapes, settings, dtypes):
    call = parsing.parse(f"own.py:{what}", shapes.split(), "bfloat16", settings)
    assert [spec.dtype for spec in call.specs.values()] == dtypes


def test_what_is_no_tensor_takes_no_shape():
    with pytest.raises(ValueError, match="--set n="):
        parsing.parse("own.py:operator", ["4", "8x16", "16", "1"], "bfloat16", [])
    with pytest.raises(ValueError, match="times is no tensor"):
        parsing.parse("own.py:gather", ["8x16", "4", "16", "16", "1"], "bfloat16", [])


def test_profile_makes_them(capsys, monkeypatch):
    monkeypatch.setattr(machine, "why_no_gpu", lambda: "no GPU was found")
    with pytest.raises(SystemExit) as stop:
        main(["profile", "own.py:gather", "8x16", "4", "16", "16"])
    output = capsys.readouterr()
    assert stop.value.code == 0, output.err
    assert "rows [4] int64" in output.out
