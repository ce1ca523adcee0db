"""A training step of a Llama with random weights: as it comes, on Pantile, on Liger, and compiled.

Contenders run one after another, each on a fresh model with the same weights and tokens.
"""

from __future__ import annotations

import contextlib
import gc
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from pantile.bench.llama import LLAMA_3_8B, model_and_tokens
from pantile.bench.results import Cost, TrainingStep, describe
from pantile.integrations.patching import patch

_COMPARED = (
    "model.layers.0.self_attn.q_proj.weight",
    "model.layers.0.self_attn.k_proj.weight",
    "model.layers.0.post_attention_layernorm.weight",
    "model.layers.0.mlp.gate_proj.weight",
    "lm_head.weight",
)
# Two sound bfloat16 passes differ by a few hundredths in a gradient. Wrong maths differs by about its whole size.
_LOSS_TOLERANCE, _GRADIENT_TOLERANCE = 2e-3, 0.1
_SAMPLED = 1 << 18  # about so many elements of each gradient are kept


def _on_liger(model: Any) -> None:
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    apply_liger_kernel_to_llama(model=model)


def _compiled(model: Any) -> None:
    """Layer by layer, so that one compilation serves all. Compiled whole, the model would give sdpa a dense mask."""
    torch.compiler.reset()
    for module in (*model.model.layers, model.model.norm):
        module.compile(dynamic=False)
    model.loss_function = torch.compile(model.loss_function, dynamic=False)


_PEERS = {"Liger": _on_liger, "torch.compile": _compiled}
CONTENDERS: dict[str, Callable[[Any], object]] = {
    "stock": lambda model: None,
    "Pantile": lambda model: patch(model, skip_logits=True),
    "Pantile with logits": patch,
    **_PEERS,
}


@contextlib.contextmanager
def _llama_restored() -> Iterator[None]:
    """Liger rebinds names in transformers' module, which would reach the next contender."""
    from transformers.models.llama import modeling_llama

    before = dict(vars(modeling_llama))
    try:
        yield
    finally:
        vars(modeling_llama).update(before)


@dataclass
class Training:
    """One setting of the benchmark. `measure` times a contender, and holds it to the first that was measured.

    Attributes:
        tokens: The length of the one sequence in a batch.
        contenders: Those that a run measures, by their names in `CONTENDERS`.
        sizes: Arguments of `LlamaConfig`.
        repeats: How many timed steps give each median.
    """

    layers: int = 4
    tokens: int = 4096
    contenders: tuple[str, ...] = tuple(CONTENDERS)
    sizes: Mapping[str, Any] = field(default_factory=LLAMA_3_8B.copy)
    repeats: int = 7
    device: str = "cuda"
    _first: tuple[str, dict[str, torch.Tensor]] | None = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        for name, least in (("layers", 1), ("tokens", 2), ("repeats", 1)):
            if getattr(self, name) < least:
                raise ValueError(f"{name} must be at least {least}, got {getattr(self, name)}")
        chosen = set(map(_known, self.contenders))
        self.contenders = tuple(name for name in CONTENDERS if name in chosen)

    def measure(self, contender: str) -> TrainingStep:
        """A peer that cannot run has a `problem`. Any other failure, or a mismatch, is the result's `error`."""
        result = TrainingStep(_known(contender), self.layers, self.tokens)
        try:
            with _llama_restored():
                self._fill(result)
        except Exception as error:
            if result.contender not in _PEERS:
                result.error = describe(error)
            elif isinstance(error, ImportError):
                result.problem = f"not installed ({error})"
            else:
                result.problem = f"failed ({describe(error)})"
        gc.collect()
        return result

    def model_and_inputs(self) -> tuple[Any, dict[str, Any]]:
        """A fresh model, and the arguments of its call. A subclass may give another than Llama."""
        model, ids = model_and_tokens(self.sizes, self.layers, 1, self.tokens, self.device)
        return model, {"input_ids": ids, "labels": ids}

    def compared(self, model: Any) -> Sequence[str]:
        """The parameters whose gradients must agree."""
        return _COMPARED

    def _fill(self, result: TrainingStep) -> None:
        gc.collect()
        elsewhere = torch.cuda.memory_allocated(self.device) if self._on_gpu else 0
        model, inputs = self.model_and_inputs()
        CONTENDERS[result.contender](model.train())

        def gradients() -> torch.Tensor:
            model.zero_grad()
            loss: Any = model(**inputs, use_cache=False).loss
            loss.backward()
            return torch.as_tensor(loss.detach())

        self._compare(result, {"loss": gradients().double().cpu(), **_sampled_gradients(model, self.compared(model))})
        if result.error:
            return
        result.forward_backward = self._cost(gradients, elsewhere)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

        def step() -> None:
            gradients()
            optimizer.step()

        result.step = self._cost(step, elsewhere)

    @property
    def _on_gpu(self) -> bool:
        return torch.device(self.device).type == "cuda"

    def _cost(self, work: Callable[[], object], elsewhere: int) -> Cost:
        """Wall time, so the host's share counts. `elsewhere` is the memory that was in use before the model."""

        def lap() -> float:
            start = time.perf_counter()
            work()
            if self._on_gpu:
                torch.cuda.synchronize(self.device)
            return time.perf_counter() - start

        lap()
        if self._on_gpu:
            torch.cuda.reset_peak_memory_stats(self.device)
        seconds = statistics.median(lap() for _ in range(self.repeats))
        return Cost(seconds, torch.cuda.max_memory_allocated(self.device) - elsewhere if self._on_gpu else None)

    def _compare(self, result: TrainingStep, found: dict[str, torch.Tensor]) -> None:
        if broken := [name for name, x in found.items() if not x.isfinite().all()]:
            result.error = f"wrong result: {', '.join(broken)} is not finite"
            return
        self._first = self._first or (result.contender, found)
        other, expected = self._first
        result.loss = found["loss"].item()
        result.differences = {name: ((found[name] - x).norm() / x.norm()).item() for name, x in expected.items()}
        wrong = [
            f"{name} differs from {other}'s by {difference:.1%}"
            for name, difference in result.differences.items()
            if not difference <= (_LOSS_TOLERANCE if name == "loss" else _GRADIENT_TOLERANCE)
        ]
        result.error = "wrong result: " + "; ".join(wrong) if wrong else None


def _known(contender: str) -> str:
    for name in CONTENDERS:
        if name.lower() == contender.lower():
            return name
    raise ValueError(f"contender must be one of {', '.join(CONTENDERS)}, got {contender!r}")


def _sampled_gradients(model: Any, names: Sequence[str]) -> dict[str, torch.Tensor]:
    """An odd step reaches every column."""
    gradients = {name: model.get_parameter(name).grad.flatten() for name in names}
    return {f"the gradient of {name}": g[:: g.numel() // _SAMPLED | 1].double().cpu() for name, g in gradients.items()}
