"""The normalisers of an algorithm's modules. The driver, runners and learners each hold a set."""

import copy
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from vecprep import _migrations
from vecprep._arrays import tree
from vecprep._core import core_of
from vecprep._core.moments import MomentsCore
from vecprep._core.pooling import add_deltas, delta, mark_synced
from vecprep._core.rebuilding import rebuild
from vecprep._persistence.interrupts import Commit, run_atomically
from vecprep._persistence.saved import from_state_dict, reporting_damage
from vecprep._persistence.stateful import prepare_load
from vecprep.rllib._ray import DEFAULT_MODULE, nest_of
from vecprep.stats import Normalizer, RewardNormalizer, ValueNormalizer
from vecprep.wrappers import NormalizeObservation, NormalizeReward

Name: TypeAlias = Literal["observations", "rewards", "values"]
Options: TypeAlias = Mapping[Name, Mapping[str, Any]]
"""The options of each kind of normaliser that is on."""

NAMES: tuple[Name, ...] = get_args(Name)
OF_ENVS: tuple[Name, ...] = ("observations", "rewards")


class Deltas(NamedTuple):
    """What one process has seen since it was last asked."""

    tables: dict[tuple[str, Name, str], np.ndarray]
    """By module, name and path."""
    spaces: dict[str, gym.Space]
    """What the modules observe that the driver may not know yet."""


class Normalizers:
    """Normalisers by module and name. Each is made when it is first needed.

    Args:
        options: Those of the callback.
        gamma: The discount that a new reward scaler starts with, unless its options fix one.
        slots: How many running returns a reward scaler keeps.
    """

    def __init__(self, options: Options, gamma: float, slots: int) -> None:
        self.options, self._gamma, self._slots = options, gamma, slots
        self._normalizers: dict[tuple[str, Name], Any] = {}
        self.spaces: dict[str, gym.Space] = {}  # what each module's agents observe, raw
        self._new_spaces: dict[str, gym.Space] = {}  # those that the driver may not know yet

    def get(self, module_id: str, name: Name, space: gym.Space | None = None) -> Any:
        """Return a normaliser, or None if there is none. One for observations needs their space."""
        if space is not None and module_id not in self.spaces:
            self.spaces[module_id] = self._new_spaces[module_id] = space
        if (module_id, name) not in self._normalizers:
            if name not in self.options or (name == "observations" and space is None):
                return None
            self._put(module_id, name, self._new(name, space))
        return self._normalizers[module_id, name]

    def _put(self, module_id: str, name: Name, normalizer: Any) -> None:
        """Hold a normaliser. What it has seen so far counts as merged already."""
        self._normalizers[module_id, name] = normalizer
        for stats in _statistics_of(normalizer).values():
            mark_synced(stats)

    def replace(self, module_id: str, name: Name, normalizer: Any) -> None:
        """Hold another normaliser that has the same statistics."""
        self._normalizers[module_id, name] = normalizer

    def add_module(self, module_id: str, space: gym.Space | None) -> None:
        """Make all of a module's normalisers now, and not when they are first needed."""
        for name in self.options:
            self.get(module_id, name, space)

    def modules(self) -> set[str]:
        return {module_id for module_id, _ in self._normalizers}

    def names(self, module_id: str) -> set[Name]:
        """Return what is normalised for a module, or will be once it acts."""
        return {
            name for name in self.options if self._normalizers.get((module_id, name), 1) is not None
        }

    def output_space(self, space: gym.Space) -> gym.Space:
        wrapper = self._observation_wrapper(space) if "observations" in self.options else None
        return space if wrapper is None else wrapper.single_observation_space

    def follow_gamma(self, module_id: str, gamma: float) -> None:
        """Set a module's discount, unless the options fix one."""
        if "rewards" in self.options and "gamma" not in self.options["rewards"]:
            self.get(module_id, "rewards").gamma = gamma

    def statistics(self) -> Iterator[tuple[tuple[str, Name, str], MomentsCore]]:
        """Yield the statistics by module, name and path."""
        for (module_id, name), normalizer in self._normalizers.items():
            for path, stats in _statistics_of(normalizer).items():
                yield (module_id, name, path), stats

    def take_deltas(self, names: Collection[Name]) -> Deltas:
        """Return what has been seen since the last time, so that nothing counts twice."""
        tables = {}
        for key, stats in self.statistics():
            if key[1] in names:
                tables[key] = delta(stats)
                mark_synced(stats)
        return Deltas(tables, dict(self._new_spaces))

    def merge(self, reports: Sequence[Deltas]) -> None:
        """Add what other processes have seen."""
        for report in reports:
            for module_id, space in report.spaces.items():
                self.add_module(module_id, space)
            for module_id, name, _ in report.tables:
                self.get(module_id, name)
        for key, stats in self.statistics():
            if deltas := [report.tables[key] for report in reports if key in report.tables]:
                add_deltas(stats, deltas)

    def get_state(self, names: Collection[Name] = NAMES) -> dict[str, Any]:
        """Return plain data, without running returns, which end with their episodes."""
        modules: dict[str, Any] = {}
        for (module_id, name), normalizer in self._normalizers.items():
            saved = modules.setdefault(module_id, {})
            if normalizer is None or name not in names:
                continue
            if name == "rewards":
                saved[name] = normalizer.stats.state_dict()
                saved[name]["settings"] = core_of(normalizer).settings()
            else:
                saved[name] = normalizer.state_dict()
        return {"modules": modules}

    def prepare_load(self, state: Mapping[str, Any]) -> Commit:
        """Check a state, of which only the normalisers that are on here count."""
        loads = []
        for module_id, saved in by_module(state).items():
            for name in self.options.keys() & saved.keys():
                entry, own = from_state_dict(saved[name]), self._normalizers.get((module_id, name))
                if own is None and name == "observations":
                    own = rebuild(Normalizer, entry)
                elif own is None:
                    own = self._new(name)
                load = prepare_load(own.stats if name == "rewards" else own, entry)
                gamma = entry.get("settings", {}).get("gamma")
                loads.append((module_id, name, own, load, gamma))

        def commit() -> None:
            for module_id, name, normalizer, load, gamma in loads:
                load()
                self._put(module_id, name, normalizer)
                self._new_spaces.pop(module_id, None)
                if gamma is not None:
                    self.follow_gamma(module_id, gamma)

        return commit

    def load(self, state: Mapping[str, Any], what: str = "the merged statistics") -> None:
        with reporting_damage(what):
            commit = self.prepare_load(state)
        run_atomically(commit)

    def _new(self, name: Name, space: gym.Space | None = None) -> Any:
        if name == "values":
            return ValueNormalizer(**self.options[name])
        if name == "observations":
            wrapper = self._observation_wrapper(space)
        else:
            wrapper = NormalizeReward(_Spaces(self._slots), **copy.deepcopy(self.options[name]))
            if "gamma" not in self.options[name]:
                wrapper.gamma = self._gamma
        if wrapper is not None and not wrapper.update_running_mean:
            wrapper.normalizer.freeze()
        return wrapper and wrapper.normalizer

    def _observation_wrapper(self, space: Any) -> Any:
        """Return a wrapper whose normaliser fits a space; None if there is nothing to normalise."""
        options = copy.deepcopy(self.options["observations"])
        leaves = tree.flatten(nest_of(space))
        has_box = any(isinstance(leaf, gym.spaces.Box) for leaf in leaves.values())
        if has_box or options.keys() & {"keys", "normalizer"}:
            return NormalizeObservation(_Spaces(1, space), **options)
        return None


class _Spaces(VectorEnv):
    """Just enough of a vector env for a wrapper to make its normaliser."""

    def __init__(self, num_envs: int, space: gym.Space | None = None) -> None:
        self.num_envs, self.metadata = num_envs, {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self.single_action_space = gym.spaces.Discrete(1)
        self.single_observation_space = self.single_action_space if space is None else space
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.observation_space = batch_space(self.single_observation_space, num_envs)


def _statistics_of(normalizer: Any) -> Mapping[str, MomentsCore]:
    return {} if normalizer is None else core_of(normalizer).statistics()


def by_module(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return each module's part of a state."""
    return _migrations.rllib_state_by_module(state, DEFAULT_MODULE)


def frozen_normalizer(name: Name, saved: Mapping[str, Any]) -> Any:
    """Build a normaliser that learns nothing from its part of a state."""
    entry = from_state_dict(saved)
    if name == "values":
        return rebuild(ValueNormalizer, entry)  # only its `update` learns
    if name == "observations":
        normalizer: Any = rebuild(Normalizer, entry)
    else:
        normalizer = RewardNormalizer(1, **_migrations.rllib_reward_settings(entry))
        prepare_load(normalizer.stats, entry)()
    normalizer.freeze()
    return normalizer


def normalize_each(normalizer: Normalizer, samples: Sequence[Any], learn: bool) -> Iterable[Any]:
    """Normalise single observations, plain or nested, as one batch."""
    run = normalizer if learn else normalizer.normalize
    if not isinstance(samples[0], Mapping | tuple):
        return run(np.array(samples))
    paths, leaves = core_of(normalizer).entries, [tree.flatten(sample) for sample in samples]

    def stack(path: str, _: Any) -> Any:
        return np.array([each[path] for each in leaves]) if path in paths else None

    results = tree.flatten(run(tree.map_leaves(stack, samples[0])))
    return [
        tree.replace_leaves(sample, {path: results[path][row] for path in paths})
        for row, sample in enumerate(samples)
    ]
