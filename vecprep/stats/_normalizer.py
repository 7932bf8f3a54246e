"""Normalising observations, plain or nested."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, Self, TypeAlias, TypedDict, get_args, overload

from numpy.typing import NDArray

from vecprep._arrays import nesting, tree
from vecprep._arrays.backend import Array, Batch, is_compiling
from vecprep._arrays.checks import check_bool, check_choice, check_int
from vecprep._arrays.out import check_outs
from vecprep._arrays.types import AnyBatch, ArrayLike, ArrayT, DType, Keys, Nest, NestT, Numbers
from vecprep._core.settings import FixedSetting
from vecprep._ops import implementation_for
from vecprep._ops.contract import Part
from vecprep._ops.table import WEIGHT
from vecprep._persistence.interrupts import Commit, all_of, run_atomically
from vecprep._persistence.pickling import Pickled
from vecprep._persistence.saved import State, check_same_settings, reporting_damage
from vecprep._persistence.stateful import Stateful, get_state, locked, prepare_load
from vecprep.stats import _outline
from vecprep.stats._entry import Entries, Entry, pick_features
from vecprep.stats._masks import masked_like
from vecprep.stats._outline import Outline
from vecprep.stats._report import Report, examine
from vecprep.stats._running import DecayPer, RunningMeanStd, check_saved_size
from vecprep.stats._scaling import EpsilonMode, Scaling
from vecprep.stats._step import BoundStep, run_jobs

Shape: TypeAlias = int | list[int] | Nest
OnNonfinite: TypeAlias = Literal["warn", "raise", "ignore"]


class OptionsButEpsilon(TypedDict, total=False):
    """The keyword arguments of `Normalizer`, for a class that names `epsilon` itself."""

    clip: float | None
    epsilon_mode: EpsilonMode
    center: bool
    channel_axis: int | None
    decay: float | None
    decay_per: DecayPer
    keys: Keys | None
    update_first: bool
    on_nonfinite: OnNonfinite
    dtype: DType | None


class NormalizerOptions(OptionsButEpsilon, total=False):
    """The keyword arguments of `Normalizer`."""

    epsilon: float


# Loading statistics under other values of these would change what a trained policy sees.
_DEFINING_SETTINGS = ("clip", "epsilon", "epsilon_mode", "center", "channel_axis")


class Normalizer(Stateful, Pickled):
    """Learns the mean and variance of batches, and normalises them.

        out = clip((x - mean) / sqrt(var + epsilon), -clip, clip)

    A batch is an array, a tensor on any device, or dicts and tuples of them, and comes back as the
    same kind. NaN and inf never enter the statistics; in the output NaN stays and inf is clipped.
    Nor do the masked values of a masked array, whose result has the same mask.

    Args:
        shape: The shape of one sample, or dicts and tuples of shapes. None takes it from the first
            batch, which then has one sample axis. Later batches may have any number.
        clip: The bound on the output, or None.
        epsilon: Keeps the denominator above 0.
        epsilon_mode: The denominator: `"var"` is `sqrt(var + epsilon)`, `"std"` is
            `std + epsilon`, and `"floor"` is `sqrt(max(var, epsilon))`.
        center: False only scales.
        channel_axis: Keeps one statistic a channel. It is counted on a batch with one sample axis:
            1 or -3 for channels first, -1 for channels last. Vectors in a nested batch keep one
            statistic an element.
        decay: See `RunningMeanStd`.
        decay_per: See `RunningMeanStd`.
        keys: The entries of a nested batch to normalise, such as `"robot/joints"`. The rest pass
            through untouched, and so does an entry named `action_mask` that is not listed here.
        update_first: False normalises a batch with the statistics from before it.
        on_nonfinite: What learning from NaN or inf does: `"warn"` once for each key, `"raise"`
            before anything changes, or `"ignore"`.
        dtype: The dtype of the output; None is float32.

    Examples:
        >>> import numpy as np
        >>> normalizer = Normalizer(keys="speed")
        >>> normalizer({"speed": np.array([10.0, 30.0]), "gear": np.array([1, 2])})
        {'speed': array([-1.,  1.], dtype=float32), 'gear': array([1, 2])}
        >>> normalizer.denormalize({"speed": np.array([0.5])})
        {'speed': array([25.], dtype=float32)}
    """

    epsilon = FixedSetting[Any]()
    decay = FixedSetting[Any]()
    decay_per = FixedSetting[Any]()
    dtype = FixedSetting[Any]()
    _step: BoundStep | None
    _entries: Entries
    _keys: tuple[str, ...] | None

    def __init__(
        self,
        shape: Shape | None = None,
        *,
        clip: float | None = 10.0,
        epsilon: float = 1e-8,
        epsilon_mode: EpsilonMode = "var",
        center: bool = True,
        channel_axis: int | None = None,
        decay: float | None = None,
        decay_per: DecayPer = "update",
        keys: Keys | None = None,
        update_first: bool = True,
        on_nonfinite: OnNonfinite = "warn",
        dtype: DType | None = None,
    ) -> None:
        self.scaling = Scaling(clip, epsilon, epsilon_mode, center, dtype)  # internal
        if channel_axis is not None and check_int("channel_axis", channel_axis) == 0:
            raise ValueError("channel_axis=0 is the sample axis; channels first is 1 or -3")
        self._channel_axis = None if channel_axis is None else int(channel_axis)
        checked = RunningMeanStd(decay=decay, decay_per=decay_per)
        self._decay = {"decay": checked.decay, "decay_per": decay_per}
        self._keys = tree.check_keys(keys)
        self._update_first = check_bool("update_first", update_first)
        self._on_nonfinite = check_choice("on_nonfinite", on_nonfinite, get_args(OnNonfinite))
        self._learns_unchecked = self._update_first and on_nonfinite != "raise"
        self._frozen = False
        self._hold(None, {}, self._keys)
        if shape is not None:
            self._build(_outline.from_shape(shape, self._keys))

    @overload
    def __call__(
        self, batch: ArrayT, mask: ArrayLike | None = None, out: ArrayT | None = None
    ) -> ArrayT: ...
    @overload
    def __call__(
        self, batch: Numbers, mask: ArrayLike | None = None, out: NDArray[Any] | None = None
    ) -> NDArray[Any]: ...
    @overload
    def __call__(
        self, batch: NestT, mask: ArrayLike | None = None, out: NestT | None = None
    ) -> NestT: ...
    def __call__(self, batch: Any, mask: Any = None, out: Any = None) -> Any:
        """Learn from a batch, or from where `mask` is True, and normalise all of it."""
        if mask is None and out is None and (step := self._step) and self._learns_unchecked:
            bound = step.run  # as in `run`, less a tenth of the time
            if (result := bound(batch, not self._frozen)) is not None:
                return result
        return self.run(batch, True, mask, out)

    @overload
    def normalize(self, batch: ArrayT, out: ArrayT | None = None) -> ArrayT: ...
    @overload
    def normalize(self, batch: Numbers, out: NDArray[Any] | None = None) -> NDArray[Any]: ...
    @overload
    def normalize(self, batch: NestT, out: NestT | None = None) -> NestT: ...
    def normalize(self, batch: Any, out: Any = None) -> Any:
        """Normalise a batch without learning from it."""
        return self.run(batch, False, None, out)

    @overload
    def denormalize(self, batch: ArrayT) -> ArrayT: ...
    @overload
    def denormalize(self, batch: Numbers) -> NDArray[Any]: ...
    @overload
    def denormalize(self, batch: NestT) -> NestT: ...
    def denormalize(self, batch: Any) -> Any:
        """Turn normalised values back, with no clipping."""
        _, entries, parts = self._check(batch, None, False)
        results = {path: entries[path].apply(x, inverse=True) for path, (x, _) in parts.items()}
        return _nest_like(batch, results)

    def update(self, batch: AnyBatch, mask: ArrayLike | None = None) -> None:
        """Learn from a batch, or from where `mask` is True."""
        outline, entries, parts = self._check(batch, mask, not self._frozen)
        if not self._frozen and self._is_first(parts):
            self._start(outline, entries, lambda: self._learn(parts))
        elif not self._frozen:
            self._learn(parts)

    def freeze(self, features: Any = None) -> None:
        """Stop learning, altogether or for some features. Several calls add up.

        Args:
            features: An index, slice or mask into the statistics; for a nested batch, a dict of
                those by key, where None stands for all features of that key.
        """
        if features is None:
            self._frozen = True
            return
        if not self._entries:
            raise ValueError("features can be frozen once the shape is known: pass shape= first")
        self._set_frozen(pick_features(self._entries, features), self._frozen)

    def unfreeze(self) -> None:
        """Learn all features again."""
        self._set_frozen([(entry, None) for entry in self._entries.values()], False)

    @property
    def frozen(self) -> bool:
        """Whether `freeze()` has stopped all learning."""
        return self._frozen

    @property
    def stats(self) -> Any:
        """A `RunningMeanStd`, or those of a nested batch in its nesting; None with no shape yet."""
        return _outline.fill(self._outline, self.statistics())

    def report(self, batch: AnyBatch | None = None) -> Report:
        """Check the statistics' health and, given a batch, how it differs. Nothing is learned.

        Examples:
            >>> normalizer = Normalizer()
            >>> normalizer.update([[0.0, 7.0], [2.0, 7.0]])
            >>> print(normalizer.report([[40.0, 7.0], [2.0, 7.0]]))
            2 samples; constant: 1; 25.0% clipped; largest drift +20 std in feature 0
        """
        if not self._entries:
            raise ValueError("there is nothing to report: this normaliser has seen no batch")
        parts = {} if batch is None else self._check(batch, None, False)[2]
        return Report({p: examine(e, *parts.get(p, ())) for p, e in self._entries.items()})

    def run(self, batch: Batch, learn: bool, mask: Array | None = None, out: Any = None) -> Batch:
        """Internal: normalise a batch, and learn from it if `learn` and not frozen."""
        learn = learn and not self._frozen
        if self._step and mask is None and out is None and (self._learns_unchecked or not learn):
            bound = self._step.run  # quicker than calling it as a method
            if (result := bound(batch, learn)) is not None:
                return result
        return self._run_checked(batch, learn, mask, out)

    def run_with_finals(
        self, batch: Batch, learn: bool, finals: Batch, mask: Array | None
    ) -> tuple[Batch, Batch]:
        """Internal: take a step's final and new observations as one update, and normalise both."""
        if self._frozen or not learn:
            return self.run(batch, False), self.run(finals, False)
        step = self._step if self._learns_unchecked else None
        if step and (both := step.run_with_finals(batch, finals, mask)):
            return both
        checked = self._check(batch, None, True)[2], self._check(finals, mask, True)[2]
        if self._bind(batch):
            return self.run_with_finals(batch, learn, finals, mask)
        if self._update_first:
            self._learn(*checked)
        results = self.run(batch, False), self.run(finals, False)
        if not self._update_first:
            self._learn(*checked)
        return results

    def choose(self, paths: Iterable[str]) -> list[str]:
        """Internal: pick those of a batch's paths that are to be normalised."""
        return _outline.choose(paths, self._keys, self._entries)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Internal: give the shape of a sample by path; nothing before the first batch."""
        return {path: entry.shape for path, entry in self._entries.items()}

    def statistics(self) -> dict[str, RunningMeanStd]:
        """Internal: give the statistics by path."""
        return {path: entry.stats for path, entry in self._entries.items()}

    def take_statistics(self, statistics: Mapping[str, RunningMeanStd]) -> None:
        """Internal: hold these statistics, of the right shapes, and share them and their lock."""
        for path, entry in self._entries.items():
            if entry.stats is not statistics[path]:
                entry.stats, self._lock = statistics[path], statistics[path].table_lock
        self._hold(self._outline, self._entries, self._keys)

    def settings(self) -> dict[str, Any]:
        """Internal: give the constructor's keyword arguments but `shape`."""
        scaling = self.scaling
        return {
            "clip": scaling.clip,
            "epsilon": scaling.epsilon,
            "epsilon_mode": scaling.epsilon_mode,
            "center": scaling.center,
            "channel_axis": self._channel_axis,
            **self._decay,
            "keys": None if self._keys is None else list(self._keys),
            "update_first": self._update_first,
            "on_nonfinite": self._on_nonfinite,
            "dtype": scaling.dtype,
        }

    def outline(self) -> dict[str, Any] | None:
        """Internal: give the nesting, shapes and keys as JSON; None before the first batch."""
        saved = {"layout": nesting.to_json(self._outline), "keys": self.settings()["keys"]}
        return saved if self._entries else None

    def take_outline(self, outline: dict[str, Any]) -> None:
        """Internal: take another normaliser's `outline`, before the first batch."""
        self._build(_outline.from_json(outline["layout"]), tree.check_keys(outline["keys"]))

    def take_shapes(self, shapes: Outline, keys: tuple[str, ...] | None) -> None:
        """Internal: take an env's shapes if there are none yet, and keep to `keys` if given."""
        if self._entries:
            self._hold(self._outline, self._entries, keys or self._keys)
        else:
            self._build(shapes, keys)

    @classmethod
    def from_state(cls, state: State) -> Self:
        """Internal: build a normaliser from a saved state."""
        with reporting_damage("the state of the Normalizer"):
            normalizer = cls(**state["settings"])
        prepare_load(normalizer, state)()
        return normalizer

    def _run_checked(self, batch: Batch, learn: bool, mask: Array | None, out: Any) -> Batch:
        outline, entries, parts = self._check(batch, mask, learn)
        if learn and self._is_first(parts):
            return self._start(outline, entries, lambda: self.run(batch, learn, mask, out))
        if mask is None and out is None and self._bind(batch):
            return self.run(batch, learn)
        outs = {}
        if out is not None:
            dtype = self.scaling.dtype
            outs = check_outs(out, {p: (x, tuple(x.shape), dtype) for p, (x, _) in parts.items()})
        if learn and self._update_first:
            self._learn(parts)
        results = {path: entries[path].apply(x, outs.get(path)) for path, (x, _) in parts.items()}
        if learn and not self._update_first:
            self._learn(parts)
        return _nest_like(batch, results) if out is None else tree.replace_leaves(batch, results)

    def _check(
        self, batch: Batch, mask: Array | None, learn: bool
    ) -> tuple[Outline, Entries, dict[str, Part]]:
        """Check a whole call before anything changes; a first batch gets entries on trial."""
        outline, entries = self._outline, self._entries
        if not entries:
            outline = _outline.from_batch(batch, self._keys)
            entries = self._make_entries(outline, self._keys)
        leaves = tree.flatten(batch)
        chosen = _outline.choose(leaves, self._keys, entries)
        if len(chosen) != len(entries) or any(path not in entries for path in chosen):
            expected, found = tree.describe(entries), tree.describe(chosen)
            raise ValueError(f"expected {expected}, got {found}")
        parts, sample_axes = {}, None
        for path, entry in entries.items():
            parts[path], axes = entry.check(leaves[path], mask)
            if sample_axes is not None and axes != sample_axes:
                raise ValueError(
                    f"{entry.name} has sample axes {axes}, but earlier entries have {sample_axes}"
                )
            sample_axes = axes
        if learn and self._on_nonfinite == "raise":
            for path, entry in entries.items():
                entry.check_finite(*parts[path])
        return outline, entries, parts

    def _bind(self, batch: Batch) -> bool:
        """Bind the step to a checked batch, and tell whether that made a new one."""
        if is_compiling() or not self._entries:
            return False
        step, leaves = self._step, tree.flatten(batch)
        kind = implementation_for(*(leaves[path] for path in self._entries)).moments.Step
        if kind is None or (step and kind is step.kind and leaves.keys() == step.paths):
            return False
        self._step = BoundStep(kind, self._entries, leaves, self._lock)
        return True

    def _set_frozen(self, picks: list[tuple[Entry, Any]], frozen: bool) -> None:
        def commit() -> None:
            self._frozen = frozen
            for entry, flags in picks:
                entry.stats.set_frozen(flags)

        with self._lock:
            run_atomically(commit)

    def _is_first(self, parts: dict[str, Part]) -> bool:
        return not self._entries and any(0 not in x.shape for x, _ in parts.values())

    def _start(self, outline: Outline, entries: Entries, step: Callable[[], Any]) -> Any:
        """Keep a first batch's entries, unless its step fails before anything is learned."""
        with locked(self._lock):
            try:
                self._hold(outline, entries, self._keys)
                return step()
            except BaseException:
                if not any(entry.stats.table.read()[WEIGHT, -1] for entry in entries.values()):
                    self._hold(None, {}, self._keys)
                raise

    def _learn(self, *batches: dict[str, Part]) -> None:
        """Make one update from checked batches."""
        with locked(self._lock):
            jobs = [
                entry.stats.prepare_update([parts[path] for parts in batches], entry.form)
                for path, entry in self._entries.items()
            ]
            run_jobs(jobs, self._entries)

    def _make_entries(self, outline: Outline, keys: tuple[str, ...] | None) -> Entries:
        entries = {}
        for path, shape in _outline.shapes(outline, keys).items():
            axis = _outline.channel_of(path, shape, self._channel_axis)
            entries[path] = Entry(path, shape, axis, self.scaling, **self._decay)
            entries[path].stats.warns_as = path if self._on_nonfinite == "warn" else None
        return entries

    def _build(self, outline: Outline, keys: tuple[str, ...] | None = None) -> None:
        """Fix the shapes, and with `keys` which entries to take."""
        keys = keys or self._keys
        passing = [path for path, shape in tree.flatten(outline).items() if shape is None]
        if keys is None and not all(map(_outline.is_action_mask, passing)):
            keys = tuple(_outline.shapes(outline, None))
        self._hold(outline, self._make_entries(outline, keys), keys)

    def _hold(self, outline: Outline, entries: Entries, keys: tuple[str, ...] | None) -> None:
        for entry in entries.values():
            entry.stats.table_lock = self._lock
        self._step = None
        self._outline, self._entries, self._keys = outline, entries, keys

    def _settings(self) -> dict[str, Any]:
        return self.settings()

    def _contents(self) -> Any:
        return self._outline, self.statistics(), self._frozen

    def _fill(self, contents: Any) -> None:
        outline, statistics, self._frozen = contents
        if statistics:
            self._hold(outline, self._make_entries(outline, self._keys), self._keys)
            self.take_statistics(statistics)

    def _get_state(self) -> State:
        return {
            "settings": self.settings(),
            "layout": nesting.to_json(self._outline),
            "frozen": self._frozen,
            "stats": {path: get_state(stats) for path, stats in self.statistics().items()},
        }

    def _prepare_load(self, state: State) -> Commit:
        own = self.settings()
        check_same_settings(state["settings"], {name: own[name] for name in _DEFINING_SETTINGS})
        frozen, outline = check_bool("frozen", state["frozen"]), _outline.from_json(state["layout"])
        keys, entries = tree.check_keys(state["settings"]["keys"]), self._entries
        if outline is None:  # saved before any batch
            saved = {p: get_state(RunningMeanStd(e.stats.shape)) for p, e in entries.items()}
        else:
            saved, shapes = state["stats"], _outline.shapes(outline, keys)
            for path, shape in shapes.items():
                axis = _outline.channel_of(path, shape, self._channel_axis)
                check_saved_size(shape if axis is None else (shape[axis],), saved[path], path)
            entries = entries or self._make_entries(outline, self._keys or keys)
            expected = {path: entry.shape for path, entry in entries.items()}
            for path in filter(_outline.is_action_mask, shapes.keys() - expected.keys()):
                del shapes[path]
                warnings.warn(
                    f"the saved statistics for {path!r} are left out, since an action mask passes "
                    "through. For a policy that was trained on it normalised, name it in keys=",
                    stacklevel=4,
                )
            if shapes != expected:
                raise ValueError(
                    f"the state is for samples of shape {shapes.get('', shapes)}, "
                    f"but this normaliser takes {expected.get('', expected)}"
                )
        load_stats = all_of(*(prepare_load(e.stats, saved[path]) for path, e in entries.items()))

        def commit() -> None:
            load_stats()
            if not self._entries and entries:
                self._hold(outline, entries, self._keys or keys)
            self._frozen = self._frozen or frozen

        return commit


def _nest_like(batch: Batch, results: dict[str, Array]) -> Batch:
    """Put results in the place of a batch's entries, with the masks of masked arrays."""
    leaves = tree.flatten(batch)
    return tree.replace_leaves(batch, {p: masked_like(leaves[p], x) for p, x in results.items()})
