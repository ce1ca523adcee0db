"""`pt.print` gives the same text in the interpreter, in the simulator, through a GPU's log, and on a TPU."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest

import pantile as pt
from pantile import simulator
from pantile.backends import simulation
from pantile.compiler.instrument import printing
from pantile.ir.dtypes import BY_NAME, convert, limits
from pantile.ir.verifier import verify
from pantile.ops._registry import Case
from pantile.targets import TARGETS, Feature
from pantile.tools.calls import Call
from pantile.tools.export.bundle import Bundle

GPUS = [name for name, target in TARGETS.items() if not target.has(Feature.VECTOR_CORE)]
FAMILIES = ("sm_90a", "sm_80", "gfx942")


def by_program(text):
    """The simulator prints programs in the order in which they happen to run."""
    return "".join(sorted(text.splitlines(keepends=True), key=lambda line: line.partition("]")[0]))


def through_the_log(kernel, arguments, target):
    """Simulates the program that is emitted for a GPU, and reads its log as the runtime does."""
    queue = []
    with simulation.entered(simulation.Simulation(TARGETS[target], 0, queue=queue)):
        kernel(*arguments)
    ((lowered, given),) = queue
    log, count = np.full(printing.WORDS, 0xA5A5A5A5, np.uint32), np.zeros(1, np.int64)
    given.tensors |= {printing.LOG: log, printing.COUNT: count}
    verify(program := printing.through_memory(lowered))
    simulator.run(program, TARGETS[target], given)
    return printing.read(kernel.name, printing.messages(lowered), log, int(count[0]))


@pytest.fixture
def printed(capsys, monkeypatch):
    """Gives what a kernel prints on a target, once its log is seen to say the same."""
    monkeypatch.setattr(printing, "WORDS", 1 << 18)  # the simulator watches every word

    def run(kernel, *arguments, target):
        capsys.readouterr()
        with pt.simulate(target):
            run.result = kernel(*arguments)
        text = by_program(capsys.readouterr().out)
        if target in GPUS:
            assert sorted(through_the_log(kernel, arguments, target).splitlines()) == sorted(text.splitlines())
        return text

    return run


@pt.kernel("m n -> m n", schedule=pt.Schedule(tile={"m": 2, "n": 4}))
def tour(x, y, scale):
    pt.print("100% {before} the grid")
    m, n = pt.tile("m n")
    tile = x[m, n]
    pt.print(m, n, "scale", scale, tile, {"sums": [pt.sum(tile, 1), None]})
    if m.extent == 1:
        for i in range(2):
            pt.print((i, tile[0] > 6), sep="")
    y[m, n] = tile


X = np.arange(9, dtype=np.float32).reshape(3, 3)
TOUR = """\
tour[0, 0]: 100% {before} the grid
tour[0, 0]: m[0:2] n[0:3] scale 0.1
tour[0, 0]: [[0. 1. 2.]
tour[0, 0]:  [3. 4. 5.]]
tour[0, 0]: {'sums': [[ 3. 12.], None]}
tour[1, 0]: 100% {before} the grid
tour[1, 0]: m[2:3] n[0:3] scale 0.1
tour[1, 0]: [[6. 7. 8.]]
tour[1, 0]: {'sums': [[21.], None]}
tour[1, 0]: (0, [False  True  True])
tour[1, 0]: (1, [False  True  True])
"""


@pytest.mark.parametrize("target", [*GPUS, "tpu_v5e"])
def test_every_target_prints_the_same(printed, target):
    assert printed(tour, X, 0.1, target=target) == TOUR
    np.testing.assert_array_equal(printed.result, X)


def test_the_interpreter_prints_on_every_call_and_python_only_when_tracing(capsys):
    tour(X[2:], 0.1)
    assert capsys.readouterr().out == TOUR.partition("None]}\n")[2].replace("[1, 0]", "[0, 0]").replace("2:3", "0:1")

    @pt.kernel("n ->")
    def both(x):
        print("traced")
        pt.print(pt.span("n") * 2, x[:])

    for _ in range(2):
        both(np.int32([4, 5]))
    assert re.fullmatch(r"(traced\n)+(both\[\]: n\[0:4:2\] \[4 5\]\n){2}", capsys.readouterr().out)


@pt.kernel("n ->")
def elements(x):
    pt.print(x[:], x[1])


def extremes(dtype):
    if dtype.is_float:
        return convert(np.float32([np.nan, -0.3, 1e9, 0, 3]), dtype)
    return np.array([*limits(dtype), 1], dtype.numpy)


@pytest.mark.parametrize("dtype", BY_NAME.values(), ids=str)
def test_every_dtype(printed, capsys, dtype):
    x = extremes(dtype)
    wide = x.astype(np.float32) if dtype.is_float else x
    with np.printoptions(linewidth=200):
        elements(x)
        assert capsys.readouterr().out == f"elements[]: {wide} {wide[1]!s}\n" == printed(elements, x, target="sm_90a")


@pytest.mark.slow
@pytest.mark.parametrize("target", GPUS)
def test_every_dtype_compiles(target):
    for dtype in BY_NAME.values():
        built = elements.compile(extremes(dtype), target=target)
        assert "log_data" in built.source and built.resources.stack_bytes == 0


@pt.kernel("m k, k n -> m n: float32")
def gemm(a, b, c):
    m, n = pt.tile("m n")
    acc = pt.zeros((m, n), pt.float32)
    for k in pt.steps("k"):
        left = a[m, k]
        pt.print(k, left)
        acc = pt.dot(left, b[k, n], acc)
        pt.print(acc)
    pt.print("done")
    c[m, n] = acc


TILE = {"m": 128, "n": 32, "k": 32}
PIPELINES = {
    "ring": ("sm_90a", pt.Schedule(tile=TILE, warps=8, stages=2, loader=True, turns=True, persistent=True)),
    "cluster": ("sm_90a", pt.Schedule(tile=TILE, warps=4, stages=3, loader=True, cluster={"m": 2})),
    "cp.async": ("sm_80", pt.Schedule(tile=TILE, warps=4, stages=3)),
    "prefetch": ("gfx942", pt.Schedule(tile=TILE, warps=4, stages=2)),
}


def expected_gemm(a, b):
    for row in range(0, len(a), 128):
        lines = []
        for k in range(0, len(b), 32):
            left, stop = a[row : row + 128].astype(np.float32), min(k + 32, len(b))
            lines += [f"k[{k}:{stop}]", str(left[:, k:stop]), str(left[:, :stop] @ b[:stop].astype(np.float32))]
        yield from (f"gemm[{row // 128}, 0]: {line}\n" for line in "\n".join([*lines, "done"]).split("\n"))


def small_integers(rows):
    random = np.random.default_rng(0)
    return [random.integers(-3, 4, shape).astype(np.float16) for shape in ((rows, 72), (72, 24))]


@pytest.mark.parametrize("name", PIPELINES)
def test_inside_a_pipeline(printed, name):
    """Each text comes once, though there are two roles, and one block of the cluster has no program."""
    (target, schedule), (a, b) = PIPELINES[name], small_integers(260 if name == "ring" else 70)
    with np.printoptions(threshold=10**6 if name == "cluster" else 1000, linewidth=1000):
        assert printed(gemm.using(schedule), a, b, target=target) == "".join(expected_gemm(a, b))
    np.testing.assert_array_equal(printed.result, a.astype(np.float32) @ b)


def test_printing_does_not_serialise_wgmma():
    built = gemm.using(PIPELINES["ring"][1]).compile(*small_integers(260), target="sm_90a")
    assert "wgmma" in built.source and built.resources.notices == ()


def test_a_users_function_in_attention(capsys):
    @pt.function
    def watched(score, b, h, q, k):
        pt.print("largest", pt.max(score))
        return score

    q = np.ones((1, 5, 1, 64), np.float16)
    with pt.simulate():
        np.testing.assert_array_equal(pt.ops.attention(q, q, q, score_mod=watched), q)
    assert re.fullmatch(r"attention\[[0, ]+\]: largest 8.0\n", capsys.readouterr().out)


def test_inside_with_derivative(capsys):
    def square(x):
        pt.print(x)
        return x * x

    @pt.kernel("n -> n")
    def slope(x, y):
        y[:] = pt.with_derivative(square, x[:])[1]

    assert slope(np.float32([1, 2])).tolist() == [2, 4]
    assert capsys.readouterr().out == "slope[]: [1. 2.]\n"


@pt.kernel("m 128 ->", threads=64)
def lanes(x):
    row, i = pt.index("m"), pt.thread.id()
    if i % 40 == 1:
        pt.print(i > 1, pt.thread.load(x, (row, 2 * i), width=2))


LANES = """\
lanes[0] thread 1: False [2 3]
lanes[0] thread 41: True [82 83]
lanes[1] thread 1: False [130 131]
lanes[1] thread 41: True [210 211]
"""


@pytest.mark.parametrize("target", FAMILIES)
def test_each_thread_prints_for_itself(printed, target):
    assert printed(lanes, np.arange(256, dtype=np.int16).reshape(2, 128), target=target) == LANES


def test_what_was_printed_comes_before_the_simulators_error(capsys):
    @pt.kernel("n ->", threads=1)
    def beyond(x, at):
        pt.print("at", at)
        pt.print(x[at])

    with pytest.raises(pt.SimulationError, match="bounds"), pt.simulate():
        beyond(np.zeros(3, np.int32), 3)
    assert capsys.readouterr().out == "beyond[] thread 0: at 3\n"


def test_a_full_log_keeps_whole_texts_and_says_so(monkeypatch):
    monkeypatch.setattr(printing, "WORDS", 160)
    *lines, last = through_the_log(tour, (X, 0.1), "sm_90a").splitlines(keepends=True)
    assert lines and set(lines) < set(TOUR.splitlines(keepends=True))
    assert re.match(r"tour: \d+% of the output is lost", last)


def test_a_tpu_gets_its_own_prints():
    jax = pytest.importorskip("jax")
    exported = jax.export.export(jax.jit(lambda x: tour(x, 0.1)), platforms=["tpu"])(X)
    assert "tpu_custom_call" in exported.mlir_module() and "callback" not in exported.mlir_module()


def test_refusals():
    @pt.kernel("n ->")
    def wrong(x, *, sep):
        pt.print(x, sep=sep)

    for sep, message in ((" ", r"not memory, got the tensor x \(index it"), (1, "sep must be a string")):
        with pytest.raises(pt.CompileError, match=rf"{message}.*\n.*pt\.print\(x, sep=sep\)"):
            wrong(X[0], sep=sep)
    with pytest.raises(ValueError, match=r"elements calls pt\.print, .* cannot be exported"):
        Bundle("shown", Call("f", lambda x: elements(x), Case("", {"x": (4,)}, dtype=pt.int32)), TARGETS["sm_90a"])


def test_the_manuals_example(tmp_path, capsys):
    page = (Path(__file__).parents[2] / "docs" / "debugging.md").read_text().partition("## Printing")[2]
    code, text = re.search(r"```python\n(.*?)```\s+```\n(.*?)```", page, re.DOTALL).groups()
    (script := tmp_path / "manual.py").write_text(f"import numpy as np\nimport pantile as pt\n{code}")
    runpy.run_path(str(script))
    assert by_program(capsys.readouterr().out) == text


@pytest.mark.gpu
def test_on_a_gpu(capsys):
    import torch

    def on_gpu(kernel, *arguments):
        kernel(*(torch.from_numpy(x).cuda() if isinstance(x, np.ndarray) else x for x in arguments))
        return capsys.readouterr().out

    for _ in range(3):
        assert on_gpu(tour, X, 0.1) == TOUR
    assert sorted(on_gpu(lanes, np.arange(256, dtype=np.int16).reshape(2, 128)).splitlines()) == LANES.splitlines()
    a, b = small_integers(260)
    for _, schedule in PIPELINES.values():
        assert on_gpu(gemm.using(schedule), a, b) == "".join(expected_gemm(a, b))
    for dtype in (each for each in BY_NAME.values() if hasattr(torch, each.name)):
        elements(x := extremes(dtype))
        expected = capsys.readouterr().out
        elements(torch.from_numpy(x.view(np.uint8)).cuda().view(getattr(torch, dtype.name)))
        assert capsys.readouterr().out == expected
    x = torch.from_numpy(X).cuda()
    with pytest.raises(RuntimeError, match="no graph can capture it"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        tour(x, 0.1)
