"""A checkpoint of the released callbacks resumes."""

import pickle
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from ray import cloudpickle
from ray.rllib.algorithms.algorithm import Algorithm

from tests.released import algorithm as stored
from tests.rllib.support import BATCH, MODULE, spy_on_batches
from vecprep.rllib import NormalizeCallback, normalizer_from_checkpoint, normalizer_of

ARCHIVE = Path(stored.__file__).with_name("0.1.0") / "rllib_checkpoint.tar.xz"


@pytest.mark.parametrize("way", ["from_checkpoint", "restore_from_path"])
def test_a_released_checkpoint_carries_on(build, tmp_path, way):
    shutil.unpack_archive(ARCHIVE, tmp_path)
    if way == "from_checkpoint":
        algorithm = build(Algorithm, tmp_path)
    else:
        algorithm = build(stored.config())
        algorithm.restore_from_path(tmp_path)
    spy = spy_on_batches(algorithm)
    with pytest.warns(UserWarning, match="did not save the reward scaler's options"):
        rewards = normalizer_from_checkpoint(tmp_path, name="rewards").stats
    assert rewards.count == stored.ITERATIONS * BATCH
    assert normalizer_of(algorithm, name="rewards").stats.var == rewards.var
    saved = normalizer_from_checkpoint(tmp_path).stats
    assert saved.count > stored.ITERATIONS * BATCH
    np.testing.assert_allclose(saved.mean, 127.5, atol=10)  # of pixels uniform from 0 to 255
    np.testing.assert_array_equal(normalizer_of(algorithm).stats.var, saved.var)
    assert algorithm.train()["vecprep"] == pytest.approx(
        {
            "lr": 0.01 - 0.008 * 3 / 8,
            "clip_param": 0.3 + 0.2 * np.cos(np.pi * 3 / 8),
            "entropy_coeff": 0.1 * 5 / 8,
            "gamma": 0.6875,  # halfway to 0.75, three times
            "horizon": 4,
        }
    )
    assert normalizer_of(algorithm).stats.count >= saved.count + BATCH
    assert spy.seen[MODULE]["obs"].eq(0).all(dim=-1).any()  # black borders and boxes


def test_checkpoints_name_no_private_module():
    callbacks = [NormalizeCallback, *stored.config().callbacks_class]
    data = cloudpickle.dumps(callbacks)
    assert re.findall(rb"vecprep\.\w+\._\w+", data) == []
    copies = [make() for make in pickle.loads(data)]
    assert [type(each).__name__ for each in copies] == [each.__name__ for each in callbacks]
    assert isinstance(copies[1], NormalizeCallback)
