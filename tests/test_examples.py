"""Every example runs, and so does the README's code."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parent.parent


def run(name):
    return runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")


def test_every_example_has_a_test():
    assert [path.name for path in (ROOT / "examples").glob("*.py") if f"test_{path.stem}" not in globals()] == []


def test_first_kernel():
    built = run("first_kernel.py")["built"]
    assert "wgmma" in built.source
    assert built.resources.spill_bytes == 0


def test_attention():
    built = run("attention.py")["built"]
    assert "wgmma" in built.source
    assert (built.resources.spill_bytes, built.resources.notices, built.slow_paths) == (0, (), [])


def test_adamw(capsys):
    runpy.run_path(str(ROOT / "examples" / "adamw.py"))["check"]("cpu")
    assert "agree" in capsys.readouterr().out


def test_plain_kernels(capsys):
    run("plain_kernels.py")
    printed = capsys.readouterr().out
    assert "agree" in printed and printed.count("by the cost model") == 4


def test_geglu(capsys):
    names = runpy.run_path(str(ROOT / "examples" / "geglu.py"))
    names["on_cpu"]()
    printed = capsys.readouterr().out
    assert "cluster={'m': 2}, persistent=True" in printed and "spill_bytes=0" in printed
    assert printed.count("output: error") == 2


def test_fine_tune(capsys, monkeypatch, tmp_path):
    import transformers
    from tests.integrations.test_patch import build

    build(vocab_size=384).save_pretrained(tmp_path)
    transformers.ByT5Tokenizer().save_pretrained(tmp_path)
    monkeypatch.setattr("sys.argv", ["fine_tune.py", str(tmp_path), "--lr", "1e-2"])
    run("fine_tune.py")
    losses = np.array(re.findall(r"stock loss (\S+), Pantile loss (\S+)", capsys.readouterr().out), dtype=float)
    assert losses[-1, 1] < 0.7 * losses[0, 1]
    np.testing.assert_allclose(losses[:, 1], losses[:, 0], atol=2e-4)  # they are printed to four places


def train_flax_model(capsys, monkeypatch, device):
    import jax

    monkeypatch.setattr("sys.argv", ["flax_model.py", "--steps", "6"])
    with jax.default_device(device):
        run("flax_model.py")
    losses = np.array(re.findall(r"plain loss (\S+), Pantile loss (\S+)", capsys.readouterr().out), dtype=float)
    assert losses[-1, 1] < 0.5 * losses[0, 1]
    np.testing.assert_allclose(losses[:, 1], losses[:, 0], atol=2e-4)


def test_flax_model(capsys, monkeypatch):
    train_flax_model(capsys, monkeypatch, "cpu")


@pytest.mark.gpu
def test_flax_model_on_a_gpu(capsys, monkeypatch):
    train_flax_model(capsys, monkeypatch, "gpu")


@pytest.mark.slow
def test_generate(monkeypatch, capsys):
    """tests/integrations/test_decoder.py runs its generator on a tiny model."""
    monkeypatch.setattr("sys.argv", ["generate.py", "What is the capital of France?", "--new", "12"])
    run("generate.py")
    assert "Paris" in capsys.readouterr().out


@pytest.mark.slow
def test_tensor_parallel():
    """Two ranks give one rank's tokens. tests/integrations/parallel runs its plan on tiny models."""
    import torch
    import transformers

    name, prompt, new = "HuggingFaceTB/SmolLM2-135M-Instruct", "What is the capital of France?", 8
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    chat = [{"role": "user", "content": prompt}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    expected = model.generate(**inputs, max_new_tokens=new, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--local-addr", "127.0.0.1"]
    torchrun += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    example = [str(ROOT / "examples" / "tensor_parallel.py"), prompt, "--new", str(new), "--dtype", "float32"]
    loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    printed = subprocess.check_output([*torchrun, *example], env=loopback, text=True, timeout=550)
    assert f"tokens {expected.tolist()}" in printed
    assert "Paris" in printed
    assert re.search(r"211 +linear", printed)


def test_readme_kernel(tmp_path):
    script = tmp_path / "readme.py"
    script.write_text(re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1])
    names = runpy.run_path(str(script))
    from pantile.testing import assert_close

    a, b = names["a"].cpu(), names["b"].cpu()
    assert_close(names["c"].cpu(), a.double() @ b.double(), baseline=a @ b)


@pytest.mark.parametrize(
    "page", ["gemm", "moe", "convolution", "serving", "sampling", "losses", "linear-attention", "jax", "extending"]
)
def test_the_manuals_examples_keep_their_own_assertions(page, tmp_path):
    code = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs" / f"{page}.md").read_text(), re.DOTALL))
    assert "\nassert " in code
    (script := tmp_path / "manual.py").write_text(code)
    runpy.run_path(str(script))
