"""The manual's generated parts are current, and a new run replaces the timings and nothing else."""

import inspect
import json
import re
import shutil
from dataclasses import replace
from xml.etree import ElementTree

import pytest

import write_manual
from manual import chart, families, reference, results, speed
from pantile import nn, ops
from pantile.bench.results import FirstCall, Report, Roofs, Row
from pantile.ops._registry import entries

ROOT, FILE, SWEEP = results.ROOT, results.FILE, results.SWEEP
CUBED = Row("linear", "1024 x 1024 x 1024 bfloat16", "products", "compute", 2**31, 6 << 20, 2**31 / 500e12)
CUBED.peers = {"slow": 1.0, "quick": 2**31 / 1250e12}


@pytest.fixture
def tree(tmp_path):
    shutil.copytree(ROOT / "docs", tmp_path / "docs")
    shutil.copy(ROOT / "README.md", tmp_path)
    return tmp_path


def contents(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


def new_run(tree, change=lambda report: None):
    """The manual's own cases, as if timed on another card, in the form that `pantile bench -o` writes."""
    report = Report.load(tree / FILE)
    report.machine = {"gpus": [{"name": "NVIDIA X1"}], "driver": "999.1", "packages": {"torch": "3.0", "jax": None}}
    report.resumed = []
    change(report)
    report.save(tree / "run.json")
    return str(tree / "run.json")


def refusal(tree, arguments, capsys):
    before = contents(tree)
    with pytest.raises(SystemExit) as stop:
        write_manual.main(arguments, tree)
    assert stop.value.code == 2
    assert contents(tree) == before
    return capsys.readouterr().err


def test_the_manual_is_current(capsys):
    assert write_manual.main(["--check"]) == 0, capsys.readouterr().out + "run python tools/write_manual.py"


def test_edited_figures_are_found_and_put_right(tree, capsys):
    before = contents(tree)
    page = tree / "docs/gemm.md"
    page.write_text(page.read_text("utf-8").replace("| cuBLAS | ", "| cuBLAS | 1", 1), "utf-8")
    (tree / "docs/ratios.svg").unlink()
    assert write_manual.main(["--check"], tree) == 1
    assert re.findall(r"(\S+) is out", capsys.readouterr().out) == ["docs/gemm.md", "docs/ratios.svg"]
    assert not (tree / "docs/ratios.svg").exists()
    assert write_manual.main([], tree) == 0
    assert contents(tree) == before


def test_a_new_run_replaces_the_timings_and_their_notes_and_leaves_the_errors(tree):
    def change(report):
        report.rows = [CUBED, *(row for row in report.rows if row.key != CUBED.key)]
        report.roofs = Roofs(5e12, 1000e12)
        report.first_calls.append(FirstCall("add", "7 float32", 0.5, 0.25, 1.0))

    def errors():
        return (tree / "docs/norms.md").read_text("utf-8").partition("## Errors")[2]

    old, shown = json.loads((tree / FILE).read_text()), errors()
    (tree / FILE).write_text(json.dumps(old | {"notes": {"origin": "A caveat on the old timings."}}))
    assert write_manual.main([], tree) == 0
    assert "A caveat on the old" in " ".join((tree / "docs/performance.md").read_text("utf-8").split())
    assert write_manual.main([new_run(tree, change)], tree) == 0
    assert json.loads((tree / FILE).read_text()) == json.loads((tree / "run.json").read_text()) | {
        "errors": old["errors"]
    }
    assert errors() == shown
    performance = (tree / "docs/performance.md").read_text("utf-8")
    assert "an NVIDIA X1 with driver 999.1 and PyTorch 3.0.\n" in performance
    assert "| `add` 7 float32 | 0.50 | 0.25 |" in performance
    line = "| `linear` 1024 x 1024 x 1024 | 341 | 4.3 | 500 TFLOP/s | **50%** | quick | 0.40 |"
    assert line in (tree / "docs/gemm.md").read_text("utf-8")
    assert (tree / "docs/gemm.md").read_text("utf-8").count("| `linear` 1024 x 1024 x 1024 |") == 1
    assert "On an NVIDIA X1" in (tree / "README.md").read_text("utf-8")


def drawn(group, peer, ratio):
    return Row(
        "matmul", f"{ratio} x 8 bfloat16, seed 7", group, "memory", 1, 1, 1e-6, peers={peer: ratio / 1e6}, seed=7
    )


def new_sweep(tree, *rows):
    (tree / SWEEP).unlink(missing_ok=True)
    Report({"gpus": [{"name": "NVIDIA X2"}]}, Roofs(5e12, 1000e12), [*rows], complete=True).save(tree / "swept.json")
    return str(tree / "swept.json")


def test_a_sweep_makes_the_chart_and_replaces_only_the_fixed_cases_that_it_timed(tree):
    old, shown = Report.load(tree / FILE), (tree / "docs/convolution.md").read_text("utf-8")
    again = replace(next(row for row in old.rows if row.operator == "top_k"), seconds=1.0, peers={"rival": 0.25})
    rows = [drawn("gemm", "cuBLAS", 0.5), drawn("gemm", "cuBLAS", 8), drawn("gemm", "rival", 2)]
    assert write_manual.main([new_sweep(tree, *rows, drawn("mla", "PyTorch", 3.33), again)], tree) == 0
    assert Report.load(tree / FILE).rows == [row for row in old.rows if row.key != again.key]
    pages = {
        path.name: " ".join(path.read_text("utf-8").split()) for path in (*tree.glob("docs/*"), tree / "README.md")
    }
    assert "| bfloat16 GEMM | cuBLAS (2), rival (1) | 3 | 1 | 2.00 | 0.50 | 2.00 | 8.00 |" in pages["performance.md"]
    assert "| bfloat16 GEMM | `matmul` 0.5 x 8 | 1.0 | cuBLAS | 0.5 | 0.50 |" in pages["performance.md"]
    assert "| eager PyTorch | 1 | 0 | 3.33 |" in pages["performance.md"]
    assert ("cuBLAS, rival" in pages["ratios.svg"], "3.33" in pages["ratios.svg"]) == (True, False)
    assert (
        "3 calls at random shapes on an NVIDIA X2. Pantile is slower than the strongest peer in 1" in pages["README.md"]
    )
    newer, older = pages["sampling.md"].split("| On an ")[1:]
    assert (newer[:9], "| rival | 0.25 |" in newer, "rival" in older) == ("NVIDIA X2", True, False)
    assert (tree / "docs/convolution.md").read_text("utf-8") == shown


def test_a_sweep_brings_its_first_calls_and_says_which_peers_did_not_count(tree):
    row = drawn("gemm", "cuBLAS", 1)
    row.problems = {"Absent": "not installed ()", "Wrong": "disagrees ()"}
    call, old = FirstCall("add", "7 float32", 0.5, 0.25, 1.0), Report.load(tree / FILE).first_calls
    assert write_manual.main([new_run(tree, lambda report: report.first_calls.append(call))], tree) == 0
    path = new_sweep(tree, row)
    replace(Report.load(path), first_calls=[replace(call, empty_cache=77.0)]).save(path)
    assert write_manual.main([path], tree) == 0
    assert Report.load(tree / FILE).first_calls == old
    page = " ".join((tree / "docs/performance.md").read_text("utf-8").split())
    assert re.search(r"On an NVIDIA X2: \| First call[^:]*:[^:]*:\| \|[^|]*\| 77.00 ", page)
    assert "their cases: Absent (1). Peers that gave another result in some, and do not count there: Wrong (1)." in page


def test_a_sweep_that_lacks_a_group_or_has_a_failure_needs_force(tree, capsys):
    assert write_manual.main([new_sweep(tree, drawn("gemm", "cuBLAS", 1), drawn("mla", "rival", 2))], tree) == 0
    report, path = Report.load(tree / SWEEP), tree / "swept.json"
    replace(report, rows=report.rows[:1]).save(path)
    assert "such as mla" in refusal(tree, [str(path)], capsys)
    fail_a_case(report)
    report.save(path)
    assert "failed or did not finish" in refusal(tree, [str(path)], capsys)
    assert write_manual.main([str(path), "--force"], tree) == 0
    assert "Pantile failed in `matmul` 1 x 8." in " ".join((tree / "docs/performance.md").read_text("utf-8").split())


def test_a_resumed_run_is_not_passed_off_as_one(tree):
    data = json.loads((tree / FILE).read_text())
    (tree / FILE).write_text(json.dumps(data | {"resumed": [{"machine": data["machine"]}]}))
    assert "taken in 2 runs" in " ".join(speed.origin(results.Results.load(tree / FILE)).split())


def fail_a_case(report):
    report.rows[0].seconds, report.rows[0].error = None, "wrong result"


def keep_one_case(report):
    report.rows[1:], report.training, report.host_time, report.roofs = [], [], None, Roofs()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (fail_a_case, "failed or did not finish"),
        (lambda report: setattr(report, "complete", False), "failed or did not finish"),
        (keep_one_case, "of the manual's figures, such as"),
    ],
)
def test_a_run_that_would_lose_figures_needs_force(tree, change, message, capsys):
    run = new_run(tree, change)
    assert message in refusal(tree, [run], capsys)
    assert write_manual.main([run, "--force"], tree) == 0
    assert Report.load(tree / FILE) == Report.load(run)


def test_a_file_that_was_overwritten_with_a_run_does_not_silently_lose_its_errors(tree, capsys):
    shutil.move(new_run(tree), tree / FILE)
    assert 'has no "errors"' in refusal(tree, [], capsys)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("generated: summary", "generated: sumary", "asks for the block 'sumary'"),
        ("generated: summary", "generated: origin", "'origin' must stand in the manual once, and does 2 times"),
        ("<!-- end -->", "", "has a generated block with no <!-- end -->"),
    ],
)
def test_damaged_markers_are_refused(tree, old, new, message, capsys):
    page = tree / "docs/performance.md"
    page.write_text(page.read_text("utf-8").replace(old, new, 1), "utf-8")
    assert message in refusal(tree, [], capsys)


@pytest.mark.parametrize(
    ("case", "bound", "rate", "percent"),
    [
        ("1 bfloat16", "compute", 90, 90),
        ("1 bfloat16 forward+backward", "compute", 79.9, 79),
        ("1 int8", "compute", 180, 90),
        ("1 float8_e4m3fn", "compute", 180, 90),
        ("1 float8_e4m3fn", "memory", 9, 90),
        ("1, float8_e4m3fn cache bfloat16", "compute", 90, 90),
    ],
)
def test_shares_of_the_roof(case, bound, rate, percent):
    row = Row("matmul", case, "products", bound, 1000, 1000, 1000 / rate)
    assert speed.percent_of_roof(row, Roofs(bandwidth=10, flops=100)) == percent


def test_the_chart_shows_each_case_and_each_mean_where_it_lies():
    rows = [drawn(group, "<peer>", ratio) for group, ratio in [("gemm", 8.0), ("gemm", 0.5), ("new & slow", 0.5)]]
    picture = ElementTree.fromstring(chart.draw(families.summarise(rows), "A title"))
    texts = {each.text: float(each.get("x")) for each in picture.findall("{*}text")}
    assert {"new & slow", "<peer>", "2.00", "0.50", "8.00"} <= set(texts)
    assert [float(x.get("x")) + 1 for x in picture.findall("{*}rect")[-2:]] == [texts["2"], texts["0.5"]]
    dots = [(dot.get("class"), float(dot.get("cx"))) for dot in picture.findall("{*}circle")[-3:]]
    assert dots == [("slower", texts["0.5"]), ("faster", texts["4+"]), ("slower", texts["0.5"])]


def test_every_operator_is_in_a_family():
    assert set(families.OPERATORS) == {entry.name for entry in entries()}


def test_the_reference_has_every_name_and_argument():
    text = "\n".join(map(reference.section, families.FAMILIES))
    sections = dict(re.findall(r"^### `\w+\.(\w+)`\n(.*?)(?=^##|\Z)", text, re.DOTALL | re.MULTILINE))
    assert sorted(sections) == sorted([*ops.__all__, *nn.__all__])
    assert "- **cu_seqlens_q**, **cu_seqlens_k**: `[B + 1]`: where" in sections["attention"]
    for name in families.OPERATORS:
        function = getattr(ops, name)
        signature, _, description = sections[name].rpartition("```")
        assert re.findall(r"[(\s](\w+)[,=)]", signature) == list(inspect.signature(function).parameters)
        assert re.findall(r"\w+", description) == re.findall(r"\w+", function.__doc__.replace("Args:", ""))
