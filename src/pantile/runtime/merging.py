"""Merges the steps of a list's members, so that a GPU runs them in as few launches as their parameters fit in."""

from __future__ import annotations

from collections.abc import Sequence

from pantile.backends.protocol import Function
from pantile.runtime.array import Array
from pantile.runtime.recorder import Step

_MOST_PROGRAMS = 1 << 21  # of a merged launch; with 1,024 threads each, HIP can still count them


def batches(steps: Sequence[Step], functions: Sequence[Function]) -> list[tuple[list[Step], Function]]:
    """The steps in order, in the runs that one launch of each function serves."""
    found: list[tuple[list[Step], Function]] = []
    programs = 0
    for step, function in zip(steps, functions, strict=True):
        own = step.kernel.program.blocks(step.sizes) if function.capacity > 1 else 0
        batch = found[-1][0] if found else []
        follows = step.continues and 0 < len(batch) < function.capacity and step.kernel is batch[-1].kernel
        if follows and programs + own <= _MOST_PROGRAMS:
            batch.append(step)
            programs += own
        else:
            found.append(([step], function))
            programs = own
    return found


def merged(batch: Sequence[Step]) -> Step:
    """A step that has each member's own tensors in turn, and then those that they share."""
    if len(batch) == 1:
        return batch[0]
    own = {f"{name}[{at}]": x for at, step in enumerate(batch) for name, x in _tensors(step, listed=True).items()}
    return batch[0]._replace(tensors=own | _tensors(batch[0], listed=False))


def _tensors(step: Step, *, listed: bool) -> dict[str, Array]:
    params = step.kernel.program.tensors
    return {name: array for name, array in step.tensors.items() if params[name].listed == listed}
