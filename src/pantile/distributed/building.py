"""What a collective of your own needs: memory that every rank's kernels can reach, and ranks in the simulator."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from pantile import targets
from pantile.backends import simulation
from pantile.distributed import groups
from pantile.ir.program import Arguments, Program
from pantile.targets import Feature, Target

_T = TypeVar("_T")


def _is_count(value: object, least: int) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= least


def peer_zeros(shape: int | Sequence[int], dtype: torch.dtype, group: Any = None) -> list[torch.Tensor]:
    """A tensor of zeros for each rank, on that rank's current GPU. This rank's kernels may read and write them all.

    Every rank must make the same call. The memory is never freed, since another rank may still be using it.

    Raises:
        RuntimeError: The ranks cannot map each other's memory.
    """
    sizes = tuple(shape) if isinstance(shape, Sequence) else (shape,)
    if not all(_is_count(size, 1) for size in sizes):
        raise ValueError(f"peer_zeros: shape must have positive integers, got {shape!r}")
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"peer_zeros: dtype must be one of PyTorch's, got {dtype!r}")
    groups.find("peer_zeros", group)
    if not torch.cuda.is_available() or torch.version.hip:
        raise RuntimeError("peer_zeros needs NVIDIA GPUs. Under `distributed.simulate`, use plain CPU tensors")
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError(f"peer_zeros meets the {dist.get_world_size(group)} ranks, so a graph cannot capture it")
    where, size = torch.device("cuda", torch.cuda.current_device()), math.prod(sizes) * dtype.itemsize
    starts, obstacle = groups.share(group, where, size, "peer_zeros: shape and dtype", (sizes, str(dtype)))
    if obstacle is not None:
        raise RuntimeError(f"peer_zeros: {obstacle}")
    return [groups.tensor_at(at, size, dtype, where).view(sizes) for at in starts]


def simulate(
    function: Callable[[int], _T],
    ranks: int,
    target: str | Target = "sm_90a",
    *,
    seed: int = 0,
    late: Collection[int] = (),
) -> list[_T]:
    """Calls `function(rank)` for each rank, and runs the kernels that they launch on so many simulated GPUs at once.

    Any CPU tensor serves as peer memory. The kernels run only after the last call has returned, so `function` must not
    read their results. The ranks in `late` start each launch only when no other can go on.

    Returns:
        What each call returned.

    Raises:
        SimulationError: As under `pt.simulate`. Races and deadlocks between ranks are found too.
    """
    if not _is_count(ranks, 1):
        raise ValueError(f"simulate: ranks must be an integer of at least 1, got {ranks!r}")
    if not _is_count(seed, 0):
        raise ValueError(f"simulate: seed must be an integer of at least 0, got {seed!r}")
    if not isinstance(late, Collection) or any(rank not in range(ranks) for rank in late):
        raise ValueError(f"simulate: late must list ranks below {ranks}, got {late!r}")
    gpu = targets.find(target)
    if gpu.has(Feature.VECTOR_CORE):
        raise ValueError(f"simulate: target must be a GPU, got {gpu}")
    from pantile import simulator

    streams: list[list[tuple[Program, Arguments]]] = [[] for _ in range(ranks)]
    results = []
    for rank, stream in enumerate(streams):
        with simulation.entered(simulation.Simulation(gpu, seed, queue=stream)):
            results.append(function(rank))
    simulator.run_together(streams, gpu, seed=seed, late=late)
    return results
