"""Episodes that are in memory already, put into the layout of `ring` as one env."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from vecprep._arrays import tree
from vecprep._arrays.backend import to_numpy
from vecprep._arrays.checks import check_numbers, leaves_of, listing
from vecprep._ops import ring
from vecprep.replay._storage.memory import check_fits
from vecprep.replay._storage.store import Schema, Store

_KEYS = ("obs", "action", "reward", "terminated")


def store_episodes(episodes: Iterable[Mapping[str, Any]]) -> tuple[np.ndarray, Store, Store]:
    """Check and copy episodes. Return their records, observations and actions."""
    if isinstance(episodes, Mapping) or not isinstance(episodes, Iterable):
        raise TypeError(f"episodes must be a list of dicts, got one {type(episodes).__name__}")
    kept, schemas, slots = [], dict[str, Schema](), 0
    for number, episode in enumerate(episodes):
        if not len(records := _records(f"episode {number}", episode)):
            continue
        leaves = []
        for key, rows in (("obs", len(records) + 1), ("action", len(records))):
            leaves.append(_rows(name := f"episode {number}: {key}", episode[key], rows))
            schema = Schema.of(name, episode[key], (rows,), None)
            if fault := schemas.setdefault(key, schema).difference(schema):
                raise ValueError(f"{name} {fault} as in the episodes before it")
            schemas[key] = schemas[key].widened(schema)
        records[:, ring.SLOT] += slots
        slots += len(records) + 1
        kept.append((records, leaves))
    if not 0 < slots <= ring.MAX_CAPACITY:
        raise ValueError(f"episodes must hold from 1 to {ring.MAX_CAPACITY:,} steps in all")
    records = np.concatenate([own for own, _ in kept])
    sizes = [(schemas["obs"], slots), (schemas["action"], len(records))]
    check_fits("copying the episodes", sum(s.nbytes * n for s, n in sizes), "pass fewer")
    stores, ends = [Store.empty(*size, None) for size in sizes], [slots, len(records)]
    while kept:  # so that what a generator gave is freed as the stores fill
        for which, given in enumerate(kept.pop()[1]):
            for path, leaf in given.items():
                start = ends[which] - len(leaf)
                stores[which].columns[path].values[start : ends[which]] = to_numpy(leaf)
            ends[which] = start
    return records, stores[0], stores[1]


def _rows(name: str, batch: Any, rows: int) -> dict[str, Any]:
    leaves = leaves_of(name, batch, ())
    for path, leaf in leaves.items():
        if leaf.shape[:1] != (rows,):
            raise ValueError(
                f"{name}{tree.where(path)} has shape {tuple(leaf.shape)}, and needs {rows} rows: "
                "with T rewards, give T actions, T flags, and T + 1 observations with the final one"
            )
    return leaves


def _records(name: str, episode: Any) -> np.ndarray:
    """Return the records of one episode, with slots from 0."""
    if not isinstance(episode, Mapping):
        raise TypeError(f"{name} must be a dict of {listing(_KEYS)}, got {type(episode).__name__}")
    if missing := [key for key in _KEYS if key not in episode]:
        raise ValueError(f"{name} needs {listing(missing)} too; it has {listing(episode)}")
    reward = to_numpy(check_numbers(f"{name}: reward", episode["reward"]))
    if not reward.ndim or reward.size != len(reward):
        raise ValueError(f"{name}: reward must be one number a step, got shape {reward.shape}")
    if (bad := ring.non_finite_rewards(reward := reward.ravel())).any():
        raise ValueError(f"{name}: the reward of step {bad.argmax()} must be finite in float32")
    ends = {}
    for key in ("terminated", "truncated"):
        flags = to_numpy(check_numbers(f"{name}: {key}", episode.get(key, False)))
        if flags.ndim and _rows(f"{name}: {key}", flags, len(reward))[""][:-1].any():
            raise ValueError(f"{name} is {key} before its last step: split it, or clear that flag")
        ends[key] = flags.any()
    records = np.full((len(reward), ring.FIELDS), ring.CONTINUED, np.int32)
    records[:, ring.SLOT] = np.arange(len(reward))
    records[:, ring.REWARD] = reward.astype(np.float32).view(np.int32)
    records[-1:, ring.FLAGS] = ring.TERMINATED if ends["terminated"] else ring.TRUNCATED
    return records
