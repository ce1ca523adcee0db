"""`pantile compile --export`: its launcher against the Python one on a recording driver, and on a GPU."""

import ctypes
import hashlib
import json
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from pantile import ops, targets
from pantile.backends import device
from pantile.backends.cuda import driver, nvrtc
from pantile.tools import parsing
from pantile.tools.cli import main
from pantile.tools.export.bundle import Bundle

ROOT = Path(__file__).parents[3]
HEADERS = next((Path(root, "include") for root in nvrtc.toolkits() if Path(root, "include/cuda.h").exists()), None)
pytestmark = pytest.mark.skipif(HEADERS is None or not shutil.which("g++"), reason="needs cuda.h and g++")
LAYER = "linear 4096x1024 3072x1024 3072 --set activation=relu --name layer"
OWN = """
import pantile as pt

@pt.kernel("m n, m -> n = 0")
def total(x, int, y, factor: float, *, twice: bool = False):
    m, n = pt.tile("m n")
    pt.atomic_add(y, n, pt.sum(x[int[m], n], 0) * factor * (1 + twice))

@pt.kernel("n, n, n, n, n, n, n -> n")
def σ(α, β, alpha, output, __linux_, workspace, workspace_, y):
    n = pt.tile("n")
    y[n] = α[n] + 2 * β[n] + 3 * alpha[n] + 4 * output[n] + 5 * __linux_[n] + 6 * workspace[n] + 7 * workspace_[n]

@pt.kernel("m n -> n", schedule=pt.Schedule(split={"m": 20}))
def columns(x, y):
    n, acc = pt.tile("n"), 0.0
    for m in pt.steps("m"):
        acc += pt.sum(x[m, n], 0)
    y[n] = acc

def both(x, weight):
    y = pt.ops.rms_norm(x, weight)
    return y, pt.ops.sum(y)[::2]
"""  # noqa: RUF001


def export(command, folder, status=0):
    with pytest.raises(SystemExit) as stop:
        main(["compile", *command.split(), "--export", str(folder)])
    assert stop.value.code == status


def library(folder, name, *more):
    flags = "-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", "-pedantic", "-isystem", HEADERS
    subprocess.run(["gcc", "-std=c99", *flags, folder / f"{name}.c", *more, "-o", folder / "lib.so"], check=True)
    return ctypes.CDLL(str(folder / "lib.so"))


def launch(built, name, folder, stream, addresses):
    kernels = ctypes.create_string_buffer(1024)
    assert getattr(built, f"{name}_load")(kernels, bytes(folder)) == 0
    return getattr(built, f"{name}_launch")(kernels, *map(ctypes.c_void_p, (stream, *addresses)))


@pytest.fixture(scope="module")
def mock_path(tmp_path_factory):
    path, source = tmp_path_factory.mktemp("driver") / "libmock.so", ROOT / "tests/backends/cuda/mock_libcuda.c"
    subprocess.run(["gcc", "-shared", "-fPIC", "-DWITH_HEADER", f"-I{HEADERS}", source, "-o", path], check=True)
    return path


@pytest.mark.parametrize(
    ("what", "shapes", "settings"),
    [
        ("linear", "4096x1024 3072x1024", ""),
        ("linear", "16x8192 256x8192", ""),
        ("own.py:total", "50x64:float32 50:int64", "factor=-0.5 twice=True"),
        ("own.py:columns", "5000x64", ""),
        ("own.py:\u03c3", "8 8 8 8 8 8 8", ""),
    ],
)
def test_the_driver_is_asked_what_python_would_ask(what, shapes, settings, mock_path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("own.py").write_text(OWN)
    export(f"{what} {shapes} --name f {' '.join(f'--set {each}' for each in settings.split())}", tmp_path)
    asked = parsing.parse(what, shapes.split(), "bfloat16", settings.split())
    bundle, mock = Bundle("f", asked, targets.find("sm_90a")), driver.Driver(str(mock_path))
    monkeypatch.setattr(driver, "load", lambda: mock)
    *addresses, workspace = [(0x7F00 + n) << 32 for n in range(len(bundle.arguments) + 1)]
    places = {x.memory: at for x, at in zip(bundle.arguments, addresses, strict=True)}
    places |= {memory: workspace + offset for memory, offset in bundle.scratch.items()}
    parameters = bundle.entries[-1].source.parameters[: min(len(each.source.parameters) for each in bundle.entries)]
    ctypes.c_int.in_dll(mock.library, "mock_parameters").value = len(parameters)

    def recorded():
        log = ctypes.string_at(ctypes.addressof(ctypes.c_char.in_dll(mock.library, "mock_log"))).splitlines()
        mock.library.mock_forget()
        found = [json.loads(line) for line in log if line.split(b'"')[3] in (b"launch", b"encode", b"memset")]
        for call, entry in zip((x for x in found if x["call"] == "launch"), bundle.entries, strict=True):
            widths = [8 if x.kind in ("map", "pointer") else x.dtype.bytes for x in entry.source.parameters]
            call["parameters"] = [value % 256**width for value, width in zip(call["parameters"], widths, strict=False)]
        return found

    mock.library.mock_forget()
    gpu = device.get(0)
    with mock.inside(gpu.context):
        for memory in (memory for memory in places if memory.zeroed):
            gpu.zero(77, places[memory], memory.whole().size * memory.dtype.bytes)
        for step, entry in zip(bundle.steps, bundle.entries, strict=True):
            starts = [places[x.memory] + x.offset * x.dtype.bytes for x in step.tensors.values()]
            gpu.load(entry).prepare(step.tensors, step.sizes, step.scalars)(77, *starts)
        expected, built = recorded(), library(tmp_path, "f", mock_path)
        assert launch(built, "f", tmp_path, 77, [*addresses, workspace]) == 0
        assert recorded() == expected
        assert launch(built, "f", tmp_path, 77, [addresses[0] + 8, *addresses[1:], workspace]) == 1
        assert built.f_load(ctypes.create_string_buffer(1024), b"nowhere") == 301


def test_every_argument_has_a_parameter_of_its_own(tmp_path):
    (tmp_path / "own.py").write_text(OWN, "utf-8")
    export(f"{tmp_path}/own.py:\u03c3 8 8 8 8 8 8 8", tmp_path)
    declared = (tmp_path / "sigma.h").read_text("ascii").partition("sigma_launch(")[2].partition(")")[0]
    names = "stream alpha_ beta_ alpha2_ output_ linux_ workspace_ workspace2_ output2_ workspace"
    assert [each.split()[-1].lstrip("*") for each in declared.split(",")[1:]] == names.split()
    manifest = json.loads((tmp_path / "sigma.json").read_text())
    assert [each["name"] for each in manifest["arguments"]][::7] == ["\u03b1", "output2"]
    assert manifest["kernels"][0]["file"] == "sigma_0_sigma.cubin"


def test_the_manifest_of_a_function(tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    export(f"{tmp_path}/own.py:both 6x64 64:float32", tmp_path)
    manifest = json.loads((tmp_path / "both.json").read_text())
    assert (manifest["format"], manifest["architecture"], manifest["workspace_bytes"]) == (1, "sm_90a", 256)
    assert [[*each.values()] for each in manifest["arguments"]] == [
        ["x", "input", "bfloat16", [6, 64]],
        ["weight", "input", "float32", [64]],
        ["output0", "output", "bfloat16", [6, 64]],
        ["output1", "output", "bfloat16", [3]],
    ]
    hashes = [hashlib.sha256((tmp_path / each["file"]).read_bytes()).hexdigest() for each in manifest["kernels"]]
    assert hashes == [each["sha256"] for each in manifest["kernels"]] and len(hashes) == 3


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("add 4 4", "add.h exists"),
        ("add 4 4 --target gfx942", "only NVIDIA"),
        ("add 4 4 --backward", "--backward"),
        ("add 4 4 --name a-b", "got 'a-b'"),
        ("add 4 4 --name cuda", "would hide the header <cuda.h>"),
        ("add 4 4:float99", "the dtype of b"),
        ("add 4 4 --set oops", "got 'oops'"),
        ("add 4 4 --set c=1", "'c'"),
        ("none.py:f 4", "no file none.py"),
        ("own.py:g 4", "no kernel or function named g"),
        ("own.py:total 4x4 4:int32", "takes shapes for x, int, factor"),
    ],
)
def test_bad_input_writes_nothing(command, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("own.py").write_text(OWN)
    Path("add.h").write_text("mine")
    export(command, ".", status=2)
    assert message in capsys.readouterr().err
    assert (
        sorted(path.name for path in tmp_path.iterdir()) == ["add.h", "own.py"] and Path("add.h").read_text() == "mine"
    )


def build_example(folder, *last):
    export(LAYER, folder)
    sources = ROOT / "examples/exported.cpp", folder / "layer.c"
    subprocess.run(
        ["g++", "-std=c++11", "-O2", "-Wall", "-Werror", f"-I{folder}", "-isystem", HEADERS, *sources, *last],
        check=True,
    )


def test_the_example_compiles_as_documented(tmp_path):
    assert LAYER in (ROOT / "examples/exported.cpp").read_text()
    build_example(tmp_path, "-fsyntax-only")


@pytest.mark.gpu
def test_the_example_runs(tmp_path):
    build_example(tmp_path, "-o", tmp_path / "run", "-l:libcuda.so.1", *linker_paths())
    done = subprocess.run([tmp_path / "run", tmp_path], capture_output=True, text=True, check=False)
    assert (done.stdout, done.stderr) == ("0 of 124584 sampled results are wrong\n", "")


def linker_paths():
    """A container's driver may lie outside the linker's own folders."""
    torch.cuda.init()
    return {
        f"-L{Path(line.split()[-1]).parent}"
        for line in Path("/proc/self/maps").read_text().splitlines()
        if "/libcuda.so" in line
    }


@pytest.mark.gpu
def test_several_launches_in_a_graph_give_the_bits_of_python(tmp_path):
    export("gla 1x4096x2x64 1x4096x2x64 1x4096x2x64 1x4096x2x64", tmp_path)
    q, k, v, g, y = torch.randn(5, 1, 4096, 2, 64, device="cuda").bfloat16()
    workspace = q.new_empty(json.loads((tmp_path / "gla.json").read_text())["workspace_bytes"], dtype=torch.uint8)
    built, graph, kernels = (
        library(tmp_path, "gla", "-l:libcuda.so.1", *linker_paths()),
        torch.cuda.CUDAGraph(),
        ctypes.create_string_buffer(1024),
    )
    assert built.gla_load(kernels, bytes(tmp_path)) == 0
    with torch.cuda.graph(graph):
        values = torch.cuda.current_stream().cuda_stream, *(x.data_ptr() for x in (q, k, v, g, y, workspace))
        assert built.gla_launch(kernels, *map(ctypes.c_void_p, values)) == 0
    g.abs_().neg_()
    graph.replay()
    assert torch.equal(y, ops.gla(q, k, v, g)[0])
