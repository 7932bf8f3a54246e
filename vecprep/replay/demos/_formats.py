"""The layouts of demonstration files: where each keeps its episodes, and how they end."""

import math
import re
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from vecprep._arrays import tree
from vecprep._arrays.backend import Batch
from vecprep.replay._storage.store import Schema, Spec
from vecprep.replay.demos._hdf5 import (
    Jpeg,
    Keys,
    Source,
    child,
    choose,
    first_of,
    in_natural_order,
    is_group,
    list_keys,
    need,
)


@dataclass(frozen=True)
class FileLayout:
    """The names that a layout uses, each with its alternatives."""

    name: str
    obs: tuple[str, ...] = ("obs",)
    next_obs: tuple[str, ...] = ()
    actions: tuple[str, ...] = ("actions",)
    rewards: tuple[str, ...] = ("rewards",)
    terminated: tuple[str, ...] = ()
    boundaries: tuple[str, ...] = ()
    """Flags that end an episode in a flat file, beside terminations."""
    success: tuple[str, ...] = ()
    required: tuple[tuple[str, ...], ...] = ()
    """The arrays that must exist, beside observations and actions."""
    is_flat: bool = False
    terminations_end: bool = False
    """Whether any step that is flagged as terminated ends an episode, and not only a last one."""
    has_final_obs: bool = False
    obs_after_action: bool = False
    jpeg: Jpeg = None


# These writers differ only in what they leave out.
UNDER_DATA = FileLayout(
    "robomimic, MimicGen, Isaac Lab or keyed actions",
    next_obs=("next_obs",),
    actions=("actions", "action"),
    rewards=("rewards", "reward"),
    terminated=("dones",),
    success=("dones",),
)
LIBERO = replace(UNDER_DATA, name="LIBERO", obs_after_action=True)
MANISKILL = FileLayout(
    "ManiSkill",
    terminated=("terminated",),
    success=("success",),
    required=(("terminated", "success"),),
    has_final_obs=True,
)
MINARI = FileLayout(
    "Minari",
    obs=("observations",),
    terminated=("terminations",),
    success=("infos/success", "infos/is_success"),
    required=(("terminations",), ("rewards",)),
    has_final_obs=True,
    jpeg="pillow",
)
D4RL = FileLayout(
    "D4RL",
    obs=("observations",),
    next_obs=("next_observations",),
    terminated=("terminals",),
    boundaries=("timeouts",),
    required=(("rewards",),),
    is_flat=True,
    terminations_end=True,
)
D3RLPY = replace(D4RL, name="d3rlpy", boundaries=("episode_terminals",), terminations_end=False)
ALOHA = FileLayout("ALOHA", obs=("observations",), actions=("action",), jpeg="opencv")


class ReadOptions(NamedTuple):
    """The arguments of `DemoBuffer` that choose what is read."""

    obs_keys: Keys
    action_keys: Keys
    success_only: bool
    split: str | None
    max_episode_steps: int | None
    obs_after_action: bool | None


@dataclass(frozen=True)
class Segment:
    """Steps that lie one after another in a file: an episode, or all of a flat file."""

    layout: FileLayout
    episode: str | None
    """The name of its group; None if that is the file's root."""
    steps: int
    obs: Batch
    """`Source`s, nested as the samples will be. So are the next two."""
    next_obs: Batch | None
    action: Batch
    joins_action: bool
    rewards: Source | None
    terminated: Source | None
    boundaries: Source | None
    success: bool | None
    obs_after_action: bool

    @property
    def hides_time_limits(self) -> bool:
        """Whether nothing in a flat file shows where time ran out."""
        return self.layout.is_flat and self.boundaries is None and self.next_obs is None

    def schemas(self) -> tuple[Schema, Schema]:
        """Return the schemas of the observations and the actions."""
        if not self.joins_action:
            return _schema(self.obs), _schema(self.action)
        width = sum(math.prod(part.shape) for part in self.action)
        dtype = np.result_type(*(part.dtype for part in self.action))
        return _schema(self.obs), Schema(None, {"": Spec((width,), dtype.name)})


def _schema(sources: Batch) -> Schema:
    specs = {path: Spec(s.shape, s.dtype.name) for path, s in tree.flatten(sources).items()}
    return Schema(tree.nesting_of(sources), specs)


def find_episodes(root: Any, split: str | None) -> tuple[FileLayout, Any, list[Any]]:
    """Return a file's layout, the group that holds its episodes, and their names.

    A file whose arrays lie in its root has the one name None.
    """
    names: list[Any] = in_natural_order(root)
    if is_group(data := child(root, "data")):
        layout = LIBERO if "bddl_file_name" in data.attrs else UNDER_DATA
        parent, names = data, in_natural_order(data)
    elif numbered := [name for name in names if re.fullmatch(r"(traj|episode)_\d+", name)]:
        layout = MANISKILL if numbered[0].startswith("traj") else MINARI
        parent, names = root, numbered
    elif {"observations", "actions", "terminals"} <= {*names}:
        layout, parent, names = D3RLPY if "episode_terminals" in names else D4RL, root, [None]
    elif "action" in names and is_group(child(root, "observations")):
        layout, parent, names = ALOHA, root, [None]
    elif not names:
        layout, parent = MINARI, root
    else:
        raise ValueError(
            "no known layout: expected /data/<demo>, /traj_N, /episode_N, flat observations, "
            "actions, rewards and terminals, or one episode's action and observations/<key>; "
            f"the keys are {list_keys(names)}"
        )
    if split is not None and names:
        names = _in_split(root, names, split)
    return layout, parent, names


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


def group_of(parent: Any, episode: str | None) -> Any:
    group = parent if episode is None else need(parent, episode)
    if not is_group(group):
        raise ValueError("expected a group of arrays, found one array")
    return group


def is_blank(layout: FileLayout, group: Any) -> bool:
    """Return whether an episode was begun and never got a step."""
    return group.attrs.get("num_samples") == 0 and not any(name in group for name in layout.actions)


def describe(
    layout: FileLayout, group: Any, episode: str | None, options: ReadOptions, success: bool | None
) -> Segment | None:
    """Check an episode's declared shapes. Return None if it has no steps."""

    def sources(names: tuple[str, ...], keys: Keys) -> Batch:
        return choose(need(group, *names), keys, layout.jpeg)

    def scalars(names: tuple[str, ...]) -> Source | None:
        node = first_of(group, names)
        return None if node is None else Source.of_scalars(node)

    if isinstance(options.action_keys, tuple):
        parts = tuple(sources(layout.actions, key) for key in options.action_keys)
        action = tuple(tree.flatten(parts).values())
    else:
        action = sources(layout.actions, options.action_keys)
    first = next(iter(tree.flatten(action).values()))
    declared = group.attrs.get("num_samples")
    if declared is not None and declared != first.length:
        raise ValueError(f"num_samples is {declared}, but {first.name!r} has {first.length} steps")
    if not first.length:
        return None

    obs = _observations(layout, group, options.obs_keys)
    has_next = obs is not group and first_of(group, layout.next_obs) is not None
    shows_before = has_next or layout.has_final_obs
    if options.obs_after_action and shows_before:
        raise ValueError(
            "obs_after_action=True, but the file has the observations both before and after "
            "each action: leave the option out"
        )
    after = (
        layout.obs_after_action if options.obs_after_action is None else options.obs_after_action
    )
    segment = Segment(
        layout=layout,
        episode=episode,
        steps=first.length,
        obs=choose(obs, options.obs_keys, layout.jpeg),
        next_obs=sources(layout.next_obs, options.obs_keys) if has_next else None,
        action=action,
        joins_action=isinstance(options.action_keys, tuple),
        rewards=scalars(layout.rewards),
        terminated=scalars(layout.terminated),
        boundaries=scalars(layout.boundaries),
        success=success,
        obs_after_action=after and not shows_before,
    )
    for names in layout.required:
        need(group, *names)
    _check_lengths(segment, first)
    return segment


def _observations(layout: FileLayout, group: Any, keys: Keys) -> Any:
    """Return what `obs_keys` chooses from: in a demo without observations, the demo itself."""
    node = first_of(group, layout.obs)
    if node is not None and not (is_group(node) and not len(node)):
        return node
    if keys is not None:
        return group
    if states := [name for name in ("states", "env_states") if name in group]:
        raise ValueError(
            f"it was recorded without {layout.obs[0]!r}; obs_keys={states[0]!r} takes the "
            f"simulator's states in their place. The keys are {list_keys(group)}"
        )
    return need(group, *layout.obs)


def _check_lengths(segment: Segment, actions: Source) -> None:
    scalars = segment.rewards, segment.terminated, segment.boundaries
    for sources, length in (
        (segment.obs, segment.steps + segment.layout.has_final_obs),
        ((segment.action, segment.next_obs, *scalars), segment.steps),
    ):
        for source in tree.flatten(sources).values():
            if source is not None and source.length != length:
                raise ValueError(
                    f"unequal lengths: {source.name!r} has {source.length} entries, but the "
                    f"{segment.steps} steps of {actions.name!r} need {length}"
                )
    if segment.next_obs is not None and (
        fault := _schema(segment.obs).difference(_schema(segment.next_obs))
    ):
        raise ValueError(f"the next observation {fault} as the observation has")
