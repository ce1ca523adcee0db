"""The demo's last part: one model generates text as it comes, and then on Pantile's operators."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from typing import Any

import huggingface_hub
import torch
import transformers
from rich.console import Console

from pantile.integrations.patching import patch
from pantile.tools.cli.common import CommandError

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ARCHITECTURE = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 100000.0,
    "initializer_range": 1 / 24,
    "tie_word_embeddings": True,
}
_HUB_PATIENCE = 5.0  # seconds


def _hub_problem(name: str) -> str | None:
    """Asks the hub once. transformers would retry for minutes, and a name look-up ignores time-outs."""
    answers: list[str | None] = []

    def ask() -> None:
        try:
            url = huggingface_hub.hf_hub_url(name, "config.json")
            huggingface_hub.get_hf_file_metadata(url, timeout=_HUB_PATIENCE)
            answers.append(None)
        except Exception as error:
            answers.append(type(error).__name__)

    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(_HUB_PATIENCE)
    return answers[0] if answers else f"no answer in {_HUB_PATIENCE:g} s"


def _load(name: str, *, download: bool) -> tuple[Any, Any]:
    options = {"local_files_only": not download}
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **options), tokenizer


def _find(out: Console, name: str) -> tuple[Any, Any]:
    if os.path.isdir(name):
        return _load(name, download=False)
    with contextlib.suppress(Exception):  # absent, or only partly downloaded
        return _load(name, download=False)
    if problem := _hub_problem(name):
        raise OSError(f"the Hugging Face hub did not serve it: {problem}")
    with out.status(f"Downloading {name}"):
        return _load(name, download=True)


def _model_and_tokenizer(out: Console, name: str | None) -> tuple[Any, Any]:
    try:
        return _find(out, name or MODEL)
    except Exception as error:  # the hub's client raises its HTTP library's own errors
        problem = f"cannot load {name or MODEL} ({str(error).strip().partition(chr(10))[0]})"
        if name:
            raise CommandError(problem) from error
    out.print(f"Using its architecture with random weights, and showing token numbers: {problem}.", style="yellow")
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**ARCHITECTURE)), None


def _encode(tokenizer: Any, prompt: str) -> list[int]:
    if tokenizer is None:
        return [1, *prompt.encode()]
    if tokenizer.chat_template:
        messages = [{"role": "user", "content": prompt}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    ids: list[int] = tokenizer(prompt, add_special_tokens=not tokenizer.chat_template)["input_ids"]
    if not ids:
        raise CommandError("--prompt is empty", 2)
    return ids


def show(out: Console, name: str | None, prompt: str, tokens: int, device: str) -> bool:
    """Returns whether the patched model chose the stock model's tokens."""
    torch.set_num_threads(1)  # PyTorch's idle threads spin, and would take the cores from NumPy's
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    out.print(f"{name or MODEL}, in float32, with greedy decoding.")
    model, tokenizer = _model_and_tokenizer(out, name)
    model.to(device).eval()
    ids = torch.tensor([_encode(tokenizer, prompt)], device=device)
    out.print(f"\nPrompt:  {prompt}")

    def generate(label: str) -> list[int]:
        start = time.perf_counter()
        with out.status(f"{label} generating"):
            sequences = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens, do_sample=False)
        new: list[int] = sequences[0, ids.shape[1] :].tolist()
        text = tokenizer.decode(new, skip_special_tokens=True) if tokenizer else " ".join(map(str, new))
        out.print(f"{label:9}{text}  [{len(new)} tokens, {time.perf_counter() - start:.1f} s]")
        return new

    stock = generate("Stock:")
    report = patch(model)
    same = generate("Pantile:") == stock
    where = "on the GPU, and its time includes compiling" if device == "cuda" else "in Pantile's NumPy interpreter"
    out.print(f"\nThe second run followed `pantile.patch(model)`. Its kernels ran {where}.\n{report}\n")
    out.print("The tokens are the same." if same else "FAILED: the tokens differ.", style="green" if same else "red")
    return same
