"""Holds random ids to the distributions that they should come from, which may differ from row to row."""

from __future__ import annotations

import math

import numpy as np

from pantile.testing import data
from pantile.testing.data import Tensor

_DEVIATIONS = 4.75  # of a normal variable: one run of true draws in a million fails
_LEAST_EXPECTED, _MOST_BINS = 10, 32


def chi_squared_bound(freedom: int) -> float:
    """What the statistic rarely exceeds with so many degrees of freedom, by Wilson and Hilferty's approximation."""
    variance = 2 / (9 * freedom)
    return freedom * (1 - variance + _DEVIATIONS * math.sqrt(variance)) ** 3


def judge(ids: Tensor, probabilities: Tensor) -> list[tuple[str, float, float]]:
    """The name, value and bound of each test of `ids`, `[...]`, against `probabilities`, `[..., N]`.

    No id may have probability 0. And if a row's ids are laid along the unit interval, each as long as its
    probability, a random point of the drawn one is uniform. That is tested in the order of ids and of probabilities.
    """
    if tuple(ids.shape) != tuple(probabilities.shape[:-1]) or data.dtype_name(ids) != "int64":
        raise AssertionError(f"output is {ids.dtype} {list(ids.shape)}, expected int64 {[*probabilities.shape[:-1]]}")
    rows, length = math.prod(ids.shape), probabilities.shape[-1]
    drawn, table = ids.reshape(rows, 1), probabilities.reshape(rows, length)
    index = data.import_torch().arange(length, device=ids.device) if data.is_torch(ids) else np.arange(length)
    own = (table * (index == drawn)).sum(-1)[:, None]
    results = [("ids that cannot be drawn", float((~(own > 0)).sum()), 0.0)]
    bins = min(rows // _LEAST_EXPECTED, _MOST_BINS)
    within = np.random.default_rng(0).random(rows) * data.to_numpy(own)[:, 0]
    orders = {"id": index < drawn, "probability": (table > own) | ((table == own) & (index < drawn))}
    for name, earlier in orders.items() if bins > 1 else ():
        points = data.to_numpy((table * earlier).sum(-1)) + within
        counts = np.bincount(np.minimum(points * bins, bins - 1).astype(int), minlength=bins)
        statistic = float(((counts - rows / bins) ** 2).sum() * bins / rows)
        results.append((f"chi-squared by {name}", statistic, chi_squared_bound(bins - 1)))
    return results
