import copy
import dataclasses
import functools

import pytest
import torch

import procgen_ppg
from common.options import Options
from common.ranks import Ranks
from common.training import Training
from procgen_ppg import PPGOptions, auxiliary_phase
from tests.examples import procgen_runs
from tests.examples.procgen_runs import logged, weights
from vecprep.nn import kl
from vecprep.replay import PhasicBuffer

pytestmark = pytest.mark.slow
train = functools.partial(procgen_runs.train, example=procgen_ppg, options=PPGOptions)


def test_auxiliary_phases_come_on_time_and_after_a_resume(tmp_path):
    train(tmp_path, 5, "--rollouts-per-phase 2 --normalize-values popart")
    state = train(tmp_path, 7, "--resume")
    had_phase = [loss is not None for loss in logged(tmp_path, "clone_loss")]
    assert had_phase == [False, True, False, True, False, False, True]
    assert state["optimizer"]["state"][0]["step"] == 7 * 2 * 2 + 3 * 2 * 2
    assert logged(tmp_path, "gamma")[-1] != 0.99
    with pytest.raises(SystemExit, match="another example wrote it"):
        procgen_runs.train(tmp_path, 8, "--resume")


def test_the_policy_phase_is_ppo_on_clean_frames(tmp_path):
    ppo = procgen_runs.train(tmp_path / "ppo", 2, "--adaptive-discount")
    assert torch.equal(weights(train(tmp_path / "ppg", 2)), weights(ppo))


def after_a_phase(**settings):
    """Fit values of 1, but 100 where no transition is. Return the values and the policy's drift."""
    options = PPGOptions(num_envs=4, rollout_steps=8, auxiliary_epochs=30, **settings)
    training = Training(options, Ranks("cpu"))
    training.start()
    training.agent.policy.weight.data *= 100  # so that the policy depends on the encoder
    training.collect()
    before, frames = copy.deepcopy(training.agent), training.rollout.obs
    is_transition = torch.arange(32).reshape(8, 4) % 3 > 0
    buffer = PhasicBuffer(1, device="cpu", seed=0)
    buffer.add(frames, torch.where(is_transition, 1.0, 100.0))
    auxiliary_phase(training, buffer, is_transition[None], options)
    logits, values = training.agent(frames.flatten(0, 1))
    return values.mean().item(), kl(before(frames.flatten(0, 1))[0], logits).mean().item()


def test_the_auxiliary_phase_fits_values_and_holds_the_policy():
    value, drift = after_a_phase()
    assert value == pytest.approx(1, abs=0.3)
    assert drift < after_a_phase(clone_weight=0)[1] / 3
    assert after_a_phase(augmentation="none")[0] != value


def test_it_has_the_ppo_examples_flags_and_its_own_preset():
    assert dataclasses.asdict(Options()).keys() < dataclasses.asdict(PPGOptions()).keys()
    options = PPGOptions.parse(["--preset", "published"])
    assert (options.epochs, options.rollouts_per_phase, options.auxiliary_epochs) == (1, 32, 6)
