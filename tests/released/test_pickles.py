"""What a release pickled goes on as it did there, and its seeds give the same draws."""

import pickle
from pathlib import Path

import numpy as np
import pytest

from tests.released.pieces import PIECES, plain

RELEASE = Path(__file__).with_name("0.1.0")
RESULTS = pickle.loads((RELEASE / "results.pickle").read_bytes())
each_piece = pytest.mark.parametrize("name", RESULTS)


def assert_same(result, expected):
    if isinstance(expected, dict):
        assert result.keys() == expected.keys()
        result, expected = [result[key] for key in expected], list(expected.values())
    if isinstance(expected, list):
        for pair in zip(result, expected, strict=True):
            assert_same(*pair)
    elif expected.dtype.kind == "f":  # the last digit depends on the CPU's fused multiply-add
        np.testing.assert_allclose(result, expected, rtol=1e-6, atol=1e-7, strict=True)
    else:
        np.testing.assert_array_equal(result, expected, strict=True)


def released(name):
    return pickle.loads((RELEASE / f"pickles/{name}.pickle").read_bytes())


@each_piece
def test_a_new_piece_gives_the_released_results(name):
    piece = PIECES[name]
    made = piece.make()
    for turn in ("first", "second"):
        assert_same(plain(piece.use(made)), RESULTS[name][turn])


@each_piece
def test_a_released_pickle_resumes(name):
    assert_same(plain(PIECES[name].use(released(name))), RESULTS[name]["second"])


@each_piece
def test_a_released_pickle_resumes_after_being_pickled_again(name):
    again = pickle.loads(pickle.dumps(released(name)))
    assert_same(plain(PIECES[name].use(again)), RESULTS[name]["second"])
