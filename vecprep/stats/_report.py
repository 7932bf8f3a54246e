"""What statistics say about the data they saw, and how a new batch differs from it."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from vecprep._arrays.backend import to_numpy
from vecprep._arrays.checks import listing
from vecprep._core.entries import Entry
from vecprep._core.moments import MomentsCore, list_features
from vecprep._ops.normalization import Scaling
from vecprep._ops.table import MEAN, VAR, WEIGHT, spread


@dataclass(frozen=True, eq=False)
class Health:
    """What `Normalizer.report` finds for one entry. The fields from `clipped` on need a batch.

    A feature is named by its index: a number for samples of one axis, a tuple otherwise.

    Attributes:
        count: The weight of the samples seen.
        constant: The features that never varied.
        nonfinite: How many NaN or inf were left out, for each feature that had any.
        clipped: The share of the batch's values that clipping changes.
        drift: For each feature, the batch's mean minus the stored one, in stored deviations.
        std_ratio: For each feature, the batch's deviation over the stored one.
        batch_nonfinite: How many NaN or inf the batch holds, for each feature that has any.
    """

    __module__ = "vecprep.stats"  # which pickles name

    count: float
    constant: list[Any]
    nonfinite: dict[Any, int]
    clipped: float | None = None
    drift: np.ndarray | None = None
    std_ratio: np.ndarray | None = None
    batch_nonfinite: dict[Any, int] | None = None

    def __str__(self) -> str:
        parts = [f"{self.count:.6g} samples"]
        for label, features in [
            ("constant", self.constant),
            ("had NaN or inf", list(self.nonfinite)),
            ("NaN or inf in the batch", list(self.batch_nonfinite or ())),
        ]:
            if features:
                parts.append(f"{label}: {listing(features, 5)}")
        if self.drift is not None and self.drift.size:
            size = np.abs(self.drift)
            feature = list_features(size == size.max(), size.shape)[0]
            place = f" in feature {feature}" if size.ndim else ""
            parts.append(f"{self.clipped:.1%} clipped")
            parts.append(f"largest drift {self.drift[feature]:+.3g} std{place}")
        return "; ".join(parts)


class Report(dict[str, Health]):
    """A printable dict of each entry's `Health`. A plain array has the key `""`."""

    __module__ = "vecprep.stats"

    def __str__(self) -> str:
        return "\n".join(f"{key}: {health}" if key else str(health) for key, health in self.items())


def _nonfinite(stats: MomentsCore) -> dict[Any, int]:
    skipped = stats.skipped_by_feature()
    return {feature: int(skipped[feature]) for feature in list_features(skipped > 0, stats.shape)}


def examine(entry: Entry, scaling: Scaling, batch: Any, mask: Any) -> Health:
    """Report on an entry's statistics, and on a checked batch if there is one."""
    stats = entry.moments
    health = Health(stats.count, stats.constant_features(), _nonfinite(stats))
    if batch is None:
        return health
    values = to_numpy(batch)
    if not values.size:
        raise ValueError(f"{entry.name} is empty, so there is nothing to compare")
    seen = entry.measure(values, mask)
    unit, taken = spread(stats.row(VAR), *scaling.terms), seen.row(WEIGHT) > 0
    mean = (stats.row(MEAN) * scaling.center).reshape(entry.broadcast_shape)
    clipped = np.abs(values - mean) > scaling.limit * unit.reshape(entry.broadcast_shape)
    return replace(
        health,
        clipped=float(np.mean(clipped if mask is None else clipped & mask)),
        drift=np.where(taken, (seen.row(MEAN) - stats.row(MEAN)) / unit, 0.0),
        std_ratio=np.where(taken, spread(seen.row(VAR), *scaling.terms) / unit, 1.0),
        batch_nonfinite=_nonfinite(seen),
    )
