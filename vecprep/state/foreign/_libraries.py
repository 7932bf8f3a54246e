"""Where each library keeps its statistics, and which `Normalizer` settings give its formula."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, get_args

import numpy as np

from vecprep._arrays.backend import to_numpy
from vecprep._arrays.checks import check_numbers
from vecprep.state.foreign._search import Node, Search
from vecprep.state.foreign._unpickle import PickledObject, to_array

Library = Literal["sb3", "gymnasium", "rl_games", "rsl_rl", "skrl"]
LIBRARIES = get_args(Library)

Moments = tuple[np.ndarray, np.ndarray, np.ndarray | None]
"""Mean, variance and, where the library keeps it, the count."""

_RMS = ("mean", "var", "count")
_RL_GAMES = ("running_mean", "running_var", "count")
_SKRL = ("running_mean", "running_variance", "current_count")
_RSL_RL_MAX_RETURN = 5.0  # the default of its SAC's reward_normalization_max_return


@dataclass
class Recipe:
    """What a `Normalizer` is built from."""

    moments: Moments | dict[str, Moments]
    settings: dict[str, Any]
    frozen: bool = False


@dataclass
class Found:
    """Statistics that were recognised. They are read, and so checked, only if they are wanted."""

    node: Node
    library: str | None
    """None for a bare mean, var and count, which Gymnasium and Stable-Baselines3 both keep."""
    read: Callable[[str | None], Recipe] = field(repr=False)
    is_reward: bool = False

    @property
    def writer(self) -> str:
        """The library's name, for messages."""
        return self.library or "sb3 or gymnasium"

    def may_be_from(self, library: str) -> bool:
        """Return whether the statistics are, or could be, that library's."""
        return library in ((self.library,) if self.library else ("sb3", "gymnasium"))


def find_statistics(root: Node) -> dict[str, Found]:
    """List by name all the statistics under a node."""
    named: dict[str, Found] = {}
    repeats: dict[str, int] = {}
    search = Search(root)
    for node in search:
        if found := next(filter(None, (recognise(node) for recognise in _RECOGNISERS)), None):
            all_found = [found]
        else:
            all_found = list(_in_wrapper(node))
            search.look_into(node, but=[found.node.key for found in all_found])
        for found in all_found:
            name = found.node.path or "normalizer"
            repeats[name] = repeats.get(name, 0) + 1
            named[name if repeats[name] == 1 else f"{name}_{repeats[name]}"] = found
    return named


def numbers(node: Node, key: str) -> np.ndarray:
    """Read a field as a new float64 array."""
    value = node.fields[key]
    if isinstance(value, PickledObject):
        value = to_array(value)
    elif isinstance(value, list | tuple) and any(isinstance(v, list | tuple) for v in value):
        raise ValueError("expected an array, got nested lists")  # which may hold themselves
    array = to_numpy(check_numbers("statistics", value))
    repeats = any(n > 1 and not s for n, s in zip(array.shape, array.strides, strict=True))
    if array.size > 1 and repeats:
        raise ValueError(f"an array of shape {array.shape} does not hold that many values")
    node.budget.spend(numbers=array.size)
    return array.astype(np.float64)


def _setting(node: Node, key: str, default: float) -> float:
    return numbers(node, key).item() if node.has(key) else default


def _moments(node: Node, keys: tuple[str, str, str]) -> Moments:
    mean, var, count = (numbers(node, key) for key in keys)
    return mean, var, count


def _in_wrapper(node: Node) -> Iterator[Found]:
    """Recognise `VecNormalize` and Gymnasium's wrappers, which hold the settings."""
    if node.has("clip_obs", "clip_reward"):
        library, read, keys = "sb3", _read_sb3, ("obs_rms", "ret_rms")
    elif node.has("epsilon", "_update_running_mean"):
        library, read, keys = "gymnasium", _read_gymnasium, ("obs_rms", "return_rms")
    else:
        return
    # With norm_obs=False there is no obs_rms, and ret_rms must not be taken in its place.
    for key in keys if library == "sb3" else filter(node.has, keys):
        rms = node.child(key)
        yield Found(rms, library, partial(read, node, rms), key != "obs_rms")


def _read_sb3(wrapper: Node, rms: Node, _: str | None) -> Recipe:
    kind = "obs" if rms.key == "obs_rms" else "reward"
    if not _setting(wrapper, f"norm_{kind}", True):
        raise ValueError(f"the VecNormalize has norm_{kind}=False, so it does not use them")
    moments: Moments | dict[str, Moments]
    rms.budget.spend(entries=len(rms.fields))
    entries = rms.value.items() if isinstance(rms.value, Mapping) else ()  # keys may hold dots
    by_key = {key: Node(value, rms.budget) for key, value in entries}
    if any(entry.has(*_RMS) for entry in by_key.values()):
        moments = {key: _moments(entry, _RMS) for key, entry in by_key.items()}
    else:
        moments = _moments(rms, _RMS)
    settings = {
        "clip": _setting(wrapper, f"clip_{kind}", 10.0),
        "epsilon": _setting(wrapper, "epsilon", 1e-8),
        "center": rms.key == "obs_rms",
    }
    return Recipe(moments, settings, frozen=not _setting(wrapper, "training", True))


def _read_gymnasium(wrapper: Node, rms: Node, _: str | None) -> Recipe:
    epsilon = _setting(wrapper, "epsilon", 1e-8)
    settings = {"clip": None, "epsilon": epsilon, "center": rms.key == "obs_rms"}
    frozen = not _setting(wrapper, "_update_running_mean", True)
    return Recipe(_moments(rms, _RMS), settings, frozen)


def _bare_moments(node: Node) -> Found | None:
    if not node.has(*_RMS):
        return None
    is_reward = node.key in ("ret_rms", "return_rms")

    def read(library: str | None) -> Recipe:
        if library is None:
            raise ValueError(
                "a plain mean, var and count may be from Stable-Baselines3, which clips, or from "
                "Gymnasium, which does not; say which with library 'sb3' or 'gymnasium'"
            )
        moments = _moments(node, _RMS)
        center = node.key == "obs_rms" or (not is_reward and moments[0].ndim > 0)
        return Recipe(moments, {"clip": 10.0 if library == "sb3" else None, "center": center})

    library = node.library if node.library in ("sb3", "gymnasium") else None
    return Found(node, library, read, is_reward)


def _rl_games(node: Node) -> Found | None:
    if not node.has(*_RL_GAMES):
        return None

    def read(_: str | None) -> Recipe:
        return Recipe(_moments(node, _RL_GAMES), _rl_games_settings(node))

    return Found(node, "rl_games", read)


def _rl_games_by_key(node: Node) -> Found | None:
    """Recognise `RunningMeanStdObs`, which has a dict of the plain kind."""
    if not node.has("running_mean_std"):
        return None
    inner = node.child("running_mean_std")
    if not inner.fields or not all(inner.child(key).has(*_RL_GAMES) for key in inner.fields):
        return None
    entries = {key: inner.child(key) for key in inner.fields}

    def read(_: str | None) -> Recipe:
        moments = {key: _moments(entry, _RL_GAMES) for key, entry in entries.items()}
        settings = {key: _rl_games_settings(entry) for key, entry in entries.items()}
        shapes = {key: own.pop("shape", moments[key][0].shape) for key, own in settings.items()}
        return Recipe(moments, {**settings.popitem()[1], "shape": shapes})

    return Found(node, "rl_games", read)


def _rl_games_settings(node: Node) -> dict[str, Any]:
    center = not _setting(node, "norm_only", False)
    clip, epsilon = 5.0 if center else None, _setting(node, "epsilon", 1e-5)
    settings: dict[str, Any] = {"clip": clip, "epsilon": epsilon, "center": center}
    if _setting(node, "per_channel", False):
        settings |= {"channel_axis": 1, "shape": tuple(node.fields["insize"])}
    return settings


def _rsl_rl(node: Node) -> Found | None:
    if not node.has("_mean", "_var", "_std"):
        return None
    is_sac_return = node.key in ("_return_normalizer", "return_normalizer_state_dict")
    is_reward = is_sac_return or node.key == "emp_norm"

    def read(_: str | None) -> Recipe:
        mean, std = numbers(node, "_mean"), numbers(node, "_std")
        if mean.shape[:1] != (1,) or std.shape != mean.shape:
            raise ValueError(f"expected two shapes of 1 x D, got {mean.shape} and {std.shape}")
        count = numbers(node, "count") if node.has("count") else None
        settings = {"clip": None, "epsilon": _setting(node, "eps", 1e-2), "epsilon_mode": "std"}
        if is_reward:
            settings |= {"center": False, **_rsl_rl_reward_scale(node, std, is_sac_return)}
        shape = () if is_sac_return else mean.shape[1:]
        with np.errstate(over="ignore"):
            var = np.copysign(std**2, std)  # its output comes from _std, so _var is not read
        return Recipe((mean.reshape(shape), var.reshape(shape), count), settings)

    return Found(node, "rsl_rl", read, is_reward)


def _rsl_rl_reward_scale(node: Node, std: np.ndarray, is_sac_return: bool) -> dict[str, Any]:
    """Return the settings for rewards, which are divided by the larger of the std and a floor."""
    if is_sac_return and node.parent:
        key = "max_abs_return" if node.parent.has("max_abs_return") else "_max_abs_return"
        limit = _setting(node.parent, "reward_normalization_max_return", _RSL_RL_MAX_RETURN)
        floor = max(_setting(node.parent, key, 0.0) / limit, 1e-8)
    else:
        floor = 1e-30 if std.all() else 1.0  # with a std of 0, rewards pass unscaled
    return {"epsilon_mode": "floor", "epsilon": floor**2}


def _skrl(node: Node) -> Found | None:
    if not node.has(*_SKRL):
        return None

    def read(_: str | None) -> Recipe:
        settings = {
            "clip": _setting(node, "clip_threshold", 5.0),
            "epsilon": _setting(node, "epsilon", 1e-8),
            "epsilon_mode": "std",
        }
        return Recipe(_moments(node, _SKRL), settings)

    return Found(node, "skrl", read)


_RECOGNISERS = (_bare_moments, _rl_games, _rl_games_by_key, _rsl_rl, _skrl)
