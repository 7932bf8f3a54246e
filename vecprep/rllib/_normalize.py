"""Normalised observations, rewards and values, with one set of statistics for each module."""

import copy
import math
import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Self

from gymnasium.vector import AutoresetMode

from vecprep._arrays.checks import check_bool
from vecprep._core import core_of
from vecprep._core.options import NormalizerOptions, RewardOptions, ValueNormalizerOptions
from vecprep._persistence.interrupts import Commit
from vecprep._persistence.saved import reporting_damage
from vecprep.rllib import _checkpoints, _ray, _runner
from vecprep.rllib._connectors import NormalizeBatch, NormalizeValues, normalize_when_rebuilt
from vecprep.rllib._normalizers import NAMES, OF_ENVS, Deltas, Name, Normalizers, by_module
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
    evaluation runners frozen, and go into checkpoints. RLlib's `episode_return_*` become scaled
    returns; the raw ones are beside them as `raw_episode_return_mean`, `_min` and `_max`.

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
        on_replay: bool = False,
    ) -> None:
        super().__init__()
        self._options: dict[Name, dict[str, Any]] = {}
        self._add_options("observations", observations, ObservationOptions)
        self._add_options("rewards", rewards, RewardWrapperOptions)
        self._add_options("values", values, ValueNormalizerOptions)
        self._on_replay = check_bool("on_replay", on_replay)
        if not self._options:
            raise ValueError("with observations=False and rewards=False nothing is normalised")
        if self._options.get("rewards", {}).get("per_env"):
            raise ValueError(
                "rewards cannot have per_env=True here, because the runners share one scale and "
                "their envs are not the same ones: remove it"
            )
        if "values" in self._options:
            ValueNormalizer(**self._options["values"])

    @classmethod
    def of(
        cls,
        *,
        observations: bool | ObservationOptions = True,
        rewards: bool | RewardWrapperOptions = True,
        values: bool | ValueNormalizerOptions = False,
        on_replay: bool = False,
    ) -> type[Self]:
        """Return what `config.callbacks` takes.

        Args:
            observations: True, False, or the options of `NormalizeObservation`.
            rewards: True, False, or the options of `NormalizeReward`. Unless they fix `gamma`, it
                is the algorithm's, and follows when a callback moves that.
            values: For PPO: True, or the options of `ValueNormalizer`, to fit the critic to
                normalised targets. Advantages come from its denormalised outputs.
            on_replay: For DQN and SAC: keep episodes raw, and normalise each batch that is acted
                on or replayed with the present statistics.
        """
        return cls._with(
            observations=observations, rewards=rewards, values=values, on_replay=on_replay
        )

    def _add_options(self, name: Name, options: Any, known: type) -> None:
        if isinstance(options, Mapping):
            check_names(f"NormalizeCallback's {name}", options, known)
            self._options[name] = dict(options)
        elif options is True:
            self._options[name] = {}
        elif options is not False:
            raise TypeError(f"{name} must be True, False or a dict of options, got {options!r}")

    # In each env runner

    @always
    def on_environment_created(self, *, env_runner: Any, **kwargs: Any) -> None:
        _runner.install(env_runner, self._options, self._on_replay)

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
        config = env_runner.config
        by_agent = _runner.normalization_of(env_runner).envs.raw_returns(env_index)
        # The window of RLlib's own returns, so that both cover the same episodes.
        episodes = config.metrics_num_episodes_for_smoothing / (config.num_env_runners or 1)
        log = partial(metrics_logger.log_value, window=max(1, math.ceil(episodes)))
        for reduce in ("mean", "min", "max"):
            log(f"raw_episode_return_{reduce}", sum(by_agent.values()), reduce=reduce)
        if config.is_multi_agent:
            modules: Counter[str] = Counter()
            for agent, earned in by_agent.items():
                modules[episode.module_for(agent)] += earned
                log(("raw_agent_episode_return_mean", str(agent)), earned, reduce="mean")
            for module_id, earned in modules.items():
                log(("raw_module_episode_return_mean", module_id), earned, reduce="mean")

    # On the driver

    @always
    def on_evaluate_start(self, *, algorithm: Any, **kwargs: Any) -> None:
        if not algorithm.config.evaluation_parallel_to_training:  # else the runners are at work
            self._merge()
            self._send()
        _set_learning_of_evaluating_runner(algorithm, False)

    @always
    def on_evaluate_end(self, *, algorithm: Any, **kwargs: Any) -> None:
        _set_learning_of_evaluating_runner(algorithm, True)

    def _start(self, run: Run) -> None:
        algorithm = run.algorithm
        self._check(run)
        self._merged, self._merged_at = copy.deepcopy(_common_normalizers(algorithm)), 0
        for group in _ray.runner_groups(algorithm):
            if (runner := group.local_env_runner) is not None and runner.env is None:
                own = copy.deepcopy(self._merged)  # it only holds the state of the remote runners
                _runner.RunnerNormalization(runner, own, self._on_replay).join_pipeline()
        if algorithm.env_runner is None:
            normalize_when_rebuilt(_ray.driver_pipeline(algorithm), self._merged, self._on_replay)
        if self._names_on_learners():
            _ray.on_learners(algorithm, partial(_join_learner, normalizers=self._merged))
        if self._on_replay:
            _ray.surround(algorithm.learner_group, "update", self._update_learners)
        self._mailbox = _ray.Mailbox(algorithm)
        _ray.surround(algorithm, "restore_from_path", self._restore_from_path)
        for component, path in _ray.paths_loaded_at_build(algorithm.config).items():
            self._warm_start(path, component)

    def _check(self, run: Run) -> None:
        algorithm, config = run.algorithm, run.algorithm.config
        if "values" in self._options and not (run.family("values=") == "PPO" and config.use_critic):
            raise ValueError(
                "values= normalises the targets of PPO's critic, which this "
                f"{type(algorithm).__name__} lacks: remove it, and let rewards=True scale returns"
            )
        if self._on_replay and run.family("on_replay=True") not in ("DQN", "SAC"):
            raise ValueError(
                f"on_replay=True is for DQN and SAC; {type(algorithm).__name__} has no replay "
                "buffer: remove it"
            )
        if self._on_replay and "observations" in self._options:
            for each in _ray.driver_pipeline(algorithm).connectors:
                is_plain = each.observation_space == each.input_observation_space
                if not (is_plain or isinstance(each, _ray.AgentsToModules)):
                    raise ValueError(
                        "with on_replay=True a module's input is normalised with the statistics "
                        f"of the env's observations, but {type(each).__name__} changes their "
                        "space: do that in a wrapper of the env, or remove on_replay"
                    )
        records = config.output or algorithm.evaluation_config.output
        if records and not self._on_replay and self._options.keys() & OF_ENVS:
            warnings.warn(
                "offline_data(output=...) will record normalised observations and scaled rewards, "
                "under statistics that move. To record raw data, do so without NormalizeCallback, "
                "and serve the policy through its checkpoint's EnvToModulePipeline",
                stacklevel=2,
            )

    def _names_on_learners(self) -> tuple[Name, ...]:
        if self._on_replay:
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
            state = self._merged.get_state(names)
            _ray.on_learners(self._run.algorithm, lambda each: each.vecprep_normalizers.load(state))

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
        saved = {name for module in by_module(state).values() for name in module}
        if saved != self._options.keys():
            shown = NAMES if "values" in saved | self._options.keys() else OF_ENVS
            raise ValueError(
                "the checkpoint was trained with NormalizeCallback.of("
                f"{', '.join(f'{name}={name in saved}' for name in shown)}), and its weights "
                "depend on that: build the algorithm in the same way"
            )
        return self._merged.prepare_load(state)

    def _restore_from_path(
        self, restore: Callable[..., Any], path: Any, *args: Any, **kwargs: Any
    ) -> None:
        restore(path, *args, **kwargs)
        component = kwargs.get("component") or ""
        is_ours = component.startswith(("learner_group", "env_runner", _ray.PIPELINE))
        if is_ours and "module_to_env" not in component:
            self._warm_start(path, component, kwargs.get("filesystem"))
            self._send()

    def _warm_start(self, path: Any, component: str, filesystem: Any = None) -> None:
        """Load the statistics of one restored component from the checkpoint around it."""
        filesystem, folder = (filesystem, str(path)) if filesystem else _checkpoints.locate(path)
        parts = component.split("/")
        root, *inside = folder.rstrip("/").rsplit("/", len(parts))
        try:
            if inside[:-1] != parts[:-1]:
                raise ValueError("that folder is not inside an algorithm's checkpoint")
            states = _checkpoints.read_states(filesystem, root)
            with reporting_damage(f"the checkpoint {root}"):
                modules = by_module(states.get(self._state_name, {}))
                if parts[-2:-1] == ["rl_module"]:
                    modules = {parts[-1]: modules.get(inside[-1], {})}
                saved = {name for module in modules.values() for name in module}
            self._merged.load({"modules": modules}, f"the checkpoint {root}")
            expected = {name for (_, name, _), _ in self._merged.statistics()}
            if differing := sorted((saved ^ expected) - {"rewards"} if saved else expected):
                raise ValueError(f"only one of the two runs normalises {' and '.join(differing)}")
        except (ValueError, OSError) as error:
            warnings.warn(
                f"{component} was restored from {folder} without all the statistics that it "
                f"needs: {error}",
                stacklevel=3,
            )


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


def _join_learner(learner: Any, normalizers: Normalizers) -> None:
    own = learner.vecprep_normalizers = copy.deepcopy(normalizers)
    pipeline = _ray.learner_pipeline(learner)
    if "values" not in own.options:
        pipeline.append(NormalizeBatch(own, is_by_module=True))
        return
    for estimator in _ray.advantage_estimators(learner, "values="):
        pipeline.connectors[pipeline.connectors.index(estimator)] = NormalizeValues(estimator, own)


def _take_value_deltas(learner: Any) -> Deltas:
    return learner.vecprep_normalizers.take_deltas(("values",))
