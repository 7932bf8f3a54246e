"""Demonstrations from HDF5 files or from memory, sampled like live replay."""

import os
import warnings
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypedDict, Unpack, overload

import numpy as np
from numpy.typing import NDArray

from vecprep._arrays import tree
from vecprep._arrays.backend import to_numpy
from vecprep._arrays.checks import check_bool, check_int, require
from vecprep._arrays.types import Device, FilePath, Tensor
from vecprep._core.settings import refused
from vecprep._ops import ring
from vecprep._persistence.interrupts import Commit
from vecprep._persistence.saved import State
from vecprep.replay._samples import KindT
from vecprep.replay._storage.rings import Rings
from vecprep.replay._storage.store import Store
from vecprep.replay._transitions import TransitionBuffer
from vecprep.replay.demos import _hdf5
from vecprep.replay.demos._episodes import store_episodes
from vecprep.replay.demos._formats import ReadOptions
from vecprep.replay.demos._reading import VERSION, Reader

_PROGRESS_DELAY = 2.0  # seconds


class _Options(TypedDict, total=False):
    obs_keys: str | Iterable[str] | None
    action_keys: str | Iterable[str] | None
    success_only: bool
    split: str | None
    max_episode_steps: int | None
    obs_after_action: bool | None
    n_step: int
    gamma: float
    seed: int | None
    max_bytes: int | None
    progress: bool


class DemoBuffer(TransitionBuffer[KindT]):
    """Demonstrations read from HDF5 files into memory, with the `sample` of a `ReplayBuffer`.

    It recognises the files of robomimic (MimicGen, LIBERO), Isaac Lab, ManiSkill, Minari, D4RL,
    d3rlpy 1 and ALOHA, and files with keyed actions. No file stays open, so it can go to worker
    processes.

    Args:
        paths: A file, a Minari dataset's folder or a folder of ALOHA's episodes, or several.
        obs_keys: Paths such as `"robot/joints"`. A string gives that entry itself; a list keeps
            the nesting. None takes all. In demos without observations they name other
            entries, such as `"states"`.
        action_keys: A list joins those parts into one vector, in the order given. A string gives
            that entry itself. None takes the actions as they are, nested or not.
        success_only: Keep only the demos that end in success.
        split: Keep only the demos that `/mask/<split>` lists.
        max_episode_steps: The env's time limit, for flat files that do not show where time ran out.
        obs_after_action: Whether `obs[t]` was recorded after `action[t]`, and so goes with step
            t + 1. None means True for LIBERO's files and False for others.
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
        max_episode_steps: int | None = None,
        obs_after_action: bool | None = None,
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
        if max_episode_steps is not None:
            max_episode_steps = check_int("max_episode_steps", max_episode_steps, 1)
        if obs_after_action is not None:
            obs_after_action = check_bool("obs_after_action", obs_after_action)
        options = ReadOptions(
            _check_keys(obs_keys, "obs_keys"),
            _check_keys(action_keys, "action_keys"),
            check_bool("success_only", success_only),
            split,
            max_episode_steps,
            obs_after_action,
        )
        max_bytes = None if max_bytes is None else check_int("max_bytes", max_bytes, 0)
        with _progress_bar(check_bool("progress", progress)) as bar:
            reader = Reader(_find_files(paths), options, bar)
            loader = reader.load(max_bytes)
        for guess in reader.guesses(loader):
            warnings.warn(guess, stacklevel=2)
        self._corrected = reader.corrected
        loader.observations.resize(loader.slots)
        loader.actions.resize(loader.steps)
        self._take(loader.records[: loader.steps], loader.observations, loader.actions)

    @classmethod
    def from_episodes(
        cls, episodes: Iterable[Mapping[str, Any]], *, n_step: int = 1, gamma: float = 0.99,
        device: Device | None = None, seed: int | None = None,
    ) -> "DemoBuffer[Any]":  # fmt: skip
        """Make a buffer from episodes in memory, for formats that it cannot read itself.

        Args:
            episodes: For each episode of T steps, a dict of arrays or tensors: `obs` [T + 1, ...]
                and `action` [T, ...], nested or not; `reward` [T]; and `terminated`, [T] or one
                flag for the last step. An episode that is not terminated ends truncated.
            n_step: The most steps that a sampled window spans.
            gamma: The discount, which may be set later.
            device: None stores and returns arrays; a torch device, tensors there.
            seed: Repeats the samples.

        Examples:
            >>> episode = {"obs": [0, 1, 2], "action": [5, 6], "reward": [0, 1], "terminated": True}
            >>> DemoBuffer.from_episodes([episode]).sample_sequences(1, 2)["obs"].shape
            (1, 2)
        """
        demos = cls.__new__(cls)
        demos._construct({"n_step": n_step, "gamma": gamma, "device": device, "seed": seed})  # noqa: SLF001
        demos._take(*store_episodes(episodes))  # noqa: SLF001
        return demos

    def _take(self, records: np.ndarray, observations: Store, actions: Store) -> None:
        breaks = np.flatnonzero(records[:, ring.FLAGS] != ring.CONTINUED)
        self._longest = int(np.diff(breaks, prepend=-1).max())
        self._num_episodes = int(np.count_nonzero(records[breaks, ring.FLAGS]))
        self._fingerprint = zlib.crc32(records.data)
        self._core.rings = Rings.of_demos(records, observations, actions, self._device)

    @property
    def num_episodes(self) -> int:
        """How many demos gave at least one transition."""
        return self._num_episodes

    def _get_state(self) -> State:
        demos = {"transitions": len(self), "fingerprint": self._fingerprint, "reader": VERSION}
        return {**super()._get_state(), **demos}

    def _prepare_load(self, state: State) -> Commit:
        if (state["transitions"], state["fingerprint"]) != (len(self), self._fingerprint):
            raise ValueError(
                f"the state was saved with other demonstrations ({state['transitions']} "
                f"transitions; these have {len(self)}): pass the same files and filters"
            )
        return super()._prepare_load(state)

    def _settings(self) -> dict[str, Any]:
        return {**super()._settings(), "corrected": self._corrected}

    def _construct(self, settings: dict[str, Any]) -> None:
        sampling = dict(settings)
        self._corrected = sampling.pop("corrected", 0)
        TransitionBuffer.__init__(self, **sampling)
        vars(self).update(dict.fromkeys(("_longest", "_num_episodes", "_fingerprint")))

    def _contents(self) -> Any:
        rings, generator = self._core.rings, self._generator
        saved = [
            (store.get_state((1, store.rows), store.rows), store.rows) for store in rings.stores
        ]
        return to_numpy(rings.records)[0], saved, (generator.state, generator.pid)

    def _fill(self, contents: Any) -> None:
        records, saved, (self._generator.state, self._generator.pid) = contents
        loads = [Store.prepare_load("data", state, (1, rows), rows, None) for state, rows in saved]
        for _, fill in loads:
            fill()
        self._take(np.require(records, requirements=["C", "W"]), *(store for store, _ in loads))


for _name in ("paths", *ReadOptions._fields, "max_bytes", "progress"):
    _advice = "the files are read only once, so pass it to a new DemoBuffer"
    setattr(DemoBuffer, _name, refused(_name, _advice))


def _check_keys(keys: Any, name: str) -> _hdf5.Keys:
    checked = tree.check_keys(keys, name)
    return checked[0] if checked and isinstance(keys, str | int) else checked


def _find_files(paths: Any) -> list[Path]:
    several = isinstance(paths, Iterable) and not isinstance(paths, str)
    listed = list(paths) if several else [paths]
    if not all(isinstance(path, str | os.PathLike) for path in listed):
        raise TypeError(f"paths must be a path or a list of paths, got {paths!r}")
    if not listed:
        raise ValueError("paths must name at least one file, got none")
    return [file for path in listed for file in _hdf5.find_files(Path(path).expanduser())]


def _progress_bar(shown: bool) -> Any:
    options = {"desc": "Loading demos", "unit": " steps", "unit_scale": True, "leave": False}
    return require("tqdm", "demos").tqdm(delay=_PROGRESS_DELAY, disable=not shown, **options)
