"""Builds transformers' models tiny, patches them, records what runs on Pantile, and compares them with stock.

python tools/sweep_models.py --coverage             # all, with no kernel run
python tools/sweep_models.py kimi_linear qwen3_vl   # families, or the names of classes
python tools/sweep_models.py -o docs/models.json    # then tools/write_manual.py
"""

import argparse
import json
import sys
import warnings
from pathlib import Path

import transformers

from manual.models import differences, is_covered
from model_sweep import sweeping
from model_sweep.building import KINDS


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", help="by default, all")
    parser.add_argument("--coverage", action="store_true", help="compare no numbers")
    parser.add_argument("-o", "--output", type=Path, help="updated after each model; other models' records stay")
    parser.add_argument("--resume", action="store_true", help="pass over the models that the output has")
    options = parser.parse_args(arguments)
    names = []
    for word in options.models or sweeping.MODELS:
        classes = {word, *(families.get(word) for families in KINDS.values())}
        names += [name for name in sweeping.MODELS if name in classes] or parser.error(f"no model is named {word}")
    records = {}
    if options.output and options.output.exists():
        records = json.loads(options.output.read_text("utf-8"))["models"]
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    for name in names:
        if not (options.resume and name in records):
            records[name] = sweeping.record(name, numbers=not options.coverage)
            print(_described(name, records[name]), flush=True)
            if options.output:
                _save(options.output, records)
    covered, differing = (sum(bool(test(records[name])) for name in names) for test in (is_covered, differences))
    print(f"{covered} of {len(names)} are covered, and {differing} differ or fail")
    return int(differing > 0)


def _described(name, record):
    lines = [f"{name}: {record.get('unbuilt') or ('covered' if is_covered(record) else 'not covered')}"]
    lines += [f"  {part}: {cls}: {why}" for part, left in record.get("parts", {}).items() for cls, why in left.items()]
    lines += [f"  {call} call: {outcome}" for call, outcome in record.get("calls", {}).items() if outcome != "same"]
    return "\n".join(lines)


def _save(path, records):
    """A line for each model, so that a change shows in a diff."""
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(records[name])}" for name in sorted(records))
    path.write_text(f'{{"versions": {json.dumps(sweeping.versions())}, "models": {{\n{lines}\n}}}}\n', "utf-8")


if __name__ == "__main__":
    sys.exit(main())
