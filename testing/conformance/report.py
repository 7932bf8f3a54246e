"""A library's verdict on each case, and the manual's page of all verdicts."""

import warnings
from collections import Counter, defaultdict

import numpy as np
from gymnasium.vector import AutoresetMode

from testing.conformance.cases import CASES, CONVENTIONS
from testing.conformance.libraries import title

VERDICTS = ("agrees", "differs", "raises", "misses", "n/a")

INTRODUCTION = """\
# Conformance

Small cases with known right values, run on five libraries' normalisers. `make conformance` writes
this page. vecprep chose the cases, so they show what changes when you switch, and are no ranking.

A library *agrees* to 0.1%, *differs* by one of its [conventions](#conventions), *raises* an error,
*misses* with an unexplained value, or lacks the feature (*n/a*).

The peers are Gymnasium's vector wrappers, Stable-Baselines3's `VecNormalize`, TorchRL's `VecNormV2`
(with `reduce_batch_dims=True`, and `decay=1` unless the case has a decay) and RLlib's
`MeanStdFilter`. The last two have no reward scaling or autoreset modes. Unless a case says
otherwise, observations are float32 and envs reset under [`SAME_STEP`](wrappers.md#episode-ends).
"""


def judge(case, library):
    """Return the verdict, what came out, and the convention that explains it."""
    if isinstance(case.needs, AutoresetMode):
        applies = case.needs in getattr(library, "modes", ())
    else:
        applies = hasattr(library, case.needs)
    if not applies:
        return "n/a", "", None
    try:
        with warnings.catch_warnings(action="ignore"):
            values = np.array(case.run(library()), np.float64)
    except (AssertionError, NotImplementedError, TypeError, ValueError) as error:
        return "raises", f"`{type(error).__name__}`", None
    if is_close(values, case.right):
        return "agrees", "", None
    convention, its_values = case.conventions.get(library.package, (None, ()))
    if is_close(values, its_values):
        return "differs", show(values), convention
    return "misses", show(values), None


def is_close(values, expected):
    return values.shape == np.shape(expected) and np.allclose(values, expected, 1e-3, 1e-5)


def show(values):
    return ", ".join(f"{value:.4g}".replace("nan", "NaN") for value in values)


def column(library):
    return {title(library): [judge(case, library) for case in CASES]}


def table(head, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows)) + "\n"


def outcome(verdict, values, convention):
    if convention:
        return f"{values} (note {list(CONVENTIONS).index(convention) + 1})"
    return "raises" if verdict == "raises" else values


def disagreements(results):
    """Name the libraries that do not agree on a case, grouped by what they give."""
    groups = defaultdict(list)
    for name, result in results.items():
        if result[0] not in ("agrees", "n/a"):
            # A release is named only where another release of its library gives something else.
            library = name.rpartition(" ")[0]
            releases = {outcome(*each) for key, each in results.items() if key.startswith(library)}
            groups[outcome(*result)].append(library if len(releases) == 1 else name)
    return "; ".join(f"{', '.join(dict.fromkeys(names))}: {text}" for text, names in groups.items())


def page(columns):
    counts = {name: Counter(result[0] for result in results) for name, results in columns.items()}
    summary = [[name, *(str(count[key]) for key in VERDICTS)] for name, count in counts.items()]
    parts = [INTRODUCTION, table(["library", *VERDICTS], summary)]
    parts += ["The tables below name only the libraries that differ, raise or miss.\n"]
    rows = defaultdict(list)
    for index, case in enumerate(CASES):
        others = disagreements({name: results[index] for name, results in columns.items()})
        rows[case.topic].append([case.statement, show(case.right), others or "none"])
    for topic, of_topic in rows.items():
        parts += [f"## {topic}\n", table(["case", "right", "other results"], of_topic)]
    notes = "".join(f"{number}. {text}\n" for number, text in enumerate(CONVENTIONS.values(), 1))
    return "\n".join([*parts, "## Conventions\n", notes])
