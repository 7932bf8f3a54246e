"""Small envs and configs, and ways to see what an algorithm really does."""

import contextlib
import copy
import os
import time
import uuid
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import ray
import torch
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.core.learner.training_data import TrainingData
from ray.rllib.env.env_context import EnvContext
from ray.rllib.env.multi_agent_env import MultiAgentEnv, make_multi_agent
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.utils.postprocessing.value_predictions import compute_value_targets

from vecprep.schedules import Piecewise

MODULE = "default_policy"
BATCH = 16
PATIENCE = 600
CONFIGS = {
    "PPO": PPOConfig,
    "APPO": APPOConfig,
    "IMPALA": IMPALAConfig,
    "DQN": DQNConfig,
    "SAC": SACConfig,
}
IMAGE = gym.spaces.Box(0, 255, (10, 10, 3), np.float32)
# Each agent's module, episode length, reward and offset
TEAM = {
    "late": ("left", 4, 1.0, 100),
    "early": ("left", 2, 3.0, 90),
    "rich": ("right", 4, 50.0, -7),
}


class Scripted(gym.Env):
    """Episodes of set lengths and rewards. Each runner's observations have their own mean.

    With a `log` folder it writes down every observation, which outlasts the process. A file there
    named `die-<runner>` or `fail-<runner>` ends the process, or raises, at an episode's third step.
    """

    def __init__(self, config=None):
        config = {} if config is None else config
        self.runner = getattr(config, "worker_index", 0) or 0
        self.episodes = config.get(f"episodes_{self.runner}", config.get("episodes", [(4, 1.0)]))
        self.offset = config.get("offset", 100.0) * (self.runner + 1)
        self.observation_space = config.get("space", gym.spaces.Box(-np.inf, np.inf, (3,)))
        self.action_space = config.get("actions", gym.spaces.Discrete(2))
        self.log = config.get("log") and Path(config["log"], f"{self.runner}-{uuid.uuid4()}.log")
        self.played = -1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.played, self.t = self.played + 1, 0
        return self.observe()

    def step(self, action):
        self.t += 1
        if self.log and self.t == 3:
            if self.is_told("die"):
                os._exit(1)
            if self.is_told("fail"):
                raise OSError("the simulator broke")
        length, reward = self.episodes[self.played % len(self.episodes)]
        observation, info = self.observe()
        return observation, reward, self.t == length, False, info

    def is_told(self, order):
        file = self.log.with_name(f"{order}-{self.runner}")
        return file.exists() and file.unlink() is None

    def observe(self):
        observation = self.observation_space.sample()
        if self.observation_space.shape == (3,):
            observation = observation * np.float32([1, 5, 0.1]) + np.float32(self.offset)
        if self.log:
            with self.log.open("ab") as file:
                file.write(observation.astype(np.float64).tobytes())
        return observation, {"raw": observation}


ManyScripted = make_multi_agent(lambda config: Scripted(dict(config)))


class Team(MultiAgentEnv):
    """Three scripted agents for two modules. `early` leaves after two steps of the four.

    With a `log` folder, each module's observations are written down in a folder of its name.
    """

    def __init__(self, config):
        super().__init__()
        self.players = {}
        for agent, (module, length, reward, offset) in TEAM.items():
            own = {"episodes": [(length, reward)], "offset": offset + config.get("shift", 0)}
            own["space"] = gym.spaces.Box(-np.inf if module == "left" else 0, np.inf, (3,))
            if config.get("log"):
                own["log"] = Path(config["log"], module)
                own["log"].mkdir(exist_ok=True)
            own |= config.get(agent, {})
            self.players[agent] = Scripted(EnvContext(own, getattr(config, "worker_index", 0)))
        self.possible_agents = list(TEAM)
        self.observation_spaces = {a: env.observation_space for a, env in self.players.items()}
        self.action_spaces = {agent: env.action_space for agent, env in self.players.items()}

    def reset(self, *, seed=None, options=None):
        self.agents = list(TEAM)
        seeds = {agent: seed if seed is None else seed + 99 * i for i, agent in enumerate(TEAM)}
        return self.by_agent(
            {agent: self.players[agent].reset(seed=seeds[agent]) for agent in TEAM}
        )

    def step(self, actions):
        steps = self.by_agent({agent: self.players[agent].step(0) for agent in self.agents})
        self.agents = [agent for agent in self.agents if not steps[2][agent]]
        steps[2]["__all__"] = not self.agents
        return steps

    @staticmethod
    def by_agent(results):
        return tuple(
            dict(zip(results, part, strict=True)) for part in zip(*results.values(), strict=True)
        )


def with_team(config, **env_config):
    return config.environment(Team, env_config=env_config).multi_agent(
        policies={"left", "right"}, policy_mapping_fn=lambda agent, *_, **__: TEAM[agent][0]
    )


class KeepSamples(RLlibCallback):
    def on_sample_end(self, *, env_runner, samples, **kwargs):
        env_runner.kept = samples


def logged(folder):
    """Return the observations that each env has produced."""
    return {file.name: np.fromfile(file).reshape(-1, 3) for file in Path(folder).glob("*.log")}


def normalized(raw, stats):
    return ((raw - stats.mean) / np.sqrt(stats.var + 1e-8)).clip(-10, 10)


def assert_normalized_by(normalizer, episode, tolerance=1e-6):
    raw = np.stack([info["raw"] for info in episode.get_infos()])
    expected = normalized(raw, normalizer.stats)
    np.testing.assert_allclose(episode.get_observations(), expected, atol=tolerance)


def restart_unnoticed(actor):
    """Kill a runner and wait for its replacement, behind RLlib's back."""
    old_process = ray.get(actor.apply.remote(lambda _: os.getpid()))
    ray.kill(actor, no_restart=False)
    deadline = time.monotonic() + PATIENCE
    while time.monotonic() < deadline:
        with contextlib.suppress(ray.exceptions.RayActorError):
            if ray.get(actor.apply.remote(lambda _: os.getpid())) != old_process:
                return
        time.sleep(0.2)
    pytest.fail("Ray did not restart the runner")


def assert_pooled(stats, logs):
    data = np.concatenate(list(logs.values()))
    assert stats.count == len(data)
    np.testing.assert_allclose(stats.mean, data.mean(axis=0), rtol=1e-9)
    np.testing.assert_allclose(stats.var, data.var(axis=0), rtol=1e-9)


def tiny(family="PPO", *callbacks, runners=0, **env_config):
    """A config whose iteration is 16 env steps, or at least that for APPO and IMPALA."""
    if family == "SAC":
        env_config.setdefault("actions", gym.spaces.Box(-1, 1, (1,)))
    config = (
        CONFIGS[family]()
        .environment(Scripted, env_config=env_config, disable_env_checking=True)
        .env_runners(
            num_env_runners=runners,
            rollout_fragment_length=BATCH // max(runners, 1),
            sample_timeout_s=PATIENCE,
        )
        .learners(num_learners=0)
        .training(train_batch_size_per_learner=BATCH)
        .rl_module(model_config={"fcnet_hiddens": [8], "head_fcnet_hiddens": [8]})
        .reporting(min_time_s_per_iteration=0, min_sample_timesteps_per_iteration=BATCH)
        .fault_tolerance(
            env_runner_health_probe_timeout_s=PATIENCE, env_runner_restore_timeout_s=PATIENCE
        )
        .evaluation(evaluation_sample_timeout_s=PATIENCE)
        .debugging(seed=0, log_sys_usage=False)  # its thread makes `stop` wait for up to 0.7 s
        .callbacks(list(callbacks))
    )
    if family == "PPO":
        config.training(minibatch_size=BATCH, num_epochs=1, use_kl_loss=False)
    if family in ("DQN", "SAC"):
        config.training(num_steps_sampled_before_learning_starts=0)
    if family in ("APPO", "IMPALA"):
        config.training(broadcast_interval=1)
    return config


def with_two_agents(config):
    return config.environment(ManyScripted, env_config={"num_agents": 2}).multi_agent(
        policies={"left", "right"},
        policy_mapping_fn=lambda agent, *_, **__: ("left", "right")[agent],
    )


def switching(before, after, at=1):
    return Piecewise([(0, before), (at, after)], interpolate=False)


def on_learner(algorithm, function):
    (result,) = algorithm.learner_group.foreach_learner(function)
    if not result.ok:
        raise result.get()
    return result.get()


def weights(algorithm):
    def flatten(learner):
        return {
            name: value.detach().numpy().copy()
            for module_id, module in learner.module.items()
            for name, value in module.unwrapped().named_parameters(module_id)
            if "target" not in name
        }

    return on_learner(algorithm, flatten)


def moved(before, after):
    """Name the parameters that differ."""
    assert before
    return {name for name in before if not np.array_equal(before[name], after[name])}


def batch_of(learner, episodes):
    data = TrainingData(episodes=copy.deepcopy(episodes))
    return learner._make_batch_if_necessary(data).policy_batches


def _counts_the_last_value():
    """Ray 2.55's own estimator takes the value of a terminating step for 0. Later ones do not."""
    terminated = np.array([0.0, 1.0])
    targets = compute_value_targets(np.ones(2), np.zeros(2), terminated, np.zeros(2), 1.0, 0.0)
    return float(targets[0])


LAST_VALUE = _counts_the_last_value()
# For gamma 1/2 and lambda 1/4, each target is r + (3 value + the next target) / 8.
_SECOND = 2 + (3 * LAST_VALUE + 3) / 8
GAE_TARGETS = [1 + (3 + _SECOND) / 8, _SECOND, 3]


def value_targets(algorithm):
    """Return PPO's targets for rewards 1, 2, 3 and a termination, where every value is 1."""

    def compute(learner):
        module = learner.module[MODULE].unwrapped()
        saved = copy.deepcopy(module.state_dict())
        *_, last_weight, last_bias = module.vf.parameters()
        last_weight.data.zero_()
        last_bias.data.fill_(1)
        episode = SingleAgentEpisode(
            observations=list(np.zeros((4, *module.observation_space.shape), np.float32)),
            actions=[0, 0, 0],
            rewards=[1.0, 2.0, 3.0],
            terminated=True,
            len_lookback_buffer=0,
        )
        targets = batch_of(learner, [episode.to_numpy()])[MODULE]["value_targets"]
        module.load_state_dict(saved)
        return targets[:3].tolist()

    return on_learner(algorithm, compute)


def gamma_in_targets(algorithm):
    """Work gamma out of PPO's targets: with lambda 1 the second is 2 + 3 gamma."""
    return (value_targets(algorithm)[1] - 2) / 3


def loss_of(learner, episodes):
    """Return the loss on episodes that another policy played, so that clipping matters."""
    batch = batch_of(learner, episodes)
    torch.manual_seed(0)
    if "action_logp" in batch[MODULE]:
        logp = batch[MODULE]["action_logp"]
        batch[MODULE]["action_logp"] = logp + 1.5 * torch.randn(len(logp))
    losses = learner.compute_losses(fwd_out=learner.module.forward_train(batch), batch=batch)
    getattr(learner, "_temp_losses", {}).clear()  # SAC insists on using them before the next
    return losses[MODULE].item()


class Spy(ConnectorV2):
    """Keeps a copy of the last batch that passed."""

    def __call__(self, *, batch, **kwargs):
        self.seen = copy.deepcopy(batch)
        return batch


def spy_on_batches(algorithm, position=None):
    spy, connectors = Spy(), on_learner(algorithm, lambda learner: learner._learner_connector)
    connectors.connectors.insert(len(connectors) if position is None else position, spy)
    return spy


def scale_of(*runs):
    """Return what a reward of 1 becomes after `(gamma, episodes)` runs of four rewards of 1."""
    returns = [
        sum(gamma**k for k in range(length))
        for gamma, episodes in runs
        for length in (1, 2, 3, 4) * episodes
    ]
    return 1 / np.sqrt(np.var(returns) + 1e-8)
