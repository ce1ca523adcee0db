"""Whatever users name things, the generated code is valid, and different things keep different names."""

# ruff: noqa: RUF001

import linecache

import numpy as np
import pytest

import pantile as pt
from pantile import host
from pantile.backends import codegen
from pantile.ir.names import Names
from pantile.runtime.operator import REGISTRY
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


@pt.kernel("n, n -> n")
def combine(a, b, y, *, f):
    y[:] = f(a[:]) + b[:]


@pytest.mark.parametrize("name", ["if", "lambda", "name", "__file__"])
def test_schemas_take_them(name):
    torch = pytest.importorskip("torch")
    operator = host.Operator(
        name,
        "in f_tensors",
        {"f": pt.Function, "in_shape": int, "learning": int},
        lambda a, b, **options: ([pt.TensorSpec(a.shape, a.dtype)], []),
        lambda a, b, save, f, **options: ([combine(a, b, f=f)], []),
        lambda grads, residuals, wanted, **options: [None, grads[0]],
    )
    f, a, b = pt.function(lambda x: 2 * x), torch.ones(1), torch.ones(1, requires_grad=True)
    y = torch.compile(lambda a, b: operator(a, b, f, 1, 2), backend="aot_eager", fullgraph=True)(a, b)
    assert (y.item(), torch.autograd.grad(y, b)[0].item()) == (3, 1)


def test_an_operator_that_is_defined_again_takes_no_others_key():
    def define(name):
        return host.Operator(name, "x", {}, print, print)

    operators = [define("again"), define(f"again_{len(REGISTRY) + 1}"), define("again")]
    assert [REGISTRY[each.key] for each in operators] == operators


def test_a_bound_tensor_never_takes_anothers_place():
    @pt.kernel("n -> n")
    def shadowed(f__a, y, *, f):
        y[:] = f(f__a[:])

    with pytest.raises(TypeError, match="a, which is bound to f, clashes with f__a"):
        shadowed(ARGUMENTS[1], f=pt.function(lambda x, a: x + a[0]).bind(a=ARGUMENTS[1]))
