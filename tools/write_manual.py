"""Rewrites the manual's tables and chart from its results files, and each family's reference from the docstrings.

python tools/write_manual.py
python tools/write_manual.py run.json    # first takes the timings of `pantile bench -o run.json`, whole or a sweep
"""

import argparse
import sys
from pathlib import Path

from manual import pages, results


def main(arguments=None, root=results.ROOT):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", nargs="?", type=Path, help="its timings replace the manual's, and the errors stay")
    parser.add_argument("--force", action="store_true", help="take a run that failed or lacks some of the figures")
    parser.add_argument("--check", action="store_true", help="write nothing, and exit with 1 if a file is out of date")
    options = parser.parse_args(arguments)
    try:
        figures = results.Figures.load(root)
        if options.run:
            figures = figures.taking(options.run, options.force)
        outdated = pages.outdated(root, figures)
    except ValueError as error:
        parser.error(str(error))
    if options.run and not options.check:
        figures.save(root)
    for path, text in outdated.items():
        if not options.check:
            path.write_text(text, "utf-8")
        sys.stdout.write(f"{path.relative_to(root)} {'is out of date' if options.check else 'was rewritten'}\n")
    return int(options.check and bool(outdated))


if __name__ == "__main__":
    sys.exit(main())
