"""`pantile demo`."""

from __future__ import annotations

import importlib.util
import time
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from pantile.backends import device
from pantile.targets import Target
from pantile.tools.cli import bench, machine, verify
from pantile.tools.cli.bench_results import show_report
from pantile.tools.cli.common import console
from pantile.tools.pool import cores

if TYPE_CHECKING:
    from pantile.tools.bench.selection import Choice


def demo(
    model: Annotated[
        str | None,
        typer.Option(help="A Llama-family model on the Hugging Face hub or in a folder, instead of SmolLM2."),
    ] = None,
    prompt: Annotated[str, typer.Option(help="What to ask the model.")] = "In one sentence, what is a GPU?",
    tokens: Annotated[int, typer.Option(min=1, help="The most tokens to generate.")] = 24,
) -> None:
    """Compile a kernel, check the operators, and run a language model on them. No GPU is needed."""
    from pantile.tools.cli import demo_kernel

    start, out = time.perf_counter(), console()
    out.width = min(out.width, 120)
    no_gpu = machine.why_no_gpu()

    out.rule("1. A kernel, and what it compiles to", align="left")
    passed = demo_kernel.show(out, on_gpu=not no_gpu)

    out.print()
    out.rule("2. The operators, against float64", align="left")
    passed &= _check_operators(no_gpu)

    out.print()
    out.rule("3. A language model on these operators", align="left")
    if missing := [name for name in ("torch", "transformers") if importlib.util.find_spec(name) is None]:
        out.print(f"Skipped: this part needs {' and '.join(missing)}, which Pantile's `hf` extra installs.")
    else:
        from pantile.tools.cli import demo_model

        passed &= demo_model.show(out, model, prompt, tokens, "cpu" if no_gpu else "cuda")

    out.print()
    verdict = "Done" if passed else "A check FAILED"
    out.print(f"{verdict}, after {time.perf_counter() - start:.0f} s.", style="bold green" if passed else "bold red")
    raise typer.Exit(int(not passed))


def _check_operators(no_gpu: str | None) -> bool:
    from pantile.ops._registry import entries

    out, names = console(), [entry.name for entry in entries()]
    if no_gpu:
        out.print(f"Since {no_gpu}, the tuned Hopper code runs in the simulator, and nothing is timed.")
        results = verify.run_checks(names, "simulator", "sm_90a", "demo", cores())
        verify.show_checks(results, "in the simulator of sm_90a")
        return all(result.status != "failed" for result in results)
    from pantile.tools.bench.run import Run
    from pantile.tools.bench.selection import select
    from pantile.tools.verify import ahead

    warnings.filterwarnings("ignore", "Attempting to run cuBLAS")  # PyTorch's, from a reference's backward pass
    choices = [replace(choice, peers=choice.peers[:1]) for choice in select(quick=True)]
    target = device.devices()[0].target
    with ahead.compiling(partial(_compile_benchmark, choices, target), len(choices), target, cores() // 4):
        results = verify.run_checks(names, "gpu", "sm_90a", "demo", cores(), isolated=False)
        verify.show_checks(results, "on the GPU")
        out.print("\nSpeed against eager PyTorch. `pantile bench` adds more shapes, torch.compile and Liger.")
        report = bench.measure(Run(choices))
    show_report(report)
    return all(result.status != "failed" for result in results) and not report.failed


def _compile_benchmark(choices: Sequence[Choice], target: Target, number: int) -> None:
    from pantile.tools.calls import Call

    choice = choices[number]
    Call.of(choice.entry, choice.benchmark.case, choice.benchmark.backward).compile(target)
