"""The `vecprep` command: look into saved statistics, and convert those of other libraries."""

import argparse
import json
import math
import os
import sys
import warnings
from collections.abc import Sequence
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from vecprep._arrays.checks import require
from vecprep._arrays.tree import join
from vecprep._core import core_of
from vecprep.replay.demos import summarize_file
from vecprep.state import import_normalizer, load_normalizer, save
from vecprep.state._file import is_safetensors, is_state_file
from vecprep.state._summary import Item, summarize
from vecprep.state.foreign._checkpoint import is_hdf5
from vecprep.state.foreign._libraries import LIBRARIES
from vecprep.stats import RunningMeanStd

__all__ = ["main"]

_MAX_PLOTS = 24
_MAX_WIDTH = 200  # to which a column is padded


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status. A failure is one line on standard error."""
    args = _parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            args.run(args)
        sys.stdout.flush()
    except BrokenPipeError:  # as in `vecprep inspect FILE | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except KeyboardInterrupt:
        return 130
    except (ValueError, TypeError, OSError, ImportError, MemoryError) as error:
        print(f"vecprep: {_one_line(str(error) or type(error).__name__)}", file=sys.stderr)
        return 1
    return 0


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"vecprep: warning: {_one_line(str(message))}", file=sys.stderr)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"vecprep: {_one_line(message)} (see {self.prog} --help)\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="vecprep", description="Look into saved statistics, or convert them.")
    parser.add_argument("--version", action="version", version=f"vecprep {_version()}")
    commands = parser.add_subparsers(required=True, metavar="{inspect,convert}")

    command = commands.add_parser("inspect", help="show what a file holds")
    command.set_defaults(run=_inspect)
    command.add_argument("file", type=Path, metavar="FILE", help="statistics, state or demos")
    command.add_argument("--json", action="store_true", help="print every number, as JSON")
    command.add_argument(
        "--plot",
        nargs="?",
        const="",
        metavar="IMAGE",
        help="also draw each feature's mean and deviation (default: FILE's name plus .png, here)",
    )

    command = commands.add_parser("convert", help="write one normaliser as a vecprep file")
    command.set_defaults(run=_convert)
    command.add_argument("source", type=Path, metavar="SOURCE", help="the file to read")
    command.add_argument("out", type=Path, metavar="OUT", help="the file to write")
    command.add_argument("--name", help="which statistics, if there are several")
    command.add_argument("--library", choices=LIBRARIES, help="default: recognised from the file")
    for setting in ("clip", "epsilon"):
        command.add_argument(f"--{setting}", type=float, help="if the file does not hold the run's")
    return parser


def _version() -> str:
    try:
        return version("vecprep")
    except PackageNotFoundError:
        return "(not installed)"


def _convert(args: argparse.Namespace) -> None:
    options = {key: vars(args)[key] for key in ("clip", "epsilon") if vars(args)[key] is not None}
    is_ours = is_safetensors(args.source)
    if args.out.exists() and (args.out.samefile(args.source) or not is_state_file(args.out)):
        raise ValueError(f"{args.out} is the source, or not vecprep's, so it is not replaced")
    if not is_ours:
        normalizer = import_normalizer(args.source, library=args.library, name=args.name, **options)
    elif options or args.library:
        raise ValueError("--library, --clip and --epsilon are for the files of other libraries")
    else:
        normalizer = load_normalizer(args.source, args.name)
    save(normalizer, args.out)
    print(f"wrote {args.out}")


def _inspect(args: argparse.Namespace) -> None:
    if is_hdf5(args.file):
        _inspect_demos(args)
        return
    items = summarize(args.file)
    if args.plot is not None:
        image = Path(args.plot or f"{args.file.name}.png")
        if image.exists() and image.samefile(args.file):
            raise ValueError(f"the plot would replace {args.file}; name another image")
        _plot(_statistics(items), image)
    if args.json:
        print(json.dumps({item.name: _as_json(item) for item in items}))
        return
    _print_table(["name", "kind", "size", "settings"], [_describe(item) for item in items])
    if rows := [[name, *_in_brief(stats)] for name, stats in _statistics(items).items()]:
        print()
        _print_table(["statistics", "shape", "count", "mean", "std", "constant", "skipped"], rows)
    if args.plot is not None:
        print(f"\nwrote {image}")


def _inspect_demos(args: argparse.Namespace) -> None:
    if args.plot is not None:
        raise ValueError(f"{args.file} is an HDF5 file, which holds no statistics to plot")
    found = summarize_file(args.file)
    if args.json:
        print(json.dumps(found))
        return
    episodes = "flat" if found["episodes"] is None else str(found["episodes"])
    splits = " ".join(found["splits"])
    _print_table(["layout", "episodes", "splits"], [[found["layout"], episodes, splits]])
    print()
    rows = [[key, _shape(array["shape"]), array["dtype"]] for key, array in found["keys"].items()]
    _print_table(["key", "shape", "dtype"], rows)
    print("\nvecprep.replay.DemoBuffer reads it. With several episodes, the keys are the first's.")


def _shape(shape: Sequence[int]) -> str:
    return " x ".join(map(str, shape)) or "scalar"


def _statistics(items: list[Item]) -> dict[str, RunningMeanStd]:
    return {
        join(item.name, key) if key else item.name: stats
        for item in items
        for key, stats in item.statistics.items()
    }


def _as_json(item: Item) -> dict[str, Any]:
    statistics = {
        key: {
            "shape": stats.shape,
            "count": stats.count,
            "skipped": stats.skipped,
            "constant": core_of(stats).constant_features(),
            "mean": stats.mean.tolist(),
            "var": stats.var.tolist(),
        }
        for key, stats in item.statistics.items()
    }
    settings = {  # JSON has no inf or NaN
        key: str(value) if isinstance(value, float) and not math.isfinite(value) else value
        for key, value in item.settings.items()
    }
    return {
        "kind": item.kind,
        "bytes": item.array_bytes,
        "problem": item.problem,
        "settings": settings,
        "statistics": statistics,
    }


def _describe(item: Item) -> list[str]:
    size = "" if item.array_bytes is None else f"{item.array_bytes:,} B"
    settings = " ".join(
        f"{key}={value}" for key, value in item.settings.items() if value is not None
    )
    return [item.name, item.kind, size, item.problem or settings]


def _in_brief(stats: RunningMeanStd) -> list[str]:
    count, constant = f"{stats.count:,.0f}", str(len(core_of(stats).constant_features()))
    spans = _span(stats.mean), _span(stats.std)
    return [_shape(stats.shape), count, *spans, constant, str(stats.skipped)]


def _span(values: np.ndarray) -> str:
    ends = (values.min(), values.max()) if values.size else ()
    return " to ".join(dict.fromkeys(f"{end:.4g}" for end in ends))


def _print_table(head: list[str], rows: list[list[str]]) -> None:
    rows = [head, *([_one_line(cell) for cell in row] for row in rows)]
    widths = [min(max(map(len, column)), _MAX_WIDTH) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def _one_line(text: str) -> str:
    """Keep a file's line breaks and control characters away from the terminal."""
    return "".join(char if char.isprintable() else " " for char in text)


def _plot(statistics: dict[str, RunningMeanStd], image: Path) -> None:
    if not 0 < len(statistics) <= _MAX_PLOTS:
        raise ValueError(
            f"a plot shows 1 to {_MAX_PLOTS} sets of statistics, and the file has {len(statistics)}"
        )
    size = (8, 0.4 + 2.2 * len(statistics))
    figure = require("matplotlib.figure", "viz").Figure(size, layout="constrained")
    for row, (name, stats) in enumerate(statistics.items(), 1):
        axes = figure.add_subplot(len(statistics), 1, row)
        mean, std = stats.mean.ravel(), stats.std.ravel()
        features = np.arange(mean.size)
        if mean.size <= 100:
            axes.errorbar(features, mean, std, fmt="o", markersize=4, capsize=2)
        else:
            axes.fill_between(features, mean - std, mean + std, alpha=0.3, linewidth=0)
            axes.plot(features, mean, linewidth=0.7)
        axes.set_title(_one_line(name), loc="left", parse_math=False)
        axes.set(xlabel="feature", ylabel="mean ± std", xlim=(-0.5, max(mean.size, 1) - 0.5))
        axes.locator_params("x", integer=True, min_n_ticks=1)
    figure.savefig(image, dpi=110, format=image.suffix[1:] or "png")
