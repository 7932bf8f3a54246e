"""What the two normalising wrappers share: the switch, Gymnasium's attributes, and state."""

from typing import Any, TypeVar

from vecprep._arrays.checks import check_bool, check_float
from vecprep._core import HasCore, core_of
from vecprep._core.settings import FixedSetting, refused
from vecprep._persistence.interrupts import Commit
from vecprep._persistence.saved import State
from vecprep._persistence.stateful import get_state, prepare_load
from vecprep.wrappers._base import Wrapper
from vecprep.wrappers._spaces import BoundError

Core = TypeVar("Core")
Kind = TypeVar("Kind")


def check_bound(name: str, value: float, *bounds: float, above: bool = False) -> float:
    """Do what `check_float` does, with an error that is also Gymnasium's."""
    try:
        return check_float(name, value, *bounds, above=above)
    except ValueError as error:
        raise BoundError(*error.args) from None


class LearningWrapper(Wrapper, HasCore[Core]):
    """A wrapper around a normaliser, whose engine is also the wrapper's."""

    _normalizer: Any
    frozen = refused("frozen", "see its normalizer, or set update_running_mean")
    epsilon = FixedSetting[float]()

    def __init__(self, env: Any, autoreset_mode: Any, /, **arguments: Any) -> None:
        super().__init__(env, autoreset_mode, **arguments)
        if arguments["epsilon"] is not None:
            check_bound("epsilon", arguments["epsilon"], 0, above=True)
        check_bool("update_running_mean", arguments["update_running_mean"])

    @property
    def update_running_mean(self) -> bool:
        """Whether this wrapper learns from its steps. Like torch's `training`, it is not saved."""
        return self._learner.on

    @update_running_mean.setter
    def update_running_mean(self, setting: bool) -> None:
        self._learner.set(check_bool("update_running_mean", setting))
        self._note_switch(setting)

    def _use(self, normalizer: Any, learns: bool) -> None:
        self._normalizer, self._core = normalizer, core_of(normalizer)
        self._learner = core_of(normalizer).new_learner(bool(learns))  # a CUDA graph reads this
        self._note_switch(learns)

    def _settings(self) -> dict[str, Any]:
        return {**super()._settings(), "normalizer": self._normalizer}

    def _contents(self) -> Any:
        return self._normalizer, self._learner.on

    def _fill(self, contents: Any) -> None:
        self._use(*contents)  # the constructor may have made another, with the same statistics

    def _get_state(self) -> State:
        return {"normalizer": get_state(self._normalizer)}

    def _prepare_load(self, state: State) -> Commit:
        return prepare_load(self._normalizer, state["normalizer"])


def given_or_new(
    kind: type[Kind], given: Any, *args: Any, options: dict[str, Any], **named: float | None
) -> Kind:
    """Return the normaliser that a user passed, or make one of `args` and the settings.

    Beside a given one, a `named` setting may only be None or repeat its own value.
    """
    named = {name: value for name, value in named.items() if value is not None}
    if given is None:
        return kind(*args, **options, **named)
    if not isinstance(given, kind):
        raise TypeError(f"normalizer must be a {kind.__name__}, got {type(given).__name__}")
    differing = [name for name, value in named.items() if value != getattr(given, name)]
    if extra := [*options, *differing]:
        raise ValueError(
            f"a given normalizer brings its own settings: leave out {', '.join(extra)}"
        )
    return given
