"""What the operators' random benchmarks are drawn from."""

from __future__ import annotations

import math
from random import Random

_MODELS = {
    "GPT-2": (768, 2304, 3072, 3072),
    "Qwen3-0.6B": (1024, 4096, 6144, 3072),
    "Llama-3.2-1B": (2048, 3072, 16384, 8192),
    "Phi-3-mini": (3072, 9216, 16384, 8192),
    "Gemma-2-9B": (3584, 8192, 14336, 14336),
    "Qwen2.5-7B": (3584, 4608, 18944, 18944),
    "Llama-3-8B": (4096, 6144, 28672, 14336),
    "Qwen3-14B": (5120, 7168, 17408, 17408),
    "DeepSeek-V3": (7168, 1536, 4096, 2048),
    "Llama-3-70B": (8192, 10240, 28672, 28672),
}
"""The hidden size, the outputs of the first layer of attention and of the MLP, and the inputs of the MLP's last."""

_LONG_ROWS = (32768, 49152, 50304, 65536, 100352, 128256, 131072, 151936, 201088, 262144)


def log_uniform(random: Random, least: int, most: int) -> int:
    """Each doubling is as likely as the next."""
    return min(int(math.exp(random.uniform(math.log(least), math.log(most + 1)))), most)


def layer(random: Random) -> tuple[int, int]:
    """N and K of a real model's linear layer. Both are multiples of 128."""
    hidden, attention, up, down = random.choice([*_MODELS.values()])
    return random.choice([(attention, hidden), (hidden, hidden), (up, hidden), (hidden, down)])


def long_rows(random: Random) -> tuple[int, int]:
    """Rows as long as a real vocabulary or a power of two, with 2^25 to 2^28 elements in all."""
    columns = random.choice(_LONG_ROWS)
    return log_uniform(random, 1 << 25, 1 << 28) // columns, columns
