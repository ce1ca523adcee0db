"""Rewrites the shipped table of schedules from the winners in some files: `python tools/ship_schedules.py FILE...`.

Where two files have the same call, the later one counts. docs/tuning.md says how the files are made.
"""

import json
import sys
from pathlib import Path

from pantile.runtime import tuned

CALL = ("kernel", "target", "multiprocessors", "sizes", "tensors", "constants")


def main(files):
    if not files or not all(file.is_file() for file in files):
        sys.exit("name one or more files that `pantile tune` wrote")
    entries = [entry for file in files for entry in tuned.read(file)["entries"]]
    latest = {json.dumps([entry[name] for name in CALL], sort_keys=True): entry for entry in entries}
    # A fingerprint changes with the compiler's front end. A test holds these entries to the library's kernels instead.
    winners = [
        {**entry, "program": None}
        for entry in latest.values()
        if entry["schedule"] is not None and entry["kernel"].startswith("pantile.")
    ]
    winners.sort(key=lambda entry: (entry["target"], entry["kernel"], sorted(entry["sizes"].items())))
    tuned.FORMAT.write(tuned.SHIPPED, {"format": tuned.FORMAT.version, "entries": winners})
    sys.stdout.write(f"{len(winners)} winners of {len(latest)} calls are in {tuned.SHIPPED}\n")


if __name__ == "__main__":
    main([Path(name) for name in sys.argv[1:]])
