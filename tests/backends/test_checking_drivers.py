"""A kernel with a `pt.check`, launched through each vendor's mock driver, from C, and on a GPU."""

import ctypes
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
from tests.backends.test_printing_drivers import VENDORS
from tests.tools.export import test_c_export

import pantile as pt
from pantile import targets
from pantile.backends import checking as flags
from pantile.backends import device
from pantile.compiler.instrument import checking
from pantile.ops._registry import Case
from pantile.runtime import replay
from pantile.runtime.array import Memory
from pantile.runtime.compiled import machine_code
from pantile.runtime.recorder import record
from pantile.tools.calls import Call
from pantile.tools.export import launcher
from pantile.tools.export.bundle import Bundle

pytestmark = pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")

MAPPED, X, STREAM = 0x7F00_0000_2000, 0x7F00_0001_0000, 0x7F12_3456_7000
MESSAGE = 'x must be positive */ "é" \\ {} ??/'


@pt.kernel("n! ->")
def doubled(x):
    n = pt.tile("n")
    pt.check(x[n] > 0, MESSAGE)
    x[n] = 2 * x[n]


@pt.kernel("n! ->")
def halved(x):
    n = pt.tile("n")
    x[n] = x[n] / 2


def mocked(vendor, folder, monkeypatch):
    driver, kind, source, headers, _ = VENDORS[vendor]
    path = folder / "libmock.so"
    subprocess.run(["gcc", "-shared", "-fPIC", *headers, Path(__file__).parent / source, "-o", path], check=True)
    mock, loaded = kind(path), driver.Driver(str(path))
    monkeypatch.setattr(driver, "load", lambda: loaded)
    monkeypatch.setattr(flags, "_FLAGS", {})
    return mock, ctypes.c_uint32.in_dll(mock.library, "mock_pinned"), device.get(0, vendor)


@pytest.mark.parametrize("vendor", VENDORS)
def test_any_later_call_raises_once_and_none_waits(vendor, tmp_path, monkeypatch):
    mock, word, gpu = mocked(vendor, tmp_path, monkeypatch)
    place = SimpleNamespace(device=gpu, stream=lambda: STREAM, wrote=lambda x: None)

    def prepared(kernel):
        x = Memory(pt.float32, (4,), (1,), 0, "x").whole()
        plan = record(lambda _: [kernel(x)][:0], [x], gpu.target)
        run = replay.make(plan, place)
        return plan.steps[0].kernel, lambda: run([None], [X], ())

    mock.set(parameters=1)
    _, unchecked = prepared(halved)
    assert "pin" not in [call.call for call in mock.calls()]
    (kernel, checked), _ = prepared(doubled), prepared(doubled)
    (pin,) = (call for call in mock.calls() if call.call == "pin")
    assert pin.device == 0 and (pin.mode == 2 if vendor == "cuda" else pin.relaxed)  # so it is legal in a capture

    names = [each.name for each in machine_code(kernel).source.parameters]
    mock.set(parameters=len(names))
    checked()
    (launch,) = mock.calls()
    assert dict(zip(names, launch.parameters, strict=True))[checking.FLAG] == MAPPED

    mock.set(parameters=1)
    for later in (checked, unchecked, pt.raise_failed_checks):
        (word.value,) = checking.reported(kernel.program)
        with pytest.raises(pt.CheckError, match=r"(?s)x must be positive.*earlier call on Mock.*pt\.check\(x"):
            later()
        assert mock.calls() == []
        later()
        assert {call.call for call in mock.calls()} <= {"launch"}


@pytest.mark.skipif(test_c_export.HEADERS is None, reason="needs cuda.h")
def test_an_export_refuses_to_launch_until_the_failure_is_read(tmp_path, monkeypatch):
    mock, word, gpu = mocked("cuda", tmp_path, monkeypatch)
    bundle = Bundle(
        "f", Call("f", lambda x: doubled(x), Case("", {"x": (4,)}, dtype=pt.float32)), targets.find("sm_90a")
    )
    for name, data in launcher.files(bundle).items():
        (tmp_path / name).write_bytes(data)
    built, kernels = test_c_export.library(tmp_path, "f", tmp_path / "libmock.so"), ctypes.create_string_buffer(1024)
    built.f_failure.restype = ctypes.c_char_p
    arguments = kernels, *map(ctypes.c_void_p, (STREAM, X, 0))
    mock.set(parameters=2)
    with gpu.driver.inside(gpu.context):
        assert built.f_load(kernels, bytes(tmp_path)) == built.f_launch(*arguments) == 0
        assert sorted(mock.calls()[-1].parameters) == [MAPPED, X] and built.f_failure(kernels) is None
        (word.value,) = checking.reported(bundle.steps[0].kernel.program)
        assert built.f_launch(*arguments) == 710 and mock.calls() == []
        assert built.f_failure(kernels).decode() == MESSAGE
        assert built.f_launch(*arguments) == 0
        built.f_unload(kernels)
    assert mock.calls()[-1].call == "unpin"


@pytest.mark.gpu
def test_on_a_gpu_and_in_a_graph(monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(flags, "_FLAGS", {})  # so the flag is pinned during the capture
    kernel, x, graph = doubled.using(pt.Schedule(warps=2)), torch.ones(300, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        kernel(x)
    graph.replay()
    assert (x == 2).all()
    pt.raise_failed_checks()
    x[299] = -1
    for bad in (graph.replay, lambda: kernel(x)):
        before = x.clone()
        bad()
        assert torch.equal(x, 2 * before)
        with pytest.raises(pt.CheckError, match="x must be positive"):
            halved(x)
        halved(x)
        assert torch.equal(x, before)
