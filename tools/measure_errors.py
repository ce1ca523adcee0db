"""Measures every operator's errors against float64, and stores them in docs/results.json with where that was done.

    python tools/measure_errors.py && python tools/write_manual.py

It uses the GPU if there is one, and otherwise the simulator of sm_90a, where it takes about a minute. With
--missing it keeps the figures that there are, and each new one says where it was measured.
"""

import argparse
import sys

import torch

from manual import errors, results
from pantile.backends import device
from pantile.ops._registry import entries
from pantile.tools.cli.machine import why_no_gpu
from pantile.tools.verify.harness import find_machine


def main(arguments=None, root=results.ROOT):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--force", action="store_true", help="replace errors from a GPU with the simulator's")
    parser.add_argument("--missing", action="store_true", help="measure only the calls that have no figures")
    options, file = parser.parse_args(arguments), root / results.FILE
    try:
        old = results.Results.load(file).errors
    except ValueError as error:
        parser.error(str(error))
    gpu = None if why_no_gpu() else device.devices()[0]
    if old and old["place"]["gpu"] and not (gpu or options.force or options.missing):
        parser.error(f"the errors are from an {old['place']['gpu']}: pass --force to replace them with the simulator's")
    machine = find_machine("gpu", gpu.target.name) if gpu else find_machine("simulator")
    place = {"gpu": gpu.name if gpu else None, "target": machine.target, "torch": torch.__version__.split("+")[0]}
    kept = old if old and options.missing else {"place": place, "rows": []}
    rows, elsewhere = [], {} if kept["place"] == place else {"place": place}
    for entry in entries():
        sys.stdout.write(f"{entry.name}\n")
        sys.stdout.flush()
        for case in errors.cases(entry):
            call = entry.name, case.name, case.dtype.name
            known = [row for row in kept["rows"] if (row["operator"], row["case"], row["dtype"]) == call]
            rows += known or [row | elsewhere for row in errors.measure(entry, case, machine)]
    results.store_errors(file, {"format": results.ERRORS_FORMAT, "place": kept["place"], "rows": rows})
    return 0


if __name__ == "__main__":
    sys.exit(main())
