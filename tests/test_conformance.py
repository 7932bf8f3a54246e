"""The conformance table: vecprep agrees with every case, and other verdicts can come out."""

import pytest

from testing.conformance.cases import CASES
from testing.conformance.libraries import LIBRARIES
from testing.conformance.report import column, disagreements, judge, page

BY_NAME = {case.run.__name__: case for case in CASES}


@pytest.mark.parametrize("name", BY_NAME)
def test_vecprep_agrees(name):
    assert judge(BY_NAME[name], LIBRARIES["vecprep"]) == ("agrees", "", None)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("first_reward", ("differs", "70.71", "prior")),
        ("one_nan", ("misses", "NaN, 2", None)),
        ("decay", ("n/a", "", None)),
    ],
)
def test_other_verdicts(name, expected):
    assert judge(BY_NAME[name], LIBRARIES["gymnasium"]) == expected


def test_the_page_has_a_row_for_each_case():
    text = page(column(LIBRARIES["gymnasium"]))
    assert all(f"| {case.statement} |" in text for case in CASES)
    assert "| 1 | Gymnasium: 70.71 (note 1) |" in text


def test_a_row_names_each_library_that_does_not_agree():
    results = {
        "A 1": ("misses", "3", None),
        "A 2": ("agrees", "", None),
        "B 1": ("misses", "3", None),
        "C 1": ("raises", "`TypeError`", None),
        "D 1": ("n/a", "", None),
    }
    assert disagreements(results) == "A 1, B: 3; C: raises"
