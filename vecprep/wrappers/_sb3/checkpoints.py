"""A stack's statistics in the file that `VecNormalize.load` and `CheckpointCallback` use."""

import pickle
from copy import deepcopy
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecNormalize

from vecprep._core import core_of
from vecprep._core.layers import find_layers
from vecprep._persistence.interrupts import all_of
from vecprep._persistence.loading import load_atomically
from vecprep._persistence.saved import from_state_dict
from vecprep._persistence.stateful import kind_of, prepare_load
from vecprep.wrappers._learning import LearningWrapper
from vecprep.wrappers._sb3.env import PICKLED_AS

REWARDS = ("NormalizeReward",)  # its key in `normalizers_in`


def normalizers_in(env: Any) -> dict[tuple[str, ...], Any]:
    """Return a stack's normalisers, by their wrapper's kind and the entries that it takes."""
    wrappers = find_layers(env, LearningWrapper)
    return {(kind_of(x), *sorted(x._paths)): x.normalizer for x in wrappers}  # noqa: SLF001


class SavedVecNormalize(VecNormalize):
    """A plain `VecNormalize` for any env, with the states for a stack's wrappers."""

    __module__ = PICKLED_AS

    def __init__(self, source: VecNormalize, settings: dict[str, Any]) -> None:
        super().__init__(source.venv, source.training, norm_obs=False, gamma=source.gamma)
        normalizers = normalizers_in(source)
        # Pickled apart, or `import_normalizer` would find each statistic twice.
        self.states = pickle.dumps({key: x.state_dict() for key, x in normalizers.items()})
        self.action_space = source.action_space  # which a user may have bounded
        self.is_stock = all(_is_stock(x, settings) for x in normalizers.values())
        self.norm_reward = self.is_stock and source.norm_reward
        if self.is_stock:
            vars(self).update(settings, ret_rms=deepcopy(source.ret_rms))
            if source.norm_obs:
                self.obs_rms = deepcopy(source.obs_rms)

    def set_venv(self, venv: Any) -> None:
        """Load the states into the stack beneath `venv`, or else become a plain `VecNormalize`."""
        states, normalizers = pickle.loads(self.states), normalizers_in(venv)
        if not normalizers and self.is_stock:
            super().set_venv(venv)
            self.__class__ = VecNormalize  # type: ignore[assignment]
            return
        if not normalizers or (states.keys() ^ normalizers.keys()) - {REWARDS}:
            names = ", ".join(" of ".join(filter(None, key)) for key in states)
            raise ValueError(f"the file holds {names}: load it onto to_sb3 of a stack with those")
        pairs = [
            (x, from_state_dict(states[key])) for key, x in normalizers.items() if key in states
        ]
        load_atomically(lambda: all_of(*(prepare_load(*pair) for pair in pairs)))
        # `VecNormalize.load` returns this object, which must not normalise a second time.
        self.__class__, self.__dict__ = type(venv), vars(venv)


def _is_stock(normalizer: Any, settings: dict[str, Any]) -> bool:
    """Return whether a `VecNormalize` with these settings has a normaliser's formula."""
    own = core_of(normalizer).settings()
    stock = {"epsilon_mode": "var", "center": True, "channel_axis": None, "per_env": False}
    clip = settings["clip_reward" if "gamma" in own else "clip_obs"]
    is_alike = (own["clip"] or np.inf, own["epsilon"]) == (clip, settings["epsilon"])
    return is_alike and all(own.get(name, value) == value for name, value in stock.items())
