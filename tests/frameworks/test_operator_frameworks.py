"""One operator, through NumPy, autograd, torch.compile and a stand-in GPU."""

import gc
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import pantile as pt
from pantile.backends import device, interpreter
from pantile.backends.protocol import Function
from pantile.frameworks.torch import library
from pantile.ir.program import Arguments
from pantile.runtime import host
from pantile.runtime.array import Array, window
from pantile.runtime.host import TensorSpec
from pantile.runtime.inspection import compile_call, observe
from pantile.targets import find

SCHEDULE = pt.Schedule(tile={"m": 4, "n": 32})
GAIN = 1.0


@pt.kernel("m n, n? -> m n, m n: float32?", schedule=SCHEDULE)
def scale(x, weight, y, before, factor: float, *, f=None):
    m, n = pt.tile("m n")
    value = x[m, n] * factor * GAIN
    if before is not None:
        before[m, n] = value
    value = value if weight is None else value * weight[n]
    y[m, n] = value if f is None else f(value)


@pt.kernel("m n, m n -> n: float32 = 0", schedule=SCHEDULE)
def column_products(a, b, total):
    m, n = pt.tile("m n")
    pt.atomic_add(total, (n,), pt.sum(a[m, n] * b[m, n], 0))


def shapes(x, weight, *, factor, f):
    if weight is not None and weight.shape != x.shape[-1:]:
        raise ValueError(f"scaled: weight must have shape {list(x.shape[-1:])}")
    return [TensorSpec(x.shape, x.dtype)], [weight, TensorSpec(x.shape, pt.float32)]


def forward(x, weight, *, save, factor, f):
    rows = x.flatten(0, -2)
    before = host.empty(rows.shape, pt.float32) if save else None
    y, _ = scale(rows, weight, factor, out=(None, before), f=f)
    return [y.reshape(x.shape)], [weight, before and before.reshape(x.shape)]


def backward(grads, residuals, wanted, *, factor, f):
    """Right for an `f` that only adds something."""
    dy, (weight, before) = grads[0].flatten(0, -2), residuals
    dx = wanted[0] and scale(dy, weight, factor)[0].reshape(wanted[0].shape)
    return [dx, wanted[1] and column_products(dy, before.flatten(0, -2))]


SCALED = host.Operator(
    "scaled", "x weight?", {"factor": float, "f": pt.Function | None}, shapes, forward, backward, autocast=True
)
TWICE = host.Operator(
    "twice",
    "x",
    {},
    lambda x: ([TensorSpec(x.shape, x.dtype), None, TensorSpec(x.shape[::-1], x.dtype)], []),
    lambda x, save: ([SCALED(x, None, 1.0, None), None, x.mT], []),
    lambda grads, residuals, wanted: [grads[0] or grads[2].mT],  # right when one output is used
)
SHIFT = pt.function(lambda value, table: value + table[0])


def scaled(x, weight=None, factor=2.0, f=None):
    return SCALED(x, weight, factor, f)


def inputs(*shape, dtype=torch.float32):
    return [torch.randn(size, dtype=dtype, requires_grad=True) for size in (shape, shape[-1:])]


def check_gradients(function, x, weight):
    y, expected = function(x, weight), 2 * x * weight
    torch.testing.assert_close(y, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), (x, weight)) for each in (y, expected)))


def test_numpy_and_a_reshape_that_must_copy():
    x = np.arange(24, dtype=np.float32).reshape(2, 3, 4).transpose(1, 0, 2)
    with observe() as launches:
        y = scaled(x)
    np.testing.assert_array_equal(y, 2 * x)
    assert y.flags.c_contiguous and y.base is None
    assert [each.name for each in launches] == ["copy_elements", "scale"]


def test_options_are_checked():
    x = np.ones((2, 2), np.float32)
    with pytest.raises(TypeError, match="scaled: factor must be a number, got '2'"):
        scaled(x, factor="2")
    with pytest.raises(TypeError, match=r"f must be a name or a pt\.function or None"):
        scaled(x, f=abs)
    with pytest.raises(TypeError, match="x must be a tensor, got None"):
        scaled(None)


def test_host_code_is_held_to_its_description():
    wrong = host.Operator("wrong", "x", {}, lambda x: ([x], []), lambda x, save: ([x[0]], []))
    with pytest.raises(RuntimeError, match="but shapes said"):
        wrong(np.ones((2, 2), np.float32))
    writes = host.Operator("wrong", "x", {}, lambda x: ([x], []), lambda x, save: ([host.copy(x.mT, x)], []))
    with pytest.raises(RuntimeError, match="must not write its input x"):
        writes(np.ones((2, 2), np.float32))
    assert wrong.key != writes.key


def test_gradients_are_computed_only_where_needed():
    x, weight = inputs(2, 3, 5)
    check_gradients(scaled, x, weight)
    loss = scaled(x, weight.detach()).sum()
    with observe() as launches:
        loss.backward()
    assert [each.name for each in launches] == ["scale"]


def test_outputs_are_fresh_and_may_be_absent_or_unused():
    x = torch.randn(2, 3, requires_grad=True)
    for function in (TWICE, torch.compile(lambda x: TWICE(x), fullgraph=True, backend="eager")):
        same, absent, flipped = function(x)
        assert absent is None and flipped.is_contiguous() and flipped.data_ptr() != x.data_ptr()
        torch.testing.assert_close((same, flipped), (x, x.T))
        torch.testing.assert_close(torch.autograd.grad(flipped.mul_(3).sum(), x)[0], torch.full((2, 3), 3.0))


def test_higher_derivatives_raise():
    x, weight = inputs(2, 3)
    (dx,) = torch.autograd.grad(scaled(x, weight.detach()).sum(), x, create_graph=True)
    torch.testing.assert_close(dx, 2 * weight.expand(2, 3))
    with pytest.raises(RuntimeError, match="scaled has no second derivative"):
        (dx.sum() + x.sum()).backward()
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        scaled(torch.autograd.forward_ad.make_dual(torch.ones(2, 3), torch.ones(2, 3)))


def test_a_call_holds_on_to_no_tensor():
    gc.disable()
    try:
        x, table = torch.randn(3, 7, requires_grad=True), torch.ones(1)
        y = scaled(x, f=SHIFT.bind(table=table))
        watched = [weakref.ref(tensor) for tensor in (x, table, y)]
        del x, table, y
        assert [each() for each in watched] == [None] * 3
    finally:
        gc.enable()


def test_the_simulator_also_runs_backward():
    x, weight = inputs(5, 8)
    with observe() as launches:
        with pt.simulate("sm_90a"):
            y = scaled(x, weight)
        y.sum().backward()
    assert [each.target.name for each in launches] == ["sm_90a"] * 3
    torch.testing.assert_close(weight.grad, 2 * x.sum(0))


def test_autocast():
    x, weight = inputs(2, 3)
    for function in (scaled, torch.compile(scaled, fullgraph=True, backend="aot_eager")):
        with torch.autocast("cpu", torch.bfloat16):
            y = function(x, weight)
        assert y.dtype is torch.bfloat16
        assert torch.autograd.grad(y.sum(), x)[0].dtype is torch.float32


def test_one_compiled_graph_serves_all_sizes():
    compiled = torch.compile(
        lambda x, weight, factor=2.0: scaled(x, weight, factor), dynamic=True, fullgraph=True, backend="aot_eager"
    )
    check_gradients(compiled, *inputs(2, 3, 5))
    with torch.compiler.set_stance("fail_on_recompile"):
        check_gradients(compiled, *inputs(4, 7, 6))


def test_compiled_code_follows_its_function():
    compiled = torch.compile(lambda x, f, table: scaled(x, f=f.bind(table=table)), fullgraph=True, backend="aot_eager")
    x, other = torch.ones(2, 3, requires_grad=True), pt.function(lambda value, table: value - table[0])
    results = [compiled(x, f, torch.tensor([value])) for f, value in [(SHIFT, 1.0), (SHIFT, 5.0), (other, 5.0)]]
    assert [y[0, 0].item() for y in results] == [3, 7, -3]
    torch.testing.assert_close(torch.autograd.grad(results[2].sum(), x)[0], torch.full((2, 3), 2.0))


def test_opcheck():
    library.register(SCALED.key)
    x, weight = inputs(3, 2, 5)
    x = x.detach().transpose(0, 1).requires_grad_()
    torch.library.opcheck(torch.ops.pantile.scaled.default, (x, weight, 2.0, None, []))


def test_modes_subclasses_and_meta_tensors_see_an_operator():
    class Log(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(str(function))
            return function(*args, **(kwargs or {}))

    class Tagged(torch.Tensor):
        pass

    seen = []
    with Log():
        check_gradients(scaled, *inputs(2, 3))
    assert [name for name in seen if "pantile" in name] == ["pantile.scaled.default", "pantile.scaled_backward.default"]
    assert type(scaled(torch.ones(2, 3).as_subclass(Tagged))) is Tagged
    assert scaled(torch.ones(2, 3, device="meta")).is_meta


def test_the_first_call_may_be_compiled():
    code = """if True:
        from pantile import ops
        import torch
        x = torch.randn(3, 8, requires_grad=True)
        y = torch.compile(lambda x: ops.rms_norm(x), fullgraph=True, backend="eager")(x)
        torch.testing.assert_close(y, torch.nn.functional.rms_norm(x, (8,), eps=1e-6))
    """
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_call_compiles_from_specs():
    specs = TensorSpec((2, 8, 64), pt.bfloat16), TensorSpec((64,), pt.float32)
    kernels = compile_call(scaled, *specs, target="sm_90a", backward=True)
    assert [each.name for each in kernels] == ["scale", "scale", "column_products"]
    assert all(each.resources.registers for each in kernels)


class StandIn(device.Device):
    """Takes CPU addresses for a GPU's, and interprets what it is asked to launch."""

    index, target = 0, find("sm_90a")

    def __init__(self):
        self.stream, self.streams, self.prepared, self.mapped = 7, [], 0, []

    def own_target(self):
        return self.target

    def zero(self, stream, address, count):
        window(address, host.empty((count,), pt.uint8), None, True)[...] = 0

    def copy(self, stream, to, source, count):
        raise AssertionError("PyTorch's tensors are written where they are")

    def allocate_mapped(self, count):
        self.mapped.append(np.zeros(count, np.uint8))
        return (self.mapped[-1].ctypes.data,) * 2

    def load(self, compiled):
        gpu = self

        class Loaded(Function):
            def prepare(self, tensors, sizes, scalars, varying=()):
                gpu.prepared += 1

                def launch(stream, *values):
                    gpu.streams.append(stream)
                    views = {
                        name: window(address, Array(x.memory, 0, x.shape, x.strides), None, True)
                        for (name, x), address in zip(tensors.items(), values)
                    }
                    given = {**scalars, **dict(zip(varying, values[len(tensors) :], strict=True))}
                    interpreter.run(compiled.program, Arguments(views, dict(sizes), given))

                return launch

        return Loaded()


@pytest.fixture
def gpu(monkeypatch):
    stand_in, guards = StandIn(), torch._C._dynamo.guards
    monkeypatch.setattr("pantile.frameworks.torch.tensors.gpu_at", lambda where: stand_in)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: stand_in.stream, raising=False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(guards, "_empty_strided_cuda", lambda *args: guards._empty_strided_cpu(*args).fill_(9))
    monkeypatch.setattr("pantile.runtime.compiled.build", lambda kernels: None)
    monkeypatch.setattr("pantile.runtime.compiled.machine_code", lambda compiled: compiled)
    monkeypatch.setattr("pantile.runtime.variants._Trials.flaw", lambda *arguments: None)
    SCALED.forget()
    yield stand_in
    SCALED.forget()


def warm(*arguments, **options):
    return [scaled(*arguments, **options) for _ in range(3)][-1]


def test_a_warm_call_only_replays_and_reads_the_stream(gpu, monkeypatch):
    warm(torch.randn(2, 3, 8), torch.randn(8))
    monkeypatch.setattr(SCALED, "read_options", lambda values: pytest.fail("took the general path"))
    x, weight, results = torch.randn(2, 3, 8), torch.randn(8), []
    gpu.stream = 11
    thread = threading.Thread(target=lambda: results.append(scaled(x, weight)))
    thread.start()
    thread.join()
    torch.testing.assert_close(results, [2 * x * weight])
    assert gpu.streams == [7, 7, 7, 11] and gpu.prepared == 1


def test_the_shortcut_tells_calls_apart(gpu, monkeypatch):
    room, weight = torch.randn(5, 4), torch.randn(4)
    x = room[:4]
    torch.testing.assert_close(warm(x, weight), 2 * x * weight)
    for other in (x.T, room.flatten()[1:17].view(4, 4), x._neg_view(), x.half()):
        torch.testing.assert_close(warm(other, weight), (2 * other * weight).to(other.dtype))
    torch.testing.assert_close(warm(x), 2 * x)
    torch.testing.assert_close(warm(x, weight, 3), 3 * x * weight)
    for value in (1.0, 2.0):
        torch.testing.assert_close(warm(x, f=SHIFT.bind(table=torch.tensor([value]))), 2 * x + value)
    assert scaled(x.to("meta"), weight.to("meta")).is_meta
    assert scaled(x, torch.nn.Parameter(weight)).requires_grad
    with torch.autocast("cpu", torch.bfloat16):
        assert scaled(x, weight).dtype is torch.bfloat16
    with pytest.raises(TypeError, match="factor must be a number"):
        scaled(x, weight, [2.0])
    monkeypatch.setitem(globals(), "GAIN", 5.0)
    torch.testing.assert_close(scaled(x, weight), 10 * x * weight)


def test_replay_of_scratch_zeros_offsets_and_late_scalars(gpu):
    x, weight = inputs(3, 2, 8, dtype=torch.float32)
    check_gradients(scaled, x.transpose(0, 1), weight)
    kernel, out = scale.using(SCHEDULE), torch.empty(2, 8)
    for factor in (2.0, 3.0):
        kernel(x[1].detach(), None, factor, out=(out, None))
        torch.testing.assert_close(out, factor * x[1])
    assert out._version == 2
    tail = host.Operator(
        "tail", "x", {}, lambda x: ([TensorSpec(x.shape[1:], x.dtype)], []), lambda x, save: ([x[-1]], [])
    )
    torch.testing.assert_close(tail(x.detach()), x[-1])


def test_warm_calls_keep_their_gradients(gpu):
    for _ in range(4):
        check_gradients(scaled, *inputs(3, 8))
    x, weight = inputs(3, 8)
    with torch.no_grad():
        assert not warm(x, weight).requires_grad
    torch.testing.assert_close(torch.autograd.grad(scaled(x.detach(), weight).sum(), weight)[0], 2 * x.sum(0))


def test_a_warm_kernel_never_detaches(gpu, monkeypatch):
    kernel, x = scale.using(SCHEDULE), torch.randn(2, 8, requires_grad=True)
    for given in (x.detach(), x) * 3:
        kernel(given, None, 2.0)
    monkeypatch.setattr(kernel, "_call", lambda *arguments: pytest.fail("took the general path"))
    assert not kernel(x.detach(), None, 2.0)[0].requires_grad
    results = {factor: kernel(x, None, factor)[0] for factor in (2.0, 3.0)}
    for factor, y in results.items():
        assert (torch.autograd.grad(y.sum(), x)[0] == factor).all()


def test_a_warm_kernel_takes_new_scalars_and_notices_shared_memory(gpu, monkeypatch):
    @pt.kernel("m n -> m n")
    def by_rows(x, y, step, *, sign=1):
        m, n = pt.index("m"), pt.tile("n")
        y[m, n] = sign * x[m, n] + step

    x, out = torch.arange(16).view(4, 4), torch.empty(4, 4, dtype=torch.int64).T
    for step, sign in [(1, 1), (2, 1), (3, 1), (2**40, 1), (3, -1), (-4, -1), (5, -1)]:
        assert by_rows(x, step, out=out, sign=sign) is out
        torch.testing.assert_close(out, sign * x + step)
    with monkeypatch.context() as patch:
        patch.setattr(by_rows, "_arrange", lambda *args: pytest.fail("took the general path"))
        torch.testing.assert_close(by_rows(x, 9, out=out, sign=-1), 9 - x)
    expected = 9 - x
    torch.testing.assert_close(by_rows(x, 9, out=x.T, sign=-1), expected)


@pytest.mark.gpu
def test_graph_capture_and_threads_on_a_gpu():
    x, weight = torch.randn(33, 64, device="cuda"), torch.randn(64, device="cuda")
    warm(x, weight)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        total = column_products(scaled(x, weight), x)
    for _ in range(2):
        x.normal_()
        graph.replay()
        torch.testing.assert_close(total, (2 * x * weight * x).sum(0), atol=1e-4, rtol=1e-5)
    check_gradients(scaled, x.requires_grad_(), weight.requires_grad_())
    with pytest.raises(ValueError, match="weight is on cpu but x is on cuda:0"):
        scaled(x, weight.cpu())


def test_the_last_backward_pass_may_spend_the_residuals():
    def first(grads, residuals, wanted):
        return [host.copy(residuals[0])]

    def last(grads, residuals, wanted):
        return [host.copy(grads[0], residuals[0])]

    operator = host.Operator(
        "spending",
        "x",
        {},
        lambda x: ([TensorSpec(x.shape, x.dtype)], [TensorSpec(x.shape, x.dtype)]),
        lambda x, save: ([x], [x]),
        first,
        last_backward=last,
    )
    x, dy = torch.tensor([1.0, 2.0], requires_grad=True), torch.tensor([3.0, 4.0])
    y = operator(x)
    found = [torch.autograd.grad(y, x, dy, retain_graph=retain)[0].tolist() for retain in (True, True, False)]
    assert (found, x.tolist()) == ([[1, 2], [1, 2], [3, 4]], [1, 2])
