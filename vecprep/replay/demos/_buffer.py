"""Demonstrations from HDF5 files, sampled like live replay."""

import os
import warnings
import zlib
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, TypedDict, Unpack, overload

import numpy as np
from numpy.typing import NDArray

from vecprep._batch import tree
from vecprep._batch.backend import to_numpy
from vecprep._batch.checks import check_bool, check_int, require
from vecprep._batch.stateful import Commit, State
from vecprep._batch.types import Device, FilePath, Tensor
from vecprep._ops import ring
from vecprep.pickles import Pickled
from vecprep.replay._rings import Rings
from vecprep.replay._samples import KindT
from vecprep.replay._store import Schema, Store
from vecprep.replay._transitions import TransitionBuffer
from vecprep.replay.demos import _formats, _hdf5
from vecprep.replay.demos._entries import Keys
from vecprep.replay.demos._formats import Choice, Stretch
from vecprep.replay.demos._loader import Loader

_PROGRESS_DELAY = 2.0  # seconds


class _Options(TypedDict, total=False):
    obs_keys: str | Iterable[str] | None
    action_keys: str | Iterable[str] | None
    success_only: bool
    split: str | None
    n_step: int
    gamma: float
    seed: int | None
    max_bytes: int | None
    progress: bool


class DemoBuffer(TransitionBuffer[KindT], Pickled):
    """Demonstrations read from HDF5 files into memory, with the `sample` of a `ReplayBuffer`.

    It recognises the files of robomimic (MimicGen, LIBERO), Isaac Lab, ManiSkill, Minari and D4RL,
    and files with keyed actions. No file stays open, so it can go to worker processes.

    Args:
        paths: A file or a Minari dataset's folder, or several.
        obs_keys: Paths such as `"robot/joints"`. A string gives that entry itself; a list keeps
            the nesting. None takes all.
        action_keys: A list joins those parts into one vector, in the order given. A string gives
            that entry itself. None takes the actions as they are, nested or not.
        success_only: Keep only the demos that end in success.
        split: Keep only the demos that `/mask/<split>` lists.
        n_step: The most steps that a sampled window spans.
        gamma: The discount, which may be set later.
        device: None stores and returns arrays; a torch device, tensors there.
        seed: Repeats the samples.
        max_bytes: Refuse data that would take more. The available memory is always a limit.
        progress: Show a progress bar on stderr once loading has taken two seconds.

    Examples:
        >>> import h5py, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     with h5py.File(f"{folder}/demos.hdf5", "w") as file:
        ...         file["data/demo_0/obs/joints"] = np.zeros((5, 7), np.float32)
        ...         file["data/demo_0/actions"] = np.zeros((5, 2), np.float32)
        ...         file["data/demo_0/rewards"] = file["data/demo_0/dones"] = [0, 0, 0, 0, 1]
        ...     demos = DemoBuffer(f"{folder}/demos.hdf5", obs_keys="joints", n_step=3)
        >>> len(demos), demos.sample(8)["obs"].shape
        (5, (8, 7))
    """

    @overload
    def __init__(
        self: "DemoBuffer[NDArray[Any]]", paths: FilePath | Iterable[FilePath], *,
        device: None = None, **options: Unpack[_Options],
    ) -> None: ...  # fmt: skip
    @overload
    def __init__(
        self: "DemoBuffer[Tensor]", paths: FilePath | Iterable[FilePath], *,
        device: Device, **options: Unpack[_Options],
    ) -> None: ...  # fmt: skip
    def __init__(
        self,
        paths: FilePath | Iterable[FilePath],
        *,
        obs_keys: str | Iterable[str] | None = None,
        action_keys: str | Iterable[str] | None = None,
        success_only: bool = False,
        split: str | None = None,
        n_step: int = 1,
        gamma: float = 0.99,
        device: Device | None = None,
        seed: int | None = None,
        max_bytes: int | None = None,
        progress: bool = True,
    ) -> None:
        super().__init__(n_step, gamma, device, seed)
        if split is not None and not isinstance(split, str):
            raise TypeError(f"split must be a string or None, got {split!r}")
        choice = Choice(
            _check_keys(obs_keys, "obs_keys"),
            _check_keys(action_keys, "action_keys"),
            check_bool("success_only", success_only),
            split,
        )
        max_bytes = None if max_bytes is None else check_int("max_bytes", max_bytes, 0)
        with _progress_bar(check_bool("progress", progress)) as bar:
            files = _scan(_find_files(paths), choice, bar)
            loader = _load(files, max_bytes, bar)
        _warn_of_guesses(files, loader)
        loader.observations.resize(loader.slots)
        loader.actions.resize(loader.steps)
        self._take(loader.table[: loader.steps], loader.observations, loader.actions)

    def _take(self, table: np.ndarray, observations: Store, actions: Store) -> None:
        breaks = np.flatnonzero(table[:, ring.FLAGS] != ring.CONTINUED)
        self._longest = int(np.diff(breaks, prepend=-1).max())
        self._num_episodes = int(np.count_nonzero(table[breaks, ring.FLAGS]))
        self._fingerprint = zlib.crc32(table.data)
        self._rings = Rings.of_run(table, observations, actions, self._device)

    @property
    def num_episodes(self) -> int:
        """How many demos gave at least one transition."""
        return self._num_episodes

    def _get_state(self) -> State:
        return {**super()._get_state(), "transitions": len(self), "fingerprint": self._fingerprint}

    def _prepare_load(self, state: State) -> Commit:
        if (state["transitions"], state["fingerprint"]) != (len(self), self._fingerprint):
            raise ValueError(
                f"the state was saved with other demonstrations ({state['transitions']} "
                f"transitions; these have {len(self)}): pass the same files and filters"
            )
        return super()._prepare_load(state)

    def _settings(self) -> dict[str, Any]:
        seed = 0 if self._draws.is_seeded else None
        return {"n_step": self._n_step, "gamma": self._gamma, "device": self._device, "seed": seed}

    def _construct(self, settings: dict[str, Any]) -> None:
        TransitionBuffer.__init__(self, **settings)
        vars(self).update(dict.fromkeys(("_rings", "_longest", "_num_episodes", "_fingerprint")))

    def _contents(self) -> Any:
        return _contents(self._rings.records, self._rings.stores, self._draws.place)

    def _fill(self, contents: Any) -> None:
        table, saved, self._draws.place = contents
        stores = [Store.from_state("data", state, (1, rows), rows, None) for state, rows in saved]
        self._take(np.require(table, requirements="CW"), *stores)

    def _upgrade(self, attributes: dict[str, Any]) -> tuple[dict[str, Any], Any]:
        settings = {name: attributes.pop(f"_{name}") for name in ("n_step", "gamma", "device")}
        settings["seed"] = 0 if attributes.pop("_is_seeded") else None
        table, stores, *place = map(attributes.pop, ("_table", "_stores", "_draw", "_process"))
        for name in ("window", "probe", "cursors", "slots"):
            del attributes[f"_{name}"]
        return settings, _contents(table, stores, place)


def _contents(records: Any, stores: Iterable[Store], place: Any) -> Any:
    sized = [(store, len(next(iter(store.columns.values())).data)) for store in stores]
    return to_numpy(records)[0], [(s.get_state((1, rows), rows), rows) for s, rows in sized], place


def _check_keys(keys: Any, name: str) -> Keys:
    checked = tree.check_keys(keys, name)
    return checked[0] if checked and isinstance(keys, str | int) else checked


def _find_files(paths: Any) -> list[Path]:
    several = isinstance(paths, Iterable) and not isinstance(paths, str)
    listed = list(paths) if several else [paths]
    if not all(isinstance(path, str | os.PathLike) for path in listed):
        raise TypeError(f"paths must be a path or a list of paths, got {paths!r}")
    if not listed:
        raise ValueError("paths must name at least one file, got none")
    return [_hdf5.find_file(Path(path).expanduser()) for path in listed]


@contextmanager
def _progress_bar(shown: bool) -> Iterator[Any]:
    options = {"desc": "Loading demos", "unit": " steps", "unit_scale": True, "leave": False}
    with require("tqdm", "demos").tqdm(delay=_PROGRESS_DELAY, disable=not shown, **options) as bar:
        yield bar


def _in_episode(episode: str | None) -> AbstractContextManager[None]:
    return nullcontext() if episode is None else _hdf5.blaming(f"episode {episode!r}")


def _scan(files: list[Path], choice: Choice, bar: Any) -> list[tuple[Path, list[Stretch]]]:
    """List each file's chosen stretches, by their declared shapes."""
    scanned = []
    for file in files:
        stretches: list[Stretch] = []
        with _hdf5.opened(file) as root:
            form, parent, episodes = _formats.find_episodes(root, choice.split)
            for episode in episodes:
                with _in_episode(episode):
                    if stretch := _formats.describe(form, parent, episode, choice):
                        stretches.append(stretch)
                bar.update(0)
            lacking = [stretch.episode for stretch in stretches if stretch.rewards is None]
            if 0 < len(lacking) < len(stretches):
                raise ValueError(f"episode {lacking[0]!r}: no rewards, though the others have them")
        scanned.append((file, stretches))
    if not any(stretches for _, stretches in scanned):
        filters = [f"split={choice.split!r}"] * (choice.split is not None)
        filters += ["success_only=True"] * choice.success_only
        left = f" left with {' and '.join(filters)}" if filters else ""
        raise ValueError(f"no demos{left} in {', '.join(map(str, files))}")
    return scanned


def _common_schemas(files: list[tuple[Path, list[Stretch]]]) -> tuple[Schema, Schema]:
    (first_file, first), *others = (
        (file, stretch) for file, stretches in files for stretch in stretches
    )
    origin = f"{first_file}" + (f", episode {first.episode!r}" if first.episode else "")
    schemas = list(first.schemas())
    for file, stretch in others:
        with _hdf5.blaming(file), _in_episode(stretch.episode):
            for index, schema in enumerate(stretch.schemas()):
                if fault := schemas[index].difference(schema):
                    raise ValueError(f"{('obs', 'action')[index]} {fault} as in {origin}")
                schemas[index] = schemas[index].widened(schema)
    return schemas[0], schemas[1]


def _load(files: list[tuple[Path, list[Stretch]]], max_bytes: int | None, bar: Any) -> Loader:
    names = ", ".join(str(file) for file, _ in files)
    stretches = [stretch for _, stretches in files for stretch in stretches]
    loader = Loader(names, stretches, _common_schemas(files), max_bytes)
    bar.total = sum(stretch.steps for stretch in stretches)
    for file, stretches in files:
        with _hdf5.opened(file) as root:
            for stretch in stretches:
                with _in_episode(stretch.episode):
                    loader.read(root, stretch, bar.update)
    if not loader.steps:
        raise ValueError(
            f"no transitions in {names}: each demo is one step with no next observation"
        )
    return loader


def _warn_of_guesses(files: list[tuple[Path, list[Stretch]]], loader: Loader) -> None:
    sparse = [
        (file, stretch)
        for file, stretches in files
        for stretch in stretches
        if stretch.rewards is None
    ]
    if sparse:
        warnings.warn(
            f"no rewards in {', '.join(dict.fromkeys(str(file) for file, _ in sparse))}: using a "
            "sparse reward of 1 on the last step of each successful demo "
            f"({sum(bool(stretch.success) for _, stretch in sparse)} of {len(sparse)})",
            stacklevel=3,
        )
    if loader.gaps:
        warnings.warn(
            f"in {loader.gaps} steps of the demos, next_obs is not the following obs: both are "
            "kept, and n-step windows end there",
            stacklevel=3,
        )
