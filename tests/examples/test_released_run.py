"""The run folders of the released examples resume. RLlib's is tested where Ray runs."""

import shutil

import pytest
import torch

from tests.examples.procgen_runs import ROLLOUT, checkpoint, logged
from tests.released import stored
from tests.released.results import assert_same, results
from tests.released.runs import PROCGEN, resume_procgen, use_mujoco

ARCHIVES = stored("*_run.tar.xz")


@pytest.mark.slow
@pytest.mark.parametrize(("release", "name"), [key for key in ARCHIVES if key[1] in PROCGEN])
def test_a_released_run_carries_on(tmp_path, release, name):
    shutil.unpack_archive(ARCHIVES[release, name], tmp_path)
    before = checkpoint(tmp_path)
    result = resume_procgen(name, tmp_path)
    after = checkpoint(tmp_path)
    assert logged(tmp_path, "step") == [ROLLOUT, 2 * ROLLOUT, 3 * ROLLOUT]
    assert torch.equal(
        after["agent"]["encoder.0.weight"][0], before["agent"]["encoder.0.weight"][0]
    )
    steps = [state["optimizer"]["state"][0]["step"] for state in (before, after)]
    assert 2 * steps[1] == 3 * steps[0]
    assert result["frames"][-1] == 4 + 3 * ROLLOUT
    if release != "0.1.0":  # which stored no results
        assert_same(result, results(release, name), rtol=1e-3)


@pytest.mark.parametrize(("release", "name"), stored("mujoco_run.tar.xz"))
def test_a_released_mujoco_agent_acts_as_it_did(tmp_path, release, name):
    shutil.unpack_archive(ARCHIVES[release, name], tmp_path)
    assert_same(use_mujoco(tmp_path), results(release, name), rtol=1e-4)
