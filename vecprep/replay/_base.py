"""What all buffers share."""

from typing import Any

from vecprep._batch.stateful import State, Stateful
from vecprep.pickles import Pickled
from vecprep.replay._draws import Draws


class Buffer(Stateful, Pickled):
    """Has a device and random draws, and is pickled as its state."""

    _device: Any
    _draws: Draws

    def _settings(self) -> dict[str, Any]:
        return {"device": self._device, "seed": 0 if self._draws.is_seeded else None}

    def _contents(self) -> State:
        return {**self._get_state(), "place": self._draws.place}

    def _fill(self, contents: State) -> None:
        self._prepare_load(contents)()
        self._draws.place = contents.get("place", self._draws.place)  # 0.1.0 kept none
