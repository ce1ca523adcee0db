"""`pantile cache warm`."""

from __future__ import annotations

import importlib.util
import tempfile
from collections import Counter
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

import typer

import pantile
from pantile import targets
from pantile.backends import codegen
from pantile.runtime import cache
from pantile.runtime.kernel import default_target
from pantile.runtime.spec import as_dtype
from pantile.tools.cli.common import CommandError, Jobs, Json, console, print_json, progress, table, user_input
from pantile.tools.pool import cores, environment

_PAGES, _PAGE_SIZE = 256, 16  # as in examples/generate.py


def _require_writable(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise CommandError(f"cannot write to a folder {folder} ({error.strerror}): --out chooses another", 2) from error


def warm(
    context: typer.Context,
    model: Annotated[str, typer.Argument(help="A name on the Hugging Face hub, a folder, or a config.json.")],
    target: Annotated[str | None, typer.Option(help="The GPU to compile for. This machine's, or else sm_90a.")] = None,
    multiprocessors: Annotated[
        int | None, typer.Option(min=1, help="The card's count, as `pantile info` shows it. Schedules depend on it.")
    ] = None,
    dtype: Annotated[str | None, typer.Option(help="By default the configuration's, or else bfloat16.")] = None,
    batch: Annotated[int, typer.Option(min=1, help="The most sequences in a batch.")] = 8,
    length: Annotated[int, typer.Option(min=1, help="The most tokens in a sequence, new ones included.")] = 2048,
    tokens: Annotated[
        int | None, typer.Option(min=1, help="The most tokens in a batch of prompts, if fewer than batch x length.")
    ] = None,
    train: Annotated[bool, typer.Option("--train", help="Compile the loss and the backward pass too.")] = False,
    skip_logits: Annotated[bool, typer.Option("--skip-logits", help="For a model patched with skip_logits.")] = False,
    serve: Annotated[bool, typer.Option("--serve", help="Compile for PagedDecoder and ops.sample too.")] = False,
    pages: Annotated[
        int | None, typer.Option(min=1, help=f"With --serve, the pages in the caches. By default {_PAGES}.")
    ] = None,
    page_size: Annotated[
        int | None, typer.Option(min=1, help=f"With --serve, the tokens in a page. By default {_PAGE_SIZE}.")
    ] = None,
    out: Annotated[Path | None, typer.Option("--out", "-o", help="The folder to fill. By default the cache.")] = None,
    jobs: Jobs = None,
    json: Json = False,
) -> None:
    """Compile every kernel that a patched model needs, with no GPU and no weights, so that it starts at once."""
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        raise CommandError("warming needs PyTorch and transformers: pip install 'pantile[hf]'")
    for option, value in (("--pages", pages), ("--page-size", page_size)):
        if value is not None and not serve:
            raise CommandError(f"{option} means nothing without --serve", 2)
    from pantile.tools.warm import building, configuration, models, serving

    with user_input():
        chip = default_target() if target is None else targets.find(target)
        chip = replace(chip, multiprocessors=multiprocessors or chip.multiprocessors)
        toolchain = codegen.toolchain(chip)
        network, chosen = configuration.load(model, None if dtype is None else as_dtype(dtype, "--dtype"))
    limits = models.Limits(batch, length, tokens)
    paging = {"pages": pages or _PAGES, "page_size": page_size or _PAGE_SIZE}
    try:
        served = serving.workloads(network, limits, **paging) if serve else []
    except ValueError as error:
        raise CommandError(f"--serve cannot be used with {model}: {error}", 2) from error
    report = pantile.patch(network, skip_logits=skip_logits)
    folder = (out or cache.directory()).expanduser().absolute()
    _require_writable(folder)
    with environment({"PANTILE_CACHE_DIR": str(folder)}), progress() as bar, user_input():
        workloads = [*models.workloads(network, limits, train=train), *served]
        kernels = building.warm(workloads, chip, jobs or cores(), bar)
    compiled = sum(not kernel.was_cached for kernel in kernels)
    if json or context.obj:
        call = {"model": model, "dtype": chosen.name, **asdict(limits), "train": train, "skip_logits": skip_logits}
        call["serve"] = paging if serve else None
        made_for = {"target": chip.name, "multiprocessors": chip.multiprocessors, "toolchain": toolchain}
        results = {"directory": str(folder), "compiled": compiled, "kernels": [asdict(kernel) for kernel in kernels]}
        print_json({**call, **made_for, "pantile": pantile.__version__, **results, "left": report.left})
        return
    counts, show = Counter(kernel.name for kernel in kernels), console().print
    show(table("kernel", ">variants", rows=[(name, str(count)) for name, count in counts.most_common()]))
    show(f"{model}, {chosen}, up to {batch} x {length} tokens, {chip} with {chip.multiprocessors} multiprocessors")
    show(f"{folder} has its {len(kernels)} kernels: {compiled} compiled, {len(kernels) - compiled} there before")
    show(f"They serve Pantile {pantile.__version__} with {toolchain}. Any other compiles its own.")
