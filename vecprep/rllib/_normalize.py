"""Normalised observations, rewards and values, with one set of statistics for each module."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from gymnasium.vector import AutoresetMode

from vecprep import _migrations
from vecprep._arrays.checks import check_bool
from vecprep._core import core_of
from vecprep._core.options import NormalizerOptions, RewardOptions, ValueNormalizerOptions
from vecprep._persistence.interrupts import Commit
from vecprep.rllib import _ray, _runner
from vecprep.rllib._connectors import (
    NormalizeBatch,
    NormalizeValues,
    normalize_when_rebuilt,
    takes_rewards,
)
from vecprep.rllib._normalizers import OF_ENVS, Deltas, Name, Normalizers
from vecprep.rllib._run import Callback, Run, always, check_names, refuse_assignment
from vecprep.stats import Normalizer, RewardNormalizer, ValueNormalizer

_STALE_SHARE = 0.01
"""With `on_replay`, the share of all samples that the learners' statistics may lag behind."""


class ObservationOptions(NormalizerOptions, total=False):
    """The arguments of `NormalizeObservation`."""

    shape: Any
    normalizer: Normalizer | None
    autoreset_mode: AutoresetMode | str | None
    update_running_mean: bool


class RewardWrapperOptions(RewardOptions, total=False):
    """The arguments of `NormalizeReward`."""

    gamma: float
    epsilon: float
    normalizer: RewardNormalizer | None
    autoreset_mode: AutoresetMode | str | None
    update_running_mean: bool


class NormalizeCallback(Callback):
    """Normalise observations and scale rewards in every env runner, for one agent or many.

    Each module has its own statistics. The runners' are merged exactly after each iteration, reach
    evaluation runners frozen, and go into checkpoints. RLlib's `episode_return_*` stay raw.

    Args:
        observations: True, False, or the options of `NormalizeObservation`.
        rewards: True, False, or the options of `NormalizeReward`. Unless they fix `gamma`, it
            is the algorithm's, and follows when a callback moves that.
        values: For PPO: True, or the options of `ValueNormalizer`, to fit the critic to
            normalised targets. Advantages come from its denormalised outputs.
        on_replay: Keep episodes raw, and normalise each batch that is acted on or replayed
            with the present statistics. None turns it on for DQN and SAC.

    Examples:
        >>> from ray.rllib.algorithms.ppo import PPOConfig
        >>> config = PPOConfig().callbacks(NormalizeCallback.of(observations={"clip": 5.0}))
    """

    _state_name = "NormalizeCallback"

    def __init__(
        self,
        *,
        observations: bool | ObservationOptions = True,
        rewards: bool | RewardWrapperOptions = True,
        values: bool | ValueNormalizerOptions = False,
        on_replay: bool | None = None,
    ) -> None:
        super().__init__()
        self._options: dict[Name, dict[str, Any]] = {}
        self._add_options("observations", observations, ObservationOptions)
        self._add_options("rewards", rewards, RewardWrapperOptions)
        self._add_options("values", values, ValueNormalizerOptions)
        default = _migrations.rllib_defaults(type(self)).get("on_replay")
        self._on_replay = default if on_replay is None else check_bool("on_replay", on_replay)
        if not self._options:
            raise ValueError("with observations=False and rewards=False nothing is normalised")
        if self._options.get("rewards", {}).get("per_env"):
            raise ValueError(
                "rewards cannot have per_env=True here, because the runners share one scale and "
                "their envs are not the same ones: remove it"
            )
        if "values" in self._options:
            ValueNormalizer(**self._options["values"])  # checks them

    def _add_options(self, name: Name, options: Any, known: type) -> None:
        if isinstance(options, Mapping):
            check_names(f"NormalizeCallback's {name}", options, known.__annotations__)
            self._options[name] = dict(options)
        elif options is True:
            self._options[name] = {}
        elif options is not False:
            raise TypeError(f"{name} must be True, False or a dict of options, got {options!r}")

    def _wants_raw(self, config: Any) -> bool:
        """Return whether a runner's episodes are stored: in a replay buffer, or in files."""
        is_stored = self._replays(config) or config.output
        return bool(is_stored and self._options.keys() & OF_ENVS)

    def _replays(self, config: Any) -> bool:
        return self._on_replay is not False and _ray.replays_episodes(config)

    def _changing_connectors(self, connectors: list[Any]) -> list[str]:
        """Name the connectors that may change raw data before `NormalizeBatch` would get them."""
        own = [each for each in connectors if not _ray.only_arranges(each)]
        if "observations" not in self._options:
            own = [each for each in own if takes_rewards(each) and not self._on_replay]
        elif self._on_replay:  # the user promises that they change no values, so check the spaces
            own = [each for each in own if each.observation_space != each.input_observation_space]
        return [type(each).__name__ for each in own if not isinstance(each, NormalizeBatch)]

    # In each env runner

    @always
    def on_environment_created(self, *, env_runner: Any, **kwargs: Any) -> None:
        wants_raw = self._wants_raw(env_runner.config)
        keeps_raw = wants_raw and not self._changing_connectors(_ray.coming_connectors(env_runner))
        _runner.install(env_runner, self._options, keeps_raw)

    @always
    def on_episode_created(self, *, env_runner: Any, **kwargs: Any) -> None:
        normalization = _runner.normalization_of(env_runner)
        if not normalization.has_sampled:  # updates sent while a runner was starting are dropped
            normalization.has_sampled = True
            _runner.catch_up(env_runner)

    @always
    def on_episode_start(self, *, env_runner: Any, env_index: int, **kwargs: Any) -> None:
        _runner.normalization_of(env_runner).envs.start_episode(env_index)

    @always
    def on_episode_end(
        self, *, episode: Any, env_runner: Any, metrics_logger: Any, env_index: int, **kwargs: Any
    ) -> None:
        _runner.normalization_of(env_runner).end_episode(episode, env_index, metrics_logger)

    # On the driver

    @always
    def on_evaluate_start(self, *, algorithm: Any, **kwargs: Any) -> None:
        if not algorithm.config.evaluation_parallel_to_training:  # else the runners are sampling
            self._merge()
            self._send()
        _set_learning_of_evaluating_runner(algorithm, False)

    @always
    def on_evaluate_end(self, *, algorithm: Any, **kwargs: Any) -> None:
        _set_learning_of_evaluating_runner(algorithm, True)

    def _start(self, run: Run) -> None:
        algorithm, pipeline = run.algorithm, _ray.driver_pipeline(run.algorithm)
        changing = self._changing_connectors(pipeline.connectors)
        keeps_raw = self._wants_raw(algorithm.config) and not changing
        self._learns_from_raw = keeps_raw and self._replays(algorithm.config)
        self._check(run, changing)
        self._merged = run.normalizers = copy.deepcopy(_common_normalizers(algorithm))
        self._merged_at = 0
        for group in _ray.runner_groups(algorithm):
            if (runner := group.local_env_runner) is not None and runner.env is None:
                own = copy.deepcopy(self._merged)  # it only holds the state of the remote runners
                _runner.RunnerNormalization(runner, own, keeps_raw).join_pipeline()
        if algorithm.env_runner is None:
            normalize_when_rebuilt(pipeline, self._merged, keeps_raw)
        if self._names_on_learners():
            dropped = _ray.keys_dropped_in_flattening(pipeline)
            _ray.on_learners(algorithm, partial(_join_learner, self._merged, dropped))
        if self._learns_from_raw:
            _ray.surround(algorithm.learner_group, "update", self._update_learners)
        self._mailbox = _ray.Mailbox(algorithm)

    def _check(self, run: Run, changing: list[str]) -> None:
        algorithm, config = run.algorithm, run.algorithm.config
        if "values" in self._options and not (run.family("values=") == "PPO" and config.use_critic):
            raise ValueError(
                "values= normalises the targets of PPO's critic, which this "
                f"{type(algorithm).__name__} lacks: remove it, and let rewards=True scale returns"
            )
        if self._on_replay and not self._replays(config):
            raise ValueError(
                f"on_replay=True is for DQN and SAC; {type(algorithm).__name__} has no replay "
                "buffer that vecprep can reach: remove it"
            )
        has_buffer = getattr(config, "replay_buffer_config", None)
        if has_buffer and self._on_replay is None and not self._replays(config):
            run.refuse(
                f"NormalizeCallback cannot reach the replay buffer of {type(algorithm).__name__}, "
                "which would keep data on outdated scales: remove it, or pass on_replay=False"
            )
        if changing and any(map(self._wants_raw, (config, algorithm.evaluation_config))):
            run.refuse(
                "a replay buffer and offline_data(output=...) get raw episodes, so "
                f"NormalizeCallback would normalise only after {changing[0]}, which may change "
                "them: do that in a wrapper of the env. For a buffer, you can also pass "
                "on_replay=True if it changes no observation, or on_replay=False to store "
                "normalised data, whose scales go out of date"
            )
        if config.output and self._wants_raw(config) and not self._learns_from_raw:
            run.refuse_training(
                "offline_data(output=...) keeps episodes raw, but under NormalizeCallback this "
                f"{type(algorithm).__name__} learns from normalised ones: record with evaluate(), "
                "or set output only in evaluation_config"
            )

    def _names_on_learners(self) -> tuple[Name, ...]:
        if self._learns_from_raw:
            return OF_ENVS
        return ("values",) if "values" in self._options else ()

    def _learn(self, result: dict[str, Any]) -> None:
        self._merge()

    def _merge(self) -> None:
        algorithm = self._run.algorithm
        reports = algorithm.env_runner_group.foreach_env_runner(
            _runner.take_deltas, timeout_seconds=algorithm.config.sample_timeout_s
        )
        if "values" in self._options:
            reports += _ray.on_learners(algorithm, _take_value_deltas)
        self._merged.merge([report for report in reports if report is not None])
        self._merged_at = _ray.lifetime_steps(algorithm)

    def _send(self) -> None:
        for module_id in self._merged.modules():
            self._merged.follow_gamma(module_id, self._run.gamma_of(module_id))
        self._mailbox.send(_runner.deliver, self._merged.get_state(OF_ENVS))
        self._send_to_learners()

    def _send_to_learners(self) -> None:
        if names := self._names_on_learners():
            deliver = partial(_deliver, self._merged.get_state(names), self._merged.spaces)
            _ray.on_learners(self._run.algorithm, deliver)

    def _update_learners(self, update: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Bring the learners up to date within an iteration, which may hold the first samples."""
        algorithm = self._run.algorithm
        grown = abs(_ray.lifetime_steps(algorithm) - self._merged_at)
        has_new_module = not self._merged.modules().issuperset(algorithm.config.policies)
        if grown > _STALE_SHARE * self._merged_at or has_new_module:
            self._merge()
            self._send_to_learners()
        return update(*args, **kwargs)

    def _get_state(self) -> dict[str, Any]:
        return self._merged.get_state()

    def _prepare_load(self, state: Mapping[str, Any]) -> Commit:
        return self._merged.prepare_load(state)


refuse_assignment(NormalizeCallback, "observations", "rewards", "values", "on_replay")


def _common_normalizers(algorithm: Any) -> Normalizers:
    """Require that every runner with an env normalises it, and all of them alike."""
    found = [
        each
        for group in _ray.runner_groups(algorithm)
        for each in group.foreach_env_runner(_runner.describe)
        if each is not None
    ]
    if not found:
        raise RuntimeError("no env runner came up with an env; the log above says why")
    shapes: dict[str, Any] = {}
    for each in found:
        if isinstance(each, Exception):
            raise each
        for module_id in each.modules():
            if (normalizer := each.get(module_id, "observations")) is None:
                continue
            own = core_of(normalizer).shapes()
            first = shapes.setdefault(module_id, own)
            if own != first:
                raise ValueError(
                    "all env runners, those for evaluation too, must have observations of one "
                    f"shape to share statistics, got {first.get('', first)} and {own.get('', own)}"
                )
    return found[0]


def _set_learning_of_evaluating_runner(algorithm: Any, learning: bool) -> None:
    """Without runners for evaluation, RLlib evaluates on the local one that also trains."""
    if algorithm.eval_env_runner_group is None and algorithm.env_runner is not None:
        _runner.normalization_of(algorithm.env_runner).set_learning(learning)


# In each learner


def _join_learner(normalizers: Normalizers, dropped: set[str] | None, learner: Any) -> None:
    own = learner.vecprep_normalizers = copy.deepcopy(normalizers)
    pipeline = _ray.learner_pipeline(learner)
    if "values" not in own.options:
        pipeline.append(NormalizeBatch(own, is_by_module=True, dropped=dropped))
        return
    for estimator in _ray.advantage_estimators(learner, "values="):
        pipeline.connectors[pipeline.connectors.index(estimator)] = NormalizeValues(estimator, own)


def _deliver(state: Mapping[str, Any], spaces: Mapping[str, Any], learner: Any) -> None:
    learner.vecprep_normalizers.load(state)
    learner.vecprep_normalizers.spaces.update(spaces)


def _take_value_deltas(learner: Any) -> Deltas:
    return learner.vecprep_normalizers.take_deltas(("values",))
