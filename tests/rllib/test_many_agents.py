import gymnasium as gym
import numpy as np
import pytest
import ray
from mpe2 import simple_spread_v4
from ray.rllib.connectors.env_to_module import FlattenObservations
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.env.multi_agent_env import MultiAgentEnv
from ray.rllib.env.wrappers.pettingzoo_env import ParallelPettingZooEnv, PettingZooEnv
from ray.tune import register_env

from tests.rllib.support import (
    TEAM,
    KeepSamples,
    assert_normalized_by,
    assert_pooled,
    logged,
    moved,
    restart_unnoticed,
    tiny,
    weights,
    with_team,
)
from vecprep.rllib import (
    AdaptiveDiscountCallback,
    NormalizeCallback,
    normalizer_from_checkpoint,
    normalizer_of,
)

MODULES = ("left", "right")


def team(log, *callbacks, family="PPO", runners=0):
    config = tiny(family, *callbacks, runners=runners).training(gamma=0.5)
    return with_team(config, log=str(log))


def assert_each_pooled(algorithm, log):
    for module in MODULES:
        assert_pooled(normalizer_of(algorithm, module).stats, logged(log / module))


def running_returns(module, gamma=0.5):
    """List those of one episode, agent by agent."""
    return [
        reward * sum(gamma**k for k in range(step + 1))
        for own, length, reward, _ in TEAM.values()
        if own == module
        for step in range(length)
    ]


def test_two_runners_merge_each_module_exactly_through_a_death_and_a_restore(build, tmp_path):
    algorithm = build(team(tmp_path, NormalizeCallback, runners=2))
    for iteration in (1, 2, 3):
        returns = algorithm.train()["env_runners"]
        assert_each_pooled(algorithm, tmp_path)
        for module in MODULES:
            stats = normalizer_of(algorithm, module, name="rewards").stats
            assert stats.count == 4 * iteration * len(running_returns(module))
            assert stats.var == pytest.approx(np.var(running_returns(module)), rel=1e-9)
    for name in ("{}episode_returns_mean", "raw_{}episode_return_mean"):
        assert returns[name.format("agent_")] == {"late": 4, "early": 6, "rich": 200}
        assert returns[name.format("module_")] == {"left": 10, "right": 200}
    assert returns["episode_return_mean"] == returns["raw_episode_return_mean"] == 210

    actor = algorithm.env_runner_group._worker_manager.actors()[1]
    restart_unnoticed(actor)
    (episode,) = ray.get(actor.sample.remote(num_timesteps=4))
    for agent, (module, _, reward, _) in TEAM.items():
        own = episode.agent_episodes[agent]
        assert_normalized_by(normalizer_of(algorithm, module), own, 0.2)  # it learns a few more
        assert own.get_rewards(-1) == pytest.approx(reward / np.std(running_returns(module)), 0.02)
        assert own.get_infos(-1)["raw_reward"] == reward
    algorithm.train()
    assert_each_pooled(algorithm, tmp_path)

    checkpoint = algorithm.save_to_path(tmp_path / "checkpoint")
    assert_pooled(normalizer_from_checkpoint(checkpoint, "right").stats, logged(tmp_path / "right"))
    restored = build(team(tmp_path, NormalizeCallback))
    restored.restore_from_path(checkpoint)
    restored.train()
    assert_each_pooled(restored, tmp_path)
    for module_id in (None, "middle"):
        with pytest.raises(ValueError, match=r"one of the modules of .*, 'left', 'right'; got"):
            normalizer_of(restored, module_id)


def test_evaluation_uses_each_modules_statistics_frozen(build, tmp_path):
    discount = AdaptiveDiscountCallback.of(momentum=1.0)
    config = team(tmp_path, NormalizeCallback, KeepSamples, discount).evaluation(
        evaluation_interval=1,
        evaluation_duration=2,
        evaluation_config={"env_config": {"log": None, "shift": 0.2}},
    )
    algorithm = build(config.env_runners(num_envs_per_env_runner=2, rollout_fragment_length=8))
    assert algorithm.train()["evaluation"]["env_runners"]["episode_return_mean"] == 210
    assert_each_pooled(algorithm, tmp_path)
    for agent, (module, _, reward, _) in TEAM.items():
        own = algorithm.eval_env_runner.kept[-1].agent_episodes[agent]
        assert_normalized_by(normalizer_of(algorithm, module), own, 1e-4)
        assert own.get_rewards(0) == pytest.approx(reward / np.std(running_returns(module)))


def test_a_module_that_is_added_later_gets_statistics_of_its_own(build, tmp_path):
    algorithm = build(team(tmp_path, NormalizeCallback))
    algorithm.train()
    before = normalizer_of(algorithm, "right").stats.count + 5  # the next episode is made already
    algorithm.add_module(
        "new",
        RLModuleSpec.from_module(algorithm.get_module("right")),
        new_agent_to_module_mapping_fn=lambda agent, *_, **__: "new" if agent == "rich" else "left",
    )
    algorithm.train()
    (data,) = logged(tmp_path / "right").values()
    assert normalizer_of(algorithm, "right").stats.count == before
    assert_pooled(normalizer_of(algorithm, "new").stats, {"since": data[int(before) :]})


class Turns(MultiAgentEnv):
    """Two agents move in turn, and see a dict. A third sees a number, and plays only once."""

    def __init__(self, config):
        super().__init__()
        self.possible_agents = self.agents = ["x", "o", "judge"]
        board = gym.spaces.Dict(board=gym.spaces.Box(0, 99, (1,)), gear=gym.spaces.Discrete(2))
        self.observation_spaces = {"x": board, "o": board, "judge": gym.spaces.Discrete(3)}
        self.action_spaces = dict.fromkeys(self.agents, gym.spaces.Discrete(2))

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return {**self.seen("x"), "judge": 2}, {}

    def step(self, actions):
        self.t += 1
        mover = "xo"[self.t % 2]
        done = {"__all__": self.t == 6, **({"judge": True} if self.t == 1 else {})}
        return self.seen(mover), {mover: 1.0} if self.t > 1 else {}, done, {}, {}

    def seen(self, agent):
        return {agent: {"board": np.float32([10 + self.t]), "gear": 1}}


def test_agents_that_wait_keep_their_running_returns_and_add_nothing(build):
    config = tiny("PPO", NormalizeCallback, KeepSamples).environment(Turns)
    config.multi_agent(
        policies={"player", "judge"},
        policy_mapping_fn=lambda agent, *_, **__: "judge" if agent == "judge" else "player",
    )
    config.env_runners(
        env_to_module_connector=lambda *_: FlattenObservations(multi_agent=True),
        rollout_fragment_length=18,
    )
    algorithm = build(config.training(gamma=0.5, train_batch_size_per_learner=18, minibatch_size=4))
    algorithm.train()
    stats = normalizer_of(algorithm, "player").stats["board"]
    assert (stats.count, stats.mean, stats.var) == pytest.approx((21, 13, 4))
    stats = normalizer_of(algorithm, "player", name="rewards").stats
    assert (stats.count, stats.var) == pytest.approx((15, np.var([1, 1.5, 1.75, 1, 1.5])))
    last = algorithm.env_runner.kept[-1].agent_episodes["x"].get_observations(-1)
    np.testing.assert_allclose(last, [1.5, 0, 1])
    with pytest.raises(ValueError, match="'judge' of this algorithm takes its observations raw"):
        normalizer_of(algorithm, "judge")


@pytest.mark.parametrize("kind", ["parallel", "in turn"])
def test_simple_spread_trains(build, kind):
    def make(_):
        if kind == "parallel":
            return ParallelPettingZooEnv(simple_spread_v4.parallel_env())
        return PettingZooEnv(simple_spread_v4.env())

    register_env("spread", make)
    config = tiny("PPO", NormalizeCallback.of(values=True), KeepSamples).environment("spread")
    config.multi_agent(policies={"shared"}, policy_mapping_fn=lambda *_, **__: "shared")
    config.env_runners(rollout_fragment_length=150).training(train_batch_size_per_learner=150)
    algorithm = build(config.training(minibatch_size=150, num_epochs=4, lr=0.01))
    start = weights(algorithm)
    results = [algorithm.train() for _ in range(3)]
    assert moved(start, weights(algorithm)) == start.keys()
    assert all(each["learners"]["shared"]["vf_loss_unclipped"] < 3 for each in results)
    assert -400 < results[-1]["env_runners"]["raw_episode_return_mean"] < -20
    seen = [
        own.get_observations()
        for episode in algorithm.env_runner.kept
        for own in episode.agent_episodes.values()
    ]
    assert np.concatenate(seen)[:, :14].std() == pytest.approx(1, abs=0.4)  # the rest is constant
    assert normalizer_of(algorithm).stats.mean.shape == (18,)
