"""Whatever users name things, the generated code is valid, and different things keep different names."""

# ruff: noqa: RUF001

import linecache

import numpy as np
import pytest

import pantile as pt
from pantile import codegen
from pantile.ir.names import Names
from pantile.targets import TARGETS

SOURCE = '''
@pt.kernel("nﬁ, nfi, nﬁ, nﬁ, nﬁ, nﬁ, n² -> nﬁ")
def kernel(α, β, alpha, X, x, __x__, jnp, 出力, int: float, launch: float):
    for i in pt.steps("n²"):  # */ """ \\\\
        linux = pt.sum(jnp[i])
    threadIdx, é = α[:] + 2 * pt.sum(β[:]), 4 * alpha[:]
    e, x_data, kernel = 8 * X[:], 16 * x[:], 32 * __x__[:]
    出力[:] = threadIdx + é + e + x_data + kernel + int - launch
'''
ARGUMENTS = [*(np.full(n, value, np.float32) for value, n in enumerate((8, 1, 8, 8, 8, 8, 3), 1)), 0.5, 0.25]
EXPECTED = 1 + 2 * 2 + 4 * 3 + 8 * 4 + 16 * 5 + 32 * 6 + 0.25


@pytest.fixture
def kernel(monkeypatch):
    file = 'a\n"""*/\\ü.py'
    monkeypatch.setitem(linecache.cache, file, (len(SOURCE), None, SOURCE.splitlines(True), file))
    scope = {"pt": pt}
    exec(compile(SOURCE, file, "exec"), scope)
    definition = scope["kernel"]._definition
    definition.name = 'σ """*/\\N\n'
    return scope["kernel"]


def test_names_are_ascii_and_distinct():
    names = Names(["if"])
    found = [names.fresh(each) for each in ("α", "alpha", "alpha2", "é", "e", "if", "", "2 x", "出")]
    assert found == ["alpha", "alpha2", "alpha22", "e", "e2", "if2", "_", "_2_x", "u51fa"]


@pytest.mark.parametrize("line_info", ["0", "1"])
@pytest.mark.parametrize("target", ["sm_90a", "gfx942"])
def test_the_vendors_compile_them(kernel, target, line_info, monkeypatch):
    monkeypatch.setenv("PANTILE_LINE_INFO", line_info)
    try:
        codegen.toolchain(TARGETS[target])
    except codegen.ToolchainError as error:
        pytest.skip(str(error))
    compiled = kernel.compile(*ARGUMENTS, target=target)
    assert compiled.source.isascii()
    assert sum(each.kind == "pointer" for each in compiled._entry.source.parameters) == 7


def test_pallas_runs_them(kernel):
    pytest.importorskip("jax")
    with pt.simulate("tpu_v6e"):
        assert kernel(*ARGUMENTS).tolist() == [EXPECTED] * 8
