"""What the callbacks add to an RLlib iteration, and normalising beside RLlib's own filter."""

import atexit
import itertools
import math
from contextlib import ExitStack
from functools import partial

import gymnasium as gym
import numpy as np

from testing.free_env import FreeEnv
from testing.timing import Contest, Row
from vecprep.schedules import Linear
from vecprep.wrappers import NormalizeObservation

ENVS, FEATURES, BATCH, EPISODE_STEPS, PHASE = 64, 17, 2048, 200, 16
AGENTS, MODULES, TEAM_STEPS = 8, 2, 100  # as many agents in all as there are ENVS

# Ray and the algorithms of the row being timed. The next row's `build` ends them.
_running = ExitStack()
atexit.register(_running.close)


class FreeEpisodes(FreeEnv):
    """Episodes that end in turn whatever the policy does, so that all iterations are alike."""

    def __init__(self, config: dict) -> None:
        super().__init__(_observations(FEATURES))
        self.clock = np.linspace(0, EPISODE_STEPS, ENVS, endpoint=False).astype(int)

    def step(self, actions):
        observations, rewards, _, truncated, info = self.result
        self.clock += 1
        ends = self.clock % EPISODE_STEPS == 0
        return observations.copy(), rewards, ends, truncated, info


def _observations(features: int) -> np.ndarray:
    return np.random.default_rng(0).normal(size=(ENVS, features)).astype(np.float32)


def _free_team(agents: int):
    """Return a multi-agent env whose step costs nothing."""
    from ray.rllib.env.multi_agent_env import MultiAgentEnv

    class FreeTeam(MultiAgentEnv):
        def __init__(self, config: dict) -> None:
            super().__init__()
            self.agents = self.possible_agents = list(range(agents))
            box = gym.spaces.Box(-np.inf, np.inf, (FEATURES,))
            self.observation_spaces = dict.fromkeys(self.agents, box)
            self.action_spaces = dict.fromkeys(self.agents, gym.spaces.Discrete(2))
            self.seen = dict(zip(self.agents, _observations(FEATURES), strict=False))
            self.rewards, self.clock = dict.fromkeys(self.agents, 1.0), 0

        def reset(self, *, seed=None, options=None):
            return self.seen, {}

        def step(self, actions):
            self.clock += 1
            return self.seen, self.rewards, {"__all__": self.clock % TEAM_STEPS == 0}, {}, {}

    return FreeTeam


def _algorithms(runners: int, agents: int):
    """Build PPO with and without the callbacks. A light update makes their share a large one."""
    from ray.rllib.algorithms.ppo import PPOConfig

    from vecprep.rllib import NormalizeCallback, ScheduleCallback, ray_session

    _running.close()
    _running.enter_context(ray_session(num_cpus=max(2 * runners, 1)))
    schedules = ScheduleCallback.of(
        lr=Linear(5e-5, 0, 1e8),
        gamma=Linear(0.99, 0.999, 1e8),
        entropy_coeff=Linear(0, 0.01, 1e8),
    )
    config = PPOConfig().env_runners(num_env_runners=runners).debugging(seed=0)
    config.training(train_batch_size_per_learner=BATCH // agents, minibatch_size=256, num_epochs=4)
    if agents == 1:
        config.environment(FreeEpisodes).env_runners(
            num_envs_per_env_runner=ENVS, gym_env_vectorize_mode="vector_entry_point"
        )
    else:
        config.environment(_free_team(agents)).env_runners(num_envs_per_env_runner=ENVS // agents)
        config.multi_agent(
            policies={f"module_{index}" for index in range(MODULES)},
            policy_mapping_fn=lambda agent, *_, **__: f"module_{agent % MODULES}",
        )
    for callbacks in ([NormalizeCallback, schedules], None):
        algorithm = config.copy().callbacks(callbacks).build_algo()
        _running.callback(algorithm.stop)
        algorithm.train()
        yield algorithm


def _iteration(runners: int, agents: int) -> Contest:
    with_callbacks, plain = _algorithms(runners, agents)
    return Contest(with_callbacks.train, floor=plain.train)


def _hooks(algorithm, runner, episode, steps: int, episodes: int) -> list:
    """Return the calls that a runner makes to the callbacks in an iteration."""
    callbacks = [make() for make in algorithm.config.callbacks_class]
    arguments = {"env_runner": runner, "metrics_logger": runner.metrics, "env_index": 0}
    arguments |= {"episode": episode, "env": None, "rl_module": None}
    events = ["on_episode_step"] * steps
    events += ["on_episode_end"] * episodes + ["on_episode_created", "on_episode_start"] * episodes
    return [partial(getattr(each, event), **arguments) for event in events for each in callbacks]


def _added_work(runners: int, agents: int) -> Contest:
    """Time all that the callbacks do in an iteration, apart from the iteration's own noise.

    It errs against them: the env's own step and the listing of its info count too, and the
    runners' shares count one after the other.
    """
    from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner
    from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

    algorithm, plain = _algorithms(runners, agents)
    runner = (SingleAgentEnvRunner if agents == 1 else MultiAgentEnvRunner)(config=algorithm.config)
    episode = runner.sample(num_timesteps=runner.num_envs)[0]
    episodes = math.ceil(BATCH / agents / (EPISODE_STEPS if agents == 1 else TEAM_STEPS))
    hooks = _hooks(algorithm, runner, episode, BATCH // agents, episodes)
    actions = [{}] * runner.num_envs
    if agents > 1:
        runner.env.copy = False  # RLlib's deep copy of each step is no work of the callbacks

    def work() -> None:
        for _ in range(BATCH // ENVS):
            runner.env.step(actions)
        for hook in hooks:
            hook()
        runner.metrics.reduce()
        algorithm.vecprep_run.finish_iteration({})

    return Contest(work, floor=plain.train)


def _phasic_work() -> Contest:
    """Time the callbacks of the Procgen example with --phasic, outside the auxiliary phase."""
    from ray.rllib.algorithms.ppo import PPOConfig

    from vecprep import rllib
    from vecprep.rllib import _ray

    _running.close()
    _running.enter_context(rllib.ray_session(num_cpus=1))
    filters = [[16, 4, 4, "valid"], [32, 2, 2, "valid"], [32, 3, 2, "same"]]
    config = PPOConfig().env_runners(num_env_runners=0)
    config.training(train_batch_size_per_learner=BATCH, minibatch_size=256, num_epochs=2)
    network = {"conv_filters": filters, "head_fcnet_hiddens": [256], "vf_share_layers": True}
    rllib.procgen(config.rl_module(model_config=network), "starpilot", num_envs=ENVS, seed=0)
    callbacks = [
        rllib.NormalizeCallback.of(observations=False),
        rllib.ScheduleCallback.of(lr=Linear(5e-5, 0, 1e8)),
        rllib.AdaptiveDiscountCallback,
        rllib.PhasicCallback.of(iterations_per_phase=PHASE),
    ]
    algorithm, plain = (config.copy().callbacks(each).build_algo() for each in (callbacks, None))
    _running.callback(algorithm.stop)
    _running.callback(plain.stop)
    (learner,), batch = _ray.on_learners(algorithm, lambda learner: learner), {}
    phase, runner = learner.vecprep_phase, algorithm.env_runner
    _ray.learner_pipeline(learner).connectors.append(lambda **x: batch.update(x["batch"]) or batch)
    algorithm.train()
    games, actions = runner.env, np.zeros(ENVS, int)
    while not isinstance(games, rllib.ProcgenForRunner):
        games = games.env
    *step, _ = games.step(actions)
    games.step = lambda _: (*step, {})  # the games' own time is no work of the callbacks
    hooks = _hooks(algorithm, runner, runner.sample(num_timesteps=ENVS)[0], BATCH, BATCH // 64)

    def work() -> None:
        for _ in range(BATCH // ENVS):
            runner.env.step(actions)
        for hook in hooks:
            hook()
        phase(batch=batch)
        if phase.finish_update(keeps=True)[_ray.DEFAULT_MODULE] >= PHASE * BATCH:
            phase.clear(frees=False)
        runner.metrics.reduce()
        algorithm.vecprep_run.finish_iteration({})

    return Contest(work, floor=plain.train)


def _against_filter(features: int) -> Contest:
    from ray.rllib.connectors.env_to_module import MeanStdFilter
    from ray.rllib.env.single_agent_episode import SingleAgentEpisode

    _running.close()
    observations = _observations(features)
    env = NormalizeObservation(FreeEnv(observations))
    env.reset()
    connector = MeanStdFilter()
    connector.input_observation_space = env.unwrapped.single_observation_space
    episodes = [SingleAgentEpisode(observations=[row]) for row in observations]
    peer = partial(connector, rl_module=None, batch={}, episodes=episodes)
    return Contest(partial(env.step, None), {"RLlib MeanStdFilter": peer})


def rows(device: str) -> list[Row]:
    """The filter's rows come last, since they also shut Ray down."""
    if device != "cpu":
        return []
    setups = {f"{runners} remote runners": (runners, 1) for runners in (0, 2)}
    setups[f"{AGENTS} agents in {MODULES} modules"] = (0, AGENTS)
    kinds = [
        ("with normalisation and schedules, against one without", _iteration, 305),
        ("the callbacks' work alone, as a share of one without", _added_work, 45),
    ]
    iterations = [
        Row(f"RLlib iteration, {setup}: {name}", partial(build, *setups[setup]), rounds=rounds)
        for setup, (name, build, rounds) in itertools.product(setups, kinds)
    ]
    phasic = f"RLlib iteration, phasic on Procgen, outside the phase: {kinds[1][0]}"
    iterations.append(Row(phasic, _phasic_work, rounds=45))
    return iterations + [
        Row(f"RLlib observations {ENVS} x {size}", partial(_against_filter, size))
        for size in (FEATURES, 376)
    ]
