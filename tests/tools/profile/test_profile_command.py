"""`pantile profile`, and its report."""

import base64
import hashlib
import json
import re
import runpy
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import torch
from tests.frameworks.test_operator_frameworks import gpu  # noqa: F401

import pantile as pt
from pantile.ops._registry import entries
from pantile.runtime.compiled import build, machine_code
from pantile.runtime.inspection import forget_plans, record_call
from pantile.targets import TARGETS
from pantile.tools.calls import Call
from pantile.tools.cli import main
from pantile.tools.profile import by_line, launches, running
from pantile.tools.profile.findings import Ceilings, Job, Work
from pantile.tools.profile.timing import Alone, why_not_alone
from pantile.tools.tune.recording import record

FLIP = "kernels.py:flip", "65536x32x32", "--dtype", "float32"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text, self.raw = set(), [], "", Path(path).read_text(encoding="utf-8")
        self.feed(self.raw)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.attributes += attrs

    def handle_data(self, data):
        self.text += data


def line(kernel, text):
    (found,) = (each for each in kernel["lines"] if text in each["text"])
    return found


def test_costs_fall_on_their_lines_at_any_size(profile):
    result = profile(*FLIP, "--json")
    (kernel,) = result["kernels"]
    turns = kernel["simulated_blocks"] * 32
    load, store = (line(kernel, text) for text in ("a sector a lane", "a bank for all"))
    assert [*load["costs"].values()] == [32 * turns, 4 * turns, turns, turns]
    assert [*store["costs"].values()] == [32 * turns, 4 * turns, 32 * turns, turns]
    assert turns and load["instructions"] and line(kernel, "barrier")["instructions"] and not kernel["gaps"]
    assert (kernel["occupancy"]["limits"], kernel["resources"]["shared_bytes"]) == (["block slots"], 4096)
    assert result["call"]["work"]["bytes"] == 2 * 4 * 65536 * 1024
    assert f"kernels.py:{load['number']}, which touches 8 times the sectors" in result["verdict"]


def test_without_a_gpu_no_time_is_claimed(profile):
    shown = profile("kernels.py:double", "4096x4096", "--peer", "formula")
    page = Page("double-profile.html")
    for text in (shown, page.text):
        text = re.sub(r"cost model, at about \S+ µs", "", text)  # an estimate, which says that it is one
        assert "not measured here" in text and "Nothing was timed" in text
        assert not re.search("µs|Ratio|of the ceiling", text)
    assert "return x + x" in page.text and ("class", "point") not in page.attributes


@pytest.mark.slow
def test_a_helper_in_another_file_has_its_own_instructions(profile):
    Path("profiled_helper.py").write_text("import pantile as pt\ndef twice(x):\n    return pt.exp2(x)\n")
    Path("split.py").write_text(Path("kernels.py").read_text() + "from profiled_helper import twice\n")
    (kernel,) = profile("split.py:double", "64x64", "--json")["kernels"]
    inner = line(kernel, "pt.exp2")
    assert Path(inner["file"]).name == "profiled_helper.py" and inner["instructions"] and not kernel["unplaced"]


@pytest.mark.slow
def test_a_conversion_is_shown_on_its_line(profile):
    text = Path("kernels.py").read_text().replace('"m n -> m n"', '"m n, n m -> m n"')
    Path("turned.py").write_text(
        text.replace("double(x, y)", "double(x, t, y)").replace("(x[m, n])", "(x[m, n]) + t[n, m].T")
    )
    (kernel,) = profile("turned.py:double", "256x256", "256x256", "--json")["kernels"]
    assert [each["text"].strip()[:7] for each in kernel["lines"] if each["conversions"]] == ["y[m, n]"]


@pytest.mark.slow
@pytest.mark.parametrize("module", ["__main__", "kernels"])
def test_a_kernel_is_profiled_as_it_was_tuned(profile, monkeypatch, tmp_path, module):
    scope = runpy.run_path("kernels.py")
    (site,) = record(scope["double"], [pt.TensorSpec((64, 64), pt.bfloat16)], {}, TARGETS["sm_90a"]).sites
    entry = {**site.choice.key, "kernel": f"{module}.double", "default": {}, "program": None}
    entry["schedule"] = {"tile": {"m": 8, "n": 32}}
    (tmp_path / "tuned.json").write_text(json.dumps({"format": 1, "entries": [entry]}))
    monkeypatch.setenv("PANTILE_TUNING_FILE", str(tmp_path / "tuned.json"))
    (kernel,) = profile("kernels.py:double", "64x64", "--json")["kernels"]
    assert kernel["launches"][0]["programs"] == 16


def test_a_script_gives_each_distinct_launch(profile):
    result = profile("kernels.py", "--json", "--", "--flag", "0")
    found = [(k["name"], job["label"], job["count"]) for k in result["kernels"] for job in k["launches"]]
    assert sorted(found) == [
        ("double", "m=128, n=64", 1),
        ("double", "m=64, n=64", 2),
        ("take", "m=8, n=64, g=2", 1),
    ]
    assert (result["format"], result["call"], result["report"]) == (1, None, "kernels-profile.html")
    shown = profile("kernels.py", "--force", "--kernel", "take", "--", "--flag", "0")
    assert "given ['--flag', '0']" in shown and "double" not in shown


def test_names_paths_and_source_stay_text(profile):
    folder, hostile = Path('<svg onload="a()">'), "</script></style></title><img src=x onerror=a()>"
    folder.mkdir()
    source = Path("kernels.py").read_text().replace("return x + x", f"return x + x  # {hostile} \u202e &amp;")
    source = source.replace('@pt.kernel("m n -> m n")', '@pt.kernel("m n -> m n")\n@renamed').replace(
        "def twice", f"def renamed(f):\n    f.__name__ = {hostile!r}\n    return f\n\n\ndef twice"
    )
    (script := folder / "<b>'.py").write_text(source, encoding="utf-8")
    profile(script, "-o", "report.html", "--kernel", hostile, "--", hostile, "0")
    page = Page("report.html")
    assert not page.tags & {"script", "img", "link", "iframe"}
    assert not [name for name, _ in page.attributes if name.startswith("on") or name in ("src", "style")]
    assert all(value.startswith("#") for name, value in page.attributes if name == "href")
    assert f"# {hostile} \\u202e &amp;" in page.text and str(script) in page.text and page.text.count(hostile) > 4
    (style,) = re.findall("<style>(.*?)</style>", page.raw, re.DOTALL)
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'sha256-{digest}'; base-uri 'none'; form-action 'none'"
    assert ("content", policy) in page.attributes and "url(" not in style


@pytest.mark.slow
def test_a_simulation_that_fails_or_is_cut_short_says_so(profile, monkeypatch):
    Path("broken.py").write_text(Path("kernels.py").read_text().replace("pt.thread.barrier()", "pass"))
    assert "The simulator stopped at broken.py" in profile("broken.py:flip", *FLIP[1:])
    monkeypatch.setattr(by_line, "PATIENCE", 0)
    assert "too long to simulate" in profile(*FLIP, "--force")


@pytest.mark.slow
def test_a_timeline_is_simulated_at_any_size(profile):
    result = profile(*FLIP, "--timeline", "inside.json", "--json")
    assert result["timeline"]["unit"] == "steps" and result["timeline"]["shares"]["flip"]["warp 0"]["copy"] > 0
    assert json.loads(Path("inside.json").read_text())["traceEvents"]


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["nothing"], 2, "operator must be one of"),
        (["absent.py"], 2, "there is no file absent.py"),
        (["kernels.py:absent", "4"], 2, "no kernel or function named absent"),
        (["kernels.py:double", "4"], 2, "x must have 2 dimensions"),
        (["kernels.py:double", "4x4", "--dtype", "int32", "--backward"], 2, "has no gradient"),
        (["kernels.py:double", "4x4", "--peer", "absent"], 2, "no function named absent"),
        (["kernels.py:formula", "4x4"], 2, "profile a script that calls it"),
        (["kernels.py:double", "0x4"], 1, "launched no kernel"),
        (["kernels.py", "--backward"], 2, "a script makes its own calls"),
        (["kernels.py", "--kernel", "absent"], 2, "no kernel named absent, only: double, take"),
        (["kernels.py", "--", "3"], 1, "ended with 3"),
        (["kernels.py", "--", "x"], 1, "invalid literal for int"),
        (["kernels.py", "-o", "kernels.py", "--force"], 2, "cannot be an output"),
        (["add", "--target", "tpu_v5e"], 2, "--target must be one of"),
        (["add", "--peer", "absent"], 2, "--peer must be one of PyTorch"),
        (["linear", "--case", "4096"], 2, "must match exactly one"),
        (["add", "-o", "kernels.py"], 2, "pass --force"),
        (["add", "-o", "same", "--timeline", "same"], 2, "the same file"),
    ],
)
def test_mistakes_are_named_and_nothing_is_written(profile, words, status, message):
    before = Path("kernels.py").read_text()
    assert message in profile(*words, status=status)
    assert [path.name for path in Path().iterdir()] == ["kernels.py"] and Path("kernels.py").read_text() == before


def test_a_kernel_is_timed_against_its_formula(timed):
    result = timed("kernels.py:double", "128x64", "-p", "formula", "-p", "wrong", "--json", "--timeline", "inside.json")
    call, ceilings = result["call"], result["ceilings"]
    assert ceilings == pytest.approx({"bandwidth": 4e9, "flops": 1.8e9, "measured": True})
    assert call["peers"] == pytest.approx({"formula, eager": 30e-6, "formula, torch.compile": 30e-6})
    assert (call["seconds"], call["ratio"], call["share"]) == pytest.approx((10e-6, 3, 4 * 128 * 64 / 4e4))
    assert call["problems"]["wrong, eager"] == "computes something else (the results differ by 33% of their norm)"
    assert result["verdict"] == "Memory bandwidth binds double: it reaches 3.28 GB/s, 82% of the measured ceiling."
    page = Page("double-profile.html")
    assert ("class", "point") in page.attributes and "measured in this run" in page.text and "3.00" in page.text
    assert result["timeline"]["shares"]["double"] and "Not recorded" not in result["timeline"]["summary"]


@pytest.mark.slow
def test_an_operator_is_timed_against_its_own_peers(timed):
    shown = timed("rms_norm", "8x64", "64", "--backward", "--peer", "pytorch")
    assert re.search(r"The call takes 30 µs; PyTorch 30 µs\. Ratio 1\.00", shown)
    assert "norm_backward" in shown and "Neither ceiling binds rms_norm" in shown


@pytest.mark.slow
def test_a_kernel_that_prints_is_neither_repeated_nor_timed(timed):
    Path("loud.py").write_text(
        Path("kernels.py").read_text().replace("    return x + x", "    pt.print('here')\n    return x")
    )
    shown = timed("loud.py:double", "8x64", "--timeline", "inside.json", status=1)
    assert shown.count(": here") == 1 and "double was not timed: it prints" in shown


@pytest.mark.slow
@pytest.mark.parametrize("entry", entries(), ids=lambda entry: entry.name)
def test_every_launch_of_the_library_can_run_alone(gpu, entry):  # noqa: F811
    case = entry.cases[0]
    backward = case.gradients and any(benchmark.backward for benchmark in entry.benchmarks)
    forget_plans()
    try:
        job = running.ready(Call.of(entry, case, backward), "cpu")
        with launches.watch() as found:
            job()
    finally:
        forget_plans()
    assert [why_not_alone(launch) for launch in found.values()] == [None] * max(len(found), 1)
    assert all(Alone(launch, "cpu").outputs() for launch in found.values())


def test_a_tensor_that_is_checked_keeps_its_values(gpu):  # noqa: F811
    @pt.kernel("n, n -> n")
    def weigh(x, counts, y):
        n = pt.tile("n")
        pt.check(counts[n] == 3, "counts must be 3")
        y[n] = x[n] * counts[n]

    with launches.watch() as found:
        weigh(torch.ones(8), torch.full((8,), 3))
    (launch,) = found.values()
    assert launch.values.keys() == {"counts"}
    alone = Alone(launch, "cpu")
    assert torch.equal(alone.outputs()[0], alone.inputs["x"] * 3)


def test_a_counter_that_steers_is_only_timed_from_zero():
    @pt.kernel("n, 1! -> n")
    def pack(x, count, y):
        y[pt.atomic_add(count, 0, 1)] = x[pt.index("n")]

    specs = pt.TensorSpec((8,), pt.float32), pt.TensorSpec((1,), pt.int32)
    (step,) = record_call(pack, specs, {}, TARGETS["sm_90a"], False).steps
    zero, later = (launches.Launch(step, {}, {"count": np.int32([start])}) for start in (0, 3))
    assert why_not_alone(zero) is None and "it changes count" in why_not_alone(later)
    alone = Alone(zero, "cpu")
    assert [alone.outputs()[0].item() for _ in range(2)] == [8, 8]


def test_products_of_other_dtypes_get_no_share_of_the_ceiling():
    ceilings = Ceilings(1e12, 1e14, measured=True)
    jobs = [Job("", Work(10**12, 0, 10**6, 10**6, dtype), seconds=0.02) for dtype in ("float16", "int8")]
    assert [job.share(ceilings) for job in jobs] == [0.5, None]


def test_a_script_on_a_gpu_is_timed_with_its_own_indices(timed, gpu, monkeypatch):  # noqa: F811
    monkeypatch.setattr("pantile.runtime.compiled.build", build)  # the report needs real machine code
    monkeypatch.setattr("pantile.runtime.compiled.machine_code", machine_code)
    monkeypatch.setattr("pantile.runtime.compiled.code_of", lambda kernel, backend: kernel)  # for the stand-in to run
    try:
        result = timed("kernels.py", "--peer", "take=taken", "--peer", "double=formula", "--json")
    finally:
        forget_plans()
    assert gpu.streams and len(result["kernels"]) == 2
    for job in (job for kernel in result["kernels"] for job in kernel["launches"]):
        assert (job["error"], job["problems"], job["ratio"]) == (None, {}, pytest.approx(3))


@pytest.mark.gpu
@pytest.mark.parametrize("words", [["linear"], ["rms_norm", "--backward"], ["paged_attention"], ["moe"]])
def test_operators_are_timed_on_a_gpu(tmp_path, capsys, words):
    files = ["-o", str(tmp_path / "report.html"), "--timeline", str(tmp_path / "inside.json")]
    with pytest.raises(SystemExit) as stop:
        main(["profile", *words, *files, "--json", "--peer", "none"])
    result = json.loads(capsys.readouterr().out)
    assert stop.value.code == 0 and result["ceilings"]["measured"] and 0.1 < result["call"]["share"] < 1.3
    alone = [job["count"] * job["seconds"] for kernel in result["kernels"] for job in kernel["launches"]]
    assert 0.5 < sum(alone) / result["call"]["seconds"] < 2
    assert result["timeline"]["shares"]


def test_the_schedulers_reasons_are_shown_apart_from_the_slow_paths(profile, tmp_path):
    (kernel,) = profile("kernels.py:double", "4096x4096", "--json")["kernels"]
    assert kernel["reasons"] and not any(line["notes"] for line in kernel["lines"])
    assert kernel["reasons"][0] in profile("kernels.py:double", "4096x4096", "--force")
    assert "cost model" in (tmp_path / "double-profile.html").read_text()
