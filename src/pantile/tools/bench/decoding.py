"""Greedy decoding of a Llama with random weights: `PagedDecoder`, against transformers compiled on a static cache."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from pantile import ops
from pantile.bench.llama import LLAMA_3_8B, model_and_tokens
from pantile.bench.results import Row, describe
from pantile.integrations.decoder import PagedDecoder
from pantile.integrations.patching import patch
from pantile.testing.audit import Auditable, Refused
from pantile.testing.timing import Clock, Recording, Timing, interleave, record
from pantile.tools.bench.cases import enter, failure, verdict_of

_PAGE = 16
_TOLERANCE = 0.1  # two sound bfloat16 passes differ by a few hundredths, and wrong maths by about the logits' size

Steps = partial[torch.Tensor]
"""Decodes some tokens after the prompts, the same each time, and gives the logits of the first step.

Its one bound argument holds the tokens that it starts from.
"""


def _paged(model: Any, ids: torch.Tensor, context: int) -> Steps:
    """The prompts are the first `context` of `ids`, and the next is the first token to decode."""
    batch, length = ids.shape
    width = -(-length // _PAGE)
    decoder = PagedDecoder(model, batch * width, _PAGE)
    table = torch.randperm(batch * width, dtype=torch.int32, device=ids.device).view(batch, width)
    positions = torch.arange(length, device=ids.device).expand(batch, length)
    slots, lengths = table.gather(1, positions // _PAGE) * _PAGE + positions % _PAGE, positions + 1
    prompts = [x[:, :context].flatten() for x in (ids, positions, slots)]
    decoder(*prompts, *[table, lengths[:, context - 1], torch.arange(batch + 1, device=ids.device) * context])
    seed = torch.zeros((), dtype=torch.int64, device=ids.device)

    def steps(tokens: torch.Tensor) -> torch.Tensor:
        logits = []
        for at in range(context, length):
            logits.append(decoder(tokens, positions[:, at], slots[:, at], table, lengths[:, at]))
            tokens = ops.sample(logits[-1], temperature=0.0, seed=seed)
        return logits[0]

    return partial(steps, ids[:, context])


def _static(model: Any, ids: torch.Tensor, context: int, compiled: bool) -> Steps:
    """The cache has no room to spare, which attention would have to read."""
    from transformers import StaticCache

    batch, length = ids.shape
    cache = StaticCache(model.config, max_cache_len=length)
    model(ids[:, :context], past_key_values=cache, logits_to_keep=1)
    positions = [torch.full((batch, 1), at, device=ids.device) for at in range(context, length)]
    first, counts = ids[:, context : context + 1].clone(), [layer.cumulative_length for layer in cache.layers]
    rewound = [count.clone() for count in counts]

    def step(tokens: torch.Tensor, position: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        logits = model(tokens, position_ids=position, past_key_values=cache).logits
        return logits.argmax(-1), logits[:, 0]

    run = torch.compile(step, fullgraph=True, dynamic=False) if compiled else step

    def steps(tokens: torch.Tensor) -> torch.Tensor:
        torch._foreach_copy_(counts, rewound)
        results = [run(tokens, positions[0])]
        for position in positions[1:]:
            results.append(run(results[-1][0], position))
        return results[0][1]

    return partial(steps, first)


def _patched(model: Any, ids: torch.Tensor, context: int) -> Steps:
    model = copy.deepcopy(model)
    patch(model)
    return _static(model, ids, context, compiled=False)


_PEER = "transformers"
_DECODERS: dict[str, Callable[[Any, torch.Tensor, int], Steps]] = {
    "PagedDecoder": _paged,
    "patch": _patched,
    _PEER: partial(_static, compiled=True),
}
WAYS = tuple(name for name in _DECODERS if name != _PEER)


def _mismatch(logits: torch.Tensor, expected: torch.Tensor) -> str | None:
    difference = float((logits - expected).norm() / expected.norm())
    return None if difference <= _TOLERANCE else f"the logits differ from the stock model's by {difference:.1%}"


def _stock_logits(model: Any, ids: torch.Tensor) -> torch.Tensor:
    logits: torch.Tensor = model(ids, use_cache=False, logits_to_keep=1).logits[:, 0].float()
    return logits


def _audit(model: Any, prompts: torch.Tensor, steps: Steps, recording: Recording) -> str | None:
    """Poisons the graph's logits and replays it from other tokens, which must give the stock model's."""
    (tokens,), (logits,) = steps.args, recording.returned
    tokens.copy_((tokens + 1) % model.config.vocab_size)
    logits.fill_(torch.nan)
    recording()
    found = _mismatch(logits, _stock_logits(model, torch.cat([prompts, tokens.reshape(-1, 1)], 1)))
    return found and f"in a replay from other tokens, {found}"


@dataclass(frozen=True)
class Decoding:
    """One setting of the benchmark.

    Attributes:
        context: The tokens in each prompt.
        steps: How many tokens are then decoded for each. Their mean time is reported.
        sizes: Arguments of `LlamaConfig`.
    """

    layers: int = 4
    batches: tuple[int, ...] = (1, 32)
    context: int = 1024
    steps: int = 8
    sizes: Mapping[str, Any] = field(default_factory=LLAMA_3_8B.copy)
    device: str = "cuda"

    def __post_init__(self) -> None:
        if self.layers < 1:
            raise ValueError(f"layers must be at least 1, got {self.layers}")

    def case(self, batch: int) -> str:
        return f"{self.layers} layers, {batch} x {self.context}"

    @torch.no_grad()
    def measure(self, batch: int, clock: Clock, audited: bool = True) -> list[Row]:
        """A row for each of our ways to decode. Every decoder is replayed from a graph, so no host time counts."""
        model, ids = model_and_tokens(self.sizes, self.layers, batch, self.context + self.steps, self.device)
        config, weights = model.eval().config, model.num_parameters() - model.get_input_embeddings().weight.numel()
        cached = 2 * self.layers * batch * self.context * config.num_key_value_heads * config.head_dim
        work = 2 * batch * weights, 2 * (weights + cached)
        rows = {name: Row(name, self.case(batch), f"decoding, {name}", "memory", *work) for name in WAYS}
        expected, replays = _stock_logits(model, ids[:, : self.context + 1]), {}
        torch.compiler.reset()
        for name, prepare in _DECODERS.items():
            try:
                steps = prepare(model, ids, self.context)
                if wrong := _mismatch(steps(), expected):
                    raise ValueError(f"wrong result: {wrong}")
                replays[name] = record(clock, steps, [], {}), steps
            except Exception as error:
                if name in rows:
                    rows[name].error = failure(error) if isinstance(error, Refused) else describe(error)
                for row in () if name in rows else rows.values():
                    row.problems[name] = failure(error)
        timings = interleave(clock.rest, {name: replay for name, (replay, _) in replays.items()})
        for name, (replay, steps) in replays.items():
            audit = partial(_audit, model, ids[:, : self.context], steps, replay)
            verdict = verdict_of(audit) if audited and isinstance(clock, Auditable) else None
            timing = Timing(tuple(seconds / self.steps for seconds in timings[name].samples))
            for row in [rows[name]] if name in rows else rows.values():
                enter(row, name, timing, verdict, ours=name in rows)
        return [*rows.values()]

    @torch.no_grad()
    def first_token(self, way: str) -> float:
        """Seconds from a loaded model to the token after a prompt and the one after that, in this process."""
        model, ids = model_and_tokens(self.sizes, self.layers, 1, self.context + 1, self.device)
        ids.cpu()
        start = time.perf_counter()
        _DECODERS[way](model.eval(), ids, self.context)().cpu()
        return time.perf_counter() - start
