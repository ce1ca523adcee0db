"""A kernel that prints, launched through each vendor's mock driver."""

import ctypes
import shutil
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest
from tests.backends.cuda import test_cuda_driver
from tests.backends.hip import test_hip_driver

import pantile as pt
from pantile.backends import device
from pantile.backends.cuda import driver as cuda
from pantile.backends.hip import driver as hip
from pantile.compiler.instrument import printing
from pantile.runtime import cache
from pantile.runtime.compiled import machine_code

pytestmark = pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")

LOG, X, STREAM = 0x7F00_0000_1000, 0x7F00_0001_0000, 0x7F12_3456_7000
CUDA_HEADERS = ["-DWITH_HEADER", f"-I{test_cuda_driver.HEADERS}"] if test_cuda_driver.HEADERS else []
VENDORS = {
    "cuda": (cuda, test_cuda_driver.Mock, "cuda/mock_libcuda.c", CUDA_HEADERS, "sm_90a"),
    "hip": (hip, test_hip_driver.Mock, "hip/mock_libamdhip64.c", test_hip_driver.INCLUDE, "gfx942"),
}


@pt.kernel("n ->")
def shown(x, scale: float):
    pt.print("x is", x[pt.index("n")] * scale)


@pytest.mark.parametrize("vendor", VENDORS)
def test_a_launch_waits_for_its_log_and_prints_it(vendor, tmp_path, monkeypatch, capsys):
    driver, kind, source, headers, target = VENDORS[vendor]
    path = tmp_path / "libmock.so"
    subprocess.run(["gcc", "-shared", "-fPIC", *headers, Path(__file__).parent / source, "-o", path], check=True)
    mock, loaded = kind(path), driver.Driver(str(path))
    monkeypatch.setattr(driver, "load", lambda: loaded)
    x = np.zeros(2, np.float32)
    cache.store("0" * 64, machine_code(shown.compile(x, 1.0, target=target)))
    entry = cache.load("0" * 64)
    entry = entry._replace(source=entry.source._replace(entry="entry"), binary=entry.binary._replace(image=b"image\0"))
    mock.set(parameters=len(entry.source.parameters))
    launch = device.get(0, vendor).load(entry).prepare({"x": x}, {"n": 2}, {}, ["scale"])
    records = [struct.pack("4if12x", 0, block, 0, block, value) for block, value in ((1, 2.5), (0, -1))]
    log = struct.pack("q8x", 16) + b"".join(records)
    ctypes.memmove(ctypes.addressof(ctypes.c_char.in_dll(mock.library, "mock_memory")), log, len(log))
    mock.calls()

    launch(STREAM, X, 1.0)
    assert capsys.readouterr().out == "shown[0]: x is -1.0\nshown[1]: x is 2.5\n"
    allocate, *calls = mock.calls()
    assert (allocate.call, allocate.count) == ("allocate", 16 + 4 * printing.WORDS)
    assert [call.call for call in calls] == ["memset", "launch", "read", "wait", "read", "wait"]
    assert {(call.stream, call.device) for call in calls} == {(STREAM, 0)}
    assert (calls[0].address, calls[0].count, calls[4].count) == (LOG, 8, 64)
    given = dict(zip((each.name for each in entry.source.parameters), calls[1].parameters, strict=True))
    assert given == {"x": X, printing.COUNT: LOG, printing.LOG: LOG + 16, "scale": 0x3F800000}

    launch(STREAM, X, 1.0)
    assert mock.calls()[0].call == "memset"
    mock.set(capturing=1)
    with pytest.raises(device.DeviceError, match=r"shown calls pt\.print, .* no graph can capture it"):
        launch(STREAM, X, 1.0)
    assert mock.calls() == []
