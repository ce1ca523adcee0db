"""The way from JAX to a GPU, between a mock of XLA and a driver that records its calls."""

import ctypes
import re
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest
from tests.backends.cuda.test_cuda_driver import library, mock  # noqa: F401
from tests.backends.cuda.test_small_tensor_maps import small_maps
from tests.compiler.split_kernels import everything

import pantile as pt
from pantile.frameworks.jax import buffers, ffi, lowering
from pantile.runtime import host
from pantile.runtime.compiled import machine_code

pytestmark = pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")

INCLUDE = f"-I{jax.ffi.include_dir()}"
STREAM = 0x7F12_3456_7000
X, Y, SCRATCH = (0x7F00_0000_0000 + (number << 24) for number in (1, 2, 3))


def test_constants_and_structs_are_those_of_the_header():
    facts = {"XLA_FFI_API_MAJOR": ffi.VERSION[0], f"XLA_FFI_API_MINOR >= {ffi.VERSION[1]}": 1}
    for name, value in vars(ffi).items():
        if name.startswith("XLA_FFI_") and isinstance(value, int):
            facts[name] = value
        elif name.startswith("XLA_FFI_"):
            for field in (field for field, _ in value._fields_ if not field.startswith("_")):
                facts[f"offsetof({name}, {field})"] = getattr(value, field).offset
                facts[f"sizeof((({name}*)0)->{field})"] = getattr(value, field).size
    facts["offsetof(XLA_FFI_Metadata_Extension, extension_base.type)"] = ffi.Extension.type.offset
    text = '#include "xla/ffi/api/c_api.h"\n'
    text += "".join(f'_Static_assert(({name}) == {value}, "{name}");\n' for name, value in facts.items())
    subprocess.run(["gcc", "-fsyntax-only", INCLUDE, "-xc", "-"], input=text, text=True, check=True)


@pytest.fixture(scope="module")
def xla(tmp_path_factory):
    """Calls the handler, and gives its error if it has one."""
    path = tmp_path_factory.mktemp("xla") / "libxla.so"
    subprocess.run(["gcc", "-shared", "-fPIC", INCLUDE, Path(__file__).with_name("mock_xla.c"), "-o", path], check=True)
    loaded = ctypes.CDLL(str(path))

    def call(key, operands, results, stream=STREAM, device=0):
        addresses = (ctypes.c_void_p * 32)(*operands, *results)
        counts = len(operands), len(results)
        if loaded.mock_call(buffers.HANDLER, key.encode(), *counts, addresses, ctypes.c_void_p(stream), device):
            return ctypes.string_at(ctypes.addressof(ctypes.c_char.in_dll(loaded, "mock_error"))).decode()

    return call


@pytest.fixture
def gpus(mock, monkeypatch):  # noqa: F811
    """Two Hoppers, of which JAX has the first."""
    mock.set(chip=90, parameters=2)
    monkeypatch.setattr(lowering, "_drain_at_exit", lambda platform: None)
    own, first = jax.local_devices, SimpleNamespace(local_hardware_id=0)
    monkeypatch.setattr(
        jax, "local_devices", lambda backend=None: [first] if backend == "cuda" else own(backend=backend)
    )
    return mock


def lowered(function, *arguments):
    """The key and the text of a function's one custom call, for an NVIDIA GPU."""
    text = jax.jit(lambda *x: function(*x)).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
    (line,) = (line for line in text.splitlines() if "custom_call @pantile" in line)
    return re.search(r'plan = "(\w+)"', line)[1], line


@pt.kernel("n -> n!")
def accumulate(x, total):
    n = pt.tile("n")
    total[n] = total[n] + x[n]


def chain(x, *, save):
    """Four launches, through three arrays that start as zeros."""
    for _ in range(4):
        x = accumulate(x, out=host.zeros(x.shape, x.dtype))
    return [x], []


CHAIN = host.Operator("chain", "x", {}, lambda x: ([x], []), chain)


def test_a_plan_runs_on_xlas_stream_device_and_buffers(gpus, xla):
    key, line = lowered(CHAIN, jnp.ones(1024))
    assert line.endswith("-> (tensor<1024xf32>, tensor<8192xui8>)")  # the first and third arrays share their place
    loading = ["load", "attribute", "occupancy"]
    assert [(call.call, call.device) for call in gpus.calls()] == [(call, 0) for call in loading]
    for device in (0, 1):
        assert xla(key, [X], [Y, SCRATCH], device=device) is None
        calls = gpus.calls()
        assert [call.call for call in calls] == loading * device + ["memset", "launch"] * 4
        calls, places = calls[-8:], [X, SCRATCH, SCRATCH + 4096, SCRATCH, Y]
        assert {(call.stream, call.device) for call in calls} == {(STREAM, device)}
        assert [(call.address, call.count) for call in calls[::2]] == [(at, 4096) for at in places[1:]]
        assert [{*call.parameters} for call in calls[1::2]] == [{*places[i : i + 2]} for i in range(4)]


def test_xla_owns_the_workspace_of_a_split(gpus, xla):
    split = everything.using(pt.Schedule(tile={"k": 128}, warps=4, stages=1, split={"k": 64}))
    key, line = lowered(split, jnp.ones(1 << 16))
    assert line.endswith("-> (tensor<f32>, tensor<256xui8>)")
    gpus.calls()
    assert xla(key, [X], [Y, SCRATCH]) is None
    assert [call.call for call in gpus.calls()] == ["launch"] * 2


def test_tensor_maps_follow_the_buffers(gpus, xla):
    a = jax.ShapeDtypeStruct((2048, 256), jnp.bfloat16)
    key, _ = lowered(pt.ops.linear, a, a)
    (launch,) = buffers._KNOWN[key.encode()].plan.steps
    gpus.set(parameters=len(machine_code(launch.kernel).source.parameters))
    for operands in ([X, Y], [Y + 256, X + 512]):
        gpus.calls()
        assert xla(key, operands, [SCRATCH]) is None
        *maps, launch = gpus.calls()
        assert {call.call for call in maps} == {"encode" if operands[0] == X else "replace"}
        assert {*operands, SCRATCH} <= set(launch.parameters)


def test_small_tensor_maps_on_blackwell(gpus, xla, monkeypatch):
    gpus.set(chip=100)
    monkeypatch.setattr(jax, "local_devices", lambda backend=None: [SimpleNamespace(local_hardware_id=1)])
    key, _ = lowered(pt.ops.linear, *(jax.ShapeDtypeStruct((rows, 256), jnp.bfloat16) for rows in (128, 2048)))
    (step,) = buffers._KNOWN[key.encode()].plan.steps
    positions, expected = small_maps(machine_code(step.kernel))
    gpus.set(maps=positions)
    for operands in ([X, Y], [Y + 256, X + 512]):
        assert xla(key, operands, [SCRATCH], device=1) is None
        assert gpus.calls()[-1].maps == expected and len(set(expected)) == 2


def test_what_is_written_is_aliased_or_else_copied_first(gpus, xla):
    key, line = lowered(lambda x, total: accumulate(x, out=total), jnp.ones(1024), jnp.ones(1024))
    assert "operand_index = 1" in line
    gpus.calls()
    assert (xla(key, [X, Y], [Y]), xla(key, [X, Y], [SCRATCH])) == (None, None)
    aliased, copy, apart = gpus.calls()
    assert ({*aliased.parameters}, {*apart.parameters}) == ({X, Y}, {X, SCRATCH})
    assert (copy.to, copy.source, copy.count, copy.stream) == (SCRATCH, Y, 4096, STREAM)


def test_failures_become_xlas_errors(gpus, xla):
    key, _ = lowered(CHAIN, jnp.ones(1024))
    assert "plan 0123 is unknown in this process" in xla("0123", [X], [Y, SCRATCH])
    assert "chain takes 3 buffers, and XLA gave it 2" in xla(key, [X], [Y])
    assert "not on a multiple of 16 bytes" in xla(key, [X + 4], [Y, SCRATCH])
    assert "no cuda device 2" in xla(key, [X], [Y, SCRATCH], device=2)
    assert xla(key, [X], [Y, SCRATCH], stream=None) == "no stream"
    gpus.set(failure=700)
    assert "CUDA_ERROR_MOCK" in xla(key, [X], [Y, SCRATCH])


def test_another_kind_of_gpu_is_refused(gpus, xla):
    gpus.set(chip=80)
    key, _ = lowered(CHAIN, jnp.ones(1024))
    assert "lowered for sm_90a, and Mock 1 (device 1) is another kind" in xla(key, [X], [Y, SCRATCH], device=1)
