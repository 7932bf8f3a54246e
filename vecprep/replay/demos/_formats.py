"""The layouts of demonstration files: where each keeps its episodes, and how they end."""

import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from vecprep._batch import tree
from vecprep._batch.backend import Batch
from vecprep.replay._column import Spec
from vecprep.replay._store import Schema
from vecprep.replay.demos._entries import Keys, choose
from vecprep.replay.demos._hdf5 import Source, child, in_natural_order, is_group, list_keys, need


@dataclass(frozen=True)
class Format:
    """The names that a layout uses, each with its alternatives."""

    obs: tuple[str, ...] = ("obs",)
    next_obs: tuple[str, ...] = ("next_obs",)
    actions: tuple[str, ...] = ("actions",)
    rewards: tuple[str, ...] = ("rewards",)
    terminated: tuple[str, ...] = ()
    truncated: tuple[str, ...] = ()
    """Needed only where they separate episodes: an episode's own group ends with it."""
    success: tuple[str, ...] = ()
    has_final_obs: bool = False
    has_jpeg: bool = False


# Keyed actions, robomimic and Isaac Lab differ only in what they leave out.
UNDER_DATA = Format(
    actions=("actions", "action"),
    rewards=("rewards", "reward"),
    terminated=("dones",),
    success=("dones",),
)
MANISKILL = Format(
    next_obs=(), terminated=("terminated",), success=("success",), has_final_obs=True
)
MINARI = Format(
    obs=("observations",),
    next_obs=(),
    terminated=("terminations",),
    success=("infos/success", "infos/is_success"),
    has_final_obs=True,
    has_jpeg=True,
)
D4RL = Format(
    obs=("observations",),
    next_obs=("next_observations",),
    terminated=("terminals",),
    truncated=("timeouts",),
)


@dataclass(frozen=True)
class Choice:
    """What the user asked for."""

    obs_keys: Keys
    action_keys: Keys
    success_only: bool
    split: str | None


@dataclass(frozen=True)
class Stretch:
    """Steps that lie one after another in a file: an episode, or all of a flat file."""

    episode: str | None
    steps: int
    obs: Batch
    """`Source`s, nested as the samples will be. So are the next two."""
    next_obs: Batch | None
    action: Batch
    joins_action: bool
    rewards: Source | None
    terminated: Source | None
    truncated: Source | None
    has_final_obs: bool
    success: bool | None

    def schemas(self) -> tuple[Schema, Schema]:
        """Give the schemas of the observations and the actions."""
        if not self.joins_action:
            return _schema(self.obs), _schema(self.action)
        width = sum(math.prod(part.shape) for part in self.action)
        dtype = np.result_type(*(part.dtype for part in self.action))
        return _schema(self.obs), Schema(None, {"": Spec((width,), dtype.name)})


def _schema(sources: Batch) -> Schema:
    specs = {path: Spec(s.shape, s.dtype.name) for path, s in tree.flatten(sources).items()}
    return Schema(tree.nesting_of(sources), specs)


def find_episodes(root: Any, split: str | None) -> tuple[Format, Any, list[Any]]:
    """Recognise a file's layout; give it, the group with the episodes, and their names.

    A flat file has the one name None.
    """
    names: list[Any] = in_natural_order(root)
    if is_group(data := child(root, "data")):
        form, parent, names = UNDER_DATA, data, in_natural_order(data)
    elif numbered := [name for name in names if re.fullmatch(r"(traj|episode)_\d+", name)]:
        form = MANISKILL if numbered[0].startswith("traj") else MINARI
        parent, names = root, numbered
    elif {"observations", "actions", "terminals"} & {*names}:
        form, parent, names = D4RL, root, [None]
    elif not names:
        form, parent = MINARI, root
    else:
        raise ValueError(
            "no known layout: expected /data/<demo>, /traj_N, /episode_N, or flat observations, "
            f"actions, rewards and terminals; the keys are {list_keys(names)}"
        )
    if split is not None and names:
        names = _in_split(root, names, split)
    return form, parent, names


def _in_split(root: Any, names: list[Any], split: str) -> list[Any]:
    masks = child(root, "mask")
    listed = child(masks, split) if is_group(masks) else None
    if listed is None or is_group(listed):
        splits = list_keys(masks if is_group(masks) else [])
        raise ValueError(f"no split {split!r}; the splits in /mask are {splits}")
    if listed.nbytes > 4096 * len(names):
        raise ValueError(f"the split {split!r} is too large to be a list of {len(names)} demos")
    chosen = {n.decode() if isinstance(n, bytes) else str(n) for n in np.ravel(listed[()])}
    if unknown := chosen.difference(names):
        raise ValueError(
            f"the split {split!r} lists demos that the file lacks: {list_keys(unknown)}"
        )
    return [name for name in names if name in chosen]


def describe(form: Format, parent: Any, episode: str | None, choice: Choice) -> Stretch | None:
    """Check an episode's declared shapes. Give None if it has no steps or is filtered out."""
    group = parent if episode is None else need(parent, episode)
    if not is_group(group):
        raise ValueError("expected a group of arrays, found one array")
    declared = group.attrs.get("num_samples")
    if declared == 0 and not any(name in group for name in form.actions):
        return None
    success = _success(form, group)
    if choice.success_only and success is None:
        raise ValueError("success_only=True, but the file does not record success")
    if choice.success_only and not success:
        return None

    def sources(names: tuple[str, ...], keys: Keys) -> Batch:
        return choose(need(group, *names), keys, may_be_jpeg=form.has_jpeg)

    def scalars(names: tuple[str, ...]) -> Source | None:
        node = _optional(group, names)
        return None if node is None else Source.of_scalars(node)

    if isinstance(choice.action_keys, tuple):
        parts = tuple(sources(form.actions, key) for key in choice.action_keys)
        action = tuple(tree.flatten(parts).values())
    else:
        action = sources(form.actions, choice.action_keys)
    first = next(iter(tree.flatten(action).values()))
    if declared is not None and declared != first.length:
        raise ValueError(f"num_samples is {declared}, but {first.name!r} has {first.length} steps")
    if not first.length:
        return None

    has_next = _optional(group, form.next_obs) is not None
    stretch = Stretch(
        episode=episode,
        steps=first.length,
        obs=sources(form.obs, choice.obs_keys),
        next_obs=sources(form.next_obs, choice.obs_keys) if has_next else None,
        action=action,
        joins_action=isinstance(choice.action_keys, tuple),
        rewards=scalars(form.rewards),
        terminated=scalars(form.terminated),
        truncated=scalars(form.truncated),
        has_final_obs=form.has_final_obs,
        success=success,
    )
    if form is not UNDER_DATA:  # only those may lack flags
        need(group, *form.terminated)
    if form in (MINARI, D4RL):
        need(group, *form.rewards)
    _check_lengths(stretch, first)
    return stretch


def _optional(group: Any, names: tuple[str, ...]) -> Any:
    return next((node for name in names if (node := child(group, name)) is not None), None)


def _success(form: Format, group: Any) -> bool | None:
    """Tell whether a demo ends in success; None if the file does not say."""
    if "success" in group.attrs:
        value = np.asarray(group.attrs["success"])
        if value.size != 1 or value.dtype.kind not in "biuf":
            raise ValueError(f"the attribute 'success' must be True or False, got {value!r}")
        return bool(value.item())
    node = _optional(group, form.success)
    if node is None:
        return None
    return bool(Source.of_scalars(node).length and node[-1].item())


def _check_lengths(stretch: Stretch, actions: Source) -> None:
    per_step = (
        stretch.action,
        stretch.next_obs,
        stretch.rewards,
        stretch.terminated,
        stretch.truncated,
    )
    for sources, length in (
        (stretch.obs, stretch.steps + stretch.has_final_obs),
        (per_step, stretch.steps),
    ):
        for source in tree.flatten(sources).values():
            if source is not None and source.length != length:
                raise ValueError(
                    f"unequal lengths: {source.name!r} has {source.length} entries, but the "
                    f"{stretch.steps} steps of {actions.name!r} need {length}"
                )
    if stretch.next_obs is not None and (
        fault := _schema(stretch.obs).difference(_schema(stretch.next_obs))
    ):
        raise ValueError(f"the next observation {fault} as the observation has")
