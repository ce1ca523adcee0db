"""The command line of the fuzzer."""

from __future__ import annotations

import contextlib
import importlib.util
import json
import os
import tempfile
from typing import Annotated

import typer

from pantile.backends import codegen
from pantile.targets import TARGETS
from pantile.testing import data
from pantile.tools.fuzz import emitted
from pantile.tools.fuzz.campaign import COMMAND, Campaign, Tally
from pantile.tools.fuzz.running import EMITTED, GPU

_STATUSES = ("agreed", "empty", "refused", "failed", "compiled")

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


def _targets(text: str | None) -> list[str]:
    given = [] if text is None else text.split(",")
    names = [name for each in given for name in (TARGETS if each == "all" else [each])]
    if unknown := [name for name in names if name not in (*TARGETS, EMITTED)]:
        known = ", ".join([*TARGETS, EMITTED])
        raise typer.BadParameter(f"{unknown[0]!r} is not all or one of {known}", param_hint="--targets")
    return list(dict.fromkeys(names))


def _check_tools(campaign: Campaign, programs: int) -> None:
    if campaign.gradients and importlib.util.find_spec("torch") is None:
        raise typer.BadParameter("it needs PyTorch", param_hint="--gradients")
    if campaign.gpu:
        try:
            found = data.import_torch().cuda.is_available()
        except ImportError:
            found = False
        if not found:
            raise typer.BadParameter("it needs PyTorch and a GPU that PyTorch can use", param_hint="--gpu")
    seeds = range(campaign.seed, campaign.seed + programs)
    for name in {name for seed in seeds for name in campaign.targets_of(seed)} - {GPU}:
        try:
            if name == EMITTED:
                emitted.compiler()
            elif campaign.build:
                codegen.toolchain(TARGETS[name])
        except codegen.ToolchainError as error:
            raise typer.BadParameter(str(error), param_hint="--targets" if name == EMITTED else "--compile") from error


def _print(tally: Tally) -> None:
    typer.echo(f"{'target':<10}" + "".join(f"{status:>10}" for status in _STATUSES))
    for target, counts in tally.runs.items():
        typer.echo(f"{target:<10}" + "".join(f"{counts[status]:>10}" for status in _STATUSES))
    for reason, count in tally.refusals.most_common():
        typer.echo(f"refused for {reason}: {count}")
    seeds = f", with the seeds {' '.join(map(str, sorted(tally.failures)))}" if tally.failures else ""
    typer.echo(f"{tally.programs} programs, {len(tally.failures)} failed{seeds}")


@app.command()
def fuzz(
    programs: Annotated[int, typer.Option(min=1, help="How many. Their seeds count up from the first.")] = 100,
    seed: Annotated[int, typer.Option(min=0, help="The first program's seed.")] = 0,
    targets: Annotated[
        str | None, typer.Option(help="GPUs to simulate, all, or c++, with commas between. By default one GPU each.")
    ] = None,
    gpu: Annotated[bool, typer.Option("--gpu", help="Also run each on the first GPU.")] = False,
    build: Annotated[bool, typer.Option("--compile", help="Also compile each for its simulated targets.")] = False,
    free: Annotated[
        bool, typer.Option("--free-tiles", help="Check instead that no schedule changes an accepted kernel's result.")
    ] = False,
    gradients: Annotated[
        bool, typer.Option("--gradients", help="Check instead derived gradients, against PyTorch in float64.")
    ] = False,
    jobs: Annotated[int | None, typer.Option(min=1, help="Processes. One a core by default.")] = None,
    patience: Annotated[float, typer.Option(min=1, help="Seconds after which a program counts as hung.")] = 60,
    show: Annotated[bool, typer.Option("--show", help="Print the programs instead of running them.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
) -> None:
    """Holds the simulator and a GPU to the interpreter, on random kernels, schedules and shapes."""
    campaign, tally = Campaign(seed, _targets(targets), gpu, build, free, gradients), Tally()
    if free and (gpu or build or EMITTED in campaign.targets):
        raise typer.BadParameter("it runs in the simulator only", param_hint="--free-tiles")
    if gradients and (free or EMITTED in campaign.targets):
        raise typer.BadParameter(f"it cannot go with --free-tiles or {EMITTED}", param_hint="--gradients")
    if show:
        cases = {str(each): str(campaign.case(each)) for each in range(seed, seed + programs)}
        text = "\n\n".join(f"# seed {each}\n{case}" for each, case in cases.items())
        typer.echo(json.dumps({"format": 1, "programs": cases}, indent=1) if as_json else text)
        return
    _check_tools(campaign, programs)
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
        os.environ.setdefault(name, "1")  # for the workers, which would only fight for the cores
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(KeyboardInterrupt):
        os.environ["PANTILE_CACHE_DIR"] = folder  # no kernel is worth keeping
        for result in campaign.run(programs, jobs or os.cpu_count() or 1, patience):
            tally.add(result)
            for failure in result.failures:
                typer.echo(f"{failure}\n", err=as_json)
    if as_json:
        counts = {"runs": tally.runs, "refusals": tally.refusals, "failures": tally.failures}
        typer.echo(json.dumps({"format": 1, "seed": seed, "programs": tally.programs, **counts}, indent=1))
    else:
        _print(tally)
    raise typer.Exit(1 if tally.failures else 0 if tally.programs == programs else 130)


if __name__ == "__main__":
    app(prog_name=COMMAND)
