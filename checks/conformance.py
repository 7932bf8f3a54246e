"""Run the cases on every library, and write docs/conformance.md."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

from testing.conformance.libraries import LIBRARIES, title
from testing.conformance.report import column, page

ROOT = Path(__file__).parents[1]


def column_of_gymnasium_in(folder):
    """Run another release of Gymnasium, in a process of its own."""
    command = [sys.executable, "-m", "checks.conformance", "--json", "gymnasium"]
    env = {**os.environ, "PYTHONPATH": str(folder)}
    done = subprocess.run(command, env=env, cwd=ROOT, check=True, stdout=subprocess.PIPE)
    return json.loads(done.stdout)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "docs/conformance.md")
    parser.add_argument(
        "--newest-gymnasium",
        type=Path,
        default=Path(sys.prefix, "gymnasium-newest"),
        help="a folder from `pip install --no-deps --target FOLDER gymnasium`",
    )
    parser.add_argument("--json", choices=LIBRARIES, help="only print one library's results")
    args = parser.parse_args()
    if args.json:
        print(json.dumps(column(LIBRARIES[args.json])))
        return
    if not (args.newest_gymnasium / "gymnasium").is_dir():
        parser.error(
            f"{args.newest_gymnasium} holds no Gymnasium; `make conformance` puts it there"
        )
    columns = {}
    for package, library in LIBRARIES.items():
        if package == "gymnasium":
            columns |= column_of_gymnasium_in(args.newest_gymnasium.resolve())
        columns |= column(library)
    args.out.write_text(page(columns))
    print(f"wrote {args.out}")
    if any(verdict != "agrees" for verdict, *_ in columns[title(LIBRARIES["vecprep"])]):
        sys.exit("vecprep does not agree with every case")


if __name__ == "__main__":
    main()
