"""What the two normalising wrappers share: the switch, Gymnasium's attributes, and state."""

from typing import Any

from gymnasium.error import InvalidBound

from vecprep._arrays.checks import check_bool, check_float
from vecprep._persistence.interrupts import Commit
from vecprep._persistence.saved import State
from vecprep._persistence.stateful import get_state, prepare_load
from vecprep.stats import Normalizer, RewardNormalizer, RunningMeanStd
from vecprep.wrappers._base import Wrapper

DEFAULT_EPSILON = 1e-8


class _BoundError(InvalidBound, ValueError):
    """A setting out of its range, for code that catches Gymnasium's error or Python's."""


def check_bound(name: str, value: float, *bounds: float, above: bool = False) -> float:
    """Do what `check_float` does, with an error that is also Gymnasium's."""
    try:
        return check_float(name, value, *bounds, above=above)
    except ValueError as error:
        raise _BoundError(*error.args) from None


class LearningWrapper(Wrapper):
    """A wrapper around a normaliser."""

    _normalizer: Any

    def __init__(self, env: Any, autoreset_mode: Any, /, **arguments: Any) -> None:
        super().__init__(env, autoreset_mode, **arguments)
        check_bound("epsilon", arguments["epsilon"], 0, above=True)
        self.update_running_mean = arguments.get("update_running_mean", True)

    @property
    def update_running_mean(self) -> bool:
        """Whether this wrapper's steps are learned from. Others that share its statistics go on."""
        return self._learning

    @update_running_mean.setter
    def update_running_mean(self, setting: bool) -> None:
        self._learning = check_bool("update_running_mean", setting)

    @property
    def epsilon(self) -> float:
        """The normaliser's epsilon."""
        return self._normalizer.settings()["epsilon"]

    def _check_given(self, normalizer: Any, kind: type, options: dict[str, Any]) -> None:
        """Require a normaliser of the right kind, and no setting that it would overrule."""
        if not isinstance(normalizer, kind):
            raise TypeError(
                f"normalizer must be a {kind.__name__}, got {type(normalizer).__name__}"
            )
        if options:
            raise ValueError(
                f"a given normalizer brings its own settings: leave out {', '.join(options)}"
            )

    def statistics(self) -> dict[str, RunningMeanStd]:
        """Internal: give the statistics by path."""
        return self._normalizer.statistics()

    def _settings(self) -> dict[str, Any]:
        return {**super()._settings(), "normalizer": self._normalizer}

    def _contents(self) -> Any:
        return self._normalizer, self._learning

    def _fill(self, contents: Any) -> None:
        self._normalizer, self._learning = contents  # the constructor may have made a sharer

    def _get_state(self) -> State:
        return {"normalizer": get_state(self._normalizer), "update_running_mean": self._learning}

    def _prepare_load(self, state: State) -> Commit:
        learning = check_bool("update_running_mean", state["update_running_mean"])
        load_normalizer = prepare_load(self._normalizer, state["normalizer"])

        def commit() -> None:
            load_normalizer()
            self._learning = self._learning and learning

        return commit


def is_setting(value: float, default: float, normalizer: Any, name: str) -> bool:
    """Tell whether an argument was passed, and is not what a given normaliser has anyway."""
    known = isinstance(normalizer, Normalizer | RewardNormalizer)
    own = normalizer.settings().get(name) if known else None
    return value is not default and (own is None or value != own)
