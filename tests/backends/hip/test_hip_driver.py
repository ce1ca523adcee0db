"""The HIP back end against a runtime that records its calls."""

import ctypes
import os
import shutil
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
from tests.backends.recording import Recording

from pantile.backends import device
from pantile.backends.codegen.artifacts import Binary, MachineCode, Parameter, Resources, Source
from pantile.backends.hip import driver, hiprtc
from pantile.ir.dtypes import bool_, float32, int32, int64
from pantile.ir.program import GridAxis, Launch

pytestmark = pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")

# Triton's wheel carries a copy of HIP's headers.
ROOTS = [*hiprtc.installations(), *(os.path.join(root, "triton/backends/amd") for root in sys.path)]
HEADERS = next((Path(root, "include") for root in ROOTS if Path(root, "include/hip/hip_runtime_api.h").exists()), None)
INCLUDE = ["-DWITH_HEADER", "-D__HIP_PLATFORM_AMD__", f"-I{HEADERS}"] if HEADERS else []
STREAM, X, Y = 0x7F12_3456_7000, 0x7F00_0001_0000, 0x7F00_0002_0000
MATRIX = SimpleNamespace(shape=(300, 72), strides=(2**33, 1))
PARAMETERS = (
    Parameter("pointer", "x", float32),
    Parameter("pointer", "y", float32),
    Parameter("stride", "y", int64, 0),
    Parameter("size", "m", int32),
    Parameter("scalar", "eps", float32),
    Parameter("scalar", "flag", bool_),
    Parameter("scalar", "seed", int64),
)


def prepare(m=300, **launch):
    binary, source = Binary(b"image\0", Resources(32, 0, 0, 0), ""), Source("", "entry", PARAMETERS)
    entry = MachineCode("scale", "gfx942", source, binary, Launch(256, **launch), (GridAxis("m", 10),))
    tensors = {"y": MATRIX, "unread": MATRIX, "x": MATRIX}
    return device.get(0, "hip").load(entry).prepare(tensors, {"m": m}, {"eps": 0.5, "flag": True}, ["seed", "ignored"])


class Mock(Recording):
    def __init__(self, path):
        super().__init__(path, failure=0, parameters=len(PARAMETERS), blocks=2, devices=2)
        self.set_chip("gfx906")

    def set_chip(self, name):
        (ctypes.c_char * 32).in_dll(self.library, "mock_chip").value = name.encode()

    def current(self):
        index = ctypes.c_int()
        self.library.hipGetDevice(ctypes.byref(index))
        return index.value


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path, source = tmp_path_factory.mktemp("hip") / "libmock.so", Path(__file__).with_name("mock_libamdhip64.c")
    subprocess.run(["gcc", "-shared", "-fPIC", *INCLUDE, source, "-o", path], check=True)
    return path


@pytest.fixture
def mock(library, monkeypatch):
    monkeypatch.delenv("PANTILE_TARGET", raising=False)
    made = Mock(library)
    loaded = driver.Driver(str(library))
    monkeypatch.setattr(driver, "load", lambda: loaded)
    return made


@pytest.mark.skipif(HEADERS is None, reason="needs hip_runtime_api.h")
def test_constants_and_structs_are_those_of_the_header():
    kind, properties = "hipDeviceProp_tR0600", driver.Properties
    facts = {"hipStreamCaptureModeRelaxed": driver.CAPTURE_MODE_RELAXED, f"sizeof({kind})": ctypes.sizeof(properties)}
    for name in (name for name, _ in properties._fields_ if not name.startswith("_")):
        facts[f"offsetof({kind}, {name})"] = getattr(properties, name).offset
        facts[f"sizeof((({kind}*)0)->{name})"] = getattr(properties, name).size
    text = "#include <hip/hip_runtime_api.h>\n#include <stddef.h>\n"
    text += "".join(f'_Static_assert({name} == {value}, "{name}");\n' for name, value in facts.items())
    subprocess.run(["gcc", "-fsyntax-only", *INCLUDE, "-xc", "-"], input=text, text=True, check=True)


def test_detection(mock):
    first, second = device.devices()[-2:]
    assert device.get(0, "hip") is first
    assert (first.name, first.memory_bytes) == ("Mock 0", 192 << 30)
    assert (first.target.name, first.target.multiprocessors) == ("gfx942", 228)
    with pytest.raises(device.DeviceError, match=r"Mock 1 \(device 1\) is gfx906, but .* gfx942"):
        _ = second.target


@pytest.mark.parametrize(
    ("chip", "name", "registers"),
    [("gfx1101", "gfx1100", 196608), ("gfx1102", "gfx1100", 131072), ("gfx1200", "gfx1201", 196608)],
)
def test_relatives_get_the_nearest_target(mock, chip, name, registers):
    mock.set_chip(f"{chip}:xnack-")
    target = device.get(1, "hip").target
    assert (target.name, target.architecture, target.registers) == (name, chip, registers)


@pytest.mark.parametrize("chip", ["gfx908", "gfx1030", "gfx1170", "gfx1250"])
def test_chips_with_other_matrix_instructions_are_refused(mock, chip):
    mock.set_chip(chip)
    with pytest.raises(device.DeviceError, match=f"is {chip}, but .* gfx1151"):
        _ = device.get(1, "hip").target


def test_a_rocm_build_of_pytorch_gets_hip_devices(mock, monkeypatch):
    torch = pytest.importorskip("torch")
    from pantile.frameworks.torch.tensors import gpu_at

    monkeypatch.setattr(torch.version, "hip", "7.1")
    assert gpu_at(torch.device("cuda", 1)).architecture == "gfx906"


def test_no_runtime_or_no_device(mock, library, tmp_path):
    mock.set(devices=0)
    for path, message in ((library, "hipInit failed"), (tmp_path / "absent.so", "cannot be loaded"), (None, "ROCm")):
        with pytest.raises(device.DeviceError, match=message):
            driver.Driver(path and str(path))
    with pytest.raises(device.DeviceError, match="too old"):
        driver.Driver("libc.so.6")


def test_a_launch_passes_everything(mock):
    launcher = prepare(shared_bytes=65536)
    launcher(STREAM, Y, 0, X, -(2**40), 1.5)
    load, launch = mock.calls()
    assert (load.image, load.relaxed, launch.relaxed) == ("image", 1, 0)
    assert (launch.grid, launch.block, launch.shared, launch.stream) == ([30, 1, 1], [256, 1, 1], 0, STREAM)
    assert launch.parameters == [X, Y, 2**33, 300, *struct.unpack("I", struct.pack("f", 0.5)), 1, 2**64 - 2**40]
    prepare(shared_bytes=65536)(0, X, 0, Y, 7, 0)
    (launch,) = mock.calls()  # it is loaded once
    assert (launch.stream, launch.parameters[:2], launch.parameters[-1]) == (0, [Y, X], 7)


@pytest.mark.parametrize(("persistent", "m", "blocks"), [(True, 300, [30]), (True, 2**30, [456]), (False, 0, [])])
def test_grids(mock, persistent, m, blocks):
    prepare(m, persistent=persistent)(0, Y, 0, X, 0, 0)
    calls = mock.calls()
    assert [call.grid[0] for call in calls if call.call == "launch"] == blocks
    assert [(call.threads, call.shared) for call in calls if call.call == "occupancy"] == [(256, 0)] * persistent


def test_more_programs_than_a_persistent_kernel_can_number_are_refused(mock):
    with pytest.raises(device.DeviceError, match="programs, and the limit is 2147483647"):
        prepare(2**40, persistent=True)


def test_failures_raise_and_leave_no_error_behind(mock):
    with pytest.raises(device.DeviceError, match=r"16777215 blocks of 256 threads.*persistent=True"):
        prepare(10 * 2**24)
    launcher = prepare()
    mock.set(failure=700)
    with pytest.raises(device.DeviceError, match=r"launching scale \(30 blocks.*hipErrorMock: it was told to fail"):
        launcher(0, Y, 0, X, 0, 0)
    assert mock.library.hipGetLastError() == 0
    with pytest.raises(device.DeviceError, match="loading scale for gfx942 on Mock 0"):
        prepare(shared_bytes=16)
    mock.set(failure=0, blocks=0)
    with pytest.raises(device.DeviceError, match="does not fit"):
        prepare(persistent=True)


def test_the_callers_device_is_kept(mock):
    with driver.load().on(1):
        prepare()(0, Y, 0, X, 0, 0)
        device.get(0, "hip").zero(STREAM, X, 2**33)
        device.get(0, "hip").zero(STREAM, X, 0)
        assert mock.current() == 1
    _, launch, memset = calls = mock.calls()
    assert {call.device for call in calls} == {0} and launch.call == "launch"
    assert (memset.address, memset.value, memset.count, memset.stream) == (X, 0, 2**33, STREAM)


def test_threads_share_a_launcher(mock):
    launcher = prepare()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: launcher(n, Y + n, 0, X + n, n, 0), range(100)))
    seen = sorted((call.stream, *call.parameters[:2], call.parameters[-1]) for call in mock.calls()[1:])
    assert seen == [(n, X + n, Y + n, n) for n in range(100)]
