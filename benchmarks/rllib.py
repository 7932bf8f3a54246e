"""What the callbacks add to an RLlib iteration, and normalising beside RLlib's own filter."""

import atexit
import itertools
import math
from contextlib import ExitStack
from functools import partial

import numpy as np

from benchmarks.free_env import FreeEnv
from benchmarks.harness import Contest, Row
from vecprep.schedules import Linear
from vecprep.wrappers import NormalizeObservation

ENVS, FEATURES, BATCH, EPISODE_STEPS = 64, 17, 2048, 200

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


def _algorithms(runners: int):
    """Build PPO with and without the callbacks. A light update makes their share a large one."""
    from ray.rllib.algorithms.ppo import PPOConfig

    from examples.ray_session import ray_session
    from vecprep.rllib import NormalizeCallback, ScheduleCallback

    _running.close()
    _running.enter_context(ray_session(num_cpus=max(2 * runners, 1)))
    schedules = ScheduleCallback.of(
        lr=Linear(5e-5, 0, 1e8),
        gamma=Linear(0.99, 0.999, 1e8),
        entropy_coeff=Linear(0, 0.01, 1e8),
    )
    for callbacks in ([NormalizeCallback, schedules], None):
        algorithm = (
            PPOConfig()
            .environment(FreeEpisodes)
            .env_runners(
                num_env_runners=runners,
                num_envs_per_env_runner=ENVS,
                gym_env_vectorize_mode="vector_entry_point",
            )
            .training(train_batch_size_per_learner=BATCH, minibatch_size=256, num_epochs=4)
            .debugging(seed=0)
            .callbacks(callbacks)
            .build_algo()
        )
        _running.callback(algorithm.stop)
        algorithm.train()
        yield algorithm


def _iteration(runners: int) -> Contest:
    with_callbacks, plain = _algorithms(runners)
    return Contest(with_callbacks.train, floor=plain.train)


def _added_work(runners: int) -> Contest:
    """Time all that the callbacks do in an iteration, apart from the iteration's own noise.

    It errs against them: the env's own step and the listing of its info count too, and the
    runners' shares count one after the other.
    """
    from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

    algorithm, plain = _algorithms(runners)
    runner = SingleAgentEnvRunner(config=algorithm.config)
    runner.env.reset()
    callbacks = [make() for make in algorithm.config.callbacks_class]
    arguments = {"env_runner": runner, "metrics_logger": runner.metrics, "env_index": 0}
    arguments |= dict.fromkeys(("episode", "env", "rl_module"))
    events = ["on_episode_step"] * BATCH
    episodes = math.ceil(BATCH / EPISODE_STEPS)
    events += ["on_episode_created", "on_episode_start", "on_episode_end"] * episodes
    hooks = [getattr(callback, event) for event in events for callback in callbacks]

    def work() -> None:
        for _ in range(BATCH // ENVS):
            runner.env.step(None)
        for hook in hooks:
            hook(**arguments)
        runner.metrics.reduce()
        for callback in algorithm.callbacks:
            callback.on_train_result(algorithm=algorithm, result={})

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
    kinds = [
        ("with normalisation and schedules, against one without", _iteration, 305),
        ("the callbacks' work alone, as a share of one without", _added_work, 45),
    ]
    return [
        Row(
            f"RLlib iteration, {runners} remote runners: {name}",
            partial(build, runners),
            rounds=rounds,
        )
        for runners, (name, build, rounds) in itertools.product((0, 2), kinds)
    ] + [
        Row(f"RLlib observations {ENVS} x {size}", partial(_against_filter, size))
        for size in (FEATURES, 376)
    ]
