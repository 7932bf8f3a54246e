"""The engine of `Normalizer`: statistics for each entry of a batch, and the steps that use them."""

import weakref
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, Literal, TypeAlias, get_args

from vecprep._arrays import nesting, tree
from vecprep._arrays.backend import Array, Batch, is_capturing, is_compiling
from vecprep._arrays.checks import check_bool, check_choice, check_int
from vecprep._arrays.out import check_outs, overlaps
from vecprep._core import shape_specs
from vecprep._core.entries import Entries, Entry, pick_features
from vecprep._core.masks import masked_like
from vecprep._core.moments import MomentsCore, bind_normalization, check_saved_shape
from vecprep._core.shape_specs import ShapeSpec, is_action_mask
from vecprep._ops.binding import BoundStep, StepCache
from vecprep._ops.normalization import Normalization, Output, Scaling
from vecprep._ops.switches import Switch, send_switches
from vecprep._persistence.interrupts import Commit, all_of, run_atomically
from vecprep._persistence.saved import State, check_same_settings
from vecprep._persistence.stateful import locked, new_lock

OnNonfinite: TypeAlias = Literal["warn", "raise", "ignore"]

# Loading statistics under other values of these would change what a trained policy sees.
_DEFINING_SETTINGS = ("clip", "epsilon", "epsilon_mode", "center", "channel_axis")
_OUTPUTS: tuple[Output, ...] = "normalized", "normalized", None


class _OperationCache(StepCache):
    """The bound steps of one kind of call."""

    def __init__(self, learns: bool, output: Output, switch: Switch | None = None) -> None:
        super().__init__()
        self.learns, self.output, self.switch = learns, output, switch


class Learner(Switch):
    """One user of a normaliser, and its steps: for each kind of call, off and then on."""

    def renew(self) -> None:
        self.calls, self.calls_with_finals, self.updates = [
            (_OperationCache(False, output, self), _OperationCache(True, output, self))
            for output in _OUTPUTS
        ]


class NormalizerCore:
    """See `Normalizer` for the arguments.

    Attributes:
        entries: The statistics by path. There are none until a shape is given or a batch comes.
        spec: The nesting and the shapes of a sample; see `shape_specs`.
        caller: The user that a plain call is. It is off in one that was loaded to serve.
        has_statistics: True once `is_empty` has found some, until they are replaced.
    """

    entries: Entries
    keys: tuple[str, ...] | None

    def __init__(
        self, shape: Any, *, clip: float | None, epsilon: float, epsilon_mode: str, center: bool,
        channel_axis: int | None, decay: float | None, decay_per: Any, keys: Any,
        update_first: bool, on_nonfinite: OnNonfinite, dtype: Any,
    ) -> None:  # fmt: skip
        self.scaling = Scaling(clip, epsilon, epsilon_mode, center, dtype)
        if channel_axis is not None and check_int("channel_axis", channel_axis) == 0:
            raise ValueError("channel_axis=0 is the sample axis; channels first is 1 or -3")
        self._channel_axis = None if channel_axis is None else int(channel_axis)
        decay = MomentsCore((), decay, decay_per).settings()["decay"]
        self._decay: dict[str, Any] = {"decay": decay, "decay_per": decay_per}
        self._update_first = check_bool("update_first", update_first)
        self._on_nonfinite = check_choice("on_nonfinite", on_nonfinite, get_args(OnNonfinite))
        self.lock, self.frozen = new_lock(), False
        self.caller, self._always = Learner(self), Learner(self)
        self._others: list[weakref.ref[Learner]] = []  # those of wrappers and modules
        self._faults: Any = None if on_nonfinite == "ignore" else {}
        self._use(None, {}, tree.check_keys(keys))
        if shape is not None:
            self.set_shapes(shape_specs.from_shape(shape, self.keys))

    # Steps

    def new_learner(self, on: bool) -> Learner:
        (learner := Learner(self, on)).renew()
        self._others = [*(other for other in self._others if other()), weakref.ref(learner)]
        return learner

    def run(
        self, batch: Batch, learn: bool, mask: Any = None, out: Any = None, user: Any = None
    ) -> Batch:
        """Normalise a batch, and learn from it if `learn` and not frozen.

        A CUDA graph follows the `Learner` that is given as `user`, in place of `learn`.
        """
        if user is not None:
            steps = user.calls[1 if learn and not self.frozen else 0]
        else:
            steps = self._always.calls[not self.frozen] if learn else self._normalizing
        if out is not None and overlaps(batch, out, self.entries):
            return self._check_and_bind(steps, batch, mask, out, None)  # which raises
        step = steps.last  # quicker than calling it as a method
        result = step(batch, mask, out, None)
        return self._run(steps, batch, mask, out, None) if result is None else result

    def run_with_finals(
        self, batch: Batch, learn: bool, finals: Batch, mask: Any, user: Any = None
    ) -> tuple[Batch, Batch]:
        """Learn from a batch and the flagged final observations at once, and normalise both."""
        steps = (user or self._always).calls_with_finals[1 if learn and not self.frozen else 0]
        return steps.last(batch, mask, None, finals) or self._run(steps, batch, mask, None, finals)

    def update(self, batch: Batch, mask: Any, head: Any = None, user: Any = None) -> None:
        """Learn from a batch. A `head`, a linear layer's weight and bias, keeps its outputs."""
        user = user or self._always
        self._run(user.updates[1 if user.on and not self.frozen else 0], batch, mask, head, None)

    def denormalize(self, batch: Batch) -> Batch:
        return self._run(self._denormalizing, batch, None, None, None)

    def _run(self, steps: _OperationCache, *args: Any) -> Any:
        result = steps.last(*args)
        if result is None and (result := steps.lookup(*args)) is None:
            return self._check_and_bind(steps, *args)
        return result

    def _check_and_bind(
        self, steps: _OperationCache, batch: Batch, mask: Any, out: Any, finals: Any
    ) -> Any:
        """Check a whole call before anything changes, and then run it in a new step."""
        is_served = not (self.caller.on or is_compiling()) and steps.switch is self.caller
        if is_served and not is_capturing() and self.is_empty():
            raise RuntimeError(
                "this normaliser was saved before it had statistics, and calling it does not "
                "learn, so it would only clip: load a later file, or call unfreeze() to learn"
            )
        if not self.entries:
            return self._run_first(steps, batch, mask, out, finals)
        arrays, masks = self.check(batch, mask if finals is None else None)
        final_arrays = None
        if finals is not None:
            final_arrays, masks = self.check(finals, mask)
        if out is not None and steps.output:
            check_outs(out, {p: (x, tuple(x.shape), self.scaling.dtype) for p, x in arrays.items()})
        first, *others = masks.values()
        has_one_mask = all([other is first for other in others])  # noqa: C419
        checked = tree.replace_leaves(batch, arrays), first if has_one_mask else masks, out
        checked_finals = final_arrays and tree.replace_leaves(finals, final_arrays)
        cache = steps if has_one_mask else StepCache()  # no step is kept for `numpy.ma`'s masks
        result = cache.bind(partial(self._bind, steps), *checked, checked_finals)
        if steps.output is None or out is not None:
            return result
        if finals is None:
            return _with_masks(batch, result, arrays)
        return _with_masks(batch, result[0], arrays), _with_masks(finals, result[1], arrays)

    def _run_first(self, steps: _OperationCache, batch: Batch, *rest: Any) -> Any:
        """Run a call on a copy with the batch's shapes, and adopt its entries if it learned."""
        copy = NormalizerCore(None, **self.settings())
        copy.set_shapes(shape_specs.from_batch(batch, self.keys))
        copy._faults = self._faults
        once = _OperationCache(steps.learns, steps.output, steps.switch)
        result = copy._run(once, batch, *rest)
        if steps.learns and any(0 not in x.shape for x in copy.check(batch, None)[0].values()):
            with locked(self.lock):
                run_atomically(partial(self._use, copy.spec, copy.entries, self.keys))
        return result

    def _bind(self, steps: _OperationCache, *example: Any) -> BoundStep:
        batch, mask, out, finals = example
        entries, raises = self.entries, self._on_nonfinite == "raise"
        leaves = {path: entry.leaf() for path, entry in entries.items()}
        warn = [entry.moments.read for entry in entries.values()]  # reading warns of NaN
        check = (lambda path, *part: entries[path].check_finite(*part)) if raises else None

        def bind(learns: bool, output: Output, switch: Any, out: Any) -> BoundStep:
            state = Normalization(
                leaves, self.scaling, learns, output, self.lock, warn, switch, check, self._faults,
                lambda path: entries[path].report_nonfinite(raises),
            )  # fmt: skip
            return bind_normalization(state, batch, mask, out, finals)

        if self._update_first or not (steps.output and (steps.learns or steps.switch)):
            return bind(steps.learns, steps.output, steps.switch, out)
        use = bind(False, steps.output, None, out)
        learn = bind(steps.learns, None, steps.switch, None)

        def use_then_learn(batch: Batch, mask: Any, out: Any, finals: Any) -> Any:
            result = use(batch, mask, out, finals)
            if result is None or not (steps.learns or is_capturing()):
                return result
            return learn(batch, mask, None, finals) and result

        return use_then_learn

    def check(self, batch: Batch, mask: Any) -> tuple[dict[str, Array], dict[str, Array | None]]:
        """Require a batch of the entries, and return their arrays and masks by path."""
        leaves, entries = tree.flatten(batch), self.entries
        chosen = self.choose(leaves)
        if len(chosen) != len(entries) or any(path not in entries for path in chosen):
            raise ValueError(f"expected {tree.describe(entries)}, got {tree.describe(chosen)}")
        arrays, masks, sample_axes = {}, {}, None
        for path, entry in entries.items():
            arrays[path], masks[path], axes = entry.check(leaves[path], mask)
            if sample_axes is not None and axes != sample_axes:
                raise ValueError(
                    f"{entry.name} has sample axes {axes}, but earlier entries have {sample_axes}"
                )
            sample_axes = axes
        return arrays, masks

    # Shapes and statistics

    def freeze(self, features: Any = None) -> None:
        if features is None:
            self.frozen = True
            send_switches()
            return
        if not self.entries:
            raise ValueError("features can be frozen once the shape is known: pass shape= first")
        picks = pick_features(self.entries, features)
        with self.lock:
            run_atomically(*(partial(entry.moments.freeze, flags) for entry, flags in picks))

    def unfreeze(self) -> None:
        commits = [partial(moments.freeze, flags=None) for moments in self.statistics().values()]
        with self.lock:
            run_atomically(*commits, partial(setattr, self, "frozen", False))
        self.caller.on = True
        send_switches()

    def choose(self, paths: Iterable[str]) -> list[str]:
        """Return those of a batch's paths that are to be normalised."""
        return shape_specs.choose(paths, self.keys, self.entries)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Return the shape of a sample by path."""
        return {path: entry.shape for path, entry in self.entries.items()}

    def set_shapes(self, spec: ShapeSpec, keys: tuple[str, ...] | None = None) -> None:
        """Take these shapes if there are none yet. `keys` default to the leaves that have one."""
        keys = keys or self.keys
        if self.entries:
            self._use(self.spec, self.entries, keys)
            return
        shapeless = [path for path, shape in tree.flatten(spec).items() if shape is None]
        if keys is None and not all(map(is_action_mask, shapeless)):
            keys = tuple(shape_specs.shapes(spec, None))
        self._use(spec, self._make_entries(spec, keys), keys)

    def statistics(self) -> dict[str, MomentsCore]:
        return {path: entry.moments for path, entry in self.entries.items()}

    def is_empty(self) -> bool:
        """Return whether nothing has been learned, loaded or assigned. It waits for a device."""
        self.has_statistics = not all(each.is_empty() for each in self.statistics().values())
        return not self.has_statistics

    def prepare_action_masks(self, shapes: Mapping[str, Any]) -> tuple[Entries, Commit]:
        """Return the entries with any action masks among saved `shapes`, and a commit to use them.

        A mask passes through by default, but a policy that was trained on it normalised needs that.
        """
        passing = [path for path, shape in tree.flatten(self.spec).items() if shape is None]
        added = {p: list(shapes[p]) for p in filter(is_action_mask, passing) if p in shapes}
        if not added:
            return self.entries, all_of()
        spec, keys = tree.replace_leaves(self.spec, added), self.keys and (*self.keys, *added)
        entries = self._make_entries(spec, keys) | self.entries
        return entries, partial(self._use, spec, entries, keys)

    def share_statistics(self, statistics: Mapping[str, MomentsCore]) -> None:
        """Use these statistics and their lock from now on."""
        for path, entry in self.entries.items():
            if entry.moments is not statistics[path]:
                entry.moments, self.lock = statistics[path], statistics[path].lock
        self._use(self.spec, self.entries, self.keys)

    def _make_entries(self, spec: ShapeSpec, keys: tuple[str, ...] | None) -> Entries:
        entries = {}
        for path, shape in shape_specs.shapes(spec, keys).items():
            axis = shape_specs.channel_of(path, shape, self._channel_axis)
            entries[path] = Entry(path, shape, axis, self.scaling.dtype, **self._decay)
            entries[path].moments.warns_as = None if self._on_nonfinite == "ignore" else path
        return entries

    def _use(self, spec: ShapeSpec, entries: Entries, keys: tuple[str, ...] | None) -> None:
        """Take new entries, and drop the steps that were bound to the old."""
        for entry in entries.values():
            entry.moments.use_lock(self.lock)
        for learner in [self.caller, self._always, *[other() for other in self._others]]:
            if learner is not None:
                learner.renew()
        self._normalizing = _OperationCache(False, "normalized")
        self._denormalizing = _OperationCache(False, "denormalized")
        self.spec, self.entries, self.keys, self.has_statistics = spec, entries, keys, False

    # Saving

    def settings(self) -> dict[str, Any]:
        return {
            "clip": self.scaling.clip,
            "epsilon": self.scaling.epsilon,
            "epsilon_mode": self.scaling.epsilon_mode,
            "center": self.scaling.center,
            "channel_axis": self._channel_axis,
            **self._decay,
            "keys": None if self.keys is None else list(self.keys),
            "update_first": self._update_first,
            "on_nonfinite": self._on_nonfinite,
            "dtype": self.scaling.dtype,
        }

    def get_state(self) -> State:
        return {
            "settings": self.settings(),
            "layout": nesting.to_json(self.spec),
            "frozen": self.frozen,
            "stats": {path: moments.get_state() for path, moments in self.statistics().items()},
        }

    def prepare_load(self, state: State) -> Commit:
        own = self.settings()
        check_same_settings(state["settings"], {name: own[name] for name in _DEFINING_SETTINGS})
        frozen, spec = check_bool("frozen", state["frozen"]), shape_specs.from_json(state["layout"])
        keys, entries, use = tree.check_keys(state["settings"]["keys"]), self.entries, all_of()
        if spec is None:  # saved before any batch
            saved = {path: MomentsCore(e.moments.shape).get_state() for path, e in entries.items()}
        else:
            saved, shapes = state["stats"], shape_specs.shapes(spec, keys)
            for path, shape in shapes.items():
                axis = shape_specs.channel_of(path, shape, self._channel_axis)
                check_saved_shape(shape if axis is None else (shape[axis],), saved[path], path)
            if entries:
                entries, use = self.prepare_action_masks(shapes)
            else:
                if self.keys:
                    keys = tuple(dict.fromkeys([*self.keys, *filter(is_action_mask, shapes)]))
                entries = self._make_entries(spec, keys)
                use = partial(self._use, spec, entries, keys)
            if shapes != (expected := {path: entry.shape for path, entry in entries.items()}):
                raise ValueError(
                    f"the state is for samples of shape {shapes.get('', shapes)}, "
                    f"but this normaliser takes {expected.get('', expected)}"
                )
        load_stats = all_of(*(e.moments.prepare_load(saved[path]) for path, e in entries.items()))

        def commit() -> None:
            load_stats()
            use()
            self.has_statistics = False
            if frozen:  # and an evaluation copy stays frozen
                self.freeze()

        return commit


def _with_masks(given: Batch, result: Batch, paths: Iterable[str]) -> Batch:
    """Return the result with the masks of the masked arrays that were given."""
    inputs, outputs = tree.flatten(given), tree.flatten(result)
    return tree.replace_leaves(result, {p: masked_like(inputs[p], outputs[p]) for p in paths})
