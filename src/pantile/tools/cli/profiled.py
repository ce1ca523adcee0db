"""What `pantile profile` is asked about: an operator, a user's function or a script, with its peers."""

from __future__ import annotations

import contextlib
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from pantile.ir.errors import LocatedError
from pantile.ops._registry import Benchmark, Entry
from pantile.runtime.spec import as_dtype
from pantile.targets import Target
from pantile.tools import parsing
from pantile.tools.calls import Call
from pantile.tools.cli.common import CommandError, user_input
from pantile.tools.profile import launches, running
from pantile.tools.profile.launches import Launch

_LIBRARY = Path(parsing.__file__).parents[1]


@dataclass
class CommandLine:
    """Making one checks it, and runs none of the user's code."""

    what: str
    words: list[str]
    dtype: str | None
    backward: bool
    settings: list[str]
    case: str | None
    peers: list[str]
    kernels: list[str]
    _scope: Mapping[str, Any] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        if self.file and not Path(self.file).is_file():
            raise ValueError(f"there is no file {self.file}")
        if self.is_script and (self.dtype or self.backward or self.settings or self.case):
            raise ValueError("a script makes its own calls, so --dtype, --backward, --set and --case do not apply")
        if self.kernels and not self.is_script:
            raise ValueError("--kernel is for a script")
        if self.case and (self.file or self.words):
            raise ValueError("--case is for an operator, and stands in place of shapes")
        if not self.file:
            _ = self.subject

    @property
    def is_script(self) -> bool:
        return self.what.endswith(".py")

    @property
    def file(self) -> str | None:
        return self.what if self.is_script else self.what.rpartition(":")[0] or None

    @property
    def stem(self) -> str:
        return re.sub(r"[^\w.-]+", "_", Path(self.what).stem if self.is_script else self.what.rpartition(":")[2])

    @property
    def label(self) -> str:
        return self.subject.label if self.subject else " ".join([self.what, *self.words])

    def command_line(self) -> list[str]:
        """The words that ask for the same call."""
        options = [f"--dtype={self.dtype}"] * bool(self.dtype) + [f"--case={self.case}"] * bool(self.case)
        options += ["--backward"] * self.backward + [f"--set={setting}" for setting in self.settings]
        return [*options, "--", self.what, *self.words]

    @cached_property
    def subject(self) -> Call | None:
        """None for a script."""
        if self.is_script:
            return None
        with user_input():
            call = parsing.parse(self.what, self.words, self.dtype or "bfloat16", self.settings, self.backward)
            if call.entry is not None:
                return self._operator(call.entry, call)
            self._scope = call.scope
            return replace(call, peers=dict(map(self._formula, self.peers)))

    def _operator(self, entry: Entry, call: Call) -> Call:
        names: Iterable[str] = entry.peers
        if not self.words:
            benchmark = self._benchmark(entry)
            options = {**benchmark.case.options, **dict(map(parsing.setting, self.settings))}
            case = replace(benchmark.case, options=options, dtype=as_dtype(self.dtype or benchmark.case.dtype))
            call = Call.of(entry, case, self.backward or (benchmark.backward and self.case is not None))
            names = names if benchmark.peers is None else benchmark.peers
        known = {name.lower(): name for name in entry.peers}
        for name in [name for name in self.peers if name.lower() not in (*known, "none")]:
            raise ValueError(f"--peer must be one of {', '.join([*entry.peers, 'none'])}, got {name!r}")
        if self.peers:
            names = [known[name.lower()] for name in self.peers if name.lower() in known]
        return replace(call, peers={name: entry.peers[name] for name in names})

    def _benchmark(self, entry: Entry) -> Benchmark:
        if self.case is None:
            typical = parsing.typical(entry)
            alike = (each for each in entry.benchmarks if each.case == typical.case and each.backward == self.backward)
            return next(alike, typical)
        found = [each for each in entry.benchmarks if self.case == each.name]
        found = found or [each for each in entry.benchmarks if self.case in each.name]
        found = [each for each in found if each.backward == self.backward] or found
        if len(found) != 1:
            names = "\n  ".join(each.name for each in found or entry.benchmarks)
            raise ValueError(f"--case {self.case!r} must match exactly one of these:\n  {names}")
        return found[0]

    def _formula(self, text: str) -> tuple[str, Callable[..., Any]]:
        file, _, name = text.rpartition(":")
        scope = parsing.run_file(file) if file else self._scope
        if not callable(scope.get(name)):
            raise ValueError(f"--peer: {file or self.file} has no function named {name}")
        return name, scope[name]

    @cached_property
    def _script_peers(self) -> list[tuple[str, tuple[str, Callable[..., Any]]]]:
        """Each with the name of its kernel, if it is for only one."""
        with user_input():
            return [(text.rpartition("=")[0], self._formula(text.rpartition("=")[2])) for text in self.peers]

    def formulas(self, launch: Launch) -> dict[str, Callable[..., Any]]:
        """The peers of one of a script's launches. One that names no kernel is for all but the library's."""
        place = launch.kernel.program.location
        wanted = [launch.kernel.name, *[""] * (not place or not Path(place.file).is_relative_to(_LIBRARY))]
        return dict(peer for kernel, peer in self._script_peers if kernel in wanted) if self.is_script else {}

    def job(self, device: str) -> Callable[[], object]:
        """What a vendor's tool should see. A call has been made once already, so that nothing is left to compile."""
        if self.subject is None:
            return self._run_script
        with user_input():
            (job := running.ready(self.subject, device))()
        return job

    def launches(self, target: Target, device: str | None) -> list[Launch]:
        """A call is made on the device, or with none only recorded. A script is always run."""
        if self.subject is not None:
            with user_input():
                if device is None:
                    return running.recorded(self.subject, target)
                job = running.ready(self.subject, device)
                with launches.planned_for(target), launches.watch() as found:
                    job()
            return list(found.values())
        with launches.planned_for(target), launches.watch() as found:
            self._run_script()
        names = dict.fromkeys(launch.kernel.name for launch in found.values())
        for name in [*self.kernels, *(kernel for kernel, _ in self._script_peers if kernel)]:
            if name not in names:
                raise CommandError(f"{self.what} launched no kernel named {name}, only: {', '.join(names)}", 2)
        return [launch for launch in found.values() if launch.kernel.name in (self.kernels or names)]

    def _run_script(self) -> None:
        try:
            self._scope = parsing.run_file(self.what, self.words)
        except LocatedError:
            raise
        except SystemExit as ending:
            raise CommandError(f"{self.what} ended with {ending.code!r}") from None
        except Exception as error:
            frames = error.__traceback__
            while frames and frames.tb_frame.f_globals.get("__name__", "").startswith("pantile."):
                frames = frames.tb_next
            with contextlib.suppress(OSError):
                traceback.print_exception(type(error), error, frames, file=sys.stderr)
            raise CommandError(f"{self.what} failed with {type(error).__name__}") from None
