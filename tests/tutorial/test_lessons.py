"""Every step of every lesson is right, and the last is built as the library's kernel is."""

import functools
import json
import re
import runpy
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

import pantile as pt
from pantile import host, ops, testing

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "examples" / "tutorial"
NAMES = sorted(path.stem for path in FOLDER.glob("[0-9]*.py"))
FIGURES = runpy.run_path(str(ROOT / "tools" / "tutorial_figures.py"))
PAGE = (ROOT / "docs" / "tutorial.md").read_text(encoding="utf-8")


def load(name, folder=FOLDER):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(FOLDER)
        return runpy.run_path(str(folder / f"{name}.py"))


names = functools.cache(load)


def lesson(name):
    return names(name)["LESSON"]


def main(name, monkeypatch, *arguments):
    monkeypatch.setattr("sys.argv", [name, *map(str, arguments)])
    lesson(name).main()


@pytest.mark.parametrize("name", NAMES)
def test_every_step_meets_the_accuracy_rule_in_the_simulator(name):
    for step in lesson(name).steps:
        found = lesson(name).simulate(step)
        assert len(found) == (3 if name == "10_operator" else 1)
        assert all(0 < each.error <= each.bound for each in found)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "sizes"),
    {
        "03_rms_norm": (3, 4096),
        "04_matmul_threads": (256, 128, 160),
        "05_matmul_tiles": (640, 520, 320),
        "06_fp8": (264, 512, 640),
        "07_attention": (1, 3, 600, 128),
        "08_linear_attention": (1, 2, 330, 128),
        "10_operator": (1100, 1032),
    }.items(),
)
def test_with_the_real_widths_and_several_programs(name, sizes, monkeypatch):
    monkeypatch.setattr(lesson(name), "small", sizes)
    assert all(lesson(name).simulate(step) for step in lesson(name).steps)


@pytest.mark.parametrize("name", [name for name in NAMES if name != "09_all_reduce"])
def test_the_peer_does_the_same_job(name):
    own = lesson(name)
    tensors = own.make((1, 2, 128, 16) if name == "08_linear_attention" else own.small, "cpu")
    assert testing.check(own.peer[1], own.reference, *tensors)


def test_the_page_has_every_lesson_and_step():
    sections = PAGE.split("\n## ")[1:]
    for name, section in zip(NAMES, sections, strict=True):
        assert f"(../examples/tutorial/{name}.py)" in section
        ideas, times = section.split(f"<!-- times: {lesson(name).name} -->")
        assert re.findall(r"^\| (.*?) \|", ideas, re.MULTILINE)[1:] == [step.title for step in lesson(name).steps]
        assert "not been timed" in times or "µs" in times


def test_without_a_gpu_a_lesson_prints_facts_and_no_time(capsys, monkeypatch):
    main("01_add", monkeypatch, "--offline")
    printed = capsys.readouterr().out
    assert re.search(r"add_elements: \d+ registers, 0 bytes shared, 0 spilled; 2-byte loads", printed)
    assert re.search(r"add_vectors: .*; 16-byte loads", printed)
    assert (printed.count("error"), printed.count("403 MB"), "µs" in printed) == (3, 3, False)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_no_step_spills_or_serialises_wgmma(name, capsys, monkeypatch):
    main(name, monkeypatch, "--offline")
    printed = capsys.readouterr().out
    spills = re.findall(r"(\d+) spilled", printed)
    assert len(spills) >= len(lesson(name).steps)
    assert set(spills) == {"0"}
    assert "(C75" not in printed


def spec(*shape, dtype=pt.bfloat16, strides=None):
    return pt.TensorSpec(shape, dtype, strides)


FP8 = {"dtype": pt.float8_e4m3fn}
SCALES = spec(4096, 1, dtype=pt.float32), spec(1, 4096, dtype=pt.float32)
LIBRARY = {
    "01_add": (ops.add, spec(16384, 4096), spec(16384, 4096)),
    "02_sum": (ops.sum, spec(16384, 8192)),
    "03_rms_norm": (ops.rms_norm, spec(16384, 4096), spec(4096)),
    "05_matmul_tiles": (ops.matmul, *[spec(4096, 4096, dtype=pt.float16)] * 2),
    "06_fp8": (ops.scaled_matmul, spec(4096, 4096, **FP8), spec(4096, 4096, **FP8, strides=(1, 4096)), *SCALES),
    "07_attention": (functools.partial(ops.attention, causal=True), *[spec(2, 8192, 16, 128)] * 3),
}


def instructions(kernel):
    return Counter(re.findall(r"\b(?:[HQ]GMMA\.\w+|LDG\.E\.128|UTMALDG\S*|MUFU\.EX2|WARPGROUP\.\w+)", kernel.assembly))


@pytest.mark.parametrize(
    "name", [name if name == "05_matmul_tiles" else pytest.param(name, marks=pytest.mark.slow) for name in LIBRARY]
)
def test_the_last_step_is_built_like_the_librarys_kernel(name):
    (ours,), (theirs,) = (
        lesson(name).compile(lesson(name).steps[-1]),
        host.compile_call(*LIBRARY[name], target="sm_90a"),
    )
    assert ours.schedule.tile.items() <= theirs.schedule.tile.items()
    assert vars(ours.schedule) | {"tile": None} == vars(theirs.schedule) | {"tile": None}
    assert (ours.resources.spill_bytes, ours.resources.notices, ours.slow_paths) == (0, (), [])
    assert ours.resources.shared_bytes == theirs.resources.shared_bytes
    assert instructions(ours) == instructions(theirs) != {}


def edited(name, old, new, tmp_path):
    text = (FOLDER / f"{name}.py").read_text()
    assert old in text
    (tmp_path / f"{name}.py").write_text(text.replace(old, new))
    return load(name, tmp_path)["LESSON"]


def test_a_wrong_step_fails(tmp_path):
    wrong = edited("01_add", "a[n] + b[n]", "a[n] - b[n]", tmp_path)
    with pytest.raises(AssertionError, match="outside the accuracy rule"):
        wrong.simulate(wrong.steps[-1])


def test_the_simulator_names_a_missing_barrier_as_the_lesson_says(tmp_path):
    wrong = edited("04_matmul_threads", "b_tile[k, j]\n        thread.barrier()", "b_tile[k, j]", tmp_path)
    with pytest.raises(pt.SimulationError, match="race"):
        wrong.simulate(wrong.steps[1])


@pytest.mark.parametrize("late", [(), (2,)])
def test_all_reduce_can_be_called_again_with_a_rank_late(late):
    """The second call reads what the first wrote, over more than one iteration of the loop."""
    own, rows = names("09_all_reduce"), torch.randint(-9, 10, (4, 2 * 4 * 8 * 768 + 32)).float().bfloat16()
    peers = [*rows.clone(), *torch.zeros(4, 1 + bool(late), 5, dtype=torch.int32)]

    def twice(rank):
        own["two_shot"](*peers, rank=rank)
        return own["one_shot"](*peers, rank=rank, width=8)

    for result in pt.distributed.simulate(twice, 4, seed=1, late=late):
        assert torch.equal(result, 4 * rows.sum(0))


def dyt_inputs(*shape):
    return torch.randn(shape, requires_grad=True), torch.randn(shape[-1], requires_grad=True)


@pytest.mark.parametrize("shape", [(2, 35, 24), (24,), (0, 24)])
@pytest.mark.parametrize("frozen", [None, 0, 1])
def test_the_new_operator_takes_any_rows_and_either_gradient(shape, frozen):
    own, tensors = names("10_operator"), dyt_inputs(*shape)
    if frozen is not None:
        tensors[frozen].requires_grad_(False)
    assert len(testing.check(own["dyt"], own["reference"], *tensors)) == 2 + (frozen is None)


def test_the_new_operator_is_one_node_of_a_compiled_graph():
    own = names("10_operator")
    compiled = torch.compile(own["dyt"], fullgraph=True, backend="aot_eager")
    assert len(testing.check(compiled, own["reference"], *dyt_inputs(2, 5, 24))) == 3


def test_the_new_operator_has_its_gradient_under_jax():
    import jax

    own, tensors = names("10_operator"), dyt_inputs(5, 24)
    with jax.default_device("cpu"):
        arrays = [jax.numpy.asarray(x.detach().numpy()) for x in tensors]
        found = jax.jit(jax.grad(lambda x, weight: own["dyt"](x, weight).sum(), (0, 1)))(*arrays)
    exact, plain = (
        torch.autograd.grad(own["reference"](*given).sum(), given) for given in ([x.double() for x in tensors], tensors)
    )
    testing.assert_close([torch.from_numpy(np.array(x)) for x in found], exact, baseline=plain)


@pytest.fixture
def fake_gpu(monkeypatch):
    """Runs the operator's lesson on small CPU tensors, with a clock whose nth reading is n microseconds."""
    own, results = lesson("10_operator"), []
    make = own.make

    def benchmark(function, *tensors):
        results.append(function(*tensors))
        return SimpleNamespace(seconds=len(results) * 1e-6)

    monkeypatch.setattr(own, "make", lambda sizes, device: make(own.small, "cpu"))
    monkeypatch.setattr(own, "can_time", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "imaginary card")
    monkeypatch.setattr(testing, "benchmark", benchmark, raising=False)
    return results


def test_times_go_from_a_run_to_a_file_to_the_page(fake_gpu, capsys, monkeypatch, tmp_path):
    file, page = tmp_path / "times.json", tmp_path / "page.md"
    for _ in range(2):
        main("10_operator", monkeypatch, "--json", file)
    assert [[x.shape for x in gradients] for gradients in fake_gpu] == [[(37, 264), (264,)]] * 8
    assert re.search(r"A faster tanh +4.0 µs +167772 GB/s +0.25 x", capsys.readouterr().out)
    recorded = json.loads(file.read_text())
    assert (recorded["format"], [run["card"] for run in recorded["runs"]]) == (1, ["imaginary card"] * 2)

    page.write_text(PAGE, encoding="utf-8")
    monkeypatch.setattr("sys.argv", ["tutorial_figures.py", str(file), "--page", str(page)])
    FIGURES["main"]()
    before, after = page.read_text(encoding="utf-8").split("<!-- times: operator -->")
    assert PAGE.startswith(before)
    assert "imaginary card" in after and "not been timed" not in after
    assert "| A faster tanh | 8.0 | 83886 | 0.62 |" in after
    assert FIGURES["rewrite"](page.read_text(encoding="utf-8"), recorded) == page.read_text(encoding="utf-8")


def test_a_step_that_does_not_fit_the_chip_is_left_out(fake_gpu, capsys, monkeypatch):
    own, large = lesson("10_operator"), lesson("05_matmul_tiles").steps[-1]
    square = spec(4096, 4096)
    unfit = large._replace(function=lambda *_: large.function.compile(square, square, target="sm_89"))
    monkeypatch.setattr(own, "steps", [unfit, own.steps[-1]])
    main("10_operator", monkeypatch)
    printed = capsys.readouterr().out
    assert re.search(r"Clusters is left out: matmul needs \d+ bytes of shared memory", printed)
    assert re.findall(r"^  (\w.*?) +([\d.]+) µs", printed, re.MULTILINE) == [("A faster tanh", "2.0")]


@pytest.mark.parametrize("cards", [1, 4])
def test_all_reduce_is_timed_only_with_a_gpu_for_each_rank(cards, capsys, monkeypatch):
    """Rank 0's host code, with everything that needs a GPU pretended."""
    own = lesson("09_all_reduce")
    rows, tensor, cuda = own.make(own.small, "cpu")[0], torch.tensor, mock.MagicMock()
    cuda.device_count.return_value, cuda.Event().elapsed_time.return_value = cards, 0.064
    step = own.steps[0]._replace(function=lambda *peers, rank: peers[rank] * 0 + rows.sum(0))
    for owner, name, value in (
        (own, "steps", [step]),
        (own, "make", lambda sizes, device: [rows]),
        (own, "peer", ("NCCL", lambda x: None)),
        (torch, "cuda", cuda),
        (torch, "tensor", lambda value, device: tensor(value)),
        (pt.distributed, "peer_zeros", lambda shape, dtype: [torch.zeros(rows.shape[1], dtype=dtype)] * 4),
        *((torch.distributed, x, mock.Mock()) for x in ("init_process_group", "destroy_process_group", "barrier")),
        (torch.distributed, "all_reduce", mock.Mock()),
    ):
        monkeypatch.setattr(owner, name, value)
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "4")
    main("09_all_reduce", monkeypatch)
    printed = capsys.readouterr().out
    assert "Every step is right" in printed
    assert re.findall(r"One shot +(\S+) µs", printed) == (["2.0"] if cards == 4 else [])


@pytest.mark.parametrize("text", ["notes", "[]", '{"format": 2, "runs": []}', '{"format": 1}'])
def test_another_file_is_refused_and_kept(text, fake_gpu, capsys, monkeypatch, tmp_path):
    (file := tmp_path / "other.json").write_text(text)
    (page := tmp_path / "page.md").write_text(PAGE, encoding="utf-8")
    with pytest.raises(SystemExit, match="2"):
        main("10_operator", monkeypatch, "--json", file)
    monkeypatch.setattr("sys.argv", ["tutorial_figures.py", str(file), "--page", str(page)])
    with pytest.raises(SystemExit, match="2"):
        FIGURES["main"]()
    assert capsys.readouterr().err.count("other.json") == 2
    assert (file.read_text(), page.read_text(encoding="utf-8"), fake_gpu) == (text, PAGE, [])


def test_no_file_is_written_without_times(capsys, monkeypatch, tmp_path):
    with pytest.raises(SystemExit, match="2"):
        main("01_add", monkeypatch, "--offline", "--json", tmp_path / "times.json")
    assert "can take none" in capsys.readouterr().err
    assert [*tmp_path.iterdir()] == []


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in NAMES if name != "09_all_reduce"])
def test_on_a_gpu_the_last_step_beats_the_first(name):
    _, first, *_, last = lesson(name).measure()
    assert last < first


@pytest.mark.gpu
def test_all_reduce_among_processes(tmp_path):
    from tests.distributed.test_groups import torchrun

    file = tmp_path / "times.json"
    assert "Every step is right" in torchrun(4, str(FOLDER / "09_all_reduce.py"), "--json", str(file))
    assert file.exists() == (torch.cuda.device_count() >= 4)
    if file.exists():
        first, *_, last = json.loads(file.read_text())["runs"][0]["steps"]
        assert last["seconds"] < first["seconds"]
