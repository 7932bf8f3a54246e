"""All that knows what earlier releases stored. Importing this module makes those files load.

Release 0.1.0 pickled each object's private attributes, under the name of its private module. In
0.2.0, a subclass whose `__getstate__` returned `vars(self)` did the same. Here their private
classes become plain records, and their attributes today's settings and contents.
`tests/released/` keeps files of every release.
"""

import importlib.util
import inspect
import os
import pkgutil
import sys
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np

from vecprep import augment, pickles, replay, schedules, stats, wrappers
from vecprep._arrays.backend import is_tensor, to_numpy
from vecprep._arrays.nesting import to_json
from vecprep._persistence import pickling, stateful
from vecprep._persistence.saved import State

# The private modules that stored pickles name, by package. Some are gone, and some live on.
_OLD_MODULES = {
    "_batch": "backend layout resident seeds",
    "_ops": "numba.threads ring scaler stage sum_tree table",
    "augment": """_color_jitter _combine _custom _cutout _draws _grayscale _layout _plan _planning
        _random_conv _transform _turn _window""",
    "envs": "_sb3",
    "nn": "categorical normalize popart",
    "replay": """_advantages _buffer _column _demos _draws _phasic _priorities _rings _rollout
        _rollout_buffer _stacks _store""",
    "rllib": "_augment _discount _normalize _procgen _schedule",
    "schedules": "_curves _discount",
    "stats": "_entry _report _returns _scaling normalizer rewards running value",
    "wrappers": """_episodes _frames augment_observation frame_stack normalize_observation
        normalize_reward record_transitions sb3""",
}
_OLD_PATHS = {"vecprep._batch"} | {
    f"vecprep.{package}.{module}"
    for package, modules in _OLD_MODULES.items()
    for module in modules.split()
}
# These load as records. One that still exists in its old module serves as its own.
_PRIVATE_CLASSES = """Binding Column Decay Draws Entry Episodes Form Frames Function Layout Plan
    Priorities Resetter Resident Ring Rings Scaler Scaling Spec Stacking Stage Store Stream SumTree
    _Switch"""


class _Record:
    """Stands for a private class: holds its attributes, and in `args` what it was called with."""

    args: tuple[Any, ...]

    def __new__(cls, *args: Any) -> "_Record":
        record = super().__new__(cls)
        record.args = args
        return record


def _find_old_name(module: str, name: str) -> Any:
    """Return what stands today for a name that an old module no longer has."""
    if name in _PRIVATE_CLASSES.split():
        return _Record
    if name in ("StackVecEnv", "StackVecNormalize", "SavedVecNormalize"):
        return pkgutil.resolve_name(f"vecprep.wrappers._sb3:{name}")
    for package in (".".join(module.split(".")[:2]), "vecprep"):
        if callable(exported := vars(sys.modules[package]).get(name)):
            return exported
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


class _OldModules:
    """Imports the modules that are gone, on demand, since some need torch or Ray."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name in _OLD_PATHS:
            return importlib.util.spec_from_loader(name, self, is_package=True)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: Any) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = partial(_find_old_name, module.__name__)


class _Attributes:
    """The pickled attributes of an object. What is read or dropped is vecprep's, and is removed."""

    def __init__(self, obj: Any, attributes: dict[str, Any]) -> None:
        self.cls, self.rest = pickling.own_class(type(obj)), attributes

    def __call__(self, *names: str, default: Any = None) -> Any:
        """Take an attribute that has had several names."""
        found = [self.rest.pop(name) for name in names if name in self.rest]
        return found[0] if found else default

    def named(self, names: str) -> dict[str, Any]:
        """Take attributes that had these names, with or without a leading underscore."""
        return {name: self(f"_{name}", name) for name in names.split()}

    def drop(self, names: str) -> None:
        self(*names.split())


Upgraded = tuple[dict[str, Any], Any]


def _array(resident: Any) -> np.ndarray:
    return resident.args[0]


def _pick(record: Any, names: str) -> dict[str, Any]:
    return {name: getattr(record, name) for name in names.split()}


def _generator(stream: Any) -> tuple[int, bool, int]:
    if hasattr(stream, "state"):
        return int(stream.state[0]), stream.is_seeded, os.getpid()
    state = int(_array(vars(stream)["_position"])[0]) % 2**64
    return state, stream.is_seeded, vars(stream)["_process"]


def _running_mean_std(old: _Attributes) -> Upgraded:
    old.drop("_features fading")
    sync_state = old.named("values_per_sample shared inherited warns_as")
    return old.named("shape decay decay_per"), (_array(old("_table", "table")), sync_state)


def _normalizer(old: _Attributes) -> Upgraded:
    old.drop("_fuses _paths _step _learns_unchecked")
    settings = _pick(old("_scaling", "scaling"), "clip epsilon epsilon_mode center dtype")
    settings |= old("_decay") | old.named("channel_axis keys update_first on_nonfinite")
    statistics = {path: entry.stats for path, entry in old("_entries").items()}
    return settings, (old("_layout", "_outline"), statistics, old("_frozen"))


def _reward_normalizer(old: _Attributes) -> Upgraded:
    old.drop("_dtype _packed _env_axis _binding step_lock")
    settings = old.named("num_envs gamma per_env reset_on_done") | {"shape": old("_fixed_shape")}
    settings |= _pick(old("_scaling"), "clip epsilon dtype")
    if scaler := old("_scaler"):
        moments, switch, returns = scaler.stats, scaler.switch, scaler.returns
    else:
        moments, switch, returns = old("_stats"), vars(old("_switch")), old("_returns")
        switch.pop("args", None)
    return settings, (moments, switch, _array(returns), old("_wrapped"))


def _value_normalizer(old: _Attributes) -> Upgraded:
    inner = old("_normalizer")
    settings = _pick(inner, "decay decay_per dtype")
    return settings | {"shape": inner.stats.shape, "min_var": inner.epsilon}, inner.stats


def _adaptive_discount(old: _Attributes) -> Upgraded:
    settings = {"horizon_multiplier": old("_multiplier"), "bounds": (old("_low"), old("_high"))}
    return settings | old.named("gamma momentum"), None


def _transform(old: _Attributes) -> Upgraded:
    old.drop("_plans _center _pad _repeats_edge _fixed _works_in_place _cost")
    old.drop("_center_stream _declared _operation _parts")
    names = inspect.signature(old.cls.__init__).parameters.keys() - {"self", "seed"}
    settings = {name: old(name, default="auto") for name in names}  # only channel_axis can lack
    return settings, _generator(old("_stream", "random_stream"))


def _store(store: Any, groups: tuple[int, ...], used: int | None = None) -> State:
    """Return the state of a store of 0.1.0, whose rows are bytes or, on a device, integers."""
    leaves = []
    for column in store.columns.values():
        (shape, dtype), rows = column.spec.args, column.data
        if is_tensor(rows) or dtype == "bfloat16":
            torch = importlib.import_module("torch")
            rows = to_numpy(torch.as_tensor(rows).view(getattr(torch, dtype)))
        else:
            rows = np.ndarray((len(rows), *shape), dtype, rows)
        leaves.append({"dtype": dtype, "values": rows.reshape(groups + shape)[:, :used]})
    return {"nesting": to_json(store.layout.nesting), "leaves": leaves}


def _unused_buffer(old: _Attributes, settings: dict[str, Any]) -> Upgraded:
    """Upgrade a subclass from 0.2.0, which could pickle its attributes only while empty."""
    draws = vars(old("_draws"))
    settings |= {"device": old("_device"), "seed": 0 if draws["is_seeded"] else None}
    draw = int(draws["_counter"][0])
    contents = old.cls(**settings)._contents()  # noqa: SLF001
    return settings, contents | {"draw": draw, "place": (draw, draws["_process"])}


def _buffer_of_0_1(old: _Attributes, settings: dict[str, Any], state: State) -> Upgraded:
    draw = old("_draw")
    state |= {"draw": draw, "place": (draw, os.getpid())}
    return settings | {"device": old("_device"), "seed": 0}, settings | state


def _replay_buffer(old: _Attributes) -> Upgraded:
    old.drop("_shape _window _probe _seen_filled _warned _all _none _written _longest _rings")
    old.drop("_captured_n_step _gamma_array _gamma_tensor")
    settings, was_set = old.named("num_envs capacity n_step gamma"), old("_n_step_was_set")
    if stacking := old("_stacking"):
        if (counts := vars(stacking)["_counts"]) is not None:
            settings |= {"frame_stack": counts, "stack_axis": vars(stacking)["_axis"]}
        if priorities := old("_priorities"):
            tree = getattr(priorities.on_host, "args", priorities.on_host)  # a record or a tuple
            settings |= dict(zip(("alpha", "epsilon"), tree[6:], strict=False))
        settings, contents = _unused_buffer(old, settings)
        return settings, contents | ({"n_step": settings["n_step"]} if was_set else {})
    cursors, stores = to_numpy(old("_cursors")), old("_stores") or ()
    used, sizes = int(cursors[3].max()), (old("_slots"), settings["capacity"])
    saved = [
        _store(s, (settings["num_envs"], n), used) for s, n in zip(stores, sizes, strict=False)
    ]
    state: State = dict(zip(("obs", "action"), saved or (None, None), strict=True))
    state |= {"cursors": cursors, "table": old("_table")[:, :used]}
    settings, contents = _buffer_of_0_1(old, settings, state)
    del contents["n_step"]  # or it would count as set after construction
    return settings, contents | {"nestings": [store.layout.nesting for store in stores]}


def _demo_buffer(old: _Attributes) -> Upgraded:
    old.drop("_window _probe _cursors _slots _seen_filled _num_episodes _fingerprint")
    settings = old.named("n_step gamma device") | {"seed": 0 if old("_is_seeded") else None}
    stores = [(store, len(next(iter(store.columns.values())).data)) for store in old("_stores")]
    saved = [(_store(store, (1, rows)), rows) for store, rows in stores]
    return settings, (to_numpy(old("_table"))[0], saved, (old("_draw"), old("_process")))


def _phasic_buffer(old: _Attributes) -> Upgraded:
    settings = {"rollouts_per_phase": old("_size")} | old.named("cooldown max_phases")
    counts = old.named("held waiting phases")
    if "_draws" in old.rest:
        old.drop("_slots")
        settings, contents = _unused_buffer(old, settings)
        return settings, contents | counts
    shape = old("_shape")
    groups = (1, settings["rollouts_per_phase"], *shape)
    stores = {name: _store(store, groups, counts["held"]) for name, store in old("_stores").items()}
    return _buffer_of_0_1(old, settings, counts | {"shape": shape, "stores": stores})


def _rollout_buffer(old: _Attributes) -> Upgraded:
    old.drop("_all _untold _slots _finished _held")
    return _unused_buffer(old, dict(zip(("steps", "num_envs"), old("_shape"), strict=True)))


def _wrapper(old: _Attributes) -> dict[str, Any]:
    """Take what all wrappers have, and put the envs that wait for a reset where today's go."""
    old.drop("_idles _has_finals _all_envs _step_lock _num_envs _resetter _restoring _paths")
    mode, waiting, stepped = old("_mode"), old("_ended"), True
    if episodes := old("_episodes"):
        own = vars(episodes)
        mode, waiting, stepped = own["mode"], _array(own["waiting"]), own["stepped"]
    elif idle := old("_idle"):
        waiting = _array(idle)
    elif (running := old("_running")) is not None:
        waiting = ~to_numpy(running)
    old.rest["vecprep_waiting"] = None if waiting is None else to_numpy(waiting), stepped
    return {"env": old("env"), "autoreset_mode": mode}


def _normalizing_wrapper(old: _Attributes) -> Upgraded:
    old.drop("_binding")
    contents = old("_normalizer"), old("_learning", default=True)
    return _wrapper(old) | {"normalizer": contents[0]}, contents


def _augment_observation(old: _Attributes) -> Upgraded:
    old.drop("_plans _plain _whole _shares_stream")
    follows_reset, redraw = old("_follows_reset"), "episode" if old("_per_episode") else "step"
    seed = 0 if follows_reset else old.rest["_saved_kwargs"]["seed"]
    settings = old.named("transform keys") | {"redraw": redraw, "seed": seed}
    generator = _generator(old("_stream"))
    contents = generator, follows_reset, old("_enabled"), old("_tables", "_draws")
    return _wrapper(old) | settings, contents


def _frame_stack(old: _Attributes) -> Upgraded:
    old.drop("_spaces _bound")
    frames = {path: vars(own) for path, own in old("_frames").items()}
    stacks = {path: to_numpy(own["_ring"][own["rows"]]) for path, own in frames.items()}
    return _wrapper(old) | old.named("size padding keys"), stacks


def _record_transitions(old: _Attributes) -> Upgraded:
    old.drop("_shape _nests_actions _missed_obs _shown_anew")
    return _wrapper(old) | old.named("buffer keys"), old("_obs")


# Each class, the attributes of which one marks its old pickles, and what upgrades those.
_UPGRADES: list[tuple[type, str, Callable[[_Attributes], Upgraded]]] = [
    (stats.RunningMeanStd, "_decay_per", _running_mean_std),
    (stats.Normalizer, "_entries", _normalizer),
    (stats.RewardNormalizer, "_reset_on_done", _reward_normalizer),
    (stats.ValueNormalizer, "_normalizer", _value_normalizer),
    (schedules.AdaptiveDiscount, "_multiplier", _adaptive_discount),
    (augment.Transform, "_plans", _transform),
    (replay.ReplayBuffer, "_capacity", _replay_buffer),
    (replay.DemoBuffer, "_fingerprint", _demo_buffer),
    (replay.PhasicBuffer, "_max_phases", _phasic_buffer),
    (replay.RolloutBuffer, "_untold", _rollout_buffer),
    (wrappers.NormalizeObservation, "_normalizer", _normalizing_wrapper),
    (wrappers.NormalizeReward, "_normalizer", _normalizing_wrapper),
    (wrappers.AugmentObservation, "_per_episode", _augment_observation),
    (wrappers.FrameStack, "_frames", _frame_stack),
    (wrappers.RecordTransitions, "_buffer", _record_transitions),
]


def _upgrade_pickle(obj: Any, attributes: dict[str, Any]) -> dict[str, Any]:
    for cls, marker, upgrade in _UPGRADES:
        if isinstance(obj, cls) and marker in attributes and pickling.OWN_KEY not in attributes:
            old = _Attributes(obj, attributes)
            old.drop("_lock")
            attributes[pickling.OWN_KEY] = upgrade(old)
    if "_has_monitors" in attributes:  # the result of `to_sb3`, which summed returns by itself
        totals = {"r": attributes.pop("_returns"), "l": attributes.pop("_lengths")}
        attributes["_logged"] = env = attributes["env"]
        if not attributes.pop("_has_monitors"):
            attributes["_logged"] = logged = pickles.blank(wrappers.RecordEpisodeStatistics)
            logged._construct({"env": env, "stats_key": "vecprep_episode"})  # noqa: SLF001
            for key, values in totals.items():
                logged._totals[key].assign(values)  # noqa: SLF001
    if isinstance(obj, stats.Normalizer) and pickling.OWN_KEY in attributes:
        settings, contents = attributes[pickling.OWN_KEY]
        attributes[pickling.OWN_KEY] = settings, (*contents, True)[:4]  # 0.2.0's calls all learned
    if isinstance(obj, wrappers.RecordTransitions) and pickling.OWN_KEY in attributes:
        settings, contents = attributes[pickling.OWN_KEY]
        if isinstance(contents, dict):  # the observation alone, with no `first`
            attributes[pickling.OWN_KEY] = settings, (contents, False)
    return attributes


def _upgrade_state(obj: Any, state: State) -> State:
    if isinstance(obj, replay.DemoBuffer):
        # Earlier releases made other transitions of some files, so their fingerprints cannot match.
        if state.get("reader", 1) <= obj._settings()["corrected"]:  # noqa: SLF001
            own = obj._get_state()  # noqa: SLF001
            return state | {name: own[name] for name in ("transitions", "fingerprint")}
    elif isinstance(obj, replay.ReplayBuffer | replay.PhasicBuffer):
        return _rename_children(state)
    return state


def _rename_children(value: Any) -> Any:
    """In a buffer's state from 0.1.0, the entries of a nesting are called "children"."""
    if isinstance(value, list):
        return [_rename_children(child) for child in value]
    if not isinstance(value, dict):
        return value
    names = {"children": "entries"} if isinstance(value.get("children"), list) else {}
    return {names.get(key, key): _rename_children(child) for key, child in value.items()}


def rllib_state_by_module(state: Mapping[str, Any], default_module: str) -> Mapping[str, Any]:
    """Return each module's part of a `NormalizeCallback`'s state. 0.1.0 had only one module."""
    return state.get("modules", {default_module: state})


def rllib_defaults(callback: type) -> dict[str, Any]:
    """Return the defaults that a class from `.of` in 0.1.0 or 0.2.0 left out; none for today's."""
    for base in callback.__mro__:
        init = vars(base).get("__init__")
        is_closure = getattr(init, "__qualname__", "") == "Callback._with.<locals>.initialize"
        is_bound = is_closure or isinstance(init, pickles.BoundInit)
        if is_bound and "_binds_defaults" not in vars(base):
            return {"on_replay": False, "consistency": False}
    return {}


def rllib_reward_settings(saved: State) -> dict[str, Any]:
    """Return the options of the reward scaler in a checkpoint, which 0.1.0 did not save."""
    if "settings" not in saved:
        warnings.warn(
            "vecprep 0.1.0 did not save the reward scaler's options, so the defaults are "
            "assumed. If you set any, use normalizer_of(Algorithm.from_checkpoint(path), ...)",
            stacklevel=5,
        )
    return saved.get("settings", {})


pickling.upgrades.append(_upgrade_pickle)
stateful.upgrades.append(_upgrade_state)
sys.meta_path.append(_finder := _OldModules())
for _path in _OLD_PATHS & sys.modules.keys():  # modules that live on may have lost a name
    _finder.exec_module(sys.modules[_path])
