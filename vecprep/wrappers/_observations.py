"""Picking, flattening, reshaping, casting and rescaling observations."""

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from vecprep._arrays.backend import Array, Batch, dtype_name
from vecprep._arrays.checks import check_numbers, listing
from vecprep._arrays.formulas import Constants, as_dtype, library_of
from vecprep._core.settings import fixed_settings
from vecprep.wrappers._base import AnyEnv
from vecprep.wrappers._spaces import leaf_spaces, rescaling
from vecprep.wrappers._transform_observation import TransformObservation

_NAME = "the observations"


@fixed_settings(["filter_keys"])
class FilterObservation(TransformObservation):
    """Keeps the entries of a Dict space with these keys, or of a Tuple space at these indices."""

    def __init__(self, env: AnyEnv, filter_keys: Sequence[str | int]) -> None:
        self._wrap(env, filter_keys=filter_keys)
        space = self.single_observation_space
        if not isinstance(space, Dict | Tuple):
            raise ValueError(f"FilterObservation needs a Dict or a Tuple, but the space is {space}")
        if isinstance(filter_keys, str) or not isinstance(filter_keys, Sequence):
            raise TypeError(f"filter_keys must be a list, got {filter_keys!r}")
        keys, is_dict = list(filter_keys), isinstance(space, Dict)
        known = list(space.keys() if isinstance(space, Dict) else range(-len(space), len(space)))
        if not keys or any(key not in known or keys.count(key) > 1 for key in keys):
            raise ValueError(f"filter_keys must be some of {listing(known)}, once each; got {keys}")
        self._apply(
            lambda x: {key: x[key] for key in keys} if is_dict else tuple(x[key] for key in keys),
            _space_under(gym.wrappers.FilterObservation, space, keys),
        )


class FlattenObservation(TransformObservation):
    """Joins all entries into one vector for each env, with discrete ones as one-hot vectors.

    Examples:
        >>> FlattenObservation(gym.make_vec("Blackjack-v1", num_envs=4)).reset(seed=0)[0].shape
        (4, 45)
    """

    def __init__(self, env: AnyEnv) -> None:
        self._wrap(env)
        space = self.single_observation_space
        if not space.is_np_flattenable:
            raise TypeError(
                f"FlattenObservation needs samples of one size, unlike those of {space}"
            )
        leaves = Tuple(leaf_spaces(space).values())  # ManiSkill has empty Dicts
        flat, parts_of = gym.spaces.flatten_space(leaves), _flattener(space)

        def flatten(observations: Batch) -> Array:
            parts = [as_dtype(part, flat.dtype) for part in parts_of(observations)]
            return library_of(parts[0]).concatenate(parts, 1)

        self._apply(flatten, flat)


@fixed_settings(["shape"])
class ReshapeObservation(TransformObservation):
    """Gives each env's observation, of a Box, another shape. One size may be -1."""

    def __init__(self, env: AnyEnv, shape: int | tuple[int, ...]) -> None:
        self._wrap(env, shape=shape)
        space = self._require_box(self.single_observation_space)
        new = Box(space.low.reshape(shape), space.high.reshape(shape), dtype=space.dtype.type)
        self._apply(lambda x: check_numbers(_NAME, x).reshape(len(x), *new.shape), new)


@fixed_settings(["dtype"])
class DtypeObservation(TransformObservation):
    """Casts observations to a NumPy dtype, and tensors to torch's dtype of that name."""

    def __init__(self, env: AnyEnv, dtype: Any) -> None:
        self._wrap(env, dtype=dtype)
        space = self.single_observation_space
        if not isinstance(space, Box | Discrete | MultiDiscrete | MultiBinary):
            raise TypeError(f"DtypeObservation needs a space of arrays, but the space is {space}")
        new = _space_under(gym.wrappers.DtypeObservation, space, np.dtype(dtype_name(dtype)).type)
        self._apply(lambda x: as_dtype(check_numbers(_NAME, x), new.dtype), new)


@fixed_settings(["min_obs", "max_obs"])
class RescaleObservation(TransformObservation):
    """Maps the bounds of a Box linearly to `min_obs` and `max_obs`, which are numbers or arrays.

    Integers become float32, unless all results are whole.
    """

    def __init__(
        self, env: AnyEnv, min_obs: float | np.ndarray, max_obs: float | np.ndarray
    ) -> None:
        self._wrap(env, min_obs=min_obs, max_obs=max_obs)
        space = self._require_box(self.single_observation_space)
        new, constants = rescaling(space, min_obs, max_obs, "obs")

        def rescale(observations: Array) -> Array:
            scale, shift = constants.beside(observations)
            scaled = check_numbers(_NAME, observations) * scale
            scaled += shift
            return scaled

        self._apply(rescale, new)


def _space_under(wrapper: Any, space: gym.Space, *args: Any) -> Any:
    """Return the space that Gymnasium's single-env wrapper gives, which differs by version."""
    env: Any = gym.Env()
    env.observation_space = space
    return wrapper(env, *args).observation_space


def _flattener(space: Any) -> Callable[[Batch], list[Array]]:
    """Return the function that gives the parts of flat observations, each as [env, size]."""
    if isinstance(space, Dict | Tuple):
        children = space.items() if isinstance(space, Dict) else enumerate(space)
        flatteners = {key: _flattener(child) for key, child in children}
        return lambda batch: [part for key, own in flatteners.items() for part in own(batch[key])]
    if isinstance(space, Box | MultiBinary):
        return lambda batch: [check_numbers(_NAME, batch).reshape(len(batch), -1)]
    if not isinstance(space, Discrete | MultiDiscrete):  # such as text
        return lambda batch: [np.array([gym.spaces.flatten(space, sample) for sample in batch])]
    sizes = np.ravel(space.n if isinstance(space, Discrete) else space.nvec)
    values = [start + np.arange(n) for start, n in zip(np.ravel(space.start), sizes, strict=True)]
    constants = Constants(np.arange(len(sizes)).repeat(sizes), np.concatenate(values))

    def one_hot(batch: Array) -> list[Array]:
        columns, values = constants.beside(batch)
        return [check_numbers(_NAME, batch).reshape(len(batch), -1)[:, columns] == values]

    return one_hot
