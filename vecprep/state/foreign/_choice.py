"""Which of a checkpoint's statistics are meant when none is named: the policy's observations."""

import re
import warnings
from collections.abc import Mapping
from enum import IntEnum

import numpy as np

from vecprep._persistence.saved import reporting_damage
from vecprep.state._objects import choose
from vecprep.state.foreign._libraries import Found, numbers

# "assymetric" is how rl_games spells its central critic.
_NOT_THE_POLICY = {"amp", "assymetric", "central", "critic", "privileged", "rnd", "teacher"}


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


def choose_default(found: Mapping[str, Found], label: str) -> str:
    """Return the name of the default statistics. Warn unless they are of the policy's inputs."""
    roles = {name: _role(name, entry) for name, entry in found.items()}
    best = min(roles.values())
    names = [name for name in found if roles[name] == best]
    if all(_is_copy(found[name], found[names[0]]) for name in names[1:]):
        names = names[:1]
    chosen = choose(names, None, label)
    if best in _DESCRIPTIONS:
        warnings.warn(
            f"{label} holds no statistics of the policy's observations, so {chosen!r} is taken, "
            f"which normalises {_DESCRIPTIONS[best]}. If that is meant, pass name={chosen!r}",
            stacklevel=3,
        )
    return chosen


def _role(name: str, found: Found) -> _Role:
    steps = [set(re.findall("[a-z]+", step)) for step in name.lower().split("/")]
    own = steps[-1]
    if found.is_reward:
        return _Role.REWARDS
    if own & {"value", "reward"}:  # rl_games also calls its values' statistics reward_mean_std
        return _Role.VALUES
    if any(words & _NOT_THE_POLICY for words in steps):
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
