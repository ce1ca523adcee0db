"""The demo, with one operator and a tiny model so that it is short. The hub is never contacted."""

import io
import threading

import huggingface_hub
import pytest
import torch
import transformers
from rich.console import Console
from tokenizers import Tokenizer, models, pre_tokenizers

from pantile import ops
from pantile.ops import _registry
from pantile.tools.cli import demo_model, machine, main
from pantile.tools.cli.common import CommandError

TINY = {"vocab_size": 256, "hidden_size": 36, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 3}


@pytest.fixture(autouse=True)
def no_hub(monkeypatch, tmp_path):
    def refuse(*_, **__):
        raise ConnectionError

    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", refuse)
    monkeypatch.setattr(demo_model, "MODEL", "nobody/not-in-any-cache")
    monkeypatch.setattr(demo_model, "ARCHITECTURE", demo_model.ARCHITECTURE | TINY)


def generate(name=None):
    out = Console(file=io.StringIO(), width=200, markup=False)
    return demo_model.show(out, name, "w3 w4", 4, "cpu"), out.file.getvalue()


def test_the_whole_demo_without_a_hub(monkeypatch, capsys):
    (add,) = _registry.entries(["add"])
    monkeypatch.setattr(_registry, "_all", lambda: {"add": add})
    monkeypatch.setattr(machine, "why_no_gpu", lambda: "no GPU was found")
    monkeypatch.setattr("pantile.tools.cli.demo.cores", lambda: 1)
    with pytest.raises(SystemExit) as stop:
        main(["demo", "--tokens", "3"])
    text = capsys.readouterr().out
    assert stop.value.code == 0, text
    for expected in ("def matmul", "wgmma", " 0 failed", "nothing is timed", "random weights", "tokens are the same"):
        assert expected in " ".join(text.split())


def test_a_silent_hub_is_not_waited_for(monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", lambda *_, **__: release.wait(60))
    monkeypatch.setattr(demo_model, "_HUB_PATIENCE", 0.05)
    assert "no answer in 0.05 s" in generate()[1]
    release.set()


def test_a_model_in_a_folder(tmp_path):
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(256)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**TINY)).save_pretrained(tmp_path)
    same, text = generate(str(tmp_path))
    assert same
    assert "Pantile: w" in text


def test_a_named_model_is_never_swapped_for_random_weights():
    with pytest.raises(CommandError, match="cannot load somebody/else"):
        generate("somebody/else")


def test_wrong_kernels_fail_the_demo(monkeypatch):
    monkeypatch.setattr(ops, "rms_norm", lambda x, *_, **__: -x)
    same, text = generate()
    assert not same
    assert "the tokens differ" in text
