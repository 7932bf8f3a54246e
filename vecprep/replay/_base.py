"""What all buffers share."""

from typing import Any

from vecprep._persistence.pickling import Pickled
from vecprep._persistence.saved import State
from vecprep._persistence.stateful import Stateful
from vecprep.replay._draws import Draws


class Buffer(Stateful, Pickled):
    """Has a device and random draws, and is pickled as its state."""

    _large_arrays = ("table", "values")
    _device: Any
    _draws: Draws

    def _settings(self) -> dict[str, Any]:
        return {"device": self._device, "seed": 0 if self._draws.is_seeded else None}

    def _contents(self) -> State:
        return {**self._get_state(), "place": self._draws.place}

    def _fill(self, contents: State) -> None:
        self._prepare_load(contents)()
        self._draws.place = contents["place"]
