"""What all buffers share."""

from typing import Any

import numpy as np

from vecprep._arrays import tree
from vecprep._arrays.backend import Batch, to_kind
from vecprep._arrays.checks import leaves_of
from vecprep._core.settings import refused
from vecprep._ops.generator import Generator, check_seed
from vecprep._persistence.pickling import Pickled
from vecprep._persistence.stateful import Stateful
from vecprep.replay._storage.memory import check_device


class Buffer(Stateful, Pickled):
    """Has a device and a random generator, and is pickled as its state."""

    _large_arrays = ("table", "values")
    seed = refused("seed", "it only starts the random draws, so pass it to a new buffer")

    def __init__(self, device: Any, seed: int | None) -> None:
        self._device = check_device(device)
        self._generator = Generator(check_seed(seed), counts_draws=True)

    def _settings(self) -> dict[str, Any]:
        return {"device": self._device, "seed": 0 if self._generator.is_seeded else None}

    def _contents(self) -> Any:
        with self._lock:
            state, place = self._get_state(), (self._generator.state, self._generator.pid)
            return {**state, "place": place, "check": _Unchanged(self)}

    def _progress(self) -> list[bytes]:
        """Return the counters that every change of the data moves."""
        with self._lock:
            state = self._get_state()
            names = ["cursors"] if "cursors" in state else ["held", "draw"]
            return [np.asarray(state[name]).tobytes() for name in names]

    def _fill(self, contents: Any) -> None:
        self._prepare_load(contents)()
        self._generator.state, self._generator.pid = contents["place"]


class _Unchanged:
    """Is pickled after a buffer's arrays, which are too large to copy and so are only viewed."""

    def __init__(self, buffer: Buffer) -> None:
        self._progress, self._before = buffer._progress, buffer._progress()  # noqa: SLF001

    def __reduce__(self) -> tuple[Any, ...]:
        if self._progress() != self._before:
            raise RuntimeError(
                "the buffer changed while it was being pickled or copied: use vecprep.save or "
                "vecprep.state_dict, which make other threads wait"
            )
        return tuple, ()


def assign(name: str, view: Batch, values: Batch, device: Any) -> None:
    """Write values into a buffer's view, so that `-=` and `=` work on its property."""
    held, given = tree.flatten(view), leaves_of(name, values, ())
    shapes = [{path: tuple(x.shape) for path, x in each.items()} for each in (held, given)]
    if shapes[0] != shapes[1]:
        expected, found = (each.get("", each) for each in shapes)
        raise ValueError(f"{name} must have shape {expected}, got {found}")
    for path, leaf in held.items():
        leaf[...] = to_kind(given[path], device)


def check_saved_count(name: str, value: Any, high: int = 3 << 61) -> int:
    """Require a saved counter from 0 to `high`, which by default leaves an int64 room to grow."""
    if type(value) is not int or not 0 <= value <= high:
        raise ValueError(f"the saved {name} must be an integer from 0 to {high}, got {value!r}")
    return value
