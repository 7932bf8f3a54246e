"""The operations that every implementation has. `tests/ops/` holds all three to this."""

from typing import Any, Protocol

from vecprep._arrays.backend import Array, Batch
from vecprep._ops.binding import BoundStep
from vecprep._ops.contract_frames import Frames
from vecprep._ops.contract_images import Images
from vecprep._ops.contract_replay import Advantages, Priorities, Replay
from vecprep._ops.mirrored import MirroredArray
from vecprep._ops.normalization import Normalization
from vecprep._ops.scaler import ScalerState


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
