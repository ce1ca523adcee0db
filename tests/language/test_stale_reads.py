"""However a value is read, and by whichever kind of user's code, the call after it has changed uses the new one."""

import builtins
import collections
import contextvars
import dataclasses
import enum
import functools
import json
import operator
import os
import random
import time
import types

import numpy as np
import pytest

import pantile as pt
from pantile import host
from pantile.ops._registry import entries
from pantile.runtime.inspection import observe, record_call

ONE = np.ones(1, np.float32)
exp = np.arange(3.0)  # unrelated to pt.exp
READERS = {}


def reader(make):
    """`make(tmp_path, monkeypatch)` gives a function that reads 2, and one that changes that to 3."""
    READERS[make.__name__] = make
    return make


def on_config(name, read):
    def make(*_):
        class Config:
            def __init__(self):
                self.gain, self.table = 2, np.zeros(3)

            def get_gain(self):
                return self.gain

            value = property(get_gain)
            __call__ = get_gain

            def __getitem__(self, key):
                return self.gain

            def __float__(self):
                return float(self.gain)

            def __iter__(self):
                yield self.gain

            def __rmul__(self, other):
                return other * self.gain

        cfg = Config()
        return (lambda: read(cfg)), lambda: setattr(cfg, "gain", 3)

    READERS[name] = make


for _name, _read in {
    "getattr": lambda cfg: getattr(cfg, "gain", 1),
    "computed name": lambda cfg: getattr(cfg, "ga" + "ni"[::-1]),
    "vars": lambda cfg: vars(cfg)["gain"],
    "__dict__": lambda cfg: cfg.__dict__.get("gain"),
    "attrgetter": lambda cfg: operator.attrgetter("gain")(cfg),
    "str.format": lambda cfg: int("{.gain}".format(cfg)),  # noqa: UP032
    "method": lambda cfg: cfg.get_gain(),
    "property": lambda cfg: cfg.value,
    "__call__": lambda cfg: cfg(),
    "__getitem__": lambda cfg: cfg["gain"],
    "__float__": lambda cfg: float(cfg),
    "__iter__": lambda cfg: sum(x for x in cfg),
    "__rmul__ in a list": lambda cfg: functools.reduce(operator.mul, [1, cfg]),
    "packed arguments": lambda cfg: (lambda *args: sum(map(float, args)))(cfg),
}.items():
    on_config(_name, _read)


def on_mapping(name, wrap):
    def make(*_):
        inner = {"gain": 2}
        outer = wrap(inner)
        return (lambda: outer["gain"]), lambda: (outer if hasattr(outer, "clear") else inner).update(gain=3)

    READERS[name] = make


for _wrap in (collections.UserDict, collections.OrderedDict, collections.ChainMap, types.MappingProxyType):
    on_mapping(_wrap.__name__, _wrap)


@reader
def absent_attribute(*_):
    cfg = types.SimpleNamespace()
    return (lambda: 3 if hasattr(cfg, "gain") else 2), lambda: setattr(cfg, "gain", 0)


@reader
def default_of_getattr(*_):
    module = types.ModuleType("settings")
    return (lambda: getattr(module, "gain", 2)), lambda: setattr(module, "gain", 3)


@reader
def environment(_, monkeypatch):
    monkeypatch.setenv("GAIN", "2")
    return (lambda: int(os.environ["GAIN"])), lambda: monkeypatch.setenv("GAIN", "3")


@reader
def unset_environment(_, monkeypatch):
    return (lambda: int(os.getenv("GAIN", "2"))), lambda: monkeypatch.setenv("GAIN", "3")


@reader
def array_item(*_):
    gain = np.float32([2])
    return (lambda: gain.item()), lambda: gain.fill(3)


@reader
def view_of_an_array(*_):
    gain = np.float32([[2]])
    return (lambda: gain.T.sum().item()), lambda: gain.fill(3)


@reader
def tensor_item(*_):
    gain = pytest.importorskip("torch").tensor(2.0)
    return (lambda: gain.item()), lambda: gain.data.fill_(3)


@reader
def buffer_of_a_module(*_):
    torch = pytest.importorskip("torch")
    layer = torch.nn.Linear(1, 1)
    layer.register_buffer("gain", torch.tensor(2.0))
    return (lambda: layer.gain.item()), lambda: layer.gain.fill_(3)


@reader
def class_getitem(*_):
    class Table:
        gain = 2

        def __class_getitem__(cls, key):
            return cls.gain

    return (lambda: Table["gain"]), lambda: setattr(Table, "gain", 3)


@reader
def class_of_a_new_object(*_):
    class Scale:
        gain = 2

    return (lambda: Scale().gain), lambda: setattr(Scale, "gain", 3)


@reader
def replaced_property(*_):
    class Scale:
        gain = property(lambda self: 2)

    scale = Scale()
    return (lambda: scale.gain), lambda: setattr(Scale, "gain", property(lambda self: 3))


@reader
def slots_and_asdict(*_):
    @dataclasses.dataclass(slots=True)
    class Scale:
        gain: int

    scale = Scale(2)
    return (lambda: dataclasses.asdict(scale)["gain"]), lambda: setattr(scale, "gain", 3)


@reader
def dynamic_attribute(*_):
    store = {"gain": [2]}

    class Copies:
        def __getattr__(self, name):
            return list(store[name]) if name in store else object.__getattribute__(self, name)

    copies = Copies()
    return (lambda: copies.gain[0]), lambda: store.update(gain=[3])


@reader
def bound_method(*_):
    settings = {"gain": 2}
    get = settings.get
    return (lambda: get("gain")), lambda: settings.update(gain=3)


@reader
def partial(*_):
    settings = collections.deque([2])
    get = functools.partial(operator.getitem, settings, 0)
    return (lambda: get()), lambda: settings.appendleft(3)


@reader
def attribute_of_a_function(*_):
    def holder():
        return holder.gain

    holder.gain = 2
    return (lambda: holder()), lambda: setattr(holder, "gain", 3)


@reader
def module_without_source(*_):
    module = types.ModuleType("settings")
    exec("class Box: gain = 2\ndef inner(box): return box.gain\ndef get(): return inner(Box)", vars(module))
    return (lambda: module.get()), lambda: setattr(module.Box, "gain", 3)


@reader
def cleared_cache(*_):
    settings = [2]
    get = functools.cache(lambda: settings[0])
    return (lambda: get()), lambda: (settings.insert(0, 3), get.cache_clear())


@reader
def library_decorator(*_):
    settings = [2]
    get = functools.singledispatch(lambda index: settings[index])
    return (lambda: get(0)), lambda: settings.insert(0, 3)


@reader
def generator_with_a_pattern(*_):
    cfg = types.SimpleNamespace(gain=2)

    def values():
        match cfg:
            case object(gain=found):
                yield found

    return (lambda: sum(values())), lambda: setattr(cfg, "gain", 3)


@reader
def setter_of_a_new_object(*_):
    settings = [2]

    class Box:
        def scale(self, value):
            self.scaled = value * settings[0]

        value = property(None, scale)

    def read():
        box = Box()
        box.value = 1
        return box.scaled

    return read, lambda: settings.insert(0, 3)


@reader
def context_variable(*_):
    gain = contextvars.ContextVar("gain", default=2)
    return (lambda: gain.get()), lambda: gain.set(3)


@reader
def added_builtin(_, monkeypatch):
    monkeypatch.setattr(builtins, "GAIN", 2, raising=False)
    return (lambda: GAIN), lambda: monkeypatch.setattr(builtins, "GAIN", 3)  # noqa: F821


@reader
def file(tmp_path, _):
    path = tmp_path / "gain.json"
    path.write_text("2")
    return (lambda: json.loads(path.read_text())), lambda: path.write_text("3")


@reader
def file_by_name(tmp_path, _):
    name = str(tmp_path / "gain")
    return (lambda: 2 + os.path.exists(name)), lambda: os.mkdir(name)


@reader
def generator_state(*_):
    generator = random.Random(0)
    first = generator.getstate()
    return (lambda: 2 + (generator.getstate() != first)), generator.random


def in_kernel(read):
    @pt.kernel("n -> n")
    def kernel(x, y):
        y[:] = x[:] * read()

    return kernel


@pt.kernel("n -> n")
def apply(x, y, *, f):
    y[:] = f(x[:])


@pt.kernel("n -> n")
def times(x, y, *, gain):
    y[:] = x[:] * gain


def in_function(read):
    return functools.partial(apply, f=pt.function(lambda x: x * read()))


def in_host_code(read):
    def forward(x, save):
        return [times(x, gain=read())], []

    return host.Operator("reading", "x", {}, lambda x: ([pt.TensorSpec(x.shape, x.dtype)], []), forward)


def in_outputs(read):
    @pt.kernel("n -> m", outputs=lambda x: (int(read()),))
    def kernel(x, y):
        y[:] = 1

    return lambda x: len(kernel(x))


def in_schedule(read):
    @pt.kernel("n -> n", schedule=lambda call: pt.Schedule(tile={"n": 16 << int(read())}))
    def kernel(x, y):
        n = pt.tile("n")
        y[n] = x[n]

    def call(x):
        with pt.simulate("sm_90a"), observe() as launched:
            kernel(x)
        return launched[0].schedule.tile["n"].bit_length() - 5

    return call


@pytest.mark.parametrize("place", [in_kernel, in_function, in_host_code, in_outputs, in_schedule])
@pytest.mark.parametrize("name", READERS)
def test_the_next_call_uses_the_new_value(name, place, tmp_path, monkeypatch):
    read, change = READERS[name](tmp_path, monkeypatch)
    call = place(read)
    assert [call(ONE), call(ONE)] == [2, 2]
    change()
    assert call(ONE) == 3


def test_the_clock_and_random_numbers_are_read_on_every_call():
    for read in (lambda: time.perf_counter() % 64, lambda: random.random(), lambda: np.random.rand()):
        kernel = in_kernel(read)
        assert len({kernel(ONE).item() for _ in range(3)}) == 3


UNWATCHED = {"tensor_item", "buffer_of_a_module", "dynamic_attribute", "cleared_cache", "generator_state"}
UNWATCHED |= {"library_decorator", "context_variable"}


@pytest.mark.parametrize("name", [x for x in READERS if x not in UNWATCHED and not x.startswith("file")])
def test_what_can_be_watched_is_not_traced_again(name, tmp_path, monkeypatch):
    (read, _), traces = READERS[name](tmp_path, monkeypatch), []

    @pt.kernel("n -> n")
    def kernel(x, y):
        traces.append(None)
        y[:] = x[:] * read()

    kernel(ONE)
    count = len(traces)
    assert kernel(ONE) == 2
    assert len(traces) == count


def test_ordinary_python_keeps_the_trace():
    traces, mode = [], enum.Enum("Mode", "fast slow")
    pair = collections.namedtuple("Pair", "low high")

    @dataclasses.dataclass(frozen=True)
    class Limits:
        low: float

    @pt.kernel("n -> n")
    def kernel(x, y, *, how, limits):
        traces.append(f"{how} {limits!r}")
        ends = pair(np.finfo(np.float32).min, float(np.sqrt(np.prod([2, 8]))))
        y[:] = pt.clamp(x[:] * 9, max(ends.low, Limits(limits.low).low), ends.high) if how == mode.fast else 0

    assert [kernel(ONE, how=mode.fast, limits=Limits(0.0)) for _ in range(3)] == [4, 4, 4]
    assert len(traces) == 1


def test_an_unchanged_program_is_not_compiled_again():
    kernel = in_kernel(lambda: 2 + (time.time() < 0))
    with pt.simulate("sm_90a"), observe() as launched:
        assert [kernel(ONE), kernel(ONE)] == [2, 2]
    assert launched[0] is launched[1]
    assert "time.time cannot be watched" in launched[0].slow_paths[0]


def test_compile_time_objects_that_change_or_only_seem_equal():
    @dataclasses.dataclass(unsafe_hash=True)
    class Named:
        name: str
        gain: float = dataclasses.field(compare=False)

    @pt.kernel("n -> n")
    def kernel(x, y, *, cfg):
        y[:] = x[:] * cfg.gain

    first = Named("a", 2)
    assert [kernel(ONE, cfg=first), kernel(ONE, cfg=Named("a", 3))] == [2, 3]
    first.gain = 4
    assert [kernel(ONE, cfg=first), kernel(ONE, cfg=Named("a", 2))] == [4, 2]
    assert [bool(np.signbit(times(ONE, gain=np.float32(zero)))) for zero in (0.0, -0.0)] == [False, True]


def test_a_compile_time_dict_may_have_attributes_too():
    class Settings(dict):
        def __init__(self, gain):
            self.gain = gain

    @pt.kernel("n -> n")
    def kernel(x, y, *, cfg):
        y[:] = x[:] * cfg.gain

    assert [kernel(ONE, cfg=Settings(gain)) for gain in (2, 3)] == [2, 3]


def test_functions_that_differ_out_of_sight_share_no_trace():
    def make(gain):
        class Config:
            __slots__ = ("hidden",)

            def __repr__(self):
                return "Config"

        cfg = Config()
        cfg.hidden = gain
        return pt.function(lambda x: x * getattr(cfg, "hidden"))  # noqa: B009

    assert [apply(ONE, f=make(gain)) for gain in (2, 3)] == [2, 3]


def test_functions_beside_methods_cycles_and_unrelated_tensors():
    class Config:
        def __init__(self):
            self.factor, self.exp, self.me, self.loop = 2, np.ones(2), self, []
            self.loop.append(self.loop)

        def gain(self):
            return self.me.factor * len(self.loop)

        def scale(self, x):
            return x * self.gain()

    cfg = Config()
    functions = [lambda x: x * cfg.gain(), cfg.scale, lambda x: pt.exp(x - 1) * cfg.factor]
    functions = [pt.function(each) for each in functions]
    assert [apply(ONE, f=f) for f in functions] == [2, 2, 2]
    cfg.factor = 3
    assert [apply(ONE, f=f) for f in functions] == [3, 3, 3]
    assert apply(ONE * 0, f=pt.function(lambda x: pt.exp(x))) == 1
    with pytest.raises(TypeError, match="captures a tensor"):
        pt.function(lambda x: x * cfg.exp[0])


def test_equal_functions_stay_apart_under_jax():
    jax = pytest.importorskip("jax")

    def make(cfg):
        return pt.function(lambda x: x * cfg.gain)

    first, second, x = types.SimpleNamespace(gain=2), types.SimpleNamespace(gain=2), jax.numpy.ones((1, 1))
    assert pt.ops.linear(x, x, activation=make(first)) == 2
    first.gain = 3
    assert pt.ops.linear(x, x, activation=make(second)) == 2
    assert jax.jit(lambda x: pt.ops.linear(x, x, activation=make(first)))(x) == 3


def test_a_compiled_graph_sees_the_change(monkeypatch):
    torch = pytest.importorskip("torch")
    f, x = pt.function(lambda x: x * int(os.environ.get("GAIN", "2"))), torch.ones(1, 1)
    call = torch.compile(lambda x: pt.ops.linear(x, x, activation=f), backend="eager", fullgraph=True)
    assert call(x) == 2
    monkeypatch.setenv("GAIN", "3")
    assert call(x) == 3


def test_the_librarys_kernels_are_never_traced_again():
    for entry in entries():
        for case in (each for each in entry.cases if each.quick):
            specs = {name: pt.TensorSpec(x.shape, x.dtype or case.dtype) for name, x in case.specs.items()}
            plan = record_call(entry.function, (), {**specs, **case.options}, None, case.gradients)
            assert plan.validity()(), (entry.name, case.name)
