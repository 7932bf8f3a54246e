"""Normalising observations, plain or nested."""

from typing import Any

import numpy as np

from vecprep._batch import tree
from vecprep._batch.backend import Array, Batch, is_compiling, same_kind
from vecprep._batch.checks import check_bool, check_choice, check_int, check_mask
from vecprep._batch.out import check_outs
from vecprep._batch.stateful import (
    Commit,
    State,
    Stateful,
    all_of,
    check_same_settings,
    get_state,
    prepare_load,
    reporting_damage,
)
from vecprep.stats import _layout
from vecprep.stats._arguments import describe, pick_features
from vecprep.stats._entry import Entries, Entry
from vecprep.stats._report import Report, examine
from vecprep.stats._scaling import Scaling
from vecprep.stats.running import RunningMeanStd

Views = list[tuple[Entry, np.ndarray, Array]]

# Loading statistics under other values of these would change what a trained policy sees.
_DEFINING_SETTINGS = ("clip", "epsilon", "epsilon_mode", "center", "channel_axis")


class Normalizer(Stateful):
    """Learns the mean and variance of batches, and normalises them.

        out = clip((x - mean) / sqrt(var + epsilon), -clip, clip)

    A batch is an array, a tensor on any device, or dicts and tuples of them, and comes back as the
    same kind. NaN and inf never enter the statistics; in the output NaN stays and inf is clipped.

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
            through untouched.
        update_first: False normalises a batch with the statistics from before it.
        on_nonfinite: What learning from NaN or inf does: `"warn"` once for each key, `"raise"`
            before anything changes, or `"ignore"`.
        dtype: The dtype of the output; None is float32.

    Examples:
        >>> normalizer = Normalizer(keys="speed")
        >>> normalizer({"speed": np.array([10.0, 30.0]), "gear": np.array([1, 2])})
        {'speed': array([-1.,  1.], dtype=float32), 'gear': array([1, 2])}
        >>> normalizer.denormalize({"speed": np.array([0.5])})
        {'speed': array([25.], dtype=float32)}
    """

    def __init__(
        self,
        shape: Any = None,
        *,
        clip: float | None = 10.0,
        epsilon: float = 1e-8,
        epsilon_mode: str = "var",
        center: bool = True,
        channel_axis: int | None = None,
        decay: float | None = None,
        decay_per: str = "update",
        keys: Any = None,
        update_first: bool = True,
        on_nonfinite: str = "warn",
        dtype: Any = None,
    ) -> None:
        self._scaling = Scaling(clip, epsilon, epsilon_mode, center, dtype)
        if channel_axis is not None and check_int("channel_axis", channel_axis) == 0:
            raise ValueError("channel_axis=0 is the sample axis; channels first is 1 or -3")
        self._channel_axis = None if channel_axis is None else int(channel_axis)
        checked = RunningMeanStd(decay=decay, decay_per=decay_per)
        self._decay = {"decay": checked._decay, "decay_per": decay_per}
        self._keys = tree.check_keys(keys)
        self._update_first = check_bool("update_first", update_first)
        self._on_nonfinite = check_choice("on_nonfinite", on_nonfinite, ("warn", "raise", "ignore"))
        self._fuses = self._update_first and on_nonfinite != "raise"
        self._frozen = False
        self._layout: _layout.Layout = None
        self._entries: Entries = {}
        self._paths: set[str] | None = None  # those of the last batch whose keys were checked
        if shape is not None:
            self._build(_layout.from_shape(shape))

    def __call__(self, batch: Batch, mask: Array | None = None, out: Batch | None = None) -> Batch:
        """Learn from a batch, or from its samples where `mask` is True, and normalise all of it."""
        return self._run(batch, mask, out, not self._frozen)

    def normalize(self, batch: Batch, out: Batch | None = None) -> Batch:
        """Normalise a batch without learning from it."""
        return self._run(batch, None, out, False)

    def denormalize(self, batch: Batch) -> Batch:
        """Turn normalised values back, with no clipping."""
        _, entries, arrays, _ = self._check(batch, None, False)
        results = {path: entries[path].apply(x, inverse=True) for path, x in arrays.items()}
        return tree.replace_leaves(batch, results)

    def update(self, batch: Batch, mask: Array | None = None) -> None:
        """Learn from a batch, or from its samples where `mask` is True."""
        layout, entries, arrays, mask = self._check(batch, mask, not self._frozen)
        if not self._frozen:
            self._learn(layout, entries, (arrays, mask))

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
        for entry, flags in pick_features(self._entries, features):
            entry.stats._freeze(flags)

    def unfreeze(self) -> None:
        """Learn all features again."""
        self._frozen = False
        for entry in self._entries.values():
            entry.stats._freeze(None)

    @property
    def frozen(self) -> bool:
        """Whether `freeze()` has stopped all learning."""
        return self._frozen

    @property
    def stats(self) -> Any:
        """A `RunningMeanStd`, or those of a nested batch in its nesting; None with no shape yet."""
        return _layout.fill(self._layout, self._statistics())

    def report(self, batch: Batch | None = None) -> Report:
        """Check the statistics' health and, given a batch, how it differs. Nothing is learned.

        Examples:
            >>> normalizer = Normalizer()
            >>> normalizer.update([[0.0, 7.0], [2.0, 7.0]])
            >>> print(normalizer.report([[40.0, 7.0], [2.0, 7.0]]))
            2 samples; constant: 1; 25.0% clipped; largest drift +20 std in feature 0
        """
        if not self._entries:
            raise ValueError("there is nothing to report: this normaliser has seen no batch")
        arrays = {} if batch is None else self._check(batch, None, False)[2]
        return Report({path: examine(e, arrays.get(path)) for path, e in self._entries.items()})

    @property
    def scaling(self) -> Scaling:
        """Internal: the settings that turn statistics into a normalisation."""
        return self._scaling

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Internal: give the shape of a sample by path; nothing before the first batch."""
        return {path: entry.shape for path, entry in self._entries.items()}

    def statistics(self) -> dict[str, RunningMeanStd]:
        """Internal: give the statistics by path."""
        return self._statistics()

    def settings(self) -> dict[str, Any]:
        """Internal: give the constructor's keyword arguments but `shape`."""
        return self._settings()

    def outline(self) -> dict[str, Any] | None:
        """Internal: give the nesting, shapes and keys as JSON; None before the first batch."""
        saved = {"layout": _layout.to_json(self._layout), "keys": self.settings()["keys"]}
        return saved if self._entries else None

    def take_outline(self, outline: dict[str, Any]) -> None:
        """Internal: take another normaliser's `outline`, before the first batch."""
        self._build(_layout.from_json(outline["layout"]), tree.check_keys(outline["keys"]))

    @classmethod
    def from_state(cls, state: State) -> "Normalizer":
        """Internal: build a normaliser from a saved state."""
        return cls._from_state(state)

    def _run(self, batch: Batch, mask: Array | None, out: Batch | None, learn: bool) -> Batch:
        if mask is None and out is None and (self._fuses or not learn):
            entry = self._entries.get("")
            if entry is None:
                if (views := self._fusable(batch)) is not None:
                    return self._fused(batch, views, learn)
            elif (array := entry.fusable(batch)) is not None:  # the same, less the nesting's cost
                result = entry.fused(array, learn)
                if entry.skipped:
                    entry.warn()
                return result if array is batch else same_kind(result, batch)
        layout, entries, arrays, mask = self._check(batch, mask, learn)
        targets = {}
        if out is not None:
            dtype = self._scaling.dtype
            targets = check_outs(out, {p: (x, tuple(x.shape), dtype) for p, x in arrays.items()})
        if learn and self._update_first:
            self._learn(layout, entries, (arrays, mask))
        results = {path: entries[path].apply(x, targets.get(path)) for path, x in arrays.items()}
        if learn and not self._update_first:
            self._learn(layout, entries, (arrays, mask))
        return tree.replace_leaves(batch, results)

    def _fusable(self, batch: Batch) -> Views | None:
        """View a batch for `_fused`, if it has the keys of the last one and all entries suit."""
        leaves = tree.flatten(batch)
        if leaves.keys() != self._paths:
            return None
        views: Views = []
        for path, entry in self._entries.items():
            leaf = leaves[path]
            array = entry.fusable(leaf)
            if array is None or (views and len(array) != len(views[0][1])):
                return None
            views.append((entry, array, leaf))
        return views

    def _fused(self, batch: Batch, views: Views, learn: bool) -> Batch:
        results = {}
        for entry, array, leaf in views:
            result = entry.fused(array, learn)
            results[entry.path] = result if array is leaf else same_kind(result, leaf)
        for entry, _, _ in views:
            if entry.skipped:
                entry.warn()
        return results[""] if "" in results else tree.replace_leaves(batch, results)

    def _run_with_finals(
        self, batch: Batch, finals: Batch, mask: Array | None, learn: bool
    ) -> tuple[Batch, Batch]:
        """Take a step's final observations and its new ones as one update, and normalise both."""
        if not learn:
            return self.normalize(batch), self.normalize(finals)
        if self._fuses and mask is None:
            views, last = self._fusable(batch), self._fusable(finals)
            # Without decay, two updates are as good as one.
            if views and last and all(entry.stats._decay is None for entry, _, _ in last):
                for entry, array, _ in last:
                    entry.fused(array, True)
                return self._fused(batch, views, True), self._fused(finals, last, False)
        layout, entries, arrays, _ = self._check(batch, None, True)
        ended = self._check(finals, mask, True)[2:]
        if self._update_first:
            self._learn(layout, entries, (arrays, None), ended)
        results = self.normalize(batch), self.normalize(finals)
        if not self._update_first:
            self._learn(layout, entries, (arrays, None), ended)
        return results

    def _check(
        self, batch: Batch, mask: Array | None, learn: bool
    ) -> tuple[_layout.Layout, Entries, dict[str, Array], Array | None]:
        """Check a whole call before anything changes; a first batch gets entries on trial."""
        layout, entries = self._layout, self._entries
        if not entries:
            layout = _layout.from_batch(batch, self._keys)
            entries = self._make_entries(layout, self._keys)
        leaves = tree.flatten(batch)
        chosen = leaves if self._keys is None else tree.select(leaves, self._keys)
        if len(chosen) != len(entries) or any(path not in entries for path in chosen):
            raise ValueError(f"expected {describe(entries)}, got {describe(chosen)}")
        if self._entries and not is_compiling():
            self._paths = set(leaves)
        arrays, sample_axes = {}, None
        for path, entry in entries.items():
            arrays[path], axes = entry.check(leaves[path])
            if sample_axes is not None and axes != sample_axes:
                raise ValueError(
                    f"{entry.name} has sample axes {axes}, but earlier entries have {sample_axes}"
                )
            sample_axes = axes
        if mask is not None:
            mask = check_mask("mask", mask, sample_axes or ())
        if learn and self._on_nonfinite == "raise":
            for path, entry in entries.items():
                entry.check_finite(arrays[path], mask)
        return layout, entries, arrays, mask

    def _learn(
        self, layout: _layout.Layout, entries: Entries, *parts: tuple[dict[str, Array], Any]
    ) -> None:
        """Make one update from checked batches, each given as its arrays and its mask."""
        if not self._entries and any(0 not in x.shape for x in parts[0][0].values()):
            self._layout, self._entries = layout, entries
        for path, entry in entries.items():
            entry.learn([(arrays[path], mask) for arrays, mask in parts])
        for entry in entries.values():
            if entry.skipped:
                entry.warn()

    def _make_entries(self, layout: _layout.Layout, keys: tuple[str, ...] | None) -> Entries:
        entries = {}
        for path, shape in _layout.shapes(layout, keys).items():
            axis = _layout.channel_of(path, shape, self._channel_axis)
            entries[path] = Entry(path, shape, axis, self._scaling, **self._decay)
            entries[path].stats._warns_as = path if self._on_nonfinite == "warn" else None
        return entries

    def _build(self, layout: _layout.Layout, keys: tuple[str, ...] | None = None) -> None:
        """Fix the shapes, and with `keys` which entries to take."""
        keys = keys or self._keys
        if keys is None and None in tree.flatten(layout).values():
            keys = tuple(_layout.shapes(layout, None))
        self._entries = self._make_entries(layout, keys)
        self._layout, self._keys = layout, keys

    def _statistics(self) -> dict[str, RunningMeanStd]:
        return {path: entry.stats for path, entry in self._entries.items()}

    def _settings(self) -> dict[str, Any]:
        """Give the constructor's keyword arguments."""
        scaling = self._scaling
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

    def _get_state(self) -> State:
        return {
            "settings": self._settings(),
            "layout": _layout.to_json(self._layout),
            "frozen": self._frozen,
            "stats": {path: get_state(stats) for path, stats in self._statistics().items()},
        }

    def _prepare_load(self, state: State) -> Commit:
        own = self._settings()
        check_same_settings(state["settings"], {name: own[name] for name in _DEFINING_SETTINGS})
        frozen, layout = check_bool("frozen", state["frozen"]), _layout.from_json(state["layout"])
        keys, entries = tree.check_keys(state["settings"]["keys"]), self._entries
        if layout is None:  # saved before any batch
            saved = {p: get_state(RunningMeanStd(e.stats.shape)) for p, e in entries.items()}
        else:
            saved, shapes = state["stats"], _layout.shapes(layout, keys)
            _layout.check_saved_sizes(shapes, self._channel_axis, saved)
            entries = entries or self._make_entries(layout, self._keys or keys)
            expected = {path: entry.shape for path, entry in entries.items()}
            if shapes != expected:
                raise ValueError(
                    f"the state is for samples of shape {shapes.get('', shapes)}, "
                    f"but this normaliser takes {expected.get('', expected)}"
                )
        load_stats = all_of(*(prepare_load(e.stats, saved[path]) for path, e in entries.items()))

        def commit() -> None:
            load_stats()
            if not self._entries and entries:
                self._layout, self._entries, self._keys = layout, entries, self._keys or keys
            self._frozen = self._frozen or frozen

        return commit

    @classmethod
    def _from_state(cls, state: State) -> "Normalizer":
        with reporting_damage("the state of the Normalizer"):
            normalizer = cls(**state["settings"])
        prepare_load(normalizer, state)()
        return normalizer
