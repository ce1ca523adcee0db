"""Reads the tuned entries that the first release wrote for the library's kernels."""

from __future__ import annotations

from typing import Any


def migrate(entry: dict[str, Any]) -> dict[str, Any]:
    return {**entry, "kernel": "pantile." + entry["kernel"].rpartition(".")[2], "program": None}
