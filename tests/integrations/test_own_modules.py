"""Whatever `patch` makes of a user's own module, it must go on behaving as its stock twin."""

import copy
import functools
import gc
import math
import pickle
import random
import sys
import types
import weakref
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import pantile
from pantile.integrations import fusions
from pantile.runtime.inspection import observe

LOG, TABLES = [], {}


class Settings:
    scale = 2.0


def module_of(function, **attributes):
    """A module with two linears, a matrix and two vectors, whose `forward` is this function."""
    function.__code__ = function.__code__.replace(co_qualname="Mine.forward")
    members = {name: attributes.pop(name) for name in list(attributes) if name.startswith("_")}
    module = type("Mine", (nn.Module,), {"forward": function, "__module__": function.__module__, **members})()
    module.w, module.b, module.m = (nn.Parameter(values(*shape)) for shape in ((16,), (16,), (16, 16)))
    module.f, module.g = nn.Linear(16, 16), nn.Linear(16, 16)
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


def values(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def outcome(module, given):
    """Its results and its arguments afterwards, or its error."""
    given = copy.deepcopy(given)
    torch.manual_seed(0)
    try:
        return module(*given), given
    except (RuntimeError, TypeError, ValueError) as error:
        return type(error)


def assert_alike(module, *given, change=lambda module: None):
    """Patches a module, then makes a change. Gives the number of kernels that it runs."""
    stock = copy.deepcopy(module)
    pantile.patch(module)
    change(stock), change(module)
    expected = outcome(stock, given)
    with observe() as launches:
        found = outcome(module, given)
    if isinstance(expected, type) or isinstance(found, type):
        assert found is expected
    else:
        tolerance = 0.05 if torch.is_autocast_enabled("cpu") or given[0].dtype is torch.bfloat16 else 1e-4
        torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)
    return len(launches)


def norm(x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


def halves(x):
    return torch.cat((-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]), -1)


def turn(x, cos, sin):
    return x * cos + halves(x) * sin


X, HEADS, COS, SIN = values(2, 3, 16), values(2, 6, 3, 16), values(3, 16), values(3, 16).flip(0)


def masked(self, x, mask):
    mask &= x > 0
    return norm(x) * mask


def unpacked(self, x):
    _, tokens, _ = x.shape
    return norm(x) * tokens


def widened(self, x):
    x.unsqueeze_(0)
    return norm(x) if x.ndim == 4 else 2 * norm(x)


def matched(self, x, pair):
    match pair:
        case (a, _):
            x = x * a
    return norm(x)


def with_result(self, x):
    extra = self.maybe(x)
    return norm(x) if extra is None else 2 * norm(x)


def with_same_name(self, x, extra):
    extra = self.maybe(extra)
    return norm(x) if extra is None else 2 * norm(x)


def viewed(x, a, b=1):
    return x.reshape(a, b, -1)


def heads(self, x):
    return norm(x).view(x.size()[:-1] + (2, 8))  # noqa: RUF005


def iterated(self, x):
    for _ in range(40):
        x = x + torch.tanh(x)
    return norm(x)


def collecting(self, x):
    losses = []
    return norm(self.noting(x, losses)), losses


class Noting(nn.Module):
    def forward(self, x, losses):
        losses.append(x.sum())
        return x


class Nothing(nn.Module):
    def forward(self, x):
        return None


PYTHON = {
    "set of dtypes": (lambda self, x: norm(x) * (2 if x.dtype in {torch.float32, torch.half} else 3), X),
    "set of sizes": (lambda self, x: norm(x) * (2 if x.size(-1) in {16, 32} else 3), X),
    "text of a dtype": (lambda self, x: norm(x) * (2 if "32" in str(x.dtype) else 3), X),
    "formatted device": (lambda self, x: norm(x) * (2 if f"{x.device}" == "cpu" else 3), X),
    "private attribute": (lambda self, x: norm(x) * (2 if hasattr(x, "_version") else 3), X),
    "duck typing": (lambda self, x, k: norm(x) * (k if hasattr(k, "shape") else 3), X, 2.0),
    "writes by an operator": (masked, X, X < 1),
    "too many axes": (unpacked, HEADS),
    "changes its shape": (widened, X),
    "match": (matched, X, (2.0, 3.0)),
    "None in an argument": (lambda self, x, past: norm(x) if past[0] is None else 2 * norm(x), X, [None]),
    "None in a cache": (lambda self, x: norm(x) if self.cache["k"] is None else 2 * norm(x), X),
    "None as a result": (with_result, X),
    "None under a parameter's name": (with_same_name, X, X),
    "sizes for a helper": (lambda self, x: viewed(norm(x), *x.shape[:2]), X),
    "some sizes for a helper": (lambda self, x: viewed(x * 1, *x.shape[:2]) * norm(x), X),
    "product of sizes": (lambda self, x: norm(x) * math.prod([*x.shape[:2], 2]), X),
    "sum of shapes": (heads, X),
    "size of another tensor": (lambda self, x: F.layer_norm(x.sin(), (x.size(-1),)), X),
    "a list that a child fills": (collecting, X),
    "a long chain": (iterated, X),
    "in place on the caller's": (lambda self, x: x.cos() * F.silu(self.same(x), inplace=True), X),
}


@pytest.mark.parametrize("name", PYTHON)
def test_python_that_symbols_could_miss(name):
    forward, *given = PYTHON[name]
    assert_alike(module_of(forward, cache={"k": None}, maybe=Nothing(), noting=Noting(), same=nn.Identity()), *given)


def with_weights(self, q):
    weights = F.dropout(torch.softmax(q @ q.cos().mT / 4, dim=-1), 0.5, self.training)
    return weights @ q, weights


def written_out(self, q):
    return (torch.softmax(q @ q.cos().mT / 4, dim=-1) @ q).view(12, 3, 16)


def dropped_by_keyword(self, q):
    return torch.dropout(torch.softmax(q @ q.cos().mT, dim=-1), 1.0, train=True) @ q


def dropped_by_argument(self, q, drops):
    return F.dropout(torch.softmax(q @ q.cos().mT, dim=-1), 1.0, drops) @ q


def some_heads(self, x, cos, sin):
    q = x[:, :4]
    return (q * cos + halves(q) * sin).relu()


def by_cat(x, cos, sin):
    a, b = x.chunk(2, -1)
    return torch.cat((a * cos - b * sin, b * cos + a * sin), -1)


def in_float(x, cos, sin):
    return x.float() * cos + halves(x).float() * sin


def unless_decoding(x, cos, sin):
    return x if x.shape[-2] == 1 else x * cos + halves(x) * sin


def first_heads(x, cos, sin):
    return x[:, :4] * cos + halves(x[:, :4]) * sin


TURNED = HEADS.transpose(1, 2).contiguous().transpose(1, 2)
NEAR = {
    "linear and a constant": (lambda self, x: x @ self.m + 0.5, X),
    "linear, cut": (lambda self, x: F.linear(x, self.m)[..., :12], X),
    "linear of some tokens": (lambda self, x: F.linear(x[:, :4], self.m), values(2, 6, 16)),
    "linear that flattens": (lambda self, x: x.reshape(x.size(0), x.size(1), -1) @ self.m, values(2, 3, 2, 8)),
    "linear that adds an axis": (lambda self, x: (x @ self.m).view(x.size(0), -1, self.m.size(1)), X[0]),
    "linear with one bias": (lambda self, x: x @ self.m + self.one, X),
    "gate, rounded": (lambda self, x: F.silu(x).to(self.steps.dtype).float() * x.cos(), X),
    "norm of another size": (lambda self, x: F.layer_norm(x, (8,)), X),
    "norm, then a view": (lambda self, x: norm(x.transpose(0, 1)).transpose(0, 1).view(6, 16), X),
    "norm of columns, then a view": (lambda self, x: norm(x.mT).mT.view(6, 16), X),
    "gate, then a view": (lambda self, x: (F.silu(x.mT) * x.cos().mT).mT.view(6, 16), X),
    "attention, then a view": (written_out, HEADS),
    "sdpa, then a view": (lambda self, q: F.scaled_dot_product_attention(q, q, q).view(12, 3, 16), HEADS),
    "attention with its weights": (with_weights, HEADS),
    "dropout by keyword": (dropped_by_keyword, HEADS),
    "dropout by argument": (dropped_by_argument, HEADS, True),
    "rotation, then a view": (lambda self, *given: turn(*given).view(12, 3, 16), HEADS, COS, SIN),
    "joined, then a view": (lambda self, *given: by_cat(*given).view(12, 3, 16), TURNED, COS[:, :8], SIN[:, :8]),
    "written out, then a view": (lambda self, x, c, s: (x * c + halves(x) * s).view(12, 3, 16), HEADS, COS, SIN),
    "rotation of some heads": (some_heads, HEADS, COS, SIN),
    "function of some heads": (lambda self, *given: first_heads(*given), HEADS, COS, SIN),
    "rotation in float32": (lambda self, *given: in_float(*given), *(x.bfloat16() for x in (HEADS, COS, SIN))),
    "rotation of one token": (lambda self, *given: unless_decoding(*given), HEADS[:, :, :1], COS[:1], SIN[:1]),
    "unknown keyword": (lambda self, *given: turn(*given, offset=1), HEADS, COS, SIN),
}


@pytest.mark.parametrize("name", NEAR)
def test_a_near_miss(name):
    forward, *given = NEAR[name]
    assert_alike(module_of(forward, one=nn.Parameter(torch.ones(1)), steps=torch.ones(1, dtype=torch.int8)), *given)


def test_a_bias_that_is_added_under_autocast():
    with torch.autocast("cpu"):
        assert_alike(module_of(lambda self, x: x @ self.m + self.b), X)


def remembered(self, x):
    TABLES[0] = x
    return norm(x)


@functools.cache
def table(size):
    return size


@pytest.mark.parametrize(
    "forward",
    [
        remembered,
        lambda self, x: (LOG.append(x), norm(x)),
        lambda self, x: (print("forward"), norm(x)),
        lambda self, x: (torch.manual_seed(1), norm(x)),
        lambda self, x: norm(x) if torch.rand(1) < 0.5 else x,
        lambda self, x: norm(x) if random.random() < 0.5 else x,
        lambda self, x: norm(x) * table(x.size(1)),
        lambda self, x: norm(x) * self._noise,
    ],
)
def test_patching_has_no_effect_of_a_call(forward, capsys):
    module = module_of(forward, _noise=property(lambda self: torch.rand(16)))
    torch.manual_seed(0)
    states = torch.get_rng_state().tolist(), random.getstate()
    assert "cannot be traced" in pantile.patch(module).left[""]
    assert states == (torch.get_rng_state().tolist(), random.getstate())
    assert not (LOG or TABLES or table.cache_info().currsize or capsys.readouterr().out)


def scaled(self, x):
    y = self._step(self.act(self.f(norm(x)))) * self.gain * Settings.scale
    return y + self.extra(x) if hasattr(self, "extra") else y


def hooked(module):
    LOG.append(nn.modules.module.register_module_forward_hook(lambda each, _, y: y + (type(each) is nn.GELU)))


CHANGES = {
    "number to tensor": lambda module, _: setattr(module, "gain", nn.Parameter(torch.ones(16))),
    "deleted child": lambda module, _: delattr(module, "extra"),
    "instance's method": lambda module, _: setattr(module, "_step", torch.sin),
    "class's method": lambda _, patch: patch.setattr(LOG[0], "_step", lambda self, x: -x),
    "global function": lambda _, patch: patch.setitem(globals(), "norm", torch.sin),
    "reloaded function": lambda _, patch: patch.setattr(norm, "__code__", (lambda x: -x).__code__),
    "reloaded forward": lambda _, patch: patch.setattr(scaled, "__code__", (lambda self, x: -x).__code__),
    "PyTorch's function": lambda _, patch: patch.setattr(torch, "rsqrt", torch.sqrt),
    "class's attribute": lambda _, patch: patch.setattr(Settings, "scale", 3.0),
    "global hook": lambda module, _: hooked(module),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_after_patching(name, monkeypatch):
    module = module_of(scaled, _step=lambda self, x: x.cos(), act=nn.GELU(), gain=1.0, extra=nn.Tanh())
    assert assert_alike(copy.deepcopy(module), X) == 2
    LOG.append(type(module))
    try:
        assert_alike(module, X, change=lambda each: CHANGES[name](each, monkeypatch))
    finally:
        for each in LOG[1:]:
            each.remove()
        LOG.clear()


def cached(self, x):
    self.last = turn(x, COS, SIN)
    return self.last


@pytest.mark.parametrize(
    "change",
    [
        lambda cls, patch: patch.setattr(cls, "forward", lambda self, x: x),
        lambda cls, patch: patch.setattr(cached, "__code__", (lambda self, x: -x).__code__),
        lambda cls, patch: patch.setattr(turn, "__code__", (lambda x, cos, sin: -x).__code__),
        lambda cls, patch: patch.setitem(globals(), "halves", lambda x: x),
    ],
)
def test_a_change_to_code_that_is_not_traced(change, monkeypatch):
    module = module_of(cached)
    assert assert_alike(copy.deepcopy(module), HEADS) == 1
    assert_alike(module, HEADS, change=lambda _, cls=type(module): change(cls, monkeypatch))
    assert_alike(module, HEADS)


class Stepping(nn.Module):
    def __init__(self, shared):
        super().__init__()
        self.shared = shared

    def forward(self, x):
        self.shared.step += 1
        return x


def test_state_that_is_shared_with_a_child():
    shared = types.SimpleNamespace(step=1)
    forward = lambda self, x: norm(self.child(x)) * self.shared.step  # noqa: E731
    assert_alike(module_of(forward, shared=shared, child=Stepping(shared)), X)


def test_a_root_of_a_size():
    def forward(self, q):
        return F.softmax(q @ q.cos().mT * (1.0 / math.sqrt(q.size(-1))), dim=-1) @ q

    assert assert_alike(module_of(forward), HEADS) > 0


class Wide(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.float()).type_as(x)


def test_a_change_to_a_base_class(monkeypatch):
    assert assert_alike(Wide(16), X) == assert_alike(Wide(16), X.bfloat16()) == 1
    assert_alike(Wide(16), X, change=lambda _: monkeypatch.setattr(nn.LayerNorm, "forward", lambda self, x: x))


class Noisy(nn.Module):
    def forward(self, weight):
        return F.dropout(weight, 0.5)


def test_a_later_parametrization_runs_once():
    change = functools.partial(nn.utils.parametrize.register_parametrization, tensor_name="weight")
    assert_alike(nn.LayerNorm(16), X, change=lambda each: change(each, parametrization=Noisy()))


class Doubled(nn.GELU):
    def __call__(self, x):
        return 2 * super().__call__(x)


def test_a_child_that_is_called_in_its_own_way():
    assert_alike(nn.Sequential(nn.Linear(16, 16), Doubled()), X)


def test_a_registry_of_subclasses_is_left_alone():
    registry = {}

    class Registered(nn.Module):
        def __init_subclass__(cls, *, name):
            registry[name] = cls

    class Norm(Registered, name="rms"):
        def forward(self, x):
            return norm(x)

    assert assert_alike(Norm(), X) == 1 and registry == {"rms": Norm}


SOURCE = """
import torch
EPSILON = 1e-6
class Norm(torch.nn.Module):
    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + EPSILON) * {}
"""


def test_a_pickle_runs_the_code_that_its_class_has_now(monkeypatch):
    monkeypatch.setitem(sys.modules, "notebook", notebook := types.ModuleType("notebook"))
    exec(SOURCE.format(2), vars(notebook))
    pantile.patch(module := notebook.Norm())
    saved = pickle.dumps(module)
    exec(SOURCE.format(3), vars(notebook))
    with observe() as launches:
        torch.testing.assert_close(pickle.loads(saved)(X), 3 * norm(X))
    assert len(launches) == 1


def test_code_with_no_module():
    exec(SOURCE.format(2), namespace := {})
    assert assert_alike(namespace["Norm"](), X) == 1
    assert_alike(namespace["Norm"](), X, change=lambda _: namespace.update(EPSILON=1.0))


def test_the_collector_is_no_part_of_a_forward():
    module, thresholds = module_of(unpacked), gc.get_threshold()
    gc.callbacks.append(lambda *_: LOG.clear())
    gc.set_threshold(1, 10**6, 10**6)
    try:
        assert pantile.patch(module).replaced[""] == "rms_norm" and gc.isenabled()
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.pop()


def test_a_patched_model_is_freed_without_the_collector():
    model = nn.Sequential(module_of(unpacked), module_of(remembered), nn.Linear(16, 16), nn.GELU())
    weights = [weakref.ref(each) for each in model.parameters()]
    gc.disable()
    try:
        pantile.patch(model)
        del model
        assert not any(each() is not None for each in weights)
    finally:
        gc.enable()


class Expert(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(8, 8, bias=False, device="meta") for _ in range(3))
        self.act = nn.SiLU()

    def forward(self, x):
        return self.down(self.act(self.gate(x)) * self.up(x))


def test_experts_that_are_alike_are_traced_once():
    model = nn.ModuleList(Expert() for _ in range(100))
    model[7].act, model[8].up = nn.Softplus(), nn.Linear(8, 8, dtype=torch.float64)
    model[9].act.register_forward_hook(lambda *_: None)
    with mock.patch.object(fusions, "trace", wraps=fusions.trace) as trace:
        report = pantile.patch(model)
    assert 0 < trace.call_count < 12
    assert [at for at in range(100) if report.replaced.get(str(at)) != "silu_mul"] == [7, 8, 9]
