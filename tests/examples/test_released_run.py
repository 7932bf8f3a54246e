"""A run folder of the released PPO example resumes."""

import shutil
from pathlib import Path

import pytest
import torch

import vecprep
from tests.examples.procgen_runs import ROLLOUT, checkpoint, logged, train

ARCHIVE = Path(__file__).parents[1] / "released/0.1.0/ppo_run.tar.xz"


@pytest.mark.slow
def test_a_released_run_carries_on(tmp_path):
    shutil.unpack_archive(ARCHIVE, tmp_path)
    before = checkpoint(tmp_path)
    after = train(tmp_path, 3, "--resume --learning-rate 1e-30 --final-learning-rate 0")
    assert logged(tmp_path, "step") == [ROLLOUT, 2 * ROLLOUT, 3 * ROLLOUT]
    assert torch.equal(after["agent"]["policy.weight"], before["agent"]["policy.weight"])
    assert after["optimizer"]["state"][0]["step"] == 3 * 2 * 2
    normalizer = vecprep.load_normalizer(tmp_path / "statistics.safetensors", "observations")
    assert normalizer.stats.count == 4 + 3 * ROLLOUT
