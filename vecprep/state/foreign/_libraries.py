"""Where each library keeps its statistics, and which `Normalizer` settings give its formula."""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, NamedTuple, cast, get_args

import numpy as np

from vecprep._arrays.backend import to_numpy
from vecprep._arrays.checks import check_numbers
from vecprep.state.foreign._search import Node
from vecprep.state.foreign._unpickle import PickledObject, to_array

Library = Literal["sb3", "gymnasium", "rl_games", "rsl_rl", "skrl"]
LIBRARIES = get_args(Library)

Moments = tuple[np.ndarray, np.ndarray, np.ndarray | None]
"""Mean, variance and, where the library keeps it, the count."""

_RMS = ("mean", "var", "count")
_RL_GAMES = ("running_mean", "running_var", "count")
_SKRL = ("running_mean", "running_variance", "current_count")
_RSL_RL_SAC_RETURNS = ("_return_normalizer", "return_normalizer_state_dict")
_RSL_RL_MAX_RETURN = 5.0  # the default of its SAC's reward_normalization_max_return


class Recipe(NamedTuple):
    """What a `Normalizer` is built from."""

    moments: Moments | dict[str, Moments]
    settings: dict[str, Any]
    frozen: bool = False


class Found(NamedTuple):
    """Statistics that were recognised. They are read, and so checked, only if they are wanted."""

    node: Node
    library: str | None
    """None for a bare mean, var and count, which Gymnasium and Stable-Baselines3 both keep."""
    reader: Callable[["Found"], Recipe]
    is_reward: bool = False

    @property
    def writer(self) -> str:
        """The library's name, for messages."""
        return self.library or "sb3 or gymnasium"

    def may_be_from(self, library: str) -> bool:
        return library in ((self.library,) if self.library else ("sb3", "gymnasium"))


def find_statistics(root: Node) -> dict[str, Found]:
    """List by name all the statistics under a node."""
    named: dict[str, Found] = {}
    repeats: Counter[str] = Counter()
    for found in _search(root):
        name = found.node.path or "normalizer"
        repeats[name] += 1
        named[name if repeats[name] == 1 else f"{name}_{repeats[name]}"] = found
    return named


def _search(root: Node) -> Iterator[Found]:
    """Visit each object once, nearest first."""
    queue = deque([root])
    seen = {id(root.value): root.value}  # kept alive, so that no id is reused
    while queue:
        node = queue.popleft()
        if found := _recognize(node):
            yield found
            continue
        in_wrapper = _in_wrapper(node)
        yield from in_wrapper.values()
        for child in node.branches():
            if id(child.value) not in seen and child.key not in in_wrapper:
                seen[id(child.value)] = child.value
                queue.append(child)


def _recognize(node: Node) -> Found | None:
    if node.has(*_RMS):
        library = node.library if node.library in ("sb3", "gymnasium") else None
        return Found(node, library, _read_bare, node.key in ("ret_rms", "return_rms"))
    if node.has(*_RL_GAMES):
        return Found(node, "rl_games", _read_rl_games)
    if node.has("running_mean_std"):  # RunningMeanStdObs has a dict of the plain kind there
        inner = node.child("running_mean_std")
        if inner.fields and all(inner.child(key).has(*_RL_GAMES) for key in inner.fields):
            return Found(node, "rl_games", _read_rl_games_by_key)
    if node.has("_mean", "_var", "_std"):
        return Found(node, "rsl_rl", _read_rsl_rl, node.key in ("emp_norm", *_RSL_RL_SAC_RETURNS))
    return Found(node, "skrl", _read_skrl) if node.has(*_SKRL) else None


def _in_wrapper(node: Node) -> dict[str, Found]:
    """Recognise `VecNormalize` and Gymnasium's wrappers, which hold the settings."""
    if node.has("clip_obs", "clip_reward"):
        # With norm_obs=False there is no obs_rms, and ret_rms must not be taken in its place.
        library, reader, keys = "sb3", _read_sb3, ["obs_rms", "ret_rms"]
    elif node.has("epsilon", "_update_running_mean"):
        library, reader = "gymnasium", _read_gymnasium
        keys = [key for key in ("obs_rms", "return_rms") if node.has(key)]
    else:
        return {}
    return {key: Found(node.child(key), library, reader, key != "obs_rms") for key in keys}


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


def _read_sb3(found: Found) -> Recipe:
    rms, wrapper = found.node, cast(Node, found.node.parent)
    kind = "reward" if found.is_reward else "obs"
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
        "center": not found.is_reward,
    }
    return Recipe(moments, settings, frozen=not _setting(wrapper, "training", True))


def _read_gymnasium(found: Found) -> Recipe:
    wrapper = cast(Node, found.node.parent)
    epsilon = _setting(wrapper, "epsilon", 1e-8)
    settings = {"clip": None, "epsilon": epsilon, "center": not found.is_reward}
    frozen = not _setting(wrapper, "_update_running_mean", True)
    return Recipe(_moments(found.node, _RMS), settings, frozen)


def _read_bare(found: Found) -> Recipe:
    if found.library is None:
        raise ValueError(
            "a plain mean, var and count may be from Stable-Baselines3, which clips, or from "
            "Gymnasium, which does not; say which with library 'sb3' or 'gymnasium'"
        )
    moments = _moments(found.node, _RMS)
    center = found.node.key == "obs_rms" or (not found.is_reward and moments[0].ndim > 0)
    return Recipe(moments, {"clip": 10.0 if found.library == "sb3" else None, "center": center})


def _read_rl_games(found: Found) -> Recipe:
    return Recipe(_moments(found.node, _RL_GAMES), _rl_games_settings(found.node))


def _read_rl_games_by_key(found: Found) -> Recipe:
    inner = found.node.child("running_mean_std")
    entries = {key: inner.child(key) for key in inner.fields}
    moments = {key: _moments(entry, _RL_GAMES) for key, entry in entries.items()}
    settings = {key: _rl_games_settings(entry) for key, entry in entries.items()}
    shapes = {key: own.pop("shape", moments[key][0].shape) for key, own in settings.items()}
    return Recipe(moments, {**settings.popitem()[1], "shape": shapes})


def _rl_games_settings(node: Node) -> dict[str, Any]:
    center = not _setting(node, "norm_only", False)
    clip, epsilon = 5.0 if center else None, _setting(node, "epsilon", 1e-5)
    settings: dict[str, Any] = {"clip": clip, "epsilon": epsilon, "center": center}
    if _setting(node, "per_channel", False):
        settings |= {"channel_axis": 1, "shape": tuple(node.fields["insize"])}
    return settings


def _read_rsl_rl(found: Found) -> Recipe:
    node, is_sac_return = found.node, found.node.key in _RSL_RL_SAC_RETURNS
    mean, std = numbers(node, "_mean"), numbers(node, "_std")
    if mean.shape[:1] != (1,) or std.shape != mean.shape:
        raise ValueError(f"expected two shapes of 1 x D, got {mean.shape} and {std.shape}")
    count = numbers(node, "count") if node.has("count") else None
    settings = {"clip": None, "epsilon": _setting(node, "eps", 1e-2), "epsilon_mode": "std"}
    if found.is_reward:
        settings |= {"center": False, **_rsl_rl_reward_scale(node, std, is_sac_return)}
    shape = () if is_sac_return else mean.shape[1:]
    with np.errstate(over="ignore"):
        var = np.copysign(std**2, std)  # its output comes from _std, so _var is not read
    return Recipe((mean.reshape(shape), var.reshape(shape), count), settings)


def _rsl_rl_reward_scale(node: Node, std: np.ndarray, is_sac_return: bool) -> dict[str, Any]:
    """Return the settings for rewards, which are divided by the larger of the std and a floor."""
    if is_sac_return and node.parent:
        key = "max_abs_return" if node.parent.has("max_abs_return") else "_max_abs_return"
        limit = _setting(node.parent, "reward_normalization_max_return", _RSL_RL_MAX_RETURN)
        floor = max(_setting(node.parent, key, 0.0) / limit, 1e-8)
    else:
        floor = 1e-30 if std.all() else 1.0  # with a std of 0, rewards pass unscaled
    return {"epsilon_mode": "floor", "epsilon": floor**2}


def _read_skrl(found: Found) -> Recipe:
    settings = {
        "clip": _setting(found.node, "clip_threshold", 5.0),
        "epsilon": _setting(found.node, "epsilon", 1e-8),
        "epsilon_mode": "std",
    }
    return Recipe(_moments(found.node, _SKRL), settings)
