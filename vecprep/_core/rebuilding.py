"""Building a normaliser from its saved state alone."""

from typing import Any, TypeVar

from vecprep._core.moments import check_saved_shape
from vecprep._persistence.saved import State, reporting_damage
from vecprep._persistence.stateful import StatefulObject, prepare_load

Object = TypeVar("Object", bound=StatefulObject)


def rebuild(cls: type[Object], state: State) -> Object:
    """Return a new object of a class of `vecprep.stats`, with the settings and the saved state."""
    with reporting_damage(f"the state of the {cls.__name__}"):
        args: list[Any] = []
        if cls.__name__ == "RewardNormalizer":
            args = [len(state["returns"])]
        elif cls.__name__ != "Normalizer":
            stats = state.get("stats", state)
            args = [check_saved_shape(stats["shape"], stats)]
        obj = cls(*args, **({} if cls.__name__ == "RunningMeanStd" else state["settings"]))
    prepare_load(obj, state)()
    return obj
