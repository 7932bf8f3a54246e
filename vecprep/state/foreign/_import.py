"""Choosing among another library's statistics, and turning them into a `Normalizer`."""

import os
import re
import warnings
from enum import IntEnum
from typing import Any, Unpack

import numpy as np

from vecprep._arrays.checks import check_choice, listing
from vecprep._arrays.tree import flatten, where
from vecprep._core.options import NormalizerOptions
from vecprep._ops.table import LARGEST
from vecprep._persistence.saved import reporting_damage
from vecprep.state._objects import choose
from vecprep.state.foreign._checkpoint import read_checkpoint
from vecprep.state.foreign._libraries import (
    LIBRARIES,
    Found,
    Library,
    Recipe,
    find_statistics,
    numbers,
)
from vecprep.state.foreign._search import Budget, Node
from vecprep.stats import Normalizer

_LARGEST_VAR = LARGEST**2
# "assymetric" is how rl_games spells its central critic.
_NOT_THE_POLICY = {"amp", "assymetric", "central", "privileged", "rnd", "teacher"}
_CRITIC = {"critic", "critics", "qf", "value", "vf"}
_POLICY = {"actor", "policy"}  # a model that is called actor_critic is also the policy


class _Role(IntEnum):
    """What statistics normalise, in order of preference."""

    OBSERVATIONS = 0
    STATES = 1  # skrl 1's name for observations, and skrl 2's for what the critic sees
    OTHER_INPUTS = 2
    VALUES = 3
    REWARDS = 4


_DESCRIPTIONS = {
    _Role.OTHER_INPUTS: "the inputs of a critic or another network",
    _Role.VALUES: "values",
    _Role.REWARDS: "rewards",
}


def import_normalizer(
    source: object,
    *,
    library: Library | None = None,
    name: str | None = None,
    **options: Unpack[NormalizerOptions],
) -> Normalizer:
    """Build a `Normalizer` whose `normalize` gives the output of another library's.

    No code in a file is run. Reward statistics give a normaliser that only scales, as does an
    unnamed `RunningMeanStd` of shape (). `denormalize` never clips, unlike rl_games' and skrl's.
    A pickle has no checksum, so a changed digit in one goes unnoticed.

    Args:
        source: A file, a state dict or a live object (a normaliser, or the wrapper stack, model or
            agent that holds one) of Stable-Baselines3, Gymnasium, rl_games, rsl_rl or skrl.
        library: `"sb3"`, `"gymnasium"`, `"rl_games"`, `"rsl_rl"` or `"skrl"`; None recognises it.
        name: Which statistics: their path, or a part that singles it out. None takes those of the
            policy's observations, and never those of a critic, of values or of rewards.
        **options: Arguments of `Normalizer` that replace the imported ones. Torch checkpoints
            hold no `clip` or `epsilon`, so pass those if the run's were not the defaults.
            rsl_rl's SAC is taken to have its default `reward_normalization_max_return`, 5.

    Raises:
        ValueError: The source is unknown, damaged or ambiguous, or the file would run code or is
            past a limit: 1,000,000 values (an array counts as a few), nesting 1,000 deep,
            10,000,000 characters in its keys, or a zip directory of 4 MB.

    Examples:
        >>> import numpy as np
        >>> state = {"running_mean": [10.0], "running_variance": [4.0], "current_count": 100}
        >>> import_normalizer(state).normalize(np.array([[12.0], [99.0]]))  # skrl clips at 5
        array([[1.],
               [5.]], dtype=float32)
    """
    if library is not None:
        check_choice("library", library, LIBRARIES)
    Normalizer(**options)  # a wrong option is not the source's fault
    label, found = find_in(source)
    if library is not None:
        others = listing(f"{key} ({entry.writer})" for key, entry in found.items())
        found = {key: entry for key, entry in found.items() if entry.may_be_from(library)}
        if not found:
            raise ValueError(f"{label} holds no statistics of {library}; it has {others}")
    chosen = _choose_default(found, label) if name is None else choose(found, name, label)
    return build(found[chosen], f"{chosen!r} in {label}", library, dict(options))


def _choose_default(found: dict[str, Found], label: str) -> str:
    """Return the name of the statistics of the policy's inputs."""
    roles = {name: _role(name, entry) for name, entry in found.items()}
    best = min(roles.values())
    names = [name for name in found if roles[name] == best]
    if all(_is_copy(found[name], found[names[0]]) for name in names[1:]):
        names = names[:1]
    if best in _DESCRIPTIONS:
        raise ValueError(
            f"{label} holds no statistics of the policy's observations, but has those of "
            f"{_DESCRIPTIONS[best]}. If these are meant, pass name={listing(names)}"
        )
    return choose(names, None, label)


def _role(name: str, found: Found) -> _Role:
    steps = [set(re.findall("[a-z]+", step)) for step in name.lower().split("/")]
    own = steps[-1]
    if found.is_reward:
        return _Role.REWARDS
    if own & {"value", "reward"}:  # rl_games also calls its values' statistics reward_mean_std
        return _Role.VALUES
    if any(words & _NOT_THE_POLICY or (words & _CRITIC and not words & _POLICY) for words in steps):
        return _Role.OTHER_INPUTS
    return _Role.STATES if found.library == "skrl" and "state" in own else _Role.OBSERVATIONS


def _is_copy(one: Found, other: Found) -> bool:
    """rl_games may save the same statistics in its model and beside it."""
    if not one.library == other.library == "rl_games" or one.node.key != other.node.key:
        return False
    with reporting_damage(repr(one.node.path)):
        return all(
            one.node.has(key)
            and other.node.has(key)
            and np.array_equal(numbers(one.node, key), numbers(other.node, key))
            for key in ("running_mean", "running_var")
        )


def find_in(source: Any) -> tuple[str, dict[str, Found]]:
    """Return a source's label for errors, and its statistics. Raise if it has none."""
    is_path = isinstance(source, str | os.PathLike)
    label = str(source) if is_path else f"the {type(source).__name__}"
    root = Node(read_checkpoint(source) if is_path else source, Budget(label))
    found = find_statistics(root)
    if not found:
        raise ValueError(
            f"{label} holds no statistics of {', '.join(LIBRARIES)}; it has {listing(root.fields)}"
        )
    return label, found


def build(found: Found, what: str, library: str | None, options: dict[str, Any]) -> Normalizer:
    """Read and check statistics that were found. `library` serves if they do not show theirs."""
    found = found._replace(library=found.library or library)
    with reporting_damage(what):
        try:
            return _from_recipe(found.reader(found), what, options)
        except (ValueError, RuntimeError, ZeroDivisionError) as error:
            raise ValueError(f"cannot import {what}: {error}") from error


def _from_recipe(recipe: Recipe, what: str, options: dict[str, Any]) -> Normalizer:
    settings = recipe.settings | options
    moments = recipe.moments if isinstance(recipe.moments, dict) else {"": recipe.moments}
    moments = {str(key): value for key, value in moments.items()}
    shapes: Any = {key: mean.shape for key, (mean, _, _) in moments.items()}
    if isinstance(recipe.moments, dict):
        settings = {"keys": list(shapes), **settings}  # other entries pass through, as they did
    else:
        shapes = shapes[""]
    normalizer = Normalizer(settings.pop("shape", shapes), **settings)
    for key, stats in flatten(normalizer.stats).items():
        mean, var, count = moments[key]
        if (overflowed := var > _LARGEST_VAR).any():
            features = [i[0] if len(i) == 1 else tuple(i) for i in np.argwhere(overflowed).tolist()]
            warnings.warn(
                f"the variance of {what}{where(key)} has overflowed in feature "
                f"{listing(features)}, which is normalised to 0, as it was by its writer",
                stacklevel=4,
            )
            var = np.where(overflowed, _LARGEST_VAR, var)
        stats.mean, stats.var, stats.count = mean, var, 0 if count is None else count
        if recipe.frozen or count is None:  # without a count, one batch would replace them
            normalizer.freeze()
    return normalizer
