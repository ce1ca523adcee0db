"""A bare kernel under `torch.compile` and `torch.export`."""

import dataclasses
import enum
import subprocess
import sys
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx

import pantile as pt
from pantile.frameworks.torch.names import name_of
from pantile.runtime.inspection import forget_plans, observe

COLUMNS = 2


@pt.kernel("... m n, n? -> ... m n, ... m: float32?")
def affine(x, weight, y, total, factor, *, negate=False):
    m = pt.tile("m")
    value = x[..., m, :] * factor
    value = value if weight is None else value * weight[:]
    y[..., m, :] = -value if negate else value
    if total is not None:
        total[..., m] = pt.sum(value, 1)


@pt.kernel("n!, n, n!: int32 -> n")
def step(p, g, steps, old, rate: float, count: int):
    n = pt.tile("n")
    old[n] = p[n]
    p[n], steps[n] = p[n] - rate * g[n], steps[n] + count


@pt.kernel("n -> n k", outputs=lambda x, repeats: (x.shape[0], repeats * COLUMNS))
def spread(x, y, *, repeats):
    n, k = pt.tile("n k")
    y[n, k] = x[n][:, None] + k.index[None, :]


@pt.kernel("n -> n: dtype")
def mapped(x, y, *, f, dtype=pt.float32):
    n = pt.tile("n")
    y[n] = f(x[n], n)


@pt.function
def times(x, n, *, t):
    return x * t[n]


@pt.bundle("n, n?")
class Layer(NamedTuple):
    weight: pt.Tensor
    bias: pt.Tensor | None = None
    gain: float = 1.0


@pt.bundle("n, n")
class Pair(NamedTuple):
    low: pt.Tensor
    high: pt.Tensor


@pt.kernel("n, Layer -> Pair")
def bounds(x, layer: Layer, pair: Pair):
    n = pt.tile("n")
    value = x[n] * layer.weight[n] * layer.gain
    pair.low[n], pair.high[n] = value - 1, value + (1 if layer.bias is None else layer.bias[n])


class Mode(enum.Enum):
    ADD = 1
    MULTIPLY = 2


@dataclasses.dataclass(frozen=True)
class Rule:
    mode: Mode
    amounts: tuple

    def __call__(self, x, n):
        return x + sum(self.amounts) if self.mode is Mode.ADD else x * sum(self.amounts)


class Shift:
    def __init__(self, amount):
        self.amount = amount

    def __call__(self, x, n):
        return x + self.amount


def adding(amount):
    @pt.kernel("n -> n")
    def add(x, y):
        n = pt.tile("n")
        y[n] = x[n] + amount

    return add


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.fixture(autouse=True)
def no_graphs():
    torch.compiler.reset()


def test_one_graph_and_one_kernel_serve_all_sizes_and_scalars():
    def function(x, weight, factor, count):
        return affine(x, weight, factor)[0] + affine(x, None, count + x.shape[0], negate=True)[0]

    run, seen = compiled(function, dynamic=True), []
    for rows, factor, count in [(3, 0.5, 2), (6, 1.5, 7), (9, -2.0, 11)]:
        x, weight = torch.randn(2, rows, 8), torch.randn(8)
        with torch.compiler.set_stance("fail_on_recompile" if seen else "default"), observe() as launches:
            torch.testing.assert_close(run(x, weight, factor, count), x * weight * factor - x * (count + 2))
        seen += launches
    assert len(seen) == 6 and len(set(seen)) == 2


def test_a_numpy_scalar_is_a_run_time_scalar():
    x = torch.ones(2, 4)
    assert (compiled(lambda x: affine(x, None, 1 / np.sqrt(x.shape[1]))[0])(x) == 0.5).all()


@pytest.mark.parametrize("backend", [pytest.param("eager", marks=pytest.mark.slow), "aot_eager"])
def test_writes(backend):
    def function(p, g, steps, y, rate):
        old = step(p[1], g, steps, rate, 2)
        return old, affine(p, None, 2.0, out=(y.T, torch.empty(2)))[1]

    run, (p, g), steps, y = compiled(function, backend), torch.randn(2, 2, 5), torch.zeros(5).int(), torch.zeros(5, 2)
    for rate in (0.5, 0.25, 0.125):
        expected, version = p - rate * g * torch.tensor([[0], [1]]), p._version
        before = p[1].clone()
        torch.testing.assert_close(run(p, g[1].clone(), steps, y, rate), (before, 2 * expected.sum(1)))
        torch.testing.assert_close((p, y.T), (expected, 2 * expected))
        assert p._version > version
    assert (steps == 6).all()


@pytest.mark.slow
def test_a_compile_time_value_that_changes_is_specialised():
    run = compiled(lambda x, repeats, by: mapped(spread(x, repeats=repeats).sum(1), f=Rule(Mode.ADD, (by, repeats))))
    for size, repeats, by in [(3, 1, 0.5), (4, 2, 1.5), (5, 3, 2.5), (5, 3, 3.5)]:
        x = torch.randn(size)
        torch.testing.assert_close(run(x, repeats, by), (x[:, None] + torch.arange(2 * repeats)).sum(1) + by + repeats)


@pytest.mark.slow
def test_a_graph_follows_its_kernel_and_its_objects():
    x = torch.ones(3)
    run = compiled(lambda kernel, f: mapped(kernel(x), f=f, dtype=torch.float16))
    one, two = adding(1), adding(2)
    shifts = [lambda x, n, by=by: x + by for by in (10, 20)]
    cases = [(one, shifts[0]), (two, shifts[0]), (two, shifts[1]), (two, Shift(5)), (two, Shift(6))]
    results = [run(*case) for case in [*cases, (one, Rule(Mode.MULTIPLY, (1, 3)))]]
    assert [y[0].item() for y in results] == [12, 13, 23, 8, 9, 8] and results[0].dtype is torch.float16


def test_using_bundles_and_bound_tensors():
    narrow = bounds.using(pt.Schedule(tile={"n": 32}))

    def function(x, t):
        pair = narrow(x, Layer(t, gain=2.0))
        return pair, mapped.using(pt.Schedule(tile={"n": 64}, warps=2))(pair.high, f=times.bind(t=t))

    x, t, counter = torch.randn(5), torch.randn(5), CompileCounterWithBackend("aot_eager")
    run = compiled(function, counter)
    for _ in range(2):
        with pt.simulate("sm_90a"), observe() as launches:
            pair, y = run(x, t)
    torch.testing.assert_close((*pair, y), (2 * x * t - 1, 2 * x * t + 1, (2 * x * t + 1) * t))
    assert type(pair) is Pair and counter.frame_count == 1
    assert [each.schedule.tile["n"] for each in launches] == [32, 64]


@pt.kernel("[n]!, [n] -> [n]")
def step_all(p, g, old, rate):
    n = pt.tile("n")
    old[n], p[n] = p[n], p[n] - rate * g[n]


def test_lists_of_tensors():
    run, ps = compiled(lambda ps, gs, rate: step_all(ps, gs, rate)), [torch.ones(2, 3), torch.ones(4)]
    for rate in (0.5, 0.25):
        olds = run(ps, [torch.ones(2, 3), torch.ones(4)], rate)
    torch.testing.assert_close((ps, olds), tuple([torch.full((2, 3), x), torch.full((4,), x)] for x in (0.25, 0.5)))
    (old,) = torch.func.vmap(lambda p: step_all([p], [ps[1][:3]], 1.0))(ps[0])
    assert (old == 0.25).all() and (ps[0] == 0).all()


@pytest.mark.slow
def test_what_cannot_be_in_a_graph_runs_between_graphs():
    def function(x):
        return adding(1)(x) + mapped(x, f=Shift(2)) + torch.from_numpy(adding(3)(np.ones(3, np.float32)))

    assert (torch.compile(function, backend="eager")(torch.ones(3)) == 9).all()


def test_a_graph_refuses_outputs_that_have_changed_since_it_was_traced(monkeypatch):
    run = compiled(lambda x: spread(x, repeats=1) + 1)
    assert run(torch.ones(3)).shape == (3, 2)
    monkeypatch.setitem(globals(), "COLUMNS", 3)
    with pytest.raises(RuntimeError, match=r"spread gives .* when it was traced"):
        run(torch.ones(3))


def test_a_graph_records_its_plans_again_once_they_are_forgotten(capsys):
    kernel = adding(1).using(lambda call: print("chosen") or pt.Schedule())
    run = make_fx(lambda x: kernel(x))(torch.ones(3))
    for _ in range(2):
        forget_plans()
        with pt.simulate("sm_90a"):
            run(torch.ones(3))
            run(torch.ones(3))
    assert capsys.readouterr().out == "chosen\n" * 2


def test_wrong_arguments_are_named_while_tracing():
    x = torch.ones(2, 3, device="meta")
    assert affine(x, None, 1.0)[0].shape == (2, 3)
    with pytest.raises(TypeError, match="affine: factor must be a number"):
        affine(x, None, "2")
    with pytest.raises(ValueError, match="affine: weight is on cpu but x is on meta"):
        affine(x, torch.ones(3), 1.0)
    with pytest.raises(Exception, match="affine: weight has n = 4 but x has 3"):
        compiled(lambda x: affine(x, torch.ones(4), 1.0))(torch.ones(2, 3))


def everything(x):
    p, steps = x.clone(), torch.zeros_like(x, dtype=torch.int32)
    old = step(p, x, steps, 0.25, x.shape[0])
    y = mapped(bounds(old, Layer(p, x)).high, f=times.bind(t=x)) + mapped(x, f=Rule(Mode.ADD, (1, 2.5)))
    return spread(y + steps, repeats=2)


def test_opcheck():
    graph = make_fx(everything)(torch.randn(5)).graph
    nodes = [node for node in graph.nodes if str(node.target).startswith("pantile.")]
    assert len(nodes) == 5

    def example(node):
        return torch.ones(node.meta["val"].shape, dtype=node.meta["val"].dtype)

    for node in (nodes[0], nodes[2]):
        torch.library.opcheck(node.target, torch.fx.map_arg(node.args, example))


@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_export(strict, tmp_path):
    sizes = ({0: torch.export.Dim("n", min=2)},)
    program = torch.export.export(Module(everything), (torch.randn(5),), dynamic_shapes=sizes, strict=strict)
    torch.export.save(program, tmp_path / "program.pt2")
    x = torch.randn(9)
    for each in (torch.export.load(tmp_path / "program.pt2"), *[program.run_decompositions({})] * strict):
        assert torch.equal(each.module()(x), everything(x))


def test_a_name_tells_apart_the_arrays_that_kernels_read():
    def reading(table):
        return pt.kernel("n -> n")(lambda x, y: pt.store(y, 0, x[0] + table.shape[0]))

    tables = np.zeros(2), np.ones(2), torch.ones(2), torch.ones(3), np.zeros(2)
    stems = [name_of(reading(table)).rpartition(" ")[0] for table in tables]
    assert len(set(stems)) == 4 and stems[0] == stems[-1]


LOADER = """
import sys, pytest, torch, pantile as pt, pantile.torch_ops
run, (x, y) = torch.export.load("program.pt2").module(), torch.load("data.pt")
with pytest.raises(RuntimeError, match="kernel step .* has not defined"):
    run(x)

@pt.kernel("n!, n, n!: int32 -> n")
def step(p, g, steps, old, rate: float, count: int):
    old[0] = 0

with pytest.raises(RuntimeError, match="kernel step .* has other code"):
    run(x)
sys.path.insert(0, sys.argv[1])
import test_kernels_in_graphs
assert torch.equal(run(x), y)
"""


@pytest.mark.slow
def test_a_saved_program_finds_its_kernels_or_names_them(tmp_path, request):
    x = torch.randn(5)
    torch.export.save(torch.export.export(Module(everything), (x,)), tmp_path / "program.pt2")
    torch.save((x, everything(x)), tmp_path / "data.pt")
    (tmp_path / "loader.py").write_text(LOADER)
    subprocess.run([sys.executable, "loader.py", request.path.parent], cwd=tmp_path, check=True)


@pytest.mark.parametrize(
    ("device", "mode"),
    [
        pytest.param("cpu", None, marks=pytest.mark.slow),
        pytest.param("cuda", None, marks=pytest.mark.gpu),
        pytest.param("cuda", "reduce-overhead", marks=pytest.mark.gpu),
    ],
)
def test_inductor(device, mode):
    def function(p, g, steps, rate):
        return everything(step(p, g, steps, rate, 1))

    run, (p, g) = compiled(function, "inductor", mode=mode), torch.randn(2, 70, device=device)
    p, g, steps = p.clone(), g.clone(), torch.zeros(70, dtype=torch.int32, device=device)
    twins = p.clone(), g, steps.clone()
    for rate in (0.5, 0.5, 0.5, 0.25, 0.125, 1.0):
        torch.testing.assert_close((run(p, g, steps, rate), p, steps), (function(*twins, rate), *twins[::2]))


@pytest.mark.slow
def test_inductors_caches_tell_apart_two_shapes_of_one_kernel(monkeypatch):
    for columns in (2, 3):
        torch.compiler.reset()
        monkeypatch.setitem(globals(), "COLUMNS", columns)
        assert compiled(lambda x: spread(x, repeats=1), "inductor")(torch.ones(3)).shape == (3, columns)
