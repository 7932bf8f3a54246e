"""What the callbacks share: `.of`, and the driver's part in starting, iterating and restoring."""

# ruff: noqa: SLF001

import inspect
import math
from collections.abc import Callable, Collection, Mapping
from functools import partial, wraps
from typing import Any, ClassVar, NoReturn, ParamSpec, Self, TypeVar

from vecprep import _migrations
from vecprep._arrays.checks import listing
from vecprep._core.settings import refused
from vecprep._persistence.interrupts import Commit, all_of, run_atomically
from vecprep._persistence.saved import FORMAT_VERSION, reporting_damage
from vecprep.pickles import BoundInit
from vecprep.rllib import _checkpoints, _hyperparameters, _ray
from vecprep.rllib._hyperparameters import Value
from vecprep.rllib._normalizers import Normalizers

Hook = Callable[..., None]
Options = ParamSpec("Options")
Kind = TypeVar("Kind")


def always(hook: Hook) -> Hook:
    """Mark a hook that runs even if a subclass overrides it and does not call `super()`."""

    @wraps(hook)
    def marked(callback: "Callback", **kwargs: Any) -> None:
        callback._have_run.add(hook.__name__)
        hook(callback, **kwargs)

    vars(marked)["runs_always"] = True
    return marked


def check_names(owner: str, options: Mapping[str, Any], known: Collection[str]) -> None:
    """Require that options have known names."""
    if unknown := options.keys() - known:
        raise TypeError(f"{owner} has no option {listing(unknown)}; it has {', '.join(known)}")


def refuse_assignment(cls: type, *options: str) -> None:
    """Make assigning a callback's options raise, since it would reach only one of its instances."""
    for name in options:
        setattr(cls, name, refused(name, f"pass it to {cls.__name__}.of"))


class Callback(_ray.RLlibCallback):
    """The base of vecprep's callbacks. The driver and each env runner build their own instance.

    On the driver, a `Run` calls the private hooks of all callbacks stage by stage, so that their
    order in the config does not matter.
    """

    _state_name: ClassVar[str | None] = None
    """Its key in a checkpoint. A callback with one defines `_get_state` and `_prepare_load`."""
    _have_run: set[str]
    _run: "Run"

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        callback = super().__new__(cls)
        callback._have_run = set()
        for base in cls.__mro__:
            for name, hook in vars(base).items():
                if getattr(hook, "runs_always", False) and getattr(cls, name) is not hook:
                    _ray.surround(callback, name, partial(callback._run_both, hook))
        if (algorithm := _ray.algorithm_being_built()) is not None:
            Run.of(algorithm)  # an earlier callback may restore it before this one's first hook
        return callback

    def _run_both(self, hook: Hook, override: Hook, **kwargs: Any) -> None:
        self._have_run.discard(hook.__name__)
        override(**kwargs)
        if hook.__name__ not in self._have_run:
            hook(self, **kwargs)

    @classmethod
    def of(
        cls: Callable[Options, Kind], *args: Options.args, **kwargs: Options.kwargs
    ) -> type[Kind]:
        """Return a class with these options for `config.callbacks`, which passes a callback none.

        The defaults are bound too, so a checkpoint keeps them if a later release has others.
        A subclass's `__init__` must take every option.
        """
        base: Any = cls
        ours = next(each for each in base.__mro__ if Callback in each.__bases__)
        options = inspect.signature(ours.__init__).bind(None, *args, **kwargs)
        options.apply_defaults()
        init = BoundInit(base, options.args[1:], options.kwargs)
        base(*init.args, **init.kwargs)  # a wrong option fails here, not in a remote process
        members = {"__init__": init, "__module__": base.__module__, "_binds_defaults": True}
        return type(base.__name__, (base,), members)

    @always
    def on_algorithm_init(self, *, algorithm: Any, **kwargs: Any) -> None:
        Run.of(algorithm).start(self)

    def _start(self, run: "Run") -> None:
        """Refuse what cannot work, and set up the rest."""

    def _learn(self, result: dict[str, Any]) -> None:
        """Update from an iteration's result."""

    def _values(self, steps: int) -> dict[str, Value]:
        """Return the hyperparameters that this callback drives."""
        return {}

    def _send(self) -> None:
        """Update the env runners and learners, after the hyperparameters have been set."""


class Run:
    """One algorithm and its vecprep callbacks, on the driver.

    Attributes:
        configured: What the user's config says for each value that a callback drives.
        values: The current value of each of those.
        normalizers: The statistics, merged over all processes.
    """

    def __init__(self, algorithm: Any) -> None:
        self.algorithm = algorithm
        self.configured: dict[str, Any] = {}
        self.values: dict[str, Value] = {}
        self.normalizers = Normalizers({}, gamma=0, slots=0)
        self._callbacks: list[Callback] = []
        self._owners: dict[str, Callback] = {}
        algorithm.vecprep_run = self
        # Callbacks have no hook for saving, and the one for loading misses most ways to load.
        saving = (self._get_state, self._get_ctor_args_and_kwargs)
        loading = (self._set_state, self._restore_from_path)
        for wrapper in (*saving, *loading, self._log_result, self._add_module):
            _ray.surround(algorithm, wrapper.__name__.removeprefix("_"), wrapper)

    @classmethod
    def of(cls, algorithm: Any) -> "Run":
        return getattr(algorithm, "vecprep_run", None) or cls(algorithm)

    def family(self, what: str) -> str:
        """Return the algorithm's family, for something that acts inside its learner."""
        if self._family is None:
            raise ValueError(
                f"{what} can only work with online {', '.join(_ray.FAMILIES)} and their "
                f"subclasses, got {type(self.algorithm).__name__}: remove it"
            )
        return self._family

    def start(self, *called: Callback) -> None:
        """Start all of the algorithm's callbacks, at the first hook or restore."""
        algorithm = self.algorithm
        listed = algorithm.callbacks if isinstance(algorithm.callbacks, list) else []
        ours = dict.fromkeys(each for each in (*listed, *called) if isinstance(each, Callback))
        if not (new := [each for each in ours if each not in self._callbacks]):
            return
        is_opening = _ray.is_opening_checkpoint()
        self._is_stored = is_opening or any(_migrations.rllib_defaults(type(each)) for each in new)
        try:
            self._family = _ray.check_algorithm(algorithm)
            for callback in new:
                callback._run = self
                callback._start(self)
                if callback._state_name in self._stateful():
                    raise ValueError(f"the config lists {type(callback).__name__} twice: keep one")
                self._callbacks.append(callback)
            warm_starts = {} if is_opening else _ray.paths_loaded_at_build(algorithm.config)
            for component, path in warm_starts.items():
                run_atomically(self._prepare_restore(path, component))
            self._apply()
        except Exception:
            algorithm.cleanup()  # the caller never gets the algorithm, so cannot stop its actors
            raise

    def refuse(self, mistake: str) -> None:
        """Raise, unless the config comes from a checkpoint, whose run must still resume."""
        if not self._is_stored:
            raise ValueError(mistake)

    def refuse_training(self, mistake: str) -> None:
        """Make `train` raise. The algorithm can still be restored, evaluated and saved."""

        def refuse(_: Any) -> NoReturn:
            raise ValueError(mistake)

        _ray.surround(self.algorithm, "step", refuse)

    def claim(self, name: str, callback: Callback, *, relative: bool = False) -> tuple[str, ...]:
        """Let only this callback drive a hyperparameter, and return its config entries."""
        family = self.family(type(callback).__name__)
        config, offered = self.algorithm.config, _hyperparameters.USED_BY[family]
        if name not in offered:
            raise ValueError(
                f"{family} does not use {name}, so scheduling it would change nothing: "
                f"remove it; {family} has {', '.join(offered)}"
            )
        fields = _hyperparameters.fields_of(family, name)
        for field in fields:
            if field in self._owners:
                hint = " (SAC's lr drives all three rates)" if field.endswith("_lr") else ""
                raise ValueError(
                    f"{field} is driven twice, by {type(self._owners[field]).__name__} and by "
                    f"{type(callback).__name__}: keep one{hint}"
                )
            _hyperparameters.check_free(config, field, relative)
            self._owners[field], self.configured[field] = callback, getattr(config, field)
        return fields

    def refuse_if_chosen(self, field: str, start: float) -> None:
        """Refuse to overrule a value that the user, or a search, has chosen."""
        own, default = self.configured[field], getattr(self.algorithm.get_default_config(), field)
        if own not in (default, None) and not math.isclose(own, start):
            self.refuse(
                f"{type(self._owners[field]).__name__} starts {field} at {start} and would ignore "
                f"config.{field}={own}, so a search over that would train every trial alike: leave "
                f"it out, or multiply it with ScheduleCallback.of(relative=True, {field}=...)"
            )

    def gamma_of(self, module_id: str) -> float:
        config = self.algorithm.config
        own = _hyperparameters.module_values(config, "gamma").get(module_id)
        return self.values.get("gamma", Value(config.gamma, 1.0)).scaled(own)

    def finish_iteration(self, result: dict[str, Any]) -> None:
        """Learn from an iteration, and set and report the values for the next."""
        for callback in self._callbacks:
            callback._learn(result)
        self._apply()
        numbers = {name: value.number for name, value in self.values.items()}
        result.setdefault("vecprep", {}).update(numbers)
        if "gamma" in self.configured and isinstance(result.get("config"), dict):
            result["config"]["gamma"] = self.configured["gamma"]  # Tune reads a trial's config here

    def _log_result(self, log_result: Callable[..., Any], result: dict[str, Any]) -> None:
        self.finish_iteration(result)  # before any on_train_result, which a subclass may override
        log_result(result)

    def _apply(self) -> None:
        steps = _ray.lifetime_steps(self.algorithm)
        for callback in self._callbacks:
            self.values |= callback._values(steps)
        self._set_values()
        for callback in self._callbacks:
            callback._send()

    def _set_values(self) -> None:
        if self.values:
            _hyperparameters.set_values(self.algorithm, self.family("a schedule"), self.values)

    def _add_module(self, add_module: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        specs = add_module(*args, **kwargs)
        self._set_values()
        return specs

    def _stateful(self) -> dict[str, Callback]:
        return {each._state_name: each for each in self._callbacks if each._state_name}

    def _get_ctor_args_and_kwargs(self, get_arguments: Callable[[], Any]) -> Any:
        """Save the config with the user's gamma, which a relative schedule starts from again."""
        config, current = self.algorithm.config, self.algorithm.config.gamma
        try:
            _hyperparameters.set_field(config, "gamma", self.configured.get("gamma", current))
            return get_arguments()
        finally:
            _hyperparameters.set_field(config, "gamma", current)

    def _get_state(
        self, get_state: Callable[..., Any], components: Any = None, **kwargs: Any
    ) -> dict[str, Any]:
        state = get_state(components, **kwargs)
        if _ray.wants_our_state(self.algorithm, components, kwargs.get("not_components")):
            ours = {name: callback._get_state() for name, callback in self._stateful().items()}
            state[_ray.STATE_KEY] = {"format_version": FORMAT_VERSION, "callbacks": ours}
        return state

    def _prepare_load(self, saved: Mapping[str, Any]) -> Commit:
        """Check the callbacks' states. A callback that has none in `saved` stays as it is."""
        own = self._stateful()
        with reporting_damage("vecprep's part of the checkpoint"):
            _checkpoints.check_normalized_alike(self.normalizers, saved)
            return all_of(*(own[name]._prepare_load(saved[name]) for name in own.keys() & saved))

    def _set_state(self, set_state: Callable[..., Any], state: Mapping[str, Any]) -> None:
        self.start()
        is_whole = _ray.STATE_KEY in state or {"learner_group", "env_runner"} <= state.keys()
        commit = self._prepare_load(_checkpoints.saved_states(state)) if is_whole else all_of()
        set_state(state)
        run_atomically(commit)
        self._apply()

    def _prepare_restore(self, path: Any, component: str | None, filesystem: Any = None) -> Commit:
        """Check a checkpoint before any weights load, and return the commit for a component.

        A whole checkpoint needs none, since RLlib passes it to `set_state`.
        """
        place, module_ids = _checkpoints.locate(path, filesystem), self.algorithm.config.policies
        if component is not None:
            return _checkpoints.prepare_warm_start(self.normalizers, module_ids, component, *place)
        self._prepare_load(_checkpoints.read_states(*place, trusted=True))
        return all_of()

    def _restore_from_path(self, restore: Callable[..., Any], path: Any, **kwargs: Any) -> None:
        self.start()
        commit = self._prepare_restore(path, kwargs.get("component"), kwargs.get("filesystem"))
        try:
            restore(path, **kwargs)
            run_atomically(commit)
        finally:  # even a partial or failed restore may have overwritten the learning rate
            self._apply()
