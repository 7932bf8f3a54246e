"""Normalising the observations of a vector env."""

from functools import partial
from typing import Any, Unpack

import gymnasium as gym
import numpy as np

from vecprep._arrays import tree
from vecprep._arrays.backend import Batch, is_capturing
from vecprep._arrays.types import BatchT
from vecprep._core.normalizer import NormalizerCore
from vecprep._core.options import OptionsButEpsilon
from vecprep._core.settings import fixed_settings
from vecprep._persistence.interrupts import Commit, all_of, run_atomically
from vecprep._persistence.saved import State
from vecprep.stats import Normalizer
from vecprep.wrappers._base import AnyEnv, StepResult
from vecprep.wrappers._episodes import UNMOVED, Mode, Reset
from vecprep.wrappers._finals import find_finals
from vecprep.wrappers._learning import LearningWrapper, given_or_new
from vecprep.wrappers._spaces import map_space, nest_of


@fixed_settings(OptionsButEpsilon.__annotations__)
class NormalizeObservation(LearningWrapper[NormalizerCore]):
    """Normalises observations by their running mean and variance.

    Every observation that the env produces counts once, final ones included, under all three
    autoreset modes and after partial resets. Without `keys`, the Box entries of a Dict or Tuple
    space are normalised and the rest pass through, as does one named `action_mask`.

    Args:
        env: A vector env that gives arrays or tensors.
        epsilon: Keeps the denominator above 0. None is 1e-8, or that of `normalizer`.
        normalizer: One to use, and so to share with whoever else uses it.
        update_running_mean: False starts without learning, as for evaluation. A step then needs
            statistics that are shared or loaded.
        autoreset_mode: The env's mode, if it does not say so itself.
        **normalizer_options: Those of `Normalizer`, for a new one.

    Examples:
        >>> envs = NormalizeObservation(gym.make_vec("CartPole-v1", num_envs=4))
        >>> observations, info = envs.reset(seed=0)
        >>> observations.std(axis=0).round(2), envs.obs_rms.count
        (array([1., 1., 1., 1.], dtype=float32), 4.0)
    """

    _normalizer: Normalizer
    _follows_episodes = False

    def __init__(
        self,
        env: AnyEnv,
        epsilon: float | None = None,
        *,
        normalizer: Normalizer | None = None,
        update_running_mean: bool = True,
        autoreset_mode: Mode = None,
        **normalizer_options: Unpack[OptionsButEpsilon],
    ) -> None:
        super().__init__(
            env,
            autoreset_mode,
            epsilon=epsilon,
            normalizer=normalizer,
            update_running_mean=update_running_mean,
            **normalizer_options,
        )
        options = {**normalizer_options}
        normalizer = given_or_new(Normalizer, normalizer, options=options, epsilon=epsilon)
        self._use(normalizer, update_running_mean)
        self._raw_space = self.single_observation_space
        # A list that is put here gets each call's raw observations, raw info and result.
        self._tap: list[Any] | None = None
        self._fit_space()
        self._check_stack()

    @property
    def normalizer(self) -> Normalizer:
        """The normaliser, to save, to serve with, or to pass to an evaluation env."""
        return self._normalizer

    @property
    def obs_rms(self) -> Any:
        """The statistics. Assign vecprep's to share them, or Gymnasium's to copy them."""
        return self._normalizer.stats

    @obs_rms.setter
    def obs_rms(self, stats: Any) -> None:
        own, given = self._core.statistics(), tree.flatten(stats)
        if any(given.get(path) is None for path in own):
            raise ValueError(f"obs_rms needs statistics for {list(own)}, got {list(given)}")
        checked = {path: own[path].prepare_replace(given[path]) for path in own}
        shared = {path: moments for path, (moments, _) in checked.items()}
        run_atomically(
            partial(self._core.share_statistics, shared), *(fill for _, fill in checked.values())
        )

    def _fit_space(self) -> None:
        """Follow the normaliser's entries, to which a load may add an action mask."""
        if not self._paths or len(self._paths) != len(self._core.entries):
            self._set_observation_space(_fit(self._core, self._raw_space))
            self._paths = list(self._core.entries)

    def _prepare_load(self, state: State) -> Commit:
        return all_of(super()._prepare_load(state), self._fit_space)

    def _require_statistics(self, *notes: str) -> None:
        """Refuse to normalise with no statistics and no way to get any."""
        core = self._core
        if core.has_statistics or (self._learner.on and not core.frozen):
            return
        if not is_capturing() and core.is_empty():  # a capture cannot read the device
            error = RuntimeError(
                "this NormalizeObservation does not learn and has no statistics, so it would only "
                "clip: give it the training envs' with normalizer=vecprep.normalizer_of(envs), or "
                "load them with vecprep.load, before its first step"
            )
            for note in notes:
                error.add_note(note)
            raise error

    def _after_reset(self, observations: Batch, reset: Reset) -> Batch:
        self._fit_space()
        mask = reset.mask if reset.returned_envs(observations) is None else None
        result = self._core.run(observations, self._learner.on, mask, None, self._learner)
        if self._tap is not None:
            self._tap.append((observations, {}, result))
        return result

    def step(self, actions: Any) -> StepResult:
        """Step the envs, and learn from the new observations and any final ones."""
        learner, episodes = self._learner, self._episodes  # a wrapper's attributes are slow to read
        core = learner.core
        if not core.has_statistics and (core.frozen or not learner.on):
            self._require_statistics(UNMOVED)
        with self._step_lock:
            raw, rewards, terminated, truncated, info = step = self.env.step(actions)
            ends = episodes.resets_same_step and episodes.by_env(terminated, truncated)
            if ends and info and (finals := find_finals(info, ends[0], ends[1])):
                observations, last = core.run_with_finals(
                    raw, learner.on, finals.batch, finals.mask, learner
                )
                info = finals.replaced(info, last)
            else:  # first the step that `run` would take, which saves a call
                bound = learner.calls[1 if learner.on and not core.frozen else 0].last
                if (observations := bound(raw, None, None, None)) is None:
                    observations = core.run(raw, learner.on, None, None, learner)
        if self._tap is not None:
            self._tap.append((raw, step[4], observations))
        result = observations, rewards, terminated, truncated, info
        return self._copied(*result) if self._copies else result

    def observations(self, observations: BatchT) -> BatchT:
        """Learn from a batch and normalise it, as `step` does."""
        self._require_statistics()
        return self._core.run(observations, self._learner.on, None, None, self._learner)


def _fit(core: NormalizerCore, space: gym.Space) -> gym.Space:
    """Set the normaliser's shapes from a space, or check them, and return the output's space."""
    nest = nest_of(space)
    leaves, keys = tree.flatten(nest), core.keys
    named, wanted = core.choose(leaves), set(keys or ())
    # A key that names a whole group means its Boxes; one that names a leaf means that leaf.
    chosen = [path for path in named if isinstance(leaves[path], gym.spaces.Box) or path in wanted]
    if not chosen:
        raise TypeError(f"NormalizeObservation needs a Box to normalise, but the space is {space}")
    for path in chosen:
        if leaves[path].shape is None:
            raise TypeError(f"cannot normalise the space{tree.where(path)}: {leaves[path]}")
    scaling = core.scaling
    if scaling.dtype == "bfloat16":
        raise ValueError("no Gymnasium space has dtype bfloat16: use float16, float32 or float64")
    shapes = {path: tuple(leaves[path].shape) for path in chosen}
    own = core.shapes()
    if own == {path: leaves[path].shape for path in named}:
        shapes = own
    elif not own or own == shapes:  # then learn from the space which entries are discrete
        spec = tree.map_leaves(lambda p, _: list(shapes[p]) if p in shapes else None, nest)
        core.set_shapes(spec, None if len(chosen) == len(named) else tuple(chosen))
    else:
        raise ValueError(
            f"the normalizer takes samples of shape {own.get('', own)}, "
            f"but the env gives {shapes.get('', shapes)}"
        )
    dtype = np.dtype(scaling.dtype).type
    limit = dtype(scaling.limit) if scaling.limit <= float(np.finfo(dtype).max) else np.inf

    def normalized(path: str, leaf: gym.Space) -> gym.Space:
        return gym.spaces.Box(-limit, limit, shapes[path], dtype) if path in shapes else leaf

    return map_space(normalized, space)
