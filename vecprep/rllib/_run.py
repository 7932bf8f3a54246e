"""What the callbacks share: `.of`, and the driver's part in starting, iterating and restoring."""

# ruff: noqa: SLF001

import warnings
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

from vecprep._batch.stateful import (
    FORMAT_VERSION,
    Commit,
    all_of,
    check_version,
    reporting_damage,
)
from vecprep.pickles import BoundInit
from vecprep.rllib import _ray


class Callback(_ray.RLlibCallback):
    """The base of vecprep's callbacks. The driver and each env runner build their own instance.

    On the driver, a `Run` calls the private hooks of all callbacks stage by stage, so that their
    order in the config does not matter.
    """

    _state_name: ClassVar[str | None] = None
    """Where a checkpoint holds this callback's state, if it has any."""

    @classmethod
    def _with(cls, *args: Any, **kwargs: Any) -> type[Self]:
        """Bind arguments, since RLlib builds a callback with none."""
        cls(*args, **kwargs)  # a wrong argument fails here, not in a remote process
        members = {"__init__": BoundInit(cls, args, kwargs), "__module__": cls.__module__}
        return type(cls.__name__, (cls,), members)

    def on_algorithm_init(self, *, algorithm: Any, **kwargs: Any) -> None:
        try:
            self._run = Run.of(algorithm) or Run(algorithm)
            self._run.add(self)
        except Exception:
            algorithm.cleanup()  # the caller never gets the algorithm, so cannot stop its actors
            raise

    def on_train_result(self, *, result: dict[str, Any], **kwargs: Any) -> None:
        if self is self._run.callbacks[0]:
            self._run.finish_iteration(result)

    def _start(self, run: "Run") -> None:
        """Refuse what cannot work, and set up the rest."""

    def _learn(self, result: dict[str, Any]) -> None:
        """Take in an iteration."""

    def _values(self, steps: int) -> dict[str, float]:
        """Give the hyperparameters that this callback drives."""
        return {}

    def _send(self) -> None:
        """Tell the env runners, now that the hyperparameters are set."""

    def _get_state(self) -> dict[str, Any]:
        """Give plain data for a checkpoint."""
        return {}

    def _prepare_load(self, state: Mapping[str, Any]) -> Commit:
        """Check a state, and change nothing until the result is called."""
        return all_of()


class Run:
    """One algorithm and its vecprep callbacks, on the driver."""

    def __init__(self, algorithm: Any) -> None:
        self.family = _ray.check_algorithm(algorithm)
        self.algorithm = algorithm
        self.callbacks: list[Callback] = []
        self._drivers: dict[str, Callback] = {}
        self._restored: set[str] = set()
        algorithm.vecprep_run = self
        # Callbacks have no hook for saving, and the one for loading misses most ways to load.
        _ray.surround(algorithm, "get_state", self._get_state)
        _ray.surround(algorithm, "set_state", self._set_state)
        _ray.surround(algorithm, "restore_from_path", self._restore_from_path)

    @staticmethod
    def of(algorithm: Any) -> "Run | None":
        """Give an algorithm's run, if it has a vecprep callback."""
        return getattr(algorithm, "vecprep_run", None)

    def add(self, callback: Callback) -> None:
        """Start a callback, and put its first values in force."""
        callback._start(self)
        if callback._state_name in self._stateful():
            raise ValueError(f"the config lists {type(callback).__name__} twice: keep one")
        self.callbacks.append(callback)
        self._apply()

    def claim(self, name: str, callback: Callback) -> None:
        """Make a callback the only driver of a hyperparameter."""
        config, offered = self.algorithm.config, _ray.HYPERPARAMETERS[self.family]
        if name not in offered:
            raise ValueError(
                f"{self.family} does not use {name}, so scheduling it would change nothing: "
                f"remove it; {self.family} has {', '.join(offered)}"
            )
        all_rates = (self.family, name) == ("SAC", "lr")
        for field in _ray.SAC_OPTIMIZERS if all_rates else (name,):
            if field in self._drivers:
                raise ValueError(
                    f"{field} is driven twice, by {type(self._drivers[field]).__name__} and by "
                    f"{type(callback).__name__}: keep one"
                    + " (SAC's lr drives all three rates)"
                    * (field in _ray.SAC_OPTIMIZERS)
                )
            _check_unscheduled(config, field)
            self._drivers[field] = callback

    def finish_iteration(self, result: dict[str, Any]) -> None:
        """Learn from an iteration, and set and report the values for the next."""
        for callback in self.callbacks:
            callback._learn(result)
        result.setdefault("vecprep", {}).update(self._apply())

    def _apply(self) -> dict[str, float]:
        steps = _ray.lifetime_steps(self.algorithm)
        values: dict[str, float] = {}
        for callback in self.callbacks:
            values |= callback._values(steps)
        if values:
            _ray.set_hyperparameters(self.algorithm, self.family, values)
        for callback in self.callbacks:
            callback._send()
        return values

    def _stateful(self) -> dict[str, Callback]:
        return {each._state_name: each for each in self.callbacks if each._state_name}

    def _get_state(
        self,
        get_state: Callable[..., Any],
        components: Any = None,
        *,
        not_components: Any = None,
        **kwargs: Any,
    ) -> dict[str, Any]:
        state = get_state(components, not_components=not_components, **kwargs)
        if _ray.wants_our_state(self.algorithm, components, not_components):
            ours = {name: callback._get_state() for name, callback in self._stateful().items()}
            state[_ray.STATE_KEY] = {"format_version": FORMAT_VERSION, "callbacks": ours}
        return state

    def _set_state(self, set_state: Callable[..., Any], state: Mapping[str, Any]) -> None:
        saved, own = saved_states(state), self._stateful()
        with reporting_damage("vecprep's part of the checkpoint"):
            commit = all_of(*(own[name]._prepare_load(saved[name]) for name in own.keys() & saved))
        for name in saved.keys() - own.keys():
            warnings.warn(
                f"the checkpoint was trained with {name}, which this config lacks", stacklevel=2
            )
        set_state(state)
        commit()
        self._restored = set(saved)
        self._apply()

    def _restore_from_path(self, restore: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        self._restored = set()
        restore(*args, **kwargs)
        if kwargs.get("component") is not None:  # no set_state, yet it may bring an old rate
            self._apply()
            return
        for name in self._stateful().keys() - self._restored:
            warnings.warn(
                f"the checkpoint was trained without {name}, whose state stays as it is",
                stacklevel=2,
            )


def saved_states(algorithm_state: Mapping[str, Any]) -> dict[str, Any]:
    """Pick the callbacks' states, by name, out of an algorithm's."""
    what = "vecprep's part of the checkpoint"
    with reporting_damage(what):
        if _ray.STATE_KEY not in algorithm_state:
            return {}
        ours = algorithm_state[_ray.STATE_KEY]
        check_version(ours["format_version"], what)
        return {**ours["callbacks"]}


def _check_unscheduled(config: Any, name: str) -> None:
    if isinstance(getattr(config, name), list | tuple):
        raise ValueError(
            f"config.{name} is already a schedule of RLlib's, {getattr(config, name)}: "
            "set it to one number, or leave it to RLlib"
        )
    if name.endswith("lr") and _ray.has_torch_lr_schedulers(config):
        raise ValueError(
            "the config's _torch_lr_scheduler_classes already drive the learning rate: "
            f"remove them, or the schedule for {name}"
        )
    for module_id, overrides in config.algorithm_config_overrides_per_module.items():
        if name in overrides or name.rstrip("_") in overrides:
            raise ValueError(
                f"module {module_id!r} has a {name} of its own, and the callback would replace "
                "it: remove it from algorithm_config_overrides_per_module"
            )
