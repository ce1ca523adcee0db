"""A kernel's result follows whatever its Python read."""

import functools
import linecache
import runpy
import types

import numpy as np
import pytest

import pantile as pt

ONE = np.ones(1, np.float32)
SCALE = 2.0


def helper(x):
    return x * SCALE


def test_globals_helpers_and_builtins(monkeypatch):
    @pt.kernel("n -> n")
    def kernel(x, y):
        y[:] = abs(functools.reduce(lambda a, b: a + b, map(helper, [x[:], x[:]])))

    assert kernel(ONE) == 4
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    assert kernel(ONE) == 6
    monkeypatch.setattr(helper, "__code__", (lambda x: x - SCALE * 5).__code__)
    assert kernel(ONE) == 28
    monkeypatch.setitem(globals(), "helper", lambda x: x)
    assert kernel(ONE) == 2
    monkeypatch.setitem(globals(), "abs", lambda x: -x)
    assert kernel(ONE) == -2


def test_closures_attributes_and_containers():
    module, offset, table = types.ModuleType("settings"), 0, np.float32([0])
    module.config = types.SimpleNamespace(terms={"a": [1]})

    @pt.kernel("n -> n")
    def kernel(x, y):
        y[:] = x[:] * sum(module.config.terms["a"]) + offset + table[0]

    assert kernel(ONE) == 1
    offset = 10
    assert kernel(ONE) == 11
    module.config.terms["a"].append(2)
    assert kernel(ONE) == 13
    module.config.terms = {"a": [5]}
    assert kernel(ONE) == 15
    table[0] = 100
    assert kernel(ONE) == 115


def test_nothing_is_traced_again_without_a_reason():
    traces = []

    @pt.kernel("m n -> m n")
    def kernel(x, y):
        traces.append(None)
        m = pt.tile("m", size=4)
        y[m, :] = helper(x[m, :])

    for shape in [(2, 101), (2, 101), (9, 103)]:
        kernel(np.ones(shape, np.float32))
    assert len(traces) == 1
    assert kernel(np.ones((2, 301), np.float32)).sum() == 1204
    assert len(traces) == 2


@pt.kernel("n -> n")
def apply(x, y, *, f):
    y[:] = f(x[:])


def test_functions_are_identified_by_content(monkeypatch):
    def make(k):
        return pt.function(lambda x: helper(x) + k)

    assert make(1) == make(1)
    assert len({make(1), make(1), make(1.0), make(2), pt.function(lambda x: helper(x) - 1)}) == 4
    f = make(1)
    before = f.digest
    assert (apply(ONE, f=f), apply(ONE, f=make(2))) == (3, 4)
    monkeypatch.setitem(globals(), "SCALE", 5.0)
    assert f.digest != before
    assert apply(ONE, f=f) == 6


def test_functions_get_tensors_explicitly():
    f = pt.function(lambda x, *, bias: x + bias[0])
    assert [apply(ONE, f=f.bind(bias=ONE * k)) for k in (1, 5)] == [2, 6]
    with pytest.raises(TypeError, match="captures a tensor"):
        pt.function(lambda x: x + ONE[0])


def test_lambdas_on_one_line_are_told_apart():
    functions = [lambda x: x + 1, lambda x: x + 2, (lambda k: lambda x: x + k)(3)]
    assert [apply(ONE, f=pt.function(f)) for f in functions] == [2, 3, 4]


SOURCE = 'import pantile as pt\n@pt.kernel("n -> n")\ndef kernel(x, y):\n    y[:] = x[:] + 1\n'


def test_notebook_cells(monkeypatch):
    scope = {}
    exec(compile(SOURCE, "<cell without source>", "exec"), scope)
    with pytest.raises(pt.CompileError, match="the source of kernel is not available"):
        scope["kernel"](ONE)
    monkeypatch.setitem(linecache.cache, "<cell 1>", (len(SOURCE), None, SOURCE.splitlines(True), "<cell 1>"))
    exec(compile(SOURCE, "<cell 1>", "exec"), scope)
    assert scope["kernel"](ONE) == 2


def test_a_helper_without_source_runs_and_is_watched():
    scope = {"K": 1}
    exec("def f(x): return x + K", scope)
    f = scope["f"]

    @pt.kernel("n -> n")
    def kernel(x, y):
        y[:] = f(x[:])

    assert kernel(ONE) == 2
    scope["K"] = 2
    assert kernel(ONE) == 3


def test_editing_a_file_changes_only_what_is_loaded_afterwards(tmp_path):
    path, kernels = tmp_path / "edited.py", []
    for text in (SOURCE, SOURCE.replace("+ 1", "+ 20")):
        path.write_text(text)
        kernels.append(runpy.run_path(str(path))["kernel"])
    path.write_text("")
    assert [kernel(ONE) for kernel in kernels] == [2, 21]
