"""The CUDA back end against a driver that records its calls."""

import ctypes
import dataclasses
import shutil
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
from tests.backends.recording import Recording

from pantile.backends import device
from pantile.backends.codegen.artifacts import Binary, MachineCode, Parameter, Resources, Source
from pantile.backends.cuda import driver, nvrtc
from pantile.ir.dtypes import bfloat16, bool_, float32, int32, int64
from pantile.ir.program import RAGGED, GridAxis, Launch, TensorMap
from pantile.targets import TARGETS, Feature
from pantile.targets.occupancy import occupancy

pytestmark = pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")

HEADERS = next((Path(root, "include") for root in nvrtc.toolkits() if Path(root, "include/cuda.h").exists()), None)
STREAM, X, Y = 0x7F12_3456_7000, 0x7F00_0001_0000, 0x7F00_0002_0000
MATRIX = SimpleNamespace(shape=(300, 72), strides=(2**33, 1))
PARAMETERS = (
    Parameter("map", "x", bfloat16),
    Parameter("pointer", "y", float32),
    Parameter("stride", "y", int64, 0),
    Parameter("size", "m", int32),
    Parameter("scalar", "eps", float32),
    Parameter("scalar", "flag", bool_),
    Parameter("scalar", "seed", int64),
)


def entry(maps=(TensorMap("x", (1, 0), (64, 128), 128),), **launch):
    binary = Binary(b"image\0", Resources(32, 0, 0, 0), "")
    grid = (GridAxis("m", 10, cluster=launch.get("cluster", 1)),)
    return MachineCode(
        "scale", "sm_90a", Source("", "entry", PARAMETERS), binary, Launch(128, tensor_maps=maps, **launch), grid
    )


def prepare(kernel, m=300):
    tensors = {"y": MATRIX, "unread": MATRIX, "x": MATRIX}
    return device.get(0).load(kernel).prepare(tensors, {"m": m}, {"eps": 0.5, "flag": True}, ["seed", "ignored"])


class Mock(Recording):
    def __init__(self, path):
        super().__init__(path, failure=0, parameters=len(PARAMETERS), delay=0, blocks=2, devices=2, chip=61, maps=0)

    def current(self):
        context = ctypes.c_void_p()
        self.library.cuCtxGetCurrent(ctypes.byref(context))
        return context.value


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("driver") / "libmock.so"
    header = ["-DWITH_HEADER", f"-I{HEADERS}"] if HEADERS else []
    subprocess.run(
        ["gcc", "-shared", "-fPIC", *header, Path(__file__).with_name("mock_libcuda.c"), "-o", path], check=True
    )
    return path


@pytest.fixture
def mock(library, monkeypatch):
    monkeypatch.delenv("PANTILE_TARGET", raising=False)
    made = Mock(library)
    loaded = driver.Driver(str(library))
    monkeypatch.setattr(driver, "load", lambda: loaded)
    return made


@pytest.mark.skipif(HEADERS is None, reason="needs cuda.h")
def test_constants_and_structs_are_those_of_the_header():
    facts = {name: value for name, value in vars(driver).items() if name.startswith("CU_")}
    if "ALLOC_CLASS" not in (HEADERS / "cuda.h").read_text():  # before CUDA 13.5
        del facts["CU_TENSOR_MAP_ALLOC_CLASS_SMALL"]
    for kind in (driver.CUlaunchAttribute, driver.CUlaunchConfig):
        facts[f"sizeof({kind.__name__})"] = ctypes.sizeof(kind)
        for name, _ in kind._fields_:
            facts[f"offsetof({kind.__name__}, {name})"] = getattr(kind, name).offset
            facts[f"sizeof((({kind.__name__}*)0)->{name})"] = getattr(kind, name).size
    text = "#include <cuda.h>\n#include <stddef.h>\n"
    text += "".join(f'_Static_assert({name} == {value}, "{name}");\n' for name, value in facts.items())
    subprocess.run(["gcc", "-fsyntax-only", f"-I{HEADERS}", "-xc", "-"], input=text, text=True, check=True)


def test_detection(mock):
    first, second = device.devices()
    assert device.get(0) is first
    assert (first.name, first.memory_bytes) == ("Mock 0", 80 << 30)
    assert (first.target.name, first.target.multiprocessors) == ("sm_90a", 114)
    with pytest.raises(device.DeviceError, match=r"Mock 1 \(device 1\) is sm_61, but .* sm_90a"):
        _ = second.target
    with pytest.raises(device.DeviceError, match="no cuda device 2"):
        device.get(2)


@pytest.mark.parametrize(
    ("chip", "name", "architecture"),
    [
        (86, "sm_86", "sm_86"),
        (103, "sm_103", "sm_103a"),
        (87, "sm_86", "sm_87"),
        (101, "sm_100", "sm_101a"),
        (110, "sm_103", "sm_110a"),
        (121, "sm_120", "sm_121a"),
        (130, "sm_120", "sm_130"),
    ],
)
def test_each_chip_gets_the_nearest_target(mock, chip, name, architecture):
    mock.set(chip=chip)
    target = device.get(1).target
    assert (target.name, target.architecture) == (name, architecture)
    assert target.has(Feature.SETMAXNREG) == target.has_tma == architecture.endswith("a")
    if name != f"sm_{chip}":
        assert target.shared_bytes == 80 << 10


@pytest.mark.parametrize(("chip", "name"), [(130, "sm_120"), (130, "sm_121"), (121, "sm_120"), (110, "sm_103")])
def test_naming_a_chips_own_target_gives_it_no_more_than_it_has(mock, monkeypatch, chip, name):
    mock.set(chip=chip)
    monkeypatch.setenv("PANTILE_TARGET", name)
    assert device.get(1).target == dataclasses.replace(device.get(1).own_target(), multiprocessors=114)


@pytest.mark.parametrize(("chip", "name", "lacks"), [(130, "sm_100", "setmaxnreg"), (121, "sm_110", "shared")])
def test_a_lowering_that_an_unlisted_chip_cannot_hold_is_refused(mock, monkeypatch, chip, name, lacks):
    mock.set(chip=chip)
    monkeypatch.setenv("PANTILE_TARGET", name)
    with pytest.raises(device.DeviceError, match=f"is sm_{chip} and lacks .*{lacks}"):
        _ = device.get(1).target


def test_another_targets_lowering(mock, monkeypatch):
    mock.set(chip=80)
    monkeypatch.setenv("PANTILE_TARGET", "sm_89")
    target = device.get(0).target
    assert (target.name, target.architecture, target.multiprocessors) == ("sm_89", "sm_90a", 114)
    assert (target.features, target.shared_bytes) == (TARGETS["sm_89"].features, 99 << 10)
    for name, message in (("sm_89", "lacks mma.sync.*e4m3"), ("sm_100", "TMA.*shared memory"), ("a", "one of")):
        monkeypatch.setenv("PANTILE_TARGET", name)
        with pytest.raises(device.DeviceError, match=f"PANTILE_TARGET .*{message}"):
            _ = device.get(1).target


def test_no_driver_or_no_device(mock, library, monkeypatch, tmp_path):
    mock.set(devices=0)
    for path, message in ((library, "cuInit failed"), (tmp_path / "absent.so", "driver was not found")):
        monkeypatch.setattr(driver, "load", lambda path=path: driver.Driver(str(path)))
        assert device.devices() == []
        with pytest.raises(device.DeviceError, match=message):
            device.get(0)


def test_a_launch_passes_everything(mock):
    kernel = entry(shared_bytes=200_000, dependent=True)
    prepare(kernel)(STREAM, Y, 0, X, -(2**40), 1.5)
    load, attribute, encode, launch = mock.calls()
    assert (load.image, load.device, load.mode) == ("image", 0, 2)  # in the mode that a capture allows
    assert (attribute.name, attribute.value) == (8, 200_000)
    assert (encode.type, encode.manner, encode.steps) == (9, [0, 3, 2, 0], [1, 1])
    assert (encode.sizes, encode.strides, encode.box) == ([72, 300], [2**34], [64, 128])
    assert (launch.grid, launch.block, launch.shared) == ([30, 1, 1], [128, 1, 1], 200_000)
    assert (launch.stream, launch.attributes, launch.mode) == (STREAM, {"6": [1, 0, 0]}, 0)
    assert launch.parameters == [X, Y, 2**33, 300, *struct.unpack("I", struct.pack("f", 0.5)), 1, 2**64 - 2**40]
    prepare(kernel._replace())
    assert mock.calls() == []  # it is loaded once


@pytest.mark.parametrize(("share", "room"), [(1, None), (2, 2), (3, 3), (5, 5), (6, None), (7, None)])
def test_a_grid_of_less_than_a_wave_has_room_for_only_its_share(mock, share, room):
    mock.set(blocks=6)
    chip = device.get(0)
    prepare(entry(shared_bytes=512, spread=True), 10 * (share * chip.multiprocessors - 3))(0, Y, 0, X, 0, 0)
    calls = {call.call: call for call in mock.calls()}
    shared = calls["launch"].shared
    assert shared <= calls["attribute"].value
    assert occupancy(chip.target, 128, 32, shared).blocks == room if room else shared == 512


def test_a_warm_launch_patches_only_what_changed(mock):
    launcher = prepare(entry())
    launcher(STREAM, Y, 0, X, 1, 0)
    mock.calls()
    launcher(0, Y + 16, 0, X, 2, 0)
    (launch,) = mock.calls()
    assert (launch.stream, launch.attributes, launch.parameters[:2], launch.parameters[-1]) == (0, {}, [X, Y + 16], 2)
    launcher(0, Y, 0, X + 32, 2, 0)
    replace, launch = mock.calls()
    assert (replace.call, launch.parameters[0]) == ("replace", X + 32)


def test_a_ragged_map(mock):
    prepare(entry((TensorMap("x", (1, 0), (64, 8), 64, ragged=1),)))(0, Y, 0, X, 0, 0)
    encode = mock.calls()[-2]
    assert (encode.sizes[:2], encode.box, encode.manner[1], len(encode.strides)) == ([72, RAGGED], [64, 8, 1, 1], 2, 3)


@pytest.mark.parametrize(
    ("launch", "m", "blocks"),
    [
        ({"persistent": True}, 300, 30),
        ({"persistent": True}, 2**30, 228),
        ({"persistent": True, "cluster": 2}, 2**30, 100),
        ({"persistent": True, "cluster": 4}, 50, 8),
        ({"cluster": 2}, 2**30, 107374184),
        ({}, 0, None),
    ],
)
def test_grids(mock, launch, m, blocks):
    prepare(entry(**launch), m)(0, Y, 0, X, 0, 0)
    calls = mock.calls()
    assert [call.grid[0] for call in calls if call.call == "launch"] == ([blocks] if blocks else [])
    for call in calls:
        if call.call == "clusters":
            assert call.attributes == {"4": [launch["cluster"], 1, 1]} and call.grid[0] % launch["cluster"] == 0


@pytest.mark.parametrize("persistent", [False, True])
def test_more_programs_than_a_kernel_can_number_are_refused(mock, persistent):
    with pytest.raises(device.DeviceError, match="programs, and the limit is 2147483647"):
        prepare(entry(persistent=persistent), 2**40)


def test_failures_raise_and_leave_the_thread_as_it_was(mock):
    launcher = prepare(entry())
    with pytest.raises(device.DeviceError, match="describing x to TMA"):
        launcher(0, Y, 0, X + 2, 0, 0)
    launcher(0, Y, 0, X, 0, 0)
    mock.set(failure=700)
    with pytest.raises(device.DeviceError, match=r"launching scale \(30 blocks.*CUDA_ERROR_MOCK: it was told to fail"):
        launcher(0, Y, 0, X, 0, 0)
    with pytest.raises(device.DeviceError, match="loading scale for sm_90a on Mock 0"):
        prepare(entry(dependent=True))
    mock.set(failure=0, blocks=0)
    with pytest.raises(device.DeviceError, match="does not fit"):
        prepare(entry(persistent=True))
    assert mock.current() is None


@pytest.mark.parametrize("index", [0, 1])
def test_the_callers_context_is_kept(mock, index):
    other = device.get(index)
    with other.driver.inside(other.context):
        prepare(entry())(0, Y, 0, X, 0, 0)
        device.get(0).zero(STREAM, X, 2**33)
        device.get(0).zero(STREAM, X, 0)
        assert mock.current() == other.context.value
    *_, launch, memset = calls = mock.calls()
    assert {call.device for call in calls} == {0} and launch.call == "launch"
    assert (memset.address, memset.value, memset.count, memset.stream) == (X, 0, 2**33, STREAM)


def test_threads_share_a_launcher(mock):
    launcher = prepare(entry())
    mock.set(delay=300)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: launcher(n, Y + n, 0, X + 16 * n, n, 0), range(100)))
    launches = [call for call in mock.calls() if call.call == "launch"]
    seen = sorted((call.stream, call.device, *call.parameters[:2], call.parameters[-1]) for call in launches)
    assert seen == [(n, 0, X + 16 * n, Y + n, n) for n in range(100)]
