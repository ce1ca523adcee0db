"""`pt.check` in the interpreter, in the simulator, as the store that a GPU makes, and on a TPU."""

import numpy as np
import pytest

import pantile as pt
from pantile import simulator
from pantile.backends import simulation
from pantile.compiler.instrument import checking
from pantile.ir.verifier import verify
from pantile.targets import TARGETS

FAMILIES = ("sm_90a", "sm_80", "gfx942")
MESSAGE = 'x must be {positive}, "é" or 100%'


@pt.kernel("m n -> m n", schedule=pt.Schedule(tile={"m": 8, "n": 64}))
def by_tile(x, y):
    m, n = pt.tile("m n")
    pt.check(x[m, n] > 0, MESSAGE, got=x[m, n])
    y[m, n] = x[m, n]


@pt.kernel("m n -> m n")
def by_step(x, y):
    m = pt.index("m")
    for n in pt.steps("n", size=32):
        if not pt.all(x[m, n] > 0):
            pt.check(False, MESSAGE)
        y[m, n] = x[m, n]


@pt.kernel("m n -> m n", threads=96)
def by_thread(x, y):
    m, n = pt.index("m"), pt.thread.id()
    if n < pt.size("n"):
        pt.check(x[m, n] > 0, MESSAGE, got=x[m, n])
        y[m, n] = x[m, n]


@pt.kernel("n -> n")
def root(x, y):
    n = pt.tile("n")
    pt.check(x[n] >= 0, "x must not be negative", interpreter_only=True)
    y[n] = pt.sqrt(x[n])


def ones(bad=None):
    """Its last tiles are partial, and their padding is 0."""
    x = np.ones((11, 70), np.int32)
    if bad:
        x[bad] = -7
    return x


def test_the_interpreter_raises_at_the_line_with_the_value():
    assert (by_tile(ones()) == 1).all()
    with pytest.raises(pt.CheckError) as caught:
        by_tile(ones((10, 69)))
    assert isinstance(caught.value, ValueError) and caught.value.message == f"{MESSAGE}, got -7"
    assert "test_checks.py" in str(caught.value) and "pt.check(x[m, n] > 0" in str(caught.value)


@pytest.mark.parametrize("target", FAMILIES)
@pytest.mark.parametrize("kernel", [by_tile, by_step, by_thread])
def test_the_simulator_raises_when_the_kernel_has_ended(kernel, target):
    with pt.simulate(target):
        assert (kernel(ones()) == 1).all()
        for place in ((0, 0), (5, 37), (10, 69)):
            y = np.zeros_like(ones())
            with pytest.raises(pt.CheckError, match="x must be"):
                kernel(ones(place), out=y)
            assert (y == ones(place)).all()


@pytest.mark.parametrize("target", FAMILIES)
@pytest.mark.parametrize("kernel", [by_tile, by_step, by_thread])
def test_a_gpu_stores_the_code_of_the_check(kernel, target):
    for place in (None, (9, 66)):
        queue, flag = [], np.zeros(1, np.uint32)
        with simulation.entered(simulation.Simulation(TARGETS[target], 0, queue=queue)):
            kernel(ones(place))
        ((lowered, given),) = queue
        program = checking.through_memory(lowered)
        verify(program)
        given.tensors[checking.FLAG], given.sizes["1"] = flag, 1
        simulator.run(program, TARGETS[target], given)
        assert flag.tolist() == (list(checking.reported(lowered)) if place else [0])


@pytest.mark.parametrize("target", ["sm_90a", "gfx942"])
def test_it_compiles(target):
    assert by_tile.compile(ones(), target=target).resources.registers


def test_a_check_for_the_interpreter_leaves_nothing_on_a_gpu():
    x = np.float32([4, -1])
    with pytest.raises(pt.CheckError, match="x must not be negative"):
        root(x)
    with pt.simulate():
        np.testing.assert_array_equal(root(x), [2, np.nan])
    assert "check" not in root.compile(x, target="sm_90a").lowered


def test_on_a_tpu():
    pytest.importorskip("jax")
    with pt.simulate("tpu_v5e"):
        assert (by_step(ones()[:2]) == 1).all()
        with pytest.raises(Exception, match="x must be"):
            by_step(ones((1, 69))[:2])


def test_the_message_must_be_text():
    @pt.kernel("n ->")
    def swapped(x):
        pt.check(x[0] > 0, x[0])

    with pytest.raises(pt.CompileError, match="the message of a check must be a string"):
        swapped(np.ones(1, np.float32))
