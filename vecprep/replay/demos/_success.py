"""Whether a demo ends in success."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from vecprep.replay.demos._formats import FileLayout
from vecprep.replay.demos._hdf5 import Source, child, first_of, is_group

_LAST_STEPS = 4096  # of each demo's rewards, since its declared size has not been checked yet


class Outcomes:
    """Judges whether the demos of one open file end in success.

    robomimic's `dones` mark success under `--done_mode 0`. Under modes 1 and 2 they also mark the
    last step of every demo, and the file does not say which mode wrote it.
    """

    def __init__(self, layout: FileLayout, parent: Any) -> None:
        self._layout, self._parent = layout, parent

    def recorded(self, group: Any) -> bool | None:
        """Return the demo's success attribute or its last success flag, if it has either."""
        if "success" in group.attrs:
            value = np.asarray(group.attrs["success"])
            if value.size != 1 or value.dtype.kind not in "biuf":
                raise ValueError(f"the attribute 'success' must be True or False, got {value!r}")
            return bool(value.item())
        flags = _last(group, self._layout.success, 1)
        return None if flags is None else bool(flags.any())

    def judged(self, group: Any) -> bool | None:
        """Return whether the demo ends in success, or None if the file cannot tell."""
        success = self.recorded(group)
        if not success or self._layout.success != ("dones",) or "success" in group.attrs:
            return success
        stays_done = np.count_nonzero(_last(group, self._layout.success, 2)) == 2
        rewards = _last(group, self._layout.rewards, 2)
        if rewards is not None and rewards.size and self._reward_of_success is not None:
            paid = rewards == self._reward_of_success
            return bool(paid[-1] or (stays_done and not paid.any()))  # some pay only once
        return True if stays_done or self._some_demo_ends_without_done else None

    def certain(self, group: Any) -> bool:
        """Return whether the demo ends in success, or raise if the file cannot tell."""
        if (success := self.judged(group)) is not None:
            return success
        if self.recorded(group) is None:
            raise ValueError("success_only=True, but the file does not record success")
        raise ValueError(
            "success_only=True, but the file cannot tell success: every demo ends with dones=1, "
            "as robomimic's --done_mode 1 and 2 end failed ones too, and no sparse reward shows "
            "it. Leave success_only out, choose a split, or give each demo an attribute 'success'"
        )

    def ran_out_of_time(self, group: Any) -> bool:
        """Return whether `dones` ends a demo that has failed, which therefore ran out of time."""
        dones = _last(group, ("dones",), 1) if self._layout.terminated == ("dones",) else None
        return dones is not None and bool(dones.any()) and self.judged(group) is False

    @cached_property
    def _some_demo_ends_without_done(self) -> bool:
        return any(not flags.all() for flags in self._in_every_demo(self._layout.success, 1))

    @cached_property
    def _reward_of_success(self) -> float | None:
        """The higher of the file's two rewards, if they are sparse: 0 and one other."""
        values: set[float] = set()
        for rewards in self._in_every_demo(self._layout.rewards, _LAST_STEPS):
            values |= set(rewards.tolist())
            if len(values) > 2:
                return None
        return max(values) if len(values) == 2 and 0 in values else None

    def _in_every_demo(self, names: tuple[str, ...], count: int) -> Iterator[np.ndarray]:
        """Look beyond the split too. A faulty demo is reported only if it is chosen."""
        for episode in self._parent:
            with suppress(ValueError):
                group = child(self._parent, episode)
                if is_group(group) and (values := _last(group, names, count)) is not None:
                    yield values


def _last(group: Any, names: tuple[str, ...], count: int) -> Any:
    """Read the last steps of an array with one number a step; None if there is no such array."""
    if (node := first_of(group, names)) is None:
        return None
    source = Source.of_scalars(node)
    return source.read(group.file, max(source.length - count, 0), source.length).reshape(-1)
