"""Normalising the observations of a vector env."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from vecprep._batch import tree
from vecprep._batch.backend import Batch
from vecprep.stats import Normalizer
from vecprep.wrappers._base import StepResult, map_space, nest_of
from vecprep.wrappers._episodes import Restart
from vecprep.wrappers._finals import find_finals
from vecprep.wrappers._learning import DEFAULT_EPSILON, LearningWrapper, assigned, is_setting


class NormalizeObservation(LearningWrapper):
    """Normalises observations by their running mean and variance.

    Every observation that the env produces counts once, final ones included, under all three
    autoreset modes and after partial resets. Without `keys`, the Box entries of a Dict or Tuple
    space are normalised and the rest pass through.

    Args:
        env: A vector env that gives arrays or tensors.
        epsilon: Keeps the denominator above 0.
        normalizer: One to use, and so to share with whoever else uses it.
        autoreset_mode: The env's mode, if it does not say so itself.
        **normalizer_options: Those of `Normalizer`, for a new one.

    Examples:
        >>> envs = NormalizeObservation(gym.make_vec("CartPole-v1", num_envs=4))
        >>> observations, info = envs.reset(seed=0)
        >>> observations.std(axis=0).round(2), envs.obs_rms.count
        (array([1., 1., 1., 1.], dtype=float32), 4.0)
    """

    _normalizer: Normalizer

    def __init__(
        self,
        env: VectorEnv,
        epsilon: float = DEFAULT_EPSILON,
        *,
        normalizer: Normalizer | None = None,
        autoreset_mode: AutoresetMode | str | None = None,
        **normalizer_options: Any,
    ) -> None:
        super().__init__(
            env, autoreset_mode, epsilon=epsilon, normalizer=normalizer, **normalizer_options
        )
        if is_setting(epsilon, DEFAULT_EPSILON, normalizer, "epsilon"):
            normalizer_options["epsilon"] = epsilon
        if normalizer is None:
            normalizer = Normalizer(**normalizer_options)
        else:
            self._check_given(normalizer, Normalizer, normalizer_options)
        self._normalizer = normalizer
        self._set_observation_space(_fit(normalizer, self.single_observation_space))
        self._check_stack()

    @property
    def normalizer(self) -> Normalizer:
        """The normaliser, to save, to serve with, or to pass to an evaluation env."""
        return self._normalizer

    @property
    def obs_rms(self) -> Any:
        """The normaliser's `stats`. Assigning vecprep's shares them; Gymnasium's are copied."""
        return self._normalizer.stats

    @obs_rms.setter
    def obs_rms(self, stats: Any) -> None:
        entries, given = self._normalizer._entries, tree.flatten(stats)
        if any(given.get(path) is None for path in entries):
            raise ValueError(f"obs_rms needs statistics for {list(entries)}, got {list(given)}")
        checked = {path: assigned(entry.stats, given[path]) for path, entry in entries.items()}
        for path, (held, fill) in checked.items():
            entries[path].stats = held
            fill()

    def _after_reset(self, observations: Batch, restart: Restart) -> Batch:
        mask = restart.mask if restart.listed(observations) is None else None
        learn = self._learning and not self._normalizer._frozen
        return self._normalizer._run(observations, mask, None, learn)

    def step(self, actions: Any) -> StepResult:
        """Step the envs, and learn from the new observations and any final ones."""
        observations, rewards, terminated, truncated, info = self.env.step(actions)
        normalizer = self._normalizer
        learn = self._learning and not normalizer._frozen
        has_finals = info and self._episodes.has_finals
        finals = find_finals(info, terminated, truncated) if has_finals else None
        if finals is None:
            observations = normalizer._run(observations, None, None, learn)
        else:
            observations, last = normalizer._run_with_finals(
                observations, finals.batch, finals.mask, learn
            )
            info = finals.replaced(info, last)
        return observations, rewards, terminated, truncated, info

    def observations(self, observations: Batch) -> Batch:
        """Treat a batch as `step` does, learning included, as Gymnasium's method does."""
        learn = self._learning and not self._normalizer._frozen
        return self._normalizer._run(observations, None, None, learn)


def _fit(normalizer: Normalizer, space: gym.Space) -> gym.Space:
    """Give the normaliser the space's shapes, or check its own, and give the output's space."""
    nest = nest_of(space)
    leaves = tree.flatten(nest)
    named = tree.select(leaves, normalizer._keys)
    # A key that names a whole group means its Boxes; one that names a leaf means that leaf.
    chosen = [
        path
        for path in named
        if isinstance(leaves[path], gym.spaces.Box) or path in (normalizer._keys or ())
    ]
    if not chosen:
        raise TypeError(f"NormalizeObservation needs a Box to normalise, but the space is {space}")
    for path in chosen:
        if leaves[path].shape is None:
            raise TypeError(f"cannot normalise the space{tree.where(path)}: {leaves[path]}")
    scaling = normalizer._scaling
    if scaling.dtype == "bfloat16":
        raise ValueError("no Gymnasium space has dtype bfloat16: use float16, float32 or float64")
    shapes = {path: tuple(leaves[path].shape) for path in chosen}
    own = {path: entry.shape for path, entry in normalizer._entries.items()}
    if not own:
        layout = tree.map_leaves(lambda p, _: list(shapes[p]) if p in shapes else None, nest)
        normalizer._build(layout, None if len(chosen) == len(named) else tuple(chosen))
    elif own == {path: leaves[path].shape for path in named}:
        shapes = own
    elif own == shapes:
        normalizer._keys = tuple(chosen)  # it has not met the discrete entries before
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
