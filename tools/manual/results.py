"""The manual's two results files: what `pantile bench -o` writes, and two more keys.

One holds a whole run. The other holds a sweep, with whatever was timed beside it. A figure is in one only.
`notes` holds caveats on those very timings, by the name of a family or a part, and goes when they are replaced.
`errors`, in the first, holds the operators' errors with where they were measured, and stays.
"""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from pantile.bench.results import Report, Row

ROOT = Path(__file__).parents[2]
FILE, SWEEP = Path("docs/results.json"), Path("docs/sweep.json")
ERRORS_FORMAT = 1


class Results(NamedTuple):
    """`runs` counts the run that began the file and those that resumed it."""

    report: Report
    notes: dict[str, str]
    errors: dict[str, Any] | None
    runs: int

    @classmethod
    def load(cls, path: Path) -> "Results":
        report, data = Report.load(path), json.loads(path.read_bytes())
        errors = data.get("errors")
        if errors is not None and not (isinstance(errors, dict) and errors.get("format") == ERRORS_FORMAT):
            raise ValueError(f'{path} must have "errors" of format {ERRORS_FORMAT}, or none')
        return cls(report, data.get("notes", {}), errors, 1 + len(data.get("resumed", ())))

    def rows(self, part: str) -> list[Row]:
        """Those of "decoding", of "JAX", of the "sweep", or of the "operators" themselves."""
        return [row for row in self.report.rows if _part(row) == part]

    @property
    def is_sweep(self) -> bool:
        return bool(self.rows("sweep"))

    def without(self, newer: "Results") -> "Results":
        """Less what that run has measured again."""
        old, new = self.report, newer.report
        outdated = {each.key for each in (*new.rows, *new.first_calls)}
        rows, calls = ([each for each in found if each.key not in outdated] for found in (old.rows, old.first_calls))
        host, training = None if new.host_time else old.host_time, [] if new.training else old.training
        notes = {part: text for part, text in self.notes.items() if not (part == "host" and new.host_time)}
        report = replace(old, rows=rows, first_calls=calls, host_time=host, training=training)
        return self._replace(report=report, notes=notes)

    def measured(self) -> set[str]:
        """A name for each thing that has a time. A model's size and a sweep's shapes are the run's to choose."""
        timed = [row for row in self.report.rows if row.seconds]
        names = {row.group if _part(row) in ("decoding", "sweep") else f"{row.operator} {row.case}" for row in timed}
        names |= {f"the training step of {each.contender}" for each in self.report.training if each.step}
        names |= {f"the first call of {each.operator}" for each in self.report.first_calls}
        return names | ({"the host's time"} if self.report.host_time else set())


def _part(row: Row) -> str:
    if row.seed is not None:
        return "sweep"
    return next((part for part in ("decoding", "JAX") if row.group.startswith(part)), "operators")


def _write(path: Path, data: dict[str, Any]) -> None:
    """The file is replaced in one step."""
    draft = path.with_name(f".{path.name}")
    draft.write_text(json.dumps(data, indent=1) + "\n")
    draft.replace(path)


def store_errors(path: Path, errors: dict[str, Any]) -> None:
    _write(path, json.loads(path.read_bytes()) | {"errors": errors})


class Figures(NamedTuple):
    """Both files."""

    whole: Results
    swept: Results | None

    @classmethod
    def load(cls, root: Path) -> "Figures":
        return cls(Results.load(root / FILE), Results.load(root / SWEEP) if (root / SWEEP).exists() else None)

    @property
    def sources(self) -> list[Results]:
        return [each for each in (self.swept, self.whole) if each]

    def taking(self, run: Path, force: bool) -> "Figures":
        """Raises ValueError for a run that would leave the manual with less than it has, unless `force` is set."""
        new = Results.load(run)
        old = self.swept if new.is_sweep else self.whole
        lost = sorted(old.measured() - new.measured()) if old else []
        if not force and (new.report.failed or not new.report.complete):
            raise ValueError(f"{run} is of a run that failed or did not finish: pass --force to take it as it is")
        if not force and lost:
            raise ValueError(f"{run} lacks {len(lost)} of the manual's figures, such as {lost[0]}: --force drops them")
        if new.is_sweep:
            return Figures(self.whole.without(new), new)
        return Figures(new._replace(errors=self.whole.errors), self.swept and self.swept.without(new))

    def save(self, root: Path) -> None:
        for path, each in ((FILE, self.whole), (SWEEP, self.swept)):
            if each:
                more = {"notes": each.notes, "errors": each.errors}
                _write(root / path, each.report.to_json() | {key: value for key, value in more.items() if value})
