"""What a batch was, keys and named tuples included, survives every way of storing an object."""

import enum
import pickle
from typing import NamedTuple

import numpy as np
import pytest

import vecprep
from vecprep import replay


class Side(enum.Enum):
    LEFT = 1


class Pose(NamedTuple):
    place: np.ndarray
    turn: np.ndarray


X, NO = np.float32([[1, 2], [3, 5]]), np.zeros(2, bool)
KEYS = [np.int64(7), -1, "8", 2.5, None, ("arm", 0), b"raw", Side.LEFT, "values", "kind"]
BATCH = {**{key: X + i for i, key in enumerate(KEYS)}, "pose": Pose(X, -X)}


def add(buffer):
    buffer.add(BATCH, BATCH, np.zeros(2), BATCH, NO, NO)


def add_rollout(buffer):
    batch = dict.fromkeys(KEYS, X[None])
    buffer.add({**batch, "pose": Pose(X[None], X[None])}, X[:1])


def sampled(buffer):
    batch = buffer.sample(2)
    return [batch["obs"], batch["action"], batch["next_obs"]]


RECIPES = {
    "normalizer": (vecprep.Normalizer, lambda own: own(BATCH), lambda own: [own.stats]),
    "replay": (lambda: replay.ReplayBuffer(2, 4), add, sampled),
    "prioritised": (lambda: replay.PrioritizedReplayBuffer(2, 4), add, sampled),
    "rollout": (lambda: replay.RolloutBuffer(2, 4), add, lambda own: [own.obs, own.action]),
    "phasic": (lambda: replay.PhasicBuffer(3), add_rollout, lambda own: [own.obs]),
}


@pytest.mark.parametrize("way", ["file", "state_dict", "pickle"])
@pytest.mark.parametrize("name", RECIPES)
def test_keys_and_named_tuples_come_back(tmp_path, name, way):
    make, fill, batches = RECIPES[name]
    fill(obj := make())
    if way == "file":
        vecprep.save(obj, tmp_path / "state")
        vecprep.load(loaded := make(), tmp_path / "state")
    elif way == "state_dict":
        vecprep.load_state_dict(loaded := make(), vecprep.state_dict(obj))
    else:
        loaded = pickle.loads(pickle.dumps(obj))
    for batch in batches(loaded):
        assert list(batch) == list(BATCH)
        assert type(batch["pose"]) is Pose
    fill(loaded)
