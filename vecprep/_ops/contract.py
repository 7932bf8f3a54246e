"""The operations that every implementation has. `tests/ops/` holds all three to this."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from vecprep._arrays.backend import Array, Batch
from vecprep._ops.binding import BoundStep
from vecprep._ops.contract_replay import Advantages, Priorities, Replay
from vecprep._ops.frame_ring import FrameState, FrameSteps
from vecprep._ops.mirrored import MirroredArray
from vecprep._ops.normalization import Normalization
from vecprep._ops.scaler import ScalerState
from vecprep._ops.stage import Apply, Stage


class Implementation(Protocol):
    """One of the folders `numba`, `torch` and `triton`, which has a module for each area."""

    @property
    def moments(self) -> "Moments": ...
    @property
    def returns(self) -> "Returns": ...
    @property
    def advantages(self) -> "Advantages": ...
    @property
    def images(self) -> "Images": ...
    @property
    def frames(self) -> "Frames": ...
    @property
    def replay(self) -> "Replay": ...
    @property
    def priorities(self) -> "Priorities": ...


class Moments(Protocol):
    """Learning moments, and normalising by them. `table.py` has their layout and formulas."""

    def bind(
        self, state: Normalization, batch: Batch, mask: Any, out: Any, finals: Any
    ) -> BoundStep:
        """Return `step(batch, mask, out, finals)`, which learns and then returns the output.

        To learn, each feature that is not frozen decays by the samples that offer it, and takes
        their values by `table.combine`. Values beyond `LARGEST` only count as skipped. The output
        is `clip((x - mean) / spread)` or, denormalised, `x spread + mean`. With none it is True.

        `mask` flags the samples to learn from, or their next axes too; a dict has one for each
        path. `finals` is a second batch: both make one update, the mask is that of `finals`, and
        the step returns both outputs.
        """


class Returns(Protocol):
    """Time-reversed returns, and rewards scaled by their spread.

    Results are of the kind of `rewards`. Flags, of any kind, have its leading axes or are None.
    """

    def bind(
        self, scaler: ScalerState, needs_reset: MirroredArray | None, *example: Any
    ) -> BoundStep:
        """Return `step(rewards, terminated, truncated, mask, learn)`, which gives `Scaled`.

        It is a `rollout` of one step, and then `scale`. `needs_reset` takes the place of `mask`:
        it flags the envs whose step only resets them, and is overwritten with those that ended.
        """

    def rollout(
        self, scaler: ScalerState, rewards: Array, firsts: Any, dones: Any, valid: Any, learn: bool
    ) -> None:
        """Advance the running returns over `[time, ...]`, and learn from them in one update.

        They restart at `firsts` and after `dones`. A step that is not `valid` leaves them alone.
        """

    def scale(self, scaler: ScalerState, rewards: Array, inverse: bool) -> Array:
        """Divide by `sqrt(var + epsilon)` where `var > epsilon` and clip, or multiply back."""

    def accumulate(self, rewards: Array, firsts: Array, gamma: float, start: Any) -> Array:
        """Return `R[t] = rewards[t] + gamma * (0 if firsts[t] else R[t - 1])`; `R[-1] = start`.

        A reward that is not finite adds nothing.
        """


class ImageSteps(NamedTuple):
    """What `Images.bind` returns. The steps trust their arguments, so the caller guards them.

    Attributes:
        draw: `draw(state)` returns float32 parameters, `drawn[sample, column]`, under each key of
            `rules`. It advances SplitMix64's state once a value, column after column. The top 40
            bits are u, from 0 to 1, and the value is `low` plus, in float64:

                with thresholds   how many of them u reaches
                WHOLE             floor(u (span - the value `minus` columns earlier, if set))
                REAL              u span
                NORMAL            (clip(normal quantile of u, -2, 2) + 2) span / 4

        apply: An `apply(images, drawn, out)` for each stage, which takes any strides and returns
            the result. Where `out` is None, that is new, contiguous memory, in which
            `channels_last` and the like are kept. Parameters in host memory must be within their
            ranges. Those on a device cannot be checked, so any value stays in bounds.
        device: Where `draw` puts the parameters. None stands for NumPy arrays.
    """

    draw: Callable[[MirroredArray], dict[Any, Array]]
    apply: Sequence[Apply]
    device: Any


class Images(Protocol):
    """Drawing each sample's parameters, and transforming by them. `stage.py` has the data."""

    def bind(
        self, stages: Sequence[Stage], rules: Mapping[Any, np.ndarray], images: Sequence[Array]
    ) -> ImageSteps:
        """Bind to the image leaves of a batch, which are equally long.

        There is a stage for each leaf, or none at all if the caller only draws. Leaves may share
        their parameters, so there can be fewer arrays of rules.
        """


class Frames(Protocol):
    """Stacks of each env's last frames."""

    def bind(self, state: FrameState, example: tuple[Any, ...]) -> FrameSteps:
        """Return the operations on `state`. `example` has the arguments that `step` will accept."""
