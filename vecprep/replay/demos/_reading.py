"""Going through the files: first their declared shapes, then their arrays."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from vecprep._arrays.checks import listing
from vecprep.replay._storage.store import Schema
from vecprep.replay.demos import _formats, _hdf5
from vecprep.replay.demos._formats import ReadOptions, Segment
from vecprep.replay.demos._loader import Loader
from vecprep.replay.demos._success import Outcomes

VERSION = 3
"""Goes up when a file gives other transitions than before, since states hold their checksum."""

_MAX_KEYS = 200  # in a summary


class Reader:
    """Reads the segments that the options select in some files.

    Attributes:
        corrected: The last `VERSION` that made other transitions of these files, or 0 if none did.
    """

    def __init__(self, files: list[Path], options: ReadOptions, bar: Any) -> None:
        self._options, self._bar, self.corrected = options, bar, 0
        self._files = [(file, self._scan(file)) for file in files]
        self._all = [(file, segment) for file, segments in self._files for segment in segments]
        if not self._all:
            filters = [f"split={options.split!r}"] * (options.split is not None)
            filters += ["success_only=True"] * options.success_only
            left = f" left with {' and '.join(filters)}" if filters else ""
            raise ValueError(f"no demos{left} in {_name(files)}")
        if endless := [file for file, segment in self._all if segment.hides_time_limits]:
            self.corrected = 2
            if options.max_episode_steps is None:
                raise ValueError(
                    f"no timeouts or next_observations in {_name(endless)}, so an episode that ran "
                    "out of time would run on into the next: pass the env's time limit as "
                    "max_episode_steps, or for an env without one, a number that no episode reaches"
                )
        if any(each.layout is _formats.D3RLPY or each.obs_after_action for _, each in self._all):
            self.corrected = max(self.corrected, 1)

    def _scan(self, file: Path) -> list[Segment]:
        segments = []
        with _hdf5.opened(file) as root:
            layout, parent, episodes = _formats.find_episodes(root, self._options.split)
            outcomes = Outcomes(layout, parent)
            for episode in episodes:
                self._bar.update(0)
                with _in_episode(episode):
                    group = _formats.group_of(parent, episode)
                    if _formats.is_blank(layout, group):
                        continue
                    success = outcomes.recorded(group)
                    if self._options.success_only and not outcomes.certain(group):
                        self.corrected = max(self.corrected, bool(success))
                    elif segment := _formats.describe(
                        layout, group, episode, self._options, success
                    ):
                        if outcomes.ran_out_of_time(group):
                            segment = replace(segment, terminated=None, success=False)
                            self.corrected = 2
                        segments.append(segment)
            lacking = [segment.episode for segment in segments if segment.rewards is None]
            if 0 < len(lacking) < len(segments):
                raise ValueError(f"episode {lacking[0]!r}: no rewards, though the others have them")
        return segments

    def _common_schemas(self) -> tuple[Schema, Schema]:
        (first_file, first), *others = self._all
        origin = f"{first_file}" + (f", episode {first.episode!r}" if first.episode else "")
        schemas = list(first.schemas())
        for file, segment in others:
            with _hdf5.located_in(file), _in_episode(segment.episode):
                for index, schema in enumerate(segment.schemas()):
                    if fault := schemas[index].difference(schema):
                        raise ValueError(f"{('obs', 'action')[index]} {fault} as in {origin}")
                    schemas[index] = schemas[index].widened(schema)
        return schemas[0], schemas[1]

    def load(self, max_bytes: int | None) -> Loader:
        names, chosen = _name(file for file, _ in self._files), [each for _, each in self._all]
        loader = Loader(names, chosen, self._common_schemas(), max_bytes)
        time_limit = self._options.max_episode_steps
        self._bar.total = sum(segment.steps for segment in chosen)
        for file, segments in self._files:
            with _hdf5.opened(file) as root:
                for segment in segments:
                    with _in_episode(segment.episode):
                        loader.read(root, segment, time_limit, self._bar.update)
        if not loader.steps:
            raise ValueError(
                f"no transitions in {names}: each demo is one step with no next observation"
            )
        return loader

    def guesses(self, loader: Loader) -> Iterator[str]:
        """Yield one warning for each kind of guess that the transitions rest on."""
        if sparse := [(file, each.success) for file, each in self._all if each.rewards is None]:
            successes = [success for _, success in sparse]
            yield f"no rewards in {_name(file for file, _ in sparse)}" + (
                ", and no record of success: every reward is 0, and every demo ends truncated"
                if set(successes) == {None}
                else ": using a sparse reward of 1 on the last step of each successful demo "
                f"({successes.count(True)} of {len(successes)})"
            )
        if loader.gaps:
            yield (
                f"in {loader.gaps} steps of the demos, next_obs is not the following obs: both are "
                "kept, and n-step windows end there"
            )


def _in_episode(episode: str | None) -> AbstractContextManager[None]:
    return nullcontext() if episode is None else _hdf5.located_in(f"episode {episode!r}")


def _name(files: Iterable[Path]) -> str:
    return listing(dict.fromkeys(files), 5, str)


def summarize_file(file: Path) -> dict[str, Any]:
    """Return what `vecprep inspect` lists: a file's layout, episodes, splits and arrays."""
    with _hdf5.opened(file) as root:
        layout, parent, episodes = _formats.find_episodes(root, None)
        groups = (_formats.group_of(parent, episode) for episode in episodes)
        first = next((group for group in groups if not _formats.is_blank(layout, group)), None)
        arrays = () if first is None else islice(_hdf5.arrays_in(first), _MAX_KEYS)
        masks = _hdf5.child(root, "mask")
        return {
            "layout": layout.name,
            "episodes": None if layout.is_flat else len(episodes),
            "splits": _hdf5.in_natural_order(masks) if _hdf5.is_group(masks) else [],
            "keys": {
                path: {"shape": list(getattr(node, "shape", None) or ()), "dtype": str(node.dtype)}
                for path, node in arrays
            },
        }
