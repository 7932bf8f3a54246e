import re

import numpy as np
import pytest
import torch
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module import DefaultPPOTorchRLModule
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

from tests.rllib.support import MODULE, spy_on_batches, tiny, with_two_agents
from vecprep.augment import Crop
from vecprep.rllib import AugmentCallback, NormalizeCallback, normalizer_of, procgen

NETWORK = {"conv_filters": [[4, 8, 8]], "head_fcnet_hiddens": [8]}


def starpilot(family="PPO", *callbacks, **options):
    config = tiny(family, *callbacks).env_runners(rollout_fragment_length=4)
    return procgen(config, "starpilot", num_envs=4, **options).rl_module(model_config=NETWORK)


def first_levels(config, worker_index):
    runner = SingleAgentEnvRunner(config=config, worker_index=worker_index)
    levels = [int(episode.get_infos(0)["level_seed"]) for episode in runner.sample(num_timesteps=4)]
    runner.stop()
    return levels


@pytest.mark.parametrize("seed", [None, 0, 7])
def test_no_two_envs_play_the_same_levels_and_a_seed_repeats_them(seed):
    config = starpilot().debugging(seed=seed)
    levels = [first_levels(config, worker_index) for worker_index in (1, 2, 3)]
    assert len(np.unique(levels)) == 12
    assert (first_levels(config, 1) == levels[0]) == (seed is not None)


def test_evaluation_can_take_other_levels():
    config = starpilot(num_levels=3, start_level=10)
    config.evaluation(evaluation_config={"env_config": {"num_levels": 0}})
    assert set(first_levels(config, 1)) <= {10, 11, 12}
    assert min(first_levels(config.get_evaluation_config_object(), 1)) > 12


@pytest.mark.parametrize("family", ["PPO", "APPO", "IMPALA", "DQN"])
def test_frames_reach_the_default_module_as_bytes(build, family):
    algorithm = build(starpilot(family))
    spy = spy_on_batches(algorithm)
    algorithm.train()
    assert spy.seen[MODULE]["obs"].dtype == torch.uint8
    assert spy.seen[MODULE]["obs"].shape[1:] == (64, 64, 3)


def test_a_restored_module_scales_bytes_and_takes_floats_as_they_are(build, tmp_path):
    module = build(Algorithm, build(starpilot()).save_to_path(tmp_path)).get_module()
    stock = RLModuleSpec.from_module(module)
    stock.module_class = DefaultPPOTorchRLModule
    stock = stock.build()
    stock.set_state(module.get_state())
    frames = torch.randint(256, (2, 64, 64, 3), dtype=torch.uint8)
    expected = stock.forward_inference({"obs": frames / 255})
    for given in (frames, frames / 255):
        torch.testing.assert_close(module.forward_inference({"obs": given}), expected)


@pytest.mark.parametrize(("family", "option"), [("PPO", "values"), ("DQN", "on_replay")])
def test_no_file_of_a_checkpoint_names_a_private_module(build, tmp_path, family, option):
    callbacks = NormalizeCallback.of(**{option: True}), AugmentCallback.of(Crop(1))
    build(starpilot(family, *callbacks)).save_to_path(tmp_path)
    data = b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    assert b"ProcgenForRunner" in data
    assert re.findall(rb"vecprep(?:\.\w+)*\._\w+", data) == []


def test_frames_can_be_normalised_by_channel(build):
    algorithm = build(starpilot("PPO", NormalizeCallback.of(observations={"channel_axis": -1})))
    spy = spy_on_batches(algorithm)
    algorithm.train()
    assert normalizer_of(algorithm).stats.mean.shape == (3,)
    assert spy.seen[MODULE]["obs"].std() == pytest.approx(1, abs=0.3)


def test_stacked_frames_are_joined_along_the_channels_oldest_first(build):
    algorithm = build(starpilot("PPO", NormalizeCallback.of(observations=False), frame_stack=2))
    algorithm.train()
    for episode in algorithm.env_runner.sample(num_timesteps=16):
        stacks = episode.get_observations()
        assert (stacks.shape[1:], stacks.dtype) == ((64, 64, 6), np.uint8)
        np.testing.assert_array_equal(stacks[1:, ..., :3], stacks[:-1, ..., 3:])
        assert (stacks[1:, ..., :3] != stacks[1:, ..., 3:]).any()


def test_a_module_class_of_the_users_stays():
    class Own(DefaultPPOTorchRLModule):
        pass

    config = PPOConfig().rl_module(rl_module_spec=RLModuleSpec(module_class=Own))
    assert procgen(config, "coinrun").rl_module_spec.module_class is Own


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"game": "pong"}, "game must be one of"),
        ({"game": "maze", "num_levels": -1}, "num_levels must be at least 0"),
        ({"game": "maze", "num_envs": 0}, "num_envs must be at least 1"),
        ({"game": "maze", "frame_stack": 0}, "frame_stack must be at least 1"),
    ],
)
def test_a_wrong_option_leaves_the_config_as_it_was(options, message):
    config = PPOConfig()
    with pytest.raises(ValueError, match=message):
        procgen(config, **options, seed=3)
    assert (config.env, config.seed) == (None, None)


def test_a_config_that_cannot_take_procgen_is_refused(build):
    with pytest.raises(ValueError, match="vector_entry_point"):
        build(starpilot().env_runners(gym_env_vectorize_mode="sync"))
    with pytest.raises(ValueError, match="has one agent"):
        procgen(with_two_agents(PPOConfig()), "starpilot")
    with pytest.raises(TypeError, match="must be an AlgorithmConfig"):
        procgen("starpilot", PPOConfig())


def test_a_spec_that_is_set_afterwards_says_what_to_do(build):
    spec = RLModuleSpec(model_config=NETWORK)
    with pytest.raises(ValueError, match=r"pass config.rl_module\(rl_module_spec=...\) to procgen"):
        build(starpilot().rl_module(rl_module_spec=spec))
    floats = starpilot("PPO", NormalizeCallback.of(observations={"channel_axis": -1}))
    build(floats.rl_module(rl_module_spec=spec)).train()
    build(procgen(starpilot().rl_module(rl_module_spec=spec), "starpilot")).train()
