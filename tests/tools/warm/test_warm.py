"""`pantile cache warm`, held to the kernels that real models launch."""

import json
import os
import runpy
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch

import pantile as pt
from pantile import ops
from pantile.backends import codegen
from pantile.backends.protocol import CpuFunction
from pantile.runtime import cache, replay
from pantile.runtime.compiled import Compiled, build
from pantile.runtime.inspection import observe
from pantile.targets import TARGETS
from pantile.tools.cli import main

transformers = pytest.importorskip("transformers")

from pantile.tools.warm import building, configuration, forms, models, patterns  # noqa: E402

HOPPER = TARGETS["sm_90a"]
LLAMA = {
    "model_type": "llama",
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
    "vocab_size": 128,
    "torch_dtype": "float16",
}


@pytest.fixture
def config(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    return tmp_path / "config.json"


@pytest.fixture
def warm(capsys):
    def call(*arguments, status=0):
        with pytest.raises(SystemExit) as stop:
            main(["cache", "warm", *map(str, arguments)])
        output = capsys.readouterr()
        assert stop.value.code == status, output.out + output.err
        return json.loads(output.out) if "--json" in arguments else output.out + output.err

    return call


def launched(config, target, sizes, monkeypatch, train=False):
    """By a real model as users call it, on tensors whose values are never computed."""
    monkeypatch.setattr(replay, "load", lambda kernels, *_: [CpuFunction(lambda arguments: None)] * len(kernels))
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(config))
    pt.patch(model)
    with pt.simulate(target), observe() as launches:
        for batch, length in sizes:
            ids = torch.ones(batch, length, dtype=torch.int64)
            for mask in (ids, ids * (torch.arange(length) > 0)):
                with torch.no_grad():
                    model.eval()(ids, attention_mask=mask)
                model.generate(ids, attention_mask=mask, max_new_tokens=3, min_new_tokens=3, pad_token_id=2)
                if train:
                    model.train()(ids, attention_mask=mask, labels=ids).loss.backward()
    return set(launches)


def test_nothing_is_compiled_after_warming(warm, config, tmp_path, monkeypatch):
    folder, arguments = tmp_path / "kernels", ("--target", "sm_90a", "--batch", 1, "--length", 3)
    before = os.environ["PANTILE_CACHE_DIR"]
    report = warm(config, *arguments, "--out", folder, "--jobs", 2, "--json")
    assert os.environ["PANTILE_CACHE_DIR"] == before
    assert report["compiled"] == len(report["kernels"]) == len(list(folder.glob("*.pantile"))) > 0
    assert (report["dtype"], report["multiprocessors"]) == ("float16", 132)
    again = warm(config.parent, *arguments, "--out", folder, "--jobs", 1)
    assert ": 0 compiled" in again and codegen.toolchain(HOPPER) in again

    shipped = folder.rename(tmp_path / "shipped")
    shipped.chmod(0o555)
    monkeypatch.setenv("PANTILE_CACHE_DIR", str(shipped))
    kernels = [Compiled(k.program, k.schedule, k.target) for k in launched(config, HOPPER, [(1, 1)], monkeypatch)]
    assert {"product", "norm", "attention"} <= {kernel.name for kernel in kernels}
    monkeypatch.setattr(codegen, "build", lambda *_: pytest.fail("a kernel was compiled"))
    monkeypatch.setattr(cache, "store", lambda *_: pytest.fail("the folder was written"))
    build(kernels)


@pytest.mark.slow
def test_generation_and_training_are_covered(config, monkeypatch):
    target = replace(HOPPER, multiprocessors=2)  # so that schedules change at small sizes
    model, _ = configuration.load(str(config), None)
    pt.patch(model)
    found = building.needed(models.workloads(model, models.Limits(3, 18), train=True), target)
    kernels = launched(config, target, [(1, 2), (2, 7), (3, 12), (2, 16)], monkeypatch, train=True)
    assert "attention_backward" in {kernel.name for kernel in kernels}
    assert [kernel for kernel in kernels if cache.key(kernel.ir, kernel.schedule, target) not in found] == []


@pytest.mark.parametrize(("settings", "page_size"), [({}, 16), ({"model_type": "qwen3", "num_key_value_heads": 1}, 4)])
def test_serving_is_covered(warm, config, monkeypatch, settings, page_size):
    config.write_text(json.dumps(LLAMA | settings))
    target, found = replace(HOPPER, multiprocessors=4), {}
    monkeypatch.setattr(models, "workloads", lambda *_, **__: [])  # so that only --serve provides
    monkeypatch.setattr(building, "warm", lambda loads, chip, *_: found.update(building.needed(loads, chip)) or [])
    sizes = "--batch", 3, "--tokens", 20, "--pages", 24, "--page-size", page_size
    report = warm(config, "--serve", *sizes, "--target", "sm_90a", "--multiprocessors", 4, "--json")
    assert report["serve"] == {"pages": 24, "page_size": page_size}

    generator = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "generate.py"))["Generator"]
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(config))
    sample = ops.sample
    monkeypatch.setattr(replay, "load", lambda kernels, *_: [CpuFunction(lambda arguments: None)] * len(kernels))
    monkeypatch.setattr(ops, "sample", lambda *given, **options: sample(*given, **options).zero_())
    monkeypatch.setattr(pt, "PagedDecoder", partial(pt.PagedDecoder, page_size=page_size))
    with pt.simulate(target), observe() as launches:
        for temperature, lengths in [(0.0, [2]), (0.7, [30, 1, 7, 3]), (0.0, [2, 3]), (1.0, [11])]:
            generator(model, 24, 3, 20, temperature).generate([[1] * length for length in lengths], 4)
    assert {"paged_attention", "plan_splits", "draw_token"} <= {kernel.name for kernel in launches}
    assert [kernel for kernel in set(launches) if cache.key(kernel.ir, kernel.schedule, target) not in found] == []


def test_what_cannot_be_served(warm, config):
    assert "--page-size" in warm(config, "--serve", "--page-size", 0, status=2)
    assert "--pages means nothing without --serve" in warm(config, "--pages", 8, status=2)
    config.write_text(json.dumps(LLAMA | {"hidden_act": "gelu"}))
    said = " ".join(warm(config, "--serve", status=2).split())
    assert "--serve cannot be used" in said and "act_fn" in said


def awkward(batch, length):
    """Sizes with a square, a window and an offset, and paths of their own for one row and for long ones."""
    x = torch.empty(batch, length, length + 2, device="meta")
    ops.softmax(x[..., 1:])
    ops.top_k(x[:, :9].mT, min(length, 3))
    with forms.unrecorded():
        ops.sum(x)
    if batch == 1 or length > 20:
        ops.softmax(x[0, 0].half())


def test_patterns_give_the_calls_at_every_size():
    runs = []
    workload = patterns.Workload("", lambda *sizes: runs.append(awkward(*sizes)), range(1, 9), range(1, 61), 300)
    found = {
        (each.form, *each.integers(batch, length))
        for each in patterns.patterns(workload)
        for batch, lengths in each.sizes()
        for length in lengths
    }
    assert len(runs) < 120
    expected = set()
    for batch, length in ((b, n) for b in workload.batches for n in workload.lengths if b * n <= 300):
        made, integers = forms.recorded(lambda: awkward(batch, length))  # noqa: B023
        rest = iter(integers)
        expected |= {(form, *(next(rest) for _ in range(form.count))) for form in made}
    assert found == expected
    assert {form.name for form, *_ in found} == {"softmax", "top_k"}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"model_type": "llama",}', "line 1, column 24: not JSON"),
        ("[]", "not a model's configuration"),
        ('{"model_type": "mine"}', "has no model_type"),
        ('{"model_type": "vit"}', "not a causal language model"),
        (json.dumps(LLAMA | {"hidden_size": "wide"}), "hidden_size"),
        (json.dumps(LLAMA | {"torch_dtype": "int8"}), "dtype must be"),
        (json.dumps(LLAMA | {"hidden_act": "SILU"}), "does not know the hidden_act"),
        (json.dumps(LLAMA | {"num_key_value_heads": 3}), "the forward pass over 1 x 1 tokens fails"),
    ],
)
def test_bad_configurations(warm, config, text, words):
    config.write_text(text)
    assert words in warm(config, status=2)


def test_bad_arguments(warm, config, tmp_path, monkeypatch):
    def unreachable(name, file):
        raise ConnectionError(f"no way to {name}/{file}")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", unreachable)
    (tmp_path / "empty").mkdir()
    assert "no way to some/model/config.json" in warm("some/model", status=2)
    assert "no such file or folder" in warm(tmp_path / "absent", status=2)
    assert "config.json" in warm(tmp_path / "empty", status=2)
    assert "target must be" in warm(config, "--target", "sm_1", status=2)
    assert "--dtype" in warm(config, "--dtype", "half-ish", status=2)
    assert "--batch" in warm(config, "--batch", 0, status=2)
    assert "--out" in warm(config, "--out", config, status=2)


def test_a_configuration_saved_on_windows(config):
    config.write_bytes(json.dumps(LLAMA, indent=2).replace("\n", "\r\n").encode("utf-16"))
    model, dtype = configuration.load(str(config), None)
    assert (model.lm_head.weight.shape, model.lm_head.weight.is_meta, dtype) == ((128, 128), True, pt.float16)
