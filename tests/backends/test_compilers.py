"""Which of the vendors' compilers is chosen, and that their other releases take the library's kernels."""

import os
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
from tests.ops.test_ops_machine_code import build, main_benchmark

from pantile import targets
from pantile.backends import codegen
from pantile.backends.cuda import nvrtc, releases
from pantile.backends.hip import hiprtc
from pantile.ir.schedule import Schedule
from pantile.ops._registry import entries
from pantile.runtime import cache
from pantile.runtime.compiled import machine_code

needs_gcc = pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")


@pytest.fixture
def afresh(monkeypatch):
    def forget():
        for each in (releases.choose, releases._installed, releases._driver_major):
            each.cache_clear()

    monkeypatch.delenv("PANTILE_NVRTC", raising=False)
    forget()
    yield forget
    forget()


@pytest.fixture
def machine(afresh, monkeypatch, tmp_path):
    """Installs releases of NVRTC as wheels do, in the order of the search, and a driver for that CUDA."""

    def install(names, driver):
        for name in names:
            (tmp_path / name).mkdir(exist_ok=True)
            (tmp_path / name / f"libnvrtc.so.{name[:2]}").write_bytes(b"?" * int(name.replace(".", "")))
            (tmp_path / name / f"libnvrtc.alt.so.{name[:2]}").touch()
            (tmp_path / name / f"libnvrtc-builtins.so.{name}").touch()
        library = tmp_path / f"libcuda{driver}.so"
        if driver:
            text = f"int cuDriverGetVersion(int *version) {{ return *version = {driver}, 0; }}"
            subprocess.run(["gcc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=text, text=True, check=True)
        monkeypatch.setattr(releases, "_DRIVER", str(library))
        monkeypatch.setattr(releases, "_folders", lambda: [str(tmp_path / name) for name in names])
        afresh()

    return install


@needs_gcc
@pytest.mark.parametrize(
    ("names", "driver", "chip", "chosen"),
    [
        (["12.8", "13.5"], 13000, 103, "13.5"),
        (["13.5", "12.8"], 12080, 90, "12.8"),
        (["12.6", "12.10", "12.9", "13.0"], 12020, 80, "12.10"),
        (["13.0", "12.6", "13.5"], None, 90, "13.5"),
        (["13.5", "12.8"], None, 101, "12.8"),
        (["14.0", "13.5"], 13050, 120, "13.5"),
    ],
)
def test_the_newest_nvrtc_that_the_driver_loads_and_that_knows_the_chip(machine, names, driver, chip, chosen):
    machine(names, driver)
    assert Path(releases.choose(chip)).parts[-2:] == (chosen, f"libnvrtc.so.{chosen[:2]}")


@needs_gcc
@pytest.mark.parametrize(
    ("names", "driver", "chip", "message"),
    [
        (["11.8"], None, 90, r"CUDA 12 or later, which was not found.*pantile\[cuda\]"),
        ([], 12080, 90, "not found.*nvidia-cuda-nvrtc-cu12"),
        (["13.5"], 12080, 90, "from CUDA 13, and this machine's driver loads code from CUDA 12 .*nvrtc-cu12"),
        (["12.8"], 11080, 80, "CUDA 11 or earlier. Update the driver"),
        (["13.5"], None, 101, "sm_101 is known only to CUDA 12"),
    ],
)
def test_no_usable_nvrtc_is_explained(machine, names, driver, chip, message):
    machine(names, driver)
    with pytest.raises(codegen.ToolchainError, match=message):
        releases.choose(chip)


@needs_gcc
def test_the_cache_is_keyed_on_the_nvrtc_that_was_chosen(machine):
    keys = []
    for names, driver in ((["12.8", "13.5"], 13000), (["13.5"], None), (["12.8", "13.5"], 12080), (["12.8"], 13000)):
        machine(names, driver)
        keys.append(cache.key("text", Schedule(), targets.find("sm_90a")))
    assert keys[0] == keys[1] != keys[2] == keys[3]


def test_pantile_nvrtc_must_be_a_file(afresh, monkeypatch, tmp_path):
    monkeypatch.setenv("PANTILE_NVRTC", str(tmp_path / "absent"))
    with pytest.raises(codegen.ToolchainError, match="PANTILE_NVRTC must be the path"):
        releases.choose(90)


def test_an_nvrtc_that_is_older_than_the_chip_is_explained(monkeypatch, sketch):
    monkeypatch.setattr(nvrtc, "capabilities", lambda path: (80, 90, 100, 120))
    b = sketch()
    b.target = targets.find("sm_121")
    with pytest.raises(codegen.ToolchainError, match=r"does not know sm_121a\. Install"):
        b.compile()


@needs_gcc
def test_hiprtc_needs_no_headers(tmp_path):
    path = tmp_path / "libhiprtc.so"
    subprocess.run(["gcc", "-shared", "-fPIC", Path(__file__).with_name("mock_hiprtc.c"), "-o", path], check=True)
    assert hiprtc.run(str(path), "", "kernel.hip", []) == (b"code", "")


def other_compilers():
    for path in filter(None, os.environ.get("PANTILE_OTHER_COMPILERS", "").split(os.pathsep)):
        if "hiprtc" in os.path.basename(path):
            variable, release, chips = (
                "PANTILE_HIP_COMPILER",
                hiprtc.release(os.path.realpath(path)),
                ["gfx942", "gfx1151"],
            )
        else:
            variable, release = "PANTILE_NVRTC", nvrtc.version(path)
            chips = ["sm_90a", "sm_120" if 120 in nvrtc.capabilities(path) else "sm_89"]
        for chip in chips:
            yield pytest.param(variable, path, chip, id=f"{release[0]}.{release[1]}-{chip}")


@pytest.mark.slow
@pytest.mark.parametrize(("variable", "path", "chip"), list(other_compilers()))
@pytest.mark.parametrize("entry", entries(), ids=lambda entry: entry.name)
def test_other_releases_compile_the_operators(afresh, monkeypatch, entry, variable, path, chip):
    """PANTILE_OTHER_COMPILERS lists paths of libnvrtc and libhiprtc."""
    monkeypatch.setenv(variable, path)
    target = replace(targets.find(chip))  # a new object, for which no kernel remembers another compiler's code
    for kernel in build(entry, main_benchmark(entry).case, any(each.backward for each in entry.benchmarks), target):
        binary = machine_code(kernel).binary
        assert binary.image.startswith(b"\x7fELF") and binary.resources.registers > 0, kernel
        assert binary.resources.notices == (), kernel
