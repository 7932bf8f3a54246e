"""A library's verdict on each case, and the manual's page of all verdicts."""

import warnings
from collections import Counter

import numpy as np
from gymnasium.vector import AutoresetMode

from testing.conformance.cases import CASES, CONVENTIONS
from testing.conformance.libraries import title

VERDICTS = ("agrees", "differs", "raises", "misses", "n/a")

INTRODUCTION = """\
# Conformance

The same small cases, run on vecprep and on the normalisers of four other libraries. Each right
value follows from the definitions in [Statistics](statistics.md), worked out apart from any of
them. `make conformance` runs the cases and writes this page.

vecprep chose these cases, from faults that it set out to avoid, so the table shows where results
change when you switch. It is no ranking: a library that misses a case may never have promised it.

| verdict | meaning |
|---|---|
| agrees | The right value, to 0.1%. |
| differs | Another value: the one that a convention of the library gives, named in a note. |
| raises | The library refuses the case with an error, and gives no wrong number. |
| misses | Another value, which none of the conventions below explains. |
| n/a | The library has no such feature. |

What runs: Gymnasium's vector `NormalizeObservation` and `NormalizeReward`; Stable-Baselines3's
`VecNormalize`, whose envs reset as under `SAME_STEP`; TorchRL's `VecNormV2` with
`reduce_batch_dims=True`, and `decay=1` unless the case has a decay; and RLlib's `MeanStdFilter`
connector, whose filter takes one sample at a time. The last two do not scale rewards by returns,
and are not wrappers of a Gymnasium vector env. Unless a case says otherwise, observations are
float32 and envs reset under the [autoreset mode](wrappers.md#episode-ends) `SAME_STEP`.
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


def cell(verdict, values, convention):
    note = f" (note {list(CONVENTIONS).index(convention) + 1})" if convention else ""
    return f"{verdict}: {values}{note}" if values else verdict


def page(columns):
    counts = {name: Counter(result[0] for result in results) for name, results in columns.items()}
    summary = [[name, *(str(count[key]) for key in VERDICTS)] for name, count in counts.items()]
    parts = [INTRODUCTION, "## Summary\n", table(["library", *VERDICTS], summary)]
    for topic in dict.fromkeys(case.topic for case in CASES):
        indices = [index for index, case in enumerate(CASES) if case.topic == topic]
        shown = {n: c for n, c in columns.items() if any(c[i][0] != "n/a" for i in indices)}
        rows = [
            [CASES[i].statement, show(CASES[i].right), *(cell(*c[i]) for c in shown.values())]
            for i in indices
        ]
        parts += [f"## {topic}\n", table(["case", "right", *shown], rows)]
    notes = "".join(f"{number}. {text}\n" for number, text in enumerate(CONVENTIONS.values(), 1))
    return "\n".join([*parts, "## Conventions\n", notes])
