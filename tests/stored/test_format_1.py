"""Files that the first release wrote must open whole. Their times are made up, and they are never rewritten."""

import json
import shutil
from pathlib import Path
from types import ModuleType

import pytest
import torch

import pantile as pt
import pantile.torch_ops
from pantile import ops, targets
from pantile.bench.results import Cost, Report
from pantile.profiling import timeline, timeline_file
from pantile.runtime import tuned
from pantile.runtime.inspection import forget_plans, record_call
from pantile.tools import parsing
from pantile.tools.cli import machine, main, report
from pantile.tools.export.bundle import MANIFEST, Bundle
from pantile.tools.tune import recording, stale, store

STORED = Path(__file__).with_name("format_1")
HOPPER = targets.find("sm_90a")
ENTRIES = json.loads((STORED / "tuned.json").read_text())["entries"]

shop = ModuleType("shop")
exec(compile((STORED / "shop.py").read_text(), STORED / "shop.py", "exec"), vars(shop))


def spec(*shape, dtype=pt.bfloat16):
    return pt.TensorSpec(shape, dtype)


def holds(whole, part):
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


@pytest.fixture
def tuning_file(tmp_path, monkeypatch):
    monkeypatch.setenv("PANTILE_TUNING_FILE", str(shutil.copy(STORED / "tuned.json", tmp_path)))
    yield tuned.path()
    forget_plans()


ROWS, PAGES = spec(512, 1024), spec(256, 16, 2, 64)
TUNED = {
    "scale": (shop.scale, [spec(4096), 2.0], {"power": 2}, [0]),
    "user's matmul": (shop.matmul, [spec(256, 256)] * 2, {}, [1]),
    "centre": (shop.centre, [spec(512, 256)], {}, [2]),
    "linear": (ops.linear, [ROWS, spec(2048, 1024)], {}, [3]),
    "few rows": (ops.linear, [spec(8, 4096), spec(4096, 4096)], {}, [4]),
    "gelu": (ops.linear, [ROWS, spec(2048, 1024), spec(2048)], {"activation": "gelu"}, [5]),
    "split-K": (ops.matmul, [spec(64, 16384), spec(16384, 64)], {}, [6, 7]),
    "softmax and backward": (ops.softmax, [ROWS], {}, [8, 9]),
    "long softmax": (ops.softmax, [spec(2, 131072)], {}, [10, 11]),
    "rms_norm": (ops.rms_norm, [ROWS, spec(1024)], {}, [12]),
    "silu_mul": (ops.silu_mul, [ROWS, ROWS], {}, [13]),
    "sum": (ops.sum, [ROWS], {}, [14]),
    "cross_entropy": (ops.cross_entropy, [ROWS, spec(512, dtype=pt.int64)], {}, [15, 16, 17, 18]),
    "grouped": (ops.grouped_matmul, [spec(1024, 512), spec(4, 512, 512), spec(4, dtype=pt.int32)], {}, [19, 20]),
    "attention": (ops.attention, [spec(2, 1024, 8, 64)] * 3, {"causal": True}, [21]),
    "paged": (
        ops.paged_attention,
        [spec(4, 1, 8, 64), PAGES, PAGES, spec(4, 64, dtype=pt.int32), spec(4, dtype=pt.int32)],
        {},
        [22, 23, 24],
    ),
}
"""The calls that were tuned, each with the positions of its kernels' entries."""


def test_every_tuned_entry_has_its_call():
    assert [position for *_, positions in TUNED.values() for position in positions] == [*range(len(ENTRIES))]


SPLIT = {"split-K": "k", "long softmax": "n"}
"""The host split these, and a second kernel combined the parts."""


@pytest.mark.parametrize("name", SPLIT)
def test_tuned_entries_of_a_split_kernel_become_a_split(tuning_file, name, monkeypatch):
    monkeypatch.setattr("pantile.ops._rows.largest_cluster", lambda: 1)  # so that a long row is read twice, as it was
    function, args, kwargs, (first, _) = TUNED[name]
    with pt.simulate(HOPPER):
        (site,) = recording.record(function, args, kwargs, HOPPER).sites
        assert first + 1 not in [each.entry for each in stale.find([site.choice])]
        used = site.choice.schedule()
    assert used == pt.Schedule(**ENTRIES[first]["schedule"], split={SPLIT[name]: ENTRIES[first]["sizes"]["p"]})


def test_a_row_that_a_cluster_holds_takes_no_entry_of_the_kernel_that_read_it_twice(tuning_file):
    function, args, kwargs, _ = TUNED["long softmax"]
    with pt.simulate(HOPPER):
        (step,) = record_call(function, args, kwargs, HOPPER, False).steps
    assert (step.kernel.name, list(step.kernel.schedule.cluster), step.kernel.schedule.split) == ("softmax", ["n"], {})


@pytest.mark.parametrize("name", [name for name in TUNED if name not in SPLIT])
def test_tuned_entries_apply(tuning_file, name):
    function, args, kwargs, positions = TUNED[name]
    backward = "backward" in name
    with pt.simulate(HOPPER):  # where a schedule is proved without ptxas
        sites = recording.record(function, args, kwargs, HOPPER, backward).sites
        assert [each for each in stale.find(site.choice for site in sites) if each.entry - 1 in positions] == []
        used = [step.kernel.schedule for step in record_call(function, args, kwargs, HOPPER, backward).steps]
    assert used == [pt.Schedule(**ENTRIES[position]["schedule"]) for position in positions]


def test_tuned_entries_outlive_a_write_unchanged(tuning_file):
    store.save(tuning_file, {**ENTRIES[0], "kernel": "other.kernel"}, lambda old: False)
    before, after = ((folder / "tuned.json").read_text().splitlines() for folder in (STORED, tuning_file.parent))
    assert [line.rstrip(",") for line in after[:-2]] == [line.rstrip(",") for line in before[:-1]]


@pytest.mark.parametrize("name", ["results.json", "resumed.json"])
def test_benchmark_results(tmp_path, name):
    results = Report.load(STORED / name)
    assert (results.rows[0].ratio, results.training[1].step) == (2, Cost(0.25, None))
    assert holds(results.to_json(), json.loads((STORED / name).read_text()))
    results.save(tmp_path / name)
    assert Report.load(str(tmp_path / name)) == results


def test_a_gpu_report(tmp_path, monkeypatch):
    stored = report.FORMAT.read(STORED / "report.json")
    (tmp_path / "bench.json").write_text(json.dumps({**stored["bench"], "machine": stored["machine"]}))
    assert holds(Report.load(tmp_path / "bench.json").to_json(), stored["bench"])
    checks = report.verify.run_checks(["add"], "interpreter", "sm_90a", "quick", 1)[:2]
    today = report.verify.to_json(checks)
    for result in stored["verify"]["results"]:
        del result["seconds"]
        result["comparisons"] = [{"name": each["name"]} for each in result["comparisons"]]
    assert holds(json.loads(json.dumps({"level": "quick", **today})), stored["verify"])
    monkeypatch.setattr(machine, "why_no_gpu", lambda: "no GPU was found")
    with pytest.raises(SystemExit):
        main(["report", "-o", str(tmp_path / "report.json")])
    written = report.FORMAT.read(tmp_path / "report.json")
    assert written.keys() >= stored.keys() and written["machine"].keys() >= stored["machine"].keys()


def test_a_timeline(tmp_path):
    def outline(trace):
        """Each kind of event with its keys, and the kinds of work."""
        events = trace["traceEvents"]
        return {(each["ph"], each.get("cat"), *each, *each.get("args", ())) for each in events}

    stored, x = timeline_file.FORMAT.read(STORED / "timeline.json"), torch.ones(64, 64, dtype=torch.bfloat16)
    with pt.simulate(HOPPER), timeline.record(blocks=1) as recorded:
        shop.matmul(x, x)
    recorded.save(tmp_path / "timeline.json")
    today = timeline_file.FORMAT.read(tmp_path / "timeline.json")
    assert (outline(today), today["otherData"]) == (outline(stored), stored["otherData"])


def test_an_export_manifest():
    stored = MANIFEST.read(STORED / "manifest.json")
    today = Bundle("rms_norm", parsing.parse("rms_norm", ["8x64", "64"]), HOPPER).manifest()
    for manifest in (stored, today):
        del manifest["pantile"], manifest["toolchain"], manifest["kernels"][0]["sha256"]
    assert holds(today, stored)


@pytest.mark.parametrize("prefix", ["rounded.", "gptq."])
def test_an_int4_weight(prefix):
    state, (x, matrix, y) = torch.load(STORED / "int4.pt"), torch.load(STORED / "expected.pt")[prefix]
    weight = ops.Int4Weight.from_state_dict(state, prefix)
    own = {name: tensor for name, tensor in state.items() if name.startswith(prefix)}
    torch.testing.assert_close(weight.state_dict(prefix), own, rtol=0, atol=0)
    assert torch.equal(weight.dequantize(), matrix)
    torch.testing.assert_close(ops.int4_linear(x, weight), y)


def test_an_exported_program_and_its_backward():
    (x, target), outputs, gradient = torch.load(STORED / "expected.pt")["program"]
    found = torch.export.load(STORED / "program.pt2").module()(x.requires_grad_(), target)
    found[1].backward()
    torch.testing.assert_close((*found, x.grad), (*outputs, gradient))
