"""The RLlib runs whose checkpoints are stored. The checkpoints name this module."""

import gymnasium as gym
import numpy as np
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.env.multi_agent_env import MultiAgentEnv

from tests.released.pieces import moments, plain
from tests.rllib.support import BATCH, MODULE, spy_on_batches, tiny
from vecprep.augment import Compose, Crop, Cutout, Flip, OneOf
from vecprep.rllib import (
    AdaptiveDiscountCallback,
    AugmentCallback,
    NormalizeCallback,
    ScheduleCallback,
    normalizer_from_checkpoint,
    normalizer_of,
)
from vecprep.schedules import Cosine, Linear, Piecewise

ITERATIONS = 2
WAYS = ("from_checkpoint", "restore_from_path")
TEAM = {"first": "left", "second": "left", "third": "right"}


class Noise(gym.Env):
    """Shows uniform pixels whatever is done, for four steps."""

    observation_space = gym.spaces.Box(0, 255, (4, 4, 3), np.float32)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, config=None, pay=1):
        self.pay, self.pixels = float(pay), np.random.default_rng(pay)

    def observe(self):
        return self.pixels.uniform(0, 255, (4, 4, 3)).astype(np.float32)

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        return self.observe(), self.pay, self.steps == 4, False, {}


class Noises(MultiAgentEnv):
    """A `Noise` for each agent, with its own pay."""

    def __init__(self, config=None):
        super().__init__()
        self.players = {agent: Noise(pay=pay) for pay, agent in enumerate(TEAM, 1)}
        self.agents, self.possible_agents = list(TEAM), list(TEAM)
        self.observation_spaces = dict.fromkeys(TEAM, Noise.observation_space)
        self.action_spaces = dict.fromkeys(TEAM, Noise.action_space)

    def reset(self, *, seed=None, options=None):
        return {agent: env.reset()[0] for agent, env in self.players.items()}, {}

    def step(self, actions):
        steps = [env.step(0) for env in self.players.values()]
        obs, rewards, ends = ({a: s[i] for a, s in zip(TEAM, steps, strict=True)} for i in range(3))
        return obs, rewards, {**ends, "__all__": all(ends.values())}, {}, {}


def module_of(agent, *args, **kwargs):
    return TEAM[agent]


def config(env=Noise, **normalizing):
    transform = Compose(Crop(1), OneOf(Flip(), Cutout(1, 2, color=0)), seed=0)
    callbacks = (
        NormalizeCallback.of(observations={"clip": 5.0, "channel_axis": -1}, **normalizing),
        ScheduleCallback.of(
            lr=Linear(0.01, 0.002, 8 * BATCH),
            clip_param=Cosine(0.5, 0.1, 8 * BATCH),
            entropy_coeff=Piecewise([(0, 0.1), (8 * BATCH, 0.0)]),
        ),
        AugmentCallback.of(transform, consistency=False),
        AdaptiveDiscountCallback.of(momentum=0.5),
    )
    network = {"conv_filters": [[2, 4, 4]], "head_fcnet_hiddens": [4]}
    made = tiny("PPO", *callbacks).environment(env)
    return made.training(gamma=0.25).rl_module(model_config=network)


def many_agents():
    made = config(Noises, rewards={"clip": 4.0}, values=True)
    return made.multi_agent(policies=set(TEAM.values()), policy_mapping_fn=module_of)


CONFIGS = {"rllib_checkpoint": config, "rllib_many_agents": many_agents}


def restore(name, folder, way):
    if way == "from_checkpoint":
        return Algorithm.from_checkpoint(folder)
    algorithm = CONFIGS[name]().build_algo()
    algorithm.restore_from_path(folder)
    return algorithm


def carry_on(algorithm, folder):
    """Train once more. Give all that vecprep decides, and nothing that the weights do."""
    modules = list(algorithm.config.policies)

    def statistics(read, source):
        return {
            f"{module}/{name}": moments(read(source, module, name=name).stats)
            for module in modules
            for name in ("observations", "rewards")
        }

    saved = statistics(normalizer_from_checkpoint, folder)
    restored = plain(statistics(normalizer_of, algorithm))
    spy = spy_on_batches(algorithm)
    settings = algorithm.train()["vecprep"]
    rewards = {module: spy.seen[module]["rewards"].sort().values for module in modules}
    result = {"saved": saved, "restored": restored, "settings": settings, "rewards": rewards}
    if len(modules) == 1:  # the order of many agents, and so who gets which draw, varies by process
        result["augmented"] = spy.seen[MODULE]["obs"]
    return plain({**result, "trained": statistics(normalizer_of, algorithm)})
