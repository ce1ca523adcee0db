"""Users' kernels on a TPU: what they mean in interpret mode, what is generated, and what is refused."""

import numpy as np
import pytest
from tests.backends.pallas.subset_kernels import CALLS

import pantile as pt
from pantile.runtime.array import Array, Memory
from pantile.tpu import OutsideSubset

jax = pytest.importorskip("jax")

QUICK = ("shifted", "packed in place", "integers", "casts")
MATRIX = pt.TensorSpec((256, 512), pt.bfloat16)


def outcome(kernel, arguments):
    """The results, and the arguments afterwards."""
    given = [x.copy() if isinstance(x, np.ndarray) else x for x in arguments]
    return jax.tree.leaves([kernel(*given), given])


@pytest.mark.parametrize("name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in CALLS])
def test_a_kernel_means_what_the_interpreter_says(name):
    with pt.simulate("tpu_v5e"):
        found = outcome(*CALLS[name])
    for got, expected in zip(found, outcome(*CALLS[name]), strict=True):
        if name == "functions":  # a sum of a dozen terms, each good to a few ulp
            np.testing.assert_allclose(got, expected, rtol=1e-6, atol=2e-6)
        else:
            np.testing.assert_array_equal(np.float64(got), np.float64(expected))


@pt.kernel("m n -> m")
def row_sums(x, y):
    m = pt.tile("m")
    acc = pt.zeros((m, 1), pt.float32)
    for n in pt.steps("n"):
        acc += pt.sum(x[m, n], 1, keepdims=True)
    y[m] = acc[:, 0]


def test_the_source_runs_by_itself_and_quotes_the_kernel():
    source = row_sums.compile(pt.TensorSpec((5, 300), pt.float32), target="tpu_v6e").source
    assert "acc += pt.sum(x[m, n], 1, keepdims=True)" in source
    scope = {}
    exec(source, scope)
    x = np.arange(1500, dtype=np.float32).reshape(5, 300)
    np.testing.assert_array_equal(scope["call"](jax.numpy.asarray(x), None, interpret=True)[0], x.sum(1))


def test_loads_have_two_buffers_unless_the_schedule_has_one_stage():
    assert "pltpu.VMEM((2, 128, 128), jnp.bfloat16)" in row_sums.compile(MATRIX, target="tpu_v5e").source
    single = row_sums.using(pt.Schedule(stages=1)).compile(MATRIX, target="tpu_v5e").source
    assert "pltpu.VMEM((128, 128), jnp.bfloat16)" in single and "copies_n" not in single


def test_a_race_raises(monkeypatch):
    from pantile.tpu import prelude

    def refill_too_early(self, tile, destination):
        for _ in range(2):
            self.buffer[...] = tile
            prelude.pltpu.make_async_copy(self.buffer, destination, self.semaphore).start()
        for _ in range(2):
            prelude.pltpu.make_async_copy(self.buffer, destination, self.semaphore).wait()

    @pt.kernel("n -> n")
    def racing(x, y):
        n = pt.tile("n")
        y[n] = x[n]

    monkeypatch.setattr(prelude.Outbox, "send", refill_too_early)
    with pt.simulate("tpu_v5e"), pytest.raises(Exception, match="racing has a race"):
        racing(np.ones(128, np.float32))
    jax._src.dispatch.runtime_tokens.clear()  # the failure would be raised again by the next ordered callback


def test_tiles_that_do_not_fit_are_refused():
    with pytest.raises(pt.CompileError, match=r"row_sums needs \d+ bytes of VMEM"):
        row_sums.using(pt.Schedule(tile={"m": 8192, "n": 8192})).compile(MATRIX, target="tpu_v5e")


@pt.kernel("m n -> m n")
def awkward(x, y, *, how):
    m, n = pt.tile("m n")
    if how == "float16":
        y[m, n] = x[m, n].astype(pt.float16) * 2
    elif how == "atomics":
        pt.atomic_add(y, (m, n), x[m, n])
    elif how == "gather":
        y[m, n] = x[m.index // 2, n]
    elif how == "strided span":
        y[m, n] = x[m, n * 2]
    elif how == "at most two axes":
        y[m, n] = pt.sum(x[m, n][:, :, None] * pt.arange(4), 2)


@pytest.mark.parametrize(
    ("how", "line"),
    [
        ("float16", "astype(pt.float16)"),
        ("atomics", "pt.atomic_add"),
        ("gather", "m.index // 2"),
        ("strided span", "n * 2"),
        ("at most two axes", "[:, :, None]"),
    ],
)
def test_what_a_tpu_cannot_do_is_an_error_at_its_line(how, line):
    with pytest.raises(OutsideSubset, match=how) as caught:
        awkward.compile(MATRIX, how=how, target="tpu_v5e")
    assert "test_tpu_kernels.py" in str(caught.value) and line in str(caught.value)


def test_the_thread_level_is_refused():
    @pt.kernel("n -> n", threads=32)
    def by_threads(x, y):
        y[pt.tile("n").start] = x[0]

    with pytest.raises(OutsideSubset, match="a TPU has no threads"):
        by_threads.compile(pt.TensorSpec((64,), pt.float32), target="tpu_v5e")


@pytest.mark.parametrize(
    ("offset", "shape", "strides"),
    [
        (0, (6, 4, 5), (1, 30, 6)),  # permuted
        (37, (2, 3), (30, 2)),  # a box
        (7, (3, 1, 4), (0, 9, 30)),  # broadcast
        (119, (4, 5), (-7, -1)),  # backwards
        (5, (3, 4), (7, 2)),  # strides that do not nest
        (11, (), ()),
    ],
)
def test_a_view_reads_and_writes_the_elements_that_its_strides_name(offset, shape, strides):
    from pantile.frameworks.jax.views import View

    flat = np.arange(120, dtype=np.int32)
    named = np.lib.stride_tricks.as_strided(flat[offset:], shape, [4 * stride for stride in strides]).copy()
    view = View(Array(Memory(pt.int32, (120,), (1,)), offset, shape, strides), 120)
    np.testing.assert_array_equal(view.read(jax.numpy.asarray(flat)), named)
    if 0 not in strides:
        written = view.write(jax.numpy.asarray(flat), jax.numpy.asarray(-named))
        np.testing.assert_array_equal(written.reshape(-1), np.where(np.isin(flat, named), -flat, flat))
