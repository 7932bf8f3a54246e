"""Lets `python -m vecprep` run the `vecprep` command."""

import sys

from vecprep.cli import main

if __name__ == "__main__":
    sys.exit(main())
