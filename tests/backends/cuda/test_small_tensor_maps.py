"""Since Blackwell, the map of a tensor that spans under 128 KiB must not be in the large allocation class."""

import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
from tests.backends.cuda.test_cuda_driver import Mock, X, Y, entry, library, mock  # noqa: F401
from tests.tools.export import test_c_export as exports

from pantile import targets
from pantile.backends import device
from pantile.backends.cuda import driver
from pantile.ir.program import TensorMap
from pantile.tools import parsing
from pantile.tools.export.bundle import Bundle

pytestmark = pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")

LARGE, SMALL = 2**64 - 1, 2**64 - 1 - 2**21
"""Bits 64 to 127 of a map. The mock sets them all."""


def launches(recorder, chip, shape, strides, ragged=None):
    """The driver's calls for a new map, for the same address again, and for another."""
    recorder.set(chip=chip, maps=1)
    x, kernel = SimpleNamespace(shape=shape, strides=strides), entry((TensorMap("x", (1, 0), (64, 8), 128, ragged),))
    launch = device.get(1).load(kernel).prepare({"y": x, "x": x}, {"m": 8}, {"eps": 0, "flag": 0, "seed": 0})
    recorder.calls()
    for address in (X, X, X + 4096):
        launch(0, Y, address)
    return recorder.calls()


@pytest.mark.parametrize("ragged", [None, 1])
@pytest.mark.parametrize(
    ("chip", "shape", "strides", "bits"),
    [
        *((chip, (16, 64), (128, 1), SMALL) for chip in (100, 103, 107, 110, 120, 121)),
        (100, (1, 64), (2**30, 1), SMALL),
        (100, (1024, 63), (64, 1), SMALL),  # 2 bytes short
        (100, (1024, 64), (64, 1), LARGE),
        (100, (2, 64), (65536, 1), LARGE),  # few elements, far apart
        (100, (4096, 64), (8, 1), SMALL),  # many, which overlap
        (90, (16, 64), (128, 1), LARGE),  # Hopper has no classes
    ],
)
def test_the_real_span_decides(mock, chip, shape, strides, bits, ragged):  # noqa: F811
    made = launches(mock, chip, shape, strides, ragged)
    assert [call.call for call in made] == ["encode", "launch", "launch", "replace", "launch"]
    assert [call.maps for call in made if call.call == "launch"] == [[bits]] * 3


def test_a_driver_that_has_a_call_for_it_is_asked(tmp_path, monkeypatch):
    path, source = tmp_path / "libmock.so", Path(__file__).with_name("mock_libcuda.c")
    subprocess.run(["gcc", "-shared", "-fPIC", "-DWITH_CLASSES", source, "-o", path], check=True)
    recorder, loaded = Mock(path), driver.Driver(str(path))
    monkeypatch.setattr(driver, "load", lambda: loaded)
    made = launches(recorder, 100, (16, 64), (128, 1), 1)
    assert [call.call for call in made] == ["encode", "class", "launch", "launch", "replace", "class", "launch"]
    assert {call.wanted for call in made if call.call == "class"} == {1}


def small_maps(kernel):
    """Which parameters are maps, and what they must be for `linear` of a small x and a large weight.

    Whole tiles cover both, so the maps for their remainders are never encoded.
    """
    maps = {at: each for at, each in enumerate(kernel.source.parameters) if each.kind == "map"}
    maps = {at: each for at, each in maps.items() if not kernel.launch.tensor_maps[each.number].remainder}
    return sum(1 << at for at in maps), [SMALL if each.name == "a" else LARGE for each in maps.values()]


@pytest.mark.skipif(exports.HEADERS is None, reason="needs cuda.h")
@pytest.mark.parametrize("target", ["sm_100", "sm_90a"])
def test_exports(mock, library, tmp_path, target):  # noqa: F811
    shapes = ["128x256", "2048x256"]
    exports.export(f"linear {' '.join(shapes)} --name f --target {target}", tmp_path)
    asked = parsing.parse("linear", shapes, "bfloat16", [])
    (kernel,) = Bundle("f", asked, targets.find(target)).entries
    positions, expected = small_maps(kernel)
    mock.set(maps=positions, parameters=0)
    with driver.load().inside(device.get(0).context):
        assert exports.launch(exports.library(tmp_path, "f", library), "f", tmp_path, 0, [X, Y, 2 * Y, 0]) == 0
    assert {SMALL, LARGE} == set(expected)
    assert mock.calls()[-1].maps == (expected if target == "sm_100" else [LARGE] * len(expected))
