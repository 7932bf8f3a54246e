"""What the public classes of this package share: their engine has all the state."""

from typing import Any, TypeVar

from vecprep._core import HasCore
from vecprep._core.moments import Moments
from vecprep._core.normalizer import NormalizerCore
from vecprep._core.rewards import RewardCore
from vecprep._persistence.interrupts import Commit
from vecprep._persistence.pickling import Pickled
from vecprep._persistence.saved import State
from vecprep._persistence.stateful import Stateful
from vecprep.pickles import Lock

Core = TypeVar("Core", Moments, NormalizerCore, RewardCore)


class BackedByCore(HasCore[Core], Stateful, Pickled):
    """Saves and loads through its engine."""

    def _locks(self) -> tuple[Lock, ...]:
        return (self._core.lock,)

    def _settings(self) -> dict[str, Any]:
        return self._core.settings()

    def _get_state(self) -> State:
        return self._core.get_state()

    def _prepare_load(self, state: State) -> Commit:
        return self._core.prepare_load(state)
