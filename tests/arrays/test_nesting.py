import collections
import enum
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vecprep._arrays import nesting, tree
from vecprep.replay import ReplayBuffer

Pose = collections.namedtuple("Pose", "position angle")
Team = enum.Enum("Team", "RED BLUE")

KEYS = st.one_of(
    st.text(),
    st.integers(),
    st.integers(0, 9).map(np.int64),
    st.floats(allow_nan=False, allow_infinity=False),
    st.booleans(),
    st.none(),
    st.binary(),
    st.tuples(st.text(), st.integers()),
    st.sampled_from(Team),
)
NESTINGS = st.recursive(
    st.none(),
    lambda inner: (
        st.dictionaries(KEYS, inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.builds(Pose, inner, inner)
    ),
    max_leaves=8,
)


def through_json(value):
    return nesting.from_json(json.loads(json.dumps(nesting.to_json(value), allow_nan=False)))


def spelling(value):
    """Return the kinds of tuple and the paths, which equality does not compare."""
    if isinstance(value, dict):
        return [(str(key), spelling(child)) for key, child in value.items()]
    return value and (type(value), [spelling(child) for child in value])


@given(NESTINGS)
def test_a_nesting_survives_json(value):
    assert through_json(value) == value
    assert spelling(through_json(value)) == spelling(value)


def test_classes_that_the_reader_lacks_keep_their_fields_and_paths():
    local, side = collections.namedtuple("Local", "x y"), enum.Enum("Side", "LEFT")
    assert through_json({side.LEFT: local(None, None)})["Side.LEFT"]._fields == ("x", "y")


def test_both_released_spellings_load():
    of_normalizers = {"keys": ["a", 1], "entries": [None, {"keys": None, "entries": [[3]]}]}
    assert nesting.from_json(of_normalizers, list) == {"a": None, 1: ([3],)}

    # Buffers of 0.1.0 called the entries "children", which may also be a key of a user's.
    buffer = ReplayBuffer(1, 4, frame_stack={"children": 1})
    obs = {"children": np.zeros((1, 1)), 1: (np.ones((1, 1)),)}
    buffer.add(obs, [0], [0.0], obs, [False], [False])
    state = buffer.state_dict()
    state["obs"]["nesting"] = {"keys": ["children", 1], "children": [None, {"children": [None]}]}
    (loaded := ReplayBuffer(1, 4, frame_stack={"children": 1})).load_state_dict(state)
    assert tree.nesting_of(loaded.sample(1)["obs"]) == {"children": None, 1: (None,)}


PATHS = st.lists(st.sampled_from(["a", "ab", "b", ""]), min_size=1, max_size=3).map("/".join)


@given(st.lists(PATHS, unique=True), st.lists(PATHS, max_size=2))
def test_keys_select_what_lies_beneath_them(paths, keys):
    if all(any(tree.is_under(path, key) for path in paths) for key in keys):
        expected = [path for path in paths if any(tree.is_under(path, key) for key in keys)]
        assert tree.select(paths, keys) == expected
    else:
        with pytest.raises(ValueError, match="no entry has the key"):
            tree.select(paths, keys)
